"""Worker ids, from which a worker can tell whether another worker's process on the same machine has exited."""

import hashlib
import os
import secrets
from pathlib import Path


def _get_machine_id() -> str:
    """Return an id that is equal for processes in one PID namespace. Without /proc, it is random."""
    try:
        namespace_id = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return secrets.token_hex(6)
    return hashlib.sha256(namespace_id.encode()).hexdigest()[:12]


def generate_worker_id() -> str:
    return f"{_get_machine_id()}-{os.getpid()}-{secrets.token_hex(3)}"


def is_worker_known_dead(worker_id: str) -> bool:
    """Return True only if `worker_id` names a process in this PID namespace that has exited."""
    machine_id, _, rest = worker_id.partition("-")
    pid = rest.partition("-")[0]
    if machine_id != _get_machine_id() or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
