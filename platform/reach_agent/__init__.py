"""The agent SDK: call business systems through Reach, over HTTP or Kafka."""

from reach.protocol.errors import Forbidden, InvalidInput, ReachError, Unauthenticated, Unavailable
from reach.protocol.intent import Snapshot
from reach.protocol.json_codec import ExactDecimal
from reach_agent.blocking import Event, Job, ReachClient, Result, Session, Toolbox
from reach_agent.calls import AsyncJob, AsyncResult
from reach_agent.client import AsyncReachClient
from reach_agent.events import AsyncEvent
from reach_agent.model_endpoint import ModelEndpoint
from reach_agent.plan import Plan, expr
from reach_agent.repair import RepairRequest
from reach_agent.session import AsyncSession
from reach_agent.snapshot import SnapshotDrift
from reach_agent.toolbox import AsyncToolbox, ToolReply

__all__ = [
    "AsyncEvent",
    "AsyncJob",
    "AsyncReachClient",
    "AsyncResult",
    "AsyncSession",
    "AsyncToolbox",
    "Event",
    "ExactDecimal",
    "Forbidden",
    "InvalidInput",
    "Job",
    "ModelEndpoint",
    "Plan",
    "ReachClient",
    "ReachError",
    "RepairRequest",
    "Result",
    "Session",
    "Snapshot",
    "SnapshotDrift",
    "ToolReply",
    "Toolbox",
    "Unauthenticated",
    "Unavailable",
    "expr",
]
