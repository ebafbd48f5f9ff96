"""Generate a new connector that passes `lint` and `test` without edits."""

from importlib.resources import files
from pathlib import Path
from string import Template

from pydantic import TypeAdapter, ValidationError

from reach.manifest.diagnostics import PATTERN_HINTS
from reach.protocol.errors import Conflict, InvalidInput
from reach.protocol.units import Name


def scaffold_connector(name: str, output_directory: Path, *, python: bool) -> list[Path]:
    """Write the connector `name` and its test cases to `output_directory`, and return the two paths.

    Raise Conflict if either file exists.
    """
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise InvalidInput(f"{name!r} cannot name a service: {PATTERN_HINTS['service_name']}.") from None
    template_name = "python" if python else "manifest"
    templates = {
        output_directory / ("connector.py" if python else "connector.yaml"): f"{template_name}.txt",
        output_directory / "connector.test.yaml": f"{template_name}-cases.txt",
    }
    for path in templates:
        if path.exists():
            raise Conflict(f"{path} already exists; choose another name, or another directory with --dir.")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for path, template in templates.items():
            text = Template(files(__package__).joinpath("templates", template).read_text("utf-8"))
            path.write_text(text.substitute(name=name, variable=name.upper().replace("-", "_")), "utf-8")
    except OSError as error:
        raise InvalidInput(f"Cannot write to {output_directory}: {error.strerror}.") from None
    return list(templates)
