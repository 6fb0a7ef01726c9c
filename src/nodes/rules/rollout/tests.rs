use super::*;

/// Each node's name begins with its rack, a letter.
fn racks(nodes: &[&str]) -> Groups {
    nodes.iter().map(|node| (node.to_string(), vec![Some(node[..1].to_owned()); 2])).collect()
}

fn waiting<'a>(nodes: &[&'a str]) -> Vec<Waiting<'a>> {
    nodes
        .iter()
        .zip(0..)
        .map(|(uuid, job)| Waiting { job, uuid, is_resumed: uuid.ends_with('!') })
        .collect()
}

fn fresh<'a>(limits: &'a Options, groups: &'a Groups) -> Progress<'a> {
    let (under_way, failed, others_down) = Default::default();
    Progress {
        limits,
        max_failures: None,
        groups,
        succeeded: 0,
        failures: 0,
        under_way,
        failed,
        others_down,
    }
}

fn rounds(progress: Progress<'_>, nodes: &[&'static str]) -> String {
    let names = |round: Vec<u64>| {
        round.iter().map(|job| nodes[usize::try_from(*job).unwrap()]).collect::<Vec<_>>().join(" ")
    };
    progress.rounds(waiting(nodes), 99).into_iter().map(names).collect::<Vec<_>>().join(" | ")
}

fn per_rack(most: usize) -> Options {
    Options { per: vec![("rack".into(), most)], ..Options::default() }
}

#[test]
fn no_harm_unasked_several_nodes_in_service_get_a_canary_and_a_quarter() {
    let resolve = |options: Options, verb, nodes, failures| {
        options.resolve(verb, nodes, failures).map(|limits| (limits.canary, limits.parallel))
    };
    let none = Options::default;
    assert_eq!(resolve(none(), Verb::Rebuild, 2, None), Some((Some(1), Some(1))));
    assert_eq!(resolve(none(), Verb::Service, 11, None), Some((Some(1), Some(2))));
    assert_eq!(resolve(none(), Verb::Rebuild, 8, Some(3)), Some((None, Some(3))));
    assert_eq!(
        resolve(Options { canary: Some(3), ..none() }, Verb::Rebuild, 8, None),
        Some((Some(3), Some(3)))
    );
    assert_eq!(
        resolve(Options { parallel: Some(1), ..none() }, Verb::Rebuild, 8, Some(3)),
        Some((None, Some(1)))
    );
    assert_eq!(
        resolve(Options { soak: Some(Duration::ZERO), ..none() }, Verb::Reboot, 8, None),
        Some((Some(1), None))
    );
    assert_eq!(
        resolve(Options { pause_after_canary: true, ..none() }, Verb::Reboot, 8, None),
        Some((Some(1), None))
    );
    assert_eq!(
        [resolve(none(), Verb::Rebuild, 1, None), resolve(none(), Verb::Deploy, 9, Some(1))],
        [None, None]
    );
}

#[test]
fn the_order_keeps_each_limit_and_takes_the_largest_rack_first() {
    let nodes = ["a1", "b1", "b2", "b3", "c1", "c2"];
    let groups = &racks(&nodes);
    let order = |limits: Options| rounds(fresh(&limits, groups), &nodes);
    assert_eq!(
        order(Options { canary: Some(1), parallel: Some(3), ..Options::default() }),
        "a1 | b1 b2 b3 | c1 c2"
    );
    assert_eq!(order(per_rack(1)), "b1 c1 a1 | b2 c2 | b3");
    assert_eq!(order(Options { parallel: Some(2), ..per_rack(1) }), "b1 c1 | b2 a1 | b3 c2");
    assert_eq!(
        order(Options { by: Some("rack".into()), ..per_rack(2) }),
        "a1 | b1 b2 | b3 | c1 c2"
    );
    let none = Options::default();
    assert_eq!(
        rounds(Progress { max_failures: Some(1), ..fresh(&none, groups) }, &nodes),
        "a1 | b1 b2 | b3 c1 c2"
    );
    let by_rack = Options { by: Some("rack".into()), ..per_rack(2) };
    let left = [per_rack(1), by_rack, none]
        .map(|limits| fresh(&limits, groups).rounds_left(&waiting(&nodes), 4));
    assert_eq!(left, [3, 4, 2]);
    assert!(in_natural_order("r2") < in_natural_order("r10"));
}

#[test]
fn a_failed_node_and_one_that_something_else_has_down_go_on_counting() {
    let (limits, groups) = (&per_rack(1), &racks(&["a1", "a2", "b1", "b2", "c1", "c2!"]));
    let progress =
        Progress { failed: vec!["a1"], others_down: vec!["b1"], ..fresh(limits, groups) };
    assert_eq!(progress.neighbour_down("b2"), Some(("b1", "rack=b".into())));
    assert_eq!(rounds(progress.clone(), &["a2", "b2", "c1"]), "c1");
    // A node that is down already goes first, and frees its rack.
    assert_eq!(rounds(progress, &["b2", "b1", "c1", "c2!"]), "c2! b1 | b2 c1");

    let limits = &Options { parallel: Some(2), canary: Some(2), ..Options::default() };
    let hold = |succeeded, failures, failed| {
        Progress { succeeded, failures, failed, under_way: vec!["a1"], ..fresh(limits, groups) }
            .blanket_hold()
    };
    assert_eq!([hold(0, 0, vec![]), hold(2, 0, vec![])], [None, None]);
    assert_eq!(
        [hold(1, 0, vec![]), hold(0, 1, vec![]), hold(2, 1, vec!["b1"])],
        [Some(Hold::Canary), Some(Hold::Canary), Some(Hold::Parallel)]
    );
}

#[test]
fn only_a_node_that_should_serve_can_be_down() {
    let node = |provision_state, power: &str, maintenance| Node {
        provision_state,
        power_state: Some(power.into()),
        maintenance,
        ..Node::default()
    };
    let down = [
        node(State::Active, "power off", false),
        node(State::Active, "power on", true),
        node(State::DeployFailed, "power on", false),
    ];
    let up = [node(State::Active, "power on", false), node(State::Available, "power off", true)];
    assert!(down.iter().all(is_down) && !up.iter().any(is_down));
}

/// With nodes that take between one and two units of time.
#[test]
fn a_thousand_nodes_in_uneven_racks_take_little_more_than_the_least_time() {
    let mut random = fastrand::Rng::with_seed(1);
    let names: Vec<String> = (0..1000)
        .map(|number| {
            format!("{}{number}", char::from(b'A' + random.u8(..50).min(random.u8(..50))))
        })
        .collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let takes: Vec<u32> = names.iter().map(|_| random.u32(100..200)).collect();
    let (limits, groups) = (&Options { parallel: Some(25), ..per_rack(1) }, &racks(&names));
    let (mut left, mut ends, mut now) = (waiting(&names), BTreeSet::new(), 0);
    while !left.is_empty() || !ends.is_empty() {
        let under_way = ends.iter().map(|(_, uuid)| *uuid).collect();
        let plan = Progress { under_way, ..fresh(limits, groups) }.plan(left);
        let starts = plan.iter().filter(|(_, hold)| hold.is_none());
        ends.extend(
            starts.map(|(node, _)| (now + takes[usize::try_from(node.job).unwrap()], node.uuid)),
        );
        left = plan.into_iter().filter(|(_, hold)| hold.is_some()).map(|(node, _)| node).collect();
        now = ends.pop_first().unwrap().0;
    }
    let mut by_rack: BTreeMap<&str, u32> = BTreeMap::new();
    for (name, time) in names.iter().zip(&takes) {
        *by_rack.entry(&name[..1]).or_default() += time;
    }
    let least = by_rack.into_values().chain([takes.iter().sum::<u32>() / 25]).max().unwrap();
    assert!(now * 10 <= least * 11, "{now} against {least}");
}

#[test]
fn limits_are_described_in_words_and_a_later_batch_inherits_all_but_the_name() {
    let all = Options {
        canary: Some(2),
        soak: Some(Duration::from_mins(5)),
        pause_after_canary: true,
        parallel: Some(4),
        by: Some("row".into()),
        hooks: Some("slurm".into()),
        name: Some("spring".into()),
        ..per_rack(1)
    };
    assert_eq!(all.fields(), ["rack", "row"]);
    assert_eq!(
        all.describe(Some(3)),
        "2 first as a canary, soaked for 5m, then a pause; at most 4 down at once; at most 1 down \
         for each rack; one row after another; hooks slurm; a pause after 3 failures"
    );
    assert_eq!(Options::default().describe(Some(1)), "a pause at the first failure");
    let later = Options { parallel: Some(9), ..Options::default() }.or(all.clone());
    assert_eq!(later, Options { parallel: Some(9), name: None, ..all });
}

#[test]
fn nodes_that_are_down_already_go_first_and_still_keep_the_limit_of_their_rack() {
    let nodes = ["a1", "a2", "a3", "b1"];
    let (limits, groups) = (&per_rack(1), &racks(&nodes));
    let progress = Progress { others_down: vec!["a2", "a3"], ..fresh(limits, groups) };
    assert_eq!(progress.neighbour_down("a2"), Some(("a3", "rack=a".into())));
    assert_eq!(progress.neighbour_down("b1"), None);
    assert_eq!(progress.clone().rounds(waiting(&nodes), 2), [vec![1, 3], vec![2]]);
    assert_eq!(rounds(progress, &nodes), "a2 b1 | a3 | a1");
}

#[test]
fn with_two_limits_the_group_that_needs_the_most_rounds_goes_first() {
    // Each name is a rack and a row. A rack may have one node down, and a row two.
    let first = |nodes: &[&'static str]| {
        let place = |node: &str| vec![Some(node[..1].to_owned()), Some(node[1..].to_owned())];
        let groups = nodes.iter().map(|node| (node.to_string(), place(node))).collect();
        let per = vec![("rack".into(), 1), ("row".into(), 2)];
        let limits = Options { per, ..Options::default() };
        fresh(&limits, &groups).plan(waiting(nodes))[0].0.uuid.to_owned()
    };
    assert_eq!(first(&["bx", "cx", "dx", "ay", "az"]), "ay");
    assert_eq!(first(&["ay", "az", "bx", "cx", "dx", "ex", "fx"]), "bx");
}
