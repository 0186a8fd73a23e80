"""Every release must read tests/fixtures/format-1: the node files as a plugin of that format wrote them.

Never edit those files. A new format gets a folder of its own.
"""

import json
import shutil
from pathlib import Path

import pytest

from dra_driver.names import Mode
from dra_driver.sizes import MIB
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.host.files import NewerFormatError
from kubelet_plugin.monitoring.idle import IdleTimes
from kubelet_plugin.mps.layout import Layout
from kubelet_plugin.prepare.gpu_settings import Originals
from kubelet_plugin.publish.health import StoredFaults
from kubelet_plugin.publish.reconfigure import Shapes, StoredShapes
from kubelet_plugin.records import Record

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
KINDS = {
    "claims/*": Record,
    "settings/*": Originals,
    "idle/*": IdleTimes,
    "health.json": StoredFaults,
    "shapes.json": StoredShapes,
}
FILES = [
    pytest.param(path, kind, id=f"{kind.__name__}-{path.stem[:8]}")
    for pattern, kind in KINDS.items()
    for path in sorted(FORMAT_1.glob(pattern))
]
# Their keys are names or numbers, not fields.
MAPS = {"holders", "faults", "shapes", "values", "since"}


def with_unknown_fields(value, is_map=False):
    if isinstance(value, list):
        return [with_unknown_fields(each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {key: with_unknown_fields(each, key in MAPS) for key, each in value.items()}
    return fields if is_map else fields | {"from_a_later_release": {"a": [1]}}


def holds(read, written):
    """Whether all that was written was read. Sets are written in any order."""
    if isinstance(written, dict):
        return all(key in read and holds(read[key], each) for key, each in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(any(holds(one, each) for one in read) for each in written)
    return read == written


@pytest.mark.parametrize(("path", "kind"), FILES)
def test_every_field_is_read_and_unknown_ones_are_ignored(tmp_path, path, kind):
    written, read = json.loads(path.read_text()), kind.load(path)
    assert holds(read.model_dump(mode="json"), written)
    (tmp_path / "later.json").write_text(json.dumps(with_unknown_fields(written)))
    assert kind.load(tmp_path / "later.json") == read


@pytest.mark.parametrize(("path", "kind"), FILES)
def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path, path, kind):
    newer, content = tmp_path / path.name, json.dumps({"format": kind.FORMAT + 1, "shares": "anything"})
    newer.write_text(content)
    owners = {Record: lambda: ClaimStore(tmp_path), StoredShapes: lambda: Shapes(newer)}
    with pytest.raises(
        NewerFormatError, match=f"{newer} has format {kind.FORMAT + 1}.*run the newer release"
    ):
        owners.get(kind, lambda: kind.load(newer))()
    assert newer.read_text() == content


def test_a_plugin_and_a_supervisor_take_up_the_claims(tmp_path):
    state = shutil.copytree(FORMAT_1, tmp_path / "state")
    shares = {
        share.mode: share for record in ClaimStore(state / "claims").records() for share in record.shares
    }
    assert {mode: (share.memory // MIB, share.limit // MIB) for mode, share in shares.items()} == {
        Mode.TIME_SLICING: (4096, 8192),
        Mode.SM_SHARING: (6144, 6144),
        Mode.WHOLE: (80000, 80000),
    }
    assert Layout.under(state).wanted() == [shares[Mode.SM_SHARING].mps]
