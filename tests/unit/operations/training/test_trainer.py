import pytest

from reach.domain.routing.types import Candidate, Route, RoutingEntry, RoutingFeedback
from reach.operations.training.datasets import LabelledQuery
from reach.operations.training.trainer import (
    MAX_ROWS_PER_AGENT_AND_TOOL,
    DatasetSplit,
    compare_routes,
    split_dataset,
    train_model,
)
from reach.protocol.errors import InvalidInput

TOOLS = [RoutingEntry(f"tool{n}@1", f"tool{n}", f"tool{n}", "") for n in range(4)]


def test_no_text_is_on_both_sides_of_the_split():
    rows = [
        RoutingFeedback(f"{n}{form}", "ann", form.format(n), "tool0", trusted=True)
        for n in range(40)
        for form in ("shelf {} P-1000", "Shelf {}, P-2000?")
    ]
    data = split_dataset([RoutingEntry("tool0@1", "tool0", "", "", tuple(f"SHELF {n}" for n in range(40)))], rows)
    holdout_numbers = {query.text.split()[1].strip(",") for query in data.queries}
    training_numbers = {
        text.split()[1].strip(",") for text in [*data.entries[0].examples, *(row.text for row in data.feedback)]
    }
    assert holdout_numbers and training_numbers and not holdout_numbers & training_numbers


def test_training_rows_are_capped_per_agent():
    data = split_dataset(TOOLS, [RoutingFeedback(str(n), "eve", f"text {n}", "tool0") for n in range(1000)])
    assert len(data.feedback) + len(data.queries) == MAX_ROWS_PER_AGENT_AND_TOOL


@pytest.mark.parametrize(
    ("old", "new", "better", "reason"),
    [
        ("rwwwwww", "rrrrrrr", True, "6 held-back texts gained"),
        ("rrrrrww", "rrrrrrr", False, "no clear gain"),
        ("rrrrrrr", "rrrrrrr", False, "no clear gain"),
        ("Rwwwwwww", "RrrrrrrW", False, "precision of automatic routes fell to 50"),
        ("rwwwwwwwww", "wrrrrrrrrr", False, "worse on the catalog's examples"),
    ],
)
def test_only_a_clear_and_safe_gain_is_better(old, new, better, reason):
    """Each letter is one route: r(ight) or w(rong), in upper case if automatic. Only the first label is trusted."""

    def build_routes(letters):
        return [
            Route("auto" if letter.isupper() else "confirm", (Candidate(letter, letter.lower(), 0, 0, 0),), 0, "")
            for letter in letters
        ]

    data = DatasetSplit([], [], [LabelledQuery(text="", expect=("r",))] * len(old), [n == 0 for n in range(len(old))])
    verdict = compare_routes(data, build_routes(old), build_routes(new))
    assert verdict[0] == better
    assert reason in verdict[1]


def test_training_rejects_too_little_feedback_and_a_nonempty_directory(tmp_path):
    feedback = [RoutingFeedback(str(n), "admin", f"text {n}", f"tool{n % 4}", trusted=True) for n in range(8)]
    with pytest.raises(InvalidInput, match="Too little feedback"):
        train_model(TOOLS, feedback, "unused", tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InvalidInput, match="in use"):
        train_model(TOOLS, feedback, "unused", tmp_path)
