import tomllib
from pathlib import Path

import pytest

from reach.cli import mcp
from reach.protocol.errors import InvalidInput


def test_an_old_mcp_package_is_refused_with_the_version_that_the_extra_requires(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    [requirement] = project["optional-dependencies"]["mcp"]
    monkeypatch.setattr(mcp, "version", lambda _: "1.27.0rc1")
    with pytest.raises(InvalidInput, match=rf"1\.27\.0rc1 is installed: pip install '{requirement}'"):
        mcp.serve_mcp.main([], standalone_mode=False)
