use super::*;

/// A table of waiting nodes. A node's letters are its values: `a1` is in rack `a`.
fn table(options: Options, nodes: &[&str], others: &[&str]) -> Table {
    let fields = options.fields().len();
    let values = |node: &str| node.chars().take(fields).map(|value| Some(value.into())).collect();
    let groups: Groups =
        nodes.iter().chain(others).map(|node| ((*node).into(), values(node))).collect();
    let ordered = order(&options, &groups, nodes);
    let mut table = Table::new(Limits { options, ..Limits::default() }, None, groups);
    for (place, node) in ordered.into_iter().enumerate() {
        table.set(node, Some((Place::First(place), Phase::Waiting)));
    }
    table
}

fn per_rack() -> Options {
    Options { per: vec![("rack".into(), 1)], ..Options::default() }
}

fn down<'a>(nodes: &[&'a str]) -> Situation<'a> {
    Situation { succeeded: 0, down: nodes.iter().map(|node| (*node, false)).collect() }
}

/// The nodes of each round, with a bar between rounds.
fn rounds(table: Table, situation: Situation<'_>) -> String {
    let mut by_round: BTreeMap<usize, Vec<Arc<str>>> = BTreeMap::new();
    for (node, round) in table.rounds(situation, 100) {
        by_round.entry(round).or_default().push(node);
    }
    Vec::from_iter(by_round.values().map(|nodes| nodes.join(" "))).join(" | ")
}

#[test]
fn the_order_keeps_each_limit_and_takes_the_largest_rack_first() {
    let nodes = ["a1", "b1", "b2", "b3", "c1"];
    for (options, expected) in [
        (per_rack(), "a1 b1 c1 | b2 | b3"),
        (Options { parallel: Some(2), ..per_rack() }, "a1 b1 | b2 c1 | b3"),
        (Options { canary: Some(1), ..per_rack() }, "b1 | a1 b2 c1 | b3"),
        (Options { by: Some("rack".into()), ..Options::default() }, "a1 | b1 b2 b3 | c1"),
    ] {
        assert_eq!(rounds(table(options, &nodes, &[]), down(&[])), expected);
    }
    assert!(in_natural_order("r2") < in_natural_order("r10"));
}

#[test]
fn with_two_limits_the_group_that_needs_the_most_rounds_goes_first() {
    let options =
        Options { per: vec![("rack".into(), 1), ("pdu".into(), 1)], ..Options::default() };
    let table = table(options, &["ax", "bx", "cx", "ay"], &[]);
    assert_eq!(table.rounds_left(100), 3);
    assert_eq!(rounds(table, down(&[])), "ax | ay bx | cx");
}

#[test]
fn no_harm_unasked_a_neighbour_that_is_down_counts_and_a_row_that_is_down_goes_first() {
    let nodes = ["a1", "a2", "b1"];
    assert_eq!(rounds(table(per_rack(), &nodes, &["a9"]), down(&["a9"])), "b1");
    assert_eq!(rounds(table(per_rack(), &nodes, &[]), down(&["a2"])), "a2 b1 | a1");
    assert_eq!(rounds(table(per_rack(), &nodes, &[]), down(&["a1", "a2"])), "a1 b1 | a2");
    let (table, situation) = (table(per_rack(), &nodes, &["a9"]), down(&["a9"]));
    assert_eq!(table.tally(&situation).full_group("a1"), Some(("rack=a".into(), vec!["a9"])));
}

#[test]
fn a_failed_node_counts_for_as_long_as_it_is_down() {
    let mut table = table(Options { parallel: Some(1), ..Options::default() }, &["a", "b"], &[]);
    table.set("a", Some((Place::First(0), Phase::Failed)));
    assert_eq!(table.tally(&down(&["a"])).hold("b"), Some(Hold::Parallel));
    assert_eq!(table.tally(&down(&[])).hold("b"), None);
    assert_eq!(table.pause_for(&["a"], 0).unwrap(), "a has failed");
    table.max_failures = Some(2);
    assert_eq!(table.pause_for(&["a"], 0), None);
    table.limits.options.canary = Some(1);
    assert!(table.pause_for(&["a"], 0).is_some(), "one canary is enough");
}

#[test]
fn the_sick_do_not_starve_the_healthy_a_row_whose_node_is_busy_lets_the_next_pass() {
    let table = table(per_rack(), &["a1", "a2", "a3"], &[]);
    assert_eq!(table.starts(&down(&[]), 9, |node| node != "a1"), ["a2".into()]);
}

#[test]
fn a_thousand_nodes_in_uneven_racks_take_little_more_than_the_least_time() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut rack = || char::from(b'A' + random.u8(..40).min(random.u8(..60)));
    let names = Vec::from_iter((0..1000).map(|number| format!("{}{number}", rack())));
    let nodes = Vec::from_iter(names.iter().map(String::as_str));
    let table = table(Options { parallel: Some(20), ..per_rack() }, &nodes, &[]);
    let least = table.rounds_left(100);
    let rounds = table.rounds(down(&[]), 100);
    assert_eq!(rounds.len(), 1000);
    assert!(rounds.into_values().max().unwrap() * 10 <= least * 11);
}

#[test]
fn each_row_is_waiting_started_or_failed() {
    let mut table = table(Options::default(), &["a", "b", "c", "d", "e", "f", "g"], &[]);
    for (turn, (node, phase)) in [
        ("a", Phase::Started),
        ("b", Phase::Started),
        ("c", Phase::Failed),
        ("d", Phase::Failed),
        ("e", Phase::Failed),
    ]
    .into_iter()
    .enumerate()
    {
        table.set(node, Some((Place::First(turn), phase)));
    }
    assert_eq!((table.count_waiting(), Vec::from_iter(table.waiting())), (2, vec!["f", "g"]));
    assert_eq!(
        (table.row("b"), table.is_empty()),
        (Some((Place::First(1), Phase::Started)), false)
    );
    assert_eq!(table.rounds_left(3), 2);
    assert!(self::table(Options::default(), &[], &[]).is_empty());
}

#[test]
fn a_row_that_says_not_now_goes_last_and_is_asked_again_in_time() {
    let at = |seconds| Time::default() + std::time::Duration::from_secs(seconds);
    let (mut table, deferral) = (
        table(Options::default(), &["a", "b", "c"], &[]),
        Deferral { since: at(0), until: at(20) },
    );
    for node in ["a", "b", "c"] {
        table.defer(node, deferral);
    }
    let place = table.place_behind(Place::First(0));
    assert_eq!(place, Place::First(3));
    table.set("a", Some((place, Phase::Waiting)));
    table.set("b", Some((Place::First(1), Phase::Failed)));
    table.end_deferral("c");
    assert_eq!(Vec::from_iter(table.deferrals()), [("a", deferral)]);
    for (now, is_deferred) in [(19, true), (20, false), (21, false)] {
        table.begin_turn(at(now), Opening::Never);
        assert_eq!((table.is_deferred("a"), table.opening()), (is_deferred, Opening::Never));
    }
}

#[test]
fn no_more_rows_start_than_there_is_room_or_allowance_for() {
    let nodes = ["a1", "b1", "c1", "d1", "e1", "f1"];
    let mut free = table(Options::default(), &nodes, &[]);
    for situation in [down(&[]), down(&nodes)] {
        assert_eq!(free.starts(&situation, 2, |_| true).len(), 2);
    }
    assert_eq!(free.starts(&down(&["b1"]), 3, |_| true), ["b1".into(), "a1".into(), "c1".into()]);
    free.max_failures = Some(2);
    let started = |succeeded| free.starts(&Situation { succeeded, ..down(&[]) }, 9, |_| true).len();
    assert_eq!([0, 1, 3].map(started), [2, 3, 5]);

    // A neighbour from an earlier row still boots, and a row that is down takes nothing further down.
    let two = table(Options { parallel: Some(2), ..Options::default() }, &nodes, &[]);
    let booting = Situation { succeeded: 1, down: [("z1", true)].into() };
    assert_eq!([booting, down(&["a1"])].map(|it| two.starts(&it, 9, |_| true).len()), [1, 2]);

    let mut racked = table(per_rack(), &["a1", "a2"], &[]);
    racked.set("a1", Some((Place::First(0), Phase::Started)));
    assert_eq!(racked.tally(&down(&["a1", "a2"])).hold("a2"), Some(Hold::GroupLimit));
}

#[test]
fn a_group_with_a_higher_limit_needs_fewer_rounds_and_goes_later() {
    let options =
        Options { per: vec![("rack".into(), 3), ("pdu".into(), 1)], ..Options::default() };
    let table = table(options, &["aw", "ax", "ay", "bz", "cz"], &[]);
    assert_eq!(table.heads().next(), Some("bz"));
}
