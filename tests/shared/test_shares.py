"""The guard, budgets, `status` and prepare read one allocation alike, and each does what is safe for it."""

import pytest

from controller.guard.rules import read_claim
from dra_driver.charges import Held, read_demand
from dra_driver.claims import Claim
from dra_driver.cluster.snapshot import read_shares
from dra_driver.errors import GpufracError
from dra_driver.names import Mode, pool_name
from dra_driver.shares import allocation_of, read_grants
from dra_driver.sizes import GIB
from gpufrac.output.status import draw_status
from kubelet_plugin.claims.plan import plan_claim
from tests.cli.insight_samples import gpu_slice, held, snapshot, text
from tests.plugin.builders import machine, offers

NODE = machine()


def allocated(memory="10Gi", **parameters):
    claim = held("a", 0, memory, "sm-sharing", pod="tenant")
    claim["metadata"]["resourceVersion"] = "1"
    claim["status"]["reservedFor"][0]["uid"] = "pod"
    allocation_of(claim)["devices"]["config"][0]["opaque"]["parameters"] |= parameters
    return claim


def prepare(claim):
    plan = plan_claim(claim, NODE, offers(NODE))
    assert plan == plan_claim(Claim.model_validate(claim), NODE, offers(NODE))  # The released call.
    (share,) = plan.record.shares
    return share


def test_all_agree_on_a_sound_share():
    claim = allocated()
    (shown,), guarded, prepared = read_shares(claim), read_claim(claim), prepare(claim)
    assert shown.mode is guarded.gpus["gpu-0"] is prepared.mode is Mode.SM_SHARING
    assert shown.memory == guarded.memory["gpu-0"] == prepared.memory == read_demand(claim).memory == 10 * GIB


@pytest.mark.parametrize("amount", ["-9223372036854775808", "-1Gi", "0", "1e9999"])
def test_a_bad_amount_never_runs_frees_no_memory_and_is_charged_the_device(amount):
    claim = allocated(amount)
    with pytest.raises(GpufracError, match="is not between 1Mi and"):
        prepare(claim)
    assert read_claim(claim).memory == {}
    assert read_demand(claim) == Held(0, ("a/gpu-0",))
    (gpu,) = snapshot([gpu_slice("a", 0, "80Gi")], [claim]).gpus
    assert gpu.free == 80 * GIB


@pytest.mark.parametrize(
    "bad", [{"kind": "Other"}, {"computeMode": "turbo"}, {"computePercent": True}, {"memoryLimit": ["1Gi"]}]
)
def test_a_bad_config_never_runs_gives_no_mode_and_is_still_charged(bad):
    assert prepare(allocated(computePercent=1)).mps.compute_percent == 1  # Which true must not pass for.
    claim = allocated(**bad)
    with pytest.raises(GpufracError, match="request gpu-0: "):
        prepare(claim)
    assert read_claim(claim).gpus == {}
    assert read_demand(claim) == Held(10 * GIB)
    cluster = snapshot([gpu_slice("a", 0)], [claim])
    assert [(gpu.mode, gpu.allocated) for gpu in cluster.gpus] == [(None, 10 * GIB)]
    assert "team/tenant" in text(draw_status(cluster, None, 80, ascii_only=True))


@pytest.mark.parametrize(
    ("key", "named", "owner"),
    [
        ("metadata.name", "n" * 253, "n" * 253),
        ("metadata.name", "other", "a"),
        ("metadata.uid", "b", "a"),
    ],
    ids=["shortened", "belied", "no-name"],
)
def test_the_node_is_the_one_that_owns_the_pool(key, named, owner):
    claim = allocated()
    allocation = claim["status"]["allocation"]
    allocation["devices"]["results"][0]["pool"] = pool_name(owner, "gpu-0")
    fields = [{"key": key, "operator": "In", "values": [named]}]
    allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": fields}]}
    assert [share.node for share in read_shares(claim)] == [read_claim(claim).node] == [owner]


def test_admin_access_and_other_drivers_hold_nothing():
    allocation = allocation_of(allocated())
    (result,) = results = allocation["devices"]["results"]
    results += [result | {"driver": "dra.net"}, result | {"adminAccess": True}]
    assert [grant.admin_access for grant in read_grants(allocation)] == [False]
    assert [grant.admin_access for grant in read_grants(allocation, admin_access=True)] == [False, True]
