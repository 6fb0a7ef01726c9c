//! The verbs of `onboard`, `retire` and `apply`, from each state.

use super::*;
use crate::model::cleaning::Cleaning as Level;
use crate::model::currency::Currency;
use crate::model::order::Procedure;
use crate::nodes::rules::procedure::Known;

fn nothing_known() -> Known {
    Known { cleaning: Level::Unknown, image: None, firmware: None, was_available: false }
}

/// The calls in words, or the verdict.
fn plan(wanted: &Procedure, order: &Order, scene: &Scene, known: &Known) -> String {
    match procedure::plan(wanted, order, scene.case(), known) {
        Ok(legs) => {
            let words = |leg: &procedure::Leg| {
                leg.prepare
                    .map_or(leg.verb.to_string(), |prepare| format!("{prepare:?}+{}", leg.verb))
            };
            Vec::from_iter(legs.iter().map(words)).join(", ")
        }
        Err(verdict) => format!("{}: {}", verdict.outcome, verdict.reason),
    }
}

#[track_caller]
fn assert_plan(found: &str, expected: &str) {
    let is_verdict = expected.contains(':');
    assert!(if is_verdict { found.starts_with(expected) } else { found == expected }, "{found}");
}

fn with_runbook() -> Order {
    Order { runbook: Some("CUSTOM_BURN".into()), ..Order::plain(Verb::Provide) }
}

#[test]
fn onboarding_does_what_is_left_and_respects_people_and_owners() {
    let by_ironic = || in_maintenance(None, Some("clean failure"));
    let claimed = || Scene::of(Manageable).with(|it| it.node.instance_uuid = Some("x".into()));
    let plain = Order::plain(Verb::Provide);
    for (scene, expected) in [
        (Scene::of(Enroll), "manage, inspect, provide"),
        (Scene::of(InspectFailed), "inspect, provide"),
        (Scene::of(CleanFailed), "manage, provide"),
        (Scene::of(CleanFailed).with(by_ironic()), "EndMaintenance+manage, provide"),
        (Scene::of(CleanFailed).with(by_ironic()).with(|it| it.node.protected = true), "refused:"),
        (Scene::of(CleanFailed).with(in_maintenance(Some("bad DIMM"), None)), "refused:"),
        (Scene::of(Manageable).with(in_maintenance(None, Some("power failure"))), "refused:"),
        (Scene::of(Available), "already: available"),
        (Scene::of(Active), "already: active"),
        (Scene::of(Manageable).with(|it| it.node.retired = true), "refused: it is retired"),
        (Scene::of(Cleaning), "refused: it is cleaning, so it cannot be made available"),
        (claimed(), "refused: it belongs to"),
    ] {
        assert_plan(&plan(&Procedure::Onboard, &plain, &scene, &nothing_known()), expected);
    }
    let overriding = Order { override_owner: true, ..with_runbook() };
    assert_plan(
        &plan(&Procedure::Onboard, &overriding, &claimed(), &nothing_known()),
        "inspect, clean, provide",
    );
    let old = Scene::of(Manageable).with(|it| it.settings.offered = Some(82));
    assert_plan(&plan(&Procedure::Onboard, &with_runbook(), &old, &nothing_known()), "refused:");
}

#[test]
fn no_harm_unasked_a_retirement_erases_once_and_ends_no_system_unasked() {
    let retired = |power: &str| {
        Scene::of(Manageable)
            .with(|it| (it.node.retired, it.node.power_state) = (true, Some(power.into())))
    };
    let off = |state| Scene::of(state).with(|it| it.node.power_state = Some("power off".into()));
    let old = Scene::of(Manageable).with(|it| it.settings.offered = Some(82));
    for (scene, undeploys, cleaning, expected) in [
        (Scene::of(Active), false, Level::NotWiped, "refused: it is active, and holds a system"),
        (Scene::of(AdoptFailed), false, Level::NotWiped, "refused: it is adopt failed, and holds"),
        (
            Scene::of(Active),
            true,
            Level::NotWiped,
            "MarkRetired+undeploy, manage, MarkRetired+clean, power off",
        ),
        (
            Scene::of(DeployWait),
            true,
            Level::NotWiped,
            "refused: it is wait call-back, so it cannot be retired",
        ),
        (
            Scene::of(DeployHold),
            true,
            Level::NotWiped,
            "refused: it is deploy hold, so it cannot be retired",
        ),
        (
            Scene::of(Unknown("odd".into())),
            true,
            Level::NotWiped,
            "refused: it is odd, so it cannot be retired",
        ),
        (Scene::of(Available), false, Level::FullErase, "manage, MarkRetired+clean, power off"),
        (off(Manageable), false, Level::FullErase, "MarkRetired+clean, power off"),
        (old, false, Level::Unknown, "MarkRetired+clean, power off"),
        (retired("power on"), false, Level::MetadataOnly, "clean, power off"),
        (retired("power on"), false, Level::FullErase, "power off"),
        (retired("power off"), false, Level::FullErase, "already:"),
    ] {
        let (wanted, known) = (
            Procedure::Retire { undeploys, deletes: false },
            Known { cleaning, ..nothing_known() },
        );
        assert_plan(&plan(&wanted, &Order::plain(Verb::Clean), &scene, &known), expected);
    }
}

#[test]
fn no_harm_unasked_an_update_changes_only_what_is_known_to_be_behind() {
    let is = |kind: fn(String) -> Currency| Some(kind("why".into()));
    let (behind, current) = (|| is(Currency::Behind), || is(Currency::Current));
    for (state, firmware, image, expected) in [
        (Active, behind(), behind(), "service, InstanceInfo+rebuild"),
        (Active, current(), behind(), "InstanceInfo+rebuild"),
        (Active, current(), current(), "already:"),
        (Active, is(Currency::Ahead), behind(), "skipped: why, so it is left alone"),
        (Active, is(Currency::Unknown), behind(), "skipped: not known"),
        (ServiceFailed, behind(), None, "service"),
        (ServiceFailed, None, behind(), "refused:"),
        (DeployFailed, behind(), behind(), "InstanceInfo+rebuild, service"),
        (DeployFailed, behind(), current(), "refused:"),
        (Available, behind(), None, "manage, clean, provide"),
        (Available, None, None, "skipped: it is available, and `apply` deploys no node"),
        (Manageable, behind(), None, "clean"),
        (CleanFailed, behind(), None, "manage, clean"),
    ] {
        let (wanted, known) = (
            Procedure::Update { firmware: [].into() },
            Known { firmware, image, ..nothing_known() },
        );
        assert_plan(
            &plan(&wanted, &Order::plain(Verb::Rebuild), &Scene::of(state), &known),
            expected,
        );
    }
}

#[test]
fn the_plan_says_what_each_cleaning_does() {
    let legs = [Verb::Manage, Verb::Clean].map(|verb| procedure::Leg { prepare: None, verb });
    assert_eq!(procedure::describe(&legs, &with_runbook()), "manage, then clean with CUSTOM_BURN");
    assert_eq!(
        procedure::describe(&legs[1..], &Order::plain(Verb::Clean)),
        "mark it retired, and erase its disks"
    );
}
