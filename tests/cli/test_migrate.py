"""`gpufrac migrate check` on folders, and the parts of it that read a cluster."""

import json
import shutil

import pytest
import yaml
from click.testing import CliRunner

from controller.translation.claims.fleet import Fleet
from dra_driver.policy import Policy, load_policy
from dra_driver.sizes import MIB
from gpufrac.cli import main
from gpufrac.migrate.forecast import forecast
from tests.cluster import harness
from tests.controller.test_moving_in import INPUTS, OPTIONS, assert_says
from tests.controller.translation.samples import pod, pod_template, workload
from tests.controller.translation.test_resources import GPU, asking
from tests.policy.samples import plugin
from tests.policy.test_embedded import config_map, of_kind


def check(*args, text=None):
    runner = CliRunner(env={"COLUMNS": None})
    return runner.invoke(main, ["migrate", "check", *map(str, args)], input=text, catch_exceptions=False)


def report(*args, text=None):
    result = check(*args, "-o", "json", text=text)
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["summary"]["blocked"])
    return found


def item_for(*manifests, options=OPTIONS):
    return report("-", *options, text=yaml.dump_all(manifests))["items"]


def test_each_input_gets_its_verdict_and_the_folder_is_left_as_it_was(tmp_path):
    folder = shutil.copytree(INPUTS, tmp_path / "in")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    found = report(folder, *OPTIONS)
    by_verdict = {verdict: set() for verdict in found["summary"]}
    for item in found["items"]:
        by_verdict[item["verdict"]].add(item["name"].rpartition("/")[2])
    assert by_verdict == {
        "unchanged": {"captioner", "tune", "batch", "ten-slots", "two-slots"},
        "changed": {
            *("sized-by-annotation", "runai", "privileged", "cards", "tiny", "server", "sharing"),
            *("profiles-as-rules.yaml", "rename-under-flags.yaml", "ten-slots-policy.yaml"),
        },
        "blocked": {"two-cards", "ranker", "nightly", "volcano", "aliyun", "shared", "mig"},
    }
    assert_says(found["assumed"], "several configurations", "no cluster was read")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_text_says_what_each_gets_and_what_blocks_it():
    sized = workload("Deployment", pod_template({"gpu-fraction": "0.25"}), namespace="vision")
    result = check("-", text=yaml.dump_all([asking({GPU: 1}), sized, pod({})]))
    assert result.exit_code == 1
    assert_says(
        [line.strip() for line in result.stdout.splitlines()],
        "^unchanged  Deployment vision/train  <stdin>:",
        "^gets container app: 0.25 of a GPU, time-slicing$",
        "^blocked    Pod web-  <stdin>:1$",
        "^by   container app keeps nvidia.com/gpu.*--translate-whole-gpus",
        "^$",
        "^1 unchanged, 0 changed, 1 blocked.$",
        "^Assumed: each request fits",
        "^Assumed: the controller has only the options given here",
    )


@pytest.mark.parametrize(
    ("manifest", "verdict"),
    [
        (pod({"gpu-memory": "90Gi"}), "blocked"),
        (pod({"gpu-memory": "6000"}, nodeName="a"), "blocked"),
        (asking({"nvidia.com/gpumem": 6000}, schedulerName="hami-scheduler"), "blocked"),
        (harness.claim_template("t", "20Gi", memoryLimit="1Gi"), "blocked"),
        (asking({"nvidia.com/gpumem": 6000, "nvidia.com/gpucores": 30}), "changed"),
        (pod({"gpu-fracton": "0.5"}), "changed"),
        (asking({"nvidia.com/gpumem": 6000}), "unchanged"),
    ],
)
def test_what_keeps_a_pod_from_running_blocks_and_the_rest_is_a_change(manifest, verdict):
    assert [each["verdict"] for each in item_for(manifest)] == [verdict]


def test_a_name_that_the_locale_cannot_show_is_escaped():
    text = json.dumps(
        pod({"gpu-memory": "6000"}) | {"metadata": {"name": "é", "annotations": {"gpu-memory": "6000"}}}
    )
    result = CliRunner(charset="ascii").invoke(main, ["migrate", "check", "-"], input=text)
    assert (result.exit_code, "Pod \\xe9" in result.stdout) == (0, True)


def test_a_pod_with_its_own_claim_is_unchanged():
    (item,) = item_for(harness.claim_template("t", "4Gi"), harness.pod("own", templates=["t"]))
    assert (item["verdict"], item["gets"]) == ("unchanged", ["container main: its own claim"])


def test_the_one_configuration_found_is_the_policy(tmp_path):
    (tmp_path / "a.yml").write_text(
        yaml.dump(config_map({"a": plugin("replicas: 4"), "b": plugin("replicas: 2")}))
    )
    (tmp_path / "b.json").write_text(
        json.dumps(of_kind("ClusterPolicy", devicePlugin={"config": {"name": "c", "default": "a"}}))
    )
    (tmp_path / "pod.YAML").write_text(yaml.dump(asking({GPU: 1})))
    found = report(tmp_path, "--gpu-memory", "80000Mi")
    slot, config = found["items"]
    assert slot["gets"] == ["container app: 1 slot of nvidia.com/gpu, time-slicing"]
    assert_says(slot["changes"], "limited to the memory of its slots")
    assert_says(config["changes"], "becomes a slot")
    assert_says(found["assumed"], "the policy is the configuration in .*a.yml")
    (broken,) = item_for(config_map({"a": plugin("replicas: 64")}))
    assert_says(broken["blockers"], "from 2 to 48")


def test_hamis_own_settings():
    settings = {"resourceCountName": "nvidia.com/vgpu", "resourceMemoryName": "nvidia.com/gpumem"}
    stored = config_map({"device-config.yaml": yaml.dump({"nvidia": settings | {"memoryFactor": 1024}})})
    assert_says(item_for(stored)[0]["blockers"], "--hami-resource count=nvidia.com/vgpu", "memoryFactor")
    values = {"resourceName": "nvidia.com/vgpu", "devicePlugin": {"deviceMemoryScaling": 2}}
    (item,) = item_for(
        of_kind("HelmRelease", values=values), options=["--hami-resource=count=nvidia.com/vgpu"]
    )
    assert_says([item["verdict"], *item["changes"]], "changed", "deviceMemoryScaling is 2")


def test_a_folder_as_people_keep_it(tmp_path):
    files = {
        "chart/templates/web.yaml": "{{- if .On }}\nkind: Pod\nlimits: {nvidia.com/gpu: 1}\n{{- end }}",
        "chart/templates/service.yaml": "{{- if .Values.on }}\nkind: Service\n{{- end }}",
        "chart/values.yaml": "resources: {limits: {nvidia.com/gpu: 1}}",
        "kustomization.yaml": "resources: [a.yaml]",
        "patch.yaml": "- {op: add, path: /spec/limits/nvidia.com~1gpu, value: 1}",
        ".git/old.yaml": yaml.dump(asking({"aliyun.com/gpu-mem": 1})),
        "empty.yaml": "",
        "README.md": "nvidia.com/gpu",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    found = {each["name"].removeprefix(f"{tmp_path}/"): each for each in report(tmp_path, *OPTIONS)["items"]}
    assert {name: each["verdict"] for name, each in found.items()} == {
        "values.yaml": "unchanged",
        "patch.yaml": "changed",
        "chart/templates/web.yaml": "blocked",
    }
    assert "helm template" in found["chart/templates/web.yaml"]["blockers"][0]
    for nothing in (tmp_path / "empty.yaml", tmp_path / "absent", tmp_path / "hollow"):
        (tmp_path / "hollow").mkdir(exist_ok=True)
        result = check(nothing)
        assert (result.exit_code, "check the path" in result.stderr) == (1, True)


def test_nodes_that_have_not_moved_are_foreseen_from_their_labels():
    def node(allocatable, **labels):
        named = {f"nvidia.com/{key.replace('_', '.')}": value for key, value in labels.items()}
        return {"metadata": {"name": "n", "labels": named}, "status": {"allocatable": allocatable}}

    h100 = node({GPU: "8"}, gpu_count="8", gpu_memory="81559")
    h100["metadata"]["labels"]["nvidia.com/device-plugin.config"] = "large"
    policy = load_policy(INPUTS / "operator-configmap.yaml")
    (foreseen,) = forecast(Fleet(), [h100, node({"cpu": "4"})], policy).nodes
    assert [(gpu.memory // MIB, gpu.slots, gpu.resource_name, n) for gpu, n in foreseen.gpus.items()] == [
        (80000, 6, GPU, 8)
    ]
    assert forecast(Fleet(), [h100, node({GPU: "1"})], Policy()) is None
