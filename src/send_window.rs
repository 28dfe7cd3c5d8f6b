//! When a template may be sent: whenever the clock of its time zone shows a time within its `send_window`.
//!
//! It has no clock. Times are in milliseconds since 1970, and "open time" is the time during which a window is open.

use std::ops::Range;
use std::rc::Rc;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::config::{MINUTES_PER_WEEK, TemplateConfig, WeeklyHours};

const MINUTE: i64 = 60_000;
const DAY: i64 = 24 * 60 * MINUTE;
/// 1970 began on a Thursday.
const FIRST_MONDAY: i64 = 4 * DAY;
/// No search looks further ahead, since the windows of a batch may never overlap.
const MAX_SEARCH_DURATION: i64 = 366 * DAY;

/// The intersection of the windows of a request's templates. The default is always open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SendWindow(Vec<Rc<ZonedHours>>);

#[derive(Debug, PartialEq)]
struct ZonedHours {
    hours: WeeklyHours,
    zone: TimeZone,
}

impl ZonedHours {
    /// Whether it is open at `time`, and the next time at which that may change.
    fn get_state(&self, time: i64) -> (bool, i64) {
        let timestamp = Timestamp::from_second(time.div_euclid(1000)).unwrap_or_default();
        let local_time = time + i64::from(self.zone.to_offset(timestamp).seconds()) * 1000;
        let time_of_week = (local_time - FIRST_MONDAY).rem_euclid(MINUTES_PER_WEEK * MINUTE);
        let (is_open, end_minute) = self.hours.get_state(time_of_week / MINUTE);
        let transition = self.zone.following(timestamp).next().map(|next| next.timestamp().as_millisecond());
        let transition = transition.filter(|&transition| transition > time).unwrap_or(i64::MAX);
        (is_open, transition.min(time + end_minute * MINUTE - time_of_week))
    }
}

impl SendWindow {
    pub fn from_template(TemplateConfig { send_window, time_zone, .. }: &TemplateConfig) -> Self {
        let settings = send_window.clone().zip(time_zone.clone());
        Self(settings.map(|(hours, zone)| ZonedHours { hours, zone }.into()).into_iter().collect())
    }

    /// Restricts it to the times at which `other` is open too.
    pub fn intersect(mut self, other: &Self) -> Self {
        for part in &other.0 {
            if !self.0.contains(part) {
                self.0.push(part.clone());
            }
        }
        self
    }

    /// The form that the outbox stores: a line for each window, with the zone's name before its hours.
    pub fn encode(&self) -> String {
        self.0.iter().map(|part| format!("{} {}\n", part.zone.iana_name().unwrap_or_default(), part.hours)).collect()
    }

    /// The inverse of `encode`. It skips a line whose zone this release does not know.
    pub fn decode(text: &str) -> Self {
        let decode_line = |line: &str| {
            let (zone, hours) = line.split_once(' ')?;
            Some(ZonedHours { hours: hours.parse().ok()?, zone: TimeZone::get(zone).ok()? }.into())
        };
        Self(text.lines().filter_map(decode_line).collect())
    }

    /// `None` if it is always open.
    pub fn get_time_zone(&self) -> Option<&TimeZone> {
        self.0.first().map(|part| &part.zone)
    }

    pub fn is_always_open(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_open(&self, time: i64) -> bool {
        self.get_state(time).0
    }

    /// Whether it is open at `time`, and the next time at which that may change.
    pub fn get_state(&self, time: i64) -> (bool, i64) {
        let states = self.0.iter().map(|part| part.get_state(time));
        states.fold((true, i64::MAX), |all, (is_open, end)| (all.0 && is_open, all.1.min(end)))
    }

    /// The first time from `start` on at which it is open. `None` if it never opens.
    pub fn find_opening(&self, start: i64) -> Option<i64> {
        self.iter_open_periods(start..start + MAX_SEARCH_DURATION).next().map(|period| period.start)
    }

    /// When it has been open for `duration` since `start`, or else the end of the search.
    pub fn add_open_time(&self, start: i64, duration: i64) -> i64 {
        let (mut remaining, search_end) = (duration, start + duration.max(MAX_SEARCH_DURATION));
        for period in self.iter_open_periods(start..search_end) {
            if remaining <= period.end - period.start {
                return period.start + remaining;
            }
            remaining -= period.end - period.start;
        }
        search_end
    }

    /// The open time within `range`, or zero if that is empty.
    pub fn count_open_time(&self, range: Range<i64>) -> i64 {
        self.iter_open_periods(range).map(|period| period.end - period.start).sum()
    }

    fn iter_open_periods(&self, mut range: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        std::iter::from_fn(move || {
            while !range.is_empty() {
                let (is_open, end) = self.get_state(range.start);
                let start = std::mem::replace(&mut range.start, end.min(range.end));
                if is_open {
                    return Some(start..range.start);
                }
            }
            None
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 60 * MINUTE;

    fn parse_time(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    #[test]
    fn window_includes_its_start_and_excludes_its_end() {
        let (window, start) = (SendWindow::decode("Asia/Kolkata 09:00-21:00"), parse_time("2027-01-15T09:00+05:30"));
        let offsets = [-1, 0, 12 * HOUR - 1, 12 * HOUR];
        assert_eq!(offsets.map(|offset| window.is_open(start + offset)), [false, true, true, false]);
    }

    #[test]
    fn open_time_skips_nights_and_weekends_and_follows_daylight_saving() {
        for (text, start, hour_count, expected) in [
            ("UTC 09:00-21:00", "2027-01-15T20:00Z", 6, "2027-01-16T14:00Z"),
            ("UTC Fri 22:00-02:00", "2027-01-16T01:00Z", 4, "2027-01-23T01:00Z"),
            ("Europe/Madrid Mon-Fri 09:00-18:00", "2027-03-26T17:00+01", 2, "2027-03-29T10:00+02"),
            // The hour from 02:00 is skipped in March, and repeated in October.
            ("Europe/Madrid 02:30-04:00", "2027-03-28T00:00+01", 1, "2027-03-28T04:00+02"),
            ("Europe/Madrid 02:00-03:00", "2027-03-28T00:00+01", 1, "2027-03-29T03:00+02"),
            ("Europe/Madrid 01:00-04:00", "2027-10-31T00:00+02", 4, "2027-10-31T04:00+01"),
            ("UTC 09:00-21:00\nAmerica/Bogota 09:00-21:00", "2027-01-15T00:00Z", 8, "2027-01-16T15:00Z"),
        ] {
            let (window, start, expected) = (SendWindow::decode(text), parse_time(start), parse_time(expected));
            assert_eq!(window.add_open_time(start, hour_count * HOUR), expected, "{text}");
            assert_eq!(window.count_open_time(start..expected), hour_count * HOUR, "{text}");
            assert_eq!(window.encode(), format!("{text}\n"));
        }
    }

    #[test]
    fn disjoint_windows_never_open() {
        let window = SendWindow::decode("UTC 09:00-10:00").intersect(&SendWindow::decode("UTC 10:00-11:00"));
        assert_eq!((window.find_opening(0), window.add_open_time(0, HOUR)), (None, MAX_SEARCH_DURATION));
    }
}
