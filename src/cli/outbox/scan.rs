//! Visits the requests that a command selects, oldest first and a range at a time, with a progress bar on a terminal.

use std::collections::HashMap;
use std::io::{IsTerminal, stdout};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::filter::Filter;
use crate::cli::error::CommandError;
use crate::outbox::store::{RequestState, Row, RowSelection, SequenceRange, StateCounts, StoreError};
use crate::outbox::{EncryptedStore, TemplateCounts, clock};

pub struct Scan<'a> {
    pub store: &'a EncryptedStore,
    pub filter: &'a Filter,
    pub selection: RowSelection,
    ranges: Ranges,
    pub progress: ProgressBar,
}

enum Ranges {
    /// The whole store, of which this range was the last one returned.
    All(Option<SequenceRange>),
    /// The `seq` of each remaining match of the search index, newest first.
    Indexed(Vec<i64>),
}

impl<'a> Scan<'a> {
    pub async fn start(store: &'a EncryptedStore, filter: &'a Filter) -> Result<Self, CommandError> {
        let selection = filter.to_row_selection()?;
        let ranges = match filter.iter_terms().next() {
            Some(term) => Ranges::Indexed(store.find_sequences(&term, [""; 2], i64::MAX, usize::MAX).await?),
            None => Ranges::All(None),
        };
        Ok(Self { store, filter, selection, ranges, progress: create_progress_bar("") })
    }

    /// For a command that prints rows, which the bar would overwrite on the same terminal.
    pub fn hide_progress_beside_output(&mut self) {
        if stdout().is_terminal() {
            self.progress = ProgressBar::hidden();
        }
    }

    pub async fn next_range(&mut self) -> Result<Option<SequenceRange>, StoreError> {
        let (range, remaining_count) = match &mut self.ranges {
            Ranges::Indexed(sequences) => (sequences.pop().map(SequenceRange::from_sequence), sequences.len() as u64),
            Ranges::All(previous) => {
                *previous = self.store.store.get_next_range(*previous).await?;
                (*previous, previous.map_or(0, SequenceRange::get_remaining_count))
            }
        };
        set_remaining_count(&self.progress, remaining_count);
        Ok(range)
    }

    /// The next range's requests that match by flow, time and state, each with its current state and end time.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<(Row, RequestState)>>, StoreError> {
        let Some(range) = self.next_range().await? else { return Ok(None) };
        let (rows, now) = (self.store.store.list_rows(range, &self.selection).await?, clock::now());
        let rows = rows.into_iter().map(|row| {
            let (state, ended) = row.get_state(now);
            (Row { ended, ..row }, state)
        });
        Ok(Some(rows.filter(|&(_, state)| self.filter.state.is_none_or(|selected| selected == state)).collect()))
    }

    pub fn match_messages(&self, row: &Row) -> MessageMatch {
        if !self.filter.has_message_conditions() {
            return MessageMatch::All;
        }
        let messages = self.store.build_report(row).messages;
        match messages.iter().filter(|message| self.filter.matches_message(message)).count() {
            0 => MessageMatch::None,
            count if count < messages.len() => MessageMatch::Some,
            _ => MessageMatch::All,
        }
    }
}

/// How many of a request's messages `--to`, `--client-ref` and `--error-code` select.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MessageMatch {
    None,
    /// It is a batch that has other messages too.
    Some,
    All,
}

/// Replaces the counts of `templates` with those of the selected requests, and removes the templates that have none.
pub async fn count_selected_requests(
    mut scan: Scan<'_>,
    templates: &mut Vec<TemplateCounts>,
) -> Result<(), StoreError> {
    let mut counts = HashMap::<_, StateCounts>::new();
    while let Some(rows) = scan.next_rows().await? {
        for (row, state) in rows.into_iter().filter(|(row, _)| scan.match_messages(row) != MessageMatch::None) {
            counts.entry((row.flow.get_template_label(), row.flow.account)).or_default()[state] += 1;
        }
    }
    templates.retain_mut(|template| {
        template.counts = counts.remove(&(template.template.clone(), template.account.clone())).unwrap_or_default();
        template.counts.total() > 0
    });
    Ok(())
}

/// Completes the search index of a migrated store. A running proxy does the same, so this is rarely needed.
pub async fn index_migrated_requests(store: &EncryptedStore) -> Result<(), StoreError> {
    let progress = create_progress_bar("indexing the requests of an earlier release ");
    while let Some(bound) = store.index_migrated_range().await? {
        set_remaining_count(&progress, bound.unsigned_abs());
    }
    Ok(())
}

/// It is drawn on stderr if that is a terminal, and erased when it is dropped.
fn create_progress_bar(label: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg}{bar:30} {percent}%, {eta} left");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// The first count is taken for the total.
fn set_remaining_count(progress: &ProgressBar, remaining_count: u64) {
    match progress.length() {
        Some(total) => progress.set_position(total.saturating_sub(remaining_count)),
        None if remaining_count > 0 => progress.set_length(remaining_count),
        None => {}
    }
}
