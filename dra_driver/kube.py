"""The one door to the Kubernetes API: plain JSON over the official client's credentials and transport.

The client's typed models are never imported; they would cost every node tens of MiB.
"""

import json
import os
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject
from pydantic_core import from_json
from urllib3.util.ssl_ import create_urllib3_context

from dra_driver.errors import GpufracError

Json = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_TIMEOUT = 10.0
_PAGE = 500
# At random between these, or the watches that began together would be renewed together for ever.
_WATCH_SECONDS = (240, 360)
_DEEPEST = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]')
# A kept-alive connection may have been closed, which is safe to try again.
_RETRIES = urllib3.Retry(
    total=3, connect=1, read=1, redirect=False, allowed_methods=None, respect_retry_after_header=False
)
_RETRIES_WHEN_BUSY = 3


class ApiError(GpufracError):
    """`status` is the HTTP status, or 0 if no answer came. `retry_after` is the pause that it asked for."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


@contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    """`contextlib.suppress` for an ApiError with one of these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str = "") -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(self.plural)
        if name:
            parts.append(quote(name, safe=":"))
        return "/".join([*parts, subresource] if subresource else parts)


CLAIMS = Resource("resource.k8s.io/v1", "resourceclaims")
CLAIM_TEMPLATES = Resource("resource.k8s.io/v1", "resourceclaimtemplates")
CLASSES = Resource("resource.k8s.io/v1", "deviceclasses")
SLICES = Resource("resource.k8s.io/v1", "resourceslices")
LEASES = Resource("coordination.k8s.io/v1", "leases")
EVENTS = Resource("v1", "events")
NAMESPACES = Resource("v1", "namespaces")
NODES = Resource("v1", "nodes")
PODS = Resource("v1", "pods")


class Kube:
    """Safe to share between threads. Every call raises ApiError on failure."""

    def __init__(self, configuration: Configuration, namespace: str = "default") -> None:
        configuration.connection_pool_maxsize = 32
        configuration.keep_alive = True
        self.namespace = namespace
        self._configuration = configuration
        self._pool = RESTClientObject(configuration).pool_manager
        pools = self._pool.pool_classes_by_scheme
        self._pool.pool_classes_by_scheme = pools | {"https": _verifying_as_kubectl(pools["https"])}
        self._user_agent = f"gpufrac/{metadata.version('gpufrac')}"

    @classmethod
    def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> "Kube":
        """Uses `kubeconfig`, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
        configuration = Configuration()
        kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        loader: Any = config
        try:
            if not kubeconfig and not context and "KUBERNETES_SERVICE_HOST" in os.environ:
                loader.load_incluster_config(configuration)
                return cls(configuration)
            loader.load_kube_config(kubeconfig, context, configuration)
            contexts, current = loader.list_kube_config_contexts(kubeconfig)
        except (loader.ConfigException, OSError, yaml.YAMLError) as error:
            reason = " ".join(str(error).split())
            raise GpufracError(
                f"no usable kubeconfig ({reason}): pass --kubeconfig or set KUBECONFIG"
            ) from error
        chosen = next((each for each in contexts if each["name"] == context), current)
        return cls(configuration, chosen["context"].get("namespace") or "default")

    def read(self, path: str, *, timeout: float = _TIMEOUT, **query: str) -> bytes:
        """The body at `path`, unparsed."""
        return self._send("GET", path, query, timeout=timeout).data

    def get(self, path: str, *, timeout: float = _TIMEOUT, **query: str) -> Json:
        return _parse(self.read(path, timeout=timeout, **query))

    def find(self, path: str, *, timeout: float = _TIMEOUT) -> Json | None:
        """Like `get`, but None for an object that does not exist."""
        with tolerating(404):
            return self.get(path, timeout=timeout)
        return None

    def pages(self, path: str, **query: str) -> Iterator[Json]:
        """A collection as List objects of bounded size."""
        token = ""
        while True:
            page = self.get(path, timeout=60, limit=str(_PAGE), **{"continue": token}, **query)
            yield page
            if not (token := page["metadata"].get("continue", "")):
                return

    def items(self, path: str, **query: str) -> Iterator[Json]:
        for page in self.pages(path, **query):
            yield from page["items"]

    def create(self, path: str, body: Mapping[str, Any], **query: str) -> Json:
        return _parse(self._send("POST", path, query, body).data)

    def replace(self, path: str, body: Mapping[str, Any], **query: str) -> Json:
        return _parse(self._send("PUT", path, query, body).data)

    def patch(self, path: str, body: object, content_type: str = MERGE_PATCH, **query: str) -> Json:
        return _parse(self._send("PATCH", path, query, body, content_type=content_type).data)

    def delete(self, path: str, options: Mapping[str, Any] | None = None, **query: str) -> None:
        """Succeeds if the object is gone already."""
        with tolerating(404):
            self._send("DELETE", path, query, options)

    def watch(
        self,
        path: str,
        resource_version: str,
        on_open: Callable[[Callable[[], None]], None] = lambda hang_up: None,
        **query: str,
    ) -> Iterator[tuple[str, Json]]:
        """(type, object) for each change after `resource_version`, until the server ends the watch.

        `on_open` is given a function with which any thread can end it sooner.
        """
        seconds = random.randint(*_WATCH_SECONDS)
        query |= {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(seconds),
        }
        response = self._send("GET", path, query, timeout=seconds + 30, stream=True)

        def hang_up() -> None:
            with suppress(ValueError, RuntimeError, OSError):  # It has just ended.
                response.shutdown()

        try:
            on_open(hang_up)
            for line in response:
                event = _parse(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 0), event["object"].get("message", ""))
                yield event["type"], event["object"]
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"the watch on {path} broke: {error}") from error
        finally:
            response.close()
            response.release_conn()

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: object = None,
        *,
        content_type: str = "application/json",
        timeout: float = _TIMEOUT,
        stream: bool = False,
    ) -> urllib3.HTTPResponse:
        host = self._configuration.host
        headers = {"Accept": "application/json, */*", "User-Agent": self._user_agent}
        # Asked each time, because this is what refreshes a token that has rotated.
        for credential in self._configuration.auth_settings().values():
            headers[credential["key"]] = credential["value"]  # type: ignore[index]
        if body is not None:
            headers["Content-Type"] = content_type
        parameters = urlencode({key: value for key, value in query.items() if value})
        deadline, retries = time.monotonic() + timeout, _RETRIES_WHEN_BUSY
        try:
            while True:
                response = self._pool.urlopen(
                    method,
                    f"{host}{path}?{parameters}" if parameters else f"{host}{path}",
                    body=None if body is None else _encode(body),
                    headers=headers,
                    timeout=urllib3.Timeout(connect=min(timeout, _TIMEOUT), read=timeout),
                    retries=_RETRIES,
                    redirect=False,
                    preload_content=not stream,
                )
                assert isinstance(response, urllib3.HTTPResponse)
                if response.status < 300:
                    return response
                pause = _retry_after(response)
                refusal = ApiError(response.status, _failure(response.status, response.data), pause)
                if pause is None or not retries or (timeout := deadline - time.monotonic() - pause) <= 0:
                    raise refusal
                retries -= 1
                time.sleep(pause)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            raise ApiError(0, f"cannot reach the API server at {host}: {cause.__cause__ or cause}") from error


def _retry_after(response: urllib3.HTTPResponse) -> float | None:
    """The seconds to wait, if the server was too busy to act on the request."""
    if response.status == 429:
        return _RETRIES.get_retry_after(response) or 0
    return _RETRIES.get_retry_after(response) if response.status == 503 else None


def _verifying_as_kubectl(pool: Any) -> type:
    """Checks the chain and the host name, but not RFC 5280's strict profile, as Python 3.13 would.

    The CAs of MicroK8s and of long-lived EKS clusters lack extensions that the profile demands.
    """

    class Connection(pool.ConnectionCls):  # type: ignore[misc]
        def connect(self) -> None:
            # One for each connection, because urllib3 loads the certificate files into it each time.
            self.ssl_context = create_urllib3_context(
                cert_reqs=self.cert_reqs, verify_flags=ssl.VERIFY_X509_PARTIAL_CHAIN
            )
            if not (self.ca_certs or self.ca_cert_data):
                self.ssl_context.load_default_certs()
            super().connect()

    return type(pool.__name__, (pool,), {"ConnectionCls": Connection})


def _encode(body: object) -> bytes:
    # Opaque parameters are stored byte for byte. Written as Go would, they compare equal in a later patch.
    return json.dumps(body, separators=(",", ":"), sort_keys=True).encode()


def _parse(body: bytes) -> Json:
    try:
        parsed: Json = from_json(body, cache_strings="keys")
    except ValueError:  # Also for nesting beyond 200 levels.
        try:
            parsed = json.loads(_without_deep_values(body))
        except ValueError as error:
            raise ApiError(0, f"the API server's answer is not JSON: {body[:80]!r}") from error
    return parsed


def _without_deep_values(body: bytes) -> bytes:
    """Any tenant can store parameters nested thousands deep, which must not break a list of every claim."""
    kept, depth, resume = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(body):
        if token[0] in b"[{":
            depth += 1
            if depth == _DEEPEST + 1:
                kept += [body[resume : token.start()], b"null"]
                resume = len(body)
        elif token[0] in b"]}":
            depth -= 1
            if depth == _DEEPEST:
                resume = token.end()
    return b"".join([*kept, body[resume:]])


def _failure(status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return f"the API server answered {status}: {body[:200].decode(errors='replace').strip()}"
