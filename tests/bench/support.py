"""What the benchmarks share: processes, and what they cost."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def binary():
    """The binary that the command line names, or else the release binary, which is built first."""
    if sys.argv[1:]:
        return Path(sys.argv[1]).resolve()
    subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    return ROOT / "target/release/pointsman"


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(what, condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited in vain for {what}")
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def memory(process, field):
    """In MiB. A process that has ended has none."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(field)), 0) / 1024


def cpu(process):
    """Seconds, over the threads that are alive."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


class Pointsman:
    """The command, with `settings` and its state in `folder`."""

    def __init__(self, binary, folder, settings):
        config = Path(folder, "pointsman.toml")
        config.write_text(f"state_dir = 'state'\nsocket = 'sock'\n{settings}")
        self.command = [binary, "--config", config]

    def ask(self, *words):
        return json.loads(subprocess.run([*self.command, "--json", *words], capture_output=True, check=False).stdout)

    @contextlib.contextmanager
    def agent(self):
        with running(*self.command, "run", stderr=subprocess.DEVNULL) as process:
            wait_for("the agent", lambda: "nodes" in self.ask("status"))
            yield process
