//! The words and the commands that each kind of trouble is given.

use super::*;
use crate::nodes::rules::advice::{Nodes, next_steps};

/// Each step as `text | command | warning`.
fn advice(scene: &Scene) -> String {
    let steps = next_steps(scene.case(), cause::diagnose(scene.case()).unwrap());
    let line = |step: &advice::NextStep| {
        let it = step.for_nodes(Nodes::Named(&["n"]), &Tool::Pointsman);
        [Some(it.text), it.command, it.warning]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" | ")
    };
    Vec::from_iter(steps.iter().map(line)).join("\n")
}

#[test]
fn each_trouble_has_a_step_that_says_what_its_command_is_for() {
    let offered = |scene: &mut Scene| scene.node.target_provision_state = Some(Available);
    let ended = |it: &mut Scene| {
        it.left_out.iter_mut().for_each(|it| (it.can_resume, it.can_undo) = (false, false))
    };
    for (scene, expected) in [
        (
            Scene::of(Available).with(|it| it.is_offered_unwiped = true),
            "Erase it. | pointsman node clean n",
        ),
        (
            Scene::of(Active).with(|it| it.is_repeat_offender = true),
            "its failures. | pointsman node reset n",
        ),
        (
            Scene::of(Active).with(|it| it.node.health = Some("Critical".into())),
            "attention. | pointsman node maintenance set n",
        ),
        (
            Scene::of(Active).with(|it| it.node.mark = Some(Box::default())),
            "the mark. | pointsman node hand-back n --done",
        ),
        (Scene::left_out(true), "go on. | pointsman batch resume 7"),
        (Scene::left_out(true).with(ended), "handed back. | pointsman node hand-back n"),
        (
            Scene::failed(Enroll, "Failed to get power state"),
            "Verify it again. | pointsman node manage n",
        ),
        (Scene::of(InspectFailed), "Take it back to manageable. | pointsman node manage n"),
        (Scene::of(CleanFailed).with(offered), "until then. | pointsman node provide n"),
        (Scene::of(Error), "Repeat the tear-down. | pointsman node undeploy n"),
        (
            Scene::of(Error).with(|it| it.erasure = Some(Erasure::MetadataOnly)),
            "undeploy n | automated cleaning erases only",
        ),
        (Scene::of(DeployFailed), "Deploy again. | pointsman node deploy n"),
        (Scene::of(RescueFailed), "Boot its own system again. | pointsman node unrescue n"),
        (Scene::of(ServiceFailed), "makes it active again. | pointsman node abort n"),
        (
            Scene::of(ServiceFailed).with(|it| it.settings.offered = Some(87)),
            "will do. | pointsman node service n",
        ),
        (
            Scene::failed(Active, "no").with(|it| it.node.power_state = Some("power off".into())),
            "pointsman node power off n",
        ),
    ] {
        assert!(advice(&scene).contains(expected), "{expected}:\n{}", advice(&scene));
    }
}

#[test]
fn no_harm_unasked_an_erase_of_the_partition_tables_is_named_and_refused_where_more_is_expected() {
    use crate::model::cleaning::Expectation;
    let mut scene = Scene::of(Error).with(|it| it.erasure = Some(Erasure::MetadataOnly));
    assert!(
        scene.recovery(Some(Available)).starts_with("undeploy (automated cleaning erases only")
    );
    scene.settings.expect_cleaning = Some(Expectation::Full);
    assert!(scene.recovery(Some(Available)).starts_with("refused: it would be offered unwiped"));
    let retired = Scene::of(InspectFailed).with(|it| it.node.retired = true);
    assert_eq!(retired.recovery(None), "manage");
}

#[test]
fn a_known_cause_speaks_in_its_own_words_and_a_rollouts_node_names_its_batch() {
    let scene = Scene::left_out(true);
    let (case, cause) = (scene.case(), cause::diagnose(scene.case()).unwrap());
    assert_eq!((&*cause.summary_for(case), cause.advice_for(case)), (cause.summary, cause.advice));
    assert_eq!(case.left_out.unwrap().describe(), "batch 7 has left it drained");
}

#[test]
fn no_harm_unasked_a_failed_firmware_step_warns_against_a_power_cut() {
    let may_write = |state, error| Scene::failed(state, error).case().may_write_firmware();
    assert!(may_write(ServiceFailed, "Service step firmware.update failed: odd"));
    assert!(!may_write(ServiceFailed, "Service step raid.apply failed: odd"));
    assert!(!may_write(Active, "Service step firmware.update failed: odd"));
}

#[test]
fn an_unknown_error_is_told_by_its_layers_and_blames_the_machine_only_if_they_do() {
    for (error, summary, advice, is_machines) in [
        (
            "Deploy step bios.apply failed: odd",
            "a call to the BMC failed",
            "the BMC's own log",
            true,
        ),
        (
            "Deploy step bios.apply failed: it returned code 499",
            "the BMC refused a call",
            "the BMC's own log",
            true,
        ),
        ("Something odd from neutron", "a call to Neutron failed", "Neutron's log", false),
    ] {
        let scene = Scene::failed(DeployFailed, error);
        let (case, cause) = (scene.case(), cause::diagnose(scene.case()).unwrap());
        assert!(cause.summary_for(case).starts_with(summary), "{}", cause.summary_for(case));
        assert!(cause.advice_for(case).contains(advice));
        assert_eq!(cause::is_machines_failure(case), is_machines);
    }
}

#[test]
fn a_trouble_is_dated_only_by_what_shows_its_start() {
    let left_out = Scene::left_out(true).with(|it| it.node.provision_updated_at = Some(second(9)));
    let unhealthy = Scene::of(Active).with(|it| it.node.health = Some("Critical".into()));
    assert_eq!([left_out.case().since(), unhealthy.case().since()], [Some(second(1)), None]);
    let symptoms =
        [&left_out, &Scene::of(Error)].map(|it| it.case().symptom().unwrap().needs_details());
    assert_eq!(symptoms, [false, true]);
}
