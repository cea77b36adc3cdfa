//! Sends the requests of `object_store` through reqwest.

use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use std::error::Error;

#[derive(Debug)]
pub struct Connector;

#[derive(Debug)]
struct Transport(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client =
            client(options).map_err(|source| object_store::Error::Generic { store: "S3", source })?;
        Ok(HttpClient::new(Transport(client)))
    }
}

/// Applies the options that `AWS_` variables can set, such as `AWS_PROXY_URL`. The callers set the time limits of requests.
fn client(options: &ClientOptions) -> Result<reqwest::Client, Box<dyn Error + Send + Sync>> {
    let get = |key| options.get_config_value(&key);
    let is_on =
        |key| get(key).is_some_and(|value| ["1", "true", "on", "yes", "y"].contains(&&*value.to_lowercase()));
    let mut client = reqwest::Client::builder()
        .http1_only()
        .https_only(!is_on(ClientConfigKey::AllowHttp))
        .danger_accept_invalid_certs(is_on(ClientConfigKey::AllowInvalidCertificates))
        .user_agent(get(ClientConfigKey::UserAgent).unwrap_or_else(|| "jobspace".into()));
    if let Some(limit) = get(ClientConfigKey::ConnectTimeout) {
        client = client.connect_timeout(limit.parse::<jiff::SignedDuration>()?.try_into()?);
    }
    if let Some(url) = get(ClientConfigKey::ProxyUrl) {
        let excluded =
            get(ClientConfigKey::ProxyExcludes).and_then(|hosts| reqwest::NoProxy::from_string(&hosts));
        client = client.proxy(reqwest::Proxy::all(url)?.no_proxy(excluded));
        if let Some(pem) = get(ClientConfigKey::ProxyCaCertificate) {
            client = client.add_root_certificate(reqwest::Certificate::from_pem(pem.as_bytes())?);
        }
    }
    Ok(client.build()?)
}

/// The kind decides whether `object_store` tries again.
fn classify(error: reqwest::Error) -> HttpError {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let kind = match causes.find_map(|cause| cause.downcast_ref::<hyper::Error>()) {
        _ if error.is_builder() || error.is_redirect() => HttpErrorKind::InvalidRequest,
        _ if error.is_connect() => HttpErrorKind::Connect,
        Some(cause) if cause.is_parse() => HttpErrorKind::Unknown,
        // The server has closed a connection that was kept open.
        Some(cause) if cause.is_closed() || cause.is_incomplete_message() => HttpErrorKind::Request,
        _ => HttpErrorKind::Interrupted,
    };
    HttpError::new(kind, error.without_url())
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let request = request.map(reqwest::Body::wrap).try_into().map_err(classify)?;
        let response: http::Response<reqwest::Body> = self.0.execute(request).await.map_err(classify)?.into();
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(classify))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    #[tokio::test]
    async fn a_proxy_is_used_and_an_answer_that_is_not_http_is_final() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        let options = ClientOptions::new().with_allow_http(true).with_proxy_url(proxy);
        let client = Connector.connect(&options).unwrap();
        let request = http::Request::get("http://127.0.0.1:1/key").body(Vec::new().into()).unwrap();
        let (outcome, head) = tokio::join!(client.execute(request), async {
            let (mut stream, mut head) = (listener.accept().await.unwrap().0, [0; 26]);
            stream.read_exact(&mut head).await.unwrap();
            stream.write_all(b"SSH-2.0\r\n\r\n").await.unwrap();
            (head, stream)
        });
        assert_eq!(&head.0, b"GET http://127.0.0.1:1/key");
        assert_eq!(outcome.unwrap_err().kind(), HttpErrorKind::Unknown);
    }
}
