"""Two rules that both selftests follow: how --gpu names a GPU, and that trying nothing is no success."""

from collections.abc import Iterable, Sequence

from gpufrac.doctor.findings import Finding, Status


def is_named(wanted: str | None, uuid: str, index: int, node: str | None = None) -> bool:
    """By its index, its UUID or the start of that; in a cluster also by its node, or as NODE/either."""
    if wanted is None:
        return True
    text = wanted.strip().lower()
    if node and text == node:
        return True
    text = text.removeprefix(f"{node}/")
    return text == str(index) or (len(text) > len("gpu-") and uuid.lower().startswith(text))


def require_a_test(findings: Iterable[Finding], checks: Sequence[str], fix: str) -> list[Finding]:
    """A failure, unless one of `checks` came to a verdict or something has failed already."""
    if any(
        each.status is Status.FAIL or (each.check.partition("/")[0] in checks and each.status is Status.PASS)
        for each in findings
    ):
        return []
    return [Finding("selftest", Status.FAIL, "No memory limit could be tried, so nothing is confirmed.", fix)]
