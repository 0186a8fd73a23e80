"""A scripted HTTP server in the API server's place, for failures that a real one cannot be told to have."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from kubernetes.client.configuration import Configuration

from dra_driver.kube import Kube


class ApiServer(ThreadingHTTPServer):
    """`answer(request)` returns (status, body), and may add headers. A list is sent a line an item."""

    daemon_threads = True

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def kube(self):
        return Kube(Configuration(host=self.url))


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        url = urlsplit(self.path)
        self.route, self.query = url.path, dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, body, *headers = self.server.answer(self)
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        for item in body if isinstance(body, list) else [body]:
            self.wfile.write(item if isinstance(item, bytes) else json.dumps(item).encode() + b"\n")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    def log_message(self, *_):
        pass
