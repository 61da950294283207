"""Lets a launcher's processes learn each other's addresses, of which none is known beforehand.

Each process sends rank 0 one line of JSON with its job, its rank and a free port. Once all have,
rank 0 answers each with the list of addresses, or with what went wrong.
"""

import contextlib
import json
import socket
import time
from typing import Any

from weightbook.distribute._cluster.discovery import sockets
from weightbook.distribute._cluster.discovery.launchers import Launch

# Enough for the addresses of some 50,000 workers.
_MAX_LINE_BYTES = 2**22
# A worker sends its line at once. Whatever else has connected holds rank 0 up for this long.
_GREETING_SECONDS = 5.0


def exchange(launch: Launch, own_port: int, timeout: float) -> list[str]:
    """The address of each rank. `own_port` is where this one's server is going to listen."""
    if launch.rank == 0:
        return _collect(launch, own_port, timeout)
    deadline = time.monotonic() + timeout
    where = f"rank 0 at {sockets.as_address(launch.host, launch.port)}"
    while (answer := _ask(launch, own_port, timeout)) is None:
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"Rank {launch.rank} of {launch.size} from {launch.launcher} could not join "
                f"{where} within the timeout of {timeout:g} s. Check that it has started, that "
                "MASTER_ADDR names its host, and that MASTER_PORT is open."
            )
        time.sleep(sockets.RETRY_SECONDS)
    if "error" in answer:
        raise ConnectionError(f"Could not join {where}. {answer['error']}")
    return answer["addresses"]


def _ask(launch: Launch, own_port: int, timeout: float) -> dict[str, Any] | None:
    """Rank 0's answer, or None if it is not there yet."""
    greeting = {"job": launch.job, "size": launch.size, "rank": launch.rank, "port": own_port}
    address = launch.host, launch.port
    with contextlib.suppress(OSError, ValueError):
        with socket.create_connection(address, sockets.CONNECT_SECONDS) as connection:
            _send(connection, greeting)
            answer = _receive(connection, timeout + _GREETING_SECONDS)
        return answer if "addresses" in answer or "error" in answer else None
    return None


def _collect(launch: Launch, own_port: int, timeout: float) -> list[str]:
    connections: dict[int, socket.socket] = {}
    ports, deadline = {0: own_port}, time.monotonic() + timeout
    remedy = "Give all ranks another MASTER_PORT (with torchrun, --master-port)."
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(sockets.listen(launch.host, launch.port, remedy))
        while len(ports) < launch.size and (seconds := deadline - time.monotonic()) > 0:
            server.settimeout(seconds)
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                connection = stack.enter_context(server.accept()[0])
                greeting = _receive(connection, _GREETING_SECONDS)
                if problem := _problem_with(greeting, launch, ports):
                    _send(connection, {"error": problem})
                else:
                    ports[greeting["rank"]] = int(greeting["port"])
                    connections[greeting["rank"]] = connection

        if absent := [str(rank) for rank in range(launch.size) if rank not in ports]:
            problem = (
                f"Of the {launch.size} ranks from {launch.launcher}, these did not join within "
                f"the timeout of {timeout:g} s: {', '.join(absent)}. Check that each calls init(), "
                f"and can reach {sockets.as_address(launch.host, launch.port)}."
            )
            _send_to_all(connections, {"error": problem})
            raise ConnectionError(problem)
        ends = {r: (_ip(c.getsockname()), _ip(c.getpeername())) for r, c in connections.items()}
        hosts = hosts_of_ranks([ends[rank] for rank in range(1, launch.size)])
        addresses = [sockets.as_address(host, ports[rank]) for rank, host in enumerate(hosts)]
        _send_to_all(connections, {"addresses": addresses})
        return addresses


def hosts_of_ranks(ends: list[tuple[str, str]]) -> list[str]:
    """Each rank's IP address, given both ends of its connection: first rank 0's, and then its own.

    Rank 0's neighbours may have come over loopback. They get the address that other hosts used.
    """

    def is_neighbour(near: str, far: str) -> bool:
        return near == far or sockets.is_loopback(far)

    first = next((near for near, far in ends if not is_neighbour(near, far)), sockets.LOOPBACK)
    return [first, *(first if is_neighbour(near, far) else far for near, far in ends)]


def _problem_with(greeting: dict[str, Any], launch: Launch, ports: dict[int, int]) -> str | None:
    if (greeting["job"], greeting["size"]) != (launch.job, launch.size):
        return "It belongs to another job. Give each job its own MASTER_PORT."
    if greeting["rank"] in ports or greeting["rank"] not in range(launch.size):
        return f"Another process is already rank {greeting['rank']}. Give each its own rank."
    return None


def _ip(end: tuple[Any, ...]) -> str:
    return end[0].removeprefix("::ffff:")  # How an IPv6 socket shows an IPv4 address.


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _send_to_all(connections: dict[int, socket.socket], message: dict[str, Any]) -> None:
    for connection in connections.values():
        with contextlib.suppress(OSError):  # A rank that has died is reported when they join.
            _send(connection, message)


def _receive(connection: socket.socket, seconds: float) -> dict[str, Any]:
    connection.settimeout(seconds)
    with connection.makefile("rb") as lines:
        message = json.loads(lines.readline(_MAX_LINE_BYTES))
    return message if isinstance(message, dict) else {}
