//! What an operator is shown of a node that is unwell: its evidence, its group and the next commands.

use super::*;
use crate::model::diagnosis::Symptom;
use crate::nodes::rules::case::Port;
use crate::nodes::rules::steps::Cleaning as LastCleaning;

fn cleaning(state: State, target: State, erasure: Erasure) -> Scene {
    Scene::of(state).with(|scene| {
        scene.node.target_provision_state = Some(target);
        scene.erasure = Some(erasure);
    })
}

fn claimed(scene: &mut Scene) {
    scene.node.instance_uuid = Some("nova".into());
}

fn orphaned(scene: &mut Scene) {
    scene.trouble = Some(Trouble::Orphan);
}

fn locked_for(seconds: u64) -> impl FnOnce(&mut Scene) {
    move |scene| {
        scene.node.reservation = Some("c1".into());
        scene.node.updated_at = Some(second(NOW - seconds));
    }
}

fn with_error(error: &str) -> impl FnOnce(&mut Scene) {
    move |scene| scene.node.last_error = Some(error.into())
}

fn next_steps(scene: &Scene) -> Vec<advice::NextStep> {
    let general = cause::all().find(|cause| cause.id == "unexplained").unwrap();
    advice::next_steps(scene.case(), general)
}

/// Each step's command, or `say` if it has none, with a `!` if it has a warning.
fn commands(scene: &Scene, tool: &Tool) -> String {
    let steps = next_steps(scene).into_iter().map(|step| {
        let advice = step.for_nodes(advice::Nodes::Named(&["n1"]), tool);
        let mark = if advice.warning.is_some() { "!" } else { "" };
        advice.command.unwrap_or("say".into()) + mark
    });
    steps.collect::<Vec<_>>().join(", ")
}

fn groups(scenes: &[Scene]) -> Vec<crate::model::diagnosis::Group> {
    triage::group(scenes.iter().map(Scene::case), &Tool::Pointsman)
}

#[test]
fn no_harm_unasked_each_state_has_its_way_back_with_a_warning_where_that_destroys_something() {
    let no_power = || in_maintenance(None, Some("power failure"));
    for (scene, expected) in [
        (cleaning(CleanFailed, Available, Erasure::On), "manage, provide!"),
        (cleaning(CleanFailed, Manageable, Erasure::On), "manage"),
        (cleaning(CleanFailed, Available, Erasure::Off), "manage, say"),
        (cleaning(State::Cleaning, Available, Erasure::On).with(orphaned), "manage, provide!"),
        (cleaning(State::Cleaning, Available, Erasure::Off), ""),
        (cleaning(Error, Available, Erasure::Off), "undeploy!"),
        (Scene::failed(Enroll, "no BMC"), "manage"),
        (Scene::of(Enroll), ""),
        (Scene::of(InspectFailed), "manage"),
        (Scene::of(RescueFailed), "unrescue"),
        (Scene::of(ServiceFailed), "abort"),
        (Scene::of(DeployWait), "abort!"),
        (Scene::of(CleanWait), "abort!"),
        (Scene::of(DeployHold), "unhold"),
        (Scene::of(Error).with(claimed), "say, undeploy --override-owner!"),
        (Scene::of(Available).with(claimed), "baremetal node unset --instance-uuid"),
        (Scene::of(Active).with(in_maintenance(None, None)), "maintenance set --reason 'WHY'"),
        (Scene::of(Error).with(in_maintenance(None, None)), "maintenance unset, undeploy!"),
        (Scene::of(Error).with(in_maintenance(Some("ticket 7"), None)), ""),
        (Scene::of(Error).with(no_power()), "say, undeploy!"),
        (Scene::of(Active).with(no_power()), ""),
    ] {
        let found = commands(&scene, &Tool::Pointsman);
        assert_eq!(found.replace("pointsman node ", "").replace(" n1", ""), expected);
    }
    assert_eq!(
        commands(&Scene::of(Error).with(claimed), &Tool::Baremetal(Some("prod".into()))),
        "say, baremetal --os-cloud prod node undeploy n1!"
    );
}

#[test]
fn good_news_is_true_the_warning_says_whether_the_disks_are_wiped() {
    for (scene, words) in [
        (cleaning(Error, Available, Erasure::On), "this wipes the disks"),
        (cleaning(Error, Available, Erasure::Off), "nothing is erased"),
        (cleaning(Error, Available, Erasure::Unknown), "otherwise offers them unwiped"),
    ] {
        let advice =
            next_steps(&scene)[0].for_nodes(advice::Nodes::Named(&["n1"]), &Tool::Pointsman);
        assert!(advice.warning.unwrap().contains(words), "{words}");
    }
}

#[test]
fn the_advice_for_a_deploys_wait_names_the_way_out_on_older_servers() {
    let names_undeploy = [DeployWait, CleanWait].map(|state| {
        let scene = Scene::of(state).with(|scene| scene.settings.offered = Some(101));
        let step = &next_steps(&scene)[0];
        step.for_nodes(advice::Nodes::Named(&["n1"]), &Tool::Pointsman)
            .text
            .contains("only undeploy")
    });
    assert_eq!(names_undeploy, [true, false]);
}

#[test]
fn an_old_error_names_no_step_of_a_node_that_has_not_failed() {
    assert_eq!(Scene::failed(Active, "Deploy step deploy.write_image failed").case().step(), None);
}

#[test]
fn each_symptom_needs_all_of_its_signs() {
    let undated_lock = |scene: &mut Scene| scene.node.reservation = Some("c1".into());
    let alive = || Ramdisk::Heartbeat(second(NOW));
    let hidden = Scene::waiting(Ramdisk::NotUp, 1).with(|scene| scene.node.is_redacted = true);
    for (row, (scene, expected)) in [
        (Scene::of(Active).with(in_maintenance(None, Some("power failure"))), Some(Symptom::Fault)),
        (Scene::of(Active).with(locked_for(301)), Some(Symptom::NoProgress)),
        (Scene::of(Active).with(undated_lock), None),
        (Scene::of(Deploying).with(locked_for(301)), None),
        (Scene::of(DeployWait).with(locked_for(301)), None),
        (Scene::failed(Manageable, "Failed to change power state"), Some(Symptom::Failed)),
        (Scene::failed(Manageable, "an earlier cleaning failed"), None),
        (Scene::failed(Deploying, "Failed to change power state"), None),
        (Scene::waiting(alive(), NOW - 3 * 3600), None),
        (Scene::waiting(alive(), NOW - 3 * 3600 - 1), Some(Symptom::NoProgress)),
        (hidden, None),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(scene.case().symptom(), expected, "row {row}");
    }
}

#[test]
fn good_news_is_true_half_of_a_causes_signs_do_not_name_it() {
    let in_step = |name: &str| {
        let current = Some(Step { name: name.into(), index: None, ..Step::default() });
        Scene::failed(DeployFailed, "Timeout reached while waiting for callback")
            .with(|scene| scene.steps = Some(Steps { current, ..Steps::default() }))
    };
    assert_eq!(in_step("deploy").cause(), Some("no_boot"));
    assert_eq!(in_step("write_image").cause(), Some("ramdisk_timeout"));
    for (state, error) in [
        (DeployFailed, "Cannot fetch the image: CERTIFICATE_VERIFY_FAILED"),
        (DeployFailed, "Cannot fetch the image: code 401"),
        (DeployFailed, "Unable to connect to the image's server"),
        (DeployFailed, "Failed to tear down the ramdisk"),
        (DeployFailed, "The firmware's details are wrong. Missing are: url"),
        (DeployFailed, "write_image broke"),
        (Error, "it broke"),
        (AdoptFailed, "it broke"),
        (ServiceFailed, "it broke"),
    ] {
        assert_eq!(Scene::failed(state, error).cause(), Some("other_error"), "{error}");
    }
    assert_eq!(Scene::failed(DeployHold, "an old error").cause(), Some("hold"));
    let parked = Scene::failed(Manageable, "an old error").with(in_maintenance(None, None));
    assert_eq!(parked.cause(), Some("maintenance"));
}

#[test]
fn the_evidence_has_each_thing_that_is_known_once_and_says_what_is_not() {
    let examined = |scene: &mut Scene| {
        let details = scene.details.get_or_insert_default();
        details.image = Some("debian".into());
        details.ports = Some(vec![Port { address: "mac".into(), vifs: vec!["vif".into()] }]);
    };
    let unreadable = |scene: &mut Scene| {
        scene.details = Some(Details { gaps: vec!["no history".into()], ..Details::default() });
    };
    let no_power = in_maintenance(Some("During sync_power_state"), Some("power failure"));
    for (scene, expected) in [
        (Scene::failed(Error, "a").with(examined), "error: a | image: debian | port: mac, vif"),
        (Scene::failed(Error, "a").with(with_error("b")), "error: a | last_error: b"),
        (Scene::failed(Active, "a").with(with_error("b")), "error: b"),
        (Scene::of(Active).with(examined), "image: debian | port: mac, vif"),
        (Scene::of(Active).with(in_maintenance(Some(" "), None)), "maintenance:  "),
        (Scene::of(Active).with(in_maintenance(None, None)), "maintenance: no reason is given"),
        (Scene::of(Error).with(unreadable), "not known: no history"),
        (
            Scene::of(Active).with(no_power),
            "error: During sync_power_state | fault: power failure | maintenance: set by Ironic, for that error",
        ),
        (
            Scene::of(Error).with(|scene| scene.details = Some(Details::default())),
            "not known: neither the node nor its history has an error; see the conductor's log",
        ),
    ] {
        let facts = triage::facts(scene.case());
        let lines: Vec<_> =
            facts.iter().map(|fact| format!("{}: {}", fact.label, fact.text)).collect();
        assert_eq!(lines.join(" | "), expected);
    }
}

#[test]
fn a_trouble_dates_from_its_error_its_claim_or_the_nodes_last_move() {
    let recorded = |scene: &mut Scene| {
        scene.details = Some(Details { error_at: Some(second(7)), ..Details::default() });
    };
    for (scene, since) in [
        (Scene::of(Error), Some(1)),
        (Scene::of(Error).with(recorded), Some(7)),
        (Scene::of(Active).with(in_maintenance(None, None)), None),
        (
            Scene::of(Available)
                .with(claimed)
                .with(|scene| scene.node.updated_at = Some(second(9))),
            Some(9),
        ),
    ] {
        assert_eq!(scene.case().since(), since.map(second));
    }
}

#[test]
fn errors_are_told_apart_by_their_words_and_not_by_their_addresses() {
    for (first, other, expected) in [
        ("no http://a", "no http://b", 1),
        ("no aa:bb:cc", "no aa:bb:dd", 1),
        ("no a.example.org", "no b.example.org", 1),
        ("no raid:apply", "no raid:delete", 2),
        ("no bios.apply", "no bios.reset", 2),
        ("no disk", "no cable", 2),
    ] {
        let scenes = [first, other].map(|error| Scene::failed(DeployFailed, error));
        assert_eq!(groups(&scenes).len(), expected, "{first}");
    }
}

#[test]
fn a_group_shares_a_value_only_if_all_of_several_have_it_and_most_healthy_nodes_do_not() {
    let scene = |state, driver: &str| {
        Scene::of(state).with(|scene| scene.node.driver = Some(driver.into()))
    };
    let is_shared = |unwell: &[&str], healthy: &[&str]| {
        let unwell = unwell.iter().map(|driver| scene(Error, driver));
        let scenes: Vec<_> =
            unwell.chain(healthy.iter().map(|driver| scene(Active, driver))).collect();
        !groups(&scenes)[0].shared.is_empty()
    };
    assert!(is_shared(&["a", "a"], &["a", "b", "b"]));
    assert!(!is_shared(&["a", "a"], &["a", "b"]));
    assert!(!is_shared(&["a", "c"], &["b"]));
    assert!(!is_shared(&["a"], &["b"]));
}

#[test]
fn good_news_is_true_a_held_node_does_not_make_another_with_its_error_known() {
    let error = "Failed to change power state to 'power on': timed out";
    let scenes = [DeployHold, Active].map(|state| Scene::of(state).with(with_error(error)));
    let known: Vec<bool> = groups(&scenes).iter().map(|group| group.acknowledged).collect();
    assert_eq!(known, [false, true]);
}

#[test]
fn a_group_counts_its_states_and_heads_each_path_where_there_are_several() {
    let headings = |group: &crate::model::diagnosis::Group| {
        group.advice.iter().filter(|advice| advice.text.starts_with("For ")).count()
    };
    let mixed =
        &groups(&[Error, Error, DeployFailed, Active].map(|state| Scene::failed(state, "a")))[0];
    let states = [("active", 1), ("deploy failed", 1), ("error", 2)];
    assert_eq!(mixed.states, states.map(|(state, count)| (state.to_owned(), count)).into());
    assert_eq!(headings(mixed), 3);
    assert_eq!(headings(&groups(&[Error, Error].map(Scene::of))[0]), 0);
}

#[test]
fn no_harm_unasked_recovery_repeats_nothing_that_is_sure_to_fail_or_to_skip_a_wipe() {
    let bad_login = |state| Scene::failed(state, "power state: returned code 401");
    let last_cleaning = |cleaning: LastCleaning| {
        self::cleaning(CleanFailed, Available, Erasure::Unknown)
            .with(|scene| scene.steps = Some(Steps { cleaning, ..Steps::default() }))
    };
    let no_power = in_maintenance(None, Some("power failure"));
    for (scene, to, expected) in [
        (bad_login(InspectFailed), None, "manage"),
        (bad_login(InspectFailed), Some(Available), "refused: mend this first"),
        (bad_login(AdoptFailed), None, "manage"),
        (bad_login(AdoptFailed), Some(Active), "refused: mend this first"),
        (Scene::failed(Active, "it broke"), Some(Available), "refused: Ironic reports an error"),
        (Scene::of(DeployHold), Some(Available), "refused: it waits at a hold step"),
        (Scene::of(CleanFailed).with(no_power), None, "refused: the BMC has stopped answering"),
        (cleaning(Error, Available, Erasure::Off), Some(Available), "refused: it would be offered"),
        (cleaning(Error, Available, Erasure::Off), Some(Active), "rebuild"),
        (last_cleaning(LastCleaning::Chosen), Some(Available), "refused: it would be offered"),
        (last_cleaning(LastCleaning::Automated), Some(Available), "manage, then provide"),
    ] {
        let plan = scene.recovery(to);
        assert!(plan.starts_with(expected), "{plan}");
    }
    let is_planned = |state, version| {
        let scene = Scene::of(state).with(|scene| scene.settings.offered = Some(version));
        recovery::plan(scene.case(), &Recovery::default()).is_ok()
    };
    assert_eq!([96, 101].map(|version| is_planned(ServiceFailed, version)), [false, true]);
    assert_eq!([37, 38].map(|version| is_planned(RescueFailed, version)), [false, true]);
}

#[test]
fn no_harm_unasked_a_repeat_ends_ironics_maintenance_and_never_a_persons() {
    let failed = |reason, fault| Scene::of(CleanFailed).with(in_maintenance(reason, fault));
    let fault = Some("clean failure");
    for (scene, verb, expected) in [
        (Scene::of(CleanFailed), Verb::Clean, Some("manage, then clean")),
        (Scene::of(ServiceFailed), Verb::Service, Some("service")),
        (Scene::of(DeployFailed), Verb::Deploy, None),
        (
            failed(None, fault),
            Verb::Clean,
            Some("end Ironic's maintenance, then manage, then clean"),
        ),
        (failed(Some("ticket 7"), fault), Verb::Clean, None),
        (failed(None, None), Verb::Clean, None),
    ] {
        let repair = recovery::repeat(scene.case(), verb);
        assert_eq!(
            repair.map(|repair| recovery::describe(repair, Erasure::On)).as_deref(),
            expected
        );
    }
}
