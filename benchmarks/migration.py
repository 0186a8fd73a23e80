"""How long `gpufrac migrate check` takes over 5,000 workloads: in a folder, in one file and in a cluster."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from benchmarks.connection import SandboxKube
from benchmarks.fleet import in_parallel
from benchmarks.speed.figures import Figure
from controller.translation.files.manifests import as_yaml
from dra_driver.errors import GpufracError
from dra_driver.kube import NAMESPACES, NODES, PODS, Json, Kube, Resource
from sandbox.client import Sandbox
from sandbox.settings import Settings

_TARGET_SECONDS = 30
_TEAMS, _NODES, _POOLS = 50, 200, 20
_CHECK = ("migrate", "check", "--translate-hami", "--translate-whole-gpus", "-o", "json")
_DEPLOYMENTS, _REPLICA_SETS = Resource("apps/v1", "deployments"), Resource("apps/v1", "replicasets")


def deployment(number: int, rng: random.Random) -> Json:
    """As large as a Helm chart's, with a request in one of six ways. The last is blocked."""
    size = str(rng.randrange(300, 40_000))
    annotations, limits = rng.choice(
        [
            ({"gpu-memory": size}, {}),
            ({"gpu-fraction": f"0.{rng.randrange(1, 100):02}"}, {}),
            ({}, {"nvidia.com/gpu": "1", "nvidia.com/gpumem": size}),
            ({}, {"nvidia.com/gpu": "2", "nvidia.com/gpumem-percentage": "25", "nvidia.com/gpucores": "30"}),
            ({}, {"nvidia.com/gpu": str(rng.choice([1, 2, 8]))}),
            ({}, {"nvidia.com/mig-1g.10gb": "1"}),
        ]
    )
    name = f"server-{number}"
    labels = {"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "Helm"}
    container = {
        "name": "server",
        "image": "example.com/server:1",
        "args": ["--model", f"models/{name}", "--gpu-memory-utilization", rng.choice(["0.9", "0.9", "0.3"])],
        "env": [{"name": f"SETTING_{index}", "value": str(index)} for index in range(5)],
        "ports": [{"name": "http", "containerPort": 8000}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": "http"}},
        "resources": {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "8Gi", **limits}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    spec = {
        "nodeSelector": {"pool": f"pool-{rng.randrange(_POOLS)}"},
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": f"team-{number % _TEAMS}", "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def timed(title: str, count: int, run: Callable[[], "subprocess.CompletedProcess[str]"]) -> Figure:
    began = time.monotonic()
    done = run()
    seconds = time.monotonic() - began
    summary = json.loads(done.stdout)["summary"] if done.stdout else {}
    if sum(summary.values()) != count or done.returncode != 1:
        raise GpufracError(
            f"{title}: expected {count} verdicts and some blocked, not {summary}: {done.stderr}"
        )
    verdicts = ", ".join(f"{number} {verdict}" for verdict, number in summary.items())
    return Figure(
        title, title, seconds, "s", _TARGET_SECONDS, verdicts, f"load average {os.getloadavg()[0]:.1f}"
    )


def in_files(workloads: Sequence[Json], scratch: Path) -> Iterator[Figure]:
    for each in workloads:
        file = scratch / "folder" / "{namespace}/{name}.yaml".format_map(each["metadata"])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(as_yaml([each]))
    (scratch / "all.yaml").write_text(as_yaml(workloads))
    for title, path in (("A folder, with a file for each", "folder"), ("One file", "all.yaml")):
        command = [sys.executable, "-m", "gpufrac", *_CHECK, "--gpu-memory=80000Mi", str(scratch / path)]
        yield timed(title, len(workloads), partial(subprocess.run, command, capture_output=True, text=True))


def in_a_cluster(workloads: Sequence[Json], scratch: Path) -> Iterator[Figure]:
    """A cluster that has yet to move: gpufrac is not installed, and the nodes have only NVIDIA's labels."""
    with Sandbox(scratch / "sandbox") as sandbox:
        sandbox.up(Settings(bare=True, gpus="h100=1"))
        for component in ("node", "scheduler", "controller-manager"):
            sandbox.stop(component)
        kube = SandboxKube(sandbox)
        for team in range(_TEAMS):
            kube.create(NAMESPACES.path(), {"metadata": {"name": f"team-{team}"}})
            kube.create(
                Resource("v1", "serviceaccounts").path(f"team-{team}"), {"metadata": {"name": "default"}}
            )
        for number in range(_NODES):
            gpus = {"nvidia.com/gpu.count": "8", "nvidia.com/gpu.memory": "81559"}
            labels = {"pool": f"pool-{number % _POOLS}", **gpus}
            kube.create(NODES.path(), {"metadata": {"name": f"gpu-{number}", "labels": labels}})
        in_parallel(partial(_create_with_its_pod, kube), workloads)
        title = "A cluster, with a ReplicaSet and a pod for each"
        yield timed(title, len(workloads), partial(sandbox.run, ["gpufrac", *_CHECK], timeout=600))


def _create_with_its_pod(kube: Kube, workload: Json) -> None:
    namespace, template = workload["metadata"]["namespace"], workload["spec"]["template"]
    owner = kube.create(_DEPLOYMENTS.path(namespace), workload)
    for resource, body in ((_REPLICA_SETS, {"metadata": {}, "spec": workload["spec"]}), (PODS, template)):
        name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
        reference = {
            "apiVersion": "apps/v1",
            "kind": owner["kind"],
            "name": name,
            "uid": uid,
            "controller": True,
        }
        metadata = body["metadata"] | {"name": name, "ownerReferences": [reference]}
        owner = kube.create(resource.path(namespace), body | {"metadata": metadata})


PARTS = {"files": in_files, "cluster": in_a_cluster}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--seed", default=1, show_default=True)
@click.option("--count", type=click.IntRange(60), default=5000, show_default=True, help="How many workloads.")
def main(parts: tuple[str, ...], seed: int, count: int) -> None:
    """Measure PARTS, or both. The cluster needs root. Use a machine that is otherwise idle."""
    rng = random.Random(seed)
    workloads = [deployment(number, rng) for number in range(count)]
    missed = []
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as scratch:
            for figure in PARTS[part](workloads, Path(scratch)):
                click.echo(figure)
                missed += [figure.title] * (figure.verdict == "MISSED")
    if missed:
        raise click.ClickException(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
