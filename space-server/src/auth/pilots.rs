//! Issues and checks pilots' tokens. They are signed, not stored. One stops working when the token that requested it is revoked,
//! or when the admin's token is replaced.

use super::{Identity, Roles, Tokens, check_user};
use jiff::Timestamp;
use jsonwebtoken::{DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use space_core::caller::Caller;
use space_core::caller::FOR;
use space_core::error::{Kind, Result, refuse};
use space_model::wire::{NewPilotToken, Role, TokenInfo};
use space_model::{limits, units};
use std::collections::BTreeMap;
use std::sync::Arc;

pub const PREFIX: &str = "jsq_";

#[derive(Serialize, Deserialize)]
struct Claims {
    user: String,
    roles: BTreeMap<String, Role>,
    serves: Option<String>,
    parent: Option<u64>,
    until: Timestamp,
}

impl Tokens {
    pub fn for_pilot(
        &self,
        (parent, caller): (&Identity, &Caller),
        space: &str,
        new: NewPilotToken,
    ) -> Result<TokenInfo> {
        let (life, created) = (units::seconds(new.expires_seconds), Timestamp::now());
        new.owner.as_deref().map(check_user).transpose()?;
        if life.is_zero() || life > limits::PILOT_TOKEN_LIFE {
            let most = units::format_duration(limits::PILOT_TOKEN_LIFE);
            refuse!(Invalid, "a pilot's token needs expires_seconds, above zero and at most {most}");
        }
        let (user, role, serves) = match new.owner {
            Some(owner) if caller.is_taker() => {
                (format!("{}{FOR}{owner}", caller.user), Role::Taker, Some(owner))
            }
            Some(owner) if *owner != *caller.user => {
                refuse!(Forbidden, "only the taker role has pilots for other owners")
            }
            _ => (caller.user.to_string(), caller.role.min(Role::User), None),
        };
        let until =
            created.saturating_add(life).unwrap_or(created).min(parent.expires.unwrap_or(Timestamp::MAX));
        let claims =
            Claims { user, roles: [(space.into(), role)].into(), serves, parent: parent.token, until };
        let signed = jsonwebtoken::encode(
            &Header::default(),
            &claims,
            &EncodingKey::from_secret(&self.signing_key().0),
        );
        let token = signed.map_err(|error| Kind::Invalid.because(error.to_string()))?;
        let Claims { user, roles, .. } = claims;
        Ok(TokenInfo {
            name: "pilot".into(),
            user,
            roles,
            created,
            expires: Some(until),
            token: Some(format!("{PREFIX}{token}")),
        })
    }

    pub(super) fn find_pilot(&self, token: &str) -> Result<Arc<Identity>> {
        let refused = || {
            Kind::Unauthorized.because(
                "the pilot's token is wrong, that of its taker was revoked, or the admin's was replaced",
            )
        };
        let mut validation = Validation::default();
        validation.required_spec_claims.clear();
        let (key, key_replaced) = self.signing_key();
        let key = DecodingKey::from_secret(&key);
        let claims: Claims =
            jsonwebtoken::decode(&token[PREFIX.len()..], &key, &validation).map_err(|_| refused())?.claims;
        let parent = claims.parent.map(|start| self.by_hash_prefix(start).ok_or_else(refused)).transpose()?;
        Ok(Arc::new(Identity {
            user: claims.user.into(),
            via: "pilot's token".into(),
            roles: Roles(claims.roles),
            expires: Some(claims.until),
            revoked: parent.and_then(|parent| parent.revoked.clone()),
            key_replaced: Some(key_replaced),
            token: None,
            is_pilot: true,
            is_browser: false,
            serves: claims.serves.map(Arc::from),
        }))
    }
}
