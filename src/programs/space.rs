//! Parses the command line of `space`, and dispatches to its verbs.

use super::start::{HELP_WIDTH, run_and_exit};
use crate::connect::Connect;
use crate::ids::Ids;
use crate::terminal::Out;
use crate::verbs::control::change;
use crate::verbs::kept_run::OrLocal;
use crate::verbs::{self, Context};
use clap::{Command, CommandFactory, Parser, Subcommand};

/// Submits jobs to a space, follows them and fetches their results
#[derive(Parser)]
#[command(name = "space", version, max_term_width = HELP_WIDTH)]
#[command(
    after_help = "Exit status: 0 success; 1 a job did not succeed; 2 bad usage or input; 3 the server was unreachable or refused; 4 timed out, or a job is not DONE yet."
)]
struct Options {
    #[command(subcommand)]
    verb: Verb,
    /// Print one JSON object on each line
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

// Building the options of all verbs would take a tenth of the time of a whole short job.
#[derive(Subcommand)]
#[command(defer = true)]
enum Verb {
    /// Submit jobs as a batch, print its number, and return at once
    Submit(Box<verbs::submit::Submit>),
    /// Run jobs, print their output in job order, and save the files they write
    Run(Box<verbs::run::Run>),
    /// Call a service, and print its answers
    Call(Box<verbs::call::Call>),
    /// List the services that sites offer, with their signatures
    Services(verbs::services::Services),
    /// Declare that an open batch has all its jobs
    Close(verbs::close::Close),
    /// Run commands as GNU parallel does, here or through the server
    Parallel(Box<crate::parallel::Options>),
    /// Provide sbatch and Slurm's other commands, for existing scripts and workflow engines
    #[command(subcommand)]
    Slurm(verbs::slurm::Slurm),
    /// Wait until jobs are DONE
    Wait(verbs::wait::Wait),
    /// Show each batch's progress
    Status(verbs::status::Status),
    /// List jobs with their values and outcomes
    Jobs(OrLocal<verbs::jobs::Jobs>),
    /// Explain why jobs wait or have failed, or list one job's attempts
    Why(OrLocal<verbs::why::Why>),
    /// Write a job's inputs and a script, to run it by hand
    Reproduce(OrLocal<verbs::reproduce::Reproduce>),
    /// Print a workflow's steps and dependencies for Graphviz
    Graph(verbs::graph::Graph),
    /// Print the jobs' standard output, in job order
    Cat(verbs::cat::Cat),
    /// Save jobs' outputs and files
    Fetch(verbs::fetch::Fetch),
    /// Cancel jobs that are not DONE
    Cancel(Ids),
    /// Run the failed and skipped jobs again, optionally with new options or a new command
    Retry(Box<verbs::retry::Retry>),
    /// Keep queued jobs from starting; running jobs go on
    Hold(Ids),
    /// Let held jobs start
    Release(Ids),
    /// Change a batch's deadline or budget
    Goal(verbs::goal::Goal),
    /// Delete jobs that are DONE, with their results and the files that nothing else uses
    Purge(Ids),
    /// Print a link that signs a browser in to the dashboard
    Dashboard(verbs::dashboard::Dashboard),
    /// Show what has happened to jobs, batches and takers
    Events(verbs::events::Events),
    /// Print a batch's report as one HTML page, or its jobs as a workload trace
    Report(verbs::report::Report),
    /// List the takers and their pilots, or drain or stop one
    Takers(verbs::takers::Takers),
    /// Show what has gone wrong, its likely cause, and what was done
    Incidents(verbs::incidents::Incidents),
    /// Show core-hours and cost by user and site
    Usage(verbs::usage::Usage),
    /// Replay a workload trace or a workflow through the scheduler, on a virtual clock
    #[cfg(feature = "local")]
    Simulate(verbs::simulate::Simulate),
    /// Not in this build, which lacks the cargo feature "local"
    #[cfg(not(feature = "local"))]
    Simulate {
        /// Ignored
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run a server and a taker until standard input ends
    #[cfg(feature = "local")]
    #[command(hide = true)]
    ServeLocal(crate::local::Serve),
    /// Start, check or stop takers on a list of hosts, over ssh
    Deploy(verbs::deploy::Deploy),
    /// Keep files and folders on the server under names
    #[command(subcommand)]
    Data(verbs::data::Data),
    /// Write, read, take, count and watch tuples
    #[command(subcommand)]
    Tuple(verbs::tuple::Tuple),
    /// List, create, show and remove spaces
    Spaces(verbs::spaces::Spaces),
    /// Show your user name, role, quota and usage
    Whoami,
    /// Exit with 0 if the server is ready for requests
    Ready {
        /// The server to ask. Its certificate is checked against your access file, if you have one
        #[arg(value_name = "URL")]
        server: Option<String>,
    },
    /// Store access files under names, and choose one
    #[command(subcommand)]
    Profile(verbs::profile::Profile),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(verbs::token::Token),
    /// Set, show and remove users' quotas
    #[command(subcommand)]
    Quota(verbs::quota::Quotas),
    /// Set, list and remove counts for the whole space, such as licences
    #[command(subcommand)]
    Limit(verbs::limit::Limits),
    /// Show who did what
    Audit(verbs::audit::Audit),
    /// Write man pages and shell completions for the three programs
    InstallHelp(verbs::install_help::InstallHelp),
}

/// The command lines of the programs in this build.
pub(super) fn command_lines() -> Vec<Command> {
    vec![
        Options::command(),
        #[cfg(feature = "local")]
        super::server::Options::command(),
        #[cfg(feature = "local")]
        super::taker::Options::command(),
    ]
}

/// Runs `space`.
pub fn main() -> ! {
    #[cfg(feature = "local")]
    job_taker::serve_if_spawner();
    crate::slurm::run_if_invoked();
    let parsed = crate::parallel::parse().map_or_else(Options::try_parse, Ok);
    let Options { verb, json, connect } = parsed.unwrap_or_else(|error| {
        // The short help is an ordinary flag, but like any help it must work beside options that are incomplete.
        let words: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
        match words.iter().find(|word| *word == "run" || *word == "submit") {
            Some(verb) if words.iter().any(|word| word == "-h") && error.use_stderr() => {
                Options::parse_from(["space".into(), verb.clone(), "-h".into()])
            }
            _ => error.exit(),
        }
    });
    super::logging::start(false, None);
    // `run` needs several threads: it may embed a server, and must handle signals while its output is blocked.
    let threaded = match &verb {
        Verb::Run(_) | Verb::Call(_) => true,
        #[cfg(feature = "local")]
        Verb::ServeLocal(_) => true,
        _ => false,
    };
    run_and_exit("space", threaded, async {
        let context = &mut Context { connect, json, out: Out::default() };
        let outcome = match verb {
            Verb::Submit(submit) => submit.run(context).await,
            Verb::Run(run) => run.run(context).await,
            Verb::Call(call) => call.run(context).await,
            Verb::Services(services) => services.run(context).await,
            Verb::Close(close) => close.run(context).await,
            Verb::Parallel(parallel) => parallel.run(context).await,
            Verb::Slurm(slurm) => slurm.run(context),
            Verb::Wait(wait) => wait.run(context).await,
            Verb::Status(status) => status.run(context).await,
            Verb::Jobs(jobs) => jobs.run(context, verbs::jobs::Jobs::run).await,
            Verb::Why(why) => why.run(context, verbs::why::Why::run).await,
            Verb::Reproduce(reproduce) => reproduce.run(context, verbs::reproduce::Reproduce::run).await,
            Verb::Graph(graph) => graph.run(context).await,
            Verb::Cat(cat) => cat.run(context).await,
            Verb::Fetch(fetch) => fetch.run(context).await,
            Verb::Cancel(ids) => {
                change(context, &ids, "cancelled", async |client, id| client.cancel(id).await).await
            }
            Verb::Retry(retry) => retry.run(context).await,
            Verb::Hold(ids) => {
                change(context, &ids, "put on hold", async |client, id| client.hold(id).await).await
            }
            Verb::Release(ids) => {
                change(context, &ids, "released", async |client, id| client.release_held(id).await).await
            }
            Verb::Purge(ids) => {
                change(context, &ids, "purged", async |client, id| client.purge(id).await).await
            }
            Verb::Dashboard(dashboard) => dashboard.run(context).await,
            Verb::Events(events) => events.run(context).await,
            Verb::Report(report) => report.run(context).await,
            Verb::Takers(takers) => takers.run(context).await,
            Verb::Goal(goal) => goal.run(context).await,
            Verb::Incidents(incidents) => incidents.run(context).await,
            Verb::Usage(usage) => usage.run(context).await,
            #[cfg(feature = "local")]
            Verb::Simulate(simulate) => simulate.run(context).await,
            #[cfg(not(feature = "local"))]
            Verb::Simulate { .. } => Err(crate::failure::needs_local_feature("simulate")),
            #[cfg(feature = "local")]
            Verb::ServeLocal(serve) => serve.run(&mut context.out).await,
            Verb::Deploy(deploy) => deploy.run(context).await,
            Verb::Data(data) => data.run(context).await,
            Verb::Tuple(tuple) => tuple.run(context).await,
            Verb::Spaces(spaces) => spaces.run(context).await,
            Verb::Whoami => verbs::quota::show(context, None).await,
            Verb::Ready { server } => verbs::ready(context, server).await,
            Verb::Profile(profile) => profile.run(context),
            Verb::Token(token) => token.run(context).await,
            Verb::Quota(quota) => quota.run(context).await,
            Verb::Limit(limit) => limit.run(context).await,
            Verb::Audit(audit) => audit.run(context).await,
            Verb::InstallHelp(install) => install.run(command_lines()),
        };
        context.out.flush().and(outcome)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_explained(command: &Command) {
        let name = command.get_name();
        assert!(command.get_about().is_some(), "{name}");
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{name}: {}", argument.get_id());
        }
        command.get_subcommands().filter(|verb| !verb.is_hide_set()).for_each(assert_explained);
    }

    #[test]
    fn every_verb_and_argument_is_sound_and_explained() {
        for mut command in command_lines() {
            command.build();
            assert_explained(&command);
            command.debug_assert();
        }
    }
}
