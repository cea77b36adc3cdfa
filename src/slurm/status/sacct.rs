//! Implements `sacct`.

use super::CLUSTERS;
use super::columns::{AccountingField as Field, print_accounts};
use super::jobs::{self, CANCELLED, Job, time_or_unknown};
use super::query::{Query, jobs_by_id, split_ids};
use crate::failure::Result;
use crate::slurm::options::{Options, Syntax};
use crate::slurm::values::{duration, instant, show_instant, show_megabytes};
use crate::slurm::{CLUSTER, connection};
use crate::terminal::Out;
use jiff::Zoned;
use std::rc::Rc;

const SYNTAX: Syntax = Syntax {
    usage: "sacct [OPTIONS]",
    honoured: &[
        "j:jobs= u:user= uid>user= a:allusers name= r:partition= A:accounts>account= q:qos= N:nodelist= s:state= S:starttime= \
        E:endtime= o:format= fields>format= b:brief X:allocations n:noheader p:parsable P:parsable2 delimiter= units= array \
        e:helpformat h:help",
    ],
    ignored: &[CLUSTERS, "L:allclusters D:duplicates noconvert"],
    refused: &[("l:long", "name the fields with --format; --helpformat lists them")],
    has_command: false,
};

/// A job, or its script, which Slurm lists as the step `batch`.
struct Row {
    job: Rc<Job>,
    is_step: bool,
    /// The letter of the unit for sizes.
    unit: Option<char>,
}

impl Row {
    fn of_job(&self, text: impl ToString) -> String {
        if self.is_step { String::new() } else { text.to_string() }
    }

    fn of_step(&self, text: Option<String>) -> String {
        text.filter(|_| self.is_step).unwrap_or_default()
    }

    fn id(&self, id: impl std::fmt::Display) -> String {
        format!("{id}{}", if self.is_step { ".batch" } else { "" })
    }

    fn state(&self) -> String {
        match self.job.state {
            CANCELLED if !self.is_step && self.job.reason == "None" => {
                format!("{CANCELLED} by {}", self.job.batch.request.user_id)
            }
            "TIMEOUT" | "NODE_FAIL" if self.is_step => CANCELLED.into(),
            "FAILED" if self.is_step && self.job.exit_code().1 > 0 => CANCELLED.into(),
            state => state.into(),
        }
    }

    fn exit_code(&self) -> String {
        let is_ended = !self.is_step && [CANCELLED, "TIMEOUT"].contains(&self.job.state);
        let (code, signal) = if is_ended { (0, 0) } else { self.job.exit_code() };
        format!("{code}:{signal}")
    }

    fn size(&self, bytes: u64, usual: String) -> String {
        let Some((unit, power)) = self.unit.and_then(|unit| Some((unit, "KMGTP".find(unit)? as i32 + 1)))
        else {
            return usual;
        };
        let count = bytes as f64 / 1024f64.powi(power);
        format!("{count:.digits$}{unit}", digits = if count.fract() == 0.0 { 0 } else { 2 })
    }

    fn peak_memory(&self) -> String {
        let bytes = self.job.info.as_ref().and_then(|info| info.peak_memory);
        self.of_step(bytes.map(|bytes| self.size(bytes, format!("{}K", bytes >> 10))))
    }

    fn cpu_time(&self) -> String {
        match self.job.info.as_ref().and_then(|info| info.cpu_seconds).unwrap_or(0.0) {
            seconds @ 0.001..3600.0 => {
                format!("{:02}:{:06.3}", seconds as u64 / 60, (seconds % 60.0 * 1e3).floor() / 1e3)
            }
            seconds => duration(seconds as u64, true),
        }
    }

    fn cpus(&self) -> u64 {
        self.job.batch.request.cpus
    }

    fn resources(&self) -> String {
        self.of_job(format_args!("billing={},", self.cpus())) + &self.job.resources()
    }
}

static FIELDS: [Field<Row>; 41] = [
    Field("JobID", -12, |row| row.id(row.job.id())),
    Field("JobIDRaw", -12, |row| row.id(row.job.raw_id())),
    Field("JobName", 10, |row| if row.is_step { "batch".into() } else { row.job.batch.request.name.clone() }),
    Field("Partition", 10, |row| row.of_job(&row.job.batch.request.partition)),
    Field("Account", 10, |row| row.job.batch.account().into()),
    Field("User", 9, |row| row.of_job(row.job.batch.user())),
    Field("UID", 6, |row| row.of_job(row.job.batch.request.user_id)),
    Field("QOS", 10, |row| row.of_job(row.job.batch.qos())),
    Field("Cluster", 10, |_| CLUSTER.into()),
    Field("State", 10, Row::state),
    Field("ExitCode", 8, Row::exit_code),
    Field("DerivedExitCode", 15, |row| row.of_job("0:0")),
    Field("Reason", 22, |row| row.of_job(if row.job.started.is_some() { "None" } else { row.job.reason })),
    Field("Submit", 19, |row| {
        time_or_unknown(row.job.started.filter(|_| row.is_step).or(Some(row.job.batch.submitted)))
    }),
    Field("Eligible", 19, |row| show_instant(row.job.batch.submitted)),
    Field("Start", 19, |row| time_or_unknown(row.job.started)),
    Field("End", 19, |row| time_or_unknown(row.job.ended)),
    Field("Elapsed", 10, |row| duration(row.job.seconds(), true)),
    Field("ElapsedRaw", 10, |row| row.job.seconds().to_string()),
    Field("Timelimit", 10, |row| row.of_job(row.job.time_limit())),
    Field("TimelimitRaw", 10, |row| {
        row.of_job(row.job.batch.request.minutes.map_or("UNLIMITED".into(), |minutes| minutes.to_string()))
    }),
    Field("NodeList", 15, |row| row.job.node.clone().unwrap_or("None assigned".into())),
    Field("NNodes", 8, |_| "1".into()),
    Field("AllocNodes", 10, |row| u8::from(row.job.started.is_some()).to_string()),
    Field("NTasks", 8, |row| row.of_step(Some("1".into()))),
    Field("AllocCPUS", 10, |row| row.cpus().to_string()),
    Field("NCPUS", 10, |row| row.cpus().to_string()),
    Field("ReqCPUS", 8, |row| row.cpus().to_string()),
    Field("CPUTime", 10, |row| duration(row.cpus().saturating_mul(row.job.seconds()), true)),
    Field("CPUTimeRAW", 10, |row| row.cpus().saturating_mul(row.job.seconds()).to_string()),
    Field("TotalCPU", 10, Row::cpu_time),
    Field("ReqMem", 10, |row| {
        let size = row.job.batch.request.megabytes().unwrap_or(0);
        row.of_job(row.size(size.saturating_mul(1 << 20), show_megabytes(size)))
    }),
    Field("MaxRSS", 10, Row::peak_memory),
    // A script is one task, so the mean over its tasks is the same.
    Field("AveRSS", 10, Row::peak_memory),
    Field("MaxVMSize", 10, |_| String::new()),
    Field("AllocTRES", 10, |row| if row.job.started.is_some() { row.resources() } else { String::new() }),
    Field("ReqTRES", 10, |row| row.of_job(row.resources())),
    Field("Constraints", 19, |row| {
        row.of_job(row.job.batch.request.constraint.as_deref().unwrap_or_default())
    }),
    Field("Comment", 14, |row| row.of_job(row.job.batch.request.comment.as_deref().unwrap_or_default())),
    Field("SystemComment", 14, |row| {
        row.of_job(row.job.info.as_ref().and_then(|info| info.reason.as_deref()).unwrap_or_default())
    }),
    Field("WorkDir", 20, |row| row.of_job(&row.job.batch.request.folder)),
];

pub async fn sacct(words: &[String], out: &mut Out) -> Result {
    let given = SYNTAX.read(words)?;
    let options =
        if given.has("format") { given } else { Options::from_variables("SACCT_FORMAT:format").then(given) };
    options.refuse_operands()?;
    if options.has("helpformat") {
        return FIELDS.iter().try_for_each(|field| out.line(field.0));
    }
    let format = match options.list("format") {
        _ if options.has("brief") => vec!["JobID", "State", "ExitCode"],
        format if format.is_empty() => {
            vec!["JobID", "JobName", "Partition", "Account", "AllocCPUS", "State", "ExitCode"]
        }
        format => format.into_iter().flat_map(str::split_whitespace).collect(),
    };
    let (now, states) = (Zoned::now(), jobs::wanted_states(&options, "state")?);
    let [start, end] = ["starttime", "endtime"].map(|name| options.parse(name, |text| instant(text, &now)));
    let given = split_ids(options.given.iter().filter(|(name, _)| *name == "jobs").map(|(_, list)| &**list));
    // Of the steps only `batch` is recorded.
    let ids: Vec<_> =
        given.iter().map(|id| id.trim_end_matches(".batch")).filter(|id| !id.contains('.')).collect();
    let usual_start =
        instant(if states.is_some() { "now" } else { "today" }, &now).filter(|_| given.is_empty());
    let (start, end, client) = (start?.or(usual_start), end?, connection::client()?);
    let mut jobs = match given.is_empty() {
        true => {
            Query {
                name: jobs::only_name(&options, !options.has("allusers")),
                finished_since: start,
                ..Query::default()
            }
            .jobs(&client, options.has("array"))
            .await?
        }
        false => jobs_by_id(&client, &ids, options.has("array"), false).await?.1,
    };
    let is_everybodys = options.has("allusers") || options.has("user") || !given.is_empty();
    // `--endtime=now` has no end, since the server's clock may be ahead.
    let end = end.filter(|end| *end != now.timestamp());
    jobs.retain(|job| {
        (job.batch.is_own || is_everybodys)
            && states.as_ref().is_none_or(|states| states.contains(&job.state))
            && start.zip(job.ended).is_none_or(|(start, ended)| start <= ended)
            && end.is_none_or(|end| job.batch.submitted.as_second() <= end.as_second())
    });
    jobs::filter(&mut jobs, &options)?;
    let unit = options
        .parse("units", |unit| unit.to_uppercase().chars().next().filter(|unit| "KMGTP".contains(*unit)))?;
    let rows = jobs.into_iter().map(Rc::new).flat_map(|job| {
        let step = (job.started.is_some() && !options.has("allocations")).then(|| Row {
            job: job.clone(),
            is_step: true,
            unit,
        });
        [Row { job, is_step: false, unit }].into_iter().chain(step)
    });
    print_accounts(&options, &format, &FIELDS, &rows.collect::<Vec<_>>(), out)
}
