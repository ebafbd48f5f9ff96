"""Derive a tool's schemas and description from a function's signature and docstring."""

import inspect
import re
import types
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from reach.protocol.errors import InvalidInput, describe_validation_error
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.python.precision import check_precision

DOCSTRING_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns?|Raises|Yields)(?::\s*$|\n-{3,})|:\w+.*:)", re.M
)


class UntitledSchemaGenerator(GenerateJsonSchema):
    """Omits titles, which only repeat names and would make renaming a class a contract change."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        generated = super().generate(schema, mode)
        for definition in (generated, *generated.get("$defs", {}).values()):
            definition.pop("title", None)
        return generated


class AliasAwareSchemaGenerator(UntitledSchemaGenerator):
    """Names each model's fields according to its `serialize_by_alias`, as pydantic's serializer does."""

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        if schema["type"] not in ("model", "dataclass", "typed-dict") or "config" not in schema:
            return super().generate_inner(schema)
        outer_by_alias, self.by_alias = self.by_alias, bool(schema["config"].get("serialize_by_alias"))
        try:
            return super().generate_inner(schema)
        finally:
            self.by_alias = outer_by_alias


def has_alias_opt_out(annotation: Any) -> bool:
    """Return True if a model in `annotation` sets `serialize_by_alias=False`. Otherwise results use aliases."""
    try:
        return _has_alias_opt_out(annotation)
    except TypeError:  # Unhashable metadata.
        return _has_alias_opt_out.__wrapped__(annotation)


@lru_cache(maxsize=4096)
def _has_alias_opt_out(annotation: Any) -> bool:
    try:
        pending: list[Any] = [TypeAdapter(annotation).core_schema]
    except PydanticUserError:
        return False
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and node.get("serialize_by_alias") is False:
            return True
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ()
    return False


def generate_schema(annotation: Any, mode: Any = "serialization") -> dict[str, Any]:
    generator = (
        AliasAwareSchemaGenerator
        if mode == "serialization" and has_alias_opt_out(annotation)
        else UntitledSchemaGenerator
    )
    return TypeAdapter(annotation).json_schema(mode=mode, schema_generator=generator)


def get_docstring_summary(docstring: str | None) -> str:
    """Return the text of `docstring` before its first section, on one line."""
    return " ".join(DOCSTRING_SECTION.split(inspect.cleandoc(docstring or ""))[0].split())


def _find_parameter_description(docstring: str, name: str) -> str | None:
    """Return the description of the parameter `name` in a Google, Sphinx or NumPy style `docstring`."""
    for heading in (rf"( +){name}(?: *\([^)\n]*\))?:", rf"():param (?:\S+ )?{name}:", rf"(){name} : .*"):
        if match := re.search(rf"^{heading}(.*(?:\n\1 +\S.*)*)", docstring, re.M):
            return " ".join(match[2].split())
    return None


def _is_context(annotation: Any) -> bool:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return annotation is CallContext or (is_union and CallContext in typing.get_args(annotation))


class ToolSignature:
    """A function's parameter schema and description. Raises InvalidInput if `function` cannot be a tool."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.context_names: list[str] = []
        self.accepts_extra = False
        self._names: list[str] = []
        label = getattr(function, "__qualname__", repr(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{label} yields, but a tool returns one value; report progress with ctx.progress.")
        try:
            self._inspect_function(function)
        except (NameError, PydanticUserError) as error:
            reason = str(error).split(". ")[0].splitlines()[0]
            raise InvalidInput(f"{label} has an annotation that gives no JSON Schema: {reason}.") from None

    def _inspect_function(self, function: Callable[..., Any]) -> None:
        signature, docstring = inspect.signature(function, eval_str=True), inspect.getdoc(function) or ""
        fields: dict[str, Any] = {}
        for name, parameter in signature.parameters.items():
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            if _is_context(annotation):
                self.context_names.append(name)
            elif parameter.kind is parameter.VAR_KEYWORD:
                self.accepts_extra = True
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise InvalidInput(f"{function.__qualname__}: agents pass values by name, so {name} cannot be filled.")
            else:
                # Numbered fields, because a parameter may be called `schema`, `json` or `copy`.
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"field{len(fields)}"] = (annotation, default)
                self._names.append(name)
        # An alias that the parameter declares takes precedence over the generated one.
        names = dict(zip(fields, self._names, strict=True))
        config = ConfigDict(extra="allow" if self.accepts_extra else "forbid", alias_generator=lambda key: names[key])
        model = create_model("Parameters", __config__=config, **fields)
        self._validate = model.__pydantic_validator__.validate_python
        self.parameters = generate_schema(model, "validation")
        for name, schema in zip(self._names, self.parameters["properties"].values(), strict=False):
            if text := _find_parameter_description(docstring, name):
                schema.setdefault("description", text)
        self.description = get_docstring_summary(docstring)
        self._returns = signature.return_annotation

    @property
    def return_annotation(self) -> Any:
        return None if self._returns in (inspect.Signature.empty, Any) else self._returns

    def bind_arguments(self, params: dict[str, Any], ctx: CallContext) -> dict[str, Any]:
        """Validate `params` and return the function's keyword arguments. Raises ToolError if they are invalid."""
        try:
            parsed = self._validate(params)
        except ValidationError as error:
            faults = {".".join(map(str, fault["loc"])): fault["msg"] for fault in error.errors(include_input=False)}
            message = f"The parameters do not fit: {describe_validation_error(error)}"
            raise ToolError(message, code="invalid_params", fields=faults) from None
        check_precision(params, parsed)
        bound_arguments = dict(zip(self._names, parsed.__dict__.values(), strict=True))
        if self.accepts_extra:
            bound_arguments = parsed.model_extra | bound_arguments
        for name in self.context_names:
            bound_arguments[name] = ctx
        return bound_arguments
