"""The keys of `type: http`."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from reach.manifest.backend import BackendEntry
from reach.manifest.entry import EntryError
from reach.manifest.fields import FILE_STYLES
from reach.manifest.values import Lower, Setting, Text
from reach.protocol.intent import StrictModel
from reach.protocol.tool import Effect

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda method: str(method).strip().upper()),
]

_ORIGIN = re.compile(r"(?i)^https?://[^/?]*")
_VERSION = re.compile(r"(?i)v\d")
_WORD_SEGMENT = re.compile(r"(?:[^\W\d]|[.:$()-]){1,40}\d?|\{[^{}]+\}")


def sanitize_path(endpoint: str) -> str:
    """Return the words and placeholders in the path of `endpoint`, for routing.

    The host, the query and segments that look like an id or a key are left out, because they can be private.
    """
    path = _ORIGIN.sub("", endpoint).partition("?")[0]
    segments = re.findall(r"\{[^{}]+\}|[^/{}]+", path)
    return "/" + "/".join(part for part in segments if _WORD_SEGMENT.fullmatch(part) and not _VERSION.fullmatch(part))


class Paging(StrictModel):
    style: Annotated[Literal["cursor", "page", "offset", "link"], Lower]
    items: Text = Field(default="", description="The dotted path of the list; empty when the reply is the list.")
    param: Text | None = Field(default=None, description="What carries the cursor, page number or offset.")
    next: Text | None = Field(default=None, description="The dotted path of the next cursor or link.")
    item_cursor: Text | None = Field(default=None, description="The field of the last item that is the next cursor.")
    more: Text | None = Field(default=None, description="The dotted path of a boolean that says whether more follows.")
    total: Text | None = Field(default=None, description="The dotted path of the number of items in the whole list.")
    page_count: Text | None = Field(default=None, description="The dotted path of the number of pages.")
    page_size: int | None = Field(default=None, ge=1, description="The backend's default; a shorter page is the last.")
    size_param: Text | None = Field(default=None, description="What carries another page size.")
    first: int | Literal["auto"] | None = Field(
        default=None, description="The first page's number; 1 for pages and 0 for offsets. `auto` asks the backend."
    )
    max_pages: int = Field(default=20, ge=1, le=10_000)

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        if self.style == "cursor" and not (self.next or self.item_cursor):
            raise ValueError("cursor paging needs `next`, the path of the next cursor in a reply, or `item_cursor`")
        if self.first == "auto" and self.style != "page":
            raise ValueError("`first: auto` is for `style: page`; give a number")
        return self

    @property
    def first_number(self) -> int | None:
        """The number of the first page or item; None if the backend must be asked."""
        if self.first is None:
            return int(self.style == "page")
        return None if self.first == "auto" else self.first


class HttpEntry(BackendEntry):
    LOCATIONS: ClassVar[tuple[str, ...]] = ("path", "query", "header", "cookie", "body", "whole_body")

    method: Method = "GET"
    endpoint: Text
    body: Annotated[Literal["json", "form", "multipart", "xml", "text", "binary"], Lower] = "json"
    xml_root: Text = "request"
    content_type: Text | None = None
    reply: Annotated[Literal["auto", "json", "xml", "text", "binary", "file"], Lower] = "auto"
    object_style: Literal["deep", "json"] = Field(
        default="deep", description="For objects in a form or multipart body."
    )
    body_fields: dict[str, Setting] = Field(
        default={}, description="Fixed fields of the body: text, or {env: VARIABLE}."
    )
    paging: (
        Annotated[
            Annotated[Paging, Tag("(keys)")] | Annotated[Literal["auto", "none"], Tag("(mode)")],
            Discriminator(lambda value: "(mode)" if isinstance(value, str) else "(keys)"),
        ]
        | None
    ) = None

    @model_validator(mode="before")
    @classmethod
    def _split_full_address(cls, raw: Any) -> Any:
        if match := re.match(r"(?i)(https?://[^/?]*)(.*)", str(raw.get("endpoint"))):
            return {**raw, "base_url": match[1], "endpoint": match[2]}
        return raw

    @property
    def implied_effect(self) -> Effect:
        return "read" if self.method in ("GET", "HEAD") else "write"

    def get_contract_extras(self) -> dict[str, Any]:
        return super().get_contract_extras() | {"method": self.method, "path": sanitize_path(self.endpoint)}

    def resolve_placeholders(self, template: str) -> dict[str, str]:
        """Return, for each {placeholder} in `template`, the name of the value that replaces it."""
        placed = {
            placement.wire_name or name: name
            for name, placement in self.placements.items()
            if placement.location == "path"
        }
        return {name: placed.get(name, name) for name in PLACEHOLDER.findall(template)}

    @cached_property
    def parameter_schema(self) -> dict[str, Any]:
        schema = super().parameter_schema
        if isinstance(self.parameters, dict):
            return schema
        # Path parameters are always required.
        in_path = self.resolve_placeholders(self.endpoint.partition("?")[0]).values()
        needed = [name for name in in_path if name in schema["properties"] and name not in self.defaults]
        required = list(dict.fromkeys([*schema.get("required", ()), *needed]))
        return {**schema, "required": required} if required else schema

    def check_consistency(self) -> None:
        super().check_consistency()
        templates = {"endpoint": self.endpoint, "reconcile": (self.reconcile and self.reconcile.endpoint) or ""}
        for key, template in templates.items():
            if "://" in template.partition("?")[0] or re.search("[{}]", PLACEHOLDER.sub("", template)):
                raise EntryError("write a path under base_url, like /orders/{order_id}", key)
            for name in self.resolve_placeholders(template).values():
                if not (self.can_send(name) or name in self.parameter_names or name == "idempotency_key"):
                    raise EntryError(f"{{{name}}} is not a parameter; add it to parameters, or correct its name", key)
        locations = [placement.location for placement in self.placements.values()]
        if "whole_body" in locations and locations.count("whole_body") + locations.count("body") > 1:
            raise EntryError("a value that is the whole_body leaves no room for others in the body", "send")
        for name, placement in self.placements.items():
            if placement.location == "path" and name not in self.resolve_placeholders(self.endpoint).values():
                raise EntryError(f"{name} goes in the path, so add {{{placement.wire_name or name}}} to it", "endpoint")
            if placement.style in ("label", "matrix") and name not in self.resolve_placeholders(self.endpoint).values():
                raise EntryError(f"`style: {placement.style}` is for a path, and {name} is not in it", "endpoint")
        if "whole_body" in locations and self.body_fields:
            raise EntryError("a value that is the whole_body leaves no room for others in the body", "body_fields")
        if self.body == "binary" and "whole_body" not in locations:
            raise EntryError("a binary body is one file; mark its parameter `in: whole_body`", "body")
        if self.body not in ("multipart", "json") and any(
            placement.style in FILE_STYLES for placement in self.placements.values()
        ):
            raise EntryError("`style: file` needs `body: multipart`, or `json` for the calls that have no file", "body")
        if self.paging not in (None, "none") and self.is_write:
            raise EntryError("only a read can be paged; check its effect", "paging")
