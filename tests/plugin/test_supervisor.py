"""`gpufrac mps`, on the simulated driver."""

import os
import signal
import sys
from contextlib import suppress

import pytest

from kubelet_plugin.mps.layout import Layout, MpsDownError
from kubelet_plugin.mps.logs import LARGEST_FILE
from kubelet_plugin.records import MpsAccess
from tests.simulator.rig import Rig, needs_root, wait_until

pytestmark = needs_root


@pytest.fixture
def rig(request):
    with Rig("h100=3", version=getattr(request, "param", 615)) as rig:
        rig.layout = Layout.under(rig.directory / "state")
        rig.command = [sys.executable, "-m", "gpufrac", "mps", "--driver-root", rig.root]
        rig.command += ["--state-dir", rig.directory / "state"]
        yield rig


def generation(rig):
    with suppress(MpsDownError):
        return rig.layout.generation()


def test_a_new_daemon_has_the_old_ones_namespaces_in_the_same_directories(rig):
    rig.layout.want(MpsAccess(directory="shared/claim_30", compute_percent=30))
    rig.layout.offer_gpus(rig.uuids[:2])
    supervisor = rig.start(*rig.command)
    first = wait_until(lambda: generation(rig))
    assert "another `gpufrac mps` runs" in rig.run(*rig.command).stderr
    mounted = os.open(rig.layout.pipe / "shared/claim_30", os.O_RDONLY)

    os.kill(rig.control.state()["mps"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: generation(rig) not in (None, first))
    (server,) = rig.control.state()["mps"][0]["servers"]
    assert server["namespaces"]["claim_30"] == {"thread_percentage": 30}
    assert server["gpus"] == rig.uuids[:2]
    assert os.listdir(mounted) == ["control"]  # noqa: PTH208 - by descriptor, as a bind mount holds it
    through_the_mount = {"CUDA_MPS_PIPE_DIRECTORY": f"/proc/self/fd/{mounted}"}
    assert "sms=38 mps=on" in rig.gpu_alloc("--info", env=through_the_mount, pass_fds=[mounted]).stdout
    os.close(mounted)

    supervisor.terminate()
    assert supervisor.wait() == 0
    assert rig.control.state()["mps"] == []
    assert "is not running on this node" in rig.run(*rig.command, "--check").stderr


@pytest.mark.parametrize("rig", [580], indirect=True)
def test_a_legacy_daemon_is_told_to_quit_and_its_chatter_is_dropped(rig):
    killed = rig.start(*rig.command)
    wait_until(lambda: generation(rig))
    killed.kill()
    killed.wait()
    (orphan,) = rig.control.state()["mps"]
    log = rig.layout.logs / "control.log"
    log.write_text("chatter\n" * LARGEST_FILE)

    supervisor = rig.start(*rig.command)
    wait_until(lambda: generation(rig))
    (daemon,) = rig.control.state()["mps"]
    assert daemon["pid"] != orphan["pid"]
    supervisor.terminate()
    said = supervisor.stderr.read()
    assert ("Cmd:quit" in said, "get_server_list" in said, "NEW UI" in said) == (True, False, False)
    assert log.read_text().endswith("Exit with status 0\n")
    assert "chatter" not in log.read_text()


def test_a_daemon_that_cannot_start_gives_its_reason_and_is_tried_ever_more_slowly(rig):
    program = rig.root / "usr/bin/nvidia-cuda-mps-control"
    working = program.rename(program.with_name("working"))
    program.write_text("#!/bin/sh\necho no luck today; exit 3\n")
    program.chmod(0o755)
    supervisor = rig.start(*rig.command)
    pauses = [supervisor.stderr.readline() for _ in range(6)]
    assert [line.partition("again in ")[2].split()[0] for line in pauses if "again" in line] == [
        "0.25",
        "0.5",
        "1",
    ]
    with pytest.raises(MpsDownError, match="status 3: no luck today"):
        rig.layout.generation()

    working.replace(program)
    wait_until(lambda: generation(rig))
    supervisor.kill()
    wait_until(lambda: rig.control.state()["mps"] == [])
