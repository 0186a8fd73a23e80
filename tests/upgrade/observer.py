"""Watches an upgrade from outside: the limits in each node's driver, and the logs of gpufrac's pods."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from sandbox.settings import NAMESPACE
from tests.upgrade.workloads import KINDS

_MIB = 1 << 20
_PAUSE_SECONDS = 0.2


class Observer:
    def __init__(self, cluster):
        self._cluster, self._nodes = cluster, cluster.sandbox.nodes
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(1)
        self._kinds, self._logs = {}, {}
        self.looks, self.violations = 0, set()

    def __enter__(self):
        self._watching = self._pool.submit(self._watch)
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._pool.shutdown()
        if exception[0]:
            print(*self.complaints(), *self.violations, sep="\n")
        for log in self._logs.values():
            log.close()
        self._watching.result()

    def complaints(self):
        """All but the routine lines that gpufrac's pods have written since the last call."""
        found = []
        for path, log in list(self._logs.items()):
            for line in log.read().splitlines():
                text = line.split(" ", 3)[-1]  # After the runtime's time, stream and tag.
                if not text.startswith("{") or json.loads(text)["level"] != "info":
                    found.append(f"{path.parent.parent.name.split('_')[1]}: {text}")
        return found

    def _watch(self):
        while not self._stop.wait(_PAUSE_SECONDS):
            for node in self._nodes:
                self._check_limits(node.driver.state())
                # An open file outlasts its pod.
                for path in node.path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*.log"):
                    if path not in self._logs:
                        self._logs[path] = path.open()
            self.looks += 1

    def _check_limits(self, state):
        limits = {(each["cgroup"], each["gpu"]): each["hard"] // _MIB for each in state["limits"]}
        for process in state["processes"]:
            if found := re.search(r"pod([0-9a-f-]{36})", process["cgroup"]):
                name, kind = self._pod(found[1])
                for gpu in process["memory"] if kind else ():
                    if (limit := limits.get((process["cgroup"], gpu))) != kind.limit:
                        self.violations.add(f"{name} ran on {gpu} with the limit {limit}, not {kind.limit}")

    def _pod(self, uid):
        """Its name and Kind, if it has one."""
        if uid not in self._kinds:
            self._kinds[uid] = (uid, None)
            for each in (pod["metadata"] for pod in self._cluster.items("Pod", labels="kind")):
                self._kinds[each["uid"]] = (each["name"], KINDS[each["labels"]["kind"]])
        return self._kinds[uid]
