"""A report in the FinOps Foundation's FOCUS format.

All the GPUs of one model are one charge, which is split among those who booked them and the unbooked rest.
"""

import json
from collections import defaultdict
from collections.abc import Iterator

from dra_driver.kube import Json
from gpufrac.usage.periods import written
from gpufrac.usage.prices import Prices
from gpufrac.usage.queries import What
from gpufrac.usage.report import Amounts, Key, Question, Report
from gpufrac.usage.totals import total, write_csv

_UNIT = "GPU-Hours"
_US = "gpufrac"
_COLUMNS = """AllocatedMethodDetails AllocatedMethodId AllocatedResourceId AllocatedResourceName AllocatedTags
    BilledCost BillingAccountId BillingAccountName BillingCurrency BillingPeriodEnd BillingPeriodStart
    ChargeCategory ChargeClass ChargeDescription ChargeFrequency ChargePeriodEnd ChargePeriodStart
    ConsumedQuantity ConsumedUnit ContractedCost ContractedUnitPrice EffectiveCost HostProviderName
    InvoiceIssuerName ListCost ListUnitPrice PricingQuantity PricingUnit ProviderName PublisherName ResourceId
    ResourceName ServiceCategory ServiceName ServiceProviderName SubAccountId SubAccountName
    x_UsedGpuHours x_MeasuredGpuHours x_DataIsComplete"""


def as_focus(report: Report, prices: Prices) -> str:
    return write_csv(_COLUMNS.split(), _rows(report, prices))


def _rows(report: Report, prices: Prices) -> Iterator[Json]:
    parts = [
        (key.product, amounts[What.BOOKED], _allocated(key, amounts, report.question))
        for key, amounts in sorted(report.rows.items())
    ]
    # FOCUS leaves the part that is nobody's without an allocated resource.
    parts += [
        (product, hours, {"ChargeDescription": f"Memory of {product} that nobody booked"})
        for product, hours in sorted(report.unbooked.items())
    ]
    whole: dict[str, float] = defaultdict(float)
    for product, hours, _ in parts:
        whole[product] += hours
    start, end = map(written, report.question.period)
    names = ("BillingAccountId", "BillingAccountName", "InvoiceIssuerName", "ProviderName", "PublisherName")
    common = dict.fromkeys((*names, "HostProviderName", "ServiceProviderName"), _US) | {
        "AllocatedMethodId": "gpufrac-booked-memory",
        "BillingCurrency": prices.currency,
        "BillingPeriodStart": start,
        "BillingPeriodEnd": end,
        "ChargePeriodStart": start,
        "ChargePeriodEnd": end,
        "ChargeCategory": "Usage",
        "ChargeFrequency": "Usage-Based",
        "ConsumedUnit": _UNIT,
        "PricingUnit": _UNIT,
        "ServiceCategory": "Compute",
        "ServiceName": "Shared GPUs",
        "x_DataIsComplete": json.dumps(not report.warnings),
    }
    for product, hours, particular in parts:
        price = prices.per_hour[product]
        ratio = hours / whole[product] if whole[product] else 1
        element = {"AllocatedRatio": ratio, "UsageUnit": _UNIT, "UsageQuantity": hours}
        yield {
            **common,
            **particular,
            **dict.fromkeys(("ResourceId", "ResourceName"), product),
            **dict.fromkeys(("ConsumedQuantity", "PricingQuantity"), float(hours)),
            **dict.fromkeys(("ListUnitPrice", "ContractedUnitPrice"), price),
            **dict.fromkeys(("BilledCost", "EffectiveCost", "ListCost", "ContractedCost"), hours * price),
            "AllocatedMethodDetails": json.dumps({"Elements": [element]}),
        }


def _allocated(key: Key, amounts: Amounts, question: Question) -> Json:
    name = f"{question.label}={key.name}" if question.label and key.name else key.name
    holder = f"{key.namespace}/{name}" if name else key.namespace
    measured = total([(key.product, amounts)], None)
    return {
        "AllocatedResourceId": holder,
        "AllocatedResourceName": name or key.namespace,
        "AllocatedTags": json.dumps({question.label: key.name}) if question.label and key.name else None,
        "ChargeDescription": f"Memory of {key.product} booked by {holder}",
        "SubAccountId": key.namespace,
        "SubAccountName": key.namespace,
        "x_UsedGpuHours": measured.used,
        "x_MeasuredGpuHours": measured.measured,
    }
