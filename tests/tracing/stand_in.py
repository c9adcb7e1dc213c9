"""An OpenAI-style endpoint on loopback, whose replies a test scripts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Endpoint(ThreadingHTTPServer):
    """`answer(question)` gives a status, one with a body, None to hang up, or a message with any `finish_reason`."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.keys, self.lock, self.requests = answer, set(), threading.Lock(), []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.keys.add(key := self.headers["Authorization"])
            self.server.requests.append(request)
            reply = self.server.answer(request["messages"][-1]["content"].partition("\n\n")[0])
        if reply is None:
            return
        status, body = reply, {"error": {"message": f"no, {key}"}}
        if isinstance(reply, dict):
            status, body = 200, {"choices": [{"message": reply, "finish_reason": reply.get("finish_reason", "stop")}]}
        status, body = reply if isinstance(reply, tuple) else (status, body)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            "retry-after-ms": 1,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
