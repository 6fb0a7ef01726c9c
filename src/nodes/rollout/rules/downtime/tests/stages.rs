//! What each stage says about its node, and how each task's end moves it on.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A scene whose section has every hook, and whose node has no probe.
fn with_all_hooks(mut scene: Scene) -> Scene {
    let hooks = "before = ['a']\ncheck = ['b']\nafter = ['c']\non_failure = ['d']\ntimeout = '10s'";
    scene.settings.hooks.insert("site".into(), toml::from_str(hooks).unwrap());
    scene
}

fn hooks_only() -> Checks {
    Checks { probe: None, ..checks() }
}

fn firmware() -> Checks {
    Checks { firmware: Some([("bios".into(), "2".into())].into()), ..hooks_only() }
}

/// Runs the scene, and counts the tries of the task that gets `end`.
fn tries(scene: &mut Scene, task: &str, end: &TaskEnd) -> u32 {
    let mut count = 0;
    scene.run(|running| {
        count += u32::from(running == task);
        if running == task { end.clone() } else { TaskEnd::passed() }
    });
    count
}

fn decide(
    scene: &mut Scene,
    node: Option<&Node>,
    may_be_hidden: bool,
    has_other_job: bool,
) -> Next {
    scene.now = scene.now + 60 * SECOND;
    let seen = Some(Seen { node, asked: scene.now, trouble: None, may_be_hidden });
    let facts = Facts { seen, has_other_job, settings: &scene.settings, now: scene.now };
    scene.downtime.next(&mut scene.tries, facts)
}

#[test]
fn each_stage_says_what_its_node_waits_for_and_who_may_take_it() {
    use Stage::*;
    let (mut scene, since) = (Scene::changed(Verb::Rebuild, checks()), Time::default());
    for (stage, words, flags) in [
        (Starting, "", "down"),
        (AskingBmc, "its BMC is being asked", "down"),
        (Draining, "its before hook runs", "down"),
        (Booting { since }, "it is not ready yet", "down watching free read"),
        (Checking, "its check has not passed yet", "down watching free read"),
        (Returning, "its after hook runs", "down read"),
        (Soaking { since }, "the canary soaks until 1970-01-01T00:00:00Z", "watching free read"),
        (Reporting, "its on_failure hook runs", "down read"),
        (Failed, "", "down free"),
    ] {
        let it = &mut scene.downtime;
        (it.stage, it.told) = (stage, Told::Everything);
        let found = [
            ("down", it.is_down()),
            ("watching", it.is_watching()),
            ("free", it.is_free()),
            ("read", it.needs_readings()),
        ];
        let found = Vec::from_iter(found.iter().filter(|(_, is)| *is).map(|(word, _)| *word));
        assert_eq!(
            (it.describe(&scene.tries).unwrap_or_default().as_str(), found.join(" ").as_str()),
            (words, flags)
        );
        it.told = Told::Nothing;
        assert!(!it.is_free() && !it.is_booting_unseen());
    }
    let mut unhooked =
        Scene::new(Verb::Rebuild, Checks { boot_time: Some(SECOND), ..Checks::default() });
    unhooked.downtime.stage = Draining;
    assert!(unhooked.downtime.describe(&unhooked.tries).unwrap().contains("being marked"));
    assert!(!unhooked.downtime.is_drained());
    unhooked.downtime.stage = Booting { since };
    assert!(!unhooked.downtime.is_booting_unseen(), "its operation has not run");
}

#[test]
fn a_job_that_has_not_succeeded_leaves_its_node_by_what_it_has_done() {
    for (stage, outcome, has_run, tasks, end) in [
        (Stage::Changing, Outcome::Failed, true, "on_failure", Stage::Failed),
        (Stage::Changing, Outcome::Unknown, true, "on_failure", Stage::Failed),
        (Stage::Changing, Outcome::Failed, false, "on_failure after", Stage::Over),
        (Stage::Changing, Outcome::Cancelled, false, "after", Stage::Over),
        (Stage::Draining, Outcome::Cancelled, false, "after", Stage::Over),
    ] {
        let mut scene = with_all_hooks(Scene::new(Verb::Rebuild, hooks_only()));
        scene.run(failing(""));
        scene.downtime.stage = stage;
        scene.downtime.end_job(outcome.because("why"), (&scene.node).into(), has_run, scene.now);
        assert_eq!(scene.downtime.stage == Stage::Draining, stage == Stage::Draining);
        assert_eq!((scene.run(failing("")).as_str(), scene.downtime.stage), (tasks, end));
        assert_eq!(scene.downtime.unattended_fault(), None, "its row still waits");
        scene.downtime.told = Told::Everything;
        assert_eq!(scene.downtime.unattended_fault().is_some(), has_run);
    }
}

#[test]
fn a_drain_that_ends_after_a_cancel_is_undone() {
    let mut scene = Scene::new(Verb::Rebuild, checks());
    scene.run(failing(""));
    (scene.downtime.stage, scene.downtime.verdict) =
        (Stage::Draining, Some(Outcome::Cancelled.because("no")));
    scene.downtime.end_task(
        &mut scene.tries,
        TaskEnd::passed(),
        SECOND,
        &scene.settings,
        scene.now,
    );
    assert_eq!(scene.downtime.stage, Stage::Returning);
}

#[test]
fn a_failed_hook_is_named_with_its_last_line_and_reported() {
    let loud = |task: &str| {
        let error = ["before", "on_failure"].contains(&task).then(|| "exit 1".into());
        TaskEnd::Ran(HookRun {
            error,
            last_lines: vec![format!("from {task}")],
            ..HookRun::default()
        })
    };
    let mut scene = with_all_hooks(Scene::new(Verb::Rebuild, checks()));
    assert_eq!(scene.run(loud), "bmc before on_failure");
    assert_eq!(
        scene.reason(),
        "its before hook failed: exit 1: from before; its on_failure hook failed too: exit 1; the node stays drained"
    );
    assert_eq!(scene.downtime.output, ["from before"]);
    assert!(!scene.downtime.is_unproven);
}

#[test]
fn not_now_leaves_the_node_untouched_unless_an_earlier_attempt_has_drained_it() {
    let not_now =
        TaskEnd::Ran(HookRun { error: Some("75".into()), is_deferred: true, ..HookRun::default() });
    for (is_unproven, tasks) in [(false, "bmc before"), (true, "bmc before any after")] {
        let mut scene = Scene::new(Verb::Rebuild, checks());
        scene.downtime.is_unproven = is_unproven;
        let answer =
            |task: &str| if task == "before" { not_now.clone() } else { TaskEnd::passed() };
        assert_eq!(scene.run(answer), tasks);
        assert!(scene.downtime.is_deferred && scene.reason().contains("not now"));
    }
}

#[test]
fn no_endless_loop_each_task_has_its_number_of_tries() {
    let (unclear, failed) = (TaskEnd::Unclear("locked".into()), TaskEnd::failed("no"));
    let marked =
        || Scene::new(Verb::Rebuild, Checks { asks_bmc: false, needs_mark: true, ..checks() });
    assert_eq!(marked().run(failing("")), "mark before");
    assert_eq!(
        [&unclear, &failed].map(|end| tries(&mut marked(), "mark", end)),
        [limits::MARK_TRIES, 1]
    );

    let mut locked = Scene::new(Verb::Rebuild, checks());
    locked.settings.retry_deadline = 20 * SECOND;
    assert_eq!(tries(&mut locked, "bmc", &unclear), 20);
    assert!(locked.reason().ends_with("left as it is: locked"));
    let mut hung = Scene::new(Verb::Rebuild, checks());
    hung.settings.request_timeout = Duration::ZERO;
    assert_eq!(tries(&mut hung, "bmc", &unclear), limits::BMC_TIMEOUTS);

    let mut sick = with_all_hooks(Scene::changed(Verb::Rebuild, hooks_only()));
    assert_eq!(tries(&mut sick, "check", &failed), 9);
    assert!(sick.reason().starts_with("its check hook failed") && !sick.downtime.has_passed);

    let mut old = Scene::changed(Verb::Service, firmware());
    old.settings.settle_time = 5 * SECOND;
    assert_eq!(tries(&mut old, "firmware", &failed), 4);
    assert!(
        old.reason().starts_with("the new firmware is not installed") && !old.downtime.has_operated
    );
}

#[test]
fn firmware_is_checked_before_the_check_hook() {
    let mut scene = with_all_hooks(Scene::changed(Verb::Service, firmware()));
    assert_eq!(scene.run(failing("")), "firmware check after");
    assert!(scene.downtime.has_passed);
}

#[test]
fn good_news_is_true_a_node_that_goes_down_or_away_before_it_serves_has_failed() {
    let up = Scene::new(Verb::Rebuild, checks()).node;
    let off = Node { power_state: Some("power off".into()), ..up.clone() };
    let moved = Some(Time::default() + SECOND);
    let freed =
        Node { provision_state: State::Available, provision_updated_at: moved, ..up.clone() };
    for (verb, node, is_hidden, expected) in [
        (Verb::Rebuild, Some(&off), false, Some("it is switched off")),
        (Verb::Rebuild, Some(&freed), false, Some("it is available")),
        (Verb::Rebuild, None, false, Some("it was deleted")),
        (Verb::Rebuild, None, true, Some("it is hidden from this login")),
        (Verb::PowerOff, Some(&off), false, None),
        (Verb::Delete, None, false, None),
    ] {
        let mut scene = Scene::changed(verb, hooks_only());
        decide(&mut scene, node, is_hidden, false);
        let reason = scene.downtime.fault.map(|fault| fault.reason);
        assert_eq!(
            reason,
            expected.map(|why| format!("before it was seen to serve, {why}")),
            "{verb}"
        );
    }
}

#[test]
fn a_node_that_others_move_after_its_row_has_ended_is_down_and_no_failure_of_the_rollout() {
    let mut scene = Scene::changed(Verb::Rebuild, hooks_only());
    scene.downtime.release(false);
    let moved = Some(scene.now);
    let node =
        Node { provision_state: State::Rescue, provision_updated_at: moved, ..scene.node.clone() };
    decide(&mut scene, Some(&node), false, false);
    assert_eq!((scene.downtime.stage, scene.downtime.final_verdict()), (Stage::Failed, None));
}

#[test]
fn a_restart_begins_the_boot_anew_and_fails_a_soak() {
    let up = Scene::new(Verb::Rebuild, checks()).node;
    let restarting = Node { target_power_state: Some("power on".into()), ..up.clone() };
    for (node, has_other_job) in [(&restarting, false), (&up, true)] {
        let mut scene = Scene::changed(Verb::Rebuild, checks());
        decide(&mut scene, Some(node), false, has_other_job);
        assert_eq!(scene.downtime.stage, Stage::Booting { since: scene.now });
        scene.downtime.stage = Stage::Soaking { since: scene.now };
        decide(&mut scene, Some(node), false, has_other_job);
        assert_eq!(scene.reason(), "in its soak, it was restarted");
    }
}

#[test]
fn a_soak_lasts_its_time_and_is_not_followed_by_a_second_boot_time() {
    let (soak, boot_time) = (Some(100 * SECOND), Some(1000 * SECOND));
    let mut scene = Scene::changed(Verb::Rebuild, Checks { soak, boot_time, ..hooks_only() });
    let began = scene.now;
    scene.run(failing(""));
    assert_eq!((scene.now - began).as_secs() / 10, 110);
    let end = began + SECOND;
    assert_eq!([began, end].map(|now| wait_for(end, now)), [Next::WaitUntil(end), Next::Read]);
}

#[test]
fn good_news_is_true_a_row_that_ends_early_succeeds_only_if_no_check_was_left() {
    let soaking = Stage::Soaking { since: Time::default() };
    for (stage, is_cancelled, sees_boot, outcome, says) in [
        (Stage::Checking, false, true, Outcome::Unknown, "is handed back once it is"),
        (Stage::Checking, true, false, Outcome::Unknown, "is handed back once it is"),
        (Stage::Checking, false, false, Outcome::Succeeded, "is handed back once it is"),
        (soaking, false, true, Outcome::Succeeded, "its soak was cut short"),
    ] {
        let mut downtime = Scene::changed(Verb::Rebuild, checks()).downtime;
        (downtime.stage, downtime.is_cancelled) = (stage, is_cancelled);
        let verdict = downtime.release(sees_boot);
        assert!(verdict.outcome == outcome && verdict.reason.ends_with(says), "{verdict:?}");
    }
}

#[test]
fn only_another_image_lifts_what_the_checks_expect() {
    let strict = Checks {
        awaits_silence: true,
        soak: Some(SECOND),
        firmware: firmware().firmware,
        ..checks()
    };
    let mut scene = Scene::changed(Verb::Rebuild, strict.clone());
    scene.downtime.image = Some(ImageChange { from: None, to: "v2".into() });
    scene.downtime.note_image("v2");
    assert_eq!(scene.downtime.checks, strict);
    scene.downtime.note_image("v1");
    let probe = Some(Probe { url: "http://node/".into(), text: None });
    assert_eq!(scene.downtime.checks, Checks { probe, ..checks() });
    let all = [checks(), firmware(), scene.downtime.checks.clone()];
    assert_eq!(all.each_ref().map(Checks::has_expectations), [true, true, false]);
    assert_eq!(all.each_ref().map(|it| it.sees_boot(&scene.settings)), [true, false, true]);
    assert!(firmware().sees_boot(&with_all_hooks(scene).settings));
}

#[test]
fn good_news_is_true_only_a_failed_check_takes_back_that_the_image_has_worked() {
    let mut scene = with_all_hooks(Scene::changed(Verb::Rebuild, hooks_only()));
    scene.run(failing("after"));
    assert!(scene.downtime.has_passed && !scene.downtime.is_unproven);

    let soaked = Checks { soak: Some(SECOND), ..hooks_only() };
    let (mut scene, mut passes) = (with_all_hooks(Scene::changed(Verb::Rebuild, soaked)), 1..2);
    scene.run(|task| {
        if task == "check" && passes.next().is_none() {
            TaskEnd::failed("no")
        } else {
            TaskEnd::passed()
        }
    });
    assert!(!scene.downtime.has_passed && scene.downtime.is_unproven);
}
