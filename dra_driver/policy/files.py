"""From a file to a Policy, once or whenever the file changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from dra_driver.documents import DocumentError, compose_documents, line_of, read_text
from dra_driver.policy.device_plugin_format import read_device_plugin_config
from dra_driver.policy.embedded import MOST_NODES, find_configs, is_bare_config, is_own_policy
from dra_driver.policy.own_format import HEADER, KIND, read_sharing_policy
from dra_driver.policy.profiles import read_profiles
from dra_driver.policy.rules import Policy, PolicyError
from dra_driver.policy.values import Value
from dra_driver.sizes import MIB

LARGEST_FILE = MIB  # as for a ConfigMap
_START = " and ".join(f"`{key}: {value}`" for key, value in HEADER.items())


def load_policy(path: Path) -> Policy:
    """Raises PolicyError."""
    return parse_policy(read_policy_text(path, name=str(path)), name=str(path))


def read_policy_text(source: Path | BinaryIO, *, name: str) -> str:
    with _as_policy_error():
        return read_text(source, name=name, limit=LARGEST_FILE)


def parse_policy(text: str, *, name: str, default_profile: str | None = None) -> Policy:
    """Reads either format, bare or inside a ConfigMap or Helm's values. Raises PolicyError."""
    repeats: list[str] = []
    with _as_policy_error():
        documents = compose_documents(text, name=name, most_nodes=MOST_NODES, warn=repeats.append)
        if not documents:
            problem = f"is empty: for a policy without rules, write `rules: []` after {_START}"
            raise PolicyError(name, None, problem)
        roots = [Value(each, name, "the file", line_of(each)) for each in documents]
        if is_own_policy(roots[0]):
            # No other program reads this format, and in it a repeated key is a rule that has lost its dash.
            compose_documents(text, name=name, most_nodes=MOST_NODES)
        policy = _read(roots, default_profile)
    return replace(policy, warnings=(*repeats, *policy.warnings))


def _read(roots: list[Value], default_profile: str | None) -> Policy:
    root = roots[0]
    if is_own_policy(root) or is_bare_config(root):
        if len(roots) > 1:
            raise roots[1].error("a second document starts: put all rules in one")
        if default_profile is not None:
            raise root.error("this is one configuration, with no profiles to choose from: remove --default")
        return read_sharing_policy(root) if is_own_policy(root) else read_device_plugin_config(root)
    found = find_configs(roots)
    if len(found) > 1:
        raise found[1].place.error("a second configuration starts: give the one that the device plugin uses")
    if found:
        return read_profiles(found[0], default_profile)
    kind = root.entries(f"a policy, starting with {_START}").get("kind")
    if kind and kind.text(KIND) == "ConfigMap":
        raise kind.error(
            "this is a ConfigMap with no device plugin's configuration in its data: give another"
        )
    raise root.error(
        f"this is not a policy: start with {_START}, or with the device plugin's `version: v1`. "
        "Helm's values must hold that under config.map or devicePlugin.config.data"
    )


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
