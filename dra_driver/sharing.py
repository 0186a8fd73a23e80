"""How the administrator wants one GPU shared."""

from dataclasses import dataclass

from dra_driver.names import Burst, Mode
from dra_driver.sizes import MIB

MOST_SHARES = 48  # MPS's limit on clients of one GPU, up to CUDA 13.0
# Slots for each GPU where the cluster has no consumable capacity.
FALLBACK_SLOTS, MOST_FALLBACK_SLOTS = 8, 32
DEFAULT_TIER = "default"
TIME_SLICES = ("default", "short", "medium", "long")  # in the order of nvidia-smi's numbers


@dataclass(frozen=True)
class Sharing:
    tier: str = DEFAULT_TIER
    modes: frozenset[Mode] = frozenset(Mode)
    max_shares: int = MOST_SHARES
    # Pays for what no container is charged for, such as MPS servers.
    headroom: int = 1024 * MIB
    # None leaves it to the plugin's own setting.
    burst: Burst | None = None
    # One of TIME_SLICES, or None to leave the GPU's own.
    time_slice: str | None = None
    # Publish this many equal, plain devices in place of one with consumable capacity.
    replicas: int | None = None
    # Keeps the slots for pods that ask for this extended resource.
    resource_name: str | None = None
    exclude: bool = False
    # Whether its tier is kept for some namespaces.
    reserved: bool = False
