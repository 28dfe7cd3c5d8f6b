//! `waspy-proxy outbox list`: a row for each request, or for each item of a batch, as a table, CSV or JSON.
//! Rows are streamed, so any number fits in memory.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write, stdout};

use serde::Serialize;
use serde_json::Value;

use super::filter::sanitize_text;
use super::scan::Scan;
use super::spreadsheet::{CsvWriter, Delimiter};
use super::time::format_time;
use crate::cli::error::CommandError;
use crate::outbox::RequestReport;
use crate::waspy::to_text;

const COLUMNS: [&str; 13] = [
    "id",
    "state",
    "caller",
    "template",
    "to",
    "clientRef",
    "createdAt",
    "expiresAt",
    "endedAt",
    "attempts",
    "waspyStatus",
    "waspyId",
    "errorCode",
];
/// The table's columns, each as its index in `COLUMNS` and its minimum width.
const TABLE_COLUMNS: [(usize, usize); 10] =
    [(0, 36), (1, 9), (2, 10), (3, 16), (4, 15), (5, 16), (6, 0), (10, 11), (12, 9), (11, 0)];

#[derive(clap::Args)]
pub struct ListArgs {
    /// For a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// The CSV's separator; a spreadsheet whose locale has a decimal comma expects ';'
    #[arg(long, value_enum, default_value_t, requires = "csv", conflicts_with = "json")]
    delimiter: Delimiter,
    /// One array, with Waspy's responses
    #[arg(long)]
    json: bool,
}

/// One request, or one item of a batch.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ReportRow<'a> {
    id: String,
    state: &'static str,
    caller: String,
    template: Option<String>,
    to: Value,
    client_ref: Value,
    created_at: String,
    expires_at: String,
    ended_at: Option<String>,
    attempts: u32,
    waspy_status: Option<u16>,
    waspy_id: Value,
    error_code: Value,
    /// The body of Waspy's response, or the item's own result in it.
    #[serde(rename = "answer")]
    response: &'a Value,
}

/// Returns the number of rows.
pub async fn print(mut scan: Scan<'_>, ListArgs { csv, delimiter, json }: ListArgs) -> Result<u64, CommandError> {
    let mut out = BufWriter::with_capacity(64 << 10, stdout().lock());
    scan.hide_progress_beside_output();
    if csv {
        let mut writer = CsvWriter::new(out, delimiter)?;
        writer.write_row(&COLUMNS)?;
        let row_count = for_each_row(scan, |row| writer.write_row(&row.to_cells())).await?;
        writer.flush()?;
        return Ok(row_count);
    }
    let row_count;
    if json {
        let mut separator = "";
        out.write_all(b"[")?;
        let write_row = |row: ReportRow<'_>| {
            writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
            Ok(serde_json::to_writer(&mut out, &row)?)
        };
        row_count = for_each_row(scan, write_row).await?;
        out.write_all(b"\n]\n")?;
    } else {
        let time_width = format_time(0, scan.filter.time_zone.as_ref()).len();
        write_table_row(&mut out, &COLUMNS.map(Cow::from), time_width)?;
        row_count = for_each_row(scan, |row| write_table_row(&mut out, &row.to_cells(), time_width)).await?;
    }
    out.flush()?;
    Ok(row_count)
}

async fn for_each_row(
    mut scan: Scan<'_>,
    mut write_row: impl FnMut(ReportRow) -> io::Result<()>,
) -> Result<u64, CommandError> {
    // A batch that version 1 of the format stored has no template names, so the query cannot filter by them.
    scan.selection.filter.template.clear();
    let (filter, mut row_count) = (scan.filter, 0);
    let format_time = |time| format_time(time, filter.time_zone.as_ref());
    while let Some(rows) = scan.next_rows().await? {
        for (row, state) in rows {
            let RequestReport { response, messages, .. } = scan.store.build_report(&row);
            let body = response.as_ref().map_or_default(|stored| stored.json());
            for message in messages.into_iter().filter(|message| filter.matches_message(message)) {
                write_row(ReportRow {
                    id: row.id.to_string(),
                    state: state.name(),
                    caller: row.flow.caller.clone(),
                    template: message.template,
                    to: message.to,
                    client_ref: message.client_ref,
                    created_at: format_time(row.created),
                    expires_at: format_time(row.expires),
                    ended_at: row.ended.map(format_time),
                    attempts: row.progress.attempts,
                    waspy_status: response.as_ref().map(|stored| stored.status.as_u16()),
                    waspy_id: message.waspy_id,
                    error_code: message.error_code,
                    response: message.item_result.as_ref().unwrap_or(&body),
                })?;
                row_count += 1;
            }
        }
    }
    Ok(row_count)
}

impl ReportRow<'_> {
    /// In the order of `COLUMNS`.
    fn to_cells(&self) -> [Cow<'_, str>; 13] {
        [
            (&self.id).into(),
            self.state.into(),
            (&self.caller).into(),
            self.template.as_deref().unwrap_or_default().into(),
            to_text(&self.to),
            to_text(&self.client_ref),
            (&self.created_at).into(),
            (&self.expires_at).into(),
            self.ended_at.as_deref().unwrap_or_default().into(),
            self.attempts.to_string().into(),
            self.waspy_status.map_or_default(|status| status.to_string()).into(),
            to_text(&self.waspy_id),
            to_text(&self.error_code),
        ]
    }
}

fn write_table_row(out: &mut impl Write, cells: &[Cow<str>; 13], time_width: usize) -> io::Result<()> {
    let format_cell = |(index, width): (usize, usize)| {
        let width = if COLUMNS[index].ends_with("At") { time_width } else { width };
        format!("{:width$}", sanitize_text(&cells[index]))
    };
    let line = TABLE_COLUMNS.map(format_cell).join("  ");
    writeln!(out, "{}", line.trim_end())
}
