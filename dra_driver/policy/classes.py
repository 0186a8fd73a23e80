"""The names of the DeviceClasses that follow from a policy. Claims refer to them, so they never change."""

import hashlib
import re

from dra_driver.names import CLASS_OF_MODE, Mode

LONGEST_TIER = 40  # keeps a class's name within a label value


def tier_class_name(mode: Mode, tier: str) -> str:
    """The class that asks for `mode` on a GPU of `tier`. No policy has a tier that contains "gpu"."""
    return f"{CLASS_OF_MODE[mode]}-{tier}"


def resource_class_name(resource: str) -> str:
    """The class behind an extended resource. The hash keeps apart names that look alike without "gpu"."""
    words = re.sub(r"[^a-z0-9]+|gpu", " ", resource.rpartition("/")[2].lower())[:40].split()
    return "-".join(["fraction-slot", *words, hashlib.sha256(resource.encode()).hexdigest()[:8]])
