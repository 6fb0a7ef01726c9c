#!/usr/bin/env python3
"""100 deploys on real Ironic, by openstacksdk, by pointsman and by a client that only sends: sdk.py [BINARY]

Each gets a new Ironic of its own, whose log counts the requests. The agent's figures cover its whole
life, start included. Each figure is the median of five runs. It builds the release binary unless it is given one.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import support
from support import ROOT, Pointsman, free_port, memory, running

LAB = ROOT / "tests/lab"
NODES = [f"node-{number:04}" for number in range(100)]
CONCURRENCY, WORKERS, DELAY = 25, 40, 3
RUNS, TRIES = 5, 3
REQUEST = re.compile(r" - (?:GET|PUT|POST|PATCH|DELETE) /")


@dataclass
class Cost:
    wall: float
    memory: float
    cpu: float
    requests: int = 0


@contextlib.contextmanager
def ironic():
    """Yields its address, a function that counts the requests since then, and its database."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        settings = {"LAB_DIR": folder, "LAB_PORT": port, "LAB_WORKERS": WORKERS, "LAB_DEPLOY_DELAY": DELAY}
        env = {name: value for name, value in os.environ.items() if name == "LAB_CACHE" or not name.startswith("LAB_")}
        env |= {name: str(value) for name, value in settings.items()}

        def lab(*words):
            subprocess.run([LAB / "ironic", *words], env=env, check=True)

        def logged():
            return len(REQUEST.findall(Path(folder, "conductor-1.log").read_text()))

        try:
            lab("up")
            lab("seed", str(len(NODES)))
            before = logged()
            yield f"http://127.0.0.1:{port}", lambda: logged() - before, Path(folder, "ironic.db")
        finally:
            lab("down")


def finish(process):
    """Waits for its end. The peak is sampled, since that of wait4 includes the memory of this script."""
    began, peak = time.monotonic(), 0
    while True:
        peak = max(peak, memory(process, "VmHWM"))
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended and status:
            sys.exit(f"{process.args[0]} failed")
        if ended:
            return Cost(time.monotonic() - began, peak, usage.ru_utime + usage.ru_stime)
        time.sleep(0.05)


def run(*command):
    with running(*command, stdout=subprocess.DEVNULL) as process:
        return finish(process)


def by_sdk():
    # Installing and compiling it is no part of its cost.
    run(LAB / "clients", "python", "-c", "import openstack")
    # Ironic at times resets a connection in the SDK's first burst, which ends the SDK. That run does not count.
    for _ in range(TRIES):
        with ironic() as (url, requests, _), contextlib.suppress(SystemExit):
            cost = run(LAB / "clients", "python", LAB / "sdk_deploy.py", url, str(CONCURRENCY), *NODES)
            cost.requests = requests()
            return cost
    sys.exit(f"openstacksdk has failed {TRIES} times")


def least_wall_time():
    with ironic() as (url, _, database):
        return run(sys.executable, LAB / "least_deploy.py", url, database, str(CONCURRENCY), *NODES).wall


def by_pointsman(binary):
    """The cost of the agent, and of the command that waits."""
    with ironic() as (url, requests, _), tempfile.TemporaryDirectory() as folder:
        pointsman = Pointsman(binary, folder, f"[nodes]\nendpoint = '{url}'\nmax_in_flight = {CONCURRENCY}\n")
        with pointsman.agent() as agent:
            command = run(*pointsman.command, "node", "deploy", *NODES, "--wait")
            peak = memory(agent, "VmHWM")
            agent.terminate()
            return Cost(command.wall, peak, finish(agent).cpu, requests()), command


def main():
    binary = support.binary()
    runs = [(by_sdk(), *by_pointsman(binary)) for _ in range(RUNS)]
    print("| Measure | openstacksdk | The agent | Ratio | `--wait` besides |\n|---|---|---|---|---|")
    for name, field, form in [
        ("Wall time", "wall", "{:.1f} s"),
        ("Requests", "requests", "{:.0f}"),
        ("Peak memory", "memory", "{:.1f} MiB"),
        ("CPU time", "cpu", "{:.2f} s"),
    ]:
        theirs, ours, extra = (statistics.median(getattr(cost, field) for cost in costs) for costs in zip(*runs))
        print(f"| {name} | {form.format(theirs)} | {form.format(ours)} | {ours / theirs:.3f} | {form.format(extra)} |")
    least = statistics.median(least_wall_time() for _ in range(RUNS))
    ours = statistics.median(agent.wall for _, agent, _ in runs)
    print(f"\nThe least possible wall time is {least:.1f} s, and the agent takes {ours / least:.2f} times that.")


if __name__ == "__main__":
    main()
