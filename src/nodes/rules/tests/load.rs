//! What counts against a conductor's cap, and how the cap follows Ironic's refusals.

use super::*;
use crate::nodes::rules::capacity::{self, LoadStage};
use crate::nodes::rules::job::Clearance;
use crate::nodes::rules::refusal::Refusal;
use crate::nodes::rules::throttle::Throttle;
use State::*;
use Verb::*;

fn locked(state: State) -> Node {
    Node { reservation: Some("c1".into()), ..node(state) }
}

#[test]
fn we_never_flood_the_conductor_a_job_counts_from_its_start_to_its_end() {
    let job = |verb, phase| Job { phase, ..sent(verb, &node(Available), Ok(Receipt::default())).0 };
    let (ready, running) = (Phase::Ready { at: second(10) }, Phase::Running { at: second(10) });
    let limited = sent(Deploy, &node(Available), Err(answer(503, "concurrent action limit"))).0;
    let in_stage = |stage| Job { clearance: Some(stage), ..job(Deploy, ready) };
    for (row, (job, node, asked, expected)) in [
        (job(Deploy, Phase::Queued), node(Available), 11, None),
        (in_stage(Clearance::Asked), node(Available), 11, None),
        (in_stage(Clearance::Granted), node(Available), 11, Some(LoadStage::Ready)),
        (job(Deploy, ready), node(Available), 11, Some(LoadStage::Ready)),
        (job(Deploy, ready), locked(Available), 11, Some(LoadStage::Blocked)),
        (
            Job { is_blocked: true, ..job(Deploy, ready) },
            node(Available),
            11,
            Some(LoadStage::Blocked),
        ),
        (limited, node(Available), 11, Some(LoadStage::Blocked)),
        (job(Deploy, Phase::Sending), node(Available), 11, Some(LoadStage::Calling)),
        (job(Deploy, running), node(Deploying), 11, Some(LoadStage::Working)),
        (job(Deploy, running), node(DeployWait), 11, Some(LoadStage::Waiting)),
        (job(Deploy, running), node(DeployWait), 10, Some(LoadStage::Working)),
        (job(Deploy, running), locked(DeployWait), 11, Some(LoadStage::Working)),
        (job(Reboot, running), node(DeployWait), 11, Some(LoadStage::Working)),
        (job(Abort, running), node(CleanWait), 11, None),
        (job(Abort, running), locked(CleanWait), 11, Some(LoadStage::Working)),
    ]
    .into_iter()
    .enumerate()
    {
        let seen = Seen::found(&node, second(asked), None);
        assert_eq!(capacity::job_stage(&job, Some(seen)), expected, "row {row}");
    }
    let priorities = [Reboot, Undeploy].map(capacity::priority_of);
    assert_eq!(priorities, [Some(capacity::Priority::Power), None]);
}

#[test]
fn we_never_flood_the_conductor_the_work_of_others_counts_unless_it_is_stuck() {
    let powering = Node { target_power_state: Some("power on".into()), ..node(Active) };
    // Whether it has a worker, and whether it keeps a gate slot for a power call and for provisioning.
    for (node, trouble, expected) in [
        (node(Active), None, [false, false, false]),
        (node(Deploying), None, [true, true, true]),
        (powering, None, [true, true, true]),
        (locked(Active), None, [false, true, true]),
        (node(DeployWait), None, [false, false, true]),
        (node(Deploying), Some(&Trouble::Orphan), [false, false, false]),
    ] {
        let seen = Seen::found(&node, second(1), trouble);
        let keeps_slot = |is_provisioning| capacity::keeps_gate_slot(seen, is_provisioning);
        let found = [capacity::holds_worker(&node, trouble), keeps_slot(false), keeps_slot(true)];
        assert_eq!(found, expected, "{node:?}");
    }
}

#[test]
fn only_the_undeploy_of_a_wait_uses_that_waits_slot() {
    let shares =
        [(Undeploy, DeployWait), (Undeploy, Active), (Abort, DeployWait)].map(|(verb, state)| {
            sent(verb, &node(state), Ok(Receipt::default())).0.tears_down_a_wait()
        });
    assert_eq!(shares, [true, false, false]);
}

#[test]
fn we_never_flood_the_conductor_an_overload_halves_the_cap_once_and_it_regains_a_slot_each_step() {
    let is_overload =
        [(503, "free conductor workers"), (429, ""), (503, "concurrent action limit")]
            .map(|(status, message)| Refusal::of(&answer(status, message)).is_overload());
    assert_eq!(is_overload, [true, true, false]);

    let (mut throttle, step) = (Throttle::default(), Duration::from_secs(2));
    let caps = [10, 11, 12].map(|at| {
        throttle.slow_down(16, step, second(at));
        throttle.cap(16, step, second(at))
    });
    assert_eq!(caps, [8, 8, 4]);
    assert_eq!([13, 14, 18, 999].map(|at| throttle.cap(16, step, second(at))), [4, 5, 7, 16]);
}

#[test]
fn a_node_keeps_its_known_conductor_until_it_changes_its_group_or_is_placed_anew() {
    let earlier = Node { conductor: Some("a".into()), is_placed: true, ..Node::default() };
    for (mut later, expected) in [
        (Node::default(), Some("a")),
        (Node { conductor: Some("b".into()), ..earlier.clone() }, Some("b")),
        (Node { conductor_group: Some("other".into()), ..Node::default() }, None),
    ] {
        later.inherit_place(&earlier);
        assert_eq!((later.conductor.as_deref(), later.is_placed), (expected, expected.is_some()));
    }
}

#[test]
fn a_tear_down_shows_in_each_state_from_deleting_to_its_end() {
    let shows = |state: &&State| progress::shows_tear_down(&node((*state).clone()));
    assert_eq!(
        State::KNOWN.iter().filter(shows).cloned().collect::<Vec<_>>(),
        [Manageable, Available, Deleting, Error, State::Cleaning, CleanWait, CleanFailed]
    );
}

#[test]
fn good_news_is_true_a_wait_counts_as_broken_off_only_once_the_node_shows_it() {
    for (verb, waiting, state, is_broken_off) in [
        (Undeploy, DeployWait, Deleting, true),
        (Undeploy, DeployWait, Active, false),
        (Abort, CleanWait, CleanFailed, true),
        (Abort, CleanWait, Available, false),
        (Abort, ServiceWait, Active, true),
        (Abort, ServiceWait, ServiceWait, false),
        (Abort, ServiceWait, Servicing, false),
        (Abort, ServiceHold, Active, true),
        (Abort, ServiceHold, ServiceHold, false),
        (Reboot, CleanWait, CleanFailed, false),
    ] {
        let shown = progress::has_interrupted(verb, &waiting, &node(state.clone()));
        assert_eq!(shown, is_broken_off, "{verb} {waiting} {state}");
    }
}
