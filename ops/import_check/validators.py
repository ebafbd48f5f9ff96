"""Validate a recorded request against its description, with libraries that share no code with the importer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xmlschema
import yaml
from bravado_core.operation import Operation
from bravado_core.param import unmarshal_param
from bravado_core.request import IncomingRequest
from bravado_core.spec import Spec
from lxml import etree
from openapi_core import Config, OpenAPI
from openapi_core.contrib.werkzeug import WerkzeugOpenAPIRequest
from relaxation import relax_description
from werkzeug.routing import Map, Rule
from werkzeug.wrappers import Request

WS_ADDRESSING = "http://www.w3.org/2005/08/addressing"  # A WSDL asks for its headers without declaring them.
RequestValidator = Callable[[Request, str], list[str]]


class _Loader(yaml.CSafeLoader):
    """Reads dates as text and keys as strings, as OpenAPI requires."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.CSafeLoader.construct_yaml_str)


def load_validator(file: Path, base_url: str, *, relaxed: bool = False) -> RequestValidator:
    """Return a function that lists the errors of a request to `base_url`, given its path template."""
    content = file.read_bytes()
    if file.suffix == ".wsdl":
        return _load_wsdl(content)
    document = json.loads(content) if file.suffix == ".json" else yaml.load(content, _Loader)
    if relaxed:
        relax_description(document)
    return _load_swagger(document) if "swagger" in document else _load_openapi(document, file, base_url)


def _describe_error(error: BaseException) -> str:
    causes = []
    cause: BaseException | None = error
    while cause:
        details = [
            f"{'/'.join(map(str, item.path))}: {item.message[-150:]}" for item in getattr(cause, "schema_errors", ())
        ]
        causes.append("; ".join(details) or str(cause).splitlines()[0][:200])
        cause = cause.__cause__
    return " <- ".join(causes)


def _load_openapi(document: dict[str, Any], file: Path, base_url: str) -> RequestValidator:
    document["servers"] = [{"url": base_url}]
    for item in document["paths"].values():
        for owner in (item, *item.values()):
            if isinstance(owner, dict):
                owner.pop("servers", None)

    def validate(request: Request, path: str) -> list[str]:
        # Two paths may differ only in their parameters' names, so each is tested alone.
        paths = {name: item for name, item in document["paths"].items() if name.partition("#")[0] == path}
        # The description itself is not validated, since its own faults are not what is tested.
        api = OpenAPI.from_dict(document | {"paths": paths}, Config(spec_validator_cls=None), file.resolve().as_uri())
        converted = WerkzeugOpenAPIRequest(request)
        converted.parameters.header = request.headers
        try:
            return [_describe_error(error) for error in api.iter_request_errors(converted)]
        except Exception as error:
            return [f"the validator failed: {error!r}"]

    return validate


class _OfflineSpec(Spec):
    def get_ref_handlers(self) -> dict[str, Callable[[str], Any]]:
        def refuse_fetch(url: str) -> Any:
            raise LookupError(f"{url} is not fetched")

        return dict.fromkeys(("http", "https"), refuse_fetch)


class _SwaggerRequest(IncomingRequest):
    def __init__(self, request: Request, path_values: dict[str, str]) -> None:
        self.path, self.headers, self.files = path_values, request.headers, request.files
        self.query, self.form = (
            {name: values if len(values) > 1 else values[0] for name, values in pairs.lists()}
            for pairs in (request.args, request.form)
        )
        self._request = request

    def json(self, **_: Any) -> Any:
        return self._request.get_json()


def _load_swagger(document: dict[str, Any]) -> RequestValidator:
    # `Spec.from_dict` would also look for models in every registered meta-schema, and fetch those.
    spec = _OfflineSpec(document, config={"validate_swagger_spec": False, "use_models": False})
    operations = [
        Operation.from_spec(spec, path, method, operation)
        for path, item in document["paths"].items()
        for method, operation in item.items()
        if method != "parameters" and not method.startswith("x-")
    ]
    rules = [
        Rule(operation.path_name.replace("{", "<").replace("}", ">"), methods=[operation.http_method], endpoint=index)
        for index, operation in enumerate(operations)
    ]
    routes = Map(rules).bind("localhost")

    def validate(request: Request, _: str) -> list[str]:
        index, path_values = routes.match(request.path, request.method)
        errors = []
        for parameter in operations[index].params.values():
            try:
                unmarshal_param(parameter, _SwaggerRequest(request, dict(path_values)))
            except Exception as error:
                errors.append(f"{parameter.name}: {_describe_error(error)}")
        return errors

    return validate


def _load_wsdl(content: bytes) -> RequestValidator:
    """Validate the elements in a SOAP header and body. It needs document style, and schemas that are in the WSDL."""
    sources = [etree.tostring(schema).decode() for schema in etree.fromstring(content).iterfind("{*}types/{*}schema")]
    schema = xmlschema.XMLSchema(sources, allow="local")

    def validate(request: Request, _: str) -> list[str]:
        envelope = etree.fromstring(request.get_data())
        elements = [*envelope.iterfind("{*}Header/*"), *envelope.iterfind("{*}Body/*")]
        errors = [
            f"{error.path}: {error.reason}"
            for element in elements
            if etree.QName(element).namespace != WS_ADDRESSING
            for error in schema.iter_errors(etree.tostring(element).decode())
        ]
        return errors if envelope.find("{*}Body/*") is not None else ["the SOAP body is empty"]

    return validate
