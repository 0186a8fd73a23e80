"""Repeats the scheduler's search for GPUs, which itself only ever says "cannot allocate all claims".

With some checks left out it shows which one is in the way. On a node with some pods left out, it shows where
a pod would go if they were evicted.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from dra_driver.cel import MissingAttributeError, NotUnderstoodError, selects
from dra_driver.cluster.needs import Ask, Need
from dra_driver.cluster.node_selectors import NodeConstraints
from dra_driver.cluster.snapshot import Gpu, Node, Taint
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
    CLOSED = auto()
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
class Placed:
    """One device of a request."""

    need: Need
    ask: Ask
    gpu: Gpu


Placement = tuple[Placed, ...]


def amount_on(ask: Ask, gpu: Gpu) -> int:
    """What one device of `ask` takes: a slot is taken whole."""
    assert gpu.published
    return ask.memory if ask.memory and not gpu.published.slots else gpu.published.slot_memory


class Fitter:
    """Its methods raise UndecidedError and BrokenSelectorError."""

    def __init__(self, pod: Json, needs: Sequence[Need], nodes: Sequence[Node], *, sees_nodes: bool) -> None:
        self.needs, self.nodes = needs, nodes
        self._tolerations = pod["spec"].get("tolerations", ())
        self._wanted = NodeConstraints.of_pod(pod["spec"]) if sees_nodes else None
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
        return (node for node in self.nodes if self.is_open(node, checks))

    def is_open(self, node: Node, checks: Set[Check] = ALL) -> bool:
        barred = Check.NODE in checks and self._wanted and not self._wanted.fit(node.name, node.labels)
        return not barred and not (Check.NODE_TAINT in checks and self.untolerated(node))

    def placements(
        self, node: Node, viable: Callable[[Placement], bool] = lambda placed: True
    ) -> Iterator[Placement]:
        """Each way to fit the GPUs of `node`, which may be another state of a node that it has seen.

        `viable` is asked about the first request, then the first two and so on, and cuts the search short.
        """
        self._obstacles.clear()
        return self._search(node, ALL, viable)

    def apart(self) -> Iterator[list[Need]]:
        """Groups of needs that must each have a GPU of their own."""
        for claim, constraint in {(need.claim, each) for need in self.needs for each in need.constraints}:
            if constraint.distinct and constraint.attribute == f"{DRIVER}/uuid":
                yield [n for n in self.needs if n.claim == claim and all(map(constraint.covers, n.options))]

    def _passes(self, ask: Ask, gpu: Gpu, checks: Set[Check]) -> bool:
        if not gpu.published:
            return False
        if (ask, gpu.pool) not in self._obstacles:
            self._obstacles[ask, gpu.pool] = frozenset(self._find_obstacles(ask, gpu))
        return self._obstacles[ask, gpu.pool].isdisjoint(checks)

    def _find_obstacles(self, ask: Ask, gpu: Gpu) -> Iterator[Check]:
        assert gpu.published
        if gpu.doubt:
            raise UndecidedError(gpu.doubt)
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
        yield from _out_of_service(ask, gpu)
        if len(gpu.shares) >= gpu.published.max_shares:
            yield Check.SLOTS if gpu.published.slots else Check.SHARES
        if not gpu.published.slots and amount_on(ask, gpu) > gpu.free:
            yield Check.MEMORY

    def _fits(self, node: Node, checks: Set[Check]) -> bool:
        return next(self._search(node, checks, lambda placed: True), None) is not None

    def _search(
        self, node: Node, checks: Set[Check], viable: Callable[[Placement], bool]
    ) -> Iterator[Placement]:
        if not all(self.candidates(need, checks, [node]) for need in self.needs):
            return
        self._steps = 0
        if Check.TOGETHER not in checks:
            yield ()
        # Counting finds at once what the search would be slowest to: more distinct GPUs than there are.
        elif all(
            len({gpu.pool for need in group for gpu in self.candidates(need, checks, [node])}) >= len(group)
            for group in self.apart()
        ):
            yield from self._place(node, checks, 0, (), viable)

    def _place(
        self,
        node: Node,
        checks: Set[Check],
        index: int,
        placed: Placement,
        viable: Callable[[Placement], bool],
    ) -> Iterator[Placement]:
        """The ways in which the needs from `index` on can join those that are `placed`."""
        if index == len(self.needs):
            yield placed
            return
        need, among = self.needs[index], node.gpus
        if index and _interchangeable(self.needs[index - 1], need):
            # Their other orders would come out alike.
            among = among[next(at for at, gpu in enumerate(among) if gpu is placed[-1].gpu) :]
        for ask in need.options:
            gpus = [gpu for gpu in among if self._passes(ask, gpu, checks)]
            for extended in filter(viable, self._choices(need, ask, gpus, ask.count, placed, checks)):
                yield from self._place(node, checks, index + 1, extended, viable)

    def _choices(
        self,
        need: Need,
        ask: Ask,
        gpus: list[Gpu],
        count: int,
        placed: Placement,
        checks: Set[Check],
    ) -> Iterator[Placement]:
        if count == 0:
            yield placed
            return
        for at, gpu in enumerate(gpus):
            self._steps += 1
            if self._steps > MOST_STEPS:
                raise UndecidedError("its requests can be placed in too many ways")
            new = Placed(need, ask, gpu)
            if _has_room(new, placed, checks) and _meets_constraints(new, placed):
                # A request's devices differ, but two slots of one GPU are two devices.
                rest = gpus[at:] if gpu.published and gpu.published.slots else gpus[at + 1 :]
                yield from self._choices(need, ask, rest, count - 1, (*placed, new), checks)


def _out_of_service(ask: Ask, gpu: Gpu) -> Iterator[Check]:
    if gpu.published and gpu.published.closed:
        yield Check.CLOSED
    for taint in gpu.taints:
        if not taint.tolerated_by(ask.tolerations):
            yield Check.HEALTH if taint.key == UNHEALTHY_TAINT else Check.DEVICE_TAINT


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
    if gpu.published and gpu.published.mig:
        return Check.SELECTOR
    return Check.OFFER if any(selected(mode | offers) for mode in modes) else Check.SELECTOR


def _interchangeable(first: Need, second: Need) -> bool:
    def essence(need: Need) -> object:
        return need.claim, [
            (ask.mode, ask.memory, ask.selectors, ask.tolerations, [c.covers(ask) for c in need.constraints])
            for ask in need.options
        ]

    single = all(ask.count == 1 for ask in (*first.options, *second.options))
    return single and essence(first) == essence(second)


def _has_room(new: Placed, placed: Sequence[Placed], checks: Set[Check]) -> bool:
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


def _meets_constraints(new: Placed, placed: Sequence[Placed]) -> bool:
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
