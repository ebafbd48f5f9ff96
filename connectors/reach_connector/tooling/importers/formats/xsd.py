"""Convert XML Schema types to JSON Schema for the values that the SOAP adapter accepts and returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from lxml import etree
from zeep import xsd
from zeep.xsd.types import builtins
from zeep.xsd.types.collection import ListType

from reach_connector.manifest.adapters.soap.zeep_compat import Indicator, get_array_attribute, get_members
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError
from reach_connector.tooling.importers.naming import format_description
from reach_connector.tooling.importers.schema.definitions import SchemaDefinitions, build_object_schema, make_nullable

XS, WSDL = "{http://www.w3.org/2001/XMLSchema}", "{http://schemas.xmlsoap.org/wsdl/}"
SCALAR_SCHEMAS: tuple[tuple[Any, JsonObject], ...] = (
    (builtins.Boolean, {"type": "boolean"}),
    (builtins.Integer, {"type": "integer"}),
    # As text, an amount keeps every digit.
    (builtins.Decimal, {"type": ["number", "string"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)$"}),
    ((builtins.Float, builtins.Double), {"type": "number"}),
    (
        builtins.DateTime,
        {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "examples": ["2027-01-31T09:30:00Z"]},
    ),
    (builtins.Date, {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d", "examples": ["2027-01-31"]}),
    (builtins.Time, {"type": "string", "examples": ["09:30:00"]}),
    (builtins.Duration, {"type": "string", "examples": ["P1DT2H"]}),
    (builtins.gYear, {"type": "string", "examples": ["2027"]}),
    (builtins.gYearMonth, {"type": "string", "examples": ["2027-01"]}),
    (builtins.gMonth, {"type": "string", "examples": ["--01"]}),
    (builtins.gMonthDay, {"type": "string", "examples": ["--01-31"]}),
    (builtins.gDay, {"type": "string", "examples": ["---31"]}),
    (builtins.Base64Binary, {"type": "string", "contentEncoding": "base64"}),
    (builtins.String, {"type": "string"}),
)


def _collect_unambiguous_values(pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    """Return the value of each name in `pairs`, or None for a name with conflicting values."""
    values_by_name: JsonObject = {}
    for name, value in pairs:
        values_by_name[name] = value if values_by_name.get(name, value) == value else None
    return values_by_name


class WsdlAnnotations:
    """What zeep's model omits: documentation, enumerations, and the names of types that are extended."""

    def __init__(self, documents: list[bytes], types: Any) -> None:
        roots = [
            etree.fromstring(source, etree.XMLParser(resolve_entities=False, recover=True)) for source in documents
        ]

        def iterate_nodes(*tags: str) -> Iterator[Any]:
            return (node for root in roots if root is not None for node in root.iter(*tags))

        self.operations = {
            node.getparent().get("name"): " ".join(node.itertext())
            for node in iterate_nodes(f"{WSDL}documentation")
            if node.getparent().tag == f"{WSDL}operation"
        }
        self.descriptions = _collect_unambiguous_values(
            (node.get("name"), format_description(node.findtext(f"{XS}annotation/{XS}documentation"), 600))
            for node in iterate_nodes(f"{XS}element", f"{XS}attribute")
        )
        self.enum_values = _collect_unambiguous_values(
            (
                node.get("name") or node.getparent().get("name", "Anonymous"),
                [source.get("value") for source in node.iterfind(f"{XS}restriction/{XS}enumeration")],
            )
            for node in iterate_nodes(f"{XS}simpleType")
        )
        # WCF writes a set of flags as a list of an unnamed enumeration, which only the list's type identifies.
        self.item_enum_values = {
            id(types.get_type(etree.QName(schema.get("targetNamespace"), node.get("name")), fail_silently=True)): values
            for schema in iterate_nodes(f"{XS}schema")
            for node in schema.iterfind(f"{XS}simpleType")
            if (values := [item.get("value") for item in node.iterfind(f"{XS}list//{XS}enumeration")])
        }
        self.base_type_names = {node.get("base", "").rpartition(":")[2] for node in iterate_nodes(f"{XS}extension")}


class XsdSchemaConverter:
    def __init__(self, annotations: WsdlAnnotations, *, for_replies: bool) -> None:
        self.definitions = SchemaDefinitions(for_replies=for_replies)
        self._annotations = annotations
        self._for_replies = for_replies

    def convert_type(self, xsd_type: Any) -> JsonObject:
        if isinstance(xsd_type, xsd.ComplexType):
            return self.definitions.get_reference(
                id(xsd_type), xsd_type.name or "type", lambda: self._convert_complex_type(xsd_type)
            )
        if isinstance(xsd_type, ListType):
            items = self.convert_type(xsd_type.item_type)
            enum_values = self._annotations.item_enum_values.get(id(xsd_type))
            if enum_values and items.get("type") == "string":
                items = items | {"enum": enum_values}
            return self._make_reply_nullable({"type": "array", "items": items})
        schema = next((schema for classes, schema in SCALAR_SCHEMAS if isinstance(xsd_type, classes)), None)
        if self._for_replies:
            if isinstance(xsd_type, builtins.Float | builtins.Double):
                return {"type": ["number", "string", "null"]}  # INF and NaN are text.
            return make_nullable({"type": schema["type"]}) if schema else {}
        is_user_defined = xsd_type.qname is not None and not xsd_type.qname.text.startswith(XS)
        if (
            is_user_defined
            and isinstance(xsd_type, builtins.String)
            and (enum_values := self._annotations.enum_values.get(xsd_type.qname.localname))
        ):
            return {"type": "string", "enum": enum_values}
        return schema or {"type": "string"}

    def _make_reply_nullable(self, schema: JsonObject) -> JsonObject:
        return make_nullable(schema) if self._for_replies else schema

    def convert_element(self, element: Any) -> JsonObject:
        if isinstance(element, Indicator):
            schema = self._build_object_schema(self._list_group_members(element, is_optional=False))
        elif isinstance(element, xsd.Any | xsd.AnyAttribute):
            if not self._for_replies:
                raise UnsupportedOperationError("it needs XML of any shape (xs:any), which JSON parameters cannot give")
            return {}
        else:
            schema = self.convert_type(element.type)
            if element.nillable and not self._for_replies:
                schema = make_nullable(schema)
        if element.accepts_multiple:
            schema = self._make_reply_nullable({"type": "array", "items": schema})
        text = self._annotations.descriptions.get(element.name)
        return schema | ({"description": text} if text else {})

    def _convert_complex_type(self, xsd_type: Any) -> JsonObject:
        if get_array_attribute(xsd_type):
            if self._for_replies:
                return {}
            raise UnsupportedOperationError("it takes a SOAP-encoded array, which cannot be sent")
        members = [
            member
            for name, particle in xsd_type.elements_nested
            for member in self._flatten_member(name, particle, False)
        ]
        members += [(name, particle, getattr(particle, "required", False)) for name, particle in xsd_type.attributes]
        schema = self._build_object_schema(members)
        # A reply may hold a derived type, whose further fields must get through.
        is_open = self._for_replies and xsd_type.name in self._annotations.base_type_names
        return schema | ({"additionalProperties": True} if is_open else {})

    def _flatten_member(self, name: str | None, element: Any, is_optional: bool) -> Iterator[tuple[str, Any, bool]]:
        is_optional = is_optional or element.min_occurs == 0
        if isinstance(element, Indicator) and not element.accepts_multiple:
            yield from self._list_group_members(element, is_optional)
        else:
            yield str(name), element, not (is_optional or getattr(element, "nillable", False))

    def _list_group_members(self, group: Any, is_optional: bool) -> Iterator[tuple[str, Any, bool]]:
        """Yield the name and element of each member of `group`, and whether it is required."""
        for name, element in get_members(group):
            yield from self._flatten_member(name, element, is_optional or isinstance(group, xsd.Choice))

    def _build_object_schema(self, members: Iterable[tuple[str, Any, bool]]) -> JsonObject:
        properties, required = {}, []
        for name, element, is_required in members:
            try:
                properties[name] = self.convert_element(element)
            except UnsupportedOperationError:
                if is_required:
                    raise
                continue
            required += [name] * (is_required and not self._for_replies and name not in required)
        return self._make_reply_nullable(build_object_schema(properties, required, closed=not self._for_replies))
