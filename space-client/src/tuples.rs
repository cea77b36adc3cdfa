//! Writes, reads, takes and counts tuples.

use crate::transport::{Answer, Call};
use crate::{Client, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use space_model::NAMESPACE;
use space_model::spec::JobSpec;
use space_model::wire::{self, Explanation, Ids, Tuples};
use space_model::xml::Document;
use std::time::{Duration, Instant};

/// A value as XML, by the rules of quick-xml: a struct is an element with its name, a field is a
/// child, and a field renamed to `@name` is an attribute.
///
/// In a template, a field that is `None` asks only that the element exists; with
/// `skip_serializing_if` it asks for nothing.
pub fn to_xml(value: &impl Serialize) -> Result<String> {
    quick_xml::se::to_string(value)
        .map_err(|error| Error::Invalid(format!("the value cannot be written as XML: {error}")))
}

/// A document that was read or taken.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Tuple {
    /// The tuple's id. Pass it to [`Query::after`] to continue reading after this tuple.
    pub id: String,
    /// The document as it was written.
    pub xml: String,
    /// The token of its lease and the lease's term. A NEW job is always taken under a lease.
    pub lease: Option<(String, Duration)>,
    /// The description of a job.
    pub job: Option<JobSpec>,
}

impl Tuple {
    /// The document as a serde type. See [`to_xml`].
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        quick_xml::de::from_str(&self.xml).map_err(|error| {
            Error::Invalid(format!("tuple {} does not have the expected form: {error}", self.id))
        })
    }
}

impl From<wire::Tuple> for Tuple {
    fn from(tuple: wire::Tuple) -> Self {
        Self {
            id: tuple.id,
            xml: tuple.xml,
            lease: tuple.lease.zip(tuple.lease_seconds.map(space_model::units::seconds)),
            job: tuple.spec,
        }
    }
}

/// The options that apply to all tuples of one write.
#[derive(Debug, Clone, Copy, Default)]
pub struct WriteOptions {
    ttl: Option<Duration>,
    priority: Option<i16>,
}

impl WriteOptions {
    /// The tuples vanish after this long.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// From -1000 to 1000. Higher matches first.
    pub fn priority(self, priority: i16) -> Self {
        Self { priority: Some(priority), ..self }
    }
}

/// A template, and how to search with it.
#[derive(Debug, Clone, Default)]
pub struct Query {
    pub(crate) template: String,
    wait: Duration,
    max: Option<usize>,
    after: Option<String>,
    pub(crate) lease: Option<Duration>,
}

impl Query {
    /// An empty template matches everything.
    pub fn new(template: impl Into<String>) -> Self {
        Self { template: template.into(), ..Self::default() }
    }

    /// Uses a serde value as the template. See [`to_xml`].
    pub fn like(example: &impl Serialize) -> Result<Self> {
        to_xml(example).map(Self::new)
    }

    /// Waits up to this long for a match. `Duration::MAX` waits for ever.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Returns up to this many tuples instead of one. A reply holds at most 1,000.
    pub fn max(self, max: usize) -> Self {
        Self { max: Some(max), ..self }
    }

    /// Reads only the tuples that come after the one with this id.
    pub fn after(self, id: impl Into<String>) -> Self {
        Self { after: Some(id.into()), ..self }
    }

    /// Takes under a lease of this term, so that the tuples come back unless they are completed.
    pub fn lease(self, term: Duration) -> Self {
        Self { lease: Some(term), ..self }
    }
}

/// Wraps documents in a `Tuples` envelope. Each is parsed first, so that none can inject markup outside its element. The
/// envelope uses a prefix, so that no document inherits a namespace from it.
pub(crate) fn envelope(documents: impl IntoIterator<Item: AsRef<str>>) -> Result<String> {
    let mut envelope = format!("<jobspace:Tuples xmlns:jobspace=\"{NAMESPACE}\">");
    for (number, text) in (1..).zip(documents) {
        let document =
            Document::parse(text.as_ref()).map_err(|error| error.within(format_args!("tuple {number}")))?;
        envelope.extend(["<jobspace:Tuple>", document.text(), "</jobspace:Tuple>"]);
    }
    Ok(envelope + "</jobspace:Tuples>")
}

impl Client {
    /// Writes one document, and returns its id.
    pub async fn write(&self, document: impl AsRef<str>) -> Result<String> {
        let id = self.write_all([document], WriteOptions::default()).await?.pop();
        id.ok_or_else(|| Error::BadReply("the server returned no id".into()))
    }

    /// Writes a serde value as a document. See [`to_xml`].
    pub async fn write_value(&self, value: &impl Serialize) -> Result<String> {
        self.write(to_xml(value)?).await
    }

    /// Writes up to 10,000 documents, all or nothing, and returns their ids.
    pub async fn write_all(
        &self,
        documents: impl IntoIterator<Item: AsRef<str>>,
        options: WriteOptions,
    ) -> Result<Vec<String>> {
        let call =
            Call::post(&["write"]).keyed().duration("ttl", options.ttl).with("priority", options.priority);
        self.ask_for_ids(call.xml(envelope(documents)?)).await
    }

    pub(crate) async fn ask_for_ids(&self, call: Call) -> Result<Vec<String>> {
        let Ids { ids, warnings, .. } = self.ask(call).await?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(ids)
    }

    /// Returns the best matches and leaves them in the space. The list is empty if the wait times out.
    pub async fn read(&self, query: &Query) -> Result<Vec<Tuple>> {
        self.search(query, || Call::post(&["read"]).with("after", query.after.as_ref())).await
    }

    /// Takes the best matches, so that nobody else gets them. The list is empty if the wait times out.
    pub async fn take(&self, query: &Query) -> Result<Vec<Tuple>> {
        self.search(query, || Call::post(&["take"]).keyed().duration("lease", query.lease)).await
    }

    async fn search(&self, query: &Query, call: impl Fn() -> Call) -> Result<Vec<Tuple>> {
        let start = Instant::now();
        loop {
            let call = call()
                .with("max", Some(query.max.unwrap_or(1)))
                .wait(query.wait.saturating_sub(start.elapsed()));
            let answer = self.send(call.xml(query.template.clone())).await?;
            if answer.status != 204 {
                return Ok(answer.parse::<Tuples>()?.tuples.into_iter().map(Tuple::from).collect());
            } else if start.elapsed() >= query.wait {
                return Ok(Vec::new());
            }
        }
    }

    /// The number of matches.
    pub async fn count(&self, query: &Query) -> Result<u64> {
        self.explain(query).await.map(|(count, _)| count)
    }

    /// The number of matches, with the indexes used and the number of tuples examined.
    pub async fn explain(&self, query: &Query) -> Result<(u64, Explanation)> {
        let answer: Answer =
            self.send(Call::post(&["count"]).with("explain", Some(true)).xml(query.template.clone())).await?;
        let indexes = answer
            .header("explain-index")
            .unwrap_or_default()
            .split(", ")
            .filter(|path| path.starts_with('/'));
        let examined = answer.header("explain-examined").and_then(|count| count.parse().ok()).unwrap_or(0);
        let indexes = indexes.map(String::from).collect();
        Ok((answer.parse()?, message!(Explanation { indexes, examined })))
    }
}
