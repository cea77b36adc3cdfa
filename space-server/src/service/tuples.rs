//! Writes, reads, takes and counts tuples.

use super::admission::{Admission, Authorized, Idempotency};
use super::input::{above_zero, page_size};
use super::permission::can;
use crate::blobs::{Hold, mentions, stored_inputs};
use crate::blocking::blocking_if_large;
use bytes::Bytes;
use space_core::error::Result;
use space_core::state_machine::{Body, Count, Counted, Found, Matches, Read, Take, Write, Written};
use space_core::tuples::{TupleId, check_priority};
use space_model::id::check_name;
use space_model::job::{NAMESPACE, resembles_job};
use space_model::template::Template;
use space_model::wire::{Ids, Tuple};
use space_model::xml::read_tuples;
use std::collections::BTreeSet;
use std::time::Duration;

#[derive(Default)]
pub struct WriteOptions {
    pub priority: i16,
    pub ttl: Option<Duration>,
}

#[derive(Default)]
pub struct TakeOptions {
    /// One by default.
    pub max: Option<usize>,
    pub lease: Option<Duration>,
    /// The name recorded on the jobs that are taken.
    pub taker: Option<String>,
}

/// Tuples that have passed all checks, with the warnings about the jobs among them.
pub(super) struct CheckedWrite {
    pub write: Write,
    pub warnings: Vec<String>,
    pub holds: Vec<Hold>,
}

pub(super) fn ids(Written(ranks): Written, warnings: Vec<String>) -> Ids {
    Ids { ids: ranks.into_iter().map(|rank| TupleId(rank).to_string()).collect(), warnings }
}

impl Admission {
    /// With `completes`, there may be no tuple at all, and a DONE job counts as a result.
    pub(super) async fn check_write(
        &self,
        xml: Bytes,
        options: WriteOptions,
        completes: bool,
    ) -> Result<CheckedWrite> {
        let (priority, ttl) = (check_priority(options.priority)?, above_zero("ttl", options.ttl)?);
        let (mut holds, user) = (self.hold_files(mentions(&xml))?, self.caller.user.clone());
        let (write, inputs, warnings) = blocking_if_large(xml.len(), move || {
            let documents =
                if completes && xml.trim_ascii().is_empty() { Vec::new() } else { read_tuples(&xml)? };
            let (mut inputs, mut warnings) = (Vec::new(), BTreeSet::new());
            if documents.iter().any(|document| resembles_job(document.root())) {
                warnings.insert(format!(
                    "<Job> without xmlns=\"{NAMESPACE}\" is a plain tuple, and does not run"
                ));
            }
            let write = Write::prepare(documents, &user, completes, |job| {
                inputs.extend(stored_inputs(std::iter::once(&job.spec), []));
                warnings.extend(job.warnings.iter().cloned());
            })?;
            Ok((write, inputs, warnings))
        })
        .await?;
        self.check_inputs(&self.caller.user, inputs, &mut holds).await?;
        Ok(CheckedWrite {
            write: Write { priority, ttl, ..write },
            warnings: warnings.into_iter().collect(),
            holds,
        })
    }
}

impl Authorized<can::Change> {
    /// Writes one XML document, or all in a `Tuples` envelope.
    pub async fn write(&self, xml: Bytes, options: WriteOptions, once: Idempotency<'_>) -> Result<Ids> {
        let CheckedWrite { write, warnings, holds } = self.check_write(xml, options, false).await?;
        Ok(ids(self.commit(self.keyed(&once)?, write, holds).await?, warnings))
    }
}

impl Authorized<can::View> {
    /// Reads the best matches, by default one. [`render_tuple`] turns each into XML.
    pub async fn read(
        &self,
        template: Template,
        after: Option<TupleId>,
        max: Option<usize>,
    ) -> Result<Matches> {
        let (after, max) = (after.map(|id| id.0), page_size(max.or(Some(1)))?);
        self.ask(Read { template: template.into(), after, max }).await
    }

    pub async fn count(&self, template: Template) -> Result<Counted> {
        self.ask(Count(template.into())).await
    }
}

impl Authorized<can::Take> {
    pub async fn take(
        &self,
        template: Template,
        options: TakeOptions,
        once: Idempotency<'_>,
    ) -> Result<Matches> {
        let TakeOptions { max, lease, taker } = options;
        taker.iter().try_for_each(|name| check_name("taker's name", name))?;
        let (lease, max) = (above_zero("lease", lease)?, page_size(max.or(Some(1)))?);
        self.send(self.keyed(&once)?, Take { template: template.into(), max, lease, taker }).await
    }
}

/// Renders a match. For a job this takes time in its size, so it is left to the front end to choose the thread.
pub fn render_tuple(found: Found, space_url: &str) -> Result<Tuple> {
    let (lease, lease_seconds) = found.lease.map(|(token, term)| (token, term.as_secs_f64())).unzip();
    let mut tuple = Tuple {
        id: TupleId(found.rank).to_string(),
        lease,
        lease_seconds,
        xml: found.body.xml(space_url)?,
        ..Tuple::default()
    };
    if let Body::Job(mut job) = found.body {
        job.spec = job.to_run.map_or(job.spec, |spec| *spec);
        tuple.command = job.spec.default_command();
        tuple.inputs = Some(
            job.spec.files.inputs.iter().map(|input| (input.name.clone(), input.source.clone())).collect(),
        );
        (tuple.job, tuple.spec) = (Some(job.info.id), Some(job.spec));
    }
    Ok(tuple)
}
