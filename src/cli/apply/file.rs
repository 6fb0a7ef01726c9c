//! The file of `apply`. A group's keys are the flags of `node rebuild`, so the same parser checks both.

use std::path::Path;

use clap::{CommandFactory, Parser};
use serde_json::{Map, Value};

use crate::api::{Failure, Target};
use crate::cli::node::Images;
use crate::cli::node::input::{self, is_inline};
use crate::cli::node::options::Limits;
use crate::cli::node::select::Selector;
use crate::model::Verb;
use crate::model::call::fingerprint;
use crate::model::currency::Versions;
use crate::model::order::{Order, Payload, Procedure};

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Flags {
    #[arg(long)]
    nodes: Vec<String>,
    #[command(flatten)]
    selector: Selector,
    #[command(flatten)]
    images: Images,
    #[arg(long)]
    override_owner: bool,
    #[command(flatten)]
    limits: Limits,
}

pub struct Group {
    pub name: String,
    /// Names and globs.
    pub nodes: Vec<String>,
    pub selector: Selector,
    pub limits: Limits,
    pub order: Order,
    pub payload: Payload,
    pub manifest: Option<Vec<Target>>,
    /// A hash of the group's keys and of the contents of the files that they name.
    pub digest: u64,
}

pub fn read(path: &Path) -> Result<Vec<Group>, Failure> {
    let invalid = |why: String| Failure::Usage(format!("{}: {why}", input::name(path)));
    let groups =
        match input::parse_file(&input::read(path)?, path)? {
            Value::Object(groups) if !groups.is_empty() => groups,
            _ => return Err(invalid(
                "write a mapping from each group's name to its nodes, and its image or firmware"
                    .into(),
            )),
        };
    let folder = path.parent().unwrap_or(Path::new(""));
    groups
        .into_iter()
        .map(|(name, keys)| {
            group(&name, keys, folder).map_err(|why| invalid(format!("{name}: {why}")))
        })
        .collect()
}

fn group(name: &str, keys: Value, folder: &Path) -> Result<Group, String> {
    let Value::Object(written) = keys else {
        return Err("write a mapping with `nodes`, and `image` or `firmware`".into());
    };
    let mut keys = Map::new();
    for (key, value) in written {
        let flag = key.trim().trim_start_matches("--").to_lowercase().replace('_', "-");
        if keys.insert(flag, value).is_some() {
            return Err(format!("`{key}` is there twice; keep one of them"));
        }
    }
    let command = Flags::command();
    let flags =
        command.get_arguments().filter_map(|flag| flag.get_long()).filter(|flag| *flag != "name");
    input::check_keys(&keys, &Vec::from_iter(flags.chain(["state", "firmware"])))?;
    let mut words = vec![format!("--name={name}")];
    for (key, value) in keys.iter().filter(|(key, _)| *key != "firmware") {
        words.extend(arguments(key, value, folder)?);
    }
    let Flags { nodes, selector, images, override_owner, limits } = Flags::try_parse_from(&words)
        .map_err(|error| {
        let text = error.to_string();
        text.trim_start_matches("error: ")
            .split("\n\n")
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    })?;
    let (payload, manifest) = images.load().map_err(|failure| failure.to_string())?;
    let (firmware, runbook) = keys.get("firmware").map(firmware).transpose()?.unwrap_or_default();
    let names_image =
        |payload: &Payload| payload.instance_info().is_some_and(|info| info.source().is_some());
    if let Some(entry) =
        manifest.iter().flatten().find(|entry| !entry.payload.as_ref().is_some_and(names_image))
    {
        return Err(format!(
            "the manifest names no image for {}; add its image_source",
            entry.node
        ));
    }
    let verb = match names_image(&payload) || manifest.is_some() {
        true => Verb::Rebuild,
        false if !firmware.is_empty() && payload.is_empty() => Verb::Service,
        false => return Err(
            "it names nothing that its nodes should have; add `image`, `manifest` or `firmware`"
                .into(),
        ),
    };
    if nodes.is_empty() && !selector.is_set() && manifest.is_none() {
        return Err("it selects no node; add `nodes`, or `where`".into());
    }
    let order = Order {
        runbook,
        override_owner,
        procedure: Some(Procedure::Update { firmware }),
        ..Order::plain(verb)
    };
    let digest = fingerprint(&(&keys, &payload, &manifest));
    Ok(Group { name: name.into(), nodes, selector, limits, order, payload, manifest, digest })
}

/// Turns one key into command-line arguments. A path is resolved against `folder`, the file's
/// directory.
fn arguments(key: &str, value: &Value, folder: &Path) -> Result<Vec<String>, String> {
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("`{key}` is empty, or nested too deeply; give it a plain value")),
    };
    let texts = |value: &Value| match value {
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(text).collect::<Result<Vec<_>, _>>()
        }
        _ => Ok(vec![text(value)?]),
    };
    let values = match (key, value) {
        ("override-owner" | "pause-after-canary", Value::Bool(is_set)) => {
            return Ok(Vec::from_iter(is_set.then(|| format!("--{key}"))));
        }
        ("config-drive", Value::Object(_)) => vec![value.to_string()],
        ("config-drive" | "manifest", Value::String(path)) if !is_inline(path) => {
            vec![folder.join(path).display().to_string()]
        }
        ("where" | "per", Value::Object(pairs)) if !pairs.is_empty() => {
            let pair =
                |(field, wanted)| Ok::<_, String>(format!("{field}={}", texts(wanted)?.join(",")));
            pairs.iter().map(pair).collect::<Result<_, _>>()?
        }
        _ => texts(value)?,
    };
    Ok(values.into_iter().map(|value| format!("--{key}={value}")).collect())
}

/// The versions, and the runbook that installs them.
fn firmware(value: &Value) -> Result<(Versions, Option<String>), String> {
    let form = "write `firmware` like {bios: \"2.19.1\", runbook: CUSTOM_BIOS_2_19}";
    let entry = |(key, value): (&String, &Value)| match value.as_str() {
        Some(text) if !text.trim().is_empty() => Ok((key.to_lowercase(), text.trim().to_owned())),
        // As a number, 2.10 would be 2.1.
        _ => Err(format!("firmware: put the value of `{key}` in quotes")),
    };
    let mut versions: Versions =
        value.as_object().ok_or(form)?.iter().map(entry).collect::<Result<_, _>>()?;
    let runbook = versions.remove("runbook").filter(|_| !versions.is_empty()).ok_or(form)?;
    Ok((versions, Some(runbook)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_group_is_read_kindly_and_a_slip_is_named() {
        let read = |more: Value| {
            let mut keys = json!({"nodes": "r4-*", "image": "file:///v2"});
            keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            group("workers", keys, Path::new(""))
        };
        let kind =
            read(json!({"Max_Failures": 2, "per": {"extra.rack": 1}, "pause-after-canary": true}))
                .unwrap();
        assert_eq!(
            (kind.limits.max_failures, kind.limits.rollout().unwrap().per),
            (Some(2), vec![("extra.rack".into(), 1)])
        );
        for (slip, words) in [
            (json!({"windw": "09:00-10:00"}), "did you mean `window`"),
            (json!({"window": "9-5"}), "24-hour clock"),
            (json!({"nodes": []}), "`nodes` is empty"),
            (json!({"where": {}}), "`where` is empty"),
            (json!({"firmware": {"bios": 2.1, "runbook": "R"}}), "in quotes"),
            (json!({"firmware": {"bios": "2.1"}}), "runbook"),
            (json!({"image": "http://a/v2"}), "checksum"),
        ] {
            let error = read(slip).err().unwrap();
            assert!(error.contains(words), "{error}");
        }
    }
}
