"""Finds each model server's request and limit, in its annotations or its claim, and passes on the advice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from controller.advice.servers import MENTION, Allowance, advise, read_sizing
from controller.cluster.claim_specs import Devices, read_class
from controller.component import Part, Shared
from controller.serving.review import Kind, Review, Verdict, Webhook
from controller.translation import keys
from controller.translation.live import match_conditions
from controller.translation.model import Portion, Size
from controller.translation.pods import view_pod
from controller.translation.record import read_record
from controller.translation.requests.annotations import read_fractions
from controller.translation.workloads import Site, sites_of
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import combine, parse_config
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, Json, Kube
from dra_driver.names import MEMORY, Mode
from dra_driver.sizes import parse_quantity

_MOST_SERVERS = 8
_TIMEOUT_SECONDS = 2

# From an entry of a pod's resourceClaims to that claim's spec, if it can be read.
ClaimReader = Callable[[Json], Json | None]
# From a class's name to its parameters for this driver. Empty for another driver's class.
ClassReader = Callable[[str], Sequence[object]]


def advice_for(manifest: Json, read_claim: ClaimReader, parameters_of: ClassReader) -> list[str]:
    servers = [
        (site, container, sizing)
        for site in sites_of(manifest)
        for container in _listed(site.template.get("spec"), "containers")
        if (sizing := read_sizing(str(container.get("image")), _words(container), _env(container)))
    ]
    warnings = []
    for site, container, sizing in servers[:_MOST_SERVERS]:
        # What is malformed gets its refusal from translation or validation.
        with suppress(GpufracError, ValidationError, ValueError):
            name = str(container.get("name"))
            allowance = _annotated(site, name) or next(
                _claimed(site, container, read_claim, parameters_of), None
            )
            if allowance and (warning := advise(name, sizing, allowance)):
                warnings.append(warning)
    return list(dict.fromkeys(warnings))


def _listed(holder: object, field: str) -> list[Json]:
    found = holder.get(field) if isinstance(holder, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _words(container: Json) -> list[str]:
    lists = (container.get("command"), container.get("args"))
    return [str(word) for words in lists if isinstance(words, list) for word in words]


def _env(container: Json) -> Mapping[str, str]:
    return {
        str(each["name"]): str(each.get("value", ""))
        for each in _listed(container, "env")
        if each.get("name")
    }


def _annotated(site: Site, container: str) -> Allowance | None:
    pod = view_pod(site.template)
    record = read_record(pod.metadata.annotations)
    annotations = keys.fraction_annotations((record.annotations if record else {}) | pod.metadata.annotations)
    reading = read_fractions(annotations, pod.spec, record.first_container if record else None)
    fraction = reading.fractions.get(container)
    if fraction and isinstance(fraction.amount, Size | Portion):
        return Allowance(fraction.amount.request, fraction.amount.limit)
    return None


def _claimed(
    site: Site, container: Json, read_claim: ClaimReader, parameters_of: ClassReader
) -> Iterator[Allowance]:
    entries = {str(each.get("name")): each for each in _listed(site.template["spec"], "resourceClaims")}
    for use in _listed(container.get("resources"), "claims"):
        devices = Devices.of(read_claim(entries.get(str(use.get("name")), {})) or {})
        for ask in devices.asks():
            of_class = parameters_of(ask.device_class_name)
            mine = use.get("request") in (None, ask.name.partition("/")[0])
            if not (mine and of_class and MEMORY in ask.capacity.requests):
                continue
            config = combine(map(parse_config, of_class), map(parse_config, devices.parameters_for(ask)))
            request = parse_quantity(str(ask.capacity.requests[MEMORY]))
            # A portionLimit is a size only once the GPU is known.
            by_portion = config.from_claim.portion_limit or config.from_class.portion_limit
            if request > 0 and config.mode is not Mode.WHOLE and not by_portion:
                yield Allowance(request, max(request, config.limit_on(0) or 0))


def _read_claim(kube: Kube, namespace: str, entry: Json) -> Json | None:
    if name := entry.get("resourceClaimName"):
        found = kube.find(CLAIMS.path(namespace, str(name)), timeout=_TIMEOUT_SECONDS)
    elif name := entry.get("resourceClaimTemplateName"):
        template = kube.find(CLAIM_TEMPLATES.path(namespace, str(name)), timeout=_TIMEOUT_SECONDS)
        found = template["spec"] if template else None
    else:
        return None
    return found.get("spec") if found else None


def server_advice(shared: Shared) -> Part:
    def parameters_of(name: str) -> Sequence[object]:
        stored = shared.policy.watcher.get(name)
        ours = read_class({"spec": stored.spec}) if stored else None
        return ours.parameters if ours else ()

    def review(review: Review) -> Verdict:
        read_claim = partial(_read_claim, shared.kube, review.namespace)
        return Verdict(warnings=advice_for(review.object, read_claim, parameters_of))

    webhook = Webhook(
        name="server-advice",
        kind=Kind.VALIDATING,
        rules=match_conditions.SLIP_RULES,
        conditions=match_conditions.mention_conditions(MENTION).copy,
        handler=review,
        # It only warns, so nothing waits for it.
        overrides={"failurePolicy": "Ignore", "timeoutSeconds": _TIMEOUT_SECONDS},
    )
    return Part([webhook])
