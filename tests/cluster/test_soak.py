"""The short fault run, on one node. `make soak` is the long one."""

import re
from contextlib import ExitStack

import pytest

from tests.soak.planted import PLANTS, planted
from tests.soak.run import Course, Soak

# The others take longer, or leave a GPU sick for the tests that follow.
FAULTS = (
    *("plugin killed", "MPS daemon killed", "plugin frozen", "node cut off", "ledger's Lease deleted"),
    *("MPS supervisor killed", "GPU hung", "/run full", "kubelet killed", "node rebooted"),
    *("replica killed", "leader frozen", "leader's Lease deleted", "DeviceClass deleted"),
    *("both replicas killed", "API server killed"),
)


@pytest.fixture
def soak(cluster, tmp_path):
    with ExitStack() as stack:

        def run(course):
            new = Soak(cluster.sandbox, tmp_path, 1, course)
            stack.callback(new.clean_up)
            return new.run()

        yield run


def test_the_observer_catches_a_build_that_sets_no_limit(soak, cluster, tmp_path):
    with planted("no-limit", cluster.sandbox, tmp_path):
        violations = soak(Course(pods=10, faults=0, at_once=4)).violations
    assert any(re.search(PLANTS["no-limit"].caught_as, each) for each in violations)


def test_promises_hold_through_faults_of_every_component(soak):
    result = soak(Course(pods=40, faults=len(FAULTS), at_once=8, only=FAULTS))
    assert result.violations == []
    assert result.faults.keys() == set(FAULTS)
    assert result.checks["tries to pass a limit"] >= result.pods_on_a_gpu >= 20
    assert result.checks["evictions"]
    assert result.resizes["Done"]
