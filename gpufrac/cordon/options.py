"""The arguments and flags that the three commands have in common."""

import click
from click.decorators import FC

from gpufrac.kubectl import cluster_options, complete_names

reason_option = click.option(
    "--reason",
    default="",
    metavar="TEXT",
    help="A note for administrators, such as a ticket number. `gpufrac status` and `gpufrac doctor` show it.",
)


def gpu_options(command: FC) -> FC:
    """Passes `node`, `gpu`, `dry_run`, `kubeconfig` and `context`."""
    node = click.argument("node", shell_complete=complete_names("nodes"))
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Ask the API server whether each step is allowed, and change nothing."
    )
    return node(click.argument("gpu")(dry_run(cluster_options(command))))
