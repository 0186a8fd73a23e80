"""Translation of the objects in manifest files, for `gpufrac translate`."""

from collections.abc import Callable, Iterable

from controller.translation.claims.fleet import Fleet
from controller.translation.claims.near_misses import nominal_sizes
from controller.translation.files.manifests import Document
from controller.translation.model import TranslationError, UnknownSizeError
from controller.translation.packing import Packing, Placement, place
from controller.translation.templates import KEEP_ANNOTATION
from controller.translation.translator import Settings, Translation, translate_to_native
from dra_driver.errors import GpufracError
from dra_driver.kube import Json


def translate_documents(
    found: Iterable[Document],
    fleet: Fleet,
    settings: Settings,
    ask_cluster: Callable[[], Fleet] | None,
    placement: Placement = Placement.NONE,
) -> tuple[list[Json], list[str]]:
    """Each object after the templates that it is the first to need, and the warnings.

    `ask_cluster` is called only once a portion turns out to need it.
    """
    output: list[Json] = []
    warnings = nominal_sizes(fleet.declared)
    printed: set[tuple[str, str]] = set()
    for document in found:
        try:
            try:
                translation = translate_to_native(
                    document.manifest, fleet.seen_from(document.namespace), settings
                )
            except UnknownSizeError:
                if ask_cluster is None:
                    raise
                fleet, ask_cluster = _cluster_fleet(ask_cluster), None
                translation = translate_to_native(
                    document.manifest, fleet.seen_from(document.namespace), settings
                )
            if placement is not Placement.NONE:
                translation = place(translation, Packing(placement))
        except TranslationError as error:
            raise GpufracError(document.describe(error)) from None
        output += [*_new_templates(document, translation, printed), translation.manifest]
        warnings += map(document.describe, translation.warnings)
    return output, warnings


def _cluster_fleet(ask_cluster: Callable[[], Fleet]) -> Fleet:
    try:
        return ask_cluster()
    except GpufracError as error:
        raise TranslationError(
            "gpu-fraction, percentages and slots need the GPUs' size: give it, like --gpu-memory 80000Mi. "
            f"The cluster could not tell it: {error}"
        ) from None


def _new_templates(document: Document, translation: Translation, printed: set[tuple[str, str]]) -> list[Json]:
    namespace = document.namespace
    # The controller may have made the same template already, and would otherwise go on to collect it.
    metadata = ({"namespace": namespace} if namespace else {}) | {"annotations": {KEEP_ANNOTATION: "true"}}
    new = [template for template in translation.templates if (namespace, template.name) not in printed]
    printed.update((namespace, template.name) for template in new)
    return [template.manifest(metadata) for template in new]
