"""What a scene can do to the sandbox's cluster, and everything that it may know about it."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import yaml

from dra_driver import assets
from dra_driver.devices import PublishedGpu, read_slice
from dra_driver.errors import GpufracError
from dra_driver.shares import allocation_of, read_grants
from dra_driver.sizes import MIB, parse_quantity
from gpufrac.demo.screen import Screen, Share
from sandbox.api import ApiError, Object
from sandbox.client import Sandbox
from sandbox.collector import Collector

T = TypeVar("T")

_PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.15


class SceneError(GpufracError):
    """The cluster did not do what the demo was about to say that it did."""


def expect(holds: object, what: str) -> None:
    if not holds:
        raise SceneError(f"expected {what}")


@dataclass(frozen=True)
class View:
    """What CUDA told `gpu-alloc` about one GPU."""

    total: int
    free: int
    sms: int | None
    mps: bool


def read_views(output: str) -> dict[str, View]:
    """By UUID."""
    found = re.findall(r"(GPU-\S+) total=(\d+) free=(\d+)(?:\s+\1 sms=(\d+) mps=(\w+))?", output)
    return {
        uuid: View(int(total) * MIB, int(free) * MIB, int(sms) if sms else None, mps == "on")
        for uuid, total, free, sms, mps in found
    }


class Stage:
    def __init__(
        self, sandbox: Sandbox, collector: Collector, screen: Screen, namespace: str = "default"
    ) -> None:
        self.collector = collector
        self._namespace = namespace
        self._sandbox, self._api, self._screen = sandbox, sandbox.api, screen

    def apply(self, example: str) -> list[Object]:
        """Applies a file of examples/, and returns its objects as they are written there."""
        manifests = list(yaml.safe_load_all((assets.folder("examples") / example).read_text()))
        for manifest in manifests:
            self._api.apply(manifest, self._namespace)
        return manifests

    def delete(self, *pods: str) -> None:
        for pod in pods:
            self._api.delete("Pod", pod, self._namespace)

    def exec(self, pod: str, *command: str) -> str:
        return self.run("kubectl", "exec", pod, "--", *command)

    def run(self, program: str, *arguments: str) -> str:
        """kubectl or gpufrac, in the demo's namespace."""
        command = [program, f"--namespace={self._namespace}", *arguments]
        done = self._sandbox.run(command, timeout=_PATIENCE_SECONDS)
        expect(done.returncode == 0, f"`{' '.join(command)}` to work, but: {done.stderr.strip()}")
        return done.stdout

    def gpus(self) -> list[PublishedGpu]:
        return sorted(filter(None, map(read_slice, self._api.items("ResourceSlice"))), key=lambda g: g.index)

    def pod(self, name: str) -> Object:
        return self._api.get("Pod", name, self._namespace)

    def container(self, pod: str) -> Object:
        """The status of the pod's one container."""
        statuses: list[Object] = self.pod(pod)["status"].get("containerStatuses", [{}])
        return statuses[0]

    def asks_for(self, pod: str) -> list[str]:
        """The sizes on its `gpu-alloc` command line."""
        return [word for word in self.pod(pod)["spec"]["containers"][0]["command"] if word[0].isdigit()]

    def log(self, pod: str) -> str:
        return self._api.request("GET", f"/api/v1/namespaces/{self._namespace}/pods/{pod}/log")

    def claim_of(self, pod: str) -> Object:
        made = self.wait(f"the claim of {pod}", lambda: self.pod(pod)["status"].get("resourceClaimStatuses"))
        return self._api.get("ResourceClaim", made[0]["resourceClaimName"], self._namespace)

    def shares(self, *pods: str) -> list[Share]:
        """What the scheduler gave these pods, and what the node reports of it in their claims."""
        gpus = {gpu.pool: gpu for gpu in self.gpus()}
        return [share for pod in pods for share in self._shares_of(pod, gpus)]

    def holding(self, pod: str) -> dict[str, View]:
        """Waits until the pod has all the memory that it asks for, and returns what CUDA showed it."""

        def views() -> dict[str, View] | None:
            log, status = self.log(pod), self.container(pod)
            expect("gpu-alloc:" not in log, f"{pod} to get its memory, but it says: {log.strip()}")
            return read_views(log) if "holding" in log and "running" in status.get("state", {}) else None

        return self.wait(f"{pod} to start and take its memory", views)

    def event(self, pod: str, reason: str, saying: str = "") -> str:
        def message() -> str | None:
            selector = f"involvedObject.name={pod},reason={reason}"
            messages = [
                each["message"] for each in self._api.items("Event", self._namespace, fields=selector)
            ]
            return next((each for each in messages if saying in each), None)

        return self.wait(f"a {reason} event on {pod}", message)

    def wait(self, what: str, result: Callable[[], T | None]) -> T:
        self._screen.doing(f"Waiting for {what}")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                if found := result():
                    return found
            except ApiError:  # Such as the log of a container that has not started.
                pass
            time.sleep(_POLL_SECONDS)
        raise SceneError(f"waited {_PATIENCE_SECONDS} s for {what}")

    def evidence(self) -> str:
        """For a failure's message, since the logs go with the sandbox."""
        try:
            events = [
                f"{event['involvedObject']['name']} {event['reason']}: {event.get('message', '')}"
                for event in self._api.items("Event", self._namespace, fields="type=Warning")
            ]
        except (GpufracError, OSError) as error:
            events = [str(error)]
        sections = {"Warning events": "\n".join(events[-10:])} | {
            f"The end of the log of {name}": self._sandbox.state.log_end(name, lines=6)
            for name in ("plugin", "controller-0")
        }
        return "\n\n".join(f"{title}:\n{text}" for title, text in sections.items() if text)

    def _shares_of(self, pod: str, gpus: dict[str, PublishedGpu]) -> list[Share]:
        def described() -> Object | None:
            claim = self.claim_of(pod)
            return claim if claim["status"].get("devices") else None

        claim = self.wait(f"the node to report on the claim of {pod}", described)
        reports = {device["pool"]: device["data"] for device in claim["status"]["devices"]}
        shares = [
            Share(
                pod=pod,
                gpu=gpus[grant.pool],
                mode=reports[grant.pool]["computeMode"],
                request=grant.memory or 0,
                limit=parse_quantity(reports[grant.pool]["memoryLimit"]),
                compute_percent=reports[grant.pool].get("computePercent"),
            )
            for grant in read_grants(allocation_of(claim))
        ]
        return sorted(shares, key=lambda share: share.gpu.index)
