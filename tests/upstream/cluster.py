"""A cluster in memory. Kubernetes' libraries match and allocate, and gpufrac's own code does the rest."""

import copy
import dataclasses
import itertools
from typing import NamedTuple

import jsonpatch
import yaml

from controller.app import guarded_parts
from controller.cluster.feature_gates import CapacityGate
from controller.cluster.gpus import Inventory
from controller.cluster.policy import PolicyKeeper
from controller.component import Settings, Shared
from controller.serving.registration import Service, entry
from controller.serving.review import Kind, Review
from controller.translation.workloads import sites_of
from dra_driver import assets
from dra_driver.claim_specs import all_options, selectors_of
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, CLASSES, NAMESPACES, NODES, SLICES
from dra_driver.names import DRIVER
from dra_driver.policy import Policy, load_policy
from dra_driver.sizes import MIB
from gpufrac.commands.controller import command
from kubelet_plugin.claims.plan import plan_claim
from tests.controller.fake_api import FakeApi, catch_up
from tests.upstream.objects import as_pod
from tests.upstream.releases import RELEASES

EXAMPLES = assets.folder("examples")


class RefusedError(Exception):
    """One of gpufrac's webhooks said no."""


class Grant(NamedTuple):
    """What the plugin makes of one allocation result."""

    gpu: str
    mib: int
    mode: str = "time-slicing"


def manifests_in(path):
    return [each for each in yaml.safe_load_all(path.read_text()) if each and "kind" in each]


def caught_by(judge, new, old=None, *, namespace="team", labels=None, subresource="", user=None):
    """The registered webhooks that a write would be sent to, and the policies that would refuse it."""
    return judge.ask(
        "admit",
        operation="CREATE" if old is None else "UPDATE" if new else "DELETE",
        resource=f"{(new or old)['kind'].lower()}s",
        subresource=subresource,
        user=user or {"name": "tenant"},
        namespace={
            "metadata": {
                "name": namespace,
                "labels": {"kubernetes.io/metadata.name": namespace, **(labels or {})},
            }
        },
        object=new,
        oldObject=old,
    )


class _Api(FakeApi):
    def patch(self, path, body, *content_type, **query):
        """The controller makes its templates by server-side apply."""
        return self.put(path, body)


class Cluster:
    def __init__(self, judge, nodes, *flags, gates="default", consumable_capacity=True, namespaces=None):
        """`flags` are the controller's, and `namespaces` gives annotations by namespace."""
        self._judge = judge
        self._nodes = nodes
        self._features = dict.fromkeys(RELEASES[judge.release][gates], True)
        self._features["ConsumableCapacity"] = consumable_capacity
        self._numbers = itertools.count()
        self.results = []

        options = command.make_context("controller", list(map(str, flags))).params
        settings = Settings(**{field.name: options[field.name] for field in dataclasses.fields(Settings)})
        policy = load_policy(settings.policy) if settings.policy else Policy()
        self._offers = {node.name: node.offers(policy, consumable_capacity) for node in nodes}

        self.api = api = _Api()
        api.objects["/version"] = {"gitVersion": f"v{judge.release}.0"}
        for path in sorted(assets.folder("deviceclasses").glob("*.yaml")):
            (device_class,) = manifests_in(path)
            api.put(CLASSES.path(name=device_class["metadata"]["name"]), device_class)
        for name, annotations in (namespaces or {}).items():
            api.objects[NAMESPACES.path(name=name)] = {"metadata": {"name": name, "annotations": annotations}}
        for node in nodes:
            api.put(NODES.path(name=node.name), node.manifest())

        gate = CapacityGate(api, settings.namespace)
        gate.is_on = consumable_capacity
        shared = Shared(settings, api, Inventory(api), PolicyKeeper(api, settings.policy), gate)
        catch_up(shared.policy.watcher)
        shared.policy.tick()
        parts = guarded_parts(shared)
        self._watchers = [shared.inventory.watcher, shared.policy.watcher]
        self._watchers += [watcher for part in parts for watcher in part.watchers]
        self._publish()
        for device_class in api.items(CLASSES.path()):
            self._compile_selectors(device_class["spec"])

        service = Service(settings.namespace, settings.service)
        webhooks = [webhook for part in parts for webhook in part.webhooks]
        self.entries = [entry(webhook, service, None) for webhook in webhooks]
        self._webhooks = {each["name"]: hook for each, hook in zip(self.entries, webhooks, strict=True)}
        judge.ask("register", webhooks=self.entries)

    def admit(self, manifest, old=None, *, namespace="team", subresource=""):
        """`manifest` as the webhooks that match it leave it. Raises RefusedError."""
        for kind in (Kind.MUTATING, Kind.VALIDATING):
            for name in caught_by(self._judge, manifest, old, namespace=namespace, subresource=subresource):
                if self._webhooks[name].kind is kind:
                    manifest = _call(self._webhooks[name], manifest, old, namespace)
        return manifest

    def apply(self, manifest, namespace="team"):
        """Gives what `run` does for a pod, or for one pod from each of a workload's templates."""
        if manifest["kind"] == "Pod":
            return [self.run(manifest, namespace)]
        admitted = self.admit(manifest, namespace=namespace)
        if manifest["kind"] == "ResourceClaimTemplate":
            self.api.put(CLAIM_TEMPLATES.path(namespace, manifest["metadata"]["name"]), admitted)
        return [self.run(as_pod(site.template), namespace) for site in sites_of(admitted)]

    def run(self, pod, namespace="team"):
        """The pod's grants on the first node that has room, in order; empty if it would wait."""
        spec = self.admit(pod, namespace=namespace)["spec"]
        assert spec.get("resourceClaims"), "the pod was admitted with no claim"
        claims = [
            self._claim(namespace, each["resourceClaimTemplateName"]) for each in spec["resourceClaims"]
        ]
        for node in self._nodes:
            if not spec.get("nodeSelector", {}).items() <= node.labels.items():
                continue
            if grants := self._schedule(node, claims):
                return sorted(grants)
        return []

    def fill(self, pod, namespace="team"):
        """The grants of as many copies of `pod` as fit."""
        grants = []
        while more := self.run(pod, namespace):
            grants += more
            assert len(grants) < 200, "the pod takes up no room"
        return sorted(grants)

    def _claim(self, namespace, template_name):
        template = self.api.find(CLAIM_TEMPLATES.path(namespace, template_name))
        name = f"claim-{next(self._numbers)}"
        claim = {"apiVersion": CLAIMS.api_version, "kind": "ResourceClaim", "metadata": {"name": name}}
        claim = self.admit(claim | {"spec": template["spec"]["spec"]}, namespace=namespace)
        for option in all_options(claim["spec"]):
            self._compile_selectors(option)
        return self.api.put(CLAIMS.path(namespace, name), claim)

    def _compile_selectors(self, holder):
        for expression in selectors_of(holder):
            self._judge.ask("compileSelector", features=self._features, expression=expression)

    def _allocate(self, node, claims):
        return self._judge.ask(
            "allocate",
            features=self._features,
            node=node.manifest(),
            slices=self.api.items(SLICES.path()),
            classes=self.api.items(CLASSES.path()),
            allocated=self.results,
            claims=claims,
        )

    def _schedule(self, node, claims):
        grants = []
        for at, allocation in enumerate(self._allocate(node, claims) or ()):
            try:
                grants += self._bind(node, claims[at], allocation)
            except RefusedError:
                if not grants:
                    raise
                # Its claims met on an idle GPU in different modes. The scheduler tries the rest again.
                rest = self._schedule(node, claims[at:])
                assert rest, "only some of the pod's claims fit"
                return grants + rest
            self._publish()
        return grants

    def _bind(self, node, claim, allocation):
        """The guard, and then the plugin, must accept what the allocator wrote."""
        namespace, name = claim["metadata"]["namespace"], claim["metadata"]["name"]
        allocated = claim | {"status": {"allocation": allocation}}
        assert caught_by(self._judge, allocated, claim, subresource="status") == [f"guard.{DRIVER}"]
        self.admit(allocated, claim, namespace=namespace, subresource="status")
        self.api.put(CLAIMS.path(namespace, name), allocated)
        self.results += allocation["devices"]["results"]
        offers = {gpu: offer for gpu, offer in self._offers[node.name].items() if offer}
        for share in plan_claim(allocated, node.machine(), offers).record.shares:
            node.modes[share.gpu] = share.mode
            yield Grant(share.pool, share.memory // MIB, share.mode.value)

    def _publish(self):
        for node in self._nodes:
            for each in node.slices(self._offers[node.name]):
                self.api.put(SLICES.path(name=each["metadata"]["name"]), each)
        catch_up(*self._watchers)


def _call(webhook, manifest, old, namespace):
    review = Review(
        uid="review",
        kind={"kind": manifest["kind"]},
        operation="UPDATE" if old else "CREATE",
        namespace=namespace,
        object=copy.deepcopy(manifest),
        old_object=old,
    )
    try:
        verdict = webhook.handler(review)
    except GpufracError as error:
        raise RefusedError(f"{webhook.name}: {error}") from error
    if verdict.refusal is not None:
        raise RefusedError(f"{webhook.name}: {verdict.refusal}")
    return jsonpatch.apply_patch(manifest, list(verdict.patch))
