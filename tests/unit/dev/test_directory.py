import pytest

from reach.dev.services import Services
from reach.protocol.errors import Conflict


def test_directory_with_conflicting_files_is_refused_and_unchanged(tmp_path):
    (tmp_path / "env").write_text("mine")
    with pytest.raises(Conflict, match="'env'"):
        Services(tmp_path).start()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
