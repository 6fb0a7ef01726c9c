//! `clouds.yaml`, `secure.yaml` and `clouds-public.yaml`: finding them, choosing a cloud and
//! merging its settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::settings::{AUTH_KEYS, Settings, normal};
use super::yaml::{self, Node, Value};
use super::{Cloud, Env, Error, flag, line_of, read, variable};
use crate::text;

struct File {
    path: PathBuf,
    root: Node,
}

/// A map of settings, and the file that it is in.
type Layer<'a> = (&'a Path, &'a Node);

pub fn load(name: Option<&str>, clouds_file: Option<&Path>, env: &Env) -> Result<Cloud, Error> {
    let named = |name| variable(env, name).map(Path::new);
    let mut directories = directories(env);
    let clouds_file = clouds_file.or(named("OS_CLIENT_CONFIG_FILE"));
    let Some(clouds) = File::find(clouds_file, "clouds", &directories)? else {
        let searched: Vec<_> = directories.iter().map(|folder| folder.to_string_lossy()).collect();
        let advice = if name.is_some() {
            ""
        } else {
            ", or export OS_AUTH_URL and the other OS_* variables"
        };
        let problem = format!("not found in {}; set clouds_file{advice}", searched.join(", "));
        return Err(Error::new("clouds.yaml", problem));
    };
    directories.splice(..0, clouds.path.parent().map(Path::to_owned));
    let secure = File::find(named("OS_CLIENT_SECURE_FILE"), "secure", &directories)?;
    combine(name, &clouds, secure.as_ref(), &directories, env)
}

/// As if `text` had been read from `path`, and there were no other file.
#[cfg(any(test, fuzzing))]
pub fn parse(name: &str, path: &Path, text: &str) -> Result<Cloud, Error> {
    let clouds = File { root: yaml::parse(text, path)?, path: path.into() };
    combine(Some(name), &clouds, None, &[], &Env::new())
}

fn combine(
    name: Option<&str>,
    clouds: &File,
    secure: Option<&File>,
    directories: &[PathBuf],
    env: &Env,
) -> Result<Cloud, Error> {
    let name = clouds.choose(name, secure)?;
    let files = [Some(clouds), secure].into_iter().flatten();
    let mut layers: Vec<_> = files.filter_map(|file| file.entry("clouds", name)).collect();
    let public;
    if let Some((path, profile)) = last(&layers, "profile") {
        public = File::find(None, "clouds-public", directories)?;
        let defaults =
            public.as_ref().and_then(|file| file.entry("public_clouds", profile.text()?));
        let why = "this profile is not in a clouds-public.yaml, and none is built in or fetched; \
            write its settings here instead";
        layers.insert(0, defaults.ok_or_else(|| Error::new(line_of(path, profile.line), why))?);
    }

    let mut settings = Settings::new(format!("{}, cloud {name}", clouds.path.display()));
    for &layer in &layers {
        settings.files.push(layer.0.into());
        apply(&mut settings, layer)?;
    }
    choose_region(&mut settings, last(&layers, "regions"), env)?;
    if let (Some(url), Some(region)) = (settings.get("auth_url"), settings.get("region_name"))
        && url.contains("{region_name}")
    {
        settings.set("auth_url", &url.replace("{region_name}", region), clouds.path.display());
    }
    Cloud::from_settings(&settings, name, env)
}

/// The standard search path, without the working directory, which is arbitrary for a service.
fn directories(env: &Env) -> Vec<PathBuf> {
    let xdg = variable(env, "XDG_CONFIG_HOME").map(PathBuf::from);
    let home = variable(env, "HOME").map(|home| Path::new(home).join(".config"));
    let bases = xdg.into_iter().chain(home).chain(["/etc/xdg".into(), "/etc".into()]);
    bases.map(|base| base.join("openstack")).collect()
}

impl File {
    /// Loads `named`, or else the first file called `stem`. A broken file is an error, since
    /// going on to the next could select another cloud.
    fn find(
        named: Option<&Path>,
        stem: &str,
        directories: &[PathBuf],
    ) -> Result<Option<Self>, Error> {
        let spellings = |folder: &PathBuf| {
            ["yaml", "yml", "json"].map(|ext| folder.join(stem).with_extension(ext))
        };
        let search = || directories.iter().flat_map(spellings).find(|path| path.exists());
        let Some(path) = named.map(Path::to_owned).or_else(search) else { return Ok(None) };
        Ok(Some(Self { root: yaml::parse(&read(&path)?, &path)?, path }))
    }

    fn under(&self, heading: &str) -> impl Iterator<Item = (&str, &Node)> {
        self.root.get(heading).into_iter().flat_map(Node::entries)
    }

    fn entry(&self, heading: &str, name: &str) -> Option<Layer<'_>> {
        self.under(heading).find(|&(key, _)| key == name).map(|(_, node)| (&*self.path, node))
    }

    fn choose<'a>(
        &'a self,
        name: Option<&'a str>,
        secure: Option<&'a Self>,
    ) -> Result<&'a str, Error> {
        let names: BTreeSet<_> = self.under("clouds").map(|(name, _)| name).collect();
        let exists = |name| {
            names.contains(name) || secure.is_some_and(|file| file.entry("clouds", name).is_some())
        };
        let list = Vec::from_iter(names.iter().copied());
        let problem = match (name, &list[..]) {
            (Some(name), _) if exists(name) => return Ok(name),
            (None, [only]) => return Ok(only),
            (_, []) => {
                "there are no clouds here; they go under a top-level key called clouds".into()
            }
            (None, _) => {
                format!("choose one of {} with the cloud setting or OS_CLOUD", list.join(", "))
            }
            (Some(name), _) => match text::suggest(name, names.iter().copied()) {
                Some(meant) => format!("there is no cloud {name}; did you mean {meant}?"),
                None => format!("there is no cloud {name}; there are {}", list.join(", ")),
            },
        };
        Err(Error::new(self.path.display(), problem))
    }
}

fn last<'a>(layers: &[Layer<'a>], key: &str) -> Option<Layer<'a>> {
    layers.iter().rev().find_map(|&(path, node)| Some((path, node.get(key)?)))
}

/// Overrides the settings with `map`. A key inside `auth` wins over the same key beside it.
fn apply(settings: &mut Settings, (path, map): Layer<'_>) -> Result<(), Error> {
    for (key, node) in map.entries().chain(map.get("auth").into_iter().flat_map(Node::entries)) {
        let (key, place) = (normal(key), line_of(path, node.line));
        if AUTH_KEYS.contains(&key.as_str()) {
            let Value::Text { text, quoted } = &node.value else {
                return Err(Error::new(place, format!("{key} must be text; put quotes round it")));
            };
            if !quoted && misread_elsewhere(text) {
                let advice = format!(
                    "{key} is used as written, but other tools may take it for a \
                    number or a boolean; put quotes round it"
                );
                settings.warnings.push(Error::new(&place, advice).0);
            }
        }
        let items: Vec<_> = node.items().iter().filter_map(Node::text).collect();
        settings.set(&key, &items.join(","), place);
    }
    Ok(())
}

/// Whether YAML 1.1, which the Python tools follow, is likely to alter this unquoted text.
fn misread_elsewhere(text: &str) -> bool {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    let numeric = text.bytes().all(|byte| byte.is_ascii_digit() || b"_.".contains(&byte));
    let based = text.starts_with("0x") || (digits && text.starts_with('0'));
    text.len() > 1 && (based || (numeric && !digits) || flag(text).is_ok())
}

/// Chooses the region (`region_name`, `OS_REGION_NAME`, the first listed) and applies its values.
fn choose_region(
    settings: &mut Settings,
    regions: Option<Layer<'_>>,
    env: &Env,
) -> Result<(), Error> {
    fn name(region: &Node) -> Option<&str> {
        region.get("name").unwrap_or(region).text().filter(|name| !name.is_empty())
    }
    if let (None, Some(region)) = (settings.get("region_name"), variable(env, "OS_REGION_NAME")) {
        settings.set("region_name", region, "OS_REGION_NAME");
    }
    let Some((path, regions)) = regions else { return Ok(()) };
    let names: Vec<_> = regions.items().iter().filter_map(name).collect();
    let Some(&first) = names.first() else { return Ok(()) };
    let wanted = settings.get("region_name").unwrap_or(first).to_owned();
    let Some(region) = regions.items().iter().find(|region| name(region) == Some(&wanted)) else {
        let problem = format!("the regions that {} lists are {}", path.display(), names.join(", "));
        return Err(settings.wrong("region_name", problem));
    };
    settings.set("region_name", &wanted, line_of(path, region.line));
    region.get("values").map_or(Ok(()), |values| apply(settings, (path, values)))
}
