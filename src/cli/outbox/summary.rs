//! The counts by template and state, and each template's completion time.

use std::io::{Write, stdout};

use super::filter::{Filter, sanitize_text};
use super::scan::{Scan, count_selected_requests};
use crate::admin::completion::describe_completion;
use crate::admin::outbox::TemplateProgress;
use crate::admin::summary::describe_blocked;
use crate::cli::error::CommandError;
use crate::config::{Config, DEFAULT_ACCOUNT};
use crate::outbox::store::RequestState;
use crate::outbox::{EncryptedStore, TemplateCounts, clock, estimate_completions, sum_by_template};

pub async fn print(opened: &EncryptedStore, filter: &Filter, config: &Config) -> Result<(), CommandError> {
    let store = &opened.store;
    // If no proxy is running, no other process marks requests as expired.
    let mut overview = store.get_overview(clock::now(), 0, u32::MAX).await?;
    while overview.has_expired {
        store.expire_requests(clock::now()).await?;
        overview = store.get_overview(clock::now(), 0, u32::MAX).await?;
    }
    let completions = estimate_completions(overview.flows.iter(), &overview.rates, config.quota, clock::now());
    let mut templates = sum_by_template(overview.flows.iter(), &filter.to_request_filter(), &completions);
    if filter.has_row_conditions() {
        count_selected_requests(Scan::start(opened, filter).await?, &mut templates).await?;
    }
    templates.retain(|template| filter.state.is_none_or(|state| template.counts[state] > 0));

    let mut out = stdout().lock();
    if templates.is_empty() {
        writeln!(out, "No such requests are stored for {}.", store.upstream())?;
    } else {
        let width =
            templates.iter().map(|template| format_label(template).chars().count()).fold("template".len(), usize::max);
        let states: String = RequestState::ALL.map(|state| format!("{:>11}", state.name())).concat();
        writeln!(out, "{:width$}{states}  completion", "template")?;
        for template in &templates {
            let counts = RequestState::ALL.map(|state| format!("{:>11}", template.counts[state])).concat();
            let completion = describe_completion(&TemplateProgress::sum(&[template]), filter.time_zone.as_ref());
            writeln!(out, "{}", format!("{:width$}{counts}  {completion}", format_label(template)).trim_end())?;
        }
    }
    for template in &templates {
        for blocked in &template.blocked {
            writeln!(out, "{}", sanitize_text(&describe_blocked(template.template.as_deref(), &blocked.into())))?;
        }
    }
    for pause in overview.pauses {
        writeln!(out, "Paused: {}", super::change::format_flags(&pause))?;
    }
    Ok(())
}

fn format_label(template: &TemplateCounts) -> String {
    let name = template.template.as_deref().map_or("(no template)".into(), sanitize_text);
    if template.account == DEFAULT_ACCOUNT { name } else { format!("{name} on {}", template.account) }
}
