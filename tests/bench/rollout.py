#!/usr/bin/env python3
"""What rollouts cost in time, CPU and memory: rollout.py [BINARY]"""

import json
import math
import os
import random
import re
import subprocess
import time
import urllib.request
from pathlib import Path

from simulated import Simulated
from support import binary

PARALLEL = 50


def put_in_racks(cloud, nodes):
    """Returns the sizes of the racks, which are uneven."""
    seeded = random.Random(1)
    racks = []
    while sum(racks) < nodes:
        racks.append(min(seeded.randint(2, 22), nodes - sum(racks)))
    for number, rack in enumerate(rack for rack, size in enumerate(racks) for _ in range(size)):
        patch = json.dumps([{"op": "add", "path": "/extra/rack", "value": f"r{rack}"}]).encode()
        url, version = f"{cloud.url}/baremetal/v1/nodes/node-{number:04}", {"X-OpenStack-Ironic-API-Version": "1.80"}
        urllib.request.urlopen(urllib.request.Request(url, patch, version, method="PATCH")).close()
    return racks


def roll_out(cloud, *words):
    limits = ["--per", "extra.rack=1", "--parallel", str(PARALLEL), "--ready", "none", "--yes", "--wait"]
    command = [cloud.binary, "--config", cloud.folder / "pointsman.toml", "node", *words, *limits]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def wall_time(nodes=1000, seconds=5):
    with Simulated(binary(), nodes=nodes, deploy_time=f"{seconds}s") as cloud:
        racks = put_in_racks(cloud, nodes)
        cloud.configure(nodes=f"max_in_flight = {PARALLEL}")
        with cloud.agent():
            began = time.perf_counter()
            roll_out(cloud, "deploy", "node-*")
            took = time.perf_counter() - began
    least = max(*racks, math.ceil(nodes / PARALLEL)) * seconds
    print(f"{len(racks)} racks: {took:.1f} s, which is {took / least:.2f} times the least, {least} s")


def cpu_and_memory(nodes):
    with Simulated(binary(), nodes=nodes, deploy_time="10ms") as cloud:
        put_in_racks(cloud, nodes)
        cloud.configure(nodes=f"max_in_flight = {PARALLEL}\npoll_interval = '50ms'")
        with cloud.agent() as agent:
            roll_out(cloud, "deploy", "node-*")
            ticks = Path(f"/proc/{agent.pid}/stat").read_text().split()[13:15]
            print(f"{nodes} nodes: {sum(map(int, ticks)) / os.sysconf('SC_CLK_TCK') / nodes * 1000:.2f} ms of CPU for each")
            sizes = []
            for count in 10, 30:
                for _ in range(count):
                    roll_out(cloud, "rebuild", "node-0000")
                sizes.append(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{agent.pid}/status").read_text())[1]))
            print(f"{nodes} nodes: {(sizes[1] - sizes[0]) / 30:.1f} KiB for each rollout that has ended")


if __name__ == "__main__":
    wall_time()
    cpu_and_memory(1000)
    cpu_and_memory(10000)
