//! Ending what a command has started, at its time-out or when the agent ends first.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// A shell that kills a command's process group when its input closes, which happens however the
/// agent ends, `kill -9` included. Dropping it ends the shell alone.
pub struct Guard(Child);

impl Guard {
    /// `None` on a host that has no shell.
    pub fn start() -> io::Result<Option<Self>> {
        let script = r#"read -r group || exit; read -r end; kill -s KILL -- "-$group""#;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", script, "pointsman-guard"]).env_clear().process_group(0);
        match shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
            Ok(shell) => Ok(Some(Self(shell))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn watch(&mut self, command: &Child) {
        if let Some(input) = &mut self.0.stdin {
            // This fails only if someone has killed the shell.
            let _ = input.write_all(format!("{}\n", command.id()).as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Kills the command with its process group, and its descendants that have left the group.
pub fn kill_all(command: &mut Child) -> io::Result<ExitStatus> {
    let leader = Pid::from_raw(command.id().cast_signed());
    let descendants = descendants(leader);
    let _ = killpg(leader, Signal::SIGKILL);
    for pid in &descendants {
        let _ = kill(*pid, Signal::SIGKILL);
    }
    let status = command.wait();
    // As the first process of a container the agent inherits them, and has to reap them.
    if std::process::id() == 1 {
        for pid in descendants.into_iter().chain([Pid::from_raw(-leader.as_raw())]) {
            reap(pid);
        }
    }
    status
}

/// Parents come before their children.
fn descendants(ancestor: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    let mut unread = vec![ancestor];
    while let Some(parent) = unread.pop() {
        for task in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
            for child in children.split_whitespace().filter_map(|pid| pid.parse().ok()) {
                found.push(Pid::from_raw(child));
                unread.push(Pid::from_raw(child));
            }
        }
    }
    found
}

/// Waits for a second at most, since a process of another user may have survived.
fn reap(pid_or_group: Pid) {
    let began = Instant::now();
    while let Ok(status) = waitpid(pid_or_group, Some(WaitPidFlag::WNOHANG))
        && began.elapsed() < Duration::from_secs(1)
    {
        if status == WaitStatus::StillAlive {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
