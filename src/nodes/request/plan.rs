//! The one function that turns a request into a plan. A dry run and the question show that plan, and
//! admission takes it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::declared::Earlier;
use super::intent::{Candidate, Intent};
use super::screening::{Decision, Planned, Screening};
use crate::api::{Failure, NodeResult, Results, Submission, Work};
use crate::engine::Context;
use crate::model::call::fingerprint;
use crate::model::cleaning::Cleaning;
use crate::model::currency::Currency;
use crate::model::order::Payload;
use crate::model::outcome::{Outcome, Verdict};
use crate::model::rollout::Groups;
use crate::model::{Node, State, Verb, window};
use crate::nodes::ironic::Answers;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::rules::table::{self, Phase, Place, Table};
use crate::nodes::rollout::state;
use crate::nodes::rules::route::Route;
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::nodes::work::results;
use crate::text::some_of;
use crate::time::{Time, format_duration};

/// What the estimate of a plan goes by, until a rollout has shown how long a node takes here.
const USUAL_NODE_TIME: Duration = Duration::from_mins(20);

pub struct Plan {
    pub batch: Batch,
    /// One for each node, however many of the targets name it.
    pub entries: Vec<Entry>,
    pub groups: Groups,
    /// The turn of each node that a rollout runs, by UUID.
    pub places: BTreeMap<String, Place>,
    pub earlier: Earlier,
    notes: Vec<String>,
    lets_go: Option<usize>,
    now: Time,
}

pub struct Entry {
    pub decision: Decision,
    /// What the node alone is sent.
    pub payload: Option<Payload>,
    /// What the operator is told, until admission knows better.
    pub result: NodeResult,
}

pub fn make(
    lane: &Owners,
    submission: &Submission,
    Intent { batch, candidates, mut notes, mut earlier }: Intent,
    answers: &Answers,
    repair: Option<Route>,
    context: &Context,
) -> Result<Plan, Failure> {
    let (view, is_resume) = (lane.view(), matches!(submission.work, Work::Resume(_)));
    // A repair may go on to a second verb, so no operator's request is the same as one.
    let request = fingerprint(&(&batch.order, &submission.payload, repair.is_some()));
    let screening = Screening {
        view,
        salt: &lane.salt,
        submission,
        answers,
        repair,
        batch: &batch,
        request,
        replaces: if let Earlier::Replaced(id) = earlier { Some(id) } else { None },
        context,
    };
    let changed = || {
        Failure::Failed(
            "a node changed while it was being read, so nothing was started; try again".into(),
        )
    };
    let nodes = Vec::from_iter(
        candidates.iter().filter_map(|it| Some(&*view.cache.find(&it.target.node)?.node)),
    );
    let groups = match screening.preflight() {
        preflight if !preflight.has_fields(answers) && !nodes.is_empty() => return Err(changed()),
        _ if is_resume => Groups::new(),
        preflight => preflight.groups(&nodes, answers).map_err(Failure::Failed)?,
    };
    let (mut seen, mut entries) = (BTreeSet::new(), Vec::new());
    for candidate in &candidates {
        let name = &candidate.target.node;
        if seen.insert(view.cache.find(name).map_or(name.as_str(), |cached| &cached.node.uuid)) {
            entries.push(entry(&screening, candidate));
        }
    }
    if batch.limits.is_some()
        && entries.iter().any(|entry| matches!(entry.decision, Decision::Unread))
    {
        return Err(changed());
    }
    if earlier == Earlier::None {
        earlier = batch_to_continue(view, &entries).map_or(earlier, Earlier::Unfinished);
    }
    // A request can continue only one batch, since its command follows only one. Nodes that wait in
    // any other batch are refused.
    for entry in &mut entries {
        let other = match entry.decision {
            Decision::Continue(id) => Some(id),
            Decision::Join(job) if earlier != Earlier::None => {
                view.jobs.get(job).map(|it| it.batch)
            }
            _ => None,
        };
        if let Some(id) = other.filter(|id| !earlier.covers(*id)) {
            entry.end(Outcome::Refused.because(format!(
                "it waits in batch {id}, for the same request; follow, resume or cancel that"
            )));
        }
    }
    let wait = match &earlier {
        Earlier::Unfinished(id) => Some(format!("batch {id} has not ended; ask again once it has")),
        Earlier::Halted(_) => Some("its group waits for a person".into()),
        Earlier::Replaced(_) => None,
        Earlier::None => check_name(view, submission, batch.id).map(|()| None)?,
    };
    for (entry, why) in
        entries.iter_mut().filter(|entry| entry.planned().is_some()).zip(wait.iter().cycle())
    {
        entry.end(Outcome::Skipped.because(why));
    }
    notes.extend(unwiped_nodes(&screening, &entries).filter(|_| !submission.dry_run));
    let planned: Vec<&str> =
        entries.iter().filter_map(|entry| Some(entry.planned()?.job.node.as_str())).collect();
    let lets_go = is_resume.then(|| planned.len() + count_waiting(view, batch.id));
    let ordered =
        batch.limits.iter().flat_map(|limits| table::order(&limits.options, &groups, &planned));
    let place = |(index, uuid): (usize, &str)| match view
        .rows
        .table(batch.id)
        .and_then(|table| table.row(uuid))
    {
        Some((Place::First(turn) | Place::Repeat(turn), _)) => (uuid.into(), Place::Repeat(turn)),
        None => (uuid.into(), Place::First(index)),
    };
    let places = ordered.enumerate().map(place).collect();
    notes.extend(answers.unchecked.iter().cloned());
    notes.extend(
        unverified_images(&candidates, &entries).filter(|_| batch.undoes.is_some() && !is_resume),
    );
    Ok(Plan {
        batch,
        entries,
        groups,
        places,
        earlier,
        notes,
        lets_go,
        now: context.store.system_time(context.now),
    })
}

/// The unfinished batch that this request repeats, if the request covers as many nodes as wait in
/// that batch. Naming only a few of them must not continue the whole batch.
fn batch_to_continue(view: View<'_>, entries: &[Entry]) -> Option<u64> {
    let continued = || {
        entries.iter().filter_map(|entry| {
            if let Decision::Continue(id) = entry.decision { Some(id) } else { None }
        })
    };
    let first = continued().next()?;
    (continued().filter(|id| *id == first).count() >= count_waiting(view, first)).then_some(first)
}

/// A name stands for one batch at a time.
fn check_name(view: View<'_>, submission: &Submission, id: u64) -> Result<(), Failure> {
    let named =
        submission.name.as_ref().and_then(|name| Some((name, view.batches.named(name)?.id)));
    match named.filter(|(_, other)| *other != id && results::count_pending(view, *other) > 0) {
        Some((name, other)) => Err(Failure::Failed(format!(
            "batch {other} is named {name}, and has not ended; wait for it, or choose another name"
        ))),
        None => Ok(()),
    }
}

/// A note that names the nodes about to be deployed unwiped, for an operator who saw no plan.
fn unwiped_nodes(screening: &Screening<'_>, entries: &[Entry]) -> Option<String> {
    let Screening { view, batch, .. } = screening;
    let nodes = entries
        .iter()
        .filter_map(|entry| Some(&*view.cache.find(&entry.planned()?.job.node)?.node));
    let is_unwiped = |node: &&Node| {
        node.provision_state == State::Available
            && view.lives.cleaning(node, None) == Cleaning::NotWiped
    };
    let names = Vec::from_iter(
        nodes.filter(|_| batch.order.verb == Verb::Deploy).filter(is_unwiped).map(Node::label),
    );
    (!names.is_empty())
        .then(|| format!("not wiped since the last tenant: {}", some_of(&names, names.len(), 5)))
}

fn count_waiting(view: View<'_>, id: u64) -> usize {
    view.rows.table(id).map_or_else(
        || view.jobs.of_batch(id).filter(|job| !job.is_sent()).count(),
        Table::count_waiting,
    )
}

fn entry(screening: &Screening<'_>, candidate: &Candidate) -> Entry {
    let (Screening { view, batch, .. }, target) = (screening, &candidate.target);
    let decision = screening.decide(candidate);
    let verdict = match &decision {
        Decision::End(verdict) => verdict.clone(),
        Decision::Join(id) => {
            let first = view.jobs.get(*id).map_or(batch.id, |job| job.batch);
            Outcome::Joined.because(format!("the same request is under way in batch {first}"))
        }
        Decision::Continue(id) => {
            Outcome::Joined.because(format!("the same request goes on in batch {id}"))
        }
        Decision::Unread => Outcome::Refused
            .because("it changed while it was being read, so nothing was done; try again"),
        Decision::Run(planned) => Outcome::Planned.because(&planned.words),
    };
    let mut result = match view.cache.find(&target.node) {
        Some(cached) => NodeResult::of_node(&cached.node, verdict),
        None => NodeResult::of_name(&target.node, verdict),
    };
    if let Decision::Run(planned) = &decision {
        let options = batch.limits.as_ref().map(|limits| &limits.options);
        let has_check = planned.probe.is_some()
            || view.settings.has_check_hook(options.and_then(|it| it.hooks.as_deref()));
        (result.image, result.erasure) = (planned.job.image.clone(), planned.job.erasure);
        result.is_check_only = planned.is_check_only;
        result.boot_seen = batch.order.verb.boots().then_some(has_check);
    } else if let Some(then) = candidate.left.as_ref().or(target.shown.as_ref()) {
        // A retry has to compare the node with what the operator asked about.
        result.snapshot = Some(then.clone());
    } else if result.outcome == Outcome::Skipped {
        result.snapshot = None;
    }
    if let (Some(_), Some(cached)) = (screening.submission.declared, view.cache.find(&target.node))
    {
        let payload = target
            .payload
            .clone()
            .unwrap_or_default()
            .for_node(&screening.submission.payload, &cached.node);
        result.currency = match decision {
            Decision::Continue(_) => {
                Some(Currency::Behind("its rollout has not finished it".into()))
            }
            _ => screening.machine(candidate).known(&cached.node, &payload).currency(),
        };
    }
    Entry { decision, payload: target.payload.clone(), result }
}

/// Only a checksum file that still has the same sum shows that an address has kept its image.
fn unverified_images(candidates: &[Candidate], entries: &[Entry]) -> Option<String> {
    let had_sum: BTreeSet<&str> = candidates
        .iter()
        .filter(|it| it.former_sum.is_some())
        .map(|it| it.target.node.as_str())
        .collect();
    let jobs = entries.iter().filter_map(|entry| Some(&entry.planned()?.job));
    let unverified =
        jobs.filter(|job| job.image_sum.is_none() || !had_sum.contains(job.node.as_str()));
    let images: BTreeSet<&str> =
        unverified.filter_map(|job| Some(job.image.as_ref()?.to.as_str())).collect();
    let images = Vec::from_iter(images);
    let list = some_of(&images, images.len(), 3);
    (!images.is_empty())
        .then(|| format!("the agent cannot tell whether {list} still has its former contents"))
}

impl Entry {
    fn end(&mut self, verdict: Verdict) {
        (self.result.outcome, self.result.reason) = (verdict.outcome, verdict.reason.clone());
        self.decision = Decision::End(verdict);
    }

    pub fn planned(&self) -> Option<&Planned> {
        match &self.decision {
            Decision::Run(planned) => Some(planned),
            _ => None,
        }
    }
}

impl Plan {
    /// The plan as the operator sees it. A rollout's nodes come in the order in which they would start.
    pub fn show(mut self, view: View<'_>) -> Results {
        let mut estimate = String::new();

        if let (Some(limits), None) = (&self.batch.limits, self.lets_go) {
            let mut table = Table::new(
                limits.clone(),
                self.batch.max_failures,
                std::mem::take(&mut self.groups),
            );
            for (uuid, place) in &self.places {
                table.set(uuid, Some((*place, Phase::Waiting)));
            }
            let rounds = table.rounds(state::situation(view, &self.batch), view.width());
            let takes = self
                .batch
                .node_time
                .filter(|time| Some(*time) > limits.boot_time)
                .unwrap_or(USUAL_NODE_TIME);
            let count =
                rounds.values().max().copied().filter(|_| !limits.options.windows.is_empty());
            if let Some(end) = count.and_then(|count| {
                window::likely_end(&limits.options.windows, self.now, takes, count)
            }) {
                estimate =
                    format!("; likely to end by {end}, if a node takes {}", format_duration(takes));
            }
            let round = |entry: &Entry| rounds.get(entry.planned()?.job.node.as_str()).copied();
            for entry in self.entries.iter_mut().filter(|entry| entry.planned().is_some()) {
                let when = round(entry)
                    .map_or("waits for a node of its group that is down".into(), |round| {
                        format!("round {round}")
                    });
                entry.result.reason = format!("{when}: {}", entry.result.reason);
            }
            self.entries.sort_by_key(|entry| {
                (entry.planned().is_none(), round(entry).unwrap_or(usize::MAX))
            });
        }
        let results = self.into_results(None, view);
        Results { limits: results.limits.map(|limits| limits + &estimate), ..results }
    }

    pub fn into_results(self, batch: Option<u64>, view: View<'_>) -> Results {
        // A batch that goes on keeps the limits that it has started with.
        let continued = match self.earlier {
            Earlier::Unfinished(id) => view.batches.get(id).ok(),
            _ => None,
        };
        let Batch { limits, order, max_failures, .. } = continued.unwrap_or(&self.batch);
        let hooks = limits.as_ref().and_then(|limits| limits.options.hooks.as_deref());
        Results {
            batch: if let Earlier::Unfinished(id) = self.earlier { Some(id) } else { batch },
            is_continued: matches!(self.earlier, Earlier::Unfinished(_)),
            replaces: if let Earlier::Replaced(id) = self.earlier {
                Some(id).filter(|id| results::count_pending(view, *id) > 0)
            } else {
                None
            },
            halted: if let Earlier::Halted(why) = self.earlier { Some(why) } else { None },
            limits: limits.as_ref().map(|limits| limits.describe(*max_failures)),
            boot: limits.as_ref().and_then(|limits| {
                limits.describe_boot(order.verb, view.settings.has_check_hook(hooks))
            }),
            lets_go: self.lets_go,
            results: self.entries.into_iter().map(|entry| entry.result).collect(),
            notes: self.notes,
        }
    }
}
