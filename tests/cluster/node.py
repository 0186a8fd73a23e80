"""What a test can see of the sandbox's node: its slices, its driver's state, and what containers see."""

import re

from dra_driver.devices import read_slice
from dra_driver.names import DRIVER
from sandbox.nvidia.control import Control
from sandbox.settings import DRIVER_ROOT, NODE_NAME

SM_SHARING = "fraction-sm-sharing"
TIME_SLICING = "fraction-time-slicing"


def on_gpus(*indices):
    """A CEL selector."""
    return f'device.attributes["{DRIVER}"].index in {list(indices)}'


def totals(output):
    """MiB by UUID, from what gpu-alloc printed."""
    return {uuid: int(total) for uuid, total in re.findall(r"((?:GPU|MIG)-\S+) total=(\d+)", output)}


def seen_by(cluster, pod, container=""):
    """The totals in the log of a container that runs `gpu-alloc --hold`, once it has its memory."""
    return totals(cluster.wait_for_log(pod, "holding", container))


def allocates(cluster, pod, arguments, **options):
    """Whether gpu-alloc gets its memory in a running pod. Any failure but out-of-memory is the test's."""
    done = cluster.exec(pod, f"gpu-alloc {arguments}", check=False, **options)
    assert done.returncode in (0, 2), done.stderr
    return done.returncode == 0


def restarts(cluster, pod):
    return sum(status["restartCount"] for status in cluster.get("Pod", pod)["status"]["containerStatuses"])


def driver(cluster):
    return Control(cluster.path(DRIVER_ROOT))


def slices(cluster):
    return cluster.api.items("ResourceSlice", fields=f"spec.nodeName={NODE_NAME}")


def published(cluster):
    """PublishedGpu by index."""
    return {gpu.index: gpu for gpu in map(read_slice, slices(cluster)) if gpu}


def limits(cluster):
    """Those that bind something. The driver may also remember one whose cgroup is gone."""
    return [limit for limit in driver(cluster).state()["limits"] if limit["cgroup_exists"]]


def leftovers(cluster):
    """Records, claim specs, MPS namespaces and limits on the node."""
    files = [
        *cluster.path("/run/gpufrac/claims").glob("*"),
        *cluster.path("/run/cdi").glob("*claim*"),
        *cluster.path("/run/gpufrac/mps/namespaces").glob("*"),
        *cluster.path("/run/gpufrac/mps/pipe").glob("*/c*_*"),
        *cluster.path("/run/gpufrac/settings").glob("*"),
    ]
    return [*(path.name for path in files), *limits(cluster)]
