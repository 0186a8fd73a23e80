import re
from collections.abc import Iterator

import yaml
from prometheus_client.metrics import MetricWrapperBase

from controller.usage import tally
from dra_driver import assets
from kubelet_plugin import metrics as of_plugin
from kubelet_plugin.monitoring import usage
from tools.reference.markdown import code, table
from tools.reference.names import modules

# Its name, type, labels and help.
_Metric = tuple[str, str, tuple[str, ...], str]


def plugin() -> str:
    collected = ((each.name, each.type, each._labelnames, each.documentation) for each in usage.described())
    return _table([*collected, *_declared("kubelet_plugin")])


def controller() -> str:
    tallied = ((f"gpufrac_{n}", "gauge", tuple(by.split()), text) for n, (by, text) in tally.GAUGES.items())
    return _table([*tallied, *_declared("controller")])


def _declared(package: str) -> Iterator[_Metric]:
    for module in modules(package):
        for value in vars(module).values():
            wraps = isinstance(value, of_plugin.Operation | of_plugin.Flag)
            for each in vars(value).values() if wraps else [value]:
                if isinstance(each, MetricWrapperBase):
                    [family] = each.describe()
                    name = family.name + "_total" * (family.type == "counter")
                    yield name, family.type, tuple(each._labelnames), family.documentation


def _table(found: list[_Metric]) -> str:
    rows = {(code(name), kind, ", ".join(map(code, labels)), text) for name, kind, labels, text in found}
    return table(["Metric", "Type", "Labels", "Meaning"], sorted(rows))


def alerts() -> str:
    groups = yaml.safe_load((assets.folder("charts") / "gpufrac/monitoring/alerts.yaml").read_text())[
        "groups"
    ]
    rows = (
        (code(rule["alert"]), rule["labels"]["severity"], rule.get("for", ""), _said(**rule["annotations"]))
        for group in groups
        for rule in group["rules"]
    )
    return table(["Alert", "Severity", "After", "What it says"], rows)


def _said(summary: str, description: str) -> str:
    return re.sub(r"{{ \$labels\.(\w+) }}", lambda label: label[1].upper(), f"{summary} {description}")
