"""The authority that each route requires, checked by sending it a request as every kind of actor."""

import re
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from reach.domain.access.actor import ADMIN_ROLES
from reach.domain.catalog.items import Principal, build_principal_key
from reach.domain.catalog.state import Catalog
from reach.protocol.keys import Keyring, derive_admin_key
from reach.services.hub.app import create_app
from reach.services.hub.auth import Authenticator
from reach.services.hub.console.sessions import SessionManager
from reach.services.hub.intent_gateway import IntentGateway
from reach.services.hub.refusal_log import RefusalLog
from reach.settings import RetentionSettings

SECRET = "s" * 32
# A new endpoint must be added here, under the least role and the other kinds of key that it accepts. With `team-`, that
# role for one service is enough, and the endpoint applies the scope. Generated clients depend on the operation ids.
OPERATIONS_BY_AUTHORITY = {
    "anyone": """
        get_login_url_v1_login_get redeem_login_code_v1_login_post receive_webhook_hooks__name__post
    """,
    "team-viewer agent approver connector": """
        whoami_v1_whoami_get
    """,
    "team-viewer agent": """
        calls_v1_calls_get figures_v1_statistics_get list_entries_v1_ledger_get show_entry_v1_ledger_entry_get
        traces_v1_traces_get
    """,
    "team-viewer approver": """
        end_login_v1_login_delete list_approvals_v1_approvals_get new_link_v1_console_links_post
    """,
    "team-viewer connector": """
        list_grants_v1_grants_get list_releases_v1_releases_get list_tools_v1_tools_get show_tool_v1_tools__tool_id__get
    """,
    "team-viewer": """
        changes_v1_audit_get dead_letters_v1_dead_letters_get export_audit_log_v1_audit_export_get
        get_budget_v1_budgets__name__get list_budgets_v1_budgets_get
        list_principals_v1_principals_get list_workers_v1_workers_get
        preview_undo_v1_undo_get
    """,
    "team-operator agent": """
        cancel_v1_ledger_cancel_post
    """,
    "team-operator connector": """
        publish_v1_releases__name__publish_post rollback_v1_releases__name__rollback_post
        revoke_grant_v1_grants__grant_id__delete
    """,
    "team-operator": """
        disable_v1_tools__tool_id__disable_post mend_plan_v1_plans__action__post redrive_v1_redrive_post
        settle_v1_ledger_settle_post confirm_undo_v1_undo_post
    """,
    "team-admin agent": """
        get_intent_v1_intents__id__get get_intent_v1_intents_get
    """,
    "team-admin connector": """
        hello_connector_hello_post register_contract_v1_services_put register_manifest_connector_register_post
        retire_v1_releases__name__retire_post
    """,
    "team-admin": """
        revoke_v1_principals__name__revoke_post rotate_v1_principals__name__rotate_post
    """,
    "viewer agent": """
        list_lessons_v1_feedback_get
    """,
    "viewer": """
        apply_configuration_v1_configuration_post get_configuration_v1_configuration_get
        list_schedules_v1_schedules_get list_runs_v1_schedules__name__runs_get
        list_triggers_v1_triggers_get list_events_v1_triggers__name__events_get
        compare_tools_v1_feedback_report_get list_groups_v1_groups_get list_rules_v1_policy_get
        list_unmatched_rules_v1_policy_unmatched_get show_model_v1_model_get training_data_v1_model_training_data_get
    """,
    "operator agent": """
        remove_lessons_v1_feedback_remove_post
    """,
    "operator": """
        change_schedule_v1_schedules__name___action__post change_trigger_v1_triggers__name___action__post
        correct_v1_feedback_post
    """,
    "admin agent": """
        delete_file_v1_files__file_id__delete download_file_v1_files__file_id__get
        get_payload_v1_payloads__blob_id__get post_intent_v1_intents_post
    """,
    "admin approver": """
        decide_approval_v1_approvals_post
    """,
    "admin": """
        add_rule_v1_policy_post add_v1_principals_post apply_policy_v1_policy_put check_secret_v1_secret_check_post
        list_kafka_users_v1_kafka_users_get promote_v1_model_post remove_group_v1_groups_delete
        remove_principal_v1_principals__name__delete remove_rule_v1_policy_remove_post roll_back_v1_model_rollback_post
        set_group_v1_groups_put set_roles_v1_principals__name__roles_post update_principal_v1_principals__name__patch
    """,
    "agent": """
        claim_next_event_v1_events_next_post update_event_v1_events__action__post
        create_assertion_v1_assertions_post upload_file_v1_files_post
    """,
    "connector": """
        get_work_connector_work_get heartbeat_connector_heartbeat_post put_payload_connector_payloads_post
        read_agent_file_connector_files__file_id__get sync_connector_sync_post write_agent_file_connector_files_post
        create_consent_link_connector_grants_consent_post lease_grant_connector_grants_lease_post
        read_grant_connector_grants_read_post store_grant_connector_grants_store_post
        sync_grants_connector_grants_sync_post
    """,
}
# Every other route, in the OpenAPI document or not, must refuse a request that has no credential.
PUBLIC_PATHS = re.compile(
    r"/(healthz|readyz|metrics|openapi\.json|v1/login|\.well-known/.*|console/(static/.*|sign-in|sso|sso/callback))"
    r"|/consent/.*|/hooks/.*"
)
PRINCIPALS = {
    **{kind: Principal(kind=kind, name="x") for kind in ("agent", "approver", "connector")},
    **{role: Principal(kind="admin", name=f"platform-{role}", admin_role=role) for role in ADMIN_ROLES},
    **{
        f"team-{role}": Principal(kind="admin", name=f"team-{role}", admin_role=role, services=["x"])
        for role in ADMIN_ROLES
    },
}


def list_accepted_actors(authority):
    if authority == "anyone":
        return {*PRINCIPALS, "root", "anonymous"}
    least, *kinds = authority.split()
    role = least.removeprefix("team-")
    if role not in ADMIN_ROLES:
        return {least, *kinds}
    roles = ADMIN_ROLES[ADMIN_ROLES.index(role) :]
    return {"root", *roles, *(f"team-{name}" for name in roles if least != role), *kinds}


@pytest.fixture(scope="module")
def keys():
    keyring = Keyring(SECRET)
    key_id = keyring.generate_key_id()
    keys = {label: keyring.get_key(principal.kind, principal.name, key_id) for label, principal in PRINCIPALS.items()}
    return keys | {"root": derive_admin_key(SECRET)}


@pytest.fixture(scope="module")
def app(keys):
    """An application with no storage, so a request that is authorized fails later with another status."""
    keyring, catalog = Keyring(SECRET), Catalog()
    for label, principal in PRINCIPALS.items():
        stored = principal.model_copy(update={"keys": {keyring.authenticate(keys[label]).key_id: None}})
        catalog.apply_changes({build_principal_key(principal.kind, principal.name): stored}, catalog.revision + 1)
    hub = SimpleNamespace(
        settings=SimpleNamespace(hub=SimpleNamespace(read_timeout=5), oidc=None, retention=RetentionSettings()),
        signer=SimpleNamespace(keyring=keyring),
        authenticator=Authenticator(keyring, SimpleNamespace(catalog=catalog)),
        gateway=IntentGateway(None, keyring, None, None, catalog),
        catalog=catalog,
        database=None,
        users=None,
        browser_sign_in=None,
        refusal_log=RefusalLog(None),
    )
    redis = SimpleNamespace(exists=AsyncMock(return_value=0), set=AsyncMock())
    return create_app(hub, SessionManager(keyring, hub.authenticator, redis, "test."), None)


@pytest.fixture
async def client(app):
    transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
    async with httpx2.AsyncClient(transport=transport, base_url="http://hub.test") as client:
        yield client


def list_routes(app):
    """Return the method and a concrete path of every route."""
    return [
        (method, re.sub(r"{[\w:]+}", "x", route.path))
        for route in iter_route_contexts(app.routes)
        for method in (route.methods or set()) - {"HEAD"}  # test_sync_stream.py covers the one WebSocket.
    ]


async def test_each_operation_accepts_exactly_the_actors_of_its_authority(app, client, keys):
    accepted_actors = {}
    for path, operations in app.openapi()["paths"].items():
        for method, operation in operations.items():
            accepted_actors[operation["operationId"]] = actors = set()
            for label, key in (keys | {"anonymous": None}).items():
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                response = await client.request(method, re.sub(r"{\w+}", "x", path), json={}, headers=headers)
                if response.status_code not in (401, 403):
                    actors.add(label)
    assert accepted_actors == {
        operation_id: list_accepted_actors(authority)
        for authority, operation_ids in OPERATIONS_BY_AUTHORITY.items()
        for operation_id in operation_ids.split()
    }


async def test_every_route_that_is_not_public_requires_a_credential(app, client):
    routes = [(method, path) for method, path in list_routes(app) if not PUBLIC_PATHS.fullmatch(path)]
    assert {("POST", "/mcp"), ("GET", "/console/audit"), ("GET", "/v1/audit")} <= set(routes)
    for method, path in routes:
        response = await client.request(method, path, json={})
        is_sent_to_sign_in = response.headers.get("location", "").startswith("/console/sign-in")
        assert response.status_code == 401 or is_sent_to_sign_in, (method, path)


@pytest.mark.parametrize("label", ["viewer", "team-viewer"])
async def test_a_viewer_can_submit_no_console_form(app, client, keys, label):
    sessions = app.state.console_sessions
    cookie = sessions.issue_cookie(await app.state.authenticator.authenticate_key(keys[label]))
    form = {"form_token": (await sessions.authenticate_cookie(cookie)).form_token}
    client.cookies.set(sessions.cookie_name, cookie)
    pattern = "/console/(?!sign-|approvals)"  # The ledger checks an approver against the call.
    paths = [path for method, path in list_routes(app) if method == "POST" and re.match(pattern, path)]
    assert paths
    for path in paths:
        response = await client.post(path, data=form)
        assert (response.status_code, "This requires" in response.text) == (403, True), path


async def test_a_viewer_can_apply_a_policy_only_as_a_dry_run(client, keys):
    for label, is_refused in (("viewer", False), ("team-admin", True)):
        headers = {"Authorization": f"Bearer {keys[label]}"}
        response = await client.put("/v1/policy?dry_run=true", json={}, headers=headers)
        assert (response.status_code == 403) == is_refused
