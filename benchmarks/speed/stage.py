"""The sandbox as the benchmarks use it: claims allocated by hand, the plugin's socket, and its processes."""

import itertools
import os
import uuid
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.connection import SandboxKube
from benchmarks.fleet import in_parallel
from benchmarks.speed.figures import milliseconds
from benchmarks.speed.plugin_socket import PluginSocket
from dra_driver.devices import PublishedGpu, read_slice
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, SLICES, Json
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER, Mode
from kubelet_plugin.rpc import dra_pb2
from sandbox.client import Sandbox
from sandbox.workload import IMAGE

NAMESPACE = "default"
TEMPLATE = "small"


def claim_spec(device_class: str) -> Json:
    exactly = {"deviceClassName": device_class, "capacity": {"requests": {"memory": "1Gi"}}}
    return {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}


def allocation(
    gpu: PublishedGpu, mode: Mode, memory: str, request: str = "gpu", driver: str = DRIVER
) -> Json:
    parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, "computeMode": mode}
    result = {"request": request, "driver": driver, "pool": gpu.pool, "device": gpu.name}
    result |= {"shareID": str(uuid.uuid4())}
    devices = {
        "results": [result | {"consumedCapacity": {"memory": memory, "shares": "1"}}],
        "config": [{"source": "FromClass", "opaque": {"driver": driver, "parameters": parameters}}],
    }
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [gpu.node]}]}
    return {"devices": devices, "nodeSelector": {"nodeSelectorTerms": [on_node]}}


def pod(
    name: str, *, claims: bool = False, annotations: Json | None = None, template: str = TEMPLATE, **spec: Any
) -> Json:
    container: Json = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never"}
    if claims:
        container["resources"] = {"claims": [{"name": "gpu"}]}
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": template}]
    defaults = {"terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False}
    return {
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"containers": [container], **defaults, **spec},
    }


class Stage:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.kube = SandboxKube(sandbox)
        self.gpus = self.published()
        self._numbers = itertools.count()
        spec = {"spec": claim_spec(CLASS_OF_MODE[Mode.TIME_SLICING])}
        self.kube.create(CLAIM_TEMPLATES.path(NAMESPACE), {"metadata": {"name": TEMPLATE}, "spec": spec})
        self.connect()

    def published(self) -> list[PublishedGpu]:
        return sorted(filter(None, map(read_slice, self.kube.items(SLICES.path()))), key=lambda gpu: gpu.pool)

    def name(self, stem: str) -> str:
        return f"{stem}-{next(self._numbers)}"

    def connect(self) -> None:
        """Again after each start of the plugin, which then has a new socket."""
        (path,) = self.sandbox.path(f"/var/lib/kubelet/plugins/{DRIVER}").glob("dra-*.sock")
        self.plugin = PluginSocket(DRIVER, path)

    def unallocated(
        self, gpu: PublishedGpu, mode: Mode = Mode.TIME_SLICING, driver: str = DRIVER, **metadata: object
    ) -> Json:
        """A stored claim, with the status that a scheduler would be about to write."""
        body = {"metadata": {"name": self.name("claim"), **metadata}, "spec": claim_spec(CLASS_OF_MODE[mode])}
        claim = self.kube.create(CLAIMS.path(NAMESPACE), body)
        return claim | {"status": {"allocation": allocation(gpu, mode, "100Mi", driver=driver)}}

    def commit(self, claim: Json) -> dra_pb2.Claim:
        name = claim["metadata"]["name"]
        self.kube.replace(CLAIMS.path(NAMESPACE, name, "status"), claim)
        return dra_pb2.Claim(namespace=NAMESPACE, name=name, uid=claim["metadata"]["uid"])

    def allocate(self, gpus: Iterable[PublishedGpu], mode: Mode = Mode.TIME_SLICING) -> list[dra_pb2.Claim]:
        claims: list[dra_pb2.Claim] = []
        in_parallel(lambda gpu: claims.append(self.commit(self.unallocated(gpu, mode))), gpus)
        return claims

    def prepare(self, *claims: dra_pb2.Claim) -> None:
        self.plugin.prepare(*claims)

    def unprepare(self, *claims: dra_pb2.Claim) -> None:
        self.plugin.unprepare(*claims)

    def delete_claims(self) -> None:
        names = [claim["metadata"]["name"] for claim in self.kube.items(CLAIMS.path(NAMESPACE))]
        in_parallel(lambda name: self.kube.delete(CLAIMS.path(NAMESPACE, name)), names)

    def command_seconds(self, *arguments: str) -> float:
        """How long `gpufrac` takes with these arguments."""
        return milliseconds(lambda: self.sandbox.run(["gpufrac", *arguments], check=True)) / 1000

    def resident_mib(self, component: str, *, peak: bool = False) -> float:
        status = self._proc(component, "status")
        return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024

    def cpu_seconds(self, component: str) -> float:
        """With that of the programs that it ran."""
        fields = self._proc(component, "stat").rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def cpu_profile(self) -> Counter[str]:
        """Milliseconds that each component has used. "other" is the rest: runc, hooks and the benchmark."""
        running = [name for name, pid in self.sandbox.pids().items() if pid]
        used = Counter({name: round(self.cpu_seconds(name) * 1000) for name in running})
        user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
        used["other"] = (
            sum((user, nice, system, *interrupts)) * 1000 // os.sysconf("SC_CLK_TCK") - used.total()
        )
        return used

    def _proc(self, component: str, name: str) -> str:
        return self.sandbox.path(f"/proc/{self.sandbox.pids()[component]}/{name}").read_text()
