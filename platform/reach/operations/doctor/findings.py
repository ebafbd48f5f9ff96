"""The result type of a check, and helpers that several checks share."""

from typing import Literal, NamedTuple

# A lease lasts 15 s by default, and a call's TTL can be as short.
SKEW_WARNING_S, SKEW_FAULT_S = 1.0, 5.0
UNTRUSTED_CERTIFICATE_FIX = "Set REACH_CA_FILE to its authority, and use a host name that it lists."


class DoctorFinding(NamedTuple):
    status: Literal["ok", "skipped", "warning", "fault"]
    check: str
    detail: str
    fix: str | None = None


def check_clock_skew(server_name: str, requested_at: float, received_at: float, server_time: float) -> DoctorFinding:
    """Compare `server_time` with the local interval from `requested_at` to `received_at`, so latency never counts as
    skew.
    """
    skew_s = server_time - min(max(server_time, requested_at), received_at)
    if abs(skew_s) <= SKEW_WARNING_S:
        return DoctorFinding("ok", "clock", f"The clock of {server_name} agrees with this one.")
    return DoctorFinding(
        "fault" if abs(skew_s) > SKEW_FAULT_S else "warning",
        "clock",
        f"The clock of {server_name} is {abs(skew_s):.0f} s {'ahead of' if skew_s > 0 else 'behind'} this one, "
        "so calls expire early or late.",
        "Run NTP or chrony on both machines.",
    )


def format_names(names: list[str], max_count: int = 5) -> str:
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
