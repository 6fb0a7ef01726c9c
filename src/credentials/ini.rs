//! INI files as oslo.config reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Env, Error, line_of};
use crate::limits::{INI_ENTRIES, INI_REFERENCES, INI_VALUE_BYTES};
use crate::text::secret::Secret;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ini {
    /// In the order in which they were read.
    pub files: Vec<PathBuf>,
    /// By their names in lower case.
    sections: BTreeMap<String, Section>,
}

type Section = BTreeMap<String, Entry>;

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    value: Secret,
    place: String,
    continued: bool,
}

impl Entry {
    fn new(value: &str, place: String) -> Self {
        Self { value: Secret::new(value.into()), place, continued: false }
    }
}

impl Ini {
    /// Adds the options in `text`. They override those that were read before.
    pub fn add_file(&mut self, text: &str, path: &Path) -> Result<(), Error> {
        self.files.push(path.into());
        let sections = &mut self.sections;
        let (mut section, mut previous) = (None::<&mut Section>, None);
        let mut entries = 0;
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (index, line) in lines.map(str::trim_end).enumerate() {
            let place = || line_of(path, index + 1);
            let fail = |why| Error::new(place(), why);
            if line.starts_with([' ', '\t']) {
                let above = previous.and_then(|key| section.as_mut()?.get_mut(key));
                let why =
                    "an indented line continues a value, but there is none; remove the indent";
                above.ok_or_else(|| fail(why))?.continued = true;
                continue;
            }
            previous = None;
            entries += usize::from(!line.is_empty() && !line.starts_with(['#', ';']));
            if entries > INI_ENTRIES || line.len() > INI_VALUE_BYTES {
                return Err(fail(
                    "there are too many options, or this one is too long; is this Ironic's file?",
                ));
            }
            if let Some(heading) = line.strip_prefix('[') {
                let name = heading.strip_suffix(']').filter(|name| !name.is_empty());
                let name = name.ok_or_else(|| fail("write a heading as [name]"))?;
                section = Some(sections.entry(name.to_lowercase()).or_default());
            } else if !line.is_empty() && !line.starts_with(['#', ';']) {
                let (key, value) = line
                    .split_once(['=', ':'])
                    .ok_or_else(|| fail("write an option as name = value"))?;
                let section = section.as_mut().ok_or_else(|| fail("put a [section] above this"))?;
                section.insert(key.trim().into(), Entry::new(unquote(value.trim()), place()));
                previous = Some(key.trim());
            }
        }
        Ok(())
    }

    /// Adds variables of the form `OS_SECTION__OPTION`. They override the files.
    pub fn add_variables(&mut self, env: &Env) {
        for (name, value) in env {
            if let Some((section, key)) =
                name.strip_prefix("OS_").and_then(|rest| rest.split_once("__"))
            {
                let section = self.sections.entry(section.to_lowercase()).or_default();
                section.insert(key.to_lowercase(), Entry::new(value, name.clone()));
            }
        }
    }

    /// A section, as an error names it.
    pub fn place_of(&self, section: &str) -> String {
        let files: Vec<_> = self.files.iter().map(|path| path.display().to_string()).collect();
        format!("{}, [{section}]", files.join(" and "))
    }

    /// Each key of `section`, and the place where it was written.
    pub fn keys<'a>(&'a self, section: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let within = self.sections.get(section).into_iter().flatten();
        within.map(|(key, entry)| (key.as_str(), entry.place.as_str()))
    }

    /// An option's value with its references filled in, and the place where it was written.
    pub fn get(&self, section: &str, key: &str) -> Result<Option<(String, &str)>, Error> {
        let Some(entry) = self.entry(section, key) else { return Ok(None) };
        match self.expand(section, entry, &mut { INI_REFERENCES }) {
            Ok(value) => Ok(Some((value, &entry.place))),
            Err(why) => Err(Error::new(&entry.place, format!("{key}: {why}"))),
        }
    }

    pub fn parsed<T>(
        &self,
        section: &str,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parse = |(value, place): (String, &str)| {
            parse(&value).map_err(|why| Error::new(place, format!("{key}: {why}")))
        };
        self.get(section, key)?.map(parse).transpose()
    }

    /// An option's value, unless it is empty.
    pub fn text(&self, section: &str, key: &str) -> Result<Option<String>, Error> {
        Ok(self.get(section, key)?.map(|(value, _)| value).filter(|value| !value.is_empty()))
    }

    fn entry(&self, section: &str, key: &str) -> Option<&Entry> {
        self.sections.get(&section.to_lowercase())?.get(key)
    }

    /// Fills in `$name`, `${name}` and `${section.name}`. `$$` and `\$` are a dollar sign.
    fn expand(
        &self,
        section: &str,
        entry: &Entry,
        references_left: &mut u32,
    ) -> Result<String, &'static str> {
        if entry.continued {
            return Err(
                "the next line is indented, which makes it part of this value; remove the indent",
            );
        }
        let text = entry.value.expose().replace("\\$", "$$");
        let (mut done, mut rest) = (String::new(), text.as_str());
        while let Some((before, after)) = rest.split_once('$') {
            done += before;
            let (name, tail) = split_name(after);
            if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
                done.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            }
            *references_left = references_left
                .checked_sub(1)
                .ok_or("its $ references go round in a circle, or are too many")?;
            let (owner, name) = name.split_once('.').unwrap_or((section, name));
            let (owner, target) = [owner, "default"]
                .into_iter()
                .find_map(|owner| Some((owner, self.entry(owner, name)?)))
                .ok_or("a $ refers to an option that this file does not set; set it, or write $$ for a dollar sign")?;
            done += &self.expand(owner, target, references_left)?;
            rest = tail;
        }
        Ok(done + rest)
    }
}

/// The name that follows a `$`, and the text after it. It looks no further than the next `$`.
fn split_name(text: &str) -> (&str, &str) {
    let braced = text.strip_prefix('{').and_then(|inside| {
        let (name, tail) = inside.split_at(inside.find(['}', '$'])?);
        Some((name, tail.strip_prefix('}')?))
    });
    braced.unwrap_or_else(|| {
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        text.split_at(end.unwrap_or(text.len()))
    })
}

fn unquote(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value)
}
