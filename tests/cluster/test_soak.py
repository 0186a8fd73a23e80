"""The short fault run. `make soak` is the long one."""

import shutil
from pathlib import Path

import kubelet_plugin
from tests.soak.run import CLUSTER_FAULTS, NODE_FAULTS, Soak


def test_the_observer_catches_a_build_that_sets_no_limit(cluster, tmp_path):
    broken = shutil.copytree(Path(kubelet_plugin.__file__).parent, tmp_path / "kubelet_plugin")
    with (broken / "limits/enforcer.py").open("a") as source:
        source.write("\nEnforcer._set = lambda *arguments: None\n")
    cluster.configure("plugin", env={"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": "1"})

    violations = Soak(cluster, tmp_path, seed=1).run(pods=10, faults=0, at_once=4).violations
    assert any("with the limits None" in each or "past its limit" in each for each in violations)


def test_promises_hold_while_every_component_is_killed(cluster, tmp_path):
    result = Soak(cluster, tmp_path, seed=1).run(pods=40, faults=12, at_once=12)
    assert result.violations == set()
    assert result.faults.keys() == NODE_FAULTS.keys() | CLUSTER_FAULTS.keys()
    assert result.container_starts >= result.pods["finished"] >= 20
