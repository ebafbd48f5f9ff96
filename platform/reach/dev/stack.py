"""The whole platform on one machine: servers, workers and the shop example, supervised."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from reach.dev import keycloak, sso_realm
from reach.dev.files import write_private_file
from reach.dev.lifecycle import Startable
from reach.dev.ports import LOOPBACK
from reach.dev.process import Process, is_http_ready, wait_all_ready
from reach.dev.services import KAFKA_ADMIN_VARIABLES, SECURE_VARIABLES, Services
from reach.dev.supervisor import Supervisor
from reach.protocol.keys import derive_admin_key
from reach.runtime.env_file import format_env_file

REACH_COMMAND = (sys.executable, "-m", "reach")
PLATFORM_WORKERS = ("hub", "router", "coordinator", "recorder")
PLATFORM_ONLY_VARIABLES = (
    *("REACH_SECRET", "REACH_OTHER_SECRETS", "REACH_ADMIN_KEY", "REACH_WEBHOOK__SECRET"),
    *("REACH_OIDC__CLIENT_SECRET", "SSO_ADMIN_PASSWORD", "SSO_USER_PASSWORD"),
    *("REACH_POSTGRES", "REACH_REDIS", *KAFKA_ADMIN_VARIABLES),
)
DEFAULT_HUB_PORT = 9090
DEFAULT_SHOP_PORT = 8100
DEFAULT_KEYCLOAK_PORT = 8180


class Stack(Startable):
    """Runs the servers and workers in `directory`. `env` adds settings, and may name existing servers or
    `REACH_SECRET`.

    After `start`, `env` has the contents of DIRECTORY/env, and `workers` has the four platform processes by command
    name, `erp`, and the example's connectors. A process that crashes is restarted; one ended by `stop` or `kill` stays
    down. With `sso`, `workers` also has `keycloak`, unless `REACH_OIDC__ISSUER` names another identity provider.
    """

    def __init__(
        self,
        directory: Path,
        *,
        examples: bool = True,
        services_only: bool = False,
        env: dict[str, str] | None = None,
        brokers: int = 1,
        usual_ports: bool = True,
        secure: bool = False,
        sso: bool = False,
    ) -> None:
        self._settings = dict(env or {})
        self._inherited_env = {**os.environ, "PYTHONUNBUFFERED": "1", **self._settings}
        self.services = Services(
            directory, brokers=brokers, usual_ports=usual_ports, environ=self._inherited_env, secure=secure
        )
        self.directory = self.services.directory
        self.env_file = self.directory / "env"
        self.env: dict[str, str] = {}
        self.workers: dict[str, Process] = {}
        self._examples = examples
        self._services_only = services_only
        self._sso = sso
        self._cleanup = ExitStack()

    def start(self) -> None:
        """Block until everything is ready. If anything fails, nothing is left running."""
        with ExitStack() as cleanup:  # It unwinds in reverse: connectors, workers, servers.
            cleanup.enter_context(self.services)
            self.workers = {}
            self._configure_environment()
            if self._sso and not self._has_external_provider():
                self._start_keycloak(cleanup)
            if not self._services_only:
                self._start_platform(cleanup)
                if "keycloak" in self.workers:
                    sso_realm.install_group_mappings(self.env["REACH_URL"], self.env["REACH_ADMIN_KEY"])
                if self._examples:
                    self._start_connectors(cleanup)
            cleanup.enter_context(
                Supervisor([*self.services.servers.values(), *self.workers.values()], _print_to_stderr)
            )
            cleanup.callback(self.env_file.unlink, missing_ok=True)
            write_private_file(self.env_file, format_env_file(self.env))
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    @property
    def platform_environment(self) -> dict[str, str]:
        """The complete environment for a process that is trusted with the platform's secret."""
        return {**self._inherited_env, **self.env}

    def _configure_environment(self) -> None:
        if self.services.kafka and self._inherited_env.get("REACH_KAFKA_SCRAM"):
            # A shell may still export the variables of an earlier secure run.
            self._inherited_env = {
                name: value for name, value in self._inherited_env.items() if name not in SECURE_VARIABLES
            }
        secret = self._settings.get("REACH_SECRET") or self.services.secrets.ensure_secret("platform")
        self._hub_port = self.services.ports.allocate_port("hub", DEFAULT_HUB_PORT)
        self.env = {
            **self._settings,
            **self.services.env,
            "REACH_URL": f"http://{LOOPBACK}:{self._hub_port}",
            "REACH_HUB__LISTEN": f"{LOOPBACK}:{self._hub_port}",
            "REACH_SECRET": secret,
            "REACH_ADMIN_KEY": derive_admin_key(secret),
        }
        if self._examples and not self._services_only:
            self.env["SHOP_HOOK_SECRET"] = self.services.secrets.ensure_secret("shop_hook")
        if topic_prefix := self._inherited_env.get("REACH_ENVIRONMENT"):
            self.env["REACH_ENVIRONMENT"] = topic_prefix  # Commands in other shells need it to find the topics.

    def _has_external_provider(self) -> bool:
        # A shell may still export the issuer of an earlier run in this directory.
        own_issuer = self.services.secrets.values.get("sso_issuer")
        return self._inherited_env.get("REACH_OIDC__ISSUER", own_issuer) != own_issuer

    def _start_keycloak(self, cleanup: ExitStack) -> None:
        port, secrets = self.services.ports.allocate_port("keycloak", DEFAULT_KEYCLOAK_PORT), self.services.secrets
        admin_password, user_password = secrets.ensure_secret("keycloak"), secrets.ensure_secret("sso_user")[:16]
        console_secret, shop_secret = secrets.ensure_secret("sso_console"), secrets.ensure_secret("sso_shop")
        self._start_processes([keycloak.create_server(self.directory, port, admin_password)], cleanup)
        realm = sso_realm.build_realm(user_password, console_secret, shop_secret)
        issuer = sso_realm.ensure_realm(keycloak.build_url(port), admin_password, realm)
        secrets.set_value("sso_issuer", issuer)
        self.env |= {
            "REACH_OIDC__ISSUER": issuer,
            "REACH_OIDC__AUDIENCE": sso_realm.AUDIENCE,
            "REACH_OIDC__CLIENT_ID": sso_realm.CONSOLE_CLIENT,
            "REACH_OIDC__CLIENT_SECRET": console_secret,
            "SHOP_CLIENT_SECRET": shop_secret,
            "SSO_ADMIN_PASSWORD": admin_password,
            "SSO_USER_PASSWORD": user_password,
        }

    def _start_platform(self, cleanup: ExitStack) -> None:
        Process("migrate", [*REACH_COMMAND, "migrate"], self.directory, env=self.platform_environment).run()
        workers = [self._create_worker_process(name, [name], self.platform_environment) for name in PLATFORM_WORKERS]
        self._start_processes([*workers, self._create_erp_process()] if self._examples else workers, cleanup)

    def _start_connectors(self, cleanup: ExitStack) -> None:
        from reach_shop.install import AGENT, install_shop

        # Built before the installation, which adds agents' keys to `env`.
        environment = self._build_untrusted_environment()
        installation = install_shop(self.platform_environment if self._sso else dict(self.env))
        self.env |= installation.env
        if self._sso:
            sso_realm.bind_agent_client(self.env["REACH_URL"], self.env["REACH_ADMIN_KEY"], AGENT)
        connectors = [
            self._create_worker_process(name, arguments, environment | extra_env)
            for name, (arguments, extra_env) in installation.connectors.items()
        ]
        self._start_processes(connectors, cleanup)

    def _create_erp_process(self) -> Process:
        port = self.services.ports.allocate_port("erp", DEFAULT_SHOP_PORT)
        self.env |= {"SHOP_URL": f"http://{LOOPBACK}:{port}", "SHOP_TOKEN": self.services.secrets.ensure_secret("shop")}
        command = [sys.executable, "-m", "reach_shop.erp", "--port", str(port)]
        environment = self._build_untrusted_environment()
        return Process("erp", command, self.directory, env=environment, ready=partial(is_http_ready, port))

    def _create_worker_process(self, name: str, arguments: Sequence[str], environment: dict[str, str]) -> Process:
        if name == "hub":
            port = self._hub_port
        else:
            port = self.services.ports.allocate_port(f"{name}-health")
            environment = environment | {"REACH_HEALTH_LISTEN": f"{LOOPBACK}:{port}"}
        return Process(
            name, [*REACH_COMMAND, *arguments], self.directory, env=environment, ready=partial(is_http_ready, port)
        )

    def _build_untrusted_environment(self) -> dict[str, str]:
        return {name: value for name, value in self.platform_environment.items() if name not in PLATFORM_ONLY_VARIABLES}

    def _start_processes(self, processes: Sequence[Process], cleanup: ExitStack) -> None:
        cleanup.callback(_stop_processes, processes)
        for process in processes:
            self.workers[process.name] = process
            process.start(wait=False)
        wait_all_ready(processes)


def _stop_processes(processes: Sequence[Process]) -> None:
    with ThreadPoolExecutor(max(len(processes), 1)) as pool:
        list(pool.map(Process.stop, processes))


def _print_to_stderr(message: str) -> None:
    with suppress(OSError):  # A closed pipe must not stop the supervisor.
        print(message, file=sys.stderr, flush=True)
