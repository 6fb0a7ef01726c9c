//! Time as a value, so that deciding needs no clock.

mod clock;

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use clock::{Clock, Clocks};

/// A moment, to the microsecond. It is written as RFC 3339 in UTC, and its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// The system clock's reading.
    pub fn now() -> Self {
        Self::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// Converts this moment to another clock, given that `from` on this clock is `to` on that one.
    pub(crate) fn shifted(self, from: Self, to: Self) -> Self {
        Self(self.0.saturating_add(to.0).saturating_sub(from.0))
    }

    pub(crate) fn timestamp(self) -> Timestamp {
        let micros = i64::try_from(self.0).unwrap_or(i64::MAX);
        Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// Whole seconds, for people. `{:#}` keeps the fraction.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if f.alternate() { 6 } else { 0 };
        write!(f, "{:.digits$}", self.timestamp())
    }
}

impl FromStr for Time {
    type Err = String;

    /// OpenStack writes some times with an offset and some without; the latter are UTC.
    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a time");
        let pieces = Pieces::parse(text).map_err(|_| wrong())?;
        let civil = pieces.date().to_datetime(pieces.time().ok_or_else(wrong)?);
        let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
        offset.to_timestamp(civil).map(Self::from).map_err(|_| wrong())
    }
}

/// A time before 1970 becomes the start of 1970.
impl From<Timestamp> for Time {
    fn from(timestamp: Timestamp) -> Self {
        Self(timestamp.as_microsecond().try_into().unwrap_or(0))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(&format_args!("{self:#}"))
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

const UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];

/// Reads `30`, `30s`, `1.5h`, `1h30m`, `5 minutes` or `2d`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let wrong = || format!("{text:?} is not a duration; write it like \"30s\", \"5m\" or \"2d\"");
    let lower = text.trim().to_lowercase();
    let spelt = if lower.parse::<f64>().is_ok() { format!("{lower}s") } else { lower };
    let span: jiff::Span = spelt.parse().map_err(|_| wrong())?;
    let signed = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
    signed.ok().and_then(|signed| signed.try_into().ok()).ok_or_else(wrong)
}

/// Reads a moment in the past: `8h`, `8h ago`, `today`, `yesterday`, `06:00`, a date, or a date and
/// a time. Without an offset it is UTC, like the times that are printed.
pub fn parse_past(text: &str, now: Time) -> Result<Time, String> {
    const DAY: Duration = Duration::from_hours(24);
    let before = |time: Time, duration: Duration| Time(time.0.saturating_sub(micros(duration)));
    let lower = text.trim().to_lowercase();
    let spelt = lower.trim_end_matches("utc").trim_end_matches("ago").trim_end();
    let midnight = Time(now.0 - now.0 % micros(DAY));
    let today = Offset::UTC.to_datetime(now.timestamp()).date();
    let clock = if spelt.find(':') == Some(1) { format!("0{spelt}") } else { spelt.to_owned() };
    let time = if spelt == "today" {
        midnight
    } else if spelt == "yesterday" {
        before(midnight, DAY)
    } else if spelt.contains(':')
        && let Ok(time) = format!("{today}T{clock}").parse::<Time>()
    {
        if time > now { before(time, DAY) } else { time }
    } else if let Ok(time) = spelt.parse().or_else(|_| format!("{spelt}T00:00").parse()) {
        time
    } else if let Ok(duration) = parse_duration(spelt) {
        before(now, duration)
    } else {
        return Err("write a duration or a time, like 8h, 06:00 or \"2026-01-31 06:00\"".into());
    };
    if time > now {
        return Err(format!("{time} is still to come; a time without an offset is UTC"));
    }
    Ok(time)
}

/// A duration in its two largest units, such as `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let mut left = micros(duration) / 1000;
    let units = if left >= 1000 { &UNITS[..4] } else { &UNITS[4..] };
    let mut text = String::new();
    for (name, size) in units.iter().skip_while(|unit| micros(duration) / 1000 < unit.1).take(2) {
        if left >= *size {
            text += &format!("{}{name}", left / size);
        }
        left %= size;
    }
    if text.is_empty() { "0s".into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_spelling_of_time_that_openstack_uses() {
        let whole: Time = "2026-01-02T03:04:05Z".parse().unwrap();
        assert_eq!("2026-01-02T03:04:05+00:00".parse(), Ok(whole));
        assert_eq!("2026-01-02T03:04:05.000000".parse(), Ok(whole));
        assert_eq!("2026-01-02T05:04:05+02:00".parse(), Ok(whole));
        let later = whole + Duration::from_micros(7);
        assert_eq!(format!("{later}"), "2026-01-02T03:04:05Z");
        assert_eq!(format!("{later:#}").parse(), Ok(later));
    }

    #[test]
    fn reads_durations_as_people_write_them() {
        for (text, millis) in [
            ("30", 30_000),
            ("0.5", 500),
            ("30S", 30_000),
            ("250ms", 250),
            ("1h30m", 5_400_000),
            (" 5 minutes", 300_000),
            ("2d", 172_800_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-5m", "soon", "1 month", "nan"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn reads_the_past_as_people_write_it() {
        let now: Time = "2026-01-02T10:30:00Z".parse().unwrap();
        for (text, expected) in [
            ("8h", "02T02:30"),
            ("90 minutes ago", "02T09:00"),
            ("Today", "02T00:00"),
            ("yesterday", "01T00:00"),
            ("6:00", "02T06:00"),
            ("08:15:00", "02T08:15"),
            ("22:00", "01T22:00"),
            ("08:00+02:00", "02T06:00"),
            ("2026-01-01", "01T00:00"),
            ("20260101", "01T00:00"),
            ("2026-01-01 06:00 UTC", "01T06:00"),
            ("2026-01-01T06:00:00Z", "01T06:00"),
            ("2026-01-01T06:00:00+01:00", "01T05:00"),
        ] {
            assert_eq!(parse_past(text, now), format!("2026-01-{expected}").parse(), "{text}");
        }
        for text in ["", "soon", "2026-13-01", "2026-01-03"] {
            assert!(parse_past(text, now).is_err(), "{text}");
        }
    }

    #[test]
    fn writes_durations_briefly() {
        for (millis, text) in
            [(0, "0s"), (250, "250ms"), (1_900, "1s"), (300_000, "5m"), (5_405_000, "1h30m")]
        {
            assert_eq!(format_duration(Duration::from_millis(millis)), text);
        }
    }
}
