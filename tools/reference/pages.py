import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dra_driver.devices import WithheldReason
from dra_driver.event_reasons import EventReason
from dra_driver.top_ups import Cause
from dra_driver.waiting.reasons import Reason
from gpufrac.nodecheck.guesses import GUESSES
from tools.reference import commands, metrics, names, values
from tools.reference.markdown import code, table

FOLDER = Path(__file__).parents[2] / "docs/reference"

PARTS: dict[str, Callable[[], str]] = {
    "commands": commands.commands,
    "values": values.values,
    "annotations": names.annotations,
    "own-annotations": names.own_annotations,
    "attributes": names.attributes,
    "config": names.config,
    "events": partial(names.reasons, EventReason),
    "waiting": partial(names.reasons, Reason),
    "withheld": partial(names.reasons, WithheldReason),
    "resize": partial(names.reasons, Cause),
    "plugin-metrics": metrics.plugin,
    "controller-metrics": metrics.controller,
    "alerts": metrics.alerts,
    "guesses": lambda: table(["Name", "The choice"], [(code(each.name), each.simulator) for each in GUESSES]),
}
MARKED = re.compile(r"(<!-- generated: (\S+) -->).*?(<!-- end -->)", re.DOTALL)


def refreshed(page: str) -> str:
    return MARKED.sub(lambda part: f"{part[1]}\n\n{PARTS[part[2]]()}\n\n{part[3]}", page)
