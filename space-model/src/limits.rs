//! The limits on sizes, counts and lifetimes. `docs/reference/limits.md` lists them for users.

use std::time::Duration;

pub const DOCUMENT_BYTES: usize = 1 << 20;
pub const DOCUMENT_DEPTH: usize = 64;
pub const DOCUMENT_ELEMENTS: usize = 50_000;
/// Attributes on one element, namespace declarations included.
pub const ATTRIBUTES: usize = 256;

/// The size of a request body, except for a file upload.
pub const BODY_BYTES: usize = 16 << 20;
/// The total size of the large bodies that a server processes at once. Further ones wait unread.
pub const BODIES_BYTES: usize = 48 << 20;
/// One user's share of [`BODIES_BYTES`]. The user `admin` has twice as much.
pub const USER_BODIES_BYTES: usize = BODY_BYTES;
pub const BODY_ELEMENTS: usize = 1_000_000;
pub const TUPLES_PER_WRITE: usize = 10_000;

/// The size of a list, table, workflow or trace that the `space` command reads from a pipe or decompresses.
pub const STREAM_BYTES: u64 = 1 << 30;
/// The size of an access file, a certificate, a site file or a list of hosts.
pub const SETTINGS_BYTES: usize = 16 << 20;

pub const TEMPLATE_BYTES: usize = 64 << 10;
/// Elements, attributes and `one-of` choices in a template, together.
pub const TEMPLATE_PARTS: usize = 256;

/// Tuples, jobs or events in one reply.
pub const PAGE_ITEMS: usize = 1_000;
/// No more items are added to a reply once they take about this many bytes.
pub const PAGE_BYTES: usize = 4 << 20;

pub const PRIORITY: i16 = 1_000;
pub const SPACES: usize = 256;
pub const TOKENS: usize = 100_000;
pub const PILOT_TOKEN_LIFE: Duration = Duration::from_secs(32 * 86_400);
/// The default quotas of a user.
pub const USER_WAITERS: u64 = 500;
pub const USER_RATE: u64 = 5_000;
pub const USER_WATCHERS: u64 = 100;
/// One user's concurrent requests, not counting those that ask to wait.
pub const USER_REQUESTS: u64 = 256;
/// The takers of one user in one space.
pub const USER_TAKERS: usize = 20_000;
pub const TAKERS_PER_EXCHANGE: usize = 64;
/// The stale leases in a taker's report that still count against its resources until the taker has ended their jobs.
pub const STALE_LEASES: usize = 256;
pub const OFFER_BYTES: usize = 64 << 10;
/// One user's batches whose upload is unfinished.
pub const USER_DRAFTS: usize = 1_000;
/// The named files and folders of one user.
pub const DATA_NAMES: usize = 10_000;
pub const HINTS: usize = 16;
/// Waiting requests in one space, apart from takers' exchanges.
pub const WAITERS: usize = 100_000;
/// Concurrent searches in one space that must scan, because no index could answer them at once.
pub const SCANS: usize = 1_000;
pub const WATCHERS: usize = 1_000;
pub const WAIT: Duration = Duration::from_secs(24 * 3600);

pub const JOBS_PER_BATCH: u64 = 100_000_000;
/// Distinct sets of requirements in one batch. A user whose queued jobs have this many cannot submit more.
pub const NEEDS_PER_BATCH: usize = 10_000;
/// How often in one batch a job's requirements may differ from those of the job before it.
pub const NEEDS_CHANGES: usize = 1_000_000;
/// The size of a job's description, or of one value of a sweep.
pub const SPEC_BYTES: usize = 1 << 20;
/// Bounds how much a description can grow when it is filled in: its number of `{` times the batch's longest value.
pub const FILLED_BYTES: usize = 8 << 20;
pub const AXES: usize = 32;
/// Numbers that a client has to write out: those of a range with commas or decimals, and of linked ranges.
pub const LISTED_NUMBERS: u64 = 1_000_000;
/// The lines that start every piece of a split file.
pub const HEADER_BYTES: usize = 16 << 20;
/// Attempts of one job whose details are kept.
pub const ATTEMPTS_KEPT: usize = 20;
pub const REPLICAS: u32 = 16;
pub const RULES: usize = 32;
/// The shared folders that one job can require.
pub const SHARED_FOLDERS: usize = 8;
/// How much of the end of a failed attempt's standard error is kept.
pub const STDERR_END_BYTES: usize = 1 << 10;
/// How often a rerun of failed jobs can be requested for one batch.
pub const RERUNS: usize = 100_000;
/// The jobs of one batch that are compared with each other for reuse. For later ones, the index always counts.
pub const COMPARED_SIBLINGS: u64 = 1_000_000;
/// How long the batch of a dry run is kept.
pub const DRY_RUN_LIFE: Duration = Duration::from_secs(3600);
/// The files that a result or a checkpoint lists. A result's remaining files go into an archive.
pub const FILES_PER_JOB: usize = 10_000;
pub const OUTPUTS_PER_JOB: usize = 10_000_000;
/// The size of the JSON listing of an uploaded folder.
pub const TREE_BYTES: usize = 64 << 20;
/// Output up to this size is sent and stored inline with the result.
pub const INLINE_BYTES: usize = 8 << 10;
/// The length of keys and of the names of spaces, takers, batches and jobs.
pub const NAME_BYTES: usize = 200;

/// The steps and edges of one workflow, after its repeats are unrolled. Inputs from other steps count as edges.
pub const STEPS: usize = 200_000;
pub const EDGES: usize = 1_000_000;
/// The rounds of a repeat, and the options of a first-of step.
pub const ROUNDS: usize = 1_000;
/// The repeats in one workflow that span more than one step.
pub const MULTI_STEP_REPEATS: usize = 1_000;
/// The length of a path that selects outputs of another step. The path is part of a key in the store.
pub const OUTPUT_PATH_BYTES: usize = 1 << 10;
/// The jobs that one step fans out into, and the bytes of their values.
pub const FAN_JOBS: u64 = 1_000_000;
pub const FAN_BYTES: usize = BODY_BYTES;
/// The IDs that one batch can wait for, and the batches that can wait for one batch.
pub const PARENTS: usize = 1_000;
pub const DEPENDANTS: usize = 10_000;

/// The task types whose run times a space remembers, and the CPU types for each task type.
pub const TASK_TYPES: usize = 4_096;
pub const CPU_TYPES: usize = 16;
/// The sites for which one user's usage is recorded separately.
pub const USAGE_SITES: usize = 1_000;

/// How long the reply to a request with an idempotency key is kept.
pub const IDEMPOTENCY_WINDOW: Duration = Duration::from_secs(600);
pub const KEPT_REPLIES: usize = 5_000_000;
/// How long an unfinished upload of a batch waits for its next part.
pub const DRAFT_LIFE: Duration = Duration::from_secs(24 * 3600);

/// The event log keeps events for watchers until one of these three limits is reached.
pub const LOG_COMMITS: usize = 100_000;
pub const LOG_BYTES: u64 = 64 << 20;
pub const LOG_AGE: Duration = Duration::from_secs(3600);
/// The same three limits for the history, which keeps events of jobs and takers after they leave the event log.
pub const HISTORY_COMMITS: usize = 50_000;
pub const HISTORY_EVENTS: u64 = 500_000;
pub const HISTORY_AGE: Duration = Duration::from_secs(30 * 86_400);

pub const SIGN_IN_LIFE: Duration = Duration::from_secs(300);
pub const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);
/// One user's sessions and unused sign-in codes. Creating one more removes the one that would expire first.
pub const USER_SESSIONS: usize = 100;
pub const WEBHOOK_BYTES: usize = 2_000;
/// The most GPUs of a taker that jobs can book.
pub const GPUS_PER_NODE: u64 = 1024;
/// The most named resources that a job may ask for, and that a site or a space may have.
pub const RESOURCES_PER_JOB: usize = 16;
pub const RESOURCE_NAMES: usize = 256;
/// The most bytes of the files that describe an environment.
pub const ENVIRONMENT_BYTES: u64 = 16 << 20;
/// The most tasks of a Slurm array, and the most numbers that a batch reserves.
pub const ARRAY_TASKS: u64 = 4_000_001;
/// The most shared folders for which a taker remembers whether it sees them.
pub const FOLDER_ANSWERS: usize = 256;
/// A service's answer to one call.
pub const ANSWER_BYTES: usize = 16 << 20;
/// The calls that one request makes, and the jobs of a batch that a browser submits again or downloads whole.
pub const PORTAL_JOBS: usize = 100_000;
/// The text of `--effort` and other expressions.
pub const EXPRESSION_BYTES: usize = 400;
/// The files that one space has at sites. Beyond that, outputs go to the server.
pub const KEPT_FILES: usize = 1_000_000;
/// The files of a taker's cache that the server knows of.
pub const CACHED_FILES: usize = 16_384;
/// The kept files that one report or one reply names.
pub const FILES_PER_EXCHANGE: usize = 2_048;

/// A taker's sensors, with the built-in ones, and its remedies.
pub const SENSORS: usize = 32;
pub const SENSOR_NAME_BYTES: usize = 40;
pub const REMEDIES: usize = 32;
/// The earlier readings that the server keeps of each sensor, and the takers that have gone whose readings it keeps.
pub const SENSOR_READINGS: usize = 128;
pub const DEPARTED_TAKERS: usize = 1000;
/// The incidents of one user. Half of them may be closed ones.
pub const INCIDENTS: usize = 200;
/// The kinds of jobs in one quote.
pub const QUOTED_GROUPS: usize = 16;
