//! Who asks, as far as one space needs to know.

use space_model::wire::{ADMIN, Quota, Quotas, Role};
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct Caller {
    pub user: Arc<str>,
    pub role: Role,
    /// By their role, or because the space is shared.
    pub sees_all: bool,
    /// The one owner whose jobs they may run, unless they may run all.
    pub serves: Option<Arc<str>>,
}

impl Caller {
    pub fn new(user: Arc<str>, role: Role, is_shared: bool) -> Self {
        Self {
            serves: (role != Role::Taker).then(|| user.clone()),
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

    /// A site works for many, so it has no limit that was not set for it by name.
    pub fn quota(&self, quotas: &Quotas) -> Quota {
        if self.is_taker() {
            quotas.users.get(&*self.user).copied().unwrap_or_default()
        } else {
            quotas.of(&self.user)
        }
    }

    /// The one owner whose things they see, unless they see all. A taker owns nothing.
    pub fn only(&self) -> Option<&str> {
        (!self.sees_all).then(|| if self.is_taker() { "" } else { &*self.user })
    }

    /// Whether they may read the values of an owner's variables. All that the taker role finds is a job to run.
    pub fn sees_env(&self, owner: &str) -> bool {
        matches!(self.role, Role::Admin | Role::Taker) || *self.user == *owner
    }

    pub fn sees(&self, owner: &str) -> bool {
        self.only().is_none_or(|only| only == owner)
    }
}

/// An owner's name in a record. Most spaces have one user, whose name then takes no room.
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
