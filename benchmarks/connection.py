"""The product's own API client, as a sandbox's administrator, from outside the sandbox's network."""

from kubernetes.client.configuration import Configuration

from dra_driver.kube import Kube
from sandbox.api import pool_class
from sandbox.client import Sandbox
from sandbox.settings import CONFIG, NODE_ADDRESS


class SandboxKube(Kube):
    def __init__(self, sandbox: Sandbox) -> None:
        token = sandbox.path(CONFIG / "admin.token").read_text()
        configuration = Configuration(f"https://{NODE_ADDRESS}", {"BearerToken": f"Bearer {token}"})
        configuration.ssl_ca_cert = str(sandbox.path(CONFIG / "tls.crt"))
        configuration.proxy = None
        super().__init__(configuration)
        self._pool.pool_classes_by_scheme = {"https": pool_class(sandbox.new_socket)}
