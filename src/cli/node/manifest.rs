//! Manifests, which give each node its own image and config drive. No error quotes their content.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

use super::input::{
    check_keys, check_size, checked_checksum, drive, invalid, name, parse_file, read,
};
use super::parse;
use crate::api::{Failure, Target};
use crate::limits::{INPUT_MEMORY_BYTES, INPUT_NODES};
use crate::model::order::Payload;
use crate::model::ready::is_http;
use crate::text::secret::Secret;
use crate::text::{self, footprint};

/// A mapping from each node to its `instance_info` and `config_drive`.
pub fn load(path: &Path) -> Result<Vec<Target>, Failure> {
    let document = parse_file(&read(path)?, path)?;
    let folder = path.parent().unwrap_or(Path::new(""));
    checked_manifest(document, &|value| drive(value, folder))
        .map_err(|why| invalid(&name(path), why))
}

type Drive = Secret<Value>;

/// `load` gives the config drive that an entry's `config_drive` stands for.
pub fn checked_manifest(
    document: Value,
    load: &dyn Fn(Value) -> Result<Drive, String>,
) -> Result<Vec<Target>, String> {
    let mut bytes = footprint::of_value(&document);
    let entries =
        match document {
            Value::Object(entries) => entries,
            Value::Null => Map::new(),
            _ => return Err(
                "write a mapping from each node's name to its `instance_info` and `config_drive`"
                    .into(),
            ),
        };
    if entries.len() > INPUT_NODES {
        return Err(format!("there are more than {INPUT_NODES} nodes; split it up"));
    }
    // A file that many nodes name is read once.
    let mut files = BTreeMap::<String, Drive>::new();
    let mut load_once = |value: Value| {
        let Value::String(path) = value else { return load(value) };
        if let Some(drive) = files.get(&path) {
            return Ok(drive.clone());
        }
        let drive = load(path.as_str().into())?;
        bytes += footprint::of_value(drive.expose());
        if bytes > INPUT_MEMORY_BYTES {
            return Err(parse::too_large(INPUT_MEMORY_BYTES));
        }
        files.insert(path, drive.clone());
        Ok(drive)
    };
    let mut seen = BTreeSet::new();
    let mut targets = Vec::new();
    for (node, entry) in entries {
        if !seen.insert(text::node_key(&node)) {
            return Err(format!("{node} has two entries; keep one of them"));
        }
        let own = manifest_entry(entry, &mut load_once).map_err(|why| format!("{node}: {why}"))?;
        targets.push(Target { node, payload: Some(own), ..Target::default() });
    }
    Ok(targets)
}

/// Removes from the manifest, and returns, the repeated large config drive that saves most by being
/// sent once. It becomes the default for nodes without a drive, so this returns `None` unless every
/// node has one.
pub fn take_common_drive(targets: &mut [Target]) -> Option<Drive> {
    const LARGE_BYTES: usize = 4096;
    let mut drives = Vec::new();
    for target in targets.iter() {
        drives.push(target.payload.as_ref()?.config_drive.clone()?);
    }
    let mut copies = BTreeMap::<String, (usize, &Drive)>::new();
    for drive in &drives {
        let json = drive.expose().to_string();
        // `{name}` and `{uuid}` are filled in only in a shared drive, so sharing would change this
        // one.
        if json.len() >= LARGE_BYTES && !json.contains("{name}") && !json.contains("{uuid}") {
            let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, json.as_bytes());
            let key = BASE64_STANDARD.encode(digest);
            copies.entry(key).and_modify(|(saved, _)| *saved += json.len()).or_insert((0, drive));
        }
    }
    let (_, common) =
        copies.into_values().filter(|(saved, _)| *saved > 0).max_by_key(|(saved, _)| *saved)?;
    for payload in targets.iter_mut().filter_map(|target| target.payload.as_mut()) {
        payload.config_drive.take_if(|drive| drive == common);
    }
    Some(common.clone())
}

/// Checks a manifest's image source, and its checksums as `--checksum` is checked.
fn checked_instance_info(mut info: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let text = |info: &Map<String, Value>, key: &str| {
        info.get(key)?.as_str().filter(|it| !it.is_empty()).map(String::from)
    };
    if !["image_source", "boot_iso", "kernel"].iter().any(|key| text(&info, key).is_some()) {
        return Err("`instance_info` needs an `image_source`".into());
    }
    let algorithm = text(&info, "image_os_hash_algo");
    for key in ["image_checksum", "image_os_hash_value"] {
        let Some(value) = info.get_mut(key) else { continue };
        let sum =
            value.as_str().ok_or(format!("`{key}` reads as a number; put it in quotes"))?.trim();
        let sum = match &algorithm {
            _ if key == "image_checksum" || is_http(sum) => checked_checksum(sum),
            Some(name) if matches!(name.as_str(), "md5" | "sha256" | "sha512") => {
                checked_checksum(&format!("{name}:{sum}"))
            }
            // Ironic takes any other algorithm that Python has.
            Some(_) if !sum.is_empty() && sum.chars().all(|digit| digit.is_ascii_hexdigit()) => {
                Ok(sum.to_lowercase())
            }
            Some(_) => Err("give the sum in hex".into()),
            None => Err("it needs `image_os_hash_algo` beside it".into()),
        };
        *value = sum.map_err(|why| format!("`{key}`: {why}"))?.into();
    }
    Ok(info)
}

fn manifest_entry(
    entry: Value,
    load: &mut dyn FnMut(Value) -> Result<Drive, String>,
) -> Result<Payload, String> {
    check_size(&entry)?;
    let Value::Object(mut entry) = entry else {
        return Err("give it `instance_info`, `config_drive` or both".into());
    };
    check_keys(&entry, &["instance_info", "config_drive"])?;
    let instance_info = match entry.remove("instance_info") {
        Some(Value::Object(info)) => Some(checked_instance_info(info)?),
        Some(_) => return Err("`instance_info` must be a mapping".into()),
        None => None,
    };
    let config_drive = entry
        .remove("config_drive")
        .map(load)
        .transpose()
        .map_err(|why| format!("config_drive: {why}"))?;
    Ok(Payload {
        instance_info: instance_info.map(Secret::new),
        config_drive,
        ..Payload::default()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn load(text: &str) -> Result<Vec<Target>, String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join("drive/openstack/latest")).unwrap();
        std::fs::write(folder.path().join("drive/openstack/latest/user_data"), "#!/bin/sh")
            .unwrap();
        std::fs::write(folder.path().join("m.yaml"), text).unwrap();
        super::load(&folder.path().join("m.yaml")).map_err(|failure| failure.to_string())
    }

    #[test]
    fn a_manifest_gives_each_node_its_own_payload() {
        let targets = load("\u{feff}a: &a\r\n  instance_info: {image_source: x, root_gb: 9}\r\nb:\r\n  <<: *a\r\n  config_drive: drive\r\n").unwrap();
        let info = json!({"image_source": "x", "root_gb": 9});
        let given: Vec<_> =
            targets.iter().map(|target| (target.node.as_str(), json!(target.payload))).collect();
        let payload = |drive| json!({"instance_info": info, "config_drive": drive, "rescue_password": null, "steps": null});
        assert_eq!(
            given,
            [("a", payload(Value::Null)), ("b", payload(json!({"user_data": "#!/bin/sh"})))]
        );
    }

    #[test]
    fn a_whole_fleet_may_share_one_anchor() {
        let others: String = (1..500).map(|n| format!("n{n}: {{<<: *a}}\n")).collect();
        let targets = load(&format!("n0: &a {{instance_info: {{image_source: x}}}}\n{others}"));
        assert_eq!(targets.unwrap().len(), 500);
    }

    #[test]
    fn secrets_stay_put_a_bad_manifest_is_named_and_not_quoted() {
        for (text, says) in [
            (
                "a: {instance_inf: {}}",
                "a: unknown key `instance_inf`; did you mean `instance_info`?",
            ),
            ("a: {instance_info: {image: hunter2}}", "needs an `image_source`"),
            ("a: {instance_info: {image_source: x, image_checksum: 123}}", "put it in quotes"),
            ("a: {config_drive: {meta_data: hunter2}}", "`meta_data` must be a mapping"),
            ("a: {}\na: {}", "m.yaml:2: a key is repeated"),
            ("a:\n  config_drive: {user_data: \"hunter2", "m.yaml:2: this is not YAML"),
            (
                "0b6f2c1e-5d3a-4e7b-9c8d-1a2b3c4d5e6f: {}\n0B6F2C1E-5D3A-4E7B-9C8D-1A2B3C4D5E6F: {}",
                "has two entries",
            ),
            ("- hunter2", "write a mapping"),
        ] {
            let error = load(text).unwrap_err();
            assert!(error.contains(says) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_large_drive_that_nodes_share_is_sent_once() {
        let large = "x".repeat(5000);
        let shared = format!("a: &a {{config_drive: {{user_data: {large}}}}}\nb: *a\n");
        let mut targets = load(&format!("{shared}c: {{config_drive: drive}}")).unwrap();
        let common = take_common_drive(&mut targets).unwrap();
        assert_eq!(*common.expose(), json!({"user_data": large}));
        let own: Vec<_> =
            targets.iter().map(|target| json!(target.payload)["config_drive"].clone()).collect();
        assert_eq!(own, [Value::Null, Value::Null, json!({"user_data": "#!/bin/sh"})]);
        // Here c would gain a drive.
        assert!(take_common_drive(&mut load(&format!("{shared}c: {{}}")).unwrap()).is_none());
    }
}
