"""The kinds of pod that a soak churns, and what each is owed, stated apart from the product."""

from dataclasses import dataclass

from tests.cluster.harness import claim_template, container, pod

DRIVER = "fractions.dra.internal"
CAPACITY = 80000  # MiB, of the sandbox's H100
CLASSES = {
    "time-slicing": "fraction-time-slicing",
    "sm-sharing": "fraction-sm-sharing",
    "whole": "whole-device",
    "mig": "mig-device",
}
# MiB, by namespace. One without a guarantee takes no part in lending.
GUARANTEES = {"soak-plain": None, "soak-vision": 90000, "soak-research": 0, "soak-lender": 40000}
TEAMS = ("soak-plain", "soak-vision", "soak-research")
PRIORITIES = (0, 10, 1000, 2000)


@dataclass(frozen=True)
class Kind:
    """Sizes are MiB on each GPU."""

    name: str
    mode: str
    request: int
    limit: int
    gpus: int = 1
    annotated: bool = False
    with_init: bool = False
    profile: str = ""
    # No resize asks for more. 0 if it is never resized.
    ceiling: int = 0
    # The index of the only GPU that it takes, on the last node.
    pin: int | None = None
    weight: int = 4

    @property
    def is_fraction(self):
        return self.mode not in ("whole", "mig")

    def template(self):
        attributes = f'device.attributes["{DRIVER}"]'
        if not self.is_fraction:
            selector = self.profile and f'{attributes}.profile == "{self.profile}"'
            return claim_template(self.name, device_class=CLASSES[self.mode], selector=selector)
        return claim_template(
            self.name,
            *[f"{self.request}Mi"] * self.gpus,
            device_class=CLASSES[self.mode],
            selector=self.pin is not None and f"{attributes}.index == {self.pin}",
            memoryLimit=f"{self.limit}Mi",
        )

    def pod(self, name, reports, priority, last_node):
        """Each container first tries to pass its limit, and notes the outcome in the folder `reports`."""
        too_much = max(self.limit, self.ceiling) + 1
        probe = f"gpu-alloc {too_much}Mi; echo {name} {self.mode} $? >> /reports/starts"
        hold = f"gpu-alloc --hold {self.limit - 1024}Mi || gpu-alloc --hold {self.request - 1024}Mi"
        fields = {
            "claims": [] if self.annotated else [self.name],
            "volumeMounts": [{"name": "reports", "mountPath": "/reports"}],
        }
        annotations = {
            "gpu-fraction": str(self.request / CAPACITY),
            "gpu-fraction.limit": str(self.limit / CAPACITY),
            "nvidia.com/container.main.gpu-compute.mode": self.mode,
        }
        return pod(
            name,
            templates=fields["claims"],
            annotations=annotations if self.annotated else None,
            initContainers=[container("init", probe, **fields)] if self.with_init else [],
            containers=[container("main", f"trap exit TERM; {probe}; ({hold}) & wait $!", **fields)],
            volumes=[{"name": "reports", "hostPath": {"path": str(reports)}}],
            priorityClassName=priority_class(priority)["metadata"]["name"],
            nodeSelector={} if self.pin is None else {"kubernetes.io/hostname": last_node},
            # A pod's own network costs CPU, and gpufrac has no part in it.
            hostNetwork=True,
        )


KINDS = [
    Kind("sliced", "time-slicing", 8000, 8000),
    Kind("sliced-init", "time-slicing", 4000, 4000, with_init=True, weight=2),
    Kind("sliced-burst", "time-slicing", 10000, 50000),
    Kind("sliced-pair", "time-slicing", 12000, 12000, gpus=2, weight=2),
    Kind("sliced-portion", "time-slicing", 20000, 20000, annotated=True),
    Kind("sliced-resized", "time-slicing", 6000, 6000, ceiling=30000),
    Kind("shared", "sm-sharing", 8000, 8000),
    Kind("shared-large", "sm-sharing", 35000, 35000),
    Kind("shared-burst", "sm-sharing", 10000, 50000),
    Kind("shared-pair", "sm-sharing", 6000, 6000, gpus=2, weight=2),
    Kind("shared-portion", "sm-sharing", 10000, 20000, annotated=True),
    Kind("shared-resized", "sm-sharing", 5000, 5000, gpus=2, ceiling=20000, weight=2),
    Kind("whole", "whole", CAPACITY, CAPACITY, weight=1),
    Kind("mig-small", "mig", 9984, 9984, profile="1g.10gb", weight=2),
    Kind("mig-large", "mig", 40448, 40448, profile="3g.40gb", weight=1),
]
# The borrower outranks everyone and never ends by itself, so only a guarantee gets the lender its GPU.
BORROWER = Kind("borrower", "time-slicing", 60000, 60000, pin=0)
LENDER = Kind("lender", "time-slicing", 40000, 40000, pin=0)
# Other pods end too soon to be worth evicting. Whether a challenger may evict the holder is left to chance.
HOLDER = Kind("holder", "time-slicing", 60000, 60000, pin=1)
CHALLENGER = Kind("challenger", "time-slicing", 40000, 40000, pin=1)
PINNED = (BORROWER, LENDER, HOLDER, CHALLENGER)


def namespace(name):
    guarantee = GUARANTEES[name]
    annotations = {} if guarantee is None else {f"{DRIVER}/memory-guarantee": f"{guarantee}Mi"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "annotations": annotations}}


def priority_class(value):
    metadata = {"name": f"soak-{value}"}
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": metadata,
        "value": value,
    }
