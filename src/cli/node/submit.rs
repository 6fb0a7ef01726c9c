//! Submitting a batch: asking first where it destroys data, and following it to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, IsTerminal, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use signal_hook::consts::SIGINT;

use super::{BatchOptions, TICK};
use crate::api::{Failure, NodeRequest, NodeResult, Request, Results, Submission, Target, Work};
use crate::cli::direct::progress_bar;
use crate::cli::output::{Output, or_blank, tally};
use crate::cli::{ask, report};
use crate::control::Client;
use crate::limits;
use crate::nodes::rules::Verb;
use crate::nodes::rules::erasure::Erasure;
use crate::nodes::rules::order::Payload;
use crate::outcome::Outcome;
use crate::time::format_duration;

pub struct Run<'a> {
    pub client: &'a Client,
    pub out: &'a Output,
    pub options: &'a BatchOptions,
    pub verb: Verb,
    pub work: Work,
    pub payload: Payload,
}

/// Where a batch stands, as far as the command knows.
#[derive(Default)]
struct Progress {
    /// The latest word on each node, in the order in which they were first heard of.
    results: Vec<NodeResult>,
    /// The place in `results` of each name and UUID.
    places: BTreeMap<String, usize>,
    /// The number of the next result that the agent has for us.
    next: u64,
}

impl Progress {
    /// Returns the results that are news.
    fn update(&mut self, results: Vec<NodeResult>) -> Vec<NodeResult> {
        let is_news = |result: &NodeResult| {
            let keys = || result.uuid.iter().chain([&result.node]);
            let place =
                keys().find_map(|key| self.places.get(key)).copied().unwrap_or(self.results.len());
            self.places.extend(keys().map(|key| (key.clone(), place)));
            match self.results.get_mut(place) {
                Some(old)
                    if old.outcome != Outcome::Busy
                        && (result.outcome == Outcome::Busy || !old.outcome.is_pending()) =>
                {
                    return false;
                }
                Some(old) => *old = result.clone(),
                None => self.results.push(result.clone()),
            }
            true
        };
        results.into_iter().filter(is_news).collect()
    }

    fn is_refused(&self, target: &Target) -> bool {
        let place =
            self.places.get(&target.node).or_else(|| self.places.get(&target.node.to_lowercase()));
        place.is_some_and(|place| self.results[*place].outcome == Outcome::Busy)
    }
}

fn has_ended(result: &NodeResult) -> bool {
    !result.outcome.is_pending() && result.outcome != Outcome::Busy
}

impl Run<'_> {
    /// `is_indirect`: the operator has not typed these nodes' names, and may not know them all.
    pub fn start(mut self, mut targets: Vec<Target>, is_indirect: bool) -> Result<(), Failure> {
        for own in targets.iter_mut().filter_map(|target| target.payload.as_mut()) {
            own.steps.clone_from(&self.payload.steps);
        }
        for target in &mut targets {
            target.is_named = !is_indirect;
        }
        let mut seen = BTreeSet::new();
        targets.retain(|target| seen.insert(target.node.clone()));
        if targets.is_empty() {
            self.out.report(&Results::default(), |_| {
                self.out.line("no node is selected, so there is nothing to do")
            });
            return Ok(());
        }
        if let Some(harm) = self.verb.harm()
            && (is_indirect || self.verb == Verb::Recover)
            && !self.options.yes
            && !self.options.dry_run
        {
            self.confirm(&mut targets, harm)?;
        }
        let interrupted = Arc::new(AtomicBool::new(false));
        let time_limit = match self.options.wait {
            _ if self.options.dry_run => None,
            // It takes a moment, and whoever has said "I know" expects the next check to pass.
            None if self.verb.is_maintenance() => Some(Duration::from_mins(1)),
            wait => wait,
        };
        if time_limit.is_some() {
            // The first Ctrl-C ends the wait with a summary, and a second ends the command at once.
            signal_hook::flag::register_conditional_shutdown(SIGINT, 130, Arc::clone(&interrupted))
                .and_then(|_| signal_hook::flag::register(SIGINT, Arc::clone(&interrupted)))
                .map_err(|error| Failure::Failed(format!("cannot listen for Ctrl-C: {error}")))?;
        }
        let mut progress = Progress::default();
        progress.update(self.submit(&targets, self.options.dry_run)?);
        let followed = time_limit.map_or(Ok(()), |time_limit| {
            self.follow(targets, &mut progress, time_limit, &interrupted)
        });

        let mut results = Results { batch: self.batch(), results: progress.results };
        for result in &mut results.results {
            result.snapshot = None;
        }
        self.out.report(&results, |results| self.summarise(results, time_limit.is_some()));
        followed.and_then(|()| {
            report::verdict("node", results.results.iter().map(|result| result.outcome))
        })
    }

    /// After a wait, each node has had its line, so only those that did not succeed are listed again.
    fn summarise(&self, Results { batch, results }: &Results, has_waited: bool) {
        let batch = or_blank(batch.map(|id| format!(" (batch {id})")));
        let counts = Outcome::count(results.iter().map(|result| result.outcome));
        let summary = format!("{}{batch}: {}", self.verb, tally(&counts));
        if !has_waited {
            self.out.lines(report::results(results));
        }
        self.out.line(summary);
        if has_waited {
            let unsuccessful =
                results.iter().filter(|result| has_ended(result) && !result.outcome.is_success());
            self.out.lines(
                report::results(unsuccessful).iter().map(|line| format!("  {line}")).collect(),
            );
        }
        for erasure in [Erasure::Off, Erasure::Unknown] {
            let goes_ahead = |result: &&NodeResult| {
                result.outcome == Outcome::Succeeded || result.outcome.is_pending()
            };
            let count = results
                .iter()
                .filter(goes_ahead)
                .filter(|result| result.erasure == Some(erasure))
                .count();
            if count > 0 {
                self.out.aside(format_args!("note: on {count} of them, {erasure}"));
            }
        }
    }

    fn batch(&self) -> Option<u64> {
        if let Work::More(id) = self.work { Some(id) } else { None }
    }

    /// Sends the targets in as few requests as the socket's limits allow.
    fn submit(
        &mut self,
        mut targets: &[Target],
        dry_run: bool,
    ) -> Result<Vec<NodeResult>, Failure> {
        let size = |value: &dyn Fn() -> serde_json::Result<Vec<u8>>| {
            value().map_or(0, |bytes| bytes.len() as u64)
        };
        let mut results = Vec::new();
        while !targets.is_empty() {
            let mut bytes = 0;
            let fits = |target: &&Target| {
                bytes += size(&|| serde_json::to_vec(target));
                bytes <= limits::PAYLOAD_BYTES / 2
            };
            let (part, rest) = targets.split_at(
                targets.iter().take(limits::REQUEST_NODES).take_while(fits).count().max(1),
            );
            let BatchOptions { max_failures, expire_after, .. } = *self.options;
            let submission = Submission {
                work: self.work.clone(),
                targets: part.into(),
                payload: self.payload.clone(),
                max_failures,
                expire_after,
                dry_run,
            };
            let answer = ask!(
                self.client,
                Request::Node(NodeRequest::Submit(Box::new(submission))),
                Results
            );
            let mut answer = answer.inspect_err(|_| {
                if let Some(id) = self.batch()
                    && !results.is_empty()
                {
                    self.out.aside(format_args!("part of the nodes were accepted, as batch {id}"));
                }
            })?;
            self.work = answer.batch.map_or(self.work.clone(), Work::More);
            results.append(&mut answer.results);
            targets = rest;
        }
        Ok(results)
    }

    /// Makes a dry run, and binds each target to its node as that showed it.
    fn plan(&mut self, targets: &mut [Target]) -> Result<Vec<NodeResult>, Failure> {
        let plan = self.submit(targets, true)?;
        let mut by_name = BTreeMap::new();
        for result in &plan {
            for name in result.uuid.iter().chain([&result.node]) {
                by_name.insert(name.to_lowercase(), result);
            }
        }
        for target in targets {
            let result = by_name.get(&target.node.to_lowercase());
            target.was_left_out |= result.is_none_or(|result| result.outcome != Outcome::Planned);
            if target.shown.is_none() {
                target.shown = result.and_then(|result| result.snapshot.clone());
            }
        }
        Ok(plan)
    }

    /// Shows what the verb would hit, and asks. Only what was shown goes ahead.
    fn confirm(&mut self, targets: &mut [Target], harm: &str) -> Result<(), Failure> {
        let plan = self.plan(targets)?;
        let hit: Vec<&NodeResult> =
            plan.iter().filter(|result| result.outcome == Outcome::Planned).collect();
        if hit.is_empty() {
            return Ok(());
        }
        let erases_nothing = hit.iter().all(|result| result.erasure == Some(Erasure::Off));
        let harm = match self.verb {
            Verb::Undeploy if erases_nothing => "ends what runs on the nodes",
            Verb::Provide if erases_nothing => "offers the nodes with their disks as they are",
            _ => harm,
        };
        self.out.aside(format_args!(
            "{} {harm}. It would run on {} of the {} nodes selected:",
            self.verb,
            hit.len(),
            plan.len()
        ));
        for result in &hit {
            self.out.aside(format_args!("  {} ({})", result.node, result.reason));
        }
        if self.verb == Verb::Recover {
            for result in plan.iter().filter(|result| result.outcome == Outcome::Refused) {
                self.out.aside(format_args!("  not {}: {}", result.node, result.reason));
            }
        }
        // Standard input may be the list of nodes.
        let terminal =
            if stderr().is_terminal() { std::fs::File::open("/dev/tty").ok() } else { None };
        let terminal =
            terminal.ok_or(Failure::Usage("nothing was done; add --yes to go ahead".into()))?;
        self.out.aside("Go ahead? [y/N]");
        let answer =
            BufReader::new(terminal).lines().next().and_then(Result::ok).unwrap_or_default();
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Failure::Failed("nothing was done".into())),
        }
    }

    fn follow(
        &mut self,
        mut refused: Vec<Target>,
        progress: &mut Progress,
        time_limit: Duration,
        interrupted: &AtomicBool,
    ) -> Result<(), Failure> {
        if let Ok(status) = ask!(self.client, Request::Status, Status)
            && !progress.results.iter().all(has_ended)
        {
            if status.paused {
                self.out.aside("the agent is paused; `pointsman resume` lets the work start");
            }
            for note in status.nodes.iter().flat_map(|nodes| &nodes.notes) {
                self.out.aside(format_args!("note: {note}"));
            }
        }
        // They are offered again later, and the request is for the machines as they are now.
        refused.retain(|target| progress.is_refused(target));
        self.plan(&mut refused)?;
        let total = progress.results.len();
        let is_live = self.out.is_terminal && !self.out.json;
        let bar = if is_live {
            progress_bar(self.verb.to_string(), total as u64)
        } else {
            ProgressBar::hidden()
        };
        let (began, mut last_heard, mut was_away) = (Instant::now(), Instant::now(), false);
        let mut news = progress.results.clone();
        let result = loop {
            for result in news.drain(..).filter(has_ended) {
                bar.inc(1);
                if !is_live {
                    self.out.line(format_args!(
                        "[{}/{total}] {} {}: {}",
                        bar.position(),
                        result.node,
                        result.outcome,
                        result.reason
                    ));
                }
            }
            bar.tick();
            refused.retain(|target| progress.is_refused(target));
            let leave = |why: String| {
                let batch =
                    or_blank(self.batch().map(|id| format!("; see `pointsman batch show {id}`")));
                let unsent = (!refused.is_empty())
                    .then(|| format!(", and {} nodes were not accepted", refused.len()));
                format!("{why}: accepted work keeps running{}{batch}", or_blank(unsent))
            };
            if progress.results.iter().all(has_ended) {
                break Ok(());
            } else if interrupted.load(Ordering::Relaxed) {
                break Err(Failure::Interrupted(leave("interrupted".into())));
            } else if !time_limit.is_zero() && began.elapsed() >= time_limit {
                break Err(Failure::Failed(leave(format!(
                    "not ended after {}",
                    format_duration(time_limit)
                ))));
            }
            // The longer it has taken, the less a moment matters.
            sleep((began.elapsed() / 20).clamp(TICK, 5 * TICK));
            match self.catch_up(&refused, progress, was_away, &mut news) {
                Ok(()) => (last_heard, was_away) = (Instant::now(), false),
                // Without a batch to look in, a request whose answer was lost cannot be repeated.
                Err(Failure::Unreachable(_) | Failure::Busy(_))
                    if self.batch().is_some() && last_heard.elapsed() < limits::AGENT_ABSENCE =>
                {
                    was_away = true
                }
                Err(failure) => break Err(failure),
            }
        };
        bar.finish_and_clear();
        result
    }

    /// Fetches new results, and feeds in as many refused nodes as there is room for.
    fn catch_up(
        &mut self,
        refused: &[Target],
        progress: &mut Progress,
        was_away: bool,
        news: &mut Vec<NodeResult>,
    ) -> Result<(), Failure> {
        let room = match self.batch() {
            Some(id) => {
                let batch = ask!(
                    self.client,
                    Request::Node(NodeRequest::Batch {
                        id,
                        from: progress.next,
                        pending: was_away
                    }),
                    Batch
                )?;
                progress.next = batch.next;
                news.extend(progress.update(batch.results));
                if batch.stopped.is_some() { usize::MAX } else { batch.room }
            }
            None => ask!(self.client, Request::Status, Status)?
                .nodes
                .map_or(1, |nodes| nodes.lane.queue.saturating_sub(nodes.lane.queued)),
        };
        let next: Vec<Target> = refused
            .iter()
            .filter(|target| progress.is_refused(target))
            .take(room)
            .cloned()
            .collect();
        news.extend(progress.update(self.submit(&next, false)?));
        Ok(())
    }
}
