//! Following a batch to its end, and summing it up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde::Serialize;
use signal_hook::consts::SIGINT;

use super::TICK;
use crate::api::{BatchReport, Failure, NodeRequest, NodeResult, Request, Results, Wait};
use crate::cli::output::{Output, or_blank, progress_bar, tally};
use crate::cli::{ask, report};
use crate::control::Client;
use crate::limits;
use crate::model::erasure::Erasure;
use crate::model::outcome::Outcome;
use crate::text::{self, node_key, some_of};
use crate::time::format_duration;

/// Where a batch stands, as far as the command knows. It is also what `--json` prints.
#[derive(Default, Serialize)]
pub struct Progress {
    pub batch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    boot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lets_go: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paused: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    blocked: Option<String>,
    /// The agent's last report, without its results.
    #[serde(skip)]
    report: Option<BatchReport>,
    /// The same request had been made before and its batch is still open, so that batch continues.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_continued: bool,
    /// Accepted work goes on after the command has ended.
    still_running: bool,
    /// Why the command has stopped waiting, if the batch has not ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    /// Each node's latest result, in the order in which the nodes first appeared.
    results: Vec<NodeResult>,
    /// The place in `results` of each name and UUID.
    #[serde(skip)]
    places: BTreeMap<String, usize>,
    /// The number of the next result that the agent has for us.
    #[serde(skip)]
    next: u64,
    /// The places of the results that have ended, and have not been printed.
    #[serde(skip)]
    news: Vec<usize>,
}

/// Offers nodes that were refused as busy again, up to the given number.
pub type Feed<'a> = &'a mut dyn FnMut(&mut Progress, usize) -> Result<(), Failure>;

fn has_ended(result: &NodeResult) -> bool {
    !result.outcome.is_pending() && result.outcome != Outcome::Busy
}

/// The first Ctrl-C ends the wait with a summary, and a second ends the command at once.
pub fn catch_interrupt() -> Result<Arc<AtomicBool>, Failure> {
    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_shutdown(SIGINT, 130, Arc::clone(&interrupted))
        .and_then(|_| signal_hook::flag::register(SIGINT, Arc::clone(&interrupted)))
        .map_err(|error| Failure::Failed(format!("cannot listen for Ctrl-C: {error}")))?;
    Ok(interrupted)
}

impl Progress {
    fn update(&mut self, results: Vec<NodeResult>) {
        for mut result in results {
            result.make_public();
            let keys: Vec<String> =
                result.uuid.iter().chain([&result.node]).map(|key| node_key(key)).collect();
            let place = keys
                .iter()
                .find_map(|key| self.places.get(key))
                .copied()
                .unwrap_or(self.results.len());
            self.places.extend(keys.into_iter().map(|key| (key, place)));
            let old = self.results.get(place).map(|old| old.outcome);
            if result.outcome == Outcome::Busy && old.is_some() {
                continue;
            }
            if has_ended(&result) && old != Some(result.outcome) {
                self.news.push(place);
            }
            match self.results.get_mut(place) {
                Some(old) => *old = result,
                None => self.results.push(result),
            }
        }
    }

    pub fn take_answer(&mut self, answer: Results) {
        self.batch = answer.batch.or(self.batch);
        self.is_continued |= answer.is_continued;
        (self.limits, self.boot) = (answer.limits, answer.boot);
        self.update(answer.results);
    }

    pub fn take_in(&mut self, mut batch: BatchReport) {
        self.update(std::mem::take(&mut batch.results));
        (self.batch, self.next) = (Some(batch.id), batch.next);
        (self.limits, self.boot) = (batch.limits.clone(), batch.boot.clone());
        (self.paused, self.blocked) = (batch.paused.clone(), batch.blocked.clone());
        self.report = Some(batch);
    }

    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub fn has_busy(&self) -> bool {
        self.results.iter().any(|result| result.outcome == Outcome::Busy)
    }

    /// Why the batch cannot go on without a person, once nothing of it is under way.
    fn halt(&self) -> Option<String> {
        self.describe_halt()
            .filter(|_| self.report.as_ref().is_some_and(|report| report.under_way == 0))
    }

    /// Why the batch is halted, if this command only continued it: a repeat does not lift a pause.
    pub fn halt_of_continued(&self) -> Option<String> {
        self.describe_halt().filter(|_| self.is_continued)
    }

    fn describe_halt(&self) -> Option<String> {
        let report = self.report.as_ref()?;
        let paused = report.paused.as_ref().map(|why| ("paused", why));
        let (word, why) = paused.or(report.blocked.as_ref().map(|why| ("blocked", why)))?;
        Some(format!(
            "batch {} is {word}, as {why}; {}",
            report.id,
            or_blank(report.way_on.as_ref())
        ))
    }

    /// A [`Feed`] for a command that cannot offer nodes again, and so need not wait for them.
    pub fn give_up_busy(&mut self, _room: usize) -> Result<(), Failure> {
        for result in self.results.iter_mut().filter(|result| result.outcome == Outcome::Busy) {
            result.outcome = Outcome::Refused;
        }
        Ok(())
    }

    pub fn is_busy(&self, node: &str) -> bool {
        self.places
            .get(&node_key(node))
            .is_some_and(|place| self.results[*place].outcome == Outcome::Busy)
    }

    /// Waits until the batch has ended or is paused. A `time_limit` of zero is none.
    pub fn follow(
        &mut self,
        watch: Watch<'_>,
        time_limit: Duration,
        interrupted: &AtomicBool,
        feed: Feed<'_>,
    ) -> Result<(), Failure> {
        if !self.results.iter().all(has_ended) {
            watch.print_notes();
            self.print_limits(watch.out);
        }
        if self.is_continued {
            watch.out.line(format_args!(
                "the same request has not ended, so batch {} goes on",
                or_blank(self.batch)
            ));
        }
        let is_live = watch.out.is_terminal && !watch.out.json;
        let bar = if is_live {
            progress_bar(watch.action.to_owned(), self.results.len() as u64)
        } else {
            ProgressBar::hidden()
        };
        let began = Instant::now();
        let mut last_heard = began;
        let mut was_away = false;
        let mut is_current = false;
        let mut last_waits = String::new();
        let mut is_overdue = false;
        let ended = loop {
            self.print_news(&bar, is_live, watch.out);
            let has_all_ended = self.results.iter().all(has_ended);
            if let Some(halt) = self.halt().filter(|_| is_current || has_all_ended) {
                break Err(Failure::Failed(halt));
            } else if has_all_ended {
                break Ok(());
            } else if interrupted.load(Ordering::Relaxed) {
                break Err(Failure::Interrupted(self.leave("interrupted", watch.client)));
            } else if is_overdue {
                break Err(Failure::Failed(self.leave(
                    &format!("not ended after {}", format_duration(time_limit)),
                    watch.client,
                )));
            }
            // Polls less often as the wait gets longer.
            sleep((began.elapsed() / 20).clamp(TICK, 5 * TICK));
            is_overdue = !time_limit.is_zero() && began.elapsed() >= time_limit;
            // Also fetches the pending nodes if the agent was unreachable, as an answer may have
            // been lost, or if the wait is about to end, so that the summary shows what is running
            // and what is queued.
            let with_pending = was_away
                || self.halt().is_some()
                || is_overdue
                || interrupted.load(Ordering::Relaxed);
            match self.catch_up(watch.client, with_pending, feed) {
                Ok(()) => {
                    (last_heard, was_away) = (Instant::now(), false);
                    // The loop ends at a halt only once the pending nodes have been fetched.
                    is_current = with_pending;
                    self.print_waits(watch, &bar, is_live, &mut last_waits);
                }
                // Without a batch to look in, a request whose answer was lost cannot be repeated.
                Err(Failure::Unreachable(_) | Failure::Busy(_))
                    if self.batch.is_some() && last_heard.elapsed() < limits::AGENT_ABSENCE =>
                {
                    was_away = true;
                }
                Err(failure) => break Err(failure),
            }
        };
        bar.finish_and_clear();
        self.note = ended.as_ref().err().map(ToString::to_string);
        ended
    }

    /// Fetches new results, and feeds in as many refused nodes as there is room for.
    fn catch_up(&mut self, client: &Client, pending: bool, feed: Feed<'_>) -> Result<(), Failure> {
        let Some(id) = self.batch else {
            let nodes = ask!(client, Request::Status, Status)?.nodes;
            feed(
                self,
                nodes.map_or(1, |nodes| nodes.lane.queue.saturating_sub(nodes.lane.queued)),
            )?;
            return Ok(());
        };
        let batch = ask!(
            client,
            Request::Node(NodeRequest::Batch { id, from: self.next, pending }),
            Batch
        )?;

        let room = if batch.stopped.is_some() { usize::MAX } else { batch.room };
        self.take_in(*batch);
        feed(self, room)
    }

    fn print_limits(&self, out: &Output) {
        for (label, text) in [("limits", &self.limits), ("boot", &self.boot)] {
            if let Some(text) = text {
                out.line(format_args!("{label}: {text}"));
            }
        }
    }

    fn print_news(&mut self, bar: &ProgressBar, is_live: bool, out: &Output) {
        let ended = self.results.iter().filter(|result| has_ended(result)).count();
        let before = ended.saturating_sub(self.news.len());
        for (number, place) in (before + 1..).zip(std::mem::take(&mut self.news)) {
            let NodeResult { node, outcome, reason, .. } = &self.results[place];
            // The summary gives each error, once.
            let reason = if outcome.is_success() { format!(": {reason}") } else { String::new() };
            if !is_live {
                out.line(format_args!(
                    "[{number}/{}] {node} {outcome}{reason}",
                    self.results.len()
                ));
            }
        }
        bar.set_position(ended as u64);
    }

    fn print_waits(&self, watch: Watch<'_>, bar: &ProgressBar, is_live: bool, last: &mut String) {
        let Some(BatchReport { waits, seconds_left, limits: Some(_), .. }) = &self.report else {
            return;
        };
        let line = |Wait { reason, nodes, count }: &Wait| {
            format!("  {}: {reason}", some_of(nodes, *count, nodes.len()))
        };
        let lines: Vec<String> = waits.iter().take(8).map(line).collect();
        let left = or_blank(seconds_left.map(|seconds| {
            format!(", about {} left", format_duration(Duration::from_secs(seconds)))
        }));
        let waits = lines.join("\n");
        if is_live {
            let lines: String =
                lines.iter().map(|line| crate::text::printable(line) + "\n").collect();
            bar.set_message(format!("{lines}{}{left}", watch.action));
        } else if waits != *last && !lines.is_empty() {
            watch.out.line(format_args!("{} goes on{left}:", watch.action));
            watch.out.lines(lines);
        }
        *last = waits;
    }

    fn leave(&self, why: &str, client: &Client) -> String {
        if let Some(id) = self.batch.filter(|_| client.is_in_command) {
            return format!(
                "{why}: Ironic finishes what it has been sent, and nothing more starts; the same command goes on, and so does `pointsman batch resume {id}` for the same cloud"
            );
        }
        let busy = self.results.iter().filter(|result| result.outcome == Outcome::Busy).count();
        let unsent = or_blank(
            (busy > 0).then(|| format!(", and the agent has not accepted {}", text::nodes(busy))),
        );
        let batch =
            or_blank(self.batch.map(|id| format!("; `pointsman batch wait {id}` follows it")));
        format!("{why}: accepted work keeps running{unsent}{batch}")
    }

    /// Prints the outcome, and returns the command's own. `followed` is how the wait ended, if there was one.
    pub fn finish(
        mut self,
        watch: Watch<'_>,
        followed: Option<Result<(), Failure>>,
    ) -> Result<(), Failure> {
        self.still_running =
            self.paused.is_none() && self.results.iter().any(|result| result.outcome.is_pending());
        watch.out.report(&self, |progress| progress.summarise(watch, followed.is_some()));
        followed.unwrap_or(Ok(()))?;
        report::verdict("node", self.results.iter().map(|result| result.outcome))
    }

    /// After a wait, each node has had its line, so only those that did not succeed are listed again.
    fn summarise(&self, Watch { out, action, .. }: Watch<'_>, has_waited: bool) {
        let results = &self.results;
        if !has_waited {
            out.lines(report::results(results));
            self.print_limits(out);
        }
        let batch = or_blank(self.batch.map(|id| format!(" (batch {id})")));
        let counts = if results.is_empty() {
            "no node".into()
        } else {
            tally(&Outcome::count(results.iter().map(|result| result.outcome)))
        };
        out.line(format_args!("{action}{batch}: {counts}"));
        if has_waited {
            let unsuccessful =
                results.iter().filter(|result| has_ended(result) && !result.outcome.is_success());
            out.lines(
                report::results(unsuccessful).iter().map(|line| format!("  {line}")).collect(),
            );
        }
        if self.boot.is_none() && results.iter().any(|result| result.boot_seen == Some(false)) {
            out.line("boot: not seen, since Ironic only switches the power on; --ready URL lets the agent look");
        }
        if let Some(why) = self.report.as_ref().and_then(|report| report.unmarked.as_ref()) {
            out.aside(format_args!("note: a node's extra could not be written, so other agents do not see that it is out of service: {why}"));
        }
        for erasure in [Erasure::MetadataOnly, Erasure::OtherSteps, Erasure::Off, Erasure::Unknown]
        {
            let goes_ahead = |result: &&NodeResult| {
                result.outcome == Outcome::Succeeded || result.outcome.is_pending()
            };
            let count = results
                .iter()
                .filter(goes_ahead)
                .filter(|result| result.erasure == Some(erasure))
                .count();
            if count > 0 {
                out.aside(format_args!("note: on {count} of them, {erasure}"));
            }
        }
    }
}

/// Whom to ask about a batch, and where to print.
#[derive(Clone, Copy)]
pub struct Watch<'a> {
    pub client: &'a Client,
    pub out: &'a Output,
    /// What the work is called.
    pub action: &'a str,
}

impl Watch<'_> {
    /// Prints why the wait may be long. If the agent is unreachable, `follow` reports that.
    fn print_notes(self) {
        let Ok(status) = ask!(self.client, Request::Status, Status) else { return };
        if status.paused {
            self.out.aside("the agent is paused; `pointsman resume` lets the work start");
        }
        for note in status.nodes.iter().flat_map(|nodes| &nodes.notes) {
            self.out.aside(format_args!("note: {note}"));
        }
    }
}
