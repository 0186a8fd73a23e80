"""Which of a namespace's waiting pods may have their claims, and which must give them up.

Pods go by priority. Within one, those that have their claims keep them, and then the oldest that fit go.
Pods that cannot be placed at present wait in a line of their own, where they keep no other pod out. Up to a
budget's worth of them have claims all the same, since only for such a pod does an autoscaler add a node.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from controller.budget.rules import ClaimState, Turn


@dataclass(frozen=True)
class Waiter:
    """A pod, or a PodGroup, that has yet to get some of its GPU memory."""

    uid: str
    turn: Turn
    # The charge of its claims that do not exist, of those that are not allocated, and of the rest.
    lacks: int = 0
    holds: int = 0
    allocated: int = 0
    # Those of `holds`.
    claims: Sequence[ClaimState] = ()
    # Whether it would wait even if every GPU were free.
    stuck: bool = False
    # Whether something else than the budget keeps it from the claims that it lacks.
    hindered: bool = False
    # For one that is stuck: whether its claims have had long enough to bring a node, and its last waking.
    tried_enough: bool = False
    woken: str = ""

    @property
    def needs(self) -> int:
        return self.holds + (0 if self.hindered else self.lacks)


@dataclass
class Plan:
    """Each waiter is in one of the lists."""

    served: list[Waiter] = field(default_factory=list)
    set_aside: list[Waiter] = field(default_factory=list)
    left_out: list[Waiter] = field(default_factory=list)
    # The foremost that waits for the budget. No pod of a lower priority gets a claim before it.
    first: Turn | None = None


def make_plan(waiters: Sequence[Waiter], budget: float, room: float) -> Plan:
    """`room` is what the budget would have left if none of `waiters` had a claim that waits."""
    plan, turns, stuck = Plan(), list[Turn](), list[tuple[Waiter, float]]()
    blocked: int | None = None
    for waiter in sorted(waiters, key=lambda each: (-each.turn.priority, bool(each.lacks), each.turn.rank)):
        offered = room if blocked in (None, waiter.turn.priority) else 0
        if waiter.stuck:
            stuck.append((waiter, offered))
        elif waiter.allocated + waiter.needs > budget:
            plan.left_out.append(waiter)
        else:
            if fits := waiter.needs <= max(offered, 0):
                room -= waiter.needs
            elif blocked is None:
                blocked = waiter.turn.priority
            (plan.served if fits else plan.left_out).append(waiter)
            if waiter.needs > waiter.holds or not fits:
                turns.append(waiter.turn.model_copy(update={"memory": waiter.needs}))
    plan.first = min(turns, key=lambda turn: turn.rank, default=None)
    _set_aside(plan, stuck, budget)
    return plan


def _set_aside(plan: Plan, stuck: Iterable[tuple[Waiter, float]], budget: float) -> None:
    """Each comes with the room at its place in the line, which it needs in order to get a claim.

    They take turns, since only a pod that has its claims can show that it is stuck no more.
    """

    def order(waiter: Waiter) -> tuple[object, ...]:
        return 1 if waiter.lacks else 2 if waiter.tried_enough else 0, waiter.woken, waiter.turn.rank

    total, limit = 0, budget
    for waiter, offered in sorted(stuck, key=lambda each: order(each[0])):
        if total + waiter.needs > (min(offered, limit) if waiter.lacks else limit):
            plan.left_out.append(waiter)
            continue
        plan.set_aside.append(waiter)
        total += waiter.needs
        if waiter.needs > waiter.holds:
            limit = min(offered, limit)
