#!/usr/bin/env python3
"""What the machines' records add to the agent's memory, on 10,000 simulated nodes: records.py [BINARY]

The agent deploys and releases every node. It is then started with those records, and again with none.
"""

import shutil
import subprocess

from simulated import Simulated
from support import binary, memory, wait_for

NODES = 10_000


def memory_after_a_sweep(cloud):
    with cloud.agent() as agent:
        wait_for("the sweep", lambda: cloud.status()["nodes"]["last_sweep"])
        return memory(agent, "VmRSS")


with Simulated(binary(), nodes=NODES, deploy_time="10ms") as cloud:
    cloud.configure(nodes=f"queue = {NODES}\nmax_in_flight = 200\npoll_interval = '50ms'")
    with cloud.agent():
        for verb in "deploy", "undeploy":
            command = [cloud.binary, "--config", cloud.folder / "pointsman.toml", "node", verb, "node-*", "--yes", "--wait"]
            subprocess.run(command, capture_output=True, check=True)
    with_records = memory_after_a_sweep(cloud)
    shutil.rmtree(cloud.folder / "state")
    without = memory_after_a_sweep(cloud)
print(f"{NODES:,} released nodes: {with_records:.1f} MiB with their records, and {without:.1f} MiB without")
