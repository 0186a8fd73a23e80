"""What becomes of each object: what admission would do and say, asked without applying anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from controller.advice.files import Advisor
from controller.advice.quotas import QUOTA_KINDS
from controller.translation.claims.fleet import Fleet
from controller.translation.files.manifests import Document
from controller.translation.model import Blocker, GpuFraction, Size, Slots, TranslationError
from controller.translation.operators import every_site
from controller.translation.requests.resources import ResourceNames
from controller.translation.translator import preview
from dra_driver.names import Mode
from dra_driver.policy import Policy
from dra_driver.sizes import format_size
from dra_driver.wording import counted
from gpufrac.migrate.configs import SharingConfig, judge_hami, judge_sharing
from gpufrac.migrate.survey import Item, Survey, distinct

_QUOTAS = {"Namespace", *(kind.kind for kind in QUOTA_KINDS)}


@dataclass(frozen=True)
class Report:
    items: Sequence[Item]
    # What the verdicts take for granted, and what they could not take into account.
    assumed: Sequence[str]
    unseen: Sequence[str]


def likely_policy(configs: Sequence[SharingConfig]) -> tuple[Policy, list[str]]:
    """With no --policy: the one that was found, if there is no doubt which. And what to say of that."""
    serving = [each for each in configs if each.policy and each.policy.resources]
    first = serving[0].policy if serving else None
    if first is None:
        return Policy(), []
    if any(each.policy != first for each in serving):
        return Policy(), ["there is no policy, since several configurations were found: choose with --policy"]
    return first, [f"the policy is the configuration in {first.source}: give another with --policy"]


def judge(
    survey: Survey, configs: Sequence[SharingConfig], policy: Policy, fleet: Fleet, names: ResourceNames
) -> list[Item]:
    advisor = Advisor(survey.documents, names)
    objects = (_judge(each, advisor, fleet.seen_from(each.namespace), names) for each in survey.documents)
    return [
        *filter(None, objects),
        *(judge_sharing(each, policy) for each in configs),
        *judge_hami(survey.settings, names),
        *survey.files,
    ]


def _judge(document: Document, advisor: Advisor, fleet: Fleet, names: ResourceNames) -> Item | None:
    """None for an object that has nothing to do with GPUs."""
    manifest = document.manifest
    gets: list[str] = []
    findings: list[str] = []
    try:
        findings += advisor.findings(document, fleet)
    except TranslationError as error:
        findings.append(Blocker(f"it will be refused: {error}"))
    for site in every_site(manifest):
        try:
            reading = preview(site, fleet, names)
        except TranslationError as error:
            findings.append(Blocker(f"its pods will be refused: {error}"))
            continue
        findings += reading.warnings
        for container, fraction in reading.fractions.items():
            gets.append(f"container {container}: {_in_words(fraction)}")
            findings += _new_limit(container, fraction)
        gets += (f"container {name}: its own claim" for name in advisor.claimers(document, site))
    if not (gets or findings):
        return None
    category = "quota" if manifest["kind"] in _QUOTAS else "workload"
    source = f"{document.file}:{document.line}" if document.file else ""
    return Item(
        category,
        manifest["kind"],
        document.namespace,
        document.name,
        source,
        distinct(gets),
        distinct(findings),
    )


def _new_limit(container: str, fraction: GpuFraction) -> Iterator[str]:
    if isinstance(fraction.amount, Slots) and fraction.mode is Mode.TIME_SLICING:
        yield (
            f"container {container} is limited to the memory of its slots, where the device plugin set no "
            "limit: check that it needs no more"
        )


def _in_words(fraction: GpuFraction) -> str:
    amount = fraction.amount
    if isinstance(amount, Slots) and amount.profile:
        return f"{counted(amount.count, 'MIG instance')} of {amount.profile}"
    if isinstance(amount, Slots):
        return f"{counted(amount.count, 'slot')} of {amount.resource}, {fraction.mode}"
    if fraction.mode is Mode.WHOLE:
        return counted(fraction.devices, "whole GPU")
    request, limit = (
        format_size(int(each)) if isinstance(amount, Size) else f"{float(each):g}"
        for each in (amount.request, amount.limit)
    )
    burst = f", up to {limit}," if limit != request else ""
    gpus = "a GPU" if fraction.devices == 1 else f"each of {fraction.devices} GPUs"
    return f"{request}{burst} of {gpus}, {fraction.mode}"
