//! Turns the options of `space submit` into a template, for a program that makes its jobs itself and appends them to a batch.

use super::environments::ActiveEnvironments;
use super::{Context, JobOptions, changes};
use crate::{BatchOptions, Client, Goal, JobSpec, OpenBatch, Result};
use space_model::invalid;

/// What options say about jobs that do not exist yet, and about their batch.
#[derive(Clone)]
pub struct Template {
    /// The settings for each job. It has no program, unless the options name an application.
    pub job: JobSpec,
    batch: BatchOptions,
    goal: Option<Goal>,
}

impl Template {
    /// Uploads the files that the options name. Commands and sweeps are refused.
    pub async fn read(options: &JobOptions, context: &Context, client: &Client) -> Result<Self> {
        let mut rest = options.clone();
        let application = rest.app.take();
        if !rest.has_no_jobs() || rest.shell || rest.sweeps != Default::default() {
            invalid!("these jobs are added one by one, so they take no command, file or sweep");
        }
        let mut job = changes(&options.each, &[], false, context, client).await?;
        job.command.application = application;
        Ok(Self { job, batch: options.batch(BatchOptions::default(), context)?, goal: options.goal.goal() })
    }

    /// Opens a [stream](Client::stream) for the jobs.
    pub async fn open(&self, client: &Client) -> Result<OpenBatch> {
        let batch = client.stream(&self.batch).await?;
        if let Some(goal) = &self.goal {
            client.set_goal(batch.status().batch, goal).await?;
        }
        Ok(batch)
    }

    /// If a taker for these jobs sees the environment in this folder, the job's settings for running in it. Otherwise None.
    pub async fn in_environment(
        &self,
        prefix: &str,
        program: &str,
        client: &Client,
    ) -> Result<Option<JobSpec>> {
        let (environment, mut job) = (ActiveEnvironments::of(vec![prefix.into()])?, self.job.clone());
        job.command.executable = Some(program.into());
        let is_seen = environment.is_seen(&[&job], client).await?;
        let mut settings = JobSpec::program(program);
        environment.apply(&mut settings);
        Ok(is_seen.then_some(settings))
    }
}
