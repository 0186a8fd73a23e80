"""`status`, `explain` and `doctor` repeat why a plugin withholds a GPU."""

from dataclasses import replace

import pytest

from dra_driver.cluster.snapshot import read_shares
from dra_driver.devices import Withheld, read_withheld
from dra_driver.names import Mode
from gpufrac.doctor.cluster_checks import check_cluster
from gpufrac.output.status import draw_status, status_json
from tests.cli.insight_samples import explained, gpu_slice, held, snapshot, text
from tests.cli.test_waiting import SMALL
from tests.diagnostics.test_doctor_checks import HEALTHY


def noted(resource_slice, reason, *, empty=True, pool=None):
    resource_slice["metadata"]["annotations"] = Withheld(reason, f"because of {reason}").annotations
    if empty:
        del resource_slice["spec"]["devices"]
    if pool:
        resource_slice["spec"]["pool"]["name"] = pool
    return resource_slice


WELL = gpu_slice("a", 0)
NO_FABRIC = noted(gpu_slice("a", 1), "fabric")
EXCLUDED = noted(gpu_slice("a", 2), "excluded")
NO_MPS = noted(gpu_slice("a", 3, offers=[Mode.TIME_SLICING]), "mps", empty=False)
NO_DRIVER = noted(gpu_slice("b", 0), "driver", pool="b/none")


def test_status():
    cluster = snapshot([WELL, NO_FABRIC, EXCLUDED, NO_MPS, NO_DRIVER])
    lines = text(draw_status(cluster, None, 100, ascii_only=True)).splitlines()
    assert [line for line in lines if line.startswith("Not offering")] == [
        "Not offering the modes that need MPS on GPU 3: because of mps.",
        "Not offering gpu-1: because of fabric.",
        "Not offering gpu-2: because of excluded.",
        "Not offering any GPU: because of driver.",
    ]
    assert [line.split()[-1] for line in lines[2:6]] == ["ok", "mps", "fabric", "excluded"]
    a, b = status_json(cluster, None)["nodes"]
    assert [gpu["health"] for gpu in a["gpus"]] == ["ok", "ok", "withdrawn", "withdrawn"]
    assert a["gpus"][2]["withheld"] == {"reason": "fabric", "message": "because of fabric"}
    assert (a["withheld"], b["withheld"]["reason"], b["gpus"]) == (None, "driver", [])


def test_explain_names_the_faults_and_not_what_is_left_out_on_purpose():
    message = explained(snapshot([NO_FABRIC, EXCLUDED, NO_DRIVER]), SMALL).findings[-1].message
    assert message.endswith("GPU gpu-1 of a (fabric) and every GPU of b (driver).")


@pytest.mark.parametrize(
    ("withheld", "status", "message"),
    [
        (NO_FABRIC, "warn", "Not offering a/gpu-1: because of fabric."),
        (EXCLUDED, "note", "Not offering a/gpu-2: because of excluded."),
        (NO_DRIVER, "fail", "Not offering any GPU of b: because of driver."),
    ],
)
def test_doctor(withheld, status, message):
    findings = check_cluster(replace(HEALTHY, slices=[WELL, withheld]))
    assert [(each.status, each.message) for each in findings if each.check == "gpus"][1:] == [
        (status, message)
    ]


@pytest.mark.parametrize("reason", ["toolkit", "mps"])
def test_a_note_that_an_older_plugin_has_left_on_a_working_gpu_is_ignored(reason):
    assert read_withheld(noted(gpu_slice("a", 0), reason, empty=False)) is None


def test_a_pod_groups_claim_is_named_after_the_group():
    claim = held("a", 0, "4Gi")
    claim["status"]["reservedFor"] = [{"resource": "podgroups", "name": "training"}]
    assert [share.holder for share in read_shares(claim)] == ["podgroup/training"]
