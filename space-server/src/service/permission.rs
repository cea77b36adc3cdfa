//! Defines the permissions that calls need, and decides who has each.

use crate::auth::Identity;
use space_core::error::{Result, refuse};
use space_model::text::excerpt;
use space_model::wire::{EVERY, Role};

/// The roles that have a permission. Each call still shows its caller only what they may see.
#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    Public,
    /// Any authenticated caller.
    Known,
    /// Any role in the space.
    Member,
    /// Viewers, users and admins.
    See,
    /// Takers, users and admins.
    Work,
    /// Users and admins.
    Change,
    /// The space's admins.
    Admin,
    /// Those who have the admin role in all spaces.
    AdminOfAll,
}

/// Which of a user's limits a call counts against.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Plain,
    /// A plain call that may wait for its answer.
    Waiting,
    Watching,
    /// A call that keeps leases alive.
    Heartbeat,
}

/// The restricted credentials that have a permission too, if their role allows it.
#[derive(Clone, Copy, PartialEq)]
enum Also {
    Nobody,
    Pilots,
    Browsers,
    Both,
}

/// Says who has a permission.
#[derive(Clone, Copy, PartialEq)]
pub struct Rule {
    pub right: Right,
    pub class: Class,
    also: Also,
}

/// One of the types in [`can`].
pub trait Permission {
    const RULE: Rule;
}

/// The permissions. Each is a type, so that a call without the one that it needs does not compile.
pub mod can {
    macro_rules! permissions {
        ($($name:ident: $right:ident, $also:ident, $class:ident, $doc:literal;)*) => {$(
            #[doc = $doc]
            pub enum $name {}

            impl super::Permission for $name {
                const RULE: super::Rule = super::Rule {
                    right: super::Right::$right,
                    class: super::Class::$class,
                    also: super::Also::$also,
                };
            }
        )*};
    }

    permissions! {
        Connect:      Public,     Nobody,   Plain,     "Probe the server, and sign in with a code.";
        UseToken:     Known,      Nobody,   Plain,     "Read metrics, and invite a browser.";
        Browse:       Known,      Browsers, Plain,     "List spaces, and sign out.";
        ViewAccount:  Member,     Browsers, Plain,     "Read a role, a quota and its usage.";
        Download:     Member,     Pilots,   Plain,     "Read stored files.";
        View:         See,        Browsers, Plain,     "Read tuples, jobs, results and history.";
        Watch:        See,        Browsers, Watching,  "Follow the changes of tuples.";
        Take:         Work,       Nobody,   Plain,     "Take tuples, end their leases, and get tokens for pilots.";
        Renew:        Work,       Nobody,   Heartbeat, "Renew leases.";
        Upload:       Work,       Both,     Plain,     "Store files and checkpoints.";
        Exchange:     Work,       Pilots,   Heartbeat, "Report as a taker, and get jobs.";
        Control:      Change,     Browsers, Plain,     "Cancel, hold, release and retry jobs, and drain takers.";
        Submit:       Change,     Browsers, Plain,     "Submit a batch in one request, and call services.";
        Change:       Change,     Nobody,   Plain,     "Submit in parts, append and purge jobs, write tuples, name data, and stop takers.";
        ManageSpace:  Admin,      Nobody,   Plain,     "Create, configure and delete a space.";
        ManageServer: AdminOfAll, Nobody,   Plain,     "Manage tokens, quotas and backups, and read the audit log.";
    }
}

impl Rule {
    /// The role in which this identity has the permission.
    pub(super) fn role(self, identity: &Identity, space: Option<&str>) -> Result<Role> {
        let space = space.filter(|_| self.right != Right::AdminOfAll);
        let (user, role) = (&identity.user, identity.roles.in_space(space.unwrap_or(EVERY)));
        let (allowed, wanted): (&[Role], _) = match self.right {
            _ if identity.is_pilot && !matches!(self.also, Also::Pilots | Also::Both) => {
                refuse!(Forbidden, "a pilot's token serves only to run jobs")
            }
            _ if identity.is_browser && !matches!(self.also, Also::Browsers | Also::Both) => {
                refuse!(Forbidden, "a session serves only the dashboard; use a token")
            }
            // These calls check the role in each space themselves.
            Right::Public | Right::Known => return Ok(role.unwrap_or(Role::Taker)),
            Right::Member => (&[Role::Admin, Role::User, Role::Viewer, Role::Taker], "a role"),
            Right::See => (&[Role::Admin, Role::User, Role::Viewer], "the role viewer, user or admin"),
            Right::Work => (&[Role::Admin, Role::User, Role::Taker], "the role taker, user or admin"),
            Right::Change => (&[Role::Admin, Role::User], "the role user or admin"),
            Right::Admin | Right::AdminOfAll => (&[Role::Admin], "the role admin"),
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
}
