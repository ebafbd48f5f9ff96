"""Registers the shop with a running hub, through the same API that the CLI uses."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from reach.protocol.errors import Conflict
from reach.protocol.keys import KeyKind, Keyring
from reach.protocol.structs import encode
from reach.protocol.yaml_loader import load_yaml
from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings
from reach_connector.loader import load_service

EXAMPLE_DIRECTORY = Path(__file__).parent
AGENT, APPROVER = "shop_agent", "shop_finance"
ACCOUNT_RULE = "role:shop_assistant;resource:account;action:read"


@dataclass
class ShopInstallation:
    env: dict[str, str] = field(default_factory=dict)
    connectors: dict[str, tuple[list[str], dict[str, str]]] = field(default_factory=dict)


def install_shop(env: Mapping[str, str]) -> ShopInstallation:
    """Register the shop's policy, services and principals with the hub that `env` names. Idempotent."""
    return asyncio.run(_install_shop(env))


async def _install_shop(env: Mapping[str, str]) -> ShopInstallation:
    hub = HubClient(ConnectionSettings.load(url=env["REACH_URL"]), env["REACH_ADMIN_KEY"])
    keyring = Keyring(env["REACH_SECRET"])

    async def call_hub(method: str, path: str, body: Any = None, **query: Any) -> Any:
        return from_json(await hub.request(method, path, body, query=query, timeout_s=60))

    async def ensure_key(kind: KeyKind, name: str, *roles: str) -> str:
        """Return the principal's key, creating it if needed. It is stable across restarts, so copies stay valid."""
        key_ids = [
            principal["keys"]
            for principal in await call_hub("GET", "/v1/principals", kind=kind)
            if principal["name"] == name
        ]
        if key_ids and key_ids[0]:
            return keyring.get_key(kind, name, key_ids[0][-1])
        if key_ids:
            return str((await call_hub("POST", f"/v1/principals/{name}/rotate", {"kind": kind}))["key"])
        return str((await call_hub("POST", "/v1/principals", {"kind": kind, "name": name, "roles": roles}))["key"])

    installation = ShopInstallation()
    try:
        if not any(principal["name"] == AGENT for principal in await call_hub("GET", "/v1/principals", kind="agent")):
            # Install the policy only once: the user may have edited it since.
            policy = load_yaml((EXAMPLE_DIRECTORY / "policy.yaml").read_bytes(), "policy.yaml")
            if "SHOP_HOOK_SECRET" not in env:  # `reach dev` sets it, also for the hub.
                del policy["triggers"]
            # The tools and the agent are registered below.
            files = {"policy.json": json.dumps(policy)}
            await call_hub("POST", "/v1/configuration", {"files": files, "source": "shop", "allow_unmatched": True})
        registered_ids = {release["connector_id"] for release in await call_hub("GET", "/v1/releases")}
        file_names = ["shop.yaml", "reports.py"]
        if "SHOP_CLIENT_SECRET" in env:  # Set by `reach dev --sso`.
            file_names.append("account.py")
            if "shop_account@1.0.0" not in registered_ids:
                await call_hub("POST", "/v1/policy", {"rule": ACCOUNT_RULE}, allow_unmatched="true")
        for path in map(EXAMPLE_DIRECTORY.joinpath, file_names):
            spec = load_service(path, endpoint=env["SHOP_URL"]).spec
            try:
                await call_hub(
                    "PUT",
                    "/v1/services",
                    encode(spec),
                    publish=f"{spec.service_name}@{spec.version}" not in registered_ids,
                )
            except Conflict:
                continue  # The user retired this release, or assigned its tool ids to another service.
            arguments = ["connector", "run", str(path), "--endpoint", env["SHOP_URL"]]
            installation.connectors[spec.service_name] = (
                arguments,
                {"REACH_KEY": await ensure_key("connector", spec.service_name)},
            )
        installation.env["SHOP_AGENT_KEY"] = await ensure_key("agent", AGENT, "shop_assistant")
        installation.env["SHOP_APPROVER_KEY"] = await ensure_key("approver", APPROVER, "finance")
    finally:
        await hub.close()
    return installation
