"""The target of a conformance run: one registered version of a service, and the reads that are safe to call on it."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.tool import ToolSpec, compile_schema
from reach.runtime.hub_client import HubClient

MAX_READS = 10
UNKNOWN_TOOL_ID = "reach-verify.unknown-tool"


class SampleRead(NamedTuple):
    spec: ToolSpec
    params: dict[str, Any]


@dataclass(frozen=True)
class TargetService:
    service: str
    version: str
    reads: list[SampleRead]


async def find_target_service(hub: HubClient, version: str | None, tool_id: str | None, params: Any) -> TargetService:
    """Return the release `version`, by default the latest, with the reads to call: `tool_id`, or those with a probe.

    Raises NotFound if there is no such release, and InvalidInput if `tool_id` or `params` is unusable.
    """
    releases = [
        entry for entry in json_codec.decode(await hub.request("GET", "/v1/releases")) if entry["state"] != "retired"
    ]
    if not releases:
        raise NotFound("This key's service is not registered; run `reach register` first.")
    matching_releases = [entry for entry in releases if version in (None, entry["version"], entry["connector_id"])]
    if not matching_releases:
        available = ", ".join(entry["connector_id"] for entry in releases)
        raise NotFound(f"This key's service has no version {version}; it has {available}.")
    if params is not None and tool_id is None:
        raise InvalidInput("--params needs --tool.")
    release = matching_releases[-1]
    rows = json_codec.decode(await hub.request("GET", "/v1/tools"))
    # Workers of every version receive the trial records, and a faulty one might run them.
    writes = {row["tool"] for row in rows if row["effect"] == "write"}
    if tool_id in writes:
        raise InvalidInput(f"{tool_id} is a write, and verify calls only reads.")
    reads = []
    unprobed: list[ToolSpec] = []
    for row in rows:
        if row["service"] != release["connector_id"] or row["tool"] in writes or tool_id not in (None, row["tool"]):
            continue
        versions = json_codec.decode(await hub.request("GET", f"/v1/tools/{row['tool']}"))
        tool_version = next(entry for entry in versions if entry["service"] == row["service"])
        spec = ToolSpec.model_validate({key: tool_version[key] for key in tool_version.keys() & ToolSpec.model_fields})
        if spec.job or spec.plan or spec.on_behalf_of:
            continue
        if tool_id or spec.probe:
            reads.append(_build_sample_read(spec, params))
        elif not spec.dangers:
            unprobed.append(spec)
        if len(reads) == MAX_READS:
            break
    reads = reads or _choose_unprobed_read(unprobed)
    if not reads and tool_id:
        raise InvalidInput(
            f"{release['connector_id']} has no read {tool_id} that is neither a job, a plan nor called as a user."
        )
    if not reads:
        # A worker rejects this tool without calling its backend. The reply is enough for every check but the payload's.
        spec = ToolSpec.model_construct(
            tool_id=UNKNOWN_TOOL_ID, version=release["version"], effect="read", name="", description="", group=""
        )
        reads = [SampleRead(spec, {})]
    return TargetService(release["service"], release["version"], reads)


def _choose_unprobed_read(specs: list[ToolSpec]) -> list[SampleRead]:
    """Return at most one read, preferably one that has `returns` and needs no parameters. Imports have no probes."""
    for spec in sorted(specs, key=lambda spec: (len(spec.parameters.get("required", ())), spec.returns is None)):
        params = {}
        for name in spec.parameters.get("required", ()):
            schema = spec.parameters.get("properties", {}).get(name)
            if isinstance(schema, dict) and (samples := schema.get("enum") or schema.get("examples")):
                params[name] = samples[0]
        if compile_schema(spec.parameters).is_valid(params):
            return [SampleRead(spec, params)]
    return []


async def count_replicas(hub: HubClient, target_service: TargetService, timeout_s: float) -> int:
    """Return the number of replicas of `target_service`, waiting up to `timeout_s` for the first."""
    deadline = time.monotonic() + timeout_s
    while True:
        releases = json_codec.decode(await hub.request("GET", "/v1/releases"))
        count = sum(len(entry["replicas"]) for entry in releases if entry["version"] == target_service.version)
        if count or time.monotonic() > deadline:
            return count
        await asyncio.sleep(0.25)


def _build_sample_read(spec: ToolSpec, params: Any) -> SampleRead:
    if params is None:
        params = spec.probe.params if spec.probe else {}
    if not isinstance(params, dict):
        raise InvalidInput("--params must be a JSON object.")
    if fault := next(compile_schema(spec.parameters).iter_errors(params), None):
        raise InvalidInput(f"The parameters do not fit {spec.tool_id}: {fault.message}. Give others with --params.")
    return SampleRead(spec, params)
