import click
import pytest

from reach.cli.main import COMMANDS, reach


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_table_names_an_existing_command(name):
    command = reach.get_command(click.Context(reach), name)
    assert command.name == name
    assert command.help
