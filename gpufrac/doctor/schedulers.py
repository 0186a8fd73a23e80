"""Whether each scheduler counts shares. Every one has its own copy of the DRAConsumableCapacity gate."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dra_driver.kube import Json
from gpufrac.doctor.findings import Finding, failed, passed, skipped

GATE = "DRAConsumableCapacity"

_Release = tuple[int, int]
_TRUE = ("1", "t", "true")


@dataclass(frozen=True)
class Product:
    check: str
    image: str
    # The first release that can count shares, and the first that does so unasked.
    able_from: _Release
    on_from: _Release | None
    how_to_enable: str


KUBE_SCHEDULER = Product(
    "scheduler", r"kube-scheduler(-\w+)?", (1, 34), (1, 36), f"Start it with --feature-gates={GATE}=true."
)
KAI = Product(
    "kai",
    r"kai-scheduler/scheduler",
    (0, 18),
    None,
    f"Set the Helm value scheduler.args.feature-gates={GATE}=true.",
)
VOLCANO = Product(
    "volcano",
    r"vc-scheduler",
    (1, 14),
    (1, 16),
    f"Set the Helm value custom.scheduler_feature_gates={GATE}=true.",
)


@dataclass(frozen=True)
class Scheduler:
    product: Product
    name: str
    # None if the image's tag does not say.
    release: _Release | None
    # None if its command line does not say.
    gate: bool | None


def find_schedulers(workload: Json) -> Iterator[Scheduler]:
    """Those that a Pod or a Deployment runs, known by their images."""
    spec, metadata = workload["spec"], workload["metadata"]
    for container in spec.get("template", {"spec": spec})["spec"]["containers"]:
        for product in (KUBE_SCHEDULER, KAI, VOLCANO):
            pattern = rf"(?:^|/){product.image}(?::v?(?P<major>\d+)\.(?P<minor>\d+)|[:@]|$)"
            if match := re.search(pattern, container.get("image", "")):
                yield Scheduler(
                    product,
                    f"{metadata['namespace']}/{metadata['name']}",
                    (int(match["major"]), int(match["minor"])) if match["major"] else None,
                    read_gate([*container.get("command", []), *container.get("args", [])]),
                )


def read_gate(arguments: Sequence[str]) -> bool | None:
    """The last setting wins, as in Kubernetes. The line may be wrapped in a shell's."""
    values = re.findall(rf"(?<!\w){GATE}\s*=\s*(\w+)", " ".join(arguments))
    return values[-1].lower() in _TRUE if values else None


def check_scheduler(scheduler: Scheduler) -> Finding:
    product, name, release = scheduler.product, scheduler.name, scheduler.release
    if release is None:
        return skipped(
            product.check,
            f"The image tag of {name} does not give its version.",
            f"See that it is {_show(product.able_from)} or later. {product.how_to_enable}",
        )
    if release < product.able_from:
        return failed(
            product.check,
            f"{name} is {_show(release)}, which cannot count shares of a GPU, so its pods get no fractions.",
            f"Upgrade to {_show(product.able_from)} or later. {product.how_to_enable}",
        )
    by_default = product.on_from is not None and release >= product.on_from
    if not (by_default if scheduler.gate is None else scheduler.gate):
        return failed(
            product.check,
            f"{name} runs without {GATE}, so its pods get no fractions.",
            product.how_to_enable,
        )
    if product is VOLCANO and release == VOLCANO.able_from:
        return skipped(
            product.check,
            f"{name} has {GATE} on, but {_show(release)} also needs a setting that is not checked here.",
            "Give its predicates plugin the argument predicate.DynamicResourceAllocationEnable: true.",
        )
    return passed(product.check, f"{name} ({_show(release)}) has {GATE} on.")


def _show(release: _Release) -> str:
    return "v{}.{}".format(*release)
