//! Several rollouts at once, with hooks, every `batch` command, other clients and people.

mod checks;
pub mod site;

use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::Scene;
use super::host::Host;
use super::nodes::{halted_batches, pending, truth};
use super::wire::{Call, World};
use crate::api::{FindingKind, NodeRequest, Request, Submission, Target, Work};
use crate::model::Verb;
use crate::model::diagnosis::Symptom;
use crate::model::node::Mark;
use crate::model::order::{Order, Payload};
use crate::model::ready::Ready;
use crate::model::rollout::Options;
use crate::time::Time;
use checks::{Asked, Checks, Command};
use site::DEAD;

const FIRST_IMAGE: &str = "file:///first";
const RACK: &str = "extra.rack";

pub struct Rollouts {
    checks: Checks,
    nodes: Vec<String>,
    images: u32,
    /// How often the operator has followed the advice to resume, since the faults have stopped.
    resumes: u32,
    calm_since: Option<Time>,
}

impl Rollouts {
    pub fn new(world: &mut World) -> Self {
        world.sim.seed_nodes(6);
        world.site.fault_rate = world.random.u8(..24).saturating_sub(8);
        for (number, node) in &mut world.sim.conductor.nodes {
            node.fields["extra"] = json!({"rack": number % 2});
            node.fields["instance_info"] = json!({"image_source": FIRST_IMAGE});
            (node.state, node.power, node.booted) =
                ("active", Some("power on"), Some(Default::default()));
            node.image_on_disk = FIRST_IMAGE.into();
        }
        let nodes =
            Vec::from_iter(world.sim.conductor.nodes.values().map(|node| node.uuid.clone()));
        Self {
            checks: Checks::new(&nodes, world.fault_rate == 0),
            nodes,
            images: 0,
            resumes: 0,
            calm_since: None,
        }
    }

    fn start(&mut self, host: &mut Host, random: &mut Rng) {
        let verb = if random.u8(..4) == 0 { Verb::Reboot } else { Verb::Rebuild };
        self.images += 1;
        let image =
            if random.u8(..4) == 0 { DEAD.into() } else { format!("file:///v{}", self.images) };
        let info = serde_json::from_value(json!({"image_source": image})).unwrap();
        let (hooks, ready) = match random.u8(..8) {
            0 => ("drain", None),
            1..4 => ("checked", None),
            _ => ("drain", Some(Ready::Url("http://{name}.site/".into()))),
        };
        let rollout = Options {
            canary: Some(random.usize(..2)),
            soak: (random.u8(..4) == 0).then_some(Duration::from_secs(20)),
            pause_after_canary: random.u8(..8) == 0,
            parallel: Some(random.usize(1..4)),
            per: Vec::from_iter(random.bool().then(|| (RACK.into(), 1))),
            by: (random.u8(..6) == 0).then(|| RACK.into()),
            hooks: Some(hooks.into()),
            ready,
            windows: Vec::from_iter((random.u8(..5) == 0).then(|| site::later_window(host.now()))),

            ..Options::default()
        };
        let chosen = self.nodes.iter().filter(|_| random.u8(..3) > 0);
        let targets =
            chosen.map(|node| Target { node: node.clone(), ..Target::default() }).collect();
        let submission = Submission {
            rollout: rollout.clone(),
            payload: Payload {
                instance_info: (verb == Verb::Rebuild).then_some(info),
                ..Payload::default()
            },
            max_failures: (random.u8(..4) == 0).then_some(2),
            ..Submission::new(Work::New(Order::plain(verb)), targets)
        };
        self.submit(
            host,
            Asked { options: rollout, payload: submission.payload.clone(), ..Asked::default() },
            submission,
        );
    }

    fn submit(&mut self, host: &mut Host, asked: Asked, submission: Submission) {
        log::debug!("{:#} the operator asks for {submission:?}", host.now());
        let command = Command::Submit(submission.work.clone(), Box::new(asked));
        self.checks
            .expect(command, host.ask(Request::Node(NodeRequest::Submit(Box::new(submission)))));
    }

    fn continue_batch(&mut self, host: &mut Host, id: u64, work: Work) {
        let Some(mut asked) = self.checks.asked(id) else { return };
        let mut submission = Submission::new(work, Vec::new());
        match submission.work {
            Work::Undo(_) => {
                (asked.undoes, asked.payload) = (Some(id), Payload::default());
                asked.options.windows.clear();
            }
            Work::Retry { .. } => submission.payload = asked.payload.clone(),
            _ => {}
        }
        self.submit(host, asked, submission);
    }

    fn command(&mut self, host: &mut Host, command: Command, request: NodeRequest) {
        log::debug!("{:#} the operator asks for {request:?}", host.now());
        self.checks.expect(command, host.ask(Request::Node(request)));
    }

    /// A person, or another client, changes the node in Ironic.
    fn meddle(&mut self, host: &Host, node: &str, change: impl FnOnce(&mut crate::sim::Node)) {
        log::debug!("{:#} a person changes {node}", host.now());
        truth(host, node, change);
        self.checks.note_meddling(node, host.now());
    }

    fn mend(&mut self, host: &Host, node: &str) {
        // Rebuilds of several nodes at once can jam a small pool, again and again.
        let is_busy = |node: &String| truth(host, node, |it| it.state == "deploying") == Some(true);
        let is_idle = !self.nodes.iter().any(is_busy)
            && truth(host, node, |it| !it.locked && !it.state.contains("wait")) == Some(true);
        let is_well = site::running_image(&host.world(), node).is_some()
            && !site::machine(&host.world(), node).is("maintenance");
        let (now, booted) = (host.now(), truth(host, node, |it| it.booted).flatten());
        let is_booting = booted.is_some_and(|at| now - at < site::BOOT);
        if is_idle && !is_well && !is_booting {
            self.meddle(host, node, |it| {
                it.fields["maintenance"] = false.into();
                it.fields["driver_info"] = json!({});
                it.fields["instance_info"] = json!({"image_source": FIRST_IMAGE});
            });
            host.world().provision(node, "rebuild");
        }
    }
}

impl Scene for Rollouts {
    fn settings(&self, random: &mut Rng) -> String {
        let (workers, queue) = (random.u8(1..4), random.u8(1..4));
        let drain = "before = ['hook', '{name}']\nafter = ['hook', '{name}']\non_failure = ['hook', '{name}']\ntimeout = 25";
        format!(
            "[nodes]\nendpoint = 'http://sim/baremetal'\nworkers = {workers}\nqueue = {queue}
             max_in_flight = 3\npoll_interval = 2\nsweep_interval = 20\nretry_deadline = 60
             settle_time = 5\nrequest_timeout = 10\nboot_time = 10\nready_timeout = 25
             [hooks.drain]\n{drain}\n[hooks.checked]\n{drain}\ncheck = ['hook', '{{name}}']\n"
        )
    }

    fn disturb(&mut self, host: &mut Host, random: &mut Rng) -> bool {
        let node = random.choice(&self.nodes).unwrap().clone();
        let halted = random.choice(halted_batches(host)).filter(|_| random.u8(..4) > 0);
        let id = halted.unwrap_or(self.checks.newest_batch().saturating_sub(random.u64(..2)));
        let names = vec![node.clone()];
        match random.u8(..36) {
            0..8 => self.start(host, random),
            8..14 => self.continue_batch(host, id, Work::Resume(id)),
            14..17 => self.continue_batch(host, id, Work::Undo(id)),
            17..19 => {
                self.continue_batch(host, id, Work::Retry { batch: id, includes_unknown: false })
            }
            19..21 => self.command(host, Command::Halt(id), NodeRequest::PauseBatch { id }),
            21..23 => self.command(host, Command::Halt(id), NodeRequest::CancelBatch { id }),
            23 => self.command(host, Command::Cancel(node), NodeRequest::Cancel { names }),
            24 => {
                self.command(host, Command::Other, NodeRequest::HandBack { names, is_done: false })
            }
            25 => self.meddle(host, &node, |it| it.fields["maintenance"] = true.into()),
            26 => self.meddle(host, &node, |it| it.power = Some("power off")),
            27 => self
                .meddle(host, &node, |it| it.fields["driver_info"] = json!({"lab_deploy": "fail"})),
            28 => {
                self.meddle(host, &node, |it| it.fields["driver_info"] = json!({"lab_bmc": "dead"}))
            }
            29 => {
                self.meddle(host, &node, |_| {});
                host.world().provision(&node, "rebuild");
            }
            _ => self.mend(host, &node),
        }
        false
    }

    fn judge(&mut self, host: &mut Host, call: &Call) {
        self.checks.take_answers(host);
        self.checks.judge_call(host, call);
    }

    fn check(&mut self, host: &mut Host) {
        self.checks.take_answers(host);
        self.checks.follow_world(host);
        let runs = std::mem::take(&mut host.world().site.runs);
        for run in runs {
            self.checks.judge_hook(host, &run);
        }
    }

    /// People mend every machine, and the operator follows the advice. Then every rollout has to end,
    /// and every node has to serve.
    fn heal(&mut self, host: &mut Host) -> Result<(), String> {
        host.world().site.fault_rate = 0;
        let now = host.now();
        let conductors = host.world().sim.settings.conductors;
        for index in 0..conductors {
            let conductor = &mut host.world().sim.conductor;
            if conductor.hosts[index].is_jammed() {
                conductor.kill(index, now);
                conductor.start(index, now);
            }
        }
        // With a clock that has been set back, the next window may be hours away.
        if self.calm_since.is_none() && !host.behind.is_zero() {
            for id in 1..=self.checks.newest_batch() {
                if self.checks.asked(id).is_some_and(|asked| !asked.options.windows.is_empty()) {
                    self.command(host, Command::Halt(id), NodeRequest::CancelBatch { id });
                }
            }
        }
        if now > *self.calm_since.get_or_insert(now) + Duration::from_mins(1) {
            self.checks.check_attention(host);
        }
        for node in self.nodes.clone() {
            truth(host, &node, |it| it.fields["driver_info"] = json!({}));
            if truth(host, &node, |it| it.is("maintenance") && it.state.contains("wait"))
                == Some(true)
            {
                self.meddle(host, &node, |it| it.fields["maintenance"] = false.into());
            }
            self.mend(host, &node);
        }
        let mut status = host.agent().status();
        // The first two stay until the next request is accepted, and the third until a person knows.
        let lasting = [
            FindingKind::Admission,
            FindingKind::Jammed,
            FindingKind::OfNode(Symptom::RepeatOffender),
        ];
        status.attention.retain(|finding| !lasting.contains(&finding.kind));
        for finding in &status.attention {
            match (
                finding.kind,
                finding.subject.strip_prefix("batch ").map(|id| id.parse().unwrap()),
            ) {
                // A failed node that people have rebuilt is refused, and a dead image fails again.
                (FindingKind::BatchPaused, Some(id)) if self.resumes < 12 => {
                    self.resumes += 1;
                    self.continue_batch(host, id, Work::Resume(id));
                }
                (FindingKind::BatchPaused, Some(id)) => {
                    self.command(host, Command::Halt(id), NodeRequest::CancelBatch { id })
                }
                // A hook that has failed is repeated only when a person asks.
                (FindingKind::OfNode(_), _)
                    if finding.cause.as_deref() == Some("not_handed_back") =>
                {
                    let names = vec![finding.subject.clone()];
                    self.command(
                        host,
                        Command::Other,
                        NodeRequest::HandBack { names, is_done: false },
                    );
                }
                _ => {}
            }
        }
        let drained = host.world().site.drained.clone();
        if pending(host) + drained.len() + status.attention.len() + self.checks.unanswered() > 0 {
            return Err(format!("{drained:?} are drained, and {:#?}", status.attention));
        }
        let is_marked = |node: &&String| {
            site::machine(&host.world(), node).fields["extra"].get(Mark::KEY).is_some()
        };
        if let Some(node) = self.nodes.iter().find(is_marked) {
            return Err(format!("{node} is still marked"));
        }
        self.checks.check_reports(host);
        Ok(())
    }
}
