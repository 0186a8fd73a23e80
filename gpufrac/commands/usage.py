"""`gpufrac usage`."""

import time
from pathlib import Path

import click

from gpufrac.kubectl import make_console, print_json


def _grouping(text: str) -> tuple[str, str | None]:
    kind, _, key = (part.strip() for part in text.partition("="))
    if kind.lower() not in (("label",) if key else ("namespace", "pod")) or not key.isprintable():
        raise ValueError(f"{text[:64]!r} is not namespace, pod or label=KEY")
    return kind.lower(), key or None


@click.command()
@click.option(
    "--prometheus",
    metavar="URL",
    required=True,
    envvar="GPUFRAC_PROMETHEUS",
    show_envvar=True,
    help="The Prometheus that scrapes gpufrac. The URL may hold USER:PASSWORD@. A bearer token goes in "
    "GPUFRAC_PROMETHEUS_TOKEN, and the path of a CA file in SSL_CERT_FILE.",
)
@click.option(
    "--since",
    metavar="TIME",
    default="30d",
    help="The start of the period: a time ago, such as 7d, or a date, such as 2026-03, 2026-03-01 or "
    "2026-03-01T09:00+01:00. A date means its first moment, in UTC unless it has an offset.",
)
@click.option(
    "--until", metavar="TIME", help="The end of the period, written like --since.  [default: the last scrape]"
)
@click.option(
    "--by",
    metavar="namespace|pod|label=KEY",
    type=_grouping,
    default="namespace",
    help="What to total in each row. A pod without the label counts under its namespace's value. On a "
    "large cluster, pod is slow without -n.",
)
@click.option(
    "-n", "--namespace", metavar="NAME", help="Report only this namespace.  [default: all namespaces]"
)
@click.option("-A", "--all-namespaces", is_flag=True, hidden=True)
@click.option(
    "--prices",
    type=Path,
    metavar="FILE",
    help="A YAML file with the hourly price of each GPU model, such as "
    "{currency: USD, perGpuHour: {H100: 3.50}}.  [default: no costs are shown]",
)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "csv", "focus"], case_sensitive=False),
    default="table",
    help="The output format. focus is CSV in the FinOps FOCUS format: it needs --prices, and cannot go "
    "with -n.",
)
def command(
    prometheus: str,
    since: str,
    until: str | None,
    by: tuple[str, str | None],
    namespace: str | None,
    all_namespaces: bool,
    prices: Path | None,
    output: str,
) -> None:
    """Report GPU-hours and their cost, from Prometheus.

    It says who booked how many GPU-hours, how much of that they used, and what it cost. A GPU-hour is all of
    one GPU's memory for an hour. It needs no access to the cluster.

    A gap in the data is a warning on standard error, and the exit status stays 0. A period with no data at
    all is an error.

    \b
    Example:
      gpufrac usage --prometheus http://localhost:9090 --by label=team
    """
    from gpufrac.output.layout import renderable
    from gpufrac.usage import totals
    from gpufrac.usage.focus import as_focus
    from gpufrac.usage.periods import Span, parse_moment
    from gpufrac.usage.prices import load_prices
    from gpufrac.usage.prometheus import Prometheus
    from gpufrac.usage.report import Question, make_report
    from gpufrac.usage.table import draw_usage

    now, namespace = time.time(), None if all_namespaces else (namespace or "").strip() or None
    period = Span(parse_moment(since, now), min(now, parse_moment(until, now)) if until else now)
    if period.seconds <= 0:
        raise click.UsageError("--since must be in the past, and before --until")
    if output == "focus" and (namespace or not prices):
        raise click.UsageError("-o focus splits the cost of all GPUs: give --prices, and no --namespace")
    price_list = load_prices(prices) if prices else None
    report = make_report(Prometheus(prometheus), Question(period, *by, namespace))
    priced = price_list.of(report.products) if price_list else None
    if output == "table":
        console = make_console()
        console.print(renderable(draw_usage(report, priced, console.width)), crop=False)
    elif output == "json":
        print_json(totals.as_json(report, priced))
    else:
        text = as_focus(report, priced) if output == "focus" and priced else totals.as_csv(report, priced)
        click.echo(text, nl=False)
    for warning in report.warnings:
        click.echo(f"Warning: {warning}", err=True)
