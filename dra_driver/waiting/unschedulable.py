"""Why the scheduler finds no GPUs for a pod, in words.

A pod that would not fit an empty cluster is told the first check that rules it out. Any other is told each
check that alone keeps it from room that exists, or else that there is no room.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from dra_driver import mig
from dra_driver.cluster.fitting import ALL, OCCUPANCY, BrokenSelectorError, Check, Fitter, UndecidedError
from dra_driver.cluster.needs import Need
from dra_driver.cluster.snapshot import Gpu, Snapshot
from dra_driver.devices import PublishedGpu, WithheldReason
from dra_driver.kube import Json
from dra_driver.names import Enforcement, Mode
from dra_driver.sizes import CONTEXT_SIZE, format_size
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.wording import counted, some

_LASTING = [check for check in Check if check not in OCCUPANCY]
_PASSING = (
    Check.NODE_TAINT,
    Check.HEALTH,
    Check.CLOSED,
    Check.DEVICE_TAINT,
    Check.MODE,
    Check.SHARES,
    Check.SLOTS,
)
_GATE_FIX = (
    "Turn on the DRAConsumableCapacity feature gate in the API server, the scheduler and the kubelet, or "
    "change the number of slots with the plugin's --fallback-slots."
)


@dataclass(frozen=True)
class Waiter:
    # What `Fitter` reads of the pod.
    pod: Json
    namespace: str
    uid: str
    # Those that have no allocation yet.
    needs: Sequence[Need]
    # The nodes of those that have one.
    tied_to: frozenset[str] = frozenset()


def undecided(why: str) -> Finding:
    return Finding(
        Reason.UNDECIDED,
        f"The reason is not known: {why}.",
        "Read the scheduler's FailedScheduling event on the pod.",
    )


def why_unplaced(
    pod: Json, needs: Sequence[Need], snapshot: Snapshot, preemption: Callable[[], str] = str
) -> list[Finding]:
    """`needs` are those that have no allocation yet. `preemption` says what evictions could do."""
    if not snapshot.sees_slices:
        return [undecided("the GPUs cannot be seen")]
    fitter = Fitter(pod, needs, snapshot.nodes, sees_nodes=snapshot.sees_nodes)
    try:
        return _Diagnosis(fitter, snapshot, preemption).findings()
    except UndecidedError as error:
        return [undecided(str(error))]
    except BrokenSelectorError as error:
        fix = "Correct the name, or test for it first with has()."
        return [Finding(Reason.SELECTOR_FAILS, f"The selector {error}.", fix)]


def _published(gpus: Sequence[Gpu]) -> list[PublishedGpu]:
    return [gpu.published for gpu in gpus if gpu.published]


def _amount(need: Need) -> str:
    sizes = (format_size(ask.memory) if ask.memory else "all of a GPU" for ask in need.options)
    return " or ".join(dict.fromkeys(sizes))


@dataclass(frozen=True)
class _Diagnosis:
    fitter: Fitter
    snapshot: Snapshot
    about_evictions: Callable[[], str]

    @cached_property
    def preemption(self) -> str:
        """Ends each fix that consists of waiting for others to leave."""
        return f" {self.about_evictions()}".rstrip()

    def findings(self) -> list[Finding]:
        for at, check in enumerate(_LASTING):
            if not self.fitter.any_fits({*_LASTING[: at + 1]}):
                return [self._blame(check, {*_LASTING[:at]}), *self._withdrawn()]
        if not self.snapshot.sees_all_claims:
            return [undecided("it would fit idle GPUs, and what other namespaces hold cannot be seen")]
        if nodes := [node.name for node in self.fitter.nodes_that_fit(ALL)]:
            message = f"There are GPUs for it on {some(nodes)}."
            fix = "If it goes on waiting, the cause lies elsewhere, such as CPU, memory, a volume or a queue."
            return [Finding(Reason.GPUS_AVAILABLE, message, fix)]
        alone = [self._blame(each, ALL - {each}) for each in _PASSING if self.fitter.any_fits(ALL - {each})]
        return [*(alone or [self._no_room()]), *self._withdrawn()]

    def _blame(self, check: Check, passed: Set[Check]) -> Finding:
        """Some node fits under `passed`, and none once `check` is added."""
        nodes = list(self.fitter.nodes_that_fit(passed))
        if not nodes:
            fix = "Run `gpufrac doctor`, which checks that the plugin runs and finds them."
            return Finding(Reason.NO_GPUS, "No node offers a GPU through gpufrac.", fix)
        if check is Check.NODE:
            message = f"Its nodeSelector or affinity rules out every GPU node: {some(n.name for n in nodes)}."
            return Finding(Reason.NO_NODE_MATCHES, message, "Correct it, or label a GPU node to match.")
        if check is Check.NODE_TAINT:
            taints = some(taint for node in nodes for taint in self.fitter.untolerated(node))
            message = f"It would fit {some(n.name for n in nodes)}, but does not tolerate {taints}."
            cordoned = any(node.cordoned or not node.ready for node in nodes)
            fix = "Add the toleration to the pod, or remove the taint."
            mend = f"Uncordon the node, or find out why it is not Ready. Otherwise: {fix.lower()}"
            return Finding(Reason.TAINT_NOT_TOLERATED, message, mend if cordoned else fix)

        def left(need: Need) -> list[Gpu]:
            return self.fitter.candidates(need, {*passed, check}, nodes)

        needs = self.fitter.needs
        hit = [each for each in needs if len(left(each)) < len(self.fitter.candidates(each, passed, nodes))]
        need = min(hit or needs, key=lambda each: len(left(each)))
        gpus = self.fitter.candidates(need, passed, nodes)
        kept = {gpu.pool for gpu in left(need)}
        stopped = [gpu for gpu in gpus if gpu.pool not in kept] or gpus
        if check in (Check.SIZE, Check.TOGETHER, Check.SLOTS) and all(g.fallback for g in _published(gpus)):
            return self._gate_off(check, _published(gpus)[0])
        if check in (Check.SELECTOR, Check.OFFER, Check.SIZE, Check.TOGETHER):
            return self._unfit(check, need, gpus) if not kept or check is Check.TOGETHER else self._apart()
        return self._in_the_way(check, need, stopped)

    def _unfit(self, check: Check, need: Need, gpus: list[Gpu]) -> Finding:
        ask, published = need.options[0], _published(gpus)
        if check is Check.SELECTOR:
            kinds = some(f"{gpu.model} with {format_size(gpu.slot_memory)}" for gpu in published)
            message = f"Its selectors, with its class's, match none of the GPUs: {kinds}."
            fix = "Compare the selectors with `kubectl get resourceslices -o yaml`."
            if ask.device_class == mig.DEVICE_CLASS:
                fix += " MIG instances are published only by a plugin with --mig (Helm: plugin.mig)."
            elif any("capacity" in each for each in ask.selectors):
                fix += (
                    " A portion matches only the GPU sizes that were known when its pod was created: "
                    "create it again."
                )
            return Finding(Reason.NO_GPU_MATCHES, message, fix)
        if check is Check.OFFER:
            return _not_offered(ask.mode, published)
        if check is Check.SIZE:
            largest = max(published, key=lambda gpu: gpu.slot_memory)
            size = format_size(largest.slot_memory)
            if largest.slots:
                message = f"It asks for {_amount(need)} in one piece, and the largest slot has {size}."
                return Finding(Reason.TOO_LARGE, message, f"Ask for {size} or less, or for several slots.")
            message = f"No GPU is that large: it asks for {_amount(need)}, and the largest offers {size}."
            return Finding(Reason.TOO_LARGE, message, f"Ask for {size} or less, on several GPUs if need be.")
        per_node = [[gpu for gpu in gpus if gpu.node == name] for name in {gpu.node for gpu in gpus}]
        best = max(per_node, key=lambda each: (len(each), each[0].node))
        message = (
            f"It needs {counted(self._devices(), 'device')} on one node, and no node has enough even "
            f"when idle. The most is {counted(len(best), 'suitable GPU')}, on {best[0].node}."
        )
        return Finding(Reason.TOO_FEW_GPUS, message, "Ask for fewer, or divide the work among several pods.")

    def _apart(self) -> Finding:
        message = "Each of its requests suits some GPU, but no one node suits them all."
        return Finding(Reason.TOO_FEW_GPUS, message, "Divide the work among several pods.")

    def _gate_off(self, check: Check, gpu: PublishedGpu) -> Finding:
        outcome = {
            Check.SIZE: "It asks for more than that in one piece.",
            Check.TOGETHER: "No combination of them meets its requests.",
            Check.SLOTS: "Too few of them are free.",
        }
        message = (
            "The DRAConsumableCapacity gate is off, so each GPU is cut into "
            f"{counted(gpu.slots or 1, 'slot')} of {format_size(gpu.slot_memory)}. {outcome[check]}"
        )
        return Finding(
            Reason.GATE_OFF, message, _GATE_FIX + (self.preemption if check is Check.SLOTS else "")
        )

    def _in_the_way(self, check: Check, need: Need, gpus: list[Gpu]) -> Finding:
        where, published = some(gpu.title for gpu in gpus), _published(gpus)
        if check is Check.HEALTH:
            faults = some(gpu.fault for gpu in published if gpu.fault)
            fix = (
                "Reset or replace the GPU. It takes shares again by itself once it has been healthy for a "
                "while."
            )
            return Finding(
                Reason.GPU_UNHEALTHY,
                f"It would fit {where}, but the plugin reports a GPU fault there: {faults}.",
                fix,
            )
        if check is Check.CLOSED:
            return _closed([gpu for gpu in gpus if gpu.published and gpu.published.closed])
        if check is Check.DEVICE_TAINT:
            tolerations = need.options[0].tolerations
            taints = some(each for gpu in gpus for each in gpu.taints if not each.tolerated_by(tolerations))
            message = f"It would fit {where}, but its request does not tolerate the device taint {taints}."
            fix = (
                "Have the DeviceTaintRule that sets it deleted, or add the toleration to the claim's request."
            )
            return Finding(Reason.TAINT_NOT_TOLERATED, message, fix)
        if check is Check.MODE:
            modes = some(gpu.mode or "nothing" for gpu in gpus)
            message = (
                f"The GPUs with room run {modes}, and a GPU never runs two modes: {where}. "
                f"It asks for {need.options[0].mode}."
            )
            fix = f"Ask for {modes} instead, or wait until a GPU is idle.{self.preemption}"
            return Finding(Reason.OTHER_MODE, message, fix)
        if check is Check.SHARES:
            limits = some(gpu.max_shares for gpu in published)
            message = f"The GPUs with memory free are at their limit of shares, {limits}: {where}."
            fix = f"Wait for a share to end, or raise maxShares in the node policy.{self.preemption}"
            return Finding(Reason.SHARES_LIMIT, message, fix)
        taken, slots = sum(len(gpu.shares) for gpu in gpus), sum(gpu.max_shares for gpu in published)
        if all(gpu.mig for gpu in published):
            message = f"Too few MIG instances are free: {taken} of the {slots} that suit it are taken."
            fix = f"Wait for one, or ask for another profile.{self.preemption}"
            return Finding(Reason.NO_FREE_SLOT, message, fix)
        message = f"Too few slots are free: {taken} of {slots} are taken on {where}."
        fix = f"Wait for a slot, or raise replicas in the node policy.{self.preemption}"
        return Finding(Reason.NO_FREE_SLOT, message, fix)

    def _no_room(self) -> Finding:
        fitter, wait = self.fitter, f"wait for other pods to end, or add GPUs.{self.preemption}"
        need = next((need for need in fitter.needs if not fitter.candidates(need, ALL)), None)
        if need is None:
            message = (
                f"It needs room for {counted(self._devices(), 'device')} on one node. "
                "There is room for some, but no node has it for all."
            )
            return Finding(Reason.NO_ROOM, message, f"Ask for fewer or smaller shares, {wait}")
        gpus = [gpu for gpu in fitter.candidates(need, ALL - {Check.MEMORY}) if gpu.free]
        sizes = [ask.memory for ask in need.options if ask.memory]
        if not gpus or not sizes:
            message = f"It asks for {_amount(need)}, and every GPU that it could use is taken."
            return Finding(Reason.NO_ROOM, message, wait[0].upper() + wait[1:])
        best, total = max(gpus, key=lambda gpu: gpu.free), sum(gpu.free for gpu in gpus)
        most = f"It asks for {_amount(need)}, and {best.title} has the most, {format_size(best.free)}."
        smaller = f"Ask for {format_size(best.free)} or less, " if best.free > CONTEXT_SIZE else ""
        fix = smaller + wait if smaller else wait[0].upper() + wait[1:]
        if total < min(sizes):
            return Finding(Reason.NO_ROOM, f"Too little memory is free. {most}", fix)
        message = f"{format_size(total)} is free, but split across {counted(len(gpus), 'GPU')}. {most}"
        return Finding(Reason.MEMORY_SPLIT, message, fix)

    def _devices(self) -> int:
        return sum(min(ask.count for ask in need.options) for need in self.fitter.needs)

    def _withdrawn(self) -> list[Finding]:
        nodes = list(self.fitter.open_nodes({Check.NODE}))
        withdrawn = [(gpu.title, gpu.withheld) for node in nodes for gpu in node.gpus if gpu.withdrawn]
        withdrawn += [(f"every GPU of {node.name}", node.withheld) for node in nodes if node.withheld]
        gpus = [
            f"{title} ({why.reason})" if why else title
            for title, why in withdrawn
            if why is None or why.is_fault or why.reason == WithheldReason.RECONFIGURING
        ]
        if not gpus:
            return []
        message = (
            "The plugin has withdrawn some GPUs, because of a fault or a policy change, so they were not "
            f"counted: {some(gpus)}."
        )
        return [Finding(Reason.GPU_WITHDRAWN, message, "`gpufrac status` and the node's events say why.")]


def _closed(gpus: list[Gpu]) -> Finding:
    """Of the first reason among them. A cordon's own words are for administrators, and are left out."""
    first = _published(gpus)[0]
    alike = [gpu for gpu in gpus if gpu.published and gpu.published.closed == first.closed]
    start = f"It would fit {some(gpu.title for gpu in alike)}, where no new share may go"
    if first.closed == WithheldReason.RESERVING:
        soonest = min(alike, key=lambda gpu: len(gpu.shares))
        message = (
            f"{start} until the pods from before the reservation for tier {first.tier} have ended. "
            f"It waits for {counted(len(soonest.shares), 'share')} on {soonest.title}."
        )
        fix = (
            f"Wait, or have an administrator run `gpufrac drain {soonest.node} {soonest.argument}` and then "
            "`gpufrac uncordon`."
        )
    elif first.closed == WithheldReason.LEAVING:
        message, fix = f"{start}, because the node policy excludes it.", "Wait for room on another GPU."
    else:
        message = f"{start}, because it is cordoned."
        fix = f"Wait for room elsewhere, or for `gpufrac uncordon {first.node} {alike[0].argument}`."
    return Finding(Reason.GPU_CLOSED, message, fix)


def _not_offered(mode: Mode | None, gpus: list[PublishedGpu]) -> Finding:
    nodes = some(gpu.node for gpu in gpus)
    if mode is Mode.TIME_SLICING and all(gpu.enforcement is not Enforcement.CGROUP for gpu in gpus):
        message = f"No node can enforce a time-sliced fraction: there are no per-container limits on {nodes}."
        shared = any(Mode.SM_SHARING in gpu.offers for gpu in gpus)
        fix = (
            "Install NVIDIA driver r615 or later, with cgroup v2; see `gpufrac doctor --node`. "
            f"Or {'ask for sm-sharing, or ' if shared else ''}start the plugin with --allow-unenforced."
        )
        return Finding(Reason.CANNOT_ENFORCE, message, fix)
    offered = some(sorted(each for gpu in gpus for each in gpu.offers)) or "nothing"
    cause = "the node has no MPS or " if mode is Mode.SM_SHARING else ""
    message = f"No GPU offers {mode}, because {cause}the node policy rules it out. On {nodes}: {offered}."
    return Finding(Reason.MODE_NOT_OFFERED, message, "Ask for a mode on offer, or change the node policy.")
