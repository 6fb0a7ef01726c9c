"""Builds the unit tests once, with every mutant compiled in behind a switch.

cargo-mutants lists the mutants. The expression around each, its site, becomes a `match` on the
variable MUTANT: one arm is the real code, and each other arm is that code with one mutation.
"""

import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target/mutants"
RULES = [
    "src/model/**",
    "src/nodes/rules/**",
    "src/nodes/rollout/rules/**",
    "src/routers/rules/**",
    "src/notify/rules.rs",
    "src/bounds/budget.rs",
]
SITES = {
    "FnValue": {"function_item"},
    "BinaryOperator": {"binary_expression", "compound_assignment_expr", "let_chain"},
    "UnaryOperator": {"unary_expression"},
    "MatchArm": {"match_expression"},
    "MatchArmGuard": {"match_pattern"},
    "StructField": {"struct_expression"},
}
# What stands around the switch, where parentheses will not do.
BRACKETS = {"block": (b"{", b"}"), "match_expression": (b"", b"")}


@dataclass
class Mutant:
    number: int
    file: str
    line: int
    # Names it without a line number, for survivors.txt.
    key: str
    site: Node
    # The site's text, mutated.
    code: bytes
    # "unviable", "not run", "caught" or "survived", once that is known.
    result: str | None
    # The number under which the switch logs that the site was reached.
    site_number: int = 0
    # Where `code` stands in the rewritten file.
    arm: range = range(0)


def find_site(genre: str, node: Node) -> Node:
    while node.type not in SITES[genre]:
        node = node.parent
    if genre == "FnValue":
        return node.child_by_field_name("body")
    if genre == "MatchArmGuard":
        return node.child_by_field_name("condition")
    # Another operator may bind differently, so the site is the whole chain of them.
    while node.type == node.parent.type == "binary_expression":
        node = node.parent
    return node


def is_constant(node: Node | None) -> bool:
    if node is None or node.type == "closure_expression":
        return False
    is_const_fn = node.type == "function_item" and b"const fn " in node.text.split(b"(")[0]
    return is_const_fn or node.type in ("const_item", "static_item") or is_constant(node.parent)


def list_mutants() -> list[Mutant]:
    command = ["cargo", "mutants", "--list", "--json", *(f"--file={glob}" for glob in RULES)]
    listed = json.loads(subprocess.check_output(command, cwd=ROOT))
    parser = Parser(Language(tree_sitter_rust.language()))
    files = {entry["file"] for entry in listed}
    sources = {file: (ROOT / file).read_bytes() for file in files}
    trees = {file: parser.parse(source) for file, source in sources.items()}
    mutants = []
    for number, entry in enumerate(listed):
        file, genre, span = entry["file"], entry["genre"], entry["span"]
        source, replacement = sources[file], entry["replacement"].encode()
        start, end = offset(source, span["start"]), offset(source, span["end"])
        site = find_site(genre, trees[file].root_node.descendant_for_byte_range(start, end))
        code = source[site.start_byte : start] + replacement + source[end : site.end_byte]
        key = f"{file}: {entry['name'].split(': ', 1)[1]}"
        line = span["start"]["line"]
        if genre.endswith("Operator"):
            mutated = (source[:start] + replacement + source[end:]).splitlines()[line - 1]
            key += f": {mutated.decode().strip()}"
        result = None
        if site.type in ("let_chain", "let_condition"):
            result = "unviable"  # Rust allows no `||` beside a `let`, and what follows needs its names.
        elif is_constant(site):
            result = "not run"
        mutants.append(Mutant(number, file, line, key, site, code, result))
    return mutants


def offset(source: bytes, place: dict[str, int]) -> int:
    lines = source.decode().split("\n")[: place["line"]]
    lines[-1] = lines[-1][: place["column"] - 1]
    return len("\n".join(lines).encode())


def rewrite(node: Node, source: bytes, sites: dict[Node, list[Mutant]], out: bytearray) -> None:
    """Appends `node` to `out`. Only the real arm holds further switches, so growth is modest."""
    mutants = sites.get(node, [])
    opening, closing = BRACKETS.get(node.type, (b"(", b")"))
    before, after = b"", b""
    if mutants and node.type == "block":
        returned = node.parent.child_by_field_name("return_type")
        if returned and (iterator := re.match(rb"impl (Iterator<[^+]*>)", returned.text)):
            # The arms have to be of one type.
            before, after = b"{ let all: Box<dyn " + iterator[1] + b"> = Box::new(", b"); all }"
    if mutants:
        numbers = " | ".join(str(mutant.number) for mutant in mutants)
        out += opening + f"match crate::switch::chosen({mutants[0].number}) {{".encode()
        out += f"chosen if !matches!(chosen, {numbers}) => ".encode() + before
    position = node.start_byte
    for child in node.children:
        out += source[position : child.start_byte]
        rewrite(child, source, sites, out)
        position = child.end_byte
    out += source[position : node.end_byte] + after
    for mutant in mutants:
        out += f",\n{mutant.number} => ".encode()
        start = len(out)
        out += before + mutant.code + after
        mutant.site_number = mutants[0].number
        mutant.arm = range(start, len(out))
    if mutants:
        out += b", _ => unreachable!() }" + closing


def write_rules(mutants: list[Mutant]) -> None:
    by_file = defaultdict(list)
    for mutant in mutants:
        by_file[mutant.file].append(mutant)
    for file, of_file in by_file.items():
        sites = defaultdict(list)
        for mutant in of_file:
            if mutant.result is None:
                sites[mutant.site].append(mutant)
        root = of_file[0].site
        while root.parent:
            root = root.parent
        out = bytearray()
        rewrite(root, bytes(root.start_byte) + root.text, sites, out)
        (COPY / file).write_bytes(out)


def blame(error: dict, mutants: list[Mutant]) -> Mutant | None:
    """The mutant in whose arm the compiler has found `error`."""
    for span in error["spans"]:
        if not span["is_primary"]:
            continue
        while span["expansion"]:
            span = span["expansion"]["span"]
        for mutant in mutants:
            if mutant.file == span["file_name"] and span["byte_start"] in mutant.arm:
                return mutant
    return None


def build(mutants: list[Mutant]) -> str:
    """Returns the test program. Mutants that do not compile get their result, and are left out."""
    shutil.rmtree(COPY, ignore_errors=True)
    skipped = shutil.ignore_patterns("target", ".git")
    shutil.copytree(ROOT, COPY, ignore=skipped, copy_function=shutil.copy)
    shutil.copy(ROOT / "tests/mutants/switch.rs", COPY / "src")
    lib = COPY / "src/lib.rs"
    lib.write_text(f"#![allow(warnings)]\n{lib.read_text()}mod switch;\n")
    command = ["cargo", "test", "--quiet", "--lib", "--no-run", "--message-format=json"]
    # The dependencies are shared. A profile of its own keeps the program apart from the real one.
    command += [f"--target-dir={ROOT}/target"]
    command += ["--config=profile.dev.package.pointsman.codegen-units=255"]
    while True:
        write_rules(mutants)
        compiled = [mutant for mutant in mutants if mutant.result is None]
        print(f"compiling {len(compiled)} mutants", flush=True)
        cargo = subprocess.run(command, cwd=COPY, capture_output=True, text=True, check=False)
        messages = [json.loads(line) for line in cargo.stdout.splitlines()]
        if cargo.returncode == 0:
            return next(entry["executable"] for entry in messages if entry.get("executable"))
        errors = [entry["message"] for entry in messages if "message" in entry]
        errors = [error for error in errors if error["level"] == "error"]
        for error in errors:
            if mutant := blame(error, compiled):
                # Such an error may come from the switch, and not from the mutation.
                is_ours = re.search("arms have incompatible|annotations needed", error["message"])
                if mutant.result != "unviable":
                    mutant.result = "not run" if is_ours else "unviable"
        if all(mutant.result is None for mutant in compiled):
            sys.exit("".join(error["rendered"] for error in errors) + cargo.stderr)
