"""Reads Kubernetes' PodGroups, which can own a claim that all of their pods share."""

from collections.abc import Callable
from functools import cache

from dra_driver.kube import Json, Kube, Resource


def group_name(pod: Json) -> str:
    return str((pod["spec"].get("schedulingGroup") or {}).get("podGroupName") or "")


def group_path(api_version: str, namespace: str, name: str, subresource: str = "") -> str:
    return Resource(api_version, "podgroups").path(namespace, name, subresource)


def group_reader(kube: Kube, namespace: str) -> Callable[[str], Json | None]:
    """Reads each PodGroup once, and nothing for an empty name. The reader raises ApiError."""

    @cache
    def versions() -> list[str]:
        # Each Kubernetes release so far has served them under another one.
        return [each["groupVersion"] for each in kube.get("/apis/scheduling.k8s.io")["versions"]]

    @cache
    def read(name: str) -> Json | None:
        found = (kube.find(group_path(version, namespace, name)) for version in (versions() if name else ()))
        return next(filter(None, found), None)

    return read
