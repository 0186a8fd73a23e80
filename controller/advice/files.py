"""What admission would say of objects that have not been applied, for `translate` and `migrate check`."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import partial

from controller.advice.containers import SeenPod, name_of, within
from controller.advice.findings import findings_for
from controller.cluster.claim_specs import STANDARD_CLASSES
from controller.translation.claims.fleet import Fleet
from controller.translation.files.manifests import Document
from controller.translation.model import Blocker, TranslationError
from controller.translation.requests.resources import ResourceNames
from controller.translation.workloads import Site
from controller.validation.rules import ClusterFacts, validate
from dra_driver.charges import read_budget, read_guarantee
from dra_driver.kube import CLAIMS, Json
from dra_driver.names import DRIVER

_REFERENCES = {"ResourceClaim": "resourceClaimName", "ResourceClaimTemplate": "resourceClaimTemplateName"}
_NVIDIAS_CLASS = re.compile(r'"deviceClassName": "((gpu|mig)\.nvidia\.com)"')
_ANY_LATER_VERSION = (2, 0, 0)


class Advisor:
    """The claims that pods refer to are looked for among `documents`."""

    def __init__(self, documents: Iterable[Document], names: ResourceNames) -> None:
        self._names = names
        self._claims = {
            (each.namespace, _REFERENCES[each.manifest["kind"]], str(each.metadata.get("name"))): spec
            for each in documents
            if (spec := claim_spec(each.manifest))
        }

    def findings(self, document: Document, fleet: Fleet) -> list[str]:
        """Raises TranslationError for a claim that every version of Kubernetes would have refused."""
        manifest = document.manifest
        if spec := claim_spec(manifest):
            return _validated(spec, fleet)
        if manifest["kind"] in _REFERENCES and (
            other := _NVIDIAS_CLASS.search(json.dumps(manifest.get("spec")))
        ):
            fix = "use whole-device or a fraction's class, or keep that driver on nodes of its own"
            return [
                Blocker(f"the class {other[1]} is that of NVIDIA's DRA driver, and is not translated: {fix}")
            ]
        read_claim = partial(self._read_claim, document.namespace)
        return [*findings_for(manifest, self._names, read_claim, _parameters_of), *_amounts(document)]

    def claimers(self, document: Document, site: Site) -> list[str]:
        """The containers that have a claim of this driver's, and need no translation."""
        pod = SeenPod(site, self._names, partial(self._read_claim, document.namespace), _parameters_of)
        return [
            name_of(each)
            for each in pod.containers
            if any(pod.claimed(each)) and name_of(each) not in pod.fractions
        ]

    def _read_claim(self, namespace: str, entry: Json) -> Json | None:
        found = (self._claims.get((namespace, key, str(entry.get(key)))) for key in _REFERENCES.values())
        return next(filter(None, found), None)


def claim_spec(manifest: Json) -> Json | None:
    """Of a claim or a template that is for this driver."""
    if manifest["apiVersion"] != CLAIMS.api_version or manifest["kind"] not in _REFERENCES:
        return None
    spec = (
        within(manifest, "spec") if manifest["kind"] == "ResourceClaim" else within(manifest, "spec", "spec")
    )
    if not (isinstance(spec, dict) and isinstance(spec.get("devices"), dict)):
        return None
    return spec if any(name in json.dumps(spec) for name in (DRIVER, *STANDARD_CLASSES)) else None


def _parameters_of(name: str) -> Sequence[object]:
    """A tier's class is named after the standard one."""
    return next((each.parameters for start, each in STANDARD_CLASSES.items() if name.startswith(start)), ())


def _validated(spec: Json, fleet: Fleet) -> list[str]:
    if errors := validate(spec, ClusterFacts(_ANY_LATER_VERSION, fleet.kinds)).errors:
        raise TranslationError("; ".join(errors))
    on_the_oldest = validate(spec, ClusterFacts(gpus=fleet.kinds))
    return [*on_the_oldest.errors, *on_the_oldest.warnings]


def _amounts(document: Document) -> list[str]:
    annotations = document.metadata.get("annotations")
    if document.manifest["kind"] != "Namespace" or not isinstance(annotations, dict):
        return []
    texts = {key: str(value) for key, value in annotations.items()}
    namespace = {"metadata": {"name": document.metadata.get("name"), "annotations": texts}}
    amounts = filter(None, (read_budget(namespace), read_guarantee(namespace)))
    return [
        text for each in amounts for text in (each.problem and Blocker(each.problem), each.warning) if text
    ]
