"""What the commands that run until they are stopped have in common."""

import gc
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from kubelet_plugin.settings import DEV_ROOT_VARIABLE

PATH = click.Path(path_type=Path, resolve_path=False)

kubeconfig_option = click.option(
    "--kubeconfig",
    metavar="FILE",
    help="The kubeconfig file to use.  [default: $KUBECONFIG, or the pod's service account]",
)
log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The lowest severity to log. Logs are JSON lines on standard error.",
)
driver_root_option = click.option(
    "--driver-root",
    metavar="DIR",
    type=PATH,
    help="The root of the NVIDIA driver's files, as this process sees it.  [default: the GPU Operator's "
    "root, GKE's, or /]",
)
dev_root_option = click.option(
    "--dev-root",
    metavar="DIR",
    type=PATH,
    envvar=DEV_ROOT_VARIABLE,
    show_envvar=True,
    help="Where the host's / is mounted for this process. The host's /dev/nvidia* files are used when the "
    "driver root has none, as on GKE.  [default: /]",
)
state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    type=PATH,
    default="/run/gpufrac",
    help="The directory that `gpufrac plugin` and `gpufrac mps` share. It must be on a tmpfs, and have the "
    "same path on the host.",
)


@contextmanager
def loading_for_good() -> Iterator[None]:
    """For imports and the like: the collector need not search them, now or in a later pause."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def stop_on_signals() -> threading.Event:
    """An event that SIGTERM or SIGINT sets."""
    stop, (arrived, announce) = threading.Event(), os.pipe()

    def listen() -> None:
        os.read(arrived, 1)
        stop.set()

    # The kernel may give a signal to any thread. Python then runs no handler while the main thread sleeps,
    # but it does write to this pipe.
    os.set_blocking(announce, False)
    signal.set_wakeup_fd(announce)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=listen, name="signals", daemon=True).start()
    return stop
