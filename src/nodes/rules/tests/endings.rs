//! How a job ends, by what it reads.

use super::*;
use State::*;
use Verb::*;

fn moved(state: State) -> Node {
    Node { provision_updated_at: Some(second(11)), ..node(state) }
}

fn powered(power: &str, error: Option<&str>) -> Node {
    Node { power_state: Some(power.into()), last_error: error.map(Into::into), ..node(Active) }
}

fn ready(verb: Verb, node: &Node) -> Job {
    Job {
        phase: Phase::Ready { at: second(5) },
        ..Job::new(1, 1, verb, node, second(5), Duration::from_hours(1))
    }
}

fn lost() -> Result<Receipt, Fault> {
    Err(Fault::Lost("lost".into()))
}

#[test]
fn an_accepted_verb_ends_as_the_node_does() {
    use Outcome::{Failed, Succeeded};
    let changing =
        Node { target_power_state: Some("power on".into()), ..powered("power off", None) };
    for (verb, before, after, expected) in [
        (Deploy, Available, moved(Deploying), None),
        (Deploy, Available, moved(DeployWait), None),
        (Deploy, Available, moved(Active), Some(Succeeded)),
        (Deploy, Available, moved(DeployFailed), Some(Failed)),
        (Deploy, Available, moved(Available), Some(Failed)),
        (Deploy, Available, moved(Manageable), Some(Outcome::Unknown)),
        (Rebuild, Active, moved(Active), Some(Succeeded)),
        (Rebuild, Active, node(Active), Some(Failed)),
        (Abort, DeployWait, moved(DeployWait), None),
        (Abort, DeployWait, moved(DeployFailed), Some(Succeeded)),
        (Abort, ServiceFailed, node(ServiceFailed), None),
        (Abort, ServiceFailed, moved(ServiceFailed), Some(Failed)),
        (PowerOn, Active, changing, None),
        (PowerOn, Active, powered("power on", Some("old")), Some(Succeeded)),
        (PowerOn, Active, powered("power off", None), Some(Failed)),
        (Reboot, Active, powered("power on", None), Some(Succeeded)),
        (Reboot, Active, powered("power on", Some("no BMC")), Some(Failed)),
    ] {
        let (mut job, _) = sent(verb, &node(before), Ok(Receipt::default()));
        assert_eq!(outcome(sees(&mut job, &after, 30)), expected, "{verb}: {after:?}");
    }
    let (mut job, _) = sent(Rebuild, &node(Active), Ok(Receipt::default()));
    assert_eq!(sees(&mut job, &node(Active), 24), Next::Wait, "a replica may lag");
}

#[test]
fn only_trouble_that_is_for_good_ends_a_running_job() {
    for (trouble, after, expected) in [
        (Trouble::Orphan, Deploying, Some(Outcome::Failed)),
        (Trouble::FailedClean, Deploying, None),
        (Trouble::DeadLock("a".into()), Active, Some(Outcome::Succeeded)),
    ] {
        let (mut job, after) =
            (sent(Deploy, &node(Available), Ok(Receipt::default())).0, moved(after));
        let seen = Seen { node: Some(&after), asked: second(20), trouble: Some(&trouble) };
        assert_eq!(outcome(job.step(Some(seen), &Default::default(), second(20))), expected);
    }
}

#[test]
fn a_power_change_is_followed_to_its_end_on_a_node_whose_wait_is_overdue() {
    let (mut job, _) = sent(PowerOn, &node(DeployWait), Ok(Receipt::default()));
    let changing = Node { target_power_state: Some("power on".into()), ..node(DeployWait) };
    let trouble = Some(&Trouble::NoProgress(Duration::ZERO));
    let seen = Seen { node: Some(&changing), asked: second(20), trouble };
    assert_eq!(job.step(Some(seen), &Default::default(), second(20)), Next::Wait);
}

#[test]
fn no_harm_unasked_a_node_that_changed_in_the_queue_is_skipped() {
    let before = node(Available);
    let refused = Node { last_error: Some(NO_WORKERS.into()), ..moved(Available) };
    assert_eq!(sees(&mut ready(Deploy, &before), &refused, 6), Next::Send);
    for after in [
        moved(Available),
        node(Manageable),
        Node { owner: Some("another project".into()), ..before.clone() },
        Node { lessee: Some("another project".into()), ..before.clone() },
        Node { instance_uuid: Some("nova".into()), ..before.clone() },
        Node { maintenance: true, fault: Some("power failure".into()), ..before.clone() },
    ] {
        assert_eq!(outcome(sees(&mut ready(Deploy, &before), &after, 6)), Some(Outcome::Skipped));
    }
    let (mut job, locked) =
        (ready(Deploy, &before), Node { reservation: Some("a".into()), ..before });
    assert_eq!(
        [sees(&mut job, &locked, 6), sees(&mut job, &locked, 605)],
        [Next::Wait, Next::Wait]
    );
    assert_eq!(outcome(sees(&mut job, &locked, 606)), Some(Outcome::Failed));
}

#[test]
fn a_node_that_is_gone_ends_its_job() {
    let before = node(Available);
    for (mut job, expected) in [
        (ready(Deploy, &before), Outcome::Skipped),
        (sent(Deploy, &before, lost()).0, Outcome::Failed),
        (sent(Delete, &before, lost()).0, Outcome::Succeeded),
    ] {
        let seen = Seen { node: None, asked: second(20), trouble: None };
        assert_eq!(outcome(job.step(Some(seen), &Default::default(), second(20))), Some(expected));
    }
}

#[test]
fn accepted_means_finished_a_refusal_after_a_lost_call_may_be_its_effect() {
    let (mut job, _) = sent(Deploy, &node(Available), lost());
    assert_eq!(sees(&mut job, &node(Available), 25), Next::Send);
    job.send(&node(Available));
    let refusal = Err(answer(400, "can not be performed"));
    assert_eq!(job.sent(&refusal, &Default::default(), second(26), 0.5), None);
    assert_eq!(outcome(sees(&mut job, &moved(Active), 27)), Some(Outcome::Succeeded));
}

#[test]
fn accepted_means_finished_a_clock_set_forward_does_not_cut_the_wait_for_a_late_call() {
    let (mut job, _) = sent(Rebuild, &node(Active), lost());
    job.resume(second(1000));
    assert_eq!(sees(&mut job, &node(Active), 1059), Next::Wait);
    assert_eq!(sees(&mut job, &node(Active), 1060), Next::Send);
}

#[test]
fn retries_double_with_jitter_up_to_their_ceiling() {
    let (mut job, rules) = (ready(Deploy, &node(Available)), config::Nodes::default());
    for (jitter, millis) in [(0.0, 500), (1.0, 2000), (0.5, 3000), (1.0, 8000), (1.0, 15_000)] {
        job.sent(&Err(answer(429, "")), &rules, second(10), jitter);
        assert_eq!(job.phase, Phase::Ready { at: second(10) + Duration::from_millis(millis) });
    }
    assert_eq!(sees(&mut job, &node(Available), 24), Next::Wait);
    assert_eq!(sees(&mut job, &node(Available), 25), Next::Send);
}

#[test]
fn a_conductor_goes_by_its_host_with_or_without_a_port() {
    let named = ["a", "a:8090", "ab", "b:a"]
        .map(|conductor| crate::nodes::rules::ring::is_named(conductor, "a"));
    assert_eq!(named, [true, true, false, false]);
}

#[test]
fn unknown_is_not_missing_a_reading_from_before_the_answer_ends_no_running_job() {
    let (mut job, _) = sent(PowerOn, &node(Active), Ok(Receipt::default()));
    assert_eq!(sees(&mut job, &powered("power off", None), 10), Next::Wait);
}
