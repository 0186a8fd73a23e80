"""The soak's client of the API server. It can also follow a collection through faults."""

import json
import time
from contextlib import suppress

import urllib3

from dra_driver.errors import GpufracError
from sandbox.api import Api
from sandbox.settings import CONFIG

# What a call raises while a fault has taken its server away.
AWAY = (GpufracError, OSError, urllib3.exceptions.HTTPError)


class Connection(Api):
    def __init__(self, sandbox):
        super().__init__(sandbox.path(CONFIG), sandbox.new_socket)

    def follow(self, path, on_list, on_change, is_over):
        """Calls `on_change(object, is_gone)` for every version, and `on_list(objects)` after a break."""
        version = None
        while not is_over():
            try:
                if version is None:
                    listed = json.loads(self.request("GET", path))
                    on_list(listed["items"])
                    version = listed["metadata"]["resourceVersion"]
                for event in self._watch(path, version):
                    if event["type"] == "ERROR":
                        version = None
                        break
                    version = event["object"]["metadata"]["resourceVersion"]
                    on_change(event["object"], event["type"] == "DELETED")
            except (*AWAY, json.JSONDecodeError):
                time.sleep(0.2)

    def _watch(self, path, version):
        query = f"watch=true&timeoutSeconds=2&resourceVersion={version}"
        with self._send("GET", f"{path}?{query}", preload_content=False) as reply:
            yield from map(json.loads, reply)


def until_it_works(action, seconds=180):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(*AWAY):
            return action()
        time.sleep(0.5)
    return action()
