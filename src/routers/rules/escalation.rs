//! Whether a router's VM may be rebooted or replaced, and the first call if so.

use super::facts::{Port, Server};
use super::machine::{Machine, Next, Situation};
use super::ports::{Diagnosis, has_worked};
use super::record::{Change, Standing};
use super::surgery::{Clearance, Plan, Stage};
use crate::config::Escalate;

impl Machine<'_, '_> {
    /// Disrupts the VM after a failed round, if that is allowed and can help. The error is the
    /// reason why not, where one is owed.
    pub fn escalate(
        &mut self,
        server: &Server,
        diagnosis: &Diagnosis<'_>,
    ) -> Result<Next, Option<String>> {
        let Situation { spec, rules, view, .. } = self.at;
        let round = self.record.replugs.failed_rounds();
        if spec.policy.escalate == Escalate::Never {
            return Err(None);
        }
        if self.record.escalated_round >= round {
            return Err(self.record.not_escalated.clone());
        }
        let hotplugs = || {
            diagnosis
                .calls
                .iter()
                .filter(|call| matches!(call, Change::Attach { .. } | Change::Detach { .. }))
        };
        let guest_lacks = diagnosis.unseen.iter().any(|port| port.is_active());
        if !(guest_lacks || self.record.hypervisor_refused && hotplugs().next().is_some()) {
            return Err(Some("neither a reboot nor a new VM cures this".into()));
        }
        if let Some(port) = view.attached().find(|port| !has_worked(port, self.record)) {
            return Err(Some(format!(
                "port {} may be unbound, and the VM would not come back",
                port.label()
            )));
        }
        let reboot = self.record.reboots < rules.max_reboots;
        if !reboot
            && (spec.policy.escalate == Escalate::Reboot || self.record.boots >= rules.max_boots)
        {
            return Err(Some("every reboot and replacement allowed has been tried".into()));
        }
        self.veto(server, false).map_err(Some)?;
        let networks = hotplugs()
            .filter_map(|call| view.port(call.subject()?))
            .map(|port| port.network_id.clone())
            .collect();
        let begun = self.begin(
            server,
            Plan { probe_host: true, networks, draft: !reboot, image: None },
            false,
        );
        if !matches!(begun, Ok(Next::Examine(_))) {
            self.record.escalated_round = round;
            self.record.not_escalated = begun.as_ref().err().cloned();
        }
        begun.map_err(Some)
    }

    /// Carries out the operator's `router rebuild`, or drops it with the reason.
    pub fn rebuild(&mut self, server: &Server) -> Option<Next> {
        let image = self.record.rebuild.as_ref()?.image.clone();
        if let Some(halt) = self.at.halt {
            return Some(self.enter(
                self.record.state,
                format!("{halt}; would replace the server"),
                Next::Rest,
            ));
        }
        let plan = Plan { draft: true, image, ..Plan::default() };
        let begun = self.veto(server, true).and_then(|()| self.begin(server, plan, true));
        if !matches!(begun, Ok(Next::Examine(_))) {
            self.record.rebuild = None;
            self.record.not_escalated = begun.as_ref().err().cloned();
        }
        begun.ok()
    }

    pub(super) fn veto(&self, server: &Server, asked: bool) -> Result<(), String> {
        let locked = server.locked.then_some("the server is locked");
        let busy = server.task.as_ref().map(|_| "the server is busy");
        // A server that is off carries no traffic that its partner would have to take over.
        let pair = self.at.pair_veto.filter(|_| !["ERROR", "SHUTOFF"].contains(&&*server.status));
        let vetoes = [locked, busy, self.hold(), pair, self.at.fleet_veto.filter(|_| !asked)];
        vetoes.into_iter().flatten().next().map_or(Ok(()), |veto| Err(veto.into()))
    }

    /// What the examination found, if it has just been made, and for this very plan.
    pub(super) fn findings(&self, plan: &Plan) -> Option<Clearance> {
        self.at.examined.filter(|(made, _)| made == plan).map(|(_, found)| found.clone())
    }

    /// Asks for the examination, and when that has passed, charges and makes the first call.
    fn begin(&mut self, server: &Server, plan: Plan, asked: bool) -> Result<Next, String> {
        if let Some(port) =
            self.at.view.attached().find(|port| plan.draft && !self.outlives(port, server))
        {
            return Err(format!("Nova may delete port {} with the server", port.label()));
        }
        let Some(clearance) = self.findings(&plan) else { return Ok(Next::Examine(plan)) };
        let Some(mut blueprint) = clearance? else {
            (self.record.reboots, self.record.blueprint) = (self.record.reboots + 1, None);
            return Ok(self.operate(Stage::Rebooting, asked, Change::Reboot));
        };
        // A server that failed to boot has given its ports back.
        blueprint.ports = self.record.blueprint.iter().flat_map(|it| it.ports.clone()).collect();
        if self.at.view.attached().next().is_some() {
            blueprint.ports = self.at.view.attached().map(|port| port.id.clone()).collect();
        }
        if self.boot_ports(&blueprint).is_empty() {
            return Err("it has no port with an address to boot a new VM with".into());
        }
        self.record.blueprint = Some(blueprint);
        self.record.boots = if asked { 1 } else { self.record.boots + 1 };
        self.record.boot_is_paid = true;
        Ok(match server.status.as_str() {
            "ACTIVE" => self.operate(Stage::Stopping, asked, Change::Stop),
            _ => self.operate(Stage::Deleting, asked, Change::DeleteServer),
        })
    }

    /// Nova deletes, with a server, the ports that it made for it or failed to bind to it. It does
    /// not say which those are, but it cannot have made a port that is older than the server.
    fn outlives(&self, port: &Port, server: &Server) -> bool {
        let is_older = port
            .created_at
            .zip(server.created)
            .is_some_and(|(made, born)| made < born || made == born && !port.name.is_empty());
        match self.record.managed.get(&port.id) {
            Some(Standing::Plugged) => true,
            Some(Standing::BindingFailed | Standing::Doubtful) => false,
            _ => {
                has_worked(port, self.record) && (is_older || port.was_made_for(&self.at.spec.name))
            }
        }
    }
}
