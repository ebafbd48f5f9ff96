"""A local receiver for the coordinator's webhooks."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebhookReceiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])).decode())
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def start_webhook_coordinator(platform, cleanup):
    """Replace the coordinator with one that posts webhooks. Returns the list of their bodies."""
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), WebhookReceiver))
    server.bodies = []
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    cleanup.callback(server.shutdown)
    platform.stack.workers["coordinator"].stop()
    cleanup.callback(platform.stack.workers["coordinator"].start)
    settings = {"REACH_WEBHOOK__URL": f"http://127.0.0.1:{server.server_port}/", "REACH_WEBHOOK__SECRET": "shh"}
    cleanup.enter_context(platform.create_process("coordinator", **settings))
    return server.bodies
