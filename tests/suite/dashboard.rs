//! The shipped dashboard and alerts use only metrics that the agent has.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Agent, http, text};

fn metric_names(query: &str) -> impl Iterator<Item = &str> {
    let words = query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("pointsman_"))
}

#[test]
fn every_metric_of_the_dashboard_and_the_alerts_exists() {
    // The metrics are declared whether or not the cloud answers.
    let mut agent = Agent::new("[nodes]\n[routers]")
        .with_env("OS_AUTH_TYPE", "none")
        .with_env("OS_ENDPOINT", &format!("http://{}", http::free_address()));
    agent.launch(&[]);
    let page = agent.run("metrics").exits(0).out;
    let mut known = BTreeSet::new();
    for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        match line.split_once(' ').unwrap() {
            (name, "histogram") => {
                known.extend(["bucket", "sum", "count"].map(|part| format!("{name}_{part}")));
            }
            (name, _) => known.extend([name.to_owned()]),
        }
    }

    let dashboard: Value =
        serde_json::from_str(include_str!("../../packaging/dashboard.json")).unwrap();
    let mut queries = vec![include_str!("../../packaging/alerts.yml")];
    for panel in dashboard["panels"].as_array().unwrap() {
        queries.extend(
            panel["targets"].as_array().unwrap().iter().map(|target| text(&target["expr"])),
        );
    }
    for query in queries {
        assert!(metric_names(query).count() > 0, "{query}");
        for name in metric_names(query) {
            assert!(known.contains(name), "the agent has no {name}");
        }
    }
}
