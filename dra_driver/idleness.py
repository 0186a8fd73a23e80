"""What a plugin says of an idle share in its claim's status, and for how long that may be believed.

A plugin that has died cannot take its word back, so it has to keep confirming it. To spare the API server it
confirms one claim of its node at a time, and only while all that it has said is still true. That confirms
every share that the same run of the plugin has reported on.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from dra_driver.kube import Json

# Its key in a device's `data`.
IDLE_KEY = "idle"
CONFIRM_SECONDS = 60
# One confirmation may be missed. What is left over allows for clocks that differ.
BELIEVED_SECONDS = 150


@dataclass(frozen=True, slots=True)
class Idleness:
    since: int
    confirmed_at: int
    plugin_run: str

    def holds_at(self, now: float, within: float = BELIEVED_SECONDS) -> bool:
        return -BELIEVED_SECONDS <= now - self.confirmed_at <= within

    def to_json(self) -> Json:
        return {
            "since": _written(self.since),
            "confirmedAt": _written(self.confirmed_at),
            "pluginRun": self.plugin_run,
        }


def read_idleness(data: Json) -> Idleness | None:
    """None for a share that is in use, one of which nothing is known, and a report that cannot be read."""
    if not (report := data.get(IDLE_KEY)):
        return None
    try:
        return Idleness(_read(report["since"]), _read(report["confirmedAt"]), str(report["pluginRun"]))
    except (KeyError, TypeError, ValueError):
        return None


def last_confirmations(reports: Iterable[Idleness]) -> dict[str, int]:
    """By the plugin's run."""
    return {each.plugin_run: each.confirmed_at for each in sorted(reports, key=lambda r: r.confirmed_at)}


def _written(moment: int) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _read(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())
