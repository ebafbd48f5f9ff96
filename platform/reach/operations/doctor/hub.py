"""Checks of the hub, of each configured key, and of what the hub returns for that key."""

import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json

from reach.domain.catalog.active_releases import get_active_releases
from reach.manifest.values import validate_endpoint
from reach.operations.doctor.automations import check_automations
from reach.operations.doctor.findings import UNTRUSTED_CERTIFICATE_FIX, DoctorFinding, check_clock_skew
from reach.operations.doctor.network import check_reachable, is_loopback
from reach.protocol.errors import Unauthenticated, Unavailable
from reach.protocol.keys import derive_admin_key, parse_identity
from reach.runtime.hub_client import HubClient
from reach.settings import Settings

ROUTER_TIMEOUT_S = 8
DEFAULT_PORTS = {"http": 80, "https": 443, "grpcs": 443, "kafka": 9092, "postgres": 5432, "postgresql": 5432}


async def check_hub(settings: Settings, endpoint: str | None) -> AsyncIterator[DoctorFinding]:
    if endpoint:
        yield await _check_backend(str(validate_endpoint(endpoint)))
    findings = await _check_health(settings)
    for finding in findings:
        yield finding
    if findings[0].status != "ok":
        return
    keys = {
        f"REACH_{name.upper()}": settings.get_required(name) for name in ("key", "admin_key") if getattr(settings, name)
    }
    if settings.secret:
        keys["REACH_SECRET"] = derive_admin_key(settings.get_required("secret"))
    if not keys:
        yield DoctorFinding(
            "fault", "key", "There is no key.", "Set REACH_KEY to the key that your administrator gave you."
        )
    checked_keys = set()
    for setting, key in keys.items():
        if key not in checked_keys:
            checked_keys.add(key)
            async for finding in _check_key(settings, setting, key.strip(), has_own_endpoint=bool(endpoint)):
                yield finding


async def _check_health(settings: Settings) -> list[DoctorFinding]:
    url = urlsplit(settings.url)
    if url.scheme not in ("http", "https") or not url.hostname:
        return [
            DoctorFinding(
                "fault", "hub", "REACH_URL is not an HTTP address.", "Write it like https://reach.example.com."
            )
        ]
    if fault := await check_reachable(
        "hub", "the hub", url.hostname, url.port or DEFAULT_PORTS[url.scheme], "REACH_URL"
    ):
        return [fault]
    base_url, requested_at = settings.url.rstrip("/"), time.time()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
            session.get(f"{base_url}/healthz", ssl=settings.build_ssl_context(), allow_redirects=False) as reply,
        ):
            is_hub = reply.status == 200 and await reply.content.read(10) == b"ok"
    except aiohttp.ClientConnectorCertificateError as error:
        detail = f"The certificate of {base_url} is not trusted: {error.certificate_error}"
        return [DoctorFinding("fault", "hub", detail, UNTRUSTED_CERTIFICATE_FIX)]
    except (aiohttp.ClientError, OSError) as error:
        detail = f"{base_url} does not speak {url.scheme.upper()} ({type(error).__name__})."
        return [DoctorFinding("fault", "hub", detail, "Check the port, and http or https, in REACH_URL.")]
    if not is_hub:
        detail = f"{base_url}/healthz returned status {reply.status}, and not a hub's response."
        return [DoctorFinding("fault", "hub", detail, "Correct REACH_URL, or the proxy in front of the hub.")]
    findings = [DoctorFinding("ok", "hub", f"The hub answers at {base_url}.")]
    if date := reply.headers.get("Date"):
        # The header is truncated to seconds, and the server refreshes it once a second, or less often under load.
        findings.append(
            check_clock_skew("the hub", requested_at - 5, time.time(), parsedate_to_datetime(date).timestamp())
        )
    return findings


async def _check_key(
    settings: Settings, setting: str, key: str, *, has_own_endpoint: bool
) -> AsyncIterator[DoctorFinding]:
    hub = HubClient(settings, key)
    try:
        kind, name, _ = parse_identity(key)
        identity = from_json(await hub.request("GET", "/v1/whoami"))
        yield DoctorFinding("ok", "key", f"The hub accepts {setting}, for the {kind} {name}.")
        if kind == "agent":
            yield await _check_agent_tools(hub, name)
        elif kind in ("connector", "admin"):
            releases = from_json(await hub.request("GET", "/v1/releases"))
            async for finding in _check_releases(
                releases, is_own=kind == "connector", check_backends=not has_own_endpoint
            ):
                yield finding
        if any(grant["services"] is None for grant in identity.get("grants", ())):  # A team cannot read rules.
            async for finding in _check_rules(hub):
                yield finding
            async for finding in check_automations(hub):
                yield finding
    except Unauthenticated as error:
        fix = "Copy the whole key, check that REACH_URL is its installation, or ask for another: `reach key rotate`."
        if setting == "REACH_SECRET":
            fix = "Give every platform process the same REACH_SECRET."
        yield DoctorFinding("fault", "key", f"{setting} is refused. {error.message}", fix)
    except Unavailable as error:
        fix = "Run `reach doctor` where the hub runs."
        yield DoctorFinding("fault", "hub", f"The hub is unavailable. {error.message}", fix)
    finally:
        await hub.close()


async def _check_rules(hub: HubClient) -> AsyncIterator[DoctorFinding]:
    unmatched_rules = from_json(await hub.request("GET", "/v1/policy/unmatched"))
    for rule in unmatched_rules:
        if rule["rule"].startswith("budget:"):
            detail = f"A budget does not fit the catalog: {rule['reason']}."
            yield DoctorFinding("warning", "policy", detail, "Correct it in its file, and apply that again.")
            continue
        effect = "restricts" if rule["restricts"] else "allows"
        detail = f"The rule {rule['rule']!r} {effect} less than it names: {rule['reason']}."
        yield DoctorFinding(
            "warning", "policy", detail, f"Add a corrected rule, and run `reach policy remove {rule['id']}`."
        )
    if not unmatched_rules:
        yield DoctorFinding("ok", "policy", "Every rule matches an agent and a tool.")


async def _check_agent_tools(hub: HubClient, agent: str) -> DoctorFinding:
    """Send a `find` intent for `agent`. It follows a call's path as far as a router, and invokes no tool."""
    intent = {"find": {"limit": 1}, "ttl_s": ROUTER_TIMEOUT_S}
    query = {"wait": ROUTER_TIMEOUT_S}
    result = from_json(await hub.request("POST", "/v1/intents", intent, query=query, timeout_s=ROUTER_TIMEOUT_S + 10))
    if result["status"] != "ok":
        detail = f"No router answered within {ROUTER_TIMEOUT_S} s: the call is {result['status']}."
        return DoctorFinding(
            "fault", "calls", detail, "Start `reach router`, or run `reach doctor` where the hub runs."
        )
    if not result["payload"]["tools"]:
        fix = f"Have a rule added, such as: reach policy add 'agent:{agent};resource:GROUP;action:read'"
        return DoctorFinding("fault", "calls", f"A router answers, but no rule allows {agent} any published tool.", fix)
    return DoctorFinding("ok", "calls", f"A router answers, and {agent} has tools that it may call.")


async def _check_releases(
    releases: list[dict[str, Any]], *, is_own: bool, check_backends: bool
) -> AsyncIterator[DoctorFinding]:
    active_ids = get_active_releases({release["connector_id"]: release["percent"] for release in releases})
    if is_own and not active_ids:
        fix = "Run `reach publish SERVICE`." if releases else "Run `reach register FILE --publish`."
        yield DoctorFinding("warning", "connector", "No version of this service is published.", fix)
    active_releases = [release for release in releases if release["connector_id"] in active_ids]
    for release in active_releases or (releases[-1:] if is_own else []):
        address = release.get("endpoint") or release.get("base_url")
        if release["connector_id"] in active_ids:
            yield _check_release_workers(release, address)
        # Backends may be unreachable from the platform's network, so connect only with the connector's own key.
        if is_own and check_backends and address:
            yield await _check_backend(address)


def _check_release_workers(release: dict[str, Any], address: str | None) -> DoctorFinding:
    name, replicas, faults = release["connector_id"], len(release["replicas"]), release["faults"]
    if not replicas:
        fix = "Run `reach connector run FILE` for that version, or withdraw it with `reach rollback` or `reach retire`."
        return DoctorFinding("fault", "connector", f"{name} is published, but no worker runs it.", fix)
    if not faults:
        return DoctorFinding("ok", "connector", f"{name} has {replicas} worker(s).")
    fix = "Check its backend, and run `reach doctor` where the connector runs."
    if address and is_loopback(urlsplit(address).hostname or ""):
        fix = f"It is registered at {address}, which in a container is the container itself. Run it with --endpoint."
    tool, fault = next(iter(faults.items()))
    return DoctorFinding(
        "fault" if release["degraded"] else "warning", "connector", f"{name}: {tool} fails: {fault}", fix
    )


async def _check_backend(address: str) -> DoctorFinding:
    url = urlsplit(address)
    first_address = urlsplit("//" + url.netloc.partition(",")[0])
    if not (first_address.hostname and (port := first_address.port or DEFAULT_PORTS.get(url.scheme))):
        return DoctorFinding("skipped", "backend", f"{address} has no port to connect to.")
    fault = await check_reachable("backend", "the backend", first_address.hostname, port, "the connector's --endpoint")
    return fault or DoctorFinding("ok", "backend", f"The backend accepts connections at {address}.")
