"""The real hook program against the real socket server."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.errors import GpufracError
from kubelet_plugin.hook.program import install_hook
from kubelet_plugin.hook.server import HookRequest, HookServer, parse_request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the hook is a static Linux program")

HEADER = b"gpufrac-hook/1 claim-1 2\n"
STATE = json.dumps({"id": "abc", "pid": 42, "annotations": {"io.kubernetes.cri.container-name": "app"}})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("hook") / "gpufrac-hook"
    install_hook(path)
    return path


@pytest.fixture
def address(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "hook.sock"


@contextmanager
def answering_once(address, admit):
    with HookServer(address, admit) as server:
        yield
        server.handle_request()


def start(program, address, state=STATE, wait="30"):
    (address.parent / "state").write_text(state)
    with (address.parent / "state").open() as stdin:
        return subprocess.Popen(
            [program, address, wait, "claim-1", "2"], stdin=stdin, stderr=subprocess.PIPE, text=True
        )


def outcome(hook):
    _, errors = hook.communicate()
    return hook.returncode, errors


def test_the_hook_waits_for_a_plugin_that_dies_and_comes_back(program, address):
    hook, requests = start(program, address), []
    with socket.socket(socket.AF_UNIX) as dying:
        dying.bind(str(address))
        dying.listen()
        with dying.accept()[0] as connection:
            connection.makefile("rb").read()
            connection.sendall(b"ok")  # Cut short before its newline, so it is no answer.
    with answering_once(address, requests.append):
        assert address.stat().st_mode & 0o777 == 0o600
    assert outcome(hook) == (0, "")
    assert requests == [HookRequest("claim-1", 2, "abc", 42, "app", "", "", "")]


@pytest.mark.parametrize(
    ("error", "said"),
    [(GpufracError("no\nok"), "gpufrac: no ok\n"), (KeyError(7), "gpufrac: internal error: KeyError(7)\n")],
)
def test_any_failure_keeps_the_container_from_starting(program, address, error, said):
    def admit(request):
        raise error

    with answering_once(address, admit):
        hook = start(program, address)
    assert outcome(hook) == (1, said)


def test_no_plugin_or_an_oversized_state_means_no_container(program, address):
    status, said = outcome(start(program, address, wait="0"))
    assert status == 1
    assert "check the gpufrac plugin on this node" in said
    assert outcome(start(program, address, "x" * (2 << 20)))[1].endswith("larger than 1 MiB\n")


def test_a_damaged_program_is_replaced(program):
    built = program.read_bytes()
    program.write_bytes(b"")
    install_hook(program)
    assert program.read_bytes() == built


POSING = {
    f"io.kubernetes.cri.{key}": "x"
    for key in ("container-name", "sandbox-namespace", "sandbox-name", "sandbox-uid")
}


@pytest.mark.parametrize("from_pod", [{}, POSING], ids=["plain", "posing as containerd"])
def test_cri_o_names_the_pod_its_own_way(from_pod):
    names = {"container.name": "app", "pod.namespace": "team", "pod.name": "one", "pod.uid": "u"}
    own = {f"io.kubernetes.{key}": value for key, value in (names | {"cri-o.SandboxID": "s"}).items()}
    state = {"id": "abc", "pid": 42, "annotations": from_pod | own}
    assert parse_request(HEADER + json.dumps(state).encode()) == HookRequest(
        "claim-1", 2, "abc", 42, "app", "team", "one", "u"
    )


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"GET / HTTP/1.1\r\n",
        HEADER,
        HEADER + b'{"id": "a", "pid": 0}',
        HEADER + b'{"a":' * 100_000,
        bytes(2 << 20),
    ],
    ids=["empty", "HTTP", "no state", "no process", "deep", "large"],
)
def test_malformed_requests_are_refused(data):
    with pytest.raises(GpufracError):
        parse_request(data)


@given(st.integers(0, len(HEADER + STATE.encode())), st.integers(0, 5), st.binary(max_size=5))
def test_any_damage_to_a_request_is_read_or_refused(at, removed, inserted):
    good = HEADER + STATE.encode()
    with suppress(GpufracError):
        assert parse_request(good[:at] + inserted + good[at + removed :]).pid > 0


def test_hooks_that_wait_hold_up_no_other(program, tmp_path):
    all_there = threading.Barrier(12, timeout=60)
    HookServer(tmp_path / "s", lambda request: all_there.wait()).start()
    for _ in range(2):
        command = [program, tmp_path / "s", "60", "claim-1", "2"]
        state = tmp_path / "state"
        state.write_text(STATE)
        with ExitStack() as stack:
            hooks = [subprocess.Popen(command, stdin=stack.enter_context(state.open())) for _ in range(12)]
            assert [hook.wait() for hook in hooks] == [0] * 12
