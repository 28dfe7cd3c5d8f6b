//! Counters by route, and the detection of polling. Methods and route patterns are a fixed set, so memory is bounded.

use std::collections::VecDeque;

use super::time_series::{SLOTS_PER_WINDOW, TimeSeries};

/// A poll is detected among this many different reads of one route.
const MAX_RECENT_READ_COUNT: usize = 32;

/// A method's name and a route's pattern.
pub type RouteLabels = (&'static str, &'static str);

/// What serves a GET.
#[derive(Clone, Copy)]
pub enum ReadSource {
    /// The value is a hash that identical requests share.
    NewJob(u32),
    Coalesced,
    Cache,
}

#[derive(Default)]
pub struct RouteStats {
    pub attempts: u64,
    /// Responses from the attempt of an identical request.
    pub coalesced: u64,
    pub cached: u64,
    recent_attempts: TimeSeries,
    /// The jobs that repeat one of the preceding window, which a cache could have saved.
    recent_repeats: TimeSeries,
    /// The hash and the slot of the latest different jobs, newest first.
    recent_reads: VecDeque<(u32, u64)>,
}

impl RouteStats {
    pub(super) fn record_attempt(&mut self, slot: u64) {
        self.attempts += 1;
        self.recent_attempts.increment(slot);
    }

    pub(super) fn record_read(&mut self, source: ReadSource, slot: u64) {
        match source {
            ReadSource::Coalesced => self.coalesced += 1,
            ReadSource::Cache => self.cached += 1,
            ReadSource::NewJob(hash) => {
                let index = self.recent_reads.iter().position(|&(other, _)| other == hash);
                let previous = index.and_then(|index| self.recent_reads.remove(index));
                if previous.is_some_and(|(_, previous_slot)| previous_slot + SLOTS_PER_WINDOW > slot) {
                    self.recent_repeats.increment(slot);
                }
                self.recent_reads.truncate(MAX_RECENT_READ_COUNT - 1);
                self.recent_reads.push_front((hash, slot));
            }
        }
    }

    /// The attempts in the window that ends with `slot`, and how many reads in it were repeats.
    pub(super) fn count_in_window(&self, slot: u64) -> [u32; 2] {
        [&self.recent_attempts, &self.recent_repeats].map(|series| series.get_window_sums(slot).pop().unwrap_or(0))
    }
}
