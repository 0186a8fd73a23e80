"""The command line that `doctor`, `selftest` and `nodecheck` share."""

from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click
from click.core import ParameterSource
from click.decorators import FC

from gpufrac.daemon import PATH, driver_root_option
from gpufrac.kubectl import make_console, print_json
from kubelet_plugin.host.cgroups import BACKENDS
from kubelet_plugin.settings import STATE_DIR

if TYPE_CHECKING:
    from gpufrac.doctor.findings import Report


_NODE_ONLY = ("driver_root", "cgroup_backend", "state_dir", "host_root")
_CLUSTER_ONLY = ("kubeconfig", "context", "namespace", "image", "timeout")


host_root_option = click.option(
    "--host-root",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the host's / is mounted, for reading the container runtime's configuration.  [default: the "
    "root of process 1]",
)


def node_options(command: FC) -> FC:
    """Passes `node: bool`, and those of `machine_options`."""
    node = click.option("--node", is_flag=True, help="Check this machine instead of a cluster. Needs root.")
    return node(machine_options(command))


def machine_options(command: FC) -> FC:
    """Passes `driver_root`, `cgroup_backend` and `state_dir`, which may be None."""
    backend = click.option(
        "--cgroup-backend",
        type=click.Choice(BACKENDS, case_sensitive=False),
        help="The plugin's --cgroup-backend: the cgroup controller in which the NVIDIA driver keeps "
        "limits.  [default: detected]",
    )
    state_dir = click.option(
        "--state-dir", metavar="DIR", type=PATH, help=f"The plugin's --state-dir.  [default: {STATE_DIR}]"
    )
    return driver_root_option(backend(state_dir(command)))


def refuse_misplaced_options(node: bool) -> None:
    """Ignoring one would check something other than what the user meant."""
    context = click.get_current_context()
    for name in _CLUSTER_ONLY if node else _NODE_ONLY:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            advice = "is for a cluster: leave it out, or leave out --node" if node else "needs --node"
            raise click.UsageError(f"--{name.replace('_', '-')} {advice}")


def finish(report: "Report", output: str) -> NoReturn:
    from gpufrac.doctor.findings import as_json, print_report

    if output == "json":
        print_json(as_json(report))
    else:
        print_report(make_console(), report)
    raise SystemExit(1 if report.failed else 0)
