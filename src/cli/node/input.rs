//! Steps, config drives and images, read and checked before anything is submitted. No error
//! quotes their content.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

use super::parse;
use crate::api::Failure;
use crate::limits::{INPUT_DEPTH, PAYLOAD_MEMORY_BYTES};
use crate::model::Verb;
use crate::model::ready::is_http;
use crate::text::secret::Secret;
use crate::text::{self, footprint};

const DRIVE_PARTS: [&str; 4] = ["meta_data", "network_data", "user_data", "vendor_data"];

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

pub fn read(path: &Path) -> Result<String, Failure> {
    static HAS_READ_STDIN: AtomicBool = AtomicBool::new(false);
    if path == Path::new("-") && HAS_READ_STDIN.swap(true, Ordering::Relaxed) {
        return Err(invalid(
            &name(path),
            "it can be read only once; put one of the inputs in a file",
        ));
    }
    let text =
        if path == Path::new("-") { text::read_from(std::io::stdin()) } else { text::read(path) };
    text.map_err(|error| invalid(&name(path), error))
}

pub(super) fn invalid(source: &str, problem: impl std::fmt::Display) -> Failure {
    Failure::Usage(format!("{source}: {problem}"))
}

pub fn parse_file(text: &str, path: &Path) -> Result<Value, Failure> {
    parse::document(text, path, &name(path))
}

/// Checks one node's payload. The agent keeps several copies of it, so its limit is below a file's.
pub(super) fn check_size(value: &Value) -> Result<(), String> {
    if footprint::of_value(value) > PAYLOAD_MEMORY_BYTES {
        Err(parse::too_large(PAYLOAD_MEMORY_BYTES))
    } else if footprint::depth(value) > INPUT_DEPTH {
        Err(format!("this is nested more than {INPUT_DEPTH} levels deep"))
    } else {
        Ok(())
    }
}

pub fn check_keys(fields: &Map<String, Value>, known: &[&str]) -> Result<(), String> {
    let Some(key) = fields.keys().find(|key| !known.contains(&key.as_str())) else { return Ok(()) };
    Err(match text::suggest(key, known.iter().copied()) {
        Some(meant) => format!("unknown key `{key}`; did you mean `{meant}`?"),
        None => format!("there is an unknown key; use only {}", known.join(", ")),
    })
}

/// `argument` is JSON, a file, or `-`.
pub fn steps(argument: &str, verb: Verb) -> Result<Secret<Vec<Value>>, Failure> {
    let is_inline = argument.trim_start().starts_with(['[', '{']);
    let path = Path::new(argument);
    let source = if is_inline { "the steps".into() } else { name(path) };
    let value =
        if is_inline { parse::json(argument, &source)? } else { parse_file(&read(path)?, path)? };
    checked_steps(value, verb, &source)
}

pub fn checked_steps(
    value: Value,
    verb: Verb,
    source: &str,
) -> Result<Secret<Vec<Value>>, Failure> {
    check_size(&value).map_err(|why| invalid(source, why))?;
    let Value::Array(steps) = value else {
        return Err(invalid(source, "write a list of steps"));
    };
    let is_deploy = matches!(verb, Verb::Deploy | Verb::Rebuild);
    for (number, step) in (1..).zip(&steps) {
        if !step["interface"].is_string() || !step["step"].is_string() {
            return Err(invalid(source, format!("step {number} needs `interface` and `step`")));
        } else if is_deploy && (step["priority"].is_null() || !step["args"].is_object()) {
            return Err(invalid(source, format!("step {number} needs `priority` and `args`")));
        }
    }
    if steps.is_empty() {
        Err(invalid(source, "the list is empty; give at least one step"))
    } else {
        Ok(Secret::new(steps))
    }
}

pub fn config_drive(argument: &str) -> Result<Secret<Value>, Failure> {
    let source = "--config-drive";
    let value = if argument.trim_start().starts_with('{') {
        parse::json(argument, source)?
    } else {
        argument.into()
    };
    drive(value, Path::new("")).map_err(|why| invalid(source, why))
}

/// Whether an argument is a config drive or its URL, and not the path of a file.
pub fn is_inline(argument: &str) -> bool {
    argument.trim_start().starts_with('{') || is_http(argument) || is_image(argument)
}

/// A config drive as Ironic takes it: its parts, a URL, or a gzipped image in base64. Any other
/// text is a path, from `folder`.
pub(super) fn drive(value: Value, folder: &Path) -> Result<Secret<Value>, String> {
    let value = match value {
        Value::String(url) if is_http(&url) => {
            return Ok(Secret::new(url.into()));
        }
        Value::String(image) if is_image(&image) => return Ok(Secret::new(image.into())),
        Value::String(path) if path != "-" && !folder.join(&path).exists() => {
            return Err("there is no such file or folder; give a path, a URL, JSON or a gzipped image in base64".into());
        }
        Value::String(path) if folder.join(&path).is_dir() => drive_folder(&folder.join(path))?,
        Value::String(path) => {
            let path = if path == "-" { path.into() } else { folder.join(path) };
            let text = read(&path).map_err(|why| {
                format!(
                    "{why}{}",
                    if path.is_file() { "; an image must go through `gzip | base64`" } else { "" }
                )
            })?;
            if is_image(&text) {
                return Ok(Secret::new(text.trim().replace('\r', "").into()));
            }
            parse_file(&text, &path).map_err(|why| why.to_string())?
        }
        other => other,
    };
    checked_drive(value)
}

pub fn checked_drive(value: Value) -> Result<Secret<Value>, String> {
    check_size(&value)?;
    let parts = value.as_object().ok_or(format!("give its parts: {}", DRIVE_PARTS.join(", ")))?;
    check_keys(parts, &DRIVE_PARTS)?;
    match parts.iter().find(|(part, value)| *part != "user_data" && !value.is_object()) {
        Some((part, _)) => Err(format!("`{part}` must be a mapping")),
        None => Ok(Secret::new(value)),
    }
}

fn is_image(text: &str) -> bool {
    let packed: String = text.split_whitespace().collect();
    packed.starts_with("H4sI") && BASE64_STANDARD.decode(packed).is_ok()
}

/// Ironic builds the image, and can only build it from these files.
fn drive_folder(folder: &Path) -> Result<Value, String> {
    let mut parts = Map::new();
    let mut folders = vec![folder.to_owned()];
    while let Some(current) = folders.pop() {
        let unreadable = |error| format!("{}: {error}", current.display());
        for entry in current.read_dir().map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            let relative = path.strip_prefix(folder).ok().and_then(Path::to_str);
            let part = match relative.unwrap_or_default() {
                "openstack" | "openstack/latest" => {
                    folders.push(path);
                    continue;
                }
                "openstack/latest/meta_data.json" => "meta_data",
                "openstack/latest/network_data.json" => "network_data",
                "openstack/latest/user_data" => "user_data",
                "openstack/latest/vendor_data2.json" => "vendor_data",
                _ => {
                    return Err(format!(
                        "{} would be left out; build the image yourself, and pass it through `gzip | base64`",
                        path.display()
                    ));
                }
            };
            let text = read(&path).map_err(|why| why.to_string())?;
            parts.insert(
                part.into(),
                if part == "user_data" {
                    text.into()
                } else {
                    let value = parse_file(&text, &path).map_err(|why| why.to_string())?;
                    check_size(&value)?;
                    value
                },
            );
        }
    }
    if parts.is_empty() {
        Err(format!(
            "{} has no files in openstack/latest; put meta_data.json or user_data there",
            folder.display()
        ))
    } else {
        Ok(parts.into())
    }
}

pub fn rescue_password(password: &str) -> Result<Secret, Failure> {
    let problem = if password.trim().is_empty() {
        "is empty; give --rescue-password or POINTSMAN_RESCUE_PASSWORD"
    } else if password.contains(['\r', '\n']) {
        "has a line end in it, which nobody could type; remove it"
    } else {
        return Ok(Secret::new(password.into()));
    };
    Err(Failure::Usage(format!("the rescue password {problem}")))
}

/// The formats that Ironic and its ramdisk know.
pub fn image_format(text: &str) -> Result<String, String> {
    const FORMATS: [&str; 8] = ["raw", "qcow2", "gpt", "iso", "vdi", "vhd", "vhdx", "vmdk"];
    let format = text.trim().to_lowercase();
    if FORMATS.contains(&format.as_str()) {
        Ok(format)
    } else {
        Err(format!("the formats are {}", FORMATS.join(", ")))
    }
}

/// The `instance_info` for `--image`, `--checksum` and `--image-format`.
pub fn image(
    source: &str,
    checksum: Option<&str>,
    format: Option<&str>,
) -> Result<Secret<Map<String, Value>>, Failure> {
    if source.is_empty() || source.contains(char::is_whitespace) {
        return Err(invalid("--image", "give a URL or an image's id, with no spaces"));
    }
    let mut fields = Map::from_iter([("image_source".into(), source.into())]);
    fields.extend(format.map(|format| ("image_disk_format".into(), format.into())));
    if let Some(checksum) = checksum {
        let checksum =
            checked_checksum(checksum.trim()).map_err(|why| invalid("--checksum", why))?;
        fields.insert("image_checksum".into(), checksum.into());
    } else if is_http(source) {
        return Err(invalid(
            "--image",
            "Ironic needs the checksum of an HTTP image; add --checksum",
        ));
    }
    Ok(Secret::new(fields))
}

/// A URL, or the digits alone of a sum that may be written as `sha256:HEX`. Ironic tells the
/// algorithm by their number, and finds a wrong sum only once the node is out of service.
pub(super) fn checked_checksum(checksum: &str) -> Result<String, String> {
    if is_http(checksum) {
        return Ok(checksum.into());
    }
    let checksum = checksum.to_lowercase();
    let (named, digits) = checksum.rsplit_once(':').unwrap_or(("", &checksum));
    let is_hex = digits.chars().all(|digit| digit.is_ascii_hexdigit());
    let algorithm = match digits.len() {
        32 if is_hex => "md5",
        64 if is_hex => "sha256",
        128 if is_hex => "sha512",
        _ => {
            return Err(
                "give a SHA-256, SHA-512 or MD5 in hex, or the URL of a file that has it".into()
            );
        }
    };
    if !named.is_empty() && !named.replace('-', "").ends_with(algorithm) {
        return Err(format!(
            "Ironic takes {} digits for {algorithm}, which is not the algorithm named before them; give a whole SHA-256, SHA-512 or MD5",
            digits.len()
        ));
    }
    Ok(digits.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_not_sent_as_another_algorithm() {
        let digits = "ab".repeat(32);
        for named in ["", "sha256:", "SHA-256:"] {
            assert_eq!(checked_checksum(&format!("{named}{digits}")), Ok(digits.clone()));
        }
        for named in ["sha512:", "sha3-256:", "blake2s:"] {
            let error = checked_checksum(&format!("{named}{digits}")).unwrap_err();
            assert!(error.contains("64 digits for sha256"), "{error}");
        }
    }

    #[test]
    fn steps_are_checked_for_their_verb() {
        let step = r#"[{"interface": "deploy", "step": "erase_devices"}]"#;
        assert_eq!(steps(step, Verb::Clean).unwrap().expose().len(), 1);
        assert!(
            steps(step, Verb::Deploy).unwrap_err().to_string().contains("step 1 needs `priority`")
        );
        assert!(steps("[]", Verb::Clean).is_err());
    }
}
