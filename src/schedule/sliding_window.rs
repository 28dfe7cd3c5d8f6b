//! A counter whose increments expire, grouped by expiry time.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::time::Time;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SlidingWindowCounter {
    slots: VecDeque<(Time, u32)>,
    /// Zero after deserialization. Such a counter is only passed to `merge`.
    #[serde(skip)]
    total: u64,
}

impl SlidingWindowCounter {
    pub fn add(&mut self, expiry: Time, count: u32) {
        match self.slots.back_mut() {
            Some((last, sum)) if *last == expiry => *sum = sum.saturating_add(count),
            _ => self.slots.insert(self.slots.partition_point(|&(time, _)| time <= expiry), (expiry, count)),
        }
        self.total += u64::from(count);
    }

    /// Undoes `add(expiry, 1)`. Does nothing if that count has expired.
    pub fn decrement(&mut self, expiry: Time) {
        let index = self.slots.partition_point(|&(time, _)| time < expiry);
        if let Some((_, count @ 1..)) = self.slots.get_mut(index).filter(|(time, _)| *time == expiry) {
            *count -= 1;
            self.total -= 1;
            if *count == 0 {
                self.slots.remove(index);
            }
        }
    }

    /// Raises the count that expires at `expiry` to at least `count`. This is for a count that is read with `peak`.
    pub fn raise(&mut self, expiry: Time, count: u32) {
        let current = self.slots.back().filter(|&&(last, _)| last == expiry).map_or(0, |&(_, sum)| sum);
        if count > current {
            self.add(expiry, count - current);
        }
    }

    /// Adds a peer's counter. `rebase` converts its times to this replica's clock.
    pub fn merge(&mut self, other: &Self, rebase: impl Fn(Time) -> Time) {
        self.slots.extend(other.slots().map(|(expiry, count)| (rebase(expiry), count)));
        self.slots.make_contiguous().sort();
        self.total += other.slots().map(|(_, count)| u64::from(count)).sum::<u64>();
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.slots.front().is_some_and(|&(expiry, _)| expiry <= now)
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((_, count)) = self.slots.pop_front_if(|(expiry, _)| *expiry <= now) {
            self.total = self.total.saturating_sub(count.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// The part of the total that expires later than `time`.
    pub fn sum_expiring_after(&self, time: Time) -> u64 {
        self.slots.iter().rev().take_while(|&&(expiry, _)| expiry > time).map(|&(_, count)| u64::from(count)).sum()
    }

    pub fn peak(&self) -> u32 {
        self.slots().map(|(_, count)| count).max().unwrap_or(0)
    }

    pub fn last_expiry(&self) -> Time {
        self.slots.back().map_or(Time::DISTANT_PAST, |&(expiry, _)| expiry)
    }

    /// When the total is first below `bound`.
    pub fn find_time_below(&self, bound: u64) -> Time {
        let mut remaining = self.total;
        let expiring = self.slots().take_while(|&(_, count)| {
            let before = remaining;
            remaining = remaining.saturating_sub(count.into());
            before >= bound
        });
        expiring.last().map_or(Time::DISTANT_PAST, |(expiry, _)| expiry)
    }

    /// Earliest first.
    pub fn slots(&self) -> impl Iterator<Item = (Time, u32)> {
        self.slots.iter().copied()
    }
}
