"""Keeps other machines away from a worker's port, and the workers' traffic away from a proxy.

TensorFlow's server runs any graph that it is sent, and listens on every interface whatever its
address says. So its socket is tied to loopback once it exists. Until then, a blocker holds the same
port on each other interface: Linux prefers a socket that is tied to the interface, and this one
never answers.

The launcher loads this file by itself, so it imports nothing from the package.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping

# With this setting, TensorFlow's server can share its port with the blockers.
SHARE_PORT = {"TF_GRPC_REUSE_PORT": "true"}

_LOOPBACK_INDEX = 1
_SO_ATTACH_FILTER = 26
# A classic BPF program: load the interface's index; if it is loopback's, keep the packet; drop it.
_LOOPBACK_FILTER = b"".join(
    struct.pack("HBBI", *instruction)
    for instruction in [
        (0x20, 0, 0, 0xFFFFF008),
        (0x15, 0, 1, _LOOPBACK_INDEX),
        (0x06, 0, 0, 0xFFFFFFFF),
        (0x06, 0, 0, 0),
    ]
)
# IP_BOUND_IF and IPV6_BOUND_IF, by which macOS ties a socket to an interface.
_BOUND_IF = {socket.AF_INET: (socket.IPPROTO_IP, 25), socket.AF_INET6: (socket.IPPROTO_IPV6, 125)}


def block(port: int, stack: contextlib.ExitStack) -> list[socket.socket]:
    """Opens the blockers of a port, which `stack` closes. Only Linux 5.7 and later allow them."""
    blockers = []
    interfaces = socket.if_nameindex() if sys.platform == "linux" else []
    for name in (name for index, name in interfaces if index != _LOOPBACK_INDEX):
        for family in socket.AF_INET, socket.AF_INET6:
            with contextlib.suppress(OSError):
                blocker = stack.enter_context(socket.socket(family))
                if family == socket.AF_INET6:
                    blocker.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                blocker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                blocker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                blocker.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name.encode())
                _drop_foreign_packets(blocker)
                blocker.bind(("", port))
                blocker.listen()
                blockers.append(blocker)
    return blockers


def unblock(port: int) -> None:
    """Ends this process's blockers, which it may have inherited from the launcher."""
    for each in filter(_is_blocker, _sockets_on(port)):
        with contextlib.suppress(OSError):  # It has ended already.
            each.shutdown(socket.SHUT_RDWR)


def confine(port: int, by_loopback: bool) -> None:
    """Closes this process's server on that port to other machines.

    Args:
        port: The server's port.
        by_loopback: Whether the workers call each other by a loopback address, and not by another
            of this machine's.
    """
    for each in itertools.filterfalse(_is_blocker, _sockets_on(port)):
        if sys.platform == "linux":
            is_closed = _drop_foreign_packets(each)  # That also ends any connection from elsewhere.
            if by_loopback:
                # This refuses a connection at once. Before Linux 5.7, only root may ask for it.
                with contextlib.suppress(PermissionError):
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    is_closed = True
            if not is_closed:
                raise PermissionError(
                    f"Port {port} cannot be closed to other machines, which could run code through "
                    "it. Name the workers localhost in TF_CONFIG, or use "
                    "weightbook.distribute.init."
                )
        elif sys.platform == "darwin" and by_loopback:
            with contextlib.suppress(OSError):  # A connection that is open cannot be tied.
                each.setsockopt(*_BOUND_IF[each.family], socket.if_nametoindex("lo0"))
    unblock(port)


def without_proxy(hosts: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The variable that has gRPC call these hosts directly. It would use `http_proxy` for any."""
    # gRPC reads `no_proxy` only if its own variable is not set.
    exempt = environment.get("no_grpc_proxy", environment.get("no_proxy", "")).split(",")
    return {"no_grpc_proxy": ",".join(filter(None, dict.fromkeys([*hosts, *exempt])))}


def _is_blocker(server: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    try:
        interface = server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
    except OSError as error:
        return error.errno == errno.ENODEV  # Its interface has gone, as a container's does.
    return interface.partition(b"\0")[0] not in (b"", b"lo")


def _drop_foreign_packets(server: socket.socket) -> bool:
    """Whether it was allowed. Newer kernels let only root put a filter on a TCP socket."""
    code = ctypes.create_string_buffer(_LOOPBACK_FILTER)
    program = struct.pack("HP", len(_LOOPBACK_FILTER) // 8, ctypes.addressof(code))
    try:
        server.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    except PermissionError:
        return False
    return True


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """This process's TCP sockets that have this port. gRPC does not hand out its own."""
    folder = {"linux": "/proc/self/fd", "darwin": "/dev/fd"}.get(sys.platform)
    for descriptor in map(int, os.listdir(folder) if folder else []):
        with contextlib.ExitStack() as stack:
            try:
                blocks = os.get_blocking(descriptor)
                each = socket.socket(fileno=descriptor)
                stack.callback(each.detach)
                if socket.getdefaulttimeout() is not None:  # Python has then made it non-blocking.
                    os.set_blocking(descriptor, blocks)
                is_tcp = each.family in _BOUND_IF and each.type == socket.SOCK_STREAM
                if not is_tcp or each.getsockname()[1] != port:
                    continue
            except OSError:  # It is a file, or has been closed meanwhile.
                continue
            yield each
