"""What the cluster's and the node's verdicts have in common."""

from collections.abc import Iterable, Sequence

from dra_driver.sizes import MIB
from gpufrac.doctor.findings import Finding, Status, failed


def mib(size: int | None) -> str:
    return "unknown" if size is None else f"{size // MIB} MiB"


def is_capped(sms: int, all_sms: int, percent: int) -> bool:
    """With some slack, since SMs are handed out in pairs or in larger groups."""
    return sms <= all_sms * (percent + 10) / 100


def require_a_test(findings: Iterable[Finding], checks: Sequence[str], fix: str) -> list[Finding]:
    """A failure, unless one of `checks` came to a verdict or something has failed already."""
    if any(
        each.status is Status.FAIL or (each.check.partition("/")[0] in checks and each.status is Status.PASS)
        for each in findings
    ):
        return []
    return [failed("selftest", "No memory limit could be tried, so nothing is confirmed.", fix)]
