"""Training a routing model on the hub's feedback, and promoting it."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from pydantic import TypeAdapter

from reach.domain.routing.types import RoutingEntry, RoutingFeedback
from reach.embedding.encoder import DEFAULT_MODEL, get_export_directory
from reach.operations.hub_requests import request_hub
from reach.operations.training import trainer


def train_and_promote(
    output_directory: Path | None, steps: int | None, on_progress: Callable[[str], None], *, dry_run: bool
) -> dict[str, Any]:
    """Train a model, promote it if it is better and not `dry_run`, and return the comparison.

    A model that is not better is deleted, unless `output_directory` is given.
    """
    data = request_hub("GET", "/v1/model/training-data")
    trained = trainer.train_model(
        TypeAdapter(list[RoutingEntry]).validate_python(data["entries"]),
        TypeAdapter(list[RoutingFeedback]).validate_python(data["feedback"]),
        data["model"] or DEFAULT_MODEL,
        output_directory or user_data_path("reach") / "models" / f"trained-{datetime.now(UTC):%Y%m%d-%H%M%S}",
        steps=steps,
        on_progress=on_progress,
    )
    promoted, is_kept = trained.better and not dry_run, trained.better or output_directory is not None
    if promoted:
        request_hub("POST", "/v1/model", {"model": trained.model, "replaces": data["model"]})
    if not is_kept:
        for directory in (get_export_directory(trained.model), trained.model):
            shutil.rmtree(directory, ignore_errors=True)
    return {**asdict(trained), "promoted": promoted, "model": trained.model if is_kept else None}
