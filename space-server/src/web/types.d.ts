// What the dashboard reads of the messages in schemas/openapi.json, and its own shapes.

type Child = Node | string | number | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>;
type Changes = Record<string, string | number | null | undefined>;

interface Counts {
  waiting: number;
  new: number;
  submitted: number;
  succeeded: number;
  failed: number;
  cancelled: number;
  skipped: number;
  jobs: number;
}

interface BatchStatus extends Counts {
  batch: number;
  running: number;
  done: number;
  handled?: number;
  steps?: number;
  name: string | null;
  owner: string;
  created: string;
  blocked: string | null;
  finish_seconds: number | null;
  cost: number;
  deadline?: string;
  budget?: number;
  out_of_reach?: string;
  advice?: string;
  open?: boolean;
  max_running?: number;
}

interface Attempt {
  number: number;
  taker: string;
  site_job_id?: string;
  taken: string;
  ended?: string;
  cause?: string;
  reason?: string;
  stderr_end?: string;
  resumed_from?: number;
  sensors?: Readings;
}

type Readings = Record<string, number | null>;

interface SensorHistory {
  times: string[];
  sensors: Record<string, (number | null)[]>;
}

interface Incident {
  id: number;
  cause: string;
  subject: string;
  began: string;
  open: boolean;
  count: number;
  takers: string[];
  error: string | null;
  condition: string | null;
  action: string;
}

interface Content {
  size: number;
  dropped?: number;
  /** In Base64, if the content is small. */
  data?: string;
  /** The site that has the only copy. */
  kept_at?: string;
}

interface Job {
  id: string;
  batch: number;
  index: number;
  status: string;
  outcome: string | null;
  exit_code: number | null;
  reason: string | null;
  taker: string | null;
  attempts: number;
  owner: string;
  name: string | null;
  step?: string;
  values: Record<string, string>;
  run_seconds: number | null;
  cpu_seconds: number | null;
  peak_memory: number | null;
  stdout: Content | null;
  stderr: Content | null;
  files: Record<string, Content>;
  history: Attempt[];
  reused?: boolean;
}

interface Spec {
  application?: string;
  executable?: string;
  executables?: Record<string, string>;
  arguments?: string[];
  bash?: boolean;
  setup?: string[];
  activate?: string[];
  env?: Record<string, string>;
  stdin?: string;
  stdout?: string;
  stderr?: string;
  cwd?: string;
  quote?: boolean;
  service?: string;
  inputs?: { name: string; source: string }[];
  sweep?: Axis[];
  cpus?: number;
  gpus?: number;
  memory?: number;
  time_seconds?: number;
  retries?: number;
  limits?: Record<string, number | undefined>;
  reuse?: boolean;
  ignores_index?: boolean;
}

interface Axis {
  names: string[];
  values: { list?: string[]; range?: { start: number; end: number; step: number; width?: number } };
}

interface Field {
  name: string;
  type: string;
  list?: boolean;
  default?: unknown;
  choices?: unknown[];
  min?: number;
  max?: number;
  help?: string;
}

interface Service {
  name: string;
  version: string | null;
  signature: string;
  help: string | null;
  inputs: Field[];
  outputs: Field[];
  resident: boolean;
  sites: string[];
  conflicts: string[];
}

type Arguments = Record<string, unknown>;

interface Descriptions {
  jobs: Spec[];
  calls: Arguments[] | null;
}

/** A job in the job table. Its output is in `keys` if it is one flat JSON object, and otherwise in `text`. */
interface Row {
  job: Job;
  values: Map<string, string>;
  keys: Map<string, string>;
  text: string;
}

interface Column {
  /** Its name in the URL. */
  key: string;
  title: string;
  classes: string;
  /** What it is sorted and plotted by. */
  value(row: Row): string | number | null | undefined;
  cell(row: Row): Child;
  /** Adds the unit to a number. */
  format?: (amount: number) => string;
}

interface JobList {
  jobs: Job[];
  next: string | null;
}

interface WaitingGroup {
  jobs: number;
  first: string;
  fits: boolean;
  reason: string;
  start_seconds: number | null;
}

interface FailureGroup {
  jobs: number;
  reason: string;
  cause: string | null;
  first: Job;
  examples: string[];
  takers: { taker: string | null; jobs: number }[];
}

interface SiteTimeline {
  name: string | null;
  attempts: number;
  failures: number;
  mean_seconds: number | null;
  running: number[];
  failing: number[];
}

interface AttemptSpan {
  job: string;
  attempt: number;
  site: number;
  from_seconds: number;
  to_seconds: number;
  cause: string | null;
  under_way: boolean;
}

interface Timeline {
  start: string;
  step_seconds: number;
  seconds: number;
  succeeded: number[];
  failed: number[];
  dropped: number[];
  sites: SiteTimeline[];
  attempts: AttemptSpan[] | null;
  run_times: { from_seconds: number; to_seconds: number; succeeded: number; failed: number }[];
}

interface Step extends Counts {
  name: string;
  id: string | null;
  fans_out: boolean;
  after?: string[];
  after_each?: string[];
  first_of?: string[];
}

/** All that is shown of a batch, but for its jobs. */
interface Run {
  status: BatchStatus;
  failures: FailureGroup[];
  timeline: Timeline;
  steps: { steps: Step[] } | null;
}

interface TrendPoint {
  unix_seconds: number;
  waiting: number;
  new: number;
  submitted: number;
  succeeded: number;
  failed: number;
  dropped: number;
  attempts: number;
}

interface HistoryEvent {
  time: string;
  kind: string;
  batch?: number;
  job?: string;
  jobs?: number;
  outcome?: string;
  taker?: string;
  detail?: string;
}

interface Taker {
  name: string;
  user: string;
  parent: string | null;
  mode: string | null;
  state: string;
  reason: string | null;
  pending?: string;
  host: string;
  resources: { cpus?: number; memory?: number; gpus?: number };
  bookings?: { name: string; amount: number; used: number }[];
  link: { download_rate?: number; upload_rate?: number };
  kept_bytes: number;
  sensors: Readings;
  gpu_sizes?: number[];
  runtimes?: string[];
  jobs: number;
  running: number;
  done: number;
  silent_seconds: number;
  tags: string[];
}

interface SiteUsage {
  site: string;
  attempts: number;
  failures: number;
  core_hours: number;
  cost: number;
}

interface SpaceInfo {
  name: string;
  shared: boolean;
  policy: string;
  tuples: number;
  jobs: number;
  indexes: { path: string }[];
  partitions: { path: string }[];
}

/** What the parts of a page are drawn with, in the dashboard and in a report. */
interface Scene {
  /** All that the reader has chosen. It stands in the URL. */
  query: URLSearchParams;
  /** Changes the query and draws again, without loading anything. */
  choose(changes: Changes): void;
  /** The address of this page with another query. */
  vary(changes: Changes): string;
  /** Null where jobs have no pages. */
  jobLink(id: string): string | null;
}

interface View extends Scene {
  space: string;
  /** The batch or the job. */
  id: string;
  /** Who is signed in. */
  user: string;
  mayChange: boolean;
  /** Whether the reader is that user, or an admin. */
  owns(user: string): boolean;
  /** What a page keeps until the reader leaves it. */
  kept: Map<string, { key: string; value: unknown }>;
  isCurrent(): boolean;
  link(path: string): string;
  get<T>(path: string, query?: Changes): Promise<T>;
  reload(): void;
}

/** Loads what it shows, and gives the way to draw that. */
type Page = (view: View) => Promise<{ title: string; draw(): Child }>;

interface Series {
  label: string;
  /** The class that gives it its colour. */
  tone: string;
  values: number[];
}
