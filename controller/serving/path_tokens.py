"""A random token in the path of each webhook that has side effects, for where no client is authenticated.

It is only in the webhook configuration, which the API server reads and a tenant cannot. The API server shows
the path to a user whose request the controller did not answer, so the token is changed at each start of a
replica, and often besides.
"""

import math
import secrets
import time
from collections.abc import Callable, Iterable

from dra_driver.kube import Json

_CHANGE_SECONDS = 600.0
# Every API server has read a new configuration by then.
_LINGER_SECONDS = 30.0


def paths_in(configuration: Json | None) -> list[str]:
    targets = (
        each["clientConfig"].get("service") or {} for each in (configuration or {}).get("webhooks") or ()
    )
    return [target.get("path", "") for target in targets]


def token_in(paths: Iterable[str]) -> str:
    return max((path.removeprefix("/").partition("/")[2] for path in paths), default="")


class PathTokens:
    """`is_named` may be called from any thread."""

    def __init__(self, quiet_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        """A replica of a release without tokens undoes any other's configuration within `quiet_seconds`."""
        self._quiet_seconds = quiet_seconds
        self._clock = clock
        # Until when each path is believed.
        self._named: dict[str, float] = {}
        self._seen: tuple[str, float] | None = None

    def configuration_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        now = self._clock()
        lingering = {path: min(end, now + _LINGER_SECONDS) for path, end in self._named.items() if now < end}
        self._named = lingering | dict.fromkeys(paths_in(new), math.inf)

    def is_named(self, path: str) -> bool:
        """Whether the configuration has the API server call this path, or did a moment ago."""
        return self._clock() < self._named.get(path, -math.inf)

    def is_due(self, stored: str, undisturbed_for: float, now: float) -> bool:
        """Whether to write a new token in place of `stored`, which may be none."""
        if self._seen is None and stored:
            return True
        if self._seen is None or self._seen[0] != stored:
            self._seen = stored, now
        return now - self._seen[1] >= _CHANGE_SECONDS if stored else undisturbed_for >= self._quiet_seconds

    def new(self, now: float) -> str:
        token = secrets.token_hex(16)
        self._seen = token, now
        return token
