//! Running an operator's command: no shell, only listed variables, a time-out and an output limit.

mod cleanup;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

use crate::limits::COMMAND_OUTPUT_BYTES;
use crate::model::call::Fault;
use crate::text;
use crate::time::format_duration;
use cleanup::Guard;

/// The part of the agent's environment that every command sees.
const INHERITED: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "SSH_AUTH_SOCK"];

/// What becomes of a command that writes more than [`COMMAND_OUTPUT_BYTES`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overflow {
    Fail,
    KeepEnd,
}

/// The command's standard output, if it exits with 0.
pub fn run(words: &[String], input: &[u8], timeout: Duration) -> Result<String, Fault> {
    let mut outputs = Default::default();
    let ended = execute(words, &[], input, timeout, Overflow::Fail, &mut outputs);
    let [output, errors] =
        outputs.map(|bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned());
    // The error quotes the last line of standard error or, if that is empty, of standard output.
    match (ended, output.lines().chain(errors.lines()).rfind(|line| !line.trim().is_empty())) {
        (Err(Fault::Lost(why)), Some(last)) => Err(Fault::Lost(format!(
            "{why}: {}",
            text::one_line(&crate::text::redact::without_secrets(last))
        ))),
        (ended, _) => ended.map(|()| output.clone()),
    }
}

/// Whether the command exits with 0, and the end of what it wrote, with standard error last. Each of
/// `variables` is a `NAME` to inherit, or `NAME=VALUE`.
pub fn run_keeping_end(
    words: &[String],
    variables: &[String],
    input: &[u8],
    timeout: Duration,
) -> (Result<(), Fault>, String) {
    let mut outputs = Default::default();
    let ended = execute(words, variables, input, timeout, Overflow::KeepEnd, &mut outputs);
    (ended, String::from_utf8_lossy(&outputs.join(&b'\n')).into())
}

/// Whether a command has exited with 75, which asks for another try later.
pub fn is_temporary_failure(fault: &Fault) -> bool {
    matches!(fault, Fault::Lost(why) if why.ends_with("ended with exit status: 75"))
}

fn execute(
    words: &[String],
    variables: &[String],
    input: &[u8],
    timeout: Duration,
    overflow: Overflow,
    outputs: &mut [Vec<u8>; 2],
) -> Result<(), Fault> {
    let (program, arguments) =
        words.split_first().ok_or(Fault::NotSent("the command is empty".into()))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear();
    for variable in INHERITED.into_iter().chain(variables.iter().map(String::as_str)) {
        match variable.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.envs(std::env::var_os(variable).map(|value| (variable, value))),
        };
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let (mut child, guard) = start(&mut command, timeout)
        .map_err(|error| Fault::NotSent(format!("cannot run {program}: {error}")))?;
    let result = communicate(&mut child, input, timeout, overflow, outputs);
    let status = if result.is_ok() { child.wait() } else { cleanup::kill_all(&mut child) };
    drop(guard);
    match (result, status) {
        (Ok(()), Ok(status)) if status.success() => Ok(()),
        (Ok(()), Ok(status)) => Err(Fault::Lost(format!("{program} ended with {status}"))),
        (Err(error), _) | (_, Err(error)) => Err(Fault::Lost(format!("{program} {error}"))),
    }
}

/// Starts the command. A shortage of processes or descriptors is waited out, for `timeout` at most.
fn start(command: &mut Command, timeout: Duration) -> io::Result<(Child, Option<Guard>)> {
    let began = Instant::now();
    let mut attempt = || {
        let mut guard = Guard::start()?;
        let child = command.spawn()?;
        if let Some(guard) = &mut guard {
            guard.watch(&child);
        }
        Ok((child, guard))
    };
    loop {
        match attempt() {
            Err(error) if is_shortage(&error) && began.elapsed() < timeout => {
                std::thread::sleep(Duration::from_millis(100));
            }
            result => return result,
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    let errno = error.raw_os_error().map(Errno::from_raw);
    matches!(errno, Some(Errno::EAGAIN | Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM))
}

/// Writes the input and reads the output until the child exits. It does not wait for the pipes to
/// close, since a daemon that the child started may hold them for good.
fn communicate(
    child: &mut Child,
    mut input: &[u8],
    timeout: Duration,
    overflow: Overflow,
    outputs: &mut [Vec<u8>; 2],
) -> io::Result<()> {
    let started = Instant::now();
    let mut stdin = child.stdin.take().map(nonblocking).transpose()?;
    let mut pipes = [
        child.stdout.take().map(nonblocking).transpose()?,
        child.stderr.take().map(nonblocking).transpose()?,
    ];
    loop {
        let exited = child.try_wait()?.is_some();
        match stdin.as_mut().map(|pipe| pipe.write(input)) {
            Some(Ok(written)) if written < input.len() => input = &input[written..],
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => stdin = None,
        }
        for (pipe, output) in pipes.iter_mut().zip(outputs.iter_mut()) {
            if overflow == Overflow::KeepEnd {
                output.drain(..output.len().saturating_sub(COMMAND_OUTPUT_BYTES / 2));
            }
            let room = (COMMAND_OUTPUT_BYTES + 1 - output.len()) as u64;
            pipe.take_if(|pipe| {
                pipe.take(room).read_to_end(output).is_ok_and(|read| (read as u64) < room)
            });
            if output.len() > COMMAND_OUTPUT_BYTES && overflow == Overflow::Fail {
                return Err(io::Error::other(format!(
                    "wrote more than {} KiB",
                    COMMAND_OUTPUT_BYTES >> 10
                )));
            }
        }
        if exited {
            return Ok(());
        } else if started.elapsed() >= timeout {
            return Err(io::Error::other(format!(
                "did not end within {}",
                format_duration(timeout)
            )));
        }
        let readable =
            pipes.iter().flatten().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
        let mut waits: Vec<_> = readable
            .chain(stdin.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)))
            .collect();
        let millis: u8 = if waits.is_empty() { 2 } else { 50 };
        let _ = poll(&mut waits, millis);
    }
}

fn nonblocking(pipe: impl Into<OwnedFd>) -> io::Result<std::fs::File> {
    let pipe = pipe.into();
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(pipe.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, input: &[u8], millis: u64) -> Result<String, String> {
        let words = ["sh", "-c", script].map(String::from);
        run(&words, input, Duration::from_millis(millis)).map_err(|fault| fault.to_string())
    }

    #[test]
    fn passes_input_and_output_larger_than_a_pipe() {
        let text = "x".repeat(200_000);
        assert_eq!(shell("cat", text.as_bytes(), 20_000), Ok(text));
    }

    #[test]
    fn a_hook_may_write_any_amount_and_its_end_is_kept() {
        let words = ["sh", "-c", "seq 300000"].map(String::from);
        let (ended, output) = run_keeping_end(&words, &[], b"", Duration::from_secs(20));
        assert!(
            ended.is_ok()
                && output.len() <= COMMAND_OUTPUT_BYTES + 2
                && output.trim_end().ends_with("300000")
        );
    }

    #[test]
    fn everything_has_a_ceiling_a_command_is_bounded_in_time_and_output() {
        assert_eq!(
            shell("sleep 60", &[0; 200_000], 100),
            Err("sh did not end within 100ms".into())
        );
        assert_eq!(shell("yes", b"", 20_000), Err("sh wrote more than 256 KiB: y".into()));
        assert_eq!(
            shell("echo why >&2; exit 3", b"", 20_000),
            Err("sh ended with exit status: 3: why".into())
        );
    }

    #[test]
    fn a_command_that_times_out_leaves_nothing_even_in_another_session() {
        let script = "sleep 60 & echo $!; setsid sleep 60 & echo $!; wait";
        let words = ["sh", "-c", script].map(String::from);
        let (ended, output) = run_keeping_end(&words, &[], b"", Duration::from_secs(1));
        assert!(ended.is_err());
        assert_eq!(output.split_whitespace().count(), 2);
        let began = Instant::now();
        for pid in output.split_whitespace() {
            // A process that has ended has no command line, whether it is reaped or not.
            while std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty()) {
                assert!(began.elapsed() < Duration::from_secs(20), "{pid} still runs");
                std::thread::yield_now();
            }
        }
    }

    #[test]
    fn secrets_stay_put_a_command_inherits_a_short_list_of_variables() {
        assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some());
        assert_eq!(shell("echo \"[$CARGO_MANIFEST_DIR]\"", b"", 20_000), Ok("[]\n".into()));
    }
}
