"""Runs each mutant of the rules against the unit tests that reach it, quickest first."""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from schemata import COPY, Mutant, build, list_mutants

GOAL = 0.95
# The seeded simulation is too slow to run for each mutant. tests/sabotage shows that it can fail.
SIMULATION = re.compile("the_promises_hold|a_seed_replays")
QUICK_SECONDS = 0.25
MEMORY_BYTES = 4 << 30


@dataclass
class Test:
    name: str
    cpu_seconds: float
    sites: set[int]


def passes(program: str, test: str, cpu_seconds: float, **variables: str) -> bool:
    """A mutant may loop. The limit is on CPU time, so that a busy machine does not fail a test."""
    limits = [f"--cpu={int(cpu_seconds)}", f"--data={MEMORY_BYTES}", "--core=0"]
    command = ["prlimit", *limits, program, "--exact", test]
    environment = os.environ | variables | {"CARGO_MANIFEST_DIR": str(COPY), "RUST_BACKTRACE": "0"}
    try:
        subprocess.run(
            command, cwd=COPY, env=environment, capture_output=True, check=True,
            timeout=60 + 10 * cpu_seconds,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        return False
    return True


def cpu_seconds_used() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def survey(program: str, is_quick: bool) -> list[Test]:
    """Runs each test with no mutant, to learn what it reaches and how long it takes."""
    listed = subprocess.check_output([program, "--list"], text=True)
    tests = []
    for name in re.findall("^(.*): test$", listed, re.MULTILINE):
        if SIMULATION.search(name):
            continue
        with tempfile.NamedTemporaryFile("r") as log:
            start = cpu_seconds_used()
            has_passed = passes(program, name, 1 if is_quick else 600, MUTANT_LOG=log.name)
            test = Test(name, cpu_seconds_used() - start, {int(site) for site in log})
        if not test.sites or (is_quick and test.cpu_seconds > QUICK_SECONDS):
            continue
        if not has_passed:
            sys.exit(f"{name} fails with no mutant. Mend that first.")
        tests.append(test)
    return sorted(tests, key=lambda test: test.cpu_seconds)


def is_caught(program: str, mutant: Mutant, tests: list[Test]) -> bool:
    return any(
        not passes(program, test.name, 2 + 5 * test.cpu_seconds, MUTANT=str(mutant.number))
        for test in tests
        if mutant.site_number in test.sites
    )


def explained() -> set[str]:
    """The mutants in survivors.txt. Each paragraph there is a reason, and then its mutants."""
    keys = set()
    for paragraph in Path(__file__).with_name("survivors.txt").read_text().split("\n\n"):
        if not paragraph.startswith("# "):
            sys.exit(f"survivors.txt gives no reason for:\n{paragraph}")
        keys |= {line for line in paragraph.splitlines() if not line.startswith("#")}
    return keys


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/mutants/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out slow tests, like the walks")
    parser.add_argument("pattern", nargs="?", default="", help="only mutants that match this regex")
    arguments = parser.parse_args()

    known = explained()
    mutants = [mutant for mutant in list_mutants() if re.search(arguments.pattern, mutant.key)]
    program = build(mutants)
    tests = survey(program, arguments.quick)
    print(f"running them against {len(tests)} tests", flush=True)
    left = set()
    for mutant in mutants:
        if mutant.result is None:
            mutant.result = "caught" if is_caught(program, mutant, tests) else "survived"
        if mutant.result in ("survived", "not run"):
            left.add(mutant.key)
            if mutant.key not in known:
                print(f"{mutant.result}, line {mutant.line}: {mutant.key}", flush=True)

    for key in sorted(known - left):
        if re.search(arguments.pattern, key):
            print(f"caught or gone, so delete it from survivors.txt: {key}")
    counts = Counter(mutant.result for mutant in mutants)
    share = counts["caught"] / max(1, len(mutants) - counts["unviable"])
    results = ("unviable", "caught", "survived", "not run")
    print(f"{len(mutants)} mutants:", ", ".join(f"{counts[name]} {name}" for name in results))
    print(f"{share:.1%} of the viable ones are caught; {len(left - known)} are not explained")
    return 0 if share >= GOAL and left <= known else 1


if __name__ == "__main__":
    sys.exit(main())
