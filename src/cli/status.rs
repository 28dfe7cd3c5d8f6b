//! `waspy-proxy status`: the status page, for a terminal.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use super::admin_client;
use super::error::CommandError;
use crate::admin::completion::describe_completion;
use crate::admin::outbox::OutboxStatus;
use crate::admin::status::{AccountStatus, ProxyStatus};
use crate::admin::summary;
use crate::outbox::store::RequestState;

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print the JSON of /status
    #[arg(long)]
    json: bool,
}

pub async fn run(admin_listen: &str, StatusArgs { json }: StatusArgs) -> Result<(), CommandError> {
    let address = admin_listen;
    let body = admin_client::get_page(address, "/status").await?;
    let status = serde_json::from_slice(&body)
        .map_err(|error| format!("the server on {address} is not this version of the proxy: {error}"))?;
    let out = &mut io::stdout().lock();
    match if json { out.write_all(&body).and_then(|()| writeln!(out)) } else { print(out, &status) } {
        // The reader, such as `head`, has closed the pipe.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => Ok(printed?),
    }
}

fn print(out: &mut impl Write, status: &ProxyStatus) -> io::Result<()> {
    let shutdown_note = if status.ready { "" } else { ", shutting down" };
    writeln!(out, "waspy-proxy {}, up {}{shutdown_note}", status.version, format_millis(status.uptime_ms))?;
    status.accounts.iter().try_for_each(|account| print_account(out, account))?;
    status.outbox.iter().try_for_each(|outbox| print_outbox(out, outbox))
}

fn print_outbox(out: &mut impl Write, outbox: &OutboxStatus) -> io::Result<()> {
    writeln!(out, "\nOutbox: {} taken", bytesize::ByteSize(outbox.bytes))?;
    let rows = outbox.templates.iter().map(|row| {
        let [queued, sent, rejected, expired, cancelled, unknown] =
            RequestState::ALL.map(|state| row.count(state).to_string());
        let completion = describe_completion(row, None);
        let template = row.template.clone().unwrap_or("-".into());
        [template, row.account.clone(), queued, sent, rejected, expired, cancelled, unknown, completion]
    });
    print_table(
        out,
        ["TEMPLATE", "ACCOUNT", "QUEUED", "SENT", "REJECTED", "EXPIRED", "CANCELLED", "UNKNOWN", "COMPLETION"],
        rows,
    )
}

fn print_account(out: &mut impl Write, account: &AccountStatus) -> io::Result<()> {
    let AccountStatus { name, tokens_free, limit, attempts, retries, probes, rate_limited, .. } = account;
    writeln!(out, "\nAccount {name}: {tokens_free} of {limit} tokens free")?;
    account.summary.iter().chain(&account.tokens_note).try_for_each(|sentence| writeln!(out, "  {sentence}"))?;
    writeln!(out, "  Total: attempts {attempts}, retries {retries}, probes {probes}, 429s {rate_limited}.")?;

    let callers = account.callers.iter().map(|caller| {
        let total: u64 = caller.requests.values().sum();
        [caller.name.clone(), caller.used.to_string(), total.to_string(), caller.failed.to_string()]
    });
    print_table(out, ["CALLER", &format!("LAST {}", format_millis(account.window_ms)), "REQUESTS", "FAILED"], callers)?;

    let templates = account.templates.iter().map(|template| {
        let total: u64 = template.requests.values().sum();
        let (priority_class, wait) =
            (template.priority_class.clone().unwrap_or("-".into()), template.wait_ms.map_or("-".into(), format_millis));
        [template.name.clone(), total.to_string(), template.failed.to_string(), priority_class, wait]
    });
    print_table(out, ["TEMPLATE", "REQUESTS", "FAILED", "LATEST PRIORITY", "LATEST WAIT"], templates)?;

    let routes = account.routes.iter().map(|row| {
        let [used, coalesced, cached] = [row.used.into(), row.coalesced, row.cached].map(|count| count.to_string());
        [format!("{} {}", row.method, row.route), used, coalesced, cached]
    });
    print_table(out, ["ROUTE", &format!("LAST {}", format_millis(account.window_ms)), "COALESCED", "CACHED"], routes)?;
    let suggestions = account.routes.iter().filter_map(|row| Some([format!("  {}", row.suggested_cache.as_ref()?)]));
    print_table(out, ["cache:  # suggested for the routes that are polled often"], suggestions)?;

    let priority_classes = account.priority_classes.iter().map(|priority_class| {
        let [median, p95, maximum] =
            [priority_class.median_wait_ms, priority_class.p95_wait_ms, priority_class.longest_wait_ms]
                .map(|wait| wait.map_or("-".into(), format_millis));
        [priority_class.name.clone(), priority_class.waiting.to_string(), median, p95, maximum]
    });
    print_table(out, ["PRIORITY", "WAITING", "MEDIAN WAIT", "P95", "MAX"], priority_classes)?;

    let failures = account.recent_failures.iter().map(|failure| {
        let status = failure.status.map_or_default(|status| format!("{status} "));
        [
            failure.time.clone(),
            format!("{status}{}", failure.result),
            failure.count.to_string(),
            failure.caller.clone(),
            format!("{} {}", failure.method, failure.route),
            failure.template.clone().unwrap_or("-".into()),
            failure.request_id.clone(),
        ]
    });
    print_table(out, ["FAILED AT", "RESULT", "COUNT", "CALLER", "ROUTE", "TEMPLATE", "REQUEST ID"], failures)
}

/// Prints nothing if there are no rows.
fn print_table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default());
    writeln!(out)?;
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        writeln!(out, "{}", line.trim_end())
    })
}

fn format_millis(milliseconds: u64) -> String {
    summary::format_duration(Duration::from_millis(milliseconds))
}
