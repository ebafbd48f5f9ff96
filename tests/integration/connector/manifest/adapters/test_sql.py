"""The SQL adapter."""

import secrets
from decimal import Decimal

import psycopg
import pytest

from reach_connector import OutcomeUnknown, ToolError
from support.connector_manifests import build_context, build_manifest_service, call_once


@pytest.fixture
def build_query_service(services, tmp_path, monkeypatch):
    monkeypatch.setenv("ERP_DSN", services.env["REACH_POSTGRES"])

    def build_sql_service(text, **keys):
        tool = {"type": "sql", "query": text, "dsn_env": "ERP_DSN", "parameters": ["x"], **keys}
        return build_manifest_service(tmp_path, None, tool)

    return build_sql_service


async def test_sql_cannot_write(services, build_query_service):
    name = f"t_{secrets.token_hex(4)}"
    with psycopg.connect(services.env["REACH_POSTGRES"], autocommit=True) as admin:
        admin.execute(f"CREATE TABLE {name} AS SELECT 1 AS n")
        admin.execute(f"CREATE FUNCTION {name}() RETURNS int LANGUAGE sql AS 'DELETE FROM {name} RETURNING n'")
        try:
            delete = f"DELETE FROM {name} RETURNING n"
            for text in (delete, f"WITH gone AS ({delete}) SELECT * FROM gone", f"SELECT {name}()"):
                with pytest.raises(ToolError, match="PostgreSQL refused"):
                    await call_once(build_query_service(text))
            assert admin.execute(f"SELECT n FROM {name}").fetchall() == [(1,)]
        finally:
            admin.execute(f"DROP FUNCTION {name}; DROP TABLE {name}")


async def test_sql_keeps_values_exact_and_reports_truncation(build_query_service):
    text = "SELECT 19.90 AS a, 12345678901234567.89 AS b, DATE '2027-01-02' AS c, 2 = ANY(:x) AS d, '5%' AS e"
    row = {"a": 19.9, "b": Decimal("12345678901234567.89"), "c": "2027-01-02", "d": True, "e": "5%"}
    assert (await call_once(build_query_service(text, rows="one"), {"x": [1, 2]})).payload == row
    assert (await call_once(build_query_service("SELECT '5%' AS e"))).payload == [{"e": "5%"}]
    partial_result = await call_once(build_query_service("SELECT generate_series(1, 1000000000) AS n", max_rows=2))
    assert (partial_result.payload, partial_result.partial) == ([{"n": 1}, {"n": 2}], True)
    for rows, reason in ((0, "Nothing matches"), (2, "More than one")):
        with pytest.raises(ToolError, match=reason):
            await call_once(build_query_service("SELECT generate_series(1, :x)", rows="one"), {"x": rows})


async def test_sql_names_a_duplicate_column(build_query_service):
    with pytest.raises(ToolError, match="more than one column named id"):
        await call_once(build_query_service("SELECT o.id, c.id FROM (SELECT 1 AS id) o, (SELECT 2 AS id) c"))


async def test_sql_continues_a_truncated_list(build_query_service):
    async with build_query_service("SELECT generate_series(1, 3) AS n", max_rows=2) as service:
        first_page = await service.call("t", {}, build_context())
        last_page = await service.call("t", {}, build_context(position=first_page.cursor))
    assert (last_page.payload, last_page.partial) == ([{"n": 3}], None)


async def test_sql_recovers_from_a_lost_connection(services, build_query_service):
    async with build_query_service("SELECT pg_backend_pid() AS pid", rows="one") as service:
        pid = (await service.call("t", {}, build_context())).payload["pid"]
        with psycopg.connect(services.env["REACH_POSTGRES"]) as admin:
            admin.execute("SELECT pg_terminate_backend(%s, 5000)", [pid])
        with pytest.raises(OutcomeUnknown):
            await service.call("t", {}, build_context())
        assert (await service.call("t", {}, build_context())).payload["pid"] != pid
