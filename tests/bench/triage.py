#!/usr/bin/env python3
"""What triage costs on 10,000 simulated nodes, all of which have had a tenant: triage.py [BINARY]

200 are broken. Half of the rest have been released, 200 of them with cleaning off.
It builds the release binary unless it is given one.
"""

import json
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

from simulated import Simulated
from support import binary, memory, running, wait_for

NODES, BROKEN, UNWIPED = 10_000, 200, 200
ERRORS = {
    "disk_error": "Deploy step deploy.write_image failed on node {}. Input/output error",
    "image_checksum": "The image for node {} failed to verify against checksum",
    "no_boot": "Timeout reached while waiting for callback for node {}",
    "other_error": "The vendor's tool has crashed on node {}",
}


def ironic(cloud: Simulated, method: str, path: str, body: object = None) -> Any:
    headers = {"X-OpenStack-Ironic-API-Version": "1.110", "Content-Type": "application/json"}
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"{cloud.url}/baremetal/v1{path}", data, headers, method=method)
    with urllib.request.urlopen(request) as reply:
        return json.loads(reply.read() or "{}")


def break_nodes(cloud: Simulated) -> None:
    """Fails deploys all over the fleet, with each error equally often."""
    errors = list(ERRORS.values())
    for index in range(BROKEN):
        name = f"node-{index * (NODES // BROKEN):04}"
        fault = {"lab_deploy": "fail", "lab_error": errors[index % len(errors)].format(name)}
        ironic(cloud, "PATCH", f"/nodes/{name}", [{"op": "add", "path": "/driver_info", "value": fault}])
        ironic(cloud, "PUT", f"/nodes/{name}/states/provision", {"target": "active"})
    failed = "/nodes?provision_state=deploy%20failed"
    wait_for("the failures", lambda: len(ironic(cloud, "GET", failed)["nodes"]) == BROKEN)


def deploy_and_release(cloud: Simulated) -> None:
    def move(names: list[str], target: str) -> None:
        for first in range(0, len(names), 40):
            for name in names[first : first + 40]:
                ironic(cloud, "PUT", f"/nodes/{name}/states/provision", {"target": target})
            last = f"/nodes/{name}"
            wait_for(name, lambda last=last: ironic(cloud, "GET", last)["target_provision_state"] is None)

    healthy = [f"node-{index:04}" for index in range(NODES) if index % (NODES // BROKEN)]
    released = healthy[::2]
    for name in released[:: len(released) // UNWIPED][:UNWIPED]:
        ironic(cloud, "PATCH", f"/nodes/{name}", [{"op": "add", "path": "/automated_clean", "value": False}])
    move(healthy, "active")
    move(released, "deleted")


def main(program: Path) -> None:
    with Simulated(program, nodes=NODES, deploy_time="10ms") as cloud:
        break_nodes(cloud)
        deploy_and_release(cloud)
        clouds = cloud.folder / "clouds.yaml"
        login = {"auth_type": "none", "baremetal_endpoint_override": f"{cloud.url}/baremetal"}
        clouds.write_text(json.dumps({"clouds": {"bench": login}}))
        command = program, "triage", "--os-cloud", "bench", "--json"
        environment = {"OS_CLIENT_CONFIG_FILE": str(clouds)}

        output = cloud.folder / "report.json"
        requests_before = cloud.call("GET", "/lab/requests")["ironic"]
        began, peak = time.perf_counter(), 0.0
        with (
            output.open("w") as file,
            running(*command, env=environment, stdout=file, stderr=subprocess.DEVNULL) as process,
        ):
            # The peak that wait4 reports would include this script's own, from before the exec.
            while process.poll() is None:
                peak = max(peak, memory(process, "VmHWM"))
                time.sleep(0.002)
        seconds = time.perf_counter() - began
        requests = cloud.call("GET", "/lab/requests")["ironic"] - requests_before
        report = json.loads(output.read_text())

    groups = {group["cause"]: len(group["nodes"]) for group in report["groups"]}
    assert (report["nodes"], groups) == (NODES, dict.fromkeys(ERRORS, BROKEN // len(ERRORS)) | {"not_wiped": UNWIPED}), groups
    print(f"| Triage of {NODES:,} nodes, of which {BROKEN} are broken and {UNWIPED} not wiped | Result |")
    print(f"| Time | {seconds:.1f} s |")
    print(f"| Peak memory | {peak:.1f} MiB |")
    print(f"| Requests | {requests} |")


if __name__ == "__main__":
    main(binary())
