"""Everything that an administrator can set on the plugin, and the paths that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dra_driver.names import DEFAULT_NAMESPACE, DRIVER
from dra_driver.sharing import FALLBACK_SLOTS

# A tmpfs on purpose: a reboot resets the GPUs and the kubelet prepares again, so this state lasts exactly
# as long as what it describes, and needs no fsync.
STATE_DIR = Path("/run/gpufrac")

DEV_ROOT_VARIABLE = "GPUFRAC_DEV_ROOT"

# Faults that a program can cause, or that end only that program. NVIDIA's Xid catalogue asks for no more
# than its restart, and its device plugin ignores 45 and 109 too.
APPLICATION_XIDS = frozenset({8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94, 109})


@dataclass(frozen=True)
class Settings:
    node_name: str
    namespace: str = DEFAULT_NAMESPACE
    driver_root: Path | None = None
    host_driver_root: Path | None = None
    nvidia_ctk: Path | None = None
    nvidia_cdi_hook: Path | None = None
    kubelet_dir: Path = Path("/var/lib/kubelet")
    cdi_dir: Path = Path("/var/run/cdi")
    state_dir: Path = STATE_DIR
    mps_shm_dir: Path = Path("/dev/shm")
    cgroup_backend: str | None = None
    policy: Path | None = None
    time_sliced_burst: bool = False
    allow_unenforced: bool = False
    restart_evicted: bool = True
    # The scheduler tries slots in every order before it gives up on a request, so more is not better.
    fallback_slots: int = FALLBACK_SLOTS
    health_recovery_seconds: float = 120
    status_address: str = ""
    status_port: int = 9410
    dev_root: Path | None = None
    hook_dir: Path | None = None
    application_xids: frozenset[int] = APPLICATION_XIDS
    wait_for_fabric: bool = True
    idle_after_seconds: float = 60
    mig: bool = False

    @cached_property
    def plugin_dir(self) -> Path:
        return self.kubelet_dir / "plugins" / DRIVER

    @cached_property
    def shapes_file(self) -> Path:
        return self.plugin_dir / "shapes.json"

    @cached_property
    def toolkit_file(self) -> Path:
        return self.state_dir / "toolkit.json"

    @cached_property
    def registry_dir(self) -> Path:
        return self.kubelet_dir / "plugins_registry"

    @cached_property
    def hook_program(self) -> Path:
        return (self.hook_dir or self.plugin_dir) / "gpufrac-hook"

    @cached_property
    def hook_socket(self) -> Path:
        return self.state_dir / "hook.sock"
