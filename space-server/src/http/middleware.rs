//! Authenticates every request, and checks the caller's role and rate limits.

use super::access_log::AccessLog;
use super::rate_limiter::{Class, RequestPermit};
use super::routes::{Payload, Right, Route};
use super::{App, Parameters, RequestContext, watch};
use crate::auth::{Identity, Secret};
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, COOKIE, ORIGIN};
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::StreamExt;
use space_core::caller::Caller;
use space_core::error::{Error, Kind, Result, refuse};
use space_listener::Peer;
use space_model::text::excerpt;
use space_model::wire::{EVERY, Role};
use space_store::Member;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

const PROOF: &str = "jobspace-proof";

/// Proof that a request has passed the checks. It is held until the request ends.
pub struct Admission {
    pub identity: Arc<Identity>,
    pub pass: RequestPermit,
    /// Set if the caller sees all only because the space is shared.
    sharing: Option<CancellationToken>,
}

fn revoked(identity: &Identity) -> Error {
    Kind::Unauthorized.because(format!("the {} was revoked or has expired; get a new one", identity.via))
}

impl Admission {
    async fn end(&self) -> Error {
        let ended = self.sharing.clone().unwrap_or_default().run_until_cancelled(self.identity.end()).await;
        match ended {
            Some(()) => revoked(&self.identity),
            None => Kind::Stopping.because("the space is no longer shared; try again"),
        }
    }
}

fn role(route: &Route, identity: &Identity, space: Option<&str>) -> Result<Role> {
    let (user, role) = (&identity.user, identity.roles.in_space(space.unwrap_or(EVERY)));
    let (allowed, wanted): (&[Role], _) = match route.right {
        _ if identity.is_pilot && !route.is_for_pilots() => {
            refuse!(Forbidden, "a pilot's token serves only to run jobs")
        }
        _ if identity.is_browser && !route.is_for_browsers() => {
            refuse!(Forbidden, "a session serves only the dashboard; use a token")
        }
        // The handler checks the role in each space itself.
        Right::Public | Right::Known => return Ok(role.unwrap_or(Role::Taker)),
        Right::Member => (&[Role::Admin, Role::User, Role::Viewer, Role::Taker], "a role"),
        Right::See => (&[Role::Admin, Role::User, Role::Viewer], "the role viewer, user or admin"),
        Right::Work => (&[Role::Admin, Role::User, Role::Taker], "the role taker, user or admin"),
        Right::Change => (&[Role::Admin, Role::User], "the role user or admin"),
        Right::Admin => (&[Role::Admin], "the role admin"),
    };
    let place = || space.map_or("all spaces".into(), |space| format!("the space {}", excerpt(space)));
    match role {
        Some(role) if allowed.contains(&role) => Ok(role),
        Some(role) => {
            refuse!(Forbidden, "this needs {wanted} in {}, and {user} has the role {role}", place())
        }
        None => refuse!(
            Forbidden,
            "this needs {wanted} in {}, and {user} has none; name another space with --space, or ask an admin",
            place()
        ),
    }
}

/// Reads both halves of a browser's session secret. A link cannot set a header, so the proof may also be a query parameter.
pub fn session(head: &Parts, parameters: &Parameters) -> Option<Secret> {
    let proof = head.headers.get(PROOF).and_then(|value| value.to_str().ok()).or(parameters.text("proof"))?;
    Some(Secret::find(proof, head.headers.get_all(COOKIE).iter().filter_map(|value| value.to_str().ok())))
}

impl AccessLog {
    async fn identify(&self, head: &Parts, peer: &Peer) -> Result<Arc<Identity>> {
        let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        // A browser's certificate is ignored, because it is also sent with requests that other sites' pages make.
        let is_browser = head.headers.contains_key(ORIGIN) || head.headers.contains_key("sec-fetch-site");
        let certificate = peer.certificate.as_deref().filter(|_| !is_browser);
        self.app.auth.identify(authorization, session(head, &self.parameters), certificate).await
    }

    /// The space that the route is about, if any.
    fn space(&self) -> Option<&str> {
        self.route.path.starts_with('~').then(|| self.parameters.text("space").unwrap_or_default())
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
        if route.right == Right::Public {
            return Ok((peer, None));
        }
        let mut was_forwarded = false;
        if let Some(forwarder) = &app.forwarder {
            forwarder.cluster.check_heartbeat()?;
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
        let Some((forwarder, name)) = elsewhere.filter(|(_, name)| app.registry.get(name).is_err()) else {
            return Ok((peer, None));
        };
        // A space can be without an owner for seconds, and the token may be revoked during that wait.
        tokio::select! {
            biased;
            () = identity.end() => Err(revoked(&identity)),
            owner = Box::pin(forwarder.locate(&app.registry, name, was_forwarded)) => Ok((peer, owner?)),
        }
    }

    fn admit(&self, head: Parts, body: Body) -> Result<RequestContext> {
        let (app, route, space) = (self.app.clone(), self.route, self.space());
        let Some(identity) = self.identity.clone() else {
            let nobody = Caller::new("".into(), Role::Taker, false);
            return RequestContext::new(app, route, (nobody, None), self.parameters.clone(), head, body);
        };
        let role = role(route, &identity, space)?;
        let sharing =
            space.filter(|_| role == Role::User).and_then(|space| app.registry.get(space).ok()?.sharing());
        let mut caller = Caller::new(identity.user.clone(), role, sharing.is_some());
        caller.serves = caller.serves.or(identity.serves.clone());
        let class = match self.parameters.text("wait") {
            _ if route.is_heartbeat() => Class::Heartbeat,
            _ if matches!(route.reply, Payload::Events) => Class::Watching,
            None | Some("0") => Class::Plain,
            _ => Class::Waiting,
        };
        let pass = app.rate_limiter.admit(&caller, class, &app.registry.quotas())?;
        let admission = Arc::new(Admission { identity, pass, sharing });
        RequestContext::new(app, route, (caller, Some(admission)), self.parameters.clone(), head, body)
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
                error = admission.end() => {
                    return Some((if is_events { Ok(watch::last_event(&error).into()) } else { Err(axum::Error::new(error)) }, None));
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
        let context = request_log.admit(head, body)?;
        let (admission, handling) = (context.admission.clone(), (route.handler)(context));
        let Some(admission) = admission.filter(|_| !route.ends_own_token()) else { return handling.await };
        let response = tokio::select! {
            biased;
            response = handling => response?,
            error = admission.end() => return Err(error),
        };
        Ok(end_with_admission(response, admission, matches!(route.reply, Payload::Events)))
    };
    let answer = answer.instrument(span).await;
    let response = request_log.end(answer);
    if route.right == Right::Admin && response.status().is_success() {
        app.audit.sync().await;
    }
    response
}
