//! The status page, in a real Chromium.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::outbox::fixture::{OutboxFixture, store_request};
use crate::outbox::send_windows::format_template;
use crate::support::*;

/// A headless Chromium with one tab, driven over its DevTools pipe.
pub struct Browser {
    child: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    /// Everything it has sent as events.
    events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    /// A public DNS name that resolves to 127.0.0.1 in this browser. No other name resolves.
    pub const LOOPBACK_ALIAS: &str = "page.example";

    pub fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        // Chromium expects the pipe on descriptors 3 and 4, and will not sandbox itself as root.
        let script = r#"exec chromium --headless --no-sandbox --remote-debugging-pipe --user-data-dir="$0" \
            --no-proxy-server --host-resolver-rules="MAP $1 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1" \
            3<&0 4>&1 >/dev/null 2>&1"#;
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .arg(profile.path())
            .arg(Self::LOOPBACK_ALIAS)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let responses = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self { child, responses, session: None, events: Vec::new(), _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attached = browser.call("Target.attachToTarget", json!({ "targetId": tab["targetId"], "flatten": true }));
        browser.session = Some(attached["sessionId"].clone());
        ["Network.enable", "Log.enable", "Runtime.enable"].iter().for_each(|name| drop(browser.call(name, json!({}))));
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{message}\0").expect("cannot run chromium");
        loop {
            let bytes = (&mut self.responses).split(0).next().expect("cannot run chromium").unwrap();
            let mut response: Value = serde_json::from_slice(&bytes).unwrap();
            if response["id"] == 1 {
                assert!(response["error"].is_null(), "{method}: {response}");
                return response["result"].take();
            }
            self.events.push(response);
        }
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let params = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    pub async fn wait_for_text(&mut self, text: &str) {
        let script = format!("document.body.innerText.includes({})", json!(text));
        wait_until(&format!("the page shows {text:?}"), async || self.evaluate(&script) == true).await;
    }

    fn events(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["method"] == method).map(|event| &event["params"]).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Closing the pipe makes Chromium end all of its processes.
        self.child.stdin = None;
        self.child.wait().ok();
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn page_refreshes_and_loads_no_external_resource() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { window: 1m }\nqueue: { max_wait: 5m }").await;
    let mut browser = Browser::open(&proxy.admin_url);
    browser.wait_for_text("120 of 120").await;

    send_all([proxy.chat(1), proxy.chat(2).key("wspy_other")]).await;
    let failed = proxy.batch("sale", 2).fault("html-503").send().await;
    browser.wait_for_text(failed.json()["meta"]["requestId"].as_str().unwrap()).await;
    browser.wait_for_text("Losing requests").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.chart polygon').length"), 2);

    for _ in 0..8 {
        proxy.get("/templates").send().await;
    }
    browser.wait_for_text(r#"Add under cache: - { route: "GET /api/v2/templates", ttl: 30s }"#).await;

    sandbox.start_outage("10m").await;
    let requests: Vec<_> = (3..7).map(|n| proxy.chat(n).spawn()).collect();
    browser.wait_for_text("Waspy has been down for").await;
    requests.iter().for_each(|request| request.abort());
    assert_eq!(json!([browser.events("Log.entryAdded"), browser.events("Runtime.exceptionThrown")]), json!([[], []]));
    let loaded = browser.events("Network.requestWillBeSent");
    let is_admin_url = |event: &&Value| event["request"]["url"].as_str().unwrap().starts_with(&proxy.admin_url);
    assert!(loaded.len() > 3 && loaded.iter().all(is_admin_url), "{loaded:?}");

    drop(proxy);
    browser.wait_for_text("The proxy does not answer").await;
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn page_escapes_html_and_fits_mobile_viewport_in_both_color_schemes() {
    let fixture = OutboxFixture::open("").await;
    let name = format!("</td><img src=x onerror=alert(1)>\"'&amp;{}", "w".repeat(80));
    let settings =
        json!({ "quota": { "window": "1m" }, "callers": [{ "name": name, "account": name, "key_env": "K" }] });
    let proxy = fixture.builder(&settings.to_string()).env("K", KEY).start().await;
    assert_eq!(proxy.get("/contacts/nobody").send().await.status, 404);

    store_request(proxy.template(&name, 1)).await;
    let mut browser = Browser::open(&proxy.admin_url);
    browser.wait_for_text("done").await;
    // As the account, in the chart, among the callers, in the failure, among the templates, and in the outbox.
    let count_script = format!("document.body.textContent.split({}).length - 1", json!(name));
    wait_until("the page shows the name 6 times", async || browser.evaluate(&count_script) == 6).await;
    assert_eq!(browser.evaluate("document.images.length"), 0);

    let phone = json!({ "width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": true });
    browser.call("Emulation.setDeviceMetricsOverride", phone);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 360);

    for (scheme, is_dark) in [("light", false), ("dark", true)] {
        let media = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        browser.call("Emulation.setEmulatedMedia", media);
        let mut dark =
            |property| browser.evaluate(&format!(r"getComputedStyle(document.body).{property}.match(/\d+/)[0] < 128"));
        assert_eq!([dark("backgroundColor"), dark("color")], [is_dark, !is_dark]);
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn progress_bar_has_a_proportional_segment_and_a_colour_for_each_state() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("").await;
    let mut invalid = template("sale", 0);
    invalid["to"] = "12".into();
    store_request(proxy.post("/messages", &invalid)).await;
    for n in 1..3 {
        store_request(proxy.template("sale", n)).await;
    }
    fixture.wait_until_drained().await;
    fixture.run_command("pause --template sale");
    for n in 3..7 {
        store_request(proxy.template("sale", n)).await;
    }

    let mut browser = Browser::open(&proxy.admin_url);
    for text in ["2 sent", "1 rejected", "1 INVALID_PHONE", "4 queued", "paused"] {
        browser.wait_for_text(text).await;
    }
    assert_eq!(browser.evaluate("document.querySelector('[role=progressbar]').ariaValueText"), "3 of 7");
    let segments = "[...document.querySelectorAll('.bar span')]";
    let ratios = format!("{segments}.map((segment, _, all) => Math.round(segment.offsetWidth / all[1].offsetWidth))");
    assert_eq!(browser.evaluate(&ratios), json!([2, 1, 4]));
    assert_eq!(browser.evaluate(&format!("new Set({segments}.map((it) => getComputedStyle(it).color)).size")), 3);
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn page_gives_same_completion_time_as_command() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy(&format!("templates: [{}]", format_template("sale", 2))).await;
    store_request(proxy.template("sale", 1)).await;
    let mut browser = Browser::open(&proxy.admin_url);
    browser.wait_for_text("send window closed until").await;
    // The duration may change between the two readings, and the times do not.
    let text = browser.evaluate(r"document.querySelector('.completion').textContent.replace('Sept', 'Sep')");
    let ((opening, _), (_, completion)) =
        (text.as_str().unwrap().split_once("; ").unwrap(), text.as_str().unwrap().split_once(", ").unwrap());
    let summary = fixture.run_command("");
    assert!(summary.contains(opening) && summary.contains(completion), "{text} is not in {summary}");
}
