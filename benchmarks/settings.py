"""The controller's settings that the packing benchmarks compare, and a fresh cluster for each."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sandbox.client import Sandbox
from sandbox.settings import Settings

# The controller's arguments.
SETTINGS = {
    "default": [],
    "steer": ["--steer-other-pods"],
    "steer-defragment": ["--steer-other-pods", "--defragment"],
    "pack": ["--placement=pack"],
    "pack-plain": ["--placement=pack", "--plain-claims"],
    "spread": ["--placement=spread"],
    "none": ["--placement=none"],
}
# Memory for time: nothing here is timed, and collecting garbage is much of what the control plane does.
_LESS_CPU = {name: {"GOGC": "400"} for name in ("etcd", "apiserver", "controller-manager", "scheduler")}


@contextmanager
def control_plane(controller_args: Sequence[str]) -> Iterator[Sandbox]:
    """A sandbox whose own node is stopped, for a `Fleet` to join."""
    # Every watch breaks when a sandbox goes down.
    logging.getLogger("dra_driver.watching").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as state, Sandbox(Path(state)) as sandbox:
        sandbox.up(Settings(gpus="h100=1", args={"controller": controller_args}, env=_LESS_CPU))
        sandbox.stop("node")
        yield sandbox
