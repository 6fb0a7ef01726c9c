//! The image that the agent last wrote to a node, and the way back to the last one that worked.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::limits::SECRET_URL_AGE;
use crate::model::image::{InstanceInfo, describes_image};
use crate::model::ready::is_http;
use crate::model::{Node, Snapshot, State};
use crate::text::redact::without_secrets;
use crate::time::Time;

/// An image, with the `instance_info` keys as the operator gave them, before Ironic rewrote any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Image {
    /// A key with null has to be absent.
    pub info: InstanceInfo,
    /// Its sum when it was sent, where `info` has only the address of a checksum file.
    pub sum: Option<String>,
}

/// One change of a node's image.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Replacement {
    pub batch: u64,
    pub at: Time,
    /// The new image. `None` once [`Self::forget_old_secrets`] has dropped it.
    pub image: Option<Image>,
    /// The last image that worked before this one, or why there is no way back.
    pub former: Result<Image, String>,
    /// Whether the new image has passed all the checks that were asked for.
    pub has_worked: bool,
    /// The node as our last job left it.
    pub left: Snapshot,
}

impl Image {
    /// The sum, if it is known without reading a file.
    pub fn known_sum(&self) -> Option<&str> {
        self.sum.as_deref().or(self.info.checksum().filter(|sum| !is_http(sum)))
    }

    fn has_secret(&self) -> bool {
        let is_secret = |text: &str| without_secrets(text) != text;
        self.info.0.contains_key("image_pull_secret")
            || self.info.0.values().filter_map(Value::as_str).any(is_secret)
    }
}

impl Replacement {
    /// `node` is about to get `image`. `earlier` is our last change that still describes the node.
    pub fn new(batch: u64, earlier: Option<Self>, node: &Node, image: Image, now: Time) -> Self {
        let record = node.instance_info.as_deref().cloned().unwrap_or_default();
        let mut former = match earlier {
            Some(earlier) if !earlier.has_worked => earlier.former,
            Some(Self { image: Some(image), .. }) => Ok(image),
            _ => from_record(&record, &node.provision_state),
        };
        if let Ok(Image { info, .. }) = &mut former {
            // Writing the former image removes the keys of this one. Other keys are put back by name.
            for key in image.info.0.keys().filter(|key| !describes_image(key)) {
                let value = record.visible(key).cloned().unwrap_or_default();
                info.0.entry(key).or_insert(value);
            }
        }
        let image = Some(image);
        Self { batch, at: now, image, former, has_worked: false, left: node.into() }
    }

    /// Whether nobody else has given the node another system since. A failed attempt gives it none.
    pub fn describes(&self, node: &Node) -> bool {
        !self.left.has_moved(node) || node.provision_state.is_failed()
    }

    /// What an undo writes, or why it is known not to bring back the former contents.
    pub fn way_back(&self) -> Result<Image, String> {
        let former = self.former.clone()?;
        let Some(image) = &self.image else { return Ok(former) };
        let is_same_address = image.info.source() == former.info.source();
        let has_same_sum = image.known_sum() == former.known_sum();
        if is_same_address && !has_same_sum && image.known_sum().is_some() {
            return Err(
                "the new image has the address of the former one, so the former contents are not known to be there"
                    .into(),
            );
        }
        Ok(former)
    }

    /// Forgets the addresses that have a password or a signature, once they are old. Returns
    /// whether there were any.
    pub fn forget_old_secrets(&mut self, now: Time) -> bool {
        if now - self.at < SECRET_URL_AGE {
            return false;
        }
        let has_secret = self.former.as_ref().is_ok_and(Image::has_secret);
        if has_secret {
            self.former = Err(
                "the former image's address had a password or a signature, which is not kept for this long"
                    .into(),
            );
        }
        self.image.take_if(|image| image.has_secret()).is_some() || has_secret
    }
}

/// The image of a node that the agent has not deployed.
fn from_record(record: &InstanceInfo, state: &State) -> Result<Image, String> {
    let info = record.as_given();
    let Some(source) = info.source() else {
        return Err("its record named no image before".into());
    };
    if *state != State::Active {
        return Err(format!("it was {state} before, so no image is known to have worked on it"));
    }
    if let Some(key) = info.hidden_key() {
        return Err(format!("Ironic hid a secret in its former {key}"));
    }
    if info.text("image_source").is_some_and(is_http) && info.checksum().is_none() {
        return Err(format!(
            "Ironic kept no checksum of {}, and needs one",
            without_secrets(source)
        ));
    }
    Ok(Image { info, sum: None })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn image(info: Value) -> Image {
        Image { info: serde_json::from_value(info).unwrap(), sum: None }
    }

    fn replace(earlier: Option<Replacement>, record: Value, new: Value) -> Replacement {
        let instance_info = Some(Box::new(image(record).info));
        let node = Node { provision_state: State::Active, instance_info, ..Node::default() };
        Replacement::new(1, earlier, &node, image(new), Time::default())
    }

    #[test]
    fn an_undo_returns_to_the_last_image_that_worked_and_removes_what_was_added() {
        let a = json!({"image_source": "a", "root_gb": 9, "display_name": "db"});
        let b = json!({"image_source": "b", "root_gb": 20, "kernel_append_params": "quiet"});
        let c = json!({"image_source": "c", "root_gb": 30, "capabilities": {}});
        let to_b = replace(None, a, b.clone());
        let back =
            |earlier| json!(replace(Some(earlier), b.clone(), c.clone()).way_back().unwrap().info);
        assert_eq!(
            back(to_b.clone()),
            json!({"image_source": "a", "root_gb": 9, "kernel_append_params": null, "capabilities": null})
        );
        assert_eq!(
            back(Replacement { has_worked: true, ..to_b }),
            json!({"image_source": "b", "root_gb": 20, "kernel_append_params": "quiet", "capabilities": null})
        );
    }

    #[test]
    fn no_harm_unasked_an_undo_that_is_known_to_fail_is_refused() {
        let new = json!({"image_source": "http://new", "image_checksum": "2"});
        for (record, why) in [
            (json!({}), "named no image"),
            (
                json!({"image_source": "http://me:******@old", "image_checksum": "1"}),
                "hid a secret",
            ),
            (json!({"image_source": "http://old"}), "kept no checksum"),
            (json!({"image_source": "http://new", "image_checksum": "1"}), "has the address"),
            (
                json!({"image_source": "http://new", "image_checksum": "http://sums"}),
                "has the address",
            ),
        ] {
            let refusal = replace(None, record, new.clone()).way_back().unwrap_err();
            assert!(refusal.contains(why), "{refusal}");
        }
        assert!(replace(None, new.clone(), new.clone()).way_back().is_ok());
        assert!(from_record(&image(new).info, &State::DeployFailed).is_err());
    }

    #[test]
    fn secrets_stay_put_a_signed_address_is_forgotten_once_it_is_old() {
        let signed = json!({"image_source": "http://a?sig=MARKED", "image_checksum": "1"});
        let plain = json!({"image_source": "file:///b"});
        let old = Time::default() + SECRET_URL_AGE;
        for (record, new) in [(&signed, &plain), (&plain, &signed)] {
            let mut change = replace(None, record.clone(), new.clone());
            assert!(!change.forget_old_secrets(Time::default()));
            assert!(change.forget_old_secrets(old) && !change.forget_old_secrets(old));
            assert!(!json!(change).to_string().contains("MARKED"));
            assert_eq!(change.way_back().is_ok(), record == &plain);
        }
    }
}
