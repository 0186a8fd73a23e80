"""Sets a container's memory limit before its first instruction, and keeps it set. No limit, no container."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.mig import is_instance
from dra_driver.names import Enforcement, Mode
from dra_driver.sizes import format_size, round_up_to_mib
from dra_driver.top_ups import Cause
from dra_driver.tracing import claim_span
from dra_driver.wording import comparable
from kubelet_plugin import metrics
from kubelet_plugin.claims.sizes import ResizeRefusedError, at_first_size
from kubelet_plugin.claims.store import ClaimStore, Holding
from kubelet_plugin.devices.discovery import Gpu, Hardware, probe_limits
from kubelet_plugin.events import Reporter
from kubelet_plugin.hook.server import HookRequest
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.nvml import NOT_FOUND, NOT_SUPPORTED, UNLIMITED, Limits, NvmlError
from kubelet_plugin.host.stale_limits import Exits, lift_inherited_limit
from kubelet_plugin.mps.service import MpsService
from kubelet_plugin.publish.reconciler import SliceReconciler
from kubelet_plugin.records import Container, PodRef, Record, Share

log = logging.getLogger(__name__)

# Enough to replace a daemon that has just died, or to clear a faulted server.
_MPS_WAIT_SECONDS = 12
# As long as the hook waits for an answer.
_LOCK_SECONDS = 30


def why_not_together(record: Record, share: Share, holding: Holding) -> str | None:
    """A process reaches MPS through one directory, and legacy limits through one variable."""
    for other in holding.shares:
        if other.mode is not share.mode:
            return "it has both a time-slicing and an sm-sharing fraction: give each mode its own container"
        if share.mode is Mode.SM_SHARING and (other.mps != share.mps or holding.claim_uids != (record.uid,)):
            return (
                "it has two sm-sharing claims, or two computePercent values, and can join only one MPS "
                "namespace: put its requests in one claim, with one computePercent"
            )
    return None


class Enforcer:
    def __init__(
        self,
        hardware: Hardware,
        inventory: SliceReconciler,
        bookings: ClaimStore,
        mps: MpsService,
        reporter: Reporter,
    ) -> None:
        self._hardware = hardware
        self._inventory = inventory
        self._bookings = bookings
        self._mps = mps
        self._reporter = reporter
        self._gpu_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._in_doubt: set[str] = set()
        self.exits = Exits(hardware.device)

    def admit(self, request: HookRequest) -> Share:
        """Answers the hook, as often as it asks. Raises GpufracError if the container must not start."""
        pod = PodRef(namespace=request.pod_namespace, name=request.pod_name, uid=request.pod_uid)
        attributes = {
            "k8s.namespace.name": pod.namespace,
            "k8s.pod.name": pod.name,
            "k8s.pod.uid": pod.uid,
            "k8s.container.name": request.container_name,
            "container.id": request.container_id,
        }
        with metrics.HOOK.measured(), claim_span("limit", request.claim_uid, attributes) as span:
            try:
                record, share = self._look_up(request)
                span.set_attributes(share.span_attributes)
                if share.is_fraction:
                    self._admit(request, pod, record, share)
                else:
                    self._admit_unlimited(request, pod, record, share)
            except GpufracError as error:
                self._reporter.warn_pod(
                    pod, EventReason.CONTAINER_REFUSED, f"Container {request.container_name}: {error}"
                )
                raise
        return share

    def verify_all(self, gpu: str) -> dict[str, int | None]:
        """`verify` for each running container that has a limit on the GPU, by its ID."""
        used = {}
        for holding in self._bookings.holdings(gpu):
            if holding.on(gpu)[0].enforcement is Enforcement.CGROUP and holding.is_running():
                try:
                    used[holding.container.id] = self.verify(holding.container.id, gpu)
                except GpufracError as error:
                    log.debug("cannot check the limit of container %s: %s", holding.container.name, error)
        return used

    def verify(self, container_id: str, gpu: str) -> int | None:
        """Sets the limit again if it has changed. Returns the memory in use, where the driver tells."""
        with self._locking([gpu]):
            holding = self._bookings.holding(container_id)
            if holding is None or gpu not in holding.gpus:
                return None
            container = holding.container
            wanted, reading = self._limits(holding, gpu), None
            self.exits.watch(container.cgroup, gpu)
            try:
                if self._hardware.hierarchy.has_controller(container.cgroup):  # It can be taken away.
                    reading = self._hardware.device(gpu).read_limits(container.cgroup)
                    if reading.limits == wanted:
                        return reading.used
            except NvmlError as error:
                if error.code not in (NOT_SUPPORTED, NOT_FOUND):  # These mean that there is no limit.
                    raise
            if holding.is_running():
                self._restore(container, gpu, wanted, was_absent=reading is None)
            return None

    def resize(self, uid: str, change: Callable[[Record], Record], pod_uid: str | None) -> None:
        """Gives a claim's shares the sizes of `change`, and their running containers the limits to match.

        They must be those of the pod `pod_uid`. None is for going back to a first size, which only a use
        above its limit can prevent. Raises ResizeRefusedError, and then nothing has changed.
        """
        with self._locking(known.gpus if (known := self._bookings.get(uid)) else ()):
            if (old := self._bookings.get(uid)) is None:
                raise GpufracError("its claim has been unprepared")
            new = change(old)
            changed = [index for index, share in enumerate(new.shares) if share != old.shares[index]]
            # Also those that stay as they are: a plugin that was killed may have stored a size and no more.
            running = {
                index: holder
                for index, holder in old.holders.items()
                if (index in changed or new.shares[index].resize) and cgroups.is_populated(holder.cgroup)
            }
            if any(
                index in changed and pod_uid not in (None, each.pod.uid) for index, each in running.items()
            ):
                raise ResizeRefusedError(Cause.NOT_RESIZABLE, "another pod runs on its share")
            self._move(old, new, running, is_asked=pod_uid is not None)

    def _move(self, old: Record, new: Record, running: Mapping[int, Container], *, is_asked: bool) -> None:
        """The record never has a lower limit than the driver. After a crash, `verify` might not get to it."""

        def limit_as(record: Record) -> None:
            for index, holder in running.items():
                share = record.shares[index]
                self._set(holder, share.gpu, self._limits(Holding(holder, (share,), ()), share.gpu))

        def check() -> None:
            for index, holder in running.items():
                self._check_resize(holder, old.shares[index], new.shares[index], is_asked=is_asked)

        check()
        larger = tuple(
            after.model_copy(
                update={"memory": max(after.memory, was.memory), "limit": max(after.limit, was.limit)}
            )
            for was, after in zip(old.shares, new.shares, strict=True)
        )
        grows = any(after.memory > was.memory for was, after in zip(old.shares, larger, strict=True))
        offers = self._inventory.offers if grows else None
        if conflict := self._bookings.resize(new.model_copy(update={"shares": larger}), offers):
            raise ResizeRefusedError(Cause.NO_ROOM, f"on the node, {conflict.reason}: try again")
        try:
            limit_as(new)
            check()  # Its use may have grown meanwhile, and dmem takes a limit below it.
        except GpufracError as error:
            with suppress(GpufracError):  # `verify` keeps trying.
                limit_as(old)
            self._bookings.resize(old)
            check()
            raise ResizeRefusedError(Cause.DRIVER_FAILED, str(error)) from error
        self._bookings.resize(new)

    def _check_resize(self, container: Container, old: Share, new: Share, *, is_asked: bool) -> None:
        lends_more = is_asked and new.limit - new.memory > old.limit - old.memory
        if lends_more and (container.capped or container.orphaned or self._has_orphans(new.gpu)):
            raise ResizeRefusedError(
                Cause.FORBIDDEN,
                f"a container on {new.gpu} started before the current MPS daemon, so memory above a request "
                "could not be taken back: raise the request instead",
            )
        if new.memory >= old.memory and new.limit >= old.limit:
            return
        try:
            used = self._hardware.device(new.gpu).read_limits(container.cgroup).used
        except GpufracError as error:
            raise ResizeRefusedError(Cause.DRIVER_FAILED, f"its use cannot be read: {error}") from error
        if used is None:
            raise ResizeRefusedError(Cause.DRIVER_FAILED, "the driver does not say how much it uses")
        least = new.memory if container.capped or (is_asked and new.memory < old.memory) else new.limit
        if used > least:
            more = (
                f"it uses {format_size(round_up_to_mib(used))} of {new.gpu}, more than {format_size(least)}"
            )
            raise ResizeRefusedError(Cause.BELOW_USE, comparable(f"{more}: have it free some memory first"))

    def check_limits(self, gpu: Gpu) -> Withheld | None:
        """Probes a GPU again that has refused a container's limit, until it takes one."""
        if gpu.name not in self._in_doubt:
            return None
        try:
            problem = probe_limits(self._hardware.device(gpu.name), self._hardware.hierarchy)
        except NvmlError as error:
            problem = str(error)
        if problem:
            return Withheld(
                WithheldReason.LIMITS, f"the driver no longer accepts a memory limit on it: {problem}"
            )
        self._in_doubt.discard(gpu.name)
        return None

    def clear(self, record: Record) -> None:
        """For an empty cgroup whose exit `exits` did not see, if the runtime has not removed it yet."""
        for index, container in record.holders.items():
            share = record.shares[index]
            if share.enforcement is not Enforcement.CGROUP or not container.cgroup.exists():
                continue
            try:
                if not cgroups.is_populated(container.cgroup):
                    self._hardware.device(share.gpu).set_limits(container.cgroup, UNLIMITED)
            except GpufracError as error:
                log.debug("not clearing the limit on %s: %s", container.cgroup, error)

    @contextmanager
    def _locking(self, gpus: Iterable[str]) -> Iterator[None]:
        """Held from deciding a limit until the driver has it. Always in the order of the GPUs' names."""
        with ExitStack() as held:
            for gpu in sorted(gpus):
                if not self._gpu_locks[gpu].acquire(timeout=_LOCK_SECONDS):
                    raise GpufracError(f"{gpu} has been busy with other limits for {_LOCK_SECONDS} s")
                held.callback(self._gpu_locks[gpu].release)
            yield

    def _look_up(self, request: HookRequest) -> tuple[Record, Share]:
        record = self._bookings.get(request.claim_uid)
        if record is None or request.share_index >= len(record.shares):
            raise GpufracError(f"claim {request.claim_uid} is not prepared on this node: delete the pod")
        if request.pod_namespace not in ("", record.namespace):
            raise GpufracError("the share belongs to a claim in another namespace")
        return record, record.shares[request.share_index]

    def _cgroup_of(self, request: HookRequest) -> Path:
        cgroup = self._hardware.hierarchy.of_process(request.pid)
        if request.container_id not in str(cgroup):
            raise GpufracError(
                f"process {request.pid} is in {cgroup}, not in the container's own cgroup: "
                "the plugin needs hostPID, and the node cgroup v2"
            )
        return cgroup

    def _admit_unlimited(self, request: HookRequest, pod: PodRef, record: Record, share: Share) -> None:
        """A whole GPU, or admin access. A monitor must be able to start on a GPU that is unhealthy."""
        if pod.uid:
            self._bookings.add_pod(record.uid, pod)
        if share.mode and is_instance(share.gpu):
            try:  # Its device files would open whichever instance has taken its place.
                self._hardware.device(share.gpu).memory()
            except GpufracError as error:
                raise GpufracError(f"{error}: delete the pod to have it placed again") from error
        gpu = self._hardware.machine.gpus.get(share.gpu)
        if gpu is None or gpu.limits_problem:
            return
        try:
            with self._locking([share.gpu]):
                holding = self._bookings.holding(request.container_id)
                if not (holding and share.gpu in holding.gpus):  # Or the limit is that of its own fraction.
                    device, hierarchy = self._hardware.device(share.gpu), self._hardware.hierarchy
                    lift_inherited_limit(device, hierarchy, self._cgroup_of(request))
        except GpufracError as error:
            if share.mode is Mode.WHOLE:
                self._in_doubt.add(share.gpu)
                raise GpufracError(f"cannot make sure that it has all of {share.gpu}: {error}") from error

    def _admit(self, request: HookRequest, pod: PodRef, record: Record, share: Share) -> None:
        cgroup = self._cgroup_of(request)
        deadline = time.monotonic() + _MPS_WAIT_SECONDS
        instance = self._mps.provide(share, lambda: deadline - time.monotonic()) if share.mps else None

        container = Container(
            id=request.container_id,
            name=request.container_name,
            pod=pod,
            cgroup=cgroup,
            mps_instance=instance,
        )
        # A container's hooks run one after another, so nothing else gives it a GPU meanwhile.
        holding = self._bookings.holding(container.id)
        all_its_gpus = {share.gpu, *(holding.gpus if holding else ())}

        with self._locking(all_its_gpus):
            record, _ = self._look_up(request)
            self._require_free(record, request)
            if (resize := record.shares[request.share_index].resize) and pod.uid not in ("", resize.pod_uid):
                # The claim has outlived the pod that was resized, whose top-up is about to be released.
                self._bookings.resize(at_first_size(record, lambda each: each == resize))
            if holding and (reason := why_not_together(record, share, holding)):
                raise GpufracError(reason)
            self._bookings.hold(record.uid, request.share_index, container)
            gpus = {share.gpu}
            is_capped = holding and holding.container.capped
            if share.limit > share.memory and not is_capped and self._has_orphans(share.gpu):
                self._cap(container, share)
                gpus = all_its_gpus
            if share.enforcement is Enforcement.CGROUP:
                self._hardware.hierarchy.require_controller(cgroup)
                for gpu in gpus:
                    self._limit(request.container_id, gpu)

    def _limit(self, container_id: str, gpu: str) -> None:
        holding = self._bookings.holding(container_id)
        if holding is None:
            raise GpufracError("its claim was unprepared while it was starting")
        limits = self._limits(holding, gpu)
        self._set(holding.container, gpu, limits)
        self.exits.watch(holding.container.cgroup, gpu)
        self._reporter.log_later(
            log,
            "limited container %s to %s on %s",
            holding.container.name,
            format_size(limits.hard),
            gpu,
            pod=holding.container.pod.name,
        )

    def _require_free(self, record: Record, request: HookRequest) -> None:
        holder = record.holders.get(request.share_index)
        if holder and holder.id != request.container_id and cgroups.is_populated(holder.cgroup):
            raise GpufracError(
                f"request {record.shares[request.share_index].request} of claim {record.title} is in use by "
                f"container {holder.name} of pod {holder.pod.name}. A share serves one running container "
                "at a time, or its memory would double: give each container its own claim or request"
            )

    def _has_orphans(self, gpu: str) -> bool:
        return any(each.container.orphaned and each.is_running() for each in self._bookings.holdings(gpu))

    def _cap(self, container: Container, share: Share) -> None:
        self._bookings.amend(container.id, capped=True)
        self._reporter.warn_pod(
            container.pod,
            EventReason.BURST_UNAVAILABLE,
            f"Container {container.name} is limited to its guaranteed {format_size(share.memory)}, because "
            f"a neighbour on {share.gpu} started before the current MPS daemon and could not take its "
            "memory back",
        )

    def _limits(self, holding: Holding, gpu: str) -> Limits:
        offer = self._inventory.offers.get(gpu)
        capacity = offer.capacity if offer else max(share.limit for share in holding.on(gpu))
        # On dmem, a soft limit stays added to every ancestor after its cgroup is gone.
        soft = 0 if self._hardware.machine.backend == "dmem" else holding.request_on(gpu)
        return Limits(soft, holding.limit_on(gpu, capacity))

    def _set(self, container: Container, gpu: str, limits: Limits) -> None:
        device = self._hardware.device(gpu)
        try:
            read = device.set_and_read_limits(container.cgroup, limits)
        except NvmlError as error:
            self._in_doubt.add(gpu)
            raise GpufracError(f"cannot limit it to {format_size(limits.hard)} on {gpu}: {error}") from error
        if read != limits:
            self._in_doubt.add(gpu)
            raise GpufracError(
                f"its limit on {gpu} was set to {limits.soft}/{limits.hard} bytes "
                f"but reads back as {read.soft}/{read.hard}"
            )

    def _uses_gpu(self, container: Container, gpu: str) -> bool:
        return not cgroups.processes(container.cgroup).isdisjoint(self._hardware.device(gpu).processes())

    def _restore(self, container: Container, gpu: str, limits: Limits, *, was_absent: bool) -> None:
        lost = f"Container {container.name} had lost its memory limit on {gpu}"
        on_misc = self._hardware.machine.backend == "misc"
        holds_memory = on_misc and self._uses_gpu(container, gpu)
        try:
            self._hardware.hierarchy.require_controller(container.cgroup)
            self._set(container, gpu, limits)
            # A limit that it only inherited was not its own entry either.
            if holds_memory and (
                was_absent or not self._hardware.device(gpu).read_limits(container.cgroup).used
            ):
                raise GpufracError("a new limit would not count the memory that it holds")
        except GpufracError as error:
            if cgroups.is_populated(container.cgroup):
                self._reporter.warn_pod(
                    container.pod, EventReason.LIMIT_LOST, f"{lost}, and was stopped: {error}"
                )
                cgroups.kill(container.cgroup)
        else:
            metrics.LIMITS_RESTORED.inc()
            self._reporter.warn_pod(
                container.pod, EventReason.LIMIT_RESTORED, f"{lost}, which is now set again"
            )
