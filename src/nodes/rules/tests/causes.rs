//! Each row of the table of causes, the groups, and the way back.

mod explaining;
mod next_steps;
mod procedures;

use std::collections::BTreeSet;

use State::*;

use super::*;
use crate::model::diagnosis::Tool;
use crate::model::erasure::Erasure;
use crate::model::order::Recovery;
use crate::nodes::rules::case::{Case, Details, LeftOut};

const NOW: u64 = 100_000;

/// A node and all that is known of it.
#[derive(Default)]
struct Scene {
    node: Node,
    trouble: Option<Trouble>,
    steps: Option<Steps>,
    details: Option<Details>,
    lacks_driver: bool,
    is_offered_unwiped: bool,
    is_repeat_offender: bool,
    erasure: Option<Erasure>,
    left_out: Option<LeftOut<'static>>,
    settings: config::Nodes,
}

impl Scene {
    fn of(state: State) -> Self {
        Self { node: Node { uuid: "0a1b".into(), ..node(state) }, ..Self::default() }
    }

    /// Power sync has erased the error of a failed state, and the history has it.
    fn failed(state: State, error: &str) -> Self {
        let mut scene = Self::of(state);
        scene.details = Some(Details { error: Some(error.into()), ..Details::default() });
        if !scene.node.provision_state.is_failed() {
            scene.node.last_error = Some(error.into());
        }
        scene
    }

    fn waiting(ramdisk: Ramdisk, booted: u64) -> Self {
        let current = Some(Step { name: "write_image".into(), index: None, ..Step::default() });
        let mut scene = Self::of(DeployWait);
        scene.node.provision_updated_at = Some(second(booted));
        scene.steps =
            Some(Steps { ramdisk, current, booted: Some(second(booted)), ..Steps::default() });
        scene
    }

    fn left_out(has_failed_check: bool) -> Self {
        let (since, reason) = (second(1), "its hook failed");
        let left_out = LeftOut {
            batch: 7,
            since,
            reason,
            has_failed_check,
            is_drained: true,
            can_resume: true,
            can_undo: true,
        };
        Self { left_out: Some(left_out), ..Self::of(Active) }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn case(&self) -> Case<'_> {
        Case {
            node: &self.node,
            trouble: self.trouble.as_ref(),
            steps: self.steps.as_ref(),
            details: self.details.as_ref(),
            lacks_driver: self.lacks_driver,
            erasure: self.erasure.unwrap_or(Erasure::On),
            left_out: self.left_out,
            foreign_mark: self.node.mark.as_deref(),
            is_offered_unwiped: self.is_offered_unwiped,
            is_repeat_offender: self.is_repeat_offender,
            settings: &self.settings,
            ironic_now: second(NOW),
        }
    }

    fn cause(&self) -> Option<&'static str> {
        cause::diagnose(self.case()).map(|cause| cause.id)
    }

    fn recovery(&self, to: Option<State>) -> String {
        match recovery::plan(self.case(), &Recovery { to, is_mended: false }) {
            Ok(repair) => recovery::describe(repair, self.case().erasure),
            Err(verdict) => format!("{}: {}", verdict.outcome, verdict.reason),
        }
    }
}

fn in_maintenance(reason: Option<&str>, fault: Option<&str>) -> impl FnOnce(&mut Scene) {
    move |scene| {
        scene.node.maintenance = true;
        scene.node.maintenance_reason = reason.map(Into::into);
        scene.node.fault = fault.map(Into::into);
    }
}

#[test]
fn good_news_is_true_each_cause_is_told_from_its_evidence() {
    let stuck = |state, trouble| Scene::of(state).with(|scene| scene.trouble = Some(trouble));
    let heard = |ago| Ramdisk::Heartbeat(second(NOW - ago));
    let scenes = [
        ("dead_conductor_lock", stuck(Deploying, Trouble::DeadLock("c1".into()))),
        ("check_failed", Scene::left_out(true)),
        ("not_handed_back", Scene::left_out(false)),
        (
            "stranded_in_servicing",
            stuck(Servicing, Trouble::Orphan).with(|scene| scene.settings.offered = Some(90)),
        ),
        ("lost_worker", stuck(Deploying, Trouble::Orphan)),
        ("worker_blocked", stuck(Deploying, Trouble::NoProgress(Duration::ZERO))),
        ("overdue", stuck(DeployWait, Trouble::NoProgress(Duration::ZERO))),
        ("bmc_hung", Scene::of(Verifying).with(|scene| scene.node.reservation = Some("c1".into()))),
        ("no_driver", Scene::of(Active).with(|scene| scene.lacks_driver = true)),
        ("wait_in_maintenance", Scene::of(CleanWait).with(in_maintenance(None, None))),
        ("hung_step", Scene::waiting(heard(10), 1)),
        ("silent_ramdisk", Scene::waiting(heard(301), NOW - 400)),
        ("no_boot", Scene::waiting(Ramdisk::NotUp, NOW - 901)),
        (
            "power_failure",
            Scene::of(Active)
                .with(in_maintenance(Some("During sync_power_state"), Some("power failure"))),
        ),
        (
            "stale_claim",
            Scene::of(Available).with(|scene| scene.node.instance_uuid = Some("gone".into())),
        ),
        ("hidden_error", Scene::of(DeployFailed).with(|scene| scene.node.is_redacted = true)),
        ("unknown_state", Scene::of(Unknown("levitating".into()))),
        ("maintenance", Scene::of(Active).with(in_maintenance(None, None))),
        ("hold", Scene::of(DeployHold)),
        ("unexplained", Scene::of(DeployFailed)),
        ("not_wiped", Scene::of(Available).with(|scene| scene.is_offered_unwiped = true)),
        ("repeat_offender", Scene::of(Active).with(|scene| scene.is_repeat_offender = true)),
        (
            "hardware_critical",
            Scene::of(Active).with(|scene| scene.node.health = Some("Critical".into())),
        ),
        (
            "hardware_warning",
            Scene::of(Active).with(|scene| scene.node.health = Some("Warning".into())),
        ),
        (
            "left_by_other_agent",
            Scene::of(Active).with(|scene| scene.node.mark = Some(Box::default())),
        ),
        (
            "no_boot",
            Scene::failed(
                CleanFailed,
                "Timeout reached while cleaning the node. Please check if the ramdisk responsible for the cleaning is running on the node. Failed on step {}.",
            ),
        ),
        (
            "no_boot",
            Scene::failed(DeployFailed, "Timeout reached while waiting for callback for node x"),
        ),
        ("no_boot", Scene::failed(InspectFailed, "Timeout reached while inspecting the node.")),
        (
            "ramdisk_timeout",
            Scene::failed(
                CleanFailed,
                "Timeout reached while cleaning the node. Failed on step {'step': 'erase_devices'}.",
            ),
        ),
        // The same words from another layer are another cause, or none.
        ("other_error", Scene::failed(DeployFailed, "Unable to connect to the database")),
        (
            "other_error",
            Scene::failed(
                CleanFailed,
                "Node x failed step {'step': 'update', 'args': {'url': 'http://a/license'}, 'interface': 'firmware'}: no",
            ),
        ),
        ("other_error", Scene::failed(DeployFailed, "The flux capacitor is cold")),
        ("other_error", Scene::failed(DeployFailed, "Bad configdrive for node 7c401e")),
        (
            "power_failure",
            Scene::failed(Error, "Failed to tear down: Redfish connection failed")
                .with(in_maintenance(Some("During sync_power_state"), Some("power failure"))),
        ),
    ];
    let examples = known_errors::KNOWN_ERRORS
        .iter()
        .map(|known| (known.cause.id, Scene::failed(DeployFailed, known.example)));
    let other_wordings = [
        ("bmc_unreachable", "Failed to get power state for node n. Error: Command '['ipmitool', 'power', 'status']' timed out after 60 seconds"),
        ("disk_too_small", "Deploy step deploy.write_image failed on node n. stderr: Error: The location 10441 is outside of the device /dev/vda."),
        ("software_defect", "Unexpected exception of type AttributeError: type object 'Session' has no attribute 'x'"),
        ("tenant_network", "Failed to inspect hardware. Reason: Port p failed to reach status ACTIVE"),
        ("root_device", "ironic-inspector inspection failed: No disks satisfied root device hints"),
    ].map(|(id, error)| (id, Scene::failed(DeployFailed, error)));
    let scenes = Vec::from_iter(scenes.into_iter().chain(examples).chain(other_wordings));
    for (expected, scene) in &scenes {
        assert_eq!(scene.cause(), Some(*expected), "{:?}", scene.details);
    }
    let tested: BTreeSet<_> = scenes.iter().map(|(id, _)| *id).collect();
    assert_eq!(tested, cause::all().map(|cause| cause.id).collect());
}

#[test]
fn a_healthy_wait_a_new_claim_and_a_rolled_back_refusal_are_well() {
    let claimed = Scene::of(Available).with(|scene| {
        scene.node.instance_uuid = Some("new".into());
        scene.node.updated_at = Some(second(NOW - 599));
    });
    let locked = Scene::of(Active).with(|scene| {
        scene.node.reservation = Some("c1".into());
        scene.node.updated_at = Some(second(NOW - 300));
    });
    let working = Scene::waiting(Ramdisk::Heartbeat(second(NOW - 300)), NOW - 3600);
    assert!(
        working
            .case()
            .describe_wait()
            .unwrap()
            .starts_with("the ramdisk is at work in step write_image")
    );
    let others = [
        Scene::waiting(Ramdisk::NotUp, NOW - 900),
        Scene::failed(Available, NO_WORKERS),
        Scene::of(Enroll),
    ];
    for scene in [claimed, locked, working].iter().chain(&others) {
        assert_eq!(scene.cause(), None, "{:?}", scene.node);
    }
}

#[test]
fn good_news_is_true_only_a_persons_reason_acknowledges() {
    let is_acknowledged = |reason, fault| {
        let scene = Scene::of(CleanFailed).with(in_maintenance(reason, fault));
        scene.with(|scene| scene.node.last_error = Some("it broke".into())).case().is_acknowledged()
    };
    let fault = Some("clean failure");
    assert!(is_acknowledged(Some("ticket 7"), None) && is_acknowledged(Some("ticket 7"), fault));
    assert!(is_acknowledged(Some("Node moved to rack 4"), fault));
    // A power change erases the error, and the history still tells whose reason it is.
    for (reason, expected) in [("ticket 7", true), ("it broke", false)] {
        let scene =
            Scene::failed(CleanFailed, "it broke").with(in_maintenance(Some(reason), fault));
        assert_eq!(scene.case().is_acknowledged(), expected, "{reason}");
    }
    for (reason, fault) in [
        (None, None),
        (Some(" "), None),
        (Some("it broke"), fault),
        (Some("Timeout reached"), fault),
        (Some("on 0a1b"), fault),
    ] {
        assert!(!is_acknowledged(reason, fault), "{reason:?}");
    }
}

#[test]
fn the_failed_step_is_read_from_the_error() {
    for (error, step) in [
        ("Deploy step deploy.write_image failed on node x.", Some("write_image")),
        ("Node x failed step {'interface': 'raid', 'step': 'apply'}: no", Some("apply")),
        ("The step on node x. It failed", None),
        ("Timeout reached while cleaning the node. Failed on step {}.", None),
    ] {
        assert_eq!(Scene::failed(CleanFailed, error).case().step(), step, "{error}");
    }
}

#[test]
fn a_hung_step_dates_from_the_boot_and_not_from_the_last_heartbeat() {
    let scene = Scene::waiting(Ramdisk::Heartbeat(second(NOW)), 1)
        .with(|scene| scene.node.provision_updated_at = Some(second(NOW)));
    assert_eq!(scene.case().since(), Some(second(1)));
}

#[test]
fn errors_that_differ_only_in_ids_addresses_and_times_are_one_group_with_what_it_shares() {
    let scene = |name: &str, class: &str, scene: Scene| {
        scene.with(|scene| {
            scene.node.name = Some(name.into());
            scene.node.resource_class = Some(class.into());
            scene.node.driver = Some("ipmi".into());
        })
    };
    let failed = |name, error| scene(name, "gpu", Scene::failed(DeployFailed, error));
    let scenes = [
        failed("c", "c got 500 from 10.0.0.9 after 3 seconds"),
        failed("a", "a got 502 from 10.0.0.1:80 after 7 seconds"),
        failed("$(b)", "x9 got 502 from fe80::a after 12 seconds"),
        scene("well", "cpu", Scene::of(Active)),
    ];
    let groups =
        triage::group(scenes.iter().map(Scene::case), &Tool::Baremetal(Some("it's".into())));
    assert_eq!(
        groups.iter().map(|group| group.nodes.join(" ")).collect::<Vec<_>>(),
        ["$(b) a", "c"]
    );
    let shared = crate::model::diagnosis::Shared {
        field: "resource class".into(),
        value: "gpu".into(),
        healthy: Some(0),
    };
    assert_eq!(groups[0].shared, [shared]);
    let command = r"for node in 0a1b a; do baremetal --os-cloud 'it'\''s' node deploy $node; done";
    let advice = &groups[0].advice[1];
    assert_eq!(
        (advice.command.as_deref(), advice.warning.as_deref()),
        (Some(command), Some("this overwrites the root disk"))
    );
}

#[test]
fn no_harm_unasked_recovery_destroys_nothing_without_a_goal_and_offers_no_unwiped_node() {
    for state in State::KNOWN {
        let plan = recovery::plan(Scene::of(state.clone()).case(), &Recovery::default());
        let verbs = plan.iter().flat_map(|repair| [Some(repair.verb), repair.then]).flatten();
        assert!(
            verbs
                .into_iter()
                .all(|verb| matches!(verb, Verb::Manage | Verb::Unrescue | Verb::Abort)),
            "{state}"
        );
    }
    let cleaning = |target, erasure| {
        Scene::of(CleanFailed).with(|scene| {
            scene.node.target_provision_state = Some(target);
            scene.erasure = Some(erasure);
        })
    };
    let bad_image = || Scene::failed(DeployFailed, "failed to verify against checksum");
    for (scene, to, expected) in [
        (
            cleaning(Available, Erasure::On),
            Some(Available),
            "manage, then provide (wipes the disks)",
        ),
        (cleaning(Available, Erasure::Unknown), Some(Available), "or else the node is taken back"),
        (
            cleaning(Available, Erasure::Off),
            Some(Available),
            "refused: it would be offered unwiped",
        ),
        (
            cleaning(Manageable, Erasure::Unknown),
            Some(Available),
            "refused: it would be offered unwiped",
        ),
        (
            Scene::of(CleanFailed).with(in_maintenance(None, Some("clean failure"))),
            None,
            "end Ironic's maintenance, then manage",
        ),
        (Scene::of(CleanFailed).with(in_maintenance(None, None)), None, "refused: a person"),
        (
            Scene::of(CleanFailed).with(|scene| scene.node.instance_uuid = Some("a".into())),
            None,
            "refused: it belongs to",
        ),
        (
            Scene::of(CleanFailed).with(|scene| scene.node.protected = true),
            None,
            "refused: it is protected",
        ),
        (bad_image(), Some(Active), "refused: mend this first"),
        (bad_image(), Some(Manageable), "undeploy (wipes the disks), then manage"),
        (Scene::failed(Enroll, "power state: returned code 401"), None, "refused: mend this first"),
        (Scene::of(DeployFailed), Some(Active), "deploy (overwrites the root disk)"),
        (Scene::of(AdoptFailed), Some(Available), "refused: it holds a live system"),
        (Scene::of(Active), Some(Available), "refused: it is active and has not failed"),
        (Scene::of(Active), None, "already"),
    ] {
        let plan = scene.recovery(to);
        assert!(plan.contains(expected), "{plan}");
    }
}

#[test]
fn no_harm_unasked_a_recovered_node_that_showed_no_cleaning_is_taken_back() {
    let at = |state, time| Node { provision_updated_at: Some(second(time)), ..node(state) };
    let (mut job, _) = sent(Verb::Undeploy, &node(DeployFailed), Ok(Receipt::default()));
    job.wipe = job::Wipe::Required;
    job.erasure = Some(Erasure::Unknown);
    let mut cleaned = job.clone();
    sees(&mut cleaned, &at(CleanWait, 11), 11);
    assert_eq!(outcome(sees(&mut cleaned, &at(Available, 12), 12)), Some(Outcome::Succeeded));

    assert_eq!((sees(&mut job, &at(Available, 12), 12), job.verb), (Next::Read, Verb::Manage));
    assert!(job.side_effect().unwrap().starts_with("it is on offer"));
    job.send(&at(Available, 12));
    job.sent(&Ok(Receipt::default()), &Default::default(), second(13), 0.5);
    assert_eq!(outcome(sees(&mut job, &at(Manageable, 14), 14)), Some(Outcome::Failed));
}

#[test]
fn advice_fits_the_node() {
    let advice = |scenes: &[Scene]| {
        triage::group(scenes.iter().map(Scene::case), &Tool::Pointsman).remove(0)
    };
    let said = |scene| format!("{:?}", advice(&[scene]).advice);
    let checksum = || {
        Scene::failed(
            DeployFailed,
            "Failed to prepare to deploy: The supplied image checksum is invalid",
        )
    };
    assert!(
        ["is still whole", "a repeat fails"].iter().all(|words| said(checksum()).contains(words))
    );
    let flashing = said(Scene::waiting(Ramdisk::NotUp, 120).with(|scene| {
        let step = Step { interface: "firmware".into(), ignores_abort: true, ..Step::default() };
        scene.steps.as_mut().unwrap().current = Some(step);
    }));
    assert!(
        flashing.contains("cannot be aborted")
            && flashing.contains("writes firmware")
            && !flashing.contains("node abort")
            && !flashing.contains("DHCP"),
        "{flashing}"
    );

    let many = advice(&Vec::from_iter((0..51).map(|_| checksum())));
    let (key, nodes) = many.selections.first_key_value().unwrap();
    let command = format!("pointsman triage --names {key} | pointsman node deploy -");
    assert_eq!((many.advice.last().unwrap().command.as_ref(), nodes.len()), (Some(&command), 51));
}
