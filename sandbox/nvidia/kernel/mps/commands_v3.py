"""MPS v3's commands, `<module> <verb> ...`. Each raises ValueError if it cannot be done."""

from argparse import Namespace as Options
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.caller import Caller
from sandbox.nvidia.kernel.codes import Cuda
from sandbox.nvidia.kernel.mps import lifecycle, listings
from sandbox.nvidia.kernel.mps.values import parse_name, update_settings
from sandbox.nvidia.kernel.programs.invocation import Parser
from sandbox.nvidia.kernel.state import Driver, MpsDaemon, MpsNamespace, MpsServer, MpsSocket, Process

_FEATURES = {"memacct": "memacct", "context-share": "context_share"}
_SWITCHES = {
    "memacct": {"audit_log=true": True, "audit_log=false": False},
    "context-share": {"default_socket=on": True, "default_socket=off": False},
}


@dataclass(frozen=True)
class _Command:
    driver: Driver
    daemon: MpsDaemon
    caller: Caller
    options: Options

    def server_create(self) -> None:
        own_uid = self.daemon.caller.uid if self.daemon.multiuser else self.caller.uid
        uid = own_uid if self.options.uid is None else self.options.uid
        directory = self.daemon.directory / parse_name(self.options.server)
        if self.options.server not in self.daemon.servers and self.daemon.caller.exists(directory):
            raise ValueError(f"cannot create {directory}: File exists")
        lifecycle.create_server(
            self.driver, self.daemon, self.options.server, uid, self.options.allowed_devices
        )

    def server_delete(self) -> None:
        self._check_unused(self.driver.clients_of(self._server()))
        lifecycle.delete_server(self.driver, self._server())

    def server_list(self) -> str:
        rows = [listings.server_row(self.driver, server) for server in self._servers()]
        return listings.show_rows(rows, listings.SERVER_COLUMNS, self.options.format)

    def server_get(self) -> str:
        return listings.show_field(listings.server_row(self.driver, self._server()), self.options.field)

    def server_set(self) -> None:
        self._set(self._server().default_namespace)

    def namespace_create(self) -> None:
        lifecycle.create_namespace(self.driver, self._server(), self.options.name)

    def namespace_delete(self) -> None:
        namespace = self._namespace()
        if namespace is namespace.server.default_namespace:
            raise ValueError("the default namespace goes only with its server")
        self._check_unused([client for client in self._clients() if client.namespace is namespace])
        lifecycle.delete_namespace(self.driver, namespace)

    def namespace_list(self) -> str:
        namespaces = [namespace for server in self._servers() for namespace in server.namespaces.values()]
        rows = [listings.namespace_row(self.driver, namespace) for namespace in namespaces]
        return listings.show_rows(rows, listings.NAMESPACE_COLUMNS, self.options.format)

    def namespace_get(self) -> str:
        return listings.show_field(listings.namespace_row(self.driver, self._namespace()), self.options.field)

    def namespace_set(self) -> None:
        self._set(self._namespace())

    def client_list(self) -> str:
        clients = self.driver.clients_of(self._server()) if self.options.server else self._clients()
        rows = [
            listings.client_row(self.daemon, client, gpu) for client in clients for gpu in client.contexts
        ]
        columns = listings.ALL_CLIENT_COLUMNS if self.options.all else listings.CLIENT_COLUMNS
        return listings.show_rows(rows, columns, self.options.format)

    def client_get(self) -> str:
        client = self._client()
        return listings.show_field(
            listings.client_row(self.daemon, client, next(iter(client.contexts))), self.options.field
        )

    def client_terminate(self) -> None:
        memory.cut_off(self._client(), Cuda.MPS_CLIENT_TERMINATED)

    def device_list(self) -> str:
        rows = [listings.device_row(server, gpu) for server in self._servers() for gpu in server.gpus]
        return listings.show_rows(rows, listings.DEVICE_COLUMNS, self.options.format)

    def feature_switch(self) -> None:
        setattr(self.daemon.features, _FEATURES[self.options.feature], self.options.verb == "enable")

    def feature_describe(self) -> str:
        enabled = getattr(self.daemon.features, _FEATURES[self.options.feature])
        return f"{self.options.feature}: {'enabled' if enabled else 'disabled'}\n"

    def feature_set(self) -> None:
        assignment = self.options.assignment
        setattr(
            self.daemon.features, assignment.partition("=")[0], _SWITCHES[self.options.module][assignment]
        )

    def _set(self, namespace: MpsNamespace) -> None:
        options = self.options
        given = (options.pinned_memory_limit, options.active_thread_percentage, options.client_priority)
        if given == (None, None, None):
            raise ValueError("give --pinned-memory-limit, --active-thread-percentage or --client-priority")
        update_settings(namespace.settings, *given)

    def _check_unused(self, clients: list[Process]) -> None:
        if clients and not self.options.force:
            raise ValueError(f"{len(clients)} client(s) still connected; --force terminates them")

    def _server(self) -> MpsServer:
        if self.options.server not in self.daemon.servers:
            raise ValueError(f"server '{self.options.server}' not found")
        return self.daemon.servers[self.options.server]

    def _servers(self) -> list[MpsServer]:
        return [self._server()] if self.options.server else list(self.daemon.servers.values())

    def _namespace(self) -> MpsNamespace:
        if self.options.name not in self._server().namespaces:
            raise ValueError(f"namespace '{self.options.name}' not found on server '{self.options.server}'")
        return self._server().namespaces[self.options.name]

    def _clients(self) -> list[Process]:
        return [process for process in self.driver.processes.values() if process.daemon is self.daemon]

    def _client(self) -> Process:
        for client in self._clients():
            if client.contexts and self.daemon.caller.pid_of(client.caller) == self.options.pid:
                return client
        raise ValueError(f"client {self.options.pid} not found")


_LIMIT_FLAGS = "--pinned-memory-limit --active-thread-percentage --client-priority"

# Each command's arguments, of which `_ARGUMENTS` has the details. A trailing ? marks an optional one.
_GRAMMAR: dict[str, tuple[Callable[[_Command], str | None], str]] = {
    "server create": (_Command.server_create, "server --uid --allowed-devices"),
    "server delete": (_Command.server_delete, "server --force"),
    "server list": (_Command.server_list, "server? --format"),
    "server get": (_Command.server_get, "server field"),
    "server set": (_Command.server_set, f"server {_LIMIT_FLAGS}"),
    "namespace create": (_Command.namespace_create, "name --server"),
    "namespace delete": (_Command.namespace_delete, "name --server --force"),
    "namespace list": (_Command.namespace_list, "--server? --format"),
    "namespace get": (_Command.namespace_get, "name server field"),
    "namespace set": (_Command.namespace_set, f"name --server {_LIMIT_FLAGS}"),
    "client list": (_Command.client_list, "--server? --all --format"),
    "client get": (_Command.client_get, "pid field"),
    "client terminate": (_Command.client_terminate, "pid"),
    "device list": (_Command.device_list, "--server? --format"),
    "feature enable": (_Command.feature_switch, "feature"),
    "feature disable": (_Command.feature_switch, "feature"),
    "feature describe": (_Command.feature_describe, "feature"),
    "memacct set": (_Command.feature_set, "assignment"),
    "context-share set": (_Command.feature_set, "assignment"),
}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "server?": {"nargs": "?"},
    "pid": {"type": int},
    "feature": {"choices": _FEATURES},
    "--server": {"required": True},
    "--uid": {"type": int},
    "--allowed-devices": {"default": ""},
    "--force": {"action": "store_true"},
    "--all": {"action": "store_true"},
    "--format": {"choices": listings.FORMATS, "default": "table"},
}

COMMANDS = tuple(_GRAMMAR)


@cache
def _parser(command: str) -> Parser:
    module, verb = command.split()
    parser = Parser(prog=f"nvidia-cuda-mps-control {command}")
    parser.set_defaults(module=module, verb=verb)
    for word in _GRAMMAR[command][1].split():
        details = {"choices": _SWITCHES[module]} if word == "assignment" else _ARGUMENTS.get(word, {})
        parser.add_argument(word.rstrip("?"), **details)
    return parser


def execute(driver: Driver, entry: MpsSocket, caller: Caller, words: list[str]) -> str:
    command = " ".join(words[:2])
    if command not in _GRAMMAR:
        raise ValueError(f"unknown command '{command}': use one of {', '.join(COMMANDS)}")
    options = _parser(command).parse_args(words[2:])
    if own := entry.namespace:
        # A root container can raise its own namespace's limits through the socket that it was given.
        is_own = command in ("namespace get", "namespace set") and options.name == own.name
        if not (caller.uid == 0 and is_own and options.server == own.server.name):
            raise ValueError("not permitted through a namespace's socket")
    return _GRAMMAR[command][0](_Command(driver, entry.daemon, caller, options)) or ""
