"""Reads the steps of a page of the manual, and follows them as its reader would.

A `yaml` block whose first line is `# NAME.yaml` is saved under that name. In a `console` block, each line
that starts with `$ ` is run, and the lines under it must be in its output, where `...` stands for anything.
"""

import re
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"

# A reader would try these again after a moment. Anything else gets one try.
_ONLY_READS = re.compile(
    r"kubectl (get|logs|wait|auth) |gpufrac (status|explain|top|usage|doctor|defrag$)|.* --dry-run",
)
_SHOWS_A_FAILURE = re.compile(r"Error: |exit code|blocked")


@dataclass(frozen=True)
class File:
    name: str
    text: str


@dataclass(frozen=True)
class Command:
    line: str
    shown: str

    def agrees_with(self, status, output):
        parts = (re.escape(" ".join(part.split())) for part in self.shown.split("..."))
        is_there = re.search(".*?".join(parts), " ".join(output.split()))
        return bool(is_there) and bool(status) == bool(_SHOWS_A_FAILURE.search(self.shown))


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def steps(page):
    for language, text in blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            yield File(named[1], text)
        elif language == "console":
            for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                yield Command(*entry.split("\n", 1))


def like_a_checkout(folder):
    """So that the reader's files do not land in the real one."""
    for each in ROOT.iterdir():
        (folder / each.name).symlink_to(each)
    return folder


def follow(chosen, folder, run, patience=90):
    """`run` takes a command line, and returns a CompletedProcess."""
    for step in chosen:
        if isinstance(step, File):
            (folder / step.name).write_text(step.text)
            continue
        deadline = time.monotonic() + (patience if _ONLY_READS.match(step.line) else 0)
        while True:
            done = run(f"unset COLUMNS; exec 2>&1; {step.line}")
            if step.agrees_with(done.returncode, done.stdout):
                break
            assert time.monotonic() < deadline, (
                f"$ {step.line}\nexited with {done.returncode}, and printed:\n{done.stdout}\n"
                f"The page shows:\n{step.shown}\n{run('kubectl events --all-namespaces | tail -n 20').stdout}"
            )
            time.sleep(1)


def shell_in(sandbox, folder):
    return lambda line: sandbox.run(["bash", "-c", line], cwd=folder, timeout=300)


TASKS = sorted(f"tasks/{page.name}" for page in DOCS.glob("tasks/*.md") if page.name != "index.md")


def needs_the_chart(page):
    return any(isinstance(step, Command) and step.line.startswith("helm ") for step in steps(page))
