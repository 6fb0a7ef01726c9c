//! The promises, as the cloud and the operator can see them kept or broken.

use std::collections::BTreeMap;

use serde_json::Value;

use super::wire::Arrival;
use super::{CAP, COOLDOWN, MAX_REPLUGS, Run};
use crate::api::{NodeRequest, Reply, Request, RouterRequest};
use crate::node::order::Outcome;
use crate::node::{State, Verb};
use crate::router::record;
use crate::time::Time;

#[derive(Default)]
pub struct Ledger {
    /// The batch, verb and node of each job that the operator was told is accepted.
    accepted: Vec<(u64, Verb, String)>,
    /// How often Ironic has begun each verb on each node.
    begun: BTreeMap<(String, String), usize>,
    attaches: BTreeMap<String, Vec<Time>>,
    /// Arrivals that have been checked.
    checked: usize,
}

fn target(verb: Verb) -> String {
    match verb {
        Verb::Deploy => "active".into(),
        Verb::Undeploy => "deleted".into(),
        other => other.to_string(),
    }
}

impl Run {
    pub(super) fn check(&mut self) {
        self.submitted.retain(|(verb, answer)| match answer.try_recv() {
            Ok(Ok(Reply::Results(it))) => {
                let queued =
                    it.results.into_iter().filter(|result| result.outcome == Outcome::Queued);
                self.ledger
                    .accepted
                    .extend(queued.map(|result| (it.batch.unwrap(), *verb, result.uuid.unwrap())));
                false
            }
            other => other.is_err_and(|error| error.is_empty()),
        });
        let news = self.world().arrivals[self.ledger.checked..].to_vec();
        self.ledger.checked += news.len();
        for arrival in news {
            match (arrival.method.as_str(), arrival.path.rsplit('/').next()) {
                ("PUT", Some("provision")) => self.check_provision(&arrival),
                ("POST", Some("os-interface")) => self.check_attach(&arrival),
                _ => panic!("no harm unasked, and unknown is not missing: {arrival:?}"),
            }
        }
    }

    fn check_provision(&mut self, arrival: &Arrival) {
        let (node, verb) =
            (arrival.path.split('/').nth(4).unwrap(), arrival.body["target"].as_str().unwrap());
        let asked =
            self.ledger.accepted.iter().filter(|it| it.2 == node && target(it.1) == verb).count();
        assert!(asked > 0, "refused means unchanged: {arrival:?}");
        let begun = self.ledger.begun.entry((node.into(), verb.into())).or_default();
        *begun += usize::from(arrival.status == 202);
        assert!(*begun <= asked, "accepted means finished, once: {arrival:?}");

        let state = |node| {
            self.world().outsider("GET", &format!("/baremetal/v1/nodes/{node}"), &Value::Null)["provision_state"].take()
        };
        let working = self
            .nodes
            .iter()
            .map(state)
            .filter(|state| State::from(state.as_str().unwrap().to_owned()).is_working());
        assert!(working.count() <= CAP, "we never flood the conductor: {arrival:?}");
    }

    /// More calls for one port than a round has must have a cooldown between them. A call may reach
    /// the cloud a few seconds late, which makes the gap after it look shorter.
    fn check_attach(&mut self, arrival: &Arrival) {
        let times = self
            .ledger
            .attaches
            .entry(arrival.body["interfaceAttachment"]["port_id"].to_string())
            .or_default();
        times.push(arrival.at);
        let earlier = times.iter().nth_back(MAX_REPLUGS);
        assert!(
            earlier.is_none_or(|at| arrival.at - *at >= COOLDOWN * 9 / 10),
            "no endless loop: {times:?}"
        );
    }

    /// What has not yet come to rest, if anything.
    pub(super) fn unsettled(&mut self) -> Option<String> {
        let Ok(Ok(Reply::Routers(routers))) =
            self.ask(Request::Router(RouterRequest::List)).try_recv()
        else {
            panic!("no list")
        };
        let status = self.agent().status();
        let now = self.world().now;
        self.world().sim.advance(now);
        let is_plugged = self
            .routers
            .iter()
            .all(|router| self.world().sim.guest(&router.server_id).unwrap().nics.len() == 3);
        let is_configured =
            is_plugged && routers.iter().all(|router| router.state == record::State::Configured);
        let is_idle =
            self.submitted.is_empty() && status.nodes.as_ref().unwrap().lane.oldest_job.is_none();
        (!is_configured || !is_idle).then(|| format!("{status:#?} {routers:#?}"))
    }

    /// Every accepted job has one outcome, and Ironic began as many as are said to have succeeded.
    pub(super) fn check_outcomes(&mut self) {
        let mut succeeded = BTreeMap::new();
        for (id, verb, node) in self.ledger.accepted.clone() {
            let answer = self
                .ask(Request::Node(NodeRequest::Batch { id, from: 0, pending: true }))
                .try_recv();
            let Ok(Ok(Reply::Batch(batch))) = answer else { panic!("batch {id} is lost") };
            let results: Vec<_> =
                batch.results.iter().filter(|result| result.uuid.as_ref() == Some(&node)).collect();
            assert!(
                matches!(results[..], [result] if !result.outcome.is_pending()),
                "accepted means finished: {batch:#?}"
            );
            if results[0].outcome == Outcome::Succeeded {
                *succeeded.entry((node, target(verb))).or_default() += 1;
            }
        }
        self.ledger.begun.retain(|_, count| *count > 0);
        assert_eq!(succeeded, self.ledger.begun, "the outcomes are not what happened");
    }
}
