"""`nvidia-smi -mig` and `nvidia-smi mig`: turn MIG on or off, and make, list and destroy instances."""

import argparse
from collections.abc import Iterator

from sandbox.nvidia.kernel import capabilities, mig
from sandbox.nvidia.kernel.codes import Nvml, Refused
from sandbox.nvidia.kernel.programs.invocation import Invocation
from sandbox.nvidia.kernel.state import Gpu
from sandbox.nvidia.mig_profiles import COMPUTE_PROFILE_IDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--id", default=argparse.SUPPRESS)
    parser.add_argument("-gi", "--gpu-instance-id", type=lambda text: set(map(int, text.split(","))))
    parser.add_argument("-C", "--default-compute-instance", action="store_true")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-lgi", "--list-gpu-instances", action="store_true")
    action.add_argument("-cgi", "--create-gpu-instance")
    action.add_argument("-dgi", "--destroy-gpu-instance", action="store_true")
    action.add_argument("-dci", "--destroy-compute-instance", action="store_true")


def set_mode(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    _check_allowed(invocation)
    for gpu in gpus:
        mig.set_mode(invocation.driver, gpu, options.multi_instance_gpu == "1")
    done = "Enabled" if options.multi_instance_gpu == "1" else "Disabled"
    return [*(f"{done} MIG Mode for GPU {gpu.spec.bus_id}" for gpu in gpus), "All done."]


def change_layout(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    """It stops at the first refusal, and what it has done by then stays done."""
    _check_allowed(invocation)
    if not (gpus := [gpu for gpu in gpus if gpu.mig.enabled]):
        raise Refused(Nvml.NOT_FOUND, "No MIG-enabled devices found.")
    if options.create_gpu_instance:
        return [line for gpu in gpus for line in _create(options, gpu)]
    if not (lines := [line for gpu in gpus for line in _list_or_destroy(invocation, options, gpu)]):
        raise Refused(Nvml.NOT_FOUND, "No instances found: Not Found")
    return lines


def _check_allowed(invocation: Invocation) -> None:
    if not capabilities.may_configure(invocation.request):
        raise Refused(Nvml.NO_PERMISSION)


def _create(options: argparse.Namespace, gpu: Gpu) -> Iterator[str]:
    profiles = {name: each for each in gpu.mig.profiles for name in (each.name, str(each.id))}
    for item in options.create_gpu_instance.split(","):
        name, _, start = item.removeprefix("MIG ").partition(":")
        if name not in profiles or (start and not start.isdecimal()):
            raise Refused(Nvml.INVALID_ARGUMENT, f"{item} is no GPU instance profile, or profile:placement")
        profile = profiles[name]
        instance = gpu.mig.add_gpu_instance(profile, int(start) if start else None)
        where, using = f"on GPU {gpu.spec.index:2}", f"using profile MIG {profile.name}"
        yield f"Successfully created GPU instance ID {instance.id:2} {where} {using} (ID {profile.id:2})"
        if options.default_compute_instance:
            device = gpu.mig.add_device(instance, profile.slices)
            yield (
                f"Successfully created compute instance ID {device.id:2} {where} "
                f"GPU instance ID {instance.id:2} {using} (ID {COMPUTE_PROFILE_IDS[device.slices]:2})"
            )


def _list_or_destroy(invocation: Invocation, options: argparse.Namespace, gpu: Gpu) -> Iterator[str]:
    where = f"from GPU {gpu.spec.index:2}"
    for instance in sorted(gpu.mig.gpu_instances, key=lambda each: each.id):
        profile = instance.profile
        if options.gpu_instance_id and instance.id not in options.gpu_instance_id:
            continue
        if options.list_gpu_instances:
            numbers = f"{profile.id:6} {instance.id:8} {instance.start:10}:{profile.size}"
            yield f"| {gpu.spec.index:3}  MIG {profile.name:<12}{numbers}     |"
        elif options.destroy_gpu_instance:
            mig.destroy_gpu_instance(gpu, instance)
            yield f"Successfully destroyed GPU instance ID {instance.id:2} {where}"
        else:
            for device in gpu.mig.devices_in(instance):
                mig.destroy_device(invocation.driver, gpu, device)
                yield (
                    f"Successfully destroyed compute instance ID {device.id:2} {where} "
                    f"GPU instance ID {instance.id:2}"
                )
