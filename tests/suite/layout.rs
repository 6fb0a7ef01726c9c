//! Checks the layout of `src`: what each folder may import, that no modules import each other in a
//! circle, and that a type's methods are in one file. It relies on rustfmt, and skips unit tests.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const RULES: &[&str] = &["model", "nodes::rules", "nodes::rollout::rules", "routers::rules"];
const CALLS: &[&str] = &["nodes::ironic", "routers::cloud", "routers::guest", "routers::lease"];

/// Modules, and what they never import.
const FORBIDDEN: &[(&[&str], &[&str])] = &[
    (RULES, &["api", "store", "http", "openstack", "process", "time::Clock"]),
    (RULES, CALLS),
    (CALLS, &["store", "engine"]),
    (&["nodes"], &["routers", "agent"]),
    (&["routers"], &["nodes", "agent"]),
    (&["engine", "api", "model"], &["nodes", "routers"]),
    (
        &["nodes::request", "nodes::rollout", "nodes::work", "nodes::fleet", "nodes::health"],
        &["nodes::lane"],
    ),
    (&["nodes::request"], &["nodes::fleet::readings"]),
    (&["notify::rules"], &["store", "engine", "http", "process", "time::Clock"]),
    (&["agent"], &["control", "gate", "daemon", "cli"]),
];

/// The ways to reach the log or a clock without importing a module of this crate.
const IMPURE: &[&str] = &["log::", "Time::now", "Instant", "SystemTime"];

/// The code of each module under `folder`, by its path, without comments and unit tests.
fn modules(folder: &Path, parent: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = format!("{parent}::{name}");
        let module = module.trim_start_matches("::").trim_end_matches("::mod");
        if path.is_dir() && name != "tests" {
            found.extend(modules(&path, module));
        } else if path.extension() == Some("rs".as_ref()) && name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| !line.ends_with("mod tests {"));
            let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            found.insert(module.to_owned(), code.join("\n"));
        }
    }
    found
}

fn source() -> BTreeMap<String, String> {
    let found = modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "");
    assert!(found.contains_key("nodes::rules"), "the source was not found");
    found
}

fn is_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_within(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

/// Every path in `code` that starts with `crate` or `super`, made absolute and with braces expanded.
fn imports(module: &str, code: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    // The path that is being read, and the path before each brace that is still open.
    let mut path: Option<Vec<&str>> = None;
    let mut groups = Vec::new();
    for piece in code.split_inclusive(|character| !is_name(character)) {
        let word = piece.trim_end_matches(|character| !is_name(character));
        match (word, &mut path) {
            ("crate", _) => path = Some(Vec::new()),
            ("super", None) => {
                let parent = module.rsplit_once("::").map_or("", |(parent, _)| parent);
                path = Some(parent.split_terminator("::").collect());
            }
            ("super", Some(path)) => drop(path.pop()),
            ("" | "self", _) | (_, None) => {}
            (name, Some(path)) => path.push(name),
        }
        match &piece[word.len()..] {
            ":" => {}
            "{" if path.is_some() => groups.push(path.clone()),
            " " | "\n" if word.is_empty() => {}
            // `pub(crate)` and `pub(super)` are not paths.
            ")" if ["crate", "super"].contains(&word) => path = None,
            end => {
                found.extend(path.take().map(|path| path.join("::")));
                match end {
                    "," => path = groups.last().cloned().flatten(),
                    "}" => drop(groups.pop()),
                    _ => {}
                }
            }
        }
    }
    found
}

#[test]
fn imports_are_found_in_every_form() {
    let code = "use crate::{\n a::{self, B as C},\n d};\nuse super::super::e::F;\n\
                pub(super) fn g() { h(crate::i::j(k, l), super::M) }";
    let found = Vec::from_iter(imports("x::y::z", code));
    assert_eq!(found, ["a", "a::B", "d", "i::j", "x::e::F", "x::y::M"]);
}

#[test]
fn no_folder_imports_what_it_must_not() {
    let mut faults = BTreeSet::new();
    for (module, code) in source() {
        let is_in = |path: &str, list: &[&str]| list.iter().any(|entry| is_within(path, entry));
        for path in imports(&module, &code) {
            if FORBIDDEN.iter().any(|(from, to)| is_in(&module, from) && is_in(&path, to)) {
                faults.insert(format!("{module} imports {path}"));
            }
        }
        for word in IMPURE {
            if is_in(&module, RULES) && code.contains(word) {
                faults.insert(format!("{module} uses {word}"));
            }
        }
    }
    assert!(faults.is_empty(), "see docs/code.md: {faults:#?}");
}

/// The imports that form circles, where `unit` says which unit a path belongs to, if any.
fn circles(unit: impl Fn(&str) -> Option<String>) -> BTreeSet<(String, String)> {
    let mut edges = BTreeSet::new();
    for (module, code) in source() {
        edges.extend(
            imports(&module, &code).iter().filter_map(|path| unit(&module).zip(unit(path))),
        );
    }
    edges.retain(|(from, to)| from != to);
    // An import that is part of a circle has one before it and one after it. Remove all others.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to)
        });
        if edges == before {
            return edges;
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    // A lane's rules, and each of its clients, count as a module of their own.
    let top_level = |path: &str| {
        let folder = RULES.iter().chain(CALLS).find(|folder| is_within(path, folder));
        folder.copied().or(path.split("::").next()).map(Into::into)
    };
    assert_eq!(circles(top_level), BTreeSet::new());
}

#[test]
fn no_files_of_the_routers_rules_import_each_other_in_a_circle() {
    let files = Vec::from_iter(source().into_keys().filter(|it| is_within(it, "routers::rules")));
    let file = |path: &str| files.iter().rfind(|file| is_within(path, file)).cloned();
    assert_eq!(circles(file), BTreeSet::new());
}

#[test]
fn a_types_methods_are_in_one_file() {
    let source = source();
    let mut definitions = Vec::new();
    for (module, code) in &source {
        for (_, rest) in
            code.lines().filter_map(|line| line.split_once("struct ").or(line.split_once("enum ")))
        {
            definitions.push((rest.split(|character| !is_name(character)).next().unwrap(), module));
        }
    }
    let mut files: BTreeMap<String, BTreeSet<&String>> = BTreeMap::new();
    for (module, code) in &source {
        for line in code.lines().filter(|line| line.starts_with("impl") && !line.contains(" for "))
        {
            let target = match line.strip_prefix("impl ") {
                Some(target) => target,
                None => line.split_once("> ").map_or(line, |(_generics, target)| target),
            };
            let name = target.split(['<', ' ']).next().unwrap().rsplit("::").next().unwrap();
            // Unrelated types may share a name, so the nearest definition is taken.
            let nearness = |other: &String| {
                let shared = other.split("::").zip(module.split("::")).take_while(|(a, b)| a == b);
                (other == module, shared.count(), Reverse(other.len()))
            };
            let homes = definitions.iter().filter(|(defined, _)| *defined == name);
            let home = homes.map(|(_, home)| *home).max_by_key(|home| nearness(home));
            files.entry(format!("{}::{name}", home.unwrap_or(module))).or_default().insert(module);
        }
    }
    files.retain(|_, modules| modules.len() > 1);
    assert!(files.is_empty(), "move each type's methods into one file: {files:#?}");
}
