//! `waspy-proxy outbox`: inspects and modifies stored requests. It accesses the store, with or without a running proxy.

mod change;
mod filter;
mod list;
mod scan;
mod spreadsheet;
mod suggest;
mod summary;
mod time;

use std::io::{self, ErrorKind, Write, stderr};

use self::filter::Filter;
use self::scan::Scan;
use super::error::CommandError;
use crate::config::{self, Config};
use crate::outbox::{self, EncryptedStore};

#[derive(clap::Args)]
pub struct OutboxArgs {
    #[command(flatten)]
    filter: Filter,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a row for each request
    List(list::ListArgs),
    /// Pause queued requests and those that arrive later; they still expire
    Pause(Scope),
    /// Resume paused requests
    Resume(Scope),
    /// End requests that are queued
    Cancel(ChangeArgs),
    /// Queue expired and rejected requests again; cancelled or unknown ones only with --state
    Retry(ChangeArgs),
}

#[derive(clap::Args)]
struct Scope {
    /// Every request, without a filter
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
struct ChangeArgs {
    #[command(flatten)]
    scope: Scope,
    /// Print what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(config: &Config, OutboxArgs { filter, action }: OutboxArgs) -> Result<(), CommandError> {
    if let Some(
        Action::Pause(scope)
        | Action::Resume(scope)
        | Action::Cancel(ChangeArgs { scope, .. })
        | Action::Retry(ChangeArgs { scope, .. }),
    ) = &action
        && !scope.all
        && filter.is_empty()
    {
        return Err("choose the requests with a filter such as --template, --caller or --to, or say --all".into());
    }
    // A command that created an empty store would hide a wrong path, or a wrong user.
    if let config::StoreLocation::File(path) = outbox::find_store_location(config)?
        && !outbox::may_store_exist(config)
    {
        let path = path.display();
        return Err(format!(
            "there is no outbox at {path}: nothing has been stored yet, or this is not the proxy's user and settings"
        )
        .into());
    }
    let encrypted_store = open_store(config, action.as_ref(), &filter).await?;
    let result = run_action(&encrypted_store, action, &filter, config).await;
    match result.and(encrypted_store.close().await.map_err(Into::into)) {
        // The reader, such as `head`, has closed the pipe.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            Ok(())
        }
        result => result,
    }
}

/// A command that only reads needs no write access, unless the search index is incomplete.
async fn open_store(config: &Config, action: Option<&Action>, filter: &Filter) -> Result<EncryptedStore, CommandError> {
    let uses_index = filter.iter_terms().next().is_some();
    if let None
    | Some(
        Action::List(_)
        | Action::Cancel(ChangeArgs { dry_run: true, .. })
        | Action::Retry(ChangeArgs { dry_run: true, .. }),
    ) = action
    {
        let opened = EncryptedStore::open_read_only(config).await?;
        if !uses_index || opened.store.get_unindexed_bound().await?.is_none() {
            return Ok(opened);
        }
        opened.close().await?;
    }
    let opened = EncryptedStore::open(config).await?;
    if uses_index {
        scan::index_migrated_requests(&opened).await?;
    }
    Ok(opened)
}

async fn run_action(
    opened: &EncryptedStore,
    action: Option<Action>,
    filter: &Filter,
    config: &Config,
) -> Result<(), CommandError> {
    let (store, start_scan) = (&opened.store, || Scan::start(opened, filter));
    let match_count = match action {
        None => summary::print(opened, filter, config).await.map(|()| None),
        Some(Action::Pause(_)) => change::pause(store, filter, config).await.map(|()| None),
        Some(Action::Resume(_)) => change::resume(store, filter).await.map(|()| None),
        Some(Action::List(args)) => list::print(start_scan().await?, args).await.map(Some),
        Some(Action::Cancel(args)) => change::cancel(start_scan().await?, args.dry_run).await.map(Some),
        Some(Action::Retry(args)) => change::retry(start_scan().await?, args.dry_run, config).await.map(Some),
    }?;
    if match_count == Some(0) && !filter.is_empty() {
        writeln!(stderr(), "The filter matches no request that this command applies to.")?;
    }
    if match_count.is_none_or(|count| count == 0) {
        suggest::print_nearest_names(store, filter).await?;
    }
    Ok(())
}
