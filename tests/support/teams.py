"""A connector team for tests: a connector key, a recording HTTP backend, real workers, and an agent that calls them."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from reach.dev.process import Process, wait_all_ready
from reach.runtime.settings import ConnectionSettings
from support.platform import create_unique_name
from support.waiting import wait_until


class RecordedRequest(NamedTuple):
    received_at: float
    worker_name: str
    action: str
    query: dict
    headers: dict
    concurrent_count: int


class RecordingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        backend, url = self.server, urlsplit(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, worker_name, action = url.path.split("/", 2)
        with backend.lock:
            backend.open_request_count += 1
            request = RecordedRequest(
                time.monotonic(),
                worker_name,
                action,
                dict(parse_qsl(url.query)),
                dict(self.headers),
                backend.open_request_count,
            )
            backend.requests.append(request)
        status, body, *headers = backend.respond(request) or (200, {"by": worker_name, "code": "A-1"})
        with backend.lock:
            backend.open_request_count -= 1
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def handle(self):
        with suppress(ConnectionError):  # The worker was killed or timed out.
            super().handle()

    def log_message(self, *_):
        pass


class RecordingBackend(ThreadingHTTPServer):
    """Serves /WORKER_NAME/ACTION. `respond(request)` may return (status, body, *headers)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RecordingHandler)
        self.lock, self.open_request_count, self.requests = threading.Lock(), 0, []
        self.respond = lambda request: None

    def build_url(self, worker_name):
        return f"http://127.0.0.1:{self.server_port}/{worker_name}"

    def get_requests(self, action):
        return [request for request in self.requests if request.action == action]


class ConnectorTeam:
    def __init__(self, platform, directory, stack):
        self.platform, self.directory, self.name = platform, directory, create_unique_name("svc")
        self.key = platform.call_api("POST", "/v1/principals", {"kind": "connector", "name": self.name})["key"]
        self.backend, self.workers = stack.enter_context(RecordingBackend()), []
        threading.Thread(target=self.backend.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(self.backend.shutdown)
        stack.callback(self.stop_workers)
        env = platform.env
        self.settings = ConnectionSettings(
            url=platform.url, kafka=env["REACH_KAFKA"], environment=env["REACH_ENVIRONMENT"]
        )
        self.agent, self.agent_key = platform.create_agent(f"resource:{self.name};approval:none")
        self.client = stack.enter_context(platform.create_client(self.agent_key, transport="kafka"))

    def build_tool(self, action, **keys):
        returns = [{"name": "by", "type": "string"}, {"name": "code", "type": "string"}]
        defaults = {"description": f"The {action} of a test.", "method": "GET", "returns": returns}
        return {"tool_id": f"{self.name}.{action}", "endpoint": f"/{action}", **defaults, **keys}

    def write_manifest(self, version, *tools, **head):
        path = self.directory / f"{self.name}-{version}.yaml"
        head = {"service_name": self.name, "version": version, "base_url": self.backend.build_url(version), **head}
        path.write_text(json.dumps({**head, "tools": tools or [self.build_tool("get")]}))
        return path

    def call_api(self, method, path, body=None, **query):
        return self.platform.call_api(method, path, body, key=self.key, **query)

    def register(self, version, *tools, publish=True, **head):
        path = self.write_manifest(version, *tools, **head)
        self.call_api("POST", "/connector/register", path.read_bytes(), publish=publish)
        return path

    def change_release(self, action, version, **options):
        return self.call_api("POST", f"/v1/releases/{self.name}@{version}/{action}", options)

    def get_release(self, version):
        return next(item for item in self.call_api("GET", "/v1/releases") if item["version"] == version)

    def get_replica_slots(self):
        return sorted(worker["slots"] for item in self.call_api("GET", "/v1/releases") for worker in item["replicas"])

    def get_alerts(self, kind):
        return [
            item for item in self.platform.call_api("GET", "/v1/audit", action=kind) if self.name in json.dumps(item)
        ]

    def start_worker(self, path, worker_name=None, key=None, **env):
        endpoint = ["--endpoint", self.backend.build_url(worker_name)] if worker_name else []
        worker = self.platform.create_process("connector", "run", path, *endpoint, key=key or self.key, **env)
        self.workers.append(worker)
        worker.start(wait=False)
        return worker

    def run_workers(self, *paths, **env):
        workers = [self.start_worker(path, **env) for path in paths]
        wait_all_ready(workers, 60)
        return workers

    def stop_workers(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Process.stop, self.workers))

    def call(self, action="get", params=None, session=None, **options):
        return self.client.begin(session).invoke(f"{self.name}.{action}", params, **options)

    def get_serving_workers(self, count=16, **options):
        """Return the names of the workers that answer `count` calls, by default enough to reach every partition."""
        return {(self.call(**options).payload or {}).get("by") for _ in range(count)}

    @contextmanager
    def generate_load(self, callers, **options):
        """Call continuously from `callers` threads during the block, for at most two minutes. Yield the result list."""
        results, stop, ends_at = [], threading.Event(), time.monotonic() + 120

        def call_repeatedly():
            while not stop.is_set() and time.monotonic() < ends_at:
                results.append(self.call(**options))

        with ThreadPoolExecutor(callers) as pool:
            running = [pool.submit(call_repeatedly) for _ in range(callers)]
            try:
                yield results
            finally:
                stop.set()
        for item in running:
            item.result()

    def wait_until_served_by(self, *names):
        """Block until the backend has received a new request from each of the workers `names`."""
        start = len(self.backend.requests)
        wait_until(lambda: {request.worker_name for request in self.backend.requests[start:]} >= set(names), 60)


@contextmanager
def create_connector_team(platform, directory):
    with ExitStack() as stack:
        yield ConnectorTeam(platform, directory, stack)
