"""Which processes a sandbox's settings ask for."""

import pytest

from dra_driver.errors import GpufracError
from sandbox.components import plan, select, select_clients
from sandbox.settings import Settings, parse_feature_gates


def planned(**settings):
    return plan(Settings(**settings), ["driver"], {"OTEL_SERVICE_NAME": "x"})


def test_a_bare_sandbox_has_nothing_of_gpufrac():
    assert planned().keys() - planned(bare=True).keys() == {"plugin", "mps", "controller-0"}


def test_extra_arguments_reach_every_replica_or_one():
    components = planned(controller_replicas=2, args={"controller": ["--all"], "controller-1": ["--one"]})
    assert components["controller-0"].command[-1] == "--all"
    assert components["controller-1"].command[-2:] == ("--all", "--one")


@pytest.mark.parametrize("burst", [True, False])
def test_time_sliced_burst_can_be_left_off(burst):
    assert ("--time-sliced-burst" in planned(time_sliced_burst=burst)["plugin"].command) == burst


def test_telemetry_settings_reach_only_gpufrac():
    traced = {name for name, component in planned().items() if "OTEL_SERVICE_NAME" in component.environment}
    assert traced == {"plugin", "mps", "controller-0"}


@pytest.mark.parametrize("taints", [True, False])
def test_device_taints_bring_the_api_that_the_scheduler_waits_for(taints):
    command = planned(feature_gates={"DRADeviceTaints": taints})["apiserver"].command
    assert any("resource.k8s.io/v1alpha3" in argument for argument in command) == taints


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("controller", ["controller-0", "controller-1"]),
        ("controller-1", ["controller-1"]),
        ("controller-manager", ["controller-manager"]),
        ("node", ["containerd", "driver", "mps", "plugin", "kubelet"]),
        ("node-a", ["containerd", "driver", "mps", "plugin", "kubelet"]),
        ("plugin@node-a", ["plugin"]),
    ],
)
def test_targets(target, expected):
    assert select(target, list(planned(controller_replicas=2))) == expected


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("plugin", ["plugin@node-a", "plugin@node-b"]),
        ("plugin@node-b", ["plugin@node-b"]),
        ("node-b", [f"{kind}@node-b" for kind in ("containerd", "driver", "mps", "plugin", "kubelet")]),
        ("controller", ["controller-0"]),
    ],
)
def test_targets_among_several_nodes(target, expected):
    assert select(target, list(planned(nodes=2))) == expected


def test_extra_arguments_reach_every_node_or_one():
    components = planned(nodes=2, args={"plugin@node-b": ["--one"], "plugin": ["--all"]})
    assert components["plugin@node-a"].command[-1] == "--all"
    assert components["plugin@node-b"].command[-2:] == ("--all", "--one")
    assert "--node-name=node-b" in components["plugin@node-b"].command


def test_only_nodes_and_replicas_can_be_cut_off():
    settings = Settings(nodes=2, controller_replicas=2)
    assert select_clients("node", settings) == ["node-a", "node-b"]
    assert select_clients("controller-1", settings) == ["controller-1"]
    with pytest.raises(GpufracError, match="Choose from: node-a, node-b, controller-0, controller-1"):
        select_clients("scheduler", settings)


@pytest.mark.parametrize(
    "settings", [{"args": {"plugn": ["-v"]}}, {"bare": True, "env": {"plugin": {"A": "b"}}}]
)
def test_settings_for_a_component_that_is_not_there_are_refused(settings):
    with pytest.raises(GpufracError, match=r"has no plug.*It has: apiserver"):
        planned(**settings)


def test_feature_gates_are_parsed_strictly():
    assert parse_feature_gates("A=true, B=False,") == {"A": True, "B": False}
    for bad in ("A", "A=1", "=true"):
        with pytest.raises(GpufracError, match="Name=true"):
            parse_feature_gates(bad)
