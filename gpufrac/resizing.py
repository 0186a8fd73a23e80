"""Asks for a resize through a pod's annotation, and waits for the controller's answer."""

from contextlib import suppress

from dra_driver.errors import GpufracError
from dra_driver.kube import PODS, Json, Kube, tolerating
from dra_driver.repeating import poll
from dra_driver.resize_annotations import (
    ANNOTATION,
    STATUS_ANNOTATION,
    Ask,
    Outcome,
    State,
    read_asks,
    read_outcomes,
    write_asks,
    write_outcomes,
)
from dra_driver.wording import some

_POLL_SECONDS = 0.1


def resize(kube: Kube, namespace: str, name: str, container: str | None, ask: Ask, timeout: float) -> str:
    """What to tell the user. Raises GpufracError if the container does not have the size by the end."""
    path = PODS.path(namespace, name)

    def running_pod() -> Json:
        if (pod := kube.find(path)) is None:
            raise GpufracError(
                f"there is no pod {name!r} in namespace {namespace!r}: check the name, or pass -n"
            )
        if (phase := pod["status"].get("phase")) in ("Succeeded", "Failed") or not pod["spec"].get(
            "nodeName"
        ):
            raise GpufracError(f"pod {name} is {phase}, and only a running pod can be resized")
        return pod

    chosen = container.strip().lower() if container else _only_gpu_container(running_pod())

    def annotate() -> bool:
        pod = running_pod()
        others = {key: each for key, each in read_outcomes(pod).items() if key != chosen}
        annotations = {
            ANNOTATION: write_asks(_readable_asks(pod) | {chosen: ask}),
            # Or a second try would be taken for answered.
            STATUS_ANNOTATION: write_outcomes(others),
        }
        metadata = {"resourceVersion": pod["metadata"]["resourceVersion"], "annotations": annotations}
        with tolerating(409):
            return bool(kube.patch(path, {"metadata": metadata}))
        return False

    def outcome() -> Outcome | None:
        pod = running_pod()
        if _readable_asks(pod).get(chosen) != ask:
            raise GpufracError(f"somebody else has since asked for another size for container {chosen}")
        found = read_outcomes(pod).get(chosen)
        return found if found and found.asked == ask.written else None

    if not poll(annotate, timeout, _POLL_SECONDS):
        raise GpufracError(f"pod {name} keeps changing: try again")
    poll(lambda: (seen := outcome()) and seen.state is not State.IN_PROGRESS, timeout, _POLL_SECONDS)
    if (last := outcome()) and last.state is State.DONE:
        return f"pod/{name} container {chosen} resized. {last.message}"
    if last and last.state is State.REFUSED:
        raise GpufracError(f"cannot resize container {chosen} ({last.reason}). {last.message}")
    silent = "the plugin on its node" if last else "gpufrac's controller"
    raise GpufracError(
        f"{silent} has not answered in {timeout:g} s. The resize goes ahead when it does: check that it "
        "runs, and is of this version, with `gpufrac doctor`"
    )


def _readable_asks(pod: Json) -> dict[str, Ask]:
    with suppress(GpufracError):
        return read_asks(pod)
    return {}


def _only_gpu_container(pod: Json) -> str:
    spec = pod["spec"]
    sidecars = [each for each in spec.get("initContainers", ()) if each.get("restartPolicy") == "Always"]
    names = [c["name"] for c in (*spec["containers"], *sidecars) if c.get("resources", {}).get("claims")]
    if len(names) > 1:
        raise GpufracError(f"containers {some(names)} each have a claim: choose one with -c")
    return str(names[0] if names else spec["containers"][0]["name"])
