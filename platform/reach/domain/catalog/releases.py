"""Catalog mutations for the release lifecycle. Each returns the changes to commit and modifies nothing."""

from reach.domain.catalog.contracts import find_contract_differences, find_lowered_limits, find_schema_differences
from reach.domain.catalog.items import CatalogChanges, Release, RetiredTool, build_release_key, build_tool_key
from reach.domain.catalog.state import Catalog, parse_version
from reach.domain.catalog.tool_ownership import check_new_tool_ids
from reach.domain.state_tokens import compute_token
from reach.protocol import limits
from reach.protocol.errors import Conflict, Forbidden, InvalidInput, NotFound, TooLarge
from reach.protocol.structs import encode
from reach.protocol.tool import ServiceSpec, ToolSpec, normalize_version


def find_release(catalog: Catalog, name: str, *states: str) -> Release:
    """Return the release `SERVICE@VERSION`, or for a bare `SERVICE` its newest release in one of `states`.

    Raise NotFound, or InvalidInput for a malformed version.
    """
    service, _, version = name.partition("@")
    releases = catalog.get_releases(service)
    if not releases:
        raise NotFound(f"No service {service!r} is registered.")
    try:
        if version:
            matches = [release for release in releases if release.version == normalize_version(version)]
        else:
            matches = [release for release in releases if release.state in states]
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    if not matches:
        available_versions = ", ".join(f"{release.version} ({release.state})" for release in releases)
        requested = f"version {version}" if version else f"{states[0]} version"
        raise NotFound(f"{service} has no {requested}; it has {available_versions}.")
    return matches[-1]


def update_release(release: Release, **fields: object) -> CatalogChanges:
    changed = release.model_copy(update=fields)
    return {} if changed == release else {build_release_key(release): changed}


def check_registered(catalog: Catalog, spec: ServiceSpec) -> None:
    """Raise NotFound or Conflict unless a worker's `spec` matches its registered release.

    Otherwise a tool that has become a write could run as the read that the router authorized.
    """
    name = f"{spec.service_name}@{spec.version}"
    if name not in catalog.releases:
        raise NotFound(f"{name} is not registered; run `reach register` on its file first.", code="not_registered")
    if catalog.releases[name].state == "retired":
        raise Conflict(f"{name} is retired.")
    tools = {tool.tool_id: tool for tool in spec.tools}
    differences = {spec.service_name: find_lowered_limits(catalog.releases[name], spec)}
    for tool_id, tool_version in catalog.tools[name].items():
        tool = tools.get(tool_id)
        differences.setdefault(tool_id, []).extend(
            find_contract_differences(tool_version.spec, tool) if tool else ["it is missing"]
        )
    for subject, subject_differences in differences.items():
        if subject_differences:
            raise Conflict(
                f"{subject} differs from what is registered as {name} ({'; '.join(subject_differences[:20])}). "
                "Register the file first; a published version takes no change of schema or effect.",
                code="schema_changed",
            )


def _check_contract(catalog: Catalog, service: str, version: str, tool: ToolSpec) -> None:
    """Raise Conflict if `tool` belongs to another service, or changes the contract of a published version."""
    for existing in catalog.tool_versions.get(tool.tool_id, ()):
        if existing.service != service:
            raise Conflict(f"The tool {tool.tool_id} belongs to the service {existing.service}.")
        # Within one release, a new tool version does not help: running workers still have the old schema.
        is_same_version = existing.spec.version == tool.version or existing.service_version == version
        if not (is_same_version and catalog.releases[existing.release_name].rollout):
            continue
        if differences := find_schema_differences(existing.spec, tool):
            raise Conflict(
                f"{tool.tool_id} {existing.spec.version} was published in {existing.release_name} with another schema "
                f"({'; '.join(differences[:20])}). Give it a new version number.",
                code="schema_changed",
            )
        if existing.service_version == version and tool.repeatable and not existing.spec.repeatable:
            raise Conflict(
                f"{tool.tool_id} was published in {existing.release_name} with idempotent: false, and its running "
                "workers may not be safe to repeat. Give the service a new version number.",
                code="schema_changed",
            )


def _check_connector_authority(catalog: Catalog, spec: ServiceSpec) -> None:
    """Raise Forbidden if `spec` changes which policy rules apply, which only an administrator may do."""
    service = spec.service_name
    connector = catalog.principals.get(("connector", service))
    groups = set(connector.groups if connector else ())
    for release in catalog.get_releases(service):
        groups.update(tool_version.spec.group for tool_version in catalog.tools.get(release.name, {}).values())
    if not any(tool_versions[0].spec.parent_group == service for tool_versions in catalog.tool_versions.values()):
        groups.add(service)
    own_tool_ids = {tool.tool_id for tool in spec.tools}
    for tool in spec.tools:
        earlier_specs = [tool_version.spec for tool_version in catalog.tool_versions.get(tool.tool_id, ())]
        if tool.group not in groups and tool.parent_group not in groups:
            raise Forbidden(f"{tool.tool_id} is in the group {tool.group}, which is new to {service}: ask an admin.")
        if earlier_specs and (tool.effect, tool.group) not in {(old.effect, old.group) for old in earlier_specs}:
            raise Forbidden(f"{tool.tool_id} changes its effect or group: ask an admin to register it.")
        if earlier_specs and all(set(old.dangers) != set(tool.dangers) for old in earlier_specs):
            raise Forbidden(f"{tool.tool_id} changes its dangers: ask an admin to register it.")
        compensation = tool.compensate
        is_external = compensation and compensation.tool not in own_tool_ids
        if compensation and is_external and all(old.compensate != compensation for old in earlier_specs):
            raise Forbidden(f"{tool.tool_id} is compensated by {compensation.tool}, of another service: ask an admin.")


def register_release(catalog: Catalog, spec: ServiceSpec, *, by_admin: bool) -> CatalogChanges:
    """Return the changes that register `spec`, or none if it is already registered.

    A draft can be replaced freely. Raise Conflict if the tools or schemas of a published version would change.
    """
    name = f"{spec.service_name}@{spec.version}"
    existing_release = catalog.releases.get(name)
    if existing_release and existing_release.state in ("retiring", "retired"):
        raise Conflict(f"{name} is {existing_release.state}; register a new version.")
    registered_tools = catalog.tools.get(name, {})
    tools = {tool.tool_id: tool for tool in spec.tools}
    mismatched_ids = sorted(registered_tools.keys() ^ tools.keys())
    if existing_release and existing_release.rollout and mismatched_ids:
        raise Conflict(
            f"{name} was published, so it cannot gain or lose tools ({', '.join(mismatched_ids[:10])}). "
            "Give it a new version.",
            code="schema_changed",
        )
    for tool in spec.tools:
        _check_contract(catalog, spec.service_name, spec.version, tool)
        if len(encode(tool)) > limits.TOOL_BYTES:
            raise TooLarge(f"{tool.tool_id} is over the limit of {limits.TOOL_BYTES} bytes for one tool.")
        if tool.compensate and tool.compensate.tool not in tools and tool.compensate.tool not in catalog.tool_versions:
            raise InvalidInput(f"{tool.tool_id} is compensated by {tool.compensate.tool}, which does not exist.")
    check_new_tool_ids(catalog, spec, by_admin=by_admin)
    if not by_admin:
        _check_connector_authority(catalog, spec)
    fields = spec.model_dump(include={"concurrency_limit", "job_slots", "rate_limit", "base_url", "endpoint"})
    fields["endpoint"] = spec.endpoint or (existing_release and existing_release.endpoint)
    release = (existing_release or Release(service=spec.service_name, version=spec.version)).model_copy(update=fields)
    changes: CatalogChanges = {} if release == existing_release else {build_release_key(release): release}
    for tool_id in registered_tools.keys() | tools.keys():
        if tool_id not in registered_tools or registered_tools[tool_id].spec != tools.get(tool_id):
            changes[build_tool_key(release, tool_id)] = tools.get(tool_id)
    return changes


def publish_release(
    catalog: Catalog, release: Release, now: float, percent: int = 100, default: bool = False
) -> CatalogChanges:
    """Give `release` `percent` of its service's traffic. With `default`, make its major the default one."""
    if release.state in ("retiring", "retired"):
        raise Conflict(f"{release.name} is {release.state}; register a new version.")
    others = [other for other in catalog.get_releases(release.service) if other != release]
    if percent < 100 and not any(other.get_traffic_percent() == 100 for other in others):
        raise Conflict(f"A canary needs another version of {release.service} that is fully published.")
    current_major = catalog.get_default_major(release.service)
    becomes_default = current_major in (None, release.major) if release.default_at is None else current_major is None
    return update_release(
        release,
        state="published",
        note=None,
        rollout=release.rollout if release.get_traffic_percent() == percent else [*release.rollout, (now, percent)],
        default_at=now if becomes_default or (default and current_major != release.major) else release.default_at,
    )


def compute_state_token(catalog: Catalog, service: str) -> str:
    """Return a digest of the rollout of every version of `service`, which a publication or rollback depends on."""
    releases = catalog.get_releases(service)
    return compute_token([(release.name, release.state, release.rollout, release.default_at) for release in releases])


def check_rollback(catalog: Catalog, release: Release) -> str | None:
    """Return the reason why `release` cannot be rolled back, or None.

    Its sessions need a fully published version to return to. Unless `release` is a canary, that is an earlier one.
    """
    if release.state != "published":
        return f"{release.name} is {release.state}, not published."
    is_canary = release.get_traffic_percent() < 100
    for other in catalog.get_releases(release.service):
        is_earlier = parse_version(other.version) < parse_version(release.version)
        if other.get_traffic_percent() == 100 and (is_canary or is_earlier):
            return None
    return (
        f"{release.name} has no other published version to go back to: a rollback needs an earlier version that is "
        "fully published. `reach retire` stops it."
    )


def roll_back_release(catalog: Catalog, release: Release, now: float, note: str | None = None) -> CatalogChanges:
    """Return `release` to draft, so that its traffic goes to the previous published version."""
    if refusal := check_rollback(catalog, release):
        raise Conflict(refusal)
    return update_release(release, state="draft", rollout=[*release.rollout, (now, 0)], default_at=None, note=note)


def begin_retirement(release: Release, now: float) -> CatalogChanges:
    """Stop routing new calls to `release`. Calls that are already bound to it can finish."""
    if release.state in ("retiring", "retired"):
        return {}
    return update_release(release, state="retiring", rollout=[*release.rollout, (now, 0)])


def finish_retirement(catalog: Catalog, release: Release) -> CatalogChanges:
    changes = update_release(release, state="retired")
    for tool_id in catalog.tools.get(release.name, ()):
        changes[build_tool_key(release, tool_id)] = None
        # A release that was ever published keeps its tools until it is retired too.
        others = (version.release_name for version in catalog.tool_versions[tool_id])
        if not any(name != release.name and catalog.releases[name].rollout for name in others):
            changes[f"retired/{tool_id}"] = RetiredTool(service=release.service)
    return changes
