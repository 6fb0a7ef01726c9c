//! What differs between the releases of Ironic.
//!
//! The API version is only a lower bound on the release: with `pin_release_version`, a newer
//! conductor offers an older version. So where Ironic's answers do not show whether it has a
//! feature, the agent uses the behaviour that is also safe on a newer release.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use super::{State, Verb};

/// Each series of OpenStack, with the newest microversion, 1.N, of its Ironic.
const SERIES: [(&str, u32); 8] = [
    ("2023.1", 82),
    ("2023.2", 87),
    ("2024.1", 90),
    ("2024.2", 93),
    ("2025.1", 96),
    ("2025.2", 101),
    ("2026.1", 111),
    ("2026.2", 115),
];

/// The oldest microversion with field selection and today's states, and the newest with anything that we use.
pub const SPOKEN: (u32, u32) = (11, 110);

/// Something that Ironic has from one release on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Conductors,
    History,
    Inventory,
    Shards,
    ChildNodes,
    Firmware,
    Service,
    Runbooks,
    Health,
    AbortOfDeploy,
    /// The ramdisk tells the algorithm of `image_checksum` by its length. Before, it takes it for MD5.
    ShaChecksums,
    /// The pool has 300 workers by default, and reserves some. Before, it has 100, and reserves none.
    LargePool,
    /// The pool has real threads, and stays full until a restart. Green threads end with their work.
    JammingPool,
    /// A servicing can time out, be undeployed, and be released by a restart of the conductor.
    ServiceRecovery,
    /// An abort takes a node whose servicing waits, or has failed, back to `active`.
    AbortOfService,
    /// The history has the start and the end of each operation, and not only errors.
    OperationEvents,
}

/// What brought a feature.
#[derive(Clone, Copy)]
enum Since {
    /// This microversion.
    Api(u32),
    /// No microversion, but the release that offers this one.
    Code(u32),
}

use Feature::*;
use Since::{Api, Code};

/// Each feature, with what the agent cannot do or see without it.
const FEATURES: [(Feature, Since, &str); 16] = [
    (Conductors, Api(49), "see which conductors are alive"),
    (History, Api(78), "read a node's earlier errors"),
    (Inventory, Api(81), "read a machine's disks and serial number"),
    (Shards, Api(82), "look after one shard"),
    (ChildNodes, Api(83), ""),
    (Firmware, Api(86), "read firmware versions"),
    (Service, Api(87), "service a node that is in use"),
    (Runbooks, Api(92), "run runbooks, which firmware groups need"),
    (Health, Api(109), "read a machine's health"),
    (
        AbortOfDeploy,
        Api(110),
        "abort a deploy, also for abort_overdue; only undeploy ends its wait",
    ),
    (ShaChecksums, Code(87), "use a checksum file whose algorithm it cannot tell"),
    (LargePool, Code(90), ""),
    (JammingPool, Code(101), ""),
    (ServiceRecovery, Code(96), "release a node that is stranded in servicing"),
    (
        AbortOfService,
        Code(101),
        "take a failed servicing back to active, except by another servicing",
    ),
    (OperationEvents, Code(101), "see in the history that a cleaning has ended"),
];

/// A series such as `2025.1`, as the microversion of its Ironic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Series(pub u32);

/// The Ironic that the agent talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release {
    /// The newest microversion that the API offers.
    api: u32,
    /// The newest microversion of the release that the conductors run. It equals `api` unless the
    /// operator has named the release.
    code: u32,
}

impl FromStr for Series {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = SERIES.iter().find(|(name, _)| *name == text.trim());
        let unknown = || format!("give one of {}", SERIES.map(|(name, _)| name).join(", "));
        found.map(|(_, api)| Self(*api)).ok_or_else(unknown)
    }
}

impl TryFrom<String> for Series {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<u32> for Release {
    fn from(api: u32) -> Self {
        Self { api, code: api }
    }
}

impl Release {
    pub const NEWEST: Self =
        Self { api: SERIES[SERIES.len() - 1].1, code: SERIES[SERIES.len() - 1].1 };

    /// `series` is what the operator says that the conductors run.
    pub fn running(self, series: Option<Series>) -> Self {
        Self { code: series.map_or(self.code, |series| series.0), ..self }
    }

    /// The microversion that the agent asks for.
    pub fn spoken(self) -> u32 {
        self.api.min(SPOKEN.1)
    }

    pub fn has(self, feature: Feature) -> bool {
        FEATURES.iter().any(|(row, since, _)| {
            *row == feature
                && match *since {
                    Api(since) => self.api >= since,
                    Code(since) => self.code >= since,
                }
        })
    }

    /// What the agent cannot do or see on this release, in words.
    pub fn lacks(self) -> impl Iterator<Item = &'static str> {
        let lacking = FEATURES
            .iter()
            .filter(move |(feature, _, words)| !self.has(*feature) && !words.is_empty());
        // A release that has no servicing does not need the features that recover from one.
        let matters = move |feature| {
            self.has(Service) || !matches!(feature, ServiceRecovery | AbortOfService)
        };
        lacking.filter(move |(feature, ..)| matters(*feature)).map(|(.., words)| *words)
    }

    /// `Ok` if this release has `what`, which came with microversion 1.`since`.
    pub fn offers(self, what: impl fmt::Display, since: u32) -> Result<(), String> {
        if since <= self.api {
            return Ok(());
        }
        Err(format!(
            "{what} needs API version 1.{since} here, and this Ironic offers 1.{}",
            self.api
        ))
    }

    /// `Ok` if this release accepts `verb` in `state`. It assumes that the newest release does.
    pub fn takes(self, verb: Verb, state: &State) -> Result<(), String> {
        let since = match (verb, state) {
            (Verb::Abort, State::ServiceFailed) if !self.has(AbortOfService) => {
                return Err(format!(
                    "{self} cannot abort a servicing that has failed; service the node again"
                ));
            }
            (Verb::Undeploy, State::ServiceFailed | State::ServiceWait)
                if !self.has(ServiceRecovery) =>
            {
                return Err(format!(
                    "{self} cannot undeploy a node that is {state}; service the node again first"
                ));
            }
            (Verb::Abort, State::DeployWait) => 110,
            (Verb::Abort, State::InspectWait) => 41,
            (Verb::Service, _) => 87,
            (Verb::Unhold, _) => 85,
            (Verb::Rescue | Verb::Unrescue, _) => 38,
            (Verb::Adopt, _) => 17,
            (Verb::Clean, _) => 15,
            (Verb::Abort, _) => 13,
            _ => 1,
        };
        self.offers(verb, since)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SERIES.iter().rfind(|(_, api)| *api <= self.code) {
            Some((name, api)) if *api == self.code => write!(f, "OpenStack {name}"),
            Some((name, _)) => write!(f, "a release after OpenStack {name}"),
            None => write!(f, "a release before OpenStack {}", SERIES[0].0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_overrules_the_guess_at_the_code_and_not_what_the_api_offers() {
        let pinned = Release::from(96);
        let told = pinned.running("2025.2".parse().ok());
        assert_eq!([pinned, told].map(|it| it.has(JammingPool)), [false, true]);
        assert_eq!(
            [pinned, told].map(|it| it.takes(Verb::Abort, &State::ServiceFailed).is_ok()),
            [false, true]
        );
        assert!(told.takes(Verb::Abort, &State::DeployWait).unwrap_err().contains("1.110"));
        assert_eq!(
            [pinned, told].map(|it| it.to_string()),
            ["OpenStack 2025.1", "OpenStack 2025.2"]
        );
        assert!("zed".parse::<Series>().unwrap_err().contains("2023.1"));
    }

    #[test]
    fn each_release_lacks_less_than_the_one_before() {
        let lacking = [82, 90, 96, 101, 115].map(|api| Release::from(api).lacks().count());
        assert_eq!(lacking, [7, 6, 4, 2, 0]);
        assert!(Release::from(90).takes(Verb::Undeploy, &State::ServiceFailed).is_err());
        assert!(Release::from(96).takes(Verb::Undeploy, &State::ServiceFailed).is_ok());
    }
}
