#!/usr/bin/env python3
"""What the gate costs, against the simulator: gate.py [BINARY]

It builds the release binary unless it is given one.
"""

import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
READS, CALLERS = 5000, 500
HEADERS = {"X-OpenStack-Ironic-API-Version": "1.110", "Content-Type": "application/json"}


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(what, condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited in vain for {what}")
        time.sleep(0.05)


def read(connection, path):
    began = time.perf_counter()
    connection.request("GET", path, headers=HEADERS)
    answer = connection.getresponse()
    answer.read()
    assert answer.status == 200, answer.status
    return (time.perf_counter() - began) * 1000


def memory(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(binary, folder, simulator):
    with socket.create_server(("127.0.0.1", 0)) as free:
        gate = f"127.0.0.1:{free.getsockname()[1]}"
    config = Path(folder, "pointsman.toml")
    config.write_text(
        f"state_dir = 'state'\nsocket = 'sock'\n[nodes]\nendpoint = 'http://{simulator}/baremetal'\n"
        f"[gate]\nlisten = '{gate}'\nmax_wait = '5m'\n"
    )
    pointsman = [binary, "--config", config]

    def ask(*words):
        return json.loads(subprocess.run([*pointsman, "--json", *words], capture_output=True, check=False).stdout)

    with running(*pointsman, "run", stderr=subprocess.DEVNULL) as agent:
        wait_for("the agent", lambda: "nodes" in ask("status"))
        direct, gated = http.client.HTTPConnection(simulator), http.client.HTTPConnection(gate)
        path = "/v1/nodes/node-0000"
        pairs = [(read(direct, f"/baremetal{path}"), read(gated, path)) for _ in range(READS)]
        plain, through = (statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"median read: {plain:.2f} ms direct, {through:.2f} ms gated, {through - plain:.2f} ms added")
        print(f"memory with no caller waiting: {memory(agent, 'VmRSS'):.1f} MiB")

        ask("pause")
        body = json.dumps({"target": "active", "configdrive": "x" * 100_000})
        callers = [http.client.HTTPConnection(gate) for _ in range(CALLERS)]
        for number, caller in enumerate(callers):
            caller.request("PUT", f"/v1/nodes/node-{number:04}/states/provision", body, HEADERS)
        wait_for("the callers", lambda: ask("status")["nodes"]["gate"]["waiting"] == CALLERS)
        print(f"peak memory with {CALLERS} callers waiting: {memory(agent, 'VmHWM'):.1f} MiB")


def main():
    binary = sys.argv[1] if sys.argv[1:] else ROOT / "target/release/pointsman"
    if not sys.argv[1:]:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        running(binary, "simulate", "--nodes", str(CALLERS), stdout=subprocess.PIPE, text=True) as simulator,
    ):
        measure(binary, folder, simulator.stdout.readline().strip().removeprefix("http://"))


main()
