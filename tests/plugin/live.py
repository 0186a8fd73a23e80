"""A real `gpufrac plugin` on a simulated driver, with the test as its API server, kubelet and runtime.

    with Rig("h100=2") as rig, LiveNode(rig) as node:
        node.start_plugin()
        container = node.run_container(0, "4Gi")

It sees the plugin only from outside. Plugins are forked from a server that has done their imports.
"""

import ctypes
import itertools
import json
import multiprocessing
import os
import socket
import stat
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from dra_driver.kube import CLAIMS, NODES, SLICES, ApiError
from dra_driver.names import DRIVER
from gpufrac import cli
from kubelet_plugin.mps import supervisor
from kubelet_plugin.rpc import dra_pb2
from sandbox import linux
from tests.cluster.kubelet import Kubelet
from tests.controller.fake_api import FakeApi
from tests.plugin.builders import claim_json, share
from tests.shared.api_server import ApiServer
from tests.simulator.rig import CACHE, wait_until

NODE = "node"
_NEW_MOUNT_NAMESPACE = 0x20000
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "kubelet_plugin.plugin", "kubelet_plugin.mps.supervisor"])


def _gpufrac(arguments, log, *, cgroup=None, private_dev=False, noexec=None):
    if cgroup:
        (cgroup / "cgroup.procs").write_text("0")
    if private_dev or noexec:
        assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    if private_dev:
        linux.mount("tmpfs", "/dev", "tmpfs")
        for name, minor in {"null": 3, "urandom": 9}.items():
            os.mknod(f"/dev/{name}", 0o666 | stat.S_IFCHR, os.makedev(1, minor))
    if noexec:
        subprocess.run(["mount", "-o", "bind,noexec", noexec, noexec], check=True)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    cli.main(arguments)


@contextmanager
def mps_daemon(root, control, layout):
    """Supervised from a thread, so that the test chooses its protocol."""
    stop = threading.Event()
    thread = threading.Thread(target=supervisor._run_daemon, args=(root, control, layout, stop))
    thread.start()
    try:
        wait_until(layout.is_ready)
        yield
    finally:
        stop.set()
        thread.join()


class _Stream(list):
    """The events of a watch, for as long as it is open."""

    def __init__(self, node, path, version):
        self._node, self._path, self._version = node, path, version

    def __iter__(self):
        while not self._node.closed:
            for kind, item in self._node.api.watch(self._path, self._version, lambda _: None):
                self._version = item["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    line = json.dumps({"type": kind, "object": item}).encode() + b"\n"
                    yield b"%x\r\n%s\r\n" % (len(line), line)


class RefusedError(Exception):
    pass


@dataclass
class Container:
    claim: dra_pb2.Claim
    cgroup: Path
    process: subprocess.Popen

    def stop(self):
        with self.process:
            self.process.kill()


class LiveNode:
    """A GPU is named by its index in the rig."""

    def __init__(self, rig):
        self.rig, self.api, self.closed = rig, FakeApi(), False
        self.names = [uuid.lower()[:12] for uuid in rig.uuids]
        self.cdi_dir, self.state_dir = rig.directory / "cdi", rig.directory / "state"
        # How many more requests for a claim get 429.
        self.throttled = 0
        self._numbers = itertools.count()
        self.api.put(NODES.path(name=NODE), {"metadata": {}})

    def __enter__(self):
        with ExitStack() as self._cleanup:
            server = self._cleanup.enter_context(ApiServer(self._answer))
            server.handle_error = lambda *_: None  # A plugin that is killed hangs up.
            self._cleanup.callback(self._end_watches)
            held = self._cleanup.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            held.bind(("127.0.0.1", 0))
            self._port = held.getsockname()[1]
            context = {"name": "it", "context": {"cluster": "it"}}
            clusters = [{"name": "it", "cluster": {"server": server.url}}]
            kubeconfig = {"clusters": clusters, "contexts": [context], "current-context": "it"}
            (self.rig.directory / "kubeconfig").write_text(json.dumps(kubeconfig))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        print(self.log()[-6000:])  # pytest shows it if the test has failed.

    def start_plugin(self, *arguments, **surroundings):
        """Returns once it has said something of every GPU, as if the kubelet had just wiped its slices."""
        for each in self._slices().values():
            self.api.put(SLICES.path(name=each["metadata"]["name"]), None)
        self.plugin = self.launch_plugin(*arguments, **surroundings)
        self.wait(lambda: len(self._slices()) == len(self.names) or "none" in self._slices())

    def launch_plugin(self, *arguments, **surroundings):
        options = {
            "node-name": NODE,
            "kubeconfig": self.rig.directory / "kubeconfig",
            "kubelet-dir": self.rig.directory / "k",
            # Shared, so that the hook is compiled once.
            "hook-dir": CACHE / f"hook-{os.environ.get('PYTEST_XDIST_WORKER', 'only')}",
            "cdi-dir": self.cdi_dir,
            "cgroup-backend": "misc",
            "status-address": "127.0.0.1",
            "status-port": self._port,
        }
        words = [f"--{name}={value}" for name, value in options.items()]
        return self._start("plugin", *words, *arguments, **surroundings)

    def stop_plugin(self):
        _kill(self.plugin)

    def start_mps(self, cgroup=None):
        supervisor = self._start("mps", cgroup=cgroup)
        wait_until((self.state_dir / "mps/supervisor.sock").exists)
        return supervisor

    def wait(self, condition):
        """Fails at once if the plugin exits."""

        def met():
            assert self.plugin.is_alive(), "the plugin exited"
            return condition()

        return wait_until(met, 60)

    def log(self):
        return (self.rig.directory / "log.txt").read_text()

    def offered(self):
        """The device of each GPU that takes new shares, by index."""
        devices = {name: each["spec"].get("devices") for name, each in self._slices().items()}
        found = enumerate(map(devices.get, self.names))
        return {index: each[0] for index, each in found if each and "taints" not in each[0]}

    def withheld(self):
        """(reason, message) for each empty slice, by its GPU's index, or by its name if that has none."""
        notes = {name: each["metadata"].get("annotations") for name, each in self._slices().items()}
        return {
            self.names.index(name) if name in self.names else name: (
                note[f"{DRIVER}/withheld-reason"],
                note[f"{DRIVER}/withheld-message"],
            )
            for name, note in notes.items()
            if note
        }

    def reasons(self):
        return {gpu: reason for gpu, (reason, _) in self.withheld().items()}

    def events(self, reason):
        return [each["message"] for each in self.api.items("/events") if each["reason"] == reason]

    def get(self, route):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self._port}{route}") as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read().decode()

    def samples(self, metric):
        """Those that are not zero."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [each for family in families if family.name == metric for each in family.samples if each.value]

    def driver_spec(self):
        return json.loads((self.cdi_dir / f"{DRIVER}-driver.json").read_text())

    def claim_spec(self, claim):
        return json.loads((self.cdi_dir / f"{DRIVER}-claim-{claim.uid}.json").read_text())

    def allocate(self, *results, **options):
        uid = f"claim-{next(self._numbers)}"
        self.api.put(CLAIMS.path("team", uid), claim_json(*results, uid=uid, **options))
        return dra_pb2.Claim(namespace="team", name=uid, uid=uid)

    def prepare(self, claim):
        (answer,) = Kubelet(self).prepare(claim)
        if answer.error:
            raise RefusedError(answer.error)
        return claim

    def unprepare(self, claim):
        (answer,) = Kubelet(self).unprepare(claim)
        assert not answer.error

    def start_container(self, claim, parent=None):
        """A process in a new cgroup, once the claim's hooks have let it start."""
        cgroup, process = self.rig.cgroup(parent), self.rig.start("sleep", "600")
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        container = Container(claim, cgroup, process)
        for device in self.claim_spec(claim)["devices"]:
            for hook in device["containerEdits"]["hooks"]:
                state = json.dumps({"id": cgroup.name, "pid": process.pid})
                done = self.rig.run(hook["path"], *hook["args"][1:], input=state)
                if done.returncode:
                    container.stop()
                    raise RefusedError(done.stderr)
        return container

    def run_container(self, gpu, memory, **options):
        return self.start_container(self.prepare(self.allocate(share(memory, self.names[gpu]), **options)))

    def path(self, inside):
        """As a sandbox's, for `Kubelet`."""
        return self.rig.directory / "k" / Path(inside).relative_to("/var/lib/kubelet")

    def _start(self, command, *arguments, **surroundings):
        line = [command, f"--driver-root={self.rig.root}", f"--state-dir={self.state_dir}", *arguments]
        log = self.rig.directory / "log.txt"
        log.touch()
        process = _FORKS.Process(target=_gpufrac, args=(line, log), kwargs=surroundings)
        process.start()
        self._cleanup.callback(_kill, process)
        return process

    def _slices(self):
        return {
            each["spec"]["pool"]["name"].partition("/")[2]: each for each in self.api.items(SLICES.path())
        }

    def _end_watches(self):
        self.closed = True
        self.api.put(NODES.path(name=NODE), None)

    def _answer(self, request):
        path, query = request.route, request.query
        body = json.loads(request.body) if request.body else None
        try:
            if request.command == "POST":
                return 201, self.api.create(path, body, **query)
            if request.command == "PUT":
                return 200, self.api.replace(path, body)
        except ApiError as error:
            return error.status, {"message": str(error)}
        if request.command == "DELETE" and path in self.api.objects:
            return 200, self.api.put(path, None)
        if self.throttled and "resourceclaims/" in path:
            self.throttled -= 1
            return 429, {"message": "too many requests"}
        if request.command == "PATCH":
            return 200, {}
        if "watch" in query:
            return 200, _Stream(self, path, query["resourceVersion"]), ("Transfer-Encoding", "chunked")
        if "limit" in query:
            return 200, self.api.pages(path)[0]
        found = self.api.find(path)
        return (200, found) if found else (404, {"message": "not found"})


def _kill(process):
    process.kill()
    process.join()
