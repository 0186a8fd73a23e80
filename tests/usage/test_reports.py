"""Six hours of two controllers, as a real Prometheus has scraped them, against a ledger of our own."""

import csv
import io
import json
import random
import shutil
import socket
import time
from collections import Counter
from dataclasses import dataclass

import pytest
import yaml
from click.testing import CliRunner

from benchmarks.usage.history import backfill, promtool, serving
from controller.usage.sources import Booking, Tenant
from controller.usage.tally import Tally
from dra_driver.devices import read_slice
from dra_driver.sizes import MIB
from gpufrac.cli import main
from gpufrac.usage import queries
from gpufrac.usage.periods import written
from gpufrac.usage.prometheus import Prometheus
from gpufrac.usage.queries import HOUR
from tests.cli.insight_samples import gpu_slice
from tests.observability.monitoring import ALERTS, program

BEGIN = (int(time.time()) // HOUR - 8) * HOUR
END = BEGIN + 6 * HOUR
SINCE, UNTIL = BEGIN + 1000, BEGIN + 5 * HOUR - 700
SCRAPE = 60
PRICES = {"NVIDIA H100 80GB HBM3": 4, "NVIDIA L40S": 1}
GPUS = [read_slice(gpu_slice("n", index, productName=name)) for index, name in enumerate([*PRICES] * 6)]
FORMULA, PROMQL = '=HYPERLINK("x")', 'a"} or vector(1) \\'
TEAMS = ("red", "blue", FORMULA, None)
# Replica b is always there while a is not, but for the last, which is the one gap.
OUTAGES = {
    "a": [(3500, 3700), (7000, 11000), (19000, 19300)],
    "b": [(4000, 4010), (12000, 12600), (18900, 19400)],
}
# Too short for a booking to go unseen.
NOT_SCRAPED = range(BEGIN + 14200, BEGIN + 14600)
USED, PEAK = 0.5, 0.6


@dataclass(frozen=True)
class Entry:
    name: str
    namespace: str
    team: str | None
    gpu: int
    mib: int
    start: float
    end: float

    @property
    def booking(self):
        name, pool = self.name, GPUS[self.gpu].pool
        return Booking(
            name, name, self.namespace, name, name, name, "n", pool, "time-slicing", self.mib * MIB
        )

    def hours(self, since=SINCE, until=UNTIL):
        return self.mib / 80000 * max(0, min(self.end, until) - max(self.start, since)) / HOUR


def make_ledger():
    pick = random.Random(1)
    for number in range(90):
        start, lasts = (
            pick.uniform(BEGIN + 1, UNTIL),
            pick.choice((3, 20, 500, 9000)) * pick.uniform(0.5, 1.5),
        )
        namespace, mib = "short" if lasts < SCRAPE else pick.choice("xy"), pick.choice((4000, 20000, 80000))
        yield Entry(
            f"p{number}", namespace, pick.choice(TEAMS), number % len(GPUS), mib, start, start + lasts
        )


LEDGER = list(make_ledger())


def scrapes(replica, phase):
    now, tally, shown = [0.0], None, set()
    moments = {moment for each in LEDGER for moment in (each.start, each.end)}
    moments |= {BEGIN + end for _, end in OUTAGES[replica]} | {BEGIN}
    scraped = set(range(BEGIN + phase, END, SCRAPE)) - set(NOT_SCRAPED)
    for now[0] in sorted(moments | scraped):
        if any(start <= now[0] - BEGIN < end for start, end in OUTAGES[replica]):
            tally = None
            continue
        if tally is None:
            tally, shown = Tally(lambda: now[0]), set()
            for gpu in GPUS:
                tally.gpu_changed(gpu.pool, None, gpu)
            tally.namespace_changed("y", None, {"team": "of-y", PROMQL: "yes"})
        live = {each for each in LEDGER if each.start <= now[0] < each.end}
        for each in live ^ shown:
            tenant = each.name, Tenant({"team": each.team} if each.team else {}, {})
            order = 1 if each in live else -1
            tally.pod_changed(each.name, *(None, tenant)[::order])
            tally.claim_changed(each.name, *(None, (each.booking,))[::order])
        shown = live
        tally.tick(0)
        if now[0] in scraped:
            for line in (line for line in tally.text().splitlines() if not line.startswith("#")):
                series, value = line.rsplit(" ", 1)
                rest = f"{series[:-1]}," if series.endswith("}") else f"{series}{{"
                yield f'{rest}instance="{replica}"}} {value} {now[0]}\n'


def readings():
    for each in (each for each in LEDGER if each.namespace == "x"):
        for at in range(int(each.start), min(END, int(each.end)), SCRAPE):
            yield f'gpufrac_share_memory_used_ratio{{share="{each.name}"}} {USED} {at}\n'
            yield f'gpufrac_share_memory_peak_ratio{{share="{each.name}"}} {PEAK} {at}\n'


def unsized():
    """A minute after the gap, on a GPU that the replica has never seen."""
    tally = Tally(iter([END - 1000, END - 940, END - 940]).__next__)
    booking = Booking("u", "u", "z", "u", "u", "u", "n", "n/withdrawn", "whole", MIB)
    tally.claim_changed("u", None, (booking,))
    return (f"{line} {END - 940}\n" for line in tally.text().splitlines() if not line.startswith("#"))


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    program("prometheus")
    folder = tmp_path_factory.mktemp("scraped")
    backfill(folder, [*scrapes("a", 7), *scrapes("b", 31), *readings(), *unsized()])
    return folder


@pytest.fixture(scope="module")
def without_rules(scraped):
    with serving(scraped) as url:
        yield url


@pytest.fixture(scope="module")
def with_rules(scraped, tmp_path_factory):
    """The shipped rules have run, but for one hour. promtool needs a pass for each that reads another."""
    folder = tmp_path_factory.mktemp("recorded")
    shutil.copytree(scraped / "data", folder / "data", ignore=shutil.ignore_patterns("lock", "wal"))
    [group] = yaml.safe_load(ALERTS.with_name("usage.yaml").read_text())["groups"]
    rules = group["rules"]
    for number, some in enumerate((rules[:1], rules[1:5], rules[5:-1], rules[-1:])):
        if number == 3:
            some = [some[0] | {"expr": f"({some[0]['expr']}) != {BEGIN + 3 * HOUR}"}]
        (folder / "rules.json").write_text(json.dumps({"groups": [group | {"rules": some}]}))
        with serving(folder) as url:
            period = f"--start={BEGIN}", f"--end={END + HOUR}", "--max-block-duration=54h"
            place = f"--url={url}", f"--output-dir={folder}/data"
            promtool("tsdb", "create-blocks-from", "rules", *period, *place, folder / "rules.json")
    with serving(folder) as url:
        yield url


@pytest.fixture(params=["without_rules", "with_rules"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prices(tmp_path):
    (tmp_path / "prices.yaml").write_text("currency: EUR\nperGpuHour: {H100: 4, L40S: 1}\n")
    return f"--prices={tmp_path}/prices.yaml"


def usage(url, *arguments, since=SINCE, until=UNTIL):
    period = f"--since={written(since)}", f"--until={written(until)}"
    return CliRunner().invoke(
        main, ["usage", f"--prometheus={url}", *period, *arguments], catch_exceptions=False
    )


def report(url, *arguments, **period):
    return json.loads(usage(url, "-o", "json", *arguments, **period).stdout)


def added_up(key, amount=Entry.hours):
    sums = Counter()
    for each in LEDGER:
        sums[key(each)] += amount(each)
    return pytest.approx(+sums, rel=1e-3, abs=1e-6)


def team_of(entry):
    return entry.team or {"y": "of-y"}.get(entry.namespace)


@pytest.mark.parametrize(
    ("by", "field", "key"),
    [
        ("namespace", "namespace", lambda entry: entry.namespace),
        ("pod", "pod", lambda entry: entry.name),
        ("label=team", "value", team_of),
        (f"label={PROMQL}", "value", lambda entry: "yes" if entry.namespace == "y" else None),
    ],
)
def test_totals_are_the_ledgers_through_restarts_and_missed_scrapes(url, prices, by, field, key):
    found = report(url, "--by", by, prices)
    assert {row[field]: row["bookedGpuHours"] for row in found["rows"]} == added_up(key)
    costs = added_up(key, lambda entry: entry.hours() * PRICES[GPUS[entry.gpu].product])
    assert {row[field]: row["cost"] for row in found["rows"]} == costs
    offered = len(GPUS) * (UNTIL - SINCE) / HOUR
    assert found["total"]["bookedGpuHours"] + found["unbooked"]["gpuHours"] == pytest.approx(offered)
    assert found["gaps"] == found["warnings"] == []


def test_whole_hours_come_from_the_rules(with_rules, monkeypatch):
    asked, values = [], Prometheus.values
    monkeypatch.setattr(
        Prometheus, "values", lambda self, query, at: asked.append(query) or values(self, query, at)
    )
    report(with_rules, since=BEGIN, until=BEGIN + 2 * HOUR)
    assert [queries.BY_NAMESPACE in query or queries.OFFERED in query for query in asked] == [True, True]


def test_use_that_was_never_read_is_unknown_and_not_zero(url, prices):
    rows = {row["namespace"]: row for row in report(url, prices)["rows"]}
    booked = rows["x"]["bookedGpuHours"]
    names = ("measuredGpuHours", "usedGpuHours", "savingGpuHours")
    assert [rows["x"][name] / booked for name in names] == pytest.approx([1, USED, 0.31], rel=1e-3)
    assert rows["x"]["saving"] == pytest.approx(0.31 * rows["x"]["cost"], rel=1e-3)
    assert [rows["y"][name] for name in (*names, "saving")] == [0, None, None, None]
    lines = {line.split()[0]: line.split()[2:] for line in usage(url).stdout.splitlines()}
    assert (lines["x"][1:3], lines["y"]) == (["█████░░░░░", "50%"], ["?", "?"])


def test_one_namespace_and_a_name_that_is_promql(url):
    found = report(url, "-n", "short", "--by", "pod")
    assert ({row["namespace"] for row in found["rows"]}, found["unbooked"]) == ({"short"}, None)
    assert report(url, "-n", 'x"} or {namespace="y')["rows"] == []


def test_gaps_retention_and_unknown_sizes_are_reported(url):
    found = report(url, since=BEGIN - 24 * HOUR, until=END - 100)
    # Replica a was last scraped at 18967, and is back at 19300.
    spans = [(BEGIN - 24 * HOUR, BEGIN), (BEGIN + 18967, BEGIN + 19300)]
    assert found["gaps"] == [{"since": written(start), "until": written(end)} for start, end in spans]
    said = usage(url, since=BEGIN - 24 * HOUR, until=END - 100).stderr
    for words in ("no data for the first 1d", "retention", "1 gap", "5m33s", "Shares of z are left out"):
        assert words in said
    beyond = usage(url, since=BEGIN - 24 * HOUR, until=BEGIN - HOUR)
    assert (beyond.exit_code, beyond.stdout, "beyond its retention" in beyond.stderr) == (1, "", True)


def test_a_label_that_is_a_formula_stays_text(without_rules):
    rows = csv.DictReader(io.StringIO(usage(without_rules, "--by", "label=team", "-o", "csv").stdout))
    hours = {row["value"]: float(row["bookedGpuHours"]) for row in rows}
    assert hours == added_up(lambda entry: f"'{FORMULA}" if entry.team == FORMULA else team_of(entry) or "")


def test_focus_splits_each_models_whole_cost(without_rules, prices):
    rows = list(
        csv.DictReader(io.StringIO(usage(without_rules, "--by", "pod", "-o", "focus", prices).stdout))
    )
    for product, price in PRICES.items():
        split = [row for row in rows if row["ResourceId"] == product]
        ratios = (json.loads(row["AllocatedMethodDetails"])["Elements"][0]["AllocatedRatio"] for row in split)
        assert sum(ratios) == pytest.approx(1)
        assert sum(float(row["BilledCost"]) for row in split) == pytest.approx(
            6 * price * (UNTIL - SINCE) / HOUR
        )
        [rest] = [row for row in split if not row["AllocatedResourceId"]]
        assert "nobody booked" in rest["ChargeDescription"]
    assert {(row["BillingCurrency"], row["ChargePeriodStart"]) for row in rows} == {("EUR", written(SINCE))}


def test_a_model_without_a_price_is_an_error(without_rules, tmp_path):
    (tmp_path / "prices.yaml").write_text("currency: EUR\nperGpuHour: {H100: 4, L4: 1}\n")
    result = usage(without_rules, f"--prices={tmp_path}/prices.yaml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "has no price for NVIDIA L40S" in result.stderr


def test_what_is_not_prometheus_is_named_without_its_password(without_rules):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        said = usage(f"http://me:secret@{address}").stderr
    assert f"cannot reach Prometheus at http://{address} " in said
    assert "secret" not in said
    assert "does not answer as Prometheus does" in usage(f"{without_rules}/elsewhere").stderr
    assert "is not a URL" in usage("file:///etc").stderr
