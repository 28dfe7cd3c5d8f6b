//! The two pages that take a user from a list to a report, run block by block as they are written.

#![cfg(unix)]

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// As a spreadsheet on Windows saves it. The last number is too short for Waspy.
const LIST: &str = "\u{feff}+1 555 000 0001\r\n+15550000002\r\n\r\n123";

/// The page's fenced blocks, each with its language.
fn parse_code_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

/// Follows the page in an empty home directory, and returns the report that it wrote.
async fn run_page(page: &str, list: &str, report: &str) -> String {
    let (sandbox, home) = (Sandbox::start("").await, tempfile::tempdir().unwrap());
    std::fs::write(home.path().join(list), LIST).unwrap();
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_waspy-proxy")).parent().unwrap();
    let path = format!("{}/bin:{}:/usr/bin:/bin", home.path().display(), binary_directory.display());
    let shell = |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&home).env_clear().env("PATH", &path).env("HOME", home.path());
        shell.env("WASPY_KEY", KEY).env("CHANNEL", "any").env("WASPY_PROXY_UPSTREAM", &sandbox.url);
        shell.env("WASPY_PROXY_LISTEN", "127.0.0.1:0").env("WASPY_PROXY_ADMIN_LISTEN", "127.0.0.1:0");
        shell
    };

    let (mut _proxy, mut base_url) = (None, String::new());
    for (language, text) in parse_code_blocks(page) {
        match (language, text) {
            ("yaml", _) => std::fs::write(home.path().join("proxy.yaml"), text).unwrap(),
            ("sh", _) if text.starts_with("cargo install") => {
                let mut install = Command::new("sh");
                install.args(["-ec", text]).current_dir(env!("CARGO_MANIFEST_DIR"));
                assert!(install.env("CARGO_INSTALL_ROOT", home.path()).output().unwrap().status.success());
            }
            // The quick start listens on fixed ports, so it is only compared with the README's.
            ("sh", _) if text.starts_with("waspy-proxy sandbox &") => {
                assert!(include_str!("../../README.md").contains(text), "not the README's quick start: {text}");
            }
            ("sh", "waspy-proxy --config proxy.yaml\n") => {
                let proxy = Process::spawn(&mut shell(&format!("exec {text}")));
                let ready: serde_json::Value =
                    serde_json::from_str(&proxy.wait_for_line("\"base_url\"").await).unwrap();
                (_proxy, base_url) = (Some(proxy), ready["base_url"].as_str().unwrap().into());
            }
            ("sh", _) => {
                let script = text.replace("http://localhost:8120/api/v2", &base_url);
                // The pages promise that the list can be run again, and the report is read once the outbox is drained.
                for _ in 0..if text.contains("curl") { 2 } else { 1 } {
                    assert!(Process::spawn(&mut shell(&script)).wait_for_exit().await.success(), "{script}");
                }
                let is_drained = || !std::fs::read_to_string(home.path().join(report)).unwrap().contains("queued");
                wait_until("the outbox is drained", async || {
                    !text.contains(report) || (shell(&script).status().unwrap().success() && is_drained())
                })
                .await;
            }
            _ => panic!("a block that is not run: {text}"),
        }
    }
    let delivered: Vec<_> = sandbox.report().await.deliveries.into_iter().map(|delivery| delivery.to).collect();
    assert_eq!(delivered, [phone(1), phone(2)]);
    std::fs::read_to_string(home.path().join(report)).unwrap()
}

fn assert_report_rows(report: &str) {
    let rows = |fields: [&str; 2]| report.lines().filter(|row| fields.iter().all(|field| row.contains(field))).count();
    assert_eq!([rows(["sent", &phone(1)]), rows(["sent", &phone(2)])], [1, 1], "{report}");
    assert!(rows(["rejected", "INVALID_PHONE"]) > 0, "{report}");
}

#[tokio::test]
#[ignore = "needs curl"]
async fn campaign_page_produces_report() {
    assert_report_rows(&run_page(include_str!("../../docs/campaigns.md"), "list.txt", "report.csv").await);
}

#[tokio::test]
#[ignore = "needs curl, and installs a release build"]
async fn spanish_page_installs_and_produces_report() {
    assert_report_rows(&run_page(include_str!("../../docs/es.md"), "lista.txt", "informe.csv").await);
}
