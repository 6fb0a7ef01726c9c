"""A simulated cloud and an agent for it, driven over its socket so that no command's start is timed."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from support import running


def order(names, dry_run=False):
    deploy = {"verb": "deploy", "disable_ramdisk": False, "soft": False, "override_owner": False}
    work, targets = {"new": deploy}, [{"node": name} for name in names]
    return {"node": {"submit": {"work": work, "targets": targets, "payload": {}, "dry_run": dry_run}}}


class Simulated(contextlib.ExitStack):
    def __init__(self, binary, nodes=0, routers=0, deploy_time="1s"):
        super().__init__()
        self.binary, self.nodes, self.token = binary, nodes, ""
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        command = binary, "simulate", f"--nodes={nodes}", f"--deploy-time={deploy_time}"
        self.url = self.enter_context(running(*command, stdout=subprocess.PIPE, text=True)).stdout.readline().strip()
        self.routers = self.call("POST", f"/lab/routers?count={routers}")
        domain = {"name": "Default"}
        user = {"name": "routers", "password": "routers-password", "domain": domain}
        identity = {"methods": ["password"], "password": {"user": user}}
        login = {"identity": identity, "scope": {"project": {"name": "routers", "domain": domain}}}
        self.call("POST", "/identity/v3/auth/tokens", {"auth": login})

    def call(self, method, path, body=None):
        body = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, body, {"X-Auth-Token": self.token}, method=method)
        with urllib.request.urlopen(request) as reply:
            self.token = reply.headers.get("X-Subject-Token", self.token)
            return json.loads(reply.read() or "null")

    def has(self, router, port):
        return port in self.call("GET", f"/lab/guests/{router['server_id']}")["nics"]

    def configure(self, ports=0, nodes="", routers="", ironic=None):
        """Declares each router with its management port and `ports` others."""
        text = "state_dir = 'state'\nsocket = 'sock'\n"
        if self.nodes:
            text += f"[nodes]\nendpoint = '{ironic or self.url}/baremetal'\n{nodes}\n"
        if self.routers:
            text += f"[routers]\n{routers}\n"
        (self.folder / "pointsman.toml").write_text(text)
        (self.folder / "conf.d").mkdir(exist_ok=True)
        for router in self.routers:
            names = [port["name"] for port in [router["management"], *router["ports"][:ports]]]
            (self.folder / "conf.d" / f"{router['name']}.toml").write_text(f"ports = {names}\n")

    @contextlib.contextmanager
    def agent(self):
        """Yields once the agent answers."""
        login = {"USERNAME": "routers", "PASSWORD": "routers-password", "PROJECT_NAME": "routers"}
        login |= {"AUTH_URL": f"{self.url}/identity", "DOMAIN_NAME": "Default"}
        environment = {f"OS_{name}": value for name, value in login.items()}
        command = self.binary, "--config", self.folder / "pointsman.toml", "run"
        with running(*command, env=environment, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                    self.status()
                    break
                time.sleep(0.005)
            yield process

    def ask(self, request):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(self.folder / "sock"))
            line.sendall(json.dumps(request).encode() + b"\n")
            with line.makefile("rb") as answer:
                return json.loads(answer.readline())["Ok"]

    def status(self):
        return self.ask("status")["status"]

    def until(self, condition):
        deadline = time.monotonic() + 1200
        while not condition(lane := self.status()["routers"]):
            assert time.monotonic() < deadline, lane
            time.sleep(0.5)
        return lane

    def settle(self, count):
        self.until(lambda lane: lane["states"].get("configured") == count)

    def sweep(self, count=1):
        """Returns just after the routers have been swept `count` more times."""
        last = self.status()["routers"]["last_sweep"]
        for _ in range(count):
            last = self.until(lambda lane, last=last: lane["last_sweep"] != last)["last_sweep"]

    def requests(self, *services):
        lines = self.ask("metrics")["metrics"].splitlines()
        counts = (line for line in lines if "api_duration_seconds_count{" in line)
        return sum(int(line.split()[1]) for line in counts if any(service in line for service in services))

    def written(self):
        return {(path.name, path.stat().st_mtime_ns) for path in (self.folder / "state").iterdir()}
