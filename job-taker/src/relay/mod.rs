//! Lets other takers reach the server through this one.
//!
//! The relay forwards each request with its sender's own token, all over one connection. Its only state is a cache, so it can be
//! restarted, chained or bypassed at any time.

mod files;
mod upstream;

use crate::Site;
use crate::error::Context;
use crate::os::disk::{off_thread, store};
use crate::os::host;
use crate::staging::Cache;
use crate::stored::site_folder::SiteFolder;
use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use space_client::{Client, Error, Problem};
use space_listener::{Listener, Tls, bind};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;
use upstream::Upstream;

const STALL: Duration = Duration::from_secs(30);

pub struct Relay {
    /// The relay's address. With TLS, it includes the pin of the relay's key.
    pub url: String,
    _serving: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(
        address: &str,
        (site, name): (&Site, &str),
        site_folder: &SiteFolder,
        client: Client,
    ) -> Result<Self, crate::Error> {
        let wanted = address.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        let wanted = wanted.ok_or_else(|| {
            crate::Error::Site(format!(
                "\"{address}\" is not an address to listen on; write HOST:PORT, as in 0.0.0.0:7879"
            ))
        })?;
        // Reuse the previous port, since pilots from before a restart know only that one.
        let noted = site_folder.folder.join("relay-port");
        let earlier = std::fs::read_to_string(&noted)
            .ok()
            .and_then(|port| port.parse().ok())
            .filter(|_| wanted.port() == 0);
        let socket =
            bind(SocketAddr::new(wanted.ip(), earlier.unwrap_or(wanted.port()))).or_else(|_| bind(wanted));
        let (bound, socket) =
            socket.and_then(|socket| Ok((socket.local_addr()?, socket))).context(|error| {
                format!(
                    "the relay cannot listen on {wanted}: {error}; choose another address with --relay-listen"
                )
            })?;
        let host = match (&site.relay_host, bound) {
            (Some(host), _) => host.clone(),
            _ if bound.ip().is_unspecified() => host::name(),
            (_, SocketAddr::V4(bound)) => bound.ip().to_string(),
            (_, SocketAddr::V6(bound)) => format!("[{}]", bound.ip()),
        };
        let (folder, own_site) = (site_folder.folder.clone(), site.clone());
        let cache = off_thread(move || Ok(Cache::open(&folder, &own_site))).await?;
        let folder = site_folder.folder.clone();
        let secure = off_thread(move || {
            store(&noted, bound.port().to_string().as_bytes()).ok();

            let make = || {
                Tls::generate(&folder, vec!["relay".into()])
                    .and_then(|(files, pin)| Ok((Tls::new(files, None)?, pin)))
            };
            (!bound.ip().is_loopback()).then(make).transpose().map_err(io::Error::other)
        });
        let (tls, pin) = secure.await?.unzip();
        let url = match pin {
            Some(pin) => format!("https://{host}:{}#{pin}", bound.port()),
            None => format!("http://{host}:{}", bound.port()),
        };
        let name =
            percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string();
        let name =
            name.try_into().map_err(|_| crate::Error::site("the taker's name cannot stand in a header"))?;
        let upstream = Arc::new(Upstream { client, name, cache: cache.into() });
        let router = Router::new()
            .fallback(async move |request: Request| upstream.serve(request).await.unwrap_or_else(refusal));
        let serving = Listener { tls, router, stall: STALL }.serve(socket, std::future::pending());
        tracing::info!(url, "the relay listens");
        Ok(Self { url, _serving: AbortOnDropHandle::new(tokio::spawn(serving)) })
    }
}

fn refusal(error: Error) -> Response {
    let (status, word) = match error {
        Error::Invalid(_) => (StatusCode::FORBIDDEN, "forbidden"),
        _ => (StatusCode::BAD_GATEWAY, "unavailable"),
    };
    let problem = Problem {
        kind: Problem::type_named(word),
        title: status.to_string(),
        status: status.as_u16(),
        detail: format!("the relay: {error}"),
        retry_after_seconds: None,
    };
    (status, [(CONTENT_TYPE, "application/problem+json")], serde_json::json!(problem).to_string())
        .into_response()
}

impl Upstream {
    async fn serve(&self, request: Request) -> space_client::Result<Response> {
        let (head, body) = request.into_parts();
        if let Some(response) = files::serve(self, &head).await? {
            return Ok(response);
        }
        let body = (!body.is_end_stream()).then(|| reqwest::Body::wrap_stream(body.into_data_stream()));
        let mut response = self.forward(&head, self.headers(&head), body).await?;
        let (status, mut headers) = (response.status(), std::mem::take(response.headers_mut()));
        ["connection", "keep-alive", "transfer-encoding"]
            .into_iter()
            .for_each(|name| _ = headers.remove(name));
        Ok((status, headers, Body::from_stream(response.bytes_stream())).into_response())
    }
}
