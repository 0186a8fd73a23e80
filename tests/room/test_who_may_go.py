"""Who may be evicted for whom, and what must be true of the waiting pod first."""

import pytest

from dra_driver.cluster.holds import Reason
from dra_driver.cluster.node_filters import Volumes, other_objection, read_volumes
from dra_driver.cluster.pods import read_pod
from dra_driver.room.defragmenting import defragment
from dra_driver.room.moves import Rehousing
from dra_driver.room.outlook import OVERDUE_SECONDS
from tests.room.worlds import NOW, World

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"


def full(victim=None, **waiter):
    """One GPU that `low` fills, and `high`, which waits for it."""
    world = World(a=1)
    world.running("low", "a", (0, 80), **(victim or {}))
    world.waiting("high", 40, **{"priority": 9} | waiter)
    return world


def towards(kind, app, key=HOSTNAME, **term):
    return {kind: {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, **term}]}}


@pytest.mark.parametrize(
    "waiter",
    [
        {"priority": 0},
        {"preemptionPolicy": "Never"},
        {"cpu": 9},
        {"overhead": {"cpu": "9"}},
        {"initContainers": [{"name": "first", "resources": {"requests": {"example.com/nic": "1"}}}]},
        {"nodeSelector": {"zone": "elsewhere"}},
        {"affinity": towards("podAffinity", "absent")},
        {"affinity": towards("podAffinity", "low")},
        {"schedulerName": "volcano"},
        {"marks": {"kueue.x-k8s.io/workload": "job"}},
        {"schedulingGroup": {"podGroupName": "gang"}},
        {"says": ""},
        {"says": '0/1 nodes are available: persistentvolumeclaim "data" not found. not found'},
        {"says": "0/2 nodes are available: 1 Too many pods, 1 node(s) had no available volume zone."},
    ],
    ids=str,
)
def test_nobody_is_evicted_for_a_pod_that_may_not_or_could_not_run(waiter):
    assert full().victims("high") == {"low"}
    assert full(**waiter).victims("high") is None


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.nodes["a"]["spec"].update(taints=[{"key": "repair", "effect": "NoSchedule"}]),
        lambda world: world.nodes["a"]["spec"].update(unschedulable=True),
        lambda world: world.nodes["a"]["status"].update(conditions=[]),
        lambda world: world.slices["a", 0]["spec"]["devices"][0].update(
            taints=[{"key": "x", "effect": "NoSchedule"}]
        ),
        lambda world: world.slices["a", 0]["spec"]["devices"][0]["attributes"].update(
            reserved={"bool": True}
        ),
        lambda world: world.without_gpu("hog", "a", cpu=8),
        lambda world: world.without_gpu("picky", "a", affinity=towards("podAntiAffinity", "high")),
        lambda world: world.team("team", budget="100Gi"),
        lambda world: world.team("team", budget="80GB"),
        lambda world: world.protect("low", 0),
        lambda world: (world.protect("low", 1), world.protect("low", 1)),
        lambda world: world.claims.pop("high"),
        lambda world: world.claims["high"]["spec"]["devices"]["requests"][0]["exactly"].update(
            deviceClassName="nic"
        ),
        lambda world: world.pods["low"]["spec"].update(schedulerName="kai-scheduler"),
        lambda world: world.claims["low"]["status"]["reservedFor"].append(
            {"resource": "podgroups", "name": "g"}
        ),
    ],
)
def test_nobody_is_evicted_where_the_cluster_stands_in_the_way(change):
    world = full(cpu=1)
    assert world.victims("high") == {"low"}
    change(world)
    assert world.victims("high") is None


def test_an_administrator_can_take_in_another_schedulers_pods_and_kueues():
    assert full({"schedulerName": "other"}).victims("high", schedulers=("other",)) == {"low"}
    assert full({"marks": {"kueue.x-k8s.io/workload": "job"}}).victims("high", kueue=True) == {"low"}


def test_a_pod_that_has_not_started_or_is_not_ready_costs_its_disruption_budget_nothing():
    world = full()
    world.protect("low", 0)
    world.pods["low"]["status"]["conditions"] = []
    assert world.victims("high") is None
    world.budgets[0]["spec"]["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
    assert world.victims("high") == {"low"}
    del world.budgets[0]["spec"]["unhealthyPodEvictionPolicy"]
    world.pods["low"]["status"]["phase"] = "Pending"
    assert world.victims("high") == {"low"}


def two_nodes(**waiter):
    """The pod on `a` is the cheaper one."""
    world = World(a=1, b=1)
    world.running("young", "a", (0, 80), age=1)
    world.running("old", "b", (0, 80), cpu=7)
    world.waiting("high", 40, priority=9, **waiter)
    return world


def test_anti_affinity_host_ports_and_volumes_send_the_plan_to_another_node():
    assert two_nodes().victims("high") == {"young"}
    world = two_nodes(
        affinity=towards("podAntiAffinity", "peer", namespaceSelector={"matchLabels": {"team": "x"}})
    )
    world.team("x")
    world.without_gpu("peer", "a", namespace="x")
    assert world.victims("high") == {"old"}

    port = [{"name": "main", "ports": [{"hostPort": 80}]}]
    world = two_nodes(containers=port)
    world.without_gpu("proxy", "a", containers=port)
    assert world.victims("high") == {"old"}

    world = two_nodes(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    on_b = {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["b"]}]}]
    }
    stored = {
        "data": {"metadata": {}, "spec": {"volumeName": "disk"}},
        "disk": {"spec": {"nodeAffinity": {"required": on_b}}},
    }

    def victims():
        return world.victims(
            "high", read_volumes(read_pod(world.pods["high"]), lambda path: stored.get(path[-4:]))
        )

    assert victims() == {"old"}
    del stored["data"]
    assert victims() is None


def test_what_only_the_scheduler_can_judge_counts_only_on_nodes_where_it_got_that_far():
    world = two_nodes(cpu=2, nodeSelector={HOSTNAME: "b"})
    assert world.victims("high") == {"old"}
    assert world.victims("high", Volumes(need_the_scheduler=True)) is None
    assert two_nodes(cpu=2).victims("high", Volumes(need_the_scheduler=True)) == {"young"}


@pytest.mark.parametrize(
    ("reasons", "objection"),
    [
        ("1 Insufficient cpu, 1 Too many pods, 2 node(s) had untolerated taint {a.b/c: d}", None),
        ("1 node(s) didn't match Pod's node affinity/selector, 1 node(s) were unschedulable", None),
        ("1 node(s) didn't match pod anti-affinity rules, 1 node(s) didn't match pod affinity rules", None),
        ("1 cannot allocate all claims, 4 node(s) didn't satisfy plugin(s) [NodeAffinity]", None),
        ("1 Insufficient cpu, 1 node(s) didn't match pod topology spread constraints", "topology spread"),
        ("1 node(s) didn't match scheduler-enforced node affinity", "scheduler-enforced"),
        ("pod has unbound immediate PersistentVolumeClaims", "unbound"),
    ],
)
def test_the_schedulers_message_tells_whether_a_filter_that_we_lack_plays_a_part(reasons, objection):
    says = (
        f"0/5 nodes are available: {reasons}. preemption: 0/5 nodes are available: 5 No preemption victims."
    )
    found = other_objection(read_pod(full(says=says).pods["high"]))
    assert found is None if objection is None else objection in found


def test_a_pods_requests_are_added_up_as_kubernetes_does():
    def asking(cpu, **more):
        return {"name": cpu, "resources": {"requests": {"cpu": cpu}}, **more}

    def cpu(**spec):
        return read_pod(World().waiting("pod", 1, **spec)).spec.requests["cpu"]

    first = [asking("500m", restartPolicy="Always"), asking("3")]
    assert cpu(initContainers=first, containers=[asking("1"), asking("250m")]) == 3500
    assert cpu(initContainers=first, containers=[asking("4")], overhead={"cpu": "100m"}) == 4600
    assert cpu(containers=[asking("1")], resources={"requests": {"cpu": "2"}}) == 2000


def test_replicas_that_prefer_different_nodes_are_still_planned_for_as_one():
    def preferring(node):
        term = {"weight": 1, "preference": {"matchExpressions": [{"key": node, "operator": "Exists"}]}}
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
        return read_pod(World().waiting("pod", 1, affinity=affinity)).spec

    assert preferring("a") is preferring("b")


def test_a_pod_that_is_ending_is_waited_for_unless_it_is_stuck():
    world = two_nodes()
    world.delete("old")
    assert world.victims("high") == set()
    world.delete("old", ends_in=-OVERDUE_SECONDS)
    assert world.victims("high") == {"young"}


@pytest.mark.parametrize(
    ("owner", "borrower", "victims"),
    [
        ("40Gi", "0", {"low"}),
        (" 40 gi", "0", {"low"}),
        ("39Gi", "0", None),
        ("40Gi", "1Gi", None),
        (None, "0", None),
        ("40Gi", None, None),
        ("40GB", "0", None),
        ("40Gi", "none", None),
    ],
)
def test_a_guarantee_is_taken_back_only_between_two_that_can_be_read(owner, borrower, victims):
    world = full({"namespace": "borrower", "priority": 100}, priority=0)
    world.team("team", owner)
    world.team("borrower", borrower)
    assert world.victims("high") == victims


@pytest.mark.parametrize("guarantee", ["1Gi", "80GB"])
def test_no_priority_takes_another_namespace_below_its_guarantee(guarantee):
    world = full({"namespace": "other"})
    world.team("other", guarantee)
    assert world.victims("high") is None
    world = full()
    world.team("team", guarantee)
    assert world.victims("high") == {"low"}


def test_a_pod_that_may_evict_nobody_waits_for_a_job_and_only_lower_priorities_are_kept_out():
    world = World(a=2)
    world.running("server", "a", (0, 50), priority=9)
    world.running("job", "a", (1, 50), priority=9, restartPolicy="Never", age=500)
    world.running("filler", "a", (0, 30), priority=9)
    world.waiting("large", 60, priority=5)
    hold = world.planner("large").place_to_wait()
    assert (hold.reason, hold.pools, hold.victims) == (Reason.WAITING, ("a/gpu-1",), ())

    world.holds.append(hold)
    world.team("owed", "10Gi")
    for name, fields in {
        "lower": {"priority": 4},
        "equal": {"priority": 5},
        "owed": {"namespace": "owed"},
    }.items():
        world.waiting(name, 10, **fields)
    assert [world.victims(name) for name in ("lower", "equal", "owed")] == [None, set(), set()]


def test_room_is_made_once_for_a_claim_that_two_waiting_pods_share():
    world = two_nodes()
    world.waiting("twin", 40, priority=9)["spec"]["resourceClaims"] = [
        {"name": "gpu", "resourceClaimName": "high-gpu"}
    ]
    world.holds.append(world.planner("high").cheapest())
    assert world.victims("twin") is None


def split(**mover):
    world = World(a=1, b=1)
    world.running("web", "a", (0, 30), **{"owner": "ReplicaSet"} | mover)
    world.running("fixed", "b", (0, 40))
    world.waiting("large", 60, priority=1)
    return world


def test_a_move_comes_before_any_loss():
    hold = split(age=900).planner("large").cheapest(moves=True)
    assert [(each.name, each.reason) for each in hold.victims] == [("web", Reason.DEFRAGMENT)]
    assert [(each.name, each.node) for each in hold.bookings] == [("large", "a"), ("web", "b")]
    assert split(age=900).victims("large") == {"fixed"}


@pytest.mark.parametrize(
    "mover",
    [
        {"owner": ""},
        {"owner": "Job"},
        {"marks": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "False "}},
        {"nodeSelector": {HOSTNAME: "a"}},
        {"affinity": towards("podAntiAffinity", "fixed")},
        {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
        {"mode": "sm-sharing"},
    ],
    ids=str,
)
def test_a_pod_is_moved_only_if_its_replacement_is_sure_to_come_and_to_fit(mover):
    assert defragment(split().outlook(), lambda pod: Volumes())
    assert defragment(split(**mover).outlook(), lambda pod: Volumes()) == []
    assert split(age=1, **mover).victims("large", moves=True) == {"web"}


def test_no_pod_is_moved_out_of_a_budget_that_another_waits_for():
    world = split()
    world.team("team", budget="200Gi")
    assert defragment(world.outlook(), lambda pod: Volumes())
    world.waiting("claimless", 80)
    del world.claims["claimless"]
    assert defragment(world.outlook(), lambda pod: Volumes()) == []


@pytest.mark.parametrize(("priority", "victims"), [(9, None), (8, {"low"})])
def test_cpu_that_the_scheduler_keeps_for_a_nominated_pod_is_not_counted_on(priority, victims):
    world = World(a=1)
    world.running("low", "a", (0, 60))
    world.without_gpu("preempted", "a", cpu=8)
    world.delete("preempted")
    world.without_gpu("nominated", "", cpu=8, priority=priority)["status"]["nominatedNodeName"] = "a"
    world.waiting("high", 60, priority=9, cpu=4)["status"]["nominatedNodeName"] = "a"
    assert world.victims("high") == victims


@pytest.mark.parametrize(("cpu", "seconds"), [(0, 30), (4, 86400)])
def test_a_hold_waits_for_an_ending_pod_only_if_it_needs_what_that_one_has(cpu, seconds):
    world = World(a=1)
    world.running("low", "a", (0, 60))
    world.without_gpu("database", "a", cpu=8)
    world.delete("database", ends_in=86400)
    world.waiting("high", 60, priority=9, cpu=cpu)
    assert world.planner("high").cheapest().deadline == NOW + seconds + 120


def test_a_pod_is_not_moved_if_it_must_be_near_another():
    world = World(a=2)
    world.nodes["a"]["metadata"]["labels"]["host"] = "a"
    near = [{"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "fixed"}}}]
    world.running("fixed", "a", (1, 40))
    side = world.running("side", "a", (0, 30), owner="ReplicaSet")
    world.waiting("large", 60)
    assert world.victims("large", moves=True) == {"side"}
    side["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": near}}
    assert world.victims("large", moves=True) is None


def test_room_on_a_node_that_a_pod_may_not_use_does_not_make_it_a_candidate_for_a_move():
    world = World(a=1, b=1)
    world.nodes["b"]["spec"] = {"taints": [{"key": "special", "effect": "NoSchedule"}]}
    world.running("plain", "a", (0, 30))
    world.running("tolerant", "a", (0, 30), tolerations=[{"operator": "Exists"}])
    assert Rehousing(world.outlook(), lambda gpu: True).movable == {"tolerant"}


def test_nobody_goes_while_a_gpu_is_idle_and_only_its_slice_has_yet_to_show_that():
    world = World(a=2)
    world.running("low", "a", (0, 60))
    world.running("left", "a", (1, 10), mode="sm-sharing")
    del world.pods["left"], world.claims["left"]
    world.waiting("high", 60, priority=9)
    assert world.victims("high") == set()


@pytest.mark.parametrize(("rivals_cpu", "closed"), [(7, 1), (8, 2), (9, 1)])
def test_the_whole_node_is_held_if_a_waiting_pod_could_take_the_cpu_that_a_plan_counts_on(rivals_cpu, closed):
    world = World(a=2)
    world.running("low", "a", (0, 60), cpu=2)
    world.running("fixed", "a", (1, 60), priority=9)
    world.waiting("rival", 10, cpu=rivals_cpu)
    world.waiting("high", 60, priority=9, cpu=1)
    assert len(world.planner("high").cheapest().pools) == closed
