"""A small client for a sandbox's API server, on plain dicts.

It opens its own sockets, so it works from outside the sandbox's network. It keeps them open, which makes it
cheap enough to poll with.
"""

import http.client
import json
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import urllib3
from urllib3.connection import HTTPSConnection

from dra_driver.errors import GpufracError
from sandbox.settings import NODE_ADDRESS

Object = dict[str, Any]
SocketFactory = Callable[[], socket.socket]

_TIMEOUT_SECONDS = 60
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class ApiError(GpufracError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Response:
    status: int
    text: str


def fetch(
    url: str,
    new_socket: SocketFactory = socket.socket,
    *,
    method: str = "GET",
    body: str | None = None,
    headers: dict[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: float = _TIMEOUT_SECONDS,
) -> Response:
    """One HTTP request. Raises OSError if no answer comes."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.sock = _connected(new_socket, parts.hostname, parts.port or (443 if tls else 80), timeout)
    try:
        if tls:
            connection.sock = tls.wrap_socket(connection.sock, server_hostname=parts.hostname)
        connection.request(method, parts._replace(scheme="", netloc="").geturl() or "/", body, headers or {})
        reply = connection.getresponse()
        return Response(reply.status, reply.read().decode(errors="replace"))
    except http.client.HTTPException as error:
        raise ConnectionError(f"{url}: {error!r}") from error
    finally:
        connection.close()


def pool_class(new_socket: SocketFactory) -> type[urllib3.HTTPSConnectionPool]:
    """Its connections are made with `new_socket`."""

    class Connection(HTTPSConnection):
        def _new_conn(self) -> socket.socket:
            return _connected(new_socket, self.host, self.port, _TIMEOUT_SECONDS)

    class Pool(urllib3.HTTPSConnectionPool):
        ConnectionCls = Connection

    return Pool


def _connected(new_socket: SocketFactory, host: str | None, port: int, timeout: float) -> socket.socket:
    made = new_socket()
    try:
        made.settimeout(timeout)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        made.connect((host, port))
    except OSError:
        made.close()
        raise
    return made


@dataclass(frozen=True)
class _Resource:
    prefix: str
    plural: str
    namespaced: bool

    def path(self, namespace: str | None, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"{self.prefix}{scope}/{self.plural}/{name}".rstrip("/")


class Api:
    """A `kind` is anything kubectl takes: "Pod", "pods" or "po". No namespace means all of them."""

    def __init__(self, config: Path, new_socket: SocketFactory = socket.socket) -> None:
        tls = ssl.create_default_context(cafile=config / "tls.crt")
        self._pools = urllib3.PoolManager(
            timeout=_TIMEOUT_SECONDS, maxsize=32, retries=False, ssl_context=tls
        )
        self._pools.pool_classes_by_scheme = {"https": pool_class(new_socket)}
        self._token = (config / "admin.token").read_text()
        self._resources: dict[tuple[str | None, str], _Resource] = {}

    def request(self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> str:
        """Raises OSError if no answer comes."""
        return self._send(method, path, body, headers).data.decode(errors="replace")

    def close(self) -> None:
        """An open connection would keep the sandbox's network namespace alive."""
        self._pools.clear()

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object:
        return self._json("GET", self._resource(kind).path(namespace, name))

    def items(
        self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> list[Object]:
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        return list(self._json("GET", f"{self._resource(kind).path(namespace)}?{query}")["items"])

    def create(self, manifest: Object, namespace: str = "default") -> Object:
        return self._json("POST", f"{self._path_of(manifest, namespace)}?fieldValidation=Strict", manifest)

    def apply(self, manifest: Object, namespace: str = "default") -> Object:
        """Creates or updates, by server-side apply. The manifest's own namespace wins."""
        if not (name := manifest["metadata"].get("name")):
            return self.create(manifest, namespace)
        path = f"{self._path_of(manifest, namespace)}/{name}?fieldManager=sandbox&force=true"
        return self._json("PATCH", path, manifest, {"Content-Type": "application/apply-patch+yaml"})

    def patch(self, kind: str, name: str, changes: Object, namespace: str | None = None) -> Object:
        """A JSON merge patch. `name` may end in a subresource, such as "/status"."""
        path = self._resource(kind).path(namespace, name)
        return self._json("PATCH", path, changes, {"Content-Type": "application/merge-patch+json"})

    def delete(
        self, kind: str, name: str = "", namespace: str | None = None, *, grace: int | None = None
    ) -> None:
        """Starts deleting one object, or without a name all of that kind. One that is gone is no error."""
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        try:
            self.request("DELETE", self._resource(kind).path(namespace, name), options)
        except ApiError as error:
            if error.status != http.HTTPStatus.NOT_FOUND:
                raise

    def _send(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: dict[str, str] | None = None,
        preload_content: bool = True,
    ) -> urllib3.BaseHTTPResponse:
        defaults = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        text = None if body is None else json.dumps(body)
        try:
            response = self._pools.connection_from_host(NODE_ADDRESS, scheme="https").urlopen(
                method, path, text, defaults | (headers or {}), preload_content=preload_content
            )
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{path}: {error}") from error
        if response.status >= 300:
            text = response.data.decode(errors="replace")
            raise ApiError(response.status, json.loads(text)["message"] if text.startswith("{") else text)
        return response

    def _json(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Object:
        return dict(json.loads(self.request(method, path, body, headers)))

    def _path_of(self, manifest: Object, namespace: str) -> str:
        resource = self._resource(manifest["kind"], manifest["apiVersion"])
        return resource.path(manifest["metadata"].get("namespace", namespace))

    def _resource(self, kind: str, api_version: str | None = None) -> _Resource:
        key = (api_version, kind.lower())
        if key not in self._resources:
            self._resources = self._discover()
        if key not in self._resources:
            raise ApiError(404, f"The API server has no kind {kind} in {api_version or 'any group'}.")
        return self._resources[key]

    def _discover(self) -> dict[tuple[str | None, str], _Resource]:
        found: dict[tuple[str | None, str], _Resource] = {}
        for root in ("/api", "/apis"):
            for group in self._json("GET", root, headers={"Accept": _DISCOVERY})["items"]:
                for version in group["versions"]:
                    api_version = f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/")
                    for entry in version.get("resources", []):
                        plural = entry["resource"]
                        resource = _Resource(f"{root}/{api_version}", plural, entry["scope"] == "Namespaced")
                        kind = entry.get("responseKind", {}).get("kind", plural).lower()
                        found[api_version, kind] = resource
                        for name in (kind, plural, *entry.get("shortNames", [])):
                            found.setdefault((None, name), resource)
        return found
