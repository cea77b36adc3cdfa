//! Forwards a request to the server that owns its space. That server authenticates the caller again.

use crate::auth::Tokens;
use crate::cluster::Cluster;
use crate::registry::Registry;
use crate::service::Service;
use axum::body::{Body, HttpBody};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use space_core::error::{Error, Kind, Result, refuse};
use space_listener::Peer;
use space_store::Member;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

const FORWARDED: &str = "jobspace-forwarded";
/// Hop-by-hop headers, which are not forwarded.
const HOP_BY_HOP_HEADERS: [&str; 8] =
    ["connection", "host", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade", "expect"];
/// The number of connections to each other server. One connection carries 20,000 requests at a time.
const CONNECTIONS: usize = 8;

/// The content of the forwarding header: facts that only the server the caller connected to can know.
#[derive(Serialize, Deserialize)]
struct Origin {
    secret: String,
    /// The id of the server that the request is meant for.
    to: String,
    address: IpAddr,
    certificate: Option<Vec<u8>>,
}

/// A server's id, its TLS pin, and the number of a connection to it.
type PeerKey = (String, Option<String>, usize);

pub struct Forwarder {
    cluster: Arc<Cluster>,
    registry: Arc<Registry>,
    tokens: Arc<Tokens>,
    stall: Duration,
    stopping: CancellationToken,
    clients: Mutex<HashMap<PeerKey, reqwest::Client>>,
}

fn strip(headers: &mut HeaderMap) {
    HOP_BY_HOP_HEADERS.into_iter().for_each(|name| drop(headers.remove(name)));
}

fn forwarding_error(owner: &Member, cause: impl std::fmt::Display) -> Error {
    tracing::debug!(server = owner.url, "a request was not forwarded: {cause}");
    Kind::Unavailable.because(format!(
        "the server that owns this space does not answer this one at {}: {cause}",
        owner.url
    ))
}

impl Forwarder {
    /// Returns `None` for a server that shares no database.
    pub fn new(service: &Service, stall: Duration) -> Option<Self> {
        Some(Self {
            cluster: service.cluster.clone()?,
            registry: service.registry.clone(),
            tokens: service.auth.tokens.clone(),
            stall,
            stopping: service.stopping.clone(),
            clients: Mutex::default(),
        })
    }

    pub fn runs_here(&self, space: &str) -> bool {
        self.registry.get(space).is_ok()
    }

    /// The original caller, if another server has forwarded this request.
    pub fn origin(&self, headers: &HeaderMap) -> Result<Option<Peer>> {
        let Some(header) = headers.get(FORWARDED) else { return Ok(None) };
        let origin = serde_json::from_slice::<Origin>(header.as_bytes()).ok();
        let is_for_us = origin.as_ref().is_some_and(|origin| *origin.to == *self.cluster.id);
        let secret = self.tokens.servers_secret();
        match origin.filter(|origin| origin.secret.as_bytes().ct_eq(secret.as_bytes()).into()) {
            // The secret changes with the admin's token, and the servers pick that up as much as one heartbeat apart.
            None if is_for_us => {
                refuse!(Unavailable, "the servers are changing over to a new secret; try again")
            }
            None => refuse!(Forbidden, "only the servers of this database send {FORWARDED}"),
            Some(_) if !is_for_us => refuse!(
                Unavailable,
                "a request for one server has reached another; unless that has just restarted, give each its own --advertise URL"
            ),
            Some(Origin { address, certificate, .. }) => {
                Ok(Some(Peer { address, certificate: certificate.map(Into::into) }))
            }
        }
    }

    /// The server that owns this space, if it is not this one.
    pub async fn locate(&self, name: &str, was_forwarded: bool) -> Result<Option<Member>> {
        let locating =
            self.stopping.run_until_cancelled(self.cluster.locate(&self.registry, name, was_forwarded));
        locating.await.unwrap_or_else(|| Err(space_core::error::stopping()))
    }

    fn client(&self, owner: &Member) -> Result<reqwest::Client> {
        let key = (owner.id.clone(), owner.pin.clone(), fastrand::usize(..CONNECTIONS));
        let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        clients.retain(|(id, ..), _| self.cluster.is_member(id));
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .tls_built_in_root_certs(false)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(self.cluster.term)
            .pool_idle_timeout(self.stall / 2)
            .http2_prior_knowledge()
            .http2_keep_alive_interval(self.cluster.term)
            .http2_keep_alive_timeout(3 * self.cluster.term)
            .http2_initial_stream_window_size(2 << 20)
            .http2_initial_connection_window_size(i32::MAX as u32);
        if owner.pin.is_some() {
            let trust = space_tls::Trust { pin: owner.pin.clone(), ..Default::default() };
            let mut tls = space_tls::client_config(trust).map_err(|error| forwarding_error(owner, error))?;
            tls.alpn_protocols = vec![b"h2".into()];
            builder = builder.use_preconfigured_tls(tls);
        }
        let client = builder.build().map_err(|error| forwarding_error(owner, error))?;
        Ok(clients.entry(key).or_insert(client).clone())
    }

    /// Forwards a request and streams the reply back. The reply is cut short if either server goes away.
    pub async fn send(&self, owner: Member, peer: &Peer, mut head: Parts, body: Body) -> Result<Response> {
        let certificate = peer.certificate.as_deref().map(Vec::from);
        let origin = Origin {
            secret: self.tokens.servers_secret(),
            to: owner.id.clone(),
            address: peer.address,
            certificate,
        };
        let mut origin = HeaderValue::try_from(serde_json::json!(origin).to_string())
            .map_err(|error| forwarding_error(&owner, error))?;
        origin.set_sensitive(true);
        strip(&mut head.headers);
        head.headers.insert(FORWARDED, origin);
        let url = format!("{}{}", owner.url, head.uri.path_and_query().map_or("", |path| path.as_str()));
        let mut request = self.client(&owner)?.request(head.method, url).headers(head.headers);
        if !body.is_end_stream() {
            request = request.body(reqwest::Body::wrap_stream(body.into_data_stream()));
        }
        let (cluster, id) = (self.cluster.clone(), owner.id.clone());
        let mut loss = Box::pin(async move { cluster.wait_until_gone(&id).await });
        let response = tokio::select! {
            response = request.send() => response,
            () = &mut loss => return Err(forwarding_error(&owner, "it has fallen silent; try again")),
            () = self.stopping.cancelled() => return Err(space_core::error::stopping()),
        };
        let mut response =
            response.map_err(|error| forwarding_error(&owner, space_model::text::root_cause(&error)))?;
        let (status, mut headers) = (response.status(), std::mem::take(response.headers_mut()));
        strip(&mut headers);
        // When this server stops, a download gets a few seconds to finish. An event stream would only delay
        // the stop, so it ends at once.
        let stopping = if headers.contains_key("content-length") {
            CancellationToken::new()
        } else {
            self.stopping.clone()
        };
        let end = Box::pin(async move { stopping.run_until_cancelled(loss).await });
        let pieces = futures_util::stream::try_unfold(
            (response.bytes_stream().boxed(), end),
            async |(mut pieces, mut end)| {
                tokio::select! {
                    biased;
                    piece = pieces.next() => Ok(piece.transpose().map_err(axum::Error::new)?.map(|piece| (piece, (pieces, end)))),
                    _ = &mut end => Err(axum::Error::new(space_core::error::stopping())),
                }
            },
        );
        let mut response = Response::new(Body::from_stream(pieces));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }
}
