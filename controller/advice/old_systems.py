"""What a pod expects of KAI, HAMi or a device plugin, and does not get from gpufrac."""

import json
import re
from collections.abc import Collection, Iterator

from controller.advice.bypasses import VISIBLE_DEVICES
from controller.advice.containers import SeenPod, env_of, listed, name_of, text_of, within
from controller.translation import keys
from controller.translation.model import Blocker, GpuFraction, Portion
from controller.translation.requests import hami
from controller.translation.requests.gpu_names import HAMI_IS_OFF, is_gpu_name, not_translated
from controller.translation.requests.resources import amounts_of, left_behind
from dra_driver.kube import Json

_KAI_VARIABLES = "GPU_PORTION|RUNAI_NUM_OF_GPUS"
_HAMI_VARIABLES = (
    "CUDA_(DEVICE_(MEMORY|SM)_LIMIT(_[0-9]+)?|OVERSUBSCRIBE|DISABLE_CONTROL|TASK_PRIORITY)"
    "|GPU_CORE_UTILIZATION_POLICY"
)
_SHARING_LABELS = (
    r"nvidia[.]com/(gpu[.](replicas|sharing-strategy)|mps[.]capable)|[\w.-]{1,63}-SHARED"
    "|cloud[.]google[.]com/gke-(gpu-(sharing-strategy|partition-size)|max-shared-clients-per-gpu)"
)
# For the API server to match on, in a pod's text.
HINT_PATTERN = f"{_KAI_VARIABLES}|{_HAMI_VARIABLES}|-SHARED|gke-(gpu|max-shared)-|annotations.{{2}}gpu-"


def untranslated_names(pod: SeenPod, offered: Collection[str] = ()) -> Iterator[str]:
    """`offered` are the resources that some node has, whose pods go on running as they did."""
    for container in pod.containers:
        amounts = amounts_of(container)
        left = [name for name in left_behind(amounts, pod.names) if name not in offered]
        if hami.is_used_by(amounts) and not pod.names.hami:
            yield HAMI_IS_OFF
            left = [name for name in left if name not in hami.ALL_NAMES]
        yield from (not_translated(name_of(container), name) for name in left)
        resources = container.get("resources")
        for name in filter(is_gpu_name, resources if isinstance(resources, dict) else ()):
            yield Blocker(
                f"container {name_of(container)}: {name:.320} has no effect directly under resources: "
                "move it to resources.limits"
            )


def lost_expectations(pod: SeenPod) -> Iterator[str]:
    if not pod.fractions:
        return
    for container in pod.containers:
        texts = list(_annotations_read(container))
        if fraction := pod.fractions.get(name_of(container)):
            texts += _variables(container, fraction)
        yield from (f"container {name_of(container)}: {text}" for text in texts)
    spec = pod.site.template["spec"]
    required = within(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    if label := re.search(_SHARING_LABELS, json.dumps([spec.get("nodeSelector"), required])):
        yield (
            f"it chooses its nodes by {label[0]}, which follows the device plugin's sharing: "
            "choose them by another label, and ask for the size that it had there"
        )


def _variables(container: Json, fraction: GpuFraction) -> Iterator[str]:
    env, text = env_of(container), text_of(container)
    for name in sorted(set(re.findall(rf"\b(?:{_KAI_VARIABLES})\b", text)) - env.keys()):
        amount = fraction.amount
        portion = f", as {float(amount.request):g}" if isinstance(amount, Portion) else ""
        yield f"it reads {name}, its portion of a GPU, which only KAI sets: set it in env{portion}"
    for name in filter(re.compile(_HAMI_VARIABLES).fullmatch, env):
        yield (
            f"{name} is for HAMi's library, and has no effect here: remove it, and request the GPU memory "
            "that the container needs"
        )
    for found in re.finditer(rf"\$[({{]?({_HAMI_VARIABLES})\b", text):
        if found[1] not in env:
            yield f"it reads {found[1]}, which only HAMi sets: take the total that CUDA reports"
    if re.search(rf"\$[({{]?{VISIBLE_DEVICES}\b", text):
        yield f"it reads {VISIBLE_DEVICES}, which is `void` here: use every GPU that CUDA shows"


def _annotations_read(container: Json) -> Iterator[str]:
    for variable in listed(container, "env"):
        path = str(within(variable, "valueFrom", "fieldRef", "fieldPath"))
        key = path.removeprefix("metadata.annotations[").strip("]'\"")
        if keys.is_fraction_key(key):
            yield (
                f"{variable.get('name')!s:.64} will be empty, since {key:.320} is taken off the pod: "
                "give the variable its value"
            )
