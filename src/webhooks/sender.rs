//! Makes one HTTP request to a receiver.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use a2a::AuthenticationInfo;
use a2a_server::HttpPushSenderConfig;
use futures::FutureExt;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Proxy, Response};
use tokio::time::timeout;
use url::Url;

use super::failure::{FailureKind, RequestFailure};
use super::guard::{Guard, PrivateAddress, is_private_url};
use super::options::WebhookOptions;
use super::request::{Hook, WebhookRequest};
use super::signing::Secret;
use crate::Error;

const MOST_REDIRECTS: usize = 5;

/// An answer's body is read only so that its connection can be used again, and only this far.
const LONGEST_BODY: usize = 64 << 10;
const WAIT_FOR_BODY: Duration = Duration::from_millis(100);

/// Behind a proxy, this machine's own lookups may never be answered.
const WAIT_FOR_LOOKUP: Duration = Duration::from_millis(500);

/// A replica may call very many origins, and each idle connection is an open file.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(20);

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

pub(super) struct Sender {
    /// None can be built on a machine without root certificates.
    client: Result<Client, String>,
    guard: Option<Guard>,
    has_proxy: bool,
    timeout: Duration,
    secrets: Vec<Secret>,
    hook: Option<Hook>,
}

impl Sender {
    pub fn new(config: &HttpPushSenderConfig, options: &WebhookOptions) -> Self {
        Self::with_guard(config.validate_urls.then(Guard::new), config.timeout, options)
    }

    fn with_guard(guard: Option<Guard>, timeout: Duration, options: &WebhookOptions) -> Self {
        let client = client(guard.clone(), options).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("webhooks have no HTTP client: {cause}")
        });
        let (secrets, hook) = (options.secrets.clone(), options.hook.clone());
        Self { client, guard, has_proxy: options.proxy.is_some(), timeout, secrets, hook }
    }

    /// Fails if no request could ever be made.
    pub fn check_setup(&self) -> crate::Result<()> {
        self.client.as_ref().map(drop).map_err(|cause| Error::Config(cause.clone()))
    }

    /// `Ok` means that the receiver has answered 2xx.
    pub async fn send(&self, url: &Url, request: WebhookRequest) -> Result<(), RequestFailure> {
        let timed_out = |_| {
            RequestFailure::new(
                FailureKind::TimedOut,
                format_args!("no answer within {:?}", self.timeout),
            )
        };
        let mut answer =
            timeout(self.timeout, self.post(url, request)).await.map_err(timed_out)??;
        let _ = timeout(WAIT_FOR_BODY, discard_body(&mut answer)).await;
        match answer.status() {
            status if status.is_success() => Ok(()),
            status => Err(RequestFailure::of_answer(status, answer.headers())),
        }
    }

    async fn post(&self, url: &Url, request: WebhookRequest) -> Result<Response, RequestFailure> {
        let client = self.client.as_ref().map_err(other)?;
        self.check_address(url).await?;
        let mut headers = header_map(self.own_headers(&request))?;
        if let Some(Hook(hook)) = &self.hook {
            let given =
                AssertUnwindSafe(async { hook(request.clone()).await }).catch_unwind().await;
            let given = given.map_err(|_| other("the header hook panicked"))?;
            headers.extend(header_map(
                given.map_err(|cause| other(format_args!("the header hook failed: {cause}")))?,
            )?);
        }
        client
            .post(url.clone())
            .headers(headers)
            .body(request.body)
            .send()
            .await
            .map_err(RequestFailure::of_error)
    }

    /// Without a proxy, a name is checked when the client resolves it.
    async fn check_address(&self, url: &Url) -> Result<(), RequestFailure> {
        let blocked =
            |for_good| Err(RequestFailure::new(FailureKind::Blocked { for_good }, PrivateAddress));
        match (&self.guard, url.domain()) {
            (Some(_), _) if is_private_url(url) => blocked(true),
            (Some(guard), Some(name)) if self.has_proxy => {
                match timeout(WAIT_FOR_LOOKUP, guard.has_private_address(name)).await {
                    Ok(true) => blocked(false),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn own_headers(&self, request: &WebhookRequest) -> Vec<(&'static str, String)> {
        let (config, id, timestamp) = (request.config(), request.id(), request.timestamp());
        let signatures =
            Vec::from_iter(self.secrets.iter().map(|it| it.sign(id, timestamp, request.body())));
        let headers = [
            ("content-type", Some("application/json".to_owned())),
            // The SDKs do not agree on this header's name.
            ("a2a-notification-token", config.token.clone()),
            ("x-a2a-notification-token", config.token.clone()),
            ("authorization", config.authentication.as_ref().and_then(authorization)),
            ("webhook-id", Some(id.to_owned())),
            ("webhook-timestamp", Some(timestamp.to_string())),
            ("webhook-signature", (!signatures.is_empty()).then(|| signatures.join(" "))),
        ];
        headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

fn client(guard: Option<Guard>, options: &WebhookOptions) -> reqwest::Result<Client> {
    let builder = Client::builder()
        .user_agent(USER_AGENT)
        .redirect(Policy::custom(follow_within_origin))
        .referer(false)
        .pool_idle_timeout(KEEP_IDLE_FOR)
        .pool_max_idle_per_host(options.max_in_flight_per_host);
    let builder = match (&options.proxy, guard) {
        // Only the proxy is dialled, and its own address is usually private.
        (Some(proxy), _) => builder.no_proxy().proxy(Proxy::all(proxy.clone())?),
        // A proxy from the environment would resolve names where the guard cannot see them.
        (None, Some(guard)) => builder.no_proxy().dns_resolver(guard),
        (None, None) => builder,
    };
    builder.build()
}

/// Any other redirect would drop the payload, or hand the credentials to someone else.
fn follow_within_origin(attempt: Attempt<'_>) -> reqwest::redirect::Action {
    let is_within =
        attempt.previous().first().is_some_and(|it| it.origin() == attempt.url().origin());
    let keeps_payload = matches!(attempt.status().as_u16(), 307 | 308);
    match is_within && keeps_payload && attempt.previous().len() <= MOST_REDIRECTS {
        true => attempt.follow(),
        false => attempt.stop(),
    }
}

/// Many receivers know the two common schemes in one spelling only.
fn authorization(
    AuthenticationInfo { scheme, credentials }: &AuthenticationInfo,
) -> Option<String> {
    let common = ["Bearer", "Basic"].into_iter().find(|it| it.eq_ignore_ascii_case(scheme));
    Some(format!("{} {}", common.unwrap_or(scheme), credentials.as_ref()?))
}

fn header_map(headers: Vec<(impl AsRef<str>, String)>) -> Result<HeaderMap, RequestFailure> {
    let parse = |(name, value): (&str, String)| {
        let name = HeaderName::try_from(name).map_err(|_| other("a header's name is not valid"))?;
        let invalid = |_| other(format_args!("the header {name} has a value that is not valid"));
        let mut value = HeaderValue::try_from(value).map_err(invalid)?;
        value.set_sensitive(true);
        Ok((name, value))
    };
    headers.into_iter().map(|(name, value)| parse((name.as_ref(), value))).collect()
}

async fn discard_body(answer: &mut Response) {
    let mut bytes = 0;
    while bytes < LONGEST_BODY
        && let Ok(Some(chunk)) = answer.chunk().await
    {
        bytes += chunk.len();
    }
}

fn other(text: impl ToString) -> RequestFailure {
    RequestFailure::new(FailureKind::Other, text)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::http::Uri;
    use tokio::sync::mpsc;

    use super::super::guard::tests::resolving;
    use super::*;
    use crate::model::row::TaskRow;
    use crate::model::tests::chunk_event;

    /// A server on loopback: its port, and the targets of the requests that it gets.
    async fn serve() -> (u16, mpsc::UnboundedReceiver<String>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (note, targets)) =
            (listener.local_addr().unwrap().port(), mpsc::unbounded_channel());
        let routes =
            axum::Router::new().fallback(async move |uri: Uri| note.send(uri.to_string()).unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        (port, targets)
    }

    async fn send(sender: &Sender, url: &str) -> Result<(), FailureKind> {
        let config = serde_json::from_value(serde_json::json!({"url": url})).unwrap();
        let task = TaskRow::default();
        let request =
            WebhookRequest::new(&task, Arc::new(config), &chunk_event("x"), task.position());
        sender.send(&url.parse().unwrap(), request.unwrap()).await.map_err(|failure| failure.kind)
    }

    fn guarded(addresses: &[&str], options: &WebhookOptions) -> Sender {
        Sender::with_guard(Some(resolving(addresses)), Duration::from_secs(60), options)
    }

    #[tokio::test]
    async fn a_name_that_comes_to_lead_to_this_machine_is_never_dialled() {
        let (port, mut targets) = serve().await;
        let sender = guarded(&["127.0.0.1", "::ffff:127.0.0.1"], &WebhookOptions::new());
        let url = format!("http://hooks.example:{port}/");
        for _ in 0..2 {
            assert_eq!(send(&sender, &url).await, Err(FailureKind::Blocked { for_good: false }));
        }
        assert_eq!(send(&sender, &url).await, Err(FailureKind::Other));
        let by_address = send(&sender, &format!("http://127.0.0.1:{port}/")).await;
        assert_eq!(by_address, Err(FailureKind::Blocked { for_good: true }));
        assert!(targets.try_recv().is_err());
    }

    #[tokio::test]
    async fn a_proxy_may_be_private_and_is_asked_for_no_private_address() {
        let (port, mut targets) = serve().await;
        let options = WebhookOptions::new().proxy(&format!("http://localhost:{port}")).unwrap();
        let sender = guarded(&["203.0.113.7", "203.0.113.7 10.0.0.1"], &options);
        let blocked = |for_good| Err(FailureKind::Blocked { for_good });
        for (url, expected) in [
            ("http://hooks.example/public", Ok(())),
            ("http://hooks.example/now-private", blocked(false)),
            ("http://hooks.example/only-the-proxy-knows", Ok(())),
            ("http://10.0.0.1/", blocked(true)),
        ] {
            assert_eq!(send(&sender, url).await, expected, "{url}");
            assert_eq!(targets.try_recv().ok().as_deref(), expected.ok().map(|()| url));
        }
    }
}
