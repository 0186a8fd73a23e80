"""`gpufrac status` and `top` beside running pods, for an administrator and for a tenant."""

import json
import re
import signal
import subprocess
import sysconfig

from dra_driver.sizes import GIB, MIB
from tests.cluster.asking import ask, gpufrac, on_gpus, tenant_options
from tests.cluster.harness import PLUGIN_URL, claim_template, container, pod


def test_status_and_top_tell_who_holds_and_uses_what(cluster):
    cluster.apply(
        claim_template("notebook", "10Gi", selector=on_gpus(0), memoryLimit="20Gi"),
        claim_template("server", "40Gi", selector=on_gpus(1), device_class="fraction-sm-sharing"),
        pod("notebook", ["gpu-alloc", "--hold", "12Gi"], templates=["notebook"]),
        pod("server", ["gpu-alloc", "--hold", "4Gi"], templates=["server"]),
    )
    for name in ("notebook", "server"):
        cluster.wait_for_log(name, "holding")

    (node,) = ask(cluster, "status")["nodes"]
    seen = [(gpu["mode"], gpu["largestFitBytes"], gpu["health"]) for gpu in node["gpus"]]
    whole = 80000 * MIB
    busy = [("time-slicing", whole - 10 * GIB, "ok"), ("sm-sharing", whole - 40 * GIB, "ok")]
    assert seen == busy + [("idle", whole, "ok")] * 6

    # As kubectl's plugin, with the options first.
    scripts = sysconfig.get_path("scripts")
    plugin = f'PATH="$PATH:{scripts}" COLUMNS=80 kubectl gpufrac -n {cluster.namespace} status node-a'
    drawn = cluster.run("sh", "-c", plugin).stdout
    assert f"{cluster.namespace}/notebook  10Gi, up to 20Gi" in drawn
    assert "\x1b" not in drawn
    assert max(map(len, drawn.splitlines())) <= 80

    def measured():
        uses = ask(cluster, "top")["containers"]
        return all((use["usedBytes"] or 0) >= 4 * GIB for use in uses) and uses

    notebook, server = cluster.wait_for(measured, "readings")
    assert (notebook["container"], notebook["requestBytes"], notebook["limitBytes"]) == (
        "main",
        10 * GIB,
        20 * GIB,
    )
    for use, size in ((notebook, 12 * GIB), (server, 4 * GIB)):
        assert size <= use["usedBytes"] <= use["peakBytes"] < size + GIB
        assert 0 <= use["suggestedBytes"] - 1.15 * use["peakBytes"] <= MIB

    assert [use["pod"] for use in ask(cluster, "top", "--sort-by=unused")["containers"]] == [
        "server",
        "notebook",
    ]

    tenant = tenant_options(cluster)
    drawn = gpufrac(cluster, "status", *tenant).stdout
    assert "?" not in drawn
    assert re.search(f"{cluster.namespace}/server +GPU .* of node-a +sm-sharing +40Gi", drawn)

    def reported():
        usage = json.loads(gpufrac(cluster, "top", "note*", "-o", "json", *tenant).stdout)
        return usage["containers"][0]["usedBytes"] == notebook["usedBytes"] and usage

    usage = cluster.wait_for(reported, "the claim's status to have the use")
    [own] = usage["containers"]
    assert (own["container"], own["index"], own["limitBytes"], usage["unseen"]) == ("main", 0, 20 * GIB, [])
    refused = gpufrac(cluster, "top", "-n", "default", *tenant, check=False)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
    assert "forbidden" in refused.stderr

    # The sandbox's plugin is no pod, so one that serves a copy of its metrics stands in for the chart's.
    metrics = cluster.http_get(f"{PLUGIN_URL}/metrics").text
    lines = [
        line for line in metrics.splitlines() if line.startswith(("gpufrac_container", "gpufrac_gpu_info"))
    ]
    serve = 'cd /dev/shm; echo "$TEXT" > metrics; httpd -p 9500 && echo serving; exec sleep 1000'
    labels = {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": "plugin"}
    copy = container(command=serve, env=[{"name": "TEXT", "value": "\n".join(lines)}])
    assert ask(cluster, "top", "--status-port=9500")["unseen"] == [
        "the metrics of node-a (its plugin does not answer)"
    ]
    cluster.apply(pod("plugin", labels=labels, containers=[copy]))
    cluster.wait_for_phase("plugin")
    cluster.wait_for_log("plugin", "serving")
    assert ask(cluster, "top", "--status-port=9500")["containers"][0]["usedBytes"] == notebook["usedBytes"]


def test_a_watch_shows_a_change_and_ends_quietly(cluster):
    command = ["gpufrac", "status", "--watch"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A suite that runs in the background ignores Ctrl-C, and would pass that on.
    with cluster.sandbox.popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as watch:
        try:
            assert any(line.startswith("0 shares on 8 GPUs") for line in watch.stdout)
            cluster.apply(pod("newcomer", annotations={"gpu-fraction": "0.25"}))
            assert any("newcomer  19.5Gi" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read()) == (130, "")
