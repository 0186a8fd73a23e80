"""A real plugin on a simulated driver, with the test as the controller."""

import itertools

import pytest

from dra_driver.approvals import ANNOTATION, Approval, Ledger, lease_name
from dra_driver.kube import CLAIMS, LEASES
from dra_driver.sizes import GIB
from dra_driver.top_ups import Size, TopUp
from tests.plugin.builders import share
from tests.plugin.live import NODE, LiveNode, RefusedError
from tests.simulator.rig import Rig, needs_root

pytestmark = needs_root
_generations = itertools.count(1)


@pytest.fixture(params=["misc"])
def node(request):
    with Rig("h100", backend=request.param) as rig, LiveNode(rig) as node:
        node.start_plugin(f"--cgroup-backend={request.param}")
        yield node


def running(node, memory="4Gi"):
    return node.start_container(node.prepare(node.allocate(share(memory, node.names[0], shareID="share"))))


def publish(node, approvals):
    annotations = {ANNOTATION: Ledger(claims=approvals).model_dump_json()}
    node.api.put(LEASES.path("gpufrac", lease_name(NODE)), {"metadata": {"annotations": annotations}})


def top_up(node, container, gib):
    """Allocates one, and lists it alone in the ledger."""
    name, gpu, claim = f"top-up-{next(_generations)}", node.names[0], container.claim
    sizes = {"first_memory": 4 * GIB, "memory": gib * GIB, "limit": gib * GIB}
    mark = TopUp(
        generation=next(_generations),
        pod_uid="",
        container="main",
        claim=claim.name,
        claim_uid=claim.uid,
        mode="time-slicing",
        sizes=[Size(share_id="share", request="gpu", device=gpu, pool=f"{NODE}/{gpu}", **sizes)],
    )
    status = {"allocation": {"devices": {"config": mark.config()}}}
    node.api.put(CLAIMS.path("team", name), {"metadata": {"uid": name}, "status": status})
    approval = Approval(namespace="team", name=name, gpus={gpu: "time-slicing"}, time=0, top_up=mark)
    return name, {name: approval}


def limit(node, container):
    entries = node.rig.control.state()["limits"]
    return next(each["hard"] // GIB for each in entries if each["cgroup"].endswith(container.cgroup.name))


def resize(node, container, gib):
    name, approvals = top_up(node, container, gib)
    publish(node, approvals)
    node.wait(lambda: limit(node, container) == gib)
    return name, approvals


@pytest.mark.parametrize("node", ["misc", "dmem"], indirect=True)
def test_a_limit_never_falls_below_use_and_the_node_never_books_more_than_it_has(node):
    container = running(node)
    _, in_force = resize(node, container, 10)
    node.rig.hold("7Gi", cgroup=container.cgroup)
    publish(node, in_force | top_up(node, container, 6)[1])
    node.wait(lambda: "more than 6144Mi: have it free some memory first" in node.log())

    with pytest.raises(RefusedError, match="has 69760Mi free"):
        node.run_container(0, "70Gi")
    node.run_container(0, "60Gi")
    publish(node, in_force | top_up(node, container, 20)[1])
    node.wait(lambda: "on the node, " in node.log())
    assert limit(node, container) == 10


def test_a_lost_ledger_changes_nothing_but_a_released_top_up_ends_its_size(node):
    container = running(node)
    name, _ = resize(node, container, 10)
    node.throttled = 1  # So that the plugin's question about the top-up shows.
    publish(node, {})
    node.wait(lambda: not node.throttled)
    assert limit(node, container) == 10
    node.api.put(CLAIMS.path("team", name), None)
    node.wait(lambda: limit(node, container) == 4)
    assert container.process.poll() is None


def test_a_container_that_uses_memory_which_is_no_longer_booked_is_stopped(node):
    container = running(node)
    name, _ = resize(node, container, 10)
    node.rig.hold("7Gi", cgroup=container.cgroup)
    node.api.put(CLAIMS.path("team", name), None)
    publish(node, {})
    node.wait(lambda: container.process.poll() and node.events("TopUpLost"))
    assert limit(node, node.start_container(container.claim)) == 4


def test_no_pod_can_run_on_a_top_up(node):
    container = running(node)
    name, _ = top_up(node, container, 10)
    with pytest.raises(RefusedError, match="only books the extra memory"):
        node.prepare(type(container.claim)(namespace="team", name=name, uid=name))


def test_a_restarted_plugin_that_cannot_set_a_size_again_does_not_refuse_it(node):
    container = running(node)
    resize(node, container, 10)
    node.stop_plugin()
    node.rig.control.lose(0)
    node.plugin = node.launch_plugin()
    node.wait(lambda: "cannot resize claim" in node.log())
    assert "not resizing" not in node.log()
