"""The benchmark targets: Reach and its peers, each configured as its documentation recommends."""

import asyncio
import json
import secrets
import sys
import urllib.request
from functools import cache, partial
from typing import NamedTuple

import trustme
from echo import HOP_TOPICS
from environment import BENCH_DIRECTORY, install_peer
from identity_provider import AUDIENCE, CLIENT_ID

from reach.dev.ports import LOOPBACK
from reach.kafka.admin import create_topics
from reach.runtime.settings import ConnectionSettings
from reach.toolchain.cache import ensure_cached, get_cache_directory

RESTATE_VERSION = "1.8.1"
VMCP_VERSION = "0.44.0"


class BenchmarkTarget(NamedTuple):
    python: object
    script: str
    arguments: list
    processes: list  # Every process except the client. Their CPU time and memory are counted.
    is_recorded: bool = False


def post_json(url, body, **headers):
    request = urllib.request.Request(url, json.dumps(body).encode(), headers | {"Content-Type": "application/json"})
    urllib.request.urlopen(request).close()


def select_servers(bench, *names):
    return [server for name, server in bench.stack.services.servers.items() if name.startswith(names)]


def build_reach_target(bench, script, arguments, *processes):
    all_processes = [*bench.stack.services.servers.values(), *bench.stack.workers.values(), *processes]
    return BenchmarkTarget(sys.executable, script, arguments, all_processes, is_recorded=True)


def set_up_sdk(workload, bench):
    return build_reach_target(
        bench, "reach_client.py", [workload, f"kafka://{bench.env['REACH_KAFKA']}"], bench.tools_connector
    )


def set_up_budget(bench):
    """Every write is charged to the same counter, and none reaches its limit."""
    budget = {"name": "bench", "tool": "bench.spend", "amount": "params.n", "per": "agent", "limit": 10**20}
    body = {"files": {"budgets.json": json.dumps({"budgets": [budget | {"period": "1d"}]})}}
    post_json(
        bench.env["REACH_URL"] + "/v1/configuration", body, Authorization=f"Bearer {bench.env['REACH_ADMIN_KEY']}"
    )
    return set_up_sdk("spend", bench)


@cache
def start_http_backend(bench):
    port = bench.get_port("backend")
    process = bench.start_process("backend", sys.executable, "http_backend.py", str(port))
    return process, f"http://{LOOPBACK}:{port}"


def set_up_http(bench):
    backend, url = start_http_backend(bench)
    connector = bench.start_connector(BENCH_DIRECTORY / "web.yaml", "--endpoint", url)
    arguments = ["intent", bench.env["REACH_URL"] + "/v1/intents", "web.read", bench.env["REACH_KEY"]]
    return build_reach_target(bench, "http_client.py", arguments, connector, backend)


def set_up_mcp(bench):
    arguments = ["mcp", bench.env["REACH_URL"] + "/mcp/direct", "bench__read", bench.provider.user_token]
    return build_reach_target(bench, "http_client.py", arguments, bench.tools_connector)


def set_up_echo(bench):
    settings = ConnectionSettings.load(kafka=bench.env["REACH_KAFKA"])
    asyncio.run(create_topics(settings, HOP_TOPICS, partitions=1, retention_s=3600))
    relays = [
        bench.start_process(f"echo-{hop}", sys.executable, "echo.py", "relay", hop, ready_text="ready") for hop in "01"
    ]
    return BenchmarkTarget(sys.executable, "echo.py", [], [*relays, *select_servers(bench, "kafka")])


def set_up_taskiq(bench):
    python = install_peer("taskiq", "taskiq>=0.13,<0.14", "taskiq-redis", "uvloop")
    command = [python, "-m", "taskiq", "worker", "peer_taskiq:broker", "--workers", "1", "--log-level", "WARNING"]
    worker = bench.start_process("taskiq", *command, ready=lambda: True)
    return BenchmarkTarget(python, "peer_taskiq.py", [], [worker, *select_servers(bench, "redis")])


def set_up_celery(bench):
    python = install_peer("celery", "celery[redis]>=5.7,<5.8", "hiredis")
    command = [python, "-m", "celery", "-A", "peer_celery", "worker", "--pool=solo", "--without-gossip"]
    worker = bench.start_process("celery", *command, "--without-mingle", "--without-heartbeat", ready_text="[queues]")
    return BenchmarkTarget(python, "peer_celery.py", [], [worker, *select_servers(bench, "redis")])


def set_up_dbos(steps, bench):
    python = install_peer("dbos", "dbos>=3.9,<4", "uvloop")
    return BenchmarkTarget(python, "peer_dbos.py", [steps], select_servers(bench, "postgres"))


def set_up_fastmcp(bench):
    python = install_peer("fastmcp", "fastmcp>=4.2,<4.3", "uvloop", "httptools")
    ports = [str(bench.get_port(name)) for name in ("fastmcp", "fastmcp-proxy")]
    backend = bench.start_process("fastmcp", python, "peer_fastmcp.py", ports[0])
    proxy = bench.start_process("fastmcp-proxy", python, "peer_fastmcp.py", *ports)
    arguments = ["mcp", f"http://{LOOPBACK}:{ports[1]}/mcp", "read", "none"]
    return BenchmarkTarget(sys.executable, "http_client.py", arguments, [backend, proxy])


def set_up_contextforge(bench):
    python = install_peer("contextforge", "mcp-contextforge-gateway==1.0.7")
    directory = bench.stack.directory
    port = bench.get_port("contextforge")
    (backend, url) = start_http_backend(bench)
    # It reloads the CA bundle for each call, so give it a minimal one.
    trustme.CA().cert_pem.write_to_path(directory / "one.pem")
    passwords = ["JWT_SECRET_KEY", "AUTH_ENCRYPTION_SECRET", "BASIC_AUTH_PASSWORD", "PLATFORM_ADMIN_PASSWORD"]
    env = {name: f"Aa1!{secrets.token_urlsafe(32)}" for name in [*passwords, "DEFAULT_USER_PASSWORD"]} | {
        "DATABASE_URL": f"sqlite:///{directory / 'contextforge.db'}",
        "SSL_CERT_FILE": str(directory / "one.pem"),
        "SSRF_ALLOW_LOCALHOST": "true",
        "RATE_LIMITING_ENABLED": "false",
        "CACHE_TYPE": "memory",
    }
    command = [python, "-m", "uvicorn", "mcpgateway.main:app", "--port", str(port), "--no-access-log"]
    gateway = bench.start_process("contextforge", *command, cwd=directory, **env)
    admin = ["--username", "admin@example.com", "--admin", "--exp", "600"]
    token = bench.run_command(python, "-m", "mcpgateway.utils.create_jwt_token", *admin, **env).split()[-1]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tool = {"name": "read", "url": f"{url}/read", "integration_type": "REST", "request_type": "POST"}
    post_json(
        f"http://{LOOPBACK}:{port}/tools", {"tool": {**tool, "inputSchema": schema}}, Authorization=f"Bearer {token}"
    )
    arguments = ["rpc", f"http://{LOOPBACK}:{port}/rpc", "read", token]
    return BenchmarkTarget(sys.executable, "http_client.py", arguments, [gateway, backend])


@cache
def start_restate(bench):
    """Start Restate and its service. Return the URL of the service's handlers, and both processes."""
    package, prefix = (
        f"@restatedev/restate-server@{RESTATE_VERSION}",
        get_cache_directory() / f"restate-{RESTATE_VERSION}",
    )
    ensure_cached("Restate", prefix, lambda *_: ["npm", "install", "--no-audit", "--prefix", prefix, package])
    [executable] = prefix.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    python = install_peer("restate", "restate-sdk>=1.5,<1.6", "granian", "uvloop")
    ingress, admin, node, service = (
        f"{LOOPBACK}:{bench.get_port(name)}" for name in ("restate", "restate-admin", "restate-node", "restate-service")
    )
    env = {
        "RESTATE_BASE_DIR": str(bench.stack.directory / "restate"),
        "RESTATE_DEFAULT_NUM_PARTITIONS": "1",  # On one node, more partitions only shrink each commit's batch.
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_LOG_FILTER": "warn",
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_BIND_IP": LOOPBACK,
        "RESTATE_BIND_ADDRESS": node,
        "RESTATE_ADVERTISED_ADDRESS": f"http://{node}",
        "RESTATE_INGRESS__BIND_ADDRESS": ingress,
        "RESTATE_ADMIN__BIND_ADDRESS": admin,
    }
    server = bench.start_process("restate", executable, **env)
    options = ["--interface", "asginl", "--http", "2", "--loop", "uvloop", "--port", service.rpartition(":")[2]]
    worker = bench.start_process("restate-service", python, "-m", "granian", *options, "peer_restate:app")
    post_json(f"http://{admin}/deployments", {"uri": f"http://{service}"})
    return f"http://{ingress}/bench", [server, worker]


def set_up_restate(handler, bench):
    url, processes = start_restate(bench)
    return BenchmarkTarget(sys.executable, "http_client.py", ["restate", f"{url}/{handler}", "", "none"], processes)


def set_up_vmcp(bench):
    package = f"github.com/stacklok/toolhive/cmd/vmcp@v{VMCP_VERSION}"
    prefix = get_cache_directory() / f"vmcp-{VMCP_VERSION}"
    ensure_cached("vmcp", prefix, lambda *_: ["env", f"GOBIN={prefix}", "CGO_ENABLED=0", "go", "install", package])
    (backend, url), port = start_http_backend(bench), bench.get_port("vmcp")
    oidc = {"issuer": bench.provider.issuer, "clientId": CLIENT_ID, "audience": AUDIENCE}
    oidc |= dict.fromkeys(["insecureAllowHttp", "jwksAllowPrivateIp", "protectedResourceAllowPrivateIp"], True)
    configuration = {
        "name": "bench",
        "groupRef": "bench",
        "backends": [{"name": "bench", "url": f"{url}/mcp", "transport": "streamable-http"}],
        "incomingAuth": {"type": "oidc", "oidc": oidc},
        "outgoingAuth": {"source": "inline", "default": {"type": "unauthenticated"}},
        "aggregation": {"conflictResolution": "prefix", "conflictResolutionConfig": {"prefixFormat": "{workload}_"}},
    }
    directory = bench.stack.directory
    (directory / "vmcp.yaml").write_text(json.dumps(configuration))
    command = [prefix / "vmcp", "serve", "--config", directory / "vmcp.yaml", "--port", str(port)]
    gateway = bench.start_process("vmcp", *command, HOME=str(directory))
    arguments = ["mcp", f"http://{LOOPBACK}:{port}/mcp", "bench_read", bench.provider.user_token]
    return BenchmarkTarget(sys.executable, "http_client.py", arguments, [gateway, backend])


TARGETS = {
    "echo": set_up_echo,
    "read": partial(set_up_sdk, "read"),
    "taskiq": set_up_taskiq,
    "Celery": set_up_celery,
    "HTTP": set_up_http,
    "ContextForge": set_up_contextforge,
    "MCP": set_up_mcp,
    "vmcp": set_up_vmcp,
    "FastMCP": set_up_fastmcp,
    "write": partial(set_up_sdk, "write"),
    "budget": set_up_budget,
    "Restate-1": partial(set_up_restate, "write"),
    "DBOS-1": partial(set_up_dbos, "1"),
    "plan": partial(set_up_sdk, "plan"),
    "Restate-3": partial(set_up_restate, "plan"),
    "DBOS-3": partial(set_up_dbos, "3"),
}
