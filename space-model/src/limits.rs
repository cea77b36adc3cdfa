//! Every bound on what a request may hold. `docs/limits.md` lists them for users.

use std::time::Duration;

pub const DOCUMENT_BYTES: usize = 1 << 20;
pub const DOCUMENT_DEPTH: usize = 64;
pub const DOCUMENT_ELEMENTS: usize = 50_000;
/// Attributes on one element, namespace declarations included.
pub const ATTRIBUTES: usize = 256;

/// Any request body but a file.
pub const BODY_BYTES: usize = 16 << 20;
/// The large bodies that a server works on at once. Further ones wait unread.
pub const BODIES_BYTES: usize = 48 << 20;
/// One user's share of those. The user `admin` has twice as much.
pub const USER_BODIES_BYTES: usize = BODY_BYTES;
pub const BODY_ELEMENTS: usize = 1_000_000;
pub const TUPLES_PER_WRITE: usize = 10_000;

/// A list, table, workflow or trace that the command reads from a pipe, or has to unpack.
pub const STREAM_BYTES: u64 = 1 << 30;
/// An access file, a certificate, a site file or a list of hosts.
pub const SETTINGS_BYTES: usize = 16 << 20;

pub const TEMPLATE_BYTES: usize = 64 << 10;
/// Elements, attributes and `one-of` choices in a template, together.
pub const TEMPLATE_PARTS: usize = 256;

/// Tuples, jobs or events in one reply.
pub const PAGE_ITEMS: usize = 1_000;
/// A reply stops growing once its items weigh this much.
pub const PAGE_BYTES: usize = 4 << 20;

pub const PRIORITY: i16 = 1_000;
pub const SPACES: usize = 256;
pub const TOKENS: usize = 100_000;
pub const PILOT_TOKEN_LIFE: Duration = Duration::from_secs(32 * 86_400);
/// The quotas of a user for whom none is set.
pub const USER_WAITERS: u64 = 500;
pub const USER_RATE: u64 = 5_000;
pub const USER_WATCHERS: u64 = 100;
/// One user's requests that are under way and have not asked to wait.
pub const USER_REQUESTS: u64 = 256;
/// The takers of one user in one space, and the size of a taker's offer.
pub const USER_TAKERS: usize = 20_000;
pub const TAKERS_PER_EXCHANGE: usize = 64;
/// Of the jobs that a taker lists and is told to end, so many keep their room until they have.
pub const STALE_LEASES: usize = 256;
pub const OFFER_BYTES: usize = 64 << 10;
/// One user's batches whose last part has not come.
pub const USER_DRAFTS: usize = 1_000;
/// For each user.
pub const DATA_NAMES: usize = 10_000;
pub const HINTS: usize = 16;
/// Requests parked in one space.
pub const WAITERS: usize = 100_000;
/// Searches under way in one space that no index could answer at once.
pub const SCANS: usize = 1_000;
pub const WATCHERS: usize = 1_000;
pub const WAIT: Duration = Duration::from_secs(24 * 3600);

pub const JOBS_PER_BATCH: u64 = 100_000_000;
/// Different sets of requirements in one batch. A user whose queued jobs have this many submits no more.
pub const NEEDS_PER_BATCH: usize = 10_000;
/// Places in one batch where a job's requirements differ from the one before.
pub const NEEDS_CHANGES: usize = 1_000_000;
/// A job's description, or one value of a sweep.
pub const SPEC_BYTES: usize = 1 << 20;
/// The opening braces in a description, times its batch's longest value.
pub const FILLED_BYTES: usize = 8 << 20;
pub const AXES: usize = 32;
/// Attempts of one job whose details are kept.
pub const ATTEMPTS_KEPT: usize = 20;
pub const REPLICAS: u32 = 16;
pub const RULES: usize = 32;
/// The folders that one job needs its taker to see.
pub const SHARED_FOLDERS: usize = 8;
/// What is kept of a failed attempt's standard error.
pub const STDERR_END_BYTES: usize = 1 << 10;
/// How often the failed jobs of one batch, or some of them, can be asked to run again.
pub const RERUNS: usize = 100_000;
/// The files that a result or a checkpoint lists. A result's further ones are in an archive.
pub const FILES_PER_JOB: usize = 10_000;
pub const OUTPUTS_PER_JOB: usize = 10_000_000;
/// The list of a folder's contents.
pub const TREE_BYTES: usize = 64 << 20;
/// Output up to this size travels and is stored with the result.
pub const INLINE_BYTES: usize = 8 << 10;
/// Keys and the names of spaces, takers, batches and jobs.
pub const NAME_BYTES: usize = 200;

/// In one workflow, with every round of its repeats. Inputs from other steps count as edges.
pub const STEPS: usize = 200_000;
pub const EDGES: usize = 1_000_000;
/// The rounds of a repeat, and the steps that one can be the first of.
pub const ROUNDS: usize = 1_000;
/// Repeats of several steps in one workflow.
pub const LONG_REPEATS: usize = 1_000;
/// A path among another step's outputs. It is part of a key in the store.
pub const OUTPUT_PATH_BYTES: usize = 1 << 10;
/// The jobs that one step fans out into, and the bytes of their values.
pub const FAN_JOBS: u64 = 1_000_000;
pub const FAN_BYTES: usize = BODY_BYTES;
/// The IDs that one batch waits for, and the batches that wait for one.
pub const PARENTS: usize = 1_000;
pub const DEPENDANTS: usize = 10_000;

/// Task types, and CPU types for each, whose run times a space remembers.
pub const TASK_TYPES: usize = 4_096;
pub const CPU_TYPES: usize = 16;
/// The sites that one user's usage is kept for by name.
pub const USAGE_SITES: usize = 1_000;

/// How long the reply to a request with an idempotency key is kept.
pub const REPEAT_WINDOW: Duration = Duration::from_secs(600);
pub const KEPT_REPLIES: usize = 5_000_000;
/// How long an unfinished upload of a batch waits for its next part.
pub const DRAFT_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Watchers can go back as far as all three of these allow.
pub const LOG_COMMITS: usize = 100_000;
pub const LOG_BYTES: u64 = 64 << 20;
pub const LOG_AGE: Duration = Duration::from_secs(3600);
/// The same for the events of jobs and takers that the history keeps from before that.
pub const HISTORY_COMMITS: usize = 50_000;
pub const HISTORY_EVENTS: u64 = 500_000;
pub const HISTORY_AGE: Duration = Duration::from_secs(30 * 86_400);

pub const SIGN_IN_LIFE: Duration = Duration::from_secs(300);
pub const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);
/// One user's sessions and unused sign-in codes. A further one ends the first that would expire.
pub const USER_SESSIONS: usize = 100;
pub const WEBHOOK_BYTES: usize = 2_000;
