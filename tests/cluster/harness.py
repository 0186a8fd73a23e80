"""What a cluster test holds: one namespace of a running sandbox, and builders for the usual objects."""

import os
import secrets
import time
from pathlib import Path

import yaml

from dra_driver.names import DRIVER
from sandbox.api import ApiError
from sandbox.client import Sandbox
from sandbox.components import family
from sandbox.settings import NODE_ADDRESS, PLUGIN_PORT
from sandbox.workload import IMAGE

PLUGIN_URL = f"http://{NODE_ADDRESS}:{PLUGIN_PORT}"

# Other programs for every sandbox that the tests start, as fields of `Settings` and as flags.
PROGRAMS = {
    field: str(Path(folder).resolve())
    for field in ("toolkit_bin", "runtime_bin")
    if (folder := os.environ.get(f"GPUFRAC_TEST_{field.upper()}"))
}
PROGRAM_FLAGS = [f"--{field.replace('_', '-')}={folder}" for field, folder in PROGRAMS.items()]

_WORKLOAD_KINDS = ("CronJob", "Job", "Deployment", "ReplicaSet", "StatefulSet", "DaemonSet")


def container(name="main", command=None, *, claims=(), **fields):
    """A container of the workload image. A string `command` runs in a shell; with none, it sleeps."""
    built = {"name": name, "image": IMAGE, "imagePullPolicy": "Never", **fields}
    if command:
        built["command"] = ["sh", "-c", command] if isinstance(command, str) else list(command)
    if claims:
        entries = [{"name": claim} if isinstance(claim, str) else claim for claim in claims]
        built["resources"] = {**built.get("resources", {}), "claims": entries}
    return built


def pod(name, command=None, *, templates=(), annotations=None, labels=None, **spec):
    """A pod with a claim from each template, named after it. `spec` overrides, such as `containers=[...]`."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}, "labels": labels or {}},
        "spec": {
            "containers": [container(command=command, claims=templates)],
            "resourceClaims": [{"name": each, "resourceClaimTemplateName": each} for each in templates],
            # With 0, a deleted pod would leave the API before the kubelet has unprepared its claims.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def claim_template(name, *memory, device_class="fraction-time-slicing", selector=None, **config):
    """A request (gpu-0, gpu-1, ...) for each amount, on distinct GPUs; with no amount, one for a whole GPU's.

    `selector` is a CEL expression, and `config` holds FractionConfig fields.
    """
    requests = []
    for index, amount in enumerate(memory or [None]):
        exactly = {"deviceClassName": device_class}
        if amount:
            exactly["capacity"] = {"requests": {"memory": amount}}
        if selector:
            exactly["selectors"] = [{"cel": {"expression": selector}}]
        requests.append({"name": f"gpu-{index}", "exactly": exactly})
    devices = {"requests": requests}
    if len(requests) > 1:
        devices["constraints"] = [{"distinctAttribute": f"{DRIVER}/uuid"}]
    if config:
        parameters = {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "FractionConfig", **config}
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": devices}},
    }


class Cluster:
    """A fresh namespace. Leaving a `with` empties it and puts the sandbox's components back as they were."""

    def __init__(self, sandbox: Sandbox, runtime=None):
        """With `runtime`, the pods that it applies run under that handler of containerd's."""
        self.sandbox, self.api, self._runtime = sandbox, sandbox.api, runtime
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.stop, self.start, self.restart = sandbox.stop, sandbox.start, sandbox.restart
        self.configure, self.component_log = sandbox.configure, sandbox.log
        self.path, self.http_get = sandbox.path, sandbox.http_get
        self._settings = sandbox.settings
        self._running = [name for name, pid in sandbox.pids().items() if pid]
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
        )
        if runtime:
            kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
            self.apply(kind | {"metadata": {"name": runtime}, "handler": runtime})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name in self.sandbox.frozen():
            self.sandbox.thaw(name)
        for name in self.sandbox.disconnected():
            self.sandbox.reconnect(name)
        before = self._settings
        self.sandbox.reconfigure(
            feature_gates=before.feature_gates,
            args=before.args,
            env=before.env,
            time_sliced_burst=before.time_sliced_burst,
        )
        pids = self.sandbox.pids()
        for name in self._running:
            if not pids[name]:
                self.start(name)
        self.clear()
        self.api.delete("Namespace", self.namespace)

    def apply(self, *manifests):
        """Applies dicts, YAML text and YAML files, and returns what was stored. A refusal is an ApiError."""
        stored = []
        for manifest in manifests:
            text = manifest.read_text() if isinstance(manifest, Path) else manifest
            documents = yaml.safe_load_all(text) if isinstance(text, str) else [manifest]
            for document in filter(None, documents):
                if self._runtime and document["kind"] == "Pod":
                    document["spec"].setdefault("runtimeClassName", self._runtime)
                stored.append(self.api.apply(document, self.namespace))
        return stored

    def get(self, kind, name):
        return self.api.get(kind, name, self.namespace)

    def items(self, kind, labels="", fields=""):
        return self.api.items(kind, self.namespace, labels=labels, fields=fields)

    def delete(self, kind, *names, wait=True):
        for name in names:
            self.api.delete(kind, name, self.namespace)
        if wait:
            self.wait_for(
                lambda: not any(each["metadata"]["name"] in names for each in self.items(kind)),
                f"{kind} {', '.join(names)} to go",
            )

    def clear(self):
        """Deletes every workload and claim here, and waits until the nodes have let go of them."""
        for kind in _WORKLOAD_KINDS:
            self.api.delete(kind, namespace=self.namespace)

        def none_left(kind, grace=None):
            self.api.delete(kind, namespace=self.namespace, grace=grace)
            return not self.items(kind)

        self.wait_for(lambda: none_left("Pod", grace=1), "the pods to go", timeout=180)
        self.wait_for(lambda: none_left("ResourceClaim"), "the claims to go")
        prepared = [node.path("/var/lib/kubelet/dra_manager_state") for node in self.sandbox.nodes]
        self.wait_for(
            lambda: not any(each.exists() and self.namespace in each.read_text() for each in prepared),
            "the kubelet to unprepare the claims",
        )

    def run(self, *command, check=True, timeout=120, **options):
        """Runs a command on the node, and returns the CompletedProcess. `input` is its stdin."""
        done = self.sandbox.run(command, timeout=timeout, **options)
        assert not check or done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *args, **options):
        return self.run("kubectl", f"--namespace={self.namespace}", *args, **options)

    def exec(self, pod, command, *, container=None, **options):
        """Runs a command in a pod; a string runs in its shell."""
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        chosen = [f"--container={container}"] if container else []
        return self.kubectl("exec", "--quiet", pod, *chosen, "--", *argv, **options)

    def logs(self, pod, container="", previous=False):
        query = f"container={container}&previous={str(previous).lower()}"
        return self.api.request("GET", f"/api/v1/namespaces/{self.namespace}/pods/{pod}/log?{query}")

    def events(self, name=None):
        """Lines of "Reason: message" about the object called `name`, or about everything here."""
        found = self.items("Event", fields=f"involvedObject.name={name}" if name else "")
        lines = []
        for event in sorted(found, key=lambda event: int(event["metadata"]["resourceVersion"])):
            line = f"{event['reason']}: {event.get('message', '')}"
            lines.append(line if name else f"{event['involvedObject']['name']} {line}")
        return lines

    def phases(self):
        return {each["metadata"]["name"]: each["status"]["phase"] for each in self.items("Pod")}

    def wait_for(self, condition, what, timeout=90):
        """Returns the first true result of `condition()`. An ApiError or OSError counts as "not yet"."""
        __tracebackhide__ = True
        deadline, pause = time.monotonic() + timeout, 0.05
        while True:
            try:
                if last := condition():
                    return last
            except (ApiError, OSError) as error:
                last = error
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"Waited {timeout} s for {what}. Last saw: {last!r}\n\n{self.describe()}"
                )
            time.sleep(pause)
            pause = min(pause * 1.3, 0.3)

    def wait_for_phase(self, *pods, phase="Running", timeout=90):
        """Fails at once if a pod ends in another phase."""
        __tracebackhide__ = True

        def reached():
            phases = self.phases()
            ended = {
                name: phases[name] for name in pods if phases.get(name) in {"Succeeded", "Failed"} - {phase}
            }
            assert not ended, f"Expected {phase}, but {ended}\n\n{self.describe()}"
            return all(phases.get(name) == phase for name in pods)

        self.wait_for(reached, f"{', '.join(pods)} to be {phase}", timeout)

    def wait_for_log(self, pod, text, container="", timeout=90):
        """Returns the whole log."""
        __tracebackhide__ = True
        self.wait_for(lambda: text in self.logs(pod, container), f"{text!r} in the log of {pod}", timeout)
        return self.logs(pod, container)

    def wait_for_event(self, name, text, timeout=90):
        """Returns the first event that holds `text`."""
        __tracebackhide__ = True
        return self.wait_for(
            lambda: next((line for line in self.events(name) if text in line), None),
            f"an event with {text!r} on {name}",
            timeout,
        )

    def describe(self):
        """Pods, events and the ends of the logs, for a failure message."""
        try:
            sections = {
                "pods": "\n".join(map(_summary, self.items("Pod"))),
                "events": "\n".join(self.events()[-40:]),
            }
        except (ApiError, OSError) as error:
            sections = {"API server": str(error)}
        for name, pid in self.sandbox.pids().items():
            if not pid or family(name) in ("kubelet", "driver", "mps", "plugin", "controller"):
                sections[name if pid else f"{name} (not running)"] = self.sandbox.state.log_end(
                    name, lines=12
                )
        return "\n".join(f"--- {title}\n{text}" for title, text in sections.items())


def _summary(pod):
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    states = "".join(f" {each['name']}={each['state']}" for each in statuses)
    return f"{pod['metadata']['name']} {pod['status']['phase']}{states}"
