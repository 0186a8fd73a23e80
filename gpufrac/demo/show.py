"""The demo from start to end: a sandbox of its own, the scenes, and nothing left however it ends."""

import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dra_driver.errors import GpufracError
from gpufrac.demo.scenes import SCENES, Scene
from gpufrac.demo.screen import Screen, gib
from gpufrac.demo.stage import Stage
from sandbox import collector
from sandbox.client import Sandbox
from sandbox.settings import Settings

_SETTINGS = Settings(gpus="h100=8", env=dict.fromkeys(("plugin", "controller"), collector.ENVIRONMENT))


class _Signals:
    """The first signal interrupts the demo. None interrupts the clean-up."""

    def __init__(self) -> None:
        self.received = 0
        self.armed = True
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.armed:
            self.armed, self.received = False, number
            raise KeyboardInterrupt


def run_demo(toolkit_bin: str | None = None, runtime_bin: str | None = None) -> int:
    """Returns the exit status."""
    started, screen, signals = time.monotonic(), Screen(), _Signals()
    settings = dataclasses.replace(_SETTINGS, toolkit_bin=toolkit_bin, runtime_bin=runtime_bin)
    try:
        screen.heading("gpufrac demo")
        screen.say("The GPUs are simulated, and so is the NVIDIA driver that enforces the limits.", "bold")
        screen.say("Kubernetes, the containers and gpufrac are real, in a sandbox on this machine.")
        screen.gap()
        with screen.live(), _stage(settings, screen, signals) as stage:
            gpus = stage.gpus()
            screen.say(
                f"Up after {time.monotonic() - started:.0f} s: one node, "
                f"with {len(gpus)} x {gpus[0].product} of {gib(gpus[0].memory)} each."
            )
            play(stage, screen)
    except KeyboardInterrupt:
        screen.say("Interrupted. The sandbox is gone.")
        return 128 + signals.received
    screen.say(f"Done in {time.monotonic() - started:.0f} s, and the sandbox is gone.")
    screen.say("To try things in one yourself, start with `gpufrac sandbox --help`.")
    return 0


def play(stage: Stage, screen: Screen, scenes: tuple[Scene, ...] = SCENES) -> None:
    for scene in scenes:
        if scene.early:
            stage.apply(scene.early)
    for number, scene in enumerate(scenes, start=1):
        screen.heading(f"{number}/{len(scenes)} {scene.title}", scene.files and f"examples/{scene.files}")
        try:
            scene.play(stage, screen)
        except (GpufracError, OSError, subprocess.TimeoutExpired) as error:
            raise GpufracError(f'The scene "{scene.title}" failed: {error}\n\n{stage.evidence()}') from error


@contextmanager
def _stage(settings: Settings, screen: Screen, signals: _Signals) -> Iterator[Stage]:
    # The sandbox would pass these on, and they could turn the traces off or send them elsewhere.
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory(prefix="gpufrac-demo-", ignore_cleanup_errors=True) as state,
        Sandbox(Path(state), screen.step) as sandbox,
    ):
        try:
            screen.doing("Starting the sandbox")
            sandbox.up(settings)
            spans = collector.Collector()
            with spans.listening(sandbox.new_socket):
                yield Stage(sandbox, spans, screen)
        finally:
            signals.armed = False
            screen.gap()
            screen.doing("Taking the sandbox down")
