"""Backfills what Prometheus would hold of a month, and times reports on it against the right totals.

The hourly totals are written as the rules would leave them. The scrapes are written only for the hours at the
two ends of the month, since a report reads no others, and all of them would be twelve billion samples.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.speed.figures import Figure
from benchmarks.usage.history import backfill, serving
from dra_driver.usage_series import LINGER_SECONDS
from gpufrac.usage import queries
from gpufrac.usage.periods import written
from gpufrac.usage.queries import HOUR, LAG, LEAD

_MONTH = 30 * 24 * HOUR
_BLOCK = 54 * HOUR
_SCRAPE = 60
_SHARES_A_NODE, _GPUS_A_NODE, _NAMESPACES = 20, 8, 200
_PRODUCTS = ("NVIDIA H100 80GB HBM3", "NVIDIA L40S")
_REPLICAS = ("a", "b")
_FACTORS = {"booked": 1, "measured": 1, "used": 0.5, "spare": 0.31}


@dataclass(frozen=True, slots=True)
class Booking:
    number: int
    node: int
    team: int
    gpus: float
    start: float
    end: float

    def seconds(self, start: float, end: float) -> float:
        return self.gpus * max(0, min(end, self.end) - max(start, self.start))

    @property
    def group(self) -> str:
        return f'namespace="ns-{self.team}",product="{_PRODUCTS[self.node % 2]}"'

    @property
    def labels(self) -> str:
        return f'booking="{self.number:016x}",share="{self.number:016x}",pod="pod-{self.number}",{self.group}'


def _bookings(nodes: int, start: float, end: float) -> list[Booking]:
    """Each place is always taken, by pods that last a day on average."""
    pick = random.Random(1)
    bookings: list[Booking] = []
    for place in range(nodes * _SHARES_A_NODE):
        at = start
        while at < end:
            until, gpus = at + pick.expovariate(1 / (24 * HOUR)), pick.choice((0.1, 0.25, 0.5))
            bookings.append(
                Booking(len(bookings), place % nodes, pick.randrange(_NAMESPACES), gpus, at, until)
            )
            at = until
    return bookings


def _hourly(bookings: list[Booking], nodes: int, start: int, end: int, now: float) -> Iterator[str]:
    """The runs of the rules for the hours that begin from `start` until `end`."""
    by_hour: dict[int, dict[tuple[str, int], float]] = {
        hour: {} for hour in range(start, end, HOUR) if hour + 2 * HOUR < now
    }
    delay = HOUR + LAG + 1500
    for each in (each for each in bookings if each.start < end and each.end > start):
        hours = [h for h in range(int(each.start // HOUR) * HOUR, int(each.end), HOUR) if h in by_hour]
        amounts = [(hour, each.seconds(hour, hour + HOUR)) for hour in hours]
        for hour, seconds in amounts:
            by_hour[hour][each.group, each.team] = by_hour[hour].get((each.group, each.team), 0) + seconds
        for what, factor in _FACTORS.items():
            series = f'{queries.BY_BOOKING}{{{each.labels},what="{what}"}}'
            yield from (f"{series} {seconds * factor:.3f} {hour + delay}\n" for hour, seconds in amounts)
    for hour, groups in by_hour.items():
        at = hour + delay
        for (group, team), seconds in groups.items():
            for what, factor in _FACTORS.items():
                rest = f'{group},what="{what}"}} {seconds * factor:.3f} {at}\n'
                yield f"{queries.BY_NAMESPACE}{{{rest}"
                yield f'{queries.BY_LABEL}{{key="team",value="team-{team % 20}",{rest}'
        for product in _PRODUCTS:
            yield f'{queries.OFFERED}{{product="{product}"}} {nodes * _GPUS_A_NODE * HOUR / 2} {at}\n'
        yield f"{queries.HOUR_DONE} {hour + HOUR} {at}\n"


def _scrapes(bookings: list[Booking], nodes: int, start: int, end: int) -> Iterator[str]:
    for each in (each for each in bookings if each.start < end and each.end + LINGER_SECONDS > start):
        times = [at for at in range(start, end, _SCRAPE) if each.start <= at < each.end + LINGER_SECONDS]
        name = f'"{each.number:016x}"'
        constants = {f"memory_used_ratio{{share={name}}}": 0.5, f"memory_peak_ratio{{share={name}}}": 0.6}
        for replica in _REPLICAS:
            own = f'instance="{replica}",booking={name}'
            constants[f'gpus{{instance="{replica}",{each.labels}}}'] = each.gpus
            constants[f"start_time_seconds{{{own}}}"] = round(each.start, 3)
            constants[f'label{{{own},key="team",value="team-{each.team % 20}"}}'] = 1
            yield from (f"gpufrac_share_end_time_seconds{{{own}}} {min(at, each.end)} {at}\n" for at in times)
        for series, value in constants.items():
            text = f"gpufrac_share_{series} {value} "
            yield from (f"{text}{at}\n" for at in times)
    for gpu in range(nodes * _GPUS_A_NODE):
        for replica in _REPLICAS:
            own = (
                f'instance="{replica}",node="n{gpu % nodes}",UUID="GPU-{gpu}",product="{_PRODUCTS[gpu % 2]}"'
            )
            for at in range(start, end, _SCRAPE):
                yield f"gpufrac_offer_start_time_seconds{{{own}}} 1 {at}\n"
                yield f"gpufrac_offer_end_time_seconds{{{own}}} {at} {at}\n"


def _fill(folder: Path, bookings: list[Booking], nodes: int, start: int, end: int) -> None:
    for block in range(start // _BLOCK * _BLOCK - 2 * HOUR, end, _BLOCK):
        backfill(
            folder, _hourly(bookings, nodes, max(block, start // HOUR * HOUR), block + _BLOCK, end + LAG)
        )
    backfill(folder, _scrapes(bookings, nodes, start - LEAD, (start // HOUR + 1) * HOUR + LAG))
    backfill(folder, _scrapes(bookings, nodes, (end // HOUR - 1) * HOUR - LEAD, end + _SCRAPE))
    times = range(start - LEAD, end + _SCRAPE, _SCRAPE)
    backfill(folder, (f'{queries.WATCHED_SINCE}{{instance="{r}"}} 1 {t}\n' for r in _REPLICAS for t in times))


@click.command()
@click.option("--nodes", type=click.IntRange(2), default=500, show_default=True)
def main(nodes: int) -> None:
    """Time `gpufrac usage` over 30 days. Making the data takes some minutes and 5 GB of disk."""
    # Half-way through an hour, so that both ends need scrapes.
    end = int(time.time()) // HOUR * HOUR - HOUR // 2
    start = end - _MONTH
    bookings = _bookings(nodes, start - 2 * HOUR, end)
    with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as folder:
        _fill(Path(folder), bookings, nodes, start, end)
        click.echo(f"{nodes} nodes, {nodes * _SHARES_A_NODE:,} shares at a time, {len(bookings):,} pods")
        with serving(Path(folder)) as url:
            command = [sys.executable, "-m", "gpufrac", "usage", f"--prometheus={url}", "-o", "json"]
            command += [f"--since={written(start)}", f"--until={written(end)}"]
            for arguments in ("--by namespace", "--by label=team", "--by pod -n ns-7", "--by pod"):
                counted = (each for each in bookings if each.team == 7 or "ns-7" not in arguments)
                right = sum(each.seconds(start, end) for each in counted) / HOUR
                click.echo(_time(command, arguments, right))


def _time(command: list[str], arguments: str, right: float) -> Figure:
    seconds = []
    for _ in range(3):
        began = time.monotonic()
        printed = subprocess.run([*command, *arguments.split()], stdout=subprocess.PIPE, check=True).stdout
        seconds.append(time.monotonic() - began)
    report = json.loads(printed)
    error = report["total"]["bookedGpuHours"] / right - 1
    baseline = f"{len(report['rows']):,} rows, {error:+.4%} from the ledger, slowest {max(seconds):.1f} s"
    return Figure(arguments, f"A month {arguments}, p50 of 3", statistics.median(seconds), "s", 10, baseline)


if __name__ == "__main__":
    main()
