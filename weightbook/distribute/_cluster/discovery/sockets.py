"""The few plain TCP sockets that workers use until TensorFlow's server has started."""

import contextlib
import ipaddress
import socket

LOOPBACK = "127.0.0.1"
# Short, so that training starts soon after the last worker does. Each try is only a TCP connection.
RETRY_SECONDS = 0.1
# The limit for one try, so that a host that drops packets cannot hold up the check of a deadline.
CONNECT_SECONDS = 1.0


def listen(host: str, port: int, remedy: str) -> socket.socket:
    """A server on loopback if `host` is loopback, and otherwise on every interface.

    `remedy` tells the user how to choose another port.
    """
    try:
        if is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family)
        if not socket.has_dualstack_ipv6():
            return socket.create_server(("", port))
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    except OSError as error:
        raise OSError(
            f"This worker cannot listen at {as_address(host, port)}: {error.strerror}. {remedy}"
        ) from error


def is_loopback(host: str) -> bool:
    """Whether `host` means loopback on every machine. A machine's own name may do so only there."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_this_machine(host: str) -> bool:
    if is_loopback(host):
        return True
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # For UDP this sends nothing, and only chooses our own end.
            return is_loopback(str(address[0])) or route.getsockname()[0] == address[0]
    return False


def answers(address: str) -> bool:
    with contextlib.suppress(OSError):
        socket.create_connection(host_and_port(address), CONNECT_SECONDS).close()
        return True
    return False


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise ValueError(f"The worker {address!r} has no port. Write it as host:port.")
    return host.strip("[]"), int(port)


def as_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
