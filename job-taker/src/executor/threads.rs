//! Sets the thread count of common libraries to the job's cores. They would otherwise use all cores of the machine.

use super::messages::Env;
use space_model::spec::startup::{LIKE_OPENMP, OPENMP, THREAD_COUNTS, outer_threads};
use std::ffi::{OsStr, OsString};

/// The thread count variables that the site does not set itself.
pub struct Threads(Vec<&'static str>);

impl Threads {
    /// `inherited` has what the site sets and passes on.
    pub fn new(inherited: &Env) -> Self {
        let is_free = |name: &&str| !inherited.contains_key(OsStr::new(name));
        let followers = LIKE_OPENMP.into_iter().filter(|_| is_free(&OPENMP));
        Self(THREAD_COUNTS.into_iter().chain(followers).filter(is_free).collect())
    }

    /// The variables for a one-core job. Most jobs have one core, so having these in the base environment keeps launches small.
    pub fn for_one_core(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.0.iter().map(|name| (name.into(), "1".into()))
    }

    /// Adds the thread count variables that the job does not set itself.
    pub fn add_to(&self, env: &mut Env, threads: u64) {
        let given = env.get(OsStr::new(OPENMP)).and_then(|list| outer_threads(list.to_str()?));
        for name in &self.0 {
            let count = given.filter(|_| LIKE_OPENMP.contains(name)).unwrap_or(threads);
            if count != 1 {
                env.entry(name.into()).or_insert_with(|| count.to_string().into());
            }
        }
    }
}
