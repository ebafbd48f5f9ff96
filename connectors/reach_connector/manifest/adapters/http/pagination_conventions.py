"""Infer a list's pagination from conventional names of parameters and reply fields.

The importer applies this to a reply's schema, and the HTTP adapter to the reply of a tool that has no `paging`.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

# Names are compared in lower case, without punctuation.
CONTAINER_FIELDS = {
    *("meta", "metadata", "pagination", "paging", "pageinfo", "pages", "page", "links", "cursors", "cursor"),
    *("responsemetadata", "data", "result", "payload", "next", "nextpage", "embedded"),
}
ITEM_FIELDS = ("items", "results", "data", "value", "records", "rows", "entries", "content", "list", "resources")
NON_ITEM_FIELDS = {"errors", "warnings", "links", "included", "messages", "sort"}
LINK_FIELDS = {"nextlink", "odatanextlink", "nexturl", "nextpageurl", "nextpageuri", "nextpagelink", "nextrecordsurl"}
CURSOR_FIELDS = {
    *("nextcursor", "nextpagetoken", "nexttoken", "nextpagecursor", "nextmarker", "continuationtoken", "continue"),
    *("nextcontinuationtoken", "pagetoken"),
}
# These can hold a link, a cursor or a number, or name something else.
NEXT_FIELDS = {"next", "nextpage", "nextoffset"}
# A reply has these even on its last page, so they need one of MORE_FIELDS.
LAST_CURSOR_FIELDS = {"endcursor", "lastid", "after", "cursor"}
MORE_FIELDS = {"hasmore", "hasnext", "hasnextpage", "hasmoreitems", "moreresults", "more", "istruncated"}
TOTAL_FIELDS = {"total", "totalcount", "totalitems", "totalresults", "totalelements", "totalrecords", "totalentries"}
PAGE_COUNT_FIELDS = {"totalpages", "pagecount", "pages", "lastpage", "numpages"}
CURSOR_PARAMETERS = (
    *("cursor", "pagetoken", "nexttoken", "nextpagetoken", "nextcursor", "startcursor", "pagecursor", "continue"),
    *("continuationtoken", "paginationtoken", "marker", "startingafter", "pageafter", "afterid", "after"),
)
PAGE_PARAMETERS = ("page", "pagenumber", "pagenum", "pageno", "pageindex", "currentpage")
OFFSET_PARAMETERS = ("offset", "skip", "pageoffset", "startat", "startindex")
SIZE_PARAMETERS = ("limit", "pagesize", "perpage", "pagelimit", "maxresults", "size", "top")
# These are too ambiguous to be a page size, but show that a `total` beside a list counts its items.
COUNT_PARAMETERS = (*SIZE_PARAMETERS, "count", "rows", "take")
SIGNAL_FIELDS = (
    CONTAINER_FIELDS | LINK_FIELDS | CURSOR_FIELDS | NEXT_FIELDS | MORE_FIELDS | TOTAL_FIELDS | PAGE_COUNT_FIELDS
)
# Unlike a link to another record, it has a query or names a page.
PAGE_LINK = re.compile(r"(?i)(?=https?://|[/?]).*(\?|page)")
MAX_DEPTH = 3

FieldTypes = Mapping[tuple[str, ...], str]
"""For each path in a reply: array, object, link, string, integer or boolean."""


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def is_container(path: tuple[str, ...]) -> bool:
    """Return True if the object at `path` may contain a list's items or its pagination fields."""
    return not path or (len(path) < MAX_DEPTH and normalize_name(path[-1]) in CONTAINER_FIELDS)


def list_reply_fields(data: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Return the type of each field in the reply `data`, by path. A null counts as an absent field."""
    if isinstance(data, dict):
        fields = {path: "object"}
        if is_container(path):
            for name, value in data.items():
                fields |= list_reply_fields(value, (*path, name))
        return fields
    if isinstance(data, str):
        return {path: "link" if PAGE_LINK.match(data) else "string"}
    field_type = {list: "array", bool: "boolean", int: "integer"}.get(type(data))
    return {path: field_type} if field_type else {}


def find_parameter(parameters: Iterable[str], names: Iterable[str]) -> str | None:
    by_normalized_name = {normalize_name(parameter): parameter for parameter in parameters}
    return next((by_normalized_name[name] for name in names if name in by_normalized_name), None)


def find_items_path(fields: FieldTypes) -> str | None:
    """Return the dotted path of the reply's list: empty if the reply is the list, and None if it has none."""
    arrays = sorted((path for path, field_type in fields.items() if field_type == "array"), key=len)
    if () in arrays:
        return ""
    ranks = {name: rank for rank, name in enumerate(ITEM_FIELDS)}
    arrays = [path for path in arrays if normalize_name(path[-1]) not in NON_ITEM_FIELDS] or [
        path for path in arrays if normalize_name(path[-1]) == "messages"
    ]
    arrays.sort(key=lambda path: ranks.get(normalize_name(path[-1]), len(ranks)))
    return ".".join(arrays[0]) if arrays else None


def _find_field(fields: FieldTypes, names: set[str], *field_types: str) -> str | None:
    paths = [
        path
        for path, field_type in fields.items()
        if path and field_type in field_types and normalize_name(path[-1]) in names
    ]
    return ".".join(sorted(paths, key=len)[0]) if paths else None


def _find_link(fields: FieldTypes) -> str | None:
    """Return the dotted path of the next-page link in `fields`, such as `next` or `links.next.href`."""
    for path, field_type in fields.items():
        parent, name = map(normalize_name, ("", "", *path)[-2:])
        is_named = name in LINK_FIELDS or (parent in NEXT_FIELDS and name in ("href", "url", "uri"))
        is_next = name in NEXT_FIELDS and (field_type == "link" or parent == "links")
        if field_type in ("link", "string") and (is_named or is_next):
            return ".".join(path)
    return None


def _get_total_names(parameters: list[str]) -> set[str]:
    """Return the field names that hold an item count.

    An order also has lines and a `total`, so such names count only if one of `parameters` limits the list.
    """
    is_limited = find_parameter(parameters, COUNT_PARAMETERS)
    return TOTAL_FIELDS if is_limited else TOTAL_FIELDS - {"total", "totalitems", "totalcount"}


def infer_paging(fields: FieldTypes, parameters: Iterable[str], *, has_link_header: bool) -> dict[str, Any] | None:
    """Return the keys of `paging` for a reply with `fields`, or None if it is not a paged list.

    `parameters` are the names that the tool can send. A `cursor` style without `param` cannot be continued.
    """
    if (items := find_items_path(fields)) is None:
        return {"style": "link"} if has_link_header else None
    parameters = list(parameters)
    has_more_path = _find_field(fields, MORE_FIELDS, "boolean")
    cursor_param = find_parameter(parameters, CURSOR_PARAMETERS)
    page_param = find_parameter(parameters, PAGE_PARAMETERS)
    offset_param = find_parameter(parameters, OFFSET_PARAMETERS)
    cursor = _find_field(fields, CURSOR_FIELDS, "string", "link", "integer")
    next_value = _find_field(fields, NEXT_FIELDS, "string", "integer")
    last_cursor = has_more_path and _find_field(fields, LAST_CURSOR_FIELDS, "string", "integer")
    any_param = cursor_param or page_param or offset_param
    keys: dict[str, Any]
    if link := _find_link(fields):
        keys = {"style": "link", "next": link}
    elif any_param and (cursor or next_value):
        is_offset = not cursor and "offset" in str(next_value).lower()
        keys = {"style": "cursor", "param": offset_param if is_offset else any_param, "next": cursor or next_value}
    elif has_link_header:
        keys = {"style": "link"}
    elif cursor_param and last_cursor:
        keys = {"style": "cursor", "param": cursor_param, "next": last_cursor}
    elif has_more_path and cursor_param and normalize_name(cursor_param) in ("startingafter", "afterid", "after"):
        keys = {"style": "cursor", "param": cursor_param, "item_cursor": "id"}
    elif page_param or offset_param:
        keys = {
            "style": "page" if page_param else "offset",
            "param": page_param or offset_param,
            "total": _find_field(fields, TOTAL_FIELDS, "integer"),
            "page_count": page_param and _find_field(fields, PAGE_COUNT_FIELDS, "integer"),
        }
    elif cursor or has_more_path:
        keys = {"style": "cursor", "next": cursor}
    elif not cursor_param and (total := _find_field(fields, _get_total_names(parameters), "integer")):
        keys = {"style": "cursor", "total": total}
    else:
        return None
    return {key: value for key, value in (keys | {"items": items, "more": has_more_path}).items() if value}
