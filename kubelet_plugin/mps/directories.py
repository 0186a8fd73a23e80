"""Keeps the pipe directories that containers have mounted, while the daemon makes them again.

A bind mount of a deleted directory stays empty, and a client that finds it empty silently runs without MPS.
Nothing documents whether the daemon reuses, replaces or refuses a directory that is already there, so it is
never shown one. Callers hold the layout's lock.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.mps.layout import Layout


@contextmanager
def set_aside(layout: Layout, server: str, namespace: str | None = None) -> Iterator[None]:
    """Within the block a namespace has no directory, or without `namespace` the server has none."""
    try:
        with _explained():
            for path in [layout.pipe / server / namespace] if namespace else layout.pipe.glob(f"{server}/*"):
                if path.is_dir() and not path.is_symlink() and path.name != "default":
                    layout.set_aside.mkdir(exist_ok=True)
                    path.rename(layout.set_aside / f"{server}.{path.name}")
            if not namespace:
                shutil.rmtree(layout.pipe / server, ignore_errors=True)
        yield
    finally:
        put_back(layout)


def put_back(layout: Layout) -> None:
    """Gives each directory its place again, and the daemon's new sockets. Also recovers after a crash."""
    with _explained():
        for kept in list(layout.set_aside.glob("*")):
            server, _, namespace = kept.name.partition(".")
            layout.make_pipe_directory(server)
            path = layout.pipe / server / namespace
            if path.is_dir():
                for entry in path.iterdir():
                    (kept / entry.name).unlink(missing_ok=True)
                    (kept / entry.name).hardlink_to(entry)
                # Moved, not deleted: a container that started just now has mounted this one.
                shutil.rmtree(replaced := _replaced(layout, f"{server}/{namespace}"), ignore_errors=True)
                replaced.parent.mkdir(exist_ok=True)
                path.rename(replaced)
            kept.rename(path)


def remove(layout: Layout, directory: str) -> None:
    name = directory.replace("/", ".")
    for path in (layout.pipe / directory, layout.set_aside / name, _replaced(layout, directory)):
        shutil.rmtree(path, ignore_errors=True)


def _replaced(layout: Layout, directory: str) -> Path:
    return layout.directory / "replaced" / directory.replace("/", ".")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GpufracError(f"cannot move an MPS pipe directory: {error}") from error
