#!/usr/bin/env python3
"""A rollout of 1,000 nodes in racks of uneven size, beside the least time that its limits allow: rollout.py [BINARY]"""

import json
import math
import random
import subprocess
import time
import urllib.request

from simulated import Simulated
from support import binary

NODES, PARALLEL, DEPLOY_SECONDS = 1000, 50, 5


def main() -> None:
    seeded = random.Random(1)
    racks: list[int] = []
    while sum(racks) < NODES:
        racks.append(min(seeded.randint(2, 22), NODES - sum(racks)))
    rack_of_each_node = [rack for rack, size in enumerate(racks) for _ in range(size)]
    with Simulated(binary(), nodes=NODES, deploy_time=f"{DEPLOY_SECONDS}s") as cloud:
        for number, rack in enumerate(rack_of_each_node):
            patch = json.dumps([{"op": "add", "path": "/extra/rack", "value": f"r{rack}"}]).encode()
            url, version = f"{cloud.url}/baremetal/v1/nodes/node-{number:04}", {"X-OpenStack-Ironic-API-Version": "1.80"}
            urllib.request.urlopen(urllib.request.Request(url, patch, version, method="PATCH")).close()
        cloud.configure(nodes=f"max_in_flight = {PARALLEL}")
        command = [cloud.binary, "--config", cloud.folder / "pointsman.toml", "node", "deploy", "node-*", "--yes", "--wait"]
        with cloud.agent():
            began = time.perf_counter()
            limits = ["--per", "extra.rack=1", "--parallel", str(PARALLEL)]
            subprocess.run([*command, *limits], stdout=subprocess.DEVNULL, check=True)
            took = time.perf_counter() - began
    least = max(*racks, math.ceil(NODES / PARALLEL)) * DEPLOY_SECONDS
    print(f"{len(racks)} racks: {took:.1f} s, which is {took / least:.2f} times the least, {least} s")


if __name__ == "__main__":
    main()
