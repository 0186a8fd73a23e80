"""A local copy of an API collection, kept current by list and watch on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from dra_driver.kube import ApiError, Json, Kube

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Watcher(Generic[T]):
    """Holds `reduce(object)` under "namespace/name", or the name alone; None leaves an object out.

    `on_change(key, old, new)` runs on the watcher's thread for each difference, a relist's included.
    `on_list()` runs after each list: the first, and one whenever the watch has broken.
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

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"watch {self._path}", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def get(self, key: str) -> T | None:
        return self._items.get(key)

    def snapshot(self) -> dict[str, T]:
        return self._items.copy()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._stopped.is_set():
            try:
                version = self._list()
                while not self._stopped.is_set():
                    version = self._follow(version)
                    pause = _FIRST_PAUSE
            except ApiError as error:
                log.log(
                    logging.DEBUG if error.status == 410 else logging.WARNING, "%s: %s", self._path, error
                )
            except Exception:
                log.exception("watching %s failed", self._path)
            self._stopped.wait(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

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

    def _follow(self, version: str) -> str:
        for kind, item in self._kube.watch(self._path, version, **self._selectors):
            if self._stopped.is_set():
                break
            version = item["metadata"]["resourceVersion"]
            if kind != "BOOKMARK":
                self._store(_key(item), None if kind == "DELETED" else self._reduce(item))
            self.version = version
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
