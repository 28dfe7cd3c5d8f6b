//! Locates the configured store, and opens it with its key.

use std::env;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use hex::FromHex;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use tokio::time::timeout;

use super::cipher::{Part, StoreCipher, generate_random_bytes};
use super::files::create_private_file;
use super::format::{self, StoredRequest, StoredResponse};
use super::hashes::hash_encryption_key;
use super::store::{Database, PostgresDatabase, Row, SqliteDatabase, Store, StoreError};
use crate::config::{self, Config, PostgresUrl, format_authority};
use crate::postgres::PostgresEndpoint;
use crate::upstream::tls;

/// Limits the delay that a stalled disk adds to the exit.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The platforms that have no persistent local disk, by an environment variable that they set.
const EPHEMERAL_PLATFORMS: [(&str, &str); 4] = [
    ("K_SERVICE", "Cloud Run"),
    ("CLOUD_RUN_JOB", "Cloud Run"),
    ("CLOUD_RUN_WORKER_POOL", "Cloud Run"),
    ("DYNO", "Heroku"),
];

/// A store and its cipher.
pub struct EncryptedStore {
    pub store: Store,
    pub(super) cipher: StoreCipher,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AccessMode {
    ReadOnly,
    ReadWrite,
}

impl EncryptedStore {
    /// Opens the store, and creates it and its key file if they do not exist.
    pub async fn open(config: &Config) -> Result<Self, StoreError> {
        Self::open_with_mode(config, AccessMode::ReadWrite).await
    }

    /// Opens an existing store for reading. It writes only if a migration is pending.
    pub async fn open_read_only(config: &Config) -> Result<Self, StoreError> {
        Self::open_with_mode(config, AccessMode::ReadOnly).await
    }

    /// Closes the store, so that a SQLite file is complete without its `-wal` file. It is the last call before an exit.
    pub async fn close(&self) -> Result<(), StoreError> {
        let result = timeout(CLOSE_TIMEOUT, self.store.close()).await;
        result.unwrap_or_else(|_| Err(StoreError::Failed(format!("timed out after {CLOSE_TIMEOUT:?}")))).map_err(
            |cause| StoreError::Failed(format!("could not close the outbox's store, so keep its -wal file: {cause}")),
        )
    }

    /// Replaces the API key of a row that has not been claimed since it was read, and returns whether it did.
    pub(super) async fn replace_api_key(&self, row: &Row, authorization: HeaderValue) -> Result<bool, StoreError> {
        let Some(mut request) = self.decrypt_request(row) else {
            return Err(StoreError::Failed(format!("the stored request {} is corrupt", row.id)));
        };
        request.metadata.first_api_key_id = Some(request.get_owner_ids()[0]);
        request.headers.insert(AUTHORIZATION, authorization);
        self.store.replace_request(row, self.cipher.seal(row.id, Part::Request, request.encode())?).await
    }

    /// A store that is already open, with its encryption key.
    pub fn new(store: Store, secret: &[u8; 32]) -> Self {
        Self { store, cipher: StoreCipher::new(secret) }
    }

    /// Decrypts a row's request. Returns `None` if it is corrupt.
    pub fn decrypt_request(&self, row: &Row) -> Option<StoredRequest> {
        format::decode_request(self.cipher.open(row.id, Part::Request, &row.request)?)
    }

    /// Decrypts Waspy's last response to a row's request, if there is one.
    pub fn decrypt_response(&self, row: &Row) -> Option<StoredResponse> {
        format::decode_response(self.cipher.open(row.id, Part::Response, &row.response)?)
    }

    async fn open_with_mode(config: &Config, mode: AccessMode) -> Result<Self, StoreError> {
        let location = find_store_location(config)?;
        let url = &config.upstream.url;
        let upstream = format!("{}://{}", url.scheme_str().unwrap_or_default(), format_authority(url));
        let store = Store::new(
            open_database(&location, config, mode).await?,
            upstream,
            i64::from_ne_bytes(generate_random_bytes()?),
        );
        let stored_key_hash = store.get_key_hash().await?;
        let (secret, key_source) = match (config.outbox.key, &location) {
            (Some(secret), _) => (secret, "WASPY_PROXY_OUTBOX_KEY".into()),
            (None, config::StoreLocation::File(path)) => {
                let path = path.with_added_extension("key");
                (load_key_file(&path, stored_key_hash.is_none())?, path.display().to_string())
            }
            (None, config::StoreLocation::Postgres(_)) => {
                unreachable!("the configuration requires a key for PostgreSQL")
            }
        };
        let cipher = StoreCipher::new(&secret);
        let key_hash = hash_encryption_key(&cipher);
        let is_matching_key = match stored_key_hash {
            Some(stored_key_hash) => stored_key_hash == key_hash,
            None => mode == AccessMode::ReadOnly || store.adopt_key(&key_hash).await?,
        };
        if !is_matching_key {
            return Err(StoreError::Unusable(format!(
                "the key in {key_source} is not the one that the outbox's store was made with; give it that key"
            )));
        }
        Ok(Self { store, cipher })
    }
}

/// Returns `outbox.store`, or else a file in the user's state directory that is named after the upstream.
pub fn find_store_location(config: &Config) -> Result<config::StoreLocation, StoreError> {
    if let Some(store) = &config.outbox.store {
        return Ok(store.clone());
    }
    let directory = find_state_directory().ok_or_else(|| {
        StoreError::Failed(
            "the outbox has no default store here, because no disk is known to be persistent; \
             set outbox.store (WASPY_PROXY_OUTBOX_STORE) to a file on a volume or to a postgres:// URL"
                .into(),
        )
    })?;
    let is_reserved = |character: char| !character.is_ascii_alphanumeric() && character != '.';
    let file_stem = format_authority(&config.upstream.url).replace(is_reserved, "-");
    Ok(config::StoreLocation::File(directory.join("waspy-proxy").join(file_stem + ".db")))
}

/// Whether there may be stored requests. It is always true for PostgreSQL, where finding out needs a connection.
pub fn may_store_exist(config: &Config) -> bool {
    match find_store_location(config) {
        Ok(config::StoreLocation::File(path)) => path.exists(),
        Ok(config::StoreLocation::Postgres(_)) => true,
        Err(_) => false,
    }
}

/// Returns a warning if `outbox.store` is a file on a platform that has no persistent local disk.
pub fn check_store_durability(config: &Config) -> Option<String> {
    let Some(config::StoreLocation::File(path)) = &config.outbox.store else { return None };
    Some(format!(
        "outbox.store is the file {}, and {} has no persistent local disk: stored requests are lost when the instance \
         stops; set outbox.store to a postgres:// URL",
        path.display(),
        detect_ephemeral_platform()?,
    ))
}

async fn open_database(
    location: &config::StoreLocation,
    config: &Config,
    mode: AccessMode,
) -> Result<Rc<dyn Database>, StoreError> {
    Ok(match (location, mode) {
        (config::StoreLocation::File(path), AccessMode::ReadWrite) => Rc::new(SqliteDatabase::open(path).await?),
        (config::StoreLocation::File(path), AccessMode::ReadOnly) => {
            Rc::new(SqliteDatabase::open_read_only(path).await?)
        }
        (config::StoreLocation::Postgres(url), AccessMode::ReadWrite) => {
            Rc::new(PostgresDatabase::new(build_server(url, config)?))
        }
        (config::StoreLocation::Postgres(url), AccessMode::ReadOnly) => {
            Rc::new(PostgresDatabase::new(build_server(url, config)?.require_existing_tables()))
        }
    })
}

fn build_server(url: &PostgresUrl, config: &Config) -> Result<PostgresEndpoint, StoreError> {
    let tls = tls::build_client_config(&config.upstream).map_err(|error| StoreError::Unusable(error.to_string()))?;
    PostgresEndpoint::new(url, tls).map_err(|error| StoreError::Unusable(error.to_string()))
}

fn detect_ephemeral_platform() -> Option<&'static str> {
    EPHEMERAL_PLATFORMS.into_iter().find_map(|(variable, platform)| env::var_os(variable).map(|_| platform))
}

fn find_state_directory() -> Option<PathBuf> {
    // Kubernetes has persistent volumes, but a container's own file system is not one.
    if detect_ephemeral_platform().is_some() || env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        return None;
    }
    // Docker sets `HOME` to `/` for a user without a home directory, such as the image's.
    let read_directory =
        |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute() && path.parent().is_some());
    read_directory("XDG_STATE_HOME")
        .or_else(|| read_directory("LOCALAPPDATA"))
        .or_else(|| Some(read_directory("HOME")?.join(".local/state")))
}

/// Creates the key file only for a store that has never had a key.
fn load_key_file(path: &Path, is_new_store: bool) -> Result<[u8; 32], StoreError> {
    let name = path.display();
    if is_new_store && !path.exists() {
        let text = hex::encode(generate_random_bytes::<32>()?) + "\n";
        create_private_file(path, text.as_bytes())
            .map_err(|error| StoreError::Failed(format!("could not create {name}: {error}")))?;
    }
    let text = std::fs::read(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => StoreError::Unusable(format!(
            "the outbox's key file {name} is missing; restore it or set WASPY_PROXY_OUTBOX_KEY. \
             Without the key the store cannot be decrypted; move it away to start with an empty outbox"
        )),
        _ => StoreError::Unusable(format!("could not read the outbox's key file {name}: {error}")),
    })?;
    FromHex::from_hex(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii()).map_err(|_| {
        StoreError::Unusable(format!("the outbox's key file {name} must contain 64 hex digits; restore it"))
    })
}
