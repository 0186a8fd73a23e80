"""Manifest files: reads them as kubectl would, and prints what kubectl reads the same."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from controller.translation.workloads import is_pod
from dra_driver import documents
from dra_driver.documents import DocumentError
from dra_driver.kube import Json
from dra_driver.sizes import MIB

LARGEST_FILE = 16 * MIB


@dataclass(frozen=True)
class Document:
    file: str
    line: int
    manifest: Json

    @property
    def metadata(self) -> Json:
        metadata = self.manifest.get("metadata")
        return metadata if isinstance(metadata, dict) else {}

    @property
    def namespace(self) -> str:
        return str(self.metadata.get("namespace") or "")

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or self.metadata.get("generateName") or "with no name")

    def describe(self, problem: object) -> str:
        return f"{self.file}:{self.line}: {self.manifest['kind']:.64} {self.name:.253}: {problem}"


def read_manifests(text: str, file: str, warn: Callable[[str], None] = lambda _: None) -> list[Document]:
    """The objects in `text`, with Lists opened. Raises DocumentError."""
    nodes = documents.compose_documents(text, name=file, warn=warn)
    return [found for node in nodes for found in objects_in(node, file)]


def objects_in(node: yaml.Node, file: str, of_list: Sequence[str] = ()) -> Iterator[Document]:
    """`of_list` is the apiVersion and kind of an item that has none, as in the API's own PodList."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from objects_in(item, file, of_list)
        return
    line = documents.line_of(node)
    fields = documents.entries(node) if isinstance(node, yaml.MappingNode) else {}
    header = [fields[key][1].value for key in ("apiVersion", "kind") if key in fields] or list(of_list)
    is_list = "kind" in fields and str(header[-1]).endswith("List") and "items" in fields
    if is_list:
        if fields["items"][1].tag != documents.NULL:
            yield from objects_in(
                fields["items"][1], file, [str(each).removesuffix("List") for each in header]
            )
    elif fields and len(header) == 2 and all(value and isinstance(value, str) for value in header):
        manifest = _data(node)
        manifest["apiVersion"], manifest["kind"] = header
        if not is_pod(manifest) and _letters("".join(header)) == "v1pod":
            raise DocumentError(file, line, "a pod is spelt exactly apiVersion: v1 and kind: Pod")
        yield Document(file, line, manifest)
    else:
        raise DocumentError(file, line, "this is not a Kubernetes object: it needs apiVersion and kind")


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text))).lower()


def _data(node: yaml.Node, *, is_metadata: bool = False) -> Any:
    """Like `to_data`, but an annotation is the text that was typed: an unquoted 0.10 is no float."""
    if isinstance(node, yaml.SequenceNode):
        return [_data(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return documents.to_data(node)
    data = {}
    for key, (_, value) in documents.entries(node).items():
        if is_metadata and key == "annotations" and isinstance(value, yaml.MappingNode):
            data[key] = {name: _text(item) for name, (_, item) in documents.entries(value).items()}
        else:
            data[key] = _data(value, is_metadata=key == "metadata")
    return data


def _text(node: yaml.Node) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        return documents.to_data(node)
    return "" if node.tag == documents.NULL else node.value


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Text that is plain to PyYAML, but a number or a boolean to kubectl.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+]?\.?[0-9][0-9a-fA-FoOxX_.+-]*")


def _represent_text(dumper: Any, text: str) -> Any:
    style = "|" if "\n" in text else '"' if _AMBIGUOUS.fullmatch(text) else None
    return dumper.represent_scalar(documents.TEXT, text, style)


_Dumper.add_representer(str, _represent_text)


def as_yaml(manifests: Sequence[Json]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def as_json(manifests: Sequence[Json]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, indent=2) + "\n"
