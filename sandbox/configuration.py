"""Writes the keys and configuration files that a sandbox's components read."""

import datetime
import ipaddress
import json
import secrets
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dra_driver import assets
from sandbox.settings import (
    CONFIG,
    CONTROLLER_PORT,
    NODE_ADDRESS,
    OCI_RUNTIMES,
    PLUGIN_PORT,
    Node,
    Settings,
)

PROMETHEUS_CONFIG = CONFIG / "prometheus.json"
API_QPS = 1000

# All are administrators, which exempts them from the API server's fair queuing.
_USERS = {
    "admin": "admin",
    "controller-manager": "system:kube-controller-manager",
    "scheduler": "system:kube-scheduler",
}

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Safe only because nothing outside the sandbox's network can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "healthzBindAddress": "0.0.0.0",
    "tlsCertFile": f"{CONFIG}/tls.crt",
    "tlsPrivateKeyFile": f"{CONFIG}/tls.key",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    # Take the host as it is, and leave it so.
    "failCgroupV1": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    "evictionHard": {"memory.available": "50Mi"},
    # Nothing answers there, but without an address every pod gets warning events.
    "clusterDNS": [NODE_ADDRESS],
    # No registry could give an image back.
    "imageGCHighThresholdPercent": 100,
    # Many small pods, quickly.
    "maxPods": 250,
    "kubeAPIQPS": API_QPS,
    "kubeAPIBurst": API_QPS,
    "eventRecordQPS": API_QPS,
    "eventBurst": API_QPS,
    "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
    "syncFrequency": "5s",
}

_CONTAINERD = """\
version = 2
# It would create /opt/containerd on the host.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
  enable_cdi = true
  cdi_spec_dirs = ["/var/run/cdi"]
  disable_apparmor = true
  restrict_oom_score_adj = true
  sandbox_image = "{pause_image}"
  cni = {{ bin_dir = "{config}/cni", conf_dir = "{networks}" }}

[plugins."io.containerd.grpc.v1.cri".containerd]
  default_runtime_name = "{oci_runtime}"
"""
_HANDLER = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{name}]
  runtime_type = "io.containerd.runc.v2"
  options = {{ BinaryName = "{name}", SystemdCgroup = {systemd} }}
"""


def write_all(commands: dict[str, str], cni: str, pause_image: str, settings: Settings | None = None) -> None:
    settings = settings or Settings()
    nodes = settings.node_by_name.values()
    _write_commands(commands)
    _write_keys([*(node.address for node in nodes), *settings.api_addresses.values()])
    _write_users(settings)
    _write_admission()
    (CONFIG / "cni").symlink_to(cni)
    _write_json(CONFIG / "kubelet.json", _KUBELET | {"cgroupDriver": settings.cgroup_driver})
    # runc is always there, so crun is the default wherever it was asked for.
    runtimes = [name for name in OCI_RUNTIMES if name in commands]
    systemd = json.dumps(settings.cgroup_driver == "systemd")
    for node in nodes:
        networks = CONFIG / node.own("net.d")
        networks.mkdir()
        _write_json(networks / "pods.conflist", _pod_network(node))
        containerd_config(node).write_text(
            _CONTAINERD.format(
                pause_image=pause_image, config=CONFIG, networks=networks, oci_runtime=runtimes[-1]
            )
            + "".join(_HANDLER.format(name=name, systemd=systemd) for name in runtimes)
        )


def containerd_config(node: Node) -> Path:
    return CONFIG / f"{node.own('containerd')}.toml"


def write_prometheus(settings: Settings) -> None:
    jobs = {
        "gpufrac-plugin": [f"{node.address}:{PLUGIN_PORT}" for node in settings.node_by_name.values()],
        "gpufrac-controller": [f"{address}:{CONTROLLER_PORT}" for address in settings.controllers.values()],
    }
    rules = (assets.folder("charts") / "gpufrac/monitoring").glob("*.yaml")
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(path) for path in sorted(rules) if not path.stem.endswith("_test")],
        "scrape_configs": [
            {"job_name": job, "honor_labels": True, "static_configs": [{"targets": targets}]}
            for job, targets in jobs.items()
        ],
    }
    _write_json(PROMETHEUS_CONFIG, config)


def kubeconfig(user: str) -> Path:
    return CONFIG / f"{user}.kubeconfig"


def write_kubeconfig(user: str, token: str, namespace: str = "default", server: str = NODE_ADDRESS) -> None:
    cluster = {"server": f"https://{server}", "certificate-authority": f"{CONFIG}/tls.crt"}
    context = {"cluster": "sandbox", "user": user, "namespace": namespace}
    _write_json(
        kubeconfig(user),
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": context}],
            "current-context": "sandbox",
        },
    )


def _pod_network(node: Node) -> dict[str, Any]:
    addresses = {
        "type": "host-local",
        "subnet": node.pod_range,
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": "/run/cni",
    }
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}


def _write_commands(commands: dict[str, str]) -> None:
    folder = CONFIG / "bin"
    folder.mkdir()
    for name, target in commands.items():
        (folder / name).symlink_to(target)
    (folder / "gpufrac").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m gpufrac "$@"\n')
    (folder / "gpufrac").chmod(0o755)


def _write_users(settings: Settings) -> None:
    users, servers = dict(_USERS), dict.fromkeys(_USERS, NODE_ADDRESS)
    for name, node in settings.node_by_name.items():
        users[node.own("kubelet")] = f"system:node:{name}"
        servers[node.own("kubelet")] = settings.api_addresses[name]
    tokens = {user: secrets.token_hex(16) for user in users}
    rows = (f"{tokens[user]},{name},{user},system:masters\n" for user, name in users.items())
    _write_private(CONFIG / "tokens.csv", "".join(rows))
    _write_private(CONFIG / "admin.token", tokens["admin"])
    for user, token in tokens.items():
        write_kubeconfig(user, token, server=servers[user])


def _write_admission() -> None:
    """The API server shows its certificate to a webhook that asks, as --client-ca-file does."""
    user = {"client-certificate": f"{CONFIG}/tls.crt", "client-key": f"{CONFIG}/tls.key"}
    _write_json(
        kubeconfig("webhooks"), {"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]}
    )
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    each = version | {"kind": "WebhookAdmissionConfiguration", "kubeConfigFile": str(kubeconfig("webhooks"))}
    plugins = [
        {"name": f"{kind}AdmissionWebhook", "configuration": each} for kind in ("Mutating", "Validating")
    ]
    _write_json(CONFIG / "admission.json", {**version, "kind": "AdmissionConfiguration", "plugins": plugins})


def _write_keys(addresses: Iterable[str]) -> None:
    _write_key(CONFIG / "service-accounts.key")
    key = _write_key(CONFIG / "tls.key")
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpufrac sandbox")])
    hosts = [
        *(x509.IPAddress(ipaddress.ip_address(each)) for each in addresses),
        x509.DNSName("kubernetes.default.svc"),
    ]
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + datetime.timedelta(days=365))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    (CONFIG / "tls.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def _write_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    _write_private(path, pem.decode())
    return key


def _write_json(path: Path, content: Any) -> None:
    _write_private(path, json.dumps(content, indent=2))


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
