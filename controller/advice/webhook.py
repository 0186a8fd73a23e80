"""Gives the advice at admission. It only warns, so nothing waits for these webhooks."""

from collections.abc import Iterator, Sequence
from functools import partial

from controller.advice import bypasses, old_systems
from controller.advice.findings import advice_for, findings_for
from controller.advice.quotas import QUOTA_KINDS
from controller.advice.servers import MENTION
from controller.cluster.claim_specs import read_class
from controller.component import Part, Shared
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from controller.translation import keys
from controller.translation.claims.fleet import Fleet
from controller.translation.claims.near_misses import namespace_keys
from controller.translation.live import match_conditions
from controller.translation.live.label_selectors import parse_selector
from controller.translation.live.webhooks import resource_names
from controller.translation.model import TranslationError
from controller.translation.operators import OPERATOR_KINDS, every_site
from controller.translation.requests.gpu_names import is_gpu_name
from controller.translation.requests.resources import ResourceNames
from controller.translation.requests.values import is_zero
from controller.translation.translator import preview
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, NODES, Json, Kube
from dra_driver.watching import Watcher

_MOST_WARNINGS = 8
_TIMEOUT_SECONDS = 2
_FAILS_OPEN = {"failurePolicy": "Ignore", "timeoutSeconds": _TIMEOUT_SECONDS}


def _read_claim(kube: Kube, namespace: str, entry: Json) -> Json | None:
    if name := entry.get("resourceClaimName"):
        found = kube.find(CLAIMS.path(namespace, str(name)), timeout=_TIMEOUT_SECONDS)
    elif name := entry.get("resourceClaimTemplateName"):
        template = kube.find(CLAIM_TEMPLATES.path(namespace, str(name)), timeout=_TIMEOUT_SECONDS)
        found = template["spec"] if template else None
    else:
        return None
    return found.get("spec") if found else None


def _gpu_resources(node: Json) -> tuple[str, ...] | None:
    allocatable = (node.get("status") or {}).get("allocatable") or {}
    return (
        tuple(name for name, amount in allocatable.items() if is_gpu_name(name) and not is_zero(amount))
        or None
    )


def foreseen(manifest: Json, names: ResourceNames) -> Iterator[str]:
    """What translation will say to the operator that makes its pods, where nobody would read it."""
    for site in every_site(manifest):
        try:
            yield from preview(site, Fleet(), names).warnings if keys.RECORD not in site.annotations else ()
        except TranslationError as error:
            yield f"its pods will be refused: {error}"


def server_advice(shared: Shared) -> Part:
    nodes = Watcher(shared.kube, NODES.path(), _gpu_resources)

    def parameters_of(name: str) -> Sequence[object]:
        stored = shared.policy.watcher.get(name)
        ours = read_class({"spec": stored.spec}) if stored else None
        return ours.parameters if ours else ()

    def on_shares(review: Review) -> Verdict:
        read_claim = partial(_read_claim, shared.kube, review.namespace)
        return Verdict(warnings=advice_for(review.object, read_claim, parameters_of)[:_MOST_WARNINGS])

    def on_moving_in(review: Review) -> Verdict:
        names, read_claim = resource_names(shared), partial(_read_claim, shared.kube, review.namespace)
        offered = {name for each in nodes.snapshot().values() for name in each}
        found = findings_for(review.object, names, read_claim, parameters_of, offered)
        return Verdict(warnings=[*foreseen(review.object, names), *found][:_MOST_WARNINGS])

    def on_namespaces(review: Review) -> Verdict:
        return Verdict(warnings=list(namespace_keys(review.object))[:_MOST_WARNINGS])

    rules = [*match_conditions.SLIP_RULES, *match_conditions.rules_for([*OPERATOR_KINDS, *QUOTA_KINDS])]
    scope = {"namespaceSelector": parse_selector(shared.settings.translate_namespaces)}
    shares = Webhook(
        name="server-advice",
        kind=Kind.VALIDATING,
        rules=match_conditions.SLIP_RULES,
        conditions=match_conditions.mention_conditions(f"{MENTION}|{bypasses.HINT_PATTERN}").copy,
        handler=on_shares,
        overrides=_FAILS_OPEN,
    )
    moving_in = Webhook(
        name="moving-in",
        kind=Kind.VALIDATING,
        rules=rules,
        conditions=lambda: match_conditions.moving_in_conditions(
            f"{old_systems.HINT_PATTERN}|{bypasses.UNCLAIMED_PATTERN}", resource_names(shared).triggers
        ),
        handler=on_moving_in,
        overrides=scope | _FAILS_OPEN,
    )
    namespaces = Webhook(
        name="namespace-slips",
        kind=Kind.VALIDATING,
        rules=[Rule("", ["namespaces"], ("CREATE", "UPDATE"))],
        conditions=match_conditions.namespace_conditions().copy,
        handler=on_namespaces,
        overrides=_FAILS_OPEN,
    )
    return Part([shares, moving_in, namespaces], [nodes])
