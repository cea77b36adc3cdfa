//! Lists every route. The router, the checks of roles and parameters, and the OpenAPI document are all built from this table.

use super::{
    RequestContext, access, backup, batches, control, dashboard, exchange, files, health, history, jobs,
    leases, metrics, render, sources, spaces, tuples, watch,
};
use Payload::{Bytes, Either, Empty, Events, Json, Media, Text, Xml};
use axum::http::{Method, StatusCode};
use axum::response::Response;
use futures_util::future::BoxFuture;
use space_core::error::Result;

/// The format of a body. The strings name schemas in the OpenAPI document.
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
    /// Text of these content types.
    Media(&'static [&'static str]),
}

/// Who may use a route. The handler still shows each caller only what they may see.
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
    /// The space's admins. A route outside any space needs the admin role in all spaces.
    Admin,
}

pub struct Route {
    pub right: Right,
    pub method: Method,
    /// `~` stands for a space's path.
    pub path: &'static str,
    pub query: &'static [&'static str],
    pub body: Payload,
    pub statuses: &'static [u16],
    pub reply: Payload,
    pub summary: &'static str,
    pub handler: fn(RequestContext) -> BoxFuture<'static, Result<Response>>,
}

impl Route {
    pub fn full_path(&self) -> String {
        self.path.replacen('~', "/v1/spaces/{space}", 1)
    }

    /// Whether a pilot's token may use this route, which is so if `job-taker` needs it to run jobs.
    pub fn is_for_pilots(&self) -> bool {
        ["~/exchange", "~/leases/{lease}/checkpoint", "~/files", "~/missing-files", "~/uploads"]
            .iter()
            .any(|start| self.path.starts_with(start))
    }

    /// Whether a browser session may use this route, which is so if the dashboard needs it.
    pub fn is_for_browsers(&self) -> bool {
        let changes =
            ["/cancel", "/hold", "/release", "/retry", "/drain"].iter().any(|end| self.path.ends_with(end));
        self.right == Right::See
            || self.right == Right::Change && changes
            || matches!(self.path, "/v1/spaces" | "/v1/session" | "~/account")
    }

    /// Whether the request may revoke its own token, and must still be answered.
    pub fn ends_own_token(&self) -> bool {
        self.path == "/v1/admin-token"
    }

    /// Whether it keeps leases alive.
    pub fn is_heartbeat(&self) -> bool {
        matches!(self.path, "~/exchange" | "~/leases/{lease}/renew")
    }
}

macro_rules! routes {
    ($($right:ident $method:ident $path:literal [$($query:literal),*] $body:expr => [$($status:literal),*] $reply:expr, $handler:path, $summary:literal;)*) => {
        pub static ROUTES: &[Route] = &[$(Route {
            right: Right::$right,
            method: Method::$method,
            path: $path,
            query: &[$($query),*],
            body: $body,
            statuses: &[$($status),*],
            reply: $reply,
            summary: $summary,
            handler: |context| Box::pin($handler(context)),
        }),*];
    };
}

routes! {
    Public GET "/healthz" [] Empty => [200] Text("Any"), health::live, "Answers with 503 if the server should be restarted";
    Public GET "/readyz" [] Empty => [200] Text("Any"), health::ready, "Answers with 503 if the server should be sent no requests";
    Public GET "/openapi.json" [] Empty => [200] Json("Any"), document, "This document";
    Known GET "/metrics" [] Empty => [200] Media(&["text/plain"]), metrics::metrics, "This server's metrics, for Prometheus";

    Public GET "/" [] Empty => [200] Media(&["text/html"]), dashboard::file, "The dashboard";
    Public GET "/web/{file}" [] Empty => [200] Media(&["text/html", "text/css", "text/javascript", "image/svg+xml"]), dashboard::file, "A part of the dashboard";
    Known POST "/v1/sign-ins" [] Empty => [201] Json("SignIn"), dashboard::invite, "A code that signs one browser in as the caller";
    Public POST "/v1/session" [] Json("SignIn") => [201] Json("Session"), dashboard::sign_in, "Uses up such a code, and sets a cookie";
    Known DELETE "/v1/session" [] Empty => [204] Empty, dashboard::sign_out, "Signs a browser out";

    Admin GET "/v1/backup" [] Empty => [200] Bytes, backup::backup, "A backup of all spaces and their files";
    Admin POST "/v1/tokens" [] Json("NewToken") => [201] Json("TokenInfo"), access::create_token, "Creates a token";
    Admin GET "/v1/tokens" [] Empty => [200] Json("TokenList"), access::tokens, "Lists the tokens, without their secrets";
    Admin DELETE "/v1/tokens/{name}" [] Empty => [204] Empty, access::revoke_token, "Revokes a token, and ends its requests";
    Admin POST "/v1/admin-token" [] Empty => [201] Json("TokenInfo"), access::replace_admin_token, "Replaces the admin's token on every server, and ends the old one's requests and all pilots' tokens";
    Admin GET "/v1/quotas" [] Empty => [200] Json("Quotas"), access::quotas, "The quotas that are set";
    Admin PUT "/v1/quotas/{user}" [] Json("Quota") => [204] Empty, access::set_quota, "Replaces a user's quota, or with * that of all";
    Admin GET "/v1/audit" ["since", "user", "after", "max"] Empty => [200] Json("AuditPage"), access::audit, "A page of the audit log";

    Known GET "/v1/spaces" [] Empty => [200] Either("SpaceList"), spaces::list, "Lists the spaces";
    Admin PUT "~" ["shared", "policy"] Either("Hints") => [200, 201] Either("SpaceInfo"), spaces::put, "Creates a space, or sets its hints and its policy";
    See GET "~" [] Empty => [200] Either("SpaceInfo"), spaces::get, "A space's hints and counts";
    Admin DELETE "~" [] Empty => [204] Empty, spaces::delete, "Deletes a space with all that it holds";
    Member GET "~/account" ["user"] Empty => [200] Json("Account"), access::account, "A user's role, quota and usage";
    See GET "~/usage" [] Empty => [200] Json("UsageReport"), spaces::usage, "Core-hours and cost by user and site";
    See GET "~/events" ["after", "since", "batch", "notable", "latest", "wait", "max"] Empty => [200] Json("History"), history::events, "A page of the history of jobs, batches and takers";
    See GET "~/trend" ["since"] Empty => [200] Json("Trend"), history::trend, "The jobs by Status over time";

    Change POST "~/write" ["ttl", "priority"] Xml => [201] Either("Ids"), tuples::write, "Writes one document, or all in a Tuples envelope";
    See POST "~/read" ["wait", "max", "after", "explain"] Xml => [200, 204] Either("Found"), tuples::read, "Reads the best matches of a template";
    Work POST "~/take" ["wait", "max", "lease", "taker", "explain"] Xml => [200, 204] Either("Found"), tuples::take, "Takes the best matches of a template";
    See POST "~/count" ["explain"] Xml => [200] Text("Count"), tuples::count, "Counts the matches of a template";
    See POST "~/watch" ["after"] Xml => [200] Events, watch::watch, "Streams the changes that match a template";

    Work POST "~/leases/{lease}/renew" ["for"] Empty => [204] Empty, leases::renew, "Starts a fresh term";
    Work POST "~/leases/{lease}/release" [] Empty => [204] Empty, leases::release, "Puts the tuple back";
    Work POST "~/leases/{lease}/complete" ["ttl", "priority"] Either("JobResult") => [200] Either("Ids"), leases::complete, "Removes the tuple or finishes the job, and writes tuples in the same step";
    Work PUT "~/leases/{lease}/stdout" [] Bytes => [204] Empty, leases::stdout, "Sets a running job's standard output";
    Work PUT "~/leases/{lease}/stderr" [] Bytes => [204] Empty, leases::stderr, "Sets a running job's standard error";
    Work PUT "~/leases/{lease}/files/{*path}" [] Bytes => [204] Empty, leases::file, "Adds a file to a running job's result";
    Work PUT "~/leases/{lease}/checkpoint" [] Json("Checkpoint") => [204] Empty, leases::checkpoint, "Replaces the restart files that a running job's next attempt starts from";

    Change POST "~/batches" ["key", "name", "priority", "max_fails", "after", "after_each"] Either("Submission") => [201] Either("BatchStatus"), batches::submit, "Submits a batch or a workflow";
    Change POST "~/parts" [] Json("Part") => [201, 202] Json("BatchStatus"), batches::part, "Submits a batch of any size, a part at a time";
    Change DELETE "~/parts/{id}" [] Empty => [204] Empty, batches::abandon, "Gives up a batch whose last part has not come";
    See GET "~/batches" ["after", "max", "order", "unfinished"] Empty => [200] Either("BatchList"), batches::list, "Lists the batches";
    See GET "~/batches/{id}" ["wait"] Empty => [200, 202] Either("BatchStatus"), batches::status, "How far a batch, or a range of its jobs, has come";
    See GET "~/batches/{id}/results" ["after", "wait", "max", "order", "data"] Empty => [200] Either("Results"), jobs::results, "The finished jobs";
    See GET "~/batches/{id}/why" [] Empty => [200] Either("Why"), batches::why, "Why jobs have not started";
    See GET "~/batches/{id}/failures" [] Empty => [200] Json("Failures"), history::failures, "The failed jobs, grouped by cause";
    See GET "~/batches/{id}/timeline" [] Empty => [200] Json("Timeline"), history::timeline, "A batch's results and attempts over time, and its run times";
    See GET "~/batches/{id}/report" ["proof"] Empty => [200] Media(&["text/html"]), history::report, "All that on one page that needs no server";
    See GET "~/batches/{id}/steps" ["after", "max"] Empty => [200] Either("StepList"), batches::steps, "The steps of a workflow, their edges and how far each has come";
    Change POST "~/batches/{id}/source" ["path"] Empty => [200] Either("Data"), sources::of_results, "Makes an input's source of results";
    Change POST "~/batches/{id}/cancel" [] Empty => [200] Either("Changed"), control::cancel, "Cancels the jobs that are not DONE";
    Change POST "~/batches/{id}/hold" [] Empty => [200] Either("Changed"), control::hold, "Keeps jobs from starting";
    Change POST "~/batches/{id}/release" [] Empty => [200] Either("Changed"), control::release, "Lets held jobs start";
    Change POST "~/batches/{id}/retry" [] Json("Rerun") => [200] Either("Changed"), control::retry, "Runs the failed and skipped jobs again";
    Change POST "~/batches/{id}/goal" [] Json("Goal") => [200] Either("Changed"), control::goal, "Changes a batch's deadline or budget, or with an empty object removes both";
    Change DELETE "~/batches/{id}" [] Empty => [200] Either("Changed"), control::purge, "Purges jobs that are all DONE, with their results";

    See GET "~/jobs" ["batch", "status", "outcome", "taker", "search", "max", "after", "data"] Empty => [200] Either("JobList"), jobs::list, "A page of jobs";
    See GET "~/jobs/{id}" ["wait", "data"] Empty => [200, 202] Either("JobInfo"), jobs::get, "One job";
    See GET "~/jobs/{id}/spec" [] Empty => [200] Json("JobSpec"), jobs::spec, "A job's description, with its values filled in";
    See GET "~/jobs/{id}/stdout" ["wait", "offset", "length", "proof"] Empty => [200, 206] Bytes, jobs::stdout, "A job's standard output";
    See GET "~/jobs/{id}/stderr" ["wait", "offset", "length", "proof"] Empty => [200, 206] Bytes, jobs::stderr, "A job's standard error";
    See GET "~/jobs/{id}/files/{*path}" ["wait", "proof"] Empty => [200, 206] Bytes, jobs::file, "A file of a job's result";
    Change POST "~/jobs/{id}/cancel" [] Empty => [200] Either("Changed"), control::cancel, "Cancels a job, or a range of jobs";
    Change POST "~/jobs/{id}/hold" [] Empty => [200] Either("Changed"), control::hold, "Keeps a job, or a range of jobs, from starting";
    Change POST "~/jobs/{id}/release" [] Empty => [200] Either("Changed"), control::release, "Lets a held job, or a range of jobs, start";
    Change POST "~/jobs/{id}/retry" [] Json("Rerun") => [200] Either("Changed"), control::retry, "Runs a failed job, or those in a range, again";
    Change DELETE "~/jobs/{id}" [] Empty => [200] Either("Changed"), control::purge, "Purges a job, or a range of jobs";

    Work POST "~/files" ["upload", "offset", "lease"] Bytes => [201] Text("StoredFile"), files::store, "Stores a file under its SHA-256";
    Member GET "~/files/{hash}" ["lease"] Empty => [200, 206] Bytes, files::get, "A stored file";
    Work POST "~/missing-files" [] Json("Hashes") => [200] Json("Hashes"), files::missing, "Those of the hashes that the store lacks";
    Work PUT "~/uploads/{upload}" ["offset", "lease"] Bytes => [200] Either("Received"), files::append, "Adds to an unfinished upload";
    Work GET "~/uploads/{upload}" [] Empty => [200] Either("Received"), files::received, "How much of an upload has arrived";

    See GET "~/data" [] Empty => [200] Either("DataList"), sources::list, "Lists the named data";
    See GET "~/data/{name}" [] Empty => [200] Either("Data"), sources::get, "What a name stands for";
    Change PUT "~/data/{name}" [] Json("Data") => [204] Empty, sources::put, "Keeps a stored file or folder under a name";
    Change DELETE "~/data/{name}" [] Empty => [204] Empty, sources::delete, "Forgets a name";

    Work POST "~/exchange" [] Json("Exchange") => [200] Json("ExchangeReply"), exchange::exchange, "A taker's results and liveness, for new work";
    See GET "~/takers" [] Empty => [200] Either("TakerList"), exchange::takers, "Lists the takers";
    Change POST "~/takers/{name}/drain" [] Empty => [200] Either("Changed"), exchange::drain, "Has the takers of this name finish their jobs and leave";
    Change POST "~/takers/{name}/stop" [] Empty => [200] Either("Changed"), exchange::stop, "Has the takers of this name give their jobs back and leave";
    Change POST "~/folder-checks" [] Json("FolderCheck") => [200] Json("FolderSightings"), exchange::check_folders, "Asks which takers see some folders of the caller's";
    Work POST "~/pilot-tokens" [] Json("NewPilotToken") => [201] Json("TokenInfo"), access::pilot_token, "A short-lived token that can only run jobs";
}

async fn document(_: RequestContext) -> Result<Response> {
    render::json(StatusCode::OK, &super::openapi())
}
