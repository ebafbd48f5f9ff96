"""The inputs and results of routing. Importing this module loads no numerical library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

RouteOutcome = Literal["auto", "confirm", "no_match"]
BELOW_THRESHOLD = "below the threshold"


@dataclass(frozen=True)
class RoutingEntry:
    """One version of one tool."""

    key: str  # tool_id@version
    tool_id: str
    name: str
    description: str
    examples: tuple[str, ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)  # JSON Schema
    exclude_keywords: tuple[str, ...] = ()
    live: bool = True  # False for a draft or retired tool, which does not block automatic routes while hidden.
    writes: bool = False
    deletes: bool = False  # The tool declares the danger `deletes`.
    method: str = ""  # Of an HTTP tool, like `path`.
    path: str = ""
    group: str = ""


@dataclass(frozen=True)
class RoutingFeedback:
    """One agent's feedback on one text. With empty `text`, it holds the tool's outcome score for that agent."""

    id: str
    agent: str
    text: str
    tool_id: str | None  # None: no tool fits this text.
    useful: bool = True  # False: this tool was wrong for this text.
    weight: float = 1.0  # From 0 to 1. A success has less weight than a correction.
    trusted: bool = False  # From an administrator; applies to every agent with full weight.


@dataclass(frozen=True)
class Candidate:
    """A tool that may fit. `score` is `semantic + keyword + feedback`."""

    key: str
    tool_id: str
    score: float
    semantic: float
    keyword: float
    feedback: float = 0.0  # The adjustment from untrusted feedback, negative feedback and outcomes.
    named: bool = False  # The text contains the tool's id or name, which ranks it first regardless of score.
    equivalent: bool = False  # One of at least two candidates, the first included, that do the same job.


@dataclass(frozen=True)
class Route:
    outcome: RouteOutcome
    candidates: tuple[Candidate, ...]  # Best first.
    confidence: float  # The estimated probability that the first candidate is correct.
    reason: str
    exclusion_reasons: Mapping[str, str] = field(default_factory=dict)  # Entry key -> why it is not a candidate.
    revision: int | None = None  # The lessons revision of the index, if its owner tracks one.
