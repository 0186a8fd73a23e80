"""What can be checked of the demo and the examples without a sandbox."""

import os
from pathlib import Path

from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dra_driver import assets
from gpufrac.cli import main
from gpufrac.demo import scenes
from gpufrac.demo.waterfall import draw_waterfall
from sandbox.collector import Span
from tests.policy.samples import EXAMPLES as POLICIES

MS = 1_000_000


def span(name, start, end, parent=""):
    return Span(
        name, "t", name, parent, start * MS, end * MS, {}, {"service.name": "gpufrac-plugin"}, (), {}, None
    )


def test_every_example_is_run_by_a_scene_or_a_test():
    folder = assets.folder("examples")
    runners = [Path(scenes.__file__), *Path(__file__).parents[1].rglob("*.py")]
    code = "".join(path.read_text() for path in runners)
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".md"]
    assert len(files) > len(POLICIES)
    unnamed = [path for path in files if not any(f'{before}{path.name}"' in code for before in '"/')]
    assert [path for path in unnamed if path not in POLICIES] == []


def test_without_root_the_demo_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    result = CliRunner().invoke(main, ["demo"])
    assert result.exit_code == 1
    assert "cannot start here. The sandbox needs" in result.output


def test_the_waterfall_leaves_out_the_time_between_spans():
    spans = [span("unprepare", 9000, 9010), span("cdi", 20, 30, "prepare"), span("prepare", 0, 30)]
    assert draw_waterfall(spans, 51).plain.splitlines()[1:] == [
        "prepare    plugin       0.000 s   30.0 ms  ██████",
        "  cdi                   0.020 s   10.0 ms      ▒▒",
        "unprepare  plugin       9.000 s   10.0 ms        ██",
    ]


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 45_000)), min_size=1, max_size=8))
def test_every_span_has_a_bar_that_fits(times):
    spans = [span(f"s{index}", start, start + length) for index, (start, length) in enumerate(times)]
    rows = draw_waterfall(spans, 78).plain.splitlines()[1:]
    assert len(rows) == len(spans)
    assert all(row.endswith("█") and len(row) <= 78 for row in rows)
