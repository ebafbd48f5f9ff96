import subprocess
import sys

import pytest

from reach.protocol.errors import Unavailable
from reach.toolchain.cache import ensure_cached
from support.waiting import wait_until

FETCH_SCRIPT = """
import sys, pathlib
from reach.toolchain.cache import ensure_cached
ensure_cached("tool", pathlib.Path(sys.argv[1]), lambda directory, _: ["sh", "-c", sys.argv[2], directory])
"""


def start_fetch(directory, script):
    return subprocess.Popen([sys.executable, "-c", FETCH_SCRIPT, directory, script])


def test_concurrent_fetches_download_once(tmp_path):
    fetches = [start_fetch(tmp_path / "tool", 'echo once >> "$0.count"; sleep 0.5') for _ in range(2)]
    assert [fetch.wait() for fetch in fetches] == [0, 0]
    assert (tmp_path / "tool.count").read_text() == "once\n"


def test_killed_fetch_restarts_from_an_empty_directory(tmp_path):
    directory = tmp_path / "tool"
    with start_fetch(directory, 'touch "$0/half"; sleep 0.5; touch "$0/late" "$0.ended"') as fetch:
        wait_until((directory / "half").exists)
        fetch.kill()
    ensure_cached("tool", directory, lambda directory, _: ["touch", directory / "whole"])
    wait_until((tmp_path / "tool.ended").exists)
    assert [path.name for path in directory.glob("[!.]*")] == ["whole"]


def test_failed_fetch_shows_its_log_and_is_not_cached(tmp_path):
    for _ in range(2):
        with pytest.raises(Unavailable, match="no route"):
            ensure_cached("tool", tmp_path / "tool", lambda *_: ["sh", "-c", "echo no route; exit 1"])
