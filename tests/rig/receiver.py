"""A receiver of webhooks."""

import http.server
import json
import threading

SECRET = "any text at all"


class Receiver(http.server.ThreadingHTTPServer):
    """An HTTP server that keeps the webhook events it gets. It calls `on_event` with each before it answers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks"
        self.events, self.requests, self.methods = [], [], []
        self.on_event = lambda event: None
        self.env = {
            "SPEECHFLEET_GATEWAY__WEBHOOK_PREFIXES": self.url,
            "SPEECHFLEET_GATEWAY__WEBHOOK_SECRET": SECRET,
        }
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def types(self, job_id):
        return [each["type"] for each in self.events if each["data"]["id"] == job_id]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore broken connections, since tests kill the gateway in the middle of a delivery."""


class _Handler(http.server.BaseHTTPRequestHandler):
    timeout = 20

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = json.loads(body)
        self.server.methods.append(self.command)
        self.server.requests.append((body, dict(self.headers)))
        self.server.events.append(event)
        self.server.on_event(event)
        self.send_response(204)
        self.end_headers()

    do_PUT = do_POST

    def log_message(self, *_):
        pass
