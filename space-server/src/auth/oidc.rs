//! Identifies users by a JWT from an OpenID Connect issuer.

use super::{Identity, Roles};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;
use space_core::error::{Kind, Result, refuse};
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// The issuer's keys are fetched again after this long, so that a withdrawn key stops being accepted.
const FRESH: Duration = Duration::from_secs(600);
/// Tokens with unknown keys trigger a fetch at most this often.
const PAUSE: Duration = Duration::from_secs(2);
const DOCUMENT_BYTES: usize = 1 << 20;

/// The table `[oidc]` of the server's configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    issuer: String,
    audience: String,
    user_claim: Option<String>,
    groups_claim: Option<String>,
    roles: BTreeMap<String, Roles>,
}

pub struct Issuer {
    settings: Oidc,
    http: reqwest::Client,
    /// The issuer's keys, and when we last tried to fetch them.
    keys: RwLock<(Arc<[Jwk]>, Option<Instant>)>,
    /// Locked during a fetch. Holds the error of the last fetch, if it failed.
    fetching: tokio::sync::Mutex<Option<String>>,
}

fn secure(url: &str) -> Result<Url, String> {
    let is_loopback = |url: &Url| {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
    };
    let url = Url::parse(url)
        .ok()
        .filter(|url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url));
    url.ok_or_else(|| "its URL must start with https://".into())
}

impl Issuer {
    /// `ca` holds further authorities to trust, as PEM.
    pub fn new(settings: Oidc, ca: Option<&str>) -> Result<Self> {
        let unusable = |error: &dyn std::fmt::Display| {
            Kind::Invalid.because(format!("the OpenID Connect issuer cannot be used: {error}"))
        };
        let url = secure(&settings.issuer).map_err(|error| unusable(&error))?;
        settings.roles.values().try_for_each(Roles::check)?;
        let authorities = reqwest::Certificate::from_pem_bundle(ca.unwrap_or_default().as_bytes())
            .map_err(|error| unusable(&error))?;
        let mut http =
            reqwest::Client::builder().timeout(Duration::from_secs(10)).https_only(url.scheme() == "https");
        if url.scheme() == "http" {
            http = http.no_proxy().redirect(reqwest::redirect::Policy::none());
        }
        let http = authorities.into_iter().fold(http, reqwest::ClientBuilder::add_root_certificate).build();
        Ok(Self {
            settings,
            http: http.map_err(|error| unusable(&error))?,
            keys: RwLock::default(),
            fetching: Default::default(),
        })
    }

    async fn get(&self, url: &str) -> Result<Value, String> {
        let cause = |error: reqwest::Error| space_model::text::root_cause(&error).to_string();
        let mut response = self
            .http
            .get(secure(url)?)
            .send()
            .await
            .and_then(|response| response.error_for_status())
            .map_err(cause)?;
        let mut bytes = Vec::new();
        while let Some(piece) =
            response.chunk().await.map_err(cause)?.filter(|_| bytes.len() < DOCUMENT_BYTES)
        {
            bytes.extend(piece);
        }
        serde_json::from_slice(&bytes).map_err(|error| format!("{url} is no JSON: {error}"))
    }

    async fn fetch(&self) -> Result<Arc<[Jwk]>, String> {
        let issuer = &self.settings.issuer;
        let document =
            self.get(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
        if document["issuer"] != **issuer {
            return Err(format!(
                "it calls itself {}; write exactly that in the server's configuration",
                document["issuer"]
            ));
        }
        let set = self.get(document["jwks_uri"].as_str().unwrap_or_default()).await?;
        let keys = set["keys"].as_array().into_iter().flatten().filter_map(|key| Jwk::deserialize(key).ok());
        // With a symmetric key in a public list, anybody could sign.
        let signs = |key: &Jwk| {
            !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
                && key.common.public_key_use != Some(PublicKeyUse::Encryption)
        };
        Ok(keys.filter(signs).collect())
    }

    /// The keys that may have signed a token with this key id. While the issuer is unreachable, the cached keys stay valid.
    async fn keys(&self, id: Option<&str>) -> Result<Vec<Jwk>> {
        let known = || {
            let (keys, tried) = self.keys.read().unwrap_or_else(PoisonError::into_inner).clone();
            let keys: Vec<Jwk> = keys
                .iter()
                .filter(|key| id.is_none() || key.common.key_id.as_deref() == id)
                .cloned()
                .collect();
            let is_due =
                tried.is_none_or(|tried| tried.elapsed() > if keys.is_empty() { PAUSE } else { FRESH });
            (keys, is_due)
        };
        let (keys, is_due) = known();
        let mut failure = match self.fetching.try_lock() {
            _ if !keys.is_empty() && !is_due => return Ok(keys),
            Ok(failure) => failure,
            Err(_) if !keys.is_empty() => return Ok(keys),
            Err(_) => self.fetching.lock().await,
        };
        if known().1 {
            let fetched = self.fetch().await.inspect_err(|error| {
                tracing::warn!("the keys of the OpenID Connect issuer cannot be fetched: {error}")
            });
            let mut keys = self.keys.write().unwrap_or_else(PoisonError::into_inner);
            (keys.1, *failure) = (Some(Instant::now()), fetched.map(|fetched| keys.0 = fetched).err());
        }
        match known().0 {
            keys if !keys.is_empty() || failure.is_none() => Ok(keys),
            _ => refuse!(
                Stopping,
                "the server cannot fetch the keys of its OpenID Connect issuer; its log says why"
            ),
        }
    }

    pub async fn identify(&self, token: &str) -> Result<Arc<Identity>> {
        let Oidc { issuer, audience, user_claim, groups_claim, roles } = &self.settings;
        let refused = |why: &str| {
            Kind::Unauthorized
                .because(format!("the JWT is refused, since {why}; get a new one from {issuer}"))
        };
        let header = jsonwebtoken::decode_header(token).map_err(|_| refused("it cannot be read"))?;
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[issuer]);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        let mut claims = Err(ErrorKind::InvalidSignature);
        for key in
            self.keys(header.kid.as_deref()).await?.iter().filter_map(|key| DecodingKey::from_jwk(key).ok())
        {
            if matches!(claims, Err(ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm)) {
                claims = jsonwebtoken::decode::<Value>(token, &key, &validation)
                    .map(|data| data.claims)
                    .map_err(|error| error.into_kind());
            }
        }
        let claims = claims.map_err(|error| match error {
            ErrorKind::ExpiredSignature => refused("it has expired"),
            ErrorKind::ImmatureSignature => refused("it is not valid yet"),
            ErrorKind::InvalidIssuer => refused("it names another issuer"),
            ErrorKind::InvalidAudience => refused(&format!("its audience is not {audience}")),
            ErrorKind::MissingRequiredClaim(claim) => refused(&format!("it lacks the claim {claim}")),
            _ => refused("none of the issuer's keys has signed it"),
        })?;
        let claim = user_claim.as_deref().unwrap_or("sub");
        let user = claims[claim].as_str().ok_or_else(|| refused(&format!("it lacks the claim {claim}")))?;
        // Entra marks a verified address with `xms_edov`, and some issuers write `true` as a string.
        let is_true = |claim: &str| claims[claim] == true || claims[claim] == "true";
        if claim == "email" && !is_true("email_verified") && !is_true("xms_edov") {
            return Err(refused(
                "neither email_verified nor xms_edov says that its email address is verified",
            ));
        }
        let claim = groups_claim.as_deref().unwrap_or("groups");
        let listed = claims[claim].as_array().map_or(std::slice::from_ref(&claims[claim]), Vec::as_slice);
        // Keycloak writes a group as a path, such as `/chem`.
        let names = listed
            .iter()
            .filter_map(Value::as_str)
            .flat_map(|path| [path, path.strip_prefix('/').unwrap_or(path)]);
        let found = Roles::from_table(roles, user, &names.collect::<Vec<_>>())?;
        // Entra leaves out the groups of a user who has too many.
        let lacks_groups = (!claims["_claim_names"][claim].is_null()
            || claim == "groups" && is_true("hasgroups"))
            && !roles.contains_key(user)
            && roles.keys().any(|key| key.starts_with("group:"));
        if lacks_groups {
            refuse!(
                Unauthorized,
                "the issuer has left {user}'s groups out of the JWT, as there are too many; an admin can have it send \
                 only the groups that are assigned to this application, or give the user an entry in roles"
            );
        }
        Ok(Arc::new(Identity {
            user: user.into(),
            via: "JWT".into(),
            roles: found,
            expires: claims["exp"]
                .as_f64()
                .and_then(|seconds| jiff::Timestamp::from_second(seconds as i64).ok()),
            ..Identity::default()
        }))
    }
}
