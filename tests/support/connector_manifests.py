"""Build small manifest connectors and call them in process."""

import secrets

import yaml

from reach_connector import CallContext, load_service

TOKEN = "planted/secret+0123456789"
BEARER = {"type": "bearer", "token_env": "ERP_TOKEN"}


def build_manifest_service(directory, address, *tools, **service_keys):
    """Write a manifest with `tools` to `directory` and load it. The default `tool_id` is `t`."""
    tools = [{"tool_id": "t", **tool} for tool in tools]
    path = directory / "connector.yaml"
    path.write_text(
        yaml.safe_dump({"service_name": "erp", "version": "1.0.0", "base_url": address, **service_keys, "tools": tools})
    )
    return load_service(path)


def build_context(**fields):
    return CallContext(secrets.token_hex(16), **{"timeout_s": 20, **fields})


async def call_once(service, params=None, **fields):
    async with service:
        return await service.call("t", params or {}, build_context(**fields))
