"""For each NVML call of the product, each error that nvml.h documents, and a driver that lacks the function.

The plugin must stay up. The GPU concerned either works or is withheld with a reason, and the others work.
"""

from contextlib import contextmanager

import pynvml
import pytest

from dra_driver.sizes import GIB
from kubelet_plugin.host import nvml
from sandbox.nvidia.root import LIBRARY_DIRECTORY
from sandbox.nvidia.spec import MAX_GPUS
from tests.plugin.live import LiveNode, RefusedError
from tests.simulator.header import called_functions, documented_errors
from tests.simulator.rig import Rig, needs_root

pytestmark = needs_root

# Without these the plugin knows no GPU.
OF_THE_DRIVER = ["nvmlDeviceGetCount_v2", "nvmlInitWithFlags"]
OF_THE_NODE = ["nvmlEventSetCreate", "nvmlSystemGetCudaDriverVersion", "nvmlSystemGetDriverVersion"]
# Made only where MPS is all that limits a container.
OF_OLDER_DRIVERS = [
    "nvmlDeviceGetComputeMode",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetMPSComputeRunningProcesses_v3",
    "nvmlDeviceSetComputeMode",
]
OF_THE_SELFTEST = ["nvmlDeviceGetMemoryInfo", "nvmlShutdown"]
OF_MIG = [
    "nvmlDeviceGetComputeInstanceId",
    "nvmlDeviceGetGpuInstanceId",
    "nvmlDeviceGetMaxMigDeviceCount",
    "nvmlDeviceGetMigDeviceHandleByIndex",
]
# Made only when a device has gone, and its result is not used.
OF_A_LAYOUT = ["nvmlEventSetFree"]
OF_OTHERS = {*OF_THE_DRIVER, *OF_THE_NODE, *OF_OLDER_DRIVERS, *OF_THE_SELFTEST, *OF_MIG, *OF_A_LAYOUT}
OF_A_GPU = sorted({*called_functions()} - OF_OTHERS)
# A GPU can be shared without any of the others.
NEEDED = {
    *OF_THE_DRIVER,
    "nvmlDeviceGetComputeMode",
    "nvmlDeviceGetCudaComputeCapability",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetMemoryInfo_v2",
    "nvmlDeviceGetMemoryLimits_v1",
    "nvmlDeviceGetMigMode",
    "nvmlDeviceGetMinorNumber",
    "nvmlDeviceGetName",
    "nvmlDeviceGetPciInfo_v3",  # The toolkit fails without it.
    "nvmlDeviceGetUUID",
    "nvmlDeviceSetComputeMode",
    "nvmlDeviceSetMemoryLimits_v1",
}
# What the plugin goes on asking while a container runs.
POLLED = [
    "nvmlDeviceGetFieldValues",
    "nvmlDeviceGetMemoryInfo_v2",
    "nvmlDeviceGetMemoryLimits_v1",
    "nvmlDeviceGetProcessUtilization",
    "nvmlDeviceGetRemappedRows",
    "nvmlDeviceGetTotalEccErrors",
    "nvmlEventSetWait_v2",
]


def faults(functions):
    """A wait that times out is no fault."""
    found = [(function, code) for function in functions for code in documented_errors(function).values()]
    return [fault for fault in found if fault != ("nvmlEventSetWait_v2", nvml.TIMEOUT)]


def batches(items, size=MAX_GPUS - 1):
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextmanager
def node_for(cases, **options):
    """A GPU for each case, and one more."""
    with Rig(f"h100={len(cases) + 1}", **options) as rig, LiveNode(rig) as node:
        yield node


def inject(node, cases):
    for gpu, (function, code) in enumerate(cases):
        node.rig.control.fail_call(function, code, gpu)


def wait_until_each_has_failed(node, cases):
    wanted = {(function, node.rig.uuids[gpu]) for gpu, (function, _) in enumerate(cases)}

    def unmet():
        return wanted - {(each["function"], each["gpu"]) for each in node.rig.control.state()["failed_calls"]}

    node.wait(lambda: not unmet())


def try_gpu(node, gpu):
    """A container in the best mode that the GPU offers; None once a refusal has got it withheld."""
    offers = node.offered()[gpu]["attributes"]
    if offers["offersTimeSlicing"]["bool"]:
        mode, memory = "time-slicing", "4Gi"
    else:
        mode, memory = ("sm-sharing", "4Gi") if node.rig.spec.version == 580 else ("whole", None)
    try:
        container = node.run_container(gpu, memory, mode=mode)
    except RefusedError:
        node.wait(lambda: gpu in node.withheld())
        return None
    if mode == "time-slicing":
        assert limit_of(node, container) == 4 * GIB
    return container


def limit_of(node, container):
    limits = node.rig.control.state()["limits"]
    return next((each["hard"] for each in limits if each["cgroup"].endswith(container.cgroup.name)), None)


def assert_each_works_or_has_a_reason(node, cases):
    working = {gpu for gpu in node.offered() if gpu in node.offered() and try_gpu(node, gpu)}
    wait_until_each_has_failed(node, cases)
    assert len(cases) in working & node.offered().keys()
    for gpu, (function, code) in enumerate(cases):
        if function not in NEEDED and code != nvml.GPU_IS_LOST:
            assert gpu in working & node.offered().keys(), (function, code)

    def unexplained():
        told = " ".join(node.events("GpuUnhealthy"))
        said = {*node.offered(), *node.withheld()}
        return [
            case
            for gpu, case in enumerate(cases)
            if not ({gpu, f"index-{gpu}"} & said or node.names[gpu] in told)
        ]

    node.wait(lambda: not unexplained())
    assert all(message for _, message in node.withheld().values())


def test_the_lists_name_only_calls_that_the_product_makes():
    listed = {*OF_OTHERS, *NEEDED, *POLLED}
    assert listed < set(called_functions())
    assert all(map(documented_errors, called_functions()))


@pytest.mark.parametrize("cases", batches(faults(OF_A_GPU)), ids=lambda cases: f"from {cases[0][0]}")
def test_an_error_on_one_gpu_from_the_start(cases):
    with node_for(cases) as node:
        inject(node, cases)
        node.start_plugin()
        assert_each_works_or_has_a_reason(node, cases)


def test_an_error_on_one_gpu_of_an_older_driver():
    cases = faults(OF_OLDER_DRIVERS)
    with node_for(cases, version=580) as node:
        inject(node, cases)
        node.start_mps()
        node.start_plugin()
        assert_each_works_or_has_a_reason(node, cases)


def test_an_error_on_one_gpu_with_mig_on():
    cases = faults(OF_MIG)
    with Rig(f"h100-mig={len(cases)},h100=1") as rig, LiveNode(rig) as node:
        inject(node, cases)
        node.plugin = node.launch_plugin("--mig")
        wait_until_each_has_failed(node, cases)
        node.wait(lambda: len(cases) in node.offered() and len(node.withheld()) == len(cases))
        assert node.offered().keys() == {len(cases)}
        assert all(message for _, message in node.withheld().values())
        assert try_gpu(node, len(cases))


def test_an_error_that_begins_under_a_running_container():
    cases = faults(POLLED)
    with node_for(cases) as node:
        node.start_plugin()
        containers = [try_gpu(node, gpu) for gpu in range(len(cases) + 1)]
        inject(node, cases)
        node.rig.control.inject_xid(len(cases), 13)  # Brings the next poll forward.
        wait_until_each_has_failed(node, cases)
        for container, (function, code) in zip(containers, [*cases, (None, None)], strict=True):
            # Only a limit that is gone, and cannot be set again, is a reason to end a container.
            if function != "nvmlDeviceGetMemoryLimits_v1" or code not in (nvml.NOT_SUPPORTED, nvml.NOT_FOUND):
                assert (container.process.poll(), limit_of(node, container)) == (None, 4 * GIB)
            else:
                node.wait(lambda: container.process.poll() is not None)  # noqa: B023
        spared = {gpu for gpu, (function, code) in enumerate(cases) if function not in NEEDED} | {len(cases)}
        lost = {gpu for gpu, (_, code) in enumerate(cases) if code == nvml.GPU_IS_LOST}
        assert spared - lost <= node.offered().keys()


@pytest.fixture(scope="module")
def node():
    with Rig("h100=1") as rig, LiveNode(rig) as node:
        yield node


@pytest.fixture(scope="module")
def older_node():
    with Rig("h100=1", version=580) as rig, LiveNode(rig) as node:
        node.start_mps()
        yield node


def assert_works_or_says_why(node, function):
    node.start_plugin()
    try:
        if container := node.offered() and try_gpu(node, 0):
            container.stop()
            node.unprepare(container.claim)
        else:
            assert function in NEEDED
            ((_, message),) = node.withheld().values()
            assert function.removesuffix("_v2").removesuffix("WithFlags") in message or "toolkit" in message
            node.wait(lambda: node.get("/readyz")[0] == 503)
        assert node.get("/healthz") == (200, "ok\n")
    finally:
        node.stop_plugin()


@pytest.mark.parametrize(("function", "code"), faults([*OF_THE_DRIVER, *OF_THE_NODE]))
def test_an_error_of_the_whole_driver(node, function, code):
    node.rig.control.fail_call(function, code)
    try:
        assert_works_or_says_why(node, function)
    finally:
        node.rig.control.fail_call(function, 0)
    assert function in {each["function"] for each in node.rig.control.state()["failed_calls"]}


@contextmanager
def without_symbol(rig, function):
    library = (rig.root / LIBRARY_DIRECTORY / "libnvidia-ml.so.1").resolve()
    whole = library.read_bytes()
    name = f"\0{function}\0".encode()
    assert name in whole
    try:
        library.unlink()  # Others have it loaded.
        library.write_bytes(whole.replace(name, name.replace(b"nvml", b"gone")))
        yield library
    finally:
        library.unlink()
        library.write_bytes(whole)


@pytest.mark.parametrize("function", sorted({*called_functions()} - {*OF_THE_SELFTEST}))
def test_a_function_that_the_driver_lacks(request, function):
    node = request.getfixturevalue("older_node" if function in OF_OLDER_DRIVERS else "node")
    with without_symbol(node.rig, function):
        assert_works_or_says_why(node, function)


def test_the_calls_that_only_the_selftest_makes_fail_with_an_error_that_it_reports(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    with Rig("h100=1") as rig, without_symbol(rig, "nvmlShutdown") as library:
        opened = nvml.Nvml(library)
        for code in documented_errors("nvmlDeviceGetMemoryInfo").values():
            rig.control.fail_call("nvmlDeviceGetMemoryInfo", code)
            with pytest.raises(nvml.NvmlError, match=f"NVML error {code}"):
                opened.device(0).total_memory_v1()
        with pytest.raises(nvml.NvmlError, match="Function Not Found"):
            opened.close()
