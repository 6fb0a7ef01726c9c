//! The verbs that take one node through a [`Procedure`], from the state that it is in. So a procedure
//! that is asked for again does only what is left.

use serde::{Deserialize, Serialize};

use super::admission;
use super::case::Case;
use super::job::Prepare;
use crate::model::cleaning::Cleaning;
use crate::model::currency::Currency;
use crate::model::order::{Order, Procedure};
use crate::model::outcome::{Outcome, Verdict};
use crate::model::{State, Verb};

/// One verb of several, with the call that has to come before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Leg {
    pub prepare: Option<Prepare>,
    pub verb: Verb,
}

/// What is known of the node beyond its case.
pub struct Known {
    pub cleaning: Cleaning,
    /// Each is `None` where it is not asked for, or does not apply to this node.
    pub image: Option<Currency>,
    pub firmware: Option<Currency>,
    /// An earlier attempt took the node off offer.
    pub was_available: bool,
}

impl Known {
    /// Whether the node as a whole is up to date. If its firmware is newer than asked for, or
    /// cannot be compared, the node is left alone even if its image is behind.
    pub fn currency(&self) -> Option<Currency> {
        match &self.firmware {
            Some(Currency::Ahead(_) | Currency::Unknown(_)) => self.firmware.clone(),
            _ => self.firmware.clone().max(self.image.clone()),
        }
    }
}

/// How a request ends for a node that is not behind.
pub fn unless_behind(currency: &Currency) -> Result<(), Verdict> {
    match currency {
        Currency::Behind(_) => Ok(()),
        Currency::Current(why) => Err(Outcome::Already.because(why)),
        Currency::Ahead(why) => {
            Err(Outcome::Skipped.because(format!("{why}, so it is left alone")))
        }
        Currency::Unknown(why) => {
            Err(Outcome::Skipped.because(format!("not known, so it is left alone: {why}")))
        }
    }
}

/// There is at least one leg.
pub fn plan(
    procedure: &Procedure,
    order: &Order,
    case: Case<'_>,
    known: &Known,
) -> Result<Vec<Leg>, Verdict> {
    let node = case.node;
    let refuse = |why: String| Outcome::Refused.because(why);
    let verbs = match procedure {
        Procedure::Onboard => onboard(order, case),
        Procedure::Retire { undeploys, deletes } => retire(*undeploys, *deletes, case, known),
        Procedure::Update { .. } => update(case, known),
    }?;
    let leg = |verb| {
        let prepare = match (procedure, verb) {
            // Ironic does not retire an available node, and does not offer a retired one again.
            (Procedure::Retire { .. }, Verb::Undeploy | Verb::Clean) if !node.retired => {
                Some(Prepare::MarkRetired)
            }
            (_, Verb::Rebuild) => Some(Prepare::InstanceInfo),
            _ => None,
        };
        Leg { prepare, verb }
    };
    let mut legs: Vec<Leg> = verbs.into_iter().map(leg).collect();
    let Some(first) = legs.first_mut() else {
        return Err(Outcome::Already.because(node.provision_state.as_str()));
    };
    let has_ironics_maintenance =
        node.maintenance && !case.is_in_persons_maintenance() && node.provision_state.is_failed();
    if has_ironics_maintenance && first.prepare.is_none() && !node.protected {
        first.prepare = Some(Prepare::EndMaintenance);
    } else if let Some(why) = admission::off_limits(first.verb, node, false) {
        return Err(refuse(why));
    }
    if let Some(owner) = node.claim().filter(|_| !order.override_owner) {
        return Err(refuse(format!(
            "it belongs to {owner}; go through its owner, or add --override-owner"
        )));
    }
    let release = case.settings.release();
    if legs.iter().any(|leg| matches!(leg.verb, Verb::Clean | Verb::Service))
        && order.runbook.is_some()
    {
        release.offers("a runbook", 92).map_err(refuse)?;
    }
    Ok(legs)
}

fn cannot(what: &str, state: &State) -> Verdict {
    Outcome::Refused
        .because(format!("it is {state}, so it cannot be {what} now; see `pointsman explain`"))
}

fn onboard(order: &Order, case: Case<'_>) -> Result<Vec<Verb>, Verdict> {
    let state = &case.node.provision_state;
    let first: &[Verb] = match state {
        _ if *state == State::Available || state.is_occupied() => return Ok(Vec::new()),
        _ if case.node.retired => return Err(Outcome::Refused.because("it is retired")),
        State::Enroll => &[Verb::Manage, Verb::Inspect],
        State::Manageable | State::InspectFailed => &[Verb::Inspect],
        State::CleanFailed => &[Verb::Manage],
        _ => return Err(cannot("made available", state)),
    };
    let burn_in = order.runbook.as_ref().map(|_| Verb::Clean);
    Ok(first.iter().copied().chain(burn_in).chain([Verb::Provide]).collect())
}

fn retire(
    undeploys: bool,
    deletes: bool,
    case: Case<'_>,
    known: &Known,
) -> Result<Vec<Verb>, Verdict> {
    let (node, state) = (case.node, &case.node.provision_state);
    let mut verbs = match state {
        _ if state.is_busy() || state.is_held() => return Err(cannot("retired", state)),
        _ if (state.is_occupied() || *state == State::AdoptFailed) && !undeploys => {
            return Err(Outcome::Refused.because(format!(
                "it is {state}, and holds a system; add --undeploy to end that"
            )));
        }
        _ if state.is_occupied() => vec![Verb::Undeploy, Verb::Manage, Verb::Clean],
        State::Manageable if node.retired && known.cleaning == Cleaning::FullErase => Vec::new(),
        State::Manageable => vec![Verb::Clean],
        _ if state.verbs().contains(&Verb::Manage) => vec![Verb::Manage, Verb::Clean],
        _ => return Err(cannot("retired", state)),
    };
    verbs
        .extend((!verbs.is_empty() || !Verb::PowerOff.has_reached(node)).then_some(Verb::PowerOff));
    verbs.extend(deletes.then_some(Verb::Delete));
    Ok(verbs)
}

fn update(case: Case<'_>, known: &Known) -> Result<Vec<Verb>, Verdict> {
    use Verb::{Clean, Manage, Provide, Rebuild, Service};
    let state = &case.node.provision_state;
    let currency = known.currency().ok_or_else(|| {
        Outcome::Skipped.because(format!("it is {state}, and `apply` deploys no node"))
    })?;
    unless_behind(&currency)?;
    let is_behind = |it: &Option<Currency>| matches!(it, Some(Currency::Behind(_)));
    let (service, rebuild) =
        (is_behind(&known.firmware).then_some(Service), is_behind(&known.image).then_some(Rebuild));
    Ok(match state {
        State::Active => service.into_iter().chain(rebuild).collect(),
        State::ServiceFailed if known.firmware.is_some() => {
            [Service].into_iter().chain(rebuild).collect()
        }
        State::DeployFailed if rebuild.is_some() => rebuild.into_iter().chain(service).collect(),
        State::Available => vec![Manage, Clean, Provide],
        State::Manageable => {
            [Clean].into_iter().chain(known.was_available.then_some(Provide)).collect()
        }
        State::CleanFailed => {
            [Manage, Clean].into_iter().chain(known.was_available.then_some(Provide)).collect()
        }
        _ => return Err(cannot("updated", state)),
    })
}

/// The plan in words.
pub fn describe(legs: &[Leg], order: &Order) -> String {
    let words = |Leg { verb, .. }: &Leg| match (verb, &order.runbook) {
        (Verb::Clean | Verb::Service, Some(runbook)) => format!("{verb} with {runbook}"),
        (Verb::Clean, None) => "mark it retired, and erase its disks".into(),
        _ => verb.to_string(),
    };
    Vec::from_iter(legs.iter().map(words)).join(", then ")
}
