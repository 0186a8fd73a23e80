"""Lets a test look inside a simulated driver and break it, from Python or from a command line."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from dra_driver.errors import GpufracError
from sandbox.nvidia import wire
from sandbox.nvidia.kernel.codes import Nvml


@dataclass(frozen=True)
class Control:
    """The driver at `root`. A GPU is named by its index or its UUID."""

    root: Path

    def state(self) -> dict[str, Any]:
        """GPUs, limits, CUDA processes and MPS daemons. Sizes are bytes; pids are as it sees them."""
        state: dict[str, Any] = self._ask("state")
        return state

    def inject_xid(self, gpu: int | str, xid: int, *, only_gpu_instance: bool = False) -> None:
        """Raises an Xid event. Unless it is an application's fault, the GPU then asks for a reset.

        Given a MIG device's UUID, the event names its compute instance, or only its GPU instance.
        """
        self._ask("xid", gpu, xid, only_gpu_instance)

    def inject_ecc(self, gpu: int | str, *, corrected: bool = False) -> None:
        """Counts a memory error and raises its event. An uncorrected one also raises Xid 48."""
        self._ask("ecc", gpu, corrected)

    def lose(self, gpu: int | str) -> None:
        """Drops a GPU off the bus."""
        self._ask("lose", gpu)

    def recover(self, gpu: int | str) -> None:
        """Brings a lost GPU back, and clears what Xids and ECC errors left, as if the fault had passed."""
        self._ask("recover", gpu)

    def fault_server(self, server: int | str, gpu: int | str | None = None) -> None:
        """A fatal fault for the clients of the MPS server with this name or pid, on one GPU or on all."""
        self._ask("fault-server", str(server), gpu)

    def hang(self, gpu: int | str, hung: bool = True) -> None:
        """Blocks NVML calls on a GPU's handle, until this is called with False."""
        self._ask("hang", gpu, hung)

    def hang_start(self, hung: bool = True) -> None:
        """Blocks nvmlInit, until this is called with False."""
        self._ask("hang-start", hung)

    def fail_limits(self, gpu: int | str, code: int = Nvml.UNKNOWN.value) -> None:
        """Makes both limit calls on a GPU return an NVML code, until this is called with 0."""
        self._ask("fail-limits", gpu, code)

    def fail_call(self, function: str, code: int, gpu: int | str | None = None) -> None:
        """Makes an NVML function return a code, on one GPU or on all, until this is called with 0."""
        self._ask("fail-call", function, code, gpu)

    def fabric(self, gpu: int | str, registered: bool) -> None:
        """While off, a GPU waits for the fabric manager: NVML answers, and CUDA does not start."""
        self._ask("fabric", gpu, registered)

    def set_mig_mode(self, gpu: int | str, enabled: bool, *, resetless: bool = False) -> None:
        """Turns MIG on or off. Instances and processes prevent it, as do NVML handles unless resetless."""
        self._ask("mig-mode", gpu, enabled, resetless)

    def set_mig_layout(self, gpu: int | str, profiles: Sequence[str], *, new_uuids: bool = False) -> None:
        """Replaces all of a GPU's MIG instances, unless one is in use. A UUID stays with its place."""
        self._ask("mig-layout", gpu, list(profiles), new_uuids)

    def destroy_mig_device(self, uuid: str) -> None:
        """Destroys one MIG device unless it is in use, and its GPU instance if that is left empty."""
        self._ask("mig-destroy", uuid)

    def cap_nodes(self, present: bool) -> None:
        """While off, the host has no /dev/nvidia-caps, so the toolkit's spec lacks those nodes."""
        self._ask("cap-nodes", present)

    def enforce(self, enforce: bool) -> None:
        """While off, limits are accepted and read back but bind nobody."""
        self._ask("enforce", enforce)

    def _ask(self, *words: object) -> Any:
        try:
            code, reply = wire.call(self.root, "control", json.dumps(words))
        except OSError as error:
            raise GpufracError(
                f"no simulated driver answers at {self.root} ({error.strerror or error}); "
                "check the root, and that its kernel process runs"
            ) from error
        if code:
            raise GpufracError(reply.decode())
        return json.loads(reply)


@click.group()
@click.option("--root", type=Path, required=True, help="The driver root.")
@click.pass_context
def _cli(context: click.Context, root: Path) -> None:
    """Look inside a simulated NVIDIA driver, or break it. A GPU is an index or a UUID."""
    context.obj = Control(root)


def _command(name: str, method: Callable[..., object], *parameters: click.Parameter) -> None:
    @click.pass_obj
    def call(control: Control, /, **arguments: object) -> None:
        try:
            result = method(control, **arguments)
        except GpufracError as error:
            raise click.ClickException(str(error)) from error
        if result is not None:
            click.echo(json.dumps(result, indent=2))

    _cli.add_command(click.Command(name, callback=call, params=list(parameters), help=method.__doc__))


_GPU = click.Argument(["gpu"])
_command("state", Control.state)
_command(
    "xid",
    Control.inject_xid,
    _GPU,
    click.Argument(["xid"], type=int),
    click.Option(["--only-gpu-instance"], is_flag=True),
)
_command("ecc", Control.inject_ecc, _GPU, click.Option(["--corrected"], is_flag=True))
_command("lose", Control.lose, _GPU)
_command("recover", Control.recover, _GPU)
_command("fault-server", Control.fault_server, click.Argument(["server"]), click.Option(["--gpu"]))
_command("hang", Control.hang, _GPU, click.Argument(["hung"], type=bool, default=True))
_command("hang-start", Control.hang_start, click.Argument(["hung"], type=bool, default=True))
_command("fail-limits", Control.fail_limits, _GPU, click.Argument(["code"], default=Nvml.UNKNOWN.value))
_command(
    "fail-call",
    Control.fail_call,
    click.Argument(["function"]),
    click.Argument(["code"], type=int),
    click.Option(["--gpu"]),
)
_command("fabric", Control.fabric, _GPU, click.Argument(["registered"], type=bool))
_command(
    "mig-mode",
    Control.set_mig_mode,
    _GPU,
    click.Argument(["enabled"], type=bool),
    click.Option(["--resetless"], is_flag=True),
)
_command(
    "mig-layout",
    Control.set_mig_layout,
    _GPU,
    click.Argument(["profiles"], nargs=-1),
    click.Option(["--new-uuids"], is_flag=True),
)
_command("mig-destroy", Control.destroy_mig_device, click.Argument(["uuid"]))
_command("cap-nodes", Control.cap_nodes, click.Argument(["present"], type=bool))
_command("enforce", Control.enforce, click.Argument(["enforce"], type=bool))

if __name__ == "__main__":
    _cli()
