from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.devices import read_slice
from dra_driver.errors import GpufracError
from dra_driver.names import Burst, Mode
from dra_driver.sizes import GIB, MIB
from kubelet_plugin.claims.plan import find_conflict, plan_claim
from kubelet_plugin.devices.offers import make_offer
from kubelet_plugin.publish.slices import describe_devices, slice_spec
from tests.cluster.kubelet import config
from tests.plugin.builders import claim_json, machine, offers, share

NODE = machine()
OFFERS = offers(NODE)
TIME, SM, WHOLE = Mode


def shares(planned, node=NODE, offered=OFFERS):
    return plan_claim(planned, node, offered).record.shares


@pytest.mark.parametrize(
    ("node", "options", "modes", "enforcement", "burst"),
    [
        (machine(), {"burst": Burst.ALL}, {TIME, SM, WHOLE}, "cgroup", "all"),
        (machine(backend="dmem"), {"burst": Burst.ALL}, {TIME, SM, WHOLE}, "cgroup", "none"),
        (machine(mps=None), {}, {TIME, WHOLE}, "cgroup", "none"),
        (machine(limits=False, mps=2), {}, {SM, WHOLE}, "mps", "none"),
        (machine(limits=False, mps=2), {"allow_unenforced": True}, {TIME, SM, WHOLE}, "none", "none"),
        (machine(limits=False, mps=None), {}, {WHOLE}, "none", "none"),
        (machine(), {"replicas": 2}, {TIME, SM}, "cgroup", "sm-sharing"),
        (machine(), {"fallback": 8, "modes": frozenset([WHOLE])}, {WHOLE}, "cgroup", "sm-sharing"),
    ],
)
def test_a_slice_promises_only_what_the_gpu_can_keep(node, options, modes, enforcement, burst):
    devices = describe_devices(node, offers(node, **options)["gpu-0"], None, None)
    gpu = read_slice({"spec": slice_spec("node", "gpu-0", devices)})
    assert (gpu.offers, gpu.enforcement, gpu.burst, gpu.memory) == (modes, enforcement, burst, 80000 * MIB)
    assert devices[0]["attributes"]["driverVersion"] == {"version": "615.71.9"}


def test_config_reaches_only_the_requests_that_it_names():
    limits = [
        config("FromClaim", ["a"], memoryLimit="8Gi"),
        config("FromClaim", ["b/big"], portionLimit="0.5"),
    ]
    results = [share("4Gi", request=name) for name in ("a/small", "b/big", "c")]
    planned = shares(claim_json(*results, mode="sm-sharing", configs=limits))
    assert [(each.request, each.limit // MIB) for each in planned] == [("a", 8192), ("b", 40000), ("c", 4096)]


@pytest.mark.parametrize(
    ("planned", "message"),
    [
        (claim_json(share(None)), "turn on the DRAConsumableCapacity gate"),
        (claim_json(share("0")), "not between 1Mi and"),
        (claim_json(share("8Ei")), "not between 1Mi and"),
        (claim_json(share("4Gi"), memoryLimit="2Gi"), "is below its 4Gi"),
        (claim_json(share("4Gi"), mode="whole"), "a whole device cannot be 4Gi"),
        (claim_json(share("4Gi", gpu="gpu-9")), "no longer offers gpu-9"),
        (claim_json(share(None, device="gpu-0-slot-1-of-2")), "no longer offered"),
        (claim_json(share("50Gi", request="a"), share("50Gi", request="b")), "do not go together"),
    ],
)
def test_allocations_that_must_not_run(planned, message):
    with pytest.raises(GpufracError, match=message):
        shares(planned)


def test_a_class_of_the_administrators_own_cannot_get_around_enforcement():
    old = machine(limits=False, mps=2)
    with pytest.raises(GpufracError, match="does not offer time-slicing"):
        shares(claim_json(share("4Gi")), old, offers(old))


def test_slots_give_their_own_size_and_their_part_of_the_sms():
    two = [share(None, device=f"gpu-0-slot-{number}-of-8") for number in (1, 2)]
    fixed = shares(claim_json(*two, mode="sm-sharing", computePercent=90), offered=offers(NODE, replicas=8))
    assert [(each.limit // MIB, each.mps.compute_percent) for each in fixed] == [(10000, 25)] * 2
    standing_in = shares(
        claim_json(*two, mode="sm-sharing", memoryLimit="60Gi"), offered=offers(NODE, fallback=8)
    )
    assert [(each.limit // MIB, each.mps.compute_percent) for each in standing_in] == [(10000, None)] * 2


def test_each_tier_has_its_own_mps_server():
    planned = claim_json(share("4Gi"), mode="sm-sharing")
    servers = {
        shares(planned, offered=offers(NODE, tier=tier))[0].mps.directory.split("/")[0] for tier in "ab"
    }
    assert len(servers) == 2


CLAIMS = st.tuples(st.sampled_from(Mode), st.integers(1, 78), st.sampled_from(["gpu-0", "gpu-1"]))


@given(st.lists(CLAIMS, max_size=20))
def test_a_gpu_is_never_overbooked_or_mixed_and_takes_all_that_fits(wanted):
    limited, prepared = offers(NODE, max_shares=4), {"gpu-0": [], "gpu-1": []}
    for mode, gibibytes, gpu in wanted:
        memory = 80000 * MIB if mode is WHOLE else gibibytes * GIB
        record = plan_claim(claim_json(share(str(memory), gpu), mode=mode), NODE, limited).record
        after = [*prepared[gpu], *record.shares]
        fits = len(after) <= 4 and sum(each.memory for each in after) <= 80000 * MIB
        assert (find_conflict(record, limited, prepared) is None) == (fits and after[0].mode is mode)
        if fits and after[0].mode is mode:
            prepared[gpu] = after


def test_there_is_no_sm_sharing_before_volta():
    node = machine(1, limits=False, mps=2)
    gpu = node.gpus["gpu-0"]
    for capability, modes in (((6, 1), {Mode.WHOLE}), ((7, 0), {Mode.WHOLE, Mode.SM_SHARING})):
        node.gpus["gpu-0"] = replace(gpu, description=replace(gpu.description, compute_capability=capability))
        assert offers(node)["gpu-0"].modes == modes


@pytest.mark.parametrize(
    ("burst", "withheld", "left"),
    [
        (Burst.SM_SHARING, {Mode.SM_SHARING}, Burst.NONE),
        (Burst.ALL, {Mode.SM_SHARING}, Burst.ALL),
        (Burst.ALL, {Mode.SM_SHARING, Mode.TIME_SLICING}, Burst.NONE),
    ],
)
def test_withholding_modes_changes_nothing_that_allocations_depend_on(burst, withheld, left):
    node = machine(1)
    full = offers(node, burst=burst, fallback=4)["gpu-0"]
    less = make_offer(node, full.gpu, full.shape, allow_unenforced=False, withheld=withheld)
    assert less == replace(full, modes=full.modes - withheld, burst=left)
