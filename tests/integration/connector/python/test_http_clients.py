"""Python tools that call a backend with third-party HTTP clients."""

import asyncio

import aiohttp
import httpx2
import pytest
import requests
from aiohttp import web

from reach_connector import Connector, OutcomeUnknown
from support.backends.servers import serve_handler
from support.connector_manifests import call_once


async def post_with_aiohttp(url: str, timeout_s: float):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_s), raise_for_status=True) as session:
        await session.post(url)


async def post_with_httpx(url: str, timeout_s: float):
    async with httpx2.AsyncClient(timeout=timeout_s, trust_env=False, verify=False) as client:
        (await client.post(url)).raise_for_status()


def post_with_requests(url: str, timeout_s: float):
    try:
        with requests.Session() as session:
            session.trust_env = False
            session.post(url, timeout=timeout_s).raise_for_status()
    except Exception as error:
        raise RuntimeError("The ERP's own SDK wraps it") from error


@pytest.mark.parametrize("post", [post_with_aiohttp, post_with_httpx, post_with_requests])
@pytest.mark.parametrize("failure", ["disconnect", "timeout", "bad gateway"])
async def test_write_without_a_conclusive_reply_is_unknown(post, failure):
    connector, request_received, call_ended = Connector("shop"), asyncio.Event(), asyncio.Event()
    connector.tool("t", effect="write")(post)

    async def handle_request(request):
        request_received.set()
        if failure == "disconnect":
            request.transport.close()
        elif failure == "timeout":
            await call_ended.wait()
        return web.Response(status=502)

    async with serve_handler(handle_request) as url:
        try:
            with pytest.raises(OutcomeUnknown):
                await call_once(connector.service(), {"url": url, "timeout_s": 0.5 if failure == "timeout" else 20})
        finally:
            call_ended.set()
    assert request_received.is_set()  # An exception before the request would also raise OutcomeUnknown.
