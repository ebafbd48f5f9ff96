import socket
from contextlib import closing

from reach.dev.files import JsonStore
from reach.dev.ports import PortAllocator


def test_default_port_is_allocated_only_when_free(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        closing(PortAllocator(JsonStore(tmp_path / "a"), use_default_ports=True)) as ports,
    ):
        default_port = busy.getsockname()[1]
        assert ports.allocate_port("hub", default_port) != default_port
    with closing(PortAllocator(JsonStore(tmp_path / "b"), use_default_ports=True)) as ports:
        assert ports.allocate_port("hub", default_port) == default_port


def test_two_stacks_that_start_together_get_different_ports(tmp_path):
    """Neither stack has bound its port when the other allocates."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        default_port = probe.getsockname()[1]
    first, second = (PortAllocator(JsonStore(tmp_path / name), use_default_ports=True) for name in "ab")
    assert first.allocate_port("kafka-1", default_port) == default_port != second.allocate_port("kafka-1", default_port)
    first.close()
    assert second.allocate_port("hub", default_port) == default_port
    second.close()
