"""Each key of a rule, with its reader beside its JSON schema so that the two cannot drift apart."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dra_driver.names import Burst, Mode
from dra_driver.policy.classes import LONGEST_TIER
from dra_driver.policy.matching import fold_product
from dra_driver.policy.values import Value, quoted
from dra_driver.sharing import MOST_SHARES, TIME_SLICES
from dra_driver.sizes import GIB, MIB, parse_size, round_up_to_mib

Schema = dict[str, Any]

HIGHEST_INDEX = 255
MOST_PRODUCTS = 8
MOST_NAMESPACES = 256
LONGEST_ATTRIBUTE = 64  # the API's limit on a device's string attributes

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"({_DOMAIN}/)?{_NAME}"
_TIER = f"(?=.{{1,{LONGEST_TIER}}}$){_DNS_LABEL}"
_NAMESPACE = f"(?=.{{1,63}}$){_DNS_LABEL}"
_PRODUCT = f"[!-~][ -~]{{0,{LONGEST_ATTRIBUTE - 1}}}"
_RESERVED_DOMAIN = r"requests\.|.*kubernetes\.io/"
UUID = "GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
RESOURCE_NAME = f"(?=.{{1,{LONGEST_ATTRIBUTE}}}$)(?!{_RESERVED_DOMAIN}){_DOMAIN}/{_NAME}"


@dataclass(frozen=True)
class Field:
    attribute: str
    read: Callable[[Value], Any]
    schema: Schema
    description: str


def text_schema(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def integer_schema(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def _one_or_more(item: Schema, **limits: int) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": 1, **limits}]}


def is_mig(text: str) -> bool:
    return bool(re.match(r"mig-|[0-9]+:[0-9]+$|nvidia\.com/mig-", text.lower()))


def refuse_mig(value: Value, text: str) -> None:
    if is_mig(text):
        raise value.error(
            f"{quoted(text)} is a MIG device, which the plugin's --mig serves whole and never divides: "
            "remove it. An instance takes its tier, and whether it is excluded, from its GPU"
        )


def read_index(value: Value) -> int:
    wanted = f"a GPU's number in `nvidia-smi -L`, from 0 to {HIGHEST_INDEX}; several go in a list like [0, 1]"
    refuse_mig(value, value.text(wanted))
    return value.integer(0, HIGHEST_INDEX, wanted)


def read_uuid(value: Value) -> str:
    wanted = "a full UUID from `nvidia-smi -L`, like GPU-b1028956-cfa2-0990-bf4a-5da9abb51763"
    refuse_mig(value, value.text(wanted))
    return value.matching(UUID, wanted, lambda text: "GPU-" + text.lower().removeprefix("gpu-"))


def read_resource_name(value: Value, fold: Callable[[str], str] = str) -> str:
    wanted = (
        f"a name like nvidia.com/gpu-light, outside kubernetes.io, in at most {LONGEST_ATTRIBUTE} letters"
    )
    return value.matching(RESOURCE_NAME, wanted, fold)


def _node_labels(value: Value) -> tuple[tuple[str, frozenset[str]], ...]:
    labels = value.entries("labels and their values, like {pool: inference}")
    for key, label in labels.items():
        if len(key) > 317 or not re.fullmatch(_LABEL_KEY, key):
            raise label.error(f"{quoted(key)} is not a label's name: write it like example.com/pool")
    return tuple((key, labels[key].one_or_more(read_label_value)) for key in sorted(labels))


def _label_key(value: Value) -> str:
    return value.matching(_LABEL_KEY, "a label's name, like example.com/pool")


def read_label_value(value: Value) -> str:
    return value.matching(f"({_NAME})?", 'the exact value of the label, or "" if it has none')


def _products(value: Value) -> frozenset[str]:
    wanted = f'a name or pattern in at most {LONGEST_ATTRIBUTE} ASCII letters, like "*H100*"'
    products = value.one_or_more(lambda item: item.matching(_PRODUCT, wanted, fold_product))
    if len(products) > MOST_PRODUCTS:
        raise value.error(f"{value.name} has more than {MOST_PRODUCTS} values: cover several with a *")
    return products


def _tier(value: Value) -> str:
    wanted = f"at most {LONGEST_TIER} letters, digits and hyphens, like low-latency"
    tier = value.matching(_TIER, wanted, str.lower)
    if "gpu" in tier:
        raise value.error(
            f"the tier {tier} becomes part of class names, and KAI Scheduler counts each share of a class "
            'with "gpu" in its name as a whole GPU: choose a name without "gpu"'
        )
    return tier


def _namespaces(value: Value) -> frozenset[str]:
    wanted = "a namespace's exact name, like production; several go in a list like [production, staging]"
    namespaces = value.one_or_more(lambda item: item.matching(_NAMESPACE, wanted, str.lower))
    if len(namespaces) > MOST_NAMESPACES:
        raise value.error(f"{value.name} has more than {MOST_NAMESPACES} namespaces: split the tier")
    return namespaces


def _mode(value: Value) -> Mode:
    return Mode(value.choice(list(Mode)))


def _headroom(value: Value) -> int:
    wanted = "0, or a size from 1Mi to 1Ti with its unit, like 512Mi or 2Gi"
    text = value.text(wanted)
    try:
        size = parse_size(text)
    except ValueError:
        raise value.wrong(wanted) from None
    if size and not MIB <= size <= 1024 * GIB:
        raise value.wrong(wanted)
    return round_up_to_mib(size)


def _shares(value: Value) -> int:
    return value.integer(1, MOST_SHARES)


MATCH_FIELDS = {
    "nodeLabels": Field(
        "node_labels",
        _node_labels,
        {
            "type": "object",
            "propertyNames": text_schema(_LABEL_KEY),
            "additionalProperties": _one_or_more(text_schema(f"({_NAME})?")),
        },
        "Labels that the node must all have.",
    ),
    "missingNodeLabels": Field(
        "missing_labels",
        lambda value: value.one_or_more(_label_key),
        _one_or_more(text_schema(_LABEL_KEY)),
        "Labels of which the node must have none.",
    ),
    "index": Field(
        "indices",
        lambda value: value.one_or_more(read_index),
        _one_or_more(integer_schema(0, HIGHEST_INDEX)),
        "The GPU's number in `nvidia-smi -L`.",
    ),
    "uuid": Field(
        "uuids",
        lambda value: value.one_or_more(read_uuid),
        _one_or_more(text_schema(UUID)),
        "The GPU's UUID.",
    ),
    "productName": Field(
        "products",
        _products,
        _one_or_more(text_schema(_PRODUCT), maxItems=MOST_PRODUCTS),
        "The GPU's whole product name in any case, where * stands for any text and ? for one character.",
    ),
}

SETTING_FIELDS = {
    "tier": Field(
        "tier",
        _tier,
        text_schema(f"(?!.*gpu){_TIER}"),
        'Published as the tier attribute, with classes that ask for it. It cannot contain "gpu".',
    ),
    "reservedFor": Field(
        "reserved_for",
        _namespaces,
        _one_or_more(text_schema(_NAMESPACE), maxItems=MOST_NAMESPACES),
        "Keeps every GPU of this rule's tier for these namespaces. Needs tier in the same rule.",
    ),
    "overflow": Field(
        "overflow",
        Value.boolean,
        {"type": "boolean"},
        "Lets the tier's namespaces use GPUs that are not reserved too. Needs reservedFor in the same rule.",
    ),
    "modes": Field(
        "modes",
        lambda value: value.one_or_more(_mode),
        _one_or_more({"enum": [mode.value for mode in Mode]}),
        "The compute modes that the GPU offers.",
    ),
    "maxShares": Field("max_shares", _shares, integer_schema(1, MOST_SHARES), "The most shares at one time."),
    "headroom": Field(
        "headroom",
        _headroom,
        {"anyOf": [{"const": 0}, text_schema(r"(0|[0-9]+(\.[0-9]+)?[MGT]i?)")]},
        "Memory that is not published, like 512Mi.",
    ),
    "burst": Field(
        "burst",
        lambda value: Burst(value.choice(list(Burst))),
        {"enum": [burst.value for burst in Burst]},
        "The modes in which a share may use memory above its request.",
    ),
    "timeSlice": Field(
        "time_slice",
        lambda value: value.choice(TIME_SLICES),
        {"enum": list(TIME_SLICES)},
        "How long each process has the GPU under time-slicing.",
    ),
    "replicas": Field(
        "replicas", _shares, integer_schema(1, MOST_SHARES), "Publishes the GPU as this many equal slots."
    ),
    "resourceName": Field(
        "resource_name",
        read_resource_name,
        text_schema(RESOURCE_NAME),
        "Keeps the slots for pods that ask for this extended resource. Needs replicas and exactly one mode.",
    ),
    "exclude": Field("exclude", Value.boolean, {"type": "boolean"}, "Leaves the GPU to another plugin."),
}
