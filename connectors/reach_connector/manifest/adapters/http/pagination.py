"""Read a paginated list from an HTTP backend.

A list is complete only if the reply says so, or the next page is empty or does not exist. Any other list is marked
incomplete, with the position of its next page if that is known.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach.manifest.http import HttpEntry, Paging
from reach.protocol import json_codec
from reach_connector.context import CallContext
from reach_connector.errors import OutcomeUnknown, ToolError
from reach_connector.manifest.adapters.http import pagination_conventions as conventions
from reach_connector.manifest.adapters.http.base import HttpBasedAdapter
from reach_connector.manifest.adapters.http.links import parse_link_header, resolve_link, split_link
from reach_connector.service.reply import MISSING, Reply, UnreadableReplyError, get_at_path
from reach_connector.transport.http_client import HttpResponse
from reach_connector.transport.request import Request

EMPTY_CURSOR_VALUES: tuple[Any, ...] = (MISSING, None, "", 0, "0", -1, {}, [])
ID_FIELD = re.compile(r"(^|_)id$|I[Dd]$")
PAST_LAST_PAGE_STATUSES = (404, 416)
TOTAL_HEADERS = ("X-Total-Count", "X-Total", "X-WP-Total", "Content-Range")
CONTINUATION_HINT = "Repeat the call with this result's cursor for the rest."


class PagePosition(NamedTuple):
    """Identifies one page. Cursors store it as a JSON array, so the order of its fields is fixed."""

    style: str
    param: str | None
    """None if `value` is a link."""
    value: Any
    item_count: int | None = None
    """How many items precede the page, if known."""
    max_page_size: int = 0


@dataclass
class BackendPage:
    position: PagePosition
    reply: Reply
    items: list[Any]
    has_more: bool | None
    """None if it is unknown until the next page is requested."""
    next_position: PagePosition | None


class _PageRejectedError(Exception):
    """The backend rejected the number of a page that may not exist."""


class PaginatedListReader:
    """Executes one call of a read tool, and follows further pages if the reply is a paginated list."""

    def __init__(
        self,
        adapter: HttpBasedAdapter[HttpEntry],
        build_request: Callable[[dict[str, Any]], Request],
        values: dict[str, Any],
        ctx: CallContext,
        *,
        parameter_names: list[str],
        reply_format: str,
    ) -> None:
        """`build_request` turns `values`, with a page's position added, into a request.

        `parameter_names` are the names that the tool can send outside the path.
        """
        self._adapter, self._build_request, self._values, self._ctx = adapter, build_request, values, ctx
        self._parameter_names, self._reply_format = parameter_names, reply_format
        self._url = ""

    async def read_pages(self) -> Reply:
        """Return the first page's reply, holding the items of up to `max_pages` pages."""
        declared = self._adapter.tool.paging
        position = PagePosition(*json_codec.decode(self._ctx.position)) if self._ctx.position else None
        if position is None and isinstance(declared, Paging):
            position = self._get_first_position(declared)
        response = await self._request_page(position)
        reply = self._read_reply(response, is_later_page=bool(self._ctx.position))
        paging = declared if isinstance(declared, Paging) else self._infer_paging(response, reply.data, position)
        if paging is None:
            return reply
        self._paging = paging
        first_page = self._parse_page(position or self._get_first_position(paging), response, reply)
        if first_page.has_more is None and not (declared or self._ctx.position or paging.total or paging.page_count):
            # A parameter name alone does not justify a second request for a tool that declares no `paging`.
            return reply
        if first_page.has_more is not False and paging.style == "page" and first_page.position.value is None:
            await self._find_first_page_number(first_page)
        pages = [first_page]
        warning = await self._read_further_pages(pages)
        return self._join_pages(pages, warning)

    def _get_first_position(self, paging: Paging) -> PagePosition:
        param = paging.param or paging.style
        if paging.style == "link":
            return PagePosition("link", None, None, 0)
        if paging.style == "cursor" or self._values.get(param) is not None:
            return PagePosition(paging.style, param, self._values.get(param))
        return PagePosition(paging.style, param, paging.first_number, 0)

    def _infer_paging(self, response: HttpResponse, data: Any, position: PagePosition | None) -> Paging | None:
        tool, has_link_header = self._adapter.tool, "Link" in response.headers
        if not (has_link_header or tool.paging or isinstance(data, list)):
            names = map(conventions.normalize_name, data) if isinstance(data, dict) else ()
            if conventions.SIGNAL_FIELDS.isdisjoint(names):
                return None
        keys = conventions.infer_paging(
            conventions.list_reply_fields(data),
            self._parameter_names,
            has_link_header="next" in parse_link_header(response.headers),
        )
        if keys is None:
            return None
        if position and position.style != keys["style"]:  # The last page has no cursor or link to infer from.
            keys = {"style": position.style, "items": keys.get("items", ""), "more": keys.get("more")}
        # Not validated: a reply can say that there is more without giving a cursor.
        return Paging.model_construct(**keys, first="auto" if keys["style"] == "page" else 0, max_pages=1)

    async def _request_page(self, position: PagePosition | None) -> HttpResponse:
        values = self._values
        if position and position.param and position.value is not None:
            values = {**values, position.param: position.value}
        request = self._build_request(values)
        if position and not position.param and position.value:
            request.url, request.query = split_link(request.url, position.value)
        self._url = request.url
        return await self._adapter.send_request(request, self._ctx, is_write=False)

    def _read_reply(self, response: HttpResponse, *, is_later_page: bool) -> Reply:
        if is_later_page and response.status in (404, 410):  # `not_found` would say that the list does not exist.
            raise ToolError(f"A page after the first gave status {response.status}.", code="missing_page")
        return self._adapter.parse_response(response, self._reply_format)

    async def _fetch_page(self, position: PagePosition, *, may_not_exist: bool) -> BackendPage | None:
        response = await self._request_page(position)
        if may_not_exist and response.status in PAST_LAST_PAGE_STATUSES:
            return None
        try:
            return self._parse_page(position, response, self._read_reply(response, is_later_page=True))
        except ToolError as error:
            if may_not_exist and response.status in (400, 422):
                raise _PageRejectedError(error.message) from None
            raise

    async def _find_first_page_number(self, page: BackendPage) -> None:
        """Set `next_position` of `page`, which was requested without a number.

        A request for page 1 shows whether the backend's numbering starts at 0 or 1.
        """
        try:
            page_one = await self._fetch_page(page.position._replace(value=1), may_not_exist=True)
        except _PageRejectedError:
            page_one = None
        starts_at_one = page_one is not None and _have_common_item(page.items, page_one.items)
        if page_one is None or not page_one.items or (starts_at_one and len(page_one.items) < len(page.items)):
            page.has_more = page.has_more or False  # It is the only page, or the whole list came unpaged.
        elif not starts_at_one:
            page.has_more = True
        page.next_position = PagePosition(
            "page", page.position.param, 1 + starts_at_one, len(page.items), len(page.items)
        )

    async def _read_further_pages(self, pages: list[BackendPage]) -> str | None:
        """Append to `pages`. Return None if the list is complete, and otherwise the warning."""
        max_pages = self._paging.max_pages
        while (last_page := pages[-1]).has_more is not False:
            if last_page.next_position is None:
                return "The backend has more items, but gave no usable cursor or link; narrow the request."
            is_at_page_limit = len(pages) == max_pages
            limit_notice = (
                f"Stopped after {max_pages} pages." if max_pages > 1 else "This is one page of a longer list."
            )
            if is_at_page_limit and last_page.has_more:
                return f"{limit_notice} {CONTINUATION_HINT}"
            try:
                page = await self._fetch_page(last_page.next_position, may_not_exist=last_page.has_more is None)
            except _PageRejectedError as error:
                is_short, last_page.next_position = len(last_page.items) < last_page.next_position.max_page_size, None
                return None if is_short else f"There may be more items, but the next page was refused. {error}"
            except ToolError, OutcomeUnknown, UnreadableReplyError:
                if is_at_page_limit:
                    return f"There may be more items. {CONTINUATION_HINT}"
                raise
            if page is None or (last_page.has_more is None and not page.items):
                return None
            if page.items and page.items == last_page.items:
                # Some backends answer with the last page for any higher number, and others ignore the parameter.
                if page.has_more is False or (last_page.has_more is None and last_page.position.max_page_size):
                    return None
                if not is_at_page_limit:
                    param = last_page.next_position.param or "its links"
                    raise UnreadableReplyError(
                        f"the backend gave the same page twice; check that it pages by {param!r}"
                    )
                last_page.next_position = None
                return "There may be more items: the backend gave the same items for the next page."
            if is_at_page_limit:
                return f"{limit_notice} {CONTINUATION_HINT}"
            pages.append(page)
        return None

    def _parse_page(self, position: PagePosition, response: HttpResponse, reply: Reply) -> BackendPage:
        paging = self._paging
        is_declared = self._adapter.tool.paging is paging
        if is_declared or paging.items or isinstance(reply.data, list):
            items = _get_items(reply, paging, is_first=not position.max_page_size)
        else:
            items = []  # Only its Link header shows that the reply is a page.
        more = get_at_path(reply.data, paging.more) if paging.more else None
        has_more = {"true": True, "false": False}.get(str(more).lower())
        item_count = None if position.item_count is None else position.item_count + len(items)
        if paging.style in ("page", "offset"):
            value = position.value
            if value is not None and _parse_count(value) is None:  # The parameter carries a cursor after all.
                return BackendPage(position, reply, items, bool(has_more), None)
            if value is not None:
                value = int(value) + (1 if paging.style == "page" else len(items))
            if has_more is None:
                has_more = self._has_more_numbered_pages(position, response, reply, len(items))
        else:
            value = self._get_next_cursor(response, reply, items)
            if paging.total and not is_declared and not self._ctx.position:
                has_more = (_parse_count(get_at_path(reply.data, paging.total)) or 0) > len(items)
            if value in EMPTY_CURSOR_VALUES or value == position.value:
                value, has_more = None, bool(has_more)
            elif has_more is None:
                has_more = True
            if paging.style == "link" and value:
                value = resolve_link(self._url, str(value), self._is_secret)
                has_more = has_more and (value is None or value != position.value)
        param = None if paging.style == "link" else paging.param or paging.style
        is_usable = value is not None and (paging.style == "link" or paging.param or is_declared)
        next_position = (
            PagePosition(paging.style, param, value, item_count, max(position.max_page_size, len(items)))
            if is_usable
            else None
        )
        return BackendPage(position, reply, items, has_more, next_position)

    def _is_secret(self, text: str) -> bool:
        return bool(self._adapter.resources.secrets.mask_data(text) != text)

    def _get_next_cursor(self, response: HttpResponse, reply: Reply, items: list[Any]) -> Any:
        paging = self._paging
        if paging.item_cursor:
            return get_at_path(items[-1], paging.item_cursor) if items else None
        if paging.next:
            return get_at_path(reply.data, paging.next)
        return parse_link_header(response.headers).get("next") if paging.style == "link" else None

    def _has_more_numbered_pages(
        self, position: PagePosition, response: HttpResponse, reply: Reply, page_item_count: int
    ) -> bool | None:
        paging = self._paging
        if paging.next:
            return get_at_path(reply.data, paging.next) not in EMPTY_CURSOR_VALUES
        relations = parse_link_header(response.headers)
        if "next" in relations:
            return True
        if not page_item_count or relations.keys() & {"prev", "first", "last"}:
            return False
        item_count = position.item_count
        if paging.style == "offset":
            item_count = int(position.value) - (paging.first_number or 0)
        totals = [response.headers[name].rpartition("/")[2] for name in TOTAL_HEADERS if name in response.headers]
        total = _parse_count(get_at_path(reply.data, paging.total) if paging.total else next(iter(totals), None))
        if total is not None and item_count is not None and total >= page_item_count:
            return item_count + page_item_count < total
        if paging.page_count and (page_count := _parse_count(get_at_path(reply.data, paging.page_count))):
            if position.value is None:
                return page_count > 1
            if paging.first_number is not None:
                return bool(int(position.value) - paging.first_number + 1 < page_count)
        # A backend may give fewer items than were asked for, but not fewer than its own default.
        requested_size = _parse_count(self._values.get(paging.size_param or "")) or paging.page_size
        if paging.page_size and requested_size and page_item_count < min(requested_size, paging.page_size):
            return False
        return None

    def _join_pages(self, pages: list[BackendPage], warning: str | None) -> Reply:
        paging, reply, last_page = self._paging, pages[0].reply, pages[-1]
        reply.has_encoded_items = any(page.reply.has_encoded_items for page in pages)
        if warning:
            reply.incomplete_reason = warning
            reply.next_position = last_page.next_position and json_codec.encode(list(last_page.next_position)).decode()
        if len(pages) > 1 or (reply.is_untyped and paging.items):
            items = [item for page in pages for item in page.items]
            if not paging.items:
                reply.data = items
            # The first page's cursor no longer points past the returned items.
            for path, value in ((paging.items, items), (paging.next, None), (paging.more, bool(warning))):
                parent_path, _, key = (path or "").rpartition(".")
                if key and isinstance(parent := get_at_path(reply.data, parent_path), dict):
                    parent[key] = value
        return reply


def _have_common_item(items: list[Any], other_items: list[Any]) -> bool:
    """Return True if the lists have an equal item or id. A backend may return more fields in a numbered page."""
    if any(item in items for item in other_items):
        return True
    id_names = [name for name in items[0] if ID_FIELD.search(name)] if items and isinstance(items[0], dict) else []
    for name in id_names:
        ids = {str(get_at_path(item, name)) for item in items}
        if len(ids) == len(items) > 1:
            return any(str(get_at_path(item, name)) in ids for item in other_items)
    return False


def _parse_count(value: Any) -> int | None:
    return int(value) if str(value).isdecimal() else None


def _get_items(reply: Reply, paging: Paging, *, is_first: bool) -> list[Any]:
    items = get_at_path(reply.data, paging.items)
    if isinstance(items, list):
        return items
    if items is None or (items is MISSING and (reply.is_untyped or not is_first)):
        return []
    if reply.is_untyped:
        return [items]
    if items is MISSING and conventions.find_items_path(conventions.list_reply_fields(reply.data)) is None:
        return []  # Some backends leave out an empty list.
    raise UnreadableReplyError(f"the reply has no list at {paging.items or 'its top'}; check paging.items")
