//! The one estimate of when stored requests will have been sent, used for admission, the status and the commands.
//!
//! As in the scheduler, the callers of an account take turns, and so do the flows of one caller. A flow takes no turn
//! while its send window is closed.

use std::collections::BTreeMap;

use super::clock::millis;
use super::store::Millis;
use crate::config::QuotaConfig;
use crate::send_window::SendWindow;

/// Bounds the work of one estimate. It is a year of four daily windows.
const MAX_PERIOD_COUNT: usize = 3000;

/// How fast an account sends stored requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DrainRate {
    pub requests_per_hour: f64,
}

impl DrainRate {
    const HOUR: f64 = 3_600_000.0;

    pub fn new(request_count: u64, duration: Millis) -> Self {
        Self { requests_per_hour: request_count as f64 * Self::HOUR / duration.max(1) as f64 }
    }

    /// The rate with the whole quota.
    pub fn from_quota(quota: QuotaConfig) -> Self {
        Self::new(quota.limit.into(), millis(quota.window))
    }

    /// Clamped as by `millis`.
    pub fn get_send_time(self, request_count: f64) -> Millis {
        ((request_count * Self::HOUR / self.requests_per_hour).round() as Millis).min(1 << 50)
    }

    fn get_request_count(self, duration: Millis) -> f64 {
        self.requests_per_hour * duration as f64 / Self::HOUR
    }
}

/// The requests that one flow has to send.
pub struct FlowBacklog<'a> {
    pub caller: &'a str,
    pub request_count: u64,
    pub window: SendWindow,
}

/// When each of an account's `backlogs` will have drained. `None` if that is beyond the estimate's reach.
pub fn estimate_completion_times(backlogs: &[FlowBacklog], rate: DrainRate, now: Millis) -> Vec<Option<Millis>> {
    let mut remaining: Vec<_> = backlogs.iter().map(|backlog| backlog.request_count as f64).collect();
    let (mut times, mut start) = (vec![None; backlogs.len()], now);
    // In each period no window opens or closes.
    for _ in 0..MAX_PERIOD_COUNT {
        let (mut open_flows, mut end) = (BTreeMap::<_, Vec<_>>::new(), Millis::MAX);
        for (index, backlog) in backlogs.iter().enumerate().filter(|&(index, _)| times[index].is_none()) {
            let (is_open, change_time) = backlog.window.get_state(start);
            end = end.min(change_time);
            if is_open {
                open_flows.entry(backlog.caller).or_default().push(index);
            }
        }
        let build_queues = |indexes: &Vec<usize>| RoundRobin::new(indexes.iter().map(|&index| remaining[index]));
        let flow_queues: Vec<_> = open_flows.values().map(build_queues).collect();
        let caller_queues = RoundRobin::new(flow_queues.iter().map(|flows| flows.total));
        let capacity = rate.get_request_count(end.saturating_sub(start));
        for (indexes, flows) in open_flows.values().zip(&flow_queues) {
            let sent_count = flows.count_rounds(caller_queues.count_rounds(capacity));
            for &index in indexes {
                let required = caller_queues.count_requests(flows.count_requests(remaining[index]));
                times[index] = (required <= capacity).then(|| start + rate.get_send_time(required));
                remaining[index] = (remaining[index] - sent_count).max(0.0);
            }
        }
        if end == Millis::MAX {
            break;
        }
        start = end;
    }
    times
}

/// Queues that each send one request in a round. With lengths of 100 and 1,000, 100 rounds take 200 requests, and
/// 1,000 rounds take 1,100.
struct RoundRobin {
    /// Ascending, each with the sum of those before it.
    lengths: Vec<(f64, f64)>,
    total: f64,
}

impl RoundRobin {
    fn new(lengths: impl Iterator<Item = f64>) -> Self {
        let (mut lengths, mut total) = (Vec::from_iter(lengths.map(|length| (length, 0.0))), 0.0);
        lengths.sort_unstable_by(|one, other| one.0.total_cmp(&other.0));
        for (length, sum) in &mut lengths {
            (*sum, total) = (total, total + *length);
        }
        Self { lengths, total }
    }

    fn count_requests(&self, round_count: f64) -> f64 {
        let drained_count = self.lengths.partition_point(|&(length, _)| length < round_count);
        let to_count = |&(_, sum): &(f64, f64)| sum + round_count * (self.lengths.len() - drained_count) as f64;
        self.lengths.get(drained_count).map_or(self.total, to_count)
    }

    /// The inverse of `count_requests`. It is infinite if every queue drains.
    fn count_rounds(&self, request_count: f64) -> f64 {
        let drained_count = self.lengths.partition_point(|&(length, _)| self.count_requests(length) < request_count);
        let to_count = |&(_, sum): &(f64, f64)| (request_count - sum) / (self.lengths.len() - drained_count) as f64;
        self.lengths.get(drained_count).map_or(f64::INFINITY, to_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Millis = 60_000;

    /// The completion times in minutes, from 00:00 UTC at one request a minute.
    fn estimate_minutes<const N: usize>(flows: [(&str, u64, &str); N]) -> Vec<Option<Millis>> {
        let backlogs = flows.map(|(caller, request_count, text)| FlowBacklog {
            caller,
            request_count,
            window: SendWindow::decode(text),
        });
        let times = estimate_completion_times(&backlogs, DrainRate::new(1, MINUTE), 0);
        times.into_iter().map(|time| Some(time? / MINUTE)).collect()
    }

    #[test]
    fn callers_take_turns_and_so_do_their_flows() {
        assert_eq!(estimate_minutes([("a", 1000, ""), ("a", 100, ""), ("a", 0, "")]), [1100, 200, 0].map(Some));
        assert_eq!(estimate_minutes([("a", 100, ""), ("a", 900, ""), ("b", 100, "")]), [300, 1100, 200].map(Some));
    }

    #[test]
    fn drained_flow_leaves_its_turns_to_others_within_a_period() {
        let flows = [("a", 10, ""), ("a", 100, ""), ("a", 5, "UTC 01:00-02:00")];
        assert_eq!(estimate_minutes(flows), [20, 115, 70].map(Some));
    }

    #[test]
    fn closed_flow_leaves_its_turns_to_others() {
        // 60 alone and 30 beside the other by 02:00. The other has 30 left for the next day.
        assert_eq!(estimate_minutes([("a", 100, ""), ("a", 60, "UTC 01:00-02:00")]), [130, 25 * 60 + 30].map(Some));
        assert_eq!(estimate_minutes([("a", 9, ""), ("a", 1, "UTC 01:00-02:00\nUTC 03:00-04:00")]), [Some(9), None]);
    }
}
