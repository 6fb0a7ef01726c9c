//! What can be claimed about a machine's disks.
//!
//! Ironic records a full erase and an empty cleaning alike. So its traces can prove "not wiped" and
//! never "wiped", and only an agent that has watched a cleaning knows its steps.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Node, State};
use crate::time::Time;

/// A node whose last state change is this close to the end of a cleaning has not moved since.
const SAME_MOMENT: Duration = Duration::from_secs(5);

/// How well a machine's disks are known to be erased, from worst to best. A later cleaning can
/// raise the level, and only a new tenant lowers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cleaning {
    NotWiped,
    Unknown,
    MetadataOnly,
    NvmeOnly,
    /// A cleaning has ended well, and what it erased is not known.
    StepsNotSeen,
    FullErase,
}

/// The setting `expect_cleaning`: what an available node must have had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expectation {
    None,
    Any,
    Full,
}

/// What Ironic shows of a node's last deploy and last cleaning, whichever client asked for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traces {
    pub deployed: Option<Time>,
    /// When a ramdisk last began a cleaning. One that fails, or has no steps, moves this too.
    pub cleaning_began: Option<Time>,
    /// When a cleaning last ended well. Only the history has that.
    pub cleaning_ended: Option<Time>,
    pub has_cleaning_failed: bool,
    /// The history may say more, and has not been read.
    pub lacks_history: bool,
    /// The login may see neither the history nor `driver_internal_info`.
    pub is_hidden: bool,
}

/// What the agent has seen for itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Witness {
    /// The last time at which a tenant is known to have had the machine.
    pub tenant: Option<Time>,
    pub project: Option<Arc<str>>,
    /// The level of cleaning, and since when it has held. A gap in the agent's readings clears it.
    pub claim: Option<(Cleaning, Time)>,
}

/// One cleaning, as the agent has watched it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watched {
    pub began: Time,
    /// The names of the clean steps. `None` if the cleaning ended before the agent read them.
    pub steps: Option<Vec<String>>,
    pub ramdisk: Option<String>,
    /// The disks that the settings let the ramdisk pass over, in words.
    pub skipped: Vec<String>,
    /// The steps are those that the agent sent: the cleaning ended before its settings could be read.
    pub is_unread: bool,
    /// The ramdisk was set to make zero overwrite passes, so only a secure erase had any effect.
    pub has_no_pass: bool,
    /// The disks that were known at inspection. Nothing shows which of them the ramdisk saw.
    pub disks: Vec<Disk>,
    pub inspected: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub name: Option<String>,
    pub serial: Option<String>,
    /// In bytes.
    pub size: Option<u64>,
}

impl Cleaning {
    /// Judges the node by Ironic's `traces` and the agent's own `witness`. Either may be empty.
    pub fn of(node: &Node, traces: Traces, witness: Option<&Witness>) -> Self {
        let Witness { tenant, claim, .. } = witness.cloned().unwrap_or_default();
        let last_cleaning = traces.cleaning_began.max(traces.cleaning_ended);
        if traces.is_hidden && claim.is_none() {
            return Self::Unknown;
        }
        if node.provision_state.is_occupied() {
            return Self::NotWiped;
        }
        if let Some((claim, at)) = claim.filter(|(_, at)| traces.deployed <= Some(*at))
            && (claim >= Self::StepsNotSeen || last_cleaning <= Some(at + SAME_MOMENT))
        {
            return claim;
        }
        // Where no deploy has left a trace, a cleaning may have left none either.
        let deployed = traces.deployed.map(|deployed| deployed.max(tenant.unwrap_or_default()));
        let has_failed = node.provision_state == State::CleanFailed
            || traces.has_cleaning_failed && deployed.is_some();
        let ended = traces.cleaning_ended.filter(|ended| Some(*ended) >= deployed.max(tenant));
        match ended {
            None if deployed > last_cleaning || has_failed => Self::NotWiped,
            // If the node has moved since the cleaning, it may have been adopted with a tenant's
            // system on it. Adoption leaves no trace, so the result is then unknown.
            Some(ended)
                if !has_failed && node.provision_updated_at <= Some(ended + SAME_MOMENT) =>
            {
                Self::StepsNotSeen
            }
            _ => Self::Unknown,
        }
    }

    /// Whether a tenant's data is known to be left, beyond what the site accepts.
    pub fn falls_short_of(self, expected: Expectation) -> bool {
        match expected {
            Expectation::None => false,
            Expectation::Any => self == Self::NotWiped,
            Expectation::Full => {
                matches!(self, Self::NotWiped | Self::MetadataOnly | Self::NvmeOnly)
            }
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::NotWiped => "not wiped since its last tenant",
            Self::Unknown => "it is not known whether it was wiped",
            Self::MetadataOnly => {
                "only the partition tables were erased, so the data is still there"
            }
            Self::NvmeOnly => "only NVMe disks were erased",
            Self::StepsNotSeen => "it was cleaned, and what that erased is not known",
            Self::FullErase => "a full erase ran on the disks that the ramdisk saw",
        }
    }
}

impl fmt::Display for Cleaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Watched {
    /// What this cleaning proves by itself, if it has ended well.
    pub fn proves(&self) -> Cleaning {
        let Some(steps) = &self.steps else { return Cleaning::StepsNotSeen };
        let has = |name: &str| steps.iter().any(|step| step == name);
        // A vendor's own step may erase, too.
        let may_erase = |step: &String| {
            !step.starts_with("erase_devices")
                && step != "erase_pstore"
                && (step.contains("erase") || step.contains("wipe"))
        };
        if has("erase_devices") && !self.has_no_pass {
            if self.skipped.is_empty() && !self.is_unread {
                Cleaning::FullErase
            } else {
                Cleaning::StepsNotSeen
            }
        } else if steps.iter().any(may_erase) {
            Cleaning::StepsNotSeen
        } else if has("erase_devices") || has("erase_devices_express") {
            Cleaning::NvmeOnly
        } else if has("erase_devices_metadata") {
            Cleaning::MetadataOnly
        } else {
            Cleaning::NotWiped
        }
    }
}

/// What was seen, for the result of a job.
impl fmt::Display for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.steps {
            Some(steps) if self.is_unread => write!(
                f,
                "steps sent: {}; the cleaning ended before the agent could see whether disks were skipped",
                steps.join(", ")
            )?,
            Some(steps) => write!(f, "steps seen: {}", steps.join(", "))?,
            None => f.write_str("its cleaning's steps were not seen")?,
        }
        if !self.skipped.is_empty() {
            write!(f, "; skipped: {}", self.skipped.join(", "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Cleaning::*;
    use super::*;

    fn at(minute: u64) -> Option<Time> {
        (minute > 0).then(|| Time::default() + Duration::from_mins(minute))
    }

    /// Each number is a minute, and 0 is never.
    fn judge(
        [deployed, began, ended, moved]: [u64; 4],
        claim: Option<(Cleaning, u64)>,
    ) -> Cleaning {
        let node = Node {
            provision_state: State::Available,
            provision_updated_at: at(moved),
            ..Node::default()
        };
        let traces = Traces {
            deployed: at(deployed),
            cleaning_began: at(began),
            cleaning_ended: at(ended),
            ..Traces::default()
        };
        let claim = claim.map(|(claim, minute)| (claim, at(minute).unwrap()));
        Cleaning::of(&node, traces, Some(&Witness { claim, ..Witness::default() }))
    }

    #[test]
    fn good_news_is_true_traces_prove_that_a_node_is_not_wiped_and_never_that_it_is() {
        for (times, claim, expected) in [
            ([5, 0, 0, 9], None, NotWiped),
            ([5, 2, 3, 9], None, NotWiped),
            ([5, 7, 9, 9], None, StepsNotSeen),
            ([5, 7, 0, 9], None, Unknown),
            ([5, 6, 7, 9], None, Unknown),
            ([0, 0, 0, 9], None, Unknown),
            ([5, 6, 7, 9], Some((FullErase, 7)), FullErase),
            ([8, 6, 7, 9], Some((FullErase, 7)), NotWiped),
            ([5, 8, 9, 9], Some((MetadataOnly, 7)), StepsNotSeen),
        ] {
            assert_eq!(judge(times, claim), expected, "{times:?} {claim:?}");
        }
        let hidden = Traces { is_hidden: true, ..Traces::default() };
        assert_eq!(Cleaning::of(&Node::default(), hidden, None), Unknown);
    }

    #[test]
    fn good_news_is_true_a_cleaning_proves_only_what_its_steps_and_settings_allow() {
        let of = |steps: &str| Watched {
            steps: Some(steps.split(' ').map(Into::into).collect()),
            ..Watched::default()
        };
        for (watched, expected) in [
            (of("erase_devices_metadata erase_devices"), FullErase),
            (of("erase_devices_metadata"), MetadataOnly),
            (of("erase_devices_express"), NvmeOnly),
            (of("erase_pstore"), NotWiped),
            (of("one_button_secure_erase"), StepsNotSeen),
            (Watched { has_no_pass: true, ..of("erase_devices") }, NvmeOnly),
            (Watched { skipped: vec!["sdb".into()], ..of("erase_devices") }, StepsNotSeen),
            (Watched::default(), StepsNotSeen),
        ] {
            assert_eq!(watched.proves(), expected, "{watched:?}");
        }
    }

    #[test]
    fn only_data_that_is_known_to_be_left_falls_short() {
        let short = |expected| {
            [NotWiped, MetadataOnly, Unknown, FullErase].map(|it| it.falls_short_of(expected))
        };
        assert_eq!(short(Expectation::None), [false; 4]);
        assert_eq!(short(Expectation::Any), [true, false, false, false]);
        assert_eq!(short(Expectation::Full), [true, true, false, false]);
    }

    #[test]
    fn good_news_is_true_the_words_tell_what_was_seen_from_what_was_sent() {
        let erase = Watched { steps: Some(vec!["erase_devices".into()]), ..Watched::default() };
        let skipping = Watched { skipped: vec!["sdb".into()], ..erase.clone() };
        assert_eq!(skipping.to_string(), "steps seen: erase_devices; skipped: sdb");
        assert!(
            Watched { is_unread: true, ..erase }
                .to_string()
                .starts_with("steps sent: erase_devices; the")
        );
        assert_eq!(
            (NotWiped.to_string().as_str(), NotWiped.describe()),
            ("not_wiped", "not wiped since its last tenant")
        );
    }
}
