"""Creates, resizes and deletes a soak's pods, as their users would."""

import json
import random
import secrets
import time
from dataclasses import dataclass

from sandbox.api import ApiError
from tests.soak.connection import until_it_works
from tests.soak.history import Life, Resize
from tests.soak.workloads import BORROWER, CHALLENGER, DRIVER, HOLDER, LENDER, PRIORITIES, TEAMS

# Residents live through many faults and resizes. Other pods go soon, so that many come.
_RESIDENTS, _RESIDENT_SECONDS, _SHORT_SECONDS = 3, 150, 2
_HOLDER_SECONDS, _CHALLENGER_SECONDS = 10, 3


@dataclass
class _Plan:
    life: Life
    # finished, forced, cancelled, resident, borrower, holder or challenger
    fate: str
    seconds: float
    chance: random.Random
    resize_at: float = 0


class Churn:
    """`step` is for one thread, and has `submit` run each call, since a frozen webhook holds one up."""

    def __init__(self, api, observer, kinds, seed, manifest_for, submit):
        self._api, self._observer, self._kinds, self._seed = api, observer, kinds, seed
        self._manifest_for, self._submit = manifest_for, submit
        # The names differ from run to run, since a sandbox may serve several.
        self._prefix = secrets.token_hex(2)
        self.plans, self.live = [], []

    def step(self, at_once):
        """With `at_once` 0 the run is ending. Most pods go only once they have been seen on a GPU."""
        now = time.monotonic()
        with self._observer.lock:
            for plan in self.live:
                if self._is_due(plan, now, is_ending=not at_once):
                    plan.life.deleted = now
                    self._submit(self._delete, plan)
                elif plan.life.kind.ceiling:
                    self._resize(plan, now)
            self.live = [each for each in self.live if not (each.life.deleted or each.life.evicted)]
            if at_once:
                self._add(at_once, now)

    def _is_due(self, plan, now, is_ending):
        life = plan.life
        if not life.uid or life.evicted:
            return False
        if life.failure or (plan.fate == "challenger" and life.on_gpu):
            return True
        if plan.fate == "challenger" and life.memory_at(now):  # Room is being made for it.
            return False
        if plan.fate in ("resident", "borrower", "holder") and is_ending:
            return not any(each.life.kind is LENDER for each in self.live)
        since = life.created if plan.fate in ("cancelled", "challenger") else life.on_gpu
        return since and now - since > plan.seconds

    def _add(self, at_once, now):
        chance = random.Random(f"{self._seed}/{len(self.plans)}")
        pinned = {each.life.kind: each.life for each in self.live}
        namespace, priority = chance.choice(TEAMS), chance.choices(PRIORITIES[:3], [12, 2, 1])[0]
        kinds, seconds = self._kinds, chance.uniform(0, _SHORT_SECONDS)
        fate = chance.choices(["finished", "forced", "cancelled"], [17, 2, 1])[0]
        if BORROWER not in pinned and (LENDER not in pinned or pinned[LENDER].on_gpu):
            kinds, namespace, priority = [BORROWER], "soak-research", PRIORITIES[-1]
            fate, seconds = "borrower", float("inf")
        elif LENDER not in pinned and pinned[BORROWER].on_gpu:
            kinds, namespace, priority, fate = [LENDER], "soak-lender", PRIORITIES[0], "finished"
        elif HOLDER not in pinned and CHALLENGER not in pinned:
            kinds, priority, fate, seconds = (
                [HOLDER],
                chance.choice(PRIORITIES[1:3]),
                "holder",
                _HOLDER_SECONDS,
            )
        elif CHALLENGER not in pinned and pinned[HOLDER].on_gpu:
            kinds, priority = [CHALLENGER], chance.choice(PRIORITIES[1:])
            fate, seconds = "challenger", _CHALLENGER_SECONDS
        elif sum(each.fate == "resident" for each in self.live) < min(_RESIDENTS, at_once // 8):
            kinds, priority = [each for each in kinds if each.ceiling], PRIORITIES[2]
            fate, seconds = "resident", _RESIDENT_SECONDS
        elif sum(not each.gone for each in self._observer.history.recent.values()) >= at_once:
            return
        [kind] = chance.choices(kinds, [each.weight for each in kinds])
        life = Life(f"{self._prefix}-{len(self.plans)}", namespace, kind, priority, now)
        self._observer.history.add(life)
        self.plans.append(plan := _Plan(life, fate, seconds + bool(kind.ceiling), chance))
        self.live.append(plan)
        self._submit(self._create, life)

    def _resize(self, plan, now):
        life, chance = plan.life, plan.chance
        if not life.on_gpu or life.ending or now < plan.resize_at or not all(e.state for e in life.resizes):
            return
        request = chance.randint(life.kind.request, life.kind.ceiling)
        limit = chance.choice([request, request, chance.randint(request, life.kind.ceiling)])
        if any(each.request == request for each in life.resizes):  # Its answer would pass for this one's.
            return
        life.resizes.append(Resize(request, limit))
        plan.resize_at = now + chance.uniform(0.5, 8)
        ask = json.dumps({"main": {"request": f"{request}Mi", "limit": f"{limit}Mi"}})
        self._submit(self._annotate, life, {f"{DRIVER}/resize": ask})

    def _create(self, life):
        manifest = self._manifest_for(life)
        _insist(lambda: self._api.create(manifest, life.namespace), unless=409)

    def _annotate(self, life, annotations):
        patch = {"metadata": {"annotations": annotations}}
        _insist(lambda: self._api.patch("Pod", life.name, patch, life.namespace), unless=404)

    def _delete(self, plan):
        grace = 0 if plan.fate == "forced" else None
        until_it_works(lambda: self._api.delete("Pod", plan.life.name, plan.life.namespace, grace=grace))


def _insist(call, unless):
    def attempt():
        try:
            call()
        except ApiError as error:
            if error.status != unless:
                raise

    until_it_works(attempt)
