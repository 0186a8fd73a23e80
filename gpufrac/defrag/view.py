"""Which pods would move, where to, and what then fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dra_driver.cluster.holds import Booking, Hold
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import Json
from dra_driver.sizes import format_size
from dra_driver.waiting.holds import booked_gpus, gpu_titles
from dra_driver.wording import counted, short_size
from gpufrac.output.layout import Line, paragraph
from gpufrac.output.status import largest_fits


@dataclass(frozen=True)
class Proposal:
    holds: Sequence[Hold]
    before: Snapshot
    after: Snapshot

    def source(self, move: Booking) -> list[str]:
        """The pools that a pod is moved from."""
        node = next(each for each in self.before.nodes if each.name == self.before.pods[move.replaces].node)
        return [gpu.pool for gpu in node.gpus if any(move.replaces in each.pod_uids for each in gpu.shares)]

    def goal(self, hold: Hold) -> str:
        if waiter := hold.waiter:
            return f"run {_sized(waiter)} on {booked_gpus(waiter, self.before)}"
        return f"free {gpu_titles([hold.empties], self.before)}"


def moves_of(hold: Hold) -> list[Booking]:
    return [each for each in hold.bookings if each.replaces]


def draw_proposal(proposal: Proposal, width: int) -> Iterator[Line]:
    if not proposal.holds:
        text = (
            "No move would let a waiting pod run, or leave a GPU free. A pod can be moved only if a "
            "Deployment or a StatefulSet replaces it, its disruption budget allows it, and another GPU has "
            "room for it."
        )
        yield from paragraph("", text, width)
        return
    for hold in proposal.holds:
        yield from paragraph("To ", f"{proposal.goal(hold)}:", width)
        for move in moves_of(hold):
            old, new = gpu_titles(proposal.source(move), proposal.before), booked_gpus(move, proposal.before)
            yield from paragraph("  move ", f"{_sized(move)} from {old} to {new}", width)
    moved = counted(sum(len(hold.victims) for hold in proposal.holds), "pod")
    served = sum(hold.waiter is not None for hold in proposal.holds)
    fits = ", ".join(
        f"{mode} {short_size(size)} (now {short_size(largest_fits(proposal.before)[mode])})"
        for mode, size in largest_fits(proposal.after).items()
    )
    gain = f"{counted(served, 'waiting pod')} would run, and " if served else ""
    free = f"{counted(_free(proposal.after), 'GPU')} would be free (now {_free(proposal.before)})"
    yield []
    yield from paragraph("", f"With {moved} moved, {gain}{free}. Largest fit: {fits}.", width)


def proposal_json(proposal: Proposal) -> Json:
    states = {"before": proposal.before, "after": proposal.after}
    return {
        "plans": [
            {
                "forPod": hold.waiter and f"{hold.waiter.namespace}/{hold.waiter.name}",
                "frees": hold.empties or None,
                "moves": [
                    {
                        "pod": f"{move.namespace}/{move.name}",
                        "requestBytes": _memory(move),
                        "from": proposal.source(move),
                        "to": [each.pool for each in move.places],
                    }
                    for move in moves_of(hold)
                ],
            }
            for hold in proposal.holds
        ],
        **{
            when: {"freeGpus": _free(each), "largestFitBytes": largest_fits(each)}
            for when, each in states.items()
        },
    }


def _memory(booking: Booking) -> int:
    return sum(each.memory for each in booking.places)


def _sized(booking: Booking) -> str:
    return f"{booking.namespace}/{booking.name} ({format_size(_memory(booking))})"


def _free(snapshot: Snapshot) -> int:
    return sum(1 for gpu in snapshot.gpus if gpu.published and not gpu.shares)
