//! Whether a node already has all that a request gives.
//!
//! Ironic hides config drives and passwords, and rewrites an image's address and checksum. So the agent
//! keeps a salted digest of each thing that it has sent with success, for as long as nobody else moves
//! the node.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::currency::Currency;
use crate::model::image::CHECKSUMS;
use crate::model::image::{InstanceInfo, describes_image};
use crate::model::order::{Order, Payload};
use crate::model::ready::is_http;
use crate::model::{Node, Verb};
use crate::text::redact::without_secrets;
use crate::time::Time;

const CONFIG_DRIVE: &str = "config drive";
const RESCUE_PASSWORD: &str = "rescue password";
const DEPLOY_STEPS: &str = "deploy steps";

/// What a node is known to have been given, by the key in `instance_info` or the name of the argument.
/// `None` marks a key whose value in Ironic's record was never deployed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digests(BTreeMap<String, Option<String>>);

/// The stored digests of one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// The digests are valid only while the node's `provision_updated_at` has this value.
    pub moved_at: Option<Time>,
    pub digests: Digests,
}

impl Evidence {
    pub fn for_node(self, node: &Node) -> Digests {
        if self.moved_at == node.provision_updated_at { self.digests } else { Digests::default() }
    }
}

/// The arguments of one request.
pub struct Given<'a> {
    pub order: &'a Order,
    pub payload: &'a Payload,
    pub salt: &'a str,
}

/// What is known of the images beside the digests and Ironic's record.
#[derive(Default)]
pub struct Lookups<'a> {
    /// What the checksum file that is given says now.
    pub wanted_sum: Option<&'a str>,
    /// The server answered the request for the checksum file with an error.
    pub is_sum_refused: bool,
    /// Whether the address that is given redirects, so that Ironic's record would have another.
    pub redirects: Option<bool>,
    /// The sum of the image that the agent last sent.
    pub sent_sum: Option<&'a str>,
    /// The image that the agent last saw deployed.
    pub seen_image: Option<&'a str>,
}

impl Given<'_> {
    fn parts(&self) -> Vec<(String, Value)> {
        let Self { order, payload, .. } = self;
        let mut parts: Vec<_> = payload.instance_info().unwrap_or_default().0.into_iter().collect();
        parts.retain(|(_, value)| !value.is_null());
        parts
            .extend(payload.config_drive.as_ref().map(|drive| (CONFIG_DRIVE.into(), json!(drive))));
        parts.extend(
            payload
                .rescue_password
                .as_ref()
                .map(|password| (RESCUE_PASSWORD.into(), json!(password))),
        );
        if matches!(order.verb, Verb::Deploy | Verb::Rebuild) {
            let steps = payload.steps.as_ref().or(order.steps.as_ref());
            parts.extend(steps.map(|steps| (DEPLOY_STEPS.into(), json!(steps))));
        }
        parts
    }

    fn digest(&self, value: &Value) -> String {
        BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, format!("{}{value}", self.salt).as_bytes()))
    }

    /// Whether an active node has all that is given. `shown` is its record in Ironic.
    pub fn compare(
        &self,
        known: &Digests,
        shown: &InstanceInfo,
        lookups: &Lookups<'_>,
    ) -> Currency {
        let (wanted, as_given) =
            (self.payload.instance_info().unwrap_or_default(), shown.as_given());
        let literal = |sum: &&str| !is_http(sum);
        let recorded_sum =
            as_given.checksum().filter(literal).filter(|_| !known.0.contains_key("image_source"));
        // Sums of two algorithms say nothing about each other.
        let sums = lookups
            .wanted_sum
            .or(wanted.checksum().filter(literal))
            .zip(lookups.sent_sum.or(recorded_sum));
        let has_same_sum =
            sums.filter(|(a, b)| a.len() == b.len()).map(|(a, b)| a.eq_ignore_ascii_case(b));
        // The checksum file may have changed, and cannot be read now.
        let has_lost_sum = lookups.is_sum_refused || lookups.sent_sum.is_some() && sums.is_none();
        let has = |name: &str, value: &Value| -> Option<bool> {
            let (is_source, is_sum) = (name == "image_source", CHECKSUMS.contains(&name));
            let was_seen_otherwise = lookups
                .seen_image
                .is_some_and(|seen| Some(seen) != value.as_str().map(without_secrets).as_deref());
            match known.0.get(name) {
                Some(None) => Some(false),
                _ if is_sum && has_same_sum.is_some() => has_same_sum,
                _ if is_sum && has_lost_sum => None,
                Some(Some(sent)) => Some(*sent == self.digest(value)),
                None if is_source
                    && lookups.redirects == Some(true)
                    && !shown.shows(name, value) =>
                {
                    has_same_sum
                }
                None if is_source && was_seen_otherwise => Some(false),
                // The recorded image has the same sum under another URL. The given URL may redirect
                // to that one, and that could not be checked, so the answer is unknown.
                None if is_source
                    && lookups.redirects.is_none()
                    && has_same_sum == Some(true)
                    && !as_given.shows(name, value) =>
                {
                    None
                }
                None if shown.shows(name, value) || as_given.shows(name, value) => Some(true),
                None if is_sum || [CONFIG_DRIVE, RESCUE_PASSWORD, DEPLOY_STEPS].contains(&name) => {
                    None
                }
                // Ironic hides some values, and rewrites others that describe an image.
                None if describes_image(name) => as_given.visible(name).map(|_| false),
                None => {
                    (!shown.0.contains_key(name) || shown.visible(name).is_some()).then_some(false)
                }
            }
        };
        let mut parts = self.parts();
        parts.sort_by_key(|(name, _)| name != "image_source");
        let first = |answer| {
            let (name, _) = parts.iter().find(|(name, value)| has(name, value) == answer)?;
            Some(if name == "image_source" { "image" } else { name.as_str() })
        };
        match (first(Some(false)), first(None)) {
            (Some(what), _) => Currency::Behind(format!("it has another {what}")),
            (None, Some(what)) => {
                Currency::Unknown(format!("nothing shows that it has this {what}"))
            }
            _ if known.0.contains_key("image_source") => {
                Currency::Current("the agent has deployed this image".into())
            }
            _ => Currency::Current("Ironic's record has this image".into()),
        }
    }

    /// The first thing given that the node is not proved to have.
    pub fn unproven(&self, known: &Digests, shown: &InstanceInfo) -> Option<String> {
        match self.compare(known, shown, &Lookups::default()) {
            Currency::Current(_) => None,
            other => Some(other.reason().into()),
        }
    }

    /// What is known of the node once the request has succeeded.
    pub fn after_success(&self, mut known: Digests) -> Digests {
        if matches!(self.order.verb, Verb::Deploy | Verb::Rebuild) {
            // A deploy or rebuild uses whatever `instance_info` holds at that moment, so earlier
            // digests are void. Only the config drive carries over.
            known.0.retain(|name, _| name == CONFIG_DRIVE);
        }
        known.0.extend(
            self.parts().into_iter().map(|(name, value)| (name, Some(self.digest(&value)))),
        );
        known
    }
}

impl Digests {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What is known if the record has been written, and the verb has not run.
    pub fn into_undeployed(self) -> Self {
        Self(self.0.into_keys().map(|name| (name, None)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::secret::Secret;

    fn payload(image: &str, drive: Option<&str>) -> Payload {
        let info = serde_json::from_value(json!({"image_source": image, "root_gb": 10})).unwrap();
        let config_drive = drive.map(|drive| Secret::new(drive.into()));
        Payload { instance_info: Some(info), config_drive, ..Payload::default() }
    }

    #[test]
    fn no_harm_unasked_only_a_node_that_is_known_to_differ_is_behind() {
        let (old, new) = ("a".repeat(64), "b".repeat(64));
        let info = serde_json::from_value(
            json!({"image_source": "http://i/os", "image_checksum": "http://i/SUMS"}),
        )
        .unwrap();
        let payload = &Payload { instance_info: Some(info), ..Payload::default() };
        let given = Given { order: &Order::plain(Verb::Rebuild), payload, salt: "s" };
        let plain =
            || Lookups { wanted_sum: Some(&new), redirects: Some(false), ..Lookups::default() };
        let record = |source, sum| json!({"image_source": source, "image_os_hash_value": sum});
        let converted = json!({"image_source": "http://i/os", "image_checksum": null, "image_os_hash_value": old, "image_disk_format": "raw"});
        for (shown, lookups, expected) in [
            (record("http://i/os", &new), plain(), "Current"),
            (record("http://i/os", &old), plain(), "Behind"),
            (record("http://mirror/os", &new), plain(), "Behind"),
            (
                record("http://mirror/os", &new),
                Lookups { redirects: Some(true), ..plain() },
                "Current",
            ),
            (
                record("http://i/os", &new),
                Lookups { seen_image: Some("http://i/old"), ..plain() },
                "Behind",
            ),
            (record("http://******@i/os", &new), plain(), "Unknown"),
            (converted, plain(), "Unknown"),
            (record("http://mirror/os", &new), Lookups { redirects: None, ..plain() }, "Unknown"),
        ] {
            let found = given.compare(
                &Digests::default(),
                &serde_json::from_value(shown.clone()).unwrap(),
                &lookups,
            );
            assert!(format!("{found:?}").starts_with(expected), "{shown}: {found:?}");
        }
    }

    #[test]
    fn good_news_is_true_already_needs_evidence_for_each_thing_given() {
        let order = &Order::plain(Verb::Deploy);
        let shown = json!({"image_source": "mirror", "root_gb": "10", "configdrive": "******"});
        let shown: InstanceInfo = serde_json::from_value(shown).unwrap();
        let unproven = |payload: Payload, known: &Digests| {
            Given { order, payload: &payload, salt: "s" }.unproven(known, &shown)
        };
        let nothing = &Digests::default();
        assert_eq!(unproven(payload("mirror", None), nothing), None);
        assert_eq!(unproven(payload("origin", None), nothing).unwrap(), "it has another image");
        assert_eq!(
            unproven(payload("mirror", Some("a")), nothing).unwrap(),
            "nothing shows that it has this config drive"
        );

        let sent = Given { order, payload: &payload("origin", Some("a")), salt: "s" }
            .after_success(Digests::default());
        assert_eq!(unproven(payload("origin", Some("a")), &sent), None);
        assert_eq!(
            unproven(payload("origin", Some("b")), &sent).unwrap(),
            "it has another config drive"
        );
        let written = sent.clone().into_undeployed();
        assert_eq!(unproven(payload("mirror", None), &written).unwrap(), "it has another image");

        // A rebuild with no arguments keeps the config drive, and deploys whatever the record names.
        let rebuilt = Given { order, payload: &Payload::default(), salt: "s" }.after_success(sent);
        assert_eq!(unproven(payload("mirror", Some("a")), &rebuilt), None);
        assert!(unproven(payload("origin", None), &rebuilt).is_some());
    }

    #[test]
    fn good_news_is_true_a_sum_that_cannot_be_read_and_a_hidden_value_prove_nothing() {
        let (order, sums) = (Order::plain(Verb::Rebuild), "http://images/SHA256SUMS");
        let compare = |wanted: Value, shown: Value, lookups: Lookups<'_>| {
            let payload = Payload {
                instance_info: serde_json::from_value(wanted).unwrap(),
                ..Payload::default()
            };
            let given = Given { order: &order, payload: &payload, salt: "" };
            given
                .compare(&Digests::default(), &serde_json::from_value(shown).unwrap(), &lookups)
                .reason()
                .to_owned()
        };
        let image = || json!({"image_source": "v1", "image_checksum": sums});
        assert_eq!(compare(image(), image(), Lookups::default()), "Ironic's record has this image");
        for lookups in [
            Lookups { is_sum_refused: true, ..Lookups::default() },
            Lookups { sent_sum: Some("ab"), ..Lookups::default() },
        ] {
            assert_eq!(
                compare(image(), image(), lookups),
                "nothing shows that it has this image_checksum"
            );
        }
        for (key, shown, expected) in [
            ("root_gb", json!({}), "it has another root_gb"),
            ("root_gb", json!({"root_gb": "8"}), "it has another root_gb"),
            (
                "root_password",
                json!({"root_password": "******"}),
                "nothing shows that it has this root_password",
            ),
            ("image_disk_format", json!({}), "nothing shows that it has this image_disk_format"),
        ] {
            assert_eq!(compare(json!({key: "9"}), shown, Lookups::default()), expected);
        }
    }
}
