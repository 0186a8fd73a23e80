from pathlib import Path

import click

from gpufrac.daemon import (
    dev_root_option,
    driver_root_option,
    log_level_option,
    state_dir_option,
    stop_on_signals,
)


@click.command()
@driver_root_option
@dev_root_option
@state_dir_option
@click.option(
    "--check",
    is_flag=True,
    help="Start nothing. Exit 0 if the daemon is ready, or else say why not and exit 1.",
)
@log_level_option
def command(
    driver_root: Path | None, state_dir: Path, check: bool, log_level: str, dev_root: Path | None = None
) -> None:
    """Run and supervise a GPU node's MPS daemon.

    sm-sharing and burst need NVIDIA's MPS daemon. Stopping this command ends the GPU work of every sm-sharing
    container on the node.

    It needs root and the host's PID namespace. The Helm chart runs this command for you.
    """
    from kubelet_plugin.mps.layout import Layout

    if check:
        Layout.under(state_dir).generation()
        return

    from dra_driver.logs import configure_logs
    from kubelet_plugin.mps.supervisor import supervise

    configure_logs(log_level)
    supervise(driver_root, state_dir, stop_on_signals(), dev_root)
