"""What a leader remembers of plans that failed, so that it does not make the same one again at once."""

from collections.abc import Set

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0
_SPARED_SECONDS = 60.0


class Setbacks:
    def __init__(self) -> None:
        # By a waiting pod's UID: its last pause, and when that ends.
        self._pauses: dict[str, tuple[float, float]] = {}
        self._spared_until: dict[str, float] = {}

    def pause(self, uid: str, now: float, *, after_evictions: bool) -> None:
        """Evictions that did not help a pod are not to be repeated for it soon."""
        last, _ = self._pauses.get(uid, (_FIRST_PAUSE / 2, 0))
        pause = _LONGEST_PAUSE if after_evictions else min(last * 2, _LONGEST_PAUSE)
        self._pauses[uid] = pause, now + pause

    def paused(self, now: float) -> frozenset[str]:
        return frozenset(uid for uid, (_, until) in self._pauses.items() if now < until)

    def spare(self, uid: str, now: float) -> None:
        """For a pod whose eviction the API server refuses."""
        self._spared_until[uid] = now + _SPARED_SECONDS

    def spared(self, now: float) -> frozenset[str]:
        self._spared_until = {uid: until for uid, until in self._spared_until.items() if now < until}
        return frozenset(self._spared_until)

    def keep_only(self, uids: Set[str]) -> None:
        self._pauses = {uid: each for uid, each in self._pauses.items() if uid in uids}
