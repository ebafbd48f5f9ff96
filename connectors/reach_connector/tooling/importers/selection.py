"""Choose the operations to import, by tag, path or method."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from reach.protocol.errors import InvalidInput
from reach_connector.tooling.importers.models import ImportOptions, SourceOperation
from reach_connector.tooling.importers.naming import format_group_name

MAX_TAGS_SHOWN = 50


def _has_tag(operation: SourceOperation, pattern: str) -> bool:
    names = [name for tag in operation.tags for name in (tag.casefold(), format_group_name(tag))]
    return any(fnmatchcase(name, pattern.casefold()) for name in names)


def _has_path(operation: SourceOperation, pattern: str) -> bool:
    """Return True if `pattern` matches the path of `operation` or one of its ancestors."""
    pattern = "/" + pattern.strip("/")
    return bool(operation.path) and any(
        fnmatchcase(operation.path, candidate) for candidate in (pattern, pattern.rstrip("/") + "/*")
    )


def _has_method(operation: SourceOperation, pattern: str) -> bool:
    return bool(operation.method) and fnmatchcase(operation.method, pattern.upper())


def select_operations(options: ImportOptions, operations: Sequence[SourceOperation]) -> list[bool]:
    """Return whether each operation is selected. Raises InvalidInput for a pattern that matches none at all."""
    criteria: list[tuple[str, Callable[[SourceOperation, str], bool], tuple[str, ...], tuple[str, ...]]] = [
        ("tag", _has_tag, options.tags, options.exclude_tags),
        ("path", _has_path, options.paths, options.exclude_paths),
        ("method", _has_method, options.methods, options.exclude_methods),
    ]
    selected = [True] * len(operations)
    for name, matches, included, excluded in criteria:
        for pattern in (*included, *excluded):
            # A mistyped exclusion would import unwanted operations. A standard method may legitimately match nothing.
            if not any(matches(operation, pattern) for operation in operations) and not _is_standard_method(
                name, pattern
            ):
                tags = list(dict.fromkeys(tag for operation in operations for tag in operation.tags))
                hint = f" The tags are: {', '.join(tags[:MAX_TAGS_SHOWN])}." if name == "tag" and tags else ""
                raise InvalidInput(f"No operation of {options.spec} has the {name} {pattern!r}.{hint}")
        for index, operation in enumerate(operations):
            is_included = not included or any(matches(operation, pattern) for pattern in included)
            selected[index] &= is_included and not any(matches(operation, pattern) for pattern in excluded)
    if not any(selected):
        raise InvalidInput(f"No operation of {options.spec} meets all of --tag, --path, --method and their exclusions.")
    return selected


def _is_standard_method(criterion: str, pattern: str) -> bool:
    return criterion == "method" and pattern.upper() in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
