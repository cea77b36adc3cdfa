//! Admits a call: checks its caller's role and rate limits, and connects it to its space's engine.

use super::permission::{Class, Permission, Right, Rule};
use super::rate_limiter::{BodyPermit, RequestPermit};
use super::state::Service;
use crate::auth::Identity;
use crate::registry::NamedSpace;
use space_core::caller::Caller;
use space_core::error::{Error, Kind, Result, refuse};
use space_core::state_machine::{GetStatus, Request};
use space_core::tuples::Keyed;
use space_model::id::Id;
use space_model::limits;
use space_model::wire::BatchStatus;
use space_model::wire::Role;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// A call that has passed the checks of some permission. It counts against its user's limits until it is dropped.
pub struct Admission {
    pub(super) service: Arc<Service>,
    pub(super) identity: Arc<Identity>,
    pub(super) caller: Caller,
    /// Empty for a call outside any space.
    pub(super) space_name: String,
    rule: Rule,
    /// How long the call may wait for its answer.
    wait: Duration,
    /// `None` for a public call, which has no user.
    permit: Option<RequestPermit>,
    /// Set if the caller sees all only because the space is shared.
    sharing: Option<CancellationToken>,
}

/// An admission with the permission `P`, whose methods are the calls that `P` allows. A front end gets a new one for
/// each call, since the rate limits count admissions.
pub struct Authorized<P>(Arc<Admission>, PhantomData<fn() -> P>);

impl<P> std::ops::Deref for Authorized<P> {
    type Target = Admission;

    fn deref(&self) -> &Admission {
        &self.0
    }
}

/// Makes a call safe to repeat: for ten minutes, the same key and content get the first reply. The default has no key.
#[derive(Default)]
pub struct Idempotency<'a> {
    pub key: Option<&'a [u8]>,
    /// What tells this call from others, in any form. The same key with other content is refused.
    pub content: Vec<&'a [u8]>,
}

impl Service {
    /// Admits one call, which may wait this long for its answer. `space` is `None` for a call outside any space.
    pub fn authorize<P: Permission>(
        self: &Arc<Self>,
        identity: Arc<Identity>,
        space: Option<&str>,
        wait: Duration,
    ) -> Result<Authorized<P>> {
        Arc::new(self.admit(P::RULE, identity, space, wait)?).authorized()
    }

    /// Like [`Self::authorize`], for a front end that looks the rule up in a table.
    pub fn admit(
        self: &Arc<Self>,
        rule: Rule,
        identity: Arc<Identity>,
        space: Option<&str>,
        wait: Duration,
    ) -> Result<Admission> {
        let role = rule.role(&identity, space)?;
        let sharing =
            space.filter(|_| role == Role::User).and_then(|space| self.registry.get(space).ok()?.sharing());
        let mut caller = Caller::new(identity.user.clone(), role, sharing.is_some());
        caller.serves = caller.serves.or(identity.serves.clone());
        let class = if rule.class == Class::Plain && !wait.is_zero() { Class::Waiting } else { rule.class };
        let permit = match rule.right {
            Right::Public => None,
            _ => {
                identity.check_current()?;
                Some(self.rate_limiter.admit(&caller, class, &self.registry.quotas())?)
            }
        };
        if wait > limits::WAIT {
            refuse!(Invalid, "a request waits at most a day; repeat it to wait longer");
        }
        let (service, space_name) = (self.clone(), space.unwrap_or_default().into());
        Ok(Admission { service, identity, caller, space_name, rule, wait, permit, sharing })
    }
}

impl Admission {
    /// Lets this call change only a batch that was created at this time.
    pub fn expect_batch(&mut self, created: Option<jiff::Timestamp>) {
        self.caller.batch_created = created;
    }

    /// Fails unless this call was admitted with the permission `P`.
    pub fn authorized<P: Permission>(self: Arc<Self>) -> Result<Authorized<P>> {
        if self.rule != P::RULE {
            refuse!(Internal, "this call was admitted with another permission");
        }
        Ok(Authorized(self, PhantomData))
    }

    /// Completes once the admission no longer holds, for example because the token was revoked. The front end
    /// must then drop the call, and give its caller this error.
    pub async fn ended(&self) -> Error {
        match self.sharing.clone().unwrap_or_default().run_until_cancelled(self.identity.end()).await {
            Some(error) => error,
            None => Kind::Stopping.because("the space is no longer shared; try again"),
        }
    }

    /// Waits until the user may have this many more bytes of requests in memory.
    pub async fn reserve_memory(&self, bytes: usize) -> Option<BodyPermit> {
        Some(self.permit.as_ref()?.room(bytes).await)
    }

    /// The space's address, which job tuples show.
    pub fn space_url(&self) -> Result<Arc<str>> {
        Ok(self.space()?.url.clone())
    }

    pub(super) fn space(&self) -> Result<Arc<NamedSpace>> {
        self.service.registry.get(&self.space_name)
    }

    /// Runs blocking work on the server's shared state. It finishes even if the call is dropped.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Service) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let service = self.service.clone();
        crate::blocking::blocking(move || work(&service)).await
    }

    pub(super) fn keyed(&self, once: &Idempotency<'_>) -> Result<Option<Keyed>> {
        match once.key {
            Some(key) if key.len() > limits::NAME_BYTES => {
                refuse!(Invalid, "an idempotency key has at most {} bytes", limits::NAME_BYTES)
            }
            Some([0, ..]) => refuse!(Invalid, "idempotency keys that start with a NUL are the server's own"),
            key => Ok(key.map(|key| Keyed::new(&self.caller.user, key, &once.content))),
        }
    }

    pub(super) async fn send<R: Request>(&self, keyed: Option<Keyed>, request: R) -> Result<R::Reply> {
        self.space()?.engine.call(self.caller.clone(), keyed, self.wait, request).await
    }

    pub(super) fn ask<R: Request>(&self, request: R) -> impl Future<Output = Result<R::Reply>> {
        self.send(None, request)
    }

    /// A batch's status as it is now, however long the call may wait.
    pub(super) async fn status_now(&self, id: Id) -> Result<BatchStatus> {
        self.space()?.engine.call(self.caller.clone(), None, Duration::ZERO, GetStatus(id)).await
    }

    /// Replaces a batch's name in an ID by its number.
    pub(super) async fn numbered(&self, id: Id) -> Result<Id> {
        let Id::Named(_) = id else { return Ok(id) };
        Ok(self.status_now(id.clone()).await?.id.map_or(Ok(id), |id| id.parse())?)
    }
}
