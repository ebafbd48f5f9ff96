import pytest

from reach_connector import ToolError
from support.connector_manifests import build_manifest_service, call_once


def build_service(site, directory, expression, **keys):
    entry = {"endpoint": "/", "parameters": ["id", "note"], "map": {"run_as": expression}, **keys}
    return build_manifest_service(directory, site.address, entry)


@pytest.mark.parametrize(
    ("expression", "identity", "code"),
    [
        ("user", {}, "user_required"),
        ("user", {"user": {}}, "user_required"),
        ('concat("u-", user)', {}, "user_required"),
        ("user.id", {"user": {"name": "ann"}}, "user_required"),  # `id` is also an optional parameter.
        ("user['id']", {"user": {"id": None}}, "user_required"),
        ("user.id", {"user": {"id": ""}}, "user_required"),
        ("session", {"user": "ann"}, "session_required"),
    ],
)
async def test_a_call_without_the_mapped_identity_sends_nothing(http_server, tmp_path, expression, identity, code):
    with pytest.raises(ToolError) as raised:
        await call_once(build_service(http_server, tmp_path, expression), **identity)
    assert (raised.value.code, http_server.requests) == (code, [])


@pytest.mark.parametrize(
    ("expression", "identity", "expected"),
    [
        ("user.id", {"user": {"id": "ann"}}, {"run_as": "ann"}),
        ('user == null ? "anonymous" : user', {}, {"run_as": "anonymous"}),
        ('"user"', {}, {"run_as": "user"}),
        ('["a"].map(user, user)[0]', {}, {"run_as": "a"}),
        ("concat(user.id, params.note)", {"user": {"id": "ann"}}, {}),
    ],
)
async def test_a_mapping_that_needs_no_missing_identity_runs(http_server, tmp_path, expression, identity, expected):
    await call_once(build_service(http_server, tmp_path, expression), **identity)
    assert dict(http_server.requests[0].query) == expected


async def test_a_probe_needs_no_user(http_server, tmp_path):
    async with build_service(http_server, tmp_path, "user", probe={}) as service:
        assert await service.probe("t") is None
    assert len(http_server.requests) == 1
