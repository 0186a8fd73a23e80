"""Translation as one pure function: from an object and the cluster's GPUs to a new object and templates."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from controller.serving.json_patch import editable
from controller.translation import keys, operators, rewriting, volcano
from controller.translation.claims import near_misses
from controller.translation.claims.findings import claim_warnings
from controller.translation.claims.fleet import Fleet
from controller.translation.claims.spec import plan_claim
from controller.translation.claims.supply import slot_warnings, supply_for, why_not_apart
from controller.translation.model import (
    Blocker,
    GpuFraction,
    Slots,
    Supply,
    TranslationError,
    UnknownSizeError,
)
from controller.translation.pods import PodSpec, view_pod
from controller.translation.record import Record, RecordedClaim, read_record
from controller.translation.requests.annotations import Reading, read_fractions
from controller.translation.requests.resources import (
    Asked,
    ResourceNames,
    asked_again,
    asked_by,
    asks_for_resources,
    read_resources,
    translated_names,
    untranslated_hami,
)
from controller.translation.rewriting import Taint
from controller.translation.templates import Template
from controller.translation.workloads import JOB, Claims, Site, is_pod, kind_of, sites_of
from dra_driver.kube import Json
from dra_driver.sizes import MIB


@dataclass(frozen=True)
class Settings:
    taints: Sequence[Taint] = (Taint("nvidia.com/gpu"),)
    names: ResourceNames = field(default_factory=ResourceNames)


@dataclass(frozen=True)
class Translation:
    manifest: Json
    # Those that must exist for it.
    templates: tuple[Template, ...] = ()
    warnings: tuple[str, ...] = ()


class _Edit(Enum):
    NONE = auto()
    # Claims are added and all that the user wrote stays, so that applying it again changes nothing.
    ADD_CLAIMS = auto()
    # KAI's keys go too, or KAI would place the fraction a second time.
    POD = auto()
    # Like a pod, but with no record: the claims are now the user's own.
    NATIVE = auto()


@dataclass(frozen=True)
class _Source:
    """A site as it was read."""

    site: Site
    pod: PodSpec
    record: Record | None
    annotations: Mapping[str, str]
    resources: Asked
    names: ResourceNames
    first_container: str
    reading: Reading


@dataclass(frozen=True)
class _Plan:
    claims: tuple[RecordedClaim, ...]
    queued: bool
    templates: tuple[Template, ...] = ()
    warnings: tuple[str, ...] = ()


def translate(manifest: Json, fleet: Fleet, settings: Settings, old: Json | None = None) -> Translation:
    """What admission does. `old` is the stored object, on an update. Raises TranslationError."""
    manifest = editable(manifest)
    old_sites = {site.path: site for site in sites_of(old)} if old else {}
    metadata = manifest.get("metadata") or {}
    is_child = any(owner.get("controller") for owner in metadata.get("ownerReferences") or ())
    templates: list[Template] = []
    warnings: list[str] = []
    immutable = is_pod(manifest) or kind_of(manifest) is JOB
    for site in sites_of(manifest):
        warnings += [] if old else untranslated_hami(site.template, settings.names)
        if not _concerns_us(site, settings.names):
            continue
        edit = _edit_at_admission(manifest, site)
        before = old_sites.get(site.path) if edit is not _Edit.NONE else None
        if before and _predates_us(before, site, immutable=immutable):
            continue
        with _located(site):
            source = _read(site, settings.names, before, immutable=immutable)
            warnings += source.reading.warnings
            # Kueue charges a workload for its resource names already, and would charge for claims on top.
            keeps_names = edit is _Edit.ADD_CLAIMS and _has_names(source)
            if keeps_names and not source.record:
                edit = _Edit.NONE
            try:
                plan = _kept(source, before, fleet, immutable=immutable) if before else None
                plan = plan or _plan(source, fleet, is_child=is_child)
            except UnknownSizeError as error:
                # The GPUs may well arrive before the first pod does, and each pod is translated afresh.
                if edit is _Edit.POD or (edit is _Edit.ADD_CLAIMS and site.queued):
                    raise
                warnings.append(f"its pods will be refused for now: {error}")
                continue
        warnings += plan.warnings
        if keeps_names:
            # It loses any claims that its annotations once gave it.
            plan = replace(plan, claims=(), templates=())
        if edit is not _Edit.NONE:
            _rewrite(source, plan, edit, settings)
            templates += plan.templates
    return _translation(manifest, templates, warnings)


def translate_to_native(manifest: Json, fleet: Fleet, settings: Settings) -> Translation:
    """Rewrites every pod template that can hold claims, so that it needs no translation any more."""
    manifest = editable(manifest)
    sites = operators.every_site(manifest)
    templates: list[Template] = []
    warnings = near_misses.misplaced_in(sites)
    for site in sites:
        warnings += untranslated_hami(site.template, settings.names)
        if not _concerns_us(site, settings.names):
            continue
        if site.left_because:
            asked = [
                *keys.fraction_annotations(site.annotations),
                *translated_names(site.template, settings.names),
            ]
            warnings += [operators.left_for_the_controller(site, key) for key in asked[:1]]
            warnings += preview(site, fleet, settings.names).warnings
            continue
        with _located(site):
            source = _read(site, settings.names)
            plan = _plan(source, fleet, is_child=False)
        _rewrite(source, plan, _Edit.NATIVE, settings)
        templates += plan.templates
        warnings += [*source.reading.warnings, *plan.warnings]
        warnings += operators.tell_ray(
            manifest, site, source.resources.get(source.pod.containers[0].name, {})
        )
        if plan.claims:
            warnings += operators.after_rewriting(manifest, site, had_names=bool(source.resources))
    return _translation(manifest, templates, warnings)


def fractions_of(site: Site, names: ResourceNames) -> Mapping[str, GpuFraction]:
    """What each container asks for, before translation or after. Raises TranslationError."""
    return _read(site, names).reading.fractions if _concerns_us(site, names) else {}


def preview(site: Site, fleet: Fleet, names: ResourceNames) -> Reading:
    """What admission would make of the site's pods, as far as the fleet is known. Raises TranslationError."""
    if not _concerns_us(site, names):
        return Reading({})
    if operators.has_parameters(site):
        return Reading(
            {}, (f"{site.path} takes an amount from a parameter, so only its pods can be checked",)
        )
    with _located(site):
        source = _read(site, names)
        try:
            warnings = _plan(source, fleet, is_child=False).warnings
        except UnknownSizeError as error:
            warnings = (Blocker(f"its pods will be refused for now: {error}"),) if fleet.kinds else ()
    return replace(source.reading, warnings=source.reading.warnings + warnings)


def recorded_templates(site: Site) -> tuple[Template, ...]:
    """The templates that a translated site was given, worked out again. Raises TranslationError."""
    return (
        _plan(_read(site, ResourceNames()), Fleet(), is_child=True).templates if _is_annotated(site) else ()
    )


def _translation(manifest: Json, templates: Sequence[Template], warnings: Sequence[str]) -> Translation:
    distinct = {template.name: template for template in templates}
    return Translation(manifest, tuple(distinct.values()), tuple(dict.fromkeys(warnings)))


def _concerns_us(site: Site, names: ResourceNames) -> bool:
    return _is_annotated(site) or asks_for_resources(site.template, names)


def _has_names(source: _Source) -> bool:
    """Whether its fractions come from resource names that are still in its containers."""
    return bool(source.resources) and asks_for_resources(source.site.template, source.names)


def _is_annotated(site: Site) -> bool:
    return keys.RECORD in site.annotations or any(map(keys.is_fraction_key, site.annotations))


def _edit_at_admission(manifest: Json, site: Site) -> _Edit:
    if is_pod(manifest):
        return _Edit.POD
    claims = kind.claims if (kind := kind_of(manifest)) else Claims.NEVER
    wanted = claims is Claims.ALWAYS or (claims is Claims.WHEN_QUEUED and site.queued)
    return _Edit.ADD_CLAIMS if wanted and _is_annotated(site) else _Edit.NONE


def _predates_us(before: Site, site: Site, *, immutable: bool) -> bool:
    """An untranslated workload stays so, as long as it can: its pods are translated one by one."""
    unchanged = keys.fraction_annotations(before.annotations) == keys.fraction_annotations(site.annotations)
    return keys.RECORD not in before.annotations and (unchanged or immutable)


@contextmanager
def _located(site: Site) -> Iterator[None]:
    try:
        yield
    except TranslationError as error:
        raise type(error)(f"{site.path}: {error}" if site.path else str(error)) from None


def _read(
    site: Site, names: ResourceNames, before: Site | None = None, *, immutable: bool = False
) -> _Source:
    pod = view_pod(site.template)
    stored = read_record(before.annotations) if before else None
    # Applying a manifest again can drop the record.
    record = read_record(pod.metadata.annotations) or stored
    annotations = keys.fraction_annotations((record.annotations if record else {}) | pod.metadata.annotations)
    containers = [container.name for container in pod.spec.containers]
    first = record.first_container if record and record.first_container in containers else containers[0]
    reading = read_fractions(annotations, pod.spec, first)
    if stored and immutable:
        names, resources = ResourceNames().remembering(stored), asked_again(pod.spec, stored)
    else:
        resources = asked_by(pod.spec, names, record)
    if resources:
        if reading.fractions:
            container, amounts = next(iter(resources.items()))
            raise TranslationError(
                f"container {container:.64} has {min(amounts):.320} in its resources, and a pod cannot "
                "have both that and fractions: remove that or the fraction annotations"
            )
        read = read_resources(resources, pod.spec, pod.metadata.annotations, names.remembering(record))
        reading = Reading(read.fractions, reading.warnings + read.warnings)
    return _Source(site, pod.spec, record, annotations, resources, names, first, reading)


def _kept(source: _Source, before: Site, fleet: Fleet, *, immutable: bool) -> _Plan | None:
    """The stored object's claims, if they still serve. A GPU size that has joined since changes nothing."""
    if keys.RECORD not in before.annotations:
        return None
    old = _read(before, source.names, before, immutable=immutable)
    assert old.record is not None
    claims, fractions = old.record.claims, source.reading.fractions
    if old.reading.fractions != fractions:
        if immutable:
            raise TranslationError(
                "the fractions of a pod or a Job cannot change: delete it and create it again"
            )
        return None
    regrouped = rewriting.claim_users(source.pod, fractions) != [claim.containers for claim in claims]
    reselected = (old.pod.node_selector, old.pod.affinity) != (source.pod.node_selector, source.pod.affinity)
    if not immutable and (regrouped or (reselected and _is_stranded(source, claims, fleet))):
        return None
    return _Plan(claims, old.record.queued)


def _is_stranded(source: _Source, claims: Sequence[RecordedClaim], fleet: Fleet) -> bool:
    """Whether the pod can reach GPUs, but none of a size that its portion was planned for."""
    reachable = fleet.reachable_by(source.pod)
    for claim in claims:
        sizes = reachable.sizes[source.reading.fractions[claim.containers[0]].mode]
        if claim.sizes and sizes and set(sizes).isdisjoint(claim.sizes):
            return True
    return False


def _plan(source: _Source, fleet: Fleet, *, is_child: bool) -> _Plan:
    record, fractions = source.record, source.reading.fractions
    # Kueue has charged the parent for one size, and its children keep to that.
    charged = bool(record and record.queued and is_child)
    queued = charged or source.site.queued
    reachable = fleet.reachable_by(source.pod)
    taken = {claim.name for claim in source.pod.resource_claims} - _our_claim_names(source)

    claims, templates, warnings = [], [], []
    for containers in rewriting.claim_users(source.pod, fractions):
        fraction = fractions[containers[0]]
        supply = recorded = record.supply_for(containers[0]) if record else None
        if not (charged and supply):
            supply = supply_for(fraction, recorded, reachable, fleet, queued=queued)
        slots = (
            fraction.amount if isinstance(fraction.amount, Slots) and not fraction.amount.profile else None
        )
        if slots and slots.count > 1:
            supply, together = _slot_supply(source, containers[0], slots, fleet, queued=queued)
            warnings += together
        template = Template(plan_claim(fraction, supply, queued=queued))
        taken.add(name := rewriting.claim_name(containers[0], taken))
        claims.append(
            RecordedClaim(
                name=name,
                template=template.name,
                containers=containers,
                sizes_mib=tuple(size // MIB for size in supply.sizes),
                slots=supply.slots,
                slots_only=not supply.shares,
                avoids_slots=supply.avoids_slots,
                resource=slots.resource if slots else None,
                apart=supply.apart,
            )
        )
        templates.append(template)
        warnings += volcano.quota_warnings(source.site, containers[0], template.claim_spec)
        warnings += slot_warnings(containers[0], fraction, supply)
        warnings += claim_warnings(containers[0], fraction, template.claim_spec, reachable)
        if (fleet.nodes or fleet.declared) and (
            warning := near_misses.never_fits(containers[0], fraction, reachable, in_slots=bool(supply.slots))
        ):
            warnings.append(warning)
    if claims and source.pod.node_name:
        warnings.append(
            Blocker("nodeName bypasses the scheduler, which allocates the GPU: use a nodeSelector instead")
        )
    return _Plan(tuple(claims), queued, tuple(templates), tuple(warnings))


def _slot_supply(
    source: _Source, container: str, slots: Slots, fleet: Fleet, *, queued: bool
) -> tuple[Supply, list[str]]:
    """With a warning, if they cannot prefer distinct GPUs. A pod that got no preference keeps to that."""
    scheduler = "Volcano" if volcano.is_scheduled_by_volcano(source.site) else source.pod.scheduler_name
    if obstacle := why_not_apart(slots.count, fleet, queued=queued, scheduler=scheduler):
        return Supply(), [
            f"container {container}: its {slots.count} of {slots.resource} may all be on one GPU, because "
            f"{obstacle}: for distinct GPUs, use the annotation {keys.DEVICES}"
        ]
    earlier = (
        [claim.apart for claim in source.record.claims if container in claim.containers]
        if source.record
        else []
    )
    return Supply(apart=all(earlier)), []


def _our_claim_names(source: _Source) -> set[str]:
    return {claim.name for claim in source.record.claims} if source.record else set()


def _rewrite(source: _Source, plan: _Plan, edit: _Edit, settings: Settings) -> None:
    template = source.site.template
    rewriting.attach_claims(template, plan.claims, replacing=_our_claim_names(source))
    removed: dict[str, str] = {}
    if edit is _Edit.ADD_CLAIMS:
        removed |= source.record.annotations if source.record else {}
        resources = source.record.resources if source.record else {}
    else:
        resources = {container: dict(amounts) for container, amounts in source.resources.items()}
        rewriting.remove_resources(template, resources)
        removed |= sorted(source.annotations.items())
        # Not in a workload: the list is atomic, so an addition would show as drift.
        rewriting.tolerate(template, source.pod, settings.taints if plan.claims else ())
        if plan.claims:
            volcano.keep_out_of_backfill(source.site)

    record = Record(
        version=1,
        first_container=source.first_container,
        claims=plan.claims,
        queued=plan.queued,
        annotations=removed,
        resources=resources,
        renamed={
            name: usual
            for name, usual in source.names.remembering(source.record).renamed.items()
            if any(name in amounts for amounts in resources.values())
        },
    )
    if edit is _Edit.NATIVE:
        note = {keys.TRANSLATED_FROM: json.dumps(removed | ({"resources": resources} if resources else {}))}
    else:
        note = {keys.RECORD: record.text()} if plan.claims or removed or resources else {}
    gone = [keys.RECORD] if edit is _Edit.ADD_CLAIMS else [keys.RECORD, *removed]
    rewriting.edit_annotations(template, remove=gone, add=note)
