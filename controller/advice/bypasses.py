"""The ways around a memory limit that show in a pod. docs/concepts/security.md lists them all."""

import posixpath
import re
from collections.abc import Iterator

from controller.advice.containers import SeenPod, env_of, listed, name_of, text_of, within
from controller.translation import keys
from controller.translation.requests.gpu_names import is_gpu_name
from controller.translation.requests.resources import amounts_of
from controller.translation.requests.values import is_zero
from dra_driver.kube import Json
from dra_driver.names import Mode

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"

_MANAGED_MEMORY = "GGML_CUDA_ENABLE_UNIFIED_MEMORY|TF_FORCE_UNIFIED_MEMORY|paged_(adam|lion)[a-z0-9_]*"
_MPS = "CUDA_MPS_(PIPE_DIRECTORY|ACTIVE_THREAD_PERCENTAGE|PINNED_DEVICE_MEM_LIMIT)"
_DEVICE_MOUNTS, _CDI_PREFIX = "/var/run/nvidia-container-devices", "cdi.k8s.io/"
_UNBOOKED = "that others have booked, with no claim and no limit: use the annotation gpu-memory instead"
_HOST_PATHS = {
    r"/|/dev|/dev/nvidia.*|(/var)?/run/nvidia(/driver(/dev.*)?)?": "holds the devices of every GPU",
    r"/sys|/sys/fs|/sys/fs/cgroup.*": "lets it leave the cgroup that has its limit",
    r".*/nvidia-mps.*|(/var)?/run/nvidia/mps.*": "leads to an MPS daemon that gpufrac does not run",
}
# For the API server to match on, in a pod's text.
HINT_PATTERN = f'privileged"?: ?true|hostPath|SYS_ADMIN|{_MANAGED_MEMORY}|{_MPS}'
# The same for the ways to a GPU that need no claim, of which only these are ours to speak of.
UNCLAIMED_PATTERN = (
    f'{VISIBLE_DEVICES}|runtimeClassName"?: ?"?nvidia|/dev/nvidia|{_DEVICE_MOUNTS}|{_CDI_PREFIX}'
)


def ways_around(pod: SeenPod) -> Iterator[str]:
    """Privilege is named only in a pod that has a GPU: it has many uses that are none of ours."""
    yield from (f"{way} may give it GPUs {_UNBOOKED}" for way in _without_asking(pod))
    for container in pod.containers:
        name = name_of(container)
        yield from (f"container {name}: {text}" for text in _visible_devices(pod, container))
        if (found := [*_privileges(container), *_host_paths(pod, container)]) and any(
            map(pod.has_gpu, pod.containers)
        ):
            yield from (f"container {name}: {text}" for text in found)
        is_whole = name in pod.fractions and pod.fractions[name].mode is Mode.WHOLE
        if (found := list(_settings(container))) and not is_whole and pod.has_gpu(container):
            yield from (f"container {name}: {text}" for text in found)


def _visible_devices(pod: SeenPod, container: Json) -> Iterator[str]:
    value = env_of(container).get(VISIBLE_DEVICES, "").strip()
    if value.lower() in ("", "void", "none"):
        return
    setting = f"{VISIBLE_DEVICES}={value:.64}"
    if pod.has_gpu(container):
        yield f"{setting} has no effect, since the container gets the GPUs of its claim: remove it"
    elif not _asks_anyone(container):
        yield f"{setting} may give it GPUs {_UNBOOKED}"


def _without_asking(pod: SeenPod) -> Iterator[str]:
    spec = pod.site.template.get("spec")
    for key, value in pod.site.annotations.items():
        if key.startswith(_CDI_PREFIX) and "nvidia.com/gpu=" in str(value):
            yield f"the annotation {key:.320}"
    mounts = (
        str(each.get("mountPath"))
        for container in pod.containers
        for each in listed(container, "volumeMounts")
    )
    yield from (f"the mount {path:.80}" for path in mounts if path.startswith(_DEVICE_MOUNTS))
    if (
        pod.fractions
        or any(map(_asks_anyone, pod.containers))
        or any(map(keys.is_fraction_key, pod.site.annotations))
    ):
        return
    paths = (str(within(volume, "hostPath", "path")) for volume in listed(spec, "volumes"))
    yield from (f"the hostPath {path:.64}" for path in paths if path.startswith("/dev/nvidia"))
    runtime = str(within(spec, "runtimeClassName"))
    # CUDA's images set the variable to `all`.
    if runtime.startswith("nvidia") and not any(VISIBLE_DEVICES in env_of(each) for each in pod.containers):
        yield f"runtimeClassName: {runtime:.64}"


def _asks_anyone(container: Json) -> bool:
    """Whether it has a claim of any driver's, or a limit on any system's GPUs."""
    amounts = amounts_of(container)
    has_claim = bool(listed(container.get("resources"), "claims"))
    return has_claim or not all(is_zero(amounts[name]) for name in filter(is_gpu_name, amounts))


def _privileges(container: Json) -> Iterator[str]:
    context = container.get("securityContext")
    added = within(context, "capabilities", "add")
    if within(context, "privileged") is True:
        yield "securityContext.privileged lets it use every GPU of its node, with no limit: remove that"
    elif isinstance(added, list) and any(str(each).upper().endswith("SYS_ADMIN") for each in added):
        yield "the capability SYS_ADMIN may let it change its own GPU memory limit: remove it"


def _host_paths(pod: SeenPod, container: Json) -> Iterator[str]:
    mounted = {str(each.get("name")) for each in listed(container, "volumeMounts")}
    for volume in listed(pod.site.template.get("spec"), "volumes"):
        path = within(volume, "hostPath", "path")
        if isinstance(path, str) and str(volume.get("name")) in mounted:
            for pattern, effect in _HOST_PATHS.items():
                if re.fullmatch(pattern, posixpath.normpath(path[:4096])):
                    yield f"the hostPath {path:.64} {effect}: remove the volume {volume.get('name')!s:.64}"


def _settings(container: Json) -> Iterator[str]:
    env = env_of(container)
    switched_on = [name for name, value in env.items() if value.strip().lower() not in ("0", "false")]
    if found := re.search(_MANAGED_MEMORY, " ".join([*switched_on, text_of(container)])):
        yield f"{found[0]:.64} uses managed memory, which no limit counts: remove it, or ask for a whole GPU"
    for name in filter(re.compile(_MPS).fullmatch, env):
        yield f"{name} sets up MPS by hand, which gpufrac does in the mode sm-sharing: remove it"
