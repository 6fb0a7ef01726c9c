//! Taking in a reading of Ironic, and what follows from it: answers, jams, restarts and repairs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::cache::CachedNode;
use super::lives;
use super::read::Read;
use crate::api::{Failure, Submission, Target, Work};
use crate::config::Scope;
use crate::engine::{Context, Notice};
use crate::model::Node;
use crate::model::diagnosis::Symptom;
use crate::model::life::Event;
use crate::model::order::Order;
use crate::nodes::ironic::{Answers, ReadError, Reading};
use crate::nodes::owners::{Owners, view};
use crate::nodes::request::admit::admit;
use crate::nodes::request::intent::Author;
use crate::nodes::request::serve;
use crate::nodes::rollout::driver;
use crate::nodes::rules::cause;
use crate::nodes::rules::job::Phase;
use crate::nodes::rules::restart::NoRestart;
use crate::nodes::rules::route::Route;
use crate::nodes::work::jobs::QueueKind;
use crate::time::Time;

pub fn finish(
    lane: &mut Owners,
    read: &Read,
    reading: Result<Box<Reading>, ReadError>,
    context: &mut Context,
) {
    if lane.origin.is_outdated(read) {
        return lane.reader.discard(read);
    }
    let reading = reading.and_then(|reading| lane.origin.check(reading, view!(lane), context));
    let error = reading.as_ref().err().cloned();

    lane.reader.finish(read, error.as_ref(), lane.settings.poll_interval, context.now);
    if let Ok(reading) = reading {
        absorb(lane, read, *reading, context);
        if read.is_sweep() {
            review(lane, read.asked, context);
        }
    }
    for waiter in lane.waiters.take_covered(read) {
        match &error {
            None => serve::examine_or_serve(lane, waiter, context),
            Some(blind @ ReadError::Blind(_)) => {
                waiter.requester.answer(Err(Failure::Unreachable(blind.to_string())));
            }
            Some(error) => serve::serve_from_memory(lane, waiter, &error.to_string(), context),
        }
    }
}

fn absorb(lane: &mut Owners, read: &Read, mut reading: Reading, context: &mut Context) {
    let now = context.now;
    if let Some(ring) = reading.ring.take() {
        lane.reader.sweep_by(lane.conductors.note_ring(ring, read, context));
    }
    if read.is_sweep() {
        for name in lane.conductors.note_health(reading.health.clone()) {
            let (subject, detail) =
                (&format!("conductor {name}"), "it is dead; start it again".into());
            context.record(Notice {
                subject,
                event: "died",
                detail,
                log: Some(log::Level::Error),
                ..Notice::default()
            });
        }
    }
    lane.cache.note_service(&reading, now);
    if lane.settings.offered != Some(reading.version) {
        Arc::make_mut(&mut lane.settings).offered = Some(reading.version);
        log::info!("Ironic is {}", lane.settings.release());
        lane.settings.pool_warnings().for_each(|warning| log::warn!("{warning}"));
    }
    for (node, detail) in lane.cache.moves(&reading.nodes, read.asked) {
        if !lane.jobs.of_node(&node.uuid).any(|job| job.phase != Phase::Queued) {
            let (subject, id) = (node.label(), Some(&*node.uuid));
            context.record(Notice {
                subject,
                id,
                actor: "others",
                event: "moved",
                detail,
                ..Notice::default()
            });
        }
    }
    let refused =
        lane.jam.find_refusals(view!(lane), &reading.nodes, lane.restarter.last_restart(), now);

    let changes = lane.cache.changes(&reading.nodes, read.asked);
    lane.reader.sweep_by(lane.cache.absorb(read, reading, &lane.settings, context));
    for change in changes {
        let (uuid, erasure) = (&change.new.uuid, lane.view().erasure(&change.new));
        let job = lane.jobs.of_node(uuid).find(|job| {
            job.is_sent() && job.prepare.is_none() && !job.verb.is_urgent() && !job.verb.is_power()
        });
        let ours = job.and_then(|job| Some((job, &lane.batches.get(job.batch).ok()?.order)));
        lane.lives.observe(&change, ours, erasure, &lane.settings, context);
        note_failure(lane, uuid, context);
    }
    if read.is_sweep() {
        lane.lives.review(&lane.cache, &lane.settings);
    }
    for uuid in refused {
        lane.reader.sweep_by(lane.jam.note_refusal(view!(lane), &uuid, now));
    }
    lane.jobs.reconsider();
}

/// Enters the node's failure in its record, if it has failed. A later call corrects the cause.
pub fn note_failure(lane: &mut Owners, uuid: &str, context: &mut Context) {
    let Some(cached) = lane.cache.find(uuid).filter(|it| it.node.provision_state.is_failed())
    else {
        return;
    };
    let (node, case) = (&cached.node, lane.view().case(cached));
    let (Some(at), Some(cause)) = (node.provision_updated_at, cause::diagnose(case)) else {
        return;
    };
    let failure = Event::Failed {
        state: node.provision_state.clone(),
        cause: cause.id.into(),
        step: case.step().map(Into::into),
        is_machines: cause::is_machines_failure(case),
    };
    // Power sync erases the error, and an earlier reading may still have had it.
    let is_known = case.error().is_some()
        || lives::life(uuid, context).is_none_or(|life| !life.has_failure(at));
    if is_known && !node.was_refused() {
        lane.lives.change(node, context, |life| life.note_failure(at, failure));
    }
}

/// Acts on a complete reading of the fleet, which was `asked` for then.
fn review(lane: &mut Owners, asked: Time, context: &mut Context) {
    let gated: BTreeSet<&str> = lane.gate.nodes().collect();
    lane.cache.drop_unlisted(asked, |uuid| {
        lane.jobs.newest_of(uuid).is_some()
            || lane.machines.downtime(uuid).is_some()
            || gated.contains(uuid)
    });
    if let Err(error) = lane.machines.review(&lane.cache, asked, context) {
        log::error!("{error}");
    }
    driver::review(lane, context);
    if let Scope::Shard(_) = lane.settings.scope {
        // The other shards' work has just been forgotten.
        lane.reader.distrust_load();
    }
    lane.reader.sweep_by(lane.jam.review(
        view!(lane),
        asked,
        lane.restarter.last_restart(),
        context,
    ));
    lane.outbox.extend(lane.restarter.review(view!(lane), &lane.jam, context));
    if let Some(NoRestart::Working(_)) = lane.restarter.obstacle() {
        lane.reader.sweep_by(context.now + lane.settings.watchdog.confirm_after);
    }
    let view = lane.view();
    // Skip nodes that lack a driver, which may be a whole conductor group, and symptoms that no
    // history would explain, such as a person's maintenance.
    let needs_details = |cached: &&CachedNode| {
        let case = view.case(cached);
        !case.lacks_driver && case.symptom().is_some_and(Symptom::needs_details)
    };
    let unwell = lane.cache.in_scope().filter(needs_details);
    let unwell =
        unwell.map(|cached| (Arc::clone(&cached.node), view.full_depth(&cached.node))).collect();
    if !lane.settings.examines_on_request {
        lane.examiner.review(unwell);
    }
    for (node, repair) in lane.watchdog.review(view!(lane), context) {
        start_repair(lane, &node, repair, context);
    }
}

fn start_repair(lane: &mut Owners, node: &Node, repair: Route, context: &mut Context) {
    let submission = Submission::new(
        Work::New(Order::plain(repair.verb)),
        vec![Target { node: node.uuid.to_string(), ..Target::default() }],
    );
    let has_to_wait = context.held().is_some()
        || lane.jam.affects(view!(lane), &node.uuid)
        || lane.jobs.newest_of(&node.uuid).is_some()
        || lane.jobs.queue(QueueKind::of(repair.verb)).room() == 0;
    // Admission commits the charge before the job.
    if has_to_wait || !lane.watchdog.charge(&node.uuid, &lane.settings.watchdog, context) {
        return;
    }
    let author = Author { user: "watchdog", reason: None };
    match admit(lane, &submission, &Answers::default(), Some(repair), author, context) {
        Ok(answer) if answer.results.iter().any(|result| result.outcome.is_pending()) => {
            context.count("node_repairs_total", format!("verb=\"{}\"", repair.verb))
        }
        // Admission has entered its refusal in the history.
        Ok(_) => {}
        Err(failure) => log::warn!("{} is not repaired: {failure}", node.label()),
    }
}
