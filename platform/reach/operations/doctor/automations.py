"""Reports the schedules and triggers that cannot run, and the events that are held."""

from collections.abc import AsyncIterator

from pydantic_core import from_json

from reach.operations.doctor.findings import DoctorFinding, format_names
from reach.protocol.errors import Unavailable
from reach.runtime.hub_client import HubClient


async def check_automations(hub: HubClient) -> AsyncIterator[DoctorFinding]:
    """Yield nothing for a section that is empty."""
    for section in ("schedules", "triggers"):
        try:
            rows = from_json(await hub.request("GET", f"/v1/{section}", timeout_s=20))
        except Unavailable as error:
            yield DoctorFinding("skipped", section, f"The {section} cannot be listed: {error.message}")
            continue
        names_by_error: dict[str, list[str]] = {}
        for row in rows:
            if row["error"]:
                names_by_error.setdefault(row["error"], []).append(row["name"])
        for message, names in names_by_error.items():
            yield DoctorFinding("fault", section, f"{format_names(names)} cannot run. {message}")
        if held_names := [row["name"] for row in rows if row.get("held_count")]:
            fix = "See `reach triggers events NAME --state held`, and then release or discard them."
            yield DoctorFinding("warning", section, f"Events of {format_names(held_names)} are held.", fix)
        elif rows and not names_by_error:
            yield DoctorFinding("ok", section, f"All {len(rows)} {section} can run.")
