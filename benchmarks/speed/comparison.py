"""Our prepare beside another DRA plugin's, taking turns on one node so that both meet the same machine."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.speed import peer
from benchmarks.speed.figures import Figure, milliseconds, p50
from benchmarks.speed.floor import Floor, floor
from benchmarks.speed.plugin_socket import PluginSocket
from benchmarks.speed.prepare import PAUSE, WARM_UP, over_unsynced_floor, time_prepare
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.kube import CLAIMS
from kubelet_plugin.rpc import dra_pb2

_CALLS = 80
_TARGETS = {0: 1.0, 100: 0.1}


def measure(stage: Stage, driver: str, command: Sequence[str]) -> Iterator[Figure]:
    with peer.running(stage, driver, command) as other, floor(stage) as least:
        held: list[tuple[PluginSocket, dra_pb2.Claim]] = []
        filled = 0
        for count, target in _TARGETS.items():
            for number in range(filled, count):
                (our_claim,) = stage.allocate([stage.gpus[number % len(stage.gpus)]])
                # Only with admin access can a device that is not shared have several claims.
                their_claim = other.allocate(number, admin_access=not other.shares_devices)
                for socket, claim in ((stage.plugin, our_claim), (other.socket, their_claim)):
                    socket.prepare(claim)
                    held.append((socket, claim))
            filled = count
            ours, theirs, floors = _sample(stage, other, least)
            kind = "shares" if other.shares_devices else "whole devices"
            kind += ", the others with admin access" if count and not other.shares_devices else ""
            baseline = f"{p50(ours):.2f} ms over {p50(theirs):.2f} ms for {driver} ({kind})"
            title = f"Prepare p50 over the peer's, {count} other claims"
            yield Figure(f"prepare_over_peer/{count}", title, p50(ours) / p50(theirs), "x", target, baseline)
            yield over_unsynced_floor("beside_peer_over_unsynced_floor", count, ours, floors)
        for socket, claim in held:
            socket.unprepare(claim)
        stage.delete_claims()


def _sample(stage: Stage, other: peer.Peer, least: Floor) -> tuple[list[float], list[float], list[float]]:
    our_claims = stage.allocate(stage.gpus[-1:] * (WARM_UP + _CALLS))
    their_claims = [other.allocate(-1) for _ in our_claims]
    time.sleep(3)
    ours: list[float] = []
    theirs: list[float] = []
    floors: list[float] = []
    for number, (our_claim, their_claim) in enumerate(zip(our_claims, their_claims, strict=True)):
        floors.append(milliseconds(partial(least.unsynced, CLAIMS.path(NAMESPACE, our_claim.name))))
        time.sleep(PAUSE)
        turns = [(ours, stage.plugin, our_claim), (theirs, other.socket, their_claim)]
        # Each goes first as often, since a plugin may still be busy after it has answered.
        for samples, socket, claim in reversed(turns) if number % 2 else turns:
            samples.append(time_prepare(socket, claim))
    return ours[WARM_UP:], theirs[WARM_UP:], floors[WARM_UP:]
