"""The faults in Kubernetes releases that matter to gpufrac, and the releases that fixed them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from dra_driver.versions import OLDEST_VERSION, Version, parse_version
from dra_driver.wording import some
from gpufrac.doctor.findings import Finding, failed, noted, passed, skipped, warned


@dataclass(frozen=True)
class Bug:
    symptom: str
    # The first good patch of each branch that got the fix. Later branches never had the fault.
    fixed_in: tuple[Version, ...]

    def fix_for(self, version: Version) -> Version | None:
        """The nearest release without it, or None if `version` is one."""
        fix = next((fix for fix in self.fixed_in if fix[:2] >= version[:2]), None)
        return fix if fix and fix > version else None


SCHEDULER_BUGS = (
    Bug("rapid scheduling can give one device to two claims", ((1, 34, 4), (1, 35, 1))),
    Bug("a claim's requests can get each other's class config", ((1, 34, 2),)),
    Bug("a pod with constraints can stay Pending although it fits", ((1, 36, 3),)),
)
# gpufrac's slices and its claim validation keep clear of these.
AVOIDED_BUGS = (
    Bug("GPUs that share a slice are stranded", ((1, 35, 0),)),
    Bug("a count above 1 can land twice on one GPU, or crash the scheduler", ((1, 36, 0),)),
    Bug("a huge request wraps to a negative amount", ((1, 37, 0),)),
)
KUBELET_BUGS = (
    Bug("its connection to a DRA driver deadlocks after 30 idle minutes", ((1, 34, 2),)),
    Bug("a pod with several claims, one already prepared, skips the rest", ((1, 34, 9), (1, 35, 6))),
)


def check_version(text: str) -> Iterator[Finding]:
    """The API server's version stands for the scheduler's."""
    version = parse_version(text)
    if version < OLDEST_VERSION:
        yield failed(
            "version",
            f"Kubernetes {text} has no stable DRA API.",
            f"Upgrade to {_show(OLDEST_VERSION[:2])} or later.",
        )
        return
    if bugs := _present(SCHEDULER_BUGS, [version]):
        yield warned(
            "version",
            f"The scheduler of Kubernetes {text} has known bugs: {_list(bugs)}.",
            f"Upgrade to {_show(max(bugs.values()))} or later to fix all of them.",
        )
    else:
        yield passed("version", f"Kubernetes {text} has no known bug that affects gpufrac.")
    if avoided := _present(AVOIDED_BUGS, [version]):
        yield noted("version", f"gpufrac works around these bugs: {_list(avoided)}.")


def check_kubelets(versions: Mapping[str, str]) -> Finding:
    """`versions` has each GPU node's."""
    if not versions:
        return skipped("kubelets", "No node publishes a GPU.")
    parsed = {node: parse_version(text) for node, text in versions.items()}
    if not (bugs := _present(KUBELET_BUGS, set(parsed.values()))):
        return passed("kubelets", "No GPU node's kubelet has a known bug that affects gpufrac.")
    nodes = some(node for node, version in parsed.items() if _present(KUBELET_BUGS, [version]))
    return warned(
        "kubelets",
        f"The kubelet on {nodes} has known bugs: {_list(bugs)}.",
        f"Upgrade it to {_show(max(bugs.values()))} or later.",
    )


def _present(bugs: Iterable[Bug], versions: Iterable[Version]) -> dict[str, Version]:
    return {bug.symptom: fix for version in sorted(versions) for bug in bugs if (fix := bug.fix_for(version))}


def _list(bugs: Mapping[str, Version]) -> str:
    return "; ".join(f"{symptom} (until {_show(fix)})" for symptom, fix in bugs.items())


def _show(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
