"""DeviceTaintRules. The scheduler adds their taints to devices as it reads them, so no slice shows them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from dra_driver.cel import MissingAttributeError, NotUnderstoodError, selects
from dra_driver.claim_specs import selectors_of
from dra_driver.cluster.snapshot import Gpu, blocking_taints
from dra_driver.kube import Json, Resource
from dra_driver.names import DRIVER

# Of Kubernetes 1.37, 1.36, and the two before.
_VERSIONS = ("v1", "v1beta2", "v1alpha3")
_PLURAL = "devicetaintrules"


@dataclass(frozen=True)
class TaintRule:
    name: str
    selector: Json
    taint: Json


def taint_rules_path(find: Callable[[str], Json | None]) -> str | None:
    """None if the cluster has no such API. `find` gives the object at an API path, if there is one."""
    for version in (f"resource.k8s.io/{each}" for each in _VERSIONS):
        if any(each["name"] == _PLURAL for each in (find(f"/apis/{version}") or {}).get("resources", ())):
            return Resource(version, _PLURAL).path()
    return None


def read_taint_rule(rule: Json) -> TaintRule | None:
    """None for one that keeps no pod off our GPUs."""
    selector, taint = rule["spec"].get("deviceSelector"), rule["spec"]["taint"]
    if selector is None or selector.get("driver", DRIVER) != DRIVER or not blocking_taints([taint]):
        return None
    return TaintRule(rule["metadata"]["name"], selector, taint)


def tainted(gpu: Gpu, rules: Iterable[TaintRule], classes: Mapping[str, Json]) -> Gpu:
    """`gpu` as the scheduler sees it."""
    for rule in rules if gpu.published else ():
        device = rule.selector.get("device")
        if rule.selector.get("pool", gpu.pool) != gpu.pool or (device and device not in gpu.device_names):
            continue
        try:
            if not _is_selected(gpu, rule, classes):
                continue
        except NotUnderstoodError:
            gpu = replace(gpu, doubt=f"gpufrac cannot evaluate the selector of DeviceTaintRule {rule.name}")
            continue
        if device and len(gpu.device_names) > 1:
            gpu = replace(gpu, doubt=f"DeviceTaintRule {rule.name} covers only one slot of {gpu.title}")
        else:
            gpu = replace(gpu, device=gpu.device | {"taints": [*gpu.device.get("taints", ()), rule.taint]})
    return gpu


def _is_selected(gpu: Gpu, rule: TaintRule, classes: Mapping[str, Json]) -> bool:
    """Only Kubernetes 1.34 lets a rule name a class or have selectors."""
    name = rule.selector.get("deviceClassName")
    if name and name not in classes:
        return False
    expressions = selectors_of(rule.selector) + (selectors_of(classes[name]["spec"]) if name else ())
    try:
        return all(selects(expression, gpu.device) for expression in expressions)
    except MissingAttributeError:  # The scheduler passes over such a device too.
        return False
