//! Sends requests, and repeats them while that is safe and may help.

mod call;
mod multiplexer;
mod retry;

pub(crate) use call::{Answer, Call, POLL};
pub use retry::Backoff;

use crate::{Access, Error, Result};
use multiplexer::Multiplexer;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use space_model::id::check_plain_name;
use space_model::limits;
use space_model::wire::{BATCH_CREATED, Exchange, ExchangeReply, IDEMPOTENCY_KEY, Problem};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

/// How long a request is retried. It is half the time that the server remembers idempotency keys, so that a slow last try is
/// still recognized as a repeat.
const RETRY_TIMEOUT: Duration = Duration::from_secs(limits::IDEMPOTENCY_WINDOW.as_secs() / 2);
/// How long a reply may take beyond its wait.
pub(crate) const GRACE: Duration = Duration::from_secs(120);
/// With several servers, one that is slow to reply gets a health check at this interval.
const PROBE: Duration = Duration::from_secs(4);
/// An unused connection is closed before the server would close it.
const IDLE: Duration = Duration::from_secs(20);

pub(crate) struct Server {
    http: reqwest::Client,
    multiplexer: Option<Multiplexer>,
    access: Access,
    /// None if a client certificate authenticates the caller.
    authorization: RwLock<Option<HeaderValue>>,
    urls: Vec<Url>,
    /// True if there is another server to fail over to. Relays do not count.
    has_other_servers: bool,
    current: AtomicUsize,
    reached: AtomicBool,
}

/// A connection to one space. Clones share their sockets.
#[derive(Clone)]
pub struct Client {
    pub(crate) server: Arc<Server>,
    pub(crate) space: Arc<str>,
    pub(crate) patience: Duration,
    /// When relaying, the sender's token, which is sent instead of this client's.
    pub(crate) relayed_token: Option<HeaderValue>,
    /// The lease token of the job that file transfers are made for.
    pub(crate) lease: Option<Arc<str>>,
    /// The creation time of the batch that this client follows, if any.
    pub(crate) batch_created: Option<crate::Timestamp>,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse::<std::net::IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::Invalid("the token must be one line of plain text".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Client {
    /// Nothing is sent until the first call.
    pub fn new(access: Access) -> Result<Self> {
        Self::build(access, false)
    }

    /// For a relaying taker: a client that sends all requests over one HTTP/2 connection, if the server supports that.
    pub fn multiplexed(&self) -> Result<Self> {
        Ok(Self { space: self.space.clone(), ..Self::build(self.server.access.clone(), true)? })
    }

    fn build(access: Access, is_multiplexed: bool) -> Result<Self> {
        check_plain_name("space's name", access.space_name())?;
        let url = |text: &str| {
            let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| {
                Error::Invalid(format!(
                    "\"{text}\" is not a server's URL; write it like http://127.0.0.1:7878"
                ))
            })
        };
        let mut urls: Vec<Url> = access.url().split(',').map(url).collect::<Result<_>>()?;
        // A relay's URL ends with the pin of its key.
        let relays: Vec<String> = urls.iter().filter_map(|url| Some(url.fragment()?.into())).collect();
        urls.iter_mut().for_each(|url| url.set_fragment(None));
        let has_other_servers = urls.len() > relays.len() + 1;
        let token = Some(&access.file.token).filter(|token| !token.is_empty());
        let authorization = RwLock::new(token.map(|token| bearer(token)).transpose()?);
        // Set up TLS only if it is needed, since loading the system's root certificates takes longer than a small batch.
        let tls = urls
            .iter()
            .any(|url| url.scheme() == "https")
            .then(|| crate::trust::config(&access.file, relays))
            .transpose()?;
        let build = |mut http: reqwest::ClientBuilder, protocol: &[u8]| {
            if let Some(mut tls) = tls.clone() {
                tls.alpn_protocols = vec![protocol.into()];
                http = http.use_preconfigured_tls(tls);
            }
            if urls.iter().all(is_loopback) {
                http = http.no_proxy();
            }
            http.default_headers(HeaderMap::from_iter([(
                ACCEPT,
                HeaderValue::from_static("application/json"),
            )]))
            .connect_timeout(Duration::from_secs(10))
            .pool_idle_timeout(IDLE)
            .tls_built_in_root_certs(false)
            .redirect(reqwest::redirect::Policy::none())
            .build()
            .map_err(|error| Error::Local(error.to_string()))
        };
        let http = build(reqwest::Client::builder().http1_only(), b"http/1.1")?;
        let multiplexer = is_multiplexed.then(|| {
            let http = reqwest::Client::builder()
                .http2_prior_knowledge()
                .http2_keep_alive_interval(Duration::from_secs(10))
                .http2_keep_alive_timeout(IDLE)
                .http2_initial_stream_window_size(2 << 20)
                .http2_initial_connection_window_size(i32::MAX as u32);
            build(http, b"h2").map(|http| Multiplexer { http, works: vec![Default::default(); urls.len()] })
        });
        let multiplexer = multiplexer.transpose()?;
        let space = access.space_name().into();
        let server = Server {
            http,
            multiplexer,
            access,
            authorization,
            urls,
            has_other_servers,
            current: AtomicUsize::new(0),
            reached: AtomicBool::new(false),
        };
        Ok(Self {
            server: Arc::new(server),
            space,
            patience: RETRY_TIMEOUT,
            relayed_token: None,
            lease: None,
            batch_created: None,
        })
    }

    /// The settings that this client was built from.
    pub fn access(&self) -> &Access {
        &self.server.access
    }

    /// For takers: a client whose transfers are those of the running job with this lease.
    pub fn for_lease(&self, lease: &str) -> Self {
        Self { lease: Some(lease.into()), ..self.clone() }
    }

    /// Finds the server as [`Access::discover`] does.
    pub fn discover() -> Result<Self> {
        Self::new(Access::discover()?)
    }

    /// A client for another space on the same server.
    pub fn in_space(&self, name: &str) -> Result<Self> {
        check_plain_name("space's name", name)?;
        Ok(Self { space: name.into(), ..self.clone() })
    }

    /// The address of this client's space, by the first of its URLs.
    pub fn address(&self) -> String {
        format!("{}/v1/spaces/{}", self.server.urls[0].as_str().trim_end_matches('/'), self.space)
    }

    /// Sets how long a failing request is retried. The default is five minutes, which is also the maximum for requests that
    /// change something. Calls that wait for jobs retry for ever once the server has been reached.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    fn current(&self) -> (usize, &Url) {
        let number = self.server.current.load(Ordering::Relaxed) % self.server.urls.len();
        (number, &self.server.urls[number])
    }

    pub(crate) fn url(&self) -> &Url {
        self.current().1
    }

    pub(crate) async fn http(&self) -> &reqwest::Client {
        match &self.server.multiplexer {
            Some(multiplexer) => Box::pin(multiplexer.choose(&self.server.http, self.current())).await,
            None => &self.server.http,
        }
    }

    pub(crate) fn request(&self, call: &Call) -> RequestBuilder {
        let mut url = self.url().clone();
        if let Ok(mut path) = url.path_segments_mut() {
            match call.path.split_first() {
                Some((first, rest)) if first.is_empty() => path.pop_if_empty().push("v1").extend(rest),
                _ => path.pop_if_empty().extend(["v1", "spaces", &self.space]).extend(&call.path),
            };
        }
        let mut request = self.server.http.request(call.method.clone(), url).query(&call.query);
        if let Some(value) = self.relayed_token.as_ref().or(self
            .server
            .authorization
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref())
        {
            request = request.header(AUTHORIZATION, value);
        }
        if let Some((kind, body)) = &call.body {
            request = request.header(CONTENT_TYPE, *kind).body(body.clone());
        }
        if let Some(created) = self.batch_created.filter(|_| call.method != Method::GET) {
            request = request.header(BATCH_CREATED, created.to_string());
        }
        call.key.iter().fold(request, |request, key| request.header(IDEMPOTENCY_KEY, key))
    }

    /// Fails over to the next URL, unless a concurrent request already has. Returns the URL that failed.
    fn fail_over_from(&self, failed: Option<&Url>) -> &str {
        let Server { urls, current, .. } = &*self.server;
        let is_failed = |url: &Url| {
            failed.is_some_and(|failed| {
                failed.origin() == url.origin() && failed.path().starts_with(url.path())
            })
        };
        let number = urls.iter().position(is_failed).unwrap_or(self.current().0);
        current
            .compare_exchange(number, (number + 1) % urls.len(), Ordering::Relaxed, Ordering::Relaxed)
            .ok();
        urls[number].as_str().trim_end_matches('/')
    }

    /// Completes when a health check of the current server times out. It never does if there is no other server to try.
    async fn wait_until_unresponsive(&self) -> reqwest::Error {
        if !self.server.has_other_servers {
            return std::future::pending().await;
        }
        let health = format!("{}/healthz", self.url().as_str().trim_end_matches('/'));
        loop {
            tokio::time::sleep(PROBE).await;
            match self.server.http.get(&health).timeout(PROBE).send().await {
                // Only a timeout counts. A server that refuses connections may still be finishing its last requests.
                Err(error) if error.is_timeout() => return error,
                _ => {}
            }
        }
    }

    /// Runs a transfer, and aborts it if the server stops answering health checks.
    pub(crate) async fn abort_if_unresponsive<T>(
        &self,
        transfer: impl Future<Output = reqwest::Result<T>>,
    ) -> reqwest::Result<T> {
        tokio::select! {
            biased;
            outcome = transfer => outcome,
            error = async { Box::pin(self.wait_until_unresponsive()).await } => Err(error),
        }
    }

    /// Converts a connection failure into an `Error`, and fails over to the next URL.
    pub(crate) fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        let cause = space_model::text::root_cause(error);
        let url = self.fail_over_from(error.downcast_ref().and_then(reqwest::Error::url));
        match crate::trust::complaint(error) {
            Some(complaint) => {
                Error::Untrusted(format!("no secure connection was made to the server at {url}: {complaint}"))
            }
            None => Error::Unreachable(format!("cannot reach the server at {url}: {cause}")),
        }
    }

    /// Reloads the token from its file. Returns true if it differs from the one that was `sent`.
    fn renew_token(&self, sent: Option<HeaderValue>) -> bool {
        let current = self.server.access.current_token().and_then(|token| bearer(&token).ok());
        let renewed = current.filter(|current| Some(current) != sent.as_ref());
        renewed
            .map(|value| {
                *self.server.authorization.write().unwrap_or_else(PoisonError::into_inner) = Some(value)
            })
            .is_some()
    }

    /// Sends a request once, and returns the response with its body unread. Any status but 2xx becomes an error.
    pub(crate) async fn open(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.build().map_err(|error| Error::Invalid(error.without_url().to_string()))?;
        let sent = request.headers().get(AUTHORIZATION).cloned();
        let response = self.abort_if_unresponsive(async { self.http().await.execute(request).await }).await;
        let response = response.map_err(|error| {
            // If the connection was accepted, the address is right, and the request may have been carried out.
            let was_taken = !error.is_connect() || crate::trust::was_hung_up(&error);
            self.server.reached.fetch_or(was_taken, Ordering::Relaxed);
            self.unreachable(&error)
        })?;
        let status = response.status();
        if status.is_success() {
            self.server.reached.store(true, Ordering::Relaxed);
            return Ok(response);
        }
        if status == 401 && self.relayed_token.is_none() && self.renew_token(sent) {
            self.server.reached.store(true, Ordering::Relaxed);
            return Err(Error::Unreachable("the token was refused, and its file has a new one".into()));
        }
        let url = response.url().clone();
        // Fail over now, so that other requests avoid this URL while the error's body is read.
        if status.is_server_error() {
            self.fail_over_from(Some(&url));
        }
        let fix =
            if status == 404 { "; check the URL, and that a proxy there has a server behind it" } else { "" };
        let detail = format!("{} answered with HTTP {status}{fix}", url.origin().ascii_serialization());
        let retry_after_seconds =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let body =
            tokio::time::timeout(POLL, response.bytes()).await.ok().and_then(Result::ok).unwrap_or_default();
        let ours = serde_json::from_slice::<Problem>(&body)
            .ok()
            .filter(|problem| problem.is_ours() && problem.status == status.as_u16());
        self.server.reached.fetch_or(ours.is_some(), Ordering::Relaxed);
        let (kind, title, status) = ("about:blank".into(), status.to_string(), status.as_u16());
        let refusal = Error::Refused(ours.unwrap_or(message!(Problem {
            kind,
            title,
            status,
            detail,
            retry_after_seconds
        })));
        if status < 500 && refusal.is_specific_to_url() {
            self.fail_over_from(Some(&url));
        }
        Err(refusal)
    }

    pub(crate) async fn finish(&self, mut response: Response) -> Result<Answer> {
        let (status, headers) = (response.status().as_u16(), std::mem::take(response.headers_mut()));
        Ok(Answer {
            status,
            headers,
            body: self
                .abort_if_unresponsive(response.bytes())
                .await
                .map_err(|error| self.unreachable(&error))?,
        })
    }

    async fn send_once(&self, call: &Call, timeout: Duration) -> Result<Answer> {
        self.finish(self.open(self.request(call).timeout(timeout)).await?).await
    }

    pub(crate) async fn send(&self, call: Call) -> Result<Answer> {
        // A request that only waits can be repeated at any time.
        let mut retrier = self.retrier(call.key.is_none() && !call.wait.is_zero());
        if call.key.is_some() {
            retrier.patience = Some(self.patience.min(RETRY_TIMEOUT));
        }
        loop {
            match self.send_once(&call, call.wait + GRACE).await {
                Ok(answer) => return Ok(answer),
                Err(error) => retrier.after(error).await?,
            }
        }
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.send(call).await?.parse()
    }

    /// Succeeds if a server would take requests now: the one at this URL, or else any of this client's.
    pub async fn ready(&self, url: Option<&str>) -> Result<()> {
        let mut outcome = Ok(());
        for url in url.map_or_else(|| self.server.urls.iter().map(Url::as_str).collect(), |url| vec![url]) {
            let request =
                self.server.http.get(format!("{}/readyz", url.trim_end_matches('/'))).timeout(PROBE);
            outcome = self.open(request).await.map(drop);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Sends one exchange of a taker. It is never retried, because after a failure the taker resynchronizes by listing the jobs
    /// that it holds.
    pub async fn exchange(&self, exchange: &Exchange, timeout: Duration) -> Result<ExchangeReply> {
        self.send_once(&Call::post(&["exchange"]).json(exchange)?, timeout).await?.parse()
    }
}
