import time
from pathlib import Path

import click

from dra_driver.errors import GpufracError
from gpufrac.doctor.options import host_root_option, machine_options
from gpufrac.kubectl import INTERRUPTED, make_console


@click.command(
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="The file to write the report to. If that fails, the report goes to standard output.  [default: "
    "gpufrac-node-check-TIME.txt]",
)
@click.option("--gpu", metavar="INDEX|UUID", help="The GPU to try.  [default: an idle one]")
@machine_options
@host_root_option
def command(
    report: Path | None,
    gpu: str | None,
    driver_root: Path | None,
    cgroup_backend: str | None,
    state_dir: Path | None,
    host_root: Path | None,
) -> None:
    """Try gpufrac on this machine's GPUs, and write a report.

    It runs the plugin's start-up and the checks of `doctor --node` and `selftest --node`. It also tests the
    guesses that gpufrac's simulator makes about the NVIDIA driver. It needs no cluster and no network, and
    can try the most as root on the host.

    It changes no GPU setting and leaves a GPU that is in use alone, but it fills one idle GPU for a moment.
    Cordon a cluster's node first.

    Exits 0 if gpufrac would work here, 1 if it would not, 3 if too little could be tried to tell, and 130
    after Ctrl-C. A refuted guess is no fault of the machine, and does not change the status.

    \b
    Example:
      sudo gpufrac nodecheck --gpu 0
    """
    from rich.text import Text

    from gpufrac.doctor.host import Host
    from gpufrac.doctor.node_facts import node_settings
    from gpufrac.nodecheck.report import as_text, run_node_check, summary
    from gpufrac.selftest import interruption

    stop, console, host = interruption.listen(), make_console(stderr=True), Host.find(host_root)
    settings = node_settings(host, driver_root, cgroup_backend, state_dir)
    try:
        with console.status("Starting as the plugin does") as status:
            check = run_node_check(
                settings, host, gpu, stop, lambda what: status.update(Text(f"Trying {what}"))
            )
        interruption.pause(stop)
    except interruption.Interrupted:
        console.print("Interrupted. What the check made has been removed.")
        raise SystemExit(INTERRUPTED) from None
    except GpufracError as error:
        raise click.UsageError(str(error)) from error

    text = as_text(check)
    path = report or Path(time.strftime("gpufrac-node-check-%Y%m%dT%H%M%SZ.txt", time.gmtime()))
    try:
        # Root's default name in a shared directory must not follow somebody's link.
        with path.open("w" if report else "x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        click.echo(text.encode(errors="replace"), nl=False)
        console.print(f"Cannot write {path} ({error.strerror}), so the report went to standard output.")
    else:
        click.echo(f"{summary(check)}\nThe report is in {path.absolute()}")
    raise SystemExit(int(check.verdict))
