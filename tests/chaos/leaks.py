"""Searches logs, views and storage for the secrets that the workload contains."""

import re
import subprocess
import threading
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, urlencode

from reach.dev import toolchain
from reach.protocol.intent import compute_reach_id
from support.platform import send_http_request

CARD = "5105105105105100"
ACCESS_TOKEN = "planted-access-token-7f3a9c"
# Kafka and the history hold these, and only the views mask them. A plan passes `hold_id` from one step to the next.
SENSITIVE_PATTERNS = {"the card": CARD, "a hold_id": r"\bH-\d{4,}"}
API_LISTS = ("ledger", "approvals", "calls", "dead-letters", "audit", "workers", "statistics", "budgets", "triggers")
CONSOLE_LISTS = ("approvals", "jobs", "plans", "unknown", "calls", "dead-letters", "audit", "connectors")
CALLS_PER_KIND = 4


class LeakDetector:
    """Records in `leaks` where a credential or an unmasked sensitive value appears. `searched_bytes` is by location."""

    def __init__(self):
        self.credentials = {"the user's access token": ACCESS_TOKEN}
        self.searched_bytes = defaultdict(int)
        self.leaks = {}

    def search_content(self, location, content, *, is_masked=True):
        self.searched_bytes[location] += len(content)
        patterns = {name: re.escape(value) for name, value in self.credentials.items()} | (
            SENSITIVE_PATTERNS if is_masked else {}
        )
        for name, pattern in patterns.items():
            if match := re.search(pattern.encode(), content):
                excerpt = content[max(match.start() - 80, 0) : match.end() + 20].decode(errors="replace")
                self.leaks.setdefault((name, location), f"{name} is in {location}: {excerpt!r}")

    def search_platform(self, cluster, history):
        platform = cluster.platform
        self._search_views(platform, history)
        self.search_content(
            "the export", platform.run_cli("replay", "export", "--since", "1d", timeout_s=900).stdout.encode()
        )
        for process in cluster.get_workers():
            self.search_content("the logs", process.log.read_bytes())
        dump = subprocess.check_output([toolchain.postgres("pg_dump"), platform.env["REACH_POSTGRES"]])
        # pg_dump writes bytea in hex.
        binary = b"".join(bytes.fromhex(digits.decode()) for digits in re.findall(rb"\\x((?:[0-9a-f]{2})+)", dump))
        self.search_content("PostgreSQL", dump + binary, is_masked=False)
        for records in cluster.kafka.read_all_topics():
            self.search_content("Kafka", records, is_masked=False)

    def _search_views(self, platform, history):
        admin_key = platform.env["REACH_ADMIN_KEY"]
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        browser.open(f"{platform.url}/console/sign-in", urlencode({"key": admin_key}).encode(), 60).close()

        def search_api(path, **query):
            status, content = send_http_request("GET", f"{platform.url}/v1/{path}", admin_key, **query)
            assert status == 200 or (status, path) == (404, "ledger/entry"), (path, status, content)
            self.search_content(f"/v1/{path}", content)

        def search_console(path):
            with browser.open(f"{platform.url}/console/{path}", timeout=60) as page:
                assert "sign-in" not in page.url
                self.search_content(f"/console/{path.partition('?')[0]}", page.read())

        for path in API_LISTS:
            search_api(path, limit=500)
        for path in CONSOLE_LISTS:
            search_console(path)
        for session in ("pool-0", "pool-1"):  # Their undos pass a hold_id to the ERP, which quotes it in errors.
            search_api("traces", id=session)
            search_console(f"trace?id={session}")
        by_kind = defaultdict(list)
        for call_id, (kind, _) in history.sent.items():
            by_kind[kind].append(compute_reach_id(history.agent, call_id))
        for kind, reach_ids in by_kind.items():
            for reach_id in reach_ids[-CALLS_PER_KIND:]:
                search_api("traces", id=reach_id)
                search_api("ledger/entry", id=reach_id)
                search_console(f"trace?id={quote(reach_id)}")
            if kind.endswith("plan"):
                search_console(f"plan?id={quote(reach_ids[-1])}")
                search_api("ledger/entry", id=f"{reach_ids[-1]}.pay")


class WebhookReceiver(ThreadingHTTPServer):
    def __init__(self, detector):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                detector.search_content("the webhook", self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(204)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
