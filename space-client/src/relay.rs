//! Forwards requests for a taker's relay.

use crate::{Client, Error, Result};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::{Body, Method, Response, Url};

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
