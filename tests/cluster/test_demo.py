"""`gpufrac demo`, as a user runs it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.errors import GpufracError
from gpufrac.demo.scenes import SCENES
from gpufrac.demo.screen import Screen
from gpufrac.demo.show import play
from gpufrac.demo.stage import Stage
from sandbox.collector import Collector
from sandbox.state import State
from tests.cluster.harness import PROGRAM_FLAGS
from tests.cluster.node import driver

DEMO = [sys.executable, "-m", "gpufrac", "demo", *PROGRAM_FLAGS]


@contextlib.contextmanager
def starting_demo(folder, **environment):
    """Yields the demo, and its output so far, as its sandbox begins to boot. Then checks what it left."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "FORCE_COLOR")}
    with subprocess.Popen(
        DEMO,
        env=inherited | {"TMPDIR": str(folder), "PYTHONUTF8": "1", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    ) as demo:
        try:
            output = ""
            while "Starting etcd" not in output:
                line = demo.stdout.readline()
                assert line, output
                output += line
            [state] = folder.iterdir()
            assert State(state).cgroups()
            assert processes_naming(state)
            yield demo, output
        finally:
            demo.terminate()
    assert not State(state).cgroups()
    assert not processes_naming(state)
    assert not list(folder.iterdir())


def processes_naming(path):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [command] * (os.fsencode(path) in command.read_bytes())
    return found


def test_the_demo_tells_its_story_in_a_pipe_and_leaves_nothing(tmp_path):
    # The user's own tracing settings must not keep the last scene from its spans.
    with starting_demo(tmp_path, OTEL_SDK_DISABLED="true") as (demo, output):
        output += demo.stdout.read()
        assert demo.wait() == 0, output

    assert "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 80
    assert output.count("✓") == len(SCENES)
    flowing = " ".join(output.replace("│", "").split())
    for pattern in (
        "The GPUs are simulated",
        "GPU 0 █+▒+·+ 64Gi of 78.1Gi time-slicing █ trainer ▒ notebook",
        "trainer 0 48Gi 48Gi 48Gi notebook 0 16Gi 16Gi 16Gi",
        # The runtime may log its standard error ahead of its standard output.
        "The log of greedy, which sees 4Gi .* CUDA_ERROR_OUT_OF_MEMORY",
        "latecomer claims 32Gi of GPU 0, which has 14.1Gi left.* cannot allocate .* █ latecomer ▒ notebook",
        "Evicted to make room for pod urgent, whose priority is 1000.* █ urgent ▒ notebook",
        "gpufrac resize notebook --request=20Gi .* CUDA now shows it 20Gi, and it has not restarted",
        "chat-server 40Gi 40Gi 75% 98 embedding-server 8Gi 8Gi 25% 32",
        "Container app was evicted from the GPU",
        r"inference-server \d,\d,\d,\d 40Gi 60Gi 60Gi development-job \d,\d 39.1Gi 62.5Gi 62.5Gi",
        "translate controller .* guard .* prepare plugin .* fetch .* mps .* cdi .* limit .* unprepare",
        "the sandbox is gone",
    ):
        assert re.search(pattern, flowing), f"{pattern}\n{output}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_during_the_start_leaves_nothing(tmp_path, number):
    with starting_demo(tmp_path) as (demo, _):
        os.killpg(demo.pid, number)  # As a terminal sends it.
        assert demo.stdout.readline() == "\n"
        os.killpg(demo.pid, number)  # An impatient second one, during the clean-up.
        assert demo.stdout.read().strip() == "Interrupted. The sandbox is gone."
        assert demo.wait() == 128 + number


def test_the_demo_fails_where_limits_do_not_hold(cluster):
    screen = Screen()
    driver(cluster).enforce(False)
    try:
        with pytest.raises(GpufracError, match=r'The scene ".*" failed: expected'):
            play(Stage(cluster.sandbox, Collector(), screen, cluster.namespace), screen, SCENES[:2])
    finally:
        driver(cluster).enforce(True)
