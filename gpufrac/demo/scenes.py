"""The demo's story. Each figure is read from the cluster, and each outcome checked before it is told."""

from collections.abc import Callable
from dataclasses import dataclass

from dra_driver.claim_specs import options_of
from dra_driver.names import MEMORY, Mode
from dra_driver.sizes import GIB, format_size, parse_quantity
from gpufrac.demo.screen import Screen, Share, gib
from gpufrac.demo.stage import Stage, expect, read_views
from gpufrac.demo.waterfall import draw_waterfall
from sandbox.collector import Span

_OUT_OF_MEMORY_EXIT = 2


@dataclass(frozen=True)
class Scene:
    title: str
    # Where in examples/ a reader finds what it runs.
    files: str
    play: Callable[[Stage, Screen], None]
    # Applied as the demo opens, so that its pods start during earlier scenes.
    early: str = ""


def _share_a_gpu(stage: Stage, screen: Screen) -> None:
    screen.say("Two pods each claim an amount of GPU memory, and ask CUDA how much there is.")
    shares = _sized_as_claimed(stage, "trainer", "notebook")
    expect(len({share.gpu for share in shares}) == 1, "trainer and notebook on one GPU")
    screen.gpus(shares)
    _tabulate(stage, screen, shares)
    screen.saw(f"They share GPU {shares[0].gpu.index}, and each sees only its own slice.")


def _out_of_memory(stage: Stage, screen: Screen) -> None:
    stage.apply("out-of-memory.yaml")
    screen.say(f"A third pod joins them, and allocates {' and then '.join(stage.asks_for('greedy'))}.")
    ended = stage.wait("greedy to end", lambda: stage.container("greedy").get("state", {}).get("terminated"))
    log = stage.log("greedy")
    expect(ended["exitCode"] == _OUT_OF_MEMORY_EXIT, f"greedy to run out of memory, but it says: {log}")
    [(uuid, view)] = read_views(log).items()
    screen.quote(f"The log of greedy, which sees {gib(view.total)}", log)

    [trainer] = stage.shares("trainer")
    expect(trainer.gpu.uuid == uuid, "greedy on the trainer's GPU")
    screen.doing("Asking the trainer to allocate some more")
    [after] = read_views(stage.exec("trainer", "gpu-alloc", "1Gi")).values()
    held = after.total - after.free
    expect(held >= parse_quantity(stage.asks_for("trainer")[0]), "the trainer to have kept its memory")
    _expect_undisturbed(stage, "trainer", "notebook")
    screen.saw(
        f"greedy is stopped at its limit. On the same GPU, trainer still holds {gib(held)} and can allocate "
        "more, and neither neighbour has restarted."
    )


def _waiting(stage: Stage, screen: Screen) -> None:
    stage.apply("waiting.yaml")
    before = stage.shares("trainer", "notebook")
    gpu = before[0].gpu
    [request] = stage.claim_of("latecomer")["spec"]["devices"]["requests"]
    wanted = parse_quantity(options_of(request)[0]["capacity"]["requests"][MEMORY])
    left = gpu.memory - sum(share.request for share in before)
    screen.say(f"latecomer claims {gib(wanted)} of GPU {gpu.index}, which has {gib(left)} left.")
    refusal = stage.event("latecomer", "FailedScheduling", "cannot allocate")
    expect(not stage.pod("latecomer")["spec"].get("nodeName"), "latecomer to wait")
    screen.quote("The scheduler's event on latecomer", refusal.partition(". ")[0])
    screen.gap()
    screen.say("Deleting trainer.")
    stage.delete("trainer")
    after = _sized_as_claimed(stage, "latecomer", "notebook")
    expect({share.gpu.uuid for share in after} == {gpu.uuid}, "latecomer to take the trainer's place")
    screen.gpus(after)
    screen.saw("latecomer waited, and started when there was room.")


def _make_room(stage: Stage, screen: Screen) -> None:
    stage.apply("priority.yaml")
    priority = stage.pod("urgent")["spec"]["priority"]
    screen.say(f"urgent does not fit there either, but it has a priority of {priority}.")
    screen.quote("The Preempted event on latecomer", stage.event("latecomer", "Preempted"))
    after = _sized_as_claimed(stage, "urgent", "notebook")
    expect(len({share.gpu for share in after}) == 1, "urgent beside notebook")
    _expect_undisturbed(stage, "notebook")
    screen.gpus(after)
    screen.saw("One eviction was enough, so notebook carries on.")
    stage.delete("urgent")


def _resize(stage: Stage, screen: Screen) -> None:
    [before] = stage.shares("notebook")
    wanted = before.request + 4 * GIB
    screen.say(f"notebook has {gib(before.request)} and needs 4Gi more, but must keep what it has loaded.")
    command = ("gpufrac", "resize", "notebook", f"--request={format_size(wanted)}")
    screen.quote(" ".join(command), stage.run(*command))
    [view] = read_views(stage.exec("notebook", "gpu-alloc")).values()
    expect(view.total == wanted, f"CUDA to show notebook {gib(wanted)}, but it shows {gib(view.total)}")
    _expect_undisturbed(stage, "notebook")
    screen.saw(f"CUDA now shows it {gib(view.total)}, and it has not restarted.")


def _sm_sharing(stage: Stage, screen: Screen) -> None:
    screen.say("Those pods were time-sliced: one ran at a time. These run at the same time, through MPS.")
    pods = ("chat-server", "embedding-server")
    shares = _sized_as_claimed(stage, *pods)
    expect(len({share.gpu for share in shares}) == 1, "both servers on one GPU")
    views = [stage.holding(share.pod)[share.gpu.uuid] for share in shares]
    expect(all(view.mps for view in views), "both servers to be clients of MPS")
    expect((views[0].sms or 0) > (views[1].sms or 0), "the larger computePercent to give more SMs")
    screen.gpus(shares)
    screen.table(
        ("POD", "CLAIMS", "CUDA SHOWS", "COMPUTE CEILING", "SMS SHOWN"),
        [
            (share.pod, gib(share.request), gib(view.total), f"{share.compute_percent}%", str(view.sms))
            for share, view in zip(shares, views, strict=True)
        ],
    )
    screen.saw("Each has its own memory limit, and its own ceiling on the GPU's SMs.")
    stage.delete(*pods)


def _burst(stage: Stage, screen: Screen) -> None:
    [share], [size] = _sized_as_claimed(stage, "borrower"), stage.asks_for("borrower")
    expect(parse_quantity(size) > share.request, "borrower to hold more than its guarantee")
    _expect_undisturbed(stage, "borrower")
    stage.apply("burst-neighbour.yaml")
    screen.say(
        f"borrower is guaranteed {gib(share.request)} and may grow to {gib(share.limit)}. It holds {size} "
        f"when a neighbour arrives and allocates {stage.asks_for('neighbour')[0]}, within its own guarantee."
    )
    [arrived] = _sized_as_claimed(stage, "neighbour")
    expect(arrived.gpu.uuid == share.gpu.uuid, "neighbour on the borrower's GPU")
    screen.gpus(stage.shares("borrower", "neighbour"))
    screen.quote("The MemoryReclaimed event on borrower", stage.event("borrower", "MemoryReclaimed"))
    stage.wait("borrower to restart", lambda: stage.container("borrower").get("restartCount"))
    _expect_undisturbed(stage, "neighbour")
    screen.saw("neighbour got its memory. borrower was evicted, told why, and restarted.")
    stage.delete("borrower", "neighbour")


def _kai(stage: Stage, screen: Screen) -> None:
    screen.say("These two have no claims, only annotations written for KAI's NvFractions.")
    manifests = [*stage.apply("kai/inference-server.yaml"), *stage.apply("kai/development-job.yaml")]
    written = {each["metadata"]["name"]: each["metadata"]["annotations"] for each in manifests}
    for pod, annotations in written.items():
        screen.quote(pod, "\n".join(f'{key}: "{value}"' for key, value in annotations.items()))
    shares = _sized_as_claimed(stage, *written)
    for pod, annotations in written.items():
        own = [share for share in shares if share.pod == pod]
        count = int(annotations["gpu-fraction-num-devices"])
        mode = Mode(annotations["nvidia.com/container.app.gpu-compute.mode"])
        expect(len({share.gpu for share in own}) == count, f"{pod} on {count} GPUs")
        expect({share.mode for share in own} == {mode}, f"{pod} to run {mode}")
    screen.gpus(shares)
    _tabulate(stage, screen, shares)
    screen.saw("Both run unchanged, under Kubernetes' own scheduler.")


def _trace(stage: Stage, screen: Screen) -> None:
    screen.say("Deleting inference-server. This is its claim's trace, as sent over OTLP.")
    uid, gpus = stage.claim_of("inference-server")["metadata"]["uid"], len(stage.shares("inference-server"))
    stage.delete("inference-server")

    def whole_trace() -> list[Span] | None:
        spans = stage.collector.of_claim(uid)
        spans += stage.collector.linked_from(spans)
        names = [span.name for span in spans]
        whole = {"translate", "guard", "prepare", "unprepare"} <= set(names) and names.count("limit") >= gpus
        return spans if whole else None

    spans = stage.wait("the claim to be unprepared, and its spans to arrive", whole_trace)
    screen.gap()
    screen.show(draw_waterfall(spans, screen.width))
    screen.gap()
    screen.say("The bars leave out the time between spans, which is Kubernetes' or the pod's.", "dim")
    screen.saw(f"Trace {spans[0].trace_id}, linked to the translation.")


def _sized_as_claimed(stage: Stage, *pods: str) -> list[Share]:
    """Waits for the pods, and checks that CUDA shows each exactly the GPUs and limits of its claim."""
    shown = {pod: {uuid: view.total for uuid, view in stage.holding(pod).items()} for pod in pods}
    shares = stage.shares(*pods)
    for pod in pods:
        claimed = {share.gpu.uuid: share.limit for share in shares if share.pod == pod}
        expect(shown[pod] == claimed, f"CUDA to show {pod} these bytes: {claimed}, but it shows {shown[pod]}")
    return shares


def _expect_undisturbed(stage: Stage, *pods: str) -> None:
    for pod in pods:
        status = stage.container(pod)
        expect("running" in status["state"] and not status["restartCount"], f"{pod} to carry on")


def _tabulate(stage: Stage, screen: Screen, shares: list[Share]) -> None:
    rows = []
    for pod in dict.fromkeys(share.pod for share in shares):
        own = [share for share in shares if share.pod == pod]
        indices = ",".join(str(share.gpu.index) for share in own)
        shown = stage.holding(pod)[own[0].gpu.uuid].total
        rows.append((pod, indices, gib(own[0].request), gib(own[0].limit), gib(shown)))
    screen.table(("POD", "GPU", "GUARANTEED", "LIMIT", "CUDA SHOWS"), rows)


SCENES = (
    Scene("Share a GPU", "share-a-gpu.yaml", _share_a_gpu, early="share-a-gpu.yaml"),
    Scene("Run out of memory alone", "out-of-memory.yaml", _out_of_memory),
    Scene("Wait for room", "waiting.yaml", _waiting),
    Scene("Make room", "priority.yaml", _make_room),
    Scene("Grow without a restart", "", _resize),
    Scene("Run side by side", "sm-sharing.yaml", _sm_sharing, early="sm-sharing.yaml"),
    Scene("Borrow free memory", "burst*.yaml", _burst, early="burst.yaml"),
    Scene("Keep KAI's manifests", "kai/", _kai),
    Scene("See where the time went", "", _trace),
)
