"""A local copy of an API collection, kept current by list and watch on a thread of its own."""

import logging
import random
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from dra_driver.kube import ApiError, Json, Kube

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
# Trying a server that is away costs it nothing, and everyone's view is stale until the next try.
_LONGEST_PAUSE_IF_AWAY = 2.0
# The server cannot go on from our version: that is too old (410), or newer than a restored etcd (504).
_LIST_AGAIN = (410, 504)


class Watcher(Generic[T]):
    """Holds `reduce(object)` under "namespace/name", or the name alone; None leaves an object out.

    `on_change(key, old, new)` runs on the watcher's thread for each difference, a relist's included.
    `on_list()` runs after each list, and whenever a watch that broke has been resumed without one.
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
        self.synced = threading.Event()
        # The resourceVersion up to which every change has been taken in. Empty before the first list.
        self.version = ""
        self._kube = kube
        self._path = path
        self._reduce = reduce
        self._on_change = on_change
        self._on_list = on_list
        self._selectors = selectors
        self._items: dict[str, T] = {}
        self._stopped = threading.Event()
        self._pause = _FIRST_PAUSE

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"watch {self._path}", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def get(self, key: str) -> T | None:
        return self._items.get(key)

    def snapshot(self) -> dict[str, T]:
        return self._items.copy()

    def _run(self) -> None:
        listed = False
        while not self._stopped.is_set():
            resuming, longest = listed, _LONGEST_PAUSE
            try:
                if resuming:
                    self._follow(self.version, self._on_list)
                else:
                    self._list()
                    listed = True
                while not self._stopped.is_set():
                    self._follow(self.version)
            except ApiError as error:
                log.log(
                    logging.DEBUG if error.status == 410 else logging.WARNING, "%s: %s", self._path, error
                )
                if error.status in _LIST_AGAIN:
                    listed = False
                if error.status == 410 and resuming:
                    continue  # Its pause came before the attempt to resume.
                if error.status == 0:
                    longest = _LONGEST_PAUSE_IF_AWAY
            except Exception:
                log.exception("watching %s failed", self._path)
                listed = False
            pause = min(self._pause, longest)
            # At random, or every node would come back at the same moment.
            self._stopped.wait(random.uniform(pause / 2, pause))
            self._pause = pause * 2

    def _list(self) -> str:
        gone, version = set(self._items), ""
        for page in self._kube.pages(self._path, **self._selectors):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"]:
                gone.discard(_key(item))
                self._store(_key(item), self._reduce(item))
        for key in gone:
            self._store(key, None)
        self.version = version
        self.synced.set()
        self._on_list()
        return version

    def _follow(self, version: str, on_open: Callable[[], None] = lambda: None) -> str:
        for kind, item in self._kube.watch(self._path, version, on_open=on_open, **self._selectors):
            if self._stopped.is_set():
                break
            version = item["metadata"]["resourceVersion"]
            if kind != "BOOKMARK":
                self._store(_key(item), None if kind == "DELETED" else self._reduce(item))
            self.version, self._pause = version, _FIRST_PAUSE
        self._pause = _FIRST_PAUSE
        return version

    def _store(self, key: str, new: T | None) -> None:
        old = self._items.get(key)
        if new == old:
            return
        if new is None:
            del self._items[key]
        else:
            self._items[key] = new
        self._on_change(key, old, new)


def _key(item: Json) -> str:
    namespace, name = item["metadata"].get("namespace"), item["metadata"]["name"]
    return f"{namespace}/{name}" if namespace else str(name)
