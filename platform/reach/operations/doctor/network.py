"""TCP connectivity checks, with the most likely cause of a failure."""

import asyncio
import ipaddress
import os
import socket
from pathlib import Path

from reach.operations.doctor.findings import DoctorFinding

CONNECT_TIMEOUT_S = 4.0
CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


def is_in_container() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(Path(name).exists() for name in CONTAINER_FILES)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


async def get_connection_error(host: str, port: int) -> str | None:
    """Return the reason why a connection to `host` and `port` fails, or None if it succeeds."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), CONNECT_TIMEOUT_S)
    except socket.gaierror, UnicodeError:
        return "the name does not resolve"
    except TimeoutError:
        return f"no response within {CONNECT_TIMEOUT_S:g} s; a firewall may be dropping packets"
    except (OSError, OverflowError) as error:
        return "nothing listens there" if isinstance(error, ConnectionRefusedError) else str(error)
    writer.close()
    return None


async def check_reachable(check: str, server_name: str, host: str, port: int, setting: str) -> DoctorFinding | None:
    """Return a fault that tells the user to correct `setting` if `host` and `port` are unreachable; otherwise None."""
    if not (reason := await get_connection_error(host, port)):
        return None
    detail, fix = f"Cannot reach {server_name} at {host}:{port}: {reason}.", f"Start it, or correct {setting}."
    if is_loopback(host) and is_in_container():
        detail += f" This is a container, where {host} is the container itself."
        fix = f"In {setting}, use its service's name, or host.docker.internal for the machine outside."
    return DoctorFinding("fault", check, detail, fix)
