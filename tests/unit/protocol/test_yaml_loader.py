import json

import pytest

from reach.manifest import parse_manifest
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import load_yaml


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_json_keeps_escaped_surrogate_pairs_and_the_text_of_numbers(prefix):
    document = load_yaml((prefix + r'{"a": "\ud83d\ude00", "b": "\\ud83d", "version": 1.10}').encode(), "file")
    assert (document["a"], document["b"], document["version"].text) == ("😀", r"\ud83d", "1.10")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1,\n"a": 2}', "file, line 2: 'a' appears twice"),
        (rb'{"a": "\ud83d"}', "file, line 1"),
        (b'{"a": 1,\n"b": [}', "file, line 2"),
    ],
)
def test_an_error_in_json_names_its_line(content, message):
    with pytest.raises(InvalidInput, match=message):
        load_yaml(content, "file")


def test_an_error_after_a_surrogate_pair_in_a_json_manifest_names_its_line():
    manifest = {"description": "😀", "service_name": "shop", "version": "one", "tools": [{}]}
    with pytest.raises(InvalidInput, match="file, line 4: version"):
        parse_manifest(json.dumps(manifest, indent=1).encode(), "file")
