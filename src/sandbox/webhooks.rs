//! Status webhooks. Their fields are documented. The event's name, the statuses, the error code, the retries and the
//! absence of a signature are assumed.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tower::BoxError;

use super::recorder::DeliveryRecord;
use super::response::generate_uuid;

/// A message to a number that ends like this is accepted, and then fails.
const UNREACHABLE_SUFFIX: &str = "13";
const MAX_IN_FLIGHT_COUNT: usize = 4;
const MAX_ATTEMPT_COUNT: u32 = 20;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY_SECONDS: u32 = 10;

pub struct WebhookSender {
    url: Uri,
    max_delay: Duration,
    client: Client<HttpConnector, Full<Bytes>>,
    permits: Semaphore,
}

impl WebhookSender {
    pub fn new(url: Uri, max_delay: Duration) -> Self {
        let client = Client::builder(TokioExecutor::new()).build_http();
        Self { url, max_delay, client, permits: Semaphore::new(MAX_IN_FLIGHT_COUNT) }
    }

    /// Sends the message's final status after a random delay, and retries until it gets a 2xx.
    pub async fn send_status(&self, DeliveryRecord { id, to, .. }: &DeliveryRecord) {
        let (status, error_code) =
            if to.ends_with(UNREACHABLE_SUFFIX) { ("failed", Some("131026")) } else { ("delivered", None) };
        let mut webhook = json!({
            "event": "message.status",
            "webhookId": generate_uuid().to_string(),
            "data": { "id": id, "status": status, "waMessageId": format!("wamid.{id}"), "errorCode": error_code },
        });
        sleep(self.max_delay.mul_f64(fastrand::f64())).await;
        for attempt in 1..=MAX_ATTEMPT_COUNT {
            webhook["attempt"] = attempt.into();
            webhook["deliveredAt"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
            if self.post_webhook(&webhook).await.unwrap_or(false) {
                return;
            }
            sleep(Duration::from_secs(attempt.min(MAX_RETRY_DELAY_SECONDS).into())).await;
        }
    }

    /// Returns whether the response was a 2xx.
    async fn post_webhook(&self, webhook: &Value) -> Result<bool, BoxError> {
        let _permit = self.permits.acquire().await?;
        let request =
            Request::post(&self.url).header(CONTENT_TYPE, "application/json").body(webhook.to_string().into())?;
        Ok(timeout(RESPONSE_TIMEOUT, self.client.request(request)).await??.status().is_success())
    }
}

pub fn parse_webhook_url(text: &str) -> Result<Uri, &'static str> {
    let url = text.trim().parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("http"));
    url.ok_or("write an http:// URL, such as http://localhost:3000/webhook")
}
