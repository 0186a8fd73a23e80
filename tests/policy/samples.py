"""Policies that several test modules read."""

from pathlib import Path

from dra_driver.policy import GpuFacts, parse_policy

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples/policies").iterdir())
HEADER = "apiVersion: fractions.dra.internal/v1alpha1\nkind: SharingPolicy\n"
GPUS = [
    GpuFacts(index, f"GPU-abcdef0{index}-cfa2-0990-bf4a-5da9abb51763", product)
    for index, product in enumerate(["NVIDIA H100 80GB HBM3", "NVIDIA H100 80GB HBM3", "NVIDIA L40S"])
]


def own(*rules):
    """The first rule is on line 4."""
    return HEADER + "rules:\n" + "".join(f"- {{{rule}}}\n" for rule in rules)


def plugin(*entries, method="timeSlicing", options=""):
    """The first entry is on line 5."""
    resources = "".join(f"    - {{name: nvidia.com/gpu, {entry}}}\n" for entry in entries)
    return f"version: v1\nsharing:\n  {method}:\n    resources:\n{resources}    {options}\n"


def parse(text):
    return parse_policy(text, name="p")


def resolve(text, labels=None):
    return list(parse(text).resolve(GPUS, labels or {}).values())


# Mistakes that the schema sees too.
MALFORMED = [
    (HEADER, "p:1: rules is missing"),
    (HEADER + "rules:", "p:3: rules is empty"),
    ("kind: SharingPolicy\nrules: []", "p:1: apiVersion is missing"),
    (HEADER.replace("alpha1", "") + "rules: []", "p:1: .*write fractions.dra.internal/v1alpha1"),
    ("apiVersion: v1\nkind: ConfigMap", "p:2: this is a ConfigMap"),
    ("a: b", "p:1: this is not a policy"),
    ("- a", "p:1: the file is a list"),
    (own("tier: a", "maxShare: 2"), "p:5: .*'maxShare': did you mean maxShares"),
    (own("index: 0, tier: a"), "p:4: .*match: {index"),
    (own("match: {index: 0, tier: a}"), "p:4: tier does not pick GPUs"),
    (own("match: {product: a}, tier: a"), "p:4: .*did you mean productName"),
    (own("match: {index: 0}"), "p:4: this rule sets nothing"),
    (own("match: , tier: a"), "p:4: match is empty"),
    (own("match: {index: []}, tier: a"), "p:4: index is an empty list"),
    (own("match: {index: -1}, tier: a"), "p:4: index is '-1'"),
    (own("match: {productName: [a, b, c, d, e, f, g, h, i]}, tier: a"), "p:4: .*more than 8"),
    (own("match: {uuid: GPU-abcdef00}, tier: a"), "p:4: .*a full UUID"),
    (own("match: {nodeLabels: {a=b: c}}, tier: a"), "p:4: .*not a label's name"),
    (own("match: {nodeLabels: {a: }}, tier: a"), "p:4: a is empty"),
    (own("tier: big-gpu"), 'p:4: .*without "gpu"'),
    (own("tier: 'a\" || true'"), "p:4: .*letters, digits and hyphens"),
    (own(f"tier: {'a' * 41}"), "p:4: .*at most 40"),
    (own("modes: [timeslicing]"), "p:4: .*did you mean time-slicing"),
    (own("replicas: 0"), "p:4: .*from 1 to 48"),
    (own("replicas: 49"), "p:4: .*from 1 to 48"),
    (own("replicas: 2.5"), "p:4: .*whole number"),
    (own("maxShares: true"), "p:4: .*whole number"),
    (own("headroom: 512"), "p:4: .*with its unit"),
    (own("headroom: 512m"), "p:4: .*with its unit"),
    (own("headroom: -1Gi"), "p:4: .*with its unit"),
    (own("burst: true"), "p:4: .*all, sm-sharing, none"),
    (own("exclude: maybe"), "p:4: .*true or false"),
    (own("resourceName: a.io/b, modes: whole"), "p:4: resourceName needs replicas"),
    (own("resourceName: a.io/b, replicas: 2"), "p:4: .*exactly one mode"),
    (own("resourceName: a.io/b, replicas: 2, modes: [whole, sm-sharing]"), "p:4: .*exactly one mode"),
    (own("resourceName: cpu, replicas: 1, modes: whole"), "p:4: resourceName is 'cpu'"),
    (own("resourceName: kubernetes.io/b, replicas: 1, modes: whole"), "p:4: .*outside kubernetes.io"),
    (own(f"resourceName: a.io/{'b' * 60}, replicas: 1, modes: whole"), "p:4: .*at most 64"),
    (own("replicas: 2, failRequestsGreaterThanOne: true"), "p:4: .*needs a resourceName"),
    (own(*["tier: a"] * 257), "p:260: more than 256 rules"),
    ("version: v1", "p:1: sharing is missing"),
    ("version: v1\nsharing:", "p:2: sharing is empty"),
    ("version: v2\nsharing: {}", "p:1: .*write v1"),
    ("version: v1\nshareing: {}", "p:2: .*did you mean sharing"),
    ("sharing: {}\nmps: {}", "p:2: mps belongs inside sharing"),
    ("sharing: {mps: {}}", "p:1: mps has no resources"),
    (plugin("replicas: 2", method="time-slicing"), "p:3: .*did you mean timeSlicing"),
    (plugin("devices: all"), "p:5: this resource has no replicas"),
    (plugin("replicas: 1"), "p:5: .*from 2 to 48"),
    (plugin("replicas: 2, devices: 0"), "p:5: .*a count above 0"),
    (plugin("replicas: 2, devices: '1'"), "p:5: .*a count has no quotes"),
    (plugin("replicas: 2, devices: ['0:1']"), "p:5: '0:1' is a MIG device"),
    (plugin(f"replicas: 2, devices: [MIG-{GPUS[0].uuid}/3/0]"), "p:5: .*is a MIG device"),
    (plugin("replicas: 2").replace("/gpu", "/mig-1g.5gb"), "p:5: .*is a MIG device"),
    (plugin("replicas: 2").replace("/gpu", "/a100"), "p:5: .*in rename"),
]
