//! The `-h` of `space run`, `space submit` and `space call`. They have some fifty options, so it shows only the common ones.

use clap::{ArgAction, Args};

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct HelpFlags {
    /// Print the common options, with examples
    #[arg(short = 'h')]
    pub summary: bool,
    /// Print all options
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

const JOB_OPTIONS: &str = "  \
  --each-file GLOB   One job for each file, as {}; its name alone is {/.}
  --each-line FILE   One job for each line, as {}
  --range 1-100      One job for each number, as {}
  --param NAME=A,B   One job for each value, as {NAME}
  --table FILE       One job for each row, with each column as {NAME}
  --shell            The command is shell code, with pipes and redirections
  --input PATH       Copy this file or folder into each job's folder
  --cwd DIR          Run the jobs in this folder instead, and copy nothing
  --cpus N, --gpus N, --memory SIZE, --time DURATION    What each job needs
  --retries N        Run a failed job up to N more times
  --dry-run          Only print the jobs";

/// The end of their `--help` and their man pages.
pub const PLACEHOLDERS: &str = "\
Placeholders: for the value data/a.txt, {} is data/a.txt, {.} is data/a, {/} is a.txt, {/.} is a, and {//} is \
data. {#} is the job's index. Where several sweeps would be {}, they are {1}, {2} and so on.";

pub const OF_CALL: &str = "\
Call a service, and print its answers

Usage: space call [OPTIONS] SERVICE [NAME=VALUE]...

  --param NAME=A,B   One call for each value of that argument
  --table FILE       One call for each row; the header names arguments
  --each-file GLOB   One call for each file; write NAME={} for its argument
  --range 1-100      One call for each number; write NAME={} for its argument
  --into DIR         Save the returned files in DIR/1, DIR/2 and so on
  --csv              Print one table of the calls' values and answers
  --detach           Print the batch's number and return at once

`space services` lists the services, and `space call --help` all options.";

pub fn of_run() -> String {
    format!(
        "\
Run jobs, print their output in job order, and save the files they write

Usage: space run [OPTIONS] -- PROGRAM [ARG]...
       space run [OPTIONS] WORKFLOW.toml

  --local            Run on this machine, with no server; -j N limits the cores
{JOB_OPTIONS}
  --into DIR         Save the results in DIR/1, DIR/2 and so on
  --as PATTERN       Name those folders, as in '{{/.}}'; with '{{file}}', make none
  --csv              Print one table of the jobs' values, times and output

Each job runs in a fresh folder. Without --into or --cwd, the files that it
writes are saved in a new folder here, such as results-1/7 for job 7.

Examples:
  space run --local --each-file 'seqs/*.fa' --cwd . -- gzip --keep {{}}
  space run --local --each-file 'seqs/*.fa' --shell -- 'sort {{}} | wc -l'
  space run --param rate=0.1,0.5 --into growth -- ./grow.sh {{rate}} 10

`space run --help` and `man space-run` have all options."
    )
}

pub fn of_submit() -> String {
    format!(
        "\
Submit jobs as a batch, print its number, and return at once

Usage: space submit [OPTIONS] -- PROGRAM [ARG]...
       space submit [OPTIONS] WORKFLOW.toml

{JOB_OPTIONS}
  --after ID         Start once those jobs have succeeded

Each job runs in a fresh folder. Its output and the files that it writes stay
on the server, for `space cat` and `space fetch`.

Examples:
  space submit --param rate=0.1,0.5 --time 1h -- ./grow.sh {{rate}} 10
  space wait last && space fetch last --into growth

`space submit --help` and `man space-submit` have all options."
    )
}
