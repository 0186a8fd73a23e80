"""Decides, from what was read of a machine, what gpufrac can enforce there and what would let it do more."""

from collections.abc import Iterator, Mapping

from dra_driver.devices import Withheld
from dra_driver.wording import counted, some
from gpufrac.doctor import runtime
from gpufrac.doctor.findings import Finding, Unreadable, failed, passed, skipped, warned
from gpufrac.doctor.node_facts import NodeFacts
from kubelet_plugin.devices.discovery import Machine

FIRST_BRANCH_WITH_LIMITS = 615
UPGRADE_DRIVER = f"Install driver r{FIRST_BRANCH_WITH_LIMITS} or later."

_AS_ROOT = "Run this as root, or in the plugin's pod."
_USE_MISC = (
    'Load the nvidia module with NVreg_RegistryDwords="RmMemacctMode=1", or boot with cgroup_disable=dmem. '
    "Either selects the misc backend."
)


def has_limits(driver_version: str) -> bool:
    """A driver that does not tell its version gets the benefit of the doubt: the probe decides."""
    branch = driver_version.partition(".")[0]
    return not branch.isdecimal() or int(branch) >= FIRST_BRANCH_WITH_LIMITS


def check_node(facts: NodeFacts) -> Iterator[Finding]:
    machine = facts.machine
    if isinstance(machine, Unreadable):
        fix = "Install the NVIDIA driver and load its module, or say where it is with --driver-root."
        yield failed("driver", f"The NVIDIA driver cannot be used: {machine.reason}.", fix)
        yield _cgroups(facts)
        for check in ("gpus", "limits", "toolkit", "mps"):
            yield skipped(check, "This needs the driver.")
    else:
        yield _driver(machine)
        yield _cgroups(facts)
        yield from _gpus(machine)
        yield from _unready(facts.unready)
        yield _limits(facts, machine)
        yield _toolkit(facts.toolkit_problem)
        yield _mps(facts, machine)
    yield _hook(facts.hook_problem)
    if isinstance(facts.runtimes, Unreadable):
        yield skipped("cdi", f"Cannot tell: {facts.runtimes.reason}.", _AS_ROOT)
    else:
        yield from (runtime.check_cdi(each, facts.cdi_dir) for each in facts.runtimes)
    yield from runtime.check_bypass(facts.runtimes, facts.toolkit_configs)


def _driver(machine: Machine) -> Finding:
    if not machine.driver_version:
        return skipped("driver", "The NVIDIA driver works, but does not report its version.")
    title = f"{machine.driver_version} (CUDA {machine.cuda_text})"
    if has_limits(machine.driver_version):
        return passed("driver", f"{title} has per-container memory limits.")
    message = f"{title} has no per-container memory limits. Only sm-sharing is limited, for each process."
    return warned("driver", message, UPGRADE_DRIVER)


def _cgroups(facts: NodeFacts) -> Finding:
    hierarchy = facts.hierarchy
    if not isinstance(hierarchy, Unreadable) and hierarchy.trusted and hierarchy.backend != "dmem":
        message = f"--cgroup-backend names {hierarchy.backend}, so the cgroups are not checked."
        return skipped("cgroups", message)
    if isinstance(hierarchy, Unreadable) or not (facts.unified or hierarchy.trusted):
        fix = "Boot with systemd.unified_cgroup_hierarchy=1. A pod needs the host's /sys/fs/cgroup."
        return failed("cgroups", "/sys/fs/cgroup is not cgroup v2, which memory limits need.", fix)
    if hierarchy.backend is None:
        message = "cgroup v2 has neither the misc nor the dmem controller, and memory limits need one."
        return failed("cgroups", message, "Boot Linux 5.13 or later, built with CONFIG_CGROUP_MISC.")
    if hierarchy.backend == "dmem":
        message = "The driver keeps limits in dmem, which leaks soft limits, so no share here can burst."
        return warned("cgroups", message, _USE_MISC)
    return passed("cgroups", "cgroup v2 has the misc controller.")


def _gpus(machine: Machine) -> Iterator[Finding]:
    fix = (
        "Serve MIG instances with --mig, or turn MIG off for fractions. If a GPU does not answer, check it "
        "with nvidia-smi."
    )
    if gpus := machine.gpus.values():
        products = some(gpu.description.product for gpu in gpus)
        yield passed("gpus", f"{counted(len(gpus), 'GPU')} can be shared: {products}.")
    else:
        yield failed("gpus", "The driver shows no GPU that can be shared.", fix)
    for index, reason in machine.left_out.items():
        yield warned("gpus", f"GPU {index} is left out: {reason}.", fix)


def _unready(unready: Mapping[str, Withheld]) -> Iterator[Finding]:
    for why in dict.fromkeys(unready.values()):
        cause, _, fix = why.message.partition(": ")
        names = some(name for name, each in unready.items() if each == why)
        yield failed("gpus", f"No claim can be prepared on {names}: {cause}.", _sentence(fix))


def _hook(problem: str | Unreadable | None) -> Finding:
    if problem is None:
        return passed("hook", "The program that sets each container's limit can be run.")
    if isinstance(problem, Unreadable):
        return skipped("hook", f"Cannot tell whether the hook runs: {problem.reason}.")
    cause, _, fix = problem.partition(": ")
    return failed("hook", _sentence(cause), _sentence(fix))


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _limits(facts: NodeFacts, machine: Machine) -> Finding:
    if not has_limits(machine.driver_version) or not machine.gpus:
        return skipped(
            "limits", f"Per-container limits need a GPU with driver r{FIRST_BRANCH_WITH_LIMITS} or later."
        )
    if not facts.is_root:
        return skipped("limits", "Only root can set a limit.", _AS_ROOT)
    if problems := {name: gpu.limits_problem for name, gpu in machine.gpus.items() if gpu.limits_problem}:
        return failed(
            "limits",
            f"No limit can be set on {some(problems)}: {next(iter(problems.values()))}.",
            "Fix any cgroup failure above first, and check that the nvidia module is not loaded with "
            "RmMemacctMode=0.",
        )
    return passed("limits", "On each GPU, a limit on a scratch cgroup was set and read back.")


def _toolkit(problem: str | None) -> Finding:
    if problem is None:
        return passed("toolkit", "nvidia-ctk generates a CDI spec with every device node.")
    fix = (
        "Install the NVIDIA Container Toolkit, 1.18 or later. "
        "If the plugin brings its own, run this in its pod."
    )
    return failed("toolkit", f"No usable CDI spec: {problem}.", fix)


def _mps(facts: NodeFacts, machine: Machine) -> Finding:
    if machine.mps_protocol is None:
        message = "The driver has no working nvidia-cuda-mps-control, so no sm-sharing and no burst."
        return warned("mps", message, "Install the driver's compute utilities.")
    if facts.mps_problem and not facts.is_root:
        return skipped("mps", "Only root can ask whether the daemon runs.", _AS_ROOT)
    if facts.mps_problem:
        fix = "See that gpufrac's MPS pod runs on this node, and read its log."
        return failed("mps", f"{facts.mps_problem}.", fix)
    if machine.mps_protocol != 3:
        message = "The daemon is ready, but legacy MPS cannot take memory back, so no share here can burst."
        return warned("mps", message, UPGRADE_DRIVER)
    return passed("mps", "The daemon is ready, and speaks MPS v3.")
