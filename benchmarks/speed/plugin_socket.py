"""The kubelet's end of any DRA plugin's socket."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from dra_driver.errors import GpufracError
from kubelet_plugin.rpc import dra_pb2


class PluginSocket:
    def __init__(self, driver: str, path: Path) -> None:
        self._driver = driver
        self._channel = grpc.insecure_channel(f"unix:{path}")
        self._prepare = self._method("NodePrepareResources", dra_pb2.NodePrepareResourcesResponse)
        self._unprepare = self._method("NodeUnprepareResources", dra_pb2.NodeUnprepareResourcesResponse)

    def prepare(self, *claims: dra_pb2.Claim) -> None:
        response = self._prepare(dra_pb2.NodePrepareResourcesRequest(claims=claims))
        self._require_success(response)
        # A plugin that skipped the claim would look fast.
        if skipped := [claim.name for claim in claims if not response.claims[claim.uid].devices]:
            raise GpufracError(f"The plugin of {self._driver} prepared no device for {skipped[0]}.")

    def unprepare(self, *claims: dra_pb2.Claim) -> None:
        self._require_success(self._unprepare(dra_pb2.NodeUnprepareResourcesRequest(claims=claims)))

    def _method(self, name: str, response: Any) -> Callable[[Any], Any]:
        path = f"/{dra_pb2.DESCRIPTOR.package}.DRAPlugin/{name}"
        return self._channel.unary_unary(
            path, lambda request: request.SerializeToString(), response.FromString
        )

    def _require_success(self, response: Any) -> None:
        if errors := [entry.error for entry in response.claims.values() if entry.error]:
            raise GpufracError(f"The plugin of {self._driver} refused: {errors[0]}")
