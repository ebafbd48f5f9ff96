import json

import pytest
from click.testing import CliRunner

from reach.cli.evaluate import evaluate_routing
from reach.protocol.errors import InvalidInput


def write_jsonl(path, rows):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows)
    path.write_text(lines, encoding="utf-8-sig", newline="")


@pytest.fixture
def dataset_directory(tmp_path, shop_entries, encoder):
    tools = [
        {"tool_id": entry.tool_id, "name": entry.name, "description": entry.description, "examples": entry.examples}
        for entry in shop_entries
    ]
    write_jsonl(tmp_path / "tools.jsonl", tools)
    queries = {
        "is P-1000 in stock": ["stock.query"],
        "这个B20417还有没有货": ["price.query", "stock.query"],
        "where is my package": ["order.status"],  # Routed to shipment.track: a wrong automatic route.
        "hum the blue tune": ["stock.query"],
        "tell me a joke": [],
        "B20417什么价格": [],  # Routed although labelled out of scope.
    }
    write_jsonl(tmp_path / "queries.jsonl", [{"text": text, "expect": expect} for text, expect in queries.items()])
    write_jsonl(tmp_path / "feedback.jsonl", [{"text": "hum the blue tune!", "expect": ["stock.query"]}])
    return tmp_path


def run_eval_command(*arguments):
    return CliRunner().invoke(evaluate_routing, list(map(str, arguments)), catch_exceptions=False).stdout


def test_eval_counts_each_kind_of_error(dataset_directory):
    expected = {"top1": 0.5, "recall5": 0.75, "auto_rate": 0.75, "auto_precision": 0.5, "out_of_scope_auto_rate": 0.5}
    assert json.loads(run_eval_command(dataset_directory, "--json")).items() >= expected.items()
    assert ["auto_rate", "0.75"] in [line.split() for line in run_eval_command(dataset_directory).splitlines()]


def test_feedback_is_used_only_when_asked_for(dataset_directory):
    assert json.loads(run_eval_command(dataset_directory, "--json", "--feedback"))["top1"] == 0.75


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("queries.jsonl", b'\n{"text": "a"}', "queries.jsonl, line 2: expect: Field required"),
        ("queries.jsonl", b'{"text": "a", "expect": ["nope"]}', "line 1: 'nope' is not in tools.jsonl"),
        ("queries.jsonl", b"{text}", "line 1: Invalid JSON"),
        ("queries.jsonl", b"\n", "is empty"),
        ("tools.jsonl", b'{"tool_id": "a", "description": ""}\n' * 2, "line 2: the tool 'a' is listed twice"),
        ("tools.jsonl", b"\xff\xfe{", "not UTF-8"),
        ("feedback.jsonl", None, "Cannot read .*feedback.jsonl"),
    ],
)
def test_an_invalid_file_is_named(dataset_directory, name, content, message):
    (dataset_directory / name).unlink()
    if content:
        (dataset_directory / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        run_eval_command(dataset_directory, "--feedback")
