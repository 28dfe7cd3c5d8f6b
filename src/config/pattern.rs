//! The calls that `retry.also` and `cache` name, such as `PATCH /api/v2/contacts/:id`.

use std::fmt;
use std::str::FromStr;

use http::Method;
use percent_encoding::percent_decode_str;
use serde_yaml::Value as Yaml;

use super::value::Syntax;

/// These have rules of their own, and a plain retry of either would duplicate messages.
const MESSAGE_PATHS: [&str; 2] = ["/api/v2/messages", "/api/v2/messages/batch"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallPattern {
    pub method: Method,
    pub path: String,
}

impl CallPattern {
    /// `path` is the caller's raw path, without the query. A `:name` matches one unambiguous segment.
    pub fn matches(&self, method: &Method, path: &str) -> bool {
        self.method == method && matches_path(&self.path, path)
    }
}

fn matches_path(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    pattern.split('/').all(|expected| {
        segments.next().is_some_and(|actual| {
            if expected.starts_with(':') { is_unambiguous_segment(actual) } else { expected == actual }
        })
    }) && segments.next().is_none()
}

/// Whether every server reads this as one segment, and none as a path traversal.
fn is_unambiguous_segment(segment: &str) -> bool {
    let decoded = || percent_decode_str(segment);
    decoded().any(|byte| byte != b'.') && decoded().all(|byte| byte > b' ' && !br"/\;%?#".contains(&byte))
}

impl FromStr for CallPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{text:?} is not a method and a whole path; write \"PATCH /api/v2/contacts/:id\"");
        let (method, path) = text.trim().split_once(char::is_whitespace).ok_or_else(malformed)?;
        let method: Method = method.to_ascii_uppercase().parse().map_err(|_| malformed())?;
        let path = path.trim_start().trim_end_matches('/');
        let is_plain = |segment: &str| is_unambiguous_segment(segment) && !segment.contains(['%', '*', '{']);
        if !path.strip_prefix("/api/").is_some_and(|rest| rest.split('/').all(is_plain)) {
            return Err(malformed());
        }
        if method == Method::POST && MESSAGE_PATHS.iter().any(|call| matches_path(&path.to_ascii_lowercase(), call)) {
            return Err(format!("{text:?} covers a call that sends messages, which a repeat would double; remove it"));
        }
        Ok(Self { method, path: path.into() })
    }
}

/// A `CallPattern` whose method is `GET`.
pub struct ReadPattern;

impl Syntax for ReadPattern {
    type Value = CallPattern;

    fn parse(text: &str) -> Result<CallPattern, String> {
        let pattern = text.parse().ok().filter(|pattern: &CallPattern| pattern.method == Method::GET);
        pattern.ok_or_else(|| {
            format!("{text:?} is not GET and a whole path without a query; write \"GET /api/v2/contacts/:id\"")
        })
    }

    fn to_yaml(pattern: &CallPattern) -> Yaml {
        CallPattern::to_yaml(pattern)
    }
}

impl fmt::Display for CallPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.path)
    }
}
