//! `clouds.yaml`, `secure.yaml` and `clouds-public.yaml`: finding them, choosing a cloud and
//! merging its settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::settings::{AUTH_KEYS, Settings, current_name, normal};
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
    let own_regions = last(&layers, "regions").or(last(&layers, "region_name"));
    let public;
    // `cloud` is the old name of `profile`.
    if let Some((path, profile)) = last(&layers, "profile").or(last(&layers, "cloud")) {
        public = File::find(None, "clouds-public", directories)?;
        let defaults =
            public.as_ref().and_then(|file| file.entry("public_clouds", profile.text()?));
        let why = "this profile is not in a clouds-public.yaml, and none is built in or fetched; \
            write its settings here instead";
        layers.insert(0, defaults.ok_or_else(|| Error::new(line_of(path, profile.line), why))?);
    }

    let mut settings = Settings::new(format!("{}, cloud {name}", clouds.path.display()));
    settings.files.extend(layers.iter().map(|(path, _)| path.to_path_buf()));
    let listed = last(&layers, "regions");
    let named = last(&layers, "region_name");
    let region = choose_region(own_regions.or(listed).or(named), env)?;
    if let Some((path, values)) = region.and_then(|(path, node)| Some((path, node.get("values")?)))
    {
        layers.push((path, values));
    }
    apply(&mut settings, &layers)?;
    if let Some((path, region)) = region {
        let chosen = region_names(region).next().unwrap_or_default();
        if let Some((path, named)) = named
            && region_names(named).all(|name| name != chosen)
        {
            let problem = format!(
                "region_name is ignored beside regions, as in openstacksdk, and {chosen} is used; remove one of the two keys"
            );
            settings.warnings.push(Error::new(line_of(path, named.line), problem).0);
        }
        settings.set("region_name", chosen, line_of(path, region.line));
    } else if let Some(region) = variable(env, "OS_REGION_NAME") {
        settings.set("region_name", region, "OS_REGION_NAME");
    }
    settings.fill_in_region();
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

/// How strongly a key counts against others for the same setting, by openstacksdk's rules.
fn precedence(key: &str, position: Position) -> (bool, bool) {
    let name = current_name(key);
    let is_current = name == key;
    let is_scope =
        name.starts_with("project_") || name.contains("domain_") && !name.starts_with("default_");
    let inside_wins = AUTH_KEYS.contains(&name.as_str())
        && !is_scope
        && !["token", "auth_type"].contains(&name.as_str());
    if inside_wins {
        (position == Position::InsideAuth, is_current)
    } else {
        (is_current, position == Position::BesideAuth)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Position {
    BesideAuth,
    InsideAuth,
}

/// Fills the settings from `layers`. Of two keys with the same [`precedence`], the later one wins.
fn apply(settings: &mut Settings, layers: &[Layer<'_>]) -> Result<(), Error> {
    let mut entries = Vec::new();
    for &(path, map) in layers {
        for (position, map) in
            [(Position::BesideAuth, Some(map)), (Position::InsideAuth, map.get("auth"))]
        {
            for (key, node) in map.into_iter().flat_map(Node::entries) {
                entries.push((normal(key), position, path, node));
            }
        }
    }
    entries.sort_by_key(|(key, position, ..)| precedence(key, *position));
    for (key, _, path, node) in entries {
        let place = line_of(path, node.line);
        if key == "valid_interfaces" {
            let problem = "valid_interfaces is ignored here, as in openstacksdk; write interface";
            settings.warnings.push(Error::new(place, problem).0);
            continue;
        }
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

/// The names in one item of a list of regions. An old form has several, with commas between.
fn region_names(region: &Node) -> impl Iterator<Item = &str> {
    let text = region.get("name").unwrap_or(region).text().unwrap_or_default();
    text.split(',').map(str::trim).filter(|name| !name.is_empty())
}

/// The item of `regions` that `OS_REGION_NAME` names, or else the first. The variable does not
/// override a region that is written alone.
fn choose_region<'a>(regions: Option<Layer<'a>>, env: &Env) -> Result<Option<Layer<'a>>, Error> {
    let Some((path, regions)) = regions else { return Ok(None) };
    let mut items =
        regions.items().iter().filter(|item| region_names(item).next().is_some()).peekable();
    let wanted = variable(env, "OS_REGION_NAME");
    let (Some(wanted), Some(_), None) = (wanted, items.peek(), regions.text()) else {
        return Ok(items.next().map(|first| (path, first)));
    };
    if let Some(region) = items.find(|item| region_names(item).next() == Some(wanted)) {
        return Ok(Some((path, region)));
    }
    let names: Vec<_> = regions.items().iter().flat_map(region_names).collect();
    let problem =
        format!("region_name: the regions that {} lists are {}", path.display(), names.join(", "));
    Err(Error::new("OS_REGION_NAME", problem))
}
