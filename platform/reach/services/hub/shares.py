"""Pure functions that divide a service's limits among its workers.

Invariant: a worker is granted only slots that no other worker may still be using, so the total never exceeds the limit.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reach.domain.catalog.items import Release
from reach.protocol.units import parse_rate
from reach.protocol.worker import CapacityShare
from reach.settings import RuntimeSettings

ROTATION_INTERVAL_S = 5


class WorkerLoad(NamedTuple):
    id: str
    version: str
    held: int
    degraded: bool = False
    calls: int = 0
    errors: int = 0


def is_standby(worker: WorkerLoad, workers: list[WorkerLoad]) -> bool:
    """Return whether `worker` is degraded while another worker of its version is healthy."""
    return worker.degraded and any(other.version == worker.version and not other.degraded for other in workers)


def compute_fair_shares(workers: list[WorkerLoad], limit: int, now: float) -> dict[str, int]:
    """Divide `limit` evenly among the serving workers, and return the slots by worker id.

    The first replica of each version has priority. A standby worker gets one slot for its probes if one is spare.
    """
    replica_counts: Counter[str] = Counter()
    ranked = []
    for worker in workers:
        if not is_standby(worker, workers):
            replica_counts[worker.version] += 1
            ranked.append((replica_counts[worker.version], worker.id))
    serving = [worker_id for _, worker_id in sorted(ranked, key=lambda pair: pair[0])]
    if len(replica_counts) > limit:  # There are fewer slots than versions, so the versions rotate.
        rotation = int(now / ROTATION_INTERVAL_S) % len(replica_counts)
        serving = serving[rotation : len(replica_counts)] + serving[:rotation]
    standby_ids = [worker.id for worker in workers if is_standby(worker, workers)][: max(limit - len(serving), 0)]
    base_share, remainder = divmod(limit - len(standby_ids), len(serving))
    return dict.fromkeys(standby_ids, 1) | {
        name: base_share + (index < remainder) for index, name in enumerate(serving)
    }


def grant_slots(worker: WorkerLoad, workers: list[WorkerLoad], limit: int, now: float) -> int:
    """Return the fair share of `worker`, reduced to the slots of `limit` that no other worker holds."""
    free_slots = limit - sum(other.held for other in workers if other.id != worker.id)
    return max(min(compute_fair_shares(workers, limit, now).get(worker.id, 0), free_slots), 0)


def compute_rate_share(slots: int, limit: int, calls: int, seconds: float) -> float:
    """Return the calls per second for a worker with `slots` of `limit`, given a rate of `calls` per `seconds`.

    The calls per period are rounded down, so that the total fits any period. A worker with no slots is treated as
    having one, for the calls that it has already accepted.
    """
    calls_per_period = calls * max(slots, 1) / limit
    return (int(calls_per_period) or calls_per_period) / seconds


def compute_job_slots(
    worker: WorkerLoad, workers: list[WorkerLoad], limit: int, job_slots: int | None, now: float
) -> int:
    """Return the part of `job_slots` for `worker`. `job_slots` defaults to half of `limit`."""
    return compute_fair_shares(workers, job_slots or max(limit // 2, 1), now).get(worker.id, 0)


def compute_share(
    worker: WorkerLoad,
    workers: list[WorkerLoad],
    releases: Sequence[Release],
    runtime: RuntimeSettings,
    now: float,
    *,
    may_grow: bool,
) -> CapacityShare:
    """Return the share of `worker`, given all `workers` and `releases` of its service.

    Unless `may_grow`, the share has at most the slots that `worker` already holds.
    """
    # All versions call the same backend, so the strictest running version sets the limits.
    versions = {other.version for other in workers}
    running = {release.version: release for release in releases if release.version in versions}
    limit = min(release.concurrency_limit or runtime.concurrency_limit for release in running.values())
    rates = [parse_rate(release.rate_limit) for release in running.values() if release.rate_limit]
    slots = min(grant_slots(worker, workers, limit, now), limit if may_grow else worker.held)
    return CapacityShare(
        slots=slots,
        job_slots=min(slots, compute_job_slots(worker, workers, limit, running[worker.version].job_slots, now)),
        has_peers=any(other.id != worker.id and other.version == worker.version for other in workers),
        standby=is_standby(worker, workers) or not compute_fair_shares(workers, limit, now).get(worker.id),
        rate_per_s=min((compute_rate_share(slots, limit, *rate) for rate in rates), default=None),
        heartbeat_s=runtime.heartbeat,
    )
