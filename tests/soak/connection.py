"""The soak's client of the API server. It keeps its connections, since a handshake costs more than a call."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, suppress

from dra_driver.errors import GpufracError
from sandbox.api import Api, ApiError
from sandbox.settings import CONFIG, NODE_ADDRESS

# What a call raises while a fault has taken its server away.
AWAY = (GpufracError, OSError, http.client.HTTPException)


class Connection(Api):
    def __init__(self, sandbox):
        super().__init__(sandbox.path(CONFIG), sandbox.new_socket)
        self._opened = {}

    def request(self, method, path, body=None, headers=None):
        thread = threading.get_ident()
        connection = self._opened.pop(thread, None) or self._connect()
        try:
            reply = self._send(connection, method, path, body, headers)
            text = reply.read().decode()
        except AWAY:
            connection.close()
            raise
        if connection.sock:
            self._opened[thread] = connection
        if reply.status >= 300:
            raise ApiError(reply.status, text)
        return text

    def follow(self, path, on_list, on_change, is_over):
        """Calls `on_change(object, is_gone)` for every version, and `on_list(objects)` after a break."""
        version = None
        while not is_over():
            try:
                if version is None:
                    listed = json.loads(self.request("GET", path))
                    on_list(listed["items"])
                    version = listed["metadata"]["resourceVersion"]
                for event in self._watch(path, version):
                    if event["type"] == "ERROR":
                        version = None
                        break
                    version = event["object"]["metadata"]["resourceVersion"]
                    on_change(event["object"], event["type"] == "DELETED")
            except (*AWAY, json.JSONDecodeError):
                time.sleep(0.2)

    def close(self):
        while self._opened:
            self._opened.popitem()[1].close()

    def _watch(self, path, version):
        with closing(self._connect()) as connection:
            query = f"watch=true&timeoutSeconds=2&resourceVersion={version}"
            reply = self._send(connection, "GET", f"{path}?{query}")
            if reply.status >= 300:
                raise ApiError(reply.status, reply.read().decode())
            yield from map(json.loads, reply)

    def _connect(self):
        connection = http.client.HTTPConnection(NODE_ADDRESS)
        with self._new_socket() as plain:
            plain.settimeout(40)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.connect((NODE_ADDRESS, 443))
            connection.sock = self._tls.wrap_socket(plain, server_hostname=NODE_ADDRESS)
        return connection

    def _send(self, connection, method, path, body=None, headers=None):
        ours = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        connection.request(method, path, body and json.dumps(body).encode(), ours | (headers or {}))
        return connection.getresponse()


def until_it_works(action, seconds=180):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(*AWAY):
            return action()
        time.sleep(0.5)
    return action()
