"""Has translated pods prefer nodes and GPUs that already hold fractions, or else ones that hold none.

The scheduler does not score a node by its free memory, and takes any GPU that fits. So a pod states
preferences: a pod affinity and a node affinity for its node, and an order of subrequests for its GPU. None
rules anything out. Only the node affinity names anything, so templates stay shared.
Schedulers after 1.34 also score a node by how early a subrequest it meets, so that order steers nodes too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from controller.serving.json_patch import editable
from controller.translation import keys
from controller.translation.claims.spec import MOST_BANDS
from controller.translation.node_choice import Preference
from controller.translation.pods import check_placeable
from controller.translation.record import read_record
from controller.translation.templates import Template
from controller.translation.translator import Translation
from controller.translation.workloads import Site, is_pod, metadata_map, sites_of
from dra_driver import mig
from dra_driver.claim_specs import all_options, memory_of, options_of, selectors_of
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, DRIVER, IDLE, SPARE_ATTRIBUTE, Mode, shorten
from dra_driver.sizes import MIB

LABEL = f"{DRIVER}/device-class"
"""Written by the controller on a pod, as a label: the class of its first fraction. Later pods find it by
this.
"""
# A search that fails tries the GPUs in every order, and a second subrequest doubles the cost of each try.
MOST_RANKED_GPUS = 4
HOSTNAME = "kubernetes.io/hostname"

_LONGEST_LABEL = 63
_NEVER_SHARED = (CLASS_OF_MODE[Mode.WHOLE], mig.DEVICE_CLASS)
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_MODE = f'device.attributes["{DRIVER}"].computeMode'
# Every GPU meets exactly one, so the scheduler has the same choices as before, and meets each only once.
_STATES = {"in-use": f'{_MODE} != "{IDLE}"', "idle": f'{_MODE} == "{IDLE}"'}
_SPARE = f'device.attributes["{DRIVER}"].{SPARE_ATTRIBUTE}'


class Placement(StrEnum):
    PACK = "pack"
    SPREAD = "spread"
    NONE = "none"
    # Packs as far as the nodes' CPU and RAM allow. It needs the controller's view of the cluster.
    AUTO = "auto"


_TOWARDS, _AWAY, _NODES = _AFFINITIES = "podAffinity", "podAntiAffinity", "nodeAffinity"
_ORDER = dict.fromkeys(Placement, ("in-use", "idle")) | {Placement.SPREAD: ("idle", "in-use")}
# No node has this label, so it only shows whose term it is in.
_MARK = {"key": LABEL, "operator": "DoesNotExist"}


@dataclass(frozen=True)
class Packing:
    placement: Placement = Placement.NONE
    # Choose the node only, for a cluster in which something cannot read `firstAvailable`.
    plain_claims: bool = False
    # Whether the pod may look at the pods of other namespaces, which a ResourceQuota can forbid.
    across_namespaces: bool = True
    # Whether a container is above its request somewhere, which alone makes more subrequests worthwhile.
    around_borrowers: bool = False
    # Whether filling nodes would strand their GPUs, which is why AUTO then adds no pod affinity.
    cpu_is_short: bool = False


def place_at_admission(translation: Translation, packing: Packing, old: Json | None = None) -> Translation:
    """Only pods are placed. A workload's template stays plain, for Kueue to read and GitOps to compare."""
    if not is_pod(translation.manifest):
        return translation
    if old is None:
        return place(translation, packing)
    # A pod's spec is immutable, so it keeps what it got, whatever the setting is now.
    manifest = editable(translation.manifest)
    for kind in _AFFINITIES:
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
        _forget_preferences(site.template)
        prefer_nodes(site.template, next(all_options(templates[0].claim_spec))["deviceClassName"], packing)
        if not packing.plain_claims and _may_rank(site, templates):
            templates = [
                ranked(template, packing.placement, packing.around_borrowers) for template in templates
            ]
            _refer_to(site, claims, templates)
        needed |= {template.name: template for template in templates}
    return replace(translation, manifest=manifest, templates=tuple(needed.values()))


def prefer_nodes(pod: Json, device_class: str, packing: Packing) -> None:
    """Adds the label and the pod affinity, unless it has a preference of its own."""
    spec, placement = pod["spec"], packing.placement
    is_off = placement is Placement.NONE or (placement is Placement.AUTO and packing.cpu_is_short)
    if is_off or _has_own_preference(spec):
        return

    value = shorten(device_class, _LONGEST_LABEL)
    pod["metadata"] = (pod.get("metadata") or {}) | {"labels": {**metadata_map(pod, "labels"), LABEL: value}}
    neighbours: list[Json] = [{"key": LABEL, "operator": "Exists"}]
    if placement is not Placement.SPREAD:
        # These count twice, because only their GPUs can be shared.
        neighbours.append({"key": LABEL, "operator": "In", "values": [value]})
    scope: Json = {"topologyKey": HOSTNAME}
    scope |= {"namespaceSelector": {}} if packing.across_namespaces else {}
    terms = [
        {"weight": 1, "podAffinityTerm": {"labelSelector": {"matchExpressions": [each]}, **scope}}
        for each in neighbours
    ]
    _set_ours(spec, _AWAY if placement is Placement.SPREAD else _TOWARDS, terms)


def is_placed(pod: Json) -> bool:
    """Whether it has the pod affinity already, as from `gpufrac translate --placement`."""
    return LABEL in metadata_map(pod, "labels")


def may_name_nodes(pod: Json) -> bool:
    """Kueue takes the pods of a group for different roles if their affinities differ."""
    spec = pod["spec"]
    return not (
        spec.get("nodeName")
        or _has_own_preference(spec)
        or not all(map(_is_ours, _preferred(spec, _NODES)))
        or _is_marked_by([pod], "kueue.x-k8s.io")
    )


def naming_nodes(pod: Json, preferences: Sequence[Preference]) -> Json:
    """A copy with these as its preferred node affinity. It shares the rest with `pod`."""
    terms = [
        {
            "weight": each.weight,
            "preference": {
                "matchExpressions": [
                    dict(_MARK),
                    {
                        "key": HOSTNAME,
                        "operator": "NotIn" if each.avoid else "In",
                        "values": [*each.hostnames],
                    },
                ]
            },
        }
        for each in preferences
    ]
    _set_ours(spec := dict(pod["spec"]), _NODES, terms)
    return pod | {"spec": spec}


def mode_of_class(name: str) -> Mode | None:
    """Of a standard class, or of a tier's."""
    return next(
        (mode for mode, standard in CLASS_OF_MODE.items() if f"{name}-".startswith(f"{standard}-")), None
    )


def may_rank_own(pod: Json, template: Template) -> bool:
    """For one of the hand-written claims of `pod`. Its others are taken to be as large."""
    selectors = (each for option in all_options(template.claim_spec) for each in selectors_of(option))
    return (
        keys.RECORD not in metadata_map(pod, "annotations")
        and not any("computeMode" in each or SPARE_ATTRIBUTE in each for each in selectors)
        and _may_rank(Site("", pod, {}), [template] * len(pod["spec"]["resourceClaims"]))
    )


def ranked(template: Template, placement: Placement, around_borrowers: bool = False) -> Template:
    """The same claim with its GPUs put in order of preference, or `template` itself if it cannot be."""
    if placement is Placement.NONE or not _is_rankable(template.claim_spec):
        return template
    devices = template.claim_spec["devices"]
    requests = [
        {"name": request["name"], "firstAvailable": list(_in_order(request, placement, around_borrowers))}
        for request in devices["requests"]
    ]
    return Template(template.claim_spec | {"devices": devices | {"requests": requests}})


def every_ranking(template: Template) -> Iterator[Template]:
    """What a pod may have been given for `template`, under any setting."""
    return (ranked(template, each, around) for around in (False, True) for each in Placement)


def _in_order(request: Json, placement: Placement, around_borrowers: bool) -> Iterator[Json]:
    """By state before size, so that a larger GPU that is in use comes before a smaller one that is idle."""
    options = options_of(request)
    states = [
        _states_by_harm(placement, option, MOST_BANDS // len(options))
        if around_borrowers
        else {state: _STATES[state] for state in _ORDER[placement]}
        for option in options
    ]
    for state in states[0]:
        for option, tests in zip(options, states, strict=True):
            yield option | {
                "name": f"{option['name']}-{state}" if "name" in option else state,
                "selectors": [*option.get("selectors", ()), {"cel": {"expression": tests[state]}}],
            }


def _states_by_harm(placement: Placement, option: Json, most: int) -> dict[str, str]:
    """An idle GPU comes even before a borrower's spare memory, whose figure lags behind a burst of pods."""
    borrowed, wanted = f"has({_SPARE})", (memory_of(option) or 0) // MIB
    states = {state: f"{_STATES[state]} && !{borrowed}" for state in _ORDER[placement]} | {
        "spare": f"{borrowed} && {_SPARE} >= {wanted}",
        "borrowed": f"{borrowed} && {_SPARE} < {wanted}",
    }
    return states if len(states) <= most else {"unborrowed": f"!{borrowed}", "borrowed": borrowed}


def _is_rankable(claim_spec: Json) -> bool:
    devices = claim_spec["devices"]
    scoped = [*devices.get("constraints", ()), *devices.get("config", ())]
    return (
        all(len(each.get("firstAvailable", ())) * len(_STATES) <= MOST_BANDS for each in devices["requests"])
        # Several devices for one request may need GPUs of both kinds.
        and all(option.get("count") == 1 for option in all_options(claim_spec))
        and all(option["deviceClassName"] not in _NEVER_SHARED for option in all_options(claim_spec))
        # A subrequest cannot have it.
        and not any(option.get("adminAccess") for option in all_options(claim_spec))
        # Subrequests are about to be renamed.
        and not any("/" in name for each in scoped for name in each.get("requests", ()))
    )


def _may_rank(site: Site, templates: Sequence[Template]) -> bool:
    """Kueue refuses `firstAvailable`, and Volcano's quota skips it. Other schedulers may do either."""
    record = read_record(site.annotations)
    return (
        (site.template["spec"].get("schedulerName") or "default-scheduler") == "default-scheduler"
        and not (record and record.queued)
        and not _is_marked_by([site.template, *site.holders.values()], "kueue.x-k8s.io", "volcano.sh")
        and sum(len(each.claim_spec["devices"]["requests"]) for each in templates) <= MOST_RANKED_GPUS
    )


def _is_marked_by(holders: Sequence[Json], *domains: str) -> bool:
    marks = (
        key for each in holders for field in ("labels", "annotations") for key in metadata_map(each, field)
    )
    return any(str(key).partition("/")[0].endswith(domains) for key in marks)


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


def _forget_preferences(pod: Json) -> None:
    """A copy of a pod, or one that is admitted a second time, has been here before."""
    for kind in _AFFINITIES:
        _set_ours(pod["spec"], kind, [])
    if is_placed(pod):
        del pod["metadata"]["labels"][LABEL]


def _has_own_preference(spec: Json) -> bool:
    """Ours counts every fraction on a node, and would outweigh it."""
    spreads = spec.get("topologySpreadConstraints") or ()
    terms = [*_preferred(spec, _TOWARDS), *_preferred(spec, _AWAY)]
    return not all(map(_is_ours, terms)) or any(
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
    is_marked = _MARK in _listed(term, "preference", "matchExpressions")
    return is_marked or [_within(each, "key") for each in expressions] == [LABEL]


def _listed(value: object, *path: str) -> list[Json]:
    found = _within(value, *path)
    return found if isinstance(found, list) else []


def _within(value: object, *path: str) -> object:
    """A file's pod template has not been checked by an API server."""
    for step in path:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value
