"""`reach eval`."""

from dataclasses import asdict
from pathlib import Path

import click

from reach.cli.output import json_option, print_json, print_rows


@click.command("eval")
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--feedback", is_flag=True, help="Learn from DIR/feedback.jsonl first.")
@click.option("--model", help="A sentence-transformers name or directory, instead of the default.")
@json_option
def evaluate_routing(directory: Path, feedback: bool, model: str | None, as_json: bool) -> None:
    """Score routing on DIR/tools.jsonl and DIR/queries.jsonl. Needs no servers."""
    from reach.domain.routing.index import ToolIndex
    from reach.embedding.encoder import DEFAULT_MODEL, load_encoder
    from reach.operations.training import evaluation
    from reach.operations.training.datasets import read_dataset

    dataset = read_dataset(directory, feedback)
    model = model or DEFAULT_MODEL
    if not as_json:
        click.echo(f"Routing with {model}. A first run exports the model and embeds every tool.", err=True)
    index = ToolIndex(load_encoder(model))
    index.sync(dataset.entries, dataset.feedback)
    report = asdict(evaluation.evaluate_index(index, dataset.queries)) | {"tools": len(dataset.entries)}
    if as_json:
        print_json(report | {"model": model})
    else:
        rows = [{"measure": name, "value": "n/a" if value is None else value} for name, value in report.items()]
        print_rows(rows, ["measure", "value"])
