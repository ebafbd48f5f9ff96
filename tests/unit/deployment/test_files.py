"""Static checks of the deployment files."""

import re

import yaml

from reach.cli.main import COMMANDS
from reach.dev import toolchain
from reach.operations.doctor.variables import iterate_known_variables
from reach.protocol.topics import Topics
from support.compose import COMPOSE, DOCKERFILE, REPOSITORY_ROOT

SERVICES = COMPOSE["services"]
MANIFESTS = "\n".join(path.read_text() for path in sorted((REPOSITORY_ROOT / "ops/kubernetes").rglob("*.yaml")))


def test_compose_publishes_only_on_loopback_and_holds_no_password():
    published = [port for spec in SERVICES.values() for port in spec.get("ports", ())]
    assert published
    assert all(port.startswith("127.0.0.1:") for port in published)
    settings = [item for spec in SERVICES.values() for item in spec.get("environment", {}).items()]
    secret = {name: value for name, value in settings if re.search("PASSWORD|SECRET|TOKEN|KEY", name)}
    assert secret == {
        "POSTGRES_PASSWORD_FILE": "/secrets/postgres/password",
        "GF_SECURITY_ADMIN_PASSWORD__FILE": "/secrets/grafana/password",
    }
    host_listener = SERVICES["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"].partition("HOST://")[2]
    assert SERVICES["kafka"]["ports"] == [f"{host_listener}:9092"]


def test_compose_networks_isolate_connectors_from_storage():
    def get_shared_networks(one, other):
        return set(SERVICES[one].get("networks", ["default"])) & set(SERVICES[other].get("networks", ["default"]))

    for name in ("migrate", "hub", "router", "coordinator", "recorder"):
        assert all(get_shared_networks(name, server) for server in ("kafka", "postgres", "redis"))
    for name in ("shop", "shop-reports"):
        assert all(get_shared_networks(name, server) for server in ("kafka", "hub", "erp"))
        assert not any(get_shared_networks(name, store) for store in ("postgres", "redis"))


def test_compose_runs_the_tested_versions_and_mounts_what_exists():
    assert [SERVICES[name]["image"].partition(":")[2] for name in ("kafka", "postgres", "redis")] == [
        toolchain.KAFKA_VERSION,
        toolchain.POSTGRES_VERSION,
        toolchain.REDIS_VERSION,
    ]
    for spec in SERVICES.values():
        for source, target, *mode in (mount.split(":") for mount in spec.get("volumes", ())):
            assert (REPOSITORY_ROOT / source).is_file() if source.startswith(".") else source in COMPOSE["volumes"]
            # A volume mounted on a directory that the image lacks would be owned by root.
            assert mode or "build" not in spec or target in DOCKERFILE.split()


def test_the_files_name_only_real_settings_commands_and_groups():
    used = set(re.findall(r"\bREACH_([A-Z_]+[A-Z])\b", MANIFESTS + DOCKERFILE + str(COMPOSE)))
    assert used <= set(iterate_known_variables())
    commands = set(re.findall(r"command: \[reach, (\w+)", MANIFESTS))
    assert {"hub", "router", "coordinator", "recorder", "migrate"} <= commands <= set(COMMANDS)
    topics = Topics()
    assert set(re.findall(r"consumerGroup: (\S+)\s+topic: (\S+)", MANIFESTS)) == {
        (topics.get_group_id("router"), topics.intents),
        (topics.get_group_id("coordinator"), topics.commands),
        (topics.get_group_id("coordinator"), topics.steps),
        (topics.get_connector_group_id("shop", "1.0.0"), topics.get_invocations_topic("shop")),
    }


def test_the_runbook_covers_each_alert():
    rules = yaml.safe_load((REPOSITORY_ROOT / "ops/monitoring/alerts.yml").read_text())["groups"][0]["rules"]
    covered = re.findall(r"^\| `(Reach\w+)` \|", (REPOSITORY_ROOT / "docs/runbook.md").read_text(), re.M)
    assert covered == [rule["alert"] for rule in rules]
