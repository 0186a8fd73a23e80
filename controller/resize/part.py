"""Resizing as a part of the controller."""

from controller.component import Chore, Part, Shared
from controller.resize.resizer import Resizer

_TURN_SECONDS = 0.25


def resizing(shared: Shared) -> Part:
    resizer = Resizer(shared.kube, shared.inventory.in_pool)
    shared.view.watchers.append(resizer.pods)  # So that they share one list of the pods.

    def turn() -> None:
        if shared.leader.leading():
            shared.view.start()
            resizer.turn()
        else:
            resizer.rest()

    return Part(
        watchers=[resizer.store.watcher, resizer.answers], chores=[Chore(turn, _TURN_SECONDS, resizer.wake)]
    )
