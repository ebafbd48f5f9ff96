"""Log configuration."""

import logging
import sys
import traceback
from typing import Any

import structlog

from reach.protocol.errors import InvalidInput


def format_traceback(exc_info: Any) -> str:
    """Return the frames and type of an exception and of its causes. Their messages may quote a caller's data."""
    sections = []
    summary: traceback.TracebackException | None = traceback.TracebackException(*exc_info, compact=True)
    while summary:
        sections.append("".join(summary.stack.format()) + summary.exc_type_str)
        summary = summary.__cause__ or summary.__context__
    return "\ncaused by:\n".join(sections)


class _LibraryFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return format_traceback(ei)


def configure_logs(level: str) -> None:
    """Log to standard error: as JSON lines, or as text on a terminal. Raises InvalidInput for a bad `level`."""
    if level.upper() not in logging.getLevelNamesMapping():
        raise InvalidInput(f"{level!r} is not a log level; use debug, info, warning or error.")
    handler = logging.StreamHandler()
    handler.setFormatter(_LibraryFormatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # It logs each failed reconnection, ten times a second; our own loops report an outage once.
    logging.getLogger("aiokafka").setLevel(logging.DEBUG if level.lower() == "debug" else logging.CRITICAL)
    render: Any = structlog.processors.JSONRenderer(ensure_ascii=False)
    if sys.stderr.isatty():
        render = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.ExceptionRenderer(format_traceback),
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level.lower()),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
