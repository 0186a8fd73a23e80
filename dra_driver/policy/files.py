"""From a file to a Policy, once or whenever the file changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dra_driver.documents import DocumentError, compose_documents, line_of, read_text
from dra_driver.policy.device_plugin_format import read_device_plugin_config
from dra_driver.policy.own_format import HEADER, KIND, read_sharing_policy
from dra_driver.policy.rules import Policy, PolicyError
from dra_driver.policy.values import Value
from dra_driver.sizes import MIB

LARGEST_FILE = MIB  # as for a ConfigMap
MOST_NODES = 50_000  # each costs the plugin about 300 bytes
_START = " and ".join(f"`{key}: {value}`" for key, value in HEADER.items())


def load_policy(path: Path) -> Policy:
    """Raises PolicyError."""
    return parse_policy(read_policy_text(path, name=str(path)), name=str(path))


def read_policy_text(source: Path | BinaryIO, *, name: str) -> str:
    with _as_policy_error():
        return read_text(source, name=name, limit=LARGEST_FILE)


def parse_policy(text: str, *, name: str) -> Policy:
    """Reads either format. Raises PolicyError."""
    with _as_policy_error():
        documents = compose_documents(text, name=name, most_nodes=MOST_NODES)
    if not documents:
        raise PolicyError(
            name, None, f"is empty: for a policy without rules, write `rules: []` after {_START}"
        )
    if len(documents) > 1:
        raise PolicyError(name, line_of(documents[1]), "a second document starts: put all rules in one")
    root = Value(documents[0], name, "the file", line_of(documents[0]))
    sections = {
        key.lower(): value for key, value in root.entries(f"a policy, starting with {_START}").items()
    }
    if "kind" in sections and sections["kind"].text(KIND) == "ConfigMap":
        raise sections["kind"].error("this is a ConfigMap: give the policy that is inside its data")
    if sections.keys() & {"apiversion", "kind", "rules"}:
        return read_sharing_policy(root)
    if sections.keys() & {"version", "sharing", "flags"}:
        return read_device_plugin_config(root)
    raise root.error(f"this is not a policy: start with {_START}, or with the device plugin's `version: v1`")


@contextmanager
def _as_policy_error() -> Iterator[None]:
    try:
        yield
    except DocumentError as error:
        raise PolicyError(error.name, error.line, error.problem) from None


class PolicyFile:
    """Follows a file by its path and content, since a ConfigMap's update replaces a symlink above it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The text of the last policy that `poll` returned, for `parse_policy` to read again.
        self.text: str | None = None
        self._last_seen: tuple[str, str] | None = None

    def poll(self) -> Policy | None:
        """The policy if the file differs from the last poll's, or None. Raises each PolicyError once."""
        try:
            text = self._read()
        except PolicyError as error:
            if self._is_new("error", str(error)):
                raise
            return None
        if not self._is_new("text", text):
            return None
        policy = parse_policy(text, name=str(self.path))
        self.text = text
        return policy

    def _read(self) -> str:
        try:
            return read_policy_text(self.path, name=str(self.path))
        except PolicyError:
            # The kubelet may have removed the old directory while the path was being followed into it.
            return read_policy_text(self.path, name=str(self.path))

    def _is_new(self, kind: str, content: str) -> bool:
        before, self._last_seen = self._last_seen, (kind, content)
        return before != self._last_seen
