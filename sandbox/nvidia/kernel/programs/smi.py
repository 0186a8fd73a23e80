"""`nvidia-smi`: the listing, queries and settings that the product and its users call."""

import argparse
from collections.abc import Callable

from sandbox.nvidia.kernel import capabilities, health, memory, readings
from sandbox.nvidia.kernel.cgroups import Cgroup
from sandbox.nvidia.kernel.codes import Nvml, Refused
from sandbox.nvidia.kernel.limits import UNLIMITED
from sandbox.nvidia.kernel.programs import smi_mig
from sandbox.nvidia.kernel.programs.invocation import Failure, Invocation, Parser
from sandbox.nvidia.kernel.state import ComputeMode, Gpu, find_gpu
from sandbox.nvidia.spec import MIB

_TIME_SLICES = ("Default", "Short", "Medium", "Long")
_COMPUTE_MODES = {name: mode for mode in ComputeMode for name in (mode.name, str(mode.value))}
_UNKNOWN = "[N/A]"
_ALIASES = {"gpu_uuid": "uuid", "gpu_name": "name", "gpu_bus_id": "pci.bus_id"}


def _parser() -> Parser:
    parser = Parser(prog="nvidia-smi")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("-c", "--compute-mode", type=str.upper, choices=_COMPUTE_MODES)
    parser.add_argument("-r", "--gpu-reset", action="store_true")
    parser.add_argument("-mig", "--multi-instance-gpu", choices=["0", "1"])
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    commands = parser.add_subparsers(dest="command")
    smi_mig.add_arguments(commands.add_parser("mig"))
    policy = commands.add_parser("compute-policy")
    policy.add_argument("-i", "--id")
    action = policy.add_mutually_exclusive_group(required=True)
    action.add_argument("-l", "--list", action="store_true")
    action.add_argument("--set-timeslice", type=int, choices=range(len(_TIME_SLICES)))
    limits = commands.add_parser("memory-limits")
    limits.add_argument("-i", "--id", required=True)
    limits.add_argument("-n", "--namespace", required=True)
    limits.add_argument("--set", action="store_true")
    limits.add_argument("--get", action="store_true")
    limits.add_argument("--soft-limit", default="default")
    limits.add_argument("--hard-limit", default="default")
    return parser


_PARSER = _parser()


def main(invocation: Invocation) -> str:
    """Its exit status on failure is the NVML code, as the real program's is."""
    try:
        options = _PARSER.parse_args(invocation.args)
    except Failure as failure:
        raise Failure(str(failure), Nvml.INVALID_ARGUMENT) from failure
    action = _choose_action(options)
    try:
        lines = action(invocation, options, _select_gpus(invocation, options.id))
    except Refused as refusal:
        raise Failure(f"nvidia-smi failed: {refusal}", min(refusal.code, 255)) from refusal
    finally:
        invocation.driver.capability_files.follow(invocation.driver.mig_layouts)
    on_host = invocation.request.devices is None
    if action in (_list, _table) and on_host and any(gpu.mig.enabled for gpu in invocation.driver.gpus):
        invocation.driver.capability_files.make_nodes()
    return "".join(f"{line}\n" for line in lines)


def _choose_action(
    options: argparse.Namespace,
) -> Callable[[Invocation, argparse.Namespace, list[Gpu]], list[str]]:
    if options.command == "mig":
        return smi_mig.change_layout
    if options.multi_instance_gpu:
        return smi_mig.set_mode
    if options.command:
        return _compute_policy if options.command == "compute-policy" else _memory_limits
    if options.compute_mode:
        return _set_compute_mode
    if options.gpu_reset:
        return _reset
    if options.query_gpu:
        return _query
    return _list if options.list_gpus else _table


def _select_gpus(invocation: Invocation, names: str | None) -> list[Gpu]:
    visible = invocation.driver.visible_gpus(invocation.request)
    present = [gpu for gpu in visible if not gpu.health.lost]
    named = [find_gpu(visible, name) for name in names.split(",")] if names else [*present]
    gpus = [gpu for gpu in named if gpu]
    if not gpus or None in named:
        raise Failure("No devices were found", Nvml.NOT_FOUND)
    if any(gpu.health.lost for gpu in gpus):
        raise Refused(Nvml.GPU_IS_LOST)
    return gpus


def _check_root(invocation: Invocation) -> None:
    if invocation.caller.uid != 0:
        raise Refused(Nvml.NO_PERMISSION)


def _fields(invocation: Invocation, gpu: Gpu) -> dict[str, tuple[object, str]]:
    """Each field's value, which is None if the GPU has none, and its unit."""
    driver = invocation.driver
    visible = driver.visible_gpus(invocation.request)
    sizes = vars(readings.read_memory(driver, gpu, invocation.caller))
    busy, memory_busy = (None, None) if gpu.mig.enabled else readings.read_utilization(driver, gpu)
    modes = (None, None) if gpu.model.mig == "absent" else ("Disabled", "Enabled")
    hidden = gpu.model.unified_memory or (
        gpu.mig.enabled and not capabilities.may_monitor(invocation.request)
    )
    return {
        "index": (visible.index(gpu), ""),
        "count": (len(visible), ""),
        "uuid": (gpu.uuid, ""),
        "name": (gpu.model.name, ""),
        "pci.bus_id": (gpu.spec.bus_id, ""),
        "driver_version": (driver.spec.release.version, ""),
        "compute_cap": ("{}.{}".format(*gpu.model.compute_capability), ""),
        "compute_mode": (gpu.compute_mode.name.title(), ""),
        "mig.mode.current": (modes[gpu.mig.enabled], ""),
        "mig.mode.pending": (modes[gpu.mig.pending], ""),
        "utilization.gpu": (busy, "%"),
        "utilization.memory": (memory_busy, "%"),
        "ecc.errors.uncorrected.volatile.total": (gpu.health.uncorrected_errors, ""),
        **{f"memory.{name}": (None if hidden else size // MIB, "MiB") for name, size in sizes.items()},
    }


def _show(value: object, unit: str) -> str:
    return _UNKNOWN if value is None else f"{value} {unit}".rstrip()


def _list(invocation: Invocation, _: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    visible = invocation.driver.visible_gpus(invocation.request)
    lines = []
    for gpu in gpus:
        lines.append(f"GPU {visible.index(gpu)}: {gpu.model.name} (UUID: {gpu.uuid})")
        lines += [
            f"  MIG {device.profile_name:<11} Device {index:2}: (UUID: {device.uuid})"
            for index, device in gpu.mig_devices_shown(invocation.request).items()
        ]
    return lines


def _query(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    style = {word.strip() for word in options.format.split(",")}
    if "csv" not in style or style - {"csv", "noheader", "nounits"}:
        raise Failure("--query-gpu needs --format=csv[,noheader][,nounits]", Nvml.INVALID_ARGUMENT)
    names = [_ALIASES.get(name.strip(), name.strip()) for name in options.query_gpu.split(",")]
    rows = [_fields(invocation, gpu) for gpu in gpus]
    for name in names:
        if name not in rows[0]:
            raise Failure(f'Field "{name}" is not a valid field to query.', Nvml.INVALID_ARGUMENT)
    header = [f"{name} [{unit}]" if (unit := rows[0][name][1]) else name for name in names]
    body = [
        [_show(row[name][0], "" if "nounits" in style else row[name][1]) for name in names] for row in rows
    ]
    return [", ".join(line) for line in (body if "noheader" in style else [header, *body])]


def _table(invocation: Invocation, _: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    release = invocation.driver.spec.release
    cuda = f"{release.cuda // 1000}.{release.cuda % 1000 // 10}"
    title = [f"NVIDIA-SMI {release.version}   Driver Version: {release.version}   CUDA Version: {cuda}"]
    devices = [f"GPU  {'Name':<22}{'Memory-Usage':>21}{'GPU-Util':>9}{'Compute M.':>18}"]
    processes = [f"GPU  {'PID':>8}  Type  {'Process name':<42}{'GPU Memory':>12}"]
    for gpu in gpus:
        shown = {name: _show(*field) for name, field in _fields(invocation, gpu).items()}
        usage = " / ".join(shown[name].replace(" ", "") for name in ("memory.used", "memory.total"))
        devices.append(
            f"{shown['index']:>3}  {gpu.model.name:<22}{usage:>21}"
            f"{shown['utilization.gpu']:>9}{shown['compute_mode']:>18}"
        )
        processes += [
            f"{shown['index']:>3}  {process.pid:>8}  {'M+C' if process.shares_context else 'C':>4}  "
            f"{process.caller.command.partition(' ')[0][-42:]:<42}{process.memory // MIB:>9}MiB"
            for process in readings.read_processes(invocation.driver, gpu, invocation.caller)
        ]
    rule = f"+{'-' * 77}+"
    boxes = ([*(f"| {line:<75} |" for line in box), rule] for box in (title, devices, processes))
    return [rule, *(line for box in boxes for line in box)]


def _set_compute_mode(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    _check_root(invocation)
    mode = _COMPUTE_MODES[options.compute_mode]
    for gpu in gpus:
        gpu.compute_mode = mode
    return [*(f"Set compute mode to {mode.name} for GPU {gpu.spec.bus_id}." for gpu in gpus), "All done."]


def _reset(invocation: Invocation, _: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    _check_root(invocation)
    driver = invocation.driver
    for gpu in gpus:
        if gpu.is_monitored or driver.is_in_use(gpu):
            raise Refused(Nvml.IN_USE, f"GPU {gpu.spec.bus_id} is in use by another client")
    for gpu in gpus:
        health.reset(gpu)
    return [*(f"GPU {gpu.spec.bus_id} was successfully reset." for gpu in gpus), "All done."]


def _compute_policy(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    if options.list:
        return ["GPU  Timeslice", *(f"{gpu.spec.index:>3}  {_TIME_SLICES[gpu.time_slice]}" for gpu in gpus)]
    _check_root(invocation)
    for gpu in gpus:
        gpu.time_slice = options.set_timeslice
    return [f"Set timeslice to {_TIME_SLICES[gpu.time_slice]} for GPU {gpu.spec.bus_id}." for gpu in gpus]


def _memory_limits(invocation: Invocation, options: argparse.Namespace, gpus: list[Gpu]) -> list[str]:
    driver, cgroup = invocation.driver, _open_cgroup(invocation, options.namespace)
    lines = []
    for gpu in gpus:
        if options.get:
            memory.check_limits_supported(driver, gpu, cgroup)
            sizes = ["max" if size == UNLIMITED else f"{size // MIB} MiB" for size in gpu.limits.get(cgroup)]
            lines.append(
                "namespace: {}\nsoft limit: {}\nhard limit: {}\ncurrent used: {}".format(
                    options.namespace, *sizes
                )
            )
        else:
            soft, hard = _parse_limit(options.soft_limit, 0), _parse_limit(options.hard_limit, UNLIMITED)
            memory.set_limit(driver, invocation.caller.uid, gpu, cgroup, soft, hard)
    return lines


def _open_cgroup(invocation: Invocation, name: str) -> Cgroup:
    try:
        with invocation.caller.permissions():
            identity = invocation.caller.path(name).stat()
    except OSError as error:
        raise Refused(Nvml.OPERATING_SYSTEM, f"{name}: {error.strerror}") from error
    cgroup = invocation.driver.cgroups.find(name, identity.st_dev, identity.st_ino)
    if cgroup is None:
        raise Refused(Nvml.OPERATING_SYSTEM, f"{name} is not a cgroup v2 directory")
    return cgroup


def _parse_limit(text: str, default: int) -> int:
    if text in ("max", "default"):
        return UNLIMITED if text == "max" else default
    if not text.isdecimal() or int(text) * MIB > UNLIMITED:
        raise Refused(Nvml.INVALID_ARGUMENT, f"a limit is a number of MiB, max or default, not {text!r}")
    return int(text) * MIB
