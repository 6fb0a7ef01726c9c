//! What the node lane tells an operator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Nodes;
use super::fleet::Known;
use crate::api::{
    ConductorStatus, Explanation, Failure, Filter, Finding, JobReport, Lane, NodeReport,
    NodesStatus, Status,
};
use crate::budget::Budget;
use crate::engine::Context;
use crate::limits;
use crate::nodes::ironic::ReadError;
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::rules::ring::Scope;
use crate::nodes::rules::{Node, State, advice};
use crate::time::Time;

impl Nodes {
    /// The provision state and target that the node's job gives it, until a reading shows Ironic's.
    fn mark(&self, known: &Known) -> Option<(State, State)> {
        let job = self.job_of(&known.node.uuid)?;
        let is_overtaken = matches!(job.phase, Phase::Running { at } if known.age.asked > at);
        job.verb.mark(&job.before.state).filter(|_| !is_overtaken)
    }

    fn describe(&self, known: &Known) -> NodeReport {
        let mut node = Node::clone(&known.node);
        if let Some((state, target)) = self.mark(known) {
            (node.provision_state, node.target_provision_state) = (state, Some(target));
        }
        let job = self.job_of(&node.uuid).map(|job| JobReport {
            verb: job.verb,
            batch: job.batches[0],
            phase: phase(job).into(),
            accepted: job.accepted,
            detail: job.hitch.clone(),
        });
        NodeReport {
            node,
            job,
            trouble: known.trouble.as_ref().map(ToString::to_string),
            read_at: known.age.asked,
        }
    }

    pub(super) fn list(&self, filter: &Filter) -> Vec<NodeReport> {
        let allows = |wanted: &Option<String>, value: &Option<Arc<str>>| {
            wanted.is_none() || wanted.as_deref() == value.as_deref()
        };
        let group = filter.conductor_group.as_ref().map(|group| group.to_lowercase());
        let matches =
            |Node { provision_state, resource_class, conductor_group, shard, .. }: &Node| {
                filter.provision_state.as_ref().is_none_or(|state| state == provision_state)
                    && allows(&filter.resource_class, resource_class)
                    && allows(&group, conductor_group)
                    && allows(&filter.shard, shard)
            };
        let mut nodes: Vec<_> = self
            .fleet
            .all()
            .map(|known| self.describe(known))
            .filter(|report| matches(&report.node))
            .collect();
        nodes.sort_by(|a, b| a.node.label().cmp(b.node.label()));
        nodes
    }

    fn known(&self, name: &str) -> Result<&Known, Failure> {
        let known = self
            .fleet
            .find(name)
            .ok_or_else(|| Failure::Failed(format!("{name}: {}", self.fleet.access().absence())))?;
        // A job that was accepted before the node moved away is still ours.
        match self
            .fleet
            .scope
            .excludes(&known.node)
            .filter(|_| self.job_of(&known.node.uuid).is_none())
        {
            Some(why) => Err(Failure::Failed(format!("{name}: {why}"))),
            None => Ok(known),
        }
    }

    pub(super) fn show(&self, name: &str) -> Result<NodeReport, Failure> {
        self.known(name).map(|known| self.describe(known))
    }

    pub(super) fn explain(&self, name: &str, context: &Context) -> Result<Explanation, Failure> {
        let known @ Known { node, trouble, .. } = self.known(name)?;
        let rules = &self.rules.watchdog;
        let jammed = self.watch.is_jammed();
        let group = node.conductor_group.as_deref().unwrap_or_default();
        let problems = [
            trouble.as_ref().map(ToString::to_string),
            known.is_suspect().then(|| "no conductor holds it; if that lasts, it is stuck".into()),
            node.last_error.as_deref().map(Into::into).filter(|_| node.provision_state.is_failed()),
            self.job_of(&node.uuid).map(|job| {
                let hitch =
                    job.hitch.as_ref().map(|hitch| format!(" ({hitch})")).unwrap_or_default();
                format!("its {} in batch {} is {}{hitch}", job.verb, job.batches[0], phase(job))
            }),
            jammed.then(|| "the conductor is jammed".into()),
            (self.watch.conductors.unserved_groups.contains(group))
                .then(|| "no running conductor serves it".into()),
            (known.age.fresh_until + limits::FRESH_ANSWER_WAIT < context.now
                || self.reads.error().is_some())
            .then(|| format!("not known for now: Ironic last showed it at {}", known.age.asked)),
        ];
        let problems: Vec<String> = problems.into_iter().flatten().collect();
        let repairs =
            self.watch.repairs.get(&node.uuid).map(|it| it.budget.clone()).unwrap_or_default();
        let mut budget =
            vec![match rules.abort_overdue || rules.retry_clean || rules.retry_teardown {
                true => left("repairs", &repairs, rules.max_repairs, context.now),
                false => "no repair rule is on".into(),
            }];
        budget.extend(self.watch.breaker.is_open().then(|| "the fleet breaker is open".into()));
        budget.extend(rules.restart_command.as_ref().map(|_| {
            left("conductor restarts", &self.watch.restarts.budget, rules.max_restarts, context.now)
        }));
        budget.extend(
            self.watch
                .no_restart
                .as_ref()
                .map(|why| format!("the conductor is not restarted, as {why}")),
        );
        Ok(Explanation {
            kind: "node".into(),
            name: node.label().into(),
            state: self.describe(known).node.provision_state.into(),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            since: node.provision_updated_at,
            budget: budget.join("; "),
            tried: context.store.history(Some(&node.uuid), 10)?,
            advice: advice::advise(node, trouble.as_deref(), jammed),
        })
    }

    /// What is wrong with Ironic itself, or with our view of it.
    fn service_findings(&self) -> Vec<Finding> {
        let Self { watch, reads, rules, fleet, .. } = self;
        let mut findings = Vec::new();
        let mut add = |kind, subject: &str, message, since| {
            findings.push(Finding::new(kind, subject, message, since));
        };
        match reads.error() {
            Some(blind @ ReadError::Blind(_)) => add("blind", "Ironic", blind.to_string(), None),
            Some(error) => add("unreachable", "Ironic", error.to_string(), reads.last_sweep),
            None => {}
        }
        if let Some(error) = &watch.conductors.error {
            add("unreachable", "conductors", format!("they cannot be listed: {error}"), None);
        }
        let is_dead = |name: &&Arc<str>| {
            watch.conductors.dead.contains(*name)
                && fleet.ring.serves(&Some(Arc::clone(name)), &rules.scope)
        };
        for name in fleet.ring.0.iter().map(|member| &member.hostname).filter(is_dead) {
            let message = "the conductor has stopped its heartbeats; start it again";
            add("dead_conductor", name, message.into(), None);
        }
        let unregistered = rules
            .watchdog
            .conductor
            .as_ref()
            .filter(|host| !fleet.ring.0.is_empty() && fleet.ring.named(host).is_none());
        if let Some(host) = unregistered {
            let message = format!(
                "the conductor is not registered with Ironic, which has only {}; start it, or correct its name",
                fleet.ring
            );
            add("no_conductor", host, message, None);
        }
        for group in &watch.conductors.unserved_groups {
            let message = format!(
                "no conductor is running for {}, so its nodes take no request; start one",
                Scope::Group(group.to_string())
            );
            add("no_conductor", "conductor", message, None);
        }
        let no_restart =
            watch.no_restart.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        if let Some(since) = watch.jammed_since {
            let message = format!("it is idle and refuses work; only a restart helps{no_restart}");
            add("jammed", "conductor", message, Some(since));
        } else {
            for (desk, silence) in watch.silences() {
                let message = format!(
                    "it seems jammed: the heartbeats of all its {} waiting nodes have stopped. \
                     Unless their network is down, only a restart helps{no_restart}",
                    silence.nodes
                );
                add("jammed", desk.as_deref().unwrap_or("conductor"), message, Some(silence.since));
            }
        }
        if watch.breaker.is_open() {
            add("breaker", "nodes", "many nodes fail together, so none is repaired".into(), None);
        }
        findings
    }

    pub fn report(&self, status: &mut Status) {
        let finding = Finding::new;
        let Self { watch, reads, rules, .. } = self;
        status.attention.extend(self.service_findings());
        let (mut states, mut stuck) = (BTreeMap::new(), Vec::new());
        for known @ Known { node, trouble, .. } in self.fleet.all() {
            *states
                .entry(
                    self.mark(known)
                        .map_or(node.provision_state.to_string(), |(state, _)| state.into()),
                )
                .or_default() += 1;
            let message = |trouble| format!("{}: {trouble}", node.provision_state);
            stuck.extend(trouble.as_ref().map(|it| {
                finding(it.name(), node.label(), message(it), node.provision_updated_at)
            }));
        }
        stuck.sort_by(|a, b| a.subject.cmp(&b.subject));
        if status.dry_run {
            let unsent = self
                .jobs
                .values()
                .filter(|job| !job.is_out())
                .map(|job| (job.name.clone(), format!("would {} it", job.verb)));
            status.would_change.extend(
                unsent
                    .chain(watch.would.clone())
                    .map(|(name, what)| finding("node", &name, what, None)),
            );
        }
        let lane = Lane {
            workers: rules.workers,
            busy_workers: self.started().filter(|job| job.phase == Phase::Sending).count(),
            queue: rules.queue,
            queued: self.queue.len(),
            in_flight: self.started().filter(|job| job.is_out() || job.is_prepared).count()
                + self.line.in_flight()
                + usize::from(watch.restarting),
            oldest_job: self.jobs.values().next().map(|job| job.accepted),
            breaker_open: watch.breaker.is_open(),
            last_sweep: reads.last_sweep,
            error: reads.error().map(ToString::to_string),
        };
        status.attention.extend(lane.staleness("Ironic", rules.sweep_interval, status.now));
        let notes = [self.fleet.access().caveat(), rules.cure_for_cap(self.jobs.len())];
        let load = self.load_of(false, status.now);
        let conductors = load
            .desks()
            .filter(|(desk, _)| self.fleet.ring.serves(desk, &rules.scope))
            .filter_map(|(desk, it)| {
                Some(ConductorStatus {
                    name: desk.as_deref()?.into(),
                    dead: it.is_dead,
                    in_flight: it.out + it.gated,
                    others_in_flight: it.others,
                    current_cap: it.cap,
                })
            });
        let caps = load.desks().filter(|(_, it)| !it.is_dead).map(|(_, it)| it.cap);
        status.nodes = Some(NodesStatus {
            lane,
            api_version: (self.fleet.version > 0).then(|| format!("1.{}", self.fleet.version)),
            max_in_flight: rules.cap(),
            current_cap: caps.min().unwrap_or_default(),
            others_in_flight: load.total(|it| it.others),
            scope: (rules.scope != Scope::All).then(|| rules.scope.to_string()),
            conductors: conductors.collect(),
            stuck: stuck.len(),
            jammed: watch.is_jammed(),
            notes: notes.into_iter().flatten().collect(),
            gate: self.line.status(),
            states,
        });
        status.attention.append(&mut stuck);
    }
}

fn phase(job: &Job) -> &'static str {
    match job.phase {
        Phase::Queued => "queued",
        Phase::Ready { .. } => "starting",
        Phase::Sending => "sending",
        Phase::Unsure { .. } => "unconfirmed",
        Phase::Running { .. } => "running",
    }
}

fn left(what: &str, budget: &Budget, most: u32, now: Time) -> String {
    format!("{what}: {}", budget.summary(most, now))
}
