//! The value of `send_window`, such as `09:00-21:00` or `Mon-Fri 09:00-18:00, Sat 10:00-14:00`.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

const MINUTES_PER_DAY: i64 = 24 * 60;
pub const MINUTES_PER_WEEK: i64 = 7 * MINUTES_PER_DAY;
const DAY_NAMES: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MAX_TEXT_LENGTH: usize = 512;

/// Local times of the week. A range that crosses midnight belongs to the day on which it starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeeklyHours {
    /// In minutes since Monday 00:00. They are ascending and disjoint, and there is at least one.
    ranges: Vec<Range<i64>>,
    /// The normalized text, which parses to the same value.
    text: String,
}

impl WeeklyHours {
    /// Whether `minute` of the week is included, and the next minute at which that may change.
    pub fn get_state(&self, minute: i64) -> (bool, i64) {
        match self.ranges.iter().find(|range| minute < range.end) {
            Some(range) if range.start <= minute => (true, range.end),
            Some(range) => (false, range.start),
            None => (false, MINUTES_PER_WEEK),
        }
    }
}

impl fmt::Display for WeeklyHours {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for WeeklyHours {
    type Err = String;

    /// Each range of times applies to the list of days before it, or else to every day.
    fn from_str(text: &str) -> Result<Self, String> {
        let build_error =
            |cause: &str| format!("{text:?} {cause}; write \"09:00-21:00\", or \"Mon-Fri 09:00-18:00\" for some days");
        if text.len() > MAX_TEXT_LENGTH {
            return Err(format!("longer than {MAX_TEXT_LENGTH} bytes; write one like \"09:00-21:00\""));
        }
        let (mut days, mut is_after_days) = (Vec::from_iter(0..7), false);
        let (mut is_included, mut normalized) = (vec![false; MINUTES_PER_WEEK as usize], String::new());
        for word in split_words(text) {
            let (first, last) = word.split_once('-').unwrap_or((&word, &word));
            let separator = if normalized.is_empty() { "" } else { ", " };
            if let (Some(first), Some(last)) = (parse_day(first), parse_day(last)) {
                if !std::mem::replace(&mut is_after_days, true) {
                    days.clear();
                }
                days.extend((0..=(last - first).rem_euclid(7)).map(|offset| first + offset));
                normalized += &format!("{separator}{}", format_days(first, last));
                continue;
            }
            let (Some(start), Some(end)) = (parse_time(first), parse_time(last)) else {
                return Err(build_error("is not a send window"));
            };
            if start == end || start == MINUTES_PER_DAY {
                return Err(build_error("has an empty range of times"));
            }
            // In `9:00-5:00` the end is probably in the afternoon, and the other reading would send all night.
            if end < start && start <= 12 * 60 && last.find(':') == Some(1) && !last.ends_with('m') {
                return Err(build_error("is ambiguous; use the 24-hour clock with two digits for the hour"));
            }
            let duration = if start < end { end - start } else { end + MINUTES_PER_DAY - start };
            for minute in days.iter().flat_map(|day| (0..duration).map(move |n| day * MINUTES_PER_DAY + start + n)) {
                is_included[(minute % MINUTES_PER_WEEK) as usize] = true;
            }
            let separator = if std::mem::take(&mut is_after_days) { " " } else { separator };
            normalized += &format!("{separator}{}-{}", format_time(start), format_time(end));
        }
        if is_after_days || normalized.is_empty() {
            return Err(build_error("does not end with a range of times"));
        }
        let (mut ranges, mut start) = (Vec::new(), 0);
        for run in is_included.chunk_by(|one, other| one == other) {
            let end = start + run.len() as i64;
            ranges.extend(run[0].then_some(start..end));
            start = end;
        }
        Ok(Self { ranges, text: normalized })
    }
}

/// The days and the ranges of `text` in lowercase, each without spaces.
fn split_words(text: &str) -> Vec<String> {
    let text = text.to_lowercase().replace(['‐', '‑', '–', '—', '−'], "-").replace([',', ';'], " ");
    let mut words = Vec::<String>::new();
    for word in text.split_whitespace().map(|word| if word == "to" { "-" } else { word }) {
        let is_suffix = ["-", "am", "pm"].iter().any(|prefix| word.starts_with(prefix));
        match words.last_mut() {
            Some(previous) if is_suffix || previous.ends_with('-') => previous.push_str(word),
            _ => words.push(word.into()),
        }
    }
    words
}

/// Days since Monday, from at least the first three letters of the name.
fn parse_day(word: &str) -> Option<i64> {
    DAY_NAMES.iter().zip(0..).find(|(name, _)| word.len() >= 3 && name.starts_with(word)).map(|(_, day)| day)
}

/// Minutes since midnight, from `9:00`, `24:00`, `9pm` or `9:30pm`.
fn parse_time(word: &str) -> Option<i64> {
    let (digits, added_hours) = match (word.strip_suffix("am"), word.strip_suffix("pm")) {
        (Some(digits), _) => (digits, Some(0)),
        (_, Some(digits)) => (digits, Some(12)),
        _ => (word, None),
    };
    let (hour, minute) = digits.split_once(':').or(added_hours.map(|_| (digits, "00")))?;
    let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|_| minute.len() == 2)?);
    let hour = match added_hours {
        Some(added_hours) => (1..=12).contains(&hour).then(|| hour % 12 + added_hours)?,
        None => hour,
    };
    Some(i64::from(hour) * 60 + i64::from(minute)).filter(|&time| minute < 60 && time <= MINUTES_PER_DAY)
}

fn format_days(first: i64, last: i64) -> String {
    let [first, last] =
        [first, last].map(|day| DAY_NAMES[day as usize]).map(|name| name[..1].to_uppercase() + &name[1..3]);
    if first == last { first } else { format!("{first}-{last}") }
}

fn format_time(minutes: i64) -> String {
    format!("{:02}:{:02}", minutes / 60, minutes % 60)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_is_accepted_as_people_type_it() {
        for (text, expected) in [
            ("9:00 - 21:00", "09:00-21:00"),
            ("09:00–21:00", "09:00-21:00"),
            ("9 am to 9:30 PM", "09:00-21:30"),
            ("12am-12pm", "00:00-12:00"),
            ("mon-fri  9:00-18:00", "Mon-Fri 09:00-18:00"),
            ("Monday – Friday, 09:00-24:00", "Mon-Fri 09:00-24:00"),
            ("sat,sun 22:00-2:00", "Sat, Sun 22:00-02:00"),
            ("Mon-Fri 9:00-13:00 16:00-20:00; Sat 9:00-13:00", "Mon-Fri 09:00-13:00, 16:00-20:00, Sat 09:00-13:00"),
        ] {
            let hours: WeeklyHours = text.parse().unwrap();
            assert_eq!((hours.to_string(), expected.parse()), (expected.into(), Ok(hours)), "{text}");
        }
    }

    #[test]
    fn malformed_or_ambiguous_text_is_refused() {
        for text in ["9-5", "9:00-5:00", "09:00", "09:00-09:00", "09:00-25:00", "9:60-21:00", "13pm-14pm", ","] {
            assert!(text.parse::<WeeklyHours>().unwrap_err().contains(&format!("{text:?}")), "{text}");
        }
        for text in ["Mon-Fri", "09:00-18:00 Mon-Fri", "lun-vie 09:00-18:00"] {
            assert!(text.parse::<WeeklyHours>().is_err(), "{text}");
        }
    }

    #[test]
    fn range_across_midnight_belongs_to_its_first_day() {
        let hours: WeeklyHours = "Sat-Sun 22:00-02:00".parse().unwrap();
        let to_hours = |range: &Range<i64>| (range.start / 60, range.end / 60);
        assert_eq!(Vec::from_iter(hours.ranges.iter().map(to_hours)), [(0, 2), (142, 146), (166, 168)]);
    }

    proptest! {
        #[test]
        fn normalized_text_parses_to_same_value(text in "((mon|sun|é)?[ ,-]?([0-2]?[0-9]:[03]0(pm)?-[0-2]?[0-9]:00)? ){1,3}") {
            if let Ok(hours) = text.parse::<WeeklyHours>() {
                prop_assert_eq!(hours.to_string().parse(), Ok(hours));
            }
        }
    }
}
