//! Identifies a request's caller, and looks up the settings of callers and templates.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use http::HeaderMap;
use http::header::AUTHORIZATION;

use super::classification::TEMPLATE_SEPARATOR;
use crate::account::{Account, Accounts, Caller};
use crate::config::{Config, DEFAULT_ACCOUNT, OutboxAfter, Priority, TemplateConfig};
use crate::schedule::{KeyId, Settings};
use crate::send_window::SendWindow;

/// The settings in which a caller or a template overrides the defaults.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    pub priority: Option<Priority>,
    pub max_wait: Option<Duration>,
    pub once: bool,
    pub outbox_after: Option<OutboxAfter>,
    /// The template has a `max_wait` and no `outbox_after`: like a login code, it is of no use later.
    pub is_time_critical: bool,
    pub expires: Option<Duration>,
}

/// An API key with its caller, account and settings.
#[derive(Clone)]
pub struct Identity {
    pub key: KeyId,
    pub caller: Caller,
    pub account: Rc<Account>,
    pub overrides: Overrides,
}

/// The settings, indexed for looking up callers and templates. A reload replaces it whole.
pub struct CallerRegistry {
    pub config: Config,
    /// The scheduler's settings, for the durations on which it and the outbox must agree.
    pub settings: Rc<Settings>,
    callers: HashMap<KeyId, Identity>,
    templates: HashMap<String, Overrides>,
    /// By template, for those that have one.
    send_windows: HashMap<String, SendWindow>,
    default_account: Rc<Account>,
}

impl CallerRegistry {
    pub fn new(config: Config, accounts: &Accounts) -> Self {
        let callers = config.callers.iter().map(|entry| {
            let key = KeyId(std::array::from_fn(|index| entry.key_sha256[index]));
            let caller = Caller { name: entry.name.as_str().into(), listed: true };
            let overrides = Overrides {
                priority: entry.priority,
                max_wait: entry.max_wait,
                outbox_after: entry.outbox_after,
                expires: entry.expires,
                ..Overrides::default()
            };
            (key, Identity { key, caller, account: accounts.get(&entry.account), overrides })
        });
        let templates = config.templates.iter().map(|entry| {
            let &TemplateConfig { priority, max_wait, once, outbox_after, expires, .. } = entry;
            let is_time_critical = max_wait.is_some() && outbox_after.is_none();
            (entry.name.clone(), Overrides { priority, max_wait, once, outbox_after, is_time_critical, expires })
        });
        let (callers, templates) = (callers.collect(), templates.collect());
        let with_window = config.templates.iter().filter(|entry| entry.send_window.is_some());
        let send_windows = with_window.map(|entry| (entry.name.clone(), SendWindow::from_template(entry))).collect();
        let settings = Settings::new(&config).into();
        Self { callers, templates, send_windows, default_account: accounts.get(DEFAULT_ACCOUNT), settings, config }
    }

    /// When a request with these `Classification::templates` may be sent.
    pub fn get_send_window(&self, templates: &str) -> SendWindow {
        let windows = templates.split(TEMPLATE_SEPARATOR).filter_map(|name| self.send_windows.get(name));
        windows.fold(SendWindow::default(), SendWindow::intersect)
    }

    /// A key that is not listed is a caller too, on the default account.
    pub fn identify(&self, headers: &HeaderMap) -> Identity {
        let key = KeyId::from_api_key(get_api_key(headers));
        self.callers.get(&key).cloned().unwrap_or_else(|| Identity {
            key,
            caller: Caller::from_key(key),
            account: self.default_account.clone(),
            overrides: Overrides::default(),
        })
    }

    /// The account with this name, or else the default one.
    pub fn find_account(&self, name: &str) -> Rc<Account> {
        self.callers
            .values()
            .map(|identity| &identity.account)
            .find(|account| account.name() == name)
            .unwrap_or(&self.default_account)
            .clone()
    }

    /// One of the keys of the listed caller with this name.
    pub fn find_listed_caller(&self, name: &str) -> Option<&Identity> {
        self.callers.values().find(|identity| &*identity.caller.name == name)
    }

    /// The caller's settings for a batch, with the strictest `once` and `expires` of the templates in it.
    pub fn get_batch_overrides<'a>(&self, identity: &Identity, templates: impl Iterator<Item = &'a str>) -> Overrides {
        let overrides = templates.fold(Overrides { expires: None, ..identity.overrides }, |strictest, name| {
            let expires = self.config.get_expiry(name, identity.overrides.expires);
            let once = strictest.once || self.templates.get(name).is_some_and(|entry| entry.once);
            Overrides {
                once,
                expires: Some(strictest.expires.map_or(expires, |other| other.min(expires))),
                ..strictest
            }
        });
        Overrides { expires: overrides.expires.or(identity.overrides.expires), ..overrides }
    }

    /// A template's settings take precedence over its caller's.
    pub fn get_overrides(&self, identity: &Identity, template: Option<&str>) -> Overrides {
        let entry = template.and_then(|name| self.templates.get(name)).copied().unwrap_or_default();
        Overrides {
            priority: entry.priority.or(identity.overrides.priority),
            max_wait: entry.max_wait.or(identity.overrides.max_wait),
            outbox_after: entry.outbox_after.or(identity.overrides.outbox_after),
            expires: entry.expires.or(identity.overrides.expires),
            ..entry
        }
    }
}

/// The API key in `Authorization`, without its scheme.
pub fn get_api_key(headers: &HeaderMap) -> &[u8] {
    let credentials = headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    match credentials.split_at_checked("bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => credentials,
    }
}
