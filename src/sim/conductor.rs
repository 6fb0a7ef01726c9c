//! Ironic's conductors: the provision state machine, the locks, and worker pools that can jam.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde_json::{Value, json};

use super::Settings;
use super::agenda::Agenda;
use super::call::{Ids, text};
use super::host::Host;
use super::ramdisk::{MachineFault, Run};
use crate::time::Time;

/// Nodes in each state that one start of the conductor rescues: `periodic_max_workers`.
const HEALED_PER_STATE: usize = 8;
/// Between looks at a wait that is overdue but cannot be ended.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Entries that a node's history keeps: `node_history_max_entries`.
const HISTORY_ENTRIES: usize = 300;

/// An error in a node's history.
pub struct HistoryEntry {
    pub uuid: String,
    pub time: Time,
    pub state: &'static str,
    pub event: String,
}

#[derive(Default)]
pub struct Node {
    pub uuid: String,
    /// Its conductor's place in [`Conductor::hosts`].
    pub host: usize,
    pub state: &'static str,
    pub target: Option<&'static str>,
    pub moved: Option<Time>,
    pub locked: bool,
    pub last_error: Option<String>,
    pub power: Option<&'static str>,
    pub target_power: Option<&'static str>,
    /// Those fields that a client may write, as far as they are set. Always an object.
    pub fields: Value,
    /// Oldest first.
    pub history: VecDeque<HistoryEntry>,
    pub machine_fault: MachineFault,
    /// What the last deploy wrote, whatever the record has said since.
    pub image_on_disk: Value,
    /// When the machine last began to boot from its disk.
    pub booted: Option<Time>,
    /// The steps of the manual cleaning that was last asked for.
    pub manual_steps: Vec<Value>,
    /// Those of the cleaning that runs, or that has failed.
    pub clean_steps: Vec<Value>,
    pub deploy_began: Option<Time>,
    pub cleaning_began: Option<Time>,
    /// A deploy has written to its disks since they were last erased.
    pub has_data: bool,
    pub run: Option<Run>,
    pub last_heartbeat: Option<Time>,
}

impl Node {
    pub fn is(&self, flag: &str) -> bool {
        self.fields[flag] == true
    }
}

/// Where `verb` leads from `state`: the next state and the target.
pub fn transition(state: &str, verb: &str) -> Option<(&'static str, &'static str)> {
    let rescued = matches!(state, "rescue" | "rescue failed" | "unrescue failed");
    let occupied = rescued || matches!(state, "active" | "service failed");
    Some(match (verb, state) {
        ("manage", "enroll") => ("verifying", "manageable"),
        ("manage", "available" | "cleaning" | "clean failed")
        | ("manage", "inspect failed" | "adopt failed") => ("manageable", "manageable"),
        ("provide", "manageable") => ("cleaning", "available"),
        ("clean", "manageable") => ("cleaning", "manageable"),
        ("inspect", "manageable" | "inspect failed") => ("inspecting", "manageable"),
        ("adopt", "manageable" | "adopt failed") => ("adopting", "active"),
        ("active", "available" | "deploy failed")
        | ("rebuild", "active" | "error" | "deploy failed") => ("deploying", "active"),
        ("deleted", "error" | "deploy failed" | "wait call-back") => ("deleting", "available"),
        ("deleted", _) if occupied => ("deleting", "available"),
        ("rescue", _) if occupied => ("rescuing", "rescue"),
        ("unrescue", _) if rescued => ("unrescuing", "active"),
        ("service", "active" | "service failed") => ("servicing", "active"),
        ("abort", "service failed") => ("active", "active"),
        ("unhold", "deploy hold") => ("wait call-back", "active"),
        ("abort", "wait call-back" | "deploy hold") => ("deploy failed", "active"),
        ("abort", "clean wait") => ("clean failed", "available"),
        ("abort", "inspect wait") => ("inspect failed", "manageable"),
        _ => return None,
    })
}

/// Where a node ends up when its work, or its wait, fails.
fn failed(state: &str) -> &'static str {
    match state {
        "deploying" | "wait call-back" => "deploy failed",
        "cleaning" | "clean wait" => "clean failed",
        "inspecting" | "inspect wait" => "inspect failed",
        "verifying" => "enroll",
        "adopting" => "adopt failed",
        "rescuing" => "rescue failed",
        "unrescuing" => "unrescue failed",
        "servicing" => "service failed",
        _ => "error",
    }
}

/// Such a node passes through `cleaning`, and boots no ramdisk.
fn skips_cleaning(node: &Node) -> bool {
    node.target == Some("available") && node.fields["automated_clean"] == false
}

/// What entering `state` does to the machine's disks, and to the traces that Ironic keeps of that.
fn note_disks(node: &mut Node, state: &str, now: Time) {
    let was_cleaning = matches!(node.state, "cleaning" | "clean wait");
    let is_automated = node.target != Some("manageable") || node.state == "deleting";
    match state {
        "deploying" => (node.deploy_began, node.has_data) = (Some(now), true),
        "cleaning" if was_cleaning || skips_cleaning(node) => {}
        "cleaning" => {
            let automated =
                ["erase_devices_metadata", "erase_devices"].map(|name| json!({"step": name}));
            node.clean_steps =
                if is_automated { automated.into() } else { node.manual_steps.clone() };
            node.cleaning_began = Some(now);
        }
        "available" | "manageable"
            if was_cleaning
                && node.target == Some(state)
                && node.cleaning_began >= node.deploy_began =>
        {
            node.has_data &= !node.clean_steps.iter().any(|it| it["step"] == "erase_devices");
            node.clean_steps.clear();
        }
        _ => {}
    }
}

/// Whether a node in `state` needs a worker and a lock.
pub fn working(state: &str) -> bool {
    state.ends_with("ing")
}

enum Event {
    StepDone,
    PowerDone,
    /// The wait that began at this time has lasted too long.
    Overdue(Time),
    /// The ramdisk of the run with this id calls.
    Heartbeat(u64),
    /// The worker that took a heartbeat found nothing to do.
    HeartbeatDone,
    PowerSync,
}

/// The pool had no room.
pub struct NoFreeWorker;

pub struct Conductor {
    /// By number, which is the order of creation.
    pub nodes: BTreeMap<u64, Node>,
    /// The numbers by UUID and by name.
    pub numbers: BTreeMap<String, u64>,
    /// The numbers in order of `provision_updated_at`.
    pub by_move: BTreeSet<(Option<Time>, u64)>,
    pub hosts: Vec<Host>,
    created: u64,
    runs: u64,
    errors: u64,
    agenda: Agenda<(u64, Event)>,
    settings: Settings,
    ids: Ids,
}

impl Conductor {
    pub fn new(settings: &Settings, ids: Ids) -> Self {
        Self {
            nodes: BTreeMap::new(),
            numbers: BTreeMap::new(),
            by_move: BTreeSet::new(),
            hosts: (0..settings.conductors).map(|index| Host::new(index, settings)).collect(),
            created: 0,
            runs: 0,
            errors: 0,
            agenda: Agenda::new(),
            settings: settings.clone(),
            ids,
        }
    }

    pub fn seed(&mut self, count: usize) -> Vec<String> {
        let names = (0..).map(|index| format!("node-{index:04}"));
        let names: Vec<_> = names.filter(|n| !self.numbers.contains_key(n)).take(count).collect();
        for (index, name) in names.iter().enumerate() {
            let image = json!({"image_source": "file:///lab.img", "image_type": "whole-disk"});
            let group = &self.hosts[index % self.hosts.len()].group;
            let fields = json!({
                "name": name, "driver": "fake-hardware", "instance_info": image, "conductor_group": group,
            });
            self.create(fields, "available");
        }
        names
    }

    pub fn create(&mut self, mut fields: Value, state: &'static str) -> u64 {
        if fields["deploy_interface"].is_null() {
            fields["deploy_interface"] = json!("fake");
        }
        self.created += 1;
        let uuid = fields["uuid"].as_str().map_or_else(|| self.ids.uuid(), Into::into);
        let group = text(&fields["conductor_group"]);
        let host = self.hosts.iter().position(|host| host.group == group).unwrap_or(0);
        self.insert(self.created, Node { uuid, host, state, fields, ..Node::default() });
        self.created
    }

    fn insert(&mut self, number: u64, node: Node) {
        self.numbers.insert(node.uuid.clone(), number);
        self.numbers.extend(node.fields["name"].as_str().map(|name| (name.into(), number)));
        self.by_move.insert((node.moved, number));
        self.nodes.insert(number, node);
    }

    pub fn remove(&mut self, number: u64) -> Option<Node> {
        let node = self.nodes.remove(&number)?;
        self.numbers.remove(&node.uuid);
        self.numbers.remove(text(&node.fields["name"]));
        self.by_move.remove(&(node.moved, number));
        Some(node)
    }

    /// Changes a node, and keeps the indexes true.
    pub fn edit(&mut self, number: u64, change: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.remove(number) {
            change(&mut node);
            self.insert(number, node);
        }
    }

    pub fn host_of(&self, number: u64) -> &Host {
        &self.hosts[self.nodes[&number].host]
    }

    fn host_mut(&mut self, number: u64) -> &mut Host {
        &mut self.hosts[self.nodes[&number].host]
    }

    /// The name of the work, if `verb` would pass `max_concurrent_deploy` or `max_concurrent_clean`.
    pub fn limit_reached(&self, verb: &str) -> Option<&'static str> {
        let deploying: &[&str] = &["deploying", "wait call-back"];
        let cleaning: &[&str] = &["deleting", "cleaning", "clean wait"];
        let (work, states, limit) = match verb {
            "active" | "rebuild" => {
                ("provisioning", deploying, self.settings.max_concurrent_deploy?)
            }
            "deleted" => ("unprovisioning", cleaning, self.settings.max_concurrent_clean?),
            "clean" => ("cleaning", cleaning, self.settings.max_concurrent_clean?),
            _ => return None,
        };
        let count = self.nodes.values().filter(|node| states.contains(&node.state)).count();
        (count >= limit).then_some(work)
    }

    /// Sets `last_error`, and adds it to the history, where it outlasts power sync.
    fn record_error(&mut self, number: u64, error: String, now: Time) {
        let Some(node) = self.nodes.get_mut(&number) else { return };
        if node.history.len() == HISTORY_ENTRIES {
            node.history.pop_front();
        }
        self.errors += 1;
        let uuid = format!("00000000-0000-4000-8000-{:012x}", self.errors);
        let entry = HistoryEntry { uuid, time: now, state: node.state, event: error.clone() };
        node.history.push_back(entry);
        node.last_error = Some(error);
        if let Some(interval) =
            self.settings.power_sync_interval.filter(|_| self.settings.api >= 101)
        {
            self.agenda.add(now + interval, (number, Event::PowerSync));
        }
    }

    /// Takes a worker for a client's request.
    fn take_worker(&mut self, number: u64, now: Time) -> Result<(), NoFreeWorker> {
        if self.host_of(number).is_jammed() {
            self.record_error(number, "No free conductor workers available".into(), now);
            return Err(NoFreeWorker);
        }
        self.edit(number, |node| node.last_error = None);
        self.host_mut(number).take_thread();
        Ok(())
    }

    /// Takes the step that [`transition`] gave.
    pub fn provision(
        &mut self,
        number: u64,
        (state, target): (&'static str, &'static str),
        now: Time,
    ) -> Result<(), NoFreeWorker> {
        if working(state) {
            // A refusal is rolled back, but the time of the attempt stays.
            self.edit(number, |node| node.moved = Some(now));
            self.take_worker(number, now)?;
        }
        match state.strip_suffix(" failed") {
            Some(work) => {
                self.record_error(number, format!("By request, the {work} was aborted."), now);
            }
            None if state == "active" => {
                self.edit(number, |node| (node.target, node.run) = (Some(target), None));
                let error = "By request, the service operation was aborted";
                self.record_error(number, error.into(), now);
            }
            None => self.edit(number, |node| (node.target, node.run) = (Some(target), None)),
        }
        self.enter(number, state, now);
        Ok(())
    }

    pub fn power(&mut self, number: u64, to: &'static str, now: Time) -> Result<(), NoFreeWorker> {
        self.take_worker(number, now)?;
        self.edit(number, |node| (node.locked, node.target_power) = (true, Some(to)));
        self.agenda.add(now + self.settings.step_time, (number, Event::PowerDone));
        Ok(())
    }

    fn enter(&mut self, number: u64, state: &'static str, now: Time) {
        self.edit(number, |node| {
            note_disks(node, state, now);
            (node.state, node.moved, node.locked) = (state, Some(now), working(state));
            if node.target == Some(state) || matches!(state, "error" | "enroll") {
                node.target = None;
            }
        });
        self.start_run(number);
        let run = self.nodes.get(&number).and_then(|node| node.run.as_ref());
        let hold = run.map(|run| run.current.hold);
        let Settings { deploy_time, step_time, callback_timeout, .. } = self.settings;
        let (time, event) = match state {
            "deploying" | "deleting" => (hold.unwrap_or(deploy_time), Event::StepDone),
            _ if working(state) => (hold.unwrap_or(step_time), Event::StepDone),
            _ if state.contains("wait") => (callback_timeout, Event::Overdue(now)),
            _ => return,
        };
        self.agenda.add(now + time, (number, event));
    }

    /// Plans the parts of a deploy or a cleaning that has just begun, if ramdisks are simulated.
    fn start_run(&mut self, number: u64) {
        let Some(times) = self.settings.ramdisk else { return };
        let Some(node) = self.nodes.get_mut(&number).filter(|node| node.run.is_none()) else {
            return;
        };
        self.runs += 1;
        let manual_steps =
            if node.target == Some("manageable") { &node.manual_steps[..] } else { &[] };
        node.run = match node.state {
            "deploying" => Some(Run::deploy(self.runs, times, &self.settings)),
            "cleaning" if !skips_cleaning(node) => {
                Some(Run::clean(self.runs, times, &self.settings, manual_steps))
            }
            _ => None,
        };
    }

    /// Takes a heartbeat. A conductor that is jammed or dead refuses it, which leaves no trace.
    fn heartbeat(&mut self, number: u64, run_id: u64, now: Time) {
        let is_refused = self.host_of(number).is_stalled();
        let Some(times) = self.settings.ramdisk else { return };
        let Some(node) = self.nodes.get_mut(&number) else { return };
        let is_in_maintenance = node.is("maintenance");
        let Some(run) = node.run.as_mut().filter(|run| run.id == run_id) else { return };
        let (resumed, step_fault) = match node.state {
            "wait call-back" | "deploying" => ("deploying", MachineFault::WriteFail),
            "clean wait" | "cleaning" => ("cleaning", MachineFault::CleanFail),
            _ => return,
        };
        self.agenda.add(now + times.heartbeat, (number, Event::Heartbeat(run_id)));
        if is_refused || node.locked || node.machine_fault == MachineFault::NoBoot {
            return;
        }
        node.last_heartbeat = Some(now);
        if is_in_maintenance || working(node.state) {
            return;
        }
        let is_stalled = run.booted && node.machine_fault == MachineFault::Stall;
        if is_stalled || run.ready > Some(now) {
            self.edit(number, |node| (node.moved, node.locked) = (Some(now), true));
            self.agenda.add(now + self.settings.step_time, (number, Event::HeartbeatDone));
            self.host_mut(number).take_thread();
        } else if run.booted && node.machine_fault == step_fault {
            let step = text(&run.current.step["step"]);
            let kind = if resumed == "cleaning" { "Clean" } else { "Deploy" };
            let error = format!(
                "{kind} step deploy.{step} failed on node {}. input/output error",
                node.uuid
            );
            self.fail(number, error, now);
        } else if let Some(part) = run.rest.pop_front() {
            run.current = part;
            run.booted = true;
            self.host_mut(number).take_thread();
            self.enter(number, resumed, now);
        }
    }

    /// Erases `last_error`, or tries again later if power sync would pass over the node.
    fn sync_power(&mut self, number: u64, now: Time) {
        let is_stalled = self.host_of(number).is_stalled();
        let Some(interval) = self.settings.power_sync_interval else { return };
        let Some(node) = self.nodes.get_mut(&number) else { return };
        let is_excluded =
            matches!(node.state, "wait call-back" | "clean wait" | "enroll" | "adopt failed");
        if !(is_stalled || is_excluded || node.locked || node.is("maintenance")) {
            node.last_error = None;
        } else if node.last_error.is_some() {
            self.agenda.add(now + interval, (number, Event::PowerSync));
        }
    }

    fn fail(&mut self, number: u64, error: String, now: Time) {
        self.record_error(number, error, now);
        let Some(node) = self.nodes.get_mut(&number) else { return };
        let state = failed(node.state);
        self.enter(number, state, now);
    }

    pub fn advance(&mut self, now: Time) {
        while let Some((time, (number, event))) = self.agenda.due(now) {
            let Some(node) = self.nodes.get_mut(&number) else { continue };
            let stalled = self.hosts[node.host].is_stalled();
            match event {
                Event::StepDone => self.finish_step(number, time),
                Event::PowerDone => {
                    (node.locked, node.power, node.booted) =
                        (false, node.target_power.take(), Some(time));
                    self.host_mut(number).free_thread();
                }
                Event::Heartbeat(run_id) => self.heartbeat(number, run_id, time),
                Event::HeartbeatDone => {
                    node.locked = false;
                    self.host_mut(number).free_thread();
                }
                Event::PowerSync => self.sync_power(number, time),
                Event::Overdue(_) if !node.state.contains("wait") => {}
                Event::Overdue(since) if node.moved > Some(since) => {
                    let moved = node.moved.unwrap_or(since);
                    let due = moved + self.settings.callback_timeout;
                    self.agenda.add(due, (number, Event::Overdue(moved)));
                }
                Event::Overdue(_) if stalled || node.locked || node.is("maintenance") => {
                    self.agenda.add(now + CHECK_INTERVAL, (number, event));
                }
                Event::Overdue(_) => {
                    self.fail(number, "Timeout reached while waiting for callback".into(), time);
                }
            }
        }
    }

    fn finish_step(&mut self, number: u64, now: Time) {
        let Some(node) = self.nodes.get_mut(&number) else { return };
        let (fault, waiting) = match node.state {
            "deploying" => ("lab_deploy", Some("wait call-back")),
            "cleaning" => ("lab_clean", Some("clean wait")),
            "inspecting" => ("lab_inspect", Some("inspect wait")),
            "deleting" => ("lab_undeploy", None),
            _ => ("", None),
        };
        let tearing_down = node.state == "deleting";
        if node.state == "deploying" {
            node.image_on_disk = node.fields["instance_info"]["image_source"].clone();
            (node.power, node.booted) = (node.power.and(Some("power on")), Some(now));
        }
        if tearing_down {
            node.fields["instance_info"] = json!({});
            node.fields["instance_uuid"] = Value::Null;
            node.target = node
                .target
                .map(|target| if node.fields["retired"] == true { "manageable" } else { target });
        }
        let target = node.target.unwrap_or("error");
        match (text(&node.fields["driver_info"][fault]), waiting) {
            ("fail", _) => {
                let error = node.fields["driver_info"]["lab_error"].as_str().map(String::from);
                self.fail(number, error.unwrap_or(format!("{fault} is set to fail")), now);
            }
            ("wait", Some(waiting)) => self.enter(number, waiting, now),
            ("hold", Some("wait call-back")) => self.enter(number, "deploy hold", now),
            // The same worker goes on to clean.
            _ if tearing_down => return self.enter(number, "cleaning", now),
            (_, Some(waiting)) => self.finish_part(number, waiting, target, now),
            _ => self.enter(number, target, now),
        }
        self.host_mut(number).free_thread();
    }

    /// Leaves the node to wait for its ramdisk or, if nothing is left to do, at its target.
    fn finish_part(&mut self, number: u64, waiting: &'static str, target: &'static str, now: Time) {
        let Some(node) = self.nodes.get_mut(&number) else { return };
        if let Some(run) = &mut node.run
            && let Some(wait) = run.current.wait
        {
            if !run.booted {
                self.agenda.add(now + wait, (number, Event::Heartbeat(run.id)));
            }
            run.ready = Some(now + wait);
            self.enter(number, waiting, now);
        } else {
            node.run = None;
            self.enter(number, target, now);
        }
    }

    pub fn kill(&mut self, host: usize, now: Time) {
        self.hosts[host].kill(now);
        self.agenda.retain(|(number, event)| {
            self.nodes.get(number).is_some_and(|node| node.host != host)
                || matches!(event, Event::Overdue(_) | Event::Heartbeat(_) | Event::PowerSync)
        });
    }

    /// Clears every lock, but fails only the first few nodes of each interrupted state.
    pub fn start(&mut self, host: usize, now: Time) {
        if self.hosts[host].killed.take().is_none() {
            return;
        }
        let mut interrupted = BTreeMap::<_, Vec<u64>>::new();
        for (&number, node) in self.nodes.iter_mut().filter(|(_, node)| node.host == host) {
            node.locked = false;
            if node.target_power.take().is_some() {
                node.last_error = Some("Pending power operation was aborted by a restart".into());
            }
            if working(node.state) {
                interrupted.entry(node.state).or_default().push(number);
            }
        }
        for (state, numbers) in interrupted {
            for &number in numbers.iter().take(HEALED_PER_STATE) {
                let name = &self.hosts[host].name;
                let error = format!("The {state} state can't be resumed by conductor {name}.");
                self.fail(number, error + " Moving to a fail state.", now);
            }
        }
    }
}
