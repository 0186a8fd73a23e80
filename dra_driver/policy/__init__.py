"""The node policy: which GPUs are shared in which way. docs/reference/policy.md describes the file."""

from dra_driver.policy.classes import resource_class_name, tier_class_name
from dra_driver.policy.files import PolicyFile, load_policy, parse_policy
from dra_driver.policy.matching import GpuFacts
from dra_driver.policy.rules import Policy, PolicyError, Resource

__all__ = [
    "GpuFacts",
    "Policy",
    "PolicyError",
    "PolicyFile",
    "Resource",
    "load_policy",
    "parse_policy",
    "resource_class_name",
    "tier_class_name",
]
