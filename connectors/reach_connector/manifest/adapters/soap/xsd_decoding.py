"""Read XML as JSON data, guided by an XML Schema type.

Elements are matched by name, so one that the schema lacks does not displace the others. zeep's own parser matches by
position, ignores xsi:nil, drops the time zone of a date, and gives None for a value that it cannot convert.
"""

from collections import defaultdict
from typing import Any

from lxml import etree
from zeep import exceptions, ns, xsd
from zeep.xsd.types import builtins
from zeep.xsd.types.collection import ListType, UnionType

from reach.protocol import json_codec
from reach_connector.manifest.adapters.soap.xsd_encoding import NON_FINITE_TEXTS, XSI_NIL
from reach_connector.manifest.adapters.soap.zeep_compat import Indicator, get_array_attribute, get_members
from reach_connector.service.reply import UnreadableReplyError, to_json_data

XSI_TYPE = f"{{{ns.XSI}}}type"
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def decode_element(node: Any, xsd_type: Any, schema: Any) -> Any:
    """Return the content of `node`. Raises Unreadable if a value does not fit its type."""
    if node.get(XSI_NIL) in ("true", "1"):
        return None
    array_attribute = get_array_attribute(xsd_type) if isinstance(xsd_type, xsd.ComplexType) else None
    if array_attribute is None and (type_name := node.get(XSI_TYPE)):
        prefix, _, local_name = type_name.strip().rpartition(":")
        qname = etree.QName(node.nsmap.get(prefix or None), local_name)
        xsd_type = schema.get_type(qname, fail_silently=True) or xsd_type
        array_attribute = get_array_attribute(xsd_type) if isinstance(xsd_type, xsd.ComplexType) else None
    if array_attribute is not None:
        item_type = array_attribute.array_type or next((item.type for _, item in xsd_type.elements), None)
        return [decode_element(child, item_type, schema) for child in node]
    if isinstance(xsd_type, xsd.ComplexType):
        return _decode_complex_type(node, xsd_type, schema)
    if len(node) == 0:
        return _parse_simple_value(xsd_type, node.text or "", _get_name(node))
    if isinstance(xsd_type, xsd.AnySimpleType):
        raise UnreadableReplyError(f"{_get_name(node)} has child elements, and should have a single value")
    return [_serialize_element(child) for child in node]


def _get_name(node: Any) -> str:
    name: str = node.tag.rpartition("}")[2]
    return name


def _serialize_element(node: Any) -> str:
    text: str = etree.tostring(node, encoding="unicode", with_tail=False)
    return text


def _decode_complex_type(node: Any, xsd_type: Any, schema: Any) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, particle in xsd_type.elements_nested:
        if isinstance(particle, Indicator):
            record |= _ChildDecoder(list(node), schema).decode_members([(name, particle)])
        else:
            record[name] = _parse_simple_value(particle.type, node.text or "", _get_name(node))
    unread = {name: text for name, text in node.attrib.items() if not name.startswith(f"{{{ns.XSI}}}")}
    for name, attribute in xsd_type.attributes:
        if attribute.name:
            text = unread.pop(attribute.qname.text, None)
            record[name] = None if text is None else _parse_simple_value(attribute.type, text, name)
    return record | {name: unread or None for name, attribute in xsd_type.attributes if not attribute.name}


class _ChildDecoder:
    """Assigns the child elements of one element to the particles of its type."""

    def __init__(self, children: list[Any], schema: Any) -> None:
        self._schema = schema
        self._positions = {child: index for index, child in enumerate(children)}
        self._unread: defaultdict[str, list[Any]] = defaultdict(list)
        for child in children:
            self._unread[_get_name(child)].append(child)

    def decode_members(self, members: list[tuple[str, Any]]) -> dict[str, Any]:
        particles = _flatten_particles(members)
        record = {
            name: self._decode_particle(particle) for name, particle in particles if not isinstance(particle, xsd.Any)
        }
        for name, particle in particles:
            if isinstance(particle, xsd.Any):
                items = [self._decode_wildcard(child) for child in self._pop_children(list(self._unread))]
                record[name] = items if particle.accepts_multiple or len(items) > 1 else next(iter(items), None)
        for _, particle in particles:
            if isinstance(particle, xsd.Element) and self._unread.get(str(particle.name)):
                raise UnreadableReplyError(f"{particle.name} occurs more often than it may")
        return record

    def _pop_children(self, names: list[str]) -> list[Any]:
        """Remove and return the children with these names, in document order."""
        children = [child for name in names for child in self._unread.pop(name, ())]
        return sorted(children, key=self._positions.__getitem__)

    def _decode_particle(self, particle: Any) -> Any:
        if isinstance(particle, Indicator):
            return self._decode_repeated_group(particle)
        if particle.accepts_multiple:
            return [decode_element(child, particle.type, self._schema) for child in self._unread.pop(particle.name, ())]
        children = self._unread.get(particle.name)
        return decode_element(children.pop(0), particle.type, self._schema) if children else None

    def _decode_repeated_group(self, group: Any) -> list[dict[str, Any]]:
        members = get_members(group)
        branches = [[member] for member in members] if isinstance(group, xsd.Choice) else [members]
        # For each element's name: its branch, its index there, and whether it may repeat in one occurrence.
        slots: dict[str, tuple[int, int, bool]] = {}
        for branch_index, branch in enumerate(branches):
            for index, (_, particle) in enumerate(_flatten_particles(branch)):
                for name in _list_element_names(particle):
                    slots.setdefault(name, (branch_index, index, particle.accepts_multiple))
        occurrences: list[tuple[int, list[Any]]] = []
        previous_index = 0
        for child in self._pop_children(list(slots)):
            branch_index, index, may_repeat = slots[_get_name(child)]
            is_later = index > previous_index or (index == previous_index and may_repeat)
            if not (occurrences and occurrences[-1][0] == branch_index and is_later):
                occurrences.append((branch_index, []))
            occurrences[-1][1].append(child)
            previous_index = index
        return [
            _ChildDecoder(children, self._schema).decode_members(branches[index]) for index, children in occurrences
        ]

    def _decode_wildcard(self, child: Any) -> Any:
        try:
            element_type = None if child.get(XSI_TYPE) else self._schema.get_element(child.tag).type
        except exceptions.NamespaceError, exceptions.LookupError:
            return _serialize_element(child)
        return decode_element(child, element_type, self._schema)


def _flatten_particles(members: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Replace each group that occurs once by its members."""
    particles = []
    for name, particle in members:
        is_inline = isinstance(particle, Indicator) and not particle.accepts_multiple
        particles += _flatten_particles(get_members(particle)) if is_inline else [(name, particle)]
    return particles


def _list_element_names(particle: Any) -> list[str]:
    if isinstance(particle, Indicator):
        return [name for _, member in get_members(particle) for name in _list_element_names(member)]
    return [particle.name] if particle.name else []


def _parse_simple_value(xsd_type: Any, text: str, name: str) -> Any:
    """Return the value of `text`. Dates, durations and binary data stay in their lexical form."""
    if isinstance(xsd_type, ListType):
        return [_parse_simple_value(xsd_type.item_type, item, name) for item in text.split()]
    if isinstance(xsd_type, builtins.String | UnionType) or not isinstance(xsd_type, builtins.BuiltinType):
        return text
    text = text.strip()
    if isinstance(xsd_type, builtins.Base64Binary | builtins.HexBinary):
        return "".join(text.split())
    try:
        if text and isinstance(xsd_type, builtins.Boolean):
            return BOOLEANS[text]
        if text and isinstance(xsd_type, builtins.Integer):
            return int(text)
        if text and isinstance(xsd_type, builtins.Decimal):
            return to_json_data(json_codec.to_decimal(json_codec.parse_number(text)))
        if text and isinstance(xsd_type, builtins.Float | builtins.Double) and text not in NON_FINITE_TEXTS:
            return json_codec.parse_decimal(text)
    except KeyError, ValueError:
        raise UnreadableReplyError(f"{name} is not a valid {xsd_type.name}") from None
    return text or None
