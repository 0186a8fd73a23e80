"""The command line and environment of each process in a sandbox, as a function of its settings."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dra_driver.errors import GpufracError
from sandbox.configuration import API_QPS, PROMETHEUS_CONFIG, containerd_config, kubeconfig
from sandbox.settings import (
    CONFIG,
    DRIVER_ROOT,
    NAMESPACE,
    NODE_ADDRESS,
    NODE_NAME,
    PROMETHEUS_ADDRESS,
    SERVICE_RANGE,
    Node,
    Settings,
)

ETCD_URL = "http://127.0.0.1:2379"
NODE = ("driver", "containerd", "mps", "plugin", "kubelet")
_OURS = ("controller", "mps", "plugin")
_GPUFRAC = (sys.executable, "-m", "gpufrac")
_PROMETHEUS = (
    "prometheus",
    f"--config.file={PROMETHEUS_CONFIG}",
    f"--storage.tsdb.path={CONFIG}/prometheus",
    f"--web.listen-address={PROMETHEUS_ADDRESS}",
    "--scrape.discovery-reload-interval=100ms",
)


@dataclass(frozen=True)
class Component:
    command: tuple[str, ...]
    environment: Mapping[str, str]


def plan(
    settings: Settings, driver_command: Sequence[str], telemetry: Mapping[str, str]
) -> dict[str, Component]:
    """Every component, in an order in which they can start one by one."""
    on_nodes = {node: _on_node(settings, node, driver_command) for node in settings.node_by_name.values()}

    def each_nodes(*kinds: str) -> dict[str, list[str]]:
        return {node.own(kind): own[kind] for kind in kinds for node, own in on_nodes.items() if kind in own}

    commands = {
        **_control_plane(settings),
        **each_nodes("containerd", "driver"),
        **_controllers(settings),
        **each_nodes("mps", "plugin", "kubelet"),
    }
    if settings.prometheus:
        commands["prometheus"] = list(_PROMETHEUS)
    for name in (*settings.args, *settings.env):
        if name != "controller" or not settings.controllers:
            select(name, [*commands], allow_node=False)
    components = {}
    for name, command in commands.items():
        environment = dict(telemetry) if family(name) in _OURS else {}
        for key in _names_for(name):
            command += settings.args.get(key, ())
            environment |= settings.env.get(key, {})
        components[name] = Component(tuple(command), environment)
    return components


def select(target: str, names: Sequence[str], *, allow_node: bool = True) -> list[str]:
    """The components among `names` that `target` stands for."""
    nodes = {name: ("node", node) for name in names if allow_node and (node := node_of(name))}
    if selected := [name for name in names if target in (*_names_for(name), *nodes.get(name, ()))]:
        return selected
    choices = sorted({*names, *map(family, names), *(each for pair in nodes.values() for each in pair)})
    raise GpufracError(f"This sandbox has no {target}. It has: {', '.join(choices)}.")


def select_clients(target: str, settings: Settings) -> list[str]:
    """The nodes or the controller replicas that `target` stands for."""
    clients = settings.api_addresses
    if selected := [name for name in clients if target in (name, name.rpartition("-")[0])]:
        return selected
    raise GpufracError(f"{target} is no node or controller replica. Choose from: {', '.join(clients)}.")


def family(name: str) -> str:
    """A component's name without its replica or its node."""
    stem, _, replica = name.rpartition("-")
    return stem if replica.isdigit() else name.partition("@")[0]


def node_of(name: str) -> str | None:
    """None for a component that only the cluster as a whole has."""
    kind, _, node = name.partition("@")
    return (node or NODE_NAME) if kind in NODE else None


def _names_for(name: str) -> list[str]:
    """From the widest to the narrowest."""
    node = node_of(name)
    return list(dict.fromkeys((family(name), f"{family(name)}@{node}" if node else name)))


def _gates(settings: Settings, **more: bool) -> str:
    pairs = (f"{name}={str(on).lower()}" for name, on in sorted({**more, **settings.gates}.items()))
    return f"--feature-gates={','.join(pairs)}"


def _control_plane(settings: Settings) -> dict[str, list[str]]:
    gates = _gates(settings)
    client = [f"--kube-api-qps={API_QPS}", f"--kube-api-burst={API_QPS}", "--leader-elect=false", gates]
    serving = [f"--tls-cert-file={CONFIG}/tls.crt", f"--tls-private-key-file={CONFIG}/tls.key"]
    return {
        "etcd": [
            "etcd",
            "--data-dir=/var/lib/etcd",
            f"--listen-client-urls={ETCD_URL}",
            f"--advertise-client-urls={ETCD_URL}",
            "--listen-peer-urls=http://127.0.0.1:2380",
            "--logger=zap",
        ],
        "apiserver": [
            "kube-apiserver",
            f"--etcd-servers={ETCD_URL}",
            f"--advertise-address={NODE_ADDRESS}",
            "--secure-port=443",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            *serving,
            f"--token-auth-file={CONFIG}/tokens.csv",
            "--authorization-mode=Node,RBAC",
            f"--service-account-key-file={CONFIG}/service-accounts.key",
            f"--service-account-signing-key-file={CONFIG}/service-accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--allow-privileged",
            f"--admission-control-config-file={CONFIG}/admission.json",
            "--kubelet-preferred-address-types=InternalIP",
            # There is no kube-proxy, so webhooks are called at their endpoints.
            "--enable-aggregator-routing",
            # With DRADeviceTaints and without this API, the 1.34 scheduler hangs at start.
            *(
                ["--runtime-config=resource.k8s.io/v1alpha3=true"]
                if settings.gates["DRADeviceTaints"]
                else []
            ),
            gates,
        ],
        "controller-manager": [
            "kube-controller-manager",
            f"--kubeconfig={kubeconfig('controller-manager')}",
            "--secure-port=0",
            f"--root-ca-file={CONFIG}/tls.crt",
            f"--service-account-private-key-file={CONFIG}/service-accounts.key",
            "--flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins",
            *client,
        ],
        "scheduler": ["kube-scheduler", f"--kubeconfig={kubeconfig('scheduler')}", *serving, *client],
    }


def _controllers(settings: Settings) -> dict[str, list[str]]:
    return {
        name: [
            *_GPUFRAC,
            "controller",
            f"--kubeconfig={kubeconfig(name)}",
            f"--namespace={NAMESPACE}",
            f"--bind-address={address}",
        ]
        for name, address in settings.controllers.items()
    }


def _on_node(settings: Settings, node: Node, driver_command: Sequence[str]) -> dict[str, list[str]]:
    commands = {
        "containerd": ["containerd", f"--config={containerd_config(node)}"],
        "driver": list(driver_command),
        "kubelet": [
            "kubelet",
            f"--config={CONFIG}/kubelet.json",
            f"--kubeconfig={kubeconfig(node.own('kubelet'))}",
            f"--node-ip={node.address}",
            _gates(settings, KubeletCrashLoopBackOffMax=True),
        ],
    }
    if settings.bare:
        return commands
    return commands | {
        "mps": [*_GPUFRAC, "mps", f"--driver-root={DRIVER_ROOT}"],
        "plugin": [
            *_GPUFRAC,
            "plugin",
            f"--node-name={node.name}",
            f"--kubeconfig={kubeconfig(node.own('plugin'))}",
            f"--driver-root={DRIVER_ROOT}",
            *([] if settings.detect_backend else [f"--cgroup-backend={settings.memory_backend}"]),
            *(["--time-sliced-burst"] if settings.time_sliced_burst else []),
        ],
    }
