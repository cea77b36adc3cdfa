//! Describes the user behind a request, and what they may see and run in one space.

use space_model::wire::{ADMIN, Quota, Quotas, Role};
use std::sync::Arc;

/// Joins a site and an owner into a pilot's user name, as in `north for ann`. An owner can read the token of the pilot that runs
/// under their account, so that pilot is a separate user, with no access to the site's other pilots.
pub const FOR: &str = " for ";

#[derive(Debug, Clone)]
pub struct Caller {
    pub user: Arc<str>,
    pub role: Role,
    /// True if the caller sees every owner's jobs and tuples, because of their role or because the space is shared.
    pub sees_all: bool,
    /// If set, the caller may run only this owner's jobs.
    pub serves: Option<Arc<str>>,
    /// If set, the request may change only a batch that was created then. Restoring an older backup reuses batch numbers.
    pub batch_created: Option<jiff::Timestamp>,
}

impl Caller {
    pub fn new(user: Arc<str>, role: Role, is_shared: bool) -> Self {
        Self {
            serves: (role != Role::Taker).then(|| user.clone()),
            batch_created: None,
            user,
            role,
            sees_all: matches!(role, Role::Admin | Role::Viewer) || is_shared && role == Role::User,
        }
    }

    pub fn admin() -> Self {
        Self::new(ADMIN.into(), Role::Admin, false)
    }

    pub fn is_taker(&self) -> bool {
        self.role == Role::Taker
    }

    /// The caller's quota. A site's taker works for many users, so the default quota does not apply to it,
    /// only one set for its name.
    pub fn quota(&self, quotas: &Quotas) -> Quota {
        if self.is_taker() {
            quotas.users.get(&*self.user).copied().unwrap_or_default()
        } else {
            quotas.of(&self.user)
        }
    }

    /// The only owner whose jobs and tuples the caller sees, or `None` if they see all. A taker owns nothing, so it gets "".
    pub fn only(&self) -> Option<&str> {
        (!self.sees_all).then(|| if self.is_taker() { "" } else { &*self.user })
    }

    /// Whether the caller may read the values of this owner's environment variables. The taker role may,
    /// because it only finds jobs that it is to run.
    pub fn sees_env(&self, owner: &str) -> bool {
        matches!(self.role, Role::Admin | Role::Taker) || *self.user == *owner
    }

    pub fn sees(&self, owner: &str) -> bool {
        self.only().is_none_or(|only| only == owner)
    }
}

/// An owner's name in a stored record. `None` stands for `admin`, which saves room because most spaces have no other user.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Name(Option<Arc<str>>);

impl Name {
    pub fn new(user: &Arc<str>) -> Self {
        Self((**user != *ADMIN).then(|| user.clone()))
    }

    pub fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or(ADMIN)
    }

    pub fn is_admin(&self) -> bool {
        self.0.is_none()
    }
}
