"""Adding examples to an overlay leaves the rest of its text as it is."""

import codecs
import json

import pytest
import yaml

from reach.protocol.errors import InvalidInput
from reach_connector.tooling.enrichment.overlay_editor import add_examples
from reach_connector.tooling.importers.overlays import read_examples

HEAD = "# 我们的修改 😀\noverlay: 1.1.0\nactions:\n  - target: $  # the root\n    update: {x-reach: {version: 1.10}}\n"
JSON_HEAD = {"overlay": "1.1.0", "info": {"title": "订单 😀"}, "actions": []}
EXAMPLES = {"shop.get": {"en": ["where is it?"], "zh": ["到哪了"]}, "shop.list": {"no": ["alle ordrer"]}}
OWN_EXAMPLES = {"shop.get": {"en": ["自己的"]}}
MERGED = EXAMPLES | {"shop.get": {"en": ["自己的"], "zh": ["到哪了"]}}
BLOCK = "x-reach-examples:\n    shop.get:\n        # reviewed\n        en:\n            - 自己的  # keep\n"


def is_subsequence(original, edited):
    remaining = iter(edited)
    return all(item in remaining for item in original)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD, EXAMPLES),
        (HEAD.rstrip("\n"), EXAMPLES),
        (HEAD + "# closing comment", EXAMPLES),
        ("---\n" + HEAD + "...\n", EXAMPLES),
        (HEAD + "x-notes: |\n  first\n  second\n\n", EXAMPLES),
        (HEAD + "x-reach-examples:\n", EXAMPLES),
        (HEAD + "x-reach-examples: {}\n", EXAMPLES),
        (HEAD + "x-reach-examples:\n  shop.get:  # rejected\n", EXAMPLES),
        (HEAD + BLOCK, MERGED),
        (BLOCK + HEAD, MERGED),
        ((HEAD + BLOCK).replace("\n", "\r\n"), MERGED),
        (HEAD + "x-reach-examples:\n  shop.get: {en: [自己的]}\n", MERGED),
        (json.dumps(JSON_HEAD), EXAMPLES),
        (json.dumps(JSON_HEAD | {"x-reach-examples": OWN_EXAMPLES}, indent=2, ensure_ascii=False), MERGED),
    ],
)
def test_examples_are_only_inserted(tmp_path, text, expected):
    file = tmp_path / "overlay.yaml"
    file.write_bytes(text.encode())
    add_examples(file, EXAMPLES)
    edited = file.read_bytes().decode()
    assert read_examples([file]) == expected
    assert is_subsequence(text, edited)
    assert is_subsequence([line for line in text.splitlines() if "#" in line], edited.splitlines())
    assert edited.count("\r\n") == ("\r\n" in text) * edited.count("\n")
    if text.startswith("{"):
        assert json.loads(edited)["x-reach-examples"] == expected


@pytest.mark.parametrize(("encoding", "mark"), [("utf-8-sig", codecs.BOM_UTF8), ("utf-16", codecs.BOM_UTF16)])
def test_the_encoding_the_mode_and_a_symbolic_link_are_kept(tmp_path, encoding, mark):
    file, link = tmp_path / "shared.yaml", tmp_path / "overlay.yaml"
    file.write_bytes((HEAD + BLOCK).encode(encoding))
    file.chmod(0o640)
    link.symlink_to(file)
    add_examples(link, EXAMPLES)
    assert read_examples([file]) == MERGED
    assert file.read_bytes().startswith(mark) and file.stat().st_mode & 0o777 == 0o640 and link.is_symlink()


def test_yaml_syntax_in_an_example_stays_text(tmp_path):
    texts = ["a: b", "- x", "# no", "!!python/object:os.system", "*alias", "null", "no", "1e3", "'\"{[", "😀 <<: &a"]
    file = tmp_path / "overlay.yaml"
    add_examples(file, {"shop.get": {"en": texts}})
    assert read_examples([file]) == yaml.safe_load(file.read_bytes())["x-reach-examples"] == {"shop.get": {"en": texts}}


def test_an_insertion_that_would_change_another_entry_is_refused(tmp_path):
    file = tmp_path / "overlay.yaml"
    file.write_text(text := HEAD + "x-reach-examples:\n  shop.get: &shared\n    en: [a]\n  shop.other: *shared\n")
    with pytest.raises(InvalidInput, match="without changing its other entries"):
        add_examples(file, EXAMPLES)
    assert file.read_text() == text
