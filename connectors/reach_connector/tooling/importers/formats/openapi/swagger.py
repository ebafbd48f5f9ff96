"""Convert Swagger 2.0 constructs to OpenAPI 3, so that one importer handles both."""

from reach.manifest.values import wrap_in_list
from reach_connector.tooling.importers.models import JsonObject

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
COLLECTION_FORMAT_STYLES = {"csv": "form", "ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


def convert_servers(document: JsonObject) -> list[JsonObject]:
    schemes = wrap_in_list(document.get("schemes") or "https")
    origin = f"{'https' if 'https' in schemes else schemes[0]}://{document['host']}" if document.get("host") else ""
    return [{"url": origin + str(document.get("basePath") or "") or "/"}]


def convert_security_scheme(scheme: JsonObject) -> JsonObject:
    if scheme.get("type") == "basic":
        return {"type": "http", "scheme": "basic"}
    if scheme.get("flow") == "application":
        return {**scheme, "flows": {"clientCredentials": scheme}}
    return scheme


def _convert_parameter(parameter: JsonObject) -> JsonObject:
    schema = parameter.get("schema") or {key: value for key, value in parameter.items() if key != "required"}
    separator = parameter.get("collectionFormat", "csv")
    is_delimited = parameter.get("type") == "array" and separator in COLLECTION_FORMAT_STYLES
    return {**parameter, "schema": schema} | (
        {"style": COLLECTION_FORMAT_STYLES[separator], "explode": False} if is_delimited else {}
    )


def convert_parameters(
    operation: JsonObject, parameters: list[JsonObject], document: JsonObject
) -> tuple[list[JsonObject], JsonObject | None]:
    """Return the non-body `parameters` of `operation` and its requestBody, in OpenAPI 3 form."""
    consumes = wrap_in_list(operation.get("consumes") or document.get("consumes") or [])
    non_body_parameters = [
        _convert_parameter(parameter) for parameter in parameters if parameter.get("in") not in ("body", "formData")
    ]
    if fields := {
        str(parameter["name"]): _convert_parameter(parameter)
        for parameter in parameters
        if parameter.get("in") == "formData"
    }:
        has_file = any(parameter.get("type") == "file" for parameter in fields.values())
        schema = {
            "type": "object",
            "properties": {name: parameter["schema"] for name, parameter in fields.items()},
            "required": [name for name, parameter in fields.items() if parameter.get("required")],
        }
        media_type = MULTIPART if has_file or (MULTIPART in consumes and FORM not in consumes) else FORM
        return non_body_parameters, {"content": {media_type: {"schema": schema, "encoding": fields}}}
    for parameter in parameters:
        if parameter.get("in") == "body":
            content = {
                media_type: {"schema": parameter.get("schema")} for media_type in consumes or ["application/json"]
            }
            return non_body_parameters, {**parameter, "content": content}
    return non_body_parameters, None


def convert_response(response: JsonObject, operation: JsonObject, document: JsonObject) -> JsonObject:
    produces = wrap_in_list(operation.get("produces") or document.get("produces") or "application/json")
    return (
        {"content": {media_type: {"schema": response["schema"]} for media_type in produces}}
        if response.get("schema")
        else {}
    )
