"""Listening, and running the application in a process that the server owns."""

import contextlib
import gc
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from xpu.server.connection import Connection
from xpu.server.limits import Limits

_BACKLOG = 4096
# Longer than clients and load balancers keep a connection, so that none reuses one as it closes.
_KEEP_ALIVE_SECONDS = 75
# The engine's thread may wait so long for the GIL, several times a step. Python's own is 5 ms.
_SWITCH_SECONDS = 0.0002
# The system would take megabytes for a client that reads nothing, which hides that it has stalled.
_MAX_UNSENT_BYTES = 1 << 16
_TCP_NOTSENT_LOWAT = 25  # Linux's number for that option. conda-forge's Python lacks the name.


def listen(host: str, port: int) -> socket.socket:
    """Clients may connect from now on, and are answered once the server runs."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    if sys.platform == "linux":  # Its connections inherit the option.
        with contextlib.suppress(OSError):  # A sandbox's kernel may lack it.
            listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp, limits: Limits) -> uvicorn.Server:
    """Start it with `run([listener])`. On SIGTERM it finishes the requests that it has."""

    class LimitedConnection(Connection):
        stall_seconds = limits.stall_seconds

    config = uvicorn.Config(
        app,
        http=LimitedConnection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def tune_process() -> None:
    """Call it when the models are warm."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # No later collection walks the models' objects, which would pause every stream.
    if sys.platform == "linux":
        import resource

        # The usual soft limit of 1024 open files is below the queue's.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
