"""`gpufrac sandbox`: the command line over `sandbox.client`."""

import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sandbox.settings import (
    DEFAULT_GATES,
    MAX_CONTROLLER_REPLICAS,
    NODE_NAME,
    NODE_NAMES,
    Settings,
    parse_feature_gates,
)

if TYPE_CHECKING:
    from sandbox.client import Sandbox

_TARGETS = """TARGET is node, or a component: plugin, mps, controller, kubelet, containerd, driver (the
simulated kernel module), apiserver, scheduler, controller-manager, etcd or prometheus. controller means
every replica, and controller-0 the first. With several nodes, node and plugin mean all of them, and node-b
and plugin@node-b mean one."""

_state = click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory that identifies the sandbox and holds its logs. Use several to run several "
    "sandboxes.  [default: $GPUFRAC_SANDBOX_STATE, or ~/.local/state/gpufrac/sandbox]",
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
    help="Run the containerd (with containerd-shim-runc-v2 and ctr), runc or crun in this directory. crun "
    "needs a host with only cgroup v2.",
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

    It needs root on x86-64 Linux, and no GPU, Docker or virtual machine. In a container, that means
    --privileged.
    """


@command.command()
@click.option(
    "--gpus",
    default=Settings.gpus,
    metavar="MODEL=N,...",
    help="Each node's simulated GPUs, up to 64. The models are t4, l4, l40s, a100-40, a100, h100, "
    "h100-mig, h200, b200 and gb10.",
)
@click.option(
    "--driver",
    type=_DRIVERS,
    default=Settings.driver,
    help="The branch of the simulated NVIDIA driver. 580 has no per-container memory limits.",
)
@click.option(
    "--nodes",
    metavar="N",
    type=click.IntRange(1, len(NODE_NAMES)),
    default=Settings.nodes,
    help="How many nodes to run. They are called node-a, node-b and so on.",
)
@click.option(
    "--node-gpus",
    multiple=True,
    metavar="NODE:MODEL=N,...",
    callback=_by_node(click.STRING),
    help="One node's GPUs, in place of --gpus, such as node-b:l40s=4. Repeatable.",
)
@click.option(
    "--node-driver",
    "node_drivers",
    multiple=True,
    metavar="NODE:BRANCH",
    callback=_by_node(_DRIVERS),
    help="One node's driver, in place of --driver, such as node-b:580. Repeatable.",
)
@_state
@click.option(
    "--policy",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A node policy file for the plugin and the controller. Reloaded when it changes, except with "
    "--from-chart.",
)
@click.option(
    "--feature-gates",
    default="",
    show_default=False,
    metavar="NAME=BOOL,...",
    help="Turn Kubernetes feature gates on or off. These are on unless you change them: "
    f"{', '.join(DEFAULT_GATES)}.",
)
@click.option(
    "--kubernetes-bin",
    type=_FOLDER,
    help="Run another Kubernetes release: the kube-apiserver, kube-controller-manager, kube-scheduler, "
    "kubelet and, if present, kubectl in this directory.",
)
@toolkit_bin_option
@runtime_bin_option
@click.option(
    "--controller-replicas",
    metavar="N",
    type=click.IntRange(0, MAX_CONTROLLER_REPLICAS),
    default=Settings.controller_replicas,
    help="How many replicas of gpufrac's controller to run.",
)
@click.option(
    "--plugin-arg",
    multiple=True,
    metavar="ARG",
    help="One more argument for `gpufrac plugin`, as in --plugin-arg=--log-level=debug. Repeatable.",
)
@click.option(
    "--controller-arg",
    multiple=True,
    metavar="ARG",
    help="One more argument for `gpufrac controller`. Repeatable.",
)
@click.option(
    "--mps-arg", multiple=True, metavar="ARG", help="One more argument for `gpufrac mps`. Repeatable."
)
@click.option(
    "--time-sliced-burst/--no-time-sliced-burst",
    default=True,
    help="Whether the plugin gets --time-sliced-burst, which lets time-sliced containers use memory above "
    "their request.",
)
@click.option(
    "--prometheus",
    is_flag=True,
    help="Also run Prometheus, at http://127.0.0.1:9090 inside the sandbox. It scrapes gpufrac every 2 "
    "seconds, and has gpufrac's rules.",
)
@click.option("--bare", is_flag=True, help="Run only the cluster and the simulated driver, without gpufrac.")
@click.option(
    "--from-chart",
    is_flag=True,
    help="Build gpufrac's image, and install it with its Helm chart. Needs a checkout, overlay mounts and "
    "apt.",
)
@click.option(
    "--enforce/--no-enforce",
    default=True,
    help="With --no-enforce, the simulated driver accepts memory limits but holds no process to them.",
)
@click.option(
    "--memory-backend",
    type=click.Choice(["misc", "dmem"]),
    default=Settings.memory_backend,
    help="The cgroup controller whose limits the simulated driver imitates.",
)
def up(state: Path | None, policy: Path | None, feature_gates: str, **options: Any) -> None:
    """Start a sandbox, and wait until pods can claim its GPUs.

    The first run downloads about 250 MB, and keeps 1 GB in ~/.cache/gpufrac. It replaces a sandbox that was
    killed. After a failure or Ctrl-C, nothing is left running.

    OTEL_* variables reach gpufrac's components, and GOGC reaches those of Kubernetes.

    \b
    Example:
      sudo gpufrac sandbox up --nodes 2 --gpus h100=2
    """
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
@click.option("--node", default=NODE_NAME, metavar="NAME", help="The node to run the command on.")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def exec_(state: Path | None, node: str, argv: tuple[str, ...]) -> None:
    """Run a command inside the sandbox.

    COMMAND runs in your working directory, with KUBECONFIG set and kubectl, helm, ctr and gpufrac on PATH.
    Standard input, signals and the exit status pass through.

    \b
    Example:
      sudo gpufrac sandbox exec -- kubectl get resourceslices
    """
    sandbox = _open(state)
    # Finding another node waits for a start or a restart that is under way.
    (sandbox if node == NODE_NAME else sandbox.node(node)).exec(argv)


@command.command(epilog=_TARGETS)
@_state
@_target
def stop(state: Path | None, target: str) -> None:
    """Kill a component outright, or cut a node's power.

    It stays stopped until `gpufrac sandbox start`.

    \b
    Example:
      sudo gpufrac sandbox stop controller
    """
    _open(state).stop(target)


@command.command(epilog=_TARGETS)
@_state
@_target
def start(state: Path | None, target: str) -> None:
    """Start a stopped component or node.

    It returns when the target is ready, as far as the other running components allow.

    \b
    Example:
      sudo gpufrac sandbox start controller
    """
    _open(state).start(target)


@command.command(epilog=_TARGETS)
@_state
@_target
def restart(state: Path | None, target: str) -> None:
    """Kill a component and start it again, or reboot a node.

    It returns when the target is ready. A reboot loses the node's containers, /run and GPU state. /var/lib,
    the control plane and the controller stay.

    \b
    Example:
      sudo gpufrac sandbox restart node
    """
    _open(state).restart(target)


@command.command()
@_state
def status(state: Path | None) -> None:
    """List the components and whether they run.

    Nothing restarts a component that exits: use `gpufrac sandbox start`.

    \b
    Example:
      sudo gpufrac sandbox status
    """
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
    """Print a component's log.

    COMPONENT is a name that `gpufrac sandbox status` lists, such as plugin or, with several nodes,
    plugin@node-b.

    \b
    Example:
      sudo gpufrac sandbox logs plugin
    """
    click.echo(_open(state).log(component), nl=False)


@command.command()
@_state
def down(state: Path | None) -> None:
    """Stop a sandbox and remove it.

    It leaves no process, mount or cgroup, and deletes only the sandbox's own files.

    \b
    Example:
      sudo gpufrac sandbox down
    """
    sandbox = _open(state)
    click.echo("The sandbox is down." if sandbox.down() else f"There is no sandbox in {sandbox.state.path}.")
