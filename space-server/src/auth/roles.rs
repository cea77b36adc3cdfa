//! Maps a user to a role in each space.

use serde::Deserialize;
use space_core::error::{Result, refuse};
use space_model::id::{check_name, check_plain_name};
use space_model::wire::{ADMIN, EVERY, Role};
use std::collections::BTreeMap;

/// Roles by space name. The key `*` covers all other spaces.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Written")]
pub struct Roles(pub BTreeMap<String, Role>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a role (admin, user, taker or viewer), or a table of spaces and roles")]
enum Written {
    Everywhere(Role),
    BySpace(BTreeMap<String, Role>),
}

impl From<Written> for Roles {
    fn from(written: Written) -> Self {
        match written {
            Written::Everywhere(role) => Self([(EVERY.into(), role)].into()),
            Written::BySpace(roles) => Self(roles),
        }
    }
}

pub fn check_user(user: &str) -> Result<()> {
    if user == EVERY {
        refuse!(Invalid, "\"{EVERY}\" stands for every user, and cannot be one's name");
    } else if user.contains(space_core::caller::FOR) {
        refuse!(
            Invalid,
            "only pilots have names with \"{}\" in them; choose another",
            space_core::caller::FOR
        );
    }
    Ok(check_name("user's name", user)?)
}

impl Roles {
    pub fn in_space(&self, space: &str) -> Option<Role> {
        self.0.get(space).or(self.0.get(EVERY)).copied()
    }

    pub fn check(&self) -> Result<()> {
        if self.0.is_empty() || self.0.len() > space_model::limits::SPACES {
            refuse!(
                Invalid,
                "give a role for 1 to {} spaces, as in {{\"*\": \"user\"}}",
                space_model::limits::SPACES
            );
        }
        Ok(self
            .0
            .keys()
            .filter(|space| *space != EVERY)
            .try_for_each(|space| check_plain_name("space's name", space))?)
    }

    /// Looks up the roles of a certificate or JWT user in a table of the configuration. An entry with the user's name decides.
    /// Otherwise they get, in each space, the highest role of their groups and of `*`.
    pub fn from_table(table: &BTreeMap<String, Self>, user: &str, groups: &[&str]) -> Result<Self> {
        if check_user(user).is_err() || user == ADMIN || user.starts_with("group:") {
            refuse!(Unauthorized, "{:?} cannot be the name of a user here", space_model::text::excerpt(user));
        } else if let Some(own) = table.get(user) {
            return Ok(own.clone());
        }
        let keys = groups.iter().map(|group| format!("group:{group}")).chain([EVERY.into()]);
        let all: Vec<&Self> = keys.filter_map(|key| table.get(&key)).collect();
        let highest = |space: &String| {
            Some((space.clone(), all.iter().filter_map(|roles| roles.in_space(space)).max()?))
        };
        Ok(Self(all.iter().flat_map(|roles| roles.0.keys()).filter_map(highest).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_decides_and_groups_add_up() {
        let table =
            "'*' = 'viewer'\n'group:chem' = { chem = 'user' }\n'group:ops' = 'admin'\nbob = { bio = 'user' }";
        let table: BTreeMap<String, Roles> = toml::from_str(table).unwrap();
        let role =
            |user, groups: &[&str], space| Roles::from_table(&table, user, groups).unwrap().in_space(space);
        assert_eq!(role("ann", &["chem"], "chem"), Some(Role::User));
        assert_eq!(role("ann", &["chem"], "bio"), Some(Role::Viewer));
        assert_eq!(role("ann", &["chem", "ops"], "chem"), Some(Role::Admin));
        assert_eq!(role("bob", &["ops"], "chem"), None);
        for user in ["admin", "*", "group:ops", "", "a\nb"] {
            assert!(Roles::from_table(&table, user, &[]).is_err(), "{user}");
        }
    }
}
