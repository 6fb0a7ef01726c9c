//! Admission. A plain batch's nodes are marked and offered to the queue, and a rollout's rows are
//! stored. Then comes the commit or the roll-back, all before the caller hears anything.

use std::collections::BTreeMap;

use super::declared::Earlier;
use super::intent::{Author, Intent};
use super::plan::{self, Entry, Plan};
use super::screening::Decision;
use crate::api::{Failure, NodeResult, Results, Submission, Work};
use crate::bounds::pool::Full;
use crate::engine::{Context, Notice};
use crate::model::Verb;
use crate::model::order::Order;
use crate::model::outcome::{Outcome, Verdict};
use crate::nodes::fleet::machines;
use crate::nodes::ironic::Answers;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::rows::{self, Row};
use crate::nodes::rollout::rules::table::{Opening, Phase};
use crate::nodes::rollout::state::Progress;
use crate::nodes::rules::job::Job;
use crate::nodes::rules::route::Route;
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::nodes::work::ending;
use crate::nodes::work::jobs::{QueueKind, Serial};
use crate::store::{Kind, numbered};
use crate::text;
use crate::text::redact::without_secrets;

/// What an admission has done in memory and not yet on disk.
#[derive(Default)]
struct Draft {
    serial: Serial,
    /// The new jobs, which are marked and queued.
    jobs: Vec<u64>,
    /// The older jobs that do the same as was asked.
    joins: Vec<u64>,
    rows: Vec<Row>,
}

/// Whether the queue would refuse all of a plain batch. That spares it a reading and a disk write.
/// Several nodes may turn out to be a rollout once they are read.
pub fn is_queue_full(view: View<'_>, submission: &Submission, intent: &Intent) -> bool {
    let verb = intent.batch.order.verb;
    let may_be_rollout = intent.batch.limits.is_some()
        || matches!(verb, Verb::Rebuild | Verb::Service)
            && intent.candidates.len() > 1
            && !matches!(submission.work, Work::More(_));
    !submission.dry_run
        && !may_be_rollout
        && !view.settings.is_in_command
        && !matches!(submission.work, Work::Resume(_))
        && view.jobs.queue(QueueKind::of(verb)).room() == 0
}

/// `answers` is what the preflight has found. `repair` is set if the watchdog asks.
pub fn admit(
    lane: &mut Owners,
    submission: &Submission,
    answers: &Answers,
    repair: Option<Route>,
    author: Author<'_>,
    context: &mut Context,
) -> Result<Results, Failure> {
    if context.stopping {
        return Err(Failure::Unreachable("the agent is stopping, and nothing was accepted".into()));
    }
    let intent = Intent::of(lane, submission, author, context)?;
    // A recovery may turn out to be an abort, which goes to the urgent queue.
    let is_full =
        is_queue_full(lane.view(), submission, &intent) && intent.batch.order.verb != Verb::Recover;
    let mut plan = plan::make(lane, submission, intent, answers, repair, context)?;
    let id = plan.batch.id;
    let refused =
        plan.entries.iter().map(|entry| &entry.result).find(|it| it.outcome == Outcome::Refused);
    // A resume must not skip a failed node that is refused: the same cause could break the rest.
    if let (Work::Resume(_), Some(NodeResult { node, reason, .. })) = (&submission.work, refused) {
        return Err(Failure::Failed(format!(
            "batch {id} stays paused, as {node} is refused: {reason}. Mend that, or put the node in maintenance to go on without it"
        )));
    }
    if submission.dry_run || context.dry_run {
        return Ok(plan.show(lane.view()));
    }
    match plan.earlier {
        Earlier::Unfinished(id) if lane.batches.is_dormant(id) => {
            lane.batches.update(id, context, |batch, _| batch.wake());
            lane.jobs.reconsider();
            return Ok(plan.into_results(None, lane.view()));
        }
        Earlier::Unfinished(_) | Earlier::Halted(_) => {
            return Ok(plan.into_results(None, lane.view()));
        }
        Earlier::None | Earlier::Replaced(_) => {}
    }
    // Commit other pending writes first, so that a roll-back discards only this admission's.
    let has_joins = plan.entries.iter().any(|entry| matches!(entry.decision, Decision::Join(_)));
    if (!is_full || has_joins) && context.store.is_dirty() {
        context.commit()?;
    }
    let mut draft =
        Draft { serial: Serial(lane.serial.0, lane.serial.1.max(id)), ..Draft::default() };
    for entry in &mut plan.entries {
        let place = entry.result.uuid.as_ref().and_then(|uuid| plan.places.get(uuid));
        match (&entry.decision, place) {
            (Decision::Run(planned), Some(&place)) => {
                let (job, probe) = (planned.job.clone(), planned.probe.clone());
                let row = Row {
                    place,
                    phase: Phase::Waiting,
                    job,
                    probe,
                    has_operated: planned.is_check_only,
                    started: None,
                    deferred_since: None,
                };
                draft.rows.push(add_row(row, entry, submission, context));
            }
            _ => enqueue(lane, entry, &plan.batch, submission, &mut draft, context),
        }
    }
    let has_work = !draft.jobs.is_empty() || !draft.joins.is_empty() || !draft.rows.is_empty();
    let is_kept = has_work || lane.batches.get(id).is_ok();
    if is_kept {
        store(lane, &mut plan, draft, submission, has_work, context)?;
    }
    let (order, earlier) = (plan.batch.order.clone(), plan.earlier.clone());
    let results = plan.into_results(is_kept.then_some(id), lane.view());
    if let Earlier::Replaced(old) = earlier {
        for id in Vec::from_iter(lane.batches.with_retries(old).map(|batch| batch.id)) {
            lane.batches.update(id, context, |batch, _| batch.declared = None);
        }
        lane.batches.update(old, context, |batch, _| batch.is_dormant = false);
        if lane.rows.table(old).is_some() {
            ending::stop_batch(lane, old, ending::REPLACED, context);
        }
    }
    // An `apply` that runs every hour, and finds nothing to do, would fill the history.
    if is_kept || submission.declared.is_none() {
        record_request(&order, submission, &results, author, context);
    }
    Ok(results)
}

fn accepted(context: &Context) -> Verdict {
    Outcome::Queued.because(if context.paused {
        "accepted; the agent is paused"
    } else {
        "accepted"
    })
}

fn set_verdict(result: &mut NodeResult, Verdict { outcome, reason }: Verdict) {
    (result.outcome, result.reason, result.boot_seen) = (outcome, reason, None);
}

fn add_row(mut row: Row, entry: &mut Entry, submission: &Submission, context: &mut Context) -> Row {
    row.set_payload(&entry.payload.clone().unwrap_or_default(), context);
    row.job.shared_payload =
        (!submission.payload.is_empty()).then(|| rows::shared_key(row.job.batch));
    set_verdict(&mut entry.result, accepted(context));
    row.save(context);
    row
}

/// Marks the node and asks the queue. If that is full, the mark is rolled back.
fn enqueue(
    lane: &mut Owners,
    entry: &mut Entry,
    batch: &Batch,
    submission: &Submission,
    draft: &mut Draft,
    context: &mut Context,
) {
    let id = draft.serial.next_job();
    let (queue, answer) = match &entry.decision {
        Decision::End(_) | Decision::Continue(_) => return,
        Decision::Join(job) => {
            let is_new =
                lane.jobs.get(*job).is_some_and(|job| job.batches().all(|id| id != batch.id));
            return draft.joins.extend(is_new.then_some(*job));
        }
        // Only "busy" may be said without a fresh reading, so the queue is asked and nothing is marked.
        Decision::Unread => {
            let queue = QueueKind::of(batch.order.verb);
            let answer = lane.jobs.try_send(queue, id);
            if answer.is_ok() {
                return lane.jobs.free_room();
            }
            (queue, answer)
        }
        Decision::Run(planned) => {
            let first = draft.jobs.first().copied().unwrap_or(id);
            let shared_payload =
                (!submission.payload.is_empty()).then(|| format!("{}-shared", numbered(first)));
            let payload = entry.payload.as_ref().map(|_| numbered(id));
            let queue = QueueKind::of(planned.job.verb);
            lane.jobs.mark(Job { id, payload, shared_payload, ..planned.job.clone() });
            (queue, lane.jobs.try_send(queue, id))
        }
    };
    if let Err(Full(id)) = answer {
        lane.jobs.unmark(id);
        let waiting = lane.jobs.queue(queue).len();
        let reason = format!(
            "the queue is full ({waiting} waiting), so the node is unchanged; try again, or use --wait"
        );
        return set_verdict(&mut entry.result, Outcome::Busy.because(reason));
    }
    if let Some(own) = &entry.payload {
        context.store.put(Kind::Payload, &numbered(id), own);
    }
    draft.serial.0 = id;
    draft.jobs.push(id);
    set_verdict(&mut entry.result, accepted(context));
}

/// Stores the plan in one transaction, or rolls all of it back.
fn store(
    lane: &mut Owners,
    plan: &mut Plan,
    draft: Draft,
    submission: &Submission,
    has_work: bool,
    context: &mut Context,
) -> Result<(), Failure> {
    let (batch, is_resume) = (&mut plan.batch, matches!(submission.work, Work::Resume(_)));
    let id = batch.id;
    let approves = is_resume
        && Progress::of(lane.view(), id)
            .is_some_and(|progress| progress.pause_after_canary().is_some());
    if is_resume {
        (batch.paused, batch.failures) = (None, 0);
        (batch.resumes, batch.is_dormant) = (batch.resumes + 1, false);
        if lane.rows.table(id).is_some_and(|table| table.opening() == Opening::Never) {
            batch.node_time = None;
        }
        // A stopped batch stays so, and its group of `apply` may start anew.
        batch.declared.take_if(|_| batch.stopped.is_some());
        batch.is_canary_approved |= approves;
    } else if !draft.rows.is_empty() {
        context.store.put(Kind::Groups, &numbered(id), &plan.groups);
    }
    let ended = Vec::from_iter(
        plan.entries.iter().map(|entry| &entry.result).filter(|it| !it.outcome.is_pending()),
    );
    for result in &ended {
        batch.add_result(result, context);
    }
    let passed_over = Vec::from_iter(
        ended.iter().filter(|_| is_resume).filter_map(|result| result.uuid.as_ref()),
    );
    for uuid in &passed_over {
        rows::erase(id, uuid, context);
    }
    let earlier = earlier_batch(lane, &submission.work, id);
    for batch in earlier.iter().chain([&*batch]) {
        batch.save(context);
    }
    if has_work || is_resume {
        commit(lane, &draft, id, submission, context)?;
        lane.serial = draft.serial;
    }

    for job in &draft.joins {
        lane.jobs.update(*job, context, |job| job.followers.push(id));
    }
    if !is_resume && !draft.rows.is_empty() {
        lane.rows.open(batch, std::mem::take(&mut plan.groups), &[]);
    }
    for row in &draft.rows {
        lane.rows.index(row);
    }
    for uuid in passed_over {
        lane.rows.remove(id, uuid, context);
    }
    lane.rows.tidy(id, context);
    if approves && lane.batches.get(id).is_ok_and(Batch::awaits_look) {
        note_approved_canaries(batch, context)?;
    }
    for batch in earlier.into_iter().chain([batch.clone()]) {
        lane.batches.insert(batch);
    }
    if let Work::Undo(undone) = submission.work {
        ending::apply_stop(lane, undone, context);
    }
    lane.jobs.reconsider();
    let (jobs, rows) = (&lane.jobs, &lane.rows);
    lane.batches.prune(|id| jobs.count_in_batch(id) > 0 || rows.table(id).is_some(), context);
    Ok(())
}

/// The batch that the new batch `id` retries or undoes, as it is once that is accepted.
fn earlier_batch(lane: &Owners, work: &Work, id: u64) -> Option<Batch> {
    let mut earlier = match *work {
        Work::Retry { batch, .. } => lane.batches.with_retries(batch).last()?.clone(),
        Work::Undo(batch) => lane.batches.get(batch).ok()?.clone(),
        Work::New(_) | Work::More(_) | Work::Resume(_) => return None,
    };
    if let Work::Undo(_) = work {
        earlier.stopped.get_or_insert(format!("undone by batch {id}"));
        (earlier.paused, earlier.is_dormant) = (None, false);
    } else {
        earlier.retried_as = Some(id);
    }
    Some(earlier)
}

fn commit(
    lane: &mut Owners,
    draft: &Draft,
    batch: u64,
    submission: &Submission,
    context: &mut Context,
) -> Result<(), Failure> {
    for mut job in draft.joins.iter().filter_map(|id| lane.jobs.get(*id)).cloned() {
        job.followers.push(batch);
        context.store.put(Kind::Job, &numbered(job.id), &job);
    }
    let new_jobs = || draft.jobs.iter().filter_map(|id| lane.jobs.get(*id));
    for job in new_jobs() {
        context.store.put(Kind::Job, &numbered(job.id), job);
    }
    if let Some(key) = new_jobs()
        .chain(draft.rows.iter().map(|row| &row.job))
        .find_map(|job| job.shared_payload.as_ref())
    {
        context.store.put(Kind::Payload, key, &submission.payload);
    }
    draft.serial.save(context);
    if let Err(error) = context.store.commit() {
        context.store.discard();
        for id in &draft.jobs {
            lane.jobs.unmark(*id);
        }
        lane.jobs.free_room();
        context.note_failed_admission(format!("batch {batch} was not accepted: {error}"));
        return Err(Failure::Failed(format!("nothing was accepted: {error}")));
    }
    context.admission_error = None;
    Ok(())
}

/// A person has looked at the canaries that nothing saw boot, so their image has worked.
fn note_approved_canaries(batch: &Batch, context: &mut Context) -> Result<(), Failure> {
    for NodeResult { uuid, outcome, snapshot, .. } in batch.results(0, context)? {
        if let (Some(uuid), Outcome::Succeeded, Some(left)) = (uuid, outcome, snapshot) {
            machines::note_proof(&uuid, &left, context);
        }
    }
    Ok(())
}

fn record_request(
    order: &Order,
    submission: &Submission,
    results: &Results,
    Author { user, reason: why }: Author<'_>,
    context: &mut Context,
) {
    let within = results.batch.map(|id| format!(" in batch {id}")).unwrap_or_default();
    let (verb, common) = (order.name(), order.describe_arguments(&submission.payload));
    let own: BTreeMap<String, String> = (submission.targets.iter())
        .filter_map(|target| {
            Some((target.node.to_lowercase(), order.describe_arguments(target.payload.as_ref()?)))
        })
        .collect();
    if let (Some(id), Some(count)) = (results.batch, results.lets_go) {
        let (subject, detail) =
            (&format!("batch {id}"), format!("resume, which lets {} go", text::nodes(count)));
        context.record(Notice {
            subject,
            actor: user,
            reason: why,
            event: "asked",
            detail,
            ..Notice::default()
        });
    }
    let mut refused = 0;
    for NodeResult { node, uuid, outcome, reason, .. } in &results.results {
        let is_busy = *outcome == Outcome::Busy;
        refused += usize::from(is_busy);
        let arguments = uuid
            .iter()
            .chain([node])
            .find_map(|name| own.get(&name.to_lowercase()))
            .unwrap_or(&common);
        context.record(Notice {
            subject: node,
            id: uuid.as_deref(),
            actor: user,
            reason: why,
            event: "asked",
            detail: format!("{verb}{within}{}: {outcome}: {reason}", without_secrets(arguments)),
            counter: is_busy.then(|| ("refusals_total", "lane=\"nodes\"".into())),
            ..Notice::default()
        });
    }
    if refused > 0 {
        log::info!("the node queue is full: refused to {verb} {} for {user}", text::nodes(refused));
    }
}
