#!/usr/bin/env python3
"""What a large fleet and a long queue cost, against the simulator: fleet.py [BINARY]

Each figure is the median of five runs. It builds the release binary unless it is given one.
"""

import statistics

from simulated import Simulated, order
from support import binary, cpu, memory, wait_for

BINARY = binary()
FLEET = 10_000
RUNS = 5
JOBS_TIMED = 300


def routers():
    """Plugs two ports into each router, restarts, and watches the healthy fleet."""
    found = {}
    with Simulated(BINARY, nodes=FLEET, routers=FLEET) as cloud:
        cloud.configure(ports=2)
        with cloud.agent() as agent:
            cloud.settle(FLEET)
            found["Peak while every router is being plugged, MiB"] = memory(agent, "VmHWM")
            cloud.ask("pause")
            cloud.ask(order([f"node-{number:04}" for number in range(1000)]))
        cloud.configure(ports=2, routers="sweep_interval = 5")
        with cloud.agent() as agent:
            cloud.sweep(2)
            requests, written, seconds = cloud.requests("compute", "network"), cloud.written(), cpu(agent)
            cloud.sweep(3)
            found["Memory with the routers healthy and 1,000 jobs queued, MiB"] = memory(agent, "VmRSS")
            found["Its peak, over a restart and five sweeps, MiB"] = memory(agent, "VmHWM")
            found["Of that, pages of the binary and its libraries, MiB"] = memory(agent, "RssFile")
            found["CPU time of a sweep, s"] = (cpu(agent) - seconds) / 3
            found["Requests in a sweep"] = (cloud.requests("compute", "network") - requests) / 3
            found["State files written in three sweeps"] = len(cloud.written() - written)
    return found


def jobs(queued):
    """The CPU time of the jobs at the front of a queue, with no sweep meanwhile."""
    with Simulated(BINARY, nodes=queued, deploy_time="500ms") as cloud:
        cloud.configure(nodes=f"queue = {queued}\npoll_interval = '200ms'\nsweep_interval = '1h'")
        with cloud.agent() as agent:
            wait_for("the sweep", lambda: cloud.status()["nodes"]["last_sweep"])
            cloud.ask("pause")
            for first in range(0, queued, 10_000):
                cloud.ask(order([f"node-{number:04}" for number in range(first, min(first + 10_000, queued))]))

            def sent():
                return len(cloud.call("GET", "/lab/log"))

            # A resume sweeps the fleet, which is no part of a job's cost.
            swept = cloud.status()["nodes"]["last_sweep"]
            cloud.ask("resume")
            wait_for("the first jobs", lambda: sent() > 100)
            wait_for("that sweep", lambda: cloud.status()["nodes"]["last_sweep"] != swept)
            first, seconds = sent(), cpu(agent)
            wait_for("the jobs", lambda: sent() >= first + JOBS_TIMED)
            return {f"CPU time of a job with {queued:,} queued, ms": (cpu(agent) - seconds) / (sent() - first) * 1000}


if __name__ == "__main__":
    for measure in (lambda: jobs(1000), lambda: jobs(50_000), routers):
        runs = [measure() for _ in range(RUNS)]
        for name in runs[0]:
            print(f"| {name} | {statistics.median(run[name] for run in runs):.2f} |", flush=True)
