//! Every route, once. The router, the check of tokens and parameters, and the OpenAPI document
//! are all made from this table.

use super::{
    Asked, backup, batches, control, exchange, files, jobs, leases, render, sources, spaces, tuples, watch,
};
use crate::error::Result;
use Payload::{Bytes, Either, Empty, Events, Json, Text, Xml};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;

/// What a body holds. Names are those of schemas in the OpenAPI document.
#[derive(Clone, Copy)]
pub enum Payload {
    Empty,
    Xml,
    Json(&'static str),
    /// XML, or JSON where that is declared or asked for.
    Either(&'static str),
    /// Plain text, or JSON where that is asked for.
    Text(&'static str),
    Bytes,
    Events,
}

pub struct Route {
    pub method: Method,
    /// `~` stands for a space's path.
    path: &'static str,
    pub query: &'static [&'static str],
    pub body: Payload,
    pub statuses: &'static [u16],
    pub reply: Payload,
    pub summary: &'static str,
    pub handler: fn(Asked) -> BoxFuture<'static, Result<Response>>,
}

impl Route {
    pub fn full_path(&self) -> String {
        self.path.replacen('~', "/v1/spaces/{space}", 1)
    }

    pub fn is_public(&self) -> bool {
        matches!(self.path, "/healthz" | "/openapi.json")
    }
}

macro_rules! routes {
    ($($method:ident $path:literal [$($query:literal),*] $body:expr => [$($status:literal),*] $reply:expr, $handler:path, $summary:literal;)*) => {
        pub static ROUTES: &[Route] = &[$(Route {
            method: Method::$method,
            path: $path,
            query: &[$($query),*],
            body: $body,
            statuses: &[$($status),*],
            reply: $reply,
            summary: $summary,
            handler: |asked| Box::pin($handler(asked)),
        }),*];
    };
}

routes! {
    GET "/healthz" [] Empty => [200] Text("Any"), health, "Answers while the server runs";
    GET "/openapi.json" [] Empty => [200] Json("Any"), document, "This document";

    GET "/v1/backup" [] Empty => [200] Bytes, backup::backup, "A backup of all spaces and their files";
    GET "/v1/spaces" [] Empty => [200] Either("SpaceList"), spaces::list, "Lists the spaces";
    PUT "~" [] Either("Hints") => [200, 201] Either("SpaceInfo"), spaces::put, "Creates a space, or sets its hints";
    GET "~" [] Empty => [200] Either("SpaceInfo"), spaces::get, "A space's hints and counts";
    DELETE "~" [] Empty => [204] Empty, spaces::delete, "Deletes a space with all that it holds";

    POST "~/write" ["ttl", "priority"] Xml => [201] Either("Ids"), tuples::write, "Writes one document, or all in a Tuples envelope";
    POST "~/read" ["wait", "max", "after", "explain"] Xml => [200, 204] Either("Found"), tuples::read, "Reads the best matches of a template";
    POST "~/take" ["wait", "max", "lease", "taker", "explain"] Xml => [200, 204] Either("Found"), tuples::take, "Takes the best matches of a template";
    POST "~/count" ["explain"] Xml => [200] Text("Count"), tuples::count, "Counts the matches of a template";
    POST "~/watch" ["after"] Xml => [200] Events, watch::watch, "Streams the changes that match a template";

    POST "~/leases/{lease}/renew" ["for"] Empty => [204] Empty, leases::renew, "Starts a fresh term";
    POST "~/leases/{lease}/release" [] Empty => [204] Empty, leases::release, "Puts the tuple back";
    POST "~/leases/{lease}/complete" ["ttl", "priority"] Either("JobResult") => [200] Either("Ids"), leases::complete, "Removes the tuple or finishes the job, and writes tuples in the same step";
    PUT "~/leases/{lease}/stdout" [] Bytes => [204] Empty, leases::stdout, "Sets a running job's standard output";
    PUT "~/leases/{lease}/stderr" [] Bytes => [204] Empty, leases::stderr, "Sets a running job's standard error";
    PUT "~/leases/{lease}/files/{*path}" [] Bytes => [204] Empty, leases::file, "Adds a file to a running job's result";
    PUT "~/leases/{lease}/checkpoint" [] Json("Checkpoint") => [204] Empty, leases::checkpoint, "Replaces the restart files that a running job's next attempt starts from";

    POST "~/batches" ["key", "name", "priority", "max_fails"] Either("Submission") => [201] Either("BatchStatus"), batches::submit, "Submits a batch";
    POST "~/parts" [] Json("Part") => [201, 202] Json("BatchStatus"), batches::part, "Submits a batch of any size, a part at a time";
    DELETE "~/parts/{id}" [] Empty => [204] Empty, batches::abandon, "Gives up a batch whose last part has not come";
    GET "~/batches" ["after", "max"] Empty => [200] Either("BatchList"), batches::list, "Lists the batches";
    GET "~/batches/{id}" ["wait"] Empty => [200, 202] Either("BatchStatus"), batches::status, "How far a batch, or a range of its jobs, has come";
    GET "~/batches/{id}/results" ["after", "wait", "max", "order", "data"] Empty => [200] Either("Results"), jobs::results, "The finished jobs";
    GET "~/batches/{id}/why" [] Empty => [200] Either("Why"), batches::why, "Why jobs have not started";
    POST "~/batches/{id}/source" ["path"] Empty => [200] Either("Data"), sources::of_results, "Makes an input's source of results";
    POST "~/batches/{id}/cancel" [] Empty => [200] Either("Changed"), control::cancel, "Cancels the jobs that are not DONE";
    POST "~/batches/{id}/hold" [] Empty => [200] Either("Changed"), control::hold, "Keeps jobs from starting";
    POST "~/batches/{id}/release" [] Empty => [200] Either("Changed"), control::release, "Lets held jobs start";
    POST "~/batches/{id}/retry" [] Json("Rerun") => [200] Either("Changed"), control::retry, "Runs the failed and skipped jobs again";
    DELETE "~/batches/{id}" [] Empty => [200] Either("Changed"), control::purge, "Purges jobs that are all DONE, with their results";

    GET "~/jobs" ["batch", "status", "outcome", "max", "after", "data"] Empty => [200] Either("JobList"), jobs::list, "A page of jobs";
    GET "~/jobs/{id}" ["wait", "data"] Empty => [200, 202] Either("JobInfo"), jobs::get, "One job";
    GET "~/jobs/{id}/spec" [] Empty => [200] Json("JobSpec"), jobs::spec, "A job's description, with its values filled in";
    GET "~/jobs/{id}/stdout" ["wait", "from", "length"] Empty => [200, 206] Bytes, jobs::stdout, "A job's standard output";
    GET "~/jobs/{id}/stderr" ["wait", "from", "length"] Empty => [200, 206] Bytes, jobs::stderr, "A job's standard error";
    GET "~/jobs/{id}/files/{*path}" ["wait"] Empty => [200, 206] Bytes, jobs::file, "A file of a job's result";
    POST "~/jobs/{id}/cancel" [] Empty => [200] Either("Changed"), control::cancel, "Cancels a job, or a range of jobs";
    POST "~/jobs/{id}/hold" [] Empty => [200] Either("Changed"), control::hold, "Keeps a job, or a range of jobs, from starting";
    POST "~/jobs/{id}/release" [] Empty => [200] Either("Changed"), control::release, "Lets a held job, or a range of jobs, start";
    POST "~/jobs/{id}/retry" [] Json("Rerun") => [200] Either("Changed"), control::retry, "Runs a failed job, or those in a range, again";
    DELETE "~/jobs/{id}" [] Empty => [200] Either("Changed"), control::purge, "Purges a job, or a range of jobs";

    POST "~/files" ["upload", "offset"] Bytes => [201] Text("StoredFile"), files::store, "Stores a file under its SHA-256";
    GET "~/files/{hash}" [] Empty => [200, 206] Bytes, files::get, "A stored file";
    POST "~/missing-files" [] Json("Hashes") => [200] Json("Hashes"), files::missing, "Those of the hashes that the store lacks";
    PUT "~/uploads/{upload}" ["offset"] Bytes => [200] Either("Received"), files::append, "Adds to an unfinished upload";
    GET "~/uploads/{upload}" [] Empty => [200] Either("Received"), files::received, "How much of an upload has arrived";

    GET "~/data" [] Empty => [200] Either("DataList"), sources::list, "Lists the named data";
    GET "~/data/{name}" [] Empty => [200] Either("Data"), sources::get, "What a name stands for";
    PUT "~/data/{name}" [] Json("Data") => [204] Empty, sources::put, "Keeps a stored file or folder under a name";
    DELETE "~/data/{name}" [] Empty => [204] Empty, sources::delete, "Forgets a name";

    POST "~/exchange" [] Json("Exchange") => [200] Json("ExchangeReply"), exchange::exchange, "A taker's results and liveness, for new work";
    GET "~/takers" [] Empty => [200] Either("TakerList"), exchange::takers, "Lists the takers";
}

async fn health(_: Asked) -> Result<Response> {
    Ok(([("content-type", "text/plain")], "ok\n").into_response())
}

async fn document(_: Asked) -> Result<Response> {
    render::json(StatusCode::OK, &super::openapi())
}
