"""Translation of the objects in manifest files, for `gpufrac translate`."""

from collections.abc import Callable, Iterable, Sequence

from controller.translation.claims.fleet import Fleet
from controller.translation.claims.near_misses import nominal_sizes
from controller.translation.files.manifests import Document
from controller.translation.model import TranslationError, UnknownSizeError
from controller.translation.packing import Packing, Placement, place
from controller.translation.templates import KEEP_ANNOTATION
from controller.translation.translator import Settings, Translation, translate_to_native
from dra_driver.errors import GpufracError
from dra_driver.kube import Json


class RefusalsError(GpufracError):
    """Every object that was refused, so that one run shows all that there is to fix."""

    def __init__(self, refusals: Sequence[str], warnings: Sequence[str]) -> None:
        super().__init__("\nError: ".join(refusals))
        self.warnings = warnings


def translate_documents(
    found: Iterable[Document],
    fleet: Fleet,
    settings: Settings,
    ask_cluster: Callable[[], Fleet] | None,
    placement: Placement = Placement.NONE,
    advise: Callable[[Document, Fleet], Sequence[str]] = lambda document, fleet: (),
) -> tuple[list[Json], list[str]]:
    """Each object after the templates that it is the first to need, and the warnings.

    `ask_cluster` is called only once a portion turns out to need it. `advise` adds to an object's warnings.
    Raises RefusalsError.
    """
    output: list[Json] = []
    refusals: list[str] = []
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
                fleet, ask_cluster = _cluster_fleet(ask_cluster, document), None
                translation = translate_to_native(
                    document.manifest, fleet.seen_from(document.namespace), settings
                )
            if placement is not Placement.NONE:
                translation = place(translation, Packing(placement))
            advice = advise(document, fleet)
        except TranslationError as error:
            refusals.append(document.describe(error))
            continue
        output += [*_new_templates(document, translation, printed), translation.manifest]
        warnings += map(document.describe, dict.fromkeys([*translation.warnings, *advice]))
    if refusals:
        raise RefusalsError(refusals, warnings)
    return output, warnings


def _cluster_fleet(ask_cluster: Callable[[], Fleet], document: Document) -> Fleet:
    try:
        return ask_cluster()
    except GpufracError as error:
        problem = (
            "gpu-fraction, percentages and slots need the GPUs' size: give it, like --gpu-memory 80000Mi. "
            f"It could not be read from the cluster: {error}"
        )
        raise GpufracError(document.describe(problem)) from None


def _new_templates(document: Document, translation: Translation, printed: set[tuple[str, str]]) -> list[Json]:
    namespace = document.namespace
    # The controller may have made the same template already, and would otherwise go on to collect it.
    metadata = ({"namespace": namespace} if namespace else {}) | {"annotations": {KEEP_ANNOTATION: "true"}}
    new = [template for template in translation.templates if (namespace, template.name) not in printed]
    printed.update((namespace, template.name) for template in new)
    return [template.manifest(metadata) for template in new]
