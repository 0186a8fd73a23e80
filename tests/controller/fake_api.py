"""An API server in memory, with resourceVersions, compare-and-swap and watches, in place of `Kube`."""

import copy
import threading
import uuid

from dra_driver.kube import CLAIMS, ApiError, Resource
from dra_driver.names import CONFIG_API_VERSION, CONFIG_KIND, DRIVER, pool_name
from dra_driver.watching import _Feed

WEBHOOK_PATHS = [
    Resource("admissionregistration.k8s.io/v1", f"{kind}webhookconfigurations").path(name="fractions-gpufrac")
    for kind in ("validating", "mutating")
]


class FakeApi:
    def __init__(self):
        self.objects = {"/version": {"gitVersion": "v1.34.3"}}
        self.writes = []
        self.before_write = lambda: None
        self.open_watches = []
        self._events = []
        self._changed = threading.Condition()

    def put(self, path, body):
        """Stores `body` unconditionally, as someone other than the controller. None deletes."""
        with self._changed:
            old = self.objects.pop(path, None)
            new = copy.deepcopy(body or old)
            parts = path.split("/")
            new["metadata"] = {
                "uid": old["metadata"]["uid"] if old else str(uuid.uuid4()),
                **new.get("metadata", {}),
                **({"namespace": parts[-3]} if "namespaces" in parts else {}),
                "name": parts[-1],
                "resourceVersion": str(len(self._events) + 1),
            }
            if body:
                self.objects[path] = new
            self._events.append((path, "MODIFIED" if body else "DELETED", new))
            self._changed.notify_all()
            return copy.deepcopy(new)

    def find(self, path, **options):
        return copy.deepcopy(self.objects.get(path))

    get = find

    def create(self, path, body, **query):
        if query.get("dryRun"):
            return copy.deepcopy(body)
        return self._write(f"{path}/{body['metadata']['name']}", None, body)

    def replace(self, path, body):
        return self._write(path, body["metadata"]["resourceVersion"], body)

    def delete(self, path, options):
        if path in self.objects:
            self._write(path, options["preconditions"]["resourceVersion"], None)

    def _write(self, path, version, body):
        self.before_write()
        with self._changed:
            if version and path not in self.objects:
                raise ApiError(404, "not found")
            if self.objects.get(path, {}).get("metadata", {}).get("resourceVersion") != version:
                raise ApiError(409, "conflict")
            self.writes.append(path)
            return self.put(path, body)

    def pages(self, path, **selectors):
        with self._changed:
            items = [each for at, each in self.objects.items() if _within(at, path)]
            return [{"metadata": {"resourceVersion": str(len(self._events))}, "items": copy.deepcopy(items)}]

    def items(self, path, **selectors):
        return self.pages(path)[0]["items"]

    def watch(self, path, version, on_open, **selectors):
        hung_up = []

        def hang_up():
            with self._changed:
                hung_up.append(True)
                self._changed.notify_all()

        with self._changed:
            self.open_watches.append(path)
            on_open(hang_up)
            self._changed.wait_for(lambda: hung_up or len(self._events) > int(version))
            self.open_watches.remove(path)
            events = self._events[int(version) :]
        for at, kind, item in events:
            yield kind if _within(at, path) else "BOOKMARK", copy.deepcopy(item)


def _within(path, collection):
    return path.split("/")[-2] == collection.rpartition("/")[2]


def feed_of(watcher, spread_seconds=0):
    """A list and watch for `watcher` alone, with no thread."""
    kube, path, selectors = watcher._source
    feed = _Feed(kube, path, dict(selectors), spread_seconds)
    feed.readers = [watcher]
    return feed


def catch_up(*watchers):
    """Without their threads, watchers lag for as long as a test likes."""
    for watcher in watchers:
        feed_of(watcher).take_list()


def config(**fields):
    parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, **fields}
    return {"opaque": {"driver": DRIVER, "parameters": parameters}}


def allocation(*shares, node="node-a", **result):
    """A claim's status with one result for each (GPU, mode)."""
    results = [
        {"request": f"r{index}", "driver": DRIVER, "pool": pool_name(node, gpu), "device": gpu, **result}
        for index, (gpu, _) in enumerate(shares)
    ]
    entries = [
        {"source": "FromClass", "requests": [f"r{index}"], **config(computeMode=mode)}
        for index, (_, mode) in enumerate(shares)
    ]
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
    devices = {"results": results, "config": entries}
    return {"allocation": {"devices": devices, "nodeSelector": {"nodeSelectorTerms": terms}}}


def claim_path(name):
    return CLAIMS.path("team", name)
