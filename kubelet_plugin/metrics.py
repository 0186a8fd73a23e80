"""The plugin's own counters and timers. The gauges that describe GPUs and containers are in `usage`."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import REGISTRY, Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 45)


class Operation:
    def __init__(self, name: str, what: str) -> None:
        self._duration = Histogram(f"gpufrac_{name}_duration_seconds", f"Time to {what}.", buckets=_SECONDS)
        self._errors = Counter(f"gpufrac_{name}_errors", f"Failures and refusals to {what}.")

    @contextmanager
    def measured(self) -> Iterator[None]:
        with self._duration.time(), self._errors.count_exceptions():
            yield


class Flag:
    """A gauge that is absent until it is first set, where an ordinary one would say 0."""

    def __init__(self, name: str, text: str) -> None:
        self._gauge = Gauge(name, text, registry=None)
        self._served = False

    def set(self, value: float) -> None:
        self._gauge.set(value)
        if not self._served:
            self._served = True
            REGISTRY.register(self._gauge)


PREPARE = Operation("prepare", "prepare one claim")
UNPREPARE = Operation("unprepare", "unprepare one claim")
HOOK = Operation("hook", "admit a container to one share")

EVICTIONS = Counter(
    "gpufrac_evictions",
    "Containers that lost their GPU context: reclaimed by a neighbour, or mps_lost.",
    ["reason"],
)
RECLAIMED, MPS_LOST = EVICTIONS.labels("reclaimed"), EVICTIONS.labels("mps_lost")
LIMITS_RESTORED = Counter("gpufrac_limits_restored", "Memory limits found changed or gone, and set again.")
MPS_RESTARTS = Counter("gpufrac_mps_restarts", "Times that the plugin saw a new MPS daemon replace another.")
WITHHELD = Gauge(
    "gpufrac_withheld_gpus",
    "GPUs that are not on offer. A node with no working driver counts as one.",
    ["node", "reason"],
)
MPS_READY = Flag("gpufrac_mps_ready", "1 while the node's MPS daemon is ready.")
POLICY_VALID = Flag(
    "gpufrac_policy_valid", "0 while the policy file is bad and the last good one is in force."
)
