"""The names of MIG instances: in a ResourceSlice, and as NVIDIA's device plugin gives them to pods."""

import re
from dataclasses import dataclass

DEVICE_CLASS = "mig-device"
# In the syntax that Python and RE2 share. The device plugin writes the + of a profile as a dot.
RESOURCE_PATTERN = "^nvidia[.]com/mig-((?:[1-9]c[.])?[1-9]g[.][0-9]{1,4}gb)([.]me|[.]me[.]all|[.]gfx|-me)?$"

_PREFIX = "mig-"


@dataclass(frozen=True, slots=True)
class Mig:
    """What sets a published instance apart from a GPU."""

    profile: str
    parent_uuid: str
    parent_memory: int


def instance_name(gpu: str, gpu_instance: int, compute_instance: int, profile: str) -> str:
    """By its place and profile, as in mig-1a2b3c4d-gi2-3g-40gb.

    A UUID would not do. An instance that is made again may get a new one, and one of another size the old.
    """
    compute = f"ci{compute_instance}-" if compute_instance else ""
    return f"{_of_gpu(gpu)}gi{gpu_instance}-{compute}{re.sub('[^a-z0-9]', '-', profile.lower())}"


def is_instance(name: str) -> bool:
    return name.startswith(_PREFIX)


def stood_in_place_of(former: str, device: str) -> bool:
    """Whether the device files of the instance `former` now open `device`, an instance or a whole GPU."""
    place = re.match(r".*?-gi[0-9]+-", device) if is_instance(device) else None
    return former.startswith(place[0] if place else _of_gpu(device))


def profile_of_resource(name: object) -> str | None:
    """Such as 1g.10gb+me for nvidia.com/mig-1g.10gb.me."""
    match = re.fullmatch(RESOURCE_PATTERN, str(name))
    return match[1] + re.sub("^[.]", "+", match[2] or "") if match else None


def _of_gpu(gpu: str) -> str:
    return f"{_PREFIX}{gpu.removeprefix('gpu-')}-"
