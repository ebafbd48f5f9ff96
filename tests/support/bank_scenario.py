"""A backend that records its requests, its manifest, and calls with every outcome through a running platform."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.platform import create_unique_name
from support.waiting import wait_until

CARD = "4111111111111111"
MANIFEST = """
service_name: NAME
version: 1.0.0
tools:
  - tool_id: NAME.balance
    name: Savings balance
    description: How much money a savings account holds.
    examples: [what is the balance of savings account A-1, how much money is in my savings account]
    effect: read
    method: POST
    endpoint: /balance
    retries: 0
    parameters: [{name: account, type: string, required: true, pattern: 'A-\\d+'}]
    returns: [{name: balance, type: integer}, {name: card, type: string, sensitive: true}]
  - tool_id: NAME.pay
    name: Pay by card
    description: Take money from a bank card.
    effect: write
    method: POST
    endpoint: /pay
    parameters:
      - {name: card, type: string, required: true, sensitive: true}
      - {name: amount, type: integer, required: true}
    returns: [{name: receipt, type: string}]
"""


class BankRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        params = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, params))
        status, reply = 200, {"balance": 900, "card": CARD, "receipt": f"charged {CARD}"}
        if params.get("amount") == 13:
            self.close_connection = True  # The write takes effect, and the reply is lost.
            return
        if params.get("amount") == 402 or (params.get("account") == "A-503" and self.server.is_failing):
            status, reply = params.get("amount", 503), {"message": f"cannot charge {params.get('card')}"}
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class BankScenario:
    def __init__(self, platform, server, directory):
        self.platform, self.server, self.directory = platform, server, directory
        self.name = create_unique_name("bank")
        self.balance, self.pay = f"{self.name}.balance", f"{self.name}.pay"
        self.manifest = directory / "bank.yaml"
        self.manifest.write_text(MANIFEST.replace("NAME", self.name))
        address = f"http://127.0.0.1:{server.server_port}"
        content = self.manifest.read_bytes()
        key = platform.call_api("POST", "/connector/register", content, endpoint=address, publish=True)["key"]
        self.worker = platform.create_process("connector", "run", str(self.manifest), key=key)
        self.rules = [
            f"tool:{self.balance}",
            f"tool:{self.balance};rate:1/h;when:params.account == 'A-429'",
            f"tool:{self.pay};approval:none;when:params.amount < 5000",
            f"tool:{self.pay};approval:required;when:params.amount == 700",
        ]
        self.agent, self.key = platform.create_agent(*self.rules)

    def send_intent(self, call_id, expected, key=None, wait=20, **fields):
        intent = {"id": call_id, "session": f"{self.name}-chat", **fields}
        result = self.platform.call_api("POST", "/v1/intents", intent, key or self.key, wait=wait)
        assert result["status"] == expected, result
        return result

    def charge_card(self, call_id, expected, amount, **fields):
        return self.send_intent(call_id, expected, tool=self.pay, params={"card": CARD, "amount": amount}, **fields)

    def wait_for_record(self, call_id, status, key=None):
        def find_call():
            calls = self.platform.call_api("GET", "/v1/calls", key=key or self.key, status=status)
            return next((call for call in calls if call["id"] == call_id), None)

        return wait_until(find_call)

    def send_traffic(self):
        self.charge_card("late", "pending", 5, ttl_s=0.3, wait=0)
        self.charge_card("late-retry", "pending", 5, ttl_s=0.3, wait=0)
        self.charge_card("unanswered", "pending", 6, ttl_s=0.3, wait=0)
        self.wait_for_record("unanswered", "timeout")
        self.worker.start()
        self.send_intent("read", "ok", tool=self.balance, params={"account": "A-1"})
        self.send_intent("text", "ok", text="what is the balance of savings account A-7")
        self.send_intent("unsure", "confirm", text=f"take money from bank card {CARD}")
        self.send_intent("chosen", "ok", tool=self.pay, params={"card": CARD, "amount": "20"}, confirms="unsure")
        self.send_intent("invalid", "invalid", tool=self.balance, params={"account": "nonsense"})
        self.send_intent("typo", "no_match", tool=f"{self.name}.pya", params={"card": CARD})
        self.send_intent("failing", "failed", tool=self.balance, params={"account": "A-503"})
        self.send_intent("first", "ok", tool=self.balance, params={"account": "A-429"})
        self.send_intent("limited", "rate_limited", tool=self.balance, params={"account": "A-429"})
        self.charge_card("paid", "ok", 10, text=f"please charge {CARD}")
        self.charge_card("paid", "ok", 10, text=f"please charge {CARD}")
        self.charge_card("paid", "invalid", 11)
        self.charge_card("lost", "unknown", 13)
        self.charge_card("declined", "failed", 402)
        self.charge_card("huge", "denied", 9000)
        held = self.charge_card("held", "awaiting_approval", 700)
        self.platform.call_api("POST", "/v1/approvals", {"id": held["reach_id"], "approved": True, "reason": "agreed"})
        self.wait_for_record("held", "ok")
        balance_step = {"id": "look", "tool": self.balance, "params": {"account": "A-2"}}
        pay_step = {
            "id": "pay",
            "tool": self.pay,
            "params": {"card": "${steps.look.card}", "amount": "${steps.look.balance}"},
        }
        self.send_intent("plan", "ok", steps=[balance_step, pay_step])
        self.send_intent("lookup", "ok", get="read")
        self.send_intent("why", "ok", tool=self.pay, params={"card": CARD, "amount": 1}, explain=True)
        self.send_intent("last", "ok", tool=self.balance, params={"account": "A-3"})
        self.platform.wait_for_recorder()


@contextmanager
def open_bank(platform, directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), BankRequestHandler) as server:
        server.requests, server.is_failing = [], True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        bank = BankScenario(platform, server, directory)
        try:
            bank.send_traffic()
            yield bank
        finally:
            bank.worker.stop()
            server.shutdown()
