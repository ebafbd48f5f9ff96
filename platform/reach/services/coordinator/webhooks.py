"""Delivers approval requests and alerts at least once, in the Standard Webhooks format."""

import asyncio
import time
from typing import Any

import aiohttp
import structlog

from reach.protocol.standard_webhooks import sign_webhook
from reach.settings import WebhookSettings
from reach.storage.database import Database

log = structlog.get_logger()
MAX_ATTEMPTS = 30  # About one day of retries.
CLAIM_DUE_WEBHOOKS = """
    update webhooks set tries = tries + 1, due_at = now() + least(2 * power(2, tries), 3600) * interval '1 s'
    where id in (select id from webhooks where due_at <= now() order by due_at limit 20 for update skip locked)
    returning id, body, tries
"""


def build_signed_headers(key: bytes, event_id: str, body: str, now: int) -> dict[str, str]:
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(now),
        "webhook-signature": sign_webhook(key, event_id, str(now), body.encode()),
    }


async def deliver_webhooks(database: Database, webhook: WebhookSettings) -> None:
    """Post every due webhook. One that fails is retried with exponential backoff, up to MAX_ATTEMPTS times."""

    async def post_webhook(row: dict[str, Any]) -> None:
        assert webhook.url
        headers = build_signed_headers(webhook.derive_key(), row["id"], row["body"], int(time.time()))
        try:
            async with session.post(
                webhook.url, data=row["body"].encode(), headers=headers, allow_redirects=False
            ) as response:
                failure = None if response.status < 300 else f"status {response.status}"
        except (aiohttp.ClientError, OSError) as error:
            failure = type(error).__name__  # The error text may contain the URL, and so a token.
        if failure:
            log.warning("webhook delivery failed", error=failure, attempt_count=row["tries"])
        if not failure or row["tries"] >= MAX_ATTEMPTS:
            await database.execute("delete from webhooks where id = %s", [row["id"]])

    while rows := await database.fetch_rows(CLAIM_DUE_WEBHOOKS):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
            await asyncio.gather(*map(post_webhook, rows))
