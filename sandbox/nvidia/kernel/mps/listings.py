"""The rows that MPS v3's `list` and `get` commands print."""

import csv
import io
from collections.abc import Sequence

from sandbox.nvidia.kernel.mps.values import format_size
from sandbox.nvidia.kernel.state import Driver, Gpu, MpsDaemon, MpsNamespace, MpsServer, Process

Row = dict[str, object]

SERVER_COLUMNS = ("name", "uid", "pid", "status", "pipe-directory", "allowed-devices", "context-ids")
NAMESPACE_COLUMNS = (
    *("name", "server", "server-status"),
    *("pinned-memory-limit", "active-thread-percentage", "client-priority", "pipe-directory"),
)
CLIENT_COLUMNS = ("pid", "server", "device", "maws-ns", "cmd")
ALL_CLIENT_COLUMNS = ("pid", "server", "device", "pci-id", "linux-ns", "maws-ns", "cmd")
DEVICE_COLUMNS = ("ordinal", "server", "pci-id", "uuid", "name", "sms", "chunks", "attributes")
FORMATS = ("table", "table,noheader", "csv", "csv,noheader")


def _status(driver: Driver, server: MpsServer) -> str:
    if server.connection is None:
        return "Initializing"
    return "FAULT" if driver.is_faulted(server) else "Ready"


def server_row(driver: Driver, server: MpsServer) -> Row:
    return {
        "name": server.name,
        "uid": server.uid,
        "pid": server.pid or None,
        "status": _status(driver, server),
        "pipe-directory": server.directory,
        "allowed-devices": ",".join(server.allowed_devices) or None,
        "context-ids": None,
    }


def namespace_row(driver: Driver, namespace: MpsNamespace) -> Row:
    size, percentage = namespace.settings.pinned_limits.get(None), namespace.settings.thread_percentage
    return {
        "name": namespace.name,
        "server": namespace.server.name,
        "server-status": _status(driver, namespace.server),
        "pinned-memory-limit": None if size is None else format_size(size),
        "active-thread-percentage": percentage and f"{percentage:.2f}",
        "client-priority": namespace.settings.priority,
        "pipe-directory": namespace.directory,
    }


def client_row(daemon: MpsDaemon, client: Process, gpu: Gpu) -> Row:
    return {
        "pid": daemon.caller.pid_of(client.caller),
        "server": client.namespace and client.namespace.server.name,
        "device": gpu.spec.index,
        "pci-id": gpu.spec.bus_id,
        "linux-ns": client.caller.pid_namespace,
        "maws-ns": client.namespace and client.namespace.name,
        "cmd": client.caller.command,
    }


def device_row(server: MpsServer, gpu: Gpu) -> Row:
    values = (
        server.gpus.index(gpu),
        server.name,
        gpu.spec.bus_id,
        gpu.uuid,
        gpu.model.name,
        gpu.model.sm_count,
    )
    return dict(zip(DEVICE_COLUMNS, (*values, None, None), strict=True))


def _cell(value: object) -> str:
    return "-" if value is None else str(value)


def show_field(row: Row, field: str) -> str:
    if field not in row:
        raise ValueError(f"unknown field '{field}': use one of {', '.join(row)}")
    return f"{_cell(row[field])}\n"


def show_rows(rows: list[Row], columns: Sequence[str], style: str) -> str:
    lines = [[_cell(row[column]) for column in columns] for row in rows]
    if not style.endswith("noheader"):
        lines.insert(0, list(columns))
    if style.startswith("csv"):
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(lines)
        return output.getvalue()
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
