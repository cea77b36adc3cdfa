//! Implements `space call`, which is `space run --service` or `space submit --service` with the arguments first.

use super::Context;
use super::run::Run;
use crate::failure::{Result, usage};
use clap::{Arg, Args};

/// The options of `space run` that have no meaning for a call.
const HIDDEN: &str = "command shell app service commands local local_cpus config resume summary";

#[derive(Args)]
#[command(mut_args = adapt, after_help = "A sweep's value goes to the argument of its name, or where you write its placeholder: \
    space call area --param width=1,2,3 --range 1-9 'height={}'")]
pub struct Call {
    /// Print the batch's number and return at once
    #[arg(long, conflicts_with_all = ["into", "pattern", "csv", "label"])]
    detach: bool,
    #[command(flatten)]
    run: Run,
}

fn adapt(option: Arg) -> Arg {
    match option.get_id().as_str() {
        "files" => option
            .value_name("SERVICE NAME=VALUE")
            .help("The service, as NAME or NAME@VERSION, and its arguments"),
        id if HIDDEN.split(' ').any(|hidden| hidden == id) => option.hide(true),
        _ => option,
    }
}

impl Call {
    pub async fn run(mut self, context: &mut Context) -> Result {
        if self.run.help.summary {
            return context.out.line(super::short_help::OF_CALL);
        }
        let jobs = &mut self.run.jobs;
        let words =
            std::mem::take(&mut jobs.files).into_iter().map(|word| word.into_os_string().into_string());
        let Ok(words) = words.collect::<Result<Vec<_>, _>>() else { usage!("an argument is not UTF-8") };
        let Some((service, arguments)) = words.split_first().filter(|(service, _)| !service.contains('='))
        else {
            usage!("name a service, as in `space call area width=2 height=3`; `space services` lists them");
        };
        jobs.service = Some(service.clone());
        jobs.command.splice(..0, arguments.iter().cloned());
        match self.detach && !self.run.dry_run {
            true => super::submit::submit(&self.run.jobs, &context.connect.client()?, context).await,
            false => self.run.run(context).await,
        }
    }
}
