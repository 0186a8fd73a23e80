"""What the webhooks on claims share: the match conditions that keep others' claims away, and the spec."""

from collections.abc import Iterable, Mapping

from controller.cluster.device_classes import StoredClass
from controller.cluster.policy import PolicyKeeper
from controller.serving.review import Review
from dra_driver.cel import cel_literal
from dra_driver.charges import our_classes
from dra_driver.kube import Json
from dra_driver.names import DRIVER

DEVICES = "(request.kind.kind == 'ResourceClaim' ? object.?spec : object.?spec.?spec).?devices"

# An allocation cannot be changed, only removed, so this is the one way in which a claim gains a GPU.
GAINS_OUR_ALLOCATION = {
    "not-allocated-before": "!oldObject.?status.?allocation.hasValue()",
    "allocated-by-this-driver": "object.?status.?allocation.?devices.?results.orValue([])"
    f".exists(result, result.driver == {cel_literal(DRIVER)})",
}


def claim_spec(review: Review) -> Json:
    """Of the claim under review, or of the claims that a template would give."""
    spec: Json = review.object.get("spec") or {}
    return spec if review.kind.kind == "ResourceClaim" else spec.get("spec") or {}


def names_class(classes: Iterable[str]) -> str:
    """Whether a claim or a template has a request for one of `classes`."""
    listed = cel_literal(sorted(classes))
    return (
        # Unlike the other lists, an empty `requests` is null rather than absent.
        f"{DEVICES}.?requests.orValue(null) != null && {DEVICES}.?requests.value().exists(each,"
        f" each.?exactly.?deviceClassName.orValue('') in {listed} ||"
        " each.?firstAvailable.orValue([]).exists(option,"
        f" option.?deviceClassName.orValue('') in {listed}))"
    )


class LiveClasses:
    """Called for the selectors of each class that is seen to reach our GPUs. Safe from any thread."""

    def __init__(self, policy: PolicyKeeper) -> None:
        self._watcher = policy.watcher
        self._cached: tuple[Mapping[str, StoredClass], dict[str, tuple[str, ...]]] = {}, our_classes({})

    def __call__(self) -> Mapping[str, tuple[str, ...]]:
        stored, (seen, ours) = self._watcher.snapshot(), self._cached
        if stored != seen:
            ours = our_classes({name: each.spec for name, each in stored.items()})
            self._cached = stored, ours
        return ours
