"""Write JSON data as the XML that an XML Schema type describes.

zeep's own renderer changes values: it writes 5.0 for an xs:int, 5e-05 for an xs:decimal, and nothing for a null.
"""

import base64
import re
import struct
from decimal import Decimal
from typing import Any, NoReturn

from lxml import etree
from zeep import ns, xsd
from zeep.xsd.types import builtins
from zeep.xsd.types.collection import ListType

from reach.protocol import json_codec
from reach.protocol.expressions import format_text
from reach_connector.errors import ToolError
from reach_connector.manifest.adapters.soap.zeep_compat import Indicator, get_array_attribute, get_members

XSI_NIL = f"{{{ns.XSI}}}nil"
DECIMAL_TEXT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)", re.ASCII)
NON_FINITE_TEXTS = ("INF", "-INF", "NaN")
# Each class comes before its base classes.
INTEGER_RANGES: dict[type, tuple[int | None, int | None]] = {
    builtins.Byte: (-(2**7), 2**7 - 1),
    builtins.Short: (-(2**15), 2**15 - 1),
    builtins.Int: (-(2**31), 2**31 - 1),
    builtins.Long: (-(2**63), 2**63 - 1),
    builtins.UnsignedByte: (0, 2**8 - 1),
    builtins.UnsignedShort: (0, 2**16 - 1),
    builtins.UnsignedInt: (0, 2**32 - 1),
    builtins.UnsignedLong: (0, 2**64 - 1),
    builtins.PositiveInteger: (1, None),
    builtins.NonNegativeInteger: (0, None),
    builtins.NegativeInteger: (None, -1),
    builtins.NonPositiveInteger: (None, 0),
    builtins.Integer: (None, None),
}


def raise_parameter_error(path: str, problem: str) -> NoReturn:
    message = f"The parameters do not fit the WSDL: {path or 'the request'} {problem}. Nothing was sent."
    raise ToolError(message, code="invalid_params", fields={path: problem} if path else None)


def encode_element(parent: Any, element: Any, value: Any, path: str) -> None:
    """Append to `parent` one occurrence of `element`."""
    node = etree.SubElement(parent, element.qname)
    if value is not None:
        encode_content(node, element.type, value, path)
    elif element.nillable:
        node.set(XSI_NIL, "true")
    else:
        raise_parameter_error(path, "cannot be null")


def encode_content(node: Any, xsd_type: Any, value: Any, path: str) -> None:
    """Set the text, attributes and children of `node`."""
    if not isinstance(xsd_type, xsd.ComplexType):
        _set_text(node, None, _format_simple_value(xsd_type, value, path), path)
        return
    if not isinstance(value, dict):  # The value of a wrapper's only element, or of simple content.
        if len(xsd_type.elements) != 1:
            raise_parameter_error(path, "must be an object")
        value = {xsd_type.elements[0][0]: value}
    remaining = dict(value)
    for name, attribute in xsd_type.attributes:
        if attribute.name and (attribute_value := remaining.pop(name, None)) is not None:
            attribute_path = _join_path(path, name)
            _set_text(
                node, attribute, _format_simple_value(attribute.type, attribute_value, attribute_path), attribute_path
            )
        elif attribute.name and attribute.required and not get_array_attribute(xsd_type):
            raise_parameter_error(_join_path(path, name), "is required")
    for name, particle in xsd_type.elements_nested:
        if isinstance(particle, Indicator):
            _encode_particle(node, name, particle, remaining, path)
        else:
            encode_content(node, particle.type, remaining.pop(name, None), _join_path(path, name))
    _reject_unused_values(remaining, path)


def _join_path(path: str, key: str | int) -> str:
    return f"{path}.{key}" if path else str(key)


def _reject_unused_values(remaining: dict[str, Any], path: str) -> None:
    for name in remaining:
        raise_parameter_error(_join_path(path, name), "is not an element or attribute here")


def _get_keys(name: str, particle: Any) -> set[str]:
    """Return the keys of a JSON object that `particle` takes."""
    if not isinstance(particle, Indicator) or particle.accepts_multiple:
        return {name}
    return {key for member in get_members(particle) for key in _get_keys(*member)}


def _encode_particle(node: Any, name: str, particle: Any, remaining: dict[str, Any], path: str) -> None:
    """Append the occurrences of `particle` to `node`, and remove from `remaining` the values that they take."""
    if isinstance(particle, Indicator) and not particle.accepts_multiple:
        keys = _get_keys(name, particle)
        if particle.min_occurs or any(remaining.get(key) is not None for key in keys):
            _encode_group(node, particle, remaining, path)
        for key in keys:  # The nulls of members that were not chosen.
            if key in remaining and remaining[key] is None:
                del remaining[key]
        return
    is_given, value, particle_path = name in remaining, remaining.pop(name, None), _join_path(path, name)
    if value is None:
        is_nil = getattr(particle, "nillable", False) and (is_given or particle.min_occurs)
        items = [None] if is_nil else []
    else:
        items = value if particle.accepts_multiple and isinstance(value, list) else [value]
    if len(items) < particle.min_occurs:
        raise_parameter_error(particle_path, f"needs at least {particle.min_occurs} items" if items else "is required")
    if particle.max_occurs != "unbounded" and len(items) > particle.max_occurs:
        raise_parameter_error(particle_path, f"takes at most {particle.max_occurs} items")
    for index, item in enumerate(items):
        item_path = _join_path(particle_path, index) if items is value else particle_path
        if isinstance(particle, xsd.Any):
            raise_parameter_error(item_path, "is XML of any shape (xs:any), which JSON cannot give")
        if not isinstance(particle, Indicator):
            encode_element(node, particle, item, item_path)
        elif isinstance(item, dict):
            _encode_group(node, particle, item_remaining := dict(item), item_path)
            _reject_unused_values({key: rest for key, rest in item_remaining.items() if rest is not None}, item_path)
        else:
            raise_parameter_error(item_path, "must be an object")


def _encode_group(node: Any, group: Any, remaining: dict[str, Any], path: str) -> None:
    members = get_members(group)
    if isinstance(group, xsd.Choice):
        members = _choose_branch(members, remaining, path)
    for name, particle in members:
        _encode_particle(node, name, particle, remaining, path)


def _choose_branch(branches: list[tuple[str, Any]], remaining: dict[str, Any], path: str) -> list[tuple[str, Any]]:
    """Return the smallest branch of a choice that takes all the given values, or no branch if that is allowed."""
    branch_keys = [_get_keys(*branch) for branch in branches]
    all_keys = set().union(*branch_keys)
    given_keys = {key for key in all_keys if remaining.get(key) is not None}
    if not given_keys:
        for name, particle in branches:
            if name in remaining and getattr(particle, "nillable", False):
                return [(name, particle)]
        if not branches or any(_is_emptiable(particle) for _, particle in branches):
            return []
    indexes = [index for index, keys in enumerate(branch_keys) if given_keys and given_keys <= keys]
    if not indexes:
        raise_parameter_error(path, f"needs exactly one of {', '.join(sorted(all_keys))}")
    return [branches[min(indexes, key=lambda index: len(branch_keys[index]))]]


def _is_emptiable(particle: Any) -> bool:
    if not particle.min_occurs or not isinstance(particle, Indicator):
        return not particle.min_occurs
    combine = any if isinstance(particle, xsd.Choice) else all
    return combine(_is_emptiable(member) for _, member in get_members(particle))


def _set_text(node: Any, attribute: Any, text: str, path: str) -> None:
    try:
        if attribute is None:
            node.text = text
        else:
            node.set(attribute.qname, text)
    except ValueError:
        raise_parameter_error(path, "has control characters, which XML cannot hold")


def _format_simple_value(xsd_type: Any, value: Any, path: str) -> str:
    """Return the lexical form of `value` in a simple type."""
    if isinstance(xsd_type, ListType) and isinstance(value, list):
        texts = [_format_simple_value(xsd_type.item_type, item, path) for item in value]
        if any(text.split() != [text] for text in texts):
            raise_parameter_error(path, "is a space-separated list, so an item cannot be empty or hold a space")
        return " ".join(texts)
    if value is None or isinstance(value, dict | list):
        raise_parameter_error(path, "is required" if value is None else "must be a single value")
    text = format_text(value)
    if isinstance(xsd_type, builtins.Boolean) and text not in ("true", "false", "1", "0"):
        raise_parameter_error(path, "must be true or false")
    if isinstance(xsd_type, builtins.Decimal):
        return _format_decimal(xsd_type, text, path)
    if isinstance(xsd_type, builtins.Float | builtins.Double) and text not in NON_FINITE_TEXTS:
        _check_float(_parse_number(text, path), isinstance(xsd_type, builtins.Float), path)
    if isinstance(xsd_type, builtins.Base64Binary):
        try:
            base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise_parameter_error(path, "must be base64")
    return text


def _parse_number(text: str, path: str) -> Decimal:
    try:
        if not text.isascii() or "_" in text:
            raise ValueError
        return json_codec.to_decimal(json_codec.parse_number(text))
    except ValueError:
        raise_parameter_error(path, "must be a number")


def _format_decimal(xsd_type: Any, text: str, path: str) -> str:
    number = _parse_number(text, path)
    bounds = next(
        (bounds for integer_type, bounds in INTEGER_RANGES.items() if isinstance(xsd_type, integer_type)), None
    )
    if bounds is None:
        return text if DECIMAL_TEXT.fullmatch(text) else format(number, "f")
    minimum, maximum = bounds
    if number != number.to_integral_value():
        raise_parameter_error(path, "must be an integer")
    if minimum is not None and number < minimum:
        raise_parameter_error(path, f"must be at least {minimum}")
    if maximum is not None and number > maximum:
        raise_parameter_error(path, f"must be at most {maximum}")
    return str(int(number))


def _check_float(number: Decimal, is_single: bool, path: str) -> None:
    """Raise ToolError if `number` does not survive a round trip through xs:double, or xs:float if `is_single`."""
    stored = float(number)
    try:
        stored = struct.unpack("=f", struct.pack("=f", stored))[0] if is_single else stored
    except OverflowError:
        raise_parameter_error(path, "is too large for an xs:float")
    if not any(Decimal(f"{stored:.{digit_count}g}") == number for digit_count in range(1, 18)):
        raise_parameter_error(path, f"has more digits than an xs:{'float' if is_single else 'double'} holds")
