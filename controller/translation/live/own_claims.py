"""Gives pods with hand-written claims the preferences that translated pods get.

A template is never changed. The pod gains its preference among nodes, and each claim that Kubernetes makes
from the template gains the order among GPUs. Both are only preferences, so nothing here refuses anything.
"""

import time
from collections.abc import Iterator

from controller.cluster.match_conditions import LiveClasses, names_class
from controller.serving.json_patch import editable
from controller.serving.review import Review, Rule, Webhook
from controller.translation import keys
from controller.translation.live.placement import Placer
from controller.translation.live.preferring import preferring_webhook
from controller.translation.packing import (
    Packing,
    Placement,
    is_placed,
    may_rank_own,
    mode_of_class,
    prefer_nodes,
    ranked,
)
from controller.translation.templates import Template
from dra_driver.cel import cel_literal
from dra_driver.claim_specs import all_options
from dra_driver.gate_probe import keeps_subrequests
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, PODS, Json, Kube
from dra_driver.names import Mode

# Kubernetes puts it on a claim that it makes from a pod's template.
_FROM_TEMPLATE = "resource.kubernetes.io/pod-claim-name"
# Each costs a request to the API server.
_MOST_CLAIMS = 4
_READ_SECONDS = 1.0
_GATE_SECONDS = 60.0


class OwnClaims:
    """Safe to use from any thread."""

    def __init__(
        self, kube: Kube, placer: Placer, packing: Packing, classes: LiveClasses, namespace: str
    ) -> None:
        self._kube = kube
        self._placer = placer
        self._packing = packing
        self._classes = classes
        self._namespace = namespace
        self._gate = False, 0.0

    def webhooks(self, scope: Json) -> list[Webhook]:
        is_on = self._packing.placement is not Placement.NONE
        pods = {
            "placement-is-on": str(is_on).lower(),
            "has-claims": "size(object.spec.?resourceClaims.orValue([])) > 0 && !has(object.spec.nodeName)",
            "is-not-translated": f"!({_is_annotated(keys.RECORD)})",
        }

        def claims() -> dict[str, str]:
            return {
                "placement-is-on": str(is_on and not self._packing.plain_claims).lower(),
                "is-a-pods": _is_annotated(_FROM_TEMPLATE),
                "has-no-order": "object.spec.?devices.?requests.orValue(null) != null && "
                "object.spec.devices.requests.all(each, has(each.exactly))",
                "names-a-fraction-class": names_class(self._fraction_classes()),
            }

        claim_rule = Rule("resource.k8s.io", ["resourceclaims"])
        return [
            preferring_webhook("place-pods", Rule("", ["pods"]), pods.copy, self.placed_pod, scope),
            preferring_webhook("place-claims", claim_rule, claims, self.placed_claim, scope),
        ]

    def placed_pod(self, review: Review) -> Json:
        """Raises ApiError."""
        pod, namespace, classes = editable(review.object), review.namespace, self._classes()
        for spec in () if is_placed(pod) else self._claim_specs(pod, namespace):
            names = [option["deviceClassName"] for option in all_options(spec)]
            if ours := [name for name in names if name in classes and mode_of_class(name)]:
                prefer_nodes(pod, ours[0], self._placer.packing_in(namespace))
                return self._placer.with_nodes_named(pod, spec, namespace)
        return pod

    def placed_claim(self, review: Review) -> Json:
        """Raises ApiError."""
        claim, namespace = review.object, review.namespace
        packing, plain = self._placer.packing_in(namespace), Template(claim["spec"])
        owners = [
            each["name"] for each in claim["metadata"].get("ownerReferences", ()) if each["kind"] == "Pod"
        ]
        classes = {option["deviceClassName"] for option in all_options(plain.claim_spec)}
        if not owners or not classes <= self._fraction_classes():
            return claim
        pod = self._kube.get(PODS.path(namespace, owners[0]), timeout=_READ_SECONDS)
        if not (may_rank_own(pod, plain) and self._keeps_subrequests()):
            return claim
        return claim | {"spec": ranked(plain, packing.placement, packing.around_borrowers).claim_spec}

    def _fraction_classes(self) -> set[str]:
        """An administrator's own class may reach other drivers' devices, which have no computeMode."""
        return {name for name in self._classes() if mode_of_class(name) not in (None, Mode.WHOLE)}

    def _claim_specs(self, pod: Json, namespace: str) -> Iterator[Json]:
        for entry in pod["spec"]["resourceClaims"][:_MOST_CLAIMS]:
            if name := entry.get("resourceClaimTemplateName"):
                if template := self._kube.find(CLAIM_TEMPLATES.path(namespace, name), timeout=_READ_SECONDS):
                    yield template["spec"]["spec"]
            elif name := entry.get("resourceClaimName"):
                claim = self._kube.find(CLAIMS.path(namespace, name), timeout=_READ_SECONDS)
                if claim and not claim.get("status", {}).get("allocation"):
                    yield claim["spec"]

    def _keeps_subrequests(self) -> bool:
        """With DRAPrioritizedList off, the API server would refuse the claim for what we added."""
        is_on, until = self._gate
        if time.monotonic() >= until:
            is_on = keeps_subrequests(self._kube, self._namespace)
            self._gate = is_on, time.monotonic() + _GATE_SECONDS
        return is_on


def _is_annotated(key: str) -> str:
    return f"{cel_literal(key)} in object.metadata.?annotations.orValue({{}})"
