//! Whether a node has what a request asks for, and on what evidence.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Whether a node is up to date, with the reason in words. When several parts of a node are
/// compared, the variant that is declared last wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum Currency {
    Current(String),
    /// It has a newer version than is asked for, and is left alone.
    Ahead(String),
    /// It cannot be told, so the node is left alone.
    Unknown(String),
    Behind(String),
}

/// The version of each firmware component, such as `bios`.
pub type Versions = BTreeMap<String, String>;

impl Currency {
    pub fn reason(&self) -> &str {
        let (Self::Current(reason)
        | Self::Ahead(reason)
        | Self::Unknown(reason)
        | Self::Behind(reason)) = self;
        reason
    }

    /// One runbook installs all the components, so one that is newer or unread keeps it from running.
    pub fn of_firmware(wanted: &Versions, found: &Versions) -> Option<Self> {
        let judge = |(component, wanted): (&String, &String)| {
            let Some(found) = found.get(component) else {
                return Self::Unknown(format!("its {component} version cannot be read"));
            };
            match compare_versions(found, wanted) {
                Some(Ordering::Equal) => Self::Current(format!("it reports {component} {found}")),
                Some(Ordering::Less) => {
                    Self::Behind(format!("it reports {component} {found}, not {wanted}"))
                }
                Some(Ordering::Greater) => {
                    Self::Ahead(format!("its {component} {found} is newer than {wanted}"))
                }
                None => Self::Unknown(format!(
                    "its {component} {found:?} cannot be compared with {wanted:?}; write the version as the BMC does"
                )),
            }
        };
        let all = Vec::from_iter(wanted.iter().map(judge));
        let forbids = |it: &&Self| matches!(it, Self::Ahead(_) | Self::Unknown(_));
        all.iter().filter(forbids).max().or(all.iter().max()).cloned()
    }
}

/// Two versions can be compared if they differ only in their numbers.
fn compare_versions(first: &str, second: &str) -> Option<Ordering> {
    let parts = |version: &str| {
        let words: String =
            version.chars().filter(|c| c.is_alphabetic()).flat_map(char::to_lowercase).collect();
        let digits = version.split(|c: char| !c.is_ascii_digit()).filter(|part| !part.is_empty());
        let mut numbers =
            digits.map(|part| part.parse::<u64>().ok()).collect::<Option<Vec<_>>>()?;
        while numbers.pop_if(|number| *number == 0).is_some() {}
        Some((words, numbers))
    };
    let ((first_words, first), (second_words, second)) = (parts(first)?, parts(second)?);
    (first_words == second_words).then(|| first.cmp(&second))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_harm_unasked_only_firmware_that_is_known_to_be_older_is_behind() {
        let versions = |bios: &str, bmc: &str| {
            Versions::from([("bios".into(), bios.into()), ("bmc".into(), bmc.into())])
        };
        let wanted = versions("2.19.1", "iLO 5 v3.0");
        for (found, expected) in [
            (versions("2.19.1", "iLO 5 v3.00"), "Current"),
            (versions("2.9.4", "iLO 5 v3.0"), "Behind"),
            (versions("2.9.4", "iLO 5 v3.1"), "Ahead"),
            (versions("2.9.4", "3.0"), "Unknown"),
            (Versions::new(), "Unknown"),
        ] {
            let currency = format!("{:?}", Currency::of_firmware(&wanted, &found).unwrap());
            assert!(currency.starts_with(expected), "{found:?}: {currency}");
        }
    }
}
