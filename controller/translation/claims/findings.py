"""What claim validation would say of a fraction's claim, had its user written it by hand."""

from controller.translation.claims.fleet import Fleet
from controller.translation.model import GpuFraction
from controller.validation.rules import ClusterFacts, validate
from dra_driver.kube import Json


def claim_warnings(container: str, fraction: GpuFraction, claim_spec: Json, reachable: Fleet) -> list[str]:
    """The controller makes the template, so the API server's own warnings about it reach no user."""
    gpus = [gpu for gpu in reachable.kinds if reachable.serves(gpu, fraction.mode)]
    warnings = validate(claim_spec, ClusterFacts(gpus=gpus)).warnings
    # Each starts with the request's name. That nothing fits is said by `never_fits`, which knows the nodes.
    texts = dict.fromkeys(warning.partition(": ")[2] for warning in warnings)
    return [f"container {container}: {text}" for text in texts if not text.startswith("no GPU offers")]
