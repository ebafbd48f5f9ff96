"""Import WSDL 1.1 with SOAP 1.1 or 1.2 bindings."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from zeep import xsd
from zeep.wsdl.bindings.soap import SoapBinding

from reach.protocol.errors import InvalidInput
from reach_connector.manifest.adapters.soap.zeep_compat import load_wsdl
from reach_connector.tooling.importers.formats.xsd import WsdlAnnotations, XsdSchemaConverter
from reach_connector.tooling.importers.models import (
    ImportOptions,
    JsonObject,
    ManifestDraft,
    SourceOperation,
    UnsupportedOperationError,
)
from reach_connector.tooling.importers.naming import build_name_and_description, choose_parameter_name
from reach_connector.tooling.importers.schema.definitions import build_object_schema

CREDENTIAL_HEADER = re.compile(
    r"(?i)token|passw|pwd|secret|credential|session_?id|(api|access|licen[cs]e)_?key|^user_?(name)?$"
)


class WsdlImporter:
    def __init__(self, options: ImportOptions) -> None:
        is_remote = "://" in options.spec
        try:
            client = load_wsdl(options.spec if is_remote else str(Path(options.spec).resolve()))
        except Exception as error:
            raise InvalidInput(f"Cannot load {options.spec} as WSDL 1.1: {error}") from None
        self._location = options.spec if is_remote else options.format_manifest_path(Path(options.spec))
        self._annotations = WsdlAnnotations(client.transport.documents, client.wsdl.types)
        self._request_converter = XsdSchemaConverter(self._annotations, for_replies=False)
        self._reply_converter = XsdSchemaConverter(self._annotations, for_replies=True)
        self.draft = ManifestDraft(options, next(iter(client.wsdl.services), ""), options.endpoint)
        ports = [(service, port) for service in client.wsdl.services.values() for port in service.ports.values()]
        if not ports:
            raise InvalidInput(f"{options.spec} has no service with a port; give the WSDL 1.1 file that has <service>.")
        # One port type is often bound several times: for SOAP 1.1, for SOAP 1.2, and for plain HTTP.
        ports_by_operation: dict[tuple[str, str], tuple[Any, Any]] = {}
        for service, port in sorted(
            ports, key=lambda service_and_port: not isinstance(service_and_port[1].binding, SoapBinding)
        ):
            for name in port.binding.port_type.operations:
                if isinstance(port.binding, SoapBinding) or not any(
                    name == known_name for _, known_name in ports_by_operation
                ):
                    ports_by_operation.setdefault((port.binding.port_type.name.localname, name), (service, port))
        counts = Counter(name for _, name in ports_by_operation)
        for (port_type, name), (service, port) in ports_by_operation.items():
            label = name if counts[name] == 1 else f"{port_type}.{name}"
            self.draft.operations.append(SourceOperation(label, label, partial(self._build_tool, service, port, name)))

    def _build_tool(self, service: Any, port: Any, name: str) -> JsonObject:
        binding = port.binding
        if not isinstance(port.binding, SoapBinding):
            raise UnsupportedOperationError("it is bound to plain HTTP, not to SOAP")
        operation, tool_count = binding.all().get(name), len(self.draft.operations)
        if operation is None or operation.input is None:
            raise UnsupportedOperationError("its binding has no request for it, or its messages are not defined")
        keys: JsonObject = build_name_and_description(name, None, self._annotations.operations.get(name))
        keys |= {"type": "soap", "wsdl": self._location, "service": service.name, "port": port.name, "operation": name}
        body = operation.input.body
        schema = (
            self._request_converter.definitions.dereference_schema(self._request_converter.convert_type(body.type))
            if body
            else {"properties": {}}
        )
        if "properties" not in schema:
            schema = build_object_schema({"value": schema}, ["value"], closed=True)
        properties, placements, secrets = dict(schema["properties"]), JsonObject(), JsonObject()
        for header, element in operation.input.header.type.elements:
            if credentials := self._build_credential_headers(header, element):
                secrets |= credentials
            else:
                exposed_name = choose_parameter_name(header, "header", properties)
                properties[exposed_name] = self._request_converter.convert_element(element)
                placements[exposed_name] = {"in": "header"} | ({"as": header} if exposed_name != header else {})
        parameters = build_object_schema(properties, schema.get("required", []), closed=True)
        keys |= {
            "soap_headers": secrets,
            "parameters": self._request_converter.definitions.bundle_schema(parameters, tool_count=tool_count),
        }
        keys |= {"send": placements, **self.draft.options.token_auth}
        if reply := operation.output and operation.output.body:
            returns = self._reply_converter.definitions.bundle_schema(
                self._reply_converter.convert_type(reply.type), tool_count=tool_count
            )
            keys["returns"] = returns if returns.get("properties") else None
        return {key: value for key, value in keys.items() if value}

    def _build_credential_headers(self, header: str, element: Any) -> JsonObject:
        """Return the `soap_headers` entries for `header` if it carries credentials, which an agent never supplies."""
        fields = {header: element}
        if isinstance(element.type, xsd.ComplexType):
            fields = {f"{header}.{name}": field for name, field in (*element.type.elements, *element.type.attributes)}
            fields = {
                name: field
                for name, field in fields.items()
                if isinstance(getattr(field, "type", 0), xsd.AnySimpleType)
            }
        if not any(CREDENTIAL_HEADER.search(part) for name in fields for part in name.split(".")):
            return {}
        return {
            name: {"env": self.draft.build_variable_name(name)} | ({"optional": True} if _is_optional(field) else {})
            for name, field in fields.items()
        }


def _is_optional(field: Any) -> bool:
    return not field.required if isinstance(field, xsd.Attribute) else bool(field.is_optional or field.nillable)
