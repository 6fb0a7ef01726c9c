//! Which nodes a submission is about, and the batch that it makes or continues. It is worked out
//! anew at each step of a request, since a batch may move on meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use super::declared::{self, Earlier};
use crate::api::{BatchReport, Failure, NodeResult, Submission, Target, Work};
use crate::engine::{Context, Requester};
use crate::limits;
use crate::model::order::{Order, Payload};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::rollout::{Circumstances, Options};
use crate::model::{Snapshot, State, Verb, window};
use crate::nodes::fleet::machines;
use crate::nodes::owners::Owners;
use crate::nodes::rollout::rows::{self, Row};
use crate::nodes::rules::undo::Image;
use crate::nodes::view::View;
use crate::nodes::work::batches::Batch;
use crate::nodes::work::results;
use crate::text::secret::Secret;
use crate::text::{self, node_key};
use crate::time::format_duration;

/// One node that a request is about.
#[derive(Default)]
pub struct Candidate {
    pub target: Target,
    /// The node as an earlier attempt left it. The request lapses if the node has changed since.
    pub left: Option<Snapshot>,
    /// The failed row that a resume takes up.
    pub row: Option<Row>,
    /// For an undo: the sum that the image had when it worked.
    pub former_sum: Option<String>,
    /// Set if it is known without a reading that the node gets no job.
    pub verdict: Option<Verdict>,
}

pub struct Intent {
    pub batch: Batch,
    pub candidates: Vec<Candidate>,
    /// Which nodes are left out unasked, in words.
    pub notes: Vec<String>,
    pub earlier: Earlier,
}

/// Who asks, and why.
#[derive(Clone, Copy)]
pub struct Author<'a> {
    pub user: &'a str,
    pub reason: Option<&'a str>,
}

impl<'a> From<&'a Requester> for Author<'a> {
    fn from(requester: &'a Requester) -> Self {
        Self { user: &requester.user, reason: requester.reason.as_deref() }
    }
}

impl Intent {
    pub fn of(
        lane: &Owners,
        submission: &Submission,
        author: Author<'_>,
        context: &Context,
    ) -> Result<Self, Failure> {
        let (view, mut notes) = (lane.view(), Vec::new());
        let named = || {
            submission
                .targets
                .iter()
                .map(|target| Candidate { target: target.clone(), ..Candidate::default() })
        };
        let candidates = match submission.work {
            Work::More(id) if let Some(undone) = view.batches.get(id)?.undoes => named()
                .map(|candidate| with_former_image(view, candidate, undone, context))
                .collect(),
            Work::New(_) | Work::More(_) => named().collect(),
            Work::Retry { batch, includes_unknown } => {
                to_retry(view, submission, batch, includes_unknown, &mut notes, context)?
            }
            Work::Resume(id) => to_resume(view, submission, id, context)?,
            Work::Undo(id) => to_undo(view, submission, id, context)?,
        };
        let (order, earlier, undoes) = match submission.work {
            Work::New(ref order) => (order.clone(), None, None),
            Work::More(id) if view.batches.get(id)?.limits.is_some() => {
                return Err(Failure::Usage(format!(
                    "batch {id} is a rollout, and takes no more nodes"
                )));
            }
            Work::More(id) | Work::Resume(id) => {
                let mut batch = view.batches.get(id)?.clone();
                batch.skips_preflight |= submission.skips_preflight;
                return Ok(Self { batch, candidates, notes, earlier: Earlier::None });
            }
            Work::Retry { batch, .. } => {
                let earlier = view.batches.get(batch)?;
                (earlier.order.clone(), Some(earlier), earlier.undoes)
            }
            Work::Undo(id) => {
                let earlier = view.batches.get(id)?;
                let order =
                    Order { steps: None, procedure: None, runbook: None, ..earlier.order.clone() };
                (order, Some(earlier), Some(id))
            }
        };
        let mut batch = Batch::new(
            lane.serial.next_batch(),
            order,
            author.user,
            limits::LONGEST_DURATION,
            context.now,
        );
        batch.name.clone_from(&submission.name);
        batch.reason = author.reason.map(Into::into);
        batch.undoes = undoes;
        batch.skips_preflight = submission.skips_preflight;
        batch.max_failures =
            submission.max_failures.or(earlier.and_then(|batch| batch.max_failures));
        if undoes.is_none() {
            let has_manifest = submission.targets.iter().any(|target| target.payload.is_some());
            batch.secrets.extend(
                submission
                    .payload
                    .flags()
                    .chain(has_manifest.then_some("--manifest"))
                    .map(String::from),
            );
        }
        batch.declared = declared::digest(lane, submission)
            .or(earlier.filter(|_| undoes.is_none()).and_then(|it| it.declared));
        set_limits(view, &mut batch, submission, earlier, &candidates)?;
        check_windows(view, &mut batch, context)?;
        Ok(Self { batch, candidates, notes, earlier: declared::earlier(lane, submission) })
    }

    pub fn names(&self) -> Vec<String> {
        self.candidates.iter().map(|candidate| candidate.target.node.clone()).collect()
    }

    /// Whether its nodes' images are compared with another, shown in a plan, or checked.
    pub fn wants_image(&self, submission: &Submission) -> bool {
        let own = self.candidates.iter().filter_map(|candidate| candidate.target.payload.as_ref());
        let verb = self.batch.order.verb;
        own.chain([&submission.payload]).any(|payload| payload.instance_info.is_some())
            || verb == Verb::Rebuild
            || verb == Verb::Deploy && (submission.dry_run || self.batch.limits.is_some())
    }
}

fn set_limits(
    view: View<'_>,
    batch: &mut Batch,
    submission: &Submission,
    earlier: Option<&Batch>,
    candidates: &[Candidate],
) -> Result<(), Failure> {
    let mut inherited = earlier.and_then(|batch| batch.limits.clone()).unwrap_or_default().options;
    // An undo drops `--ready-text`, which may name the new version and so fail on the old image.
    inherited.ready_text.take_if(|_| matches!(submission.work, Work::Undo(_)));
    // An undo is urgent, so it does not inherit the windows.
    inherited.windows.retain(|_| !matches!(submission.work, Work::Undo(_)));
    let mut options: Options = submission.rollout.clone().or(inherited);
    // A group of `apply` is a rollout even if it has one node.
    if batch.declared.is_some() && !options.is_set() {
        options.canary = Some(1);
    }
    if let Some(name) = &options.hooks {
        view.settings.hooks_named(name).map_err(Failure::Usage)?;
    }
    let nodes = candidates
        .iter()
        .filter(|it| it.verdict.is_none())
        .filter_map(|it| view.cache.find(&it.target.node));
    let in_service: BTreeSet<&str> = nodes
        .filter(|cached| cached.node.provision_state == State::Active && !cached.node.maintenance)
        .map(|cached| &*cached.node.uuid)
        .collect();
    let circumstances = Circumstances {
        verb: batch.order.verb,
        in_service: in_service.len(),
        max_failures: batch.max_failures,
        has_check_hook: view.settings.has_check_hook(options.hooks.as_deref()),
        is_undo: batch.undoes.is_some(),
        ready: view.settings.ready.as_ref(),
        boot_time: view.settings.boot_time,
    };
    batch.limits = options.resolve(&circumstances).map_err(|why| Failure::Usage(why.into()))?;
    // A rollout may rightly take days, or wait for a person.
    let usual = batch.limits.is_none().then_some(view.settings.expire_after);
    batch.lifetime = submission.expire_after.or(usual).unwrap_or(batch.lifetime);
    Ok(())
}

/// Refuses a rollout whose windows are too short for one node. The time per node is taken from the
/// last rollout of the same verb, until this one has measured its own.
fn check_windows(view: View<'_>, batch: &mut Batch, context: &Context) -> Result<(), Failure> {
    let Some(limits) = batch.limits.as_ref().filter(|limits| !limits.options.windows.is_empty())
    else {
        return Ok(());
    };
    batch.node_time = view.batches.last_node_time(batch.order.verb).max(limits.boot_time);
    let takes = batch.expected_node_time();
    match window::next_start(&limits.options.windows, context.now, takes) {
        Some(_) => Ok(()),
        None => Err(Failure::Usage(format!(
            "the window is too short for one node, which takes {}; widen it",
            format_duration(takes)
        ))),
    }
}

/// What the command has sent for the nodes that the agent chooses.
struct Sent<'a> {
    batch: u64,
    is_agreed: bool,
    targets: BTreeMap<String, &'a Target>,
}

impl<'a> Sent<'a> {
    fn new(submission: &'a Submission, batch: u64) -> Self {
        let targets =
            submission.targets.iter().map(|target| (node_key(&target.node), target)).collect();
        Self { batch, is_agreed: submission.is_agreed, targets }
    }

    fn target(&self, uuid: Option<&str>, name: &str) -> Result<Target, Failure> {
        let sent = uuid.into_iter().chain([name]).find_map(|name| self.targets.get(name));
        if sent.is_none() && self.is_agreed {
            let id = self.batch;
            return Err(Failure::Failed(format!(
                "another node of batch {id} has ended meanwhile, so nothing was done; see `pointsman batch show {id}`, and ask again"
            )));
        }
        Ok(Target {
            node: uuid.unwrap_or(name).into(),
            ..sent.copied().cloned().unwrap_or_default()
        })
    }
}

fn to_retry(
    view: View<'_>,
    submission: &Submission,
    id: u64,
    includes_unknown: bool,
    notes: &mut Vec<String>,
    context: &Context,
) -> Result<Vec<Candidate>, Failure> {
    // A node that an earlier retry has done must not run again.
    let (batch, report) = (view.batches.get(id)?, results::report_with_retries(view, id, context)?);
    let (sent, mut candidates) = (Sent::new(submission, id), Vec::new());
    let has_manifest = submission.targets.iter().any(|target| target.payload.is_some());
    if let Some(undone) = batch.undoes.filter(|_| has_manifest || !submission.payload.is_empty()) {
        return Err(Failure::Failed(format!(
            "batch {id} undoes batch {undone}, so its retry takes no image or config drive; use `pointsman node rebuild`"
        )));
    }
    for NodeResult { node, uuid, outcome, reason, snapshot, .. } in &report.results {
        match outcome {
            _ if outcome.is_success() || outcome.is_pending() => {}
            Outcome::Unknown if !includes_unknown => {
                notes.push(format!("{node} is left out, because it may have run; use --include-unknown to repeat it"));
            }
            Outcome::Skipped if snapshot.is_none() => {
                notes.push(format!("{node} is left out, because it was skipped: {reason}"))
            }
            _ => {
                let target = sent.target(uuid.as_deref(), node)?;
                if has_manifest && target.payload.is_none() {
                    return Err(Failure::Usage(format!(
                        "the manifest has no entry for {node}; add one"
                    )));
                }
                let candidate =
                    Candidate { target, left: snapshot.clone(), ..Candidate::default() };
                candidates.push(match batch.undoes {
                    Some(undone) => with_former_image(view, candidate, undone, context),
                    None => candidate,
                });
            }
        }
    }
    match batch.retried_as {
        _ if !candidates.is_empty() => Ok(candidates),
        Some(later) if notes.is_empty() => Err(Failure::Failed(format!(
            "batch {id} has been retried as batch {later}, and no node is left to retry; see `pointsman batch report {id}`"
        ))),
        _ if notes.is_empty() => Ok(candidates),
        _ => Err(Failure::Failed(format!(
            "no node of batch {id} is retried: {}",
            crate::text::some_of(notes, notes.len(), 5)
        ))),
    }
}

fn to_resume(
    view: View<'_>,
    submission: &Submission,
    id: u64,
    context: &Context,
) -> Result<Vec<Candidate>, Failure> {
    let batch = view.batches.get(id)?;
    if let Some(why) =
        batch.stopped.as_ref().filter(|_| batch.declared.is_none() && !batch.is_dormant)
    {
        return Err(Failure::Failed(format!(
            "batch {id} has ended ({why}); `pointsman batch retry {id}` starts a new one"
        )));
    }
    let retried =
        batch.retried_as.map(|_| results::report_with_retries(view, id, context)).transpose()?;
    let is_done = |uuid: &str| {
        let mut results = retried.iter().flat_map(|report| &report.results);
        results.any(|result| result.uuid.as_deref() == Some(uuid) && result.outcome.is_success())
    };
    let (sent, mut candidates) = (Sent::new(submission, id), Vec::new());
    for uuid in view.rows.table(id).into_iter().flat_map(|table| table.failed()) {
        let Some(row) = rows::get(id, uuid, context)? else { continue };
        let payload = row.payload(context);
        let verdict = match payload {
            _ if is_done(uuid) => Some(Outcome::Already.because("a retry has done it")),
            None => {
                Some(Outcome::Refused.because("its arguments cannot be read from the state file"))
            }
            Some(_) => None,
        };
        let payload = payload.filter(|payload| !payload.is_empty());
        let target = Target {
            payload,
            is_named: row.job.is_named,
            ..sent.target(Some(uuid), &row.job.name)?
        };
        let (left, former_sum) = (Some(row.job.before.clone()), row.job.image_sum.clone());
        candidates.push(Candidate { target, left, row: Some(row), former_sum, verdict });
    }
    Ok(candidates)
}

fn to_undo(
    view: View<'_>,
    submission: &Submission,
    id: u64,
    context: &Context,
) -> Result<Vec<Candidate>, Failure> {
    let mut retries = view.batches.with_retries(id).skip(1).map(|retry| retry.id);
    if let Some(retry) = retries.find(|retry| results::count_pending(view, *retry) > 0) {
        return Err(Failure::Failed(format!(
            "batch {id} is being retried; run `pointsman batch cancel {retry}` and `pointsman batch wait {retry}` first"
        )));
    }
    let at_ironic = view.jobs.of_batch(id).filter(|job| job.is_sent() || job.is_prepared).count();
    if at_ironic > 0 {
        return Err(Failure::Failed(format!(
            "batch {id} has {} under way; run `pointsman batch pause {id}` and `pointsman batch wait {id}` first",
            text::nodes(at_ironic)
        )));
    }
    let BatchReport { verb, results, .. } = results::report_with_retries(view, id, context)?;
    let (sent, mut candidates) = (Sent::new(submission, id), Vec::new());
    let has_images = view.batches.get(id).is_ok_and(Batch::has_images);
    for result in
        results.into_iter().filter(|result| result.changed && verb == Verb::Rebuild && has_images)
    {
        let target = sent.target(result.uuid.as_deref(), &result.node)?;
        let candidate = Candidate { target, left: result.snapshot, ..Candidate::default() };
        candidates.push(with_former_image(view, candidate, id, context));
    }
    if candidates.is_empty() {
        return Err(Failure::Failed(format!(
            "batch {id} has replaced no node's image, so there is nothing to undo"
        )));
    }
    Ok(candidates)
}

/// Gives the candidate the last image that worked before batch `undone`.
fn with_former_image(
    view: View<'_>,
    candidate: Candidate,
    undone: u64,
    context: &Context,
) -> Candidate {
    let end = |outcome: Outcome, why: String| Some(outcome.because(why));
    let Some(replacement) = machines::standing(&candidate.target.node, context).replacement else {
        let verdict =
            end(Outcome::Skipped, "it has been given another system since, or none".into());
        return Candidate { verdict, ..candidate };
    };
    let by = replacement.batch;
    let is_undoing = view.batches.get(by).is_ok_and(|batch| batch.undoes == Some(undone));
    let image = if by == undone || view.batches.with_retries(undone).any(|retry| retry.id == by) {
        replacement.way_back()
    } else if is_undoing && !replacement.has_worked {
        replacement.image.clone().ok_or("the former image's address is no longer kept".into())
    } else {
        let outcome = if is_undoing { Outcome::Already } else { Outcome::Skipped };
        return Candidate {
            verdict: end(outcome, format!("batch {by} has replaced its image since")),
            ..candidate
        };
    };
    match image {
        Ok(Image { info, sum }) => {
            let payload =
                Some(Payload { instance_info: Some(Secret::new(info.0)), ..Payload::default() });
            // Later jobs of ours, such as a recovery, have moved the node and kept its image.
            let left = Some(
                candidate.left.unwrap_or(replacement.left.clone()).moved_as(&replacement.left),
            );
            Candidate {
                target: Target { payload, ..candidate.target },
                left,
                former_sum: sum,
                ..candidate
            }
        }
        Err(why) => {
            let why = format!(
                "there is no safe way back: {why}. Name an image with `pointsman node rebuild --image`"
            );
            Candidate { verdict: end(Outcome::Refused, why), ..candidate }
        }
    }
}
