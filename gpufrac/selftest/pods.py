"""The selftest's pods: what they run, how their logs are read, and their removal.

They need only a shell, `gpu-alloc` and the injected `nvidia-smi`, and pass `restricted` Pod Security.
"""

import re
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, EVENTS, PODS, ApiError, Json, Kube, Resource
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER, MEMORY, Mode
from dra_driver.repeating import poll
from dra_driver.sizes import format_size
from gpufrac.selftest.interruption import pause

RUN_LABEL = f"{DRIVER}/selftest"
"""Written by `gpufrac selftest` on its pods and templates, as a label."""
HOLD = "hold"

_POLL_SECONDS = 0.25
_NOBODY = 65534
_HOPELESS = re.compile(r"ErrImage|ImagePull|InvalidImageName|CreateContainer|RunContainerError")


class LeftBehindError(GpufracError):
    def __init__(self, cause: str, command: str) -> None:
        super().__init__(f"cannot remove the selftest's pods ({cause}): run {command}")
        self.cause, self.command = cause, command


@dataclass(frozen=True)
class Site:
    """Where the pods run."""

    namespace: str
    image: str
    timeout: float


@dataclass(frozen=True)
class Tenant:
    role: str
    # None for a slot, whose size is fixed.
    request: int | None
    config: Mapping[str, object]
    # Commands by name. After them it allocates `hold`, and keeps that.
    steps: Mapping[str, str]
    hold: int


@dataclass(frozen=True)
class Step:
    status: int
    output: str


@dataclass(frozen=True)
class Placement:
    mode: Mode
    uuid: str
    taints: Sequence[Json]


def claim_template(name: str, labels: Mapping[str, str], tenant: Tenant, place: Placement) -> Json:
    if not re.fullmatch(r"[\w-]+", place.uuid):
        raise GpufracError(f"a ResourceSlice gives {place.uuid!r:.60} as a GPU's UUID")
    request: Json = {
        "deviceClassName": CLASS_OF_MODE[place.mode],
        "selectors": [{"cel": {"expression": f'device.attributes["{DRIVER}"].uuid == "{place.uuid}"'}}],
    }
    if tenant.request:
        request["capacity"] = {"requests": {MEMORY: format_size(tenant.request)}}
    devices: Json = {"requests": [{"name": "gpu", "exactly": request}]}
    if tenant.config:
        parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, **tenant.config}
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    return {
        "apiVersion": CLAIM_TEMPLATES.api_version,
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "labels": labels},
        "spec": {"metadata": {"labels": labels}, "spec": {"devices": devices}},
    }


def pod(name: str, labels: Mapping[str, str], tenant: Tenant, place: Placement, site: Site) -> Json:
    lines = [f'{command} 2>&1; echo "@{step} $?"' for step, command in tenant.steps.items()]
    container = {
        "name": "selftest",
        "image": site.image,
        "imagePullPolicy": "IfNotPresent",
        "command": [
            "sh",
            "-c",
            "\n".join([*lines, f"exec gpu-alloc --hold {format_size(tenant.hold)} 2>&1"]),
        ],
        "resources": {
            "claims": [{"name": "gpu"}],
            "requests": {"cpu": "10m", "memory": "128Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "containers": [container],
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            # Gives the GPU back even if the selftest is killed outright.
            "activeDeadlineSeconds": int(site.timeout * 5),
            "tolerations": [
                {"key": key, "operator": "Exists"} for key in sorted({each["key"] for each in place.taints})
            ],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _NOBODY,
                "runAsGroup": _NOBODY,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        },
    }


def read_steps(log: str, exit_code: int | None) -> dict[str, Step] | None:
    """None while the container runs and does not hold its memory yet."""
    *parts, rest = re.split(r"@(\w+) (\d+)\n", log)
    steps = {parts[at + 1]: Step(int(parts[at + 2]), parts[at].strip()) for at in range(0, len(parts), 3)}
    if "holding" in rest.split():
        return steps | {HOLD: Step(0, rest.strip())}
    return None if exit_code is None else steps | {HOLD: Step(exit_code, rest.strip())}


class Pods:
    """Leaving a `with` deletes the pods and their templates, and waits until their claims are gone."""

    def __init__(self, kube: Kube, site: Site, place: Placement, stop: threading.Event) -> None:
        self._kube, self._site, self._place, self._pause = kube, site, place, partial(pause, stop)
        self._run = secrets.token_hex(4)
        self._made: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        namespace, selector = self._site.namespace, f"{RUN_LABEL}={self._run}"

        def are_gone() -> bool:
            lists = (self._kube.get(each.path(namespace), labelSelector=selector) for each in (PODS, CLAIMS))
            return not any(each["items"] for each in lists)

        try:
            for path in reversed(self._made):
                self._kube.delete(path)
            if self._made and not poll(are_gone, self._site.timeout, _POLL_SECONDS):
                raise ApiError(0, f"they were still there after {self._site.timeout:g} s")
        except ApiError as error:
            command = f"`kubectl -n {namespace} delete pods,resourceclaimtemplates -l {selector}`"
            raise LeftBehindError(str(error), command) from error

    def run(self, tenant: Tenant) -> dict[str, Step]:
        """Returns once it holds its memory or has ended. Raises GpufracError if it does not get that far."""
        name, labels = self._name(tenant.role), {RUN_LABEL: self._run}
        self._pause()
        self._create(CLAIM_TEMPLATES, claim_template(name, labels, tenant, self._place))
        self._create(PODS, pod(name, labels, tenant, self._place, self._site))
        if steps := poll(partial(self._progress, name), self._site.timeout, _POLL_SECONDS, self._pause):
            return steps
        said = "; ".join(self.warnings(tenant.role).values()) or "no event says why"
        raise GpufracError(f"the {tenant.role} pod was not done in {self._site.timeout:g} s: {said}")

    def is_running(self, role: str) -> bool:
        found = self._kube.find(PODS.path(self._site.namespace, self._name(role)))
        return found is not None and "running" in _state(found)

    def warnings(self, role: str) -> dict[str, str]:
        """The message for each reason."""
        selector = f"involvedObject.name={self._name(role)},type=Warning"
        events = self._kube.items(EVENTS.path(self._site.namespace), fieldSelector=selector)
        return {event["reason"]: event.get("message", "") for event in events}

    def wait_for_warning(self, role: str, reason: str, seconds: float) -> bool:
        return poll(lambda: reason in self.warnings(role), seconds, _POLL_SECONDS, self._pause)

    def _name(self, role: str) -> str:
        return f"gpufrac-selftest-{self._run}-{role}"

    def _create(self, resource: Resource, manifest: Json) -> None:
        # Noted first, since a request that got no answer may still have made it.
        self._made.append(resource.path(self._site.namespace, manifest["metadata"]["name"]))
        try:
            self._kube.create(resource.path(self._site.namespace), manifest)
        except ApiError as error:
            if error.status == 403:  # Whoever may not create it may not delete it either.
                self._made.pop()
            raise

    def _progress(self, name: str) -> dict[str, Step] | None:
        found = self._kube.get(PODS.path(self._site.namespace, name))
        state = _state(found)
        stopped = state.get("waiting") or state.get("terminated") or found["status"]
        reason = stopped.get("reason", "")
        if _HOPELESS.match(reason) or reason == "StartError" or (not state and stopped["phase"] == "Failed"):
            raise GpufracError(f"a pod cannot start ({reason}): {stopped.get('message', '')}")
        if not state.keys() & {"running", "terminated"}:
            return None
        log = self._kube.read(
            PODS.path(self._site.namespace, name, "log"), container="selftest", limitBytes="65536"
        )
        return read_steps(log.decode(errors="replace"), state.get("terminated", {}).get("exitCode"))


def _state(found: Json) -> Json:
    statuses = found["status"].get("containerStatuses", [])
    return next((each["state"] for each in statuses if each["name"] == "selftest"), {})
