//! Change windows: the hours of the week in which a rollout may start a node.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::time::Time;

const DAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const FORM: &str =
    "write it like 'Tue-Thu 09:00-16:00 Europe/Berlin'; the days and the zone may be left out";
const DAY_MINUTES: u16 = 24 * 60;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The days on which it opens, from Monday on.
    days: [bool; 7],
    /// In minutes after midnight. An end that is not after the start is on the next day.
    start: u16,
    end: u16,
    zone: String,
}

impl FromStr for Window {
    type Err = String;

    /// With no zone, it is that of this host.
    fn from_str(text: &str) -> Result<Self, String> {
        let text =
            text.replace(['\u{2013}', '\u{2014}'], "-").replace(" - ", "-").replace(", ", ",");
        let words: Vec<&str> = text.split_whitespace().collect();
        let at = words
            .iter()
            .position(|word| word.starts_with(|c: char| c.is_ascii_digit()))
            .ok_or(FORM)?;
        let (start, end) = words[at].split_once('-').ok_or(FORM)?;
        let (start, end) = (minutes(start)?, minutes(end)?);
        if start == end || start == DAY_MINUTES {
            return Err(
                "the start must be before 24:00, and differ from the end; write 00:00-24:00 for a whole day".into()
            );
        }
        let zone = match words[at + 1..] {
            [] => TimeZone::system().iana_name().unwrap_or("UTC").into(),
            [name] => zone(name)?,
            _ => return Err(FORM.into()),
        };
        let days = if at == 0 { [true; 7] } else { days(&words[..at].join(","))? };
        Ok(Self { days, start, end, zone })
    }
}

fn minutes(text: &str) -> Result<u16, String> {
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|number| *number < 60);
    let read = || {
        let (hours, minutes) = text.split_once(':').filter(|(_, minutes)| minutes.len() == 2)?;
        Some(60 * number(hours)? + number(minutes)?).filter(|minutes| *minutes <= DAY_MINUTES)
    };
    read().ok_or(format!("{text} is not a time of day; use the 24-hour clock, such as 09:00-16:00"))
}

fn days(text: &str) -> Result<[bool; 7], String> {
    let day = |word: &str| {
        let is_meant =
            |name: &&str| word.len() >= 2 && name.to_lowercase().starts_with(&word.to_lowercase());
        DAYS.iter()
            .position(is_meant)
            .ok_or(format!("{word} is not a day; write Mon, Tue and so on"))
    };
    let mut days = [false; 7];
    for range in text.split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(7 + last - first) % 7).for_each(|offset| days[(first + offset) % 7] = true);
    }
    if days.contains(&true) { Ok(days) } else { Err(FORM.into()) }
}

fn zone(name: &str) -> Result<String, String> {
    // An abbreviation may stand for several zones, or for one half of the year.
    if !name.contains('/') && !name.eq_ignore_ascii_case("UTC") {
        return Err(format!(
            "the zone {name} is ambiguous; name a city, such as Europe/Berlin, or UTC"
        ));
    }
    let known = TimeZone::get(name).map_err(|_| {
        format!("this host knows no zone {name}; check the spelling, or install tzdata")
    })?;
    Ok(known.iana_name().unwrap_or("UTC").into())
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { days, start, end, zone } = self;
        if days.contains(&false) {
            let names =
                DAYS.iter().zip(days).filter(|(_, opens)| **opens).map(|(name, _)| &name[..3]);
            write!(f, "{} ", Vec::from_iter(names).join(","))?;
        }
        write!(f, "{:02}:{:02}-{:02}:{:02} {zone}", start / 60, start % 60, end / 60, end % 60)
    }
}

impl Window {
    /// When it opens and closes, from yesterday until two weeks from `now`. Where daylight saving skips
    /// a time, the window is shortened and never lengthened.
    fn openings(&self, now: Time) -> Vec<(Time, Time)> {
        let Ok(zone) = TimeZone::get(&self.zone) else { return Vec::new() };
        let end = if self.end > self.start { self.end } else { self.end + DAY_MINUTES };
        let opening = |day: civil::Date| {
            let at = |minutes: u16| {
                let time = day
                    .to_datetime(civil::Time::midnight())
                    .checked_add(Duration::from_mins(minutes.into()));
                Some(zone.to_ambiguous_timestamp(time.ok()?))
            };
            Some((at(self.start)?.later().ok()?.into(), at(end)?.earlier().ok()?.into()))
        };
        let today = zone.to_datetime(now.timestamp()).date();
        let days =
            std::iter::successors(today.yesterday().ok(), |day| day.tomorrow().ok()).take(16);
        let opens = |day: &civil::Date| {
            self.days[usize::from(day.weekday().to_monday_zero_offset().unsigned_abs())]
        };
        days.filter(opens).filter_map(opening).collect()
    }
}

/// The first moment from `now` on at which work that `takes` so long can start, and end inside the
/// windows. `None` if none is long enough. With no windows, that is now.
pub fn next_start(windows: &[Window], now: Time, takes: Duration) -> Option<Time> {
    if windows.is_empty() {
        return Some(now);
    }
    let mut openings: Vec<(Time, Time)> =
        windows.iter().flat_map(|window| window.openings(now)).collect();
    openings.sort();
    // Windows that touch are one.
    openings.dedup_by(|(start, end), (_, earlier_end)| {
        let touches = *start <= *earlier_end;
        *earlier_end = if touches { (*end).max(*earlier_end) } else { *earlier_end };
        touches
    });
    let fitting = |(start, end): (Time, Time)| {
        Some(start.max(now)).filter(|start| *start < end && *start + takes <= end)
    };
    openings.into_iter().find_map(fitting)
}

/// When the last of so many rounds is likely to end.
pub fn likely_end(windows: &[Window], now: Time, takes: Duration, rounds: usize) -> Option<Time> {
    (0..rounds).try_fold(now, |time, _| Some(next_start(windows, time, takes)? + takes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(windows: &[&str], now: &str, minutes: u64) -> Option<String> {
        let windows = Vec::from_iter(windows.iter().map(|text| text.parse().unwrap()));
        next_start(&windows, now.parse().unwrap(), Duration::from_mins(minutes))
            .map(|time| time.to_string()[..16].into())
    }

    #[test]
    fn a_node_starts_only_where_it_can_end_inside_a_window() {
        // 2026-03-24 is a Tuesday, and Berlin's clocks go forward on the 29th.
        let office = ["Tue-Thu 09:00-16:00 Europe/Berlin"];
        for (windows, now, minutes, expected) in [
            (&office[..], "2026-03-24T06:00", 30, Some("2026-03-24T08:00")),
            (&office, "2026-03-24T14:30", 30, Some("2026-03-24T14:30")),
            (&office, "2026-03-26T14:31", 30, Some("2026-03-31T07:00")),
            (&office, "2026-03-24T06:00", 421, None),
            (&["fri 22:00-02:00 UTC"], "2026-03-28T01:00", 60, Some("2026-03-28T01:00")),
            (
                &["Sat \u{2013} Mon 00:00-24:00 utc"],
                "2026-03-28T23:00",
                1500,
                Some("2026-03-28T23:00"),
            ),
            (
                &["10:00-11:00 UTC", "11:00-12:00 UTC"],
                "2026-03-24T10:30",
                90,
                Some("2026-03-24T10:30"),
            ),
            (&["Sun 01:00-04:00 Europe/Berlin"], "2026-03-28T12:00", 150, Some("2026-04-04T23:00")),
        ] {
            assert_eq!(start(windows, now, minutes).as_deref(), expected, "{windows:?} at {now}");
        }
    }

    #[test]
    fn an_ambiguous_window_is_refused() {
        for text in [
            "",
            "9-5",
            "09:00-09:00",
            "T 09:00-10:00",
            "09:00-10:00 CST",
            "09:00-25:00",
            "9:00am-5:00pm",
            "09:00-10:00 A/B",
        ] {
            assert!(text.parse::<Window>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_window_is_printed_as_it_can_be_typed_and_rounds_wait_for_it() {
        let window: Window = "Tue-Wed 09:30-10:30 UTC".parse().unwrap();
        assert_eq!(window.to_string().parse(), Ok(window.clone()));
        let (tuesday, takes) = ("2026-03-24T00:00".parse().unwrap(), Duration::from_mins(25));
        assert_eq!(likely_end(&[window], tuesday, takes, 3), "2026-03-25T09:55".parse().ok());
    }
}
