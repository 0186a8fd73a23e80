"""What docs/concepts/making-room.md promises, as pure functions that yield each violation in words."""

from collections import Counter

from tests.soak.workloads import GUARANTEES

# The leader and the observer each learn of a change a moment after it is made, and in either order.
LAG_SECONDS = 3.0


def in_eviction(victim, history):
    """Call it LAG_SECONDS after the eviction. The hold says for whom that was, and all else is checked."""
    if (hold := history.doomed_by.get(victim.name)) is None:
        yield f"{victim} was evicted, although no hold named it"
        return
    waiter, lives = history.lives[hold.pod], history.recent.values()
    evicted = {each for each in lives if each.evicted and history.doomed_by.get(each.name) == hold} | {victim}
    first, last = victim.evicted - LAG_SECONDS, victim.evicted + LAG_SECONDS / 3
    changes = (since for each in lives for since, _ in each.memory if first < since < last)
    staying = [each for each in lives if each not in evicted and each is not waiter]
    objections = [_objection(victim, waiter, staying, moment) for moment in (victim.evicted, first, *changes)]
    if victim.devices.isdisjoint(hold.places):
        yield f"{victim} was evicted for {waiter}, but it was not on a GPU that this one was to get"
    elif all(objections):
        yield f"{victim} was evicted for {waiter}, but {objections[0]}"


def _objection(victim, waiter, staying, moment):
    if not waiter.waits_at(moment):
        return "that pod was not waiting"
    floor = GUARANTEES[victim.namespace] if victim.namespace != waiter.namespace else None
    if floor is not None and _held(victim.namespace, staying, moment) < floor:
        return "that took its namespace below its guarantee"
    if victim.priority < waiter.priority or (floor is not None and _is_owed(waiter, staying, moment)):
        return None
    return "that pod had neither a higher priority nor a guarantee to take back"


def _held(namespace, lives, moment):
    return sum(each.memory_at(moment) for each in lives if each.namespace == namespace)


def _is_owed(waiter, lives, moment):
    held = _held(waiter.namespace, (each for each in lives if each is not waiter), moment)
    return held + waiter.kind.request * waiter.kind.gpus <= (GUARANTEES[waiter.namespace] or 0)


def in_ending(life):
    if not (life.deleted or life.evicted or life.failure):
        yield f"{life} was deleted, and not by the soak, an eviction or Kubernetes"


def unfinished(history, now):
    """What is in order for a while, but a violation if it lasts. Each keeps its words while it does."""
    yield from _left_behind(history, now)
    lives = [each for each in history.recent.values() if not each.ending]
    for waiter in (each for each in lives if each.waits_at(now) and _is_owed(each, lives, now)):
        for borrower in lives:
            if _has_borrowed_its_room(borrower, waiter, lives, now):
                yield f"the guarantee of {waiter} was not given back by {borrower}"


def _left_behind(history, now):
    top_ups = Counter(each.pod for each in history.claims.values() if each.role == "top-up")
    for claim in history.claims.values():
        life = history.lives[claim.pod]
        if claim.role == "hold" and not life.waits_at(now):
            yield f"the hold {claim.name} was left behind, although {life} no longer waited"
        if claim.role == "top-up" and (life.gone or top_ups[claim.pod] > 1):
            yield f"the top-up {claim.name} of {life} was left behind"


def _has_borrowed_its_room(borrower, waiter, lives, now):
    """Whether its eviction alone would do, and is allowed."""
    ours, theirs, floor = waiter.kind, borrower.kind, GUARANTEES[borrower.namespace]
    return (
        borrower.bound
        and borrower.namespace != waiter.namespace
        and floor is not None
        and (theirs.mode, theirs.profile) == (ours.mode, ours.profile)
        and theirs.request >= ours.request
        and theirs.gpus >= ours.gpus
        and ours.pin in (None, theirs.pin)
        and _held(borrower.namespace, lives, now) - borrower.memory_at(now) >= floor
    )


def overdue(since, present, now, patience):
    """When each of `present` began, given `since` from the last call, and those that have lasted too long."""
    since = {each: since.get(each, now) for each in present}
    return since, [f"for {patience} s, {each}" for each, began in since.items() if now - began > patience]
