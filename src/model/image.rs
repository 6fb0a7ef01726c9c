//! A node's `instance_info`: which of its keys describe an image, and how to change one image for another.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::ready::is_http;
use crate::text::is_uuid;

/// What Ironic shows in place of a secret, a config drive or `image_url`.
const MASK: &str = "******";

/// Whichever of these comes first names what the node boots.
const SOURCES: [&str; 3] = ["image_source", "boot_iso", "kernel"];
pub const CHECKSUMS: [&str; 3] = ["image_checksum", "image_os_hash_algo", "image_os_hash_value"];
/// The keys that describe an image and do not begin with `image_`.
const OTHER_IMAGE_KEYS: [&str; 9] = [
    "boot_iso",
    "ironic_ramdisk_deploy",
    "kernel",
    "ks_template",
    "oci_image_manifest_url",
    "original_image_source",
    "ramdisk",
    "ramdisk_kernel_arguments",
    "stage2",
];

/// The keys that only Ironic writes, at each deploy.
const DERIVED: [&str; 7] = [
    "image_container_format",
    "image_properties",
    "image_request_authorization_secret",
    "image_tags",
    "image_url",
    "oci_image_manifest_url",
    "original_image_source",
];

/// The values to write to `instance_info`. `None` removes the key.
pub type Changes = BTreeMap<String, Option<Value>>;

/// A node's `instance_info`. Any client may write any JSON there, so the values are untyped. They
/// may be signed URLs, so `Debug` prints only the keys.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InstanceInfo(pub Map<String, Value>);

/// The addresses of a node's old and new image, without any login or signature.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ImageChange {
    pub from: Option<String>,
    pub to: String,
}

impl fmt::Display for ImageChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.from {
            Some(from) => write!(f, "{from} -> {}", self.to),
            None => f.write_str(&self.to),
        }
    }
}

impl fmt::Debug for InstanceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// The other keys, such as `root_gb`, `root_device` and `capabilities`, describe the machine.
pub fn describes_image(key: &str) -> bool {
    // `image_download_source` is a setting of the site, and stays the same for every image.
    key.starts_with("image_") && key != "image_download_source" || OTHER_IMAGE_KEYS.contains(&key)
}

impl InstanceInfo {
    /// The address or id of what the node boots.
    pub fn source(&self) -> Option<&str> {
        SOURCES.iter().find_map(|key| self.0.get(*key)?.as_str())
    }

    /// The text of `key`, unless Ironic hides it or a part of it.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.visible(key)?.as_str()
    }

    /// The addresses and ids of the files that a node is deployed from.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        ["image_source", "boot_iso", "kernel", "ramdisk"]
            .into_iter()
            .filter_map(|key| self.text(key))
    }

    /// The sum that the image is checked against, or the address of a file that has it.
    pub fn checksum(&self) -> Option<&str> {
        self.text("image_os_hash_value").or(self.text("image_checksum"))
    }

    /// Moves the checksum into the keys that every ramdisk reads correctly. The ramdisk of
    /// OpenStack 2023.1 assumes that `image_checksum` is an MD5, and fails only after it has
    /// written the disk. `sum` is the value read from a checksum file. If `pins` is set, it
    /// replaces the file's URL.
    pub fn for_any_ramdisk(mut self, sum: Option<&str>, pins: bool) -> Self {
        let Some(given) = self.checksum() else { return self };
        let value = Value::from(sum.filter(|_| pins).unwrap_or(given));
        match self.hash_algorithm(sum) {
            Some("md5") | None => drop(
                self.0.insert(
                    if self.0.contains_key("image_os_hash_value") {
                        "image_os_hash_value"
                    } else {
                        "image_checksum"
                    }
                    .into(),
                    value,
                ),
            ),
            Some(algorithm) => {
                let algorithm = algorithm.into();
                self.0.remove("image_checksum");
                self.0.extend([
                    ("image_os_hash_algo".into(), algorithm),
                    ("image_os_hash_value".into(), value),
                ]);
            }
        }
        self
    }

    /// The checksum's algorithm: `image_os_hash_algo` if that is set, or else a guess from the
    /// length of the sum or the name of the checksum file.
    pub fn hash_algorithm(&self, sum: Option<&str>) -> Option<&str> {
        let checksum = sum.or(self.checksum())?;
        let name = checksum.split('?').next()?.rsplit('/').next()?.to_lowercase();
        let fits = |(algorithm, digits): &(&str, usize)| {
            if is_http(checksum) { name.contains(algorithm) } else { checksum.len() == *digits }
        };
        let guess = [("md5", 32), ("sha256", 64), ("sha512", 128)].into_iter().find(fits);
        self.text("image_os_hash_algo").or(guess.map(|(algorithm, _)| algorithm))
    }

    /// The keys of Ironic's record that describe the image, without those that Ironic has derived.
    pub fn as_given(&self) -> Self {
        let mut given = self.0.clone();
        given.retain(|key, value| {
            describes_image(key) && !value.is_null() && !DERIVED.contains(&&**key)
        });
        let mut remove = |keys: &[&str]| given.retain(|key, _| !keys.contains(&&**key));
        // A ramdisk deploy puts a boot ISO, or a kernel, in the place of the image that was named.
        let named = self.text("original_image_source");
        if named.is_some() {
            remove(&["boot_iso", "kernel", "ramdisk"]);
        }
        // Glance and registries tell Ironic all about their images. Where Ironic has converted an
        // image, it has emptied the checksum, and stored the hash and format of its own raw copy.
        let is_described = self.text("image_source").is_some_and(|source| {
            is_uuid(source) || source.starts_with("glance://") || source.starts_with("oci://")
        });
        let is_converted = self.0.get("image_checksum").is_some_and(Value::is_null)
            && self.text("image_os_hash_value").is_some()
            && self.text("image_disk_format") == Some("raw");
        if is_described || is_converted {
            remove(&CHECKSUMS);
            remove(&["image_disk_format"]);
        }
        let usual_type = if self.text("kernel").is_some() { "partition" } else { "whole-disk" };
        if self.text("image_type") == Some(usual_type) {
            remove(&["image_type"]);
        }
        given.extend(named.map(|source| ("image_source".into(), source.into())));
        Self(given)
    }

    /// The first key whose value Ironic hides, wholly or in part.
    pub fn hidden_key(&self) -> Option<&str> {
        self.0.keys().map(String::as_str).find(|key| self.visible(key).is_none())
    }

    /// The value of `key`, unless Ironic hides it or a part of it.
    pub fn visible(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.to_string().contains(MASK))
    }

    /// Whether it has `value` for `key`. Ironic stores some numbers that it was given as text.
    pub fn shows(&self, key: &str, value: &Value) -> bool {
        let as_text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let shown = self
            .visible(key)
            .or_else(|| self.visible("image_os_hash_value").filter(|_| key == "image_checksum"));
        shown.is_some_and(|shown| as_text(shown) == as_text(value))
    }

    /// The changes that apply `wanted` to this record. A null in `wanted` removes the key. If
    /// `wanted` names an image, every key that describes the old image is removed, whoever wrote
    /// it.
    pub fn changes_to(&self, wanted: &Self) -> Changes {
        let has_checksum = CHECKSUMS.iter().any(|key| wanted.0.contains_key(*key));
        let is_stale = |key: &str| match key {
            // A registry's password still fits another image of the same registry.
            "image_pull_secret" if registry(wanted).is_some() => registry(self) != registry(wanted),
            _ if wanted.source().is_some() => describes_image(key),
            _ => has_checksum && CHECKSUMS.contains(&key),
        };
        let stale = self.0.keys().filter(|key| is_stale(key)).map(|key| (key.clone(), None));
        let given = wanted
            .0
            .iter()
            .map(|(key, value)| (key.clone(), (!value.is_null()).then(|| value.clone())));
        stale.chain(given).collect()
    }

    /// What takes back `changes`, which were made to this record. A value that Ironic hides cannot be
    /// put back; Ironic derives `image_url` again at each deploy.
    pub fn reversal(&self, changes: &Changes) -> Changes {
        let former = |key: &str| match self.visible(key) {
            None if key == "image_url" && self.0.contains_key(key) => {
                self.visible("image_source").cloned()
            }
            value => value.cloned(),
        };
        // Ironic saves the type of a new image before it validates it, and so before it refuses.
        let derived = changes.contains_key("image_source").then_some("image_type");
        let keys = changes.keys().map(String::as_str).chain(derived);
        keys.map(|key| (key.into(), former(key))).collect()
    }

    /// Whether [`Self::reversal`] loses a secret that a person wrote.
    pub fn loses_secret(&self, changes: &Changes) -> bool {
        let is_derived = |key: &str| DERIVED.contains(&key);
        changes
            .keys()
            .any(|key| self.0.contains_key(key) && self.visible(key).is_none() && !is_derived(key))
    }
}

fn registry(info: &InstanceInfo) -> Option<&str> {
    info.source()?.strip_prefix("oci://")?.split('/').next()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn info(value: Value) -> InstanceInfo {
        serde_json::from_value(value).unwrap()
    }

    fn apply(info: &InstanceInfo, changes: &Changes) -> Value {
        let mut fields = info.0.clone();
        for (key, value) in changes {
            match value {
                Some(value) => fields.insert(key.clone(), value.clone()),
                None => fields.remove(key),
            };
        }
        fields.into()
    }

    #[test]
    fn a_new_image_leaves_nothing_of_the_old_one_and_keeps_what_describes_the_machine() {
        let old = info(json!({
            "image_source": "oci://a/old", "image_type": "partition", "kernel": "k", "image_url": MASK,
            "image_request_authorization_secret": MASK, "image_pull_secret": MASK, "image_properties": {},
            "root_gb": 10, "image_download_source": "local", "configdrive": MASK,
        }));
        let after = |wanted| apply(&old, &old.changes_to(&info(wanted)));
        let machine = json!({"image_source": "http://new", "root_gb": 10, "image_download_source": "local", "configdrive": MASK});
        assert_eq!(after(json!({"image_source": "http://new"})), machine);
        assert_eq!(after(json!({"image_source": "oci://a/new"}))["image_pull_secret"], MASK);
        assert_eq!(after(json!({"image_source": "oci://b/new"}))["image_pull_secret"], Value::Null);
        assert_eq!(after(json!({"root_gb": 20}))["image_source"], "oci://a/old");
        assert!(old.loses_secret(&old.changes_to(&info(json!({"image_source": "oci://b/new"})))));
        assert!(!old.loses_secret(&old.changes_to(&info(json!({"image_source": "oci://a/new"})))));
    }

    #[test]
    fn no_harm_unasked_a_sha_sum_is_sent_in_the_keys_that_an_old_ramdisk_reads() {
        let (sha, md5) = ("a".repeat(64), "b".repeat(32));
        let sent = |checksum: &str, sum, pins| {
            json!(info(json!({"image_checksum": checksum})).for_any_ramdisk(sum, pins))
        };
        let hashed = |algorithm, value: &str| json!({"image_os_hash_algo": algorithm, "image_os_hash_value": value});
        assert_eq!(sent(&sha, None, false), hashed("sha256", &sha));
        assert_eq!(sent(&md5, None, false), json!({"image_checksum": md5}));
        assert_eq!(
            sent("http://a/SHA512SUMS", None, true),
            hashed("sha512", "http://a/SHA512SUMS")
        );
        assert_eq!(sent("http://a/sums", Some(&sha), false), hashed("sha256", "http://a/sums"));
        assert_eq!(sent("http://a/sums", Some(&sha), true), hashed("sha256", &sha));
        assert_eq!(sent("http://a/sums", None, true), json!({"image_checksum": "http://a/sums"}));
    }

    #[test]
    fn a_reversal_gives_the_record_as_it_was() {
        let old = json!({"image_source": "a", "image_os_hash_algo": "sha256", "image_os_hash_value": "1", "root_gb": 1});
        for wanted in [
            json!({"image_source": "b", "swap_mb": 2, "root_gb": 3}),
            json!({"image_checksum": "2"}),
        ] {
            let changes = info(old.clone()).changes_to(&info(wanted));
            let written = info(apply(&info(old.clone()), &changes));
            assert!(!written.0.contains_key("image_os_hash_value"));
            assert_eq!(apply(&written, &info(old.clone()).reversal(&changes)), old);
        }
        let changes = info(old.clone()).changes_to(&info(json!({"image_source": "b"})));
        assert_eq!(info(old).reversal(&changes)["image_type"], None);
    }

    #[test]
    fn nothing_that_ironic_has_derived_counts_as_given() {
        let glance = "0b6f2c1e-5d3a-4e7b-9c8d-1a2b3c4d5e6f";
        let hashed = |source: &str, checksum: Value| {
            json!({
                "image_source": source, "image_checksum": checksum, "image_disk_format": "raw", "image_os_hash_algo": "sha256",
                "image_os_hash_value": "2", "image_url": MASK, "image_type": "whole-disk", "root_gb": 9,
            })
        };
        let unconverted = json!({
            "image_source": "http://a", "image_checksum": "1", "image_disk_format": "raw",
            "image_os_hash_algo": "sha256", "image_os_hash_value": "2",
        });
        let partition = json!({"image_source": "a", "image_type": "partition"});
        for (record, given) in [
            (hashed("file:///a", Value::Null), json!({"image_source": "file:///a"})),
            (hashed(glance, "1".into()), json!({"image_source": glance})),
            (hashed("http://a", "1".into()), unconverted),
            (partition.clone(), partition),
            (json!({"original_image_source": "a", "boot_iso": "b"}), json!({"image_source": "a"})),
        ] {
            assert_eq!(json!(info(record).as_given()), given);
        }
    }

    #[test]
    fn a_change_of_the_machine_keeps_the_image_and_a_plain_image_drops_the_registrys_password() {
        let old = json!({"image_source": "a", "image_checksum": "1", "image_pull_secret": "s"});
        let after =
            |wanted| apply(&info(old.clone()), &info(old.clone()).changes_to(&info(wanted)));
        assert_eq!(after(json!({"root_gb": 2}))["image_checksum"], "1");
        assert_eq!(after(json!({"image_checksum": "2"}))["image_source"], "a");
        assert_eq!(after(json!({"image_source": "b"})), json!({"image_source": "b"}));
    }

    #[test]
    fn what_ironic_hides_is_never_written_back_as_its_mask() {
        let old = info(json!({
            "image_source": "a", "image_url": MASK, "image_pull_secret": MASK, "kernel": null,
            "configdrive": "http://drive",
        }));
        assert_eq!(old.as_given().hidden_key(), Some("image_pull_secret"));
        let changes = ["image_url", "image_pull_secret"].map(|key| (key.to_owned(), None)).into();
        assert_eq!(
            json!(old.reversal(&changes)),
            json!({"image_url": "a", "image_pull_secret": null})
        );
        assert_eq!(old.as_given().reversal(&changes)["image_url"], None);
    }

    #[test]
    fn secrets_stay_put_addresses_are_listed_for_the_preflight_and_left_out_of_debug_output() {
        let record = info(
            json!({"image_source": "https://a", "kernel": "http://k", "ramdisk": "file:///r"}),
        );
        assert_eq!(record.files().collect::<Vec<_>>(), ["https://a", "http://k", "file:///r"]);
        assert_eq!(format!("{record:?}"), r#"{"image_source", "kernel", "ramdisk"}"#);
        let change = ImageChange { from: Some("a".into()), to: "b".into() };
        assert_eq!(change.to_string(), "a -> b");
    }
}
