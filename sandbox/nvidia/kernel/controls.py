"""The far end of `sandbox.nvidia.control`: shows tests the whole state, and injects their faults."""

import json
import os
from dataclasses import asdict
from typing import Any

from sandbox.nvidia.kernel import capabilities, health, mig
from sandbox.nvidia.kernel.codes import Cuda, Nvml, Refused
from sandbox.nvidia.kernel.instances import MigDevice
from sandbox.nvidia.kernel.limits import UNLIMITED
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.state import NO_INSTANCE, Driver, Gpu, MpsDaemon, MpsServer, Process, find_gpu

Json = dict[str, Any]

_PAGE_FAULT_XID = 31


def answer(driver: Driver, request: Request) -> bytes:
    if request.caller.uid not in (0, os.getuid()):
        raise Refused(Nvml.NO_PERMISSION, "only root and the user who started the simulator may control it")
    match json.loads(request.args[0]):
        case ["state"]:
            return json.dumps(_describe(driver)).encode()
        case ["enforce", bool(enforce)]:
            driver.enforce = enforce
        case ["hang-start", bool(hung)]:
            driver.start_hangs = hung
        case ["fault-server", str(server), gpu]:
            _fault_server(driver, server, None if gpu is None else _gpu(driver, gpu))
        case ["fail-call", str(function), int(code), gpu]:
            driver.failing_calls[function, None if gpu is None else _gpu(driver, gpu)] = code
        case ["cap-nodes", bool(present)]:
            driver.capability_files.allow_nodes(present)
        case [action, str(name), *details] if name.startswith("MIG-"):
            _change_mig_device(driver, *_mig_device(driver, name), [action, *details])
        case [action, gpu, *details]:
            _change_gpu(driver, _gpu(driver, gpu), [action, *details])
    driver.capability_files.follow(driver.mig_layouts)
    return b"null"


def _gpu(driver: Driver, name: int | str) -> Gpu:
    gpu = find_gpu(driver.gpus, str(name))
    if gpu is None:
        raise Refused(
            Nvml.NOT_FOUND, f"there is no GPU {name}; give a UUID or an index below {len(driver.gpus)}"
        )
    return gpu


def _mig_device(driver: Driver, uuid: str) -> tuple[Gpu, MigDevice]:
    for gpu in driver.gpus:
        for device in gpu.mig.devices:
            if device.uuid == uuid:
                return gpu, device
    raise Refused(Nvml.NOT_FOUND, f"there is no MIG device {uuid}; `state` lists them")


def _change_mig_device(driver: Driver, gpu: Gpu, device: MigDevice, change: list[Any]) -> None:
    match change:
        case ["xid", int(xid), bool(only_gpu_instance)] if 0 <= xid <= UNLIMITED:
            ids = device.gpu_instance.id, NO_INSTANCE if only_gpu_instance else device.id
            health.raise_xid(driver, gpu, xid, ids)
        case ["mig-destroy"]:
            mig.destroy_device(driver, gpu, device)
            if not gpu.mig.devices_in(device.gpu_instance):
                mig.destroy_gpu_instance(gpu, device.gpu_instance)
        case _:
            raise Refused(Nvml.INVALID_ARGUMENT, f"{change} is not for a MIG device; name its GPU")


def _change_gpu(driver: Driver, gpu: Gpu, change: list[Any]) -> None:
    match change:
        case ["xid", int(xid), False] if 0 <= xid <= UNLIMITED:
            health.raise_xid(driver, gpu, xid)
        case ["ecc", bool(corrected)]:
            health.raise_ecc_error(driver, gpu, corrected)
        case ["lose"]:
            health.lose(driver, gpu)
        case ["recover"]:
            health.recover(gpu)
        case ["hang", bool(hung)]:
            gpu.hung = hung
        case ["fabric", bool(registered)]:
            gpu.awaits_fabric = not registered
        case ["mig-mode", bool(enabled), bool(resetless)]:
            mig.set_mode(driver, gpu, enabled, resetless)
        case ["mig-layout", list(profiles), bool(new_uuids)]:
            mig.set_layout(driver, gpu, profiles, new_uuids)
        case ["mig-destroy"] | ["xid", _, True]:
            raise Refused(Nvml.INVALID_ARGUMENT, f"{change} is not for a GPU; give a MIG device's UUID")
        case ["fail-limits", int(code)] if 0 <= code <= Nvml.UNKNOWN:
            gpu.limit_failure = code
        case _:
            raise Refused(Nvml.INVALID_ARGUMENT, f"{change} is out of range; give an Xid or NVML code")


def _fault_server(driver: Driver, name: str, gpu: Gpu | None) -> None:
    servers = [server for server in driver.servers() if name in (server.name, str(_pid(server)))]
    if not servers:
        raise Refused(Nvml.NOT_FOUND, f"there is no MPS server {name}; `state` lists their names and pids")
    for server in servers:
        for client in driver.clients_of(server):
            if gpu is None or gpu in client.contexts:
                client.error = Cuda.LAUNCH_FAILED
        for faulted in [gpu] if gpu else server.gpus:
            health.raise_xid(driver, faulted, _PAGE_FAULT_XID)


def _pid(server: MpsServer) -> int | None:
    return server.connection.caller.pid if server.connection else None


def _describe(driver: Driver) -> Json:
    return {
        "driver": driver.spec.release.version,
        "backend": driver.spec.backend,
        "enforce": driver.enforce,
        "gpus": [_describe_gpu(driver, gpu) for gpu in driver.gpus],
        "limits": [
            {
                "gpu": gpu.uuid,
                "cgroup": str(limit.cgroup.path),
                "cgroup_exists": driver.cgroups.exists(limit.cgroup),
                "soft": limit.soft,
                "hard": limit.hard,
                "used": gpu.limits.used(limit),
            }
            for gpu in driver.gpus
            for limit in gpu.limits.entries.values()
            if not limit.is_cleared
        ],
        "limit_entries": sum(len(gpu.limits.entries) for gpu in driver.gpus),
        "failed_calls": [
            {"function": function, "gpu": gpu and gpu.uuid, "count": count}
            for (function, gpu), count in driver.failures_served.items()
        ],
        "processes": [_describe_process(process) for process in driver.processes.values()],
        "blocked_calls": [request.verb for request in driver.loop.blocked],
        "mps": [_describe_daemon(driver, daemon) for daemon in driver.daemons.values()],
    }


def _describe_gpu(driver: Driver, gpu: Gpu) -> Json:
    return {
        "uuid": gpu.uuid,
        "index": gpu.spec.index,
        "minor": gpu.spec.minor,
        "model": gpu.spec.kind,
        "capacity": gpu.capacity,
        "used": gpu.used,
        "compute_mode": gpu.compute_mode.name,
        "time_slice": gpu.time_slice,
        "hung": gpu.hung,
        "limit_failure": gpu.limit_failure,
        "mig_enabled": gpu.mig.enabled,
        "mig_devices": [_describe_mig_device(driver, gpu, device) for device in gpu.mig.devices],
        **asdict(gpu.health),
    }


def _describe_mig_device(driver: Driver, gpu: Gpu, device: MigDevice) -> Json:
    free, total = driver.free_and_total_in(gpu, device.gpu_instance)
    return {
        "uuid": device.uuid,
        "index": device.index,
        "profile": device.profile_name,
        "gpu_instance": device.gpu_instance.id,
        "compute_instance": device.id,
        "cap_minors": capabilities.minors_of(gpu.spec, device),
        "capacity": total,
        "used": total - free,
    }


def _describe_process(process: Process) -> Json:
    namespace = process.namespace
    return {
        "pid": process.caller.pid,
        "uid": process.caller.uid,
        "command": process.caller.command,
        "cgroup": str(process.cgroup.path),
        "memory": {gpu.uuid: process.memory_on(gpu) for gpu in process.contexts},
        "mig_device": process.mig_device and process.mig_device.uuid,
        "error": process.error,
        "mps_server": namespace.server.name if namespace else None,
        "mps_namespace": namespace.name if namespace else None,
        "mps_accounted": process.accounted,
        "thread_percentage": process.thread_percentage,
        "pinned_limits": {gpu.uuid: size for gpu, size in process.pinned_limits.items()},
    }


def _describe_daemon(driver: Driver, daemon: MpsDaemon) -> Json:
    return {
        "pid": daemon.caller.pid,
        "protocol": daemon.protocol,
        "multiuser": daemon.multiuser,
        "pipe_directory": str(daemon.directory),
        "servers": [
            {
                "name": server.name,
                "pid": _pid(server),
                "uid": server.uid,
                "faulted": driver.is_faulted(server),
                "gpus": [gpu.uuid for gpu in server.gpus],
                "namespaces": {
                    name: {"thread_percentage": namespace.settings.thread_percentage}
                    for name, namespace in server.namespaces.items()
                },
            }
            for server in daemon.servers.values()
        ],
    }
