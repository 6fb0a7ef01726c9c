//! The agent's figures in Prometheus's text format. No label holds a name from the cloud, so the
//! number of series is fixed.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use crate::api::{FindingKind, Lane, Status};
use crate::engine::Counters;
use crate::model::diagnosis::Symptom;
use crate::model::router::State;
use crate::nodes::rules as node;
use crate::openstack::Meter;
use crate::routers::rules::cause as router_cause;

const COUNTERS: [(&str, &str); 8] = [
    ("gate_requests_total", "Requests at the gate that take a worker."),
    ("refusals_total", "Requests that met a full queue and were rolled back."),
    ("node_outcomes_total", "Node jobs that ended."),
    ("batches_failed_total", "Batches in which a node has failed."),
    ("node_repairs_total", "Node repairs that the watchdog began."),
    ("conductor_restarts_total", "Runs of the conductor's restart command."),
    ("replugs_total", "Passes over a router's ports."),
    ("router_calls_total", "Calls that were to change a router."),
];

#[derive(Default)]
struct Page(String);

impl Page {
    fn family(&mut self, kind: &str, name: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP pointsman_{name} {help}\n# TYPE pointsman_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(self.0, "pointsman_{name}{labels} {value}");
    }

    fn gauge<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, V)>,
    ) {
        self.family("gauge", name, help);
        samples.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }
}

/// One sample for each of `causes`: the number of findings with that cause whose kind passes
/// `counts`.
fn by_cause(
    status: &Status,
    causes: impl Iterator<Item = &'static str>,
    counts: fn(FindingKind) -> bool,
) -> impl Iterator<Item = (String, usize)> {
    causes.map(move |cause| {
        let findings = status.attention.iter().filter(|finding| counts(finding.kind));
        let count = findings.filter(|finding| finding.cause.as_deref() == Some(cause)).count();
        (format!("cause=\"{cause}\""), count)
    })
}

pub fn render(status: &Status, counters: &Counters, meter: &Meter) -> String {
    let mut page = Page::default();
    let one = |value: usize| (String::new(), value);
    let found =
        |kind: FindingKind| status.attention.iter().filter(|finding| finding.kind == kind).count();
    page.gauge(
        "build_info",
        "The running release.",
        [(format!("version=\"{}\"", status.version), 1)],
    );
    let mut attention: BTreeMap<_, usize> = BTreeMap::new();
    for finding in &status.attention {
        *attention
            .entry((finding.kind, finding.cause.as_deref().unwrap_or_default()))
            .or_default() += 1;
    }
    page.gauge(
        "attention",
        "All that needs attention, by kind and cause.",
        attention
            .into_iter()
            .map(|((kind, cause), count)| (format!("kind=\"{kind}\",cause=\"{cause}\""), count)),
    );
    page.gauge("paused", "1 while an operator has paused the agent.", [one(status.paused.into())]);
    page.gauge(
        "store_failing",
        "1 while the state file cannot be written.",
        [one(found(FindingKind::Store))],
    );
    page.gauge(
        "reading_stale",
        "Findings that a reading is overdue, or that queued work does not move.",
        [one(found(FindingKind::Stale))],
    );
    page.gauge(
        "reload_failed",
        "1 if the last reload was refused.",
        [one(found(FindingKind::Reload))],
    );

    page.gauge(
        "notify_failing",
        "Receivers whose last message could not be delivered.",
        [one(found(FindingKind::Notify))],
    );

    let age = |since: Option<_>| {
        since.map_or(0, |since| (status.now - since).as_secs().try_into().unwrap_or(usize::MAX))
    };
    let mut per_lane = |name, help, value: &dyn Fn(&Lane) -> usize| {
        page.gauge(
            name,
            help,
            status.lanes().map(|(lane, it)| (format!("lane=\"{lane}\""), value(it))),
        );
    };
    per_lane("queue_depth", "Jobs that are accepted and not started.", &|lane| lane.queued);
    per_lane("queue_size", "Jobs that the queue can hold.", &|lane| lane.queue);
    per_lane("workers", "Worker threads.", &|lane| lane.workers);
    per_lane("workers_busy", "Workers that are making a call.", &|lane| lane.busy_workers);
    per_lane("in_flight", "Changes that are sent and have not ended.", &|lane| lane.in_flight);
    per_lane("oldest_job_age_seconds", "Age of the oldest job that has not ended.", &|lane| {
        age(lane.oldest_job)
    });
    per_lane("breaker_open", "1 while the fleet breaker halts repairs.", &|lane| {
        lane.breaker_open.into()
    });
    per_lane("cloud_reachable", "0 if the last reading failed.", &|lane| {
        lane.error.is_none().into()
    });
    per_lane("sweep_age_seconds", "Time since the last good sweep.", &|lane| {
        age(lane.last_sweep.or(Some(status.started)))
    });

    if let Some(nodes) = &status.nodes {
        let known = crate::model::State::KNOWN
            .iter()
            .map(|state| (state.as_str(), nodes.states.get(state.as_str()).copied().unwrap_or(0)));
        let unknown = nodes.states.values().sum::<usize>()
            - known.clone().map(|(_, count)| count).sum::<usize>();
        page.gauge(
            "nodes",
            "Nodes by provision state.",
            known
                .chain([("other", unknown)])
                .map(|(state, count)| (format!("state=\"{state}\""), count)),
        );
        let troubles = [
            Symptom::Orphan,
            Symptom::DeadLock,
            Symptom::NoProgress,
            Symptom::FailedTeardown,
            Symptom::FailedClean,
        ]
        .map(FindingKind::OfNode);
        page.gauge(
            "nodes_stuck",
            "Nodes that the watchdog reports.",
            troubles.map(|kind| (format!("kind=\"{kind}\""), found(kind))),
        );
        let causes = node::cause::all().map(|cause| cause.id);
        let unwell = by_cause(status, causes, |kind| matches!(kind, FindingKind::OfNode(_)));
        page.gauge("nodes_unwell", "Nodes that need attention, by cause.", unwell);
        page.gauge(
            "gate_full",
            "1 while the gate is full, or has lately refused a caller.",
            nodes.gate.iter().map(|_| one(found(FindingKind::GateFull))),
        );
        page.gauge(
            "gate_waiting",
            "Callers in the gate's line.",
            nodes.gate.iter().map(|gate| one(gate.waiting)),
        );
        page.gauge(
            "gate_in_flight",
            "Slots that the gate's callers hold.",
            nodes.gate.iter().map(|gate| one(gate.in_flight)),
        );
        page.gauge(
            "conductor_jammed",
            "1 while an idle conductor refuses work.",
            [one(nodes.jammed.into())],
        );
        page.gauge(
            "conductors_down",
            "Conductors that are dead or not registered, and conductor groups that have none.",
            [FindingKind::DeadConductor, FindingKind::NoConductor]
                .map(|kind| (format!("kind=\"{kind}\""), found(kind))),
        );
        page.gauge(
            "cap",
            "Operations allowed at the conductor just now.",
            [one(nodes.current_cap)],
        );
        page.gauge(
            "others_in_flight",
            "Operations that other clients are seen to run.",
            [one(nodes.others_in_flight)],
        );
    }
    if let Some(routers) = &status.routers {
        let lease = |test: fn(&crate::api::LeaseStatus) -> bool| {
            routers
                .lease
                .iter()
                .map(move |it| (format!("group=\"{}\"", it.group), usize::from(test(it))))
        };
        page.gauge(
            "lease_held",
            "1 while this agent holds its group's lease.",
            lease(|it| it.held),
        );
        page.gauge(
            "lease_reachable",
            "0 if the last request to etcd failed.",
            lease(|it| it.error.is_none()),
        );
        let states = State::ALL.map(|state| {
            (format!("state=\"{state}\""), routers.states.get(&state).copied().unwrap_or(0))
        });
        page.gauge("routers", "Routers by state.", states);
        let causes = router_cause::ALL.iter().map(|cause| cause.id);
        let unwell = by_cause(status, causes, |kind| matches!(kind, FindingKind::OfRouter(_)));
        page.gauge("routers_unwell", "Routers that need attention, by cause.", unwell);
    }
    // A series that begins at 1 hides its first event from `increase()`.
    let lanes = status.lanes().map(|(lane, _)| ("refusals_total", format!("lane=\"{lane}\"")));
    let mut counters = counters.clone();
    for key in ["batches_failed_total", "conductor_restarts_total", "replugs_total"]
        .map(|name| (name, String::new()))
        .into_iter()
        .chain(lanes)
    {
        counters.entry(key).or_default();
    }
    for (name, help) in COUNTERS {
        page.family("counter", name, help);
        counters
            .iter()
            .filter(|((it, _), _)| *it == name)
            .for_each(|((_, labels), count)| page.sample(name, labels, count));
    }

    let calls: Vec<_> = meter
        .read()
        .into_iter()
        .map(|(service, calls)| (format!("service=\"{}\"", service.kind()), calls))
        .collect();
    page.family("counter", "api_errors_total", "Calls with no answer, a 5xx or a 401.");
    calls.iter().for_each(|(labels, calls)| page.sample("api_errors_total", labels, calls.errors));
    page.family("histogram", "api_duration_seconds", "Time that calls to the cloud took.");
    for (labels, calls) in &calls {
        let bounds = Meter::BUCKETS
            .iter()
            .map(f64::to_string)
            .zip(calls.within)
            .chain([("+Inf".into(), calls.count)]);
        bounds.for_each(|(bound, count)| {
            page.sample("api_duration_seconds_bucket", &format!("{labels},le=\"{bound}\""), count)
        });
        page.sample("api_duration_seconds_sum", labels, calls.seconds);
        page.sample("api_duration_seconds_count", labels, calls.count);
    }
    page.0
}
