"""The type and the meaning of each attribute in `slices`. A test holds this to what is published."""

from dra_driver.names import OFFER_ATTRIBUTE, RESIZABLE_ATTRIBUTE, SLOT_NUMBER, SPARE_ATTRIBUTE

ATTRIBUTES = {
    "uuid": ("string", "The UUID of the GPU or MIG instance, such as `GPU-1a2b3c4d-...`."),
    "index": ("int", "The GPU's number in `nvidia-smi`. It shifts when a GPU drops out."),
    "productName": ("string", "Such as `NVIDIA H100 80GB HBM3`."),
    "architecture": ("string", "`Ampere`, `Ada Lovelace`, `Hopper`, `Blackwell` and so on."),
    "cudaComputeCapability": ("version", "Such as `9.0.0`."),
    "driverVersion": ("version", "Such as `615.71.9`. A version has no leading zeros."),
    "cudaDriverVersion": ("version", "Such as `13.4.0`."),
    "computeMode": ("string", "What it runs now: `idle`, `time-slicing`, `sm-sharing` or `whole`."),
    **{
        name: ("bool", f"Whether it can enforce the mode `{mode}`, and the policy allows that mode.")
        for mode, name in OFFER_ATTRIBUTE.items()
    },
    "memoryEnforcement": ("string", "What holds a share to its limit: `cgroup`, `mps` or `none`."),
    "burst": ("string", "The modes in which a share can burst: `all`, `sm-sharing` or `none`."),
    "tier": ("string", "Its tier in the node policy, or `default`."),
    "reserved": ("bool", "Only on the GPUs of a reserved tier."),
    RESIZABLE_ATTRIBUTE: ("bool", "Only on a GPU whose shares can be resized."),
    SPARE_ATTRIBUTE: (
        "int",
        "Only while a container on it is above its request: the memory that is neither booked nor in use.",
    ),
    "slots": ("int", "Only on a GPU that is split into slots: how many it has."),
    "fallback": ("bool", "Only on slots: whether they stand in for consumable capacity."),
    "resourceName": ("string", "Only on slots that are kept for a resource name."),
    SLOT_NUMBER: ("int", "Only beside `resourceName`: which of its GPU's slots this is, from 1."),
    "profile": ("string", "Only on a MIG instance, such as `3g.40gb`. The instance's hardware limits it."),
    "parentUUID": ("string", "Only on a MIG instance: the UUID of its GPU."),
    "parentMemoryMiB": ("int", "Only on a MIG instance: the memory of its GPU."),
    "resource.kubernetes.io/pciBusID": ("string", "For aligning a NIC with the GPU."),
    "resource.kubernetes.io/pcieRoot": ("string", "For the same purpose, where sysfs shows it."),
}
