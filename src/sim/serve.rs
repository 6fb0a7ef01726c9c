//! The simulator on a socket, in real time.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::Sim;
use crate::bounds::lock;
use crate::http::Request;
use crate::http::server::{Limits, Reply, Server};
use crate::time::Time;

const LIMITS: Limits = Limits {
    connections: 512,
    stack_bytes: 512 << 10,
    head_bytes: 16 << 10,
    body_bytes: 16 << 20,
    idle_time: Duration::from_secs(60),
    head_time: Duration::from_secs(10),
    body_time: Duration::from_secs(30),
};

/// Serves `sim` on the system clock until the server is dropped.
pub fn serve(sim: Arc<Mutex<Sim>>, addr: SocketAddr) -> io::Result<Server> {
    serve_watched(sim, addr, |_| {})
}

/// Like [`serve`], and shows the simulator to `watch` before each answer leaves.
pub fn serve_watched(
    sim: Arc<Mutex<Sim>>,
    addr: SocketAddr,
    watch: impl Fn(&mut Sim) + Send + Sync + 'static,
) -> io::Result<Server> {
    Server::start("sim", addr, LIMITS, move |head, body| {
        let mut bytes = Vec::new();
        if body.read_to_end(&mut bytes).is_err() {
            return Reply::HangUp;
        }
        let answer = lock(&sim).handle(&Request::from_parts(head, bytes), Time::now());
        thread::sleep(answer.delay);
        let mut sim = lock(&sim);
        sim.advance(Time::now());
        watch(&mut sim);
        Reply::Bytes(answer.response)
    })
}
