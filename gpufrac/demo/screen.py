"""How the demo looks. Colour only repeats what the characters say, so it reads as well in a pipe."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

from dra_driver.devices import PublishedGpu
from dra_driver.sizes import GIB

_WIDEST = 80
_INDENT = 2
_BAR = 40
_INKS = (("█", "cyan"), ("▒", "magenta"), ("▓", "yellow"))


@dataclass(frozen=True)
class Share:
    pod: str
    gpu: PublishedGpu
    mode: str
    request: int
    limit: int
    compute_percent: int | None


def gib(size: int) -> str:
    return f"{size / GIB:.1f}".removesuffix(".0") + "Gi"


def draw_gpus(shares: Sequence[Share]) -> Text:
    """A bar for each GPU that `shares` are on, and a key."""
    inks = dict(zip(dict.fromkeys(share.pod for share in shares), itertools.cycle(_INKS), strict=False))
    lines = []
    for gpu in sorted({share.gpu for share in shares}, key=lambda gpu: gpu.index):
        here = [share for share in shares if share.gpu == gpu]
        bar, taken = Text(), 0
        for share in here:
            taken += share.request
            character, colour = inks[share.pod]
            bar.append(character * (round(_BAR * taken / gpu.memory) - len(bar)), colour)
        bar.append("·" * (_BAR - len(bar)), "dim")
        lines.append(
            Text.assemble(f"GPU {gpu.index} ", bar, f" {gib(taken)} of {gib(gpu.memory)} {here[0].mode}")
        )
    key = Text("   ").join(Text.assemble(ink, f" {pod}") for pod, ink in inks.items())
    return Text("\n").join([*lines, Text(" " * len("GPU 0 ")) + key])


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST)
        self._status: Status | None = None
        self.width = self._console.width - _INDENT

    @contextmanager
    def live(self) -> Iterator[None]:
        """While it lasts, a terminal's last line says what is going on."""
        if not self._console.is_interactive:
            yield
            return
        with self._console.status("", refresh_per_second=8) as self._status:
            yield
        self._status = None

    def doing(self, what: str) -> None:
        if self._status:
            self._status.update(Text(what, "dim"))

    def step(self, what: str) -> None:
        """Progress that a pipe shows too."""
        if self._status:
            self.doing(what)
        else:
            self.show(Text(what))

    def heading(self, title: str, note: str = "") -> None:
        line = "─" * max(0, self._console.width - len(title) - len(note) - (2 if note else 1))
        self.gap()
        self._console.print(Text.assemble((title, "bold"), (f" {line} {note}".rstrip(), "dim")))

    def say(self, text: str, style: str = "") -> None:
        self.show(Text(text, style))

    def saw(self, text: str) -> None:
        """A scene's outcome, once it has been checked."""
        self.gap()
        self._hanging(Text("✓ ", "bold green"), Text(text, "green"), indent="  ")

    def quote(self, source: str, text: str) -> None:
        """The cluster's own words."""
        self.gap()
        self.say(source, "dim")
        for line in text.strip().splitlines():
            self._hanging(Text("│ ", "dim"), Text(line))

    def gpus(self, shares: Sequence[Share]) -> None:
        self.gap()
        self.show(draw_gpus(shares))

    def table(self, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        columns = [Column(text, justify="right" if n else "left") for n, text in enumerate(headers)]
        table = Table(*columns, box=None, pad_edge=False, padding=(0, 0, 0, 3), header_style="dim")
        for row in rows:
            table.add_row(*map(Text, row))
        self.gap()
        self.show(table)

    def gap(self) -> None:
        self._console.print()

    def show(self, content: RenderableType) -> None:
        if not isinstance(content, Text):
            self._console.print(Padding.indent(content, _INDENT))
            return
        self._hanging(Text(), content)

    def _hanging(self, mark: Text, text: Text, indent: str | None = None) -> None:
        for number, line in enumerate(text.wrap(self._console, max(1, self.width - len(mark)))):
            line.rstrip()
            self._console.print(Text.assemble(" " * _INDENT, indent if number and indent else mark, line))
