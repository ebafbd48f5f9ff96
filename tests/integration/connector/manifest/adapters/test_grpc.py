"""The gRPC adapter."""

import pytest

from reach_connector import ToolError
from support.backends import servers
from support.connector_manifests import build_manifest_service, call_once


async def test_grpc_collects_a_stream_and_rejects_invalid_calls(tmp_path):
    async with servers.serve_grpc(method="shop.Stock.Watch", returns=["seen"]) as backend:
        outcome = await call_once(build_manifest_service(tmp_path, backend.address, backend.keys), {"sku": "P"})
        assert outcome.payload == [{"seen": 1}, {"seen": 2}, {"seen": 3}]
        for keys, params, reason in [
            ({}, {"skew": 1}, "do not fit the proto"),
            ({"method": "shop.Stock/Upload"}, {}, "takes a stream"),
            ({"method": "shop.Other/Lookup"}, {}, "does not describe shop.Other"),
        ]:
            with pytest.raises(ToolError, match=reason):
                await call_once(build_manifest_service(tmp_path, backend.address, backend.keys | keys), params)
