"""Claim validation as a webhook on the creation of claims and templates, whose specs never change after."""

from controller.cluster.claim_specs import STANDARD_CLASSES, read_class
from controller.cluster.match_conditions import DEVICES, claim_spec, names_class
from controller.cluster.steering import Steering
from controller.component import Chore, Part, Shared
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from controller.validation.gate_off import dropped_fields
from controller.validation.rules import ClusterFacts, validate
from dra_driver.cel import cel_literal
from dra_driver.kube import CLASSES
from dra_driver.names import DRIVER
from dra_driver.versions import Version, parse_version
from dra_driver.watching import Watcher

_MOST_MESSAGES = 8


class ClaimValidation:
    def __init__(self, shared: Shared) -> None:
        self.classes = Watcher(shared.kube, CLASSES.path(), read_class)
        self._shared = shared
        self._steering = Steering(shared.policy, shared.inventory)
        self._version: Version | None = None

    def facts(self) -> ClusterFacts:
        return ClusterFacts(
            self._version or self._read_version(),
            self._shared.inventory.kinds,
            STANDARD_CLASSES | self.classes.snapshot(),
        )

    def refresh_version(self) -> None:
        self._version = self._read_version()

    def conditions(self) -> dict[str, str]:
        return {
            "names-our-class-or-config": (
                f"{names_class(STANDARD_CLASSES | self.classes.snapshot())}"
                f" || {DEVICES}.?config.orValue([]).exists(each,"
                f" each.?opaque.?driver.orValue('') == {cel_literal(DRIVER)})"
            )
        }

    def review(self, review: Review) -> Verdict:
        spec = claim_spec(review)
        if review.kind.kind == "ResourceClaimTemplate":
            # It keeps the class that was written, but a reserved tier may give its claims another.
            spec = self._steering.steered(spec, review.namespace)
        findings = validate(spec, self.facts())
        return Verdict(
            "; ".join(findings.errors[:_MOST_MESSAGES]) or None, findings.warnings[:_MOST_MESSAGES]
        )

    def _read_version(self) -> Version:
        return parse_version(self._shared.kube.get("/version").get("gitVersion", ""))


def claim_validation(shared: Shared) -> Part:
    validation = ClaimValidation(shared)
    webhook = Webhook(
        name="claims",
        kind=Kind.VALIDATING,
        rules=[Rule("resource.k8s.io", ["resourceclaims", "resourceclaimtemplates"])],
        conditions=validation.conditions,
        handler=validation.review,
    )
    dropped = dropped_fields(shared.gate, lambda: validation.facts().classes, validation.conditions)
    return Part(
        [webhook, dropped], [validation.classes], [Chore(validation.refresh_version, every_seconds=300)]
    )
