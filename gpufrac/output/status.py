"""`gpufrac status`, drawn and as JSON."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from dra_driver.cluster.snapshot import Gpu, Node, Share, Snapshot
from dra_driver.devices import UNHEALTHY_TAINT, PublishedGpu, Withheld
from dra_driver.kube import Json
from dra_driver.mig import is_instance
from dra_driver.names import IDLE, Enforcement, Mode
from dra_driver.sharing import DEFAULT_TIER
from dra_driver.wording import counted, short_size, some
from gpufrac.output.holds import describe_holds, holds_json
from gpufrac.output.layout import (
    UNKNOWN,
    Line,
    cell,
    column_widths,
    length,
    paragraph,
    piece,
    row,
    shortened,
    table_width,
    unseen_lines,
)
from gpufrac.output.teams import describe_teams, teams_json

T = TypeVar("T")

_HEADINGS = ("GPU", "MODEL", "MODE", "MEMORY", "ALLOCATED", "FITS", "HEALTH")
_BAR, _NUMBERS = 3, frozenset({0, 4, 5})
_NARROWEST_BAR, _WIDEST_BAR = 8, 40
_COLOURS = {
    Mode.TIME_SLICING: ("cyan", "blue"),
    Mode.SM_SHARING: ("green", "yellow"),
    Mode.WHOLE: ("magenta", "magenta"),
    None: ("red", "red"),
}
# Two for shares in turn, so that neighbours differ without colour too, and one for what is free.
_GLYPHS, _ASCII_GLYPHS = "█▒·", "#=."


def bar_cells(sizes: Sequence[int], capacity: int, width: int) -> list[int]:
    """How many cells each share gets. The bar is empty only for no shares, and full only for a full GPU."""
    total = sum(sizes)
    room = width if total >= capacity else width - 1
    cells, reached, drawn = [], 0, 0
    for at, size in enumerate(sizes):
        reached += size
        end = round(reached * width / max(capacity, total))
        # Each gets a cell for as long as there are enough.
        later = len(sizes) - at - 1 if len(sizes) <= room else 0
        end = min(max(end, drawn + 1 if len(sizes) <= room else 1), room - later)
        cells.append(end - drawn)
        drawn = end
    return cells


def health(gpu: Gpu) -> str | None:
    if gpu.published:
        return gpu.published.fault or ("closed" if gpu.published.closed or _taint_note(gpu) else "ok")
    return "withdrawn" if gpu.withdrawn else None


def _taint_note(gpu: Gpu) -> Withheld | None:
    if not (taints := some(each for each in gpu.taints if each.key != UNHEALTHY_TAINT)):
        return None
    return Withheld("tainted", f"a DeviceTaintRule keeps it for requests that tolerate {taints}")


def _note(gpu: Gpu) -> Withheld | None:
    is_closed = gpu.published and gpu.published.closed
    return gpu.withheld if is_closed else _taint_note(gpu) or gpu.withheld


def draw_status(snapshot: Snapshot, namespace: str | None, width: int, *, ascii_only: bool) -> Iterator[Line]:
    """With `namespace`, only its shares are named."""
    if snapshot.sees_slices:
        yield from _draw_nodes(snapshot, namespace, width, _ASCII_GLYPHS if ascii_only else _GLYPHS)
    else:
        yield from _draw_own_shares(snapshot, namespace)
    for sentence in _summary(snapshot).splitlines():
        yield from paragraph("", sentence, width)
    for line in (*describe_holds(snapshot, namespace), *describe_teams(snapshot.teams, namespace)):
        yield from paragraph("", line, width)
    yield from unseen_lines(snapshot.unseen, width)


def _draw_own_shares(snapshot: Snapshot, namespace: str | None) -> Iterator[Line]:
    """For a tenant, who knows a GPU only from its claims."""
    rows = [
        [
            cell(f"{share.namespace}/{share.holder}"),
            cell(gpu.title),
            cell(share.mode or UNKNOWN, _COLOURS[share.mode][0]),
            cell(_details(share)),
        ]
        for gpu in snapshot.gpus
        for share in gpu.shares
        if namespace in (None, share.namespace)
    ]
    if rows:
        rows.insert(0, [cell(text, "dim") for text in ("POD", "GPU", "MODE", "SHARE")])
        widths = column_widths(rows)
        yield from (row(each, widths) for each in rows)
        yield []


def _draw_nodes(snapshot: Snapshot, namespace: str | None, width: int, glyphs: str) -> Iterator[Line]:
    headings = [cell(text, "dim") for text in _HEADINGS]
    held = snapshot.held_pools
    rows = {gpu.pool: _cells(gpu, snapshot.sees_all_claims, gpu.pool in held) for gpu in snapshot.gpus}
    widths = column_widths([headings, *rows.values()])
    widths[_BAR] = max(_NARROWEST_BAR, min(_WIDEST_BAR, width - table_width(widths) + widths[_BAR]))
    for node in snapshot.nodes:
        yield from paragraph(f"{node.name}  ", _node_summary(node), width, "bold")
        if node.gpus:
            yield row(headings, widths, _NUMBERS)
        for gpu in node.gpus:
            tenants = _tenants(gpu)
            rows[gpu.pool][_BAR] = _bar(gpu, tenants, widths[_BAR], glyphs, snapshot.sees_all_claims)
            yield row(rows[gpu.pool], widths, _NUMBERS)
            for at, share in enumerate(tenants):
                if namespace in (None, share.namespace):
                    mark = [piece(" " * (widths[0] + 2)), piece(glyphs[at % 2], _COLOURS[share.mode][at % 2])]
                    yield mark + _tenant(share, width - length(mark))
        for sentence in _remarks(node):
            yield from paragraph("", sentence, width)
        yield []


def _remarks(node: Node) -> Iterator[str]:
    def grouped(about: Callable[[Gpu], T | None]) -> Iterator[tuple[T, str]]:
        for value in dict.fromkeys(filter(None, map(about, node.gpus))):
            yield value, some(_short_name(gpu) for gpu in node.gpus if about(gpu) == value)

    if node.withheld:
        yield node.withheld.sentence("any GPU")
    yield from (why.sentence(gpus) for why, gpus in grouped(_note))
    for problem, _ in grouped(lambda gpu: gpu.policy_problem):
        yield f"The node's policy is invalid, so the last good one stays in force: {problem}"
    for change, gpus in grouped(lambda gpu: gpu.pending_change):
        yield f"A change of the policy ({change}) is pending on {gpus}. A GPU takes it once it is idle."
    yield from (f"Less may fit on {gpus}, since {doubt}." for doubt, gpus in grouped(lambda gpu: gpu.doubt))
    for gpu in node.gpus:
        if gpu.name in node.cordons and gpu.published and not gpu.published.closed:
            yield f"{_short_name(gpu)} is cordoned, but takes shares until the node's plugin acts on that."
        elif gpu.name in node.cordons and not gpu.published:
            yield f"{_short_name(gpu)} is also cordoned."


def _short_name(gpu: Gpu) -> str:
    return gpu.name if gpu.argument == gpu.name else gpu.short_title


def _tenants(gpu: Gpu) -> list[Share]:
    """The slots of one request count as one."""
    if not (gpu.published and gpu.published.slots):
        return list(gpu.shares)
    groups = (list(each) for _, each in groupby(gpu.shares, lambda s: (s.namespace, s.claim, s.request)))
    return [replace(slots[0], memory=sum(slot.memory or 0 for slot in slots)) for slots in groups]


def _cells(gpu: Gpu, complete: bool, is_held: bool) -> list[Line]:
    published, state = gpu.published, health(gpu)
    is_well = state == "ok"
    if (note := _note(gpu)) and not (published and published.fault):
        state, is_well = note.reason, not note.is_fault
    mode = gpu.mode or (IDLE if published else UNKNOWN)
    allocated = short_size(gpu.allocated) if complete else UNKNOWN
    capacity = short_size(published.memory) if published else UNKNOWN
    fits = "held" if is_held else short_size(gpu.largest_fit) if gpu.largest_fit else "-"
    return [
        cell(UNKNOWN if gpu.index is None else str(gpu.index)),
        cell(_model(published) if published else gpu.name),
        cell(mode, _COLOURS[gpu.mode][0] if gpu.mode else "dim"),
        [],
        cell(f"{allocated.removesuffix('Gi') if capacity.endswith('Gi') else allocated}/{capacity}"),
        cell(fits if gpu.withdrawn or (complete and published) else UNKNOWN),
        cell(state or UNKNOWN, "" if is_well else "bold red"),
    ]


def _model(gpu: PublishedGpu) -> str:
    product = gpu.product.removeprefix("NVIDIA ").removesuffix(" HBM3")
    return shortened(f"MIG {gpu.profile}" if gpu.mig else product, 16)


def _bar(gpu: Gpu, tenants: Sequence[Share], width: int, glyphs: str, complete: bool) -> Line:
    if not gpu.published:
        return cell(UNKNOWN)
    cells = bar_cells([share.memory or 0 for share in tenants], gpu.published.memory, width)
    bar = [
        piece(glyphs[at % 2] * count, _COLOURS[share.mode][at % 2])
        for at, (share, count) in enumerate(zip(tenants, cells, strict=True))
    ]
    return [*bar, piece((glyphs[2] if complete else UNKNOWN) * (width - sum(cells)), "dim")]


def _details(share: Share) -> str:
    details = short_size(share.memory) if share.memory else UNKNOWN
    if share.limit and share.memory and share.limit > share.memory:
        details += f", up to {short_size(share.limit)}"
    if share.resized_from and share.resized_from != share.memory:
        details += f", resized from {short_size(share.resized_from)}"
    if share.compute_percent:
        details += f", {share.compute_percent}% of SMs"
    return details


def _tenant(share: Share, width: int) -> Line:
    details = _details(share)
    name = shortened(f"{share.namespace}/{share.holder}", max(20, width - len(details) - 3))
    return [piece(f" {name}  "), piece(details, "dim")]


def _node_summary(node: Node) -> str:
    published = [gpu.published for gpu in node.gpus if gpu.published]
    weak = [gpu.enforcement for gpu in published if gpu.enforcement is not Enforcement.CGROUP and not gpu.mig]
    at_limit = [
        gpu.published.index
        for gpu in node.gpus
        if gpu.published and gpu.free and len(gpu.shares) >= gpu.published.max_shares
    ]
    indices = {
        "slots": [gpu.index for gpu in published if gpu.slots and not gpu.mig],
        "shares limit reached": at_limit,
        **{
            f"tier {tier}": [gpu.index for gpu in published if gpu.tier == tier]
            for tier in sorted({gpu.tier for gpu in published} - {DEFAULT_TIER})
        },
    }
    notes = [
        _count(node.gpus),
        "not ready" if node.ready is False else "",
        "cordoned" if node.cordoned else "",
        f"memory enforcement {some(weak)}" if weak else "",
        *(
            f"{what} on GPU {','.join(map(str, dict.fromkeys(each)))}"
            for what, each in indices.items()
            if each
        ),
    ]
    return "; ".join(filter(None, notes))


def _count(gpus: Sequence[Gpu]) -> str:
    instances = sum(is_instance(gpu.name) for gpu in gpus)
    whole = counted(len(gpus) - instances, "GPU")
    return f"{whole} and {counted(instances, 'MIG instance')}" if instances else whole


def largest_fits(snapshot: Snapshot) -> dict[Mode, int]:
    open_nodes = (node for node in snapshot.nodes if node.ready is not False and not node.cordoned)
    held = snapshot.held_pools
    usable = (gpu for node in open_nodes for gpu in node.gpus if gpu.pool not in held)
    gpus = [(gpu, gpu.published, gpu.largest_fit) for gpu in usable if gpu.published]
    return {
        mode: max(
            (
                fit
                for gpu, published, fit in gpus
                if gpu.mode in (None, mode)
                and mode in published.offers
                and not (published.resource_name or published.reserved)
            ),
            default=0,
        )
        for mode in (Mode.TIME_SLICING, Mode.SM_SHARING)
    }


def _summary(snapshot: Snapshot) -> str:
    gpus = snapshot.gpus
    shares = counted(sum(len(gpu.shares) for gpu in gpus), "share")
    if not (snapshot.sees_slices and snapshot.sees_all_claims):
        return f"You may see {shares}."
    if not gpus:
        return "No node publishes a GPU through gpufrac. Run `gpufrac doctor` to learn why."
    allocated = short_size(sum(gpu.allocated for gpu in gpus))
    capacity = short_size(sum(gpu.published.memory for gpu in gpus if gpu.published))
    fits = ", ".join(f"{mode} {short_size(size)}" for mode, size in largest_fits(snapshot).items())
    return f"{shares} on {_count(gpus)}, {allocated} of {capacity}.\nLargest fit: {fits}."


def status_json(snapshot: Snapshot, namespace: str | None) -> Json:
    complete, held = snapshot.sees_slices and snapshot.sees_all_claims, snapshot.held_pools
    return {
        "nodes": [
            {
                "name": node.name,
                "ready": node.ready,
                "cordoned": node.cordoned if snapshot.sees_nodes else None,
                "withheld": _withheld_json(node.withheld),
                "policyProblem": next((gpu.policy_problem for gpu in node.gpus if gpu.policy_problem), None),
                "gpus": [
                    _gpu_json(gpu, namespace, snapshot.sees_all_claims, gpu.pool in held)
                    | {"cordoned": gpu.name in node.cordons if snapshot.sees_nodes else None}
                    for gpu in node.gpus
                ],
            }
            for node in snapshot.nodes
        ],
        "largestFitBytes": largest_fits(snapshot) if complete else None,
        "holds": holds_json(snapshot, namespace) if snapshot.sees_all_claims else None,
        **teams_json(snapshot.teams, namespace),
        "unseen": snapshot.unseen,
    }


def _gpu_json(gpu: Gpu, namespace: str | None, complete: bool, is_held: bool) -> Json:
    published, fits = gpu.published, 0 if is_held else gpu.largest_fit
    return {
        "name": gpu.name,
        "index": gpu.index,
        "uuid": gpu.uuid,
        "product": published and published.product,
        "tier": published and published.tier,
        "reserved": published and published.reserved,
        "mode": gpu.mode or (published and IDLE),
        "health": health(gpu),
        "withheld": _withheld_json(_note(gpu)),
        "pendingChange": gpu.pending_change or None,
        "memoryEnforcement": published and published.enforcement,
        "slots": published.slots if published and not published.mig else None,
        "migProfile": published and published.profile,
        "maxShares": published and published.max_shares,
        "capacityBytes": published and published.memory,
        "allocatedBytes": gpu.allocated if complete else None,
        "largestFitBytes": fits if gpu.withdrawn or (complete and published) else None,
        "shares": [_share_json(share) for share in gpu.shares if namespace in (None, share.namespace)],
    }


def _withheld_json(why: Withheld | None) -> Json | None:
    return {"reason": why.reason, "message": why.message} if why else None


def _share_json(share: Share) -> Json:
    return {
        "namespace": share.namespace,
        "claim": share.claim,
        "request": share.request,
        "pods": share.pods,
        "mode": share.mode,
        "requestBytes": share.memory,
        "limitBytes": share.limit,
        "computePercent": share.compute_percent,
        "resizedFromBytes": share.resized_from,
    }
