"""Builders of small OpenAPI descriptions for the importer's tests."""

import base64
import email

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PNG = b"\x89PNG\r\n\x00\xff"
FILE = {"base64": base64.b64encode(PNG).decode(), "filename": 'a".png', "content_type": "image/png"}


def build_api(paths, schemas=None, version="3.0.3", **top_level_keys):
    components = {"schemas": schemas or {}, "securitySchemes": top_level_keys.pop("schemes", {})}
    return {"openapi": version, "info": {"title": "Shop"}, "paths": paths, "components": components, **top_level_keys}


def build_ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def build_object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def build_operation(name="t", body=None, media="application/json", reply=None, **extra_keys):
    operation = {"operationId": name, **extra_keys}
    if body:
        operation["requestBody"] = {"required": True, "content": {media: {"schema": body}}}
    if reply:
        operation["responses"] = {"200": {"content": {"application/json": {"schema": reply}}}}
    return operation


def build_parameter(name, location, schema=STRING, **extra_keys):
    return {"name": name, "in": location, "schema": schema, **extra_keys}


def parse_multipart(http_server):
    head = f"Content-Type: {http_server.requests[-1].headers['Content-Type']}\r\n\r\n".encode()
    message = email.message_from_bytes(head + http_server.bodies[-1])
    return {
        part.get_param("name", header="content-disposition"): (part.get_filename(), part.get_payload(decode=True))
        for part in message.get_payload()
    }
