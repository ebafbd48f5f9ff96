"""Parses configuration files. Each error names its file and line."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from pydantic import ValidationError

from reach.domain.configuration.sections import SECTIONS, Section
from reach.manifest.diagnostics import (
    MAX_SHOWN_DIAGNOSTICS,
    KeyPath,
    ManifestSource,
    explain_validation_error,
    list_model_keys,
)
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import DOCUMENT_LIMITS_MESSAGE, exceeds_document_limits, load_yaml

NAME_PATTERN_START = "^[A-Za-z][A-Za-z0-9_-]{0,63}"
NAME_HINT = "start with a letter, and use up to 64 ASCII letters, digits, _ and -"


class Declaration(NamedTuple):
    entry: Any
    source: ManifestSource
    path: KeyPath

    @property
    def location(self) -> str:
        return _format_location(self.source, self.path)


# By section key, then by name. A section that no file has is absent.
Declarations = dict[str, dict[str, Declaration]]


def _format_location(source: ManifestSource, path: KeyPath) -> str:
    return f"{source.name}, line {source.find_line(path)}"


def raise_errors(messages: Iterable[str]) -> None:
    """Raise InvalidInput with the first of `messages`, one on each line, unless there is none."""
    if shown := list(islice(messages, MAX_SHOWN_DIAGNOSTICS)):
        raise InvalidInput("\n".join(shown), code="bad_configuration")


def parse_files(contents_by_name: Mapping[str, str]) -> Declarations:
    """Return what the files declare together. Raise InvalidInput for an invalid file, or if none has a section."""
    declarations: Declarations = {}
    sources = [ManifestSource(content.encode(), name) for name, content in contents_by_name.items()]
    raise_errors(message for source in sources for message in _add_file(declarations, source))
    if not declarations:
        names = ", ".join(islice(contents_by_name, 3)) or "the request"
        raise_errors([f"Nothing is declared in {names}. Write any of the keys {', '.join(SECTIONS)}."])
    return declarations


def _add_file(declarations: Declarations, source: ManifestSource) -> Iterator[str]:
    """Add the entries of `source` to `declarations`, and yield a message for each error."""
    document = load_yaml(source.content, source.name)
    if document is None:
        return
    if not isinstance(document, dict):
        yield f"{_format_location(source, [])}: put each list under one of the keys {', '.join(SECTIONS)}"
        return
    yield from parse_document(declarations, document, source, SECTIONS)


def parse_document(
    declarations: Declarations, document: dict[str, Any], source: ManifestSource, sections: dict[str, Section]
) -> Iterator[str]:
    """Like `_add_file`, for the `document` that was loaded from `source`, which may have only `sections`."""
    if exceeds_document_limits(document):
        yield f"{source.name}: {DOCUMENT_LIMITS_MESSAGE}"
        return
    for key, definitions in document.items():
        if key == "$schema":
            continue
        if key not in sections:
            similar_keys = difflib.get_close_matches(str(key).lower(), sections, 1)
            remedy = f"did you mean {similar_keys[0]}?" if similar_keys else f"the keys are {', '.join(sections)}"
            yield f"{_format_location(source, [key])}: {key}: unknown key; {remedy}"
        elif not isinstance(definitions, list):
            yield f"{_format_location(source, [key])}: {key}: should be a list; for none, write `{key}: []`"
        else:
            declared = declarations.setdefault(key, {})
            for index, definition in enumerate(definitions):
                for path, message in _add_entry(declared, sections[key], definition, source, [key, index]):
                    keys = ".".join(map(str, [key, *path]))
                    yield f"{_format_location(source, [key, index, *path])}: {keys}: {message}"


def _add_entry(
    declared: dict[str, Declaration], section: Section, definition: Any, source: ManifestSource, path: KeyPath
) -> Iterator[tuple[KeyPath, str]]:
    try:
        entry = section.parse_entry(definition)
    except ValidationError as error:
        for key_path, message in explain_validation_error(error, list_model_keys(section.model)):
            yield key_path, NAME_HINT if NAME_PATTERN_START in message else message
    except InvalidInput as error:
        yield [], error.message
    else:
        name = section.get_name(entry)
        first = declared.setdefault(name, Declaration(entry, source, path))
        if section.describe_entry(first.entry) != section.describe_entry(entry):
            yield [], f"{name} is declared differently in {first.location}"
