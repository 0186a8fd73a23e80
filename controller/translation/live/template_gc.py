"""Deletes the templates that nothing has used for a while, and makes again those that something still needs.

Every replica runs this, with no leader. A template is first marked as unused, and deleted only if a much
later sweep finds the same version of it unused. Admission takes the mark off, which makes that deletion fail.
"""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from controller.translation.live.template_store import Stored, TemplateStore
from controller.translation.packing import every_ranking
from controller.translation.record import read_record
from controller.translation.templates import Template
from controller.translation.translator import recorded_templates
from controller.translation.workloads import JOB, KINDS, Claims, Site, is_pod, sites_of
from dra_driver.cluster.pods import LIVE_PODS
from dra_driver.errors import GpufracError
from dra_driver.kube import PODS, ApiError, Json, Kube, Resource

log = logging.getLogger(__name__)

TICK_SECONDS = 5.0
# A pod that was admitted just before its template was deleted is stored within this time.
_SETTLING = timedelta(seconds=30)


@dataclass
class Uses:
    """What the objects of one namespace refer to."""

    names: set[str] = field(default_factory=set)
    # For each template that a claim has yet to be made from, one site that can say what it held.
    awaited: dict[str, Site] = field(default_factory=dict)

    def add(self, manifest: Json) -> None:
        status = manifest.get("status", {}) if is_pod(manifest) else {}
        made = {claim["name"] for claim in status.get("resourceClaimStatuses") or ()}
        for site in sites_of(manifest):
            spec = site.template.get("spec")
            claims = spec.get("resourceClaims") if isinstance(spec, dict) else None
            for claim in claims if isinstance(claims, list) else ():
                if isinstance(claim, dict) and isinstance(
                    name := claim.get("resourceClaimTemplateName"), str
                ):
                    self.names.add(name)
                    if str(claim.get("name")) not in made and name in _recorded_names(site):
                        self.awaited.setdefault(name, site)


def _recorded_names(site: Site) -> list[str]:
    try:
        record = read_record(site.annotations)
    except GpufracError:
        return []
    return [claim.template for claim in record.claims] if record else []


class Collector:
    def __init__(
        self,
        kube: Kube,
        store: TemplateStore,
        grace: timedelta,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.wake = threading.Event()
        self._kube = kube
        self._store = store
        self._grace = grace
        self._clock = clock
        self._swept_at: datetime | None = None
        # Namespaces that lost a template which was not marked as unused, and until when to look at them.
        self._disturbed: dict[str, datetime] = {}
        store.on_deleted = self._deleted

    def tick(self) -> None:
        """Raises ApiError, and then the next tick tries the same again."""
        now = self._clock()
        # Read before any list, so that whatever uses a template after that list has also changed it.
        stored: dict[str, list[Stored]] = defaultdict(list)
        for template in self._store.watcher.snapshot().values():
            stored[template.namespace].append(template)
        disturbed = self._disturbed.copy()
        due = self._swept_at is None or now - self._swept_at >= self._grace / 2
        namespaces = disturbed.keys() | (stored.keys() if due else set())

        # The first sweep looks everywhere: a namespace may have lost its templates while nobody watched.
        uses = self._uses([None] if self._swept_at is None else sorted(namespaces))
        for namespace in namespaces | uses.keys():
            self._sweep(namespace, stored[namespace], uses[namespace], now)

        if due:
            self._swept_at = now
        for namespace, until in disturbed.items():
            if until < now and self._disturbed[namespace] == until:
                del self._disturbed[namespace]

    def _deleted(self, template: Stored) -> None:
        if template.unused_since is None:
            self._disturbed[template.namespace] = self._clock() + _SETTLING
            self.wake.set()

    def _uses(self, scopes: Sequence[str | None]) -> dict[str, Uses]:
        uses: dict[str, Uses] = defaultdict(Uses)
        workloads = self._workload_resources() if scopes else []
        for scope in scopes:
            for manifest in self._live_objects(scope, workloads):
                uses[manifest["metadata"]["namespace"]].add(manifest)
        return uses

    def _workload_resources(self) -> list[Resource]:
        """Of the kinds whose pod templates get claims, those that this cluster has."""
        groups = self._kube.get("/apis")["groups"]
        served = {group["name"]: [each["groupVersion"] for each in group["versions"]] for group in groups}
        kinds = [kind for kind in KINDS if kind.claims is not Claims.NEVER and kind.group in served]
        # The kinds of one group need not share a version: MPIJob does not.
        versions = {version for kind in kinds for version in served[kind.group]}
        plurals = {
            version: {each["name"] for each in self._kube.get(f"/apis/{version}")["resources"]}
            for version in versions
        }
        found = (
            [
                Resource(version, kind.plural)
                for version in served[kind.group]
                if kind.plural in plurals[version]
            ]
            for kind in kinds
        )
        return [resources[0] for resources in found if resources]

    def _live_objects(self, namespace: str | None, workloads: Iterable[Resource]) -> Iterator[Json]:
        for resource in workloads:
            for workload in self._kube.items(resource.path(namespace)):
                if not (resource.plural == JOB.plural and _has_ended(workload)):
                    yield workload
        for pod in self._kube.items(PODS.path(namespace), fieldSelector=LIVE_PODS):
            yield pod | {"apiVersion": "v1", "kind": "Pod"}

    def _sweep(self, namespace: str, stored: Sequence[Stored], uses: Uses, now: datetime) -> None:
        """One namespace's failure, such as a quota on templates, does not hold up the others."""
        for template in stored:
            with _logged(f"cannot collect {namespace}/{template.name}"):
                self._collect(template, template.keep or template.name in uses.names, now)
        for name in uses.awaited.keys() - {template.name for template in stored}:
            with _logged(f"cannot recreate ResourceClaimTemplate {namespace}/{name}"):
                self._store.ensure(namespace, _template_called(name, uses.awaited[name]))

    def _collect(self, template: Stored, used: bool, now: datetime) -> None:
        since = _time(template.unused_since)
        if used:
            if template.unused_since is not None:
                self._store.mark(template, None)
        elif since is None or since > now + self._grace:
            self._store.mark(template, now.isoformat(timespec="seconds"))
        elif now - since >= self._grace:
            self._store.delete(template)
            log.info("collected ResourceClaimTemplate %s/%s", template.namespace, template.name)


def _template_called(name: str, site: Site) -> Template:
    # The pod may be from before --placement was changed.
    for template in (each for plain in recorded_templates(site) for each in every_ranking(plain)):
        if template.name == name:
            return template
    raise GpufracError("its annotations no longer give that template: create the workload again")


def _has_ended(job: Json) -> bool:
    conditions = (job.get("status") or {}).get("conditions") or ()
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "").astimezone(UTC)
    except (ValueError, OverflowError):
        return None


@contextlib.contextmanager
def _logged(failure: str) -> Iterator[None]:
    try:
        yield
    except GpufracError as error:
        lost_a_race = isinstance(error, ApiError) and error.status in (404, 409)
        log.log(logging.DEBUG if lost_a_race else logging.WARNING, "%s: %s", failure, error)
