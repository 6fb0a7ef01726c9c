//! The reports on batches: each node's attempts, and the work that is left.

use std::collections::{BTreeMap, BTreeSet};

use super::jobs::QueueKind;
use crate::api::{Attempt, BatchReport, Failure, Finding, FindingKind, NodeResult};
use crate::engine::Context;
use crate::model::Verb;
use crate::model::hold::Hold;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::rollout::rows;
use crate::nodes::rollout::rules::table::{Deferral, Opening, Phase as RowPhase};
use crate::nodes::rollout::state::{Progress, State};
use crate::nodes::rules::job::{Job, Phase};
use crate::nodes::view::View;
use crate::text;
use crate::time::Time;

pub fn of_job(job: &Job, verdict: Verdict) -> NodeResult {
    NodeResult {
        uuid: Some(job.node.clone()),
        image: job.image.clone(),
        erasure: job.erasure,
        changed: job.has_changed,
        snapshot: Some(job.before.clone()),
        ..NodeResult::of_name(&job.name, verdict)
    }
}

/// Whether a plain job goes on whatever its batch does.
fn is_under_way(job: &Job) -> bool {
    job.phase != Phase::Queued && (job.is_sent() || job.ending.is_some())
}

/// The nodes of the batch that have not ended.
pub fn count_pending(view: View<'_>, id: u64) -> usize {
    match view.rows.table(id) {
        Some(table) => table.count_waiting() + table.started().len(),
        None => view.jobs.count_in_batch(id),
    }
}

/// The results from number `from` on, and the work that is left if `with_pending`.
pub fn report(
    view: View<'_>,
    id: u64,
    from: u64,
    with_pending: bool,
    context: &Context,
) -> Result<BatchReport, Failure> {
    let batch = view.batches.get(id)?;
    let progress = Progress::of(view, id);
    let mut results = batch.results(from, context)?;
    match &progress {
        _ if !with_pending => {}
        Some(progress) => {
            let open =
                rows::all(id, context)?.into_iter().filter(|row| row.phase != RowPhase::Failed);
            let mut open = Vec::from_iter(open);
            open.sort_by_key(|row| row.place);
            let verdicts =
                progress.describe(open.iter().map(|row| row.job.node.as_str()), context.held());
            results
                .extend(open.iter().zip(verdicts).map(|(row, verdict)| of_job(&row.job, verdict)));
        }
        None => results.extend(
            view.jobs.of_batch(id).map(|job| of_job(job, describe_job(view, job, context))),
        ),
    }
    let results = latest(results);
    let (paused, blocked) = match progress.as_ref().map(Progress::state) {
        Some(State::Paused(why)) => (Some(why), None),
        Some(State::Blocked(why)) => (None, Some(why)),
        Some(State::Running | State::Resting | State::Ended) => (None, None),
        None => (batch.paused.clone().map(|(why, _)| why), None),
    };
    let hooks = batch.limits.as_ref().and_then(|limits| limits.options.hooks.as_deref());
    let has_check_hook = view.settings.has_check_hook(hooks);
    let own_jobs = view.jobs.started().filter(|job| job.batches().any(|batch| batch == id));
    Ok(BatchReport {
        id,
        name: batch.name.clone(),
        verb: batch.order.verb,
        action: batch.order.name(),
        user: batch.user.clone(),
        reason: batch.reason.clone(),
        created: batch.created,
        max_failures: batch.max_failures,
        limits: batch.limits.as_ref().map(|limits| limits.describe(batch.max_failures)),
        boot: batch
            .limits
            .as_ref()
            .and_then(|limits| limits.describe_boot(batch.order.verb, has_check_hook)),
        stopped: batch.stopped.clone(),
        way_on: paused.as_ref().or(blocked.as_ref()).map(|_| way_on(view, id, blocked.is_some())),
        paused,
        blocked,
        unmarked: batch.unmarked.clone(),
        secrets: batch.secrets.clone(),
        retried_as: batch.retried_as,
        pending: count_pending(view, id),
        under_way: progress.as_ref().map_or_else(
            || own_jobs.filter(|job| is_under_way(job) && !batch.is_dormant).count(),
            Progress::count_under_way,
        ),
        seconds_left: progress.as_ref().and_then(Progress::time_left).map(|time| time.as_secs()),
        waits: progress.map(|progress| progress.waits(context.held())).unwrap_or_default(),
        counts: Outcome::count(results.iter().map(|result| result.outcome)),
        results,
        next: batch.next_result(),
        room: view.jobs.queue(QueueKind::of(batch.order.verb)).room(),
    })
}

fn describe_job(view: View<'_>, job: &Job, context: &Context) -> Verdict {
    if is_under_way(job) {
        return Outcome::Running.because(job.last_problem.clone().unwrap_or_default());
    }
    let batch = view.batches.get(job.batch).ok();
    let hold = (context.held())
        .or(batch.and_then(|batch| batch.paused.as_ref()).map(|_| Hold::BatchPaused))
        .or((job.phase == Phase::Queued && view.room_in_batch(job.batch) == Some(0))
            .then_some(Hold::MaxFailures))
        .or(view.is_conductor_down(&job.node).then_some(Hold::ConductorDown));
    let reason = hold.map(|hold| format!("waits, as {hold}")).or(job.last_problem.clone());
    Outcome::Queued.because(reason.unwrap_or("waits for a slot at its conductor".into()))
}

/// The commands that end a pause, or a wait for a node that is down.
fn way_on(view: View<'_>, id: u64, is_blocked: bool) -> String {
    let replaces_images = view.batches.get(id).is_ok_and(|batch| {
        batch.undoes.is_none()
            && batch.order.verb == Verb::Rebuild
            && batch.has_images()
            && batch.last_result.is_some()
    });
    let undo = if replaces_images {
        format!(", `pointsman batch undo {id}` goes back")
    } else {
        String::new()
    };
    let go_on = if is_blocked {
        "it goes on by itself once that is mended".into()
    } else {
        format!("`pointsman batch resume {id}` goes on")
    };
    format!("{go_on}{undo}, and `pointsman batch cancel {id}` ends it")
}

/// The batch's report, with the attempts of its retries added to those of its own nodes.
pub fn report_with_retries(
    view: View<'_>,
    id: u64,
    context: &Context,
) -> Result<BatchReport, Failure> {
    let mut whole = report(view, id, 0, true, context)?;
    // A retry of any batch in the chain is appended to its end. So a later batch may have nodes
    // that this one lacks, and those are left out.
    let own: BTreeSet<String> = whole.results.iter().flat_map(names).cloned().collect();
    for retry in view.batches.with_retries(id).skip(1) {
        for mut result in report(view, retry.id, 0, true, context)?.results {
            if names(&result).any(|name| own.contains(name)) {
                result.reason += &format!(" (in batch {})", retry.id);
                whole.results.push(result);
            }
        }
    }
    whole.results = latest(whole.results);
    whole.counts = Outcome::count(whole.results.iter().map(|result| result.outcome));
    Ok(whole)
}

/// A node that was refused as busy may have a name and no UUID.
fn names(result: &NodeResult) -> impl Iterator<Item = &String> {
    result.uuid.iter().chain([&result.node])
}

/// One result for each node: its last, with the attempts that came before.
fn latest(results: Vec<NodeResult>) -> Vec<NodeResult> {
    let mut places: BTreeMap<String, usize> = BTreeMap::new();
    let mut kept: Vec<Option<NodeResult>> = Vec::new();
    for mut result in results {
        let place = names(&result).find_map(|name| places.get(name));
        let before = place.and_then(|place| kept[*place].take());
        if let Some(NodeResult { outcome, reason, ended, mut earlier, image, changed, .. }) = before
        {
            earlier.extend(
                (outcome != Outcome::Busy && !outcome.is_pending()).then_some(Attempt {
                    outcome,
                    reason,
                    ended,
                }),
            );
            result.earlier.splice(..0, earlier);
            result.changed |= changed;
            if let (Some(image), Some(first)) = (&mut result.image, image) {
                image.from = first.from;
            }
        }
        places.extend(names(&result).map(|name| (name.clone(), kept.len())));
        kept.push(Some(result));
    }
    kept.into_iter().flatten().collect()
}

/// The newest `limit` batches, without their results.
pub fn list(view: View<'_>, limit: usize, context: &Context) -> Result<Vec<BatchReport>, Failure> {
    let newest = view.batches.all().skip(view.batches.all().len().saturating_sub(limit));
    newest
        .map(|batch| {
            Ok(BatchReport { results: Vec::new(), ..report(view, batch.id, 0, true, context)? })
        })
        .collect()
}

/// Findings for paused and blocked batches, and for nodes whose `before` hook has said "not now"
/// for longer than `max_deferral`.
pub fn halts(view: View<'_>, now: Time) -> Vec<Finding> {
    let open: BTreeSet<u64> = view.rows.ids().chain(view.jobs.batches()).collect();
    let finding = |id: u64| {
        let batch = view.batches.get(id).ok()?;
        let (kind, word, why) = match Progress::of(view, id).map(|progress| progress.state()) {
            Some(State::Paused(why)) => (FindingKind::BatchPaused, "paused", why),
            Some(State::Blocked(why)) => (FindingKind::BatchBlocked, "blocked", why),
            Some(State::Running | State::Resting | State::Ended) => return None,
            None => (FindingKind::BatchPaused, "paused", batch.paused.clone()?.0),
        };
        let (verb, left) = (batch.order.name(), text::nodes(count_pending(view, id)));
        let way_on = way_on(view, id, kind == FindingKind::BatchBlocked);
        let message = format!("its {verb} is {word} with {left} left, as {why}; {way_on}");
        let since = batch.paused.as_ref().map(|(_, since)| *since).or(batch.last_result);
        let finding =
            Finding::new(kind, &format!("batch {id}"), message, since.or(Some(batch.created)));
        Some(Finding { variant: (batch.resumes > 0).then_some(batch.resumes), ..finding })
    };
    let mut findings: Vec<Finding> = open.into_iter().filter_map(finding).collect();
    for (id, table) in view.rows.ids().filter_map(|id| Some((id, view.rows.table(id)?))) {
        let is_overdue = |(_, it): &(_, Deferral)| {
            table.opening() == Opening::Now && now - it.since >= view.settings.max_deferral
        };
        findings.extend(table.deferrals().filter(is_overdue).map(|(uuid, deferral)| {
            let message = format!("its before hook keeps saying \"not now\" to batch {id}; end its work, or `pointsman node cancel` it");
            Finding::new(FindingKind::Deferred, view.name(uuid), message, Some(deferral.since))
        }));
    }
    findings
}

/// The batches that have lately failed on nodes which are not mended yet. Newest first.
pub fn failed_batches(view: View<'_>) -> Vec<Finding> {
    let mut failures: BTreeMap<u64, (usize, Time)> = BTreeMap::new();
    for failure in view.machines.failures() {
        let (count, last) = failures.entry(failure.batch).or_default();
        (*count, *last) = (*count + 1, failure.at.max(*last));
    }
    let mut findings = Vec::new();
    for (id, (count, last)) in failures.into_iter().rev() {
        let Ok(batch) = view.batches.get(id) else { continue };
        let mut add = |kind, what: String| {
            let message = format!(
                "{} for {} {what}; see `pointsman batch show {id}`",
                batch.order.name(),
                batch.user
            );
            findings.push(Finding::new(kind, &format!("batch {id}"), message, Some(last)));
        };
        add(FindingKind::BatchFailed, format!("has failed on {count} of its nodes"));
        if let (Some(most), true) = (batch.max_failures, batch.has_reached_max_failures()) {
            add(FindingKind::BatchStopped, format!("has stopped at --max-failures {most}"));
        }
    }
    findings
}
