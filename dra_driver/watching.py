"""Local copies of API collections. However many readers one has, a process keeps one watch on it."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from dra_driver.kube import ApiError, Json, Kube

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
# Trying a server that is away costs it nothing, and everyone's view is stale until the next try.
_LONGEST_PAUSE_IF_AWAY = 2.0
# The server cannot go on from our version: that is too old (410), or newer than a restored etcd (504).
_LIST_AGAIN = (410, 504)
# A server that has restarted says so to every node at once. Their lists are spread over this time.
_SPREAD_SECONDS = 10.0
# A watch that fails is accepted first. One that has been open for this long works, however quiet it is.
_PROVEN_SECONDS = 1.0


class Watcher(Generic[T]):
    """Holds `reduce(object)` under "namespace/name", or the name alone; None leaves an object out.

    `on_change(key, old, new)` runs for each difference, a relist's included. `on_list()` runs after each
    list, and whenever a watch that broke has been resumed without one. Watchers with the same `kube`, `path`
    and `selectors` share a watch, its thread and its objects: callbacks must be quick and change no object.
    Those with the same `reduce` share its results too.

    If `reduce` raises, the key keeps its last value, and the object is in `unreadable` until it is corrected
    or deleted. A reader that is too lenient without an object must look there.
    """

    def __init__(
        self,
        kube: Kube,
        path: str,
        reduce: Callable[[Json], T | None],
        on_change: Callable[[str, T | None, T | None], None] = lambda key, old, new: None,
        on_list: Callable[[], None] = lambda: None,
        **selectors: str,
    ) -> None:
        self.path = path
        self.synced = threading.Event()
        # The resourceVersion up to which every change has been taken in. Empty before the first list.
        self.version = ""
        self._source = kube, path, frozenset(selectors.items())
        self._reduce = reduce
        self._on_change = on_change
        self._on_list = on_list
        self._items: dict[str, T] = {}
        self._unreadable: dict[str, Json] = {}

    def start(self) -> None:
        start_together([self], _SPREAD_SECONDS)

    def stop(self) -> None:
        with _feeds_lock:
            if feed := _feeds.get(self._source):
                feed.readers = [each for each in feed.readers if each is not self]
                if not feed.readers:
                    _feeds.pop(self._source).stop()

    def get(self, key: str) -> T | None:
        return self._items.get(key)

    def snapshot(self) -> dict[str, T]:
        return self._items.copy()

    def unreadable(self) -> dict[str, Json]:
        return self._unreadable.copy()

    def age(self) -> float:
        """For how many seconds its watch has not been working. 0 if it is not started."""
        feed = _feeds.get(self._source)
        return feed.age() if feed else 0.0

    def _take(self, key: str, item: Json | None, reduced: dict[object, Any]) -> None:
        try:
            if item is not None and self._reduce not in reduced:
                reduced[self._reduce] = self._reduce(item)
        except Exception as error:
            if key not in self._unreadable:
                log.warning("cannot read %s in %s: %r", key, self.path, error)
            self._unreadable[key] = item or {}
            return
        if (new := reduced.get(self._reduce)) != (old := self._items.get(key)):
            if new is None:
                del self._items[key]
            else:
                self._items[key] = new
            self._on_change(key, old, new)
        self._unreadable.pop(key, None)


def start_together(watchers: Iterable[Watcher[Any]], spread_seconds: float) -> None:
    """Those that share a watch share its first list too. One that joins later has it list again.

    A list that the server forces comes at a random moment within `spread_seconds`.
    """
    with _feeds_lock:
        for watcher in watchers:
            if (feed := _feeds.get(watcher._source)) is None:
                kube, path, selectors = watcher._source
                feed = _feeds[watcher._source] = _Feed(kube, path, dict(selectors), spread_seconds)
                threading.Thread(target=feed.run, name=f"watch {path}", daemon=True).start()
            feed.readers = [*feed.readers, watcher]
            feed.hang_up()


class _Feed:
    """One list and watch. It keeps no object, but hands each to all of its readers."""

    def __init__(self, kube: Kube, path: str, selectors: Mapping[str, str], spread_seconds: float) -> None:
        # Replaced and never changed, so that `_listed_for` shows whether it is still the same.
        self.readers: list[Watcher[Any]] = []
        # Ends the watch that is open, from any thread.
        self.hang_up: Callable[[], None] = lambda: None
        self._kube = kube
        self._path = path
        self._selectors = selectors
        self._spread_seconds = spread_seconds
        self._stopped = threading.Event()
        self._listed_for: list[Watcher[Any]] = []
        self._version = ""
        self._pause = _FIRST_PAUSE
        self._current_at = time.monotonic()
        self._opened_at: float | None = None

    def stop(self) -> None:
        self._stopped.set()
        self.hang_up()

    def age(self) -> float:
        return 0.0 if self._is_proven() else time.monotonic() - self._current_at

    def run(self) -> None:
        broken = False
        while not self._stopped.is_set():
            longest = _LONGEST_PAUSE_IF_AWAY
            try:
                if self._listed_for is not self.readers:
                    self.take_list()
                    broken = False
                progressed, broken = self._follow(announce=broken), False
                if progressed:
                    continue
            except ApiError as error:
                is_listed, broken = self._listed_for is self.readers, True
                expected = error.status == 410 or (self._listed_for and not is_listed)
                log.log(logging.DEBUG if expected else logging.WARNING, "%s: %s", self._path, error)
                if error.status in _LIST_AGAIN and is_listed:
                    self._listed_for = []
                    self._stopped.wait(random.uniform(0, self._spread_seconds))
                elif error.status:
                    longest = _LONGEST_PAUSE
            except Exception:
                log.exception("watching %s failed", self._path)
                self._listed_for, longest = [], _LONGEST_PAUSE
            pause = min(self._pause, longest)
            # At random, or every node would come back at the same moment.
            self._stopped.wait(random.uniform(pause / 2, pause))
            self._pause = pause * 2

    def take_list(self) -> None:
        with _feeds_lock:  # Until `start_together` has added them all.
            self._listed_for, readers = [], self.readers
        seen, version = set(), ""
        for page in self._kube.pages(self._path, **self._selectors):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"]:
                seen.add(key := _key(item))
                _hand_out(readers, key, item)
        for reader in readers:
            for key in (reader._items.keys() | reader._unreadable.keys()) - seen:
                _hand_out([reader], key, None)
        self._listed_for = readers
        self._reached(version)
        for reader in readers:
            reader.synced.set()
            reader._on_list()

    def _follow(self, announce: bool) -> bool:
        """Whether the watch got anywhere before it ended."""

        def opened(hang_up: Callable[[], None]) -> None:
            self.hang_up, self._opened_at = hang_up, time.monotonic()
            if self._listed_for is not self.readers:
                hang_up()
            for reader in self._listed_for if announce else ():
                reader._on_list()

        progressed = False
        try:
            for kind, item in self._kube.watch(self._path, self._version, on_open=opened, **self._selectors):
                if self._listed_for is not self.readers:
                    break
                if kind != "BOOKMARK":
                    _hand_out(self._listed_for, _key(item), None if kind == "DELETED" else item)
                self._reached(item["metadata"]["resourceVersion"])
                progressed = True
        finally:
            if self._is_proven():
                self._current_at, progressed = time.monotonic(), True
            if progressed:
                self._pause = _FIRST_PAUSE
            self.hang_up, self._opened_at = lambda: None, None
        return progressed

    def _reached(self, version: str) -> None:
        self._version, self._current_at = version, time.monotonic()
        for reader in self._listed_for:
            reader.version = version

    def _is_proven(self) -> bool:
        opened_at = self._opened_at
        return opened_at is not None and time.monotonic() - opened_at >= _PROVEN_SECONDS


_feeds: dict[object, _Feed] = {}
_feeds_lock = threading.Lock()


def _hand_out(readers: Iterable[Watcher[Any]], key: str, item: Json | None) -> None:
    reduced: dict[object, Any] = {}
    for reader in readers:
        reader._take(key, item, reduced)


def _key(item: Json) -> str:
    namespace, name = item["metadata"].get("namespace"), item["metadata"]["name"]
    return f"{namespace}/{name}" if namespace else str(name)
