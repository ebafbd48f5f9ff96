"""Tracks for how long some hub has been running. A lease must not expire while its worker had no hub to renew at."""

from reach.storage.database import Connection

RECORD_HEARTBEAT = """
    update hub_pulse set seen_at = now(), since = case when seen_at < now() - interval '3 s' then now() else since end
"""
SELECT_UPTIME = """
    select case when seen_at < now() - interval '3 s' then 0 else extract(epoch from now() - since) end from hub_pulse
"""


async def get_hub_uptime_s(connection: Connection) -> float:
    """Return the seconds since the last gap in the hubs' heartbeats, or 0 during a gap."""
    [(seconds,)] = await (await connection.execute(SELECT_UPTIME)).fetchall()
    return float(seconds)
