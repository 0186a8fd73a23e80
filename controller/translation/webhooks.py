"""Translation as a part of the controller: its webhooks, and the upkeep of the templates that they make."""

import logging
from datetime import timedelta

import jsonpatch

from controller.admission import Kind, Review, Verdict, Webhook
from controller.parts import Chore, Part, Shared
from controller.translation import matching
from controller.translation.collector import TICK_SECONDS, Collector
from controller.translation.fleet import LiveFleet
from controller.translation.placement import parse_declared_size
from controller.translation.rewriting import parse_taints
from controller.translation.slips import misplaced_in, nominal_sizes
from controller.translation.store import TemplateStore
from controller.translation.translator import Settings, translate
from controller.translation.workloads import sites_of
from dra_driver.tracing import tracer

log = logging.getLogger(__name__)

_MOST_WARNINGS = 8


class Translator:
    def __init__(self, fleet: LiveFleet, store: TemplateStore, settings: Settings) -> None:
        self._fleet = fleet
        self._store = store
        self._settings = settings

    def review(self, review: Review) -> Verdict:
        metadata = review.object.get("metadata") or {}
        attributes = {
            "k8s.namespace.name": review.namespace,
            "gpufrac.object.kind": review.kind.kind,
            "gpufrac.object.name": metadata.get("name") or metadata.get("generateName") or "",
        }
        with tracer.start_as_current_span("translate", attributes=attributes):
            translated = translate(review.object, self._fleet.current(), self._settings, review.old_object)
            for template in translated.templates:
                self._store.ensure(review.namespace, template, dry_run=review.dry_run)
        patch = jsonpatch.make_patch(review.object, translated.manifest).patch
        return Verdict(warnings=translated.warnings[:_MOST_WARNINGS], patch=patch)


def warn_of_slips(review: Review) -> Verdict:
    return Verdict(warnings=misplaced_in(sites_of(review.object))[:_MOST_WARNINGS])


def translation(shared: Shared) -> Part:
    options = shared.settings
    declared = [parse_declared_size(each) for each in options.gpu_memory]
    for warning in nominal_sizes(declared):
        log.warning("%s", warning)
    fleet = LiveFleet(shared.kube, shared.inventory, declared)
    store = TemplateStore(shared.kube)
    translator = Translator(fleet, store, Settings(parse_taints(options.tolerate)))
    collector = Collector(shared.kube, store, timedelta(seconds=options.template_grace_seconds))
    scope = {"namespaceSelector": matching.parse_selector(options.translate_namespaces)}

    mutating = [
        Webhook(
            name=name,
            kind=Kind.MUTATING,
            rules=rules,
            conditions=conditions.copy,
            handler=translator.review,
            side_effects=True,
            # A later webhook may add annotations, node selectors or Kueue's label.
            overrides=scope | {"reinvocationPolicy": "IfNeeded"},
        )
        for name, rules, conditions in (
            ("translate-pods", matching.POD_RULES, matching.pod_conditions()),
            ("translate-workloads", matching.WORKLOAD_RULES, matching.workload_conditions()),
        )
    ]
    slips = Webhook(
        name="annotation-slips",
        kind=Kind.VALIDATING,
        rules=matching.SLIP_RULES,
        conditions=matching.slip_conditions().copy,
        handler=warn_of_slips,
        # These objects ask nothing of gpufrac, so they do not wait for it.
        overrides=scope | {"failurePolicy": "Ignore", "timeoutSeconds": 1},
    )
    upkeep = Chore(collector.tick, min(TICK_SECONDS, options.template_grace_seconds / 2), collector.wake)
    return Part([*mutating, slips], [fleet.watcher, store.watcher], [upkeep])
