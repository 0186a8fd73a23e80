"""Keeps the import paths of released versions working. Each package installs this as it is first imported.

An old path gives the very module that took its place, so `is` and patches hold, and nothing is imported
until it is asked for. Type checkers do not see these paths: our own code must use the new ones.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Old module, and the one that it is now.
MODULES = {
    "controller.admission": "controller.serving.review",
    "controller.budget.waking": "controller.budget.requeue",
    "controller.certificates": "controller.serving.certificates",
    "controller.claim_matching": "controller.cluster.match_conditions",
    "controller.editing": "controller.serving.json_patch",
    "controller.gates": "controller.cluster.feature_gates",
    "controller.guard.nudging": "controller.guard.requeue",
    "controller.guard.protection": "controller.guard.finalizer",
    "controller.inventory": "controller.cluster.gpus",
    "controller.leases": "dra_driver.leases",
    "controller.parts": "controller.component",
    "controller.policy": "controller.cluster.policy",
    "controller.policy_classes": "controller.cluster.device_classes",
    "controller.registration": "controller.serving.registration",
    "controller.server": "controller.serving.server",
    "controller.tiers.rules": "dra_driver.reservations",
    "controller.tiers.webhooks": "controller.tiers.webhook",
    "controller.tls": "controller.serving.tls",
    "controller.translation.collector": "controller.translation.live.template_gc",
    "controller.translation.fleet": "controller.translation.claims.fleet",
    "controller.translation.hami": "controller.translation.requests.hami",
    "controller.translation.label_selectors": "controller.translation.live.label_selectors",
    "controller.translation.live_fleet": "controller.translation.live.gpu_nodes",
    "controller.translation.manifests": "controller.translation.files.manifests",
    "controller.translation.matching": "controller.translation.live.match_conditions",
    "controller.translation.offline": "controller.translation.files.translate",
    "controller.translation.placer": "controller.translation.live.placement",
    "controller.translation.planning": "controller.translation.claims.spec",
    "controller.translation.reading": "controller.translation.requests.annotations",
    "controller.translation.replicas": "controller.translation.live.cache",
    "controller.translation.resources": "controller.translation.requests.resources",
    "controller.translation.slips": "controller.translation.claims.near_misses",
    "controller.translation.slots": "controller.translation.claims.slots",
    "controller.translation.store": "controller.translation.live.template_store",
    "controller.translation.supply": "controller.translation.claims.supply",
    "controller.translation.values": "controller.translation.requests.values",
    "controller.translation.webhooks": "controller.translation.live.webhooks",
    "controller.validation.dropped": "controller.validation.gate_off",
    "controller.validation.reach": "controller.validation.candidates",
    "controller.validation.specs": "controller.cluster.claim_specs",
    "gpufrac.insight.explain_view": "gpufrac.explain.view",
    "gpufrac.insight.explanation": "gpufrac.explain.story",
    "gpufrac.insight.findings": "dra_driver.waiting.reasons",
    "gpufrac.insight.fitting": "dra_driver.cluster.fitting",
    "gpufrac.insight.layout": "gpufrac.output.layout",
    "gpufrac.insight.needs": "dra_driver.cluster.needs",
    "gpufrac.insight.reading": "gpufrac.cluster.fetch",
    "gpufrac.insight.selectors": "dra_driver.cel",
    "gpufrac.insight.showing": "gpufrac.output.display",
    "gpufrac.insight.snapshot": "dra_driver.cluster.snapshot",
    "gpufrac.insight.status_view": "gpufrac.output.status",
    "gpufrac.insight.team_findings": "gpufrac.explain.team_limits",
    "gpufrac.insight.teams": "gpufrac.output.teams",
    "gpufrac.insight.top_view": "gpufrac.output.top",
    "gpufrac.insight.usage": "gpufrac.cluster.usage",
    "gpufrac.insight.waiting": "dra_driver.waiting.unschedulable",
    "gpufrac.wording": "dra_driver.wording",
    "kubelet_plugin.bookings": "kubelet_plugin.claims.store",
    "kubelet_plugin.cdi": "kubelet_plugin.prepare.cdi",
    "kubelet_plugin.cgroups": "kubelet_plugin.host.cgroups",
    "kubelet_plugin.claim_locks": "kubelet_plugin.claims.locks",
    "kubelet_plugin.discovery": "kubelet_plugin.devices.discovery",
    "kubelet_plugin.driver_root": "kubelet_plugin.host.driver",
    "kubelet_plugin.enforcement": "kubelet_plugin.limits.enforcer",
    "kubelet_plugin.evictions": "kubelet_plugin.limits.reclaim",
    "kubelet_plugin.files": "kubelet_plugin.host.files",
    "kubelet_plugin.gpu_settings": "kubelet_plugin.prepare.gpu_settings",
    "kubelet_plugin.health": "kubelet_plugin.publish.health",
    "kubelet_plugin.heap": "kubelet_plugin.host.malloc",
    "kubelet_plugin.instruments": "kubelet_plugin.metrics",
    "kubelet_plugin.inventory": "kubelet_plugin.publish.reconciler",
    "kubelet_plugin.nvml": "kubelet_plugin.host.nvml",
    "kubelet_plugin.offers": "kubelet_plugin.devices.offers",
    "kubelet_plugin.planning": "kubelet_plugin.claims.plan",
    "kubelet_plugin.preparing": "kubelet_plugin.prepare.preparer",
    "kubelet_plugin.publisher": "kubelet_plugin.publish.publisher",
    "kubelet_plugin.repairs": "kubelet_plugin.prepare.recovery",
    "kubelet_plugin.reporting": "kubelet_plugin.events",
    "kubelet_plugin.shaping": "kubelet_plugin.publish.reconfigure",
    "kubelet_plugin.slices": "kubelet_plugin.publish.slices",
    "kubelet_plugin.status_server": "kubelet_plugin.monitoring.server",
    "kubelet_plugin.usage": "kubelet_plugin.monitoring.usage",
}

# A name that has changed or has left a module, by that module's present path, and where it is now.
# A place that names no module is in the same one.
NAMES = {
    "controller.advice.webhook:ClaimReader": "controller.advice.containers:ClaimReader",
    "controller.advice.webhook:ClassReader": "controller.advice.containers:ClassReader",
    "controller.cluster.gpus:GpuKind": "dra_driver.devices:GpuKind",
    "controller.guard.rules:COMMIT_SECONDS": "dra_driver.leases:COMMIT_SECONDS",
    "controller.serving.review:cel_literal": "dra_driver.cel:cel_literal",
    "controller.translation.claims.near_misses:unread_keys": "controller.translation.operators:unread_keys",
    "controller.translation.live.webhooks:Translator": ":TranslationWebhook",
    "controller.translation.pods:Requirement": "dra_driver.cluster.node_selectors:Requirement",
    "controller.translation.pods:Term": "dra_driver.cluster.node_selectors:Term",
    "controller.validation.rules:OLDEST_VERSION": "dra_driver.versions:OLDEST_VERSION",
    "controller.validation.rules:Version": "dra_driver.versions:Version",
    "controller.validation.rules:parse_version": "dra_driver.versions:parse_version",
    "dra_driver.approvals:NewerLedgerError": "dra_driver.leases:NewerLedgerError",
    "dra_driver.selector_terms:Selectable": "dra_driver.devices:GpuKind",
    "dra_driver.tracing:claim_trace_id": "dra_driver.claim_context:claim_trace_id",
    "dra_driver.tracing:current_claim": "dra_driver.claim_context:current_claim",
    "gpufrac.cluster.fetch:read_pod": "gpufrac.explain.fetch:read_pod",
    "gpufrac.doctor.versions:OLDEST": "dra_driver.versions:OLDEST_VERSION",
    "gpufrac.output.teams:Account": "dra_driver.cluster.teams:Account",
    "gpufrac.output.teams:Demands": "dra_driver.cluster.teams:Demands",
    "gpufrac.output.teams:Teams": "dra_driver.cluster.teams:Teams",
    "gpufrac.output.teams:assemble_teams": "dra_driver.cluster.teams:assemble_teams",
    "kubelet_plugin.claims.store:Bookings": ":ClaimStore",
    "kubelet_plugin.devices.discovery:wait_for_driver": "kubelet_plugin.host.startup:wait_for_driver",
    "kubelet_plugin.limits.reclaim:Evictions": ":ReclaimMonitor",
    "kubelet_plugin.mps.control:PROGRAM": "kubelet_plugin.host.mps_protocol:PROGRAM",
    "kubelet_plugin.mps.control:detect_protocol": "kubelet_plugin.host.mps_protocol:detect_protocol",
    "kubelet_plugin.prepare.recovery:Repairs": ":Recovery",
    "kubelet_plugin.publish.reconciler:Inventory": ":SliceReconciler",
}

_EMPTIED_PACKAGES = ("gpufrac.insight",)
_LOST_A_NAME = {key.partition(":")[0] for key in NAMES}


class _Importer:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        if name in _EMPTIED_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if name in _LOST_A_NAME and (spec := PathFinder.find_spec(name, path)):
            spec.loader.create_module = lambda _: _WithOldNames(name)  # type: ignore[method-assign, union-attr]
            return spec
        return None


class _Alias:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _WithOldNames(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (place := NAMES.get(f"{self.__name__}:{name}")) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = place.partition(":")
        return getattr(importlib.import_module(module or self.__name__), new_name)


def install() -> None:
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)
