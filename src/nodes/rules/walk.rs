//! A job, and the restarts of a conductor, over every reading and every result of a call.
//!
//! The clock stands still, and time passes by making what is stored older.

use std::time::Duration;

use super::job::{Job, Next, Phase, Prepare, Seen};
use super::restart::{Conductor, Restarts};
use super::watchdog::Trouble;
use crate::model::call::{CallResult, Fault, Receipt};
use crate::model::node::NO_WORKERS;
use crate::model::outcome::Outcome;
use crate::model::{Node, State, Verb};
use crate::sim::walk::{Graph, Step};
use crate::time::Time;
use crate::{config, limits};

fn day(number: u64) -> Time {
    Time::default() + Duration::from_hours(24 * number)
}

/// The node in each kind of state: moved or not, refused or not, locked or not.
fn readings(first: &State) -> Vec<Node> {
    use State::*;
    let mut nodes = Vec::new();
    for state in [first, &Deploying, &DeployWait, &DeployHold, &DeployFailed, &Manageable, &Active]
    {
        for bits in 0..8 {
            nodes.push(Node {
                provision_state: state.clone(),
                provision_updated_at: (bits & 1 > 0).then(|| day(1)),
                last_error: (bits & 2 > 0).then(|| NO_WORKERS.into()),
                reservation: (bits & 4 > 0).then(|| "conductor".into()),
                instance_info: Some(Box::default()),
                ..Node::default()
            });
        }
    }
    nodes
}

/// Each kind of result, and whether the call may have changed something.
fn results() -> Vec<(CallResult, bool)> {
    let answer = |status, text: &str| {
        Err(Fault::Answered { status, message: text.into(), request_id: None })
    };
    vec![
        (Ok(Receipt::default()), true),
        (Err(Fault::Lost(String::new())), true),
        (answer(504, ""), true),
        (answer(500, ""), true),
        (answer(500, "Unable to establish connection"), true),
        (Err(Fault::NotSent(String::new())), false),
        (answer(503, "free conductor workers"), false),
        (answer(409, "is locked by"), false),
        (answer(400, ""), false),
    ]
}

fn walk(verb: Verb, from: State, prepare: Option<Prepare>, then: Option<Verb>) -> Graph {
    let (rules, now, nodes, results) =
        (config::Nodes::default(), day(10), readings(&from), results());
    let job = Job::new(1, 1, verb, &nodes[0], now, Duration::from_secs(1));
    let start = Job { prepare, then, phase: Phase::Ready { at: now }, ..job };
    // What only spaces the retries or words a report is left out, and so is a finished preparation.
    let key = |job: &Option<Job>| {
        job.clone().map(|job| {
            let unclear_preparations = job.prepare.map_or(0, |_| job.unclear_preparations);
            Job {
                unclear_preparations,
                refusals: 0,
                last_problem: None,
                last_refusal: None,
                ending: job.ending.as_ref().map(|_| Outcome::Failed.because("")),
                last_call: now,
                ..job
            }
        })
    };
    Graph::explore(Some(start), key, |job, to| {
        let Some(job) = job else { return };
        let mut older = job.clone();
        if let Phase::Ready { at } | Phase::Unsure { at, .. } | Phase::Running { at } =
            &mut older.phase
        {
            *at = day(2);
        }
        older.refused_since = older.refused_since.map(|_| day(2));
        to(Some(older), Step::default());
        let mut restarted = job.clone();
        restarted.resume(now);
        to(Some(restarted), Step::default());

        let sights = nodes.iter().map(|node| (Some(node), None));
        for (node, trouble) in
            sights.chain([(None, None), (Some(&nodes[8]), Some(&Trouble::Orphan))])
        {
            let mut job = Job { last_call: day(2), ..job.clone() };
            let asked = now + Duration::from_micros(1);
            match (
                job.step(Some(Seen { node, asked, trouble, may_be_hidden: false }), &rules, now),
                node,
            ) {
                (Next::End(_), _) => to(None, Step::default()),
                (Next::Send, Some(node)) => {
                    let kind = if job.prepare.is_some() { "prepare" } else { "verb" };
                    job.send(node);
                    for (result, changes) in &results {
                        let mut job = job.clone();
                        let end = job.sent(result, &rules, now, 0.0);
                        to(
                            end.is_none().then_some(job),
                            Step { change: changes.then_some(kind), ..Step::default() },
                        );
                    }
                    job.resume(now);
                    to(Some(job), Step { change: Some(kind), ..Step::default() });
                }
                _ => to(Some(job), Step::default()),
            }
        }
    })
}

/// A job is one request, or one charge to a node's repairs, and has no cycle that changes anything.
#[test]
fn no_endless_loop_whatever_a_job_sees_and_hears() {
    use {Prepare::*, State::*, Verb::*};
    let most = limits::UNCLEAR_CALLS;
    for (verb, from, prepare, then, expected) in [
        (Deploy, Available, Some(InstanceInfo), None, [2 * most, most]),
        (Rebuild, Active, None, None, [0, most]),
        (Manage, CleanFailed, Some(Prepare::EndMaintenance), Some(Provide), [most, 2 * most]),
        (Abort, DeployWait, None, None, [0, most]),
        (Delete, Available, None, None, [0, most]),
        (PowerOff, Active, None, None, [0, most]),
        (Reboot, Active, None, None, [0, 1]),
    ] {
        let graph = walk(verb, from, prepare, then);
        println!("{verb}: {} states", graph.states());
        let found = ["prepare", "verb"].map(|kind| graph.most(|it| it == kind, |_| true));
        assert_eq!(found, expected, "{verb}");
    }
}

#[test]
fn no_endless_loop_whatever_a_conductor_does_between_restarts() {
    let (rules, now) = (config::Watchdog::default(), day(10));
    let key = |it: &Restarts| (it.budget.outline(now), it.orphans);
    let graph = Graph::explore(Restarts::default(), key, |restarts, to| {
        let mut rested = restarts.clone();
        rested.budget.rewind(&rules.restarts(), day(1));
        to(rested, Step { rests: true, ..Step::default() });
        for bits in 0..32 {
            let [running, jammed, is_working] = [1, 2, 4].map(|bit| bits & bit > 0);
            let conductor =
                Conductor { running, jammed, orphans: bits / 8, live_work: is_working.into() };
            let mut restarts = restarts.clone();
            let change = restarts.charge(conductor, &rules, now).ok().map(|()| "restart");
            assert!(change.is_none() || running && !is_working, "no harm unasked");
            to(restarts, Step { change, ..Step::default() });
        }
    });
    assert_eq!(graph.most(|_| true, |step| !step.rests), rules.max_restarts);
}
