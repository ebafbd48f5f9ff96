"""Ports for servers that a test starts itself."""

import socket

from reach.dev.ports import reserve_port
from support.platform import find_free_port


def reserve_free_port(stack):
    """Return a free port that no local stack and no other call takes until the ExitStack `stack` closes."""
    while True:
        if reservation := reserve_port(port := find_free_port()):
            stack.enter_context(reservation)
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
