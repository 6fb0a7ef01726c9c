#!/usr/bin/env python3
"""The agent's peak with 10,000 simulated nodes, all of whose deploys have failed: broken.py [BINARY]

The peak covers the start, the reading of the details, and one `status`, `triage` and `node list`.
It is the median of five runs. It builds the release binary unless it is given one.
"""

import statistics
import subprocess

from simulated import Simulated
from support import binary, memory, wait_for
from triage import NODES, ironic

RUNS = 5
ERROR = (
    "Agent returned error for deploy step {{'step': 'write_image', 'priority': 80, 'argsinfo': None, "
    "'interface': 'deploy'}} on node {} : Error performing deploy_step write_image: Error downloading image: "
    "Download of image http://images.example/os-12.qcow2 failed: Received status code 404, expected 200."
)


def break_all(cloud):
    for first in range(0, NODES, 40):
        for name in (f"node-{index:04}" for index in range(first, first + 40)):
            fault = {"lab_deploy": "fail", "lab_error": ERROR.format(name)}
            ironic(cloud, "PATCH", f"/nodes/{name}", [{"op": "add", "path": "/driver_info", "value": fault}])
            ironic(cloud, "PUT", f"/nodes/{name}/states/provision", {"target": "active"})
        last = f"/nodes/{name}"
        wait_for(name, lambda last=last: ironic(cloud, "GET", last)["provision_state"] == "deploy failed")


def peaks(cloud):
    """After each command, in MiB."""
    found = {}
    with cloud.agent() as agent:
        wait_for("the sweep", lambda: cloud.status()["nodes"]["last_sweep"])
        assert cloud.status()["nodes"]["states"] == {"deploy failed": NODES}
        for words in ("status", "triage", "node list"):
            command = cloud.binary, "--config", cloud.folder / "pointsman.toml", *words.split()
            assert b"node-0001" in subprocess.run(command, capture_output=True, check=False).stdout
            found[words] = memory(agent, "VmHWM")
    return found


if __name__ == "__main__":
    with Simulated(binary(), nodes=NODES, deploy_time="10ms") as cloud:
        break_all(cloud)
        cloud.configure()
        runs = [peaks(cloud) for _ in range(RUNS)]
    for words in runs[0]:
        print(f"| Peak with {NODES:,} broken nodes, after `{words}` | {statistics.median(run[words] for run in runs):.1f} MiB |")
