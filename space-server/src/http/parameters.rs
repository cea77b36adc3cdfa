//! Defines the parameters of all routes, and reads them from a request's path and query.

use axum::extract::{FromRequestParts, Query, RawPathParams};
use axum::http::request::Parts;
use space_core::error::{Kind, Result, refuse};
use space_model::text::excerpt;
use space_model::units::parse_duration;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Parameter {
    pub name: &'static str,
    /// Its type in JSON Schema.
    pub kind: &'static str,
    pub description: &'static str,
}

macro_rules! parameters {
    ($($constant:ident $name:literal $kind:ident $description:expr;)*) => {$(
        pub const $constant: Parameter = Parameter { name: $name, kind: stringify!($kind), description: $description };
    )*};
}

parameters! {
    AFTER "after" string "Continues behind this id or cursor.";
    AFTER_EACH "after_each" string "IDs whose jobs its own wait for, place by place.";
    AFTER_JOBS "after" string "IDs that all its jobs wait for, such as 12,13:always.";
    AS_RUN "as_run" boolean "As its last attempt got it: with its inputs from other steps, and the alternative that it ran.";
    BATCH "batch" string ID.description;
    BATCH_CREATED "Jobspace-Batch-Created" string "The batch's created. Any other batch is not changed. An append to a stream needs it.";
    BATCH_ORDER "order" string "oldest, or newest.";
    DATA "data" boolean "Includes small outputs in JSON.";
    EXPLAIN "explain" boolean "Adds the headers Explain-Index and Explain-Examined.";
    FILE "file" string "The file's name.";
    FIRST_BYTE "offset" integer "The first byte to send. Beyond the end, the reply is empty.";
    FOR "for" string TERM.description;
    HASH "hash" string "The file's SHA-256.";
    ID "id" string "A batch (12), a job (12.7), a range (12.1-50), or a writer's own JobID. A batch can also be last, or go by its name.";
    IDEMPOTENCY "Idempotency-Key" string "Makes the request safe to repeat for ten minutes.";
    JOB_LEASE "lease" string "The lease of the running job that the file is for.";
    KEY "key" string "Submitting the same again under this key returns the same batch.";
    LATEST "latest" boolean "Gives the last events, and not the first.";
    LEASE "lease" string "The lease's token.";
    LENGTH "length" integer "The most bytes to send.";
    MAX "max" integer "The most to return; a reply holds at most 1000.";
    MAX_FAILS "max_fails" integer "Once this many jobs have failed, the others end SKIPPED.";
    MAX_RUNNING "max_running" integer "The most attempts of the batch that run at once.";
    NAME "name" string "The name.";
    NOTABLE "notable" boolean "Leaves out the jobs' changes of Status.";
    OFFSET "offset" integer "Where in the upload the body starts.";
    OPEN "open" boolean "The batch takes more jobs until it is closed.";
    OUTCOME "outcome" string "SUCCEEDED, FAILED, CANCELLED or SKIPPED.";
    OWN_NAME "name" string "Only your own batches of this name.";
    PATH "path" string "A path in the job's result.";
    POLICY "policy" string "fair, earliest-start or random.";
    PRIORITY "priority" integer "From -1000 to 1000; higher comes first.";
    PROOF "proof" string "For the dashboard's links, in the place of the header Jobspace-Proof.";
    RESULT_ORDER "order" string "finishing, or index.";
    SEARCH "search" string "A part of a job's id, name, step or NAME=VALUE, in any case. A page may be empty though more follow.";
    SHARED "shared" boolean "Whether the space's users see and change each other's things.";
    SINCE "since" string "How far back to start, such as 2d.";
    SITE "site" string "Only this site may serve it.";
    SPACE "space" string "The space's name.";
    STATUS "status" string "WAITING, NEW, SUBMITTED or DONE.";
    STDOUT "stdout" boolean "Includes small standard outputs in JSON, and no other data.";
    TAKER "taker" string "The jobs' ServerID.";
    TERM "lease" string "The lease's term, such as 90s.";
    TTL "ttl" string "How long the tuples live, such as 1h.";
    UNFINISHED "unfinished" boolean "Only those with jobs that are not DONE.";
    UNSTARTED "unstarted" boolean "Only the jobs that no taker has been given.";
    UPLOAD "upload" string "A name of the sender's choice, under which the upload can resume.";
    USER "user" string "The user's name.";
    WAIT "wait" string "How long to hold the reply, such as 30s.";
}

/// The parameters that a route's path may name.
pub const IN_PATHS: [Parameter; 9] = [FILE, HASH, ID, LEASE, NAME, PATH, SPACE, UPLOAD, USER];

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

    /// Refuses a query with other parameters than these.
    pub fn check(&self, known: &[Parameter]) -> Result<()> {
        let names = || known.iter().map(|known| known.name);
        match self.query.iter().find(|(name, _)| !names().any(|known| known == name)) {
            Some((name, _)) => refuse!(
                Invalid,
                "this route has no parameter \"{}\"; it takes: {}",
                excerpt(name),
                if known.is_empty() { "none".into() } else { Vec::from_iter(names()).join(", ") }
            ),
            None => Ok(()),
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.query.iter().chain(&self.path).map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The path wins over the query. A parameter that is empty counts as absent.
    pub fn named(&self, name: &str) -> Option<&str> {
        self.all()
            .rfind(|(given, _)| *given == name)
            .map(|(_, value)| value)
            .filter(|value| !value.is_empty())
    }

    pub fn text(&self, parameter: Parameter) -> Option<&str> {
        self.named(parameter.name)
    }

    /// A parameter that the route's path names, and that is therefore present.
    pub fn segment(&self, parameter: Parameter) -> &str {
        self.text(parameter).unwrap_or_default()
    }

    pub fn flag(&self, parameter: Parameter) -> bool {
        let is_no = |value: &str| ["false", "0", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no));
        self.all().any(|(given, value)| given == parameter.name && !is_no(value))
    }

    fn parse<T, E: Display>(
        &self,
        parameter: Parameter,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(parameter) else { return Ok(None) };
        parse(text)
            .map(Some)
            .map_err(|error| Kind::Invalid.because(format!("{}={}: {error}", parameter.name, excerpt(text))))
    }

    pub fn get<T: FromStr<Err: Display>>(&self, parameter: Parameter) -> Result<Option<T>> {
        self.parse(parameter, str::parse)
    }

    pub fn duration(&self, parameter: Parameter) -> Result<Option<Duration>> {
        self.parse(parameter, parse_duration)
    }

    pub fn wait(&self) -> Result<Duration> {
        let wait =
            self.parse(WAIT, |text| if text == "0" { Ok(Duration::ZERO) } else { parse_duration(text) })?;
        Ok(wait.unwrap_or_default())
    }

    pub fn id(&self) -> Result<space_model::id::Id> {
        Ok(self.segment(ID).parse()?)
    }
}
