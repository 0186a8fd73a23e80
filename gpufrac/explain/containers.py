"""Why a pod that has a node does not start, or does not stay up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dra_driver.kube import Json
from dra_driver.sizes import format_size
from dra_driver.use_reports import UseReport
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.wording import counted, short_size

# The kubelet's events about what it does before it starts any container.
SETUP_FAILURES = ("FailedCreatePodSandBox", "FailedMount", "FailedAttachVolume", "NetworkNotReady")

_USUAL_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff", "RunContainerError")
# As CUDA, PyTorch, TensorFlow, JAX and cuBLAS put it.
_OUT_OF_MEMORY = re.compile(
    r"cuda\w*[^\n]{0,40}?out.of.memory|out of memory[^\n]{0,80}?cuda|OutOfMemoryError: CUDA"
    r"|cudaErrorMemoryAllocation|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating[^\n]*GPU",
    re.IGNORECASE,
)
_NEAR_LIMIT = 0.9


@dataclass(frozen=True)
class GpuUser:
    """What is known of one container's GPU memory."""

    limit: int | None
    use: UseReport | None
    # The end of the log of its last run that failed.
    log: str = ""


def statuses_of(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def last_end(container: Json) -> Json:
    ended: Json = container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
        "terminated"
    )
    return ended or {}


def has_crashed(container: Json) -> bool:
    ended = last_end(container)
    return bool(ended.get("exitCode")) and ended.get("reason") not in ("StartError", "Unknown")


def cannot_start(container: Json) -> Iterator[Finding]:
    waiting, ended = container.get("state", {}).get("waiting", {}), last_end(container)
    if waiting.get("reason", _USUAL_WAITS[0]) not in _USUAL_WAITS:
        cause = waiting
    elif ended.get("reason") == "StartError" and "running" not in container.get("state", {}):
        cause = ended
    else:
        return
    message = f"Container {container['name']} cannot start ({cause['reason']}): {cause.get('message', '')}"
    yield Finding(Reason.CANNOT_START, message, "Remove that cause.")


def crash(container: Json, user: GpuUser) -> Finding:
    ended, restarts = last_end(container), container.get("restartCount", 0)
    what = f"Container {container['name']} exited with code {ended['exitCode']}"
    what += f" at {ended['finishedAt']}" if ended.get("finishedAt") else ""
    what += f", and has had {counted(restarts, 'restart')}." if restarts else "."
    if ended.get("reason") == "OOMKilled":
        message = f"{what} It ran out of the node's RAM, and not of GPU memory."
        return Finding(Reason.CONTAINER_FAILED, message, "Raise its resources.limits.memory.")
    limit, peak = user.use.limit_bytes if user.use else user.limit, user.use and user.use.peak_bytes
    figures = (
        f" Its GPU memory limit is {format_size(limit)}" if limit else " Its GPU memory limit is unknown"
    )
    figures += f", and its sampled peak {short_size(peak)}." if peak else ", and no use was sampled."
    fix = (
        "Ask for more GPU memory, or have it use less. Each process's CUDA context counts towards the limit."
    )
    if _OUT_OF_MEMORY.search(user.log):
        return Finding(
            Reason.OUT_OF_GPU_MEMORY, f"{what} Its log says that GPU memory ran out.{figures}", fix
        )
    if limit and peak and peak >= limit * _NEAR_LIMIT:
        return Finding(Reason.OUT_OF_GPU_MEMORY, f"{what} It probably ran out of GPU memory.{figures}", fix)
    previous = "" if "terminated" in container.get("state", {}) else " --previous"
    fix = f"Read its log, with `kubectl logs{previous}`. If CUDA is out of memory there, ask for more."
    return Finding(Reason.CONTAINER_FAILED, what + figures, fix)
