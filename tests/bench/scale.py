#!/usr/bin/env python3
"""What idling, polling, a refusal and sick neighbours cost, against the simulator: scale.py [BINARY]

It builds the release binary unless it is given one.
"""

import contextlib
import http.server
import random
import signal
import statistics
import threading
import time
import urllib.request

from simulated import Simulated, order
from support import binary, cpu, memory, wait_for

BINARY = binary()
SIZES = (1000, 10000)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def row(measure, *figures):
    print("|", measure, "|", " | ".join(map(str, figures)), "|", flush=True)


def idle():
    with Simulated(BINARY, nodes=100, routers=100) as it:
        it.configure(ports=2)
        with it.agent():
            it.settle(100)
        with it.agent() as agent:
            it.sweep()
            before = cpu(agent)
            time.sleep(60)
            row("Stripped binary", f"{BINARY.stat().st_size / 1e6:.2f} MB")
            row("Idle memory, 100 of each", f"{memory(agent, 'VmRSS'):.1f} MiB")
            row("Idle CPU, over a minute", f"{(cpu(agent) - before) / 60:.3%}")


@contextlib.contextmanager
def relay(upstream):
    """Passes requests on and counts the bytes of the answers. With `blocks`, it sits on changes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            if body and server.blocks:
                return ended.wait()
            request = urllib.request.Request(upstream + self.path, body, dict(self.headers), method=self.command)
            with urllib.request.urlopen(request) as reply:
                body = reply.read()
            server.bytes += len(body)
            self.send_response(reply.status)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.blocks, server.bytes, ended = False, 0, threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            ended.set()
            server.shutdown()


def nodes(size):
    """Polls ten deploys, and then refuses requests with every worker blocked."""
    with Simulated(BINARY, nodes=size, deploy_time="1h") as it, relay(it.url) as wire:
        it.configure(nodes="queue = 10\nsweep_interval = '1h'", ironic=f"http://127.0.0.1:{wire.server_port}")
        with it.agent() as agent:
            names = (f"node-{number:04}" for number in range(size))
            it.ask(order([next(names) for _ in range(10)]))
            wait_for("the deploys", lambda: it.requests("baremetal") > size // 1000 + 16)
            before = it.requests("baremetal"), wire.bytes, cpu(agent)
            time.sleep(10)
            polls = it.requests("baremetal") - before[0]
            cost = f"{polls / 10:.1f} requests, {(wire.bytes - before[1]) / 10240:.0f} KiB, {(cpu(agent) - before[2]) * 100:.1f} ms"

            wire.blocks = True
            while (lane := it.status()["nodes"])["queued"] < 10 or lane["busy_workers"] < lane["workers"]:
                it.ask(order([next(names)]))
                time.sleep(0.05)
            surplus = order([next(names)])
            assert it.ask(surplus)["results"]["results"][0]["outcome"] == "busy"
            refusal = statistics.quantiles([timed(lambda: it.ask(surplus)) for _ in range(5000)], n=100)[98]
    return {"Polling 10 operations, each second": cost, "A refusal, 99th percentile": f"{refusal * 1000:.2f} ms"}


def neighbours(fault):
    """Times the plugging of one router, before and while the attaches of 1,000 others meet `fault`."""
    with Simulated(BINARY, routers=1001) as it:
        healthy, *others = it.routers
        rules = "request_timeout = 5\ncooldown = 1\nmax_cooldown = 1\nretry_delay = '100ms'"
        it.configure(ports=1, routers=rules)

        def act(action):
            it.ask({"router": {"act": {"names": [healthy["name"]], "action": action}}})

        def plug():
            """Takes the port off while the agent is not looking, and times its return."""
            port = healthy["ports"][0]["id"]
            act("debug")
            it.call("DELETE", f"/compute/v2.1/servers/{healthy['server_id']}/os-interface/{port}")
            wait_for("the detach", lambda: not it.has(healthy, port))
            act("reset")
            time.sleep(random.uniform(1, 2))
            began = time.perf_counter()
            act("manage")
            while not it.has(healthy, port):
                assert time.perf_counter() - began < 60
                time.sleep(0.002)
            return time.perf_counter() - began

        with it.agent() as agent:
            it.settle(1001)
            alone = statistics.median(plug() for _ in range(9))
            for router in others:
                it.call("POST", f"/compute/v2.1/servers/{router['server_id']}/metadata", {"metadata": {"lab:attach": fault}})
            for router in others:
                it.call("DELETE", f"/compute/v2.1/servers/{router['server_id']}/os-interface/{router['ports'][0]['id']}")
            time.sleep(1)
            agent.send_signal(signal.SIGUSR2)
            wait_for("the failures", lambda: it.status()["routers"]["queued"] > 100)
            beside = [plug() for _ in range(9)]
    return f"{statistics.median(beside):.3f} s, at most {max(beside):.3f}; alone {alone:.3f}"


def table(measure, sizes):
    columns = [measure(size) for size in sizes]
    print()
    row("Fleet", *(f"{size:,}" for size in sizes))
    for name in columns[0]:
        row(name, *(column[name] for column in columns))


if __name__ == "__main__":
    idle()
    table(nodes, (100, *SIZES))
    row("Plugging a router while 1,000 others fail", neighbours("fail"))
    row("The same while their calls hang for 5 s", neighbours("3600"))
