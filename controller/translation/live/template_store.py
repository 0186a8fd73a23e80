"""Makes a template exist before anything refers to it, and holds the ones that the controller has made."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from controller.translation.model import TranslationError
from controller.translation.templates import KEEP_ANNOTATION, Template, name_for
from dra_driver.kube import APPLY_PATCH, CLAIM_TEMPLATES, ApiError, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.tracing import TRANSLATION_ANNOTATION, current_traceparent
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

GENERATED_LABEL = f"{DRIVER}/generated"
"""Written by the controller on the ResourceClaimTemplates that it made, as a label. It deletes no others."""
UNUSED_ANNOTATION = f"{DRIVER}/unused-since"
"""Written by the controller on one of its ResourceClaimTemplates: since when nothing has used it."""

_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Stored:
    namespace: str
    name: str
    resource_version: str
    # Whether it holds the spec that its name is the hash of. Anyone can make a template of any name.
    genuine: bool
    generated: bool
    keep: bool
    unused_since: str | None

    @classmethod
    def of(cls, template: Json) -> "Stored":
        metadata = template["metadata"]
        annotations = metadata.get("annotations") or {}
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            resource_version=metadata["resourceVersion"],
            genuine=name_for(template["spec"].get("spec") or {}) == metadata["name"],
            generated=(metadata.get("labels") or {}).get(GENERATED_LABEL) == "true",
            keep=annotations.get(KEEP_ANNOTATION) == "true",
            unused_since=annotations.get(UNUSED_ANNOTATION),
        )

    @property
    def path(self) -> str:
        return CLAIM_TEMPLATES.path(self.namespace, self.name)


class TemplateStore:
    """Safe to use from any thread, and from several replicas."""

    def __init__(self, kube: Kube) -> None:
        self.watcher = Watcher(
            kube, CLAIM_TEMPLATES.path(), Stored.of, self._changed, labelSelector=f"{GENERATED_LABEL}=true"
        )
        self.on_deleted: Callable[[Stored], None] = lambda stored: None
        self._kube = kube

    def is_in_use(self, namespace: str, name: str) -> bool:
        """Whether it exists, holds what its name says, and is not about to be collected."""
        cached = self.watcher.get(f"{namespace}/{name}")
        return cached is not None and cached.genuine and cached.unused_since is None

    def ensure(self, namespace: str, template: Template, *, dry_run: bool = False) -> None:
        """Raises GpufracError. It makes no request for a template that is in use already."""
        if self.is_in_use(namespace, template.name):
            return
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._settle(namespace, template, dry_run)
                return
            except ApiError as error:
                if attempts_left and error.status in (404, 409, 422):
                    continue  # Another replica, or the collector, may have got there first.
                if error.status in (400, 403, 422):
                    raise TranslationError(
                        f"cannot make ResourceClaimTemplate {template.name}: {error}"
                    ) from None
                raise

    def mark(self, stored: Stored, unused_since: str | None) -> None:
        """Raises ApiError, with status 409 if the template has changed since it was read."""
        metadata = {
            "resourceVersion": stored.resource_version,
            "annotations": {UNUSED_ANNOTATION: unused_since},
        }
        self._kube.patch(stored.path, {"metadata": metadata})

    def delete(self, stored: Stored) -> None:
        """Raises ApiError, with status 409 if the template has changed since it was read."""
        self._kube.delete(stored.path, {"preconditions": {"resourceVersion": stored.resource_version}})

    def _settle(self, namespace: str, template: Template, dry_run: bool) -> None:
        found = self._kube.find(CLAIM_TEMPLATES.path(namespace, template.name))
        stored = Stored.of(found) if found else None
        if stored and not stored.genuine and not stored.generated:
            raise TranslationError(
                f"ResourceClaimTemplate {template.name} in namespace {namespace} was not made by gpufrac, "
                "and asks for something other than the annotations do: delete it, or give it another name"
            )
        if dry_run:
            return
        if stored and stored.genuine:
            if stored.unused_since is not None:
                self.mark(stored, None)
            return
        if stored:
            self.delete(stored)
        self._create(namespace, template)

    def _create(self, namespace: str, template: Template) -> None:
        traceparent = current_traceparent()
        manifest = template.manifest(
            {"labels": {GENERATED_LABEL: "true"}},
            {TRANSLATION_ANNOTATION: traceparent} if traceparent else None,
        )
        # Applied, not posted: a post stores opaque parameters byte for byte. Any later patch respells them,
        # even one that only adds an annotation, and is then refused as a change to the immutable spec.
        path = CLAIM_TEMPLATES.path(namespace, template.name)
        stored = Stored.of(self._kube.patch(path, manifest, APPLY_PATCH, fieldManager="gpufrac"))
        if not stored.genuine:
            # Without its capacity request, each claim would take a whole GPU.
            self.delete(stored)
            raise TranslationError(
                f"the API server changed ResourceClaimTemplate {template.name} as it stored it: turn on the "
                "feature gates DRAConsumableCapacity and DRAPrioritizedList, and let no webhook edit it"
            )
        log.info("made ResourceClaimTemplate %s/%s", namespace, template.name)

    def _changed(self, key: str, old: Stored | None, new: Stored | None) -> None:
        if old and not new:
            self.on_deleted(old)
