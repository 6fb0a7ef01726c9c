"""The least that any client can take for deploys: least_deploy.py ENDPOINT DATABASE CAP NODE...

It sends only the PUTs, four at a time, and learns each end from Ironic's own SQLite file.
"""

import json
import sqlite3
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

endpoint, database, cap, *nodes = sys.argv[1:]
ironic = sqlite3.connect(f"file:{database}?mode=ro", uri=True)
deadline = time.monotonic() + 300


def deploy(node):
    headers = {"X-OpenStack-Ironic-API-Version": "1.90", "Content-Type": "application/json"}
    body = json.dumps({"target": "active"}).encode()
    url = f"{endpoint}/v1/nodes/{node}/states/provision"
    urllib.request.urlopen(urllib.request.Request(url, body, headers, method="PUT")).close()


with ThreadPoolExecutor(4) as pool:
    sent, active = [], 0
    while active < len(nodes):
        if time.monotonic() > deadline or any(call.done() and call.exception() for call in sent):
            sys.exit(f"only {active} of {len(nodes)} nodes are active")
        sent += [pool.submit(deploy, node) for node in nodes[len(sent) : active + int(cap)]]
        time.sleep(0.02)
        (active,) = ironic.execute("select count(*) from nodes where provision_state = 'active'").fetchone()
