"""Allocation of loopback ports."""

import random
import socket
from contextlib import suppress

from reach.dev.files import JsonStore
from reach.protocol.errors import Unavailable

LOOPBACK = "127.0.0.1"
# Below the kernel's ephemeral range, in which an outgoing connection could take the port of a stopped server.
CANDIDATE_PORTS = range(15_000, 32_000)

_random = random.SystemRandom()  # Unaffected by `random.seed`, so that stacks in seeded tests get different ports.


def is_port_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def reserve_port(port: int) -> socket.socket | None:
    """Reserve `port` against other stacks until the returned socket closes. Return None if it is reserved or in use.

    A server binds its port seconds after the allocation. An abstract Unix socket covers that interval: its name is
    unique in the network namespace, across users, and the kernel releases it when the process exits.
    """
    reservation = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        reservation.bind(f"\0reach-port-{port}")
        if is_port_free(port):
            return reservation
    reservation.close()
    return None


class PortAllocator:
    """Allocates ports by name, and keeps them reserved until `close`."""

    def __init__(self, store: JsonStore, *, use_default_ports: bool) -> None:
        self._store = store
        self._use_default_ports = use_default_ports
        self._reservations: dict[str, socket.socket] = {}

    def close(self) -> None:
        while self._reservations:
            self._reservations.popitem()[1].close()

    def allocate_port(self, name: str, default_port: int | None = None) -> int:
        """Return the first free port among the one last stored for `name`, `default_port` and random candidates.

        A repeated call returns the same port. Raises `Unavailable` if none is free.
        """
        stored_ports = self._store.values
        if name in self._reservations:
            return int(stored_ports[name])
        assigned_ports = {port for other_name, port in stored_ports.items() if other_name != name}
        for port in (
            stored_ports.get(name),
            default_port if self._use_default_ports else None,
            *_random.sample(CANDIDATE_PORTS, 100),
        ):
            if port and port not in assigned_ports and (reservation := reserve_port(port)):
                self._reservations[name] = reservation
                self._store.set_value(name, port)
                return int(port)
        raise Unavailable(f"Found no free loopback port for {name}.")
