"""Steers pods without a GPU to where they strand none. It is opt-in, since they asked nothing of gpufrac."""

import random

from controller.serving.review import Review, Rule, Webhook
from controller.translation.live.node_rooms import NodeRooms, amounts_in
from controller.translation.live.preferring import preferring_webhook
from controller.translation.node_choice import away_from_free_gpus
from controller.translation.packing import may_name_nodes, naming_nodes
from dra_driver.cluster.pods import read_spec
from dra_driver.kube import Json

_CONDITIONS = {
    "has-no-claims": "size(object.spec.?resourceClaims.orValue([])) == 0 && !has(object.spec.nodeName)",
    "may-run-elsewhere": "!object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet')",
}


def steering_webhook(rooms: NodeRooms, scope: Json) -> Webhook:
    def steered(review: Review) -> Json:
        pod = review.object
        requests = read_spec(pod).requests
        wanted = amounts_in(requests)
        # An extended resource may be a GPU, and `rooms` does not know which nodes have one left.
        wants_device = any("/" in name for name in requests)
        if wants_device or not ((wanted.cpu or wanted.memory) and may_name_nodes(pod) and rooms.knows_pods()):
            return pod
        nodes, others = rooms.open_to(pod["spec"]), rooms.others_open_to(pod["spec"])
        return naming_nodes(pod, away_from_free_gpus(wanted, nodes, others, random.random))

    return preferring_webhook("steer-pods", Rule("", ["pods"]), _CONDITIONS.copy, steered, scope)
