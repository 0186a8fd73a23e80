"""Reads the manifests, Helm values and configurations in files and folders."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from controller.translation.files.manifests import LARGEST_FILE, Document, objects_in
from controller.translation.model import Blocker
from controller.translation.requests.gpu_names import MARK_PATTERN
from dra_driver.documents import DocumentError, compose_documents, line_of, read_text, to_data
from dra_driver.errors import GpufracError
from dra_driver.policy.embedded import may_hold_a_config
from dra_driver.policy.values import Value
from gpufrac.migrate.survey import Item, Survey

_SUFFIXES = (".yaml", ".yml", ".json")
# Enough for a full file, such as all that `kubectl get -o yaml` prints of some thousand workloads.
_MOST_NODES = 1_500_000
_OTHER_SETTINGS = re.compile("devicePlugin|resourceMem|^config:", re.MULTILINE)
_MENTIONS_GPU = re.compile(MARK_PATTERN, re.IGNORECASE)


def survey_files(paths: Sequence[str]) -> Survey:
    """Raises GpufracError."""
    survey = Survey()
    files = list(dict.fromkeys(file for path in paths for file in _files_in(path)))
    if not files:
        raise GpufracError(f"there is no file ending in {', '.join(_SUFFIXES)} in {paths[0]}: check the path")
    for file in files:
        name, source = ("<stdin>", sys.stdin.buffer) if file == "-" else (file, Path(file))
        text, problems = "", []
        try:
            text = read_text(source, name=name, limit=LARGEST_FILE)
            problems = _read(text, name, survey)
        except DocumentError as error:
            hint = ". For a Helm chart, check what `helm template` prints" if "{{" in text else ""
            problems = [Blocker(f"{error}{hint}")]
        # A folder holds much that is none of ours, such as another chart's templates.
        if problems and (file in paths or not text or _MENTIONS_GPU.search(text)):
            survey.files.append(Item("file", "File", "", name, findings=tuple(problems)))
    if not (survey.documents or survey.files):
        raise GpufracError("the input holds no objects: check the path, or the command that printed it")
    return survey


def _files_in(path: str) -> Iterator[str]:
    if path != "-" and not Path(path).exists():
        raise GpufracError(f"there is no file or folder {path}: check the path")
    if path == "-" or not Path(path).is_dir():
        yield path
        return
    for folder, inside, names in os.walk(path, onerror=_refuse):
        inside[:] = sorted(name for name in inside if not name.startswith("."))
        found = (Path(folder, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES))
        yield from (str(file) for file in found if file.is_file())


def _refuse(error: OSError) -> None:
    raise GpufracError(
        f"the folder {error.filename} cannot be read ({error.strerror}): check its permissions"
    )


def _read(text: str, name: str, survey: Survey) -> list[str]:
    """Returns warnings. Raises DocumentError."""
    warnings = []
    has_settings = may_hold_a_config(text) or _OTHER_SETTINGS.search(text)
    for node in compose_documents(text, name=name, most_nodes=_MOST_NODES, warn=lambda _: None):
        root = Value(node, name, "the file", line_of(node))
        survey.settings += [root] if has_settings else []
        items = root.items("", "") if root.is_list else [root]
        if all(each.children.keys() & {"apiVersion", "kind"} for each in items):
            survey.documents += objects_in(node, name)
        elif isinstance(node, yaml.MappingNode):
            header = {"apiVersion": "", "kind": "Values", "metadata": {"name": Path(name).name}}
            survey.documents.append(Document(name, root.line, to_data(node) | header))
        elif _MENTIONS_GPU.search(text) and any(each.children for each in items):
            warnings.append(
                root.located(
                    "this list holds no Kubernetes objects: if it is a patch, check the patched manifest"
                )
            )
    return warnings
