"""The nodes that a pod is told to prefer. `make bench-trace` measures what comes of it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.translation.node_choice import (
    Amounts,
    GpuGroup,
    NodeRoom,
    Opening,
    Wish,
    away_from_borrowers,
    away_from_free_gpus,
    best_nodes,
    is_cpu_short,
)
from dra_driver.devices import GpuKind
from dra_driver.names import Mode

KIND, OTHER_KIND = GpuKind(100), GpuKind(100, tier="other")
MODE = Mode.TIME_SLICING


def room(name, *free, gpus=8, cpu=96, used=0, ram=960, ram_used=0, kind=KIND):
    """`free` has an entry for each GPU in use: an amount, or an Opening."""
    openings = tuple(each if isinstance(each, Opening) else Opening(MODE, each) for each in free)
    idle = gpus - len(free)
    unbooked = idle + sum(each.free for each in openings) / 100
    has, requested = Amounts(cpu * 1000, ram * 1000, 110), Amounts(used * 1000, ram_used * 1000, 0)
    return NodeRoom(name, (GpuGroup(kind, idle, openings),), gpus, unbooked, has, requested)


def wish(memory, cpu=1, gpus=1):
    return Wish(MODE, {KIND: memory}, gpus, Amounts(cpu * 1000, cpu * 10_000, 1))


def order(wanted, nodes, short=True):
    preferences = best_nodes(wanted, nodes, short, lambda: 0)
    assert [each.weight for each in preferences] == sorted(
        {each.weight for each in preferences}, reverse=True
    )
    return [name for each in preferences for name in each.hostnames]


def test_the_tightest_gpu_in_use_comes_first_and_idle_ones_only_where_cpu_is_short():
    nodes = [room("idle"), room("loose", 90), room("tight", 31, 10), room("too-full", 29), room("middle", 50)]
    assert order(wish(30), nodes, short=False) == ["tight", "middle", "loose"]
    assert order(wish(30), nodes) == ["tight", "middle", "loose", "too-full", "idle"]


def test_a_node_where_a_burst_could_open_no_idle_gpu_comes_before_a_slightly_tighter_one():
    nodes = [room("beside-idle", 35), room("all-in-use", 50, gpus=1), room("far-looser", 90, gpus=1)]
    assert order(wish(30), nodes, short=False) == ["all-in-use", "beside-idle", "far-looser"]
    assert order(wish(30), nodes) == ["beside-idle", "all-in-use", "far-looser"]


def test_where_cpu_is_plentiful_each_name_clearly_outweighs_the_next():
    weights = [
        each.weight for each in best_nodes(wish(1), [room(str(n), n + 1) for n in range(9)], False, float)
    ]
    assert len(weights) == 8
    assert all(first >= 1.5 * second > 0 for first, second in itertools.pairwise(weights))


def test_no_node_is_named_for_room_that_the_pod_cannot_or_should_not_take():
    nodes = [
        room("other-mode", Opening(Mode.SM_SHARING, 50), gpus=1),
        room("other-kind", 50, kind=OTHER_KIND),
        room("no-cpu", 50, used=96),
        room("no-ram", 50, ram_used=955),
        room("borrowed", Opening(MODE, 50, spare=40), gpus=1),
    ]
    assert order(wish(30), nodes) == []
    assert order(wish(30, gpus=2), [room("one", 50, gpus=1), room("two", 50, 50, gpus=2)]) == ["two"]


def test_a_pod_opens_a_gpu_where_the_cpu_that_is_left_for_each_suits_it():
    nodes = [room("rich", 0, gpus=2, cpu=60), room("lean", 0), room("drained", 0, used=70)]
    assert order(wish(100, cpu=40), nodes) == ["rich", "lean"]
    assert order(wish(100, cpu=13), nodes)[0] == "lean"
    assert order(wish(100, cpu=3), nodes)[0] == "drained"


def test_an_empty_node_is_kept_for_a_pod_that_needs_all_of_it():
    nodes = [room("empty"), room("touched", 0, used=4)]
    assert order(wish(100, cpu=12), nodes) == ["touched", "empty"]
    assert order(wish(100, cpu=90, gpus=8), nodes) == ["empty"]


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (room("n"), False),
        (room("n", 0, 0, 0, 0, used=24), False),
        (room("n", 0, 0, 0, 0, used=44), True),
        (room("n", 0, 0, 0, 0, ram_used=440), True),
        # Pods without a GPU.
        (room("n", used=10), True),
    ],
)
def test_cpu_is_short_if_full_nodes_would_run_out_of_it(node, expected):
    assert is_cpu_short([node] * 20) is expected


def test_neither_one_hungry_pod_nor_a_few_lean_nodes_make_cpu_short():
    assert not is_cpu_short([room("n", 0, used=40), room("m")])
    assert not is_cpu_short([room("n", 0, 0, 0, 0, used=24)] * 20 + [room("lean", cpu=8)] * 4)
    assert not is_cpu_short([])


def test_nodes_with_room_only_beside_a_borrower_are_avoided_and_most_where_it_would_lose_memory():
    nodes = [
        room("harm", Opening(MODE, 95, spare=20), gpus=1),
        room("spare", Opening(MODE, 95, spare=30), Opening(MODE, 95, spare=0), gpus=2),
        room("has-idle", Opening(MODE, 95, spare=20)),
        room("has-other", Opening(MODE, 95, spare=20), 30, gpus=2),
        room("full", Opening(MODE, 5, spare=0), gpus=1),
    ]
    found = [(each.hostnames, each.avoid) for each in away_from_borrowers(wish(30), nodes)]
    assert found == [(("harm", "spare"), True), (("harm",), True)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    frees=st.lists(st.lists(st.integers(0, 99), max_size=8), max_size=40),
    wanted=st.builds(wish, st.integers(1, 100), st.integers(0, 100), st.integers(1, 8)),
)
def test_few_nodes_are_named_each_once_and_all_have_room(frees, wanted):
    nodes = {str(at): room(str(at), *free) for at, free in enumerate(frees)}
    fitting = {
        str(at)
        for at, free in enumerate(frees)
        if 8 - sum(each < wanted.memory[KIND] for each in free) >= wanted.gpus
        and wanted.requests.cpu <= 96_000
    }
    named = order(wanted, nodes.values())
    assert min(8, len(fitting)) <= len(named) == len(set(named) & fitting) <= 16
    assert all(1 <= each.weight <= 100 for each in best_nodes(wanted, nodes.values(), True, lambda: 0))


def test_a_pod_without_a_gpu_prefers_nodes_that_have_none_and_else_the_most_cpu_for_each_free_gpu():
    def steered(nodes, others=()):
        return [
            each.hostnames for each in away_from_free_gpus(wish(0, 10).requests, nodes, others, lambda: 0)
        ]

    full, half = room("full", *[0] * 8, used=80), room("half", 0, 0, 0, 0, used=30)
    nodes = [room("empty"), half, room("no-cpu", *[0] * 8, used=90), full]
    busy, plain = room("busy", gpus=0, used=90), [room(f"plain-{at}", gpus=0) for at in range(60)]
    assert steered(nodes, [busy]) == [("full",), ("half",), ("empty",)]
    assert steered(nodes, [busy, *plain]) == [tuple(each.hostname for each in plain[:50])]
    assert steered([full], plain) == [], "it could strand nothing"
