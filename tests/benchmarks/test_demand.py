"""The packing benchmark's pods, and the figures that it computes for other schemes."""

import itertools
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.demand import GIB, MIX, arrivals, baselines, mig_gpus, replica_nodes
from dra_driver.sizes import MIB

H100 = 80000 * MIB


def test_a_seed_fixes_the_pods_and_they_cover_the_mix():
    first, again, other = (list(itertools.islice(arrivals(seed), 500)) for seed in (1, 1, 2))
    assert first == again != other
    assert {(each.kind, each.memory // GIB) for each in first} == {
        (kind, size) for kind in MIX for size in kind.sizes_gib
    }


def test_baselines_on_one_node_of_two_gpus():
    sizes = [size * GIB for size in [36, 4, 4, 12] * 10]
    assert baselines(sizes, 1, 2, H100) == {
        "whole_gpus": 2,
        "equal_replicas": 4,
        "equal_replicas_by_node": 4,
        "best_mig": 8,
        "memory_alone": 11,
    }
    # Four replicas on the first node, and 38 on the second.
    assert [replica_nodes([36 * GIB] + [4 * GIB] * count, 2, H100) for count in (3, 4, 41, 42)] == [
        1,
        2,
        2,
        3,
    ]


@cache
def fewest_by_search(wanted):
    """Over every layout of 10, 20 and 40 GB instances: eight eighths and seven instances at most."""
    if not any(wanted):
        return 0
    layouts = itertools.product(*(range(count + 1) for count in wanted))
    return 1 + min(
        fewest_by_search(tuple(count - taken for count, taken in zip(wanted, each, strict=True)))
        for each in layouts
        if 0 < sum(each) <= 7 and each[0] + 2 * each[1] + 4 * each[2] <= 8
    )


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 24), st.integers(0, 5), st.integers(0, 4), st.integers(0, 2))
def test_the_mig_formula_agrees_with_a_search(small, medium, large, whole):
    sizes = [3 * GIB] * small + [20 * GIB] * medium + [21 * GIB] * large + [41 * GIB] * whole
    assert mig_gpus(sizes) == whole + fewest_by_search((small, medium, large))
