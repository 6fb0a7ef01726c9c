//! What a request asks for.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::currency::Versions;
use super::image::InstanceInfo;
use super::{Node, State, Verb, fill_in};
use crate::text::secret::Secret;

/// A verb with the arguments that all nodes of a batch share. It is kept for `batch retry`, and is
/// never shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub verb: Verb,
    /// Deploy, clean or service steps, whichever the verb takes, if they have no arguments.
    pub steps: Option<Secret<Vec<Value>>>,
    pub runbook: Option<String>,
    pub disable_ramdisk: bool,
    pub soft: bool,
    pub power_timeout: Option<u32>,
    /// Act even on a node that an instance or an allocation has claimed.
    pub override_owner: bool,
    // An order's fingerprint is a hash of its JSON. These fields are left out when unset, so that
    // the stored fingerprints of orders that do not use them still match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub procedure: Option<Procedure>,
    /// Rebuild even the nodes that have the image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub again: bool,
    /// Deploy even a node that holds another project's data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allows_unwiped: bool,
}

/// A request that takes each node through several verbs, as one job. Its cleaning or servicing has the
/// order's steps or runbook.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Procedure {
    /// From `enroll`, through inspection and any burn-in, to `available`.
    Onboard,
    Retire {
        undeploys: bool,
        deletes: bool,
    },
    /// To the firmware and the image of a group of `apply`. Either may be left out.
    Update {
        firmware: Versions,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    pub to: Option<State>,
    /// The operator has mended the cause.
    pub is_mended: bool,
}

impl Order {
    pub fn plain(verb: Verb) -> Self {
        Self {
            verb,
            steps: None,
            runbook: None,
            disable_ramdisk: false,
            soft: false,
            power_timeout: None,
            override_owner: false,
            maintenance_reason: None,
            recovery: None,
            procedure: None,
            again: false,
            allows_unwiped: false,
        }
    }

    /// What the operator has asked for, in a word.
    pub fn name(&self) -> String {
        match self.procedure {
            Some(Procedure::Onboard) => "onboard".into(),
            Some(Procedure::Retire { .. }) => "retire".into(),
            _ if self.firmware().is_some() => "update".into(),
            _ => self.verb.to_string(),
        }
    }

    /// What is sent for `verb`, where that is one of several that this order leads to.
    pub fn for_verb(&self, verb: Verb) -> Self {
        match verb {
            Verb::Clean | Verb::Service if self.procedure.is_some() => {
                let steps = self.steps.clone().filter(|_| self.runbook.is_none());
                Self { steps, runbook: self.runbook.clone(), ..Self::plain(verb) }
            }
            _ if verb != self.verb => Self::plain(verb),
            _ if self.procedure.is_some() => Self { runbook: None, ..self.clone() },
            _ => self.clone(),
        }
    }

    /// The firmware that each node has to report in the end.
    pub fn firmware(&self) -> Option<&Versions> {
        match &self.procedure {
            Some(Procedure::Update { firmware }) if !firmware.is_empty() => Some(firmware),
            _ => None,
        }
    }

    /// The image, the steps by name and the runbook, for the history. No step's arguments are among them.
    pub fn describe_arguments(&self, payload: &Payload) -> String {
        let steps = payload.steps.as_ref().or(self.steps.as_ref()).map(|steps| {
            let names: Vec<&str> =
                steps.expose().iter().filter_map(|step| step["step"].as_str()).collect();
            format!(" with steps {}", names.join(", "))
        });
        let image = payload
            .instance_info()
            .and_then(|info| Some(format!(" with image {}", info.source()?)));
        let runbook = self.runbook.as_ref().map(|name| format!(" with runbook {name}"));
        [image, steps, runbook].into_iter().flatten().collect()
    }

    /// Why Ironic would run the steps without one of them, if it would.
    pub fn dropped_step(&self, payload: &Payload) -> Option<String> {
        dropped_step(payload.steps.as_ref().or(self.steps.as_ref())?.expose())
    }

    /// Each argument in use that needs a certain microversion, with that version.
    pub fn features(&self, payload: &Payload) -> impl Iterator<Item = (&'static str, u32)> + use<> {
        let drive = payload.config_drive.as_ref().map(Secret::expose);
        let uses = [
            (self.soft || self.power_timeout.is_some(), "--soft or --power-timeout", 27),
            (drive.is_some() && self.verb == Verb::Rebuild, "a config drive on rebuild", 35),
            (drive.is_some_and(Value::is_object), "a config drive given as JSON", 56),
            (
                drive.is_some_and(|drive| drive.get("vendor_data").is_some()),
                "vendor_data in a config drive",
                59,
            ),
            (
                self.steps.as_ref().or(payload.steps.as_ref()).is_some()
                    && matches!(self.verb, Verb::Deploy | Verb::Rebuild),
                "--deploy-steps",
                69,
            ),
            (
                self.disable_ramdisk,
                "--disable-ramdisk",
                if self.verb == Verb::Clean { 70 } else { 108 },
            ),
            (self.runbook.is_some(), "--runbook", 92),
        ];
        uses.into_iter().filter_map(|(used, name, since)| used.then_some((name, since)))
    }
}

/// Ironic accepts these steps, and then leaves them out of the list that it runs. So "hold, then
/// erase" would erase at once.
pub fn dropped_step(steps: &[Value]) -> Option<String> {
    steps.iter().find_map(|step| {
        let name = step["step"].as_str()?;
        let what = match name {
            "hold" | "wait" | "reboot" | "power_on" | "power_off" => format!("the step {name}"),
            _ if step["execute_on_child_nodes"] == true => "a step for child nodes".into(),
            _ => return None,
        };
        Some(format!(
            "Ironic would drop {what} without a word, and run the other steps; leave it out, and use one command for each part"
        ))
    })
}

/// The secret arguments of a job, kept only until Ironic has them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Payload {
    pub instance_info: Option<Secret<Map<String, Value>>>,
    pub config_drive: Option<Secret<Value>>,
    pub rescue_password: Option<Secret>,
    /// Steps with arguments, which may be passwords.
    pub steps: Option<Secret<Vec<Value>>>,
}

impl Payload {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What one node is sent: its own arguments, and for the rest those that all nodes share. In the
    /// parts of a shared config drive, `{name}` and `{uuid}` are filled in.
    pub fn for_node(self, shared: &Self, node: &Node) -> Self {
        fn fill(value: &Value, node: &Node) -> Value {
            match value {
                Value::String(text) => fill_in(text, node).into(),
                Value::Array(items) => items.iter().map(|item| fill(item, node)).collect(),
                Value::Object(fields) => {
                    fields.iter().map(|(key, value)| (key.clone(), fill(value, node))).collect()
                }
                other => other.clone(),
            }
        }
        let drive = |drive: &Secret<Value>| {
            if drive.expose().is_object() {
                Secret::new(fill(drive.expose(), node))
            } else {
                drive.clone()
            }
        };
        Self {
            instance_info: self.instance_info.or_else(|| shared.instance_info.clone()),
            config_drive: self.config_drive.or_else(|| shared.config_drive.as_ref().map(drive)),
            rescue_password: self.rescue_password.or_else(|| shared.rescue_password.clone()),
            steps: self.steps.or_else(|| shared.steps.clone()),
        }
    }

    pub fn instance_info(&self) -> Option<InstanceInfo> {
        self.instance_info.as_ref().map(|fields| InstanceInfo(fields.expose().clone()))
    }

    /// The flags of the command that give what this holds.
    pub fn flags(&self) -> impl Iterator<Item = &'static str> + use<> {
        let flags = [
            (self.instance_info.is_some(), "--image"),
            (self.config_drive.is_some(), "--config-drive"),
            (self.rescue_password.is_some(), "--rescue-password"),
            (self.steps.is_some(), "--steps"),
        ];
        flags.into_iter().filter_map(|(given, flag)| given.then_some(flag))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(procedure: Option<Procedure>, runbook: Option<&str>) -> Order {
        let steps = Some(Secret::new(vec![serde_json::json!({"step": "erase_devices"})]));
        Order {
            procedure,
            steps,
            runbook: runbook.map(Into::into),
            soft: true,
            ..Order::plain(Verb::Rebuild)
        }
    }

    #[test]
    fn an_order_is_named_after_its_procedure() {
        let update = |firmware| Some(Procedure::Update { firmware });
        let bios: Versions = [("bios".into(), "2".into())].into();
        let retire = Some(Procedure::Retire { undeploys: false, deletes: false });
        let procedures =
            [None, Some(Procedure::Onboard), retire, update([].into()), update(bios.clone())];
        assert_eq!(
            procedures.map(|it| order(it, None).name()),
            ["rebuild", "onboard", "retire", "rebuild", "update"]
        );
        assert_eq!(order(update(bios.clone()), None).firmware(), Some(&bios));
    }

    #[test]
    fn each_verb_of_an_order_takes_only_its_own_arguments() {
        let onboard = || Some(Procedure::Onboard);
        for (order, verb, has_steps_runbook_and_flags) in [
            (order(onboard(), None), Verb::Clean, [true, false, false]),
            (order(onboard(), Some("x")), Verb::Clean, [false, true, false]),
            (order(onboard(), Some("x")), Verb::Rebuild, [true, false, true]),
            (order(None, Some("x")), Verb::Rebuild, [true, true, true]),
            (order(None, Some("x")), Verb::Clean, [false; 3]),
        ] {
            let sent = order.for_verb(verb);
            assert_eq!(
                [sent.steps.is_some(), sent.runbook.is_some(), sent.soft],
                has_steps_runbook_and_flags
            );
        }
    }

    #[test]
    fn good_news_is_true_the_steps_that_ironic_would_drop_are_found() {
        use serde_json::json;
        let is_dropped = |step| {
            let payload = Payload { steps: Some(Secret::new(vec![step])), ..Payload::default() };
            Order::plain(Verb::Clean).dropped_step(&payload).is_some()
        };
        let steps = [
            json!({"step": "hold"}),
            json!({"step": "x", "execute_on_child_nodes": true}),
            json!({"step": "x"}),
        ];
        assert_eq!(steps.map(is_dropped), [true, true, false]);
    }
}
