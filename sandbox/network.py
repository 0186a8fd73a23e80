"""Joins a sandbox's nodes at the first one's bridge, and cuts a client off from the API server."""

import subprocess
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sandbox.hosts import FurtherHost, Host
from sandbox.machine import INTERFACE, Machine
from sandbox.settings import Node, Settings


class Network:
    def __init__(self, settings: Settings, busybox: Path) -> None:
        self._settings, self._busybox = settings, busybox
        self.disconnected: set[str] = set()

    def build(self, machine: Machine, hosts: Mapping[str, Host]) -> None:
        addresses = (*self._settings.controllers.values(), *self._settings.api_addresses.values())
        machine.connect(self._busybox, addresses)
        for name, node in self._settings.node_by_name.items():
            if isinstance(host := hosts[name], FurtherHost):
                # Busybox cannot name a link's other end, so the kernel does.
                self._ip(
                    f"link add {name} type veth",
                    f"link set {name} master {INTERFACE} up",
                    f"link set veth0 netns {host.pid}",
                )
                host.within("net", partial(self._plug_in, node))
            else:
                self._route_to_pods_beyond(node)

    def disconnect(self, client: str) -> None:
        """Its connections fall silent, as when a cable is cut."""
        if client not in self.disconnected:
            self._ip(f"address del {self._settings.api_addresses[client]}/32 dev {INTERFACE}")
            self.disconnected.add(client)

    def reconnect(self, client: str) -> None:
        if client in self.disconnected:
            self._ip(f"address add {self._settings.api_addresses[client]}/32 dev {INTERFACE}")
            self.disconnected.remove(client)

    def _plug_in(self, node: Node) -> None:
        self._ip(
            "link set lo up",
            f"link set veth0 name {INTERFACE}",
            f"address add {node.address}/32 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            f"route add default dev {INTERFACE}",
        )
        self._route_to_pods_beyond(node)

    def _route_to_pods_beyond(self, node: Node) -> None:
        for other in self._settings.node_by_name.values():
            if other != node:
                self._ip(f"route add {other.pod_range} via {other.address} dev {INTERFACE}")

    def _ip(self, *commands: str) -> None:
        for command in commands:
            subprocess.run([self._busybox, "ip", *command.split()], check=True)
