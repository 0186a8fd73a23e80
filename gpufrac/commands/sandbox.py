"""`gpufrac sandbox`: the command line over `sandbox.client`."""

import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sandbox.settings import MAX_CONTROLLER_REPLICAS, NODE_NAME, NODE_NAMES, Settings, parse_feature_gates

if TYPE_CHECKING:
    from sandbox.client import Sandbox

_TARGETS = """TARGET is plugin, controller, mps, kubelet, apiserver or node. One replica is controller-0,
controller-1 and so on; scheduler, controller-manager, etcd, containerd, driver and prometheus work too.
With several nodes, node and plugin stand for all of them, and node-b and plugin@node-b for one."""

_state = click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory that names the sandbox and holds its logs. [default: ~/.local/state/gpufrac/sandbox]",
)
_target = click.argument("target")
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True)
_DRIVERS = click.Choice([615, 580])
toolkit_bin_option = click.option(
    "--toolkit-bin",
    type=_FOLDER,
    help="Run NVIDIA's own nvidia-ctk and nvidia-cdi-hook from this directory, not the simulated ones.",
)
runtime_bin_option = click.option(
    "--runtime-bin",
    type=_FOLDER,
    help="Run whichever of containerd (with its shim and ctr), runc and crun this directory holds.",
)


def _open(state: Path | None) -> "Sandbox":
    if sys.platform != "linux":
        from sandbox.host import why_unsupported

        raise click.ClickException(str(why_unsupported()))
    from sandbox.client import Sandbox

    return Sandbox(state, progress=lambda message: click.echo(message, err=True))


def _by_node(
    kind: "click.ParamType[Any]",
) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], dict[str, Any]]:
    def parse(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
        parts = [each.partition(":") for each in given]
        if not all(colon for _, colon, _ in parts):
            raise click.BadParameter(f"write {option.metavar}, where NODE is a name such as node-b")
        return {node: kind.convert(value, option, context) for node, _, value in parts}

    return parse


@click.group()
def command() -> None:
    """Run a real cluster with simulated GPUs on this machine.

    It needs root on x86-64 Linux, and no GPU, Docker or virtual machine.
    """


@command.command()
@click.option("--gpus", default=Settings.gpus, metavar="MODEL=N,...", help="The simulated GPUs.")
@click.option("--driver", type=_DRIVERS, default=Settings.driver, help="NVIDIA driver branch.")
@click.option(
    "--nodes",
    type=click.IntRange(1, len(NODE_NAMES)),
    default=Settings.nodes,
    help="How many nodes to run. They are called node-a, node-b and so on.",
)
@click.option(
    "--node-gpus",
    multiple=True,
    metavar="NODE:MODEL=N,...",
    callback=_by_node(click.STRING),
    help="One node's GPUs, in place of --gpus. Repeatable.",
)
@click.option(
    "--node-driver",
    "node_drivers",
    multiple=True,
    metavar="NODE:BRANCH",
    callback=_by_node(_DRIVERS),
    help="One node's driver, in place of --driver. Repeatable.",
)
@_state
@click.option(
    "--policy",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A node policy for the plugin and the controller. Later changes to the file are picked up.",
)
@click.option("--feature-gates", default="", metavar="NAME=BOOL,...", help="Change Kubernetes feature gates.")
@click.option("--kubernetes-bin", type=_FOLDER, help="Run the Kubernetes programs in this directory.")
@toolkit_bin_option
@runtime_bin_option
@click.option(
    "--controller-replicas",
    type=click.IntRange(0, MAX_CONTROLLER_REPLICAS),
    default=Settings.controller_replicas,
    help="How many controllers to run.",
)
@click.option("--plugin-arg", multiple=True, metavar="ARG", help="Pass to `gpufrac plugin`. Repeatable.")
@click.option(
    "--controller-arg", multiple=True, metavar="ARG", help="Pass to `gpufrac controller`. Repeatable."
)
@click.option("--mps-arg", multiple=True, metavar="ARG", help="Pass to `gpufrac mps`. Repeatable.")
@click.option(
    "--time-sliced-burst/--no-time-sliced-burst",
    default=True,
    help="Whether time-sliced containers may burst.",
)
@click.option("--prometheus", is_flag=True, help="Also run Prometheus, at http://127.0.0.1:9090 inside.")
@click.option("--bare", is_flag=True, help="Only the cluster and the simulated driver, without gpufrac.")
@click.option("--from-chart", is_flag=True, help="Build gpufrac's image, and run it as pods from its chart.")
@click.option(
    "--enforce/--no-enforce", default=True, help="Whether the driver honours the limits it accepts."
)
@click.option(
    "--memory-backend",
    type=click.Choice(["misc", "dmem"]),
    default=Settings.memory_backend,
    help="The cgroup controller whose limits the driver imitates.",
)
def up(state: Path | None, policy: Path | None, feature_gates: str, **options: Any) -> None:
    """Start a sandbox, and return when pods can claim its GPUs."""
    if options["bare"] and options["from_chart"]:
        raise click.UsageError("give --bare or --from-chart, not both")
    args = {name: given for name in ("plugin", "controller", "mps") if (given := options.pop(f"{name}_arg"))}
    if policy:
        from dra_driver.policy import load_policy

        load_policy(policy)  # A mistake shows now, rather than in a component's log.
        for name in ("plugin", "controller") if options["controller_replicas"] else ("plugin",):
            args[name] = (*args.get(name, ()), f"--policy={policy.absolute()}")
    settings = Settings(feature_gates=parse_feature_gates(feature_gates), args=args, **options)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # Clean up as on Ctrl-C.
    started = time.monotonic()
    sandbox = _open(state).up(settings)
    where = f" --state {shlex.quote(str(sandbox.state.path))}" if state else ""
    click.echo(f"The sandbox is up, after {time.monotonic() - started:.0f} s. Try:")
    click.echo(
        f"  gpufrac sandbox exec{where} -- kubectl get {'nodes' if settings.bare else 'resourceslices'}"
    )


@command.command("exec", context_settings={"allow_interspersed_args": False})
@_state
@click.option("--node", default=NODE_NAME, metavar="NAME", help="The node to run it on.")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def exec_(state: Path | None, node: str, argv: tuple[str, ...]) -> None:
    """Run a command inside, with KUBECONFIG set and kubectl, helm and gpufrac on PATH."""
    sandbox = _open(state)
    # Finding another node waits for a start or a restart that is under way.
    (sandbox if node == NODE_NAME else sandbox.node(node)).exec(argv)


@command.command(epilog=_TARGETS)
@_state
@_target
def stop(state: Path | None, target: str) -> None:
    """Kill a component outright, or cut a node's power."""
    _open(state).stop(target)


@command.command(epilog=_TARGETS)
@_state
@_target
def start(state: Path | None, target: str) -> None:
    """Start what is stopped, and wait until it is ready."""
    _open(state).start(target)


@command.command(epilog=_TARGETS)
@_state
@_target
def restart(state: Path | None, target: str) -> None:
    """Kill a component and start it again, or reboot a node."""
    _open(state).restart(target)


@command.command()
@_state
def status(state: Path | None) -> None:
    """List the components and whether they run."""
    sandbox = _open(state)
    frozen = sandbox.frozen()
    for name, pid in sandbox.pids().items():
        condition = "frozen" if name in frozen else "running"
        click.echo(f"{name:<20}{f'{condition}, pid {pid}' if pid else 'stopped'}")
    for name in sandbox.disconnected():
        click.echo(f"{name} is cut off from the API server.")


@command.command()
@_state
@click.argument("component")
def logs(state: Path | None, component: str) -> None:
    """Print a component's log. With several nodes, name one, as in plugin@node-b."""
    click.echo(_open(state).log(component), nl=False)


@command.command()
@_state
def down(state: Path | None) -> None:
    """End a sandbox, leaving no process, mount or cgroup."""
    sandbox = _open(state)
    click.echo("The sandbox is down." if sandbox.down() else f"There is no sandbox in {sandbox.state.path}.")
