"""Groups Kafka records by call. Those of one call are in several topics, and may be days apart.

They are sorted by their unverified reach_id in a temporary SQLite database, and verified when they are read back.
"""

import itertools
import sqlite3
from collections.abc import Callable, Iterator
from operator import attrgetter, itemgetter
from typing import Any

import msgspec

from reach.domain.history.events import HistoryEvent, InvalidRecordError, parse_event
from reach.protocol.errors import Malformed
from reach.protocol.intent import get_root_id
from reach.protocol.messages import FROM_LEDGER, KEY_ID, SIGNATURE, MessageSigner
from reach.protocol.structs import Struct

# Given a call's other events, returns whether to load its results, which are the most expensive to verify.
NeedsResults = Callable[[list[HistoryEvent]], bool]
HEADERS = {SIGNATURE, KEY_ID, FROM_LEDGER}
CREATE_TABLES = """
    pragma page_size = 16384;  -- Several records to a page, and so to a system call.
    create table records (record);
    create table names (plan, at);  -- Row for row. Sorting these is quicker without the records.
"""
SELECT_BY_CALL = """
    select plan, record from (
        select plan, json_group_array(rowid) as numbers from names group by plan order by min(at), plan limit -1
    ) cross join json_each(numbers) as number cross join records on records.rowid = number.value
"""


class _StoredRecord(Struct, array_like=True):
    topic: str
    partition: int
    offset: int
    appended_at: float
    value: bytes
    headers: dict[str, bytes | None]


class _CallReference(Struct):
    reach_id: str


class _RequestReference(Struct):
    call: _CallReference


class RecordSorter:
    def __init__(self, signer: MessageSigner) -> None:
        self._signer = signer
        self._database = sqlite3.connect("")
        self._database.executescript(CREATE_TABLES)
        self.record_count = self.yielded_count = 0

    def close(self) -> None:
        self._database.close()

    def add_records(self, raw_records: list[Any]) -> None:
        records, index_rows, pack = [], [], msgspec.msgpack.Encoder().encode
        for raw in raw_records:
            headers = {name: value for name, value in raw.headers if name in HEADERS}
            record = _StoredRecord(
                raw.topic, raw.partition, raw.offset, raw.timestamp / 1000, raw.value or b"", headers
            )
            if name := self._get_reach_id(record):
                records.append((pack(record),))
                index_rows.append((get_root_id(name), record.appended_at))
        self._database.executemany("insert into records values (?)", records)
        self._database.executemany("insert into names values (?, ?)", index_rows)
        self.record_count += len(records)

    def _get_reach_id(self, record: _StoredRecord) -> str | None:
        topics = self._signer.topics
        try:
            if topics.is_results_topic(record.topic):
                return _CallReference.from_json(record.value).reach_id
            if record.topic == topics.dead_letters:
                return parse_event(record, self._signer).reach_id
            return _RequestReference.from_json(record.value).call.reach_id
        except InvalidRecordError, Malformed:
            return None

    def iter_calls(self, needs_results: NeedsResults) -> Iterator[list[HistoryEvent]]:
        """Yield the verified events of each call and its steps. Calls and events are ordered oldest first."""
        unpack, holds_results = msgspec.msgpack.Decoder(_StoredRecord).decode, self._signer.topics.is_results_topic
        for root_id, rows in itertools.groupby(self._database.execute(SELECT_BY_CALL), key=itemgetter(0)):
            results: list[_StoredRecord] = []
            others: list[_StoredRecord] = []
            for _, packed in rows:
                record = unpack(packed)
                (results if holds_results(record.topic) else others).append(record)
            self.yielded_count += len(results) + len(others)
            events = self._verify_records(root_id, others)
            if not events or needs_results(events):
                events += self._verify_records(root_id, results)
            if events:
                yield sorted(events, key=attrgetter("at"))

    def _verify_records(self, root_id: str, records: list[_StoredRecord]) -> list[HistoryEvent]:
        events = []
        for record in records:
            try:
                event = parse_event(record, self._signer)
            except InvalidRecordError:
                continue  # The recorder has dead-lettered it.
            if get_root_id(event.reach_id) == root_id:
                events.append(event)
        return events
