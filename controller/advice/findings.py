"""All that is said of one object, beside what translation says. Admission and the command line both ask."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from controller.advice.bypasses import ways_around
from controller.advice.containers import ClaimReader, ClassReader, SeenPod, env_of, name_of, words_of
from controller.advice.old_systems import lost_expectations, untranslated_names
from controller.advice.quotas import quota_warnings
from controller.advice.servers import Allowance, advise, advise_on_slots, read_sizing
from controller.translation.claims.near_misses import misplaced_in, namespace_keys
from controller.translation.model import Slots
from controller.translation.operators import every_site
from controller.translation.requests.resources import ResourceNames
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import combine, parse_config
from dra_driver.kube import Json
from dra_driver.names import MEMORY, Mode
from dra_driver.sizes import parse_quantity

_MOST_SERVERS = 8


def advice_for(manifest: Json, read_claim: ClaimReader, parameters_of: ClassReader) -> list[str]:
    """What holds for a pod with a claim or an annotation, whether or not its namespace is translated."""
    pods = [SeenPod(site, ResourceNames(), read_claim, parameters_of) for site in every_site(manifest)]
    return list(dict.fromkeys(_about_shares(pods)))


def findings_for(
    manifest: Json,
    names: ResourceNames,
    read_claim: ClaimReader,
    parameters_of: ClassReader,
    offered: Collection[str] = (),
) -> list[str]:
    """That and the rest, where translation applies. `offered` are the resources that some node has."""
    if manifest.get("kind") == "Namespace":
        return list(namespace_keys(manifest))
    sites = every_site(manifest)
    pods = [SeenPod(site, names, read_claim, parameters_of) for site in sites]
    found = [*misplaced_in(sites), *quota_warnings(manifest, names)]
    for pod in pods:
        found += [*untranslated_names(pod, offered), *lost_expectations(pod)]
    return list(dict.fromkeys([*found, *_about_shares(pods)]))


def _about_shares(pods: list[SeenPod]) -> Iterator[str]:
    servers = [
        (pod, container, sizing)
        for pod in pods
        for container in pod.containers
        if (sizing := read_sizing(str(container.get("image")), words_of(container), env_of(container)))
    ]
    for pod, container, sizing in servers[:_MOST_SERVERS]:
        name, warning = name_of(container), None
        if (fraction := pod.fractions.get(name)) is None:
            # What is malformed gets its refusal from validation.
            with suppress(GpufracError, ValueError):
                allowance = next(_claimed(pod, container), None)
                warning = advise(name, sizing, allowance) if allowance else None
        elif isinstance(amount := fraction.amount, Slots):
            warning = None if amount.profile else advise_on_slots(name, sizing)
        elif fraction.mode is not Mode.WHOLE:
            warning = advise(name, sizing, Allowance(amount.request, amount.limit))
        yield from filter(None, [warning])
    for pod in pods:
        yield from ways_around(pod)


def _claimed(pod: SeenPod, container: Json) -> Iterator[Allowance]:
    for devices, ask in pod.claimed(container):
        if MEMORY not in ask.capacity.requests:
            continue
        of_class = pod.parameters_of(ask.device_class_name)
        config = combine(map(parse_config, of_class), map(parse_config, devices.parameters_for(ask)))
        request = parse_quantity(str(ask.capacity.requests[MEMORY]))
        # A portionLimit is a size only once the GPU is known.
        by_portion = config.from_claim.portion_limit or config.from_class.portion_limit
        if request > 0 and config.mode is not Mode.WHOLE and not by_portion:
            yield Allowance(request, max(request, config.limit_on(0) or 0))
