"""Builds with a fault planted in them, each of which the observer must catch."""

import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path


def _set_no_limit():
    from kubelet_plugin.limits.enforcer import Enforcer

    Enforcer._set = lambda *arguments: None


def _resize_only_the_record():
    from kubelet_plugin.limits.enforcer import Enforcer

    Enforcer._move = lambda self, old, new, *_, **__: self._bookings.resize(new)


def _change_grounds(change):
    from dra_driver.room import planner

    real = planner.for_loss
    planner.for_loss = lambda outlook, waiter, **terms: real(outlook, change(waiter, terms), **terms)


def _ignore_priority():
    from dra_driver.room.outlook import Outlook

    Outlook.lowest_priority = -1  # Or no plan is made for the many pods of the lowest priority.
    _change_grounds(lambda waiter, terms: replace(waiter, priority=waiter.priority + 5000))


def _evict_below_a_guarantee():
    from dra_driver.room.planner import Obstacle, Planner

    Planner.__init__.__kwdefaults__["ignoring"] = {Obstacle.GUARANTEE}


def _give_nothing_back():
    _change_grounds(lambda waiter, terms: terms.update(by_guarantee=False) or waiter)


def _leave_holds():
    from controller.room.hold_store import HoldStore

    HoldStore.drop = HoldStore.unbook


def _leave_top_ups():
    from controller.resize.top_up_store import TopUpStore

    real = TopUpStore.release
    TopUpStore.release = lambda self, claim: None if claim.top_up else real(self, claim)


@dataclass(frozen=True)
class Plant:
    component: str
    patch: Callable
    # A regular expression for the violation that it must cause.
    caught_as: str


PLANTS = {
    "no-limit": Plant("plugin", _set_no_limit, "with the limits None|past its limit"),
    "resize-not-applied": Plant("plugin", _resize_only_the_record, r"-resized.* with the limits \("),
    "priority-ignored": Plant("controller", _ignore_priority, "neither a higher priority"),
    "evicts-below-guarantee": Plant("controller", _evict_below_a_guarantee, "below its guarantee"),
    "guarantee-kept": Plant("controller", _give_nothing_back, "was not given back"),
    "hold-left": Plant("controller", _leave_holds, "the hold .* was left behind"),
    "top-up-left": Plant("controller", _leave_top_ups, "the top-up .* was left behind"),
}


@contextmanager
def planted(name, sandbox, folder):
    """Meanwhile the component's Python applies the patch as it starts."""
    (folder := folder / name).mkdir()
    (folder / "sitecustomize.py").write_text(f"from {__name__} import PLANTS\nPLANTS[{name!r}].patch()\n")
    path = os.pathsep.join(map(str, (folder, Path(__file__).parents[2])))
    sandbox.configure(PLANTS[name].component, env={"PYTHONPATH": path})
    try:
        yield
    finally:
        sandbox.configure(PLANTS[name].component, env={})
