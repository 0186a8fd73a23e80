"""Readings and faults that the default sandbox's driver cannot produce."""

from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
from prometheus_client import REGISTRY

from dra_driver.names import Enforcement, Mode
from dra_driver.sizes import GIB
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.host import nvml
from kubelet_plugin.metrics import Flag
from kubelet_plugin.monitoring.usage import Usage
from kubelet_plugin.publish.health import Health, fault_in_event, fault_in_state
from kubelet_plugin.records import Container, PodRef, Record, Share

GPU = "gpu-1"


def pod(name):
    return PodRef(namespace="ml", name=name, uid=name)


def store_claim(folder, name, cgroup):
    share = Share(
        request="gpu",
        pool=f"node/{GPU}",
        device=GPU,
        share_id=name,
        gpu=GPU,
        uuid="GPU-1",
        mode=Mode.SM_SHARING,
        memory=4 * GIB,
        limit=4 * GIB,
        enforcement=Enforcement.MPS,
    )
    holder = Container(id=name, name="app", pod=pod(name), cgroup=cgroup)
    record = Record(
        uid=name, namespace="ml", name=name, pods=(pod(name),), shares=(share,), holders={0: holder}
    )
    record.save(folder / f"{name}.json")


@pytest.fixture
def device():
    well = create_autospec(nvml.Device, instance=True)
    well.memory.return_value = nvml.Memory(total=81 * GIB, reserved=GIB, free=70 * GIB)
    well.uncorrected_ecc_errors.return_value = 0
    well.row_remapping_failed.return_value = well.needs_recovery.return_value = False
    return well


def test_without_cgroup_limits_use_is_summed_over_processes_or_else_absent(tmp_path, device):
    (tmp_path / "cgroup.events").write_text("populated 1\n")
    (tmp_path / "cgroup.procs").write_text("10\n11\n12\n")
    store_claim(tmp_path / "claims", "one", tmp_path)
    offer = Mock(capacity=80 * GIB, enforcement="mps")
    offer.gpu.name = GPU
    inventory = Mock(offers={GPU: offer})
    usage = Usage(
        "node",
        Mock(device=lambda _: device),
        inventory,
        ClaimStore(tmp_path / "claims"),
        Mock(),
        Mock(faults={}),
    )

    def sampled():
        usage.sample(GPU)
        values = {sample.name: sample.value for family in usage.collect() for sample in family.samples}
        names = ("memory_used_bytes", "memory_peak_bytes", "sm_utilization_ratio")
        return [values.get(f"gpufrac_container_{name}") for name in names]

    device.processes.return_value = {10: GIB, 11: 2 * GIB, 99: 7 * GIB}
    device.sm_percent_by_process.return_value = {10: 70, 11: 60, 99: 5}
    assert sampled() == [3 * GIB, 3 * GIB, 1]

    device.processes.return_value = {10: GIB, 11: None}
    device.sm_percent_by_process.side_effect = nvml.NvmlError(nvml.NOT_SUPPORTED, "not supported")
    assert sampled() == [None, 3 * GIB, None]

    (tmp_path / "cgroup.events").write_text("populated 0\n")
    assert sampled() == [None, None, None]


def test_a_flag_is_absent_until_it_is_known():
    flag = Flag("test_flag", "For this test.")
    assert REGISTRY.get_sample_value("test_flag") is None
    for value in (0, 1):
        flag.set(value)
        assert REGISTRY.get_sample_value("test_flag") == value


@pytest.mark.parametrize("xid", [13, 31, 43, 45, 68, 109, 48, 79, 119, 999])
def test_every_xid_but_an_applications_is_a_fault(xid):
    found = fault_in_event(nvml.Event("GPU-1", nvml.EVENT_XID, xid))
    assert (found and found[0]) == (f"xid-{xid}" if xid in (48, 79, 119, 999) else None)


@pytest.mark.parametrize(
    ("question", "code"),
    [
        ("uncorrected_ecc_errors", "ecc"),
        ("row_remapping_failed", "remapping"),
        ("needs_recovery", "reset-required"),
    ],
)
def test_polling_finds_what_an_event_would_have_told(device, question, code):
    assert fault_in_state(device) is None
    getattr(device, question).return_value = 1
    assert fault_in_state(device)[0] == code


def test_each_pod_is_told_once_also_one_that_arrives_after_the_fault(tmp_path):
    reporter = Mock()
    no_gpus = Mock(devices={}, machine=SimpleNamespace(gpus={}), is_repartitioned=lambda gpu: False)
    for name in ("early", "late"):
        store_claim(tmp_path / "claims", name, tmp_path)
        health = Health(
            tmp_path / "health.json", no_gpus, ClaimStore(tmp_path / "claims"), reporter, 1, Mock()
        )
        health._poll()
        health._poll()
    assert health.codes() == {GPU: "lost"}
    assert [call.args[0].name for call in reporter.warn_pod.call_args_list] == ["early", "late"]
    assert reporter.tell_node.call_count == 1
