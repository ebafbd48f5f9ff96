import subprocess

import pytest

from reach.protocol.errors import InvalidInput
from reach.runtime.env_file import format_env_file, read_env_file

VALUES = ["", "redis://127.0.0.1:1/0", "a b #c", "/home/o'brien", "${HOME} `id`", "a\\b $c", 'a\\\\"\\n', "a\\", "订单"]


def test_a_shell_and_python_read_the_values_that_were_written(tmp_path):
    variables, path = {f"V{index}": value for index, value in enumerate(VALUES)}, tmp_path / "env"
    path.write_text(format_env_file(variables))
    assert read_env_file(path) == variables
    script = f'set -a; . "$0"; for name in {" ".join(variables)}; do printenv $name; done'
    assert subprocess.check_output(["sh", "-c", script, path], text=True).splitlines() == VALUES


@pytest.mark.parametrize("value", ["a\nb", "it's $5"])
def test_a_value_that_cannot_be_quoted_is_rejected(value):
    with pytest.raises(InvalidInput, match="REACH_X has"):
        format_env_file({"REACH_X": value})
