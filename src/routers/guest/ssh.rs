//! The `ssh` command that reaches a Linux guest, and the host key that it is held to.

use std::path::PathBuf;

use crate::config::Ssh;
use crate::model::call::fingerprint;

/// The first key that a router's VM shows is kept, and no other is accepted from that VM.
pub struct HostKey {
    file: PathBuf,
    /// The name under which the key is kept.
    alias: String,
    pinning: Pinning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pinning {
    KeepNewKeys,
    /// A dry run checks a key that is known, and writes nothing.
    CheckOnly,
}

impl HostKey {
    /// `vms_made` counts the VMs that the agent has made or rebuilt for the router.
    pub fn new(file: PathBuf, router: &str, vms_made: u32, pinning: Pinning) -> Self {
        // ssh compares these names in lower case.
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
        let alias = if router.chars().all(is_plain) {
            format!("router.{router}.{vms_made}")
        } else {
            format!("router.{:016x}.{vms_made}", fingerprint(&router))
        };
        Self { file, alias, pinning }
    }

    /// What an operator runs to accept another key.
    pub fn forget_command(&self) -> String {
        format!("ssh-keygen -f '{}' -R {}", self.file.display(), self.alias)
    }
}

/// A path in one of ssh's options, where spaces and `%` have a meaning.
fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('%', "%%"))
}

/// The words of a command that gives a root shell on `host`.
pub fn command(ssh: &Ssh, host_key: &HostKey, host: &str) -> Vec<String> {
    // ssh reads all of these files, and writes to the first.
    let files = match host_key.pinning {
        Pinning::KeepNewKeys => quoted(&host_key.file),
        Pinning::CheckOnly => format!("/dev/null {}", quoted(&host_key.file)),
    };
    let mut options = vec![
        "BatchMode=yes".into(),
        "LogLevel=ERROR".into(),
        "ConnectTimeout=10".into(),
        "StrictHostKeyChecking=accept-new".into(),
        "CheckHostIP=no".into(),
        "UpdateHostKeys=no".into(),
        "GlobalKnownHostsFile=/dev/null".into(),
        format!("UserKnownHostsFile={files}"),
        format!("HostKeyAlias={}", host_key.alias),
        format!("Port={}", ssh.port),
    ];
    if let Some(key) = &ssh.key {
        options.extend(["IdentitiesOnly=yes".into(), format!("IdentityFile={}", quoted(key))]);
    }
    let mut words = Vec::from(["ssh", "-F", "none", "-T", "-l", &ssh.user].map(String::from));
    for option in options {
        words.extend(["-o".into(), option]);
    }
    let shell = if ssh.user == "root" { "sh" } else { "sudo -n sh" };
    words.extend(["--", host, shell].map(String::from));
    words
}
