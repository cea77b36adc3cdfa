//! Sends the requests of `object_store` through reqwest.

use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Connector;

#[derive(Debug)]
struct Transport(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allows_http =
            options.get_config_value(&ClientConfigKey::AllowHttp).is_some_and(|value| value == "true");
        let client =
            reqwest::Client::builder().http1_only().https_only(!allows_http).connect_timeout(CONNECT_TIMEOUT);
        let client = client
            .build()
            .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        Ok(HttpClient::new(Transport(client)))
    }
}

/// The kind decides whether `object_store` tries again.
fn classify(error: reqwest::Error) -> HttpError {
    let kind = match &error {
        error if error.is_builder() || error.is_redirect() => HttpErrorKind::InvalidRequest,
        error if error.is_connect() => HttpErrorKind::Connect,
        error if error.is_request() => HttpErrorKind::Request,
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
