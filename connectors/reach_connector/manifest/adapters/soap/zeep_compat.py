"""Load a WSDL with zeep, and read the parts of its object model that zeep does not document.

Reach uses no private name of zeep. pyproject.toml still bounds its version, because the object model that this module
and the xsd_* modules read has no stability promise; the adapters' test_soap.py is the contract test.
"""

from typing import Any

import zeep
from yarl import URL
from zeep import xsd
from zeep.wsdl.messages import RpcMessage
from zeep.wsdl.messages.multiref import process_multiref
from zeep.xsd.elements.indicators import Indicator

__all__ = ["Indicator", "RpcMessage", "get_array_attribute", "get_members", "load_wsdl", "process_multiref"]

WSDL_TIMEOUT_S = 5
SOAP_ENCODING = "http://schemas.xmlsoap.org/soap/encoding/"
# The part of that namespace that WSDLs use. zeep would otherwise download it.
SOAP_ENCODING_SCHEMA = f"""<schema xmlns="http://www.w3.org/2001/XMLSchema" xmlns:e="{SOAP_ENCODING}"
  targetNamespace="{SOAP_ENCODING}"><attribute name="arrayType" type="string"/>
  <group name="Array"><sequence><any minOccurs="0" maxOccurs="unbounded" processContents="lax"/></sequence></group>
  <complexType name="Array"><group ref="e:Array" minOccurs="0"/><attribute ref="e:arrayType"/></complexType>
  {
    "".join(
        f'<simpleType name="{name}"><restriction base="{name}"/></simpleType>'
        for name in ("string", "boolean", "int", "long", "short", "decimal", "float", "double", "dateTime")
    )
}</schema>"""


class SameOriginTransport(zeep.Transport):
    """Loads a WSDL and its imports. A local file may import only local files, and a URL only its own origin."""

    def __init__(self, location: str) -> None:
        super().__init__(timeout=WSDL_TIMEOUT_S)  # type: ignore[no-untyped-call]
        self._origin = _get_origin(location)
        self.documents: list[bytes] = []

    def load(self, url: str) -> bytes:
        if url.rstrip("/") == SOAP_ENCODING.rstrip("/"):
            return SOAP_ENCODING_SCHEMA.encode()
        if _get_origin(url) != self._origin:
            raise ValueError(f"it imports {url}, which is not fetched; save both as files, and point the import there")
        self.documents.append(super().load(url))  # type: ignore[no-untyped-call]
        return self.documents[-1]


def _get_origin(location: str) -> URL | None:
    return URL(location).origin() if location.lower().startswith(("http:", "https:")) else None


def load_wsdl(location: str, ca_file: str | None = None) -> Any:
    """Return a zeep client for the file or URL `location`. This blocks. The client is never used to send requests."""
    transport = SameOriginTransport(location)
    with transport.session:
        transport.session.verify = ca_file or True
        return zeep.Client(location, transport=transport)  # type: ignore[no-untyped-call]


def get_array_attribute(complex_type: Any) -> Any:
    """Return the `arrayType` attribute of a SOAP-encoded array, or None for any other complex type."""
    attributes = (attribute for _, attribute in complex_type.attributes if attribute.name == "arrayType")
    return next((attribute for attribute in attributes if attribute.qname.namespace == SOAP_ENCODING), None)


def get_members(group: Any) -> list[tuple[Any, Any]]:
    """Return the name and particle of each direct member of a sequence, choice, all or group."""
    return [("_value_1", group.child)] if isinstance(group, xsd.Group) else list(group.elements_nested)
