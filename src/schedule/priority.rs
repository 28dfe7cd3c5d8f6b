//! The three priority classes that users see, and the priority queues that serve them.

use std::ops::{Index, IndexMut};

/// A request's priority, which the status, the metrics and the log call its rank. Higher priorities sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PriorityClass {
    LowVolume,
    Live,
    Bulk,
}

impl PriorityClass {
    pub const ALL: [Self; 3] = [Self::LowVolume, Self::Live, Self::Bulk];

    pub fn name(self) -> &'static str {
        match self {
            Self::LowVolume => "light",
            Self::Live => "live",
            Self::Bulk => "bulk",
        }
    }
}

/// A queue of flows that wait for a token. `Flow::iter_queues` selects a flow's queues, and `QuotaView` their grant times.
/// A flow is in every queue that it qualifies for, so it falls back on a lower one when a higher one is at its cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PriorityQueueId {
    /// Flows that use fewer than `quota.reserve` tokens a window, such as login codes.
    LowVolume,
    /// Chat, and what is marked `live`.
    Live,
    /// Other flows below the campaign threshold, such as order confirmations.
    MediumVolume,
    /// Reads below the campaign threshold, such as a bot's lookups.
    LowVolumeRead,
    /// Reads of any volume, at a minimum rate, so that they do not time out while bulk waits for its headroom.
    PacedRead,
    Bulk,
}

impl PriorityQueueId {
    /// In the order in which they are served.
    pub const ALL: [Self; 6] =
        [Self::LowVolume, Self::Live, Self::MediumVolume, Self::LowVolumeRead, Self::PacedRead, Self::Bulk];

    pub fn get_class(self) -> PriorityClass {
        match self {
            Self::LowVolume => PriorityClass::LowVolume,
            Self::Live | Self::MediumVolume | Self::LowVolumeRead => PriorityClass::Live,
            Self::PacedRead | Self::Bulk => PriorityClass::Bulk,
        }
    }
}

/// One `T` for each priority queue.
#[derive(Default)]
pub(super) struct PerQueue<T>([T; PriorityQueueId::ALL.len()]);

impl<T> Index<PriorityQueueId> for PerQueue<T> {
    type Output = T;
    fn index(&self, queue_id: PriorityQueueId) -> &T {
        &self.0[queue_id as usize]
    }
}

impl<T> IndexMut<PriorityQueueId> for PerQueue<T> {
    fn index_mut(&mut self, queue_id: PriorityQueueId) -> &mut T {
        &mut self.0[queue_id as usize]
    }
}
