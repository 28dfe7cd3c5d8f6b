//! The constraints that span several settings.

use std::collections::HashSet;
use std::hash::Hash;
use std::time::Duration;

use super::settings::{CacheRule, Config, QueueConfig, QuotaConfig, TemplateConfig};
use super::types::format_authority;
use super::variables::OUTBOX_KEY;

/// A callback is sent after the next poll of the store, and only while its request is kept.
const MIN_KEEP_FOR_CALLBACKS: Duration = Duration::from_secs(5);

pub fn validate_config(config: &Config) -> Result<(), String> {
    if let Some(index) = config.templates.iter().position(|template| template.name.is_empty()) {
        return Err(format!("templates[{index}]: has no name; add the template's, like `name: login_code`"));
    }
    for TemplateConfig { name, send_window, time_zone, .. } in &config.templates {
        let cause = match (send_window, time_zone) {
            (Some(_), None) => "has a send_window and no time_zone; add one, like `time_zone: Europe/Madrid`",
            (None, Some(_)) => "has a time_zone and no send_window; add one, like `send_window: 09:00-21:00`",
            _ => continue,
        };
        return Err(format!("templates: {name:?} {cause}"));
    }
    let QuotaConfig { limit, reserve, .. } = config.quota;
    if reserve >= limit {
        return Err(format!("quota.reserve: {reserve} leaves nothing of the limit of {limit}; lower it or remove it"));
    }
    let QueueConfig { max_body, max_bytes, .. } = config.queue;
    if max_body > max_bytes {
        return Err(format!(
            "queue.max_body: {max_body}B exceeds queue.max_bytes ({max_bytes}B); lower it or remove it"
        ));
    }
    if config.outbox.get_postgres_url().is_some() && config.outbox.key.is_none() {
        let hint = "make one with `openssl rand -hex 32`, and give every replica the same";
        return Err(format!("outbox.store: PostgreSQL needs a key in {OUTBOX_KEY}; {hint}"));
    }
    let url = &config.upstream.url;
    let upstream = format_authority(url);
    if is_same_socket(&config.listen, &upstream) || is_same_socket(&config.admin_listen, &upstream) {
        return Err(format!("upstream.url: {url} is this proxy itself; write Waspy's URL there, or remove it"));
    }
    if is_same_socket(&config.listen, &config.admin_listen) {
        return Err(format!("admin_listen: {} is taken by listen; choose another port", config.admin_listen));
    }
    if let Some(caller) = find_duplicate(&config.callers, |caller| caller.key_sha256) {
        return Err(format!("callers: {:?} has the key of an earlier caller; list each key once", caller.name));
    }
    if let Some(template) = find_duplicate(&config.templates, |template| &template.name) {
        return Err(format!("templates: {:?} is listed twice; merge the two", template.name));
    }
    validate_cache_rules(&config.cache)?;
    validate_callbacks(config)
}

fn validate_callbacks(config: &Config) -> Result<(), String> {
    for (caller, url) in config.iter_callback_urls() {
        if config.find_callback_url(caller) != Some(url) {
            return Err(format!("callers: {caller:?} has two values of callback_url; give its keys the same one"));
        }
        if config.outbox.keep < MIN_KEEP_FOR_CALLBACKS {
            let keep = humantime::format_duration(config.outbox.keep);
            return Err(format!(
                "outbox.keep: {keep} leaves no time to deliver a callback; write {MIN_KEEP_FOR_CALLBACKS:?} or more"
            ));
        }
    }
    Ok(())
}

fn validate_cache_rules(rules: &[CacheRule]) -> Result<(), String> {
    for (index, rule) in rules.iter().enumerate() {
        let problem = match &rule.route {
            None => "has no route; add one, like `route: GET /api/v2/templates`".into(),
            Some(route) if rule.ttl.is_zero() => format!("\"{route}\" has no ttl; add one, like `ttl: 60s`"),
            Some(route) if rules[..index].iter().any(|earlier| earlier.route == rule.route) => {
                format!("\"{route}\" is listed twice; remove one")
            }
            Some(_) => continue,
        };
        return Err(format!("cache[{index}]: {problem}"));
    }
    Ok(())
}

/// Whether two `host:port` are the same socket, as far as is known without resolving a name.
fn is_same_socket(one: &str, other: &str) -> bool {
    let (Some((one, port)), Some((other, other_port))) = (one.rsplit_once(':'), other.rsplit_once(':')) else {
        return false;
    };
    let covers = |wide, narrow| match wide {
        "localhost" => matches!(narrow, "127.0.0.1" | "[::1]" | "0.0.0.0" | "[::]"),
        "0.0.0.0" => narrow == "127.0.0.1",
        "[::]" => matches!(narrow, "127.0.0.1" | "[::1]" | "0.0.0.0"),
        _ => false,
    };
    port == other_port && port != "0" && (one == other || covers(one, other) || covers(other, one))
}

fn find_duplicate<'a, T, K: Eq + Hash>(list: &'a [T], key: impl Fn(&'a T) -> K) -> Option<&'a T> {
    let mut seen = HashSet::new();
    list.iter().find(|item| !seen.insert(key(item)))
}
