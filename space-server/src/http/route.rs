//! Defines what the table of routes says about each route.

use super::parameters::Parameter;
use super::request::HttpRequest;
use crate::service::{Right, Rule};
use axum::http::Method;
use axum::response::Response;
use futures_util::future::BoxFuture;
use space_core::error::Result;
use utoipa::ToSchema;
use utoipa::openapi::{self, RefOr};

pub type Schemas = Vec<(String, RefOr<openapi::Schema>)>;

/// Adds a type's schema, and those that it refers to, and returns its name.
pub type Schema = fn(&mut Schemas) -> String;

pub fn schema<T: ToSchema>(schemas: &mut Schemas) -> String {
    schemas.push((T::name().into(), T::schema()));
    T::schemas(schemas);
    T::name().into()
}

/// The format of a body.
#[derive(Clone, Copy)]
pub enum Payload {
    Empty,
    Xml,
    Json(Schema),
    /// XML, or JSON where that is declared or asked for.
    Either(Schema),
    /// Plain text, or JSON where that is asked for.
    Text(Schema),
    Bytes,
    Events,
    /// Text of these content types.
    Media(&'static [&'static str]),
}

pub struct Route {
    /// Who may use the route.
    pub rule: Rule,
    pub method: Method,
    /// `~` stands for a space's path.
    pub path: &'static str,
    pub query: &'static [Parameter],
    pub body: Payload,
    pub statuses: &'static [u16],
    pub reply: Payload,
    pub summary: &'static str,
    pub handler: fn(HttpRequest) -> Result<BoxFuture<'static, Result<Response>>>,
}

impl Route {
    pub fn full_path(&self) -> String {
        self.path.replacen('~', "/v1/spaces/{space}", 1)
    }

    pub fn is_for_admins(&self) -> bool {
        matches!(self.rule.right, Right::Admin | Right::AdminOfAll)
    }

    /// Whether the request waits as long as any may, unless it says otherwise.
    pub fn waits_unasked(&self) -> bool {
        self.path == "~/services/{name}/call"
    }

    /// Whether the request may revoke its own token, and must still be answered.
    pub fn ends_own_token(&self) -> bool {
        self.path == "/v1/admin-token"
    }
}

/// Bodies that have no Rust type of their own. `openapi.rs` fills their schemas in.
pub mod untyped {
    macro_rules! placeholders {
        ($($name:ident),*) => {$(
            #[derive(utoipa::ToSchema)]
            pub struct $name {}
        )*};
    }

    placeholders!(Any, Count, Found, Submission);
}
