//! `waspy-proxy check`, and how the binary finds its settings.

use std::process::{Command, Output};

use tempfile::NamedTempFile;

use crate::support::build_binary_command;

fn write_temp_file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

fn run_check(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.arg("check").output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[test]
fn each_variable_sets_its_setting() {
    let settings = [
        ("WASPY_PROXY_LISTEN", "[::1]:1000", "\nlisten: '[::1]:1000'\n"),
        ("WASPY_PROXY_ADMIN_LISTEN", "0.0.0.0:1001", "admin_listen: 0.0.0.0:1001\n"),
        ("WASPY_PROXY_SHUTDOWN_GRACE", "0s", "shutdown_grace: 0s\n"),
        ("WASPY_PROXY_UPSTREAM", "http://127.0.0.1:2/api/v2/", "url: http://127.0.0.1:2\n"),
        ("WASPY_PROXY_LIMIT", "300\n", "limit: 300\n"),
        ("WASPY_PROXY_WINDOW", "6s", "window: 6s\n"),
        ("WASPY_PROXY_MAX_WAIT", "2h", "max_wait: 2h\n"),
        ("WASPY_PROXY_QUOTA_RESERVE", "7", "reserve: 7\n"),
        ("WASPY_PROXY_OUTBOX_AFTER", "10s", "after: 10s\n"),
        ("WASPY_PROXY_REDIS_URL", "redis://127.0.0.1:3", "url: (hidden)\n"),
    ];
    let ignored = [("WASPY_PROXY_PORT", "tcp://127.0.0.1:4"), ("PORT", "5"), ("WASPY_PROXY_CONFIG", "")];
    let output = format!(
        "\n{}",
        run_check(build_binary_command().envs(settings.map(|(name, value, _)| (name, value))).envs(ignored))
    );
    for (_, _, line) in settings {
        assert!(output.contains(line), "no {line:?} in {output}");
    }
}

#[test]
fn check_output_round_trips() {
    let first = write_temp_file(
        "{ queue: { max_bytes: 1000001, max_wait: 90500ms }, retry: { also: ['PUT /api/v2/a/:b'] },
           templates: [{ name: 'a: \"b\" #c', priority: Bulk, max_wait: 1d, once: TRUE, outbox_after: never, expires: 2h,
                         send_window: mon-fri 9:00 - 18:00, time_zone: europe/madrid }],
           outbox: { after: 0s, store: 'a b.db' } }",
    );
    let output = run_check(build_binary_command().arg("--config").arg(first.path()));
    assert!(output.contains("max_body: 1000001B\n") && output.contains("priority: bulk\n"), "{output}");
    assert!(output.contains("outbox_after: never\n  expires: 2h\n  once: true\n"), "{output}");
    assert!(output.contains("send_window: Mon-Fri 09:00-18:00\n  time_zone: Europe/Madrid\n"), "{output}");
    assert_eq!(run_check(build_binary_command().env("WASPY_PROXY_CONFIG", write_temp_file(&output).path())), output);
}

#[test]
fn check_redacts_api_key_and_redis_password() {
    let settings =
        write_temp_file("{ redis: { url: 'redis://:s3cret@127.0.0.1:3' }, callers: [{ name: crm, key_env: K }] }");
    let output = run_check(build_binary_command().env("WASPY_PROXY_CONFIG", settings.path()).env("K", "wspy_s3cret"));
    assert!(output.contains("name: crm") && !output.contains("s3cret"), "{output}");
}

#[test]
fn check_redacts_store_password_and_encryption_key() {
    let (url, key) = ("postgres://user:s3cret@127.0.0.1:3/db", "5e".repeat(32));
    let output =
        run_check(build_binary_command().env("WASPY_PROXY_OUTBOX_STORE", url).env("WASPY_PROXY_OUTBOX_KEY", key));
    assert!(output.contains("shared with other replicas through PostgreSQL"), "{output}");
    assert!(output.contains("OUTBOX_KEY is set") && !output.contains("s3cret") && !output.contains("5e5e"), "{output}");
}

#[test]
fn unknown_variable_warning_suggests_nearest_name() {
    for (name, nearest) in [
        ("WASPY_PROXY_RESERVE", "WASPY_PROXY_QUOTA_RESERVE"),
        ("WASPY_PROXY_LIMT", "WASPY_PROXY_QUOTA_LIMIT"),
        ("WASPY_PROXY_OUTBOX", "WASPY_PROXY_OUTBOX_AFTER"),
        ("WASPY_PROXY_OUTBOX_KYE", "WASPY_PROXY_OUTBOX_KEY"),
        ("WASPY_PROXY_REDIS", "WASPY_PROXY_REDIS_URL"),
        ("waspy_proxy_listen", "WASPY_PROXY_LISTEN"),
    ] {
        let output = build_binary_command().arg("check").env(name, "s3cret").output().unwrap();
        let warning = format!("warning: {name} is not a setting, and is ignored; the nearest is {nearest}\n");
        assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap()), (Some(0), warning));
    }
}

#[test]
fn kubernetes_and_key_env_variables_get_no_warning() {
    let settings = write_temp_file("callers: [{ name: crm, key_env: WASPY_PROXY_CRM_KEY }]");
    let variables = [
        ("WASPY_PROXY_CRM_KEY", "wspy_crm"),
        ("WASPY_PROXY_PORT", "tcp://127.0.0.1:8120"),
        ("WASPY_PROXY_PORT_8120_TCP", "tcp://127.0.0.1:8120"),
        ("WASPY_PROXY_PORT_8120_TCP_PROTO", "tcp"),
        ("WASPY_PROXY_SERVICE_PORT_ADMIN", "8121"),
        ("WASPY_PROXY_REDIS_SERVICE_HOST", "127.0.0.1"),
        ("WASPY_PROXY_REDIS_PORT", "tcp://127.0.0.1:6379"),
    ];
    let output = build_binary_command()
        .arg("check")
        .env("WASPY_PROXY_CONFIG", settings.path())
        .envs(variables)
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8(output.stderr).unwrap()), (Some(0), ""));
}

#[test]
fn two_names_of_one_setting_must_agree() {
    let output = build_binary_command()
        .arg("check")
        .env("WASPY_PROXY_LIMIT", "5")
        .env("WASPY_PROXY_QUOTA_LIMIT", "6")
        .output()
        .unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("both set quota.limit"));
}

#[test]
fn invalid_file_error_is_one_line_with_path() {
    let (misspelt, utf16) = (write_temp_file("quota:\n  limt: 1"), write_temp_file(b"\xff\xfeq\0"));
    for (path, expected) in [
        (misspelt.path(), "quota: unknown field `limt`"),
        (utf16.path(), "saved as UTF-8"),
        (&misspelt.path().with_extension("missing"), "os error 2"),
    ] {
        let output = build_binary_command().arg("check").arg("--config").arg(path).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
        assert!(message.contains(expected) && message.contains(path.to_str().unwrap()), "{message}");
    }
}

#[test]
fn check_rejects_ca_file_without_certificate() {
    let empty = write_temp_file("");
    let settings = write_temp_file(format!("upstream: {{ ca_file: {:?} }}", empty.path()));
    let output = build_binary_command().arg("check").env("WASPY_PROXY_CONFIG", settings.path()).output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("upstream.ca_file"));
}
