from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from fastapi import Request

from reach.domain.access.actor import Actor
from reach.protocol import json_codec
from reach.protocol.errors import Forbidden, NotFound, Unauthenticated, Unavailable
from reach.services.hub.refusal_log import MAX_ENDPOINTS, RefusalLog
from reach.storage.audit import INSERT_RECORD


class RecordingDatabase:
    def __init__(self):
        self.records, self.is_down = [], False

    @asynccontextmanager
    async def transaction(self):
        if self.is_down:
            raise Unavailable("Down.")
        yield self

    async def execute(self, query, values):
        if query == INSERT_RECORD:
            self.records.append((values[0], values[3], json_codec.decode(values[4])))


def build_request(route, **scope):
    return Request({"type": "http", "method": "GET", "path": "/secret", "route": SimpleNamespace(path=route), **scope})


async def test_a_flood_is_counted_in_few_records_and_hides_no_other_refusal():
    log = RefusalLog(database := RecordingDatabase())
    for index in range(1000):
        log.record_error(build_request(f"/{index % 50}"), Unauthenticated("secret"))
        await log.flush_records()
    log.record_error(build_request("/a", **{"reach.actor": Actor("agent", "bot", "key")}), Forbidden("No."))
    log.record_error(build_request("/b"), NotFound("Not a refusal."))
    await log.flush_records(ends_window=True)
    *anonymous, (actor, endpoint, detail) = database.records
    assert (actor, endpoint, detail["reason"]) == ("agent:bot", "GET /a", "No.")
    assert len(anonymous) == 2 * (MAX_ENDPOINTS + 1)
    assert sum(detail["count"] for *_, detail in anonymous) == 1000
    assert "secret" not in str(anonymous)


async def test_refusals_outlast_a_database_outage():
    log = RefusalLog(database := RecordingDatabase())
    log.record_error(build_request("/a"), Unauthenticated("No."))
    database.is_down = True
    with pytest.raises(Unavailable):
        await log.flush_records(ends_window=True)
    database.is_down = False
    await log.flush_records()
    assert [detail["count"] for *_, detail in database.records] == [1]
