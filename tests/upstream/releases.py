"""The Kubernetes releases that are checked, and the Go program in judge/ that speaks for each.

To add one, copy the newest judge/*.mod, change its versions, run `go mod tidy -modfile=...` in judge/, and
list the release here.
"""

import json
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_name("judge")
_BUILT = Path(__file__).parents[2] / "build" / "upstream"

# The allocator's names for its feature gates. Their defaults are in no library.
_NEEDED = ("AdminAccess", "ConsumableCapacity", "DeviceTaints", "PrioritizedList")
_DEFAULT_1_36 = (*_NEEDED, "DeviceBindingAndStatus", "PartitionableDevices")
_DEFAULT_1_37 = (*_DEFAULT_1_36, "FractionalCapacityRange")
_ALPHA_1_37 = ("CompatibilityGroups", "DerivedAttributes", "ListTypeAttributes", "OptionalNodeOperations")

# With an alpha gate on, the library switches to another implementation of the allocator.
RELEASES = {
    "1.36": {"default": _DEFAULT_1_36, "needed": _NEEDED, "alpha": (*_DEFAULT_1_36, "ListTypeAttributes")},
    "1.37": {"default": _DEFAULT_1_37, "needed": _NEEDED, "alpha": (*_DEFAULT_1_37, *_ALPHA_1_37)},
}


class UpstreamError(Exception):
    """One of Kubernetes' libraries gave an error."""


def build(release):
    command = ["go", "build", "-buildvcs=false", f"-modfile={release}.mod", "-o", _BUILT / release, "."]
    subprocess.run(command, cwd=_SOURCE, check=True)


class Judge:
    """The running program of one release. Its questions are the fields of `question` in judge/main.go."""

    def __init__(self, release):
        self.release = release
        self.process = subprocess.Popen([_BUILT / release], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, question, **fields):
        self.process.stdin.write(json.dumps({question: fields}).encode())
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        reply = json.loads(line) if line else {"error": "the program crashed: see its standard error"}
        if "error" in reply:
            raise UpstreamError(f"Kubernetes {self.release}: {reply['error']}")
        return reply["answer"]
