//! The URL and the secret of the outbox's callbacks. Both may contain credentials, so neither is ever printed.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use serde_yaml::Value as Yaml;

use super::error::REDACTED;
use super::settings::Config;
use super::value::Syntax;

/// The minimum of Standard Webhooks.
const MIN_SECRET_BYTE_COUNT: usize = 24;
const SECRET_HINT: &str = "generate one with `echo whsec_$(openssl rand -base64 32)`, and give your app the same";

#[derive(Clone, PartialEq, Eq)]
pub struct CallbackUrl {
    /// Without the user and the password.
    pub url: Uri,
    /// The user and the password, for Basic authentication.
    pub authorization: Option<HeaderValue>,
}

impl Syntax for CallbackUrl {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        let hint = "write one like \"http://localhost:3000/callback\", and percent-encode any password";
        parse_url(text).ok_or_else(|| format!("not an http:// or https:// URL; {hint}"))
    }

    fn to_yaml(url: &Self) -> Yaml {
        format!("{url:?}").into()
    }
}

impl fmt::Debug for CallbackUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{REDACTED}", self.url.scheme_str().unwrap_or_default())
    }
}

fn parse_url(text: &str) -> Option<CallbackUrl> {
    let parsed: Uri = text.parse().ok()?;
    let scheme = parsed.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let authority = parsed.authority()?.as_str();
    let (credentials, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let host = parsed.host().filter(|host| !host.is_empty())?;
    if address != host && parsed.port_u16().is_none() {
        return None;
    }
    let authorization = match credentials.split_once(':').unwrap_or((credentials, "")) {
        ("", "") => None,
        (user, password) => {
            let decoded: Vec<_> = percent_decode_str(&format!("{user}:{password}")).collect();
            Some(format!("Basic {}", STANDARD.encode(decoded)).try_into().ok()?)
        }
    };
    let query = parsed.query().map_or_default(|query| format!("?{query}"));
    Some(CallbackUrl { url: format!("{scheme}://{address}{}{query}", parsed.path()).parse().ok()?, authorization })
}

/// Decodes `whsec_` and base64, with or without padding. `text` is `None` if the variable is unset.
pub(super) fn parse_callback_secret(text: Option<&str>) -> Result<Vec<u8>, String> {
    let text = text.ok_or_else(|| format!("not set, and a callback_url needs it; {SECRET_HINT}"))?;
    let secret = text.strip_prefix("whsec_").and_then(|text| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok());
    secret
        .filter(|secret| secret.len() >= MIN_SECRET_BYTE_COUNT)
        .ok_or_else(|| format!("not whsec_ followed by {MIN_SECRET_BYTE_COUNT} or more bytes in base64; {SECRET_HINT}"))
}

impl Config {
    /// Each callback URL with the name of its caller, which is empty for `outbox.callback_url`.
    pub(crate) fn iter_callback_urls(&self) -> impl Iterator<Item = (&str, &CallbackUrl)> {
        let callers = self.callers.iter().filter_map(|caller| Some((&*caller.name, caller.callback_url.as_ref()?)));
        callers.chain(self.outbox.callback_url.iter().map(|url| ("", url)))
    }

    /// The callback URL of `caller`, or else `outbox.callback_url`.
    pub(crate) fn find_callback_url(&self, caller: &str) -> Option<&CallbackUrl> {
        self.iter_callback_urls().find(|(name, _)| [caller, ""].contains(name)).map(|(_, url)| url)
    }
}
