//! One cloud's settings as flat text, each remembering where it was written.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use super::{Env, Error, Service};
use crate::text;

/// The keys that say who logs in, and to what.
pub const AUTH_KEYS: [&str; 23] = [
    "auth_type",
    "auth_url",
    "endpoint",
    "username",
    "user_id",
    "password",
    "token",
    "user_domain_id",
    "user_domain_name",
    "project_id",
    "project_name",
    "project_domain_id",
    "project_domain_name",
    "domain_id",
    "domain_name",
    "default_domain",
    "default_domain_id",
    "default_domain_name",
    "system_scope",
    "trust_id",
    "application_credential_id",
    "application_credential_name",
    "application_credential_secret",
];

const OTHER_KEYS: [&str; 10] = [
    "auth",
    "profile",
    "regions",
    "region_name",
    "valid_interfaces",
    "verify",
    "insecure",
    "cacert",
    "cert",
    "key",
];

/// The keys that may follow a service's type.
const SERVICE_KEYS: [&str; 7] = [
    "interface",
    "endpoint_type",
    "endpoint",
    "endpoint_override",
    "region_name",
    "service_type",
    "service_name",
];

/// Old names, each with the current one.
pub const OLD_KEYS: [(&str, &str); 5] = [
    ("auth_token", "token"),
    ("auth_plugin", "auth_type"),
    ("tenant_id", "project_id"),
    ("tenant_name", "project_name"),
    ("user_name", "username"),
];

/// Has no `Debug`, since some values are secrets.
pub struct Settings {
    source: String,
    /// By key: the value, and the place that it came from.
    values: BTreeMap<String, (String, String)>,
    /// Keys that look like typos: the key that was meant, and a sentence that says so.
    typos: Vec<(String, String)>,
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Settings {
    pub fn new(source: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            values: BTreeMap::new(),
            typos: Vec::new(),
            files: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// The `OS_*` variables, if they describe a cloud. A stray `OS_INTERFACE` does not.
    pub fn from_env(env: &Env) -> Option<Self> {
        let mut settings = Self::new("the OS_* variables");
        // Old names go first, so that current ones override them.
        let (old, current): (Vec<_>, Vec<_>) = env
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .filter_map(|(name, value)| {
                Some((name.strip_prefix("OS_")?.to_lowercase(), value, name))
            })
            .partition(|(key, ..)| current_name(key) != *key);
        for (key, value, name) in old.into_iter().chain(current) {
            settings.set(&key, value, name);
        }
        let describes_a_cloud = |key: &String| {
            ["auth_type", "auth_url", "username"].contains(&key.as_str())
                || key.trim_end_matches("_override").ends_with("endpoint")
        };
        settings.values.keys().any(describes_a_cloud).then_some(settings)
    }

    /// Sets `key`, over any earlier value. A key that is not ours is ignored, since other tools
    /// share these files, unless it is nearly one of ours.
    pub fn set(&mut self, key: &str, value: &str, place: impl Display) {
        let key = normal(key);
        let key = &*current_name(&key);
        let prefixes = Service::ALL.map(|service| format!("{}_", service.kind()));
        let prefixed: Vec<_> = prefixes
            .iter()
            .flat_map(|prefix| SERVICE_KEYS.map(|key| format!("{prefix}{key}")))
            .collect();
        let known = AUTH_KEYS.into_iter().chain(OTHER_KEYS).chain(SERVICE_KEYS);
        let known = known.chain(prefixed.iter().map(String::as_str));
        match text::suggest(key, known) {
            Some(meant) if meant == key => {
                self.values.insert(key.into(), (value.into(), place.to_string()));
            }
            Some(meant) if is_word(key) => self.typo(key, meant, place),
            _ => {}
        }
    }

    /// Fills in `{region_name}` in the addresses.
    pub fn fill_in_region(&mut self) {
        let Some(region) = self.get("region_name").map(String::from) else { return };
        for (key, (value, _)) in &mut self.values {
            if key == "auth_url" || key.contains("endpoint") {
                *value = value.replace("{region_name}", &region);
            }
        }
    }

    pub fn typo(&mut self, key: &str, meant: &str, place: impl Display) {
        let Error(warning) = Error::new(place, format!("{key} is ignored; did you mean {meant}?"));
        self.typos.push((meant.into(), warning.clone()));
        self.warnings.push(warning);
    }

    /// The value of `key`, even if it is empty.
    pub fn written(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|(value, _)| value.as_str())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.written(key).filter(|value| !value.is_empty())
    }

    /// Parses the first of `keys` that has a value.
    pub fn first<T>(
        &self,
        keys: &[&str],
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let found = keys.iter().find_map(|&key| Some((key, self.get(key)?)));
        found.map(|(key, value)| parse(value).map_err(|why| self.wrong(key, why))).transpose()
    }

    /// Refuses a value that ends in a carriage return, left by a file with CRLF line ends.
    pub fn check_line_ends(&self) -> Result<(), Error> {
        match self.values.iter().find(|(_, (value, _))| value.ends_with('\r')) {
            Some((key, _)) => Err(self.wrong(key, CARRIAGE_RETURN)),
            None => Ok(()),
        }
    }

    /// Names the first character in a login that was probably not meant. A password may truly have it.
    pub fn stray_character(&self) -> Option<String> {
        self.values.iter().find_map(|(key, (value, _))| {
            let is_sent =
                AUTH_KEYS.contains(&key.as_str()) && key != "auth_url" && key != "endpoint";
            let stray = if is_sent { stray_character(value)? } else { return None };
            Some(self.wrong(key, format!("it has {stray}; remove that unless it is meant")).0)
        })
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error::new(&self.source, problem)
    }

    pub fn wrong(&self, key: &str, problem: impl Display) -> Error {
        let place = self.values.get(key).map_or(&self.source, |(_, place)| place);
        Error::new(place, format!("{key}: {problem}"))
    }

    /// Says that `key` is missing and, if a typo may be the cause, where that is.
    pub fn missing(&self, key: &str, advice: &str) -> Error {
        let typo = self.typos.iter().find(|(meant, _)| meant == key).or(self.typos.first());
        let typo = typo.map(|(_, warning)| format!(" ({warning})")).unwrap_or_default();
        self.error(format!("{key} is missing; {advice}{typo}"))
    }
}

pub const CARRIAGE_RETURN: &str = "it ends in a carriage return; the file that sets it has Windows' \
    line ends (CRLF), so convert it with dos2unix";

fn stray_character(value: &str) -> Option<&'static str> {
    let is_invisible = |c: char| {
        c.is_control()
            || matches!(c, '\u{a0}' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
    };
    if value.contains(['\n', '\r']) {
        Some("a line end (newline) in it")
    } else if value.contains(is_invisible) {
        Some("an invisible character in it, such as a tab or a no-break space")
    } else if value.trim() != value {
        Some("a space at its start or end")
    } else if value.starts_with(['"', '\'', '“', '‘', '„'])
        && value.ends_with(['"', '\'', '”', '’', '“'])
    {
        Some("quotes that are part of the value")
    } else {
        None
    }
}

/// The name that `key` has today. `bare-metal` is the other name of Ironic's service type.
pub fn current_name(key: &str) -> String {
    if let Some(rest) = key.strip_prefix("bare_metal_") {
        return format!("baremetal_{rest}");
    }
    OLD_KEYS.iter().find(|(old, _)| *old == key).map_or(key, |(_, new)| new).into()
}

pub fn normal(key: &str) -> String {
    key.to_lowercase().replace('-', "_")
}

/// Whether `text` is safe to quote. A missing space or quote can join a password to its neighbour.
pub fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}
