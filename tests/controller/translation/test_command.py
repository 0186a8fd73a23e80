"""`gpufrac translate` on files."""

import codecs
import json

import pytest
import yaml
from click.testing import CliRunner

from controller.translation.files.manifests import LARGEST_FILE
from dra_driver import assets, documents
from gpufrac.cli import main
from tests.controller.translation.samples import grants, job, pod, pod_template

H100 = ("--gpu-memory", "80000Mi")
DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: café}
spec:
  template:
    metadata:
      annotations:
        gpu-fraction: "0.5"
        gpu-fraction-num-devices: "2"
        version: "1.10"
    spec:
      containers:
      - name: app
        resources:
"""


def run(text, *args):
    return CliRunner().invoke(main, ["translate", *args, "-"], input=text, catch_exceptions=False)


def items(text, *args):
    result = run(text, "-o", "json", *args)
    assert result.exit_code == 0, result.stderr
    listing = json.loads(result.stdout)
    assert listing["kind"] == "List"
    return listing["items"]


def test_the_announcements_pods():
    files = [
        str(assets.folder("examples") / "kai" / name)
        for name in ("inference-server.yaml", "development-job.yaml")
    ]
    first, server, second, development = items("", *H100, *files)
    specs = {each["metadata"]["name"]: each["spec"]["spec"] for each in (first, second)}
    assert [grants(each, specs)["app"] for each in (server, development)] == [
        {"requestMiB": 40960, "limitMiB": 61440, "mode": "sm-sharing", "devices": 4},
        {"requestMiB": 40000, "limitMiB": 64000, "mode": "time-slicing", "devices": 2},
    ]


def test_the_output_is_native_has_each_template_once_a_namespace_and_translates_to_itself():
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    asks = {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}
    custom = {"apiVersion": "example.com/v1", "kind": "Notebook", "spec": {"pods": [pod_template(asks)]}}
    listing = {"apiVersion": "v1", "kind": "List", "items": [service, job(pod_template(asks)), custom]}
    text = f"{DEPLOYMENT}---\n{json.dumps(listing)}"
    output = items(text, *H100)
    assert [(each["kind"], each.get("metadata", {}).get("namespace")) for each in output] == [
        ("ResourceClaimTemplate", "café"),
        ("Deployment", "café"),
        ("Service", None),
        ("ResourceClaimTemplate", None),
        ("Job", None),
        ("Notebook", None),
    ]
    assert output[2] == service
    for template in (output[4]["spec"]["template"], output[5]["spec"]["pods"][0]):
        (kept,) = template["metadata"]["annotations"].values()
        assert json.loads(kept) == asks
        assert (
            template["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]
            == output[3]["metadata"]["name"]
        )
    assert items(run(text, *H100).stdout) == output


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + DEPLOYMENT.replace("\n", "\r\n").encode(),
        DEPLOYMENT.encode("utf-16"),
        f"---\n# nothing\n---\n{DEPLOYMENT}---\n",
        DEPLOYMENT.replace('"', ""),
        json.dumps(yaml.safe_load(DEPLOYMENT), indent="\t"),
        json.dumps([yaml.safe_load(DEPLOYMENT)]),
    ],
    ids=["windows", "utf-16", "empty-documents", "unquoted", "json", "json-array"],
)
def test_files_as_people_save_them(saved):
    assert items(saved, *H100) == items(DEPLOYMENT, *H100)


def test_other_objects_mean_the_same_to_kubectl_afterwards():
    texts = [
        "y",
        "N",
        "on",
        "1e3",
        "0o17",
        "0x1F",
        "1_000",
        ".5",
        "+.5e3",
        "12:30",
        "2024-01-01",
        "~",
        "<<",
        "",
    ]
    data = {text: text for text in [*texts, "two\nlines \n", " é\t"]} | {
        "numbers": [1e-7, 1e22, 7, True, None]
    }
    manifest = {"apiVersion": "example.com/v1", "kind": "Settings", "data": data}
    (printed,) = documents.compose_documents(run(json.dumps(manifest)).stdout, name="output")
    assert documents.to_data(printed) == manifest


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            f"---\n{DEPLOYMENT.replace('0.5', '1.5')}",
            "<stdin>:2: Deployment web: spec.template: annotation gpu-fraction: '1.5' must be",
        ),
        (DEPLOYMENT.replace('"0.5"', "[0.5]"), "annotations.gpu-fraction must be text"),
        (DEPLOYMENT.replace("- name", "  name"), "spec.containers must be a list"),
        (DEPLOYMENT.replace("- name", "- nam"), "spec.containers.0.name is missing"),
        (DEPLOYMENT.replace("containers:", "container:"), "spec.containers is missing"),
        (
            json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"annotations": {"gpu-memory": 1}}}),
            "spec is",
        ),
        (DEPLOYMENT.replace("name: app", "name: ''"), "spec.containers.0.name is empty"),
        ("apiVersion: v1\nkind: POD", "kind: Pod"),
        ("just some words", "<stdin>:1: this is not a Kubernetes object"),
        ("kind: [Pod]\napiVersion: v1", "not a Kubernetes object"),
        ("[" * 100_000, "nested more than"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)),
            "aliases repeat",
        ),
        ("#" * (LARGEST_FILE + 1), "larger than the limit of 16Mi"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_input_exits_1_and_prints_no_manifest(text, says):
    result = run(text, *H100)
    assert (result.exit_code, result.stdout) == (1, "")
    assert says in result.stderr


def test_only_a_portion_needs_a_cluster(tmp_path):
    nowhere = ("--kubeconfig", str(tmp_path / "absent"))
    assert len(items(json.dumps(pod({"gpu-memory": "100"})), *nowhere)) == 2
    result = run(DEPLOYMENT, *nowhere)
    assert result.exit_code == 1
    assert "Deployment web: gpu-fraction" in result.stderr
    assert "--gpu-memory 80000Mi" in result.stderr


def test_warnings_go_to_stderr():
    result = run(json.dumps(pod({"nvidia.com/gpu.memory": "100"})))
    assert result.stderr.startswith("Warning: <stdin>:1: Pod web-: nvidia.com/gpu.memory is a node label")
    assert yaml.safe_load(result.stdout)["kind"] == "Pod"
    assert "80Gi may match no GPU" in run(DEPLOYMENT, "--gpu-memory", "80Gi").stderr
    assert run(DEPLOYMENT, *H100).stderr == ""
    assert run("---\n").stderr == "Warning: the input holds no objects\n"


def test_annotations_outside_any_pod_template_are_passed_through_with_a_warning():
    spec = {"driver": {"annotations": {"gpu-fraction": "0.5"}}}
    manifest = {"apiVersion": "example.com/v1", "kind": "SparkApplication", "spec": spec}
    result = run(json.dumps(manifest))
    assert "gpu-fraction in spec.driver.annotations is in no pod template" in result.stderr
    assert yaml.safe_load(result.stdout) == manifest
