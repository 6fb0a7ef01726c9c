//! What an operator is told about a machine: what it runs, how it was cleaned, and how it fails.

use std::sync::Arc;

use crate::api::{Failure, MachineRecord, MachineReport};
use crate::engine::Context;
use crate::model::Node;
use crate::model::cleaning::Cleaning;
use crate::model::life::Life;
use crate::nodes::fleet::lives;
use crate::nodes::ironic::Answers;
use crate::nodes::ironic::machine::Survey;
use crate::nodes::view::View;

/// The survey that brings these columns.
pub fn survey<'a>(
    view: View<'_>,
    names: &[String],
    columns: impl IntoIterator<Item = &'a str>,
) -> Survey {
    let nodes =
        names.iter().filter_map(|name| Some(Arc::clone(&view.cache.find(name)?.node))).collect();
    let mut survey = Survey { nodes, ..Survey::default() };
    for column in columns {
        survey.traces |= column == "cleaning";
        survey.firmware |= matches!(column, "bios" | "bmc");
        survey.serial |= column == "serial";
    }
    survey
}

/// What follows from memory and from a survey.
pub fn report(view: View<'_>, node: &Node, answers: &Answers) -> MachineReport {
    let facts = answers.machines.get(&*node.uuid);
    let version = |component: &str| facts?.firmware.get(component).cloned();
    MachineReport {
        cleaning: Some(view.lives.cleaning(node, facts.and_then(|facts| facts.traces))),
        bios: version("bios"),
        bmc: version("bmc"),
        serial: facts.and_then(|facts| facts.serial.clone()),
        ..MachineReport::default()
    }
}

/// Adds what follows from the machine's record. `recorded` is the image that Ironic names.
pub fn with_life(
    report: MachineReport,
    node: &Node,
    recorded: Option<&str>,
    context: &Context,
) -> MachineReport {
    let life = lives::life(&node.uuid, context).unwrap_or_default();
    let (image, evidence) = life.image(node, recorded);
    MachineReport {
        image,
        image_evidence: Some(evidence),
        failures: Some(life.count_failures(context.now)),
        ..report
    }
}

pub fn record(
    view: View<'_>,
    name: &str,
    answers: &Answers,
    context: &Context,
) -> Result<MachineRecord, Failure> {
    let (uuid, life) = match view.cache.find(name) {
        Some(cached) => (
            cached.node.uuid.to_string(),
            lives::life(&cached.node.uuid, context).unwrap_or(Life::begin(&cached.node)),
        ),
        None => lives::find_former(name, context)?.ok_or_else(|| {
            Failure::Failed(format!(
                "{name}: {}, and the agent has no record of one",
                view.cache.access().absence()
            ))
        })?,
    };
    let node = view.cache.find(&uuid).map(|cached| &*cached.node);
    let machine = match node {
        Some(node) => {
            let recorded = view.examiner.details(node).and_then(|details| details.image.as_deref());
            with_life(report(view, node, answers), node, recorded, context)
        }
        None => {
            let claim = life.witness().claim.map_or(Cleaning::Unknown, |(claim, _)| claim);
            let cleaning = Some(if life.was_occupied() { Cleaning::NotWiped } else { claim });
            MachineReport {
                cleaning,
                failures: Some(life.count_failures(context.now)),
                ..MachineReport::default()
            }
        }
    };
    Ok(MachineRecord {
        name: node.map_or(life.name, |node| node.label().into()),
        uuid,
        provision_state: node.map(|node| node.provision_state.clone()),
        retired: node.is_some_and(|node| node.retired),
        machine,
        events: life.events.into(),
    })
}
