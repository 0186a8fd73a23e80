"""Watches a soak from outside the product: the drivers' state, pods, claims and containers' probes."""

import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from tests.soak import room_rules, sharing_rules
from tests.soak.connection import AWAY
from tests.soak.history import History

_LOOK_SECONDS = 0.25
# Longer than any fault, and the kubelet's pause after a prepare that failed.
_START_SECONDS = 300


class Observer:
    """`history` is used only under `lock`. `report` gets each iterable of violations."""

    def __init__(self, api, nodes, starts, patience, report):
        self.history, self.lock, self.checks = History(), threading.Lock(), Counter()
        self._api, self._starts, self._patience, self._report = api, starts, patience, report
        self._drivers = [node.driver for node in nodes]
        self._judged, self._unfinished_since, self._probes_read = set(), {}, 0

    def jobs(self, is_over):
        """Each is for a thread of its own."""
        history = self.history
        pods = self._taking(history.take_pods), self._taking(history.take_pod)
        claims = (
            self._taking(each, self._check_claims) for each in (history.take_claims, history.take_claim)
        )
        return [
            partial(self._api.follow, "/api/v1/pods", *pods, is_over),
            partial(self._api.follow, "/apis/resource.k8s.io/v1/resourceclaims", *claims, is_over),
            partial(self._keep_looking, is_over),
        ]

    def check_cordon(self, pool, closed):
        with self.lock:
            self._report(sharing_rules.past_cordon(self.history.recent.values(), pool, closed))

    def _taking(self, take, then=lambda: None):
        def locked(*arguments):
            with self.lock:
                take(*arguments, time.monotonic())
                then()

        return locked

    def _check_claims(self):
        self._report(sharing_rules.in_claims(self.history.claims.values()))
        self.checks["versions of the claims"] += 1

    def _keep_looking(self, is_over):
        while not is_over():
            for driver in self._drivers:
                with suppress(*AWAY):
                    self._check_driver(driver)
            self._check_probes()
            with self.lock:
                self._check_lives(time.monotonic())
            time.sleep(_LOOK_SECONDS)

    def _check_driver(self, driver):
        # A resize may begin or end while the driver answers.
        with self.lock:
            before = {each.uid: sharing_rules.right_sizes(each) for each in self.history.recent.values()}
        state = driver.state()
        with self.lock:
            known = self.history.by_uid
            lives = {uid: known[uid] for uid in map(sharing_rules.pod_of, state["processes"]) if uid in known}
            sizes = {
                uid: sharing_rules.right_sizes(each) | before.get(uid, set()) for uid, each in lives.items()
            }
            self._report(sharing_rules.in_driver(state, lives, sizes))
            for process in state["processes"]:
                if sharing_rules.got_its_memory(process) and (
                    life := known.get(sharing_rules.pod_of(process))
                ):
                    life.on_gpu = life.on_gpu or time.monotonic()
        self.checks["readings of a driver"] += 1

    def _check_probes(self):
        with self._starts.open() as starts:
            starts.seek(self._probes_read)
            text = starts.read()
        lines = text[: text.rfind("\n") + 1].splitlines(keepends=True)
        self._probes_read += sum(map(len, lines))
        self._report(sharing_rules.in_probes(lines))
        self.checks["tries to pass a limit"] += len(lines)

    def _check_lives(self, now):
        history = self.history
        history.forget_before(now - 5 * room_rules.LAG_SECONDS)
        for life in history.recent.values():
            if life.ending and now - life.ending > room_rules.LAG_SECONDS and life not in self._judged:
                self._judged.add(life)
                self._report(
                    room_rules.in_eviction(life, history) if life.evicted else room_rules.in_ending(life)
                )
                self.checks["evictions"] += bool(life.evicted)
            if life.bound and not (life.on_gpu or life.ending) and now - life.bound > _START_SECONDS:
                self._report([f"{life} was bound to {life.node}, and never ran"])
        present = room_rules.unfinished(history, now)
        self._unfinished_since, late = room_rules.overdue(
            self._unfinished_since, present, now, self._patience
        )
        self._report(late)
