"""The command line and environment of each process in a sandbox, as a function of its settings."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dra_driver.errors import GpufracError
from sandbox.configuration import API_QPS, PROMETHEUS_CONFIG, kubeconfig
from sandbox.settings import (
    CONFIG,
    DRIVER_ROOT,
    NAMESPACE,
    NODE_ADDRESS,
    NODE_NAME,
    PROMETHEUS_ADDRESS,
    SERVICE_RANGE,
    Settings,
)

ETCD_URL = "http://127.0.0.1:2379"
NODE = ("driver", "containerd", "mps", "plugin", "kubelet")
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
    kubernetes, ours = _kubernetes(settings), _gpufrac(settings)
    kubelet = kubernetes.pop("kubelet")
    commands = {**kubernetes, "driver": list(driver_command), **ours, "kubelet": kubelet}
    if settings.prometheus:
        commands["prometheus"] = list(_PROMETHEUS)
    for name in (*settings.args, *settings.env):
        if name != "controller" or not settings.controllers:
            select(name, [*commands], allow_node=False)
    components = {}
    for name, command in commands.items():
        environment = dict(telemetry) if name in ours else {}
        for key in dict.fromkeys((_family(name), name)):
            command += settings.args.get(key, ())
            environment |= settings.env.get(key, {})
        components[name] = Component(tuple(command), environment)
    return components


def select(target: str, names: Sequence[str], *, allow_node: bool = True) -> list[str]:
    """The components among `names` that `target` stands for."""
    if target == "node" and allow_node:
        return [name for name in names if name in NODE]
    if selected := [name for name in names if target in (name, _family(name))]:
        return selected
    choices = sorted({*names, *map(_family, names), *(["node"] if allow_node else [])})
    raise GpufracError(f"This sandbox has no {target}. It has: {', '.join(choices)}.")


def _family(name: str) -> str:
    stem, _, replica = name.rpartition("-")
    return stem if replica.isdigit() else name


def _kubernetes(settings: Settings) -> dict[str, list[str]]:
    def gates(**more: bool) -> str:
        pairs = (f"{name}={str(on).lower()}" for name, on in sorted({**more, **settings.gates}.items()))
        return f"--feature-gates={','.join(pairs)}"

    client = [f"--kube-api-qps={API_QPS}", f"--kube-api-burst={API_QPS}", "--leader-elect=false", gates()]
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
            "--kubelet-preferred-address-types=InternalIP",
            # There is no kube-proxy, so webhooks are called at their endpoints.
            "--enable-aggregator-routing",
            # With DRADeviceTaints and without this API, the 1.34 scheduler hangs at start.
            *(
                ["--runtime-config=resource.k8s.io/v1alpha3=true"]
                if settings.gates["DRADeviceTaints"]
                else []
            ),
            gates(),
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
        "containerd": ["containerd", f"--config={CONFIG}/containerd.toml"],
        "kubelet": [
            "kubelet",
            f"--config={CONFIG}/kubelet.json",
            f"--kubeconfig={kubeconfig('kubelet')}",
            f"--node-ip={NODE_ADDRESS}",
            gates(KubeletCrashLoopBackOffMax=True),
        ],
    }


def _gpufrac(settings: Settings) -> dict[str, list[str]]:
    if settings.bare:
        return {}
    gpufrac = [sys.executable, "-m", "gpufrac"]
    controllers = {
        name: [
            *gpufrac,
            "controller",
            f"--kubeconfig={kubeconfig(name)}",
            f"--namespace={NAMESPACE}",
            f"--bind-address={address}",
        ]
        for name, address in settings.controllers.items()
    }
    return {
        **controllers,
        "mps": [*gpufrac, "mps", f"--driver-root={DRIVER_ROOT}"],
        "plugin": [
            *gpufrac,
            "plugin",
            f"--node-name={NODE_NAME}",
            f"--kubeconfig={kubeconfig('plugin')}",
            f"--driver-root={DRIVER_ROOT}",
            *([] if settings.detect_backend else [f"--cgroup-backend={settings.memory_backend}"]),
            *(["--time-sliced-burst"] if settings.time_sliced_burst else []),
        ],
    }
