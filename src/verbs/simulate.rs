//! Implements `space simulate`, which replays a trace or a workflow through the scheduler and compares policies.

use super::Context;
use crate::failure::{ErrorContext, Result, usage};
use crate::simulator::{
    chart, figures::ReplayStats, ranges, reading::read_text, sites, trace, workflow::Workflow,
};
use crate::terminal::{PROCESS, Table, warn};
use clap::{Args, ValueEnum};
use space_client::submission::{input_name, workflow_in};
use space_core::replay::{self, Job, Run, Scenario, Site};
use space_model::text::counted;
use space_model::units::format_amount;
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Each site takes jobs into its own queue, and tells exactly when each would start
    Direct,
    /// Like direct, but as in Slurm a job starts early if it delays no other, and the sites know only time limits
    Backfill,
    /// Each site pulls jobs as its cores come free, and tells nothing
    Pilot,
}

#[derive(Args)]
pub struct Simulate {
    /// A file in the Standard Workload Format, gzipped or not, a workflow, or - for standard input
    trace: PathBuf,
    /// The cores of each site, or a file with NAME CPUS [SPEED] on each line, or with Alea's machines
    #[arg(long, value_name = "N,…|FILE")]
    sites: String,
    /// The policies to compare [default: all]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = replay::policies())]
    policy: Vec<String>,
    /// How the sites work [default: pilot for the first policy, direct for the others]
    #[arg(long)]
    mode: Option<Mode>,
    /// A file with EXECUTABLE LEAST-MOST SERIAL on each line, which gives those jobs a range of processes
    #[arg(long, value_name = "FILE")]
    ranges: Option<PathBuf>,
    /// Have jobs prefer the sites for which this is highest; it can use cpus, speed and load
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true, value_parser = site_expression)]
    rank: Option<String>,
    /// Have jobs go only to sites for which this holds
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true, value_parser = site_expression)]
    require: Option<String>,
    /// A file with START SITE SECONDS [MACHINE...] on each line
    #[arg(long, value_name = "FILE")]
    outages: Option<PathBuf>,
    /// The START that the trace's time 0 stands for [default: the header's UnixStartTime, or 0]
    #[arg(long, value_name = "SECONDS", requires = "outages")]
    epoch: Option<u64>,
    /// Let the jobs arrive, and the outages pass, this many times as fast
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    density: f64,
    /// Give Alea's machines speeds in proportion to their clock rates
    #[arg(long)]
    clock_speeds: bool,
    /// Jobs of this many cores or more count as wide
    #[arg(long, value_name = "N", default_value_t = 16)]
    wide: u32,
    /// Decides the choices of the policy random
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Draw the load over time into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write each job's submission, start, end, cores and site into this file, as CSV
    #[arg(long, value_name = "FILE")]
    runs: Option<PathBuf>,
}

fn site_expression(text: &str) -> std::result::Result<String, space_model::Invalid> {
    let expression = space_model::expression::Expression::parse(text)?;
    match expression.names().find(|name| !["cpus", "speed", "load"].contains(name)) {
        Some(name) => space_model::invalid!("a simulated site has cpus, speed and load, and no {name}"),
        None => Ok(text.into()),
    }
}

/// One line for each policy and job, with the jobs in the order of their submission.
fn runs_as_csv(jobs: &[Job], sites: &[Site], replays: &[(&str, Vec<Run>)]) -> String {
    let mut text = String::from("policy,submit_seconds,start_seconds,end_seconds,cpus,site\n");
    for (policy, runs) in replays {
        for (job, run) in jobs.iter().zip(runs) {
            let [submit, start, end] = [job.submit, run.start, run.end].map(|time| time as f64 / 1000.0);
            let site = sites[run.site].name.replace('"', "\"\"");
            text.push_str(&format!("{policy},{submit},{start},{end},{},\"{site}\"\n", run.cpus));
        }
    }
    text
}

fn row(figures: &ReplayStats) -> [String; 10] {
    let [makespan, bound] = [figures.makespan_seconds, figures.lower_bound_seconds]
        .map(|seconds| format!("{} d", format_amount(seconds / 86_400.0)));
    let waits = [
        figures.mean_wait_seconds,
        figures.p95_wait_seconds,
        figures.max_wait_seconds,
        figures.wide_mean_wait_seconds,
    ];
    let [mean, p95, max, wide] = waits.map(|seconds| format!("{} h", format_amount(seconds / 3600.0)));
    let (wide, utilisation) = (
        if figures.wide_jobs > 0 { wide } else { "-".into() },
        format!("{:.1}%", 100.0 * figures.utilisation),
    );
    [
        figures.policy.clone(),
        figures.mode.into(),
        makespan,
        bound,
        mean,
        p95,
        max,
        wide,
        format_amount(figures.mean_slowdown),
        utilisation,
    ]
}

impl Simulate {
    async fn read(&self) -> Result<(trace::Trace, Option<Workflow>)> {
        let text = read_text(&self.trace)?;
        let is_workflow = text.trim_start().starts_with('<') || text.contains("[step");
        let written =
            if is_workflow { workflow_in(&self.trace, text.clone().into(), &PROCESS).await? } else { None };
        let Some(written) = written else {
            return Ok((trace::read(&self.trace, &text, self.density)?, None));
        };
        let (workflow, jobs) = Workflow::new(written.compile().within(input_name(&self.trace))?)?;
        Ok((trace::Trace { jobs, ..Default::default() }, Some(workflow)))
    }

    pub async fn run(self, context: &mut Context) -> Result {
        if !(self.density > 0.0 && self.density.is_finite()) {
            usage!("--density needs a factor above 0, as in 4");
        }
        let (mut clusters, (mut trace, workflow)) =
            (sites::read(&self.sites, self.clock_speeds)?, self.read().await?);
        if let Some(outages) = &self.outages {
            let epoch = self.epoch.map(|epoch| epoch as f64).or(trace.epoch).unwrap_or(0.0);
            let text = read_text(outages)?;
            sites::add_outages(&mut clusters, (outages, &text), epoch + trace.first_submit, self.density)?;
        }
        match &self.ranges {
            Some(_) if workflow.is_some() => usage!("--ranges needs a trace, and not a workflow"),
            Some(file) => ranges::add(&mut trace.jobs, file, &read_text(file)?)?,
            None => {}
        }
        let sites: Vec<_> = clusters.into_iter().map(|cluster| cluster.site).collect();
        let widest = sites.iter().map(|site| site.cpus).max().unwrap_or(0);
        let too_wide = trace.jobs.extract_if(.., |job| job.least_cpus().rounded_up() > widest).count() as u64;
        if too_wide > 0 && workflow.is_some() {
            usage!("a step needs more CPUs than any site has, which is {widest}");
        }
        for (jobs, why) in [(trace.unknown, "no run time or no CPUs"), (too_wide, "more CPUs than any site")]
        {
            (jobs > 0).then(|| warn(format_args!("left out, for {why}: {}", counted(jobs, "job"))));
        }
        if trace.jobs.is_empty() {
            usage!("{} has no job that these sites could run", input_name(&self.trace));
        }
        let wanted: Vec<&str> = self.policy.iter().map(String::as_str).collect();
        let (mut replays, mut rows) = (Vec::new(), Vec::new());
        for policy in if wanted.is_empty() { replay::policies().into() } else { wanted } {
            let with_queues = self.mode.map_or(policy != replay::policies()[0], |mode| mode != Mode::Pilot);
            let scenario = Scenario {
                jobs: &trace.jobs,
                steps: workflow.as_ref().map_or(&[], |workflow| &workflow.steps),
                sites: &sites,
                policy,
                with_queues,
                backfills: self.mode == Some(Mode::Backfill),
                rank: self.rank.clone(),
                require: self.require.clone(),
                seed: self.seed,
            };
            let (runs, killed) = replay::run(&scenario).within(format_args!("the replay with {policy}"))?;
            rows.push(ReplayStats::new(&scenario, workflow.as_ref(), (&runs, killed), self.wide));
            replays.push((policy, runs));
        }
        let header = [
            "POLICY",
            "MODE",
            "MAKESPAN",
            "BOUND",
            "MEAN WAIT",
            "95%",
            "LONGEST",
            "WIDE JOBS",
            "SLOWDOWN",
            "UTILISATION",
        ];
        context.out.list(context.json, &rows, &mut Table::new(header), row)?;
        if let Some(file) = &self.runs {
            std::fs::write(file, runs_as_csv(&trace.jobs, &sites, &replays)).within(file.display())?;
        }
        let Some(file) = &self.svg else { return Ok(()) };
        let cores = sites.iter().map(|site| site.cpus).sum();
        std::fs::write(file, chart::draw(&trace.jobs, cores, &replays)).within(file.display())
    }
}
