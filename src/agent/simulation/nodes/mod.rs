//! What operators, other clients and the conductor do to a few nodes.

mod checks;
mod claims;
mod news;

use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};
use fastrand::Rng;
use serde_json::{Value, json};

use super::host::Host;
use super::wire::{Call, World};
use super::{SECRET, Scene};
use crate::agent::{Caller, Event, GateEvent};
use crate::api::{FindingKind, NodeRequest, Reply, Request, Submission, Target, Work};
use crate::model::call::{Fault, Receipt};
use crate::model::order::{Order, Payload};
use crate::model::rollout::Options;
use crate::model::{State, Verb};
use crate::nodes::rules::capacity::Priority;

use crate::text::secret::Secret;
use checks::{Checks, Track};
use claims::Claims;
use news::News;

const CAP: usize = 2;
const MAX_REPAIRS: usize = 1;
const COOLDOWN: Duration = Duration::from_secs(60);
const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Nodes {
    checks: Checks,
    claims: Claims,
    news: News,

    /// The gate's callers, with their ticket, node and verb.
    callers: Vec<(Receiver<()>, u64, String, &'static str)>,
    tickets: u64,
    has_login: bool,
}

impl Nodes {
    pub fn new(world: &mut World, random: &mut Rng) -> Self {
        world.sim.seed_nodes(2 + 2 * world.sim.settings.conductors);
        for (number, node) in &mut world.sim.conductor.nodes {
            node.fields["extra"] = json!({"rack": number / 3});
        }
        let nodes = world.sim.conductor.nodes.values();
        let nodes = nodes.map(|node| (node.uuid.clone(), Track::default())).collect();
        let (may_repair, sees_all) = (random.bool(), world.fault_rate == 0);
        let checks = Checks { may_repair, sees_all, nodes, ..Checks::default() };
        Self {
            checks,
            claims: Claims::default(),
            news: News::default(),
            callers: Vec::new(),
            tickets: 0,
            has_login: world.sim.settings.ironic_keystone,
        }
    }

    fn submit(&mut self, host: &mut Host, node: &str, random: &mut Rng) {
        use Verb::*;
        let state = truth(host, node, |it| State::from(it.state.to_owned())).unwrap_or_default();
        let usual = [Deploy, Undeploy, Rebuild, Manage, Provide, Inspect, Abort];
        let legal: Vec<_> = usual.into_iter().filter(|verb| state.verbs().contains(verb)).collect();
        let others = [Deploy, Undeploy, Rebuild, PowerOn, PowerOff, Reboot, Abort, Delete];
        let verb = random.choice(legal).filter(|_| random.u8(..5) > 0);
        let verb = verb.or(random.choice(others)).unwrap();
        let deploys = matches!(verb, Deploy | Rebuild);
        let image = (deploys && random.u8(..3) == 0).then(|| random.u8(..2));
        let info =
            |image| serde_json::from_value(json!({"image_source": image_source(image)})).unwrap();
        let payload = Payload {
            config_drive: (deploys && random.bool())
                .then(|| Secret::new(json!(format!("drive{SECRET}")))),
            instance_info: image.map(info),
            ..Payload::default()
        };
        let chosen =
            self.checks.nodes.keys().filter(|it| *it == node || verb != Delete && random.bool());
        let targets =
            chosen.map(|node| Target { node: node.clone(), ..Target::default() }).collect();
        let rollout = match random.u8(..12) {
            0 => Options { parallel: Some(1), ..Options::default() },
            1 => Options { per: vec![("extra.rack".into(), 1)], ..Options::default() },
            2 => Options {
                soak: Some(Duration::from_secs(5)),
                by: Some("extra.rack".into()),
                ..Options::default()
            },
            _ => Options::default(),
        };
        let submission = Submission {
            rollout,
            payload,
            max_failures: (random.u8(..8) == 0).then(|| random.u32(1..3)),
            expire_after: (random.u8(..8) == 0).then_some(Duration::from_secs(5)),
            ..Submission::new(Work::New(Order::plain(verb)), targets)
        };
        self.checks
            .submitted
            .push((host.ask(Request::Node(NodeRequest::Submit(Box::new(submission)))), image));
    }

    /// Another client's verb.
    fn intrude(&mut self, host: &Host, node: &str, target: &str, gated: bool) -> u16 {
        let status = host.world().provision(node, target);
        // A refusal for want of a worker leaves a trace too.
        if matches!(status, 202 | 503) {
            let track = self.checks.nodes.get_mut(node).unwrap();
            track.other = Some((host.now(), gated));
            track.other_tore_down = target == "deleted";
        }
        status
    }

    /// Sends the requests of the gate's callers who have been given a slot.
    fn serve_callers(&mut self, host: &mut Host) {
        for caller in std::mem::take(&mut self.callers) {
            let (verdict, ticket, node, target) = &caller;
            match verdict.try_recv() {
                Ok(()) => {
                    let result = match self.intrude(host, node, target, true) {
                        202 => Ok(Receipt::default()),
                        status => {
                            Err(Fault::Answered { status, message: "no".into(), request_id: None })
                        }
                    };
                    host.tell(Event::Gate(GateEvent::Ended { ticket: *ticket, result }));
                }
                Err(error) if error.is_empty() => self.callers.push(caller),
                Err(_) => {}
            }
        }
    }
}

/// The batches that wait for a person.
pub fn halted_batches(host: &mut Host) -> Vec<u64> {
    let mut findings = host.agent().status().attention;
    findings.retain(|it| matches!(it.kind, FindingKind::BatchPaused | FindingKind::BatchBlocked));
    findings.iter().map(|it| it.subject["batch ".len()..].parse().unwrap()).collect()
}

/// The nodes of all batches that have not ended.
pub fn pending(host: &mut Host) -> usize {
    let Reply::Batches(batches) =
        host.ask_now(Request::Node(NodeRequest::Batches { limit: usize::MAX }))
    else {
        unreachable!()
    };
    batches.iter().map(|batch| batch.pending).sum()
}

fn image_source(number: u8) -> String {
    format!("file:///image-{number}")
}

/// Reads or changes the node in Ironic, unless it has been deleted.
pub fn truth<T>(
    host: &Host,
    node: &str,
    visit: impl FnOnce(&mut crate::sim::Node) -> T,
) -> Option<T> {
    let conductor = &mut host.world().sim.conductor;
    conductor.nodes.get_mut(conductor.numbers.get(node)?).map(visit)
}

impl Scene for Nodes {
    fn settings(&self, random: &mut Rng) -> String {
        let (workers, queue, on) = (random.u8(1..4), random.u8(1..4), self.checks.may_repair);
        let endpoint = if self.has_login { "" } else { "endpoint = 'http://sim/baremetal'" };
        let [cooldown, wait] = [COOLDOWN, WAIT_TIMEOUT].map(|it| it.as_secs());
        format!(
            "[nodes]\n{endpoint}\nworkers = {workers}\nqueue = {queue}
             max_in_flight = {CAP}\npoll_interval = 4\nsweep_interval = 40\nretry_deadline = 60
             settle_time = 5\nrequest_timeout = 10\nboot_time = 5
             [nodes.watchdog]\nabort_overdue = {on}\nretry_clean = {on}\nretry_teardown = {on}
             max_repairs = {MAX_REPAIRS}\ncooldown = {cooldown}\nmax_cooldown = {cooldown}
             healthy_after = {cooldown}\nwait_timeout = {wait}
             [gate]\nlisten = '127.0.0.1:1'\nline = 2\n"
        )
    }

    fn disturb(&mut self, host: &mut Host, random: &mut Rng) -> bool {
        let node = random.choice(self.checks.nodes.keys()).unwrap().clone();
        let target = random.choice(["active", "active", "deleted", "rebuild"]).unwrap();
        let now = host.now();
        let conductor = random.usize(..host.world().sim.settings.conductors);
        match random.u8(..43) {
            42 => {
                let setting = if random.bool() { false.into() } else { Value::Null };
                truth(host, &node, |it| it.fields["automated_clean"] = setting);
            }
            36.. => self.claims.ask(host, node),
            34 | 35 => {
                let is_blind = self.has_login && random.bool();
                host.world().sim.settings.elevated_service = !is_blind;
                self.checks.sees_all &= !is_blind;
            }
            0..14 => self.submit(host, &node, random),
            14 | 30 => {
                let jobs = host.agent().nodes.as_mut().unwrap().audit();
                let job = jobs.values().rfind(|job| job.node == node).map(|job| job.id);
                let answer = host.ask(Request::Node(NodeRequest::Cancel { names: vec![node] }));
                self.checks.cancels.extend(job.map(|job| (answer, job)));
            }
            32 | 33 => {
                if let Some(id) = random.choice(halted_batches(host)) {
                    let resume = Box::new(Submission::new(Work::Resume(id), Vec::new()));
                    self.checks
                        .submitted
                        .push((host.ask(Request::Node(NodeRequest::Submit(resume))), None));
                }
            }
            31 => {
                truth(host, &node, |it| it.fields["owner"] = now.to_string().into());
                self.checks.nodes.get_mut(&node).unwrap().changed_hands = Some(now);
            }
            15 | 16 => drop(self.intrude(host, &node, target, false)),
            17..21 => {
                let ((verdict, granted), ticket) = (bounded(1), self.tickets);
                let (about, address) = (Some((node.clone(), node.clone())), "client".into());
                let priority = (target == "deleted").then_some(Priority::TearDown);
                let caller = Caller {
                    ticket,
                    kind: crate::nodes::RequestKind::Provision,
                    priority,
                    node: about,
                    address,
                    verdict,
                };
                host.tell(Event::Gate(GateEvent::Arrived(caller)));
                self.callers.push((granted, ticket, node, target));
                self.tickets += 1;
            }
            21..26 => {
                let step = random.choice(["lab_deploy", "lab_undeploy", "lab_clean"]).unwrap();
                let fault = json!({step: random.choice(["fail", "wait"])});
                truth(host, &node, |it| it.fields["driver_info"] = fault);
            }
            26 => {
                let flag = random.choice(["maintenance", "protected"]).unwrap();
                if truth(host, &node, |it| it.fields[flag] = true.into()).is_some() {
                    self.checks.nodes.get_mut(&node).unwrap().off_limits_since.get_or_insert(now);
                }
            }
            27 => host.world().sim.conductor.kill(conductor, now),
            _ => host.world().sim.conductor.start(conductor, now),
        }
        false
    }

    fn judge(&mut self, host: &mut Host, call: &Call) {
        if let Some(rest) = call.path.strip_prefix("/baremetal/v1/nodes/") {
            self.checks.judge_call(host, rest.split('/').next().unwrap(), call);
        }
    }

    fn check(&mut self, host: &mut Host) {
        self.checks.follow_jobs(host);
        self.serve_callers(host);
        let conductors = host.world().sim.settings.conductors;
        for conductor in 0..conductors {
            self.checks.check_load(host, conductor);
        }
        self.checks.check_limits(host);
        self.claims.check(host);
        self.news.check(host);
    }

    fn heal(&mut self, host: &mut Host) -> Result<(), String> {
        let (now, conductors) = (host.now(), host.world().sim.settings.conductors);
        host.world().sim.settings.elevated_service = true;
        for index in 0..conductors {
            let conductor = &mut host.world().sim.conductor;
            if conductor.hosts[index].is_jammed() {
                conductor.kill(index, now);
            }
            conductor.start(index, now);
        }
        for node in host.world().sim.conductor.nodes.values_mut() {
            node.fields["driver_info"] = Value::Null;
        }
        // A rollout may rightly wait for a person, or for a neighbour that stays down.
        for id in halted_batches(host) {
            host.ask(Request::Node(NodeRequest::CancelBatch { id }));
        }
        let busy = self.checks.jobs.values().filter(|life| life.ended.is_none()).count();
        let busy = busy + pending(host);
        if busy + self.checks.submitted.len() + self.callers.len() > 0 {
            return Err(format!("{:#?}", host.agent().status()));
        }
        self.checks.check_outcomes(host);
        Ok(())
    }
}
