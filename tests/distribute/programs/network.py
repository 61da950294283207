"""Starts workers, and calls their ports from a second network namespace while they run.

`network_test.py` runs this in a new namespace, with a folder, how to start and join them, and
whether they are "root".
"""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

OWN, OTHER = "192.0.2.1", "192.0.2.2"  # Reserved for examples, and here known only to these two.

# How a worker joins, and what it does once the calls from outside are over.
_JOINS = {
    "init": ("import weightbook as wb; wb.distribute.init()", "wb.distribute.barrier()"),
    "horovod": ("import weightbook.horovod.tensorflow as h; h.init(); h.barrier()", "h.barrier()"),
    "own": (
        "import tensorflow as tf; strategy = tf.distribute.MultiWorkerMirroredStrategy()",
        "import weightbook as wb\nwith strategy.scope(): wb.distribute.barrier()",
    ),
}
_STAY = """
import os, sys, time
open(os.path.join(sys.argv[1], f"{os.getpid()}.joined"), "w").close()
while not os.path.exists(os.path.join(sys.argv[1], "end")):
    time.sleep(0.05)
"""
# Tries every port that listens here, again and again, so also while the servers start.
_CALLER = f"""
import os, socket, sys, time
def ports():
    for table in "tcp", "tcp6":
        path = f"/proc/{{os.getppid()}}/net/{{table}}"
        rows = [line.split() for line in open(path)] if os.path.exists(path) else []
        yield from (int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A")
def is_server(connection, port):
    if sys.argv[2] == "root" or port == 3128:
        return True
    try:  # Without root, a blocker takes the call and stays silent. gRPC speaks first.
        return bool(connection.recv(1))
    except OSError:
        return False
print(flush=True)
sys.stdin.readline()
tried, reached, last = set(), set(), False
while not last:
    last = sum(name.endswith(".joined") for name in os.listdir(sys.argv[1])) == 2
    for port in set(ports()) - reached:
        tried.add(port)
        with socket.socket() as connection:
            connection.settimeout(0.3 if last else 0.01)
            if connection.connect_ex(("{OWN}", port)) == 0 and is_server(connection, port):
                reached.add(port)
    time.sleep(0.01)
print([sorted(tried), sorted(reached)])
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


def commands(way, script, folder):
    """Each process's command and variables."""
    command = [sys.executable, script, folder]
    if way == "launch":
        return [([sys.executable, "-m", "_weightbook_main", "launch", "-n2", script, folder], {})]
    if way == "horovodrun":
        sizes = {"HOROVOD_SIZE": "2", "HOROVOD_LOCAL_SIZE": "2"}
        return [(command, sizes | {"HOROVOD_RANK": rank}) for rank in "01"]
    cluster = {"worker": [f"{OWN}:2222", f"{OWN}:2223"]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return [(command, {"TF_CONFIG": json.dumps(config)}) for config in configs]


def main(folder, way, join, user):
    script = pathlib.Path(folder, "worker.py")
    script.write_text(_STAY.join(_JOINS[join]))
    prefix = [] if user == "root" else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    started = [(prefix + command, own) for command, own in commands(way, script, folder)]
    with contextlib.ExitStack() as stack:

        def start(command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        command = "unshare", "-n", sys.executable, "-c", _CALLER, folder, user
        caller = start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        caller.stdout.readline()  # By now it has its namespace.
        shell(f"ip link set lo up && ip link add own type veth peer other netns {caller.pid}")
        shell(f"ip address add {OWN}/24 dev own && ip link set own up")
        there = f"ip address add {OTHER}/24 dev other && ip link set other up"
        shell(f"nsenter -t {caller.pid} -n sh -c '{there}'")
        # This shows that the caller can reach a port. It is also the proxy, and never answers.
        open_port = stack.enter_context(socket.create_server((OWN, 3128)))
        shared = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        shared |= {"http_proxy": f"http://{OWN}:3128", "WEIGHTBOOK_TIMEOUT": "60"}
        workers = [start(command, env=shared | own, stdout=sys.stderr) for command, own in started]
        tried, reached = json.loads(caller.communicate("\n", timeout=150)[0])
        pathlib.Path(folder, "end").touch()
        for worker in workers:
            assert worker.wait(60) == 0
        callers = set()
        open_port.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, (host, _) = open_port.accept()
                connection.close()
                callers.add(host)
    print(json.dumps({"tried": tried, "reached": reached, "callers": sorted(callers)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
