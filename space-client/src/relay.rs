//! Forwards requests for a taker's relay. None of this is part of the public interface.

use crate::{Client, Error, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Body, Method, Response, Url};
use tokio::sync::OnceCell;

/// Carries all requests to a server over one HTTP/2 connection.
pub(crate) struct Multiplexer {
    pub http: reqwest::Client,
    /// For each URL, whether it speaks HTTP/2. A proxy in front may not.
    pub works: Vec<OnceCell<bool>>,
}

impl Multiplexer {
    /// Picks the HTTP/2 client if the URL supports it, and otherwise `plain`. The result of the probe is cached.
    pub async fn choose<'a>(
        &'a self,
        plain: &'a reqwest::Client,
        (number, url): (usize, &Url),
    ) -> &'a reqwest::Client {
        let health = format!("{}/healthz", url.as_str().trim_end_matches('/'));
        let probe = async |http: &reqwest::Client| {
            http.get(&health).timeout(crate::transport::POLL).send().await.map(drop)
        };
        let find_out = async || match probe(&self.http).await {
            Ok(()) => Ok(true),
            // If HTTP/1 works, try HTTP/2 once more, since the server may have come up between the two probes.
            Err(_) => Ok::<_, reqwest::Error>(probe(plain).await.map(|()| probe(&self.http))?.await.is_ok()),
        };
        if self.works[number].get_or_try_init(find_out).await.is_ok_and(|works| !works) {
            plain
        } else {
            &self.http
        }
    }
}

#[doc(hidden)]
impl Client {
    /// Forwards a request for this client's space with only the sender's own token, and returns the response unchanged.
    pub async fn forward(
        &self,
        method: Method,
        target: &str,
        headers: HeaderMap,
        body: Option<Body>,
    ) -> Result<Response> {
        let base = self.url().as_str().trim_end_matches('/');
        let space = format!("{base}/v1/spaces/{}/", self.space);
        let url = Url::parse(&format!("{base}{target}")).ok().filter(|url| url.as_str().starts_with(&space));
        let Some(url) = url else {
            return Err(Error::Invalid(format!("this relay serves only the space {}", self.space)));
        };
        // Without a token, the server would authenticate the request by the relay's own certificate.
        if !headers
            .get(AUTHORIZATION)
            .is_some_and(|value| value.as_bytes().starts_with(b"Bearer ") && value.to_str().is_ok())
        {
            return Err(Error::Invalid("a relay passes on only requests with a token".into()));
        }
        let mut request = reqwest::Request::new(method, url);
        (*request.headers_mut(), *request.body_mut()) = (headers, body);
        self.http().await.execute(request).await.map_err(|error| self.unreachable(&error))
    }

    /// A client that shares this connection, but sends the token from `headers`.
    pub fn on_behalf_of(&self, headers: &HeaderMap) -> Self {
        Self { relayed_token: headers.get(AUTHORIZATION).cloned(), ..self.clone() }
    }
}
