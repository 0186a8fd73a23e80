"""The kinds of pod that a soak churns, and what each is owed, stated apart from the product."""

from dataclasses import dataclass

from tests.cluster.harness import claim_template, container, pod

CAPACITY = 80000  # MiB, of the sandbox's H100
CLASSES = {
    "time-slicing": "fraction-time-slicing",
    "sm-sharing": "fraction-sm-sharing",
    "whole": "whole-device",
}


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

    def template(self):
        if self.mode == "whole":
            return claim_template(self.name, device_class=CLASSES[self.mode])
        amounts = [f"{self.request}Mi"] * self.gpus
        return claim_template(
            self.name, *amounts, device_class=CLASSES[self.mode], memoryLimit=f"{self.limit}Mi"
        )

    def pod(self, name, reports):
        """Each container first tries to pass its limit, and notes the outcome in the folder `reports`."""
        probe = f"gpu-alloc {self.limit + 1}Mi; echo {name} {self.mode} $? >> /reports/starts"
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
        )


KINDS = [
    Kind("sliced", "time-slicing", 8000, 8000),
    Kind("sliced-init", "time-slicing", 4000, 4000, with_init=True),
    Kind("sliced-burst", "time-slicing", 10000, 50000),
    Kind("sliced-pair", "time-slicing", 12000, 12000, gpus=2),
    Kind("sliced-portion", "time-slicing", 20000, 20000, annotated=True),
    Kind("shared", "sm-sharing", 8000, 8000),
    Kind("shared-large", "sm-sharing", 35000, 35000),
    Kind("shared-burst", "sm-sharing", 10000, 50000),
    Kind("shared-pair", "sm-sharing", 6000, 6000, gpus=2),
    Kind("shared-portion", "sm-sharing", 10000, 20000, annotated=True),
    Kind("whole", "whole", CAPACITY, CAPACITY),
]
