"""A claim for a fraction becomes a container that cannot exceed it."""

from collections import Counter

import pytest

from kubelet_plugin.host.cgroups import cgroup2_mount
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import (
    allocates,
    driver,
    leftovers,
    limits,
    on_gpus,
    published,
    restarts,
    seen_by,
    totals,
)

pytestmark = pytest.mark.runc

HOLD = ["gpu-alloc", "--hold"]


def test_exactly_8_of_10_quarters_run_on_two_gpus_and_nothing_is_left_after_them(cluster):
    names = [f"quarter-{number}" for number in range(10)]
    cluster.apply(claim_template("quarter", "20000Mi", selector=on_gpus(0, 1)))
    cluster.apply(*(pod(name, [*HOLD, "18976Mi"], templates=["quarter"]) for name in names))

    def settled():
        pods = cluster.items("Pod")
        running = [each["metadata"]["name"] for each in pods if each["status"]["phase"] == "Running"]
        refused = [
            each
            for each in pods
            for condition in each["status"].get("conditions", [])
            if "cannot allocate all claims" in condition.get("message", "")
        ]
        return len(running) + len(refused) == 10 and len(running) >= 8 and running

    running = cluster.wait_for(settled, "each pod to run or be refused", timeout=300)
    views = [seen_by(cluster, name) for name in running]
    assert [list(view.values()) for view in views] == [[20000]] * 8
    assert Counter(uuid for view in views for uuid in view) == {
        published(cluster)[index].uuid: 4 for index in (0, 1)
    }
    assert len(limits(cluster)) == 8

    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the node to be empty")


def test_two_processes_cannot_pass_the_limit_by_environment_user_or_restart(cluster):
    hostile = {
        "NVIDIA_GPU_MEMORY_REQUEST": "70000",
        "NVIDIA_GPU_MEMORY_LIMIT": "70000",
        "NVIDIA_VISIBLE_DEVICES": "all",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=70G",
        "CUDA_MPS_PIPE_DIRECTORY": "/nowhere",
    }
    script = "gpu-alloc --hold 2Gi & until [ -e /tmp/stop ]; do sleep 0.1; done"
    environment = [{"name": name, "value": value} for name, value in hostile.items()]
    main = container(command=script, claims=["small"], env=environment)
    cluster.apply(claim_template("small", "4Gi"), pod("one", templates=["small"], containers=[main]))

    def check():
        assert list(seen_by(cluster, "one").values()) == [4096]
        attempts = """
            echo 'other:x:1234:1234::/:/bin/sh' >> /etc/passwd
            gpu-alloc 2Gi >&2; echo $?
            env -i $(which gpu-alloc) 2Gi >&2; echo $?
            su other -c 'id -u; gpu-alloc 2Gi >&2'; echo $?
            su other -c 'gpu-alloc 500Mi >&2'; echo $?
        """
        assert cluster.exec("one", attempts).stdout.split() == ["2", "2", "1234", "2", "0"]

    check()
    cluster.exec("one", "touch /tmp/stop", check=False)
    cluster.wait_for(lambda: restarts(cluster, "one") == 1, "a restart")
    check()


def test_pods_started_together_get_their_own_limits(cluster):
    amounts = {"large": "30Gi", "small": "1500Mi", "decimal": "1000M"}
    cluster.apply(*(claim_template(name, amount, selector=on_gpus(3)) for name, amount in amounts.items()))
    cluster.apply(*(pod(name, HOLD, templates=[name]) for name in amounts))

    uuid = published(cluster)[3].uuid
    assert [seen_by(cluster, name) for name in amounts] == [{uuid: 30720}, {uuid: 1500}, {uuid: 954}]
    assert allocates(cluster, "large", "28Gi")
    assert not allocates(cluster, "small", "1Gi")


def test_shares_of_one_gpu_add_up_in_a_container(cluster):
    cluster.apply(
        claim_template("a", "2Gi", selector=on_gpus(0)), claim_template("b", "3Gi", selector=on_gpus(0))
    )
    cluster.apply(claim_template("c", "4Gi", selector=on_gpus(1)))
    apart = [container("first", HOLD, claims=["a"]), container("second", HOLD, claims=["b"])]
    cluster.apply(
        pod("together", HOLD, templates=["a", "b", "c"]), pod("apart", templates=["a", "b"], containers=apart)
    )

    gpus = published(cluster)
    assert seen_by(cluster, "together") == {gpus[0].uuid: 5120, gpus[1].uuid: 4096}
    assert seen_by(cluster, "apart", "first") == {gpus[0].uuid: 2048}
    assert seen_by(cluster, "apart", "second") == {gpus[0].uuid: 3072}


def test_a_share_serves_one_running_container_and_a_whole_gpu_any_number(cluster):
    cluster.apply(claim_template("small", "4Gi"), claim_template("whole", device_class="whole-device"))
    for template in ("small", "whole"):
        both = [container(name, HOLD, claims=[template]) for name in ("first", "second")]
        init = [container("init", ["gpu-alloc", "3Gi"], claims=[template])]
        cluster.apply(pod(template, templates=[template], initContainers=init, containers=both))
    cluster.apply(pod("no-claim", "gpu-alloc; echo exit $?; ls /dev; sleep 1000"))

    event = cluster.wait_for_event("small", "ContainerRefused")
    assert "Container second" in event
    assert "in use by container first of pod small" in event
    assert list(totals(cluster.logs("small", "init")).values()) == [4096]
    assert list(seen_by(cluster, "small", "first").values()) == [4096]
    assert "total=" not in cluster.logs("small", "second")

    whole = seen_by(cluster, "whole", "first")
    assert whole == seen_by(cluster, "whole", "second")
    assert next(iter(whole.values())) > 80000
    assert [limit["hard"] for limit in limits(cluster)] == [4 << 30]
    assert "nvidia" not in cluster.wait_for_log("no-claim", "zero").partition("exit 1")[2]


def test_admin_access_sees_a_busy_gpu_without_a_limit_or_a_share(cluster):
    label = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    cluster.api.patch("Namespace", cluster.namespace, label)
    admin = claim_template("admin", "1Mi", selector=on_gpus(0))
    admin["spec"]["spec"]["devices"]["requests"][0]["exactly"]["adminAccess"] = True
    cluster.apply(admin, pod("monitor", HOLD, templates=["admin"]))
    assert next(iter(seen_by(cluster, "monitor").values())) > 80000
    assert published(cluster)[0].mode is None

    cluster.apply(
        claim_template("all", "80000Mi", selector=on_gpus(0)), pod("tenant", HOLD, templates=["all"])
    )
    assert list(seen_by(cluster, "tenant").values()) == [80000]


def test_a_container_does_not_start_while_the_driver_refuses_its_limit(cluster):
    control = driver(cluster)
    control.fail_limits(5)
    try:
        cluster.apply(
            claim_template("small", "4Gi", selector=on_gpus(5)), pod("one", HOLD, templates=["small"])
        )
        assert "NVML error 999" in cluster.wait_for_event("one", "cannot limit it to 4Gi")
        assert control.state()["processes"] == []
    finally:
        control.fail_limits(5, 0)
    assert list(seen_by(cluster, "one").values()) == [4096]


def test_a_lost_limit_is_set_again_unless_the_container_has_outgrown_it(cluster):
    cluster.apply(claim_template("small", "4Gi", selector=on_gpus(5)))
    cluster.apply(pod("busy", HOLD, templates=["small"]), pod("quiet", templates=["small"]))
    seen_by(cluster, "busy")
    cluster.wait_for_phase("quiet")

    mount = cgroup2_mount(cluster.run("cat", "/proc/self/mountinfo").stdout)
    clear = (
        "/run/nvidia/driver/usr/bin/nvidia-smi memory-limits --set -i 5 --soft-limit 0 --hard-limit max -n"
    )
    for limit in limits(cluster):
        cluster.run(*clear.split(), f"{mount}{limit['cgroup']}")
    cluster.wait_for_event("quiet", "LimitRestored")
    assert not allocates(cluster, "quiet", "4Gi")
    cluster.wait_for_event("busy", "LimitRestored")
    assert restarts(cluster, "busy") == 0

    # One that has grown past its limit in the meantime cannot be held to it.
    cluster.stop("plugin")
    (busy,) = (limit for limit in limits(cluster) if limit["used"])
    cluster.run(*clear.split(), f"{mount}{busy['cgroup']}")
    cluster.exec(
        "busy", "gpu-alloc --hold 6Gi > /tmp/out 2>&1 & until grep -q holding /tmp/out; do sleep .1; done"
    )
    cluster.start("plugin")
    cluster.wait_for_event("busy", "LimitLost")
    cluster.wait_for(lambda: restarts(cluster, "busy") == 1, "a restart")
    assert list(seen_by(cluster, "busy").values()) == [4096]
