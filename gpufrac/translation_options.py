"""The options that `gpufrac controller` and `gpufrac translate` share, so that both translate alike."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def request_options(*, gpu_memory_help: str, policy_help: str) -> Callable[[_Command], _Command]:
    """Those that decide what a pod gets, which `migrate check` takes too."""
    options = [
        click.option("--gpu-memory", metavar="SIZE[,LABEL=VALUE...]", multiple=True, help=gpu_memory_help),
        click.option(
            "--policy", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help=policy_help
        ),
        click.option(
            "--translate-hami",
            is_flag=True,
            help="Translate HAMi's resource names (nvidia.com/gpumem, gpumem-percentage, gpucores and "
            "priority) to fractions.",
        ),
        click.option(
            "--hami-resource",
            metavar="ROLE=NAME",
            multiple=True,
            help="Accept another name for one of HAMi's resources, such as count=nvidia.com/vgpu. ROLE is "
            "count, memory (in MiB), percentage, cores or priority. Implies --translate-hami. Repeatable.",
        ),
        click.option(
            "--translate-whole-gpus",
            is_flag=True,
            help="Translate a plain nvidia.com/gpu to that many GPUs of the DeviceClass whole-device.",
        ),
        click.option(
            "--translate-mig",
            is_flag=True,
            help="Translate MIG resource names, such as nvidia.com/mig-3g.40gb, to the DeviceClass "
            "mig-device.",
        ),
    ]
    return _together(options)


def translation_options(
    *, gpu_memory_help: str, policy_help: str, placement: str
) -> Callable[[_Command], _Command]:
    """Passes each under its own name. `placement` is the default of that option.

    Only a command that has `auto` for its default offers it, since that needs a view of the cluster.
    """
    options = [
        request_options(gpu_memory_help=gpu_memory_help, policy_help=policy_help),
        click.option(
            "--tolerate",
            metavar="KEY[:EFFECT]",
            multiple=True,
            default=["nvidia.com/gpu"],
            help="A taint of the GPU nodes that translated pods should tolerate, or '' for none. EFFECT is "
            "NoSchedule unless given. Repeatable.",
        ),
        click.option(
            "--placement",
            type=click.Choice(
                list(dict.fromkeys(["pack", "spread", "none", placement])), case_sensitive=False
            ),
            default=placement,
            help="Where pods prefer to go: pack prefers nodes and GPUs that are in use, spread prefers idle "
            "ones, and none leaves it to the scheduler."
            + (" auto packs as far as the nodes' CPU and RAM allow." if placement == "auto" else ""),
        ),
    ]
    return _together(options)


def _together(options: Sequence[Callable[[_Command], _Command]]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
