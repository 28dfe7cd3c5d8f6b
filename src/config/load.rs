//! Reads the settings from the file and the environment.

use std::path::Path;

use serde::de::IgnoredAny;

use super::callback::parse_callback_secret;
use super::error::{ConfigError, redact_words};
use super::field::{Field, Section, SectionSource};
use super::settings::{CallerSource, Config, ConfigSource};
use super::validate::validate_config;
use super::value::parse_encryption_key;
use super::variables::{CALLBACK_SECRET, Environment, OUTBOX_KEY};

impl Config {
    /// The defaults, overridden by `file`, overridden by the environment. An empty path counts as unset.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let env = Environment::from_process();
        load_source(file, &env)?.into_config(&env)
    }

    /// As `load`, but with no valid API keys and no callback, so that an operator's command needs none of their secrets.
    pub fn load_without_secrets(file: Option<&Path>) -> Result<Self, ConfigError> {
        let env = Environment::from_process();
        let mut source = load_source(file, &env)?;
        source.outbox.0.callback_url.0 = None;
        let callers = std::mem::take(&mut source.callers).into_value().unwrap_or_default();
        Ok(Self { callers, ..source.into_config(&env)? })
    }

    /// Only `admin_listen`, so that a client of the admin pages needs no secret.
    pub fn load_admin_listen(file: Option<&Path>) -> Result<String, ConfigError> {
        Ok(load_source(file, &Environment::from_process())?.resolve().admin_listen)
    }

    /// As `load`, for a running proxy. A drained pipe, or a file that an editor has truncated, would read as the
    /// defaults, so both are errors.
    pub fn load_for_reload(file: Option<&Path>) -> Result<Self, ConfigError> {
        let path = trim_path(file)
            .ok_or_else(|| ConfigError::new("the proxy was started without --config, so there is no file to read"))?;
        if path.exists() && !path.is_file() {
            return Err(build_file_error(path, "not a regular file, so it cannot be read again"));
        }
        let yaml = read_file(path)?;
        if matches!(serde_yaml::from_str::<Option<IgnoredAny>>(&normalize_yaml(&yaml)), Ok(None)) {
            return Err(build_file_error(path, "the file is empty or has only comments; write {} for the defaults"));
        }
        let env = Environment::from_process();
        let source = ConfigSource::from_yaml(&yaml).map_err(|error| build_file_error(path, error))?;
        source.apply_variables(&env)?.into_config(&env)
    }

    /// The defaults, overridden by `yaml`. The environment is read only for keys.
    pub fn from_yaml(yaml: &str) -> Result<Self, ConfigError> {
        ConfigSource::from_yaml(yaml)?.into_config(&Environment::from_process())
    }
}

impl ConfigSource {
    pub fn from_yaml(yaml: &str) -> Result<Self, ConfigError> {
        let yaml = &normalize_yaml(yaml);
        let Section(source) = serde_yaml::from_str(yaml).map_err(|error| ConfigError::from_yaml_error(&error, yaml))?;
        Ok(source)
    }

    pub fn apply_variables(mut self, env: &Environment) -> Result<Self, ConfigError> {
        for (key, setting) in self.list_scalars("") {
            if let Some((name, text)) = env.find_setting(&key)? {
                setting.set(text).map_err(|error| ConfigError::new(format!("{name}: {error}")))?;
            }
        }
        Ok(self)
    }

    pub fn into_config(mut self, env: &Environment) -> Result<Config, ConfigError> {
        for (index, Section(caller)) in self.callers.0.iter_mut().flatten().enumerate() {
            caller.resolve_key(env).map_err(|error| ConfigError::new(format!("callers[{index}]: {error}")))?;
        }
        let keys: Vec<_> = self.list_scalars("").into_iter().map(|(key, _)| key).collect();
        let mut config = self.resolve();
        let key_variables: Vec<_> = config.callers.iter().filter_map(|caller| caller.key_env.as_deref()).collect();
        config.warnings = env.list_warnings(&keys, &key_variables);
        let outbox_key = env.get(OUTBOX_KEY).map(parse_encryption_key).transpose();
        config.outbox.key = outbox_key.map_err(|error| ConfigError::new(format!("{OUTBOX_KEY}: {error}")))?;
        if config.iter_callback_urls().next().is_some() {
            config.outbox.callback_secret = parse_callback_secret(env.get(CALLBACK_SECRET))
                .map_err(|error| ConfigError::new(format!("{CALLBACK_SECRET}: {error}")))?;
        }
        validate_config(&config).map_err(ConfigError::new)?;
        Ok(config)
    }
}

impl CallerSource {
    /// Checks the required fields, and computes `key_sha256` from `key_env`.
    fn resolve_key(&mut self, env: &Environment) -> Result<(), String> {
        let name = self.name.0.as_ref().ok_or("has no name; add one, like `name: crm`")?;
        match (&self.key_env.0, self.key_sha256.0) {
            (None, Some(_)) => {}
            (Some(variable), None) => {
                let unset_error = || format!("the variable {variable} is not set; set it to the API key of {name:?}");
                self.key_sha256.0 = Some(env.get(variable).and_then(hash_api_key).ok_or_else(unset_error)?);
            }
            _ => return Err(format!("{name:?} needs one key; give it either key_env or key_sha256")),
        }
        Ok(())
    }
}

/// Hashes the last word of `text`, which ignores a `Bearer ` prefix and a trailing newline.
fn hash_api_key(text: &str) -> Option<[u8; 32]> {
    let key = text.split_whitespace().next_back()?;
    ring::digest::digest(&ring::digest::SHA256, key.as_bytes()).as_ref().try_into().ok()
}

fn load_source(file: Option<&Path>, env: &Environment) -> Result<ConfigSource, ConfigError> {
    let parse_file = |path| ConfigSource::from_yaml(&read_file(path)?).map_err(|error| build_file_error(path, error));
    trim_path(file).map(parse_file).transpose()?.unwrap_or_default().apply_variables(env)
}

/// `file` without surrounding whitespace, or `None` if that is empty.
fn trim_path(file: Option<&Path>) -> Option<&Path> {
    let file = file.map(|path| path.to_str().map_or(path, |text| Path::new(text.trim())));
    file.filter(|path| !path.as_os_str().is_empty())
}

fn read_file(path: &Path) -> Result<String, ConfigError> {
    std::fs::read_to_string(path).map_err(|error| {
        build_file_error(path, format!("cannot read it: {error}; point --config at a YAML file saved as UTF-8"))
    })
}

fn build_file_error(path: &Path, message: impl std::fmt::Display) -> ConfigError {
    ConfigError::new(format!("{}: {message}", redact_words(&path.to_string_lossy())))
}

/// Strips a byte order mark, which the parser counts as indentation, and quotes `listen: [::1]:8120`, which it reads
/// as a malformed sequence.
fn normalize_yaml(yaml: &str) -> String {
    let quote_address = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["listen:" | "admin_listen:", address, ..] if address.starts_with('[') && address.contains("]:") => {
            line.replacen(address, &format!("'{address}'"), 1)
        }
        _ => line.into(),
    };
    yaml.trim_start_matches('\u{feff}').split_inclusive('\n').map(quote_address).collect()
}
