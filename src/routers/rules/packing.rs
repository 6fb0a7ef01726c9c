//! Keeping a whole fleet in little memory. Nothing that is packed outlives the process.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uuid::Uuid;

pub fn pack(value: &impl Serialize) -> Box<[u8]> {
    postcard::to_allocvec(value).expect("every list has a known length").as_slice().into()
}

/// Reads what [`pack`] wrote at the start of `bytes`.
pub fn unpack<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> T {
    postcard::from_bytes(bytes).expect("this process packed it from the same type")
}

/// A hash for telling things apart within one run.
pub fn digest(value: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A text that takes 16 bytes if it is a UUID. Most of what the cloud says about a port is ids.
#[derive(Serialize, Deserialize)]
pub enum Text<'a> {
    Hyphenated([u8; 16]),
    /// As Keystone writes them.
    Simple([u8; 16]),
    Other(&'a str),
}

impl<'a> Text<'a> {
    pub fn of(text: &'a str) -> Self {
        let is_lower_case = !text.bytes().any(|byte| byte.is_ascii_uppercase());
        match (Uuid::try_parse(text), text.len()) {
            (Ok(id), 36) if is_lower_case => Self::Hyphenated(id.into_bytes()),
            (Ok(id), 32) if is_lower_case => Self::Simple(id.into_bytes()),
            _ => Self::Other(text),
        }
    }
}

impl From<Text<'_>> for String {
    fn from(text: Text<'_>) -> Self {
        let buffer = &mut Uuid::encode_buffer();
        match text {
            Text::Hyphenated(id) => Uuid::from_bytes(id).hyphenated().encode_lower(buffer).into(),
            Text::Simple(id) => Uuid::from_bytes(id).simple().encode_lower(buffer).into(),
            Text::Other(text) => text.into(),
        }
    }
}

/// With [`deserialize`], for `#[serde(with = "packing")]`: a string in JSON, and a [`Text`] when packed.
pub fn serialize<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    if serializer.is_human_readable() {
        text.serialize(serializer)
    } else {
        Text::of(text).serialize(serializer)
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    if deserializer.is_human_readable() {
        String::deserialize(deserializer)
    } else {
        Text::deserialize(deserializer).map(String::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_comes_back_as_it_was_and_an_id_takes_17_bytes() {
        let id = "4b0e3c1a-88c6-45ac-858a-47e510902a87";
        let simple = id.replace('-', "");
        for (text, size) in [
            (id, 17),
            (&simple, 17),
            (&id.to_uppercase(), 38),
            (&simple.to_uppercase(), 34),
            (&format!("{{{id}}}"), 40),
            ("", 2),
        ] {
            let packed = pack(&Text::of(text));
            assert_eq!(
                (String::from(unpack::<Text<'_>>(&packed)), packed.len()),
                (text.into(), size)
            );
        }
    }
}
