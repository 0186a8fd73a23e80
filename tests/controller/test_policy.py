"""The controller's side of a node policy: its DeviceClasses, and following the file."""

import pytest

from controller.cluster.claim_specs import read_class
from controller.cluster.device_classes import classes_for
from controller.cluster.policy import PATIENCE_SECONDS, PolicyKeeper
from controller.validation.candidates import reach
from dra_driver.devices import GpuKind
from dra_driver.errors import GpufracError
from dra_driver.kube import CLASSES
from dra_driver.names import Mode
from dra_driver.policy import Resource, parse_policy, resource_class_name
from tests.controller.fake_api import FakeApi, catch_up

NAME = "example.com/half"
FAST = {"fraction-time-slicing-fast", "fraction-sm-sharing-fast", "whole-device-fast"}
HALF = {resource_class_name(NAME)}


def policy(*rules):
    return (
        f"{{apiVersion: fractions.dra.internal/v1alpha1, kind: SharingPolicy, rules: [{', '.join(rules)}]}}"
    )


TIER = "{match: {index: 0}, tier: fast}"
SLOTS = f"{{match: {{index: 1}}, replicas: 2, modes: [sm-sharing], resourceName: {NAME}}}"


class Api(FakeApi):
    def delete(self, path, options):
        assert options["preconditions"]["uid"] == self.objects[path]["metadata"]["uid"]
        self.put(path, None)

    def patch(self, path, body):
        self.put(
            path, self.objects[path] | body | {"metadata": self.objects[path]["metadata"] | body["metadata"]}
        )

    def classes(self):
        return {path.rpartition("/")[2] for path in self.objects if "deviceclasses" in path}


class Replica:
    def __init__(self, api, path, text):
        self.path, self.now = path, 0
        path.write_text(text)
        self.keeper = PolicyKeeper(api, path, lambda: self.now)
        self.tick()

    def tick(self, text=None):
        if text is not None:
            self.path.write_text(text)
        catch_up(self.keeper.watcher)
        self.keeper.tick()


def test_validation_can_tell_which_gpus_each_class_selects():
    plain, fast, half = (
        GpuKind(1),
        GpuKind(2, tier="fast"),
        GpuKind(3, tier="fast", slots=2, resource_name=NAME),
    )
    classes = classes_for(parse_policy(policy(TIER, SLOTS), name="policy"))
    assert classes.keys() == FAST | HALF
    for name, device_class in classes.items():
        read = read_class(device_class)
        mode = Mode(read.parameters[0]["computeMode"])
        assert mode in name or (name in HALF and mode is Mode.SM_SHARING)
        assert reach(mode, read.selectors, [plain, fast, half]).kinds == (
            (half,) if name in HALF else (fast,)
        )


def test_classes_follow_the_file_and_outlast_a_bad_one_even_across_a_restart(tmp_path):
    api = Api()
    replica = Replica(api, tmp_path / "policy", policy(TIER, SLOTS))
    assert api.classes() == FAST | HALF
    replica.tick(policy(SLOTS.replace("sm-sharing", "time-slicing")))
    (stored,) = (each for path, each in api.objects.items() if "deviceclasses" in path)
    assert read_class(stored).parameters[0]["computeMode"] == "time-slicing"

    replica.tick("rules: [")
    for each in (replica, Replica(api, tmp_path / "policy", "rules: [")):
        assert each.keeper.resources() == {NAME: Resource(Mode.TIME_SLICING, False)}
    assert api.classes() == HALF
    replica.tick(policy())
    assert (api.classes(), replica.keeper.resources()) == (set(), {})


def test_a_class_of_someone_elses_is_reported_and_never_touched(tmp_path):
    api = Api()
    theirs = api.put(path := CLASSES.path(name="whole-device-fast"), {"spec": {}})
    replica = Replica(api, tmp_path / "policy", policy())
    with pytest.raises(GpufracError, match="whole-device-fast was not made by gpufrac"):
        replica.tick(policy(TIER))
    assert api.classes() == FAST
    replica.tick(policy())
    assert (api.classes(), api.objects[path]) == ({"whole-device-fast"}, theirs)


def test_a_replica_with_an_older_file_waits_before_it_undoes_a_newer_one(tmp_path):
    api = Api()
    old = Replica(api, tmp_path / "old", policy())
    Replica(api, tmp_path / "new", policy(TIER))
    old.tick()
    assert api.classes() == FAST
    old.now += PATIENCE_SECONDS
    old.tick()
    assert api.classes() == set()
