"""MPS's logs, and the SELinux labels of its directories."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kubelet_plugin.mps import logs, selinux, supervisor
from kubelet_plugin.mps.layout import Layout


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_large_log_is_emptied_under_its_writer_and_its_end_is_kept(tmp_path, mode):
    (tmp_path / "shared").mkdir()
    path, older = tmp_path / "shared/server.log", tmp_path / "shared/server.log.1"
    with path.open(mode, buffering=0) as writer:
        writer.write(b"x" * 3 * logs.LARGEST_FILE + b"end")
        logs.cap_files(tmp_path)
        writer.write(b"later")
        logs.cap_files(tmp_path)
    assert older.read_bytes() == b"x" * (logs.LARGEST_FILE - 3) + b"end"
    assert path.read_bytes().lstrip(b"\0") == b"later"


def test_only_the_talk_about_our_own_questions_is_routine():
    routine = ["Accepting connection...", "NEW UI", "Cmd:get_server_status 95", "95", "UI closed"]
    news = ["Starting new server 95 for user 0", "Server 95 exited with status 1", "Cmd:quit", "FAULT"]
    prefix = "[2026-05-31 23:48:21.671 Control 11107] "
    assert [line for line in routine + news if logs.is_routine(prefix + line)] == routine


def label(path):
    name = "security.selinux"
    has_one = name in os.listxattr(path, follow_symlinks=False)
    return os.getxattr(path, name, follow_symlinks=False).rstrip(b"\0") if has_one else None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may set a security attribute")
def test_the_pipe_directory_is_labelled_under_selinux_and_no_link_is_followed(tmp_path, monkeypatch):
    layout, outside = Layout(tmp_path), tmp_path / "outside"
    layout.make_pipe_directory("shared/claim")
    outside.mkdir()
    (layout.pipe / "shared/claim/link").symlink_to(outside)
    monkeypatch.chdir(layout.pipe / "shared/claim")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("control")
    inside = [layout.pipe / name for name in ("", "shared", "shared/claim", "shared/claim/control")]

    for enabled in (False, True):
        monkeypatch.setattr(selinux, "is_enabled", lambda enabled=enabled: enabled)
        supervisor._open_to_containers(layout, with_shared_memory=False)
        assert {label(path) == b"system_u:object_r:container_file_t:s0" for path in inside} == {enabled}
    assert label(outside) == label(tmp_path) != selinux.CONTAINER_FILE


def test_a_label_that_cannot_be_set_is_reported(tmp_path, caplog):
    selinux.label_for_containers(tmp_path / "absent")
    assert "confined containers cannot reach MPS" in caplog.text


def test_only_a_directory_mounted_for_mps_counts_as_its_own_shared_memory():
    hosts = "26 24 0:22 / /dev/shm rw,nosuid,nodev shared:3 - tmpfs tmpfs rw\n"
    ours = "910 26 0:22 /gpufrac-mps /dev/shm rw,nosuid,nodev - tmpfs tmpfs rw\n"
    assert [supervisor.has_own_shared_memory(text) for text in ("", hosts, hosts + ours)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("announced", "has_configuration", "protocol"),
    [({}, False, 2), ({}, True, 3), ({"protocol": 3}, False, 3), ({"protocol": 2}, True, 2)],
)
def test_the_protocol_is_known_of_a_supervisor_that_announces_none(
    tmp_path, announced, has_configuration, protocol
):
    layout = Layout(tmp_path)
    if has_configuration:
        (tmp_path / "daemon.toml").touch()
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(str(layout.ready_socket))
        listener.listen()
        answer = pool.submit(layout.protocol)
        with listener.accept()[0] as connection:
            connection.sendall(json.dumps({"generation": "first"} | announced).encode())
        assert answer.result() == protocol
