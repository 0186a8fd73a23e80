"""Gives a real Prometheus a past."""

import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.repeating import poll
from sandbox import programs
from sandbox.settings import default_cache


def promtool(*arguments: str | Path) -> None:
    program = programs.prometheus(default_cache(), print)["promtool"]
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise GpufracError(f"promtool failed: {done.stdout}{done.stderr}")


def backfill(folder: Path, lines: Iterable[str]) -> None:
    """`lines` are in OpenMetrics' format. promtool reads them again for each 54 hours of the clock."""
    text = folder / "samples.txt"
    with text.open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    promtool("tsdb", "create-blocks-from", "--max-block-duration=54h", "openmetrics", text, folder / "data")
    text.unlink()


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """The URL of a Prometheus on loopback that has what was backfilled in `folder`, and scrapes nothing."""
    (folder / "empty.yaml").write_text("{}")
    log = folder / "prometheus.log"
    command: list[str | Path] = [
        programs.prometheus(default_cache(), print)["prometheus"],
        f"--config.file={folder}/empty.yaml",
        f"--storage.tsdb.path={folder}/data",
        "--storage.tsdb.retention.time=35d",
        "--web.listen-address=127.0.0.1:0",
    ]

    def address() -> str | None:
        found = re.search(r"Listening on.* address=(\S+)", text := log.read_text())
        return found[1] if found and "Server is ready" in text else None

    with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            if not (found := poll(address, 120, 0.02)):
                raise GpufracError(f"Prometheus did not start: {log.read_text()[-2000:]}")
            yield f"http://{found}"
        finally:
            server.kill()
