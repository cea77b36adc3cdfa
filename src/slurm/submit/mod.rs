//! Implements `sbatch`.

mod dependencies;
mod placement;
mod resources;
mod script;

pub use resources::{gpus, nodes};

use super::connection::{self, Origin};
use super::job::LIMITS;
use super::options::{Options, Syntax};
use super::request::{Payload, REQUEUED, Request, Warning};
use super::values::{self, Array};
use super::{ALL, CLUSTER, host_name, user_name};
use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::{Out, note};
use futures_util::TryStreamExt;
use space_client::{Access, BatchOptions, Cause, Client, JobInfo, JobSpec, shared_folders};
use space_model::job::file_name::{decode, encode};
use space_model::slurm::APPLICATION;
use space_model::spec::{Action, Axis, Range, Rule};
use space_model::{id, limits};

/// Options of both `sbatch` and `srun`.
pub const SHAPE: &str = "J:job-name= D:chdir= i:input= o:output= e:error= open-mode= export= t:time= N:nodes= n:ntasks= ntasks-per-node= \
    tasks-per-node>ntasks-per-node= c:cpus-per-task= mem= mem-per-cpu= mem-per-gpu= gres= G:gpus= gpus-per-node= gpus-per-task= \
    cpus-per-gpu= ntasks-per-gpu= exclusive? O:overcommit w:nodelist= x:exclude= Q:quiet";
/// Options that only matter for a new job.
pub const ALLOCATION: &str = "p:partition= A:account= q:qos= C:constraint= d:dependency= comment= mincpus= tmp= L:licenses= signal= \
    nice? H:hold b:begin= M:clusters= cluster>clusters= kill-on-invalid-dep=";
pub const WITHOUT_EFFECT: &str = "mail-type= mail-user= wckey= time-min= priority= s:oversubscribe m:distribution= hint= contiguous \
    spread-job use-min-nodes switches= threads-per-core= ntasks-per-core= ntasks-per-socket= cores-per-socket= sockets-per-node= \
    cpu-freq= gpu-freq= gres-flags= mem-bind= acctg-freq= profile= prefer= k:no-kill? v:verbose";
pub const REFUSED: [(&str, &str); 3] = [
    ("reservation=", "give it to the site's taker, among the options in [batch]"),
    ("deadline=", "leave it out, and set one with `space goal`"),
    ("container=", "start the container in the script, or use `space submit --image`"),
];

const SYNTAX: Syntax = Syntax {
    usage: "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]",
    honoured: &[
        SHAPE,
        ALLOCATION,
        "a:array= wrap= parsable W:wait requeue no-requeue test-only ignore-pbs h:help",
    ],
    ignored: &[WITHOUT_EFFECT, "get-user-env? wait-all-nodes="],
    refused: &REFUSED,
    has_command: true,
};

const VARIABLES: &str = "SBATCH_ACCOUNT:account SBATCH_ARRAY_INX:array SBATCH_CONSTRAINT:constraint SBATCH_CPUS_PER_GPU:cpus-per-gpu \
    SBATCH_ERROR:error SBATCH_EXCLUSIVE:exclusive SBATCH_EXPORT:export SBATCH_GPUS:gpus SBATCH_GPUS_PER_NODE:gpus-per-node \
    SBATCH_GPUS_PER_TASK:gpus-per-task SBATCH_GRES:gres SBATCH_INPUT:input SBATCH_JOB_NAME:job-name SBATCH_MEM_PER_CPU:mem-per-cpu \
    SBATCH_MEM_PER_GPU:mem-per-gpu SBATCH_MEM_PER_NODE:mem SBATCH_NO_REQUEUE:no-requeue SBATCH_OPEN_MODE:open-mode SBATCH_OUTPUT:output \
    SBATCH_PARTITION:partition SBATCH_QOS:qos SBATCH_REQUEUE:requeue SBATCH_SIGNAL:signal SBATCH_TIMELIMIT:time SBATCH_WAIT:wait \
    SBATCH_IGNORE_PBS:ignore-pbs";

/// Reads `[B:]SIGNAL[@SECONDS]`.
fn warning(text: &str) -> Option<Warning> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    flags.chars().all(|flag| "BRbr".contains(flag)).then_some(())?;
    let (signal, seconds) = (values::signal(signal)?, seconds.parse::<u16>().ok()?.into());
    Some(Warning { signal, seconds, is_for_script: flags.contains(['B', 'b']) })
}

pub fn appends(options: &Options) -> Result<Option<bool>> {
    options.parse("open-mode", |mode| {
        ["t", "a"].iter().position(|start| mode.to_lowercase().starts_with(start)).map(|mode| mode == 1)
    })
}

/// Reads `--export`. Returns whether all variables are passed, and those that it sets or names.
pub fn exports(list: &str) -> (bool, Vec<(String, String)>) {
    let mut quote = None;
    let is_separator = |c: char| {
        quote = match quote {
            None => Some(c).filter(|c| ['"', '\''].contains(c)),
            open => open.filter(|open| *open != c),
        };
        c == ',' && quote.is_none()
    };
    let items: Vec<_> = list
        .split(is_separator)
        .map(|item| {
            let unquoted = |quote| item.strip_prefix(quote)?.strip_suffix(quote);
            unquoted('"').or_else(|| unquoted('\'')).unwrap_or(item)
        })
        .collect();
    let value = |item: &&str| match item.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((item.to_string(), encode(&std::env::var_os(decode(item))?))),
    };
    let is_keyword =
        |item: &&str| ["ALL", "NONE", "NIL", ""].iter().any(|word| item.eq_ignore_ascii_case(word));
    let named = items.iter().filter(|item| !is_keyword(item)).filter_map(value).collect();
    (items.iter().any(|item| item.eq_ignore_ascii_case("ALL")), named)
}

fn payload(options: &Options, script: String, access: &Access) -> Payload {
    let (is_whole, named) = exports(options.get("export").unwrap_or("ALL"));
    let mut variables = access.inherited_variables();
    // Slurm always passes its own variables, and gives a job those of its user's login.
    variables.retain(|(name, _)| {
        is_whole || name.starts_with("SLURM_") || ["HOME", "USER", "LOGNAME"].contains(&&**name)
    });
    variables.extend(named.into_iter().filter(|(name, value)| !access.is_credential(name, value)));
    if let Some(list) = options.text("export").filter(|list| !access.is_token_in(list)) {
        variables.push(("SLURM_EXPORT_ENV".into(), list));
    }
    let limits = LIMITS.map(|resource| rustix::process::getrlimit(resource).current).into();
    Payload { script, variables, is_whole, umask: *crate::results::UMASK, limits, origin: Origin::of(access) }
}

fn request(options: &Options, default_name: &str) -> Result<Request> {
    let here = std::env::current_dir().within("the current folder")?;
    let folder = here.join(decode(options.get("chdir").unwrap_or_default()));
    let folder = folder.canonicalize().within(format_args!("--chdir {}", folder.display()))?;
    let Some(folder) = folder.to_str() else {
        usage!("the path of the job's folder is not UTF-8, so it cannot be named to takers; rename it");
    };
    if let Some(time) = options.get("begin").filter(|time| !["now", "now+0"].contains(time)) {
        usage!(
            "the option --begin={time} is not supported by Jobspace; submit with --hold, and release the job then"
        );
    } else if options.get("kill-on-invalid-dep").is_some_and(|kills| kills != "yes") {
        usage!(
            "the option --kill-on-invalid-dep is supported only with yes, since Jobspace always cancels such a job"
        );
    }
    let has_array = options.parse("array", Array::read)?.is_some();
    let mut request = Request {
        name: options.text("job-name").unwrap_or(default_name.into()),
        user: user_name(),
        user_id: rustix::process::getuid().as_raw(),
        partition: options.text("partition").unwrap_or(ALL.into()),
        account: options.text("account"),
        qos: options.text("qos"),
        comment: options.text("comment"),
        constraint: options.text("constraint"),
        dependency: options.text("dependency"),
        array: options.text("array"),
        folder: folder.into(),
        submit_folder: encode(here.as_os_str()),
        submit_host: host_name(),
        minutes: options.parse("time", values::minutes)?.filter(|minutes| *minutes > 0),
        input: options.text("input"),
        output: options
            .text("output")
            .unwrap_or(if has_array { "slurm-%A_%a.out" } else { "slurm-%j.out" }.into()),
        error: options.text("error"),
        appends: appends(options)?.unwrap_or(false),
        requeues: options.last_of(&["requeue", "no-requeue"]).is_none_or(|(name, _)| name == "requeue"),
        warning: options.parse("signal", warning)?,
        ..Request::default()
    };
    resources::read(options, &mut request).map(|()| request)
}

fn spec(options: &Options, request: &Request, payload: &Payload) -> Result<JobSpec> {
    let mut spec = JobSpec::application(APPLICATION).arg(request.to_argument()?);
    spec.command.env.extend(payload.to_variables()?);
    resources::require(options, request, &mut spec)?;
    let fingerprint = shared_folders::fingerprint(request.folder.as_ref()).within(&request.folder)?;
    spec.requires.shared_folders.insert(request.folder.clone(), fingerprint);
    spec.recovery.at_most_once = !request.requeues;
    if request.requeues {
        let mut rule = Rule::new("requeued", Action::Requeue);
        (rule.stderr, rule.exit_codes) = (Some(REQUEUED.0.into()), vec![REQUEUED.1]);
        spec.recovery.rules.push(rule);
    }
    if let Some(array) = request.array() {
        spec = spec.sweep(match (array.step(), array.tasks.first().zip(array.tasks.last())) {
            (Some(step), Some((first, last))) => {
                Axis::range("task", Range::new((*first).into(), (*last).into(), step.into()))
            }
            _ => Axis::list("task", array.tasks.iter().map(u32::to_string)),
        });
    }
    if spec.check_spec_size().is_err() || spec.command.arguments.concat().len() > 100 << 10 {
        usage!(
            "the script and the environment pass the limit of {} bytes, or the options that of 100 KiB; move data into files",
            limits::SPEC_BYTES
        );
    }
    Ok(spec)
}

/// A job that is ready to be submitted.
pub struct Submission {
    pub client: Client,
    request: Request,
    spec: JobSpec,
    batch: BatchOptions,
}

impl Submission {
    /// `operands` are the script's path and arguments.
    pub async fn new(
        options: &Options,
        script: String,
        default_name: &str,
        operands: &[String],
    ) -> Result<Self> {
        let (mut request, access) = (request(options, default_name)?, connection::access()?);
        if let [path, arguments @ ..] = operands {
            let path = std::path::absolute(decode(path)).within(path)?;
            (request.script, request.arguments) = (Some(encode(path.as_os_str())), arguments.into());
        }
        let mut spec = spec(options, &request, &payload(options, script, &access))?;
        let client = connection::client_for(access)?;
        placement::require(&client, options, &mut spec).await?;
        let mut batch = BatchOptions::default();
        if id::check_name("", &request.name).is_ok() {
            batch = batch.name(&request.name);
        }
        if let Some(array) = request.array() {
            batch = array.max_running.into_iter().fold(batch, BatchOptions::max_running);
            batch = batch.reserved_numbers(array.tasks.len() as u64 - 1);
        }
        let nice = options
            .parse("nice", |nice| if nice.is_empty() { Some(100) } else { nice.parse::<i32>().ok() })?;
        let most = i32::from(limits::PRIORITY);
        batch = batch.priority(-nice.unwrap_or(0).clamp(-most, most) as i16);
        Ok(Self { client, request, spec, batch })
    }

    /// Returns the job's id.
    pub async fn submit(&self, is_held: bool) -> Result<u64> {
        dependencies::submit(&self.client, &self.request, &self.spec, self.batch.clone(), is_held).await
    }
}

/// What a shell would report for a job, and 1 for one that did not end by itself.
pub fn exit_status(job: &JobInfo) -> i32 {
    match job.exit_code.filter(|_| job.cause == Some(Cause::Exit)) {
        _ if job.succeeded() => 0,
        code => code.unwrap_or(1),
    }
}

pub async fn sbatch(words: &[String]) -> Result<i32> {
    for (option, advice) in REFUSED {
        let name = format!("SBATCH_{}", option.trim_end_matches('=').to_uppercase());
        if std::env::var_os(&name).is_some_and(|value| !value.is_empty()) {
            usage!("the variable {name} is not supported by Jobspace; {advice}");
        }
    }
    let given = Options::from_variables(VARIABLES).then(SYNTAX.read(words)?);
    let (script, default_name) = script::read(&given)?;
    let options = match given.has("wrap") {
        true => given,
        false => script::directives(&SYNTAX, &script, &given)?.then(given),
    };
    let submission = Submission::new(&options, script, &default_name, &options.operands).await?;
    if options.has("test-only") {
        let (takers, wanted) = (submission.client.takers().await?, submission.spec.needs().resources);
        let fits = |has: &space_client::Resources| {
            wanted.cpus.rounded_up() <= has.cpus
                && wanted.gpus.rounded_up() <= has.gpus
                && wanted.memory <= has.memory
        };
        if !takers.iter().any(|taker| fits(&taker.resources)) {
            usage!("allocation failure: Requested node configuration is not available");
        }
        note("sbatch: the job is valid, and was not submitted");
        return Ok(0);
    }
    let (id, mut out) = (submission.submit(options.has("hold")).await?, Out::default());
    match (options.has("parsable"), options.has("clusters")) {
        _ if options.has("quiet") => {}
        (true, false) => out.line(id)?,
        (true, true) => out.line(format_args!("{id};{CLUSTER}"))?,
        (false, false) => out.line(format_args!("Submitted batch job {id}"))?,
        (false, true) => out.line(format_args!("Submitted batch job {id} on cluster {CLUSTER}"))?,
    }
    out.flush()?;
    if !options.has("wait") {
        return Ok(0);
    }
    let results = submission.client.results_in_order(id, 0);
    Ok(results.try_fold(0, async |worst, finished| Ok(exit_status(&finished.job).max(worst))).await?)
}
