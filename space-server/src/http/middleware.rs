//! Takes every request through authentication, forwarding, admission, its handler and the audit log.

use super::access_log::AccessLog;
use super::app::App;
use super::parameters::{Parameters, SPACE, WAIT};
use super::render::last_event;
use super::request::{HttpRequest, session};
use super::route::{Payload, Route};
use crate::blocking::internal_error;
use crate::service::{Admission, Credentials, Identity, Right};
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, ORIGIN};
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt};
use space_core::error::{Kind, Result, refuse};
use space_listener::Peer;
use space_model::wire::BATCH_CREATED;
use space_store::Member;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use tracing::Instrument;

impl AccessLog {
    async fn identify(&self, head: &Parts, peer: &Peer) -> Result<Arc<Identity>> {
        let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = authorization.and_then(|value| value.split_once(' '));
        let token =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        // A browser's certificate is ignored, because it is also sent with requests that other sites' pages make.
        let is_browser = head.headers.contains_key(ORIGIN) || head.headers.contains_key("sec-fetch-site");
        let certificate = peer.certificate.as_deref().filter(|_| !is_browser);
        // Another site's page cannot know a session's proof. Should it ever learn one, its browser still says where it is from.
        let is_foreign =
            head.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
        let session = session(head, &self.parameters).filter(|_| !is_foreign);
        self.app.service.authenticate(Credentials { token, session, certificate }).await
    }

    /// The space that the route is about, if any.
    fn space(&self) -> Option<&str> {
        self.route.path.starts_with('~').then(|| self.parameters.segment(SPACE))
    }

    /// Notes the request's address and authenticates its caller. Returns the peer, and the server to forward to, if any.
    async fn receive(&mut self, head: &mut Parts) -> Result<(Peer, Option<Member>)> {
        let (app, route) = (self.app.clone(), self.route);
        let Some(mut peer) = head.extensions.remove::<Peer>() else {
            refuse!(Invalid, "the request came over no connection")
        };
        // Only the last entry was written by the proxy. The client can forge the others.
        let forwarded =
            head.headers.get_all("x-forwarded-for").iter().next_back().filter(|_| app.behind_proxy);
        let forwarded =
            forwarded.and_then(|list| list.to_str().ok()?.rsplit(',').next()?.trim().parse().ok());
        peer.address = forwarded.unwrap_or(peer.address);
        self.address = Some(peer.address);
        self.parameters = Parameters::read(head).await?.into();
        if route.rule.right == Right::Public {
            return Ok((peer, None));
        }
        let mut was_forwarded = false;
        if let Some(forwarder) = &app.forwarder {
            if let Some(origin) = forwarder.origin(&head.headers)? {
                (self.address, was_forwarded) = (Some(origin.address), true);
                peer = origin;
            }
            head.extensions.insert(peer.clone());
        }
        // An unauthenticated caller is refused here, and so learns nothing about the other servers.
        let identity = self.identify(head, &peer).await?;
        self.identity = Some(identity.clone());
        let elsewhere = app.forwarder.as_ref().zip(self.space());
        let Some((forwarder, name)) = elsewhere.filter(|(forwarder, name)| !forwarder.runs_here(name)) else {
            return Ok((peer, None));
        };
        // A space can be without an owner for seconds, and the token may be revoked during that wait.
        tokio::select! {
            biased;
            error = identity.end() => Err(error),
            owner = Box::pin(forwarder.locate(name, was_forwarded)) => Ok((peer, owner?)),
        }
    }

    /// A caller without the permission is refused before the parameters are checked or the body is read.
    fn admit(&self, head: Parts, body: Body) -> Result<HttpRequest> {
        let waits_long = self.route.waits_unasked() && self.parameters.text(WAIT).is_none();
        let wait = if waits_long { Ok(space_model::limits::WAIT) } else { self.parameters.wait() };
        let identity = self.identity.clone().unwrap_or_default();
        let mut admission = self.app.service.admit(
            self.route.rule,
            identity,
            self.space(),
            wait.clone().unwrap_or_default(),
        )?;
        self.parameters.check(self.route.query).and(wait)?;
        let created =
            head.headers.get(BATCH_CREATED).map(|value| String::from_utf8_lossy(value.as_bytes()).parse());
        admission.expect_batch(created.transpose().map_err(|_| {
            Kind::Invalid.because("Jobspace-Batch-Created is no time; copy `created` from the batch's status")
        })?);
        Ok(HttpRequest::new(self.app.clone(), admission.into(), self.parameters.clone(), head, body))
    }
}

/// Makes a streamed reply end when its admission does, for example when the token is revoked.
fn end_with_admission(response: Response, admission: Arc<Admission>, is_events: bool) -> Response {
    if response.body().size_hint().exact().is_some() {
        return response;
    }
    response.map(|body| {
        let pieces = futures_util::stream::unfold(Some((body.into_data_stream(), admission)), move |state| async move {
            let (mut pieces, admission) = state?;
            let piece = tokio::select! {
                biased;
                error = admission.ended() => {
                    return Some((if is_events { Ok(last_event(&error).into()) } else { Err(axum::Error::new(error)) }, None));
                }
                piece = pieces.next() => piece?,
            };
            Some((piece, Some((pieces, admission))))
        });
        Body::from_stream(pieces)
    })
}

pub async fn serve(app: Arc<App>, route: &'static Route, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let mut request_log = AccessLog::new(app.clone(), route, &mut head);
    let span = request_log.span();
    let answer = async {
        let (peer, owner) = Box::pin(request_log.receive(&mut head)).await?;
        if let Some((owner, forwarder)) = owner.zip(app.forwarder.as_ref()) {
            request_log.is_forwarded = true;
            return Box::pin(forwarder.send(owner, &peer, head, body)).await;
        }
        let request = request_log.admit(head, body)?;
        let (admission, handling) = (request.admission.clone(), (route.handler)(request)?);
        let handling = AssertUnwindSafe(handling)
            .catch_unwind()
            .map(|handled| handled.unwrap_or_else(|_| Err(internal_error())));
        if route.ends_own_token() {
            return handling.await;
        }
        let response = tokio::select! {
            biased;
            response = handling => response?,
            error = admission.ended() => return Err(error),
        };
        Ok(end_with_admission(response, admission, matches!(route.reply, Payload::Events)))
    };
    let answer = answer.instrument(span).await;
    let response = request_log.end(answer);
    if route.is_for_admins() && response.status().is_success() {
        app.service.audit.sync().await;
    }
    response
}
