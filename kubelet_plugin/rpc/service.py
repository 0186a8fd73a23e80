"""Answers the kubelet: one entry for each claim, whatever happens to it, and a stream of device health."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import grpc

from dra_driver.claim_context import current_claim
from dra_driver.errors import GpufracError
from kubelet_plugin.node import Node
from kubelet_plugin.prepare.cdi import DRIVER_DEVICE, device_id
from kubelet_plugin.prepare.preparer import Call
from kubelet_plugin.records import Record
from kubelet_plugin.rpc import dra_pb2, health_pb2

log = logging.getLogger(__name__)

# The kubelet allows 45 s. Giving up a little earlier gets the reason into the pod's events.
_LONGEST_CALL = 45.0
_ANSWER_SECONDS = 2.0
# The kubelet forgets a device's health after 30 s.
_HEALTH_SECONDS = 10.0


class DraService:
    """Calls wait for `node`, which exists once this process is the one plugin that owns the node."""

    def __init__(self, node: Future[Node]) -> None:
        self._node = node
        self._streaming = True
        self.driver_missing = False

    def end_streams(self) -> None:
        """A stream never ends by itself, and would hold up a graceful stop."""
        self._streaming = False
        if self._node.done() and not self._node.exception():
            self._node.result().health.end_waits()

    def prepare(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodePrepareResourcesResponse:
        response = dra_pb2.NodePrepareResourcesResponse()
        for claim in request.claims:
            entry = response.claims[claim.uid]
            try:
                call = _call(claim, context)
                node = self._owned(call)
                with node.readiness.checking_on_failure():
                    entry.devices.extend(_devices(node.preparer.prepare(call)))
            except Exception as error:
                entry.error = _failure("prepare", claim, error)
        return response

    def unprepare(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            entry = response.claims[claim.uid]
            if self.driver_missing:
                continue  # Once the driver is back, the claim is released as abandoned.
            try:
                call = _call(claim, context)
                self._owned(call).preparer.unprepare(call)
            except Exception as error:
                entry.error = _failure("unprepare", claim, error)
        return response

    def watch_health(
        self, request: health_pb2.NodeWatchResourcesRequest, context: grpc.ServicerContext
    ) -> Iterator[health_pb2.NodeWatchResourcesResponse]:
        sent: dict[str, str] | None = None
        due = 0.0
        while self._streaming and context.is_active():
            if not self._node.done():
                time.sleep(0.2)
                continue
            if self._node.exception():
                return
            node = self._node.result()
            if (codes := node.health.codes()) != sent or time.monotonic() >= due:
                sent, due = codes, time.monotonic() + _HEALTH_SECONDS
                yield _health(node)
            node.health.wait_for_change(codes, due - time.monotonic())

    def _owned(self, call: Call) -> Node:
        try:
            return self._node.result(max(0, call.patience()))
        except TimeoutError:
            if self.driver_missing:
                raise GpufracError("the NVIDIA driver is not ready: the plugin's log says why") from None
            raise GpufracError("another gpufrac plugin still owns this node") from None


def _call(claim: dra_pb2.Claim, context: grpc.ServicerContext) -> Call:
    deadline = time.monotonic() + min(context.time_remaining() or _LONGEST_CALL, _LONGEST_CALL)
    patience = _patience(context, deadline - min(_ANSWER_SECONDS, (deadline - time.monotonic()) / 10))
    metadata = dict(context.invocation_metadata() or ())
    return Call(claim.uid, claim.namespace, claim.name, patience, str(metadata.get("traceparent", "")))


def _patience(context: grpc.ServicerContext, deadline: float) -> Callable[[], float]:
    # gRPC does not stop a handler whose caller has gone.
    return lambda: deadline - time.monotonic() if context.is_active() else 0.0


def _devices(record: Record) -> list[dra_pb2.Device]:
    together = sorted({share.request for share in record.indivisible_shares})
    return [
        dra_pb2.Device(
            request_names=together if share.request in together else [share.request],
            pool_name=share.pool,
            device_name=share.device,
            # The kubelet reports health under the first ID.
            cdi_device_ids=[device_id(record, index), DRIVER_DEVICE],
            share_id=share.share_id,
        )
        for index, share in enumerate(record.shares)
    ]


def _failure(action: str, claim: dra_pb2.Claim, error: Exception) -> str:
    expected = isinstance(error, GpufracError | OSError)
    token = current_claim.set(claim.uid)
    log.error("cannot %s claim %s/%s: %s", action, claim.namespace, claim.name, error, exc_info=not expected)
    current_claim.reset(token)
    return str(error) if expected else f"internal error: {error!r}"


def _health(node: Node) -> health_pb2.NodeWatchResourcesResponse:
    faults, now = node.health.faults, int(time.time())
    return health_pb2.NodeWatchResourcesResponse(
        devices=[
            health_pb2.DeviceHealth(
                device=health_pb2.DeviceIdentifier(pool_name=pool, device_name=device),
                health=health_pb2.UNHEALTHY if gpu in faults else health_pb2.HEALTHY,
                last_updated_time=now,
                message=faults[gpu].message if gpu in faults else "",
            )
            for gpu, pool, device in node.known_devices()
        ]
    )
