"""A YAML loader that produces only JSON data, with the scalar rules of YAML 1.2 and errors that name the line."""

import codecs
import gc
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from pydantic_core import from_json

from reach.protocol import limits
from reach.protocol.errors import InvalidInput

MAX_MERGED_KEYS = 100_000

SYNTAX_HINTS = (
    (rb"\xc2\xa0|\xe3\x80\x80", "; this line has a no-break or full-width space, so retype its spaces"),
    (rb"^```", "; remove the ``` lines"),
    (rb"(?::|-) +[*!]", "; put quotes around a value that starts with * or !"),
    (rb"^ *\t", "; indent with spaces, not tabs"),
    (rb'"[^"]*\\[dwsDWS.]', "; put a pattern in single quotes, where a backslash is an ordinary character"),
    (rb"[/$]\{\w|: .*: |\[", "; put quotes around a value that holds { } [ ] or a colon, and close every bracket"),
    (rb"", "; check the indentation and the brackets here and on the line before"),
)


class StrictLoader(yaml.CSafeLoader):
    """Keeps as text the scalars that YAML 1.1 would silently convert: 1.10, 007, 09:30, no, 2027-01-02."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise _ContentError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        key_count = len(node.value)
        super().flatten_mapping(node)
        if len(node.value) - key_count > MAX_MERGED_KEYS:  # Merges of merges double at each level.
            raise _ContentError(problem=f"<< is limited to {MAX_MERGED_KEYS} keys", problem_mark=node.start_mark)


class _ContentError(yaml.MarkedYAMLError):
    """An error in a syntactically valid document, for which no syntax hint is shown."""


class YamlFloat(float):
    """A float that keeps its source text, for a field such as `version` that needs a string."""

    text: str

    @classmethod
    def from_text(cls, text: str) -> YamlFloat:
        number = cls(text)
        number.text = text
        return number


def _construct_float(loader: StrictLoader, node: yaml.ScalarNode) -> YamlFloat:
    return YamlFloat.from_text(node.value)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    StrictLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _add_scalar_constructor(kind: str, construct: Callable[[StrictLoader, Any], Any]) -> None:
    def construct_checked(loader: StrictLoader, node: Any) -> Any:
        try:
            return construct(loader, node)
        except ValueError, LookupError, TypeError:
            raise _ContentError(
                problem=f"this cannot be read as {kind}; quote it", problem_mark=node.start_mark
            ) from None

    StrictLoader.add_constructor(f"tag:yaml.org,2002:{kind}", construct_checked)


_add_scalar_constructor("float", _construct_float)
_add_scalar_constructor("int", StrictLoader.construct_yaml_int)
_add_scalar_constructor("bool", StrictLoader.construct_yaml_bool)
# These tags would produce values that JSON cannot represent.
for _tag, _substitute_tag in {"binary": "str", "timestamp": "str", "set": "map", "omap": "seq", "pairs": "seq"}.items():
    StrictLoader.add_constructor(
        f"tag:yaml.org,2002:{_tag}", StrictLoader.yaml_constructors[f"tag:yaml.org,2002:{_substitute_tag}"]
    )

DOCUMENT_LIMITS_MESSAGE = (
    f"it nests over {limits.DOCUMENT_NESTING} levels, or its aliases expand to over {limits.DOCUMENT_VALUES} values"
)


def exceeds_document_limits(document: dict[Any, Any] | list[Any]) -> bool:
    """Return True if `document`, with aliases expanded, exceeds the limit on nesting or on values."""
    level, remaining_values = [document], limits.DOCUMENT_VALUES
    for _ in range(limits.DOCUMENT_NESTING):
        remaining_values -= sum(map(len, level))
        if remaining_values < 0 or not level:
            break
        children = (
            item for container in level for item in (container.values() if isinstance(container, dict) else container)
        )
        level = [item for item in children if isinstance(item, dict | list)]
    return bool(level)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return members


def _load_json(content: bytes) -> Any:
    """Parse JSON into the same types as YAML. Raises ValueError. libyaml rejects JSON's surrogate pair escapes."""
    content = content.removeprefix(codecs.BOM_UTF8)
    from_json(content, allow_inf_nan=False)  # Rejects NaN, lone surrogates and deep nesting, which `json` accepts.
    return json.loads(content, parse_float=YamlFloat.from_text, object_pairs_hook=_build_object)


def _reject_bare_tag(content: bytes) -> None:
    """YAML reads `! done` as `done` with an empty tag, which would reverse a CEL condition."""
    tokens: Iterable[Any] = yaml.scan(content, StrictLoader) if re.search(rb"[\s\[{,]!\s", content) else ()
    for token in tokens:
        if isinstance(token, yaml.TagToken) and token.value == (None, "!"):
            mark: Any = token.start_mark
            raise _ContentError(problem="put quotes around a value that starts with !", problem_mark=mark)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which more than doubles the time to load a document of millions of objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@pause_garbage_collection()
def load_yaml(content: bytes, source: str) -> Any:
    """Parse YAML or JSON. Raises InvalidInput, naming `source` and the line."""
    with suppress(ValueError):  # Otherwise it is YAML, or has an error that the YAML parser locates.
        return _load_json(content)
    try:
        _reject_bare_tag(content)
        return yaml.load(content, StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        text = b"".join(content.splitlines()[line - 1 : line])
        is_syntax = not isinstance(error, _ContentError) and "nesting" not in str(error.problem)
        if b":\xc2\xa0" in b"".join(content.splitlines()[max(line - 2, 0) : line - 1]):
            line, text = line - 1, b"\xc2\xa0"  # The parser notices it only on the next line.
        hint = next(hint for pattern, hint in SYNTAX_HINTS if re.search(pattern, text)) if is_syntax else ""
        raise InvalidInput(f"{source}, line {line}: {error.problem}{hint}") from error
    except RecursionError:
        raise InvalidInput(f"{source}: {DOCUMENT_LIMITS_MESSAGE}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InvalidInput(f"{source} is not UTF-8 text; save it as UTF-8 ({str(error).splitlines()[0]})") from error
