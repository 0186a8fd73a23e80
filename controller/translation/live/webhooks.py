"""Translation as a part of the controller: its webhooks, and the upkeep of the templates that they make."""

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from controller.cluster.match_conditions import LiveClasses
from controller.component import Chore, Part, Shared
from controller.serving.json_patch import patch_between
from controller.serving.review import Kind, Review, Verdict, Webhook
from controller.translation.claims.fleet import Fleet, parse_declared_size
from controller.translation.claims.near_misses import misplaced_in, nominal_sizes
from controller.translation.live import match_conditions
from controller.translation.live.cache import Replicas
from controller.translation.live.gpu_nodes import LiveFleet
from controller.translation.live.label_selectors import parse_selector
from controller.translation.live.node_rooms import NodeRooms
from controller.translation.live.other_pods import steering_webhook
from controller.translation.live.own_claims import OwnClaims
from controller.translation.live.placement import NodeNamer, Placer
from controller.translation.live.template_gc import TICK_SECONDS, Collector
from controller.translation.live.template_store import TemplateStore
from controller.translation.packing import Packing, Placement
from controller.translation.requests.resources import ResourceNames
from controller.translation.rewriting import parse_taints
from controller.translation.translator import Settings, translate
from controller.translation.workloads import is_pod, sites_of
from dra_driver.tracing import tracer

log = logging.getLogger(__name__)

_MOST_WARNINGS = 8


class TranslationWebhook:
    def __init__(
        self, fleet: LiveFleet, store: TemplateStore, placer: Placer, settings: Callable[[], Settings]
    ) -> None:
        self._fleet = fleet
        self._store = store
        self._placer = placer
        self._settings = settings
        self._replicas = Replicas(Fleet(), Settings())

    def review(self, review: Review) -> Verdict:
        metadata = review.object.get("metadata") or {}
        attributes = {
            "k8s.namespace.name": review.namespace,
            "gpufrac.object.kind": review.kind.kind,
            "gpufrac.object.name": metadata.get("name") or metadata.get("generateName") or "",
        }
        with tracer.start_as_current_span("translate", attributes=attributes):
            fleet, settings = self._fleet.current(), self._settings()
            return self._as_replica(review, fleet, settings) or self._in_full(review, fleet, settings)

    def _as_replica(self, review: Review, fleet: Fleet, settings: Settings) -> Verdict | None:
        """For a new pod whose templates exist."""
        if review.old_object or not is_pod(review.object):
            return None
        replicas, namespace = self._replicas, review.namespace
        if replicas.fleet is not fleet or replicas.settings != settings:
            replicas = self._replicas = Replicas(fleet, settings)
        answer = replicas.answer(review.object, namespace, self._placer.packing_in(namespace))
        if (
            answer
            and answer.placed
            and all(self._store.is_in_use(namespace, name) for name in answer.template_names)
        ):
            naming = patch_between(answer.placed.manifest, self._placer.name_nodes(answer.placed, namespace))
            return Verdict(warnings=answer.warnings[:_MOST_WARNINGS], patch=[*answer.patch, *naming])
        return None

    def _in_full(self, review: Review, fleet: Fleet, settings: Settings) -> Verdict:
        translated = translate(review.object, fleet.seen_from(review.namespace), settings, review.old_object)
        ensure = partial(self._store.ensure, review.namespace, dry_run=review.dry_run)
        translated = self._placer.place(translated, review, ensure)
        patch = patch_between(review.object, translated.manifest)
        return Verdict(warnings=translated.warnings[:_MOST_WARNINGS], patch=patch)


def warn_of_slips(review: Review) -> Verdict:
    return Verdict(warnings=misplaced_in(sites_of(review.object))[:_MOST_WARNINGS])


def resource_names(shared: Shared) -> ResourceNames:
    options = shared.settings
    return ResourceNames.of_options(
        shared.policy.resources(),
        options.translate_hami,
        options.translate_whole_gpus,
        options.hami_resource,
        options.translate_mig,
    )


def translation(shared: Shared) -> Part:
    options = shared.settings
    declared = [parse_declared_size(each) for each in options.gpu_memory]
    for warning in nominal_sizes(declared):
        log.warning("%s", warning)
    fleet = LiveFleet(
        shared.kube, shared.inventory, shared.gate, shared.policy, declared, options.plain_claims
    )
    store = TemplateStore(shared.kube)
    taints = parse_taints(options.tolerate)

    names = partial(resource_names, shared)
    names()  # A mistake in the options stops the start.

    packing = Packing(Placement(options.placement), options.plain_claims)
    rooms = NodeRooms(shared.kube, shared.inventory)
    placer = Placer(shared.kube, packing, NodeNamer(rooms, shared))
    own_claims = OwnClaims(shared.kube, placer, packing, LiveClasses(shared.policy), options.namespace)
    translator = TranslationWebhook(fleet, store, placer, lambda: Settings(taints, names()))
    collector = Collector(shared.kube, store, timedelta(seconds=options.template_grace_seconds))
    scope = {"namespaceSelector": parse_selector(options.translate_namespaces)}

    mutating = [
        Webhook(
            name=name,
            kind=Kind.MUTATING,
            rules=rules,
            conditions=conditions,
            handler=translator.review,
            side_effects=True,
            # A later webhook may add annotations, node selectors or Kueue's label.
            overrides=scope | {"reinvocationPolicy": "IfNeeded"},
        )
        for name, rules, conditions in (
            (
                "translate-pods",
                match_conditions.POD_RULES,
                lambda: match_conditions.pod_conditions(names().triggers, names().pattern),
            ),
            (
                "translate-workloads",
                match_conditions.WORKLOAD_RULES,
                lambda: match_conditions.workload_conditions(names().triggers, names().pattern),
            ),
        )
    ]
    slips = Webhook(
        name="annotation-slips",
        kind=Kind.VALIDATING,
        rules=match_conditions.SLIP_RULES,
        conditions=match_conditions.slip_conditions().copy,
        handler=warn_of_slips,
        # These objects ask nothing of gpufrac, so they do not wait for it.
        overrides=scope | {"failurePolicy": "Ignore", "timeoutSeconds": 1},
    )
    upkeep = Chore(collector.tick, min(TICK_SECONDS, options.template_grace_seconds / 2), collector.wake)
    steering = [steering_webhook(rooms, scope)] if options.steer_other_pods else []
    needs_pods = packing.placement is Placement.AUTO or options.steer_other_pods
    following = [Chore(rooms.follow_pods, every_seconds=3600)] if needs_pods else []
    return Part(
        [*mutating, *own_claims.webhooks(scope), *steering, slips],
        [fleet.watcher, store.watcher, placer.watcher, *rooms.watchers],
        [upkeep, *following],
    )
