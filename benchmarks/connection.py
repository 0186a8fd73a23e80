"""The product's own API client, as a sandbox's administrator, from outside the sandbox's network.

`sandbox.api` opens a connection for each request and cannot watch, which is too slow for thousands of pods.
"""

import socket

from kubernetes.client.configuration import Configuration
from urllib3 import HTTPSConnectionPool
from urllib3.connection import HTTPSConnection

from dra_driver.kube import Kube
from sandbox.client import Sandbox
from sandbox.settings import CONFIG, NODE_ADDRESS


class SandboxKube(Kube):
    def __init__(self, sandbox: Sandbox) -> None:
        class Connection(HTTPSConnection):
            def _new_conn(self) -> socket.socket:
                inside = sandbox.new_socket()
                inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                try:
                    inside.connect((self.host, self.port))
                except OSError:
                    inside.close()
                    raise
                return inside

        class Pool(HTTPSConnectionPool):
            ConnectionCls = Connection

        token = sandbox.path(CONFIG / "admin.token").read_text()
        configuration = Configuration(f"https://{NODE_ADDRESS}", {"BearerToken": f"Bearer {token}"})
        configuration.ssl_ca_cert = str(sandbox.path(CONFIG / "tls.crt"))
        configuration.proxy = None
        super().__init__(configuration)
        self._pool.pool_classes_by_scheme = {"https": Pool}
