//! What an operator asks of a rollout: its limits, and how it learns that a node has booted.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Verb;
use super::ready::{self, Ready};
use super::window::Window;
use crate::text::redact::without_secrets;
use crate::time::format_duration;

/// The rollout flags of a request. If none is set, a batch is still a rollout when it rebuilds or
/// services more than one node that is in service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub canary: Option<usize>,
    pub soak: Option<Duration>,
    pub pause_after_canary: bool,
    pub parallel: Option<usize>,
    /// Fields of a node, each with the most nodes of one value that may be down.
    pub per: Vec<(String, usize)>,
    pub by: Option<String>,
    pub hooks: Option<String>,
    pub ready: Option<Ready>,
    pub ready_text: Option<String>,
    pub ready_timeout: Option<Duration>,
    pub windows: Vec<Window>,
}

/// The options of an accepted rollout, with the defaults filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    #[serde(flatten)]
    pub options: Options,
    /// How long a node in service stays down after its power is on. It is set only where nothing
    /// can see the node boot.
    pub boot_time: Option<Duration>,
    /// Nothing can see the canary boot, so a person has to look at it before the rest starts.
    pub needs_look: bool,
}

/// What decides a rollout's defaults, beside its options.
pub struct Circumstances<'a> {
    pub verb: Verb,
    /// How many of the selected nodes are in service.
    pub in_service: usize,
    pub max_failures: Option<u32>,
    pub has_check_hook: bool,
    /// An undo returns to images that have worked, so nobody has to look at its canary.
    pub is_undo: bool,
    /// The `[nodes]` settings `ready` and `boot_time`.
    pub ready: Option<&'a Ready>,
    pub boot_time: Duration,
}

/// The values of [`Options::fields`], by UUID.
pub type Groups = BTreeMap<String, Vec<Option<String>>>;

/// How one run of a hook ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookRun {
    pub error: Option<String>,
    pub last_lines: Vec<String>,
    /// It has exited with 75, which from a `before` hook means "not now".
    #[serde(skip)]
    pub is_deferred: bool,
}

impl Options {
    /// Whether these make a batch a rollout. `--ready none` only takes a check away.
    pub fn is_set(&self) -> bool {
        let ready = self.ready.clone().filter(|ready| *ready == Ready::PowerOn);
        *self != Self { ready, ..Self::default() }
    }

    /// The fields that put nodes in groups: those of `per`, and then that of `by`.
    pub fn fields(&self) -> Vec<String> {
        self.per.iter().map(|(field, _)| field).chain(&self.by).cloned().collect()
    }

    pub fn ready_url(&self) -> Option<&str> {
        match &self.ready {
            Some(Ready::Url(url)) => Some(url),
            Some(Ready::PowerOn) | None => None,
        }
    }

    /// The fields that are filled into `--ready` and `--ready-text`.
    pub fn ready_fields(&self) -> Vec<String> {
        let templates = self.ready_url().into_iter().chain(self.ready_text.as_deref());
        templates.flat_map(ready::fields).collect()
    }

    /// Takes each option that is not set from an `earlier` batch.
    pub fn or(self, earlier: Self) -> Self {
        let keeps_text = self.ready.is_none();
        Self {
            canary: self.canary.or(earlier.canary),
            soak: self.soak.or(earlier.soak),
            pause_after_canary: self.pause_after_canary || earlier.pause_after_canary,
            parallel: self.parallel.or(earlier.parallel),
            per: if self.per.is_empty() { earlier.per } else { self.per },
            by: self.by.or(earlier.by),
            hooks: self.hooks.or(earlier.hooks),
            ready: self.ready.or(earlier.ready),
            ready_text: self.ready_text.or(earlier.ready_text.filter(|_| keeps_text)),
            ready_timeout: self.ready_timeout.or(earlier.ready_timeout),
            windows: if self.windows.is_empty() { earlier.windows } else { self.windows },
        }
    }

    /// Fills in the defaults. `None` if the batch is no rollout.
    pub fn resolve(mut self, given: &Circumstances<'_>) -> Result<Option<Limits>, &'static str> {
        let Circumstances { verb, in_service, max_failures, .. } = *given;
        let is_careful = matches!(verb, Verb::Rebuild | Verb::Service) && in_service > 1;
        if !is_careful && !self.is_set() {
            return Ok(None);
        }
        if verb.boots() {
            self.ready = self.ready.or(given.ready.cloned());
        }
        if self.ready_text.is_some() && !self.ready_url().is_some_and(ready::is_http) {
            return Err("--ready-text needs an HTTP address; give one with --ready");
        }
        if self.ready_timeout.is_some() && self.ready_url().is_none() {
            return Err("--ready-timeout needs an address; give one with --ready");
        }
        let is_blind = verb.boots() && self.ready.is_none() && !given.has_check_hook;
        let needs_look = is_blind && is_careful && !given.is_undo;
        if needs_look {
            self.canary = self.canary.max(Some(1));
        }
        // `--max-failures` already starts with few nodes, so it gets no default canary.
        if self.soak.is_some() || self.pause_after_canary || is_careful && max_failures.is_none() {
            self.canary.get_or_insert(1);
        }
        if is_careful {
            let widths =
                [in_service / 4, 1, self.canary.unwrap_or(0), max_failures.unwrap_or(0) as usize];
            self.parallel = self.parallel.or(widths.into_iter().max());
        }
        let boot_time = is_blind.then_some(given.boot_time);
        Ok(Some(Limits { options: self, boot_time, needs_look }))
    }
}

impl Limits {
    pub fn canary(&self) -> usize {
        self.options.canary.unwrap_or(0)
    }

    /// The limits in words.
    pub fn describe(&self, max_failures: Option<u32>) -> String {
        let Options { canary, soak, pause_after_canary, parallel, per, by, hooks, windows, .. } =
            &self.options;
        let mut parts = Vec::new();
        if let Some(canary @ 1..) = canary {
            let soak = soak.map(|soak| format!(", soaked for {}", format_duration(soak)));
            let pause = if *pause_after_canary { ", then a pause" } else { "" };
            parts.push(format!("{canary} first as a canary{}{pause}", soak.unwrap_or_default()));
        }
        parts.extend(parallel.map(|most| format!("at most {most} down at once")));
        parts.extend(
            per.iter().map(|(field, most)| format!("at most {most} down for each {field}")),
        );
        parts.extend(by.iter().map(|field| format!("one {field} after another")));
        parts.extend(hooks.iter().map(|name| format!("hooks {name}")));
        if !windows.is_empty() {
            parts.push(format!(
                "only within {}",
                Vec::from_iter(windows.iter().map(ToString::to_string)).join(" or ")
            ));
        }
        parts.push(match max_failures {
            Some(most @ 2..) => format!("a pause after {most} failures"),
            _ => "a pause at the first failure".into(),
        });
        parts.join("; ")
    }

    /// How the rollout learns that a node has booted, in words. `None` if its verb boots nothing.
    pub fn describe_boot(&self, verb: Verb, has_check_hook: bool) -> Option<String> {
        let text = self.options.ready_text.as_ref().map(|text| format!(" with \"{text}\""));
        let answers = (self.options.ready_url())
            .map(|url| format!("{} answers{}", without_secrets(url), text.unwrap_or_default()));
        let check = has_check_hook.then(|| "the check hook passes".to_owned());
        let proofs: Vec<String> = answers.into_iter().chain(check).collect();
        Some(match self.boot_time.map(format_duration) {
            _ if !proofs.is_empty() => format!("seen once {}", proofs.join(", and ")),
            Some(time) if self.needs_look => format!(
                "not seen, so the rollout pauses after the canary for a person to look, and each node stays down for {time}; --ready URL lets the agent look"
            ),
            Some(time) => format!(
                "not seen, so each node in service stays down for {time}; --ready URL lets the agent look"
            ),
            None if verb.boots() => "not seen; a node counts as up once its power is on".into(),
            None => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOT_TIME: Duration = Duration::from_mins(5);

    fn given(verb: Verb, in_service: usize) -> Circumstances<'static> {
        Circumstances {
            verb,
            in_service,
            max_failures: None,
            has_check_hook: true,
            is_undo: false,
            ready: None,
            boot_time: BOOT_TIME,
        }
    }

    #[test]
    fn no_harm_unasked_several_nodes_in_service_get_a_canary_and_a_quarter() {
        let none = Options::default;
        for (options, verb, nodes, max_failures, expected) in [
            (none(), Verb::Rebuild, 2, None, Some((Some(1), Some(1)))),
            (none(), Verb::Service, 11, None, Some((Some(1), Some(2)))),
            (none(), Verb::Rebuild, 8, Some(3), Some((None, Some(3)))),
            (
                Options { canary: Some(3), ..none() },
                Verb::Rebuild,
                8,
                None,
                Some((Some(3), Some(3))),
            ),
            (
                Options { parallel: Some(1), ..none() },
                Verb::Rebuild,
                8,
                Some(3),
                Some((None, Some(1))),
            ),
            (
                Options { soak: Some(BOOT_TIME), ..none() },
                Verb::Reboot,
                8,
                None,
                Some((Some(1), None)),
            ),
            (
                Options { pause_after_canary: true, ..none() },
                Verb::Reboot,
                8,
                None,
                Some((Some(1), None)),
            ),
            (none(), Verb::Rebuild, 1, None, None),
            (none(), Verb::Deploy, 9, Some(1), None),
            (Options { ready: Some(Ready::PowerOn), ..none() }, Verb::Reboot, 9, None, None),
        ] {
            let limits = options.resolve(&Circumstances { max_failures, ..given(verb, nodes) });
            let found = limits.unwrap().map(|it| (it.options.canary, it.options.parallel));
            assert_eq!(found, expected, "{verb} of {nodes}");
        }
    }

    #[test]
    fn good_news_is_true_a_rollout_that_cannot_see_a_boot_waits_for_it_and_for_a_person() {
        let url = Ready::Url("http://{name}/".into());
        let blind = |verb| Circumstances { has_check_hook: false, ..given(verb, 8) };
        let asked = |ready| Options { canary: Some(0), ready, ..Options::default() };
        for (ready, given, expected) in [
            (None, blind(Verb::Rebuild), (Some(BOOT_TIME), true, 1)),
            (None, blind(Verb::Reboot), (Some(BOOT_TIME), false, 0)),
            (None, blind(Verb::Undeploy), (None, false, 0)),
            (
                None,
                Circumstances { is_undo: true, ..blind(Verb::Rebuild) },
                (Some(BOOT_TIME), false, 0),
            ),
            (None, Circumstances { ready: Some(&url), ..blind(Verb::Rebuild) }, (None, false, 0)),
            (None, given(Verb::Rebuild, 8), (None, false, 0)),
            (Some(Ready::PowerOn), blind(Verb::Rebuild), (None, false, 0)),
        ] {
            let limits = asked(ready).resolve(&given).unwrap().unwrap();
            assert_eq!((limits.boot_time, limits.needs_look, limits.canary()), expected);
        }
        let text = Options { ready_text: Some("v2".into()), ..Options::default() };
        assert!(text.resolve(&blind(Verb::Rebuild)).unwrap_err().contains("--ready"));
        let timeout = Options { ready_timeout: Some(BOOT_TIME), ..Options::default() };
        assert!(timeout.resolve(&blind(Verb::Rebuild)).unwrap_err().contains("--ready"));
    }

    #[test]
    fn limits_are_described_in_words_and_a_later_batch_inherits_them() {
        let all = Options {
            canary: Some(2),
            soak: Some(Duration::from_mins(5)),
            pause_after_canary: true,
            parallel: Some(4),
            per: vec![("rack".into(), 1)],
            by: Some("row".into()),
            hooks: Some("slurm".into()),
            ready: Some(Ready::Url("http://{extra.ip}/?token=1".into())),
            ready_text: Some("v2".into()),
            ready_timeout: Some(BOOT_TIME),
            windows: Vec::new(),
        };
        assert_eq!([all.fields(), all.ready_fields()].concat(), ["rack", "row", "extra.ip"]);
        let limits = Limits { options: all.clone(), ..Limits::default() };
        assert_eq!(
            limits.describe(Some(3)),
            "2 first as a canary, soaked for 5m, then a pause; at most 4 down at once; at most 1 down \
             for each rack; one row after another; hooks slurm; a pause after 3 failures"
        );
        assert_eq!(
            limits.describe_boot(Verb::Rebuild, true).unwrap(),
            "seen once http://{extra.ip}/ answers with \"v2\", and the check hook passes"
        );
        assert_eq!(Limits::default().describe(Some(1)), "a pause at the first failure");
        assert_eq!(Limits::default().describe_boot(Verb::Clean, false), None);
        let later = Options { parallel: Some(9), ..Options::default() }.or(all.clone());
        assert_eq!(later, Options { parallel: Some(9), ..all.clone() });
        let other = Options { ready: Some(Ready::PowerOn), ..Options::default() }.or(all);
        assert_eq!(other.ready_text, None);
    }

    #[test]
    fn good_news_is_true_the_plan_says_what_happens_where_no_boot_is_seen() {
        let words = |needs_look, boot_time, verb| {
            Limits { needs_look, boot_time, ..Limits::default() }
                .describe_boot(verb, false)
                .unwrap_or_default()
        };
        let minute = Some(Duration::from_mins(1));
        assert!(words(true, minute, Verb::Rebuild).contains("pauses after the canary"));
        assert!(words(false, minute, Verb::Reboot).starts_with("not seen, so each node"));
        assert!(words(false, None, Verb::Reboot).ends_with("once its power is on"));
    }
}
