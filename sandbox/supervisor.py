"""Runs inside a sandbox and starts, stops and reconfigures its components, in an order that works."""

import contextlib
import dataclasses
import shutil
import subprocess
import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from dra_driver.errors import GpufracError
from sandbox import components, configuration, deployment, nvidia, readiness, workload
from sandbox.api import Api, ApiError
from sandbox.control import Progress
from sandbox.hosts import FurtherHost, Host
from sandbox.machine import Machine
from sandbox.network import Network
from sandbox.nvidia.root import PROGRAM_DIRECTORY
from sandbox.processes import Processes
from sandbox.settings import CONFIG, DRIVER_ROOT, Node, Settings
from sandbox.state import State

# These do not wait for another caller's start, which would make a freeze or a cut last longer than meant.
_AT_ONCE = ("status", "freeze", "thaw", "disconnect", "reconnect")


class Supervisor:
    def __init__(self, state: State, machine: Machine) -> None:
        self._state, self._machine = state, machine
        self._processes = Processes(state)
        self._one_at_a_time = threading.Lock()
        self._cluster: _Cluster | None = None

    def handle(self, request: dict[str, Any], progress: Progress) -> Any:
        action = request.pop("action")
        if self._cluster and action in _AT_ONCE:
            return self._cluster.handle(action, request, progress)
        with self._one_at_a_time:
            self._processes.forget_exited()
            if action == "boot":
                self._cluster = _Cluster(self._state, self._machine, self._processes, **request)
                return self._cluster.boot(progress)
            if self._cluster is None:
                raise GpufracError(
                    f"The sandbox in {self._state.path} has not started. Run `gpufrac sandbox up`."
                )
            return self._cluster.handle(action, request, progress)


class _Cluster:
    def __init__(
        self,
        state: State,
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
        self._nodes = self._settings.node_by_name.values()
        self._plan = self._plan_for(self._settings)
        configuration.write_all(commands, cni, workload.IMAGE, self._settings)
        # Before anything runs, since a new node starts with a copy of the first one's mounts.
        self._hosts = {
            node.name: FurtherHost(node.name, machine, state) if node.index else Host(machine)
            for node in self._nodes
        }
        self._network = Network(self._settings, self._busybox)
        self._api = Api(CONFIG)
        self._endpoints = deployment.Endpoints(self._api, self._settings.controllers, processes.pid)

    def handle(self, action: str, request: dict[str, Any], progress: Progress) -> Any:
        if action == "status":
            return {
                "settings": dataclasses.asdict(self._settings),
                "pids": {name: self._processes.pid(name) for name in self._plan},
                "frozen": [name for name in self._plan if self._processes.is_frozen(name)],
                "disconnected": sorted(self._network.disconnected),
            }
        if action == "reconfigure":
            return self._reconfigure(dataclasses.replace(self._settings, **request["changes"]), progress)
        target = request["target"]
        if action in ("disconnect", "reconnect"):
            for client in components.select_clients(target, self._settings):
                (self._network.disconnect if action == "disconnect" else self._network.reconnect)(client)
            return None
        names = components.select(target, list(self._plan))
        if action in ("freeze", "thaw"):
            for name in names:
                (self._processes.freeze if action == "freeze" else self._processes.thaw)(name)
        if action in ("stop", "restart"):
            self._stop(names)
            for name, host in self._hosts.items():
                if target in ("node", name):
                    host.power_off()
        if action in ("start", "restart"):
            stopped = [name for name in names if not self._processes.pid(name)]
            self._start(stopped, progress, wait=request.get("wait", True))
        return None

    def boot(self, progress: Progress) -> None:
        progress("Starting etcd, the API server, containerd and the simulated NVIDIA driver")
        self._network.build(self._machine, self._hosts)
        self._launch(_among(self._plan, "etcd", "apiserver", "containerd"))
        with ThreadPoolExecutor(2 * len(self._nodes)) as pool:
            side_jobs = [pool.submit(self._import_workload, node) for node in self._nodes]
            side_jobs += [pool.submit(self._start_gpus, node, self._plan) for node in self._nodes]
            for job in side_jobs:
                job.result()
        self._await_apiserver()
        for node in self._nodes:
            # The plugin's slices are owned by the Node, which it then need not wait for.
            self._api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}})
        progress("Starting the scheduler, the controller manager and the kubelet")
        self._launch(_among(self._plan, "kubelet", "controller-manager", "scheduler"))
        if not self._settings.bare:
            progress("Starting gpufrac")
            deployment.apply_manifests(self._api)
            for name in (ours := _among(self._plan, "plugin", "controller")):
                server = self._settings.api_addresses[components.node_of(name) or name]
                deployment.issue_kubeconfig(self._api, name, f"gpufrac-{components.family(name)}", server)
            self._launch(ours)
            if self._settings.prometheus:
                configuration.write_prometheus(self._settings)
                self._launch(["prometheus"])
            threading.Thread(target=self._endpoints.follow, daemon=True).start()
        self._processes.wait(
            "controller-manager",
            "create accounts",
            lambda: self._api.get("ServiceAccount", "default", "default"),
        )
        self._await_ready(self._plan, {}, progress)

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

    def _start(self, names: Collection[str], progress: Progress, *, wait: bool = True) -> None:
        if not names:
            return
        progress(f"Starting {', '.join(names)}")
        self._launch(_among(names, "etcd", "apiserver", "containerd"))
        for node in self._nodes:
            self._start_gpus(node, names)
        if "apiserver" in names and self._are_running("etcd"):
            self._await_apiserver()
        kubelets = _among(names, "kubelet")
        self._launch([name for name in names if name not in kubelets and not self._processes.pid(name)])
        doomed = {
            node.name: self._start_kubelet(node) for node in self._nodes if node.own("kubelet") in names
        }
        if wait:
            self._await_ready(names, doomed, progress)

    def _start_kubelet(self, node: Node) -> frozenset[str]:
        """Returns the node's slices, which a kubelet wipes as it starts."""
        doomed: frozenset[str] = frozenset()
        if self._reaches_api(node.name):
            if self._are_running(node.own("plugin"), node.own("driver")):
                # Otherwise the kubelet's first prepare of each pod fails.
                awaits_kubelet = partial(readiness.plugin_awaits_kubelet, self._hosts[node.name].root)
                self._processes.wait(node.own("plugin"), "open its socket", awaits_kubelet)
            with contextlib.suppress(OSError, ApiError):
                doomed = readiness.slice_uids(self._api, node.name)
        self._launch([node.own("kubelet")])
        return doomed

    def _launch(self, names: Collection[str]) -> None:
        for name in names:
            node = components.node_of(name)
            self._processes.start(name, self._plan[name], self._hosts[node] if node else None)

    def _are_running(self, *names: str) -> bool:
        return all(self._processes.pid(name) and not self._processes.is_frozen(name) for name in names)

    def _reaches_api(self, client: str) -> bool:
        return self._are_running("etcd", "apiserver") and client not in self._network.disconnected

    def _start_gpus(self, node: Node, names: Collection[str]) -> None:
        root, driver, mps = self._hosts[node.name].root, node.own("driver"), node.own("mps")
        if driver in names:
            driver_root = root / DRIVER_ROOT.relative_to("/")
            if not driver_root.exists():
                spec = nvidia.DriverSpec(
                    gpus=nvidia.parse_gpus(node.gpus, node.index),
                    version=node.driver,
                    backend=self._settings.memory_backend,
                    enforce=self._settings.enforce,
                )
                driver_root.mkdir(parents=True)
                nvidia.install(driver_root, spec, self._cache)
                for name, program in self._toolkit.items():
                    shutil.copyfile(program, driver_root / PROGRAM_DIRECTORY / name)
            self._launch([driver])
            self._processes.wait(driver, "become ready", lambda: nvidia.is_ready(driver_root))
        if mps in names:
            self._launch([mps])
            if self._are_running(driver):
                self._processes.wait(mps, "become ready", partial(readiness.mps, root))

    def _import_workload(self, node: Node) -> None:
        archive = workload.build_image(self._cache, self._busybox)
        self._await_containerd(node)
        address = self._hosts[node.name].root / readiness.CONTAINERD_SOCKET
        command = ["ctr", f"--address={address}", "--namespace=k8s.io", "images", "import", str(archive)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            refusal = f"refused the workload image: {done.stderr.strip()}"
            raise self._processes.failure(node.own("containerd"), refusal)

    def _await_containerd(self, node: Node) -> None:
        is_open = partial(readiness.containerd, self._hosts[node.name].root)
        self._processes.wait(node.own("containerd"), "open its socket", is_open)

    def _await_apiserver(self) -> None:
        self._processes.wait("apiserver", "become ready", lambda: self._api.request("GET", "/readyz"))

    def _await_ready(
        self, names: Collection[str], doomed: Mapping[str, frozenset[str]], progress: Progress
    ) -> None:
        """Waits for as much as the running components make possible."""
        wait = self._processes.wait
        for node in self._nodes:
            if node.own("containerd") in names:
                self._await_containerd(node)
        if "prometheus" in names:
            wait("prometheus", "become ready", readiness.prometheus)
        if "scheduler" in names and self._reaches_api("scheduler"):
            wait("scheduler", "become ready", readiness.scheduler)
        connected = [node for node in self._nodes if self._reaches_api(node.name)]
        for node in connected:
            if node.own("kubelet") in names and self._are_running(
                node.own("containerd"), "controller-manager"
            ):
                self._await_kubelet(node, containerd_restarted=node.own("containerd") in names)
        for name in filter(self._reaches_api, self._settings.controllers):
            if name in names or ("apiserver" in names and self._are_running(name)):
                wait(name, "become ready", partial(self._endpoints.include, name))
        publishing = [
            node
            for node in connected
            if (node.own("plugin") in names or node.own("kubelet") in names)
            and self._are_running(*map(node.own, ("plugin", "kubelet", "containerd", "driver")))
        ]
        if publishing:
            progress("Waiting for the plugin to publish the GPUs")
        for node in publishing:
            self._await_slices(node, doomed.get(node.name, frozenset()))

    def _await_kubelet(self, node: Node, containerd_restarted: bool) -> None:
        wait, root = partial(self._processes.wait, node.own("kubelet")), self._hosts[node.name].root
        wait(
            "make the node ready",
            lambda: readiness.kubelet(node.address) and readiness.node(self._api, node.name),
        )
        wait("take up its pods", lambda: readiness.pods(self._api, containerd_restarted, node, root))

    def _await_slices(self, node: Node, doomed: frozenset[str]) -> None:
        wait = partial(self._processes.wait, node.own("plugin"))
        wait("become ready", partial(readiness.plugin, node.address))
        gpus = nvidia.parse_gpus(node.gpus)
        usable = sum(gpu.model.mig != "on" and not gpu.model.unified_memory for gpu in gpus)
        wait("publish its ResourceSlices", readiness.Slices(self._api, usable, doomed, node.name))


def _among(names: Iterable[str], *families: str) -> list[str]:
    return [name for name in names if components.family(name) in families]
