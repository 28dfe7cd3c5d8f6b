//! Explains why a filter matches nothing.

use std::collections::BTreeSet;
use std::io::{Write, stderr};

use super::filter::{Filter, sanitize_text};
use crate::classify::TEMPLATE_SEPARATOR;
use crate::cli::error::CommandError;
use crate::outbox::clock;
use crate::outbox::store::Store;

/// For a `--template` or `--caller` that no stored request has, says so and names the nearest one that is stored.
pub async fn print_nearest_names(store: &Store, filter: &Filter) -> Result<(), CommandError> {
    let flows = store.get_overview(clock::now(), 0, u32::MAX).await?.flows;
    let templates = flows.iter().flat_map(|stored| stored.flow.template.split(TEMPLATE_SEPARATOR));
    let templates: BTreeSet<_> = templates.filter(|name| !name.is_empty()).collect();
    let callers = flows.iter().map(|stored| &*stored.flow.caller).collect();
    for (kind, selected, names) in [("template", &filter.template, templates), ("caller", &filter.caller, callers)] {
        let Some(selected) = selected.as_deref().filter(|selected| !names.contains(selected)) else { continue };
        let nearest =
            names.iter().min_by_key(|name| strsim::osa_distance(&name.to_lowercase(), &selected.to_lowercase()));
        let suggestion = nearest.map_or_default(|name| format!("; the nearest is \"{}\"", sanitize_text(name)));
        writeln!(stderr(), "No stored request has the {kind} \"{}\"{suggestion}.", sanitize_text(selected))?;
    }
    Ok(())
}
