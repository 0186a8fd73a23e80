"""Reads the node and pod lists of Alibaba's cluster-trace-gpu-v2023, and draws a run's share of them."""

import csv
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError

SOURCE = "https://github.com/alibaba/clusterdata/tree/master/cluster-trace-gpu-v2023/csv"
NODE_LIST = "openb_node_list_gpu_node.csv"
# The trace counts in thousandths of a GPU.
WHOLE = 1000
# Pods arrive until they have asked for this much of the GPUs.
FINAL_LOAD = 1.3

_MOST_GPUS = 8
_LARGEST = 10**9


@dataclass(frozen=True)
class TraceNode:
    cpu_milli: int
    memory_mib: int
    gpus: int
    model: str


@dataclass(frozen=True)
class TracePod:
    cpu_milli: int
    memory_mib: int
    gpus: int
    # Of each of its GPUs.
    gpu_milli: int
    # Empty if any will do.
    models: tuple[str, ...] = ()

    @property
    def demand(self) -> int:
        return self.gpus * self.gpu_milli

    def fits_empty(self, node: TraceNode) -> bool:
        return (
            self.cpu_milli <= node.cpu_milli
            and self.memory_mib <= node.memory_mib
            and self.gpus <= node.gpus
            and (not self.models or node.model in self.models)
        )


@dataclass(frozen=True)
class _Row:
    place: str
    cells: Mapping[str, str]

    def number(self, column: str, least: int = 0, most: int = _LARGEST) -> int:
        text = self.cells[column]
        if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
            raise GpufracError(
                f"{self.place}: {column} is {text!r:.40}, and must be a whole number from {least} to {most}"
            )
        return int(text)


def read_nodes(folder: Path) -> list[TraceNode]:
    """Raises GpufracError."""
    return [
        TraceNode(
            row.number("cpu_milli", 1),
            row.number("memory_mib", 1),
            row.number("gpu", 1, _MOST_GPUS),
            row.cells["model"],
        )
        for row in _rows(folder / NODE_LIST, ("cpu_milli", "memory_mib", "gpu", "model"))
    ]


def read_pods(folder: Path, pod_list: str) -> list[TracePod]:
    """`pod_list` is the part of the file's name that differs, like "default". Raises GpufracError."""
    path = folder / f"openb_pod_list_{pod_list}.csv"
    pods = [_pod(row) for row in _rows(path, ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"))]
    if not any(pod.gpus for pod in pods):
        raise GpufracError(f"no pod in {path} asks for a GPU: download it again from {SOURCE}")
    return pods


def draw(pods: Sequence[TracePod], gpus: int, chance: random.Random) -> list[TracePod]:
    """The list in a random order, and then random copies, until they ask for FINAL_LOAD of `gpus`."""
    copies = (chance.choice(pods) for _ in itertools.count())
    coming = itertools.chain(chance.sample(pods, len(pods)), copies)
    drawn, asked = [], 0
    while asked < FINAL_LOAD * gpus * WHOLE:
        drawn.append(pod := next(coming))
        asked += pod.demand
    return drawn


def _pod(row: _Row) -> TracePod:
    gpus = row.number("num_gpu", 0, _MOST_GPUS)
    share = row.number("gpu_milli", 1, WHOLE) if gpus else row.number("gpu_milli", 0, 0)
    models = tuple(filter(None, row.cells.get("gpu_spec", "").split("|")))
    return TracePod(row.number("cpu_milli"), row.number("memory_mib"), gpus, share, models)


def _rows(path: Path, columns: Sequence[str]) -> Iterator[_Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, strict=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except OSError as error:
        raise GpufracError(f"cannot read {path} ({error.strerror}): download it from {SOURCE}") from None
    except (UnicodeError, csv.Error) as error:
        raise GpufracError(f"{path} is not CSV in UTF-8 ({error}): download it again from {SOURCE}") from None
    if len(filled := [(number, cells) for number, cells in lines if any(cells)]) < 2:
        raise GpufracError(f"{path} has no rows: download it again from {SOURCE}")
    (_, header), *rows = filled
    if lacking := [each for each in columns if header.count(each) != 1]:
        raise GpufracError(
            f"the first line of {path} must name the column {lacking[0]} once, with commas between the "
            f"columns: download the file again from {SOURCE}"
        )
    for number, cells in rows:
        if len(cells) != len(header):
            raise GpufracError(
                f"{path}, line {number}: it has {len(cells)} values, and the file has {len(header)} columns"
            )
        yield _Row(f"{path}, line {number}", dict(zip(header, cells, strict=True)))
