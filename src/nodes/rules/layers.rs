//! The layers of one of Ironic's errors: the operation, the step, who failed, and what that one said.

use std::fmt;

/// The part of the system that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Culprit {
    Bmc,
    Neutron,
    Inspector,
    Ramdisk,
    ImageServer,
    Conductor,
    /// The error does not tell.
    Unknown,
}

/// Words that only one part's errors have, in lower case. The first row that matches wins, since an
/// outer layer wraps the error of an inner one.
const MARKS: [(Culprit, &[&str]); 7] = [
    (
        Culprit::Bmc,
        &[
            "redfish exception",
            "redfish connection",
            "/redfish/v1",
            "ipmi call failed",
            "drac operation",
            "snmp operation",
            "sushy",
            "x-auth-token",
        ],
    ),
    (
        Culprit::Neutron,
        &[
            "neutron",
            " vif ",
            "network operation failure",
            "dhcp options",
            "tenant networks",
            "to reach status active",
        ],
    ),
    (
        Culprit::Inspector,
        &[
            "ironic-inspector",
            "ironic inspector",
            "/v1/introspection",
            "inspection hook",
            "processing hook",
            "inspection rule",
        ],
    ),
    (
        Culprit::Ramdisk,
        &[
            "agent returned error",
            "failed on node",
            "connection to agent",
            "connect to the agent",
            "agent api for node",
            "error performing",
            "ramdisk reported",
            "timeout executing command",
            "from the agent",
            "install a bootloader",
        ],
    ),
    (
        Culprit::ImageServer,
        &["image href", "failed to download image", "glance", "image registry", "swift operation"],
    ),
    (
        Culprit::Bmc,
        &[
            "power state",
            "power_state",
            "boot device",
            "boot mode",
            "virtual media",
            "ipmitool",
            " bmc",
            " ilo ",
            "irmc",
        ],
    ),
    (Culprit::Conductor, &["failed to prepare", "unexpected error when processing", "conductor"]),
];

/// Each operation, by the words with which Ironic names it in an error.
const OPERATIONS: [(&str, &str); 8] = [
    ("deploy", "deploy"),
    ("callback", "deploy"),
    ("clean", "cleaning"),
    ("servic", "servicing"),
    ("inspect", "inspection"),
    ("tear down", "tear-down"),
    ("rescue", "rescue"),
    ("adopt", "adoption"),
];

/// The steps of these interfaces are carried out by the BMC.
const BMC_INTERFACES: [&str; 4] = ["firmware", "bios", "management", "power"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layers<'a> {
    pub operation: Option<&'static str>,
    pub interface: Option<&'a str>,
    pub step: Option<&'a str>,
    pub culprit: Culprit,
    /// Ironic gave up waiting, so the error does not say what went wrong.
    pub is_timeout: bool,
    /// The error in lower case, without the step and its arguments: those say what was asked for, and
    /// prove nothing about what failed.
    pub detail: String,
}

impl<'a> Layers<'a> {
    pub fn of(error: &'a str) -> Self {
        let (named, interface, step) = find_step(error).unwrap_or_default();
        let detail = if named.is_empty() {
            error.to_lowercase()
        } else {
            error.replacen(named, "", 1).to_lowercase()
        };
        let is_timeout = detail.starts_with("timeout reached while")
            && !detail.contains("boot mode")
            && !detail.contains("secure boot");
        let has_mark =
            |(_, marks): &&(Culprit, &[&str])| marks.iter().any(|mark| detail.contains(mark));
        let is_bmcs_step = interface.is_some_and(|name| BMC_INTERFACES.contains(&name));
        let culprit = match MARKS.iter().find(has_mark) {
            _ if is_timeout && !is_bmcs_step => Culprit::Ramdisk,
            Some((culprit, _)) if !is_timeout => *culprit,
            _ if is_bmcs_step => Culprit::Bmc,
            _ => Culprit::Unknown,
        };
        // The outermost layer comes first, and ends at the first colon.
        let outermost = detail.split(':').next().unwrap_or_default();
        let operations =
            OPERATIONS.iter().filter_map(|(word, name)| Some((outermost.find(word)?, *name)));
        Self {
            operation: operations.min().map(|(_, name)| name),
            interface,
            step,
            culprit,
            is_timeout,
            detail,
        }
    }

    /// Whether the detail has the parts of `sign`, which `*` separates, in their order.
    pub fn shows(&self, sign: &str) -> bool {
        sign.split('*')
            .try_fold(self.detail.as_str(), |rest, part| Some(rest.split_once(part)?.1))
            .is_some()
    }

    /// Whether a deploy failed before anything was written to the disk.
    pub fn precedes_write(&self) -> bool {
        self.detail.starts_with("failed to prepare to deploy")
            || self.step == Some("deploy")
            || self.shows("no suitable device")
    }

    /// Where to look next, for an error whose cause is not known.
    pub fn advice(&self) -> &'static str {
        match self.culprit {
            Culprit::Bmc => {
                "Read the BMC's own log around that time. If only one model fails, compare its firmware with that of one that works."
            }
            Culprit::Neutron => "Read Neutron's log around that time, and check the node's ports.",
            Culprit::Inspector => {
                "Read the log of the inspection, and check the hooks and rules that it ran."
            }
            Culprit::Ramdisk => {
                "Read the ramdisk's log. The conductor stores it after a failure, by default in /var/log/ironic/deploy."
            }
            Culprit::ImageServer => {
                "Fetch the address in the error from the conductor's host, and read that server's log."
            }
            Culprit::Conductor | Culprit::Unknown => {
                "Read the error, and the conductor's log around that time."
            }
        }
    }
}

/// Such as "the BMC failed a virtual-media call during deploy, in step deploy".
impl fmt::Display for Layers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.culprit {
            Culprit::Bmc if self.shows("virtual*media") => "the BMC failed a virtual-media call",
            Culprit::Bmc if self.shows("returned code 4") => "the BMC refused a call",
            Culprit::Bmc => "a call to the BMC failed",
            Culprit::Neutron => "a call to Neutron failed",
            Culprit::Inspector => "the inspector reported an error",
            Culprit::Ramdisk => "the ramdisk reported an error",
            Culprit::ImageServer => "an image could not be fetched",
            Culprit::Conductor => "the conductor failed",
            Culprit::Unknown => "Ironic reports an error that has no entry here",
        })?;
        self.operation.map_or(Ok(()), |operation| write!(f, " during {operation}"))?;
        self.step.map_or(Ok(()), |step| write!(f, ", in step {step}"))
    }
}

/// The text that names a step, with the step's interface and name. Ironic writes either the step's
/// dictionary, or "Deploy step deploy.write_image failed".
fn find_step(error: &str) -> Option<(&str, Option<&str>, Option<&str>)> {
    if let Some(dictionary) = dictionaries(error).find(|text| text.contains("'step': '")) {
        let value = |key: &str| dictionary.split_once(key)?.1.split('\'').next();
        return Some((dictionary, value("'interface': '"), value("'step': '")));
    }
    let (_, named) = error.split_once(" failed")?.0.split_once(" step ")?;
    let (interface, name) = named.split_once('.').filter(|_| !named.contains(' '))?;
    Some((named, Some(interface), Some(name)))
}

/// Each outermost pair of braces, with its content. One that is cut short runs to the end.
fn dictionaries(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = &text[text.find('{')?..];
        let mut depth = 0;
        let closes = |c: char| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth == 0
        };
        let (dictionary, rest) = text.split_at(text.find(closes).map_or(text.len(), |at| at + 1));
        text = rest;
        Some(dictionary)
    })
}

/// The error without what differs from node to node: `name`, ids, addresses, paths and times. A number
/// of up to three digits that stands alone stays, since it may be a status or an exit code.
pub fn signature(error: &str, name: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || "'\"(),=[]{}".contains(c);
    let words: Vec<&str> =
        error.split(is_separator).map(|word| word.trim_end_matches(['.', ':', ';'])).collect();
    let keeps = |(index, word): &(usize, &&str)| {
        let next = words.get(index + 1).copied().unwrap_or_default();
        let is_duration =
            ["sec", "min", "ms", "attempt", "tries"].iter().any(|unit| next.starts_with(unit));
        let is_code = word.len() <= 3 && word.chars().all(|c| c.is_ascii_digit()) && !is_duration;
        let is_address =
            word.contains("://") || word.matches(':').count() > 1 || word.matches('.').count() > 1;
        let is_path = word.starts_with('/') || word.starts_with("tmp");
        let is_id = word.contains(|c: char| c.is_ascii_digit()) || **word == name;
        !word.is_empty() && (is_code || !is_address && !is_path && !is_id)
    };
    words.iter().enumerate().filter(keeps).map(|(_, word)| *word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_with_no_known_cause_still_has_its_layers() {
        for (error, expected) in [
            (
                "Deploy step deploy.deploy failed: HTTP POST https://bmc/redfish/v1/Managers/1/VirtualMedia/2 returned code 418.",
                "the BMC failed a virtual-media call during deploy, in step deploy",
            ),
            (
                "Agent returned error for clean step {'step': 'wash', 'args': {'url': 'http://neutron/redfish/v1'}, 'interface': 'deploy'} on node x : no soap",
                "the ramdisk reported an error during cleaning, in step wash",
            ),
            ("Failed to prepare to deploy: no soap", "the conductor failed during deploy"),
            ("}{ it broke", "Ironic reports an error that has no entry here"),
        ] {
            assert_eq!(Layers::of(error).to_string(), expected);
        }
    }

    #[test]
    fn paths_and_temporary_names_do_not_tell_errors_apart() {
        let of = |path| signature(&format!("n cannot read {path}: code 5"), "n");
        assert_eq!([of("/tmp/tmpabc/disk"), of("tmpxyz")], ["cannot read code 5"; 2]);
    }
}
