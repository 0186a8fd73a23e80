"""Prometheus's query API."""

import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import urllib3

from dra_driver.errors import GpufracError

TOKEN_VARIABLE = "GPUFRAC_PROMETHEUS_TOKEN"
QUERIES_AT_ONCE = 4
_TIMEOUT = urllib3.Timeout(connect=5, read=300)

Labels = Mapping[str, str]


class Prometheus:
    """Safe to use from any thread. Its methods raise GpufracError."""

    def __init__(self, address: str) -> None:
        try:
            url = urllib3.util.parse_url(address.strip() if "://" in address else f"http://{address.strip()}")
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host:
            raise GpufracError("--prometheus is not a URL: write it like http://prometheus.monitoring:9090")
        # Without the password, since messages show it.
        self.url = url._replace(auth=None, query=None, fragment=None).url.rstrip("/")
        self.warnings: set[str] = set()
        headers = urllib3.make_headers(basic_auth=url.auth and unquote(url.auth))
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            headers["authorization"] = f"Bearer {token}"
        self._pool = urllib3.PoolManager(
            headers=headers, timeout=_TIMEOUT, retries=False, maxsize=QUERIES_AT_ONCE
        )

    def values(self, query: str, at: float) -> list[tuple[Labels, float]]:
        return [(each["metric"], float(each["value"][1])) for each in self._ask(query, at)]

    def samples(self, query: str, at: float) -> list[tuple[float, float]]:
        """The times and values of all the series of a range."""
        return [(time, float(value)) for each in self._ask(query, at) for time, value in each["values"]]

    def _ask(self, query: str, at: float) -> Any:
        fields = {"query": query, "time": f"{at:.3f}"}
        try:
            reply = self._pool.request(
                "POST", f"{self.url}/api/v1/query", fields=fields, encode_multipart=False
            )
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error
            raise GpufracError(
                f"cannot reach Prometheus at {self.url} ({cause}): check --prometheus. From outside the "
                "cluster, kubectl port-forward gives it an address"
            ) from None
        if reply.status in (401, 403):
            raise GpufracError(
                f"Prometheus at {self.url} answered {reply.status}: set {TOKEN_VARIABLE} to a bearer token, "
                "or put USER:PASSWORD@ in the URL"
            )
        try:
            answer = json.loads(reply.data)
            if answer["status"] == "success":
                self.warnings.update(answer.get("warnings", ()))
                return answer["data"]["result"]
            problem = answer["error"]
        except (ValueError, KeyError, TypeError):
            raise GpufracError(
                f"{self.url} does not answer as Prometheus does (status {reply.status}): give its base URL, "
                "without /api/v1/query"
            ) from None
        raise GpufracError(
            f"Prometheus could not answer ({problem!s:.300}): ask for a shorter period or one namespace, and "
            "see that it has the rules of monitoring/usage.yaml"
        )
