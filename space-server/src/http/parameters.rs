//! Reads a request's parameters from its path and its query.

use axum::extract::{FromRequestParts, Query, RawPathParams};
use axum::http::request::Parts;
use space_core::error::{Kind, Result, refuse};
use space_model::text::excerpt;

#[derive(Default)]
pub struct Parameters {
    query: Vec<(String, String)>,
    path: Vec<(String, String)>,
}

impl Parameters {
    pub async fn read(head: &mut Parts) -> Result<Self> {
        let query =
            Query::try_from_uri(&head.uri).map_err(|_| Kind::Invalid.because("the query cannot be read"))?.0;
        let path = RawPathParams::from_request_parts(head, &())
            .await
            .map_err(|_| Kind::Invalid.because("the path is not UTF-8"))?;
        Ok(Self { query, path: path.iter().map(|(name, value)| (name.into(), value.into())).collect() })
    }

    pub fn check(&self, known: &[&str]) -> Result<()> {
        match self.query.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => refuse!(
                Invalid,
                "this route has no parameter \"{}\"; it takes: {}",
                excerpt(name),
                if known.is_empty() { "none".into() } else { known.join(", ") }
            ),
            None => Ok(()),
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.query.iter().chain(&self.path).map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The path wins over the query. A parameter that is empty counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.all()
            .rfind(|(given, _)| *given == name)
            .map(|(_, value)| value)
            .filter(|value| !value.is_empty())
    }
}
