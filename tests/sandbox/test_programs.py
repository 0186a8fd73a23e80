"""The cache of programs, and what is said when one cannot be had."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.errors import GpufracError
from sandbox import programs


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Makes scripts on an otherwise empty PATH, with conda-forge's programs already fetched."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(programs, "conda_prefix", lambda cache, *_: cache)

    def make(**scripts):
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        return folder

    make(containerd="echo containerd v1.7.24", ctr="", busybox="echo ip", cc="echo /usr/lib/libc.a")
    make(**{"containerd-shim-runc-v2": ""})
    return make


def test_concurrent_users_fill_a_folder_once(tmp_path):
    fills = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: programs.fill_once(tmp_path / "folder", fills.append), range(8)))
    assert fills == [tmp_path / "folder"]


def test_an_interrupted_fill_is_done_again_from_nothing(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        programs.fill_once(tmp_path / "folder", interrupted)
    folder = programs.fill_once(tmp_path / "folder", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.glob("[!.]*")] == ["whole"]


def test_the_machines_own_programs_are_used_when_they_will_do(tools, tmp_path):
    found = programs.fetch(tmp_path, None, print)
    assert (found.commands["ctr"], found.busybox) == (tools() / "ctr", tools() / "busybox")


@pytest.mark.parametrize(
    ("scripts", "advice"),
    [
        ({"containerd": "echo containerd 1.6.20~ds1"}, r"containerd 1\.7\.2 or later"),
        ({"busybox": "echo ip # /lib64/ld-linux-x86-64.so.2"}, "statically linked busybox"),
        ({"cc": "echo libc.a"}, "glibc-static"),
    ],
)
def test_without_apt_a_missing_program_is_named(tools, tmp_path, scripts, advice):
    tools(**scripts)
    with pytest.raises(GpufracError, match=advice):
        programs.fetch(tmp_path, None, print)


def test_with_apt_a_missing_static_libc_is_installed(tools, tmp_path):
    installed = tmp_path / "installed"
    tools(cc=f"[ -e '{installed}' ] && echo /usr/lib/libc.a")
    tools(**{"apt-get": f"[ $2 = update ] || echo \"$@\" > '{installed}'", "dpkg-deb": ""})
    programs.fetch(tmp_path, None, print)
    assert installed.read_text().split()[-2:] == ["gcc", "libc6-dev"]


def test_kubernetes_bin_must_hold_every_server(tools, tmp_path):
    folder = tools(kubelet="")
    with pytest.raises(
        GpufracError, match="no executable kube-apiserver, kube-controller-manager, kube-scheduler"
    ):
        programs.fetch(tmp_path, str(folder), print)


@pytest.fixture
def folder_with(tmp_path):
    def make(*names, version="2.1.4"):
        folder = tmp_path / "chosen"
        folder.mkdir()
        for name in names:
            (folder / name).write_text(f"#!/bin/sh\necho {name} v{version}\n")
            (folder / name).chmod(0o755)
        return folder

    return make


CONTAINERD = ("containerd", "containerd-shim-runc-v2", "ctr")


@pytest.mark.parametrize("names", [CONTAINERD, ("runc",), ("crun",), (*CONTAINERD, "crun")])
def test_runtime_bin_replaces_just_what_it_holds(tools, folder_with, tmp_path, names):
    folder = folder_with(*names)
    commands = programs.fetch(tmp_path, None, print, str(folder)).commands
    assert {name for name, path in commands.items() if path.parent == folder} == set(names)
    assert {*CONTAINERD, "runc"} <= commands.keys()


@pytest.mark.parametrize(
    ("names", "version", "cause"),
    [
        (("docker",), "2.1.4", "no executable containerd, runc or crun"),
        (("containerd", "runc"), "2.1.4", "no executable containerd-shim-runc-v2, ctr"),
        (("runc", "crun"), "2.1.4", "both runc and crun"),
        (CONTAINERD, "1.6.20", "older than 1.7.2"),
    ],
)
def test_a_runtime_bin_that_will_not_do_is_refused(tools, folder_with, tmp_path, names, version, cause):
    with pytest.raises(GpufracError, match=cause):
        programs.fetch(tmp_path, None, print, str(folder_with(*names, version=version)))


def test_toolkit_bin_must_hold_both_programs(folder_with):
    with pytest.raises(GpufracError, match=r"no executable nvidia-cdi-hook\. Name the folder"):
        programs.toolkit_from(folder_with("nvidia-ctk"))
