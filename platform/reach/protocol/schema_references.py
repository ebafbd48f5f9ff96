"""Resolution of JSON Pointers and `$ref` within one document."""

from contextlib import suppress
from typing import Any


def resolve_pointer(document: Any, pointer: str) -> Any:
    """Return the value in `document` at `pointer`, a JSON Pointer from a URI fragment. Raises LookupError."""
    # Imported here to keep `import reach_agent` fast.
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable

    try:
        return Resource.opaque(document).pointer(pointer, Registry().resolver()).contents
    except Unresolvable, ValueError, TypeError:  # The last two: the pointer indexes a list by name, or a scalar.
        raise LookupError(pointer) from None


def resolve_local_reference(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """Return the value in `root` that the `$ref` of `schema` points to, or None if there is none."""
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#/"):
        with suppress(LookupError):
            return resolve_pointer(root, reference[1:])
    return None
