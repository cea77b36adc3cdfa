//! Splits a batch into pages of bounded size, in which it is uploaded and stored.

use crate::spec::{JobSpec, Values, check_values};
use crate::workflow::Node;
use crate::{Invalid, invalid, limits};
use serde::{Deserialize, Serialize};

/// The target size of a page. It is small, so that looking up one job reads little.
const TARGET_PAGE_BYTES: usize = 16 << 10;

/// One page of a batch, with its next sweep values, job descriptions and workflow steps.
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
        let jobs = self.jobs.iter().map(JobSpec::size_with_values);
        values.chain(jobs).chain(self.steps.iter().map(Node::weight)).sum()
    }

    pub fn of(jobs: Vec<JobSpec>) -> Self {
        Self { jobs, ..Self::default() }
    }

    /// The page's descriptions, including those of steps that will fan out.
    pub fn all_specs(&self) -> impl Iterator<Item = &JobSpec> {
        self.jobs.iter().chain(self.steps.iter().filter_map(|step| Some(&step.fan.as_ref()?.job)))
    }

    pub fn all_values(&self) -> impl Iterator<Item = &String> {
        self.values.iter().chain(self.all_specs().flat_map(JobSpec::listed_values))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_values(&self.values)?;
        self.jobs.iter().try_for_each(JobSpec::check)?;
        self.steps.iter().try_for_each(Node::check)?;
        if self.weight() > 2 * limits::SPEC_BYTES {
            invalid!("a page passes the limit of {} bytes", 2 * limits::SPEC_BYTES);
        }
        // The packer cuts by weight, so the texts that it does not weigh can be limited only for each description.
        self.all_specs().try_for_each(|spec| spec.check_size_within(2 * limits::SPEC_BYTES))
    }

    /// The length of the longest value that this page lists or that its ranges generate.
    pub fn longest_value(&self) -> usize {
        let own = self.jobs.iter().flat_map(|job| &job.sweep).map(|axis| match &axis.values {
            Values::List(cells) => cells.iter().map(String::len).max().unwrap_or(0),
            Values::Range(range) => usize::from(range.width).max(20),
            Values::Paged { .. } => 0,
        });
        own.chain(self.values.iter().map(String::len)).max().unwrap_or(0)
    }

    /// An upper bound on the number of placeholders in any one description of this page.
    pub fn max_placeholders(&self) -> usize {
        let swept = self.jobs.iter().filter(|job| !job.sweep.is_empty());
        swept.map(JobSpec::max_placeholders).max().unwrap_or(0)
    }

    /// The number of paged values that the batch must have, since this page's descriptions refer to them.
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
pub struct PagePacker {
    full: Vec<Page>,
    page: Page,
    weight: usize,
    values: u64,
    jobs: u64,
}

impl PagePacker {
    /// A packer that appends pages to a batch which already has `values` paged values.
    pub fn appending_after(values: u64) -> Self {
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
        spec.check_spec_size()?;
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
        if self.weight > 0 && self.weight + weight > TARGET_PAGE_BYTES {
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
