"""Recognises the resource names by which any system asks for a GPU, and says why one is not translated."""

import re

from controller.translation.model import Blocker
from controller.translation.requests.annotations import WHOLE_GPU
from dra_driver.mig import profile_of_resource

# A part of a name, in the syntax that Python and RE2 share.
MARK_PATTERN = "gpu|vcuda|nvidia[.]com/|hygon[.]com/dcu|huawei[.]com/ascend|cambricon[.]com/"
HAMI_IS_OFF = Blocker(
    "HAMi's resource names are left as they are, so the pod needs a node with HAMi: gpufrac translates them "
    "with --translate-hami (in the chart, controller.translateHami)"
)

_MARK = re.compile(MARK_PATTERN, re.IGNORECASE)
# A DeviceClass's own name, and what NVIDIA's network operator serves.
_NO_GPU = re.compile(r"deviceclass\.|nvidia\.com/.*(rdma|roce|sriov|hostdev|mlnx|nic|net|bf|vf|ib)")
_OTHER_VENDOR = re.compile(
    r"([^/]*\.)?(amd|intel|hygon|huawei|cambricon|mthreads|iluvatar|metax-tech|birentech)\.\w+/"
)


def is_gpu_name(name: object) -> bool:
    text = str(name)[:320]
    return bool(_MARK.search(text)) and not _NO_GPU.match(text)


def is_other_vendors(name: str) -> bool:
    return _OTHER_VENDOR.match(name) is not None


def not_translated(container: str, name: str) -> str:
    keeps = f"container {container:.64} keeps {name:.320}"
    if is_other_vendors(name):
        return (
            f"{keeps}, which is not translated: gpufrac serves only NVIDIA's GPUs, so keep that device plugin"
        )
    if name == WHOLE_GPU:
        return Blocker(
            f"{keeps}, so its node needs a device plugin too: "
            "gpufrac translates that name with --translate-whole-gpus"
        )
    return Blocker(f"{keeps}, which is not translated, so it waits for a node that offers that: {_fix(name)}")


def _fix(name: str) -> str:
    if name.lower() == WHOLE_GPU or re.fullmatch(r"(n[vidia]{3,6}\.\w+/)?gpus?", name.lower()):
        return f"did you mean {WHOLE_GPU}?"
    if profile_of_resource(name):
        return "gpufrac translates MIG names with --translate-mig, and serves the instances with --mig"
    if "/mig-" in name:
        return "gpufrac serves MIG instances only whole, under names like nvidia.com/mig-3g.40gb"
    if "/" not in name:
        return "a fraction is a pod annotation, such as gpu-memory"
    if re.search("vgpu|mem|core", name):
        return "use the annotation gpu-memory, or --hami-resource if it means what one of HAMi's names does"
    return "serve it with a resourceName in the --policy, or use the annotation gpu-memory"
