//! What each signal does.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;

use crossbeam_channel::Sender;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::Signals;

use super::Daemon;
use crate::agent::Event;
use crate::api::{Reply, Request};
use crate::engine::Requester;

/// Queues signals from now on, so that one which comes during start-up is not fatal.
pub fn catch() -> io::Result<Signals> {
    // The second request to stop is carried out in the handler, whatever any thread is doing.
    // Every call's intent is on disk, so that loses nothing.
    let stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        flag::register_conditional_shutdown(signal, 0, Arc::clone(&stopping))?;
        flag::register(signal, Arc::clone(&stopping))?;
    }
    // A write past a limit on file size then fails as on a full disk, and does not end the process.
    flag::register(SIGXFSZ, Arc::default())?;
    Signals::new([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2])
}

pub fn forward(mut signals: Signals, daemon: &Daemon) -> io::Result<()> {
    let inbox = daemon.inbox();
    let reloader = Arc::clone(&daemon.reloader);
    let listen = move || {
        for signal in &mut signals {
            let event = match signal {
                SIGHUP => {
                    // The agent logs the outcome, and shows a refusal in its status.
                    let _ = reloader.reload("signal".into(), None);
                    continue;
                }
                SIGUSR1 => {
                    log_status(&inbox);
                    continue;
                }
                SIGUSR2 => Event::ClearCooldowns,
                _ => {
                    log::info!(
                        "stopping once the calls under way have ended; a second signal stops at once"
                    );
                    Event::Stop
                }
            };
            let _ = inbox.send(event);
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen).map(drop)
}

fn log_status(inbox: &Sender<Event>) {
    let (requester, answer) = Requester::new("signal");
    let _ = inbox.send(Event::Request(Request::Status, requester));
    if let Ok(Ok(Reply::Status(status))) = answer.recv() {
        log::info!("status: {}", serde_json::to_string(&status).unwrap_or_default());
    }
}
