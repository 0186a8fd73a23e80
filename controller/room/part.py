"""Making room as a part of the controller."""

import time

from controller.cluster.leader import Leader
from controller.component import Chore, Part, Shared
from controller.room.engine import Engine
from controller.room.webhook import HoldGuard
from dra_driver.repeating import poll

_TURN_SECONDS = 0.25
# The engine leaves the interpreter to admission for at least this long after a turn.
_BREATH_SECONDS = 0.02
_SUCCESSOR_SECONDS = 2.0


def making_room(shared: Shared) -> Part:
    settings, leader = shared.settings, shared.leader
    own_pod = settings.pod_name, settings.pod_uid
    engine = Engine(shared.kube, settings.namespace, own_pod, settings.room, leader.leading, view=shared.view)
    guard = HoldGuard(shared.kube, engine.store)

    def turn() -> None:
        # Only planning counts, or a slow API server would also cost pods that wait for their room a pause.
        before = engine.planning_seconds
        try:
            engine.turn()
        finally:
            time.sleep(max(_BREATH_SECONDS, (engine.planning_seconds - before) / 2))

    return Part(
        webhooks=[guard.webhook()],
        watchers=[engine.store.watcher],
        chores=[Chore(turn, _TURN_SECONDS, engine.wake)],
        allocation_checks=[guard.review_allocation],
        on_resigning=[lambda: leave_no_hold(engine, leader)],
    )


def leave_no_hold(engine: Engine, leader: Leader) -> None:
    """After a rollback or an uninstall there is no successor, and nobody else knows what a hold is."""
    if not poll(lambda: leader.has_successor() or not engine.store.claims(), _SUCCESSOR_SECONDS, 0.05):
        engine.drop_holds()
