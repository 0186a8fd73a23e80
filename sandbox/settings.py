"""What a sandbox is made of, and the fixed names and addresses inside every one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dra_driver.errors import GpufracError
from dra_driver.names import DEFAULT_NAMESPACE

NODE_NAMES = tuple(f"node-{letter}" for letter in "abcdefgh")
# The first node, which also runs the control plane and the controller.
NODE_NAME = NODE_NAMES[0]
NAMESPACE = DEFAULT_NAMESPACE
# Also the first Service address, so that pods reach the API server without kube-proxy.
NODE_ADDRESS = "198.18.0.1"
SERVICE_RANGE = "198.18.0.0/24"
POD_RANGE = "198.19.0.0/16"
PLUGIN_PORT = 9410
CONTROLLER_PORT = 9411
WEBHOOK_PORT = 9443
PROMETHEUS_ADDRESS = "127.0.0.1:9090"
MAX_CONTROLLER_REPLICAS = 8
OCI_RUNTIMES = ("runc", "crun")

DRIVER_ROOT = Path("/run/nvidia/driver")
# Keys and configuration: a short path that is the same whatever the state directory is called.
CONFIG = Path("/var/lib/sandbox")

STATE_VARIABLE = "GPUFRAC_SANDBOX_STATE"

DEFAULT_GATES = {
    "DRAConsumableCapacity": True,
    "DRADeviceTaints": True,
    "DRAExtendedResource": True,
    "ResourceHealthStatus": True,
}


@dataclass(frozen=True)
class Node:
    index: int
    gpus: str
    driver: int
    is_only: bool

    @property
    def name(self) -> str:
        return NODE_NAMES[self.index]

    @property
    def address(self) -> str:
        return f"198.18.2.{1 + self.index}" if self.index else NODE_ADDRESS

    @property
    def pod_range(self) -> str:
        """An eighth of POD_RANGE."""
        return f"198.19.{32 * self.index}.0/19"

    def own(self, name: str) -> str:
        """The name of this node's component, or file, of a kind that every node has."""
        return name if self.is_only else f"{name}@{self.name}"


@dataclass(frozen=True)
class Settings:
    gpus: str = "h100=6,l40s=2"
    driver: int = 615
    memory_backend: Literal["misc", "dmem"] = "misc"
    enforce: bool = True
    bare: bool = False
    from_chart: bool = False
    """Run gpufrac as pods, from its image and chart, in an otherwise bare sandbox."""
    time_sliced_burst: bool = True
    controller_replicas: int = 1
    kubernetes_bin: str | None = None
    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    """Changes to DEFAULT_GATES."""
    args: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Extra arguments, by component."""
    env: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Extra environment, by component."""
    toolkit_bin: str | None = None
    """A folder with NVIDIA's own nvidia-ctk and nvidia-cdi-hook, which replace the simulated ones."""
    runtime_bin: str | None = None
    """A folder with another containerd, another OCI runtime (runc or crun), or both."""
    cgroup_driver: Literal["cgroupfs", "systemd"] = "cgroupfs"
    """Of the kubelet and the runtime. systemd is out of reach from a sandbox's own namespaces."""
    detect_backend: bool = False
    """Have the plugin look for the kernel's misc or dmem controller, which takes pure cgroup v2."""
    prometheus: bool = False
    """Run a Prometheus at PROMETHEUS_ADDRESS, which scrapes gpufrac and has all its rules."""
    nodes: int = 1
    node_gpus: Mapping[str, str] = field(default_factory=dict)
    """By node name, in place of `gpus`."""
    node_drivers: Mapping[str, int] = field(default_factory=dict)
    """By node name, in place of `driver`."""

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= len(NODE_NAMES):
            raise GpufracError(f"A sandbox has 1 to {len(NODE_NAMES)} nodes.")
        for name in (*self.node_gpus, *self.node_drivers):
            self.node(name)
        if not 0 <= self.controller_replicas <= MAX_CONTROLLER_REPLICAS:
            raise GpufracError(f"A sandbox runs 0 to {MAX_CONTROLLER_REPLICAS} controller replicas.")
        if self.prometheus and (self.bare or self.from_chart):
            raise GpufracError("The sandbox's Prometheus cannot be had with --bare or --from-chart.")

    @property
    def gates(self) -> dict[str, bool]:
        return {**DEFAULT_GATES, **self.feature_gates}

    @property
    def controllers(self) -> dict[str, str]:
        """The name and address of each controller replica."""
        replicas = 0 if self.bare else self.controller_replicas
        return {f"controller-{index}": f"198.18.1.{10 + index}" for index in range(replicas)}

    @property
    def node_by_name(self) -> dict[str, Node]:
        return {
            name: Node(
                index,
                self.node_gpus.get(name, self.gpus),
                self.node_drivers.get(name, self.driver),
                is_only=self.nodes == 1,
            )
            for index, name in enumerate(NODE_NAMES[: self.nodes])
        }

    def node(self, name: str) -> Node:
        if name not in (nodes := self.node_by_name):
            raise GpufracError(f"This sandbox has no {name}. Its nodes are: {', '.join(nodes)}.")
        return nodes[name]

    @property
    def api_addresses(self) -> dict[str, str]:
        """Each node and replica calls the API server at an address of its own, so that it can be cut off."""
        clients = (*self.node_by_name, *self.controllers)
        return {name: f"198.18.3.{1 + index}" for index, name in enumerate(clients)}


def parse_feature_gates(text: str) -> dict[str, bool]:
    gates = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, value = item.partition("=")
        if not name or value.lower() not in ("true", "false"):
            raise GpufracError(f"{item!r} is not a feature gate. Write Name=true or Name=false.")
        gates[name] = value.lower() == "true"
    return gates


def default_state() -> Path:
    return Path(os.environ.get(STATE_VARIABLE) or _xdg("XDG_STATE_HOME", ".local/state") / "gpufrac/sandbox")


def default_cache() -> Path:
    return _xdg("XDG_CACHE_HOME", ".cache") / "gpufrac"


def _xdg(variable: str, fallback: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return chosen if chosen.is_absolute() else Path.home() / fallback
