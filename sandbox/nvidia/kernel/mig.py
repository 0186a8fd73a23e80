"""Changes of a GPU's MIG mode and layout, each refused for as long as hardware would refuse it."""

import copy

from sandbox.nvidia.kernel import health
from sandbox.nvidia.kernel.codes import Nvml, Refused
from sandbox.nvidia.kernel.instances import GpuInstance, MigDevice
from sandbox.nvidia.kernel.state import Driver, Gpu


def set_mode(driver: Driver, gpu: Gpu, enabled: bool, resetless: bool = False) -> None:
    """A change that is refused stays pending until the next reset."""
    if gpu.model.mig == "absent":
        raise Refused(Nvml.NOT_SUPPORTED, f"{gpu.model.name} has no MIG")
    gpu.mig.pending = enabled
    if gpu.mig.enabled == enabled:
        return
    if gpu.mig.gpu_instances or driver.is_in_use(gpu) or (gpu.is_monitored and not resetless):
        raise Refused(Nvml.IN_USE, f"GPU {gpu.spec.bus_id} is in use by another client")
    health.reset(gpu)


def check_enabled(gpu: Gpu) -> None:
    if not gpu.mig.enabled:
        raise Refused(Nvml.NOT_SUPPORTED, f"GPU {gpu.spec.bus_id} has MIG off; turn it on first")


def set_layout(driver: Driver, gpu: Gpu, profiles: list[str], new_uuids: bool = False) -> None:
    """Like the MIG manager, it destroys every instance, even one that the new layout has too."""
    check_enabled(gpu)
    for device in gpu.mig.devices:
        _check_idle(driver, device)
    changed = copy.copy(gpu.mig)
    changed.clear()
    changed.uuid_generation += new_uuids
    changed.add_layout(profiles)
    gpu.mig = changed


def destroy_device(driver: Driver, gpu: Gpu, device: MigDevice) -> None:
    _check_idle(driver, device)
    gpu.mig.devices.remove(device)


def destroy_gpu_instance(gpu: Gpu, gpu_instance: GpuInstance) -> None:
    if gpu.mig.devices_in(gpu_instance):
        raise Refused(Nvml.IN_USE, f"GPU instance {gpu_instance.id} is in use by another client")
    gpu.mig.gpu_instances.remove(gpu_instance)


def _check_idle(driver: Driver, device: MigDevice) -> None:
    if any(process.mig_device is device for process in driver.processes.values()):
        raise Refused(Nvml.IN_USE, f"{device.uuid} is in use by another client")
