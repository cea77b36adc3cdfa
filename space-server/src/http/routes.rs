//! Lists every route. The router, the checks of permissions and parameters, and the OpenAPI document are all built from this table.

use super::handlers::{
    accounts, batches, control, dashboard, data, files, history, jobs, leases, limits, server, services,
    spaces, takers, tuples, watch,
};
use super::parameters::*;
use super::route::untyped::{Any, Count, Found, Submission};
use super::route::{Payload, Route, schema};
use crate::service::{Permission, can};
use axum::http::Method;
use space_model::job::{JobInfo, JobResult};
use space_model::service::ServiceList;
use space_model::spec::{Goal, JobSpec};
use space_model::wire::*;

/// A row has the permission, the method, the path, the query's parameters and the body, and then the statuses, the reply, the
/// handler and a summary. It compiles only if its handler takes that permission.
macro_rules! routes {
    ($(
        $permission:ident $method:ident $path:literal [$($query:ident),*] $body:ident $(<$sent:ty>)?
        => [$($status:literal),*] $reply:ident $(<$returned:ty>)? $(($media:expr))?, $handler:path, $summary:literal;
    )*) => {
        pub static ROUTES: &[Route] = &[$(Route {
            rule: can::$permission::RULE,
            method: Method::$method,
            path: $path,
            query: &[$($query),*],
            body: Payload::$body$((schema::<$sent>))?,
            statuses: &[$($status),*],
            reply: Payload::$reply$((schema::<$returned>))?$(($media))?,
            summary: $summary,
            handler: |request| Ok(Box::pin($handler(request.admission.clone().authorized::<can::$permission>()?, request))),
        }),*];
    };
}

routes! {
    Connect GET "/healthz" [] Empty => [200] Text<Any>, server::live, "Answers with 503 if the server should be restarted";
    Connect GET "/readyz" [] Empty => [200] Text<Any>, server::ready, "Answers with 503 if the server should be sent no requests";
    Connect GET "/openapi.json" [] Empty => [200] Json<Any>, server::openapi, "This document";
    UseToken GET "/metrics" [] Empty => [200] Media(&["text/plain"]), server::metrics, "This server's metrics, for Prometheus";

    Connect GET "/" [] Empty => [200] Media(&["text/html"]), dashboard::file, "The dashboard";
    Connect GET "/web/{file}" [] Empty => [200] Media(&["text/html", "text/css", "text/javascript", "image/svg+xml"]), dashboard::file, "A part of the dashboard";
    UseToken POST "/v1/sign-ins" [] Empty => [201] Json<SignIn>, dashboard::invite, "A code that signs one browser in as the caller";
    Connect POST "/v1/session" [] Json<SignIn> => [201] Json<Session>, dashboard::sign_in, "Uses up such a code, and sets a cookie";
    Browse DELETE "/v1/session" [] Empty => [204] Empty, dashboard::sign_out, "Signs a browser out";

    ManageServer GET "/v1/backup" [] Empty => [200] Bytes, server::backup, "A backup of all spaces and their files";
    ManageServer POST "/v1/tokens" [] Json<NewToken> => [201] Json<TokenInfo>, accounts::create_token, "Creates a token";
    ManageServer GET "/v1/tokens" [] Empty => [200] Json<TokenList>, accounts::tokens, "Lists the tokens, without their secrets";
    ManageServer DELETE "/v1/tokens/{name}" [] Empty => [204] Empty, accounts::revoke_token, "Revokes a token, and ends its requests";
    ManageServer POST "/v1/admin-token" [] Empty => [201] Json<TokenInfo>, accounts::replace_admin_token, "Replaces the admin's token on every server, and ends the old one's requests and all pilots' tokens";
    ManageServer GET "/v1/quotas" [] Empty => [200] Json<Quotas>, accounts::quotas, "The quotas that are set";
    ManageServer PUT "/v1/quotas/{user}" [] Json<Quota> => [204] Empty, accounts::set_quota, "Replaces a user's quota, or with * that of all";
    ManageServer GET "/v1/audit" [SINCE, USER, AFTER, MAX] Empty => [200] Json<AuditPage>, accounts::audit, "A page of the audit log";

    Browse GET "/v1/spaces" [] Empty => [200] Either<SpaceList>, spaces::list, "Lists the spaces";
    ManageSpace PUT "~" [SHARED, POLICY] Either<Hints> => [200, 201] Either<SpaceInfo>, spaces::put, "Creates a space, or sets its hints and its policy";
    View GET "~" [] Empty => [200] Either<SpaceInfo>, spaces::get, "A space's hints and counts";
    ManageSpace DELETE "~" [] Empty => [204] Empty, spaces::delete, "Deletes a space with all that it holds";
    ViewAccount GET "~/account" [USER] Empty => [200] Json<Account>, accounts::account, "A user's role, quota and usage";
    View GET "~/usage" [] Empty => [200] Json<UsageReport>, spaces::usage, "Core-hours and cost by user and site";
    View GET "~/events" [AFTER, SINCE, BATCH, NOTABLE, LATEST, WAIT, MAX] Empty => [200] Json<History>, history::events, "A page of the history of jobs, batches and takers";
    View GET "~/trend" [SINCE] Empty => [200] Json<Trend>, history::trend, "The jobs by Status over time";

    Change POST "~/write" [TTL, PRIORITY] Xml => [201] Either<Ids>, tuples::write, "Writes one document, or all in a Tuples envelope";
    View POST "~/read" [WAIT, MAX, AFTER, EXPLAIN] Xml => [200, 204] Either<Found>, tuples::read, "Reads the best matches of a template";
    Take POST "~/take" [WAIT, MAX, TERM, TAKER, EXPLAIN] Xml => [200, 204] Either<Found>, tuples::take, "Takes the best matches of a template";
    View POST "~/count" [EXPLAIN] Xml => [200] Text<Count>, tuples::count, "Counts the matches of a template";
    Watch POST "~/watch" [AFTER] Xml => [200] Events, watch::watch, "Streams the changes that match a template";

    Renew POST "~/leases/{lease}/renew" [FOR] Empty => [204] Empty, leases::renew, "Starts a fresh term";
    Take POST "~/leases/{lease}/release" [] Empty => [204] Empty, leases::release, "Puts the tuple back";
    Take POST "~/leases/{lease}/complete" [TTL, PRIORITY] Either<JobResult> => [200] Either<Ids>, leases::complete, "Removes the tuple or finishes the job, and writes tuples in the same step";
    Take PUT "~/leases/{lease}/stdout" [] Bytes => [204] Empty, leases::stdout, "Sets a running job's standard output";
    Take PUT "~/leases/{lease}/stderr" [] Bytes => [204] Empty, leases::stderr, "Sets a running job's standard error";
    Take PUT "~/leases/{lease}/files/{*path}" [] Bytes => [204] Empty, leases::file, "Adds a file to a running job's result";
    Upload PUT "~/leases/{lease}/checkpoint" [] Json<Checkpoint> => [204] Empty, leases::checkpoint, "Replaces the restart files that a running job's next attempt starts from";

    Submit POST "~/batches" [KEY, NAME, PRIORITY, MAX_FAILS, MAX_RUNNING, OPEN, AFTER_JOBS, AFTER_EACH] Either<Submission> => [201] Either<BatchStatus>, batches::submit, "Submits a batch or a workflow";
    Change POST "~/parts" [] Json<Part> => [201, 202] Json<BatchStatus>, batches::part, "Submits a batch of any size, a part at a time";
    Change DELETE "~/parts/{id}" [] Empty => [204] Empty, batches::abandon, "Gives up a batch whose last part has not come";
    Change POST "~/batches/{id}/jobs" [KEY] Either<Submission> => [200] Either<BatchStatus>, batches::append, "Appends jobs to an open batch";
    Change POST "~/batches/{id}/close" [] Json<Close> => [200] Either<BatchStatus>, batches::close, "Closes an open batch";
    View GET "~/batches" [AFTER, MAX, BATCH_ORDER, UNFINISHED, OWN_NAME] Empty => [200] Either<BatchList>, batches::list, "Lists the batches";
    View POST "~/summaries" [] Json<SummaryQuery> => [200] Json<Summaries>, batches::summaries, "The jobs of the named or the recent batches of one application";
    View GET "~/batches/{id}" [WAIT] Empty => [200, 202] Either<BatchStatus>, batches::status, "How far a batch, or a range of its jobs, has come";
    View GET "~/batches/{id}/results" [AFTER, WAIT, MAX, RESULT_ORDER, DATA] Empty => [200] Either<Results>, jobs::results, "The finished jobs";
    View GET "~/batches/{id}/why" [] Empty => [200] Either<Why>, batches::why, "Why jobs have not started";
    View GET "~/batches/{id}/failures" [] Empty => [200] Json<Failures>, history::failures, "The failed jobs, grouped by cause";
    View GET "~/batches/{id}/timeline" [] Empty => [200] Json<Timeline>, history::timeline, "A batch's results and attempts over time, and its run times";
    View GET "~/batches/{id}/report" [PROOF] Empty => [200] Media(&["text/html"]), history::report, "All that on one page that needs no server";
    View GET "~/batches/{id}/archive" [PROOF] Empty => [200] Bytes, batches::archive, "A batch's results as a ZIP file";
    Submit GET "~/batches/{id}/descriptions" [] Empty => [200] Json<Descriptions>, batches::descriptions, "One of your own batches as it was submitted";
    View GET "~/batches/{id}/steps" [AFTER, MAX] Empty => [200] Either<StepList>, batches::steps, "The steps of a workflow, their edges and how far each has come";
    Change POST "~/batches/{id}/source" [PATH] Empty => [200] Either<Data>, data::of_results, "Makes an input's source of results";
    Control POST "~/batches/{id}/cancel" [UNSTARTED] Empty => [200] Either<Changed>, control::cancel, "Cancels the jobs that are not DONE";
    Control POST "~/batches/{id}/hold" [] Empty => [200] Either<Changed>, control::hold, "Keeps jobs from starting";
    Control POST "~/batches/{id}/release" [] Empty => [200] Either<Changed>, control::release, "Lets held jobs start";
    Control POST "~/batches/{id}/retry" [] Json<Rerun> => [200] Either<Changed>, control::retry, "Runs the failed and skipped jobs again";
    Change POST "~/batches/{id}/goal" [] Json<Goal> => [200] Either<Changed>, control::goal, "Changes a batch's deadline or budget, or with an empty object removes both";
    Change DELETE "~/batches/{id}" [] Empty => [200] Either<Changed>, control::purge, "Purges jobs that are all DONE, with their results";

    View GET "~/jobs" [BATCH, STATUS, OUTCOME, TAKER, SEARCH, MAX, AFTER, DATA, STDOUT] Empty => [200] Either<JobList>, jobs::list, "A page of jobs";
    View GET "~/jobs/{id}" [WAIT, DATA] Empty => [200, 202] Either<JobInfo>, jobs::get, "One job";
    View GET "~/jobs/{id}/spec" [AS_RUN] Empty => [200] Json<JobSpec>, jobs::spec, "A job's description, with its values filled in";
    View GET "~/jobs/{id}/stdout" [WAIT, FIRST_BYTE, LENGTH, PROOF] Empty => [200, 206] Bytes, jobs::stdout, "A job's standard output";
    View GET "~/jobs/{id}/stderr" [WAIT, FIRST_BYTE, LENGTH, PROOF] Empty => [200, 206] Bytes, jobs::stderr, "A job's standard error";
    View GET "~/jobs/{id}/files/{*path}" [WAIT, PROOF] Empty => [200, 206] Bytes, jobs::file, "A file of a job's result";
    Control POST "~/jobs/{id}/cancel" [UNSTARTED] Empty => [200] Either<Changed>, control::cancel, "Cancels a job, or a range of jobs";
    Control POST "~/jobs/{id}/hold" [] Empty => [200] Either<Changed>, control::hold, "Keeps a job, or a range of jobs, from starting";
    Control POST "~/jobs/{id}/release" [] Empty => [200] Either<Changed>, control::release, "Lets a held job, or a range of jobs, start";
    Control POST "~/jobs/{id}/retry" [] Json<Rerun> => [200] Either<Changed>, control::retry, "Runs a failed job, or those in a range, again";
    Change DELETE "~/jobs/{id}" [] Empty => [200] Either<Changed>, control::purge, "Purges a job, or a range of jobs";

    Upload POST "~/files" [UPLOAD, OFFSET, JOB_LEASE] Bytes => [201] Text<StoredFile>, files::store, "Stores a file under its SHA-256";
    Download GET "~/files/{hash}" [JOB_LEASE] Empty => [200, 206] Bytes, files::get, "A stored file";
    Upload POST "~/missing-files" [] Json<Hashes> => [200] Json<Hashes>, files::missing, "Those of the hashes that the store lacks";
    View POST "~/wanted-files" [] Json<Hashes> => [200] Json<Hashes>, files::wanted, "Has sites send these files, and lists those that are on their way";
    Upload PUT "~/uploads/{upload}" [OFFSET, JOB_LEASE] Bytes => [200] Either<Received>, files::append, "Adds to an unfinished upload";
    Upload GET "~/uploads/{upload}" [] Empty => [200] Either<Received>, files::received, "How much of an upload has arrived";

    View GET "~/services" [] Empty => [200] Json<ServiceList>, services::list, "Lists the services that sites offer you";
    View GET "~/services/{name}/openapi.json" [SITE, PROOF] Empty => [200] Json<Any>, services::document, "The OpenAPI document of one service";
    Submit POST "~/services/{name}/call" [SITE, WAIT] Json<Any> => [200, 202] Json<Any>, services::call, "Calls a service, and waits for its answer";
    Submit POST "~/services/{name}/batches" [] Json<Calls> => [201] Json<BatchStatus>, services::submit, "Submits many calls of a service";

    View GET "~/data" [] Empty => [200] Either<DataList>, data::list, "Lists the named data";
    View GET "~/data/{name}" [] Empty => [200] Either<Data>, data::get, "What a name stands for";
    Change PUT "~/data/{name}" [] Json<Data> => [204] Empty, data::put, "Keeps a stored file or folder under a name";
    Change DELETE "~/data/{name}" [] Empty => [204] Empty, data::delete, "Forgets a name";

    View GET "~/limits" [] Empty => [200] Either<LimitList>, limits::list, "Lists the counts that hold for the whole space";
    ManageSpace PUT "~/limits/{name}" [] Json<NewLimit> => [204] Empty, limits::put, "Sets a count for the whole space";
    ManageSpace DELETE "~/limits/{name}" [] Empty => [204] Empty, limits::delete, "Removes a limit";
    Exchange POST "~/exchange" [] Json<Exchange> => [200] Json<ExchangeReply>, takers::exchange, "A taker's results and liveness, for new work";
    View GET "~/takers" [] Empty => [200] Either<TakerList>, takers::list, "Lists the takers";
    Control POST "~/takers/{name}/drain" [] Empty => [200] Either<Changed>, takers::drain, "Has the takers of this name finish their jobs and leave";
    Change POST "~/takers/{name}/stop" [] Empty => [200] Either<Changed>, takers::stop, "Has the takers of this name give their jobs back and leave";
    View GET "~/takers/{name}/sensors" [] Empty => [200] Json<SensorHistory>, takers::sensors, "A taker's earlier readings";
    Change POST "~/takers/{name}/remedies" [] Json<RemedyRequest> => [200] Json<Changed>, takers::remedy, "Asks the takers of this name to run one of their remedies";
    View GET "~/incidents" [] Empty => [200] Json<IncidentList>, takers::incidents, "Failures that belong together, and remedies that have run";
    View POST "~/quotes" [] Json<QuoteRequest> => [200] Json<QuoteList>, batches::quote, "The ways to run some jobs; nothing is submitted";
    Change POST "~/folder-checks" [] Json<FolderCheck> => [200] Json<FolderSightings>, takers::check_folders, "Asks which takers see some folders of the caller's";
    Take POST "~/pilot-tokens" [] Json<NewPilotToken> => [201] Json<TokenInfo>, accounts::pilot_token, "A short-lived token that can only run jobs";
}
