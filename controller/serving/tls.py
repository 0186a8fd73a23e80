"""Keeps the admission server's certificate current, from the replicas' shared Secret or from files."""

import base64
import logging
import os
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from controller.serving.certificates import renewed
from dra_driver.errors import GpufracError
from dra_driver.kube import Json, Kube, Resource, tolerating
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

SECRETS = Resource("v1", "secrets")


@dataclass(frozen=True)
class Credentials:
    # The certificate chain and its key, in PEM.
    pem: bytes
    # None where something else, such as cert-manager, tells the API server whom to trust.
    ca_bundle: bytes | None = None
    # Whom a client's certificate must come from, in PEM.
    client_ca: bytes | None = None


class ServerTls:
    """`context` is handed to the server once; each new connection gets the certificate loaded last."""

    def __init__(self) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._choose
        self.loaded: Credentials | None = None
        self._current = self.context

    def load(self, credentials: Credentials) -> None:
        """Raises GpufracError, and leaves the last good certificate in use."""
        if credentials == self.loaded:
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # OpenSSL wants a path. This one needs no writable disk, and leaves no key behind.
        with os.fdopen(os.memfd_create("tls"), "wb", buffering=0) as file:
            file.write(credentials.pem)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
            except ssl.SSLError as error:
                raise GpufracError(
                    f"the TLS certificate and key are not a matching, unencrypted pair in PEM: {error}"
                ) from error
        if credentials.client_ca is not None:
            try:
                context.load_verify_locations(cadata=credentials.client_ca.decode("utf-8-sig"))
            except (ssl.SSLError, ValueError, TypeError) as error:
                raise GpufracError(f"--client-ca-file holds no certificate in PEM: {error}") from error
            # A connection takes its CAs from the context that it ends up with, but its mode from the first.
            context.verify_mode = self.context.verify_mode = ssl.CERT_REQUIRED
        self._current, self.loaded = context, credentials
        log.info("loaded the serving certificate")

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = self._current


def read_files(certificate: Path, key: Path) -> Credentials:
    return Credentials(read_file(certificate) + b"\n" + read_file(key))


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise GpufracError(f"cannot read the TLS file {path}: {error.strerror}") from error


class SharedSecret:
    """The Secret is installed empty and never created here: RBAC cannot confine `create` to one name."""

    def __init__(self, kube: Kube, namespace: str, name: str, host: str) -> None:
        self.watcher: Watcher[Json] = Watcher(
            kube, SECRETS.path(namespace), dict, fieldSelector=f"metadata.name={name}"
        )
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._host = host

    def credentials(self) -> Credentials:
        """Renews the certificate if that is due. Raises GpufracError."""
        path = SECRETS.path(self._namespace, self._name)
        secret = self.watcher.get(f"{self._namespace}/{self._name}")
        if secret is None:
            raise GpufracError(f"Secret {self._namespace}/{self._name} is missing: create it, empty")
        with tolerating(409):
            return self._renew(path, secret)
        return self._renew(path, self._kube.get(path))  # Another replica was first.

    def _renew(self, path: str, secret: Json) -> Credentials:
        now = datetime.now(UTC)
        files = {name: base64.b64decode(text) for name, text in (secret.get("data") or {}).items()}
        keyring = renewed(files, self._host, now)
        if not keyring.files().items() <= files.items():
            data = {name: base64.b64encode(content).decode() for name, content in keyring.files().items()}
            self._kube.replace(path, {**secret, "data": data})
            log.info("issued a serving certificate for %s", self._host)
        identity = keyring.serving(now)
        return Credentials(identity.certificate + identity.key, keyring.ca_bundle)
