//! What a node costs its conductor, and whether there is room for one more.

use std::collections::BTreeMap;

use super::job::{Job, Phase, Seen};
use super::ring::{Placement, Ring};
use super::watchdog::Trouble;
use crate::limits;
use crate::model::hold::Hold;
use crate::model::{Node, Verb};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    /// One of the agent's own jobs.
    Job,
    Gate,
    /// A client that goes round the agent.
    Other,
}

/// Work that may start although the cap is reached, if some of the slots belong to nodes that only
/// wait for their ramdisk. Each kind has a small extra allowance: see [`share`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Power,
    /// Only a caller of the gate has this. The agent's own undeploys can wait in their queue.
    TearDown,
}

/// How far an operation has come, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoadStage {
    /// It waits for another's lock, a limit of Ironic's or a reading, and leaves its slot to others.
    Blocked,
    /// It has a slot, and is not sent.
    Ready,
    /// It has one of our threads.
    Calling,
    /// It has one of the conductor's workers, or may have.
    Working,
    /// It waits for its ramdisk, and will need a worker again.
    Waiting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    pub client: Client,
    pub stage: LoadStage,
    pub priority: Option<Priority>,
    /// It breaks off a wait, and uses that wait's slot.
    pub shares_slot: bool,
}

impl Cost {
    pub const OF_OTHER: Self = Self {
        client: Client::Other,
        stage: LoadStage::Working,
        priority: None,
        shares_slot: false,
    };
}

pub fn priority_of(verb: Verb) -> Option<Priority> {
    verb.is_power().then_some(Priority::Power)
}

/// `None` if the job costs nothing. `last` is the last reading of its node, however old.
pub fn job_stage(job: &Job, last: Option<Seen<'_>>) -> Option<LoadStage> {
    let node = last.and_then(|seen| seen.node);
    let is_locked = node.is_some_and(|node| node.reservation.is_some());
    let is_held = node.is_some_and(|node| job.has_reached_hold(node));
    match job.phase {
        _ if job.waits_for_drain() => None,
        Phase::Queued => None,
        Phase::Ready { .. } if is_locked || job.is_blocked || job.waits_for_limit() => {
            Some(LoadStage::Blocked)
        }
        Phase::Ready { .. } => Some(LoadStage::Ready),
        Phase::Sending => Some(LoadStage::Calling),
        // Ironic only notes an abort of a step that cannot be broken off.
        Phase::Running { .. } if job.verb == Verb::Abort && !is_locked => None,
        // A job at a hold step gives up its slot, or the `unhold` that it waits for could not
        // start.
        Phase::Running { .. } if is_held => None,
        Phase::Running { at } if !job.verb.is_power() => Some(sent_stage(at, last)),
        Phase::Running { .. } | Phase::Unsure { .. } => Some(LoadStage::Working),
    }
}

/// The stage of an operation that Ironic had by the time `sent`.
pub fn sent_stage(sent: Time, last: Option<Seen<'_>>) -> LoadStage {
    match last {
        Some(Seen { node: Some(node), asked, .. })
            if asked > sent && node.provision_state.is_waiting() && node.reservation.is_none() =>
        {
            LoadStage::Waiting
        }
        _ => LoadStage::Working,
    }
}

/// Another client's work counts only while it has a worker. A node that is stuck for good has none.
pub fn holds_worker(node: &Node, trouble: Option<&Trouble>) -> bool {
    node.takes_worker() && !trouble.is_some_and(Trouble::is_stuck)
}

/// Whether the work that a caller of the gate began still goes on. Only provisioning has waits.
pub fn keeps_gate_slot(seen: Seen<'_>, is_provisioning: bool) -> bool {
    let is_busy = |node: &Node| {
        node.takes_worker()
            || node.reservation.is_some()
            || is_provisioning && node.provision_state.is_waiting()
    };
    seen.node.is_some_and(is_busy) && !seen.trouble.is_some_and(Trouble::is_stuck)
}

/// A job or a caller of the gate that wants to go ahead.
#[derive(Clone, Debug)]
pub struct Applicant {
    pub client: Client,
    pub placement: Placement,
    pub priority: Option<Priority>,
    pub shares_slot: bool,
}

impl Applicant {
    pub fn of_job(job: &Job, placement: Placement) -> Self {
        Self { client: Client::Job, placement, priority: priority_of(job.verb), shares_slot: false }
    }
}

/// The work at one conductor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cap: usize,
    pub is_dead: bool,
    costs: BTreeMap<Cost, usize>,
}

impl Usage {
    pub fn count(&self, applies: impl Fn(&Cost) -> bool) -> usize {
        self.costs.iter().filter(|(cost, _)| applies(cost)).map(|(_, count)| count).sum()
    }

    /// The slots of `client`'s operations that have reached `stage`.
    pub fn slots(&self, client: Client, stage: LoadStage) -> usize {
        self.count(|cost| cost.client == client && cost.stage >= stage && !cost.shares_slot)
    }
}

/// The work at every conductor. Work whose conductor is not known counts against each, and needs room
/// at each live one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Load {
    /// What holds up work everywhere.
    holds: Vec<Hold>,
    /// Threads for the calls of jobs.
    workers: usize,
    is_shared: bool,
    conductors: BTreeMap<Placement, Usage>,
}

impl Load {
    /// With no work counted yet.
    pub fn new(
        ring: &Ring,
        holds: Vec<Hold>,
        workers: usize,
        cap: impl Fn(&Placement) -> usize,
    ) -> Self {
        let named =
            ring.0.iter().map(|member| (Some(member.hostname.clone()), ring.is_dead(member)));
        let conductors = named.chain([(None, false)]).map(|(placement, is_dead)| {
            let cap = cap(&placement).min(cap(&None));
            (placement, Usage { cap, is_dead, costs: BTreeMap::new() })
        });
        Self { holds, workers, is_shared: ring.is_shared(), conductors: conductors.collect() }
    }

    pub fn add(&mut self, placement: &Placement, mut cost: Cost) {
        let usage = self.conductors.entry(placement.clone()).or_default();
        let is_blocked = |cost: &Cost| cost.stage == LoadStage::Blocked;
        if is_blocked(&cost) && usage.count(is_blocked) >= limits::LOCK_WAITERS {
            cost.stage = LoadStage::Ready;
        }
        *usage.costs.entry(cost).or_default() += 1;
    }

    /// Counts the call of an applicant that has been let in.
    pub fn admit(&mut self, applicant: &Applicant) {
        let &Applicant { client, priority, shares_slot, .. } = applicant;
        self.add(
            &applicant.placement,
            Cost { client, stage: LoadStage::Calling, priority, shares_slot },
        );
    }

    pub fn conductors(&self) -> impl Iterator<Item = (&Placement, &Usage)> {
        self.conductors.iter()
    }

    /// Whether the applicant may stop waiting. Jobs that have started have the first claim to a slot.
    pub fn may_start(&self, applicant: &Applicant) -> Result<(), Hold> {
        self.check(applicant, LoadStage::Ready)
    }

    /// Whether the call of a job that has started may go out.
    pub fn may_send(&self, applicant: &Applicant) -> Result<(), Hold> {
        self.check(applicant, LoadStage::Calling)
    }

    /// Whether the applicant may start, and ahead of older work.
    pub fn may_pass(&self, applicant: &Applicant) -> bool {
        self.may_start(applicant).is_ok()
            && (applicant.shares_slot || self.has_share(applicant, LoadStage::Ready))
    }

    /// Whether ordinary work of `client` could start at some conductor.
    pub fn has_room(&self, client: Client) -> bool {
        self.conductors.keys().cloned().any(|placement| {
            let applicant = Applicant { client, placement, priority: None, shares_slot: false };
            self.may_start(&applicant).is_ok()
        })
    }

    /// Whether a job with `priority` could pass at some conductor.
    pub fn has_open_share(&self, priority: Priority) -> bool {
        self.conductors.keys().cloned().any(|placement| {
            self.may_pass(&Applicant {
                client: Client::Job,
                placement,
                priority: Some(priority),
                shares_slot: false,
            })
        })
    }

    /// Whether any job could go ahead, given a slot.
    pub fn has_thread_for_jobs(&self) -> bool {
        let is_call = |cost: &Cost| cost.client == Client::Job && cost.stage == LoadStage::Calling;
        let calls: usize = self.conductors.values().map(|usage| usage.count(is_call)).sum();
        self.holds.is_empty() && calls < self.workers
    }

    /// While jobs wait too, the gate gets half of the slots that other clients leave.
    pub fn is_owed_to_gate(&self, placement: &Placement, is_gates_turn: bool) -> bool {
        self.conductors.get(placement).is_some_and(|usage| {
            let slots = usage.cap.saturating_sub(usage.slots(Client::Other, LoadStage::Ready));
            let half = if is_gates_turn { slots.div_ceil(2) } else { slots / 2 };
            usage.slots(Client::Gate, LoadStage::Ready) < half
        })
    }

    /// Checks the holds, the cap and the threads. Only operations at stage `from` or later count
    /// against the cap.
    fn check(&self, applicant: &Applicant, from: LoadStage) -> Result<(), Hold> {
        // The gate's callers are not stored, so a store that fails does not hold them up.
        let applies =
            |hold: &&Hold| applicant.client == Client::Job || **hold != Hold::StoreFailing;
        if let Some(hold) = self.holds.iter().find(applies) {
            return Err(*hold);
        }
        let takes_slot = |cost: &Cost| cost.stage >= from && !cost.shares_slot;
        if !applicant.shares_slot
            && !self.is_below(&applicant.placement, takes_slot, |cap| cap)
            && !self.has_share(applicant, from)
        {
            return Err(Hold::ConductorFull);
        }
        if self.has_thread(applicant) { Ok(()) } else { Err(Hold::NoThread) }
    }

    /// A share is open while it is not used up, and the work that really has a worker is below the cap.
    fn has_share(&self, applicant: &Applicant, from: LoadStage) -> bool {
        let Some(priority) = applicant.priority else { return false };
        let uses_share = |cost: &Cost| cost.priority == Some(priority) && cost.stage >= from;
        let has_worker =
            |cost: &Cost| matches!(cost.stage, LoadStage::Calling | LoadStage::Working);
        self.is_below(&applicant.placement, uses_share, |cap| share(priority, cap))
            && self.is_below(&applicant.placement, has_worker, |cap| cap)
    }

    /// Whether the operations that `count` are below the limit wherever work for `placement` may land.
    fn is_below(
        &self,
        placement: &Placement,
        counts: impl Fn(&Cost) -> bool,
        limit_for_cap: impl Fn(usize) -> usize,
    ) -> bool {
        let anywhere = self.conductors.get(&None).map_or(0, |usage| usage.count(&counts));
        let fits = |(at, usage): (&Placement, &Usage)| {
            let placed = if at.is_some() { usage.count(&counts) } else { 0 };
            anywhere + placed < limit_for_cap(usage.cap)
        };
        match placement {
            Some(_) => self.conductors.get_key_value(placement).is_some_and(fits),
            None => self.conductors().filter(|(_, usage)| !usage.is_dead).all(fits),
        }
    }

    /// Whether a thread is free for the applicant's call. Calls to a dead conductor may hang, so
    /// with several conductors, one may take a thread only while it holds fewer than are free.
    fn has_thread(&self, applicant: &Applicant) -> bool {
        let threads = match applicant.client {
            Client::Gate => limits::GATE_UPSTREAM_CONNECTIONS,
            Client::Job | Client::Other => self.workers,
        };
        let calls = |usage: &Usage| {
            usage.count(|cost| cost.client == applicant.client && cost.stage == LoadStage::Calling)
        };
        let mut taken: usize = self.conductors.values().map(calls).sum();
        if self.is_shared {
            taken += self.conductors.get(&applicant.placement).map_or(0, calls);
        }
        taken < threads
    }
}

/// The most operations with `priority` that may be under way beyond a `cap`. A tear-down keeps its share
/// through a cleaning that may take hours, so a larger conductor has more of those.
pub fn share(priority: Priority, cap: usize) -> usize {
    match priority {
        Priority::Power => limits::PRIORITY_SHARE,
        Priority::TearDown => limits::PRIORITY_SHARE.max(cap / 4),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::rules::ring::tests::ring;

    fn load(holds: &[Hold]) -> Load {
        Load::new(&ring(&["a/", "b/", "-dead/"]), holds.to_vec(), 4, |_| 3)
    }

    fn applicant(client: Client, at: &str, priority: Option<Priority>) -> Applicant {
        let placement = (!at.is_empty()).then(|| at.into());
        Applicant { client, placement, priority, shares_slot: false }
    }

    fn add(load: &mut Load, count: usize, applicant: &Applicant, stage: LoadStage) {
        let Applicant { client, priority, .. } = *applicant;
        for _ in 0..count {
            load.add(&applicant.placement, Cost { client, stage, priority, shares_slot: false });
        }
    }

    #[test]
    fn we_never_flood_the_conductor_each_has_its_cap_and_unplaced_work_counts_for_all() {
        let jobs @ [a, b, dead, anywhere] =
            &["a", "b", "dead", ""].map(|at| applicant(Client::Job, at, None));
        let room = |load: &Load| jobs.each_ref().map(|job| load.may_start(job).is_ok());
        let mut load = load(&[]);
        add(&mut load, 3, dead, LoadStage::Ready);
        add(&mut load, 9, a, LoadStage::Blocked);
        assert_eq!(room(&load), [true, true, false, true]);
        add(&mut load, 2, a, LoadStage::Working);
        add(&mut load, 1, b, LoadStage::Waiting);
        add(&mut load, 1, anywhere, LoadStage::Ready);
        assert_eq!(room(&load), [false, true, false, false]);
    }

    #[test]
    fn we_never_flood_the_conductor_power_passes_waits_but_not_work_and_only_two_at_a_time() {
        let deploy = applicant(Client::Job, "a", None);
        let power = applicant(Client::Job, "a", Some(Priority::Power));
        let passes = |working, waiting, powering| {
            let mut load = load(&[]);
            add(&mut load, working, &deploy, LoadStage::Working);
            add(&mut load, waiting, &deploy, LoadStage::Waiting);
            add(&mut load, powering, &power, LoadStage::Working);
            assert_eq!(load.may_start(&deploy), Err(Hold::ConductorFull));
            assert_eq!(load.may_pass(&power), load.may_send(&power).is_ok());
            load.may_pass(&power)
        };
        assert_eq!([passes(2, 1, 0), passes(0, 3, 1)], [true; 2]);
        assert_eq!([passes(3, 0, 0), passes(2, 1, 1), passes(0, 3, 2)], [false; 3]);
    }

    #[test]
    fn we_never_flood_the_conductor_a_tear_down_keeps_its_share_while_it_cleans() {
        let tear_down = applicant(Client::Gate, "a", Some(Priority::TearDown));
        let mut load = load(&[]);
        add(&mut load, 3, &applicant(Client::Gate, "a", None), LoadStage::Waiting);
        assert!(load.may_pass(&tear_down));
        add(&mut load, 2, &tear_down, LoadStage::Waiting);
        assert_eq!(load.may_start(&tear_down), Err(Hold::ConductorFull));
        assert!(load.may_pass(&applicant(Client::Gate, "a", Some(Priority::Power))));
        assert!(load.may_pass(&Applicant { shares_slot: true, ..tear_down }));
    }

    #[test]
    fn a_pause_holds_everyone_and_a_failing_store_only_the_jobs() {
        let [job, caller] = [Client::Job, Client::Gate]
            .map(|client| Applicant { shares_slot: true, ..applicant(client, "a", None) });
        let failing = load(&[Hold::StoreFailing]);
        assert_eq!(
            [failing.may_start(&job), failing.may_start(&caller)],
            [Err(Hold::StoreFailing), Ok(())]
        );
        assert_eq!(load(&[Hold::StoreFailing, Hold::Paused]).may_start(&caller), Err(Hold::Paused));
    }

    #[test]
    fn the_sick_do_not_starve_the_healthy_a_hanging_conductor_leaves_threads_free() {
        for client in [Client::Job, Client::Gate] {
            let [a, b] = ["a", "b"].map(|at| applicant(client, at, None));
            let mut load = load(&[]);
            add(&mut load, 2, &a, LoadStage::Calling);
            assert_eq!([load.may_start(&a), load.may_start(&b)], [Err(Hold::NoThread), Ok(())]);
        }
        let [a, b] = ["a", "b"].map(|at| applicant(Client::Job, at, None));
        let mut load = load(&[]);
        add(&mut load, 2, &a, LoadStage::Calling);
        add(&mut load, 1, &b, LoadStage::Calling);
        assert_eq!(load.may_start(&b), Err(Hold::NoThread), "it holds as many as are free");
    }

    #[test]
    fn we_never_flood_the_conductor_a_full_one_has_room_only_for_power_and_then_for_nothing() {
        let mut load = Load::new(&ring(&["a/"]), Vec::new(), 4, |_| 3);
        let open = |load: &Load| [load.has_room(Client::Job), load.has_open_share(Priority::Power)];
        let deploy = applicant(Client::Job, "a", None);
        assert_eq!(open(&load), [true, true]);
        assert!(!load.may_pass(&deploy), "ordinary work keeps its order");
        add(&mut load, 3, &deploy, LoadStage::Waiting);
        assert_eq!(open(&load), [false, true]);
        for _ in 0..2 {
            load.admit(&applicant(Client::Job, "a", Some(Priority::Power)));
        }
        assert_eq!(open(&load), [false, false]);
    }

    #[test]
    fn everything_has_a_ceiling_jobs_that_wait_for_locks_take_slots_once_they_are_many() {
        let (mut load, job) = (load(&[]), applicant(Client::Job, "a", None));
        add(&mut load, limits::LOCK_WAITERS + 2, &job, LoadStage::Blocked);
        assert_eq!(load.may_start(&job), Ok(()));
        add(&mut load, 1, &job, LoadStage::Blocked);
        assert_eq!(load.may_start(&job), Err(Hold::ConductorFull));
    }

    #[test]
    fn only_the_calls_of_jobs_take_the_jobs_threads_and_a_lone_conductor_may_have_them_all() {
        assert!(!load(&[Hold::Paused]).has_thread_for_jobs());
        let mut load = Load::new(&ring(&["a/"]), Vec::new(), 4, |_| 99);
        let job = applicant(Client::Job, "a", None);
        add(&mut load, 4, &applicant(Client::Gate, "a", None), LoadStage::Calling);
        add(&mut load, 4, &job, LoadStage::Working);
        add(&mut load, 3, &job, LoadStage::Calling);
        assert_eq!((load.has_thread_for_jobs(), load.may_start(&job)), (true, Ok(())));
        load.admit(&job);
        assert_eq!(
            (load.has_thread_for_jobs(), load.may_start(&job)),
            (false, Err(Hold::NoThread))
        );
    }

    #[test]
    fn the_gate_is_owed_half_of_the_slots_that_other_clients_leave() {
        for (others, callers, is_gates_turn, is_owed) in [
            (0, 3, false, true),
            (0, 4, false, false),
            (3, 1, false, true),
            (3, 2, false, false),
            (3, 2, true, true),
            (3, 3, true, false),
        ] {
            let mut load = Load::new(&ring(&["a/"]), Vec::new(), 4, |_| 8);
            let caller = applicant(Client::Gate, "a", None);
            add(&mut load, others, &applicant(Client::Other, "a", None), LoadStage::Working);
            add(&mut load, callers, &caller, LoadStage::Waiting);
            // None of these counts.
            add(&mut load, 2, &applicant(Client::Job, "a", None), LoadStage::Working);
            add(&mut load, 2, &caller, LoadStage::Blocked);
            load.admit(&Applicant { shares_slot: true, ..caller.clone() });
            let found = load.is_owed_to_gate(&caller.placement, is_gates_turn);
            assert_eq!(found, is_owed, "{others} others, {callers} callers");
        }
    }
}
