import json

import psycopg
import sqlalchemy
from alembic import command

from reach.storage.migrations import migrate
from support.platform import create_installation_env

SESSION = 'the "会话"'
WRITE = {"call": {"session": SESSION}, "target": {"effect": "write", "params": {"text": "\0 \ud800 \\u0000"}}}
# By reach_id: the row's kind, status and body, and its expected `session` and `effect_at`.
ROWS = {
    "ok": ("call", "ok", WRITE, SESSION, 5),
    "unknown": ("call", "unknown", WRITE, SESSION, 5),
    "failed": ("call", "failed", WRITE, SESSION, None),
    "queued": ("job", "queued", WRITE, SESSION, None),
    "interrupted": ("job", "canceled", {**WRITE, "outcome": {}}, SESSION, 5),
    "canceled": ("job", "canceled", {**WRITE, "outcome": {"started": False}}, SESSION, None),
    "compensation": ("call", "ok", {**WRITE, "is_compensation": True}, None, None),
    "no session": ("call", "ok", {**WRITE, "call": {"user": {"session": "other"}}}, None, None),
    "read": ("job", "ok", {**WRITE, "target": {"effect": "read", "params": {"effect": "write"}}}, None, None),
    "plan": ("plan", "ok", {"call": WRITE["call"], "saga": {"steps": [{"effect": "write"}]}}, SESSION, None),
}


def test_the_migration_finds_the_session_of_each_earlier_write(services):
    url, config = create_installation_env(services)["REACH_POSTGRES"], migrate.build_alembic_config()
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0009")
        for reach_id, (kind, status, body, *_) in ROWS.items():
            connection.exec_driver_sql(
                "insert into ledger (reach_id, agent, kind, status, holds, created_at, closed_at, body) "
                "values (%s, 'a', %s, %s, '{}', 5, 6, %s)",
                (reach_id, kind, status, json.dumps(body, separators=(",", ":"))),
            )
        command.upgrade(config, "0010")
        rows = connection.exec_driver_sql("select reach_id, session, effect_at from ledger").all()
    engine.dispose()
    assert {row[0]: tuple(row[1:]) for row in rows} == {reach_id: row[3:] for reach_id, row in ROWS.items()}
