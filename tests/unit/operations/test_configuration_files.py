import pytest

from reach.operations.configuration_files import read_configuration_files
from reach.protocol.errors import InvalidInput


def test_a_directory_gives_its_visible_yaml_and_json_files(tmp_path):
    for name in ("a.yaml", "team/b.YML", "team/c.json", "README.md", ".github/ci.yaml", ".hidden.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    expected = [str(tmp_path / name) for name in ("a.yaml", "team/b.YML", "team/c.json")]
    assert list(read_configuration_files(tmp_path)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encodings_give_the_same_text(tmp_path, encoding):
    (path := tmp_path / "a.yaml").write_text("group: 店", encoding)
    assert read_configuration_files(path) == {str(path): "group: 店"}


def test_an_empty_directory_or_an_unreadable_file_is_an_error(tmp_path):
    with pytest.raises(InvalidInput, match="has no file"):
        read_configuration_files(tmp_path)
    (tmp_path / "a.yaml").write_text("rules: []\n# café", "cp1252")
    with pytest.raises(InvalidInput, match=r"a\.yaml, line 2: this is not UTF-8"):
        read_configuration_files(tmp_path)
    (tmp_path / "0.yaml").symlink_to("missing")
    with pytest.raises(InvalidInput, match=r"Cannot read .*0\.yaml"):
        read_configuration_files(tmp_path)
