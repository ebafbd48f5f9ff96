"""Errors that stop an adapter from loading."""

import sys
from pathlib import Path

import pytest

from reach.protocol.errors import InvalidInput
from support.backends import servers
from support.connector_manifests import build_manifest_service


async def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "reach_connector.manifest.adapters.soap.adapter", raising=False)
    for name in ["zeep", *(name for name in sys.modules if name.startswith("zeep."))]:
        monkeypatch.setitem(sys.modules, name, None)
    service = build_manifest_service(tmp_path, None, {"type": "soap", "wsdl": servers.WSDL, "operation": "Lookup"})
    with pytest.raises(InvalidInput, match=r"pip install 'reach-bus\[soap\]'"):
        await service.open()


async def test_invalid_wsdl_or_proto_fails_startup(tmp_path):
    Path(tmp_path, "bad.proto").write_text('syntax = "proto3";\nmessage {')
    for tool, reason in [
        ({"type": "soap", "wsdl": servers.WSDL, "operation": "Look"}, "no Look; it has Lookup"),
        ({"type": "soap", "wsdl": "absent.wsdl", "operation": "Look"}, "cannot load absent.wsdl"),
        ({"type": "grpc", "proto": "bad.proto", "method": "a.B/C"}, "bad.proto:2"),
    ]:
        with pytest.raises(InvalidInput, match=rf"connector.yaml, line \d+: .*{reason}"):
            await build_manifest_service(tmp_path, "http://127.0.0.1:1", tool).open()
