"""What the plugin and the controllers serve, and what a real Prometheus and the dashboard make of it."""

import json
import math
import re
import time
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.connection import SandboxKube
from dra_driver import assets
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.cluster.snapshot import read_shares
from dra_driver.kube import CLAIMS
from dra_driver.sizes import GIB
from dra_driver.watching import Watcher
from sandbox.settings import CONTROLLER_PORT, PROMETHEUS_ADDRESS
from tests.cluster.asking import ask
from tests.cluster.harness import PLUGIN_URL, claim_template, pod
from tests.cluster.node import SM_SHARING, driver, on_gpus, published, seen_by
from tests.observability.monitoring import (
    DASHBOARD,
    QUERIES,
    RULES,
    documented_metrics,
)

PROMETHEUS = f"http://{PROMETHEUS_ADDRESS}"


def families(cluster, url=PLUGIN_URL):
    served = text_string_to_metric_families(cluster.http_get(f"{url}/metrics").text)
    # The client library adds a _created series to each counter and histogram of the controller.
    return [family for family in served if re.fullmatch(r"gpufrac_\w+(?<!_created)", family.name)]


def read(cluster, prefix, **labels):
    """The values of the series with these labels, by the rest of their names."""
    return {
        sample.name.removeprefix(prefix): sample.value
        for family in families(cluster)
        for sample in family.samples
        if sample.name.startswith(prefix) and sample.labels.items() >= labels.items()
    }


def of_pod(cluster, name):
    return read(cluster, "gpufrac_container_", namespace=cluster.namespace, pod=name)


def held_on(cluster, gpu):
    """What the simulated driver itself says that the GPU's one CUDA process holds."""
    [held] = [
        each["memory"][gpu.uuid]
        for each in driver(cluster).state()["processes"]
        if gpu.uuid in each["memory"]
    ]
    return held


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(crun=True, gpus="h100=8", controller_replicas=2, prometheus=True)


@pytest.fixture
def prometheus(cluster):
    """Calls the API of the sandbox's Prometheus."""

    def ask(path, **parameters):
        reply = cluster.http_get(f"{PROMETHEUS}/api/v1/{path}?{urlencode(parameters)}")
        assert reply.status == 200, f"{parameters}: {reply.text}"
        return json.loads(reply.text)["data"]

    # A rate needs a sample from before the pods.
    cluster.wait_for(lambda: len(ask("query", query="up == 1")["result"]) == 3, "the first scrapes")
    return ask


def test_metrics_follow_containers_and_feed_the_dashboard(cluster, prometheus):
    gpus = published(cluster)
    cluster.apply(
        claim_template("plain", "20000Mi", selector=on_gpus(0)),
        claim_template(
            "burst", "4Gi", device_class=SM_SHARING, selector=on_gpus(1), memoryLimit="8Gi", computePercent=25
        ),
        pod("plain", "gpu-alloc --hold 2Gi & echo $! >/tmp/pid; exec sleep 1000", templates=["plain"]),
        pod("burst", "exec gpu-alloc --hold 6Gi", templates=["burst"]),
        pod("idle", templates=["plain"]),
    )
    check_readings(cluster, gpus)
    check_the_reference(cluster)
    check_peaks_and_unknowns(cluster, gpus)

    cluster.delete("Pod", "idle")
    assert of_pod(cluster, "idle") == {}
    check_the_dashboard(cluster, prometheus)
    check_disruptions(cluster)
    cluster.clear()
    assert read(cluster, "gpufrac_container_") == {}
    assert read(cluster, "gpufrac_gpu_", gpu="0")["memory_allocated_bytes"] == 0


def check_readings(cluster, gpus):
    for name in ("plain", "burst"):
        seen_by(cluster, name)
    plain, burst = held_on(cluster, gpus[0]), held_on(cluster, gpus[1])
    assert (plain // GIB, burst // GIB) == (2, 6)
    expected = {
        # The simulator counts a process that holds memory as 60% busy, within its computePercent.
        "plain": (20000 << 20, 20000 << 20, plain, plain, 0, 0.6, 2.4),
        "burst": (4 * GIB, 8 * GIB, burst, burst, burst - 4 * GIB, 0.25, 1),
        "idle": (20000 << 20, 20000 << 20, 0, 0, 0, 0, 0),
    }
    names = [f"memory_{each}_bytes" for each in ("request", "limit", "used", "peak", "borrowed")]
    names += ["sm_utilization_ratio", "sm_fraction_utilization_ratio"]

    def readings(name):
        return {key: value for key, value in of_pod(cluster, name).items() if key != "idle_seconds"}

    for name, values in expected.items():
        wanted = pytest.approx(dict(zip(names, values, strict=True)))
        cluster.wait_for(lambda name=name, wanted=wanted: readings(name) == wanted, f"{name}: {wanted}")

    uid = cluster.get("Pod", "burst")["metadata"]["uid"]
    assert read(cluster, "gpufrac_container_", uid=uid, container="main", UUID=gpus[1].uuid, gpu="1")
    assert read(cluster, "gpufrac_gpu_", node="node-a", UUID=gpus[0].uuid, mode="time-slicing") == {"mode": 1}
    assert read(cluster, "gpufrac_gpu_", gpu="0", mode="idle") == {"mode": 0}
    used = driver(cluster).state()["gpus"][0]["used"]
    of_gpu = {
        "memory_capacity_bytes": gpus[0].memory,
        "memory_allocated_bytes": 40000 << 20,
        "memory_used_bytes": used,
        "shares": 2,
        "healthy": 1,
    }
    cluster.wait_for(lambda: read(cluster, "gpufrac_gpu_", gpu="0").items() >= of_gpu.items(), f"{of_gpu}")


def check_the_reference(cluster):
    controller = next(iter(cluster.sandbox.settings.controllers.values()))
    budget = {"metadata": {"annotations": {BUDGET_ANNOTATION: "1Ti", GUARANTEE_ANNOTATION: "0"}}}
    cluster.api.patch("Namespace", cluster.namespace, budget)
    page = f"http://{controller}:{CONTROLLER_PORT}/metrics"
    cluster.wait_for(lambda: "gpufrac_budget_refusals_total{" in cluster.http_get(page).text, "a budget")
    for name in ("guarantee_valid", "namespace_memory_allocated_bytes"):
        cluster.wait_for(lambda name=name: f"gpufrac_{name}{{" in cluster.http_get(page).text, name)
    served = {}
    for family in families(cluster) + families(cluster, f"http://{controller}:{CONTROLLER_PORT}"):
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        name = family.name + "_total" * (family.type == "counter")
        # One that has no series yet shows no labels.
        served[name] = labels if family.samples else documented_metrics().get(name)
    assert served == documented_metrics()


def check_peaks_and_unknowns(cluster, gpus):
    peak = of_pod(cluster, "plain")["memory_peak_bytes"]
    cluster.exec("plain", "kill $(cat /tmp/pid)")
    driver(cluster).fail_limits(gpus[1].uuid)
    try:
        cluster.wait_for(lambda: of_pod(cluster, "plain")["memory_used_bytes"] == 0, "the memory to be freed")
        cluster.wait_for(lambda: "memory_used_bytes" not in of_pod(cluster, "burst"), "the reading to go")
        unknown = of_pod(cluster, "burst")
    finally:
        driver(cluster).fail_limits(gpus[1].uuid, 0)
    assert of_pod(cluster, "plain")["memory_peak_bytes"] == peak
    assert "memory_borrowed_bytes" not in unknown
    assert unknown["memory_limit_bytes"] == 8 * GIB


def check_the_dashboard(cluster, prometheus):
    def has_data(query):
        results = prometheus("query", query=query)["result"]
        return any(math.isfinite(float(result["value"][1])) for result in results)

    variables = {"node": "node-a", "namespace": cluster.namespace, "__rate_interval": "10m"}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert variables[variable["name"]] in prometheus(f"label/{label}/values", **{"match[]": metric})
    assert QUERIES
    for query in QUERIES:
        filled = re.sub(r"\$(\w+)", lambda variable: variables[variable[1]], query)
        cluster.wait_for(lambda filled=filled: has_data(filled), f"data for {filled}")
    groups = {group["name"]: group["rules"] for group in prometheus("rules")["groups"]}
    assert groups.keys() == {"gpufrac", "gpufrac-usage", "gpufrac-compatibility"}
    assert {rule["name"]: rule["health"] for rule in groups["gpufrac"]} == {
        rule["alert"]: "ok" for rule in RULES
    }
    for rule in groups["gpufrac-compatibility"]:
        query = f'{rule["name"]}{{namespace="{cluster.namespace}", pod="burst", container="main"}} > 0'
        cluster.wait_for(lambda query=query: has_data(query), f"data for {query}")


def check_disruptions(cluster):
    def counts():
        evictions = [
            read(cluster, "gpufrac_evictions", reason=each)["_total"] for each in ("reclaimed", "mps_lost")
        ]
        return [*evictions, read(cluster, "gpufrac_mps_restarts")["_total"]]

    reclaimed, lost, restarts = counts()
    cluster.apply(assets.folder("examples") / "burst.yaml")
    seen_by(cluster, "borrower")
    cluster.apply(assets.folder("examples") / "burst-neighbour.yaml")
    cluster.wait_for(lambda: counts() == [reclaimed + 1, lost, restarts], "the eviction to be counted")
    cluster.restart("mps")
    cluster.wait_for(lambda: counts()[1] > lost and counts()[2] == restarts + 1, "the restart to be counted")


def test_usage_is_a_ledgers_through_restarts_and_for_pods_shorter_than_a_scrape(cluster, prometheus):
    began, ledger = time.time(), {}

    def note(key, old, new):
        """By pod: its memory, and when its claim was allocated and released."""
        if new and not old:
            ledger[new.holder] = [new.memory, time.time()]
        elif old and not new:
            ledger[old.holder].append(time.time())

    def both_scraped_after(moment):
        query = f"timestamp(gpufrac_usage_watched_since_seconds) > {moment}"
        return len(prometheus("query", query=query)["result"]) == 2

    kube, red = SandboxKube(cluster.sandbox), {"team": "red"}
    watcher = Watcher(kube, CLAIMS.path(cluster.namespace), lambda c: next(read_shares(c), None), note)
    watcher.start()
    try:
        watcher.synced.wait()
        stuck = pod("stuck", templates=["quarter"])
        stuck["spec"]["containers"][0] |= {"image": "gpufrac.invalid/absent:1", "imagePullPolicy": "Never"}
        cluster.apply(
            claim_template("quarter", "20000Mi"),
            claim_template("whole", device_class="whole-device"),
            pod("whole", "exec gpu-alloc --hold 40000Mi", templates=["whole"], labels=red),
            stuck,
        )
        cluster.wait_for_log("whole", "holding")
        for replica in cluster.sandbox.settings.controllers:  # One of them is the leader.
            # A pod that is deleted as soon as it has its share.
            cluster.apply(pod(name := f"brief-{replica}", templates=["quarter"], labels=red))
            cluster.wait_for(lambda name=name: name in ledger, "its share")
            cluster.api.delete("Pod", name, cluster.namespace, grace=0)
            cluster.restart(replica)
            cluster.wait_for(partial(both_scraped_after, time.time() + 1), "a scrape of each replica")
        cluster.clear()
        cluster.wait_for(lambda: all(len(each) == 3 for each in ledger.values()), "the claims to go")
    finally:
        watcher.stop()
    cluster.wait_for(partial(both_scraped_after, time.time()), "a scrape of each replica")

    since = datetime.fromtimestamp(began, UTC).isoformat()
    usage = ("usage", f"--prometheus={PROMETHEUS}", f"--since={since}")
    hours = {
        name: memory / (80000 << 20) * (end - start) / 3600 for name, (memory, start, end) in ledger.items()
    }
    report = ask(cluster, *usage, "--by=pod")
    rows = {row["pod"]: row for row in report["rows"]}
    assert (rows.keys(), report["warnings"]) == (hours.keys(), [])
    assert report["total"]["bookedGpuHours"] == pytest.approx(sum(hours.values()), rel=0.01)
    assert rows["stuck"]["usedGpuHours"] == 0
    assert 0 < rows["whole"]["usedGpuHours"] < 0.51 * hours["whole"]
    by_team = {row["value"]: row["bookedGpuHours"] for row in ask(cluster, *usage, "--by=label=team")["rows"]}
    unlabelled = rows["stuck"]["bookedGpuHours"]
    expected = {"red": report["total"]["bookedGpuHours"] - unlabelled, None: unlabelled}
    assert by_team == pytest.approx(expected, abs=1e-8)
