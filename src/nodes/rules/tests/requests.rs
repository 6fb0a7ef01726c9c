//! What each verb is, what a request holds, and whether it is admitted.

use serde_json::{Value, json};

use super::*;
use crate::model::erasure::Erasure;
use crate::nodes::rules::access::Access;
use crate::nodes::rules::evidence::{Digests, Evidence};
use crate::text::secret::Secret;
use State::*;
use Verb::*;

#[rustfmt::skip]
const VERBS: [Verb; 20] = [
    Deploy, Undeploy, Rebuild, Manage, Provide, Clean, Inspect, Adopt, Verb::Rescue, Unrescue, Service,
    Unhold, Abort, Delete, PowerOn, PowerOff, Reboot, SetMaintenance, EndMaintenance, Recover,
];

fn verbs_where(applies: impl Fn(Verb) -> bool) -> Vec<Verb> {
    VERBS.into_iter().filter(|verb| applies(*verb)).collect()
}

fn payload(fields: Value) -> Payload {
    serde_json::from_value(fields).unwrap()
}

/// `ok`, or the outcome and its reason.
fn admit(order: &Order, payload: &Payload, node: &Node, is_named: bool, version: u32) -> String {
    let request = admission::Request { given: Given { order, payload, salt: "" }, is_named };
    match admission::check(&request, node, &Digests::default(), version.into()) {
        Ok(()) => "ok".into(),
        Err(verdict) => format!("{}: {}", verdict.outcome, verdict.reason),
    }
}

#[test]
fn no_harm_unasked_each_verb_that_destroys_data_or_cuts_the_power_says_so() {
    let destroying = verbs_where(|verb| verb.destroys().is_some());
    assert_eq!(destroying, [Deploy, Undeploy, Rebuild, Provide, Clean, Service, Abort, Delete]);
    assert!(destroying.iter().all(|verb| verb.harm() == verb.destroys()));
    let disrupting = verbs_where(|verb| verb.harm().is_some() && verb.destroys().is_none());
    assert_eq!(disrupting, [Verb::Rescue, PowerOff, Reboot, Recover]);

    let erasure = |verb| Erasure::by_verb(verb, &node(Active), Some(site(false)));
    assert_eq!(verbs_where(|verb| erasure(verb) == Some(Erasure::Off)), [Undeploy, Provide]);
}

#[test]
fn only_abort_and_maintenance_go_round_the_queue_and_ironic_limits_deploys_and_cleanings() {
    assert_eq!(verbs_where(Verb::is_urgent), [Abort, SetMaintenance, EndMaintenance]);
    let limited_by = |option| verbs_where(|verb| verb.concurrency_limit() == Some(option));
    assert_eq!(limited_by("max_concurrent_deploy"), [Deploy, Rebuild]);
    assert_eq!(limited_by("max_concurrent_clean"), [Undeploy, Provide, Clean]);
}

#[test]
fn manage_is_marked_only_where_it_verifies() {
    assert_eq!(Manage.mark(&Enroll), Some((Verifying, Manageable)));
    assert_eq!(Manage.mark(&Available), None);
}

#[test]
fn a_request_is_admitted_only_where_the_state_and_the_flags_allow_it() {
    let parked = Node { maintenance: true, ..node(Active) };
    let protected = Node { protected: true, ..node(Active) };
    let locked = Node { reservation: Some("c1".into()), ..node(State::Cleaning) };
    let retired = Node { retired: true, ..node(Manageable) };
    let claimed = Node { instance_uuid: Some("nova".into()), ..node(Active) };
    let on = Node { power_state: Some("power on".into()), ..node(Active) };
    for (verb, node, is_named, expected) in [
        (Deploy, &node(Available), false, "ok"),
        (Deploy, &node(Active), false, "already"),
        (Verb::Rescue, &node(State::Rescue), false, "already"),
        (Rebuild, &node(Active), false, "ok"),
        (PowerOn, &on, false, "ok"),
        (Undeploy, &retired, false, "already"),
        (Undeploy, &node(Manageable), false, "refused: cannot undeploy"),
        (Deploy, &node(Enroll), false, "that state allows manage, delete"),
        (Manage, &node(State::Cleaning), false, "ok"),
        (Manage, &locked, false, "that state allows no verb"),
        (Reboot, &node(DeployWait), false, "ok"),
        (Reboot, &node(CleanWait), false, "refused: cannot reboot"),
        (Reboot, &node(Deploying), false, "refused: cannot reboot"),
        (Reboot, &parked, true, "ok"),
        (Reboot, &parked, false, "refused: it is in maintenance"),
        (Rebuild, &parked, true, "refused: it is in maintenance"),
        (PowerOn, &protected, false, "ok"),
        (PowerOff, &protected, true, "refused: it is protected"),
        (Rebuild, &claimed, true, "refused: it belongs to instance or allocation nova"),
        (SetMaintenance, &claimed, false, "ok"),
        (SetMaintenance, &parked, false, "ok"),
        (EndMaintenance, &parked, false, "ok"),
        (EndMaintenance, &node(Active), false, "already"),
    ] {
        let answer = admit(&Order::plain(verb), &Payload::default(), node, is_named, 110);
        let is_right =
            if expected == "ok" { answer == expected } else { answer.contains(expected) };
        assert!(is_right, "{verb} in {}: {answer}", node.provision_state);
    }
    let overriding = Order { override_owner: true, ..Order::plain(Rebuild) };
    assert_eq!(admit(&overriding, &Payload::default(), &claimed, false, 110), "ok");
}

#[test]
fn good_news_is_true_a_node_that_may_have_other_arguments_is_a_conflict() {
    for (verb, state, given, cure) in [
        (Deploy, Active, json!({"config_drive": "a"}), "rebuild or undeploy it"),
        (Verb::Rescue, State::Rescue, json!({"rescue_password": "a"}), "unrescue it first"),
    ] {
        let answer = admit(&Order::plain(verb), &payload(given), &node(state), true, 110);
        assert!(answer.starts_with("refused: conflict") && answer.ends_with(cure), "{answer}");
    }
}

#[test]
fn a_verb_or_a_flag_is_refused_below_the_api_version_that_brought_it() {
    let plain = Order::plain;
    let steps = || json!({"steps": [{"step": "a"}]});
    let no_ramdisk = |verb| Order { disable_ramdisk: true, ..plain(verb) };
    for (order, given, state, since) in [
        (plain(Abort), json!({}), CleanWait, 13),
        (plain(Abort), json!({}), InspectWait, 41),
        (plain(Abort), json!({}), DeployWait, 110),
        (plain(Clean), steps(), Manageable, 15),
        (plain(Adopt), json!({}), Manageable, 17),
        (plain(Verb::Rescue), json!({}), Active, 38),
        (plain(Unhold), json!({}), CleanHold, 85),
        (plain(Service), json!({}), Active, 87),
        (Order { soft: true, ..plain(Reboot) }, json!({}), Active, 27),
        (Order { power_timeout: Some(9), ..plain(Reboot) }, json!({}), Active, 27),
        (plain(Rebuild), json!({"config_drive": "a"}), Active, 35),
        (plain(Deploy), json!({"config_drive": {}}), Available, 56),
        (plain(Deploy), json!({"config_drive": {"vendor_data": {}}}), Available, 59),
        (plain(Deploy), steps(), Available, 69),
        (no_ramdisk(Clean), json!({}), Manageable, 70),
        (no_ramdisk(Service), json!({}), Active, 108),
        (Order { runbook: Some("a".into()), ..plain(Clean) }, json!({}), Manageable, 92),
    ] {
        let answer =
            |version| admit(&order, &payload(given.clone()), &node(state.clone()), true, version);
        assert_eq!([answer(since), answer(110)], ["ok", "ok"], "{since}");
        assert!(answer(since - 1).contains(&format!("needs API version 1.{since} ")), "{since}");
    }
    let drive = payload(json!({"config_drive": "a"}));
    assert_eq!(admit(&plain(Deploy), &drive, &node(Available), true, 11), "ok");
    let vendor = payload(json!({"config_drive": {"vendor_data": {}}}));
    assert!(admit(&plain(Deploy), &vendor, &node(Available), true, 56).contains("version 1.59"));
}

#[test]
fn secrets_stay_put_the_history_names_the_steps_and_none_of_their_arguments() {
    let given = payload(json!({
        "instance_info": {"image_source": "debian"},
        "steps": [{"step": "a", "args": {"password": "hidden"}}, {"step": "b"}],
    }));
    let order = Order { runbook: Some("burn".into()), ..Order::plain(Clean) };
    assert_eq!(
        order.describe_arguments(&given),
        " with image debian with steps a, b with runbook burn"
    );
    assert_eq!([Payload::default().is_empty(), given.is_empty()], [true, false]);
    assert_eq!(given.flags().collect::<Vec<_>>(), ["--image", "--steps"]);
}

#[test]
fn a_node_gets_its_own_arguments_and_the_shared_ones_with_its_name_filled_in() {
    let node = Node { uuid: "0a1b".into(), name: Some("n1".into()), ..Node::default() };
    let shared = payload(json!({
        "config_drive": {"a": ["{name}.{uuid}", 1], "b": "${name} {{name}} {other}"},
        "rescue_password": "shared",
    }));
    let own = Payload { rescue_password: Some(Secret::new("own".into())), ..Payload::default() };
    let expected = payload(json!({
        "config_drive": {"a": ["n1.0a1b", 1], "b": "${name} {{name}} {other}"},
        "rescue_password": "own",
    }));
    assert_eq!(own.for_node(&shared, &node), expected);
}

#[test]
fn good_news_is_true_what_was_sent_is_evidence_only_until_the_node_moves() {
    let given = payload(json!({"config_drive": "a"}));
    let digests = Given { order: &Order::plain(Deploy), payload: &given, salt: "" }
        .after_success(Digests::default());
    let is_void = |moved_at| {
        let evidence = Evidence { moved_at: Some(second(moved_at)), digests: digests.clone() };
        evidence.for_node(&node(Active)).is_empty()
    };
    assert_eq!([is_void(1), is_void(0)], [false, true]);
}

#[test]
fn good_news_is_true_a_missing_node_counts_as_deleted_only_for_a_login_that_sees_all() {
    let project = Access::Project("p1".into());
    for (access, verb, outcome, words) in [
        (&Access::Everything, Delete, Outcome::Already, "no such node"),
        (&Access::Everything, Deploy, Outcome::Refused, "no such node"),
        (&project, Delete, Outcome::Refused, "project p1 neither owns nor leases"),
    ] {
        let verdict = access.verdict_on_absence(verb);
        assert!(verdict.outcome == outcome && verdict.reason.contains(words), "{verdict:?}");
    }
    assert_eq!(Access::Everything.caveat(), None);
    assert!(project.caveat().unwrap().contains("only the nodes of which project p1"));
}

#[test]
fn a_forbidden_call_is_explained_by_the_projects_part_in_the_node() {
    assert_eq!(refusal::Refusal::of(&answer(403, "")), refusal::Refusal::Forbidden);
    let project = Access::Project("p1".into());
    for (owner, is_lessee, role) in [("p1", false, "member role"), ("p2", true, "manager or admin")]
    {
        let node = Node { owner: Some(owner.into()), ..Node::default() };
        assert_eq!(project.is_only_lessee_of(&node), is_lessee);
        assert!(project.why_forbidden(&node).unwrap().contains(role));
        assert_eq!(Access::Everything.why_forbidden(&node), None);
    }
}

#[test]
fn an_agent_takes_only_its_share_and_says_where_another_node_belongs() {
    use config::Scope::{self, Group, Shard};
    let node = Node {
        conductor: Some("c1:8090".into()),
        conductor_group: Some("east".into()),
        shard: Some("s1".into()),
        ..Node::default()
    };
    let of_conductor = |name: &str| Scope::Conductor(name.into());
    for ours in [Scope::All, of_conductor("c1"), Group("EAST".into()), Shard("s1".into())] {
        assert_eq!(scope::exclusion(&ours, &node), None);
        assert!(scope::adds_load(&ours, &node));
    }
    for (other, home) in [
        (of_conductor("c2"), "conductor c1:8090"),
        (Group("west".into()), "conductor group east"),
        (Shard("s2".into()), "shard s1"),
    ] {
        let expected = format!("it belongs to {home}, and this agent looks after {other}");
        assert_eq!(scope::exclusion(&other, &node), Some(expected));
        assert!(!scope::adds_load(&other, &node));
    }
    for (ours, holder, adds_load) in [
        (of_conductor("c2:8090"), "c2", true),
        (of_conductor("c2"), "c2:8090", true),
        (of_conductor("c2"), "c1", false),
        (Shard("s2".into()), "c1", true),
    ] {
        let locked = Node { reservation: Some(holder.into()), ..node.clone() };
        assert_eq!(scope::adds_load(&ours, &locked), adds_load, "{ours} {holder}");
    }
}
