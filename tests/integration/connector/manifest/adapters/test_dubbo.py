"""The Dubbo adapter."""

from support.connector_manifests import build_manifest_service, call_once


async def test_dubbo_takes_arguments_in_order_or_as_one_object(dubbo_provider, tmp_path):
    tool = {**dubbo_provider.keys, "parameters": ["quantity", "sku"]}
    for keys, payload in (
        ({"method": "label", "arguments": ["sku", "quantity"]}, "3 x 货"),
        ({"method": "count", "arguments": None}, 3),
    ):
        service = build_manifest_service(tmp_path, dubbo_provider.address, tool | keys)
        assert (await call_once(service, {"quantity": 3, "sku": "货"})).payload == payload
