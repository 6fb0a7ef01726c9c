#!/usr/bin/env python3
"""A rebuild of uneven racks on real Ironic, by Ansible with `serial` and by pointsman: playbook.py [BINARY]

At most one node of each rack may be down. The playbook is the best that `serial` allows: each of its
batches has one node of every rack that has any left.
"""

import json
import os
import random
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import support
from support import ROOT, Pointsman, free_port

LAB = ROOT / "tests/lab"
RACKS = 5, 5, 4, 4, 3, 3, 2, 1
SECONDS = 10, 40


def plan():
    """Each rack, as its nodes' names with the seconds that their deploys take."""
    seeded, numbers = random.Random(1), iter(range(sum(RACKS)))
    return [{f"node-{next(numbers):04}": seeded.randint(*SECONDS) for _ in range(size)} for size in RACKS]


def by_ansible(url, racks, folder):
    waves = [[list(rack)[turn] for rack in racks if turn < len(rack)] for turn in range(max(RACKS))]
    Path(folder, "hosts").write_text("\n".join(name for wave in waves for name in wave))
    path, headers = f"{url}/v1/nodes/{{{{ inventory_hostname }}}}", {"X-OpenStack-Ironic-API-Version": "1.90"}
    rebuild = {"url": f"{path}/states/provision", "method": "PUT", "headers": headers, "status_code": 202}
    tasks = [
        {"uri": rebuild | {"body_format": "json", "body": {"target": "rebuild"}}},
        {"uri": {"url": path, "headers": headers}, "register": "node", "delay": 1, "retries": 100,
         "until": "node.json.provision_state == 'active'"},
    ]
    play = {"hosts": "all", "connection": "local", "gather_facts": False, "serial": list(map(len, waves)), "tasks": tasks}
    play["vars"] = {"ansible_python_interpreter": "{{ ansible_playbook_python }}"}
    Path(folder, "play.yml").write_text(json.dumps([play]))
    command = [LAB / "clients", "ansible-playbook", "-i", "hosts", "--forks", str(len(racks)), "play.yml"]
    settings = {"ANSIBLE_PIPELINING": "1", "LC_ALL": "C.UTF-8"}
    return timed(command, cwd=folder, env=os.environ | settings)


def timed(command, **options):
    began = time.monotonic()
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True, **options)
    return time.monotonic() - began


def patch(url, name, fields):
    body = json.dumps([{"op": "add", "path": path, "value": value} for path, value in fields.items()]).encode()
    headers = {"X-OpenStack-Ironic-API-Version": "1.90", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{url}/v1/nodes/{name}", body, headers, method="PATCH")).close()


def main():
    binary, racks, port = support.binary(), plan(), free_port()
    url = f"http://127.0.0.1:{port}"
    timed([LAB / "clients", "python", "-c", "import ansible"])
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"LAB_DIR": folder, "LAB_PORT": str(port), "LAB_DEPLOY_DELAY": "0"}
        pointsman = Pointsman(binary, folder, f"[nodes]\nendpoint = '{url}'\n")
        try:
            timed([LAB / "ironic", "up"], env=env)
            timed([LAB / "ironic", "seed", str(sum(RACKS))], env=env)
            with pointsman.agent():
                timed([*pointsman.command, "node", "deploy", "node-*", "--yes", "--wait"])
                for number, rack in enumerate(racks):
                    for name, seconds in rack.items():
                        patch(url, name, {"/extra/rack": f"r{number}", "/driver_info/lab_seconds": seconds})
                limits = ["--per", "extra.rack=1", "--parallel", str(len(racks)), "--canary", "0", "--ready", "none"]
                ours = timed([*pointsman.command, "node", "rebuild", "node-*", *limits, "--yes", "--wait"])
            theirs = by_ansible(url, racks, folder)
        finally:
            timed([LAB / "ironic", "down"], env=env)
    least = max(sum(rack.values()) for rack in racks)
    print(f"| {sum(RACKS)} nodes in {len(racks)} racks | Time | The agent's share of it |\n|---|---|---|")
    for name, seconds in ("The least that the limits allow", least), ("Ansible", theirs), ("The agent", ours):
        print(f"| {name} | {seconds:.0f} s | {ours / seconds:.2f} |")


if __name__ == "__main__":
    main()
