//! Valid settings, common mistakes, and generated input.

use std::time::Duration;

use http::Method;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::error::ConfigError;
use super::pattern::CallPattern;
use super::settings::ConfigSource;
use super::variables::{CALLBACK_SECRET, Environment};
use super::*;

const EXAMPLE: &str = include_str!("../../config/waspy-proxy.yaml");
/// SHA-256 of `abc`, from FIPS 180.
const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
const SECRET: &str = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE=";

fn load_config(yaml: &str, variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let env = Environment::new(variables.iter().map(|&(name, value)| (name.into(), value.into())));
    ConfigSource::from_yaml(yaml)?.apply_variables(&env)?.into_config(&env)
}

fn format_config(yaml: &str) -> String {
    format!("{:?}", load_config(yaml, &[("CRM_KEY", "abc")]).unwrap_or_else(|error| panic!("{yaml:?}: {error}")))
}

#[test]
fn example_file_equals_defaults() {
    let defaults = format!("{:?}", Config::default());
    assert_eq!(format_config(EXAMPLE), defaults);
    assert_eq!(format_config(&uncomment_derived_defaults()), defaults);
}

fn uncomment_derived_defaults() -> String {
    EXAMPLE.replace("# reserve", "reserve").replace("# pace", "pace").replace("# max_body", "max_body")
}

#[test]
fn every_scalar_in_example_has_a_variable() {
    let example: serde_json::Map<_, _> = serde_yaml::from_str(&uncomment_derived_defaults()).unwrap();
    let mut keys = Vec::new();
    for (key, value) in
        example.into_iter().filter(|(key, _)| !["callers", "templates", "cache"].contains(&key.as_str()))
    {
        match value.as_object() {
            Some(section) => {
                keys.extend(section.iter().filter(|(_, v)| !v.is_array()).map(|(k, _)| format!("{key}_{k}")))
            }
            None => keys.push(key),
        }
    }
    assert!(keys.len() > 20, "{keys:?}");
    for name in keys.iter().map(|key| format!("WASPY_PROXY_{}", key.to_uppercase())) {
        match load_config("", &[(&name, "other")]) {
            Ok(config) => assert!(format!("{config:?}").contains("\"other\"") && config.warnings.is_empty(), "{name}"),
            Err(error) => assert!(error.to_string().starts_with(&format!("{name}: ")), "{error}"),
        }
    }
}

#[test]
fn default_pace_scales_with_limit() {
    for (quota, pace) in
        [("limit: 5", 40.0), ("limit: 10000", 3333.0), ("window: 6s", 400.0), ("limit: 600, pace: 2", 2.0)]
    {
        assert_eq!(load_config(&format!("quota: {{ {quota} }}"), &[]).unwrap().quota.pace, pace, "{quota}");
    }
}

#[test]
fn never_is_not_the_same_as_unset() {
    let config = load_config("templates: [{ name: a }, { name: b, outbox_after: Never }]", &[]).unwrap();
    assert_eq!([config.templates[0].outbox_after, config.templates[1].outbox_after], [None, Some(OutboxAfter::Never)]);
    assert!(!config.has_outbox_delay());
    assert!(load_config("templates: [{ name: a, outbox_after: 0s }]", &[]).unwrap().has_outbox_delay());
    assert!(
        !load_config("outbox: { after: 10s }", &[("WASPY_PROXY_OUTBOX_AFTER", "never")]).unwrap().has_outbox_delay()
    );
}

#[test]
fn auto_is_the_default_and_a_valid_override() {
    let outbox = load_config("", &[]).unwrap().outbox;
    assert_eq!((outbox.after, outbox.disconnect_expires), (OutboxAfter::Auto, Duration::from_mins(15)));
    let yaml =
        "{ callers: [{ name: a, key_env: K, outbox_after: Auto }], templates: [{ name: b, outbox_after: auto }] }";
    let config = load_config(yaml, &[("K", "abc")]).unwrap();
    assert_eq!([config.callers[0].outbox_after, config.templates[0].outbox_after], [Some(OutboxAfter::Auto); 2]);
}

#[test]
fn commented_entries_in_example_parse() {
    let config =
        load_config(&EXAMPLE.replace("\n  # ", "\n  "), &[("CRM_KEY", "abc"), (CALLBACK_SECRET, SECRET)]).unwrap();
    let ([caller], [template]) = (&config.callers[..], &config.templates[..]) else { panic!("{config:?}") };
    assert_eq!((&*caller.name, caller.priority), ("crm", Some(Priority::Bulk)));
    assert_eq!((&*template.name, template.max_wait), ("login_code", Some(Duration::from_secs(30))));
}

#[test]
fn callback_url_is_normalized_and_never_printed() {
    for (text, url, authorization) in [
        ("HTTP://localhost:3000", "http://localhost:3000/", None),
        ("https://[::1]?token=Secret#fragment", "https://[::1]/?token=Secret", None),
        ("https://a%40b:Secret@host/Secret", "https://host/Secret", Some("Basic YUBiOlNlY3JldA==")),
    ] {
        let variables = [("WASPY_PROXY_OUTBOX_CALLBACK_URL", text), (CALLBACK_SECRET, SECRET.trim_end_matches('='))];
        let config = load_config("", &variables).unwrap();
        assert!(!format!("{config:?}").contains("Secret") && config.warnings.is_empty());
        assert_eq!(config.outbox.callback_secret, b"01234567890123456789012345678901");
        let parsed = config.outbox.callback_url.unwrap();
        assert_eq!(parsed.url.to_string(), url);
        assert_eq!(parsed.authorization.as_ref().map(|value| value.to_str().unwrap()), authorization);
    }
}

#[test]
fn invalid_callback_settings_are_rejected_without_their_values() {
    let valid = "outbox: { callback_url: 'http://app' }";
    let two_urls = "callers: [{ name: a, key_env: A, callback_url: 'http://a' }, \
                              { name: a, key_env: B, callback_url: 'http://b' }]";
    for (yaml, secret, expected) in [
        (valid, "", "openssl rand -base64 32"),
        (valid, &SECRET["whsec_".len()..], "openssl rand -base64 32"),
        (valid, "whsec_Secret00", "24 or more bytes"),
        (valid, "whsec_Secret!Secret!Secret!Secret!Secret!!", "openssl rand -base64 32"),
        ("outbox: { callback_url: 'app:3000/Secret' }", SECRET, "not an http://"),
        ("outbox: { callback_url: 'ftp://app/Secret' }", SECRET, "not an http://"),
        ("outbox: { callback_url: 'http://app:99999/Secret' }", SECRET, "not an http://"),
        ("outbox: { callback_url: 'http://app', keep: 0s }", SECRET, "outbox.keep: 0s"),
        (two_urls, SECRET, "two values of callback_url"),
    ] {
        let error = load_config(yaml, &[(CALLBACK_SECRET, secret), ("A", "a"), ("B", "b")]).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("Secret") && !error.contains("MDEy"), "{yaml}: {error}");
    }
}

#[test]
fn equivalent_spellings_parse_equal() {
    for (spelling, plain) in [
        ("", "{}"),
        ("# nothing yet\n", "{}"),
        ("---\n", "{}"),
        ("\u{feff}", "{}"),
        ("quota:\nretry:\n  delays:\nredis: ~\ncallers:\ntemplates: []\nlisten: ''", "{}"),
        ("\u{feff}quota:\r\n  limit: 60\r\nlisten: a:1\r\n", "{ quota: { limit: 60 }, listen: 'a:1' }"),
        ("quota :\n  limit : \" 1_000\\n\"\n  window: 1 min", "quota: { limit: 1000, window: 60s }"),
        ("quota:\n  window: |\n    1.5s\n", "quota: { window: 1500ms }"),
        ("quota:\n  limit: 60\t# a tab before a comment", "quota: { limit: 60 }"),
        ("redis: { url: 'valkey://host' }", "redis: { url: 'redis://host' }"),
        ("redis: { url: 'valkeys://host' }", "redis: { url: 'rediss://host' }"),
        ("queue: { max_bytes: 1 gib }", "queue: { max_bytes: 1073741824 }"),
        ("templates: [{ name: ' a ', priority: LIVE }]", "templates: [{ name: a, priority: live }]"),
        ("templates: [{ name: 007 }]", "templates: [{ name: '007' }]"),
        ("upstream: { url: 'https://api.waspytech.com/' }", "{}"),
        ("upstream: { url: 'https://api.waspytech.com/api/v2' }", "{}"),
        ("upstream: { url: 'HTTPS://API.waspytech.com/api/v2/' }", "{}"),
        ("retry: { also: ['patch  /api/v2/contacts/:id/'] }", "retry: { also: ['PATCH /api/v2/contacts/:id'] }"),
        ("retry: { remember: 0 }", "retry: { remember: 0s }"),
    ] {
        assert_eq!(format_config(spelling), format_config(plain), "{spelling:?}");
    }
}

#[test]
fn address_accepts_hostname_ipv4_and_ipv6() {
    for address in ["localhost:8120", "0.0.0.0:0", "[::1]:8120", "[::]:80", "my-host.internal:8120"] {
        assert_eq!(load_config("", &[("WASPY_PROXY_LISTEN", address)]).unwrap().listen, address);
        assert_eq!(load_config(&format!("listen: '{address}'  # quoted\r\n"), &[]).unwrap().listen, address);
        assert_eq!(load_config(&format!("listen: {address}  # or not\r\n"), &[]).unwrap().listen, address);
    }
}

#[test]
fn non_empty_variable_overrides_file() {
    let yaml = "quota: { limit: 50, window: 5s }";
    let quota = load_config(yaml, &[("WASPY_PROXY_LIMIT", " 300\n"), ("WASPY_PROXY_WINDOW", " ")]).unwrap().quota;
    assert_eq!((quota.limit, quota.reserve, quota.window), (300, 30, Duration::from_secs(5)));
}

#[test]
fn default_max_body_is_capped_by_max_bytes() {
    assert_eq!(load_config("queue: { max_bytes: 1MiB }", &[]).unwrap().queue.max_body, 1 << 20);
}

#[test]
fn key_env_and_key_sha256_give_same_hash() {
    let by_hash = load_config(&format!("callers: [{{ name: a, key_sha256: {} }}]", ABC.to_uppercase()), &[]).unwrap();
    assert_eq!(hex::encode(by_hash.callers[0].key_sha256), ABC);
    for key in ["abc", " abc\r\n", "Bearer abc"] {
        let by_variable = load_config("callers: [{ name: a, key_env: K }]", &[("K", key)]).unwrap();
        assert_eq!(hex::encode(by_variable.callers[0].key_sha256), ABC);
    }
}

#[test]
fn error_names_cause_and_fix() {
    for (yaml, expected) in [
        ("quota:\n  window: 60", "quota.window: \"60\" has no unit; write \"60s\" for seconds at line 2"),
        ("quota:\n  window: 1M", "out of range; write a duration from 10ms to 30d"),
        ("retry: { delays: [1s, 0s] }", "retry.delays[1]: \"0s\" is out of range"),
        ("retry: { delays: 1s }", "expected a list, like [a, b]"),
        ("quota:\n\tlimit: 60", "has a tab or a no-break space, and YAML needs plain spaces"),
        ("quota:\n  limit: 1\n\twindow: 1s", "line 3 has a tab"),
        ("quota:\n\u{a0}\u{a0}limit:\u{a0}60", "a no-break space"),
        ("quota:\n\u{a0}\u{a0}limit: 60", "a no-break space"),
        ("```yaml\nlisten: a:1\n```", "line 1 is a fence from Markdown"),
        ("outbox: { after: 10 }", "write \"10s\" for seconds, or \"auto\" or \"never\""),
        ("outbox: { store: 'redis://host' }", "neither a file nor PostgreSQL"),
        ("outbox: { store: 'postgres://host/db' }", "needs a key in WASPY_PROXY_OUTBOX_KEY"),
        ("outbox: { store: 'postgres://a:b@c@d/e' }", "more than one @, so write the others as %40"),
        ("outbox: { store: 'postgres://a:b@c@d/e' }", "write \"postgres://user:password@host:5432/database\", and"),
        ("templates: [{ once: true }]", "templates[0]: has no name"),
        ("templates: [{ name: a, once: always }]", "neither true nor false"),
        ("\nquota:\n  limt: 60", "quota: unknown field `limt`, expected one of `limit`, `window`"),
        ("quota:\n  limit: 1\n  limit: 2", "duplicate field `limit`"),
        ("quota:\n  limit:60", "expected lines of `key: value`"),
        ("quota:\n  limit: 1\n    window: 1s", "at line 3"),
        ("quota: { limit: 0 }", "write a whole number from 1 to 1000000000"),
        ("quota: { pace: .nan }", "write attempts a second"),
        ("quota: { limit: 10, reserve: 12 }", "quota.reserve: 12 leaves nothing of the limit of 10; lower it"),
        ("queue: { max_bytes: 1MiB, max_body: 2MiB }", "2097152B exceeds queue.max_bytes (1048576B); lower it"),
        ("queue: { max_bytes: lots }", "write one like \"32MiB\""),
        ("listen: 8120", "is not a host and a port; write \"localhost:8120\""),
        ("listen: http://localhost:8120", "is not a host and a port"),
        ("listen: 127.0.0.1:8121", "admin_listen: localhost:8121 is taken by listen; choose another port"),
        ("upstream: { url: api.waspytech.com }", "write \"https://api.waspytech.com\""),
        ("upstream: { url: 'https://a.example/waspy' }", "is not just a scheme and a host"),
        ("upstream: { url: 'https://a.example:99999' }", "is not just a scheme and a host"),
        ("upstream: { url: 'http://127.0.0.1:8120/api/v2' }", "is this proxy itself; write Waspy's URL"),
        ("{ listen: '0.0.0.0:80', upstream: { url: 'http://localhost' } }", "is this proxy itself"),
        ("redis: { url: 'localhost:6379' }", "not a Redis URL; write \"redis://host:6379\""),
        ("redis: { url: 'redis://host?protocol=x' }", "not a Redis URL"),
        ("redis: { url: 'redis://host/-1' }", "not a Redis URL"),
        ("redis: { url: 'redis://host/65536' }", "not a Redis URL"),
        ("callers: [{ name: a, key_env: UNSET }]", "callers[0]: the variable UNSET is not set; set it to the API key"),
        ("callers: [{ name: a, key_env: EMPTY }]", "the variable EMPTY is not set"),
        ("callers: [{ name: a }]", "give it either key_env or key_sha256"),
        ("callers: [{ key_env: K }]", "has no name; add one"),
        ("callers: [{ name: a, key_env: K }, { name: b, key_env: K }]", "\"b\" has the key of an earlier caller"),
        ("templates: [{ name: a }, { name: a }]", "\"a\" is listed twice"),
        ("templates: [{ name: a, send_window: 9:00-21:00 }]", "\"a\" has a send_window and no time_zone"),
        ("templates: [{ name: a, time_zone: UTC }]", "\"a\" has a time_zone and no send_window"),
        ("templates: [{ name: a, time_zone: Madrid }]", "time_zone: \"Madrid\" is not a time zone; the nearest"),
        ("templates: [{ name: a, priority: high }]", "write \"live\" or \"bulk\""),
        ("retry: { also: ['PATCH /contacts/:id'] }", "write \"PATCH /api/v2/contacts/:id\""),
        ("retry: { also: ['POST /api/v2/Messages/:x'] }", "which a repeat would double; remove it"),
        ("retry: { also: ['POST /api/:v/:call'] }", "which a repeat would double"),
    ] {
        let message = load_config(yaml, &[("K", "abc"), ("EMPTY", "\n")]).unwrap_err().to_string();
        assert!(message.contains(expected), "{yaml:?}: {message}");
    }
    let message = load_config("", &[("WASPY_PROXY_MAX_WAIT", "30")]).unwrap_err().to_string();
    assert_eq!(message, "WASPY_PROXY_MAX_WAIT: \"30\" has no unit; write \"30s\" for seconds");
}

#[test]
fn error_redacts_misplaced_secret() {
    for yaml in [
        "redis: redis://user:s3cret@host",
        "redis: { url: 'http://user:s3cret@host' }",
        "redis: { url: 'redis://:s3cret/@host' }",
        "redis:\n  url:redis://:s3cret@host",
        "upstream: { url: 'https://user:s3cret@host' }",
        "outbox: postgres://host/db?password=s3cret",
        "outbox: { key: s3cret }",
        "outbox: { store: 'host=db password=s3cret' }",
        "outbox: { store: 'user:s3cret@host/db' }",
        "outbox: { store: 'postgres:/user:s3cret@host/db' }",
        "outbox: { after: 'postgres://host/db?password=s3cret' }",
        "outbox: { after: 'password= s3cret' }",
        "outbox: { store: 'postgres://user:s3cret@a@b/db' }",
        "outbox: { 'user:s3cret@host': 1 }",
        "callers: s3cret",
        "callers: [s3cret]",
        "callers: [wspy_s3cret]",
        "callers: { wspy_s3cret: crm }",
        "callers: [{ wspy_s3cret: crm }]",
        "callers: [{ name: wspy_s3cret }]",
        "callers: [{ name: a, key: wspy_s3cret }]",
        "callers: [{ name: a, key_env: wspy_s3cret }]",
        "callers: [{ name: a, key_sha256: s3cret }]",
        "DATABASE_PASSWORD=s3cret\nOTHER=1",
    ] {
        let message = load_config(yaml, &[]).unwrap_err().to_string();
        assert!(!message.contains("s3cret"), "{message}");
    }
    assert!(!format_config("redis: { url: 'rediss://:s3cret@host:6380/2' }").contains("s3cret"));
    let config =
        load_config("outbox: { store: 'postgres://u:s3cret@h/d' }", &[("WASPY_PROXY_OUTBOX_KEY", ABC)]).unwrap();
    let key = format!("{:?}", config.outbox.key.unwrap());
    assert!(!format!("{config:?}").contains("s3cret") && !format!("{config:?}").contains(&key));
}

#[test]
fn placeholder_matches_one_unambiguous_segment() {
    let pattern: CallPattern = "PATCH /api/v2/contacts/:id".parse().unwrap();
    let matches = |rest: &str| pattern.matches(&Method::PATCH, &format!("/api/v2/contacts{rest}"));
    for rest in ["/c_1", "/+15550001", "/%2B15550001", "/a.b"] {
        assert!(matches(rest), "{rest}");
    }
    for rest in ["", "/", "/1/", "/1/notes", "/..", "/%2e%2E", "/a%2Fb", "/a%5Cb", "/a%252Fb", "/..;", "s/1"] {
        assert!(!matches(rest), "{rest}");
    }
    assert!(!pattern.matches(&Method::DELETE, "/api/v2/contacts/c_1"));
}

const KEYS: &[&str] = &[
    "listen: $",
    "shutdown_grace: $",
    "upstream: { url: $ }",
    "upstream: { timeout: $ }",
    "quota: { limit: $ }",
    "quota: { window: $ }",
    "quota: { reserve: $ }",
    "quota: { pace: $ }",
    "queue: { max_bytes: $ }",
    "queue: { max_body: $ }",
    "retry: { delays: [$] }",
    "retry: { also: [$] }",
    "redis: { url: $ }",
    "callers: [{ name: a, key_sha256: $ }]",
    "templates: [{ name: $ }]",
    "$: 1",
];
const VALUES: &str = r"-?[0-9]{1,21}(\.[0-9]{1,21}|e[0-9]{1,3})? ?(ns|ms|s|m|h|d|y|B|MiB|EiB)?|(https?|rediss?)://[a-c0-9:@/\[\]?#%]{0,9}|(?s).{0,20}";

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_value_is_refused_in_one_line_or_is_within_bounds(key in prop::sample::select(KEYS), value in VALUES) {
        match load_config(&key.replace('$', &serde_json::to_string(&value).unwrap()), &[]) {
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            Ok(Config { shutdown_grace, upstream, quota, queue, retry, .. }) => {
                let positive = [&retry.delays[..], &[upstream.timeout, quota.window]].concat();
                prop_assert!(positive.iter().all(|duration| !duration.is_zero()));
                prop_assert!(positive.iter().chain([&shutdown_grace]).all(|duration| duration.as_secs() <= 30 * 86_400));
                prop_assert!(quota.reserve < quota.limit && quota.limit <= 1_000_000_000);
                prop_assert!(!Duration::from_secs_f64(1.0 / quota.pace).is_zero());
                prop_assert!(0 < queue.max_body && queue.max_body <= queue.max_bytes);
                prop_assert!(upstream.url.host().is_some() && upstream.url.path_and_query().unwrap() == "/");
            }
        }
    }

    #[test]
    fn corrupt_file_parses_or_fails_in_one_line(offset in 0..EXAMPLE.len(), insertion in r"[\[\]{}:#&*!|>'\t\r\n a-]{1,4}") {
        if let Err(error) = load_config(&[&EXAMPLE[..offset], &insertion, &EXAMPLE[offset..]].concat(), &[]) {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }

    #[test]
    fn duration_round_trips(milliseconds in 1..=2_592_000_000_u64) {
        let duration = Duration::from_millis(milliseconds);
        for text in [format!("{milliseconds}ms"), humantime::format_duration(duration).to_string()] {
            prop_assert_eq!(load_config("", &[("WASPY_PROXY_MAX_WAIT", &text)]).unwrap().queue.max_wait, duration);
        }
    }

    #[test]
    fn no_accepted_pattern_matches_any_spelling_of_the_batch(
        pattern in r"POST /api(/(v2|messages|batch|Batch|:x|:x|:x|\.\.|%62atch|)){2,6}",
        path in r"/api/(\./|/|x/\.\./)?(v2|V2|%762)(/|%2F|/x/%2e%2e/)(messages|%6dessages)(/|//|%2f|%5C)(batch|BATCH|%62atch)(/|/\.|;x|%20)?",
    ) {
        prop_assert!(!pattern.parse::<CallPattern>().is_ok_and(|pattern| pattern.matches(&Method::POST, &path)));
    }
}
