//! The environment's variables: which one sets a key, and the warning for one that sets nothing.

use std::collections::BTreeMap;

use super::error::ConfigError;

const PREFIX: &str = "WASPY_PROXY_";
/// It has no key in the file, which is often checked in.
pub const OUTBOX_KEY: &str = "WASPY_PROXY_OUTBOX_KEY";
pub const CALLBACK_SECRET: &str = "WASPY_PROXY_OUTBOX_CALLBACK_SECRET";
/// Variables that are named like a setting's, though the file has no such key.
const VARIABLE_ONLY_KEYS: [&str; 3] = ["config", "outbox.key", "outbox.callback_secret"];
/// The most used keys also have a variable with a shorter name.
const SHORT_NAMES: [(&str, &str); 4] = [
    ("upstream.url", "upstream"),
    ("quota.limit", "limit"),
    ("quota.window", "window"),
    ("queue.max_wait", "max_wait"),
];

/// Variables by name. An empty one counts as unset, so it is left out.
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// The variables that this process was started with.
    pub fn from_process() -> Self {
        Self::new(
            std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into())),
        )
    }

    pub fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        Self(trimmed.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The name and the value of the variable that sets `key`, if one does.
    pub fn find_setting(&self, key: &str) -> Result<Option<(String, &str)>, ConfigError> {
        let mut set = list_variable_names(key).filter_map(|name| self.get(&name).map(|value| (name, value)));
        match (set.next(), set.next()) {
            (Some((long, one)), Some((short, other))) if one != other => {
                Err(ConfigError::new(format!("{long} and {short} both set {key}, and they differ; unset one")))
            }
            (first, _) => Ok(first),
        }
    }

    /// A warning for each variable that has `PREFIX`, yet sets none of `keys` and is not among `key_variables`.
    pub fn list_warnings(&self, keys: &[String], key_variables: &[&str]) -> Vec<String> {
        let keys: Vec<_> = keys.iter().map(String::as_str).chain(VARIABLE_ONLY_KEYS).collect();
        let is_read = |name: &str| {
            key_variables.contains(&name)
                || keys.iter().flat_map(|key| list_variable_names(key)).any(|known| known == name)
        };
        let unread = self.0.iter().filter(|(name, value)| !is_read(name) && !is_from_kubernetes(name, value));
        let format_warning = |name: &String| {
            let suffix = name.to_ascii_lowercase().strip_prefix(&PREFIX.to_ascii_lowercase())?.to_owned();
            let nearest = to_variable_name(keys.iter().min_by_key(|key| compute_edit_distance(&suffix, key))?);
            Some(format!("{} is not a setting, and is ignored; the nearest is {nearest}", name.escape_debug()))
        };
        unread.filter_map(|(name, _)| format_warning(name)).collect()
    }
}

/// `quota.reserve` is set by `WASPY_PROXY_QUOTA_RESERVE`.
fn to_variable_name(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "_").to_ascii_uppercase())
}

fn list_variable_names(key: &str) -> impl Iterator<Item = String> {
    let short = SHORT_NAMES.iter().filter(move |(long, _)| *long == key).map(|&(_, short)| short);
    std::iter::once(key).chain(short).map(to_variable_name)
}

/// The minimum over `key` and each of its segments, so that `reserve` has distance 0 from `quota.reserve`.
fn compute_edit_distance(suffix: &str, key: &str) -> Option<usize> {
    let whole = key.replace('.', "_");
    key.split('.').chain([&*whole]).map(|name| strsim::osa_distance(suffix, name)).min()
}

/// Every pod gets variables for each service in its namespace, and a service may be named `waspy-proxy`.
fn is_from_kubernetes(name: &str, value: &str) -> bool {
    let is_service_port = name.split("_PORT_").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let is_service_address = name.ends_with("_PORT") && value.contains("://");
    name.ends_with("_SERVICE_HOST") || name.contains("_SERVICE_PORT") || is_service_port || is_service_address
}
