"""Runs inside a sandbox and starts, stops and reconfigures its components, in an order that works."""

import contextlib
import dataclasses
import shutil
import subprocess
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from dra_driver.errors import GpufracError
from sandbox import components, configuration, deployment, nvidia, readiness, workload
from sandbox.api import Api, ApiError
from sandbox.control import Progress
from sandbox.machine import Machine
from sandbox.nvidia.root import PROGRAM_DIRECTORY
from sandbox.processes import Processes
from sandbox.settings import CONFIG, DRIVER_ROOT, NODE_NAME, Settings
from sandbox.state import State


class Supervisor:
    def __init__(self, state: State, machine: Machine) -> None:
        self._state, self._machine = state, machine
        self._processes = Processes(state)
        self._one_at_a_time = threading.Lock()
        self._cluster: _Cluster | None = None

    def handle(self, request: dict[str, Any], progress: Progress) -> Any:
        action = request.pop("action")
        with self._one_at_a_time:
            self._processes.forget_exited()
            if action == "boot":
                self._cluster = _Cluster(self._machine, self._processes, **request)
                return self._cluster.boot(progress)
            if self._cluster is None:
                raise GpufracError(
                    f"The sandbox in {self._state.path} has not started. Run `gpufrac sandbox up`."
                )
            return self._cluster.handle(action, request, progress)


class _Cluster:
    def __init__(
        self,
        machine: Machine,
        processes: Processes,
        *,
        settings: dict[str, Any],
        commands: dict[str, str],
        toolkit: dict[str, str],
        cni: str,
        busybox: str,
        cache: str,
        telemetry: dict[str, str],
    ) -> None:
        self._machine, self._processes = machine, processes
        self._busybox, self._cache, self._telemetry = Path(busybox), Path(cache), telemetry
        self._settings, self._toolkit = Settings(**settings), toolkit
        self._gpus = nvidia.parse_gpus(self._settings.gpus)
        self._plan = self._plan_for(self._settings)
        configuration.write_all(commands, cni, workload.IMAGE, self._settings.cgroup_driver)
        self._api = Api(CONFIG)
        self._endpoints = deployment.Endpoints(self._api, self._settings.controllers, processes.pid)

    def handle(self, action: str, request: dict[str, Any], progress: Progress) -> Any:
        if action == "status":
            pids = {name: self._processes.pid(name) for name in self._plan}
            return {"settings": dataclasses.asdict(self._settings), "pids": pids}
        if action == "reconfigure":
            return self._reconfigure(dataclasses.replace(self._settings, **request["changes"]), progress)
        names = components.select(request["target"], list(self._plan))
        if action in ("stop", "restart"):
            self._stop(names)
            if request["target"] == "node":
                self._machine.power_off()
        if action in ("start", "restart"):
            self._start([name for name in names if not self._processes.pid(name)], progress)
        return None

    def boot(self, progress: Progress) -> None:
        progress("Starting etcd, the API server, containerd and the simulated NVIDIA driver")
        self._machine.connect(self._busybox, self._settings.controllers.values())
        self._launch(["etcd", "apiserver", "containerd"])
        with ThreadPoolExecutor() as pool:
            side_jobs = [pool.submit(self._import_workload), pool.submit(self._start_gpus, self._plan)]
            for job in side_jobs:
                job.result()
        self._await_apiserver()
        # The plugin's slices are owned by the Node, which it then need not wait for.
        self._api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}})
        progress("Starting the scheduler, the controller manager and the kubelet")
        self._launch(["kubelet", "controller-manager", "scheduler"])
        if not self._settings.bare:
            progress("Starting gpufrac")
            deployment.apply_manifests(self._api)
            deployment.issue_kubeconfig(self._api, "plugin", "gpufrac-plugin")
            for name in self._settings.controllers:
                deployment.issue_kubeconfig(self._api, name, "gpufrac-controller")
            self._launch(["plugin", *self._settings.controllers])
            if self._settings.prometheus:
                configuration.write_prometheus(self._settings.controllers.values())
                self._launch(["prometheus"])
            threading.Thread(target=self._endpoints.follow, daemon=True).start()
        self._processes.wait(
            "controller-manager",
            "create accounts",
            lambda: self._api.get("ServiceAccount", "default", "default"),
        )
        self._await_ready(self._plan, frozenset(), progress)

    def _plan_for(self, settings: Settings) -> dict[str, components.Component]:
        return components.plan(settings, nvidia.kernel_command(DRIVER_ROOT), self._telemetry)

    def _reconfigure(self, settings: Settings, progress: Progress) -> None:
        plan = self._plan_for(settings)
        changed = [name for name in plan if plan[name] != self._plan[name] and self._processes.pid(name)]
        self._settings, self._plan = settings, plan
        self._stop(changed)
        self._start(changed, progress)

    def _stop(self, names: Collection[str]) -> None:
        for name in reversed(list(names)):
            self._processes.kill(name)
        if self._settings.controllers:
            self._endpoints.update()

    def _start(self, names: Collection[str], progress: Progress) -> None:
        if not names:
            return
        progress(f"Starting {', '.join(names)}")
        self._launch([name for name in names if name in ("etcd", "apiserver", "containerd")])
        self._start_gpus(names)
        if "apiserver" in names and self._are_running("etcd"):
            self._await_apiserver()
        self._launch([name for name in names if name != "kubelet" and not self._are_running(name)])
        doomed: frozenset[str] = frozenset()
        if "kubelet" in names:
            if self._are_running("plugin", "driver", "etcd", "apiserver"):
                # Otherwise the kubelet's first prepare of each pod fails.
                self._processes.wait("plugin", "open its socket", readiness.plugin_awaits_kubelet)
            with contextlib.suppress(OSError, ApiError):
                doomed = readiness.slice_uids(self._api)  # A kubelet wipes its node's slices as it starts.
            self._launch(["kubelet"])
        self._await_ready(names, doomed, progress)

    def _launch(self, names: Collection[str]) -> None:
        for name in names:
            self._processes.start(name, self._plan[name])

    def _are_running(self, *names: str) -> bool:
        return all(map(self._processes.pid, names))

    def _start_gpus(self, names: Collection[str]) -> None:
        if "driver" in names:
            if not DRIVER_ROOT.exists():
                spec = nvidia.DriverSpec(
                    gpus=self._gpus,
                    version=self._settings.driver,
                    backend=self._settings.memory_backend,
                    enforce=self._settings.enforce,
                )
                DRIVER_ROOT.mkdir(parents=True)
                nvidia.install(DRIVER_ROOT, spec, self._cache)
                for name, program in self._toolkit.items():
                    shutil.copyfile(program, DRIVER_ROOT / PROGRAM_DIRECTORY / name)
            self._launch(["driver"])
            self._processes.wait("driver", "become ready", lambda: nvidia.is_ready(DRIVER_ROOT))
        if "mps" in names:
            self._launch(["mps"])
            if self._are_running("driver"):
                self._processes.wait("mps", "become ready", readiness.mps)

    def _import_workload(self) -> None:
        archive = workload.build_image(self._cache, self._busybox)
        self._processes.wait("containerd", "open its socket", readiness.containerd)
        command = ["ctr", "--namespace=k8s.io", "images", "import", str(archive)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise self._processes.failure("containerd", f"refused the workload image: {done.stderr.strip()}")

    def _await_apiserver(self) -> None:
        self._processes.wait("apiserver", "become ready", lambda: self._api.request("GET", "/readyz"))

    def _await_ready(self, names: Collection[str], doomed: frozenset[str], progress: Progress) -> None:
        """Waits for as much as the running components make possible."""
        wait = self._processes.wait
        if "containerd" in names:
            wait("containerd", "open its socket", readiness.containerd)
        if "prometheus" in names:
            wait("prometheus", "become ready", readiness.prometheus)
        if not self._are_running("etcd", "apiserver"):
            return
        if "scheduler" in names:
            wait("scheduler", "become ready", readiness.scheduler)
        if "kubelet" in names and self._are_running("containerd", "controller-manager"):
            wait("kubelet", "make the node ready", lambda: readiness.kubelet() and readiness.node(self._api))
            wait("kubelet", "take up its pods", lambda: readiness.pods(self._api, "containerd" in names))
        for name in self._settings.controllers:
            if name in names or ("apiserver" in names and self._are_running(name)):
                wait(name, "become ready", partial(self._endpoints.include, name))
        if {"plugin", "kubelet"} & set(names) and self._are_running(
            "plugin", "kubelet", "containerd", "driver"
        ):
            progress("Waiting for the plugin to publish the GPUs")
            wait("plugin", "become ready", readiness.plugin)
            usable = sum(gpu.model.mig != "on" and not gpu.model.unified_memory for gpu in self._gpus)
            wait("plugin", "publish its ResourceSlices", readiness.Slices(self._api, usable, doomed))
