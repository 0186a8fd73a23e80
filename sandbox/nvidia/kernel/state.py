"""Everything that the driver remembers until the next reboot."""

from __future__ import annotations

import socket
import time
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from sandbox.nvidia.kernel import capabilities
from sandbox.nvidia.kernel.caller import Caller
from sandbox.nvidia.kernel.cgroups import Addresses, Cgroup, Hierarchy
from sandbox.nvidia.kernel.codes import Cuda
from sandbox.nvidia.kernel.instances import GpuInstance, Mig, MigDevice
from sandbox.nvidia.kernel.limits import DmemLimits, Limits, MiscLimits
from sandbox.nvidia.kernel.loop import Connection, Loop, Request
from sandbox.nvidia.spec import MIB, DriverSpec, GpuSpec

NO_INSTANCE = 0xFFFFFFFF


class ComputeMode(IntEnum):
    DEFAULT = 0
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


@dataclass
class Health:
    lost: bool = False
    corrected_errors: int = 0
    uncorrected_errors: int = 0
    recovery_action: int = 0


class Gpu:
    def __init__(self, spec: GpuSpec, limits: Limits) -> None:
        self.spec = spec
        self.model = spec.model
        self.uuid = spec.uuid
        self.capacity = (self.model.total_mib - self.model.reserved_mib) * MIB
        self.limits = limits
        self.pinned = 0
        self.managed = 0
        self.compute_mode = ComputeMode.DEFAULT
        self.time_slice = 0
        self.health = Health()
        self.mig = Mig(spec)
        self.hung = False
        self.limit_failure = 0
        # Until the fabric manager has registered it with the NVSwitches.
        self.awaits_fabric = False
        # The processes that have a handle on it, until they shut NVML down.
        self.nvml_clients: set[Caller] = set()
        # Work that has ended: when, in microseconds, and whose. The driver keeps only its latest samples.
        self.past_work: deque[tuple[int, Process]] = deque(maxlen=100)

    @property
    def used(self) -> int:
        """Managed memory fills whatever is free, and is paged out when someone else needs the room."""
        return min(self.capacity, self.pinned + self.managed)

    @property
    def is_monitored(self) -> bool:
        return any(client.command for client in self.nvml_clients)

    def name_of(self, device: MigDevice | None) -> str:
        return f"{self.model.name} MIG {device.profile_name}" if device else self.model.name

    def mig_devices_usable(self, request: Request) -> list[MigDevice]:
        return [device for device in self.mig.devices if capabilities.may_use(request, self.spec, device)]

    def mig_devices_shown(self, request: Request) -> dict[int, MigDevice]:
        """By index. A container counts its own from 0."""
        if capabilities.may_monitor(request):
            return {device.index: device for device in self.mig.devices}
        return dict(enumerate(self.mig_devices_usable(request)))


@dataclass(frozen=True)
class Allocation:
    gpu: Gpu
    size: int
    accounts: tuple[Hashable, ...] = ()
    managed: bool = False


@dataclass(eq=False)
class Process:
    """A process that has initialised CUDA. Once `error` is set, every later call returns it."""

    caller: Caller
    cgroup: Cgroup
    gpus: list[Gpu]
    contexts: Counter[Gpu] = field(default_factory=Counter)
    allocations: dict[int, Allocation] = field(default_factory=dict)
    error: Cuda | None = None
    daemon: MpsDaemon | None = None  # set for every MPS client, even one with a context of its own
    namespace: MpsNamespace | None = None  # set when it shares a server's context
    accounted: bool = False  # whether it takes part in reclaim
    thread_percentage: float = 100
    pinned_limits: dict[Gpu, int] = field(default_factory=dict)
    resting_on: set[Gpu] = field(default_factory=set)  # where it has waited for all its work to end
    mig_device: MigDevice | None = None  # if set, all that it sees of its one GPU

    def works_on(self, gpu: Gpu) -> bool:
        """Nothing computes here, so memory beyond the context stands for work, until that is waited for."""
        holds_data = sum(held.gpu is gpu for held in self.allocations.values()) > 1
        return holds_data and not self.error and gpu not in self.resting_on

    def finish_work(self, gpu: Gpu) -> None:
        if self.works_on(gpu):
            gpu.past_work.append((time.time_ns() // 1000, self))
        self.resting_on.add(gpu)

    def memory_on(self, gpu: Gpu) -> int:
        return sum(held.size for held in self.allocations.values() if held.gpu is gpu and not held.managed)


@dataclass
class MpsSettings:
    """Limits for clients that connect later. Pinned limits are by GPU; the key None stands for all."""

    pinned_limits: dict[Gpu | None, int] = field(default_factory=dict)
    thread_percentage: float | None = None
    priority: int | None = None


@dataclass
class MpsFeatures:
    memacct: bool = True
    audit_log: bool = False
    context_share: bool = True
    default_socket: bool = True  # whether clients of the daemon's own socket share a context


@dataclass(eq=False)
class MpsNamespace:
    name: str
    server: MpsServer
    settings: MpsSettings = field(default_factory=MpsSettings)

    @property
    def directory(self) -> Path:
        return self.server.directory / self.name


@dataclass(eq=False)
class MpsServer:
    """`connection` is None until the server's process has started."""

    name: str
    daemon: MpsDaemon
    uid: int
    allowed_devices: list[str]
    namespaces: dict[str, MpsNamespace] = field(default_factory=dict)
    connection: Connection | None = None
    gpus: list[Gpu] = field(default_factory=list)

    @property
    def directory(self) -> Path:
        return self.daemon.directory / self.name

    @property
    def default_namespace(self) -> MpsNamespace:
        return self.namespaces["default"]

    @property
    def pid(self) -> int:
        """As its daemon sees it; 0 while it starts."""
        return self.daemon.caller.pid_of(self.connection.caller) if self.connection else 0


@dataclass(eq=False)
class MpsDaemon:
    """Its paths are as the daemon's own process sees them."""

    connection: Connection
    directory: Path
    log_directory: Path
    protocol: int
    multiuser: bool
    gpus: list[Gpu]
    features: MpsFeatures
    servers: dict[str, MpsServer] = field(default_factory=dict)
    defaults: MpsSettings = field(default_factory=MpsSettings)

    @property
    def caller(self) -> Caller:
        return self.connection.caller

    def log(self, message: str, file: str = "control.log") -> None:
        with suppress(OSError), self.caller.permissions():
            path = self.caller.path(self.log_directory / file)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as log:
                print(time.strftime("[%Y-%m-%d %H:%M:%S]"), message, file=log)


@dataclass(frozen=True)
class MpsSocket:
    """A `control` socket: a namespace's, or the daemon's own."""

    daemon: MpsDaemon
    namespace: MpsNamespace | None
    path: Path


@dataclass
class EventSet:
    masks: dict[Gpu, int] = field(default_factory=dict)
    # The GPU, the event's type and data, and the IDs of a GPU instance and a compute instance.
    pending: deque[tuple[Gpu, int, int, int, int]] = field(default_factory=deque)
    hears_instances: bool = True


class Driver:
    def __init__(self, spec: DriverSpec, loop: Loop, root: Path = Path("/run/nvidia/driver")) -> None:
        self.spec = spec
        self.loop = loop
        self.capability_files = capabilities.CapabilityFiles(root)
        self.enforce = spec.enforce
        self.start_hangs = False
        self.cgroups = Hierarchy()
        addresses = Addresses(self.cgroups)
        self.gpus = [
            Gpu(gpu, DmemLimits() if spec.backend == "dmem" else MiscLimits(addresses)) for gpu in spec.gpus
        ]
        # The code that an NVML function returns instead of working, on one GPU or with None on all.
        self.failing_calls: dict[tuple[str, Gpu | None], int] = {}
        self.failures_served: Counter[tuple[str, Gpu | None]] = Counter()
        self.processes: dict[Connection, Process] = {}
        self.event_sets: dict[Connection, EventSet] = {}
        self.daemons: dict[Connection, MpsDaemon] = {}
        self.mps_sockets: dict[socket.socket, MpsSocket] = {}
        self.starting_servers: dict[str, MpsServer] = {}

    @property
    def mig_layouts(self) -> list[tuple[GpuSpec, Mig]]:
        return [(gpu.spec, gpu.mig) for gpu in self.gpus]

    def visible_gpus(self, request: Request) -> list[Gpu]:
        if request.devices is None:
            return self.gpus
        if "nvidiactl" not in request.devices:
            return []
        return [gpu for gpu in self.gpus if gpu.spec.device_node in request.devices]

    def cuda_gpus(self, request: Request, among: list[Gpu]) -> list[Gpu]:
        """What CUDA enumerates. CUDA_VISIBLE_DEVICES counts up to its first entry that names nothing."""
        visible = self.visible_gpus(request)
        gpus = [gpu for gpu in among if gpu in visible and not gpu.health.lost and not gpu.mig.enabled]
        if "CUDA_VISIBLE_DEVICES" not in request.environment:
            return gpus
        chosen: list[Gpu] = []
        for name in request.environment["CUDA_VISIBLE_DEVICES"].split(","):
            gpu = find_gpu(gpus, name.strip())
            if gpu is None or gpu in chosen:
                break
            chosen.append(gpu)
        return chosen

    def cuda_mig_device(self, request: Request) -> tuple[Gpu, MigDevice] | None:
        """CUDA enumerates one MIG device at most, and then no other device."""
        gpus = [gpu for gpu in self.visible_gpus(request) if not gpu.health.lost]
        usable = [(gpu, device) for gpu in gpus for device in gpu.mig_devices_usable(request)]
        if "CUDA_VISIBLE_DEVICES" not in request.environment:
            return next(iter(usable), None)
        name = request.environment["CUDA_VISIBLE_DEVICES"].split(",")[0].strip()
        if name == "0" and not self.cuda_gpus(request, gpus):
            return next(iter(usable), None)
        return next(((gpu, device) for gpu, device in usable if name in (device.uuid, gpu.uuid)), None)

    def free_and_total_in(self, gpu: Gpu, instance: GpuInstance) -> tuple[int, int]:
        inside = gpu.mig.devices_in(instance)
        used = sum(
            process.memory_on(gpu) for process in self.processes_on(gpu) if process.mig_device in inside
        )
        return instance.capacity - used, instance.capacity

    def is_in_use(self, gpu: Gpu) -> bool:
        return bool(self.processes_on(gpu)) or any(gpu in server.gpus for server in self.servers())

    def processes_on(self, gpu: Gpu) -> list[Process]:
        """Those with a context there, oldest first."""
        return [process for process in self.processes.values() if gpu in process.contexts]

    def servers(self) -> list[MpsServer]:
        return [server for daemon in self.daemons.values() for server in daemon.servers.values()]

    def clients_of(self, server: MpsServer) -> list[Process]:
        sharing = self.processes.values()
        return [process for process in sharing if process.namespace and process.namespace.server is server]

    def is_faulted(self, server: MpsServer) -> bool:
        """A server recovers when the last client that a fault reached has gone."""
        return any(client.error for client in self.clients_of(server))


def find_gpu(gpus: list[Gpu], name: str) -> Gpu | None:
    """The GPU that an ordinal, a UUID or an unambiguous start of a UUID names."""
    if name.isdecimal():
        return gpus[int(name)] if int(name) < len(gpus) else None
    matches = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None
