"""Has translated pods prefer nodes and GPUs that already hold fractions, or else ones that hold none.

The scheduler does not score a node by its free memory, and takes any GPU that fits. So a pod states two
preferences: a pod affinity for its node, and an order of subrequests for its GPU. Neither rules anything
out, and neither names a node or a GPU, so templates stay shared and a burst of pods cannot outrun a cache.
Schedulers after 1.34 also score a node by how early a subrequest it meets, so that order steers nodes too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from controller.serving.json_patch import editable
from controller.translation import keys
from controller.translation.claims.spec import MOST_BANDS
from controller.translation.pods import check_placeable
from controller.translation.record import read_record
from controller.translation.templates import Template
from controller.translation.translator import Translation
from controller.translation.workloads import Site, is_pod, metadata_map, sites_of
from dra_driver.claim_specs import all_options, options_of
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, DRIVER, IDLE, Mode, shorten

# On a pod: the DeviceClass of its first fraction.
LABEL = f"{DRIVER}/device-class"
# A search that fails tries the GPUs in every order, and a second subrequest doubles the cost of each try.
MOST_RANKED_GPUS = 4

_LONGEST_LABEL = 63
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_MODE = f'device.attributes["{DRIVER}"].computeMode'
# Every GPU meets exactly one, so the scheduler has the same choices as before, and meets each only once.
_STATES = {"in-use": f'{_MODE} != "{IDLE}"', "idle": f'{_MODE} == "{IDLE}"'}


class Placement(StrEnum):
    PACK = "pack"
    SPREAD = "spread"
    NONE = "none"


_AFFINITY = {Placement.PACK: "podAffinity", Placement.SPREAD: "podAntiAffinity"}
_ORDER = {Placement.PACK: ("in-use", "idle"), Placement.SPREAD: ("idle", "in-use")}


@dataclass(frozen=True)
class Packing:
    placement: Placement = Placement.NONE
    # Choose the node only, for a cluster in which something cannot read `firstAvailable`.
    plain_claims: bool = False
    # Whether the pod may look at the pods of other namespaces, which a ResourceQuota can forbid.
    across_namespaces: bool = True


def place_at_admission(translation: Translation, packing: Packing, old: Json | None = None) -> Translation:
    """Only pods are placed. A workload's template stays plain, for Kueue to read and GitOps to compare."""
    if not is_pod(translation.manifest):
        return translation
    if old is None:
        return place(translation, packing)
    # A pod's spec is immutable, so it keeps what it got, whatever the setting is now.
    manifest = editable(translation.manifest)
    for kind in _AFFINITY.values():
        if ours := list(filter(_is_ours, _preferred(old["spec"], kind))):
            _set_ours(manifest["spec"], kind, ours)
    return replace(translation, manifest=manifest)


def place(translation: Translation, packing: Packing) -> Translation:
    """Adds the preferences to each pod, or pod template, that uses the translation's templates.

    Raises TranslationError.
    """
    manifest = editable(translation.manifest)
    plain = {template.name: template for template in translation.templates}
    needed: dict[str, Template] = {}
    for site in sites_of(manifest) if plain else ():
        listed = _listed(site.template, "spec", "resourceClaims")
        claims = [each for each in listed if str(_within(each, "resourceClaimTemplateName")) in plain]
        if not claims:
            continue
        check_placeable(site.template)
        templates = [plain[each["resourceClaimTemplateName"]] for each in claims]
        _prefer_nodes(site.template, next(all_options(templates[0].claim_spec))["deviceClassName"], packing)
        if not packing.plain_claims and _may_rank(site, templates):
            templates = [ranked(template, packing.placement) for template in templates]
            _refer_to(site, claims, templates)
        needed |= {template.name: template for template in templates}
    return replace(translation, manifest=manifest, templates=tuple(needed.values()))


def ranked(template: Template, placement: Placement) -> Template:
    """The same claim with its GPUs put in order of preference, or `template` itself if it cannot be."""
    if placement is Placement.NONE or not _is_rankable(template.claim_spec):
        return template
    devices = template.claim_spec["devices"]
    requests = [
        {"name": request["name"], "firstAvailable": list(_in_order(request, _ORDER[placement]))}
        for request in devices["requests"]
    ]
    return Template(template.claim_spec | {"devices": devices | {"requests": requests}})


def _in_order(request: Json, states: Sequence[str]) -> Iterator[Json]:
    """By state before size, so that a larger GPU that is in use comes before a smaller one that is idle."""
    for state in states:
        for option in options_of(request):
            yield option | {
                "name": f"{option['name']}-{state}" if "name" in option else state,
                "selectors": [*option.get("selectors", ()), {"cel": {"expression": _STATES[state]}}],
            }


def _is_rankable(claim_spec: Json) -> bool:
    devices = claim_spec["devices"]
    scoped = [*devices.get("constraints", ()), *devices.get("config", ())]
    return (
        all(len(each.get("firstAvailable", ())) * len(_STATES) <= MOST_BANDS for each in devices["requests"])
        # Several devices for one request may need GPUs of both kinds.
        and all(option.get("count") == 1 for option in all_options(claim_spec))
        and all(option["deviceClassName"] != CLASS_OF_MODE[Mode.WHOLE] for option in all_options(claim_spec))
        # Subrequests are about to be renamed.
        and not any("/" in name for each in scoped for name in each.get("requests", ()))
    )


def _may_rank(site: Site, templates: Sequence[Template]) -> bool:
    """Kueue refuses `firstAvailable`, and Volcano's quota skips it. Other schedulers may do either."""
    record = read_record(site.annotations)
    holders = [site.template, *site.holders.values()]
    marks = (
        key for each in holders for field in ("labels", "annotations") for key in metadata_map(each, field)
    )
    return (
        (site.template["spec"].get("schedulerName") or "default-scheduler") == "default-scheduler"
        and not (record and record.queued)
        and not any(str(key).partition("/")[0].endswith(("kueue.x-k8s.io", "volcano.sh")) for key in marks)
        and sum(len(each.claim_spec["devices"]["requests"]) for each in templates) <= MOST_RANKED_GPUS
    )


def _refer_to(site: Site, claims: Sequence[Json], templates: Sequence[Template]) -> None:
    names = {claim["name"]: template.name for claim, template in zip(claims, templates, strict=True)}
    for claim in claims:
        claim["resourceClaimTemplateName"] = names[claim["name"]]
    if record := read_record(site.annotations):
        recorded = (
            each.model_copy(update={"template": names.get(each.name, each.template)})
            for each in record.claims
        )
        text = record.model_copy(update={"claims": tuple(recorded)}).text()
        site.template["metadata"]["annotations"][keys.RECORD] = text


def _prefer_nodes(pod: Json, device_class: str, packing: Packing) -> None:
    spec = pod["spec"]
    # A copy of a pod, or one that is admitted a second time, has been here before.
    for kind in _AFFINITY.values():
        _set_ours(spec, kind, [])
    if LABEL in metadata_map(pod, "labels"):
        del pod["metadata"]["labels"][LABEL]
    if packing.placement is Placement.NONE or _has_own_preference(spec):
        return

    value = shorten(device_class, _LONGEST_LABEL)
    pod["metadata"] = (pod.get("metadata") or {}) | {"labels": {**metadata_map(pod, "labels"), LABEL: value}}
    neighbours: list[Json] = [{"key": LABEL, "operator": "Exists"}]
    if packing.placement is Placement.PACK:
        # These count twice, because only their GPUs can be shared.
        neighbours.append({"key": LABEL, "operator": "In", "values": [value]})
    scope: Json = {"topologyKey": "kubernetes.io/hostname"}
    scope |= {"namespaceSelector": {}} if packing.across_namespaces else {}
    terms = [
        {"weight": 1, "podAffinityTerm": {"labelSelector": {"matchExpressions": [each]}, **scope}}
        for each in neighbours
    ]
    _set_ours(spec, _AFFINITY[packing.placement], terms)


def _has_own_preference(spec: Json) -> bool:
    """Ours counts every fraction on a node, and would outweigh it."""
    spreads = spec.get("topologySpreadConstraints") or ()
    return any(_preferred(spec, kind) for kind in _AFFINITY.values()) or any(
        _within(each, "whenUnsatisfiable") == "ScheduleAnyway" for each in spreads
    )


def _set_ours(spec: Json, kind: str, ours: Sequence[Json]) -> None:
    before = _preferred(spec, kind)
    after = [*(term for term in before if not _is_ours(term)), *ours]
    if after == before:
        return
    affinity = dict(spec.get("affinity") or {})
    others = {
        field: value for field, value in (affinity.pop(kind, None) or {}).items() if field != _PREFERRED
    }
    if of_kind := others | ({_PREFERRED: after} if after else {}):
        affinity[kind] = of_kind
    spec["affinity"] = affinity
    if not affinity:
        del spec["affinity"]


def _preferred(spec: Json, kind: str) -> list[Json]:
    return _listed(spec, "affinity", kind, _PREFERRED)


def _is_ours(term: Json) -> bool:
    expressions = _listed(term, "podAffinityTerm", "labelSelector", "matchExpressions")
    return [_within(each, "key") for each in expressions] == [LABEL]


def _listed(value: object, *path: str) -> list[Json]:
    found = _within(value, *path)
    return found if isinstance(found, list) else []


def _within(value: object, *path: str) -> object:
    """A file's pod template has not been checked by an API server."""
    for step in path:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value
