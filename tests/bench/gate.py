#!/usr/bin/env python3
"""What the gate costs, against the simulator: gate.py [BINARY]

It builds the release binary unless it is given one.
"""

import http.client
import json
import statistics
import subprocess
import tempfile
import time

import support
from support import Pointsman, free_port, memory, running, wait_for

READS, CALLERS = 5000, 500
HEADERS = {"X-OpenStack-Ironic-API-Version": "1.110", "Content-Type": "application/json"}


def read(connection, path):
    began = time.perf_counter()
    connection.request("GET", path, headers=HEADERS)
    answer = connection.getresponse()
    answer.read()
    assert answer.status == 200, answer.status
    return (time.perf_counter() - began) * 1000


def measure(binary, folder, simulator):
    gate = f"127.0.0.1:{free_port()}"
    settings = f"[nodes]\nendpoint = 'http://{simulator}/baremetal'\n[gate]\nlisten = '{gate}'\nmax_wait = '5m'\n"
    pointsman = Pointsman(binary, folder, settings)
    with pointsman.agent() as agent:
        direct, gated = http.client.HTTPConnection(simulator), http.client.HTTPConnection(gate)
        path = "/v1/nodes/node-0000"
        pairs = [(read(direct, f"/baremetal{path}"), read(gated, path)) for _ in range(READS)]
        plain, through = (statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"median read: {plain:.2f} ms direct, {through:.2f} ms gated, {through - plain:.2f} ms added")
        print(f"memory with no caller waiting: {memory(agent, 'VmRSS'):.1f} MiB")

        pointsman.ask("pause")
        body = json.dumps({"target": "active", "configdrive": "x" * 100_000})
        callers = [http.client.HTTPConnection(gate) for _ in range(CALLERS)]
        for number, caller in enumerate(callers):
            caller.request("PUT", f"/v1/nodes/node-{number:04}/states/provision", body, HEADERS)
        wait_for("the callers", lambda: pointsman.ask("status")["nodes"]["gate"]["waiting"] == CALLERS)
        print(f"peak memory with {CALLERS} callers waiting: {memory(agent, 'VmHWM'):.1f} MiB")


def main():
    binary = support.binary()
    with (
        tempfile.TemporaryDirectory() as folder,
        running(binary, "simulate", "--nodes", str(CALLERS), stdout=subprocess.PIPE, text=True) as simulator,
    ):
        measure(binary, folder, simulator.stdout.readline().strip().removeprefix("http://"))


main()
