//! `pointsman node record`.

use super::select::{is_glob, matching};
use crate::api::{Failure, MachineRecord, NodeRequest, Request};
use crate::cli::ask;
use crate::cli::direct::Backend;
use crate::cli::output::{Output, or_blank};
use crate::cli::report;
use crate::model::cleaning::{Cleaning, Disk, Watched};
use crate::model::life::{Entry, Event};
use crate::text::some_of;

pub fn print(words: &[String], backend: &Backend, out: &Output) -> Result<(), Failure> {
    let records = read(words, backend)?;
    out.report(&records, |records| records.iter().for_each(|record| show(record, out)));
    Ok(())
}

/// Fails if the record of a retired machine shows no erase, or one that has skipped disks. It prints
/// the records too, except with `--json`, where the batch is the command's one document.
pub fn check_retired(names: &[String], backend: &Backend, out: &Output) -> Result<(), Failure> {
    let records = read(names, backend)?;
    if !out.json {
        records.iter().for_each(|record| show(record, out));
    }
    let names = Vec::from_iter(
        records
            .iter()
            .filter(|it| may_hold_data(it.machine.cleaning, &it.events))
            .map(|it| &it.name),
    );
    if names.is_empty() {
        return Ok(());
    }
    Err(Failure::Failed(format!(
        "no erase of all disks is on record for {}; keep the disks until one is",
        some_of(&names, names.len(), 5)
    )))
}

/// An erase that the agent has sent and Ironic has run is enough, even if it was too quick to watch.
fn may_hold_data(claim: Option<Cleaning>, events: &[Entry]) -> bool {
    let is_unwatched_erase = events.iter().rev().find_map(|entry| match &entry.event {
        Event::Cleaned { succeeded, watched, .. } => {
            Some(*succeeded && watched.is_unread && watched.proves() == Cleaning::StepsNotSeen)
        }
        _ => None,
    });
    match claim {
        Some(Cleaning::FullErase) => false,
        Some(Cleaning::StepsNotSeen) => is_unwatched_erase != Some(true),
        _ => true,
    }
}

fn read(words: &[String], backend: &Backend) -> Result<Vec<MachineRecord>, Failure> {
    let (globs, mut names): (Vec<String>, Vec<String>) =
        words.iter().cloned().partition(|word| is_glob(word));
    if !globs.is_empty() {
        let fleet = ask!(backend, Request::fleet(), Nodes)?;
        for glob in globs {
            names
                .extend(matching(&glob, &fleet)?.iter().map(|report| report.node.uuid.to_string()));
        }
    }
    let read = |name| ask!(backend, Request::Node(NodeRequest::Record { name }), Record);
    names.into_iter().map(|name| Ok(*read(name)?)).collect()
}

fn show(record: &MachineRecord, out: &Output) {
    let state = record
        .provision_state
        .as_ref()
        .map_or("no longer listed by Ironic".into(), ToString::to_string);
    let retired = if record.retired { ", retired" } else { "" };
    out.line(format_args!("{} ({}): {state}{retired}", record.name, record.uuid));
    out.fields(report::machine_fields(&record.machine));
    out.line("");
    match record.events.first() {
        Some(first) => {
            out.line(format_args!("The agent has no record of the time before {}.", first.at))
        }
        None => out.line("The agent has seen nothing happen to this machine."),
    }
    let rows = |Entry { at, event }: &Entry| {
        let times = [at.to_string()].into_iter().chain(std::iter::repeat(String::new()));
        times.zip(describe(event)).map(<[String; 2]>::from).collect::<Vec<_>>()
    };
    out.table(None, record.events.iter().flat_map(rows));
    if record.events.iter().any(|entry| matches!(entry.event, Event::Cleaned { .. })) {
        out.line("This is a record of cleaning. Ironic reports no result for each disk, so it does not show that a given disk was erased.");
    }
    out.line("");
}

fn describe(event: &Event) -> Vec<String> {
    let of = |word: &str, project: &Option<std::sync::Arc<str>>| {
        or_blank(project.as_ref().map(|id| format!(" {word} project {id}")))
    };
    vec![match event {
        // An adoption between two readings looks the same.
        Event::Deployed { image: None, batch: None, project } => {
            format!(
                "deployed or adopted{} by another client; its image was not seen",
                of("for", project)
            )
        }
        Event::Deployed { image, batch, project } => {
            let by = batch.map_or("another client".into(), |id| format!("batch {id}"));
            format!(
                "deployed with {}{}, by {by}",
                image.as_deref().unwrap_or("an image that was not seen"),
                of("for", project)
            )
        }
        Event::Adopted { project } => format!("adopted{}", of("for", project)),
        Event::Released { project, is_cleaning_off } => {
            format!(
                "released{}{}",
                of("by", project),
                if *is_cleaning_off { ", with cleaning off" } else { "" }
            )
        }
        Event::Cleaned { succeeded, cleaning, watched } => {
            let end = if *succeeded { "ended well" } else { "failed" };
            let first = format!(
                "the cleaning that began at {} {end}; after it: {}",
                watched.began,
                cleaning.describe()
            );
            return [first]
                .into_iter()
                .chain(details(watched).into_iter().map(|line| format!("  {line}")))
                .collect();
        }
        Event::Failed { state, cause, step, is_machines } => {
            let step = or_blank(step.as_ref().map(|step| format!(" in step {step}")));
            format!(
                "{state}{step}: {cause}{}",
                if *is_machines { "" } else { " (not counted against the machine)" }
            )
        }
        Event::Acknowledged { user } => format!("{user} acknowledged its failures"),
        Event::Renamed { from } => format!("renamed from {from}"),
        Event::NotWatched { since, from, to } => {
            let since = or_blank(since.map(|since| format!(" since {since}")));
            format!(
                "the agent was not watching: it has gone from {from} to {to}{since}, in a way that is not known"
            )
        }
    }]
}

fn details(watched: &Watched) -> Vec<String> {
    let mut lines = vec![watched.to_string()];
    lines.extend(watched.ramdisk.as_ref().map(|version| format!("ramdisk {version}")));
    lines.extend(watched.has_no_pass.then(|| "overwriting was set to no pass".into()));
    let when = or_blank(watched.inspected.map(|at| format!(" on {at}")));
    lines.extend(watched.disks.iter().map(|Disk { name, serial, size }| {
        let size = or_blank(size.map(|bytes| format!(", {bytes} bytes")));
        format!(
            "disk known at inspection{when}: {}, serial {}{size}",
            or_blank(name.as_ref()),
            serial.as_deref().unwrap_or("not known")
        )
    }));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn good_news_is_true_a_retirement_fails_unless_every_disk_was_erased() {
        let erase = Watched { steps: Some(vec!["erase_devices".into()]), ..Watched::default() };
        for (watched, expected) in [
            (Watched { is_unread: true, ..erase.clone() }, false),
            (Watched { skipped: vec!["/dev/sdb".into()], ..erase.clone() }, true),
            (Watched { has_no_pass: true, ..erase }, true),
            (Watched::default(), true),
        ] {
            let cleaning = Cleaning::StepsNotSeen;
            let event = Event::Cleaned { succeeded: true, cleaning, watched: watched.into() };
            let events = [Entry { at: Default::default(), event }];
            assert_eq!(may_hold_data(Some(cleaning), &events), expected);
        }
        let claims = [Cleaning::FullErase, Cleaning::StepsNotSeen, Cleaning::NvmeOnly];
        assert_eq!(claims.map(|claim| may_hold_data(Some(claim), &[])), [false, true, true]);
    }
}
