//! Holds what the agent says of a machine's disks against what is on them.

use crossbeam_channel::Receiver;

use super::truth;
use crate::agent::simulation::host::Host;
use crate::api::{Answer, NodeReport, NodeRequest, Reply, Request};
use crate::model::cleaning::Cleaning;
use crate::time::Time;

/// Each `node show` that has not been answered, and when it was asked.
#[derive(Default)]
pub struct Claims(Vec<(Receiver<Answer>, Time)>);

impl Claims {
    pub fn ask(&mut self, host: &mut Host, name: String) {
        self.0.push((host.ask(Request::Node(NodeRequest::Show { name })), host.now()));
    }

    pub fn check(&mut self, host: &Host) {
        self.0.retain(|(answer, asked)| match answer.try_recv() {
            Ok(Ok(Reply::Nodes(reports))) => {
                reports.iter().for_each(|report| judge(host, report, *asked));
                false
            }
            Ok(_) => false,
            Err(error) => error.is_empty(),
        });
    }
}

fn judge(host: &Host, NodeReport { node, machine, read_at, .. }: &NodeReport, asked: Time) {
    // An answer that comes from memory says when it was read, and is judged as of then.
    let as_of =
        Time::default() + (asked - Time::default()).saturating_sub(host.credited() - *read_at);
    truth(host, &node.uuid, |real| {
        if real.moved >= Some(as_of) {
            return;
        }
        log::debug!("claim {:?}, has data: {}", machine.cleaning, real.has_data);
        assert!(
            machine.cleaning != Some(Cleaning::FullErase) || !real.has_data,
            "good news is true: {} holds a tenant's data, and is called erased",
            node.uuid
        );
        // A cleaning that has failed is rightly taken for "not wiped", whatever came before it.
        let has_failed = real.history.iter().any(|entry| entry.state.contains("clean"));
        let is_wiped = real.state == "available" && !real.has_data && !has_failed;
        assert!(
            machine.cleaning != Some(Cleaning::NotWiped) || !is_wiped,
            "{} is wiped, and is called not wiped",
            node.uuid
        );
    });
}
