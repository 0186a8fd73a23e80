"""The PromQL of usage, for `gpufrac usage` and for the recording rules that make it quick.

`python -m gpufrac.usage.queries > monitoring/usage.yaml` writes the rules.
"""

import json
from enum import StrEnum

from dra_driver.kube import Json
from dra_driver.usage_series import LINGER_SECONDS
from gpufrac.cluster.usage import MARGIN

HOUR = 3600
# A span's end is looked at this much later, when whatever ended within it has been scraped.
LAG = LINGER_SECONDS
# Samples from this long before its start show a booking that a restarted replica takes for new.
LEAD = 900

BY_BOOKING = "booking:gpufrac_gpu_seconds:1h"
BY_NAMESPACE = "namespace:gpufrac_gpu_seconds:1h"
BY_LABEL = "label:gpufrac_gpu_seconds:1h"
OFFERED = "product:gpufrac_offered_gpu_seconds:1h"
# The end of the hour that the rules have just added up.
HOUR_DONE = "gpufrac:usage_hour_end_seconds"
WATCHED_SINCE = "gpufrac_usage_watched_since_seconds"


class What(StrEnum):
    """The amounts of a report, in GPU-seconds."""

    BOOKED = "booked"
    # The part of it whose use a plugin has read.
    MEASURED = "measured"
    USED = "used"
    # What requests of MARGIN times the peak would not have booked.
    SPARE = "spare"
    # Plain seconds, of bookings on a GPU of unknown size.
    UNSIZED = "unsized"


def selector(**labels: str | None) -> str:
    pairs = (f"{name}={json.dumps(text, ensure_ascii=False)}" for name, text in labels.items() if text)
    return f"{{{', '.join(pairs)}}}"


def window(seconds: float) -> str:
    return f"[{max(1, round(seconds * 1000))}ms]"


def seconds_held(start: str, end: str, over: str, kind: str = "share", by: str = "booking") -> str:
    """Of each booking between two scalars, as any replica has seen it in the range `over`."""
    ended = f"clamp_max(max by ({by}) (max_over_time(gpufrac_{kind}_end_time_seconds{over})), {end})"
    began = f"clamp_min(min by ({by}) (min_over_time(gpufrac_{kind}_start_time_seconds{over})), {start})"
    return f"(({ended} - {began}) > 0)"


def seconds_offered(start: str, end: str, over: str) -> str:
    return f"sum by (product) ({seconds_held(start, end, over, 'offer', 'node, UUID, product')})"


def gpus(over: str, namespace: str | None = None) -> str:
    """One series for each booking. A replica that knows its GPU's size wins over one that does not."""
    sizes = f"max_over_time(gpufrac_share_gpus{selector(namespace=namespace) if namespace else ''}{over})"
    return f"topk by (booking) (1, max by (booking, share, namespace, pod, product) ({sizes}))"


def used_ratio(over: str) -> str:
    return f"avg by (share) (avg_over_time(gpufrac_share_memory_used_ratio{over}))"


def spare_ratio(over: str) -> str:
    peak = f"max by (share) (max_over_time(gpufrac_share_memory_peak_ratio{over}))"
    return f"clamp_min(1 - {float(MARGIN)} * {peak}, 0)"


def labels(over: str, key: str | None = None) -> str:
    """Of the values that a key has had, a booking counts under the one that it had for longest."""
    seen = f"count_over_time(gpufrac_share_label{selector(key=key) if key else ''}{over})"
    return (
        f"group by (booking, key, value) (topk by (booking, key) (1, sum by (booking, key, value) ({seen})))"
    )


def rules() -> list[Json]:
    """Each run adds up the last hour of the clock that ended at least LAG before it."""
    end = f"(time() - {LAG} - (time() - {LAG}) % {HOUR})"
    start, over = f"({end} - {HOUR})", f"[{(LEAD + 2 * HOUR + LAG) // 60}m]"
    held, booked = seconds_held(start, end, over), BY_BOOKING + selector(what=What.BOOKED)
    amounts = {
        What.BOOKED: f"{gpus(over)} * on (booking) group_left () {held}",
        What.MEASURED: f"{booked} and on (share) {used_ratio(over)}",
        What.USED: f"{booked} * on (share) group_left () {used_ratio(over)}",
        What.SPARE: f"{booked} * on (share) group_left () {spare_ratio(over)}",
        What.UNSIZED: f"(({booked} == 0) + 1) * on (booking) group_left () {held}",
    }
    by_label = (
        "sum by (key, value, namespace, product) ({} * on (booking) group_left (namespace, product) {})"
    )
    return [
        *({"record": BY_BOOKING, "expr": e, "labels": {"what": what.value}} for what, e in amounts.items()),
        {"record": BY_NAMESPACE, "expr": f"sum by (namespace, product, what) ({BY_BOOKING})"},
        *(
            {
                "record": BY_LABEL,
                "expr": by_label.format(labels(over), BY_BOOKING + selector(what=what)),
                "labels": {"what": what.value},
            }
            for what in What
        ),
        {"record": OFFERED, "expr": seconds_offered(start, end, over)},
        # An hour whose rules have failed must not pass for one in which nothing was booked.
        {"record": HOUR_DONE, "expr": f"vector({end}) and (count({BY_NAMESPACE}) or absent({held}))"},
    ]


def rule_file() -> str:
    import yaml

    groups = {"groups": [{"name": "gpufrac-usage", "interval": "1h", "rules": rules()}]}
    header = (
        "# Hourly totals for `gpufrac usage`. Keep the interval. gpufrac/usage/queries.py writes this file.\n"
    )
    return header + yaml.safe_dump(groups, sort_keys=False, width=104)


if __name__ == "__main__":
    print(rule_file(), end="")
