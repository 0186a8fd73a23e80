"""Finds the GPU that a person means, and sets or lifts its cordon."""

import click

from dra_driver.cluster.snapshot import Gpu, assemble, read_gpu
from dra_driver.cordons import cordon_annotation, read_cordons
from dra_driver.devices import WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.kube import NODES, SLICES, Kube
from dra_driver.names import DRIVER, pool_name
from dra_driver.repeating import poll

_PLUGIN_SECONDS = 15
_MOST_LISTED = 20


def find_gpu(kube: Kube, node: str, gpu: str) -> tuple[Gpu, str | None]:
    """By its index, device name or UUID. Also gives the reason for its cordon, if it has one."""
    node, typed = node.strip().lower().removeprefix("node/"), gpu.strip().lower()
    found = kube.find(NODES.path(name=node)) if node else None
    cordons, gpus = (read_cordons(found), _gpus(kube, node)) if found else ({}, [])
    # A cordon outlasts a GPU that has been replaced, and can be lifted while the plugin is down.
    gpus += [
        Gpu(node, pool_name(node, name)) for name in sorted(cordons.keys() - {each.name for each in gpus})
    ]
    if not gpus:
        nodes = sorted({each.node for each in _gpus(kube, None)})
        more = f" and {len(nodes) - _MOST_LISTED} more" if len(nodes) > _MOST_LISTED else ""
        there = f"These do: {', '.join(nodes[:_MOST_LISTED])}{more}" if nodes else "Run `gpufrac doctor`"
        raise GpufracError(f"no node {node!r} publishes GPUs through gpufrac. {there}")
    for each in gpus:
        if is_called(each, typed):
            return each, cordons.get(each.name)
    listed = "".join(
        f"\n  {'-' if each.argument == each.name else each.index}  {each.name}  {each.uuid or ''}".rstrip()
        for each in gpus
    )
    raise GpufracError(f"{node} has no GPU {gpu!r}. Give the index, name or UUID of one of these:{listed}")


def is_called(gpu: Gpu, typed: str) -> bool:
    if gpu.uuid is None and len(typed) == len("GPU-00000000-0000-0000-0000-000000000000"):
        return typed.startswith(f"{gpu.name}-")  # A name is the start of the UUID.
    return typed in (gpu.name, gpu.uuid and gpu.uuid.lower(), gpu.argument)


def cordon(kube: Kube, gpu: Gpu, earlier: str | None, reason: str, *, dry_run: bool) -> None:
    """Returns once no scheduler is offered the GPU."""
    _annotate(kube, gpu, reason.strip() or earlier or "", dry_run)

    def is_closed() -> bool:
        now = _as_it_is(kube, gpu)
        return bool(now and (now.withdrawn or (now.published and now.published.closed)))

    if not (dry_run or poll(is_closed, _PLUGIN_SECONDS, 0.2)):
        raise GpufracError(
            f"the cordon on {gpu.title} is recorded, but the node's plugin has not acted on it, so the GPU "
            "may still take shares: check that the plugin runs, and is of this version, with `gpufrac doctor`"
        )
    _say(gpu, "cordoned" if earlier is None else "already cordoned", dry_run)


def uncordon(kube: Kube, gpu: Gpu, earlier: str | None, *, dry_run: bool) -> None:
    _annotate(kube, gpu, None, dry_run)

    def is_lifted() -> bool:
        now = _as_it_is(kube, gpu)
        if now is None:  # Its slice is being replaced, unless it had none.
            return not (gpu.published or gpu.withdrawn)
        return not (now.withheld and now.withheld.reason == WithheldReason.CORDONED)

    if not (dry_run or poll(is_lifted, _PLUGIN_SECONDS, 0.2)):
        raise GpufracError(
            f"the cordon on {gpu.title} is removed, but the node's plugin has not acted on that: "
            "check that it runs with `gpufrac doctor`"
        )
    _say(gpu, "already uncordoned" if earlier is None else "uncordoned", dry_run)
    if not dry_run and (now := _as_it_is(kube, gpu)) and now.withheld:
        click.echo(now.withheld.sentence("it yet"), err=True)


def _annotate(kube: Kube, gpu: Gpu, value: str | None, dry_run: bool) -> None:
    patch = {"metadata": {"annotations": {cordon_annotation(gpu.name): value}}}
    kube.patch(NODES.path(name=gpu.node), patch, dryRun="All" if dry_run else "")


def _say(gpu: Gpu, what: str, dry_run: bool) -> None:
    click.echo(f"{gpu.title} {what}{' (dry run)' if dry_run else ''}")


def _as_it_is(kube: Kube, gpu: Gpu) -> Gpu | None:
    return next((each for each in _gpus(kube, gpu.node) if each.pool == gpu.pool), None)


def _gpus(kube: Kube, node: str | None) -> list[Gpu]:
    selector = f"spec.driver={DRIVER}" + (f",spec.nodeName={node}" if node else "")
    listed = map(read_gpu, kube.items(SLICES.path(), fieldSelector=selector))
    return [gpu for each in assemble((), listed, ()) for gpu in each.gpus]
