"""Repeats the scheduler's search for GPUs with some of its checks left out, to learn which one is in the way.

The scheduler itself only ever says "cannot allocate all claims".
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from dra_driver.cel import MissingAttributeError, NotUnderstoodError, selects
from dra_driver.cluster.needs import Ask, Need
from dra_driver.cluster.node_selectors import NodeConstraints
from dra_driver.cluster.snapshot import Gpu, Node, Taint, blocking_taints
from dra_driver.devices import UNHEALTHY_TAINT
from dra_driver.kube import Json
from dra_driver.names import DRIVER, IDLE, OFFER_ATTRIBUTE, Mode

# On one node, for one set of checks.
MOST_STEPS = 20_000


class Check(Enum):
    """In the order in which they are blamed."""

    NODE = auto()
    SELECTOR = auto()
    OFFER = auto()
    SIZE = auto()
    # That all the requests fit one node together.
    TOGETHER = auto()
    NODE_TAINT = auto()
    HEALTH = auto()
    DEVICE_TAINT = auto()
    MODE = auto()
    SHARES = auto()
    SLOTS = auto()
    MEMORY = auto()


ALL = frozenset(Check)
# These depend on who else holds the GPUs.
OCCUPANCY = frozenset({Check.MODE, Check.SHARES, Check.SLOTS, Check.MEMORY})


class UndecidedError(Exception):
    """Says what could not be worked out."""


class BrokenSelectorError(Exception):
    """Says which selector fails on which GPU."""


@dataclass(frozen=True)
class _Placed:
    need: Need
    ask: Ask
    gpu: Gpu


def amount_on(ask: Ask, gpu: Gpu) -> int:
    """What one device of `ask` takes: a slot is taken whole."""
    assert gpu.published
    return ask.memory if ask.memory and not gpu.published.slots else gpu.published.slot_memory


class Fitter:
    """Its methods raise UndecidedError and BrokenSelectorError."""

    def __init__(self, pod: Json, needs: Sequence[Need], nodes: Sequence[Node], *, sees_nodes: bool) -> None:
        self.needs, self.nodes = needs, nodes
        self._tolerations = pod["spec"].get("tolerations", ())
        wanted = NodeConstraints.of_pod(pod["spec"])
        self._allowed = {node.name for node in nodes if not sees_nodes or wanted.fit(node.name, node.labels)}
        self._obstacles: dict[tuple[Ask, str], frozenset[Check]] = {}
        self._selections: dict[tuple[Ask, str], Check | None] = {}
        self._steps = 0

    def untolerated(self, node: Node) -> list[Taint]:
        return [taint for taint in node.taints if not taint.tolerated_by(self._tolerations)]

    def nodes_that_fit(self, checks: Set[Check]) -> Iterator[Node]:
        return (node for node in self.open_nodes(checks) if self._fits(node, checks))

    def any_fits(self, checks: Set[Check]) -> bool:
        return next(self.nodes_that_fit(checks), None) is not None

    def candidates(self, need: Need, checks: Set[Check], nodes: Sequence[Node] | None = None) -> list[Gpu]:
        """The GPUs that could serve one device of `need`, were it alone."""
        return [
            gpu
            for node in (self.open_nodes(checks) if nodes is None else nodes)
            for gpu in node.gpus
            if any(self._passes(ask, gpu, checks) for ask in need.options)
        ]

    def open_nodes(self, checks: Set[Check]) -> Iterator[Node]:
        for node in self.nodes:
            barred = Check.NODE in checks and node.name not in self._allowed
            if not barred and not (Check.NODE_TAINT in checks and self.untolerated(node)):
                yield node

    def _passes(self, ask: Ask, gpu: Gpu, checks: Set[Check]) -> bool:
        if not gpu.published:
            return False
        if (ask, gpu.pool) not in self._obstacles:
            self._obstacles[ask, gpu.pool] = frozenset(self._find_obstacles(ask, gpu))
        return self._obstacles[ask, gpu.pool].isdisjoint(checks)

    def _find_obstacles(self, ask: Ask, gpu: Gpu) -> Iterator[Check]:
        assert gpu.published
        if ask.unusual:
            raise UndecidedError(f"request {ask.name} uses {ask.unusual}")
        # Thousands of GPUs are a handful of kinds, going by what the selectors mention.
        text = " ".join(ask.selectors)
        mentioned = [item for item in gpu.device["attributes"].items() if item[0].rpartition("/")[2] in text]
        kind = ask, repr((mentioned, gpu.device["capacity"]))
        if kind not in self._selections:
            self._selections[kind] = _why_not_selected(ask, gpu)
        if unselected := self._selections[kind]:
            yield unselected
        if gpu.mode and gpu.mode is not ask.mode:
            yield Check.MODE
        if ask.memory and ask.memory > gpu.published.slot_memory:
            yield Check.SIZE
        for taint in blocking_taints(gpu.device.get("taints", ())):
            if not taint.tolerated_by(ask.tolerations):
                yield Check.HEALTH if taint.key == UNHEALTHY_TAINT else Check.DEVICE_TAINT
        if len(gpu.shares) >= gpu.published.max_shares:
            yield Check.SLOTS if gpu.published.slots else Check.SHARES
        if not gpu.published.slots and amount_on(ask, gpu) > gpu.free:
            yield Check.MEMORY

    def _fits(self, node: Node, checks: Set[Check]) -> bool:
        if not all(self.candidates(need, checks, [node]) for need in self.needs):
            return False
        self._steps = 0
        return Check.TOGETHER not in checks or (
            self._has_enough(node, checks) and self._place(node, checks, 0, ())
        )

    def _has_enough(self, node: Node, checks: Set[Check]) -> bool:
        """Counting finds at once what the search would be slowest to: more distinct GPUs than there are."""
        for claim, constraint in {(need.claim, each) for need in self.needs for each in need.constraints}:
            if constraint.distinct and constraint.attribute == f"{DRIVER}/uuid":
                apart = [n for n in self.needs if n.claim == claim and all(map(constraint.covers, n.options))]
                if len({gpu.pool for need in apart for gpu in self.candidates(need, checks, [node])}) < len(
                    apart
                ):
                    return False
        return True

    def _place(self, node: Node, checks: Set[Check], index: int, placed: tuple[_Placed, ...]) -> bool:
        """Whether the needs from `index` on can join those that are `placed`."""
        if index == len(self.needs):
            return True
        need = self.needs[index]
        for ask in need.options:
            gpus = [gpu for gpu in node.gpus if self._passes(ask, gpu, checks)]
            if index and ask.count == 1 and _interchangeable(self.needs[index - 1], need):
                gpus = gpus[gpus.index(placed[-1].gpu) :]  # Their other orders would fail alike.
            for extended in self._choices(need, ask, gpus, ask.count, placed, checks):
                if self._place(node, checks, index + 1, extended):
                    return True
        return False

    def _choices(
        self,
        need: Need,
        ask: Ask,
        gpus: list[Gpu],
        count: int,
        placed: tuple[_Placed, ...],
        checks: Set[Check],
    ) -> Iterator[tuple[_Placed, ...]]:
        if count == 0:
            yield placed
            return
        for at, gpu in enumerate(gpus):
            self._steps += 1
            if self._steps > MOST_STEPS:
                raise UndecidedError("its requests can be placed in too many ways")
            new = _Placed(need, ask, gpu)
            if _has_room(new, placed, checks) and _meets_constraints(new, placed):
                # A request's devices differ, but two slots of one GPU are two devices.
                rest = gpus[at:] if gpu.published and gpu.published.slots else gpus[at + 1 :]
                yield from self._choices(need, ask, rest, count - 1, (*placed, new), checks)


def _why_not_selected(ask: Ask, gpu: Gpu) -> Check | None:
    """Asks the selectors about the GPU as it is, then in another mode, then as if it offered every mode."""

    def selected(changes: Json) -> bool:
        device = gpu.device | {"attributes": gpu.device["attributes"] | changes}
        for expression in ask.selectors:
            shown = " ".join(expression.split())
            try:
                if not selects(expression, device):
                    return False
            except NotUnderstoodError:
                raise UndecidedError(f"gpufrac cannot evaluate the selector `{shown}`") from None
            except MissingAttributeError as error:
                if changes:
                    return False
                raise BrokenSelectorError(f"`{shown}` reads {error}, which {gpu.title} lacks") from None
        return True

    modes = [{"computeMode": {"string": str(mode)}} for mode in (IDLE, *Mode)]
    offers = {name: {"bool": True} for name in OFFER_ATTRIBUTE.values()}
    if selected({}):
        return None
    if any(map(selected, modes)):
        return Check.MODE
    return Check.OFFER if any(selected(mode | offers) for mode in modes) else Check.SELECTOR


def _interchangeable(first: Need, second: Need) -> bool:
    def essence(need: Need) -> object:
        (ask,) = need.options
        covered = [constraint.covers(ask) for constraint in need.constraints]
        return need.claim, ask.mode, ask.memory, ask.count, ask.selectors, ask.tolerations, covered

    return len(first.options) == len(second.options) == 1 and essence(first) == essence(second)


def _has_room(new: _Placed, placed: Sequence[_Placed], checks: Set[Check]) -> bool:
    gpu, published = new.gpu, new.gpu.published
    assert published
    together = [each.ask for each in (*placed, new) if each.gpu is gpu]
    others = len(gpu.shares) if (Check.SLOTS if published.slots else Check.SHARES) in checks else 0
    memory = gpu.free if Check.MEMORY in checks and not published.slots else published.memory
    return (
        len({ask.mode for ask in together}) == 1
        and others + len(together) <= published.max_shares
        and sum(amount_on(ask, gpu) for ask in together) <= memory
    )


def _meets_constraints(new: _Placed, placed: Sequence[_Placed]) -> bool:
    for constraint in new.need.constraints:
        if not constraint.covers(new.ask):
            continue
        name = constraint.attribute.removeprefix(f"{DRIVER}/")
        value = new.gpu.device["attributes"].get(name)
        peers = (each for each in placed if each.need.claim == new.need.claim and constraint.covers(each.ask))
        if value is None or any(
            (each.gpu.device["attributes"][name] == value) is constraint.distinct for each in peers
        ):
            return False
    return True
