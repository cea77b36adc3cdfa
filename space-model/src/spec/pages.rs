//! A batch travels and is stored in pages of bounded size, however many jobs it has.

use super::{JobSpec, Values, sweep};
use crate::workflow::Node;
use crate::{Invalid, invalid, limits};
use serde::{Deserialize, Serialize};

/// Small enough that looking up one job reads little.
const PAGE_WEIGHT: usize = 16 << 10;

/// The next values, descriptions and steps of a batch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Page {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<JobSpec>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Node>,
}

impl Page {
    pub fn weight(&self) -> usize {
        let values = self.values.iter().map(|value| value.len() + 3);
        let jobs = self.jobs.iter().map(JobSpec::weight_with_values);
        values.chain(jobs).chain(self.steps.iter().map(Node::weight)).sum()
    }

    pub fn of(jobs: Vec<JobSpec>) -> Self {
        Self { jobs, ..Self::default() }
    }

    /// Its descriptions, with those that its steps will fan out.
    pub fn all_specs(&self) -> impl Iterator<Item = &JobSpec> {
        self.jobs.iter().chain(self.steps.iter().filter_map(|step| Some(&step.fan.as_ref()?.job)))
    }

    pub fn all_values(&self) -> impl Iterator<Item = &String> {
        self.values.iter().chain(self.all_specs().flat_map(JobSpec::listed_values))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        sweep::check_values(&self.values)?;
        self.jobs.iter().try_for_each(JobSpec::check)?;
        self.steps.iter().try_for_each(Node::check)?;
        if self.weight() > 2 * limits::SPEC_BYTES {
            invalid!("a page passes the limit of {} bytes", 2 * limits::SPEC_BYTES);
        }
        Ok(())
    }

    /// The longest value that this page holds or makes.
    pub fn longest_value(&self) -> usize {
        let own = self.jobs.iter().flat_map(|job| &job.sweep).map(|axis| match &axis.values {
            Values::List(cells) => cells.iter().map(String::len).max().unwrap_or(0),
            Values::Range(range) => usize::from(range.width).max(20),
            Values::Paged { .. } => 0,
        });
        own.chain(self.values.iter().map(String::len)).max().unwrap_or(0)
    }

    /// No description here has more placeholders than this.
    pub fn most_placeholders(&self) -> usize {
        let swept = self.jobs.iter().filter(|job| !job.sweep.is_empty());
        swept.map(JobSpec::most_placeholders).max().unwrap_or(0)
    }

    /// How many values the batch must have for this page's descriptions.
    pub fn values_needed(&self) -> u64 {
        let ends = self.jobs.iter().flat_map(|job| &job.sweep).map(|axis| match axis.values {
            Values::Paged { first, count } => first.saturating_add(count),
            _ => 0,
        });
        ends.max().unwrap_or(0)
    }
}

/// Cuts descriptions into pages. The same descriptions always give the same pages, which is what
/// lets an upload resume.
#[derive(Debug, Default)]
pub struct Packer {
    full: Vec<Page>,
    page: Page,
    weight: usize,
    values: u64,
    jobs: u64,
}

impl Packer {
    /// For pages that are added to a batch which has so many values.
    pub fn behind(values: u64) -> Self {
        Self { values, ..Self::default() }
    }

    pub fn push_step(&mut self, step: Node) {
        self.page_for(step.weight()).steps.push(step);
    }

    pub fn push(&mut self, mut spec: JobSpec) -> Result<(), Invalid> {
        spec.check()?;
        self.jobs += spec.count();
        if self.jobs > limits::JOBS_PER_BATCH {
            invalid!("the batch passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
        spec.check_weight()?;
        if spec.count() == 0 {
            return Ok(());
        }
        for axis in &mut spec.sweep {
            let Values::List(cells) = &mut axis.values else { continue };
            let cells = std::mem::take(cells);
            axis.values = Values::Paged { first: self.values, count: cells.len() as u64 };
            self.values += cells.len() as u64;
            for cell in cells {
                self.page_for(cell.len() + 3).values.push(cell);
            }
        }
        self.page_for(spec.weight()).jobs.push(spec);
        Ok(())
    }

    fn page_for(&mut self, weight: usize) -> &mut Page {
        if self.weight > 0 && self.weight + weight > PAGE_WEIGHT {
            self.full.push(std::mem::take(&mut self.page));
            self.weight = 0;
        }
        self.weight += weight;
        &mut self.page
    }

    /// Takes the pages that have filled up.
    pub fn drain(&mut self) -> Vec<Page> {
        std::mem::take(&mut self.full)
    }

    /// Takes all pages that are left.
    pub fn finish(mut self) -> Vec<Page> {
        self.full.extend((self.weight > 0).then_some(self.page));
        self.full
    }
}
