//! The steps that interrupt a router: a hard reboot, a replacement, and the making of a new VM.
//!
//! ```text
//! Rebooting ------------------------------> Booting
//! Stopping -> Deleting -> (no server) -> Creating -> Booting -> Deleting, while boots are left
//! ```

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::facts::{Guest, Port, Server};
use super::machine::{Machine, NO_PORTS, Next, Situation};
use super::record::{Change, Record, Standing, State};
use crate::call::CallResult;
use crate::config::{Escalate, Router};
use crate::limits;
use crate::secret::Secret;
use crate::time::Time;

/// All that is needed to make the router's VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Blueprint {
    pub name: String,
    pub project: Option<String>,
    pub image: String,
    pub flavor: String,
    /// In base64, as Nova takes it.
    pub user_data: Option<Secret>,
    pub key_name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub tags: Vec<String>,
    pub zone: Option<String>,
    pub server_group: Option<String>,
    pub description: Option<String>,
    pub config_drive: bool,
    /// The old VM's ports, in the goal or not.
    pub ports: Vec<String>,
}

/// What to find out before a disruption.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Have the compute host answer a question.
    pub probe_host: bool,
    /// Networks that have to be visible, or else a refused attach was not the guest's fault.
    pub networks: Vec<String>,
    /// Draw up a blueprint.
    pub draft: bool,
    pub image: Option<String>,
}

/// The findings: a blueprint if one was asked for, or the reason to stay away.
pub type Clearance = Result<Option<Box<Blueprint>>, String>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Surgery {
    pub stage: Stage,
    pub since: Time,
    /// The operator asked for it.
    pub asked: bool,
    /// Calls made in this stage, or late looks that did not find the new server.
    pub tries: u32,
    /// The last of them provably had no effect.
    pub refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Rebooting,
    Stopping,
    Deleting,
    Creating,
    Booting,
}

impl Record {
    /// Gives up every plan to delete the VM, since it passes into other hands and may be another
    /// matter when it comes back. If it is gone already, its blueprint stays.
    pub fn stand_down(&mut self) {
        self.rebuild = None;
        let given_up = self.surgery.take_if(|surgery| surgery.stage != Stage::Creating);
        if given_up.is_some_and(|surgery| surgery.stage == Stage::Stopping) {
            self.blueprint = None;
        }
    }

    pub(super) fn operated(
        &mut self,
        spec: &Router,
        change: &Change,
        result: &CallResult,
        unclear: bool,
        now: Time,
    ) {
        let Some(surgery) = &mut self.surgery else { return };
        (surgery.since, surgery.refused) = (now, result.is_err() && !unclear);
        if let (Change::CreateServer { .. }, Ok(receipt)) = (change, result)
            && let Some(id) = &receipt.created
        {
            self.adopt(spec, id);
        }
    }
}

impl Machine<'_, '_> {
    /// The ports for a new VM. Nova boots only with ports that have an address; the others are
    /// plugged afterwards.
    pub(super) fn boot_ports(&self, blueprint: &Blueprint) -> Vec<&Port> {
        let Situation { spec, goal, view, .. } = self.at;
        let expected = goal.slots.iter().filter_map(|slot| slot.filled_by(&spec.name, view));
        let usable = expected.filter(|port| {
            port.is_free() || view.is_attached(port) || blueprint.ports.contains(&port.id)
        });
        let mut ports: Vec<&Port> = usable.collect();
        // Ports outside the goal were there first, most likely: the one that the VM was born with.
        let others = blueprint.ports.iter().filter(|id| !ports.iter().any(|port| port.id == **id));
        let others: Vec<_> = others.filter_map(|id| view.port(id)).collect();
        let first = usize::from(goal.management.is_some()).min(ports.len());
        ports.splice(first..first, others);
        ports.retain(|port| !port.fixed_ips.is_empty());
        ports
    }

    pub(super) fn operate(&mut self, stage: Stage, asked: bool, change: Change) -> Next {
        let tries =
            self.record.surgery.as_ref().filter(|it| it.stage == stage).map_or(0, |it| it.tries)
                + 1;
        self.record.surgery =
            Some(Surgery { stage, since: self.at.now, asked, tries, refused: false });
        let state = if stage == Stage::Rebooting { State::Rebooting } else { State::Replacing };
        self.enter(state, change.to_string(), Next::Call(change))
    }

    /// There is no server: makes one, if there is a way to and a boot left.
    pub fn create(&mut self) -> Next {
        let Situation { spec, goal, view, rules, .. } = self.at;
        if goal.server.is_some() && !view.is_close() {
            return Next::Look;
        }
        let missing = format!("server {} is not found", spec.server);
        let asked = self.record.rebuild.clone();
        let configured = spec.image.clone().zip(spec.flavor.clone()).map(|(image, flavor)| {
            let (name, user_data, key_name) =
                (spec.server.clone(), spec.user_data.clone().flatten(), spec.key_name.clone());
            Box::new(Blueprint {
                name,
                project: goal.project.clone(),
                image,
                flavor,
                user_data,
                key_name,
                ..Blueprint::default()
            })
        });
        let in_progress = self.record.blueprint.is_some();
        let Some(mut blueprint) = self.record.blueprint.clone().or(configured) else {
            if self.record.rebuild.take().is_some() {
                self.record.not_escalated =
                    Some(format!("{missing}, and the router has no image and flavor"));
            }
            return self.enter(State::Blocked, missing, Next::Rest);
        };
        if asked.is_none() && !self.record.boot_is_paid && self.record.boots >= rules.max_boots {
            return self.out_of_boots();
        }
        // A first VM harms nothing, and a router whose VM we deleted has to get one back.
        let may_wait = self.record.server.is_some() && !in_progress && asked.is_none();
        if let Some(veto) = self.at.fleet_veto.filter(|_| may_wait) {
            return self.enter(
                State::Blocked,
                format!("{missing}; not created: {veto}"),
                Next::Rest,
            );
        }
        if let Some(next) = self.not_yet(State::Replacing, "create the server", None) {
            return next;
        }
        // Nova's list may have missed the server, but then its ports still name it.
        let ports = self.boot_ports(&blueprint);
        let held = view.ports.iter().find(|port| {
            !port.is_free()
                && (!in_progress && !port.is_router_interface()
                    || blueprint.ports.contains(&port.id))
        });
        let lost =
            blueprint.ports.iter().find(|id| view.port(id).is_none()).filter(|_| ports.is_empty());
        let obstacle = match (held, goal.gaps.first().filter(|_| !in_progress)) {
            (Some(port), _) => {
                Some(format!("port {} is still held by {}", port.label(), port.device_id))
            }
            (_, Some(gap)) => Some(gap.clone()),
            _ if ports.is_empty() => {
                Some(lost.map_or("it has no port with an address".into(), |id| {
                    format!("port {id} is not found")
                }))
            }
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            let Record { state, since, .. } = *self.record;
            let reason = format!("{missing}; not created: {obstacle}");
            // Nova may take a moment to give back the ports of the old VM.
            return match state == State::Replacing && self.at.now - since < rules.boot_timeout {
                true => self.enter(state, reason, self.watch(since)),
                false => self.enter(State::Blocked, reason, Next::Rest),
            };
        }
        let ports: Vec<String> = ports.iter().map(|port| port.id.clone()).collect();
        if let Some(rebuild) = self.record.rebuild.take() {
            blueprint.image = rebuild.image.unwrap_or(blueprint.image);
            (self.record.boots, self.record.boot_is_paid) = (0, false);
        }
        blueprint.ports.clone_from(&ports);
        self.record.boots += u32::from(!std::mem::take(&mut self.record.boot_is_paid));
        (self.record.server, self.record.blueprint) = (None, Some(blueprint.clone()));
        self.operate(Stage::Creating, asked.is_some(), Change::CreateServer { blueprint, ports })
    }

    fn out_of_boots(&mut self) -> Next {
        let cause =
            self.record.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        self.enter(
            State::Blocked,
            format!("{} boots have failed (max_boots){cause}", self.record.boots),
            Next::Rest,
        )
    }

    /// Moves a surgery on. `None` if there is none, or it is over.
    pub fn continue_surgery(&mut self) -> Option<Next> {
        let Surgery { stage, since, asked, tries, refused } = self.record.surgery.clone()?;
        let Situation { view, rules, now, .. } = self.at;
        // What a surgery waits for is absence or failure, which no listing can prove.
        if !view.is_close() {
            return Some(Next::Look);
        }
        let late = *now - since >= rules.boot_timeout;
        let wait = |machine: &mut Self, state, what: &str| {
            Some(machine.enter(
                state,
                format!("waiting for the server to {what}"),
                machine.watch(since),
            ))
        };
        let Some(server) = &view.server else {
            // With its id unheard, only a list can show the new server, and one list proves little.
            if stage == Stage::Creating && !refused && !(late && tries > limits::UNCLEAR_CALLS) {
                self.record.surgery.iter_mut().for_each(|it| it.tries += u32::from(late));
                return wait(self, State::Replacing, "appear");
            }
            self.record.surgery = None;
            return None;
        };
        let is_idle = server.task.is_none();
        match stage {
            Stage::Rebooting if refused => self.abandon("the reboot was refused"),
            Stage::Rebooting if !is_idle && !late => wait(self, State::Rebooting, "reboot"),
            Stage::Rebooting | Stage::Creating => {
                if stage == Stage::Creating {
                    self.born(server);
                }
                self.record.surgery = Some(Surgery {
                    stage: Stage::Booting,
                    since: *now,
                    asked,
                    tries: 0,
                    refused: false,
                });
                self.continue_surgery()
            }
            Stage::Booting => self.check_boot(server, since, late),
            Stage::Stopping if refused => self.abandon("the stop was refused"),
            Stage::Stopping if server.status == "SHUTOFF" && is_idle || late && asked => {
                self.delete(server, asked)
            }
            Stage::Stopping if late => {
                self.abandon("the server did not stop, so it was not deleted")
            }
            Stage::Stopping => wait(self, State::Replacing, "stop"),
            // A repeat of a delete that hangs would complete without the host, whose guest may still run.
            Stage::Deleting if !is_idle || !(refused || late) => wait(self, State::Replacing, "go"),
            Stage::Deleting if tries < limits::UNCLEAR_CALLS => self.delete(server, asked),
            Stage::Deleting => self.abandon("the server could not be deleted"),
        }
    }

    fn born(&mut self, server: &Server) {
        let record = &mut *self.record;
        record.adopt(self.at.spec, &server.id);
        let booted = record.blueprint.iter().flat_map(|blueprint| &blueprint.ports);
        let known: Vec<_> = booted.filter(|id| record.managed.contains_key(*id)).cloned().collect();
        record.managed.extend(known.into_iter().map(|id| (id, Standing::Plugged)));
        record.born_here = record
            .blueprint
            .as_ref()
            .is_some_and(|it| it.user_data == self.at.spec.user_data.clone().flatten());
        (record.pushed, record.hotplug) = (None, None);
        // A new VM has to get its other ports now. The boot counter bounds these extra rounds.
        record.replugs.end_cooldown();
        record.pushes.end_cooldown();
    }

    fn check_boot(&mut self, server: &Server, since: Time, late: bool) -> Option<Next> {
        let Situation { spec, view, rules, .. } = self.at;
        let is_new = self.record.blueprint.is_some();
        let is_up = server.outage().is_none();
        let answers = !matches!(view.guest, Guest::Silent(_));
        let failed = server.status == "ERROR" || late && is_up && !answers;
        if is_up && answers || self.record.rebuild.is_some() || !is_new && (failed || late) {
            (self.record.surgery, self.record.unseen_since) = (None, None);
            self.record.blueprint.take_if(|_| is_up && answers);
            return None;
        }
        if !failed && late {
            let outage = server.outage().unwrap_or_default();
            let reason = format!("no boot within boot_timeout: {outage}");
            return Some(self.enter(State::Blocked, reason, Next::Rest));
        } else if !failed {
            let state = if is_new { State::Replacing } else { State::Rebooting };
            return Some(self.enter(state, "waiting for the server to boot", self.watch(since)));
        }
        let cause =
            if is_up { "the new guest does not answer" } else { "the new server is in ERROR" };
        self.record.last_error = Some(cause.into());
        if self.record.boots >= rules.max_boots {
            return Some(self.out_of_boots());
        }
        // A server in ERROR never ran. One that runs may be routing, whatever its driver says.
        let probe = Plan { probe_host: true, ..Plan::default() };
        let consent = match self.veto(server, false) {
            _ if !is_up => self.at.fleet_veto.map_or(Ok(()), |veto| Err(veto.into())),
            _ if spec.policy.escalate != Escalate::Replace => {
                Err("escalate does not allow it".into())
            }
            Err(veto) => Err(veto),
            Ok(()) => match self.findings(&probe) {
                Some(clearance) => clearance.map(drop),
                None => return Some(Next::Examine(probe)),
            },
        };
        match consent {
            Ok(()) => self.delete(server, false).inspect(|next| {
                if matches!(next, Next::Call(_)) {
                    (self.record.boots, self.record.boot_is_paid) = (self.record.boots + 1, true);
                }
            }),
            Err(why) => Some(self.enter(
                State::Blocked,
                format!("{cause}; not replaced: {why}"),
                Next::Rest,
            )),
        }
    }

    fn delete(&mut self, server: &Server, asked: bool) -> Option<Next> {
        if self.at.view.ports.is_empty() {
            return Some(self.enter(State::Replacing, NO_PORTS, Next::Rest));
        }
        let not_yet = self.not_yet(State::Replacing, "delete the server", Some(server));
        Some(not_yet.unwrap_or_else(|| self.operate(Stage::Deleting, asked, Change::DeleteServer)))
    }

    /// A stopped VM keeps its blueprint, in case its delete completes after all.
    fn abandon(&mut self, why: &str) -> Option<Next> {
        let cause =
            self.record.last_error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        self.record.not_escalated = Some(format!("{why}{cause}"));
        if self.record.surgery.take().is_some_and(|it| it.stage != Stage::Deleting) {
            self.record.blueprint = None;
        }
        None
    }
}
