//! Tells threaded libraries how many cores are the job's, since they would take one thread for each of the machine's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

const OPENMP: &str = "OMP_NUM_THREADS";
/// Without these, their libraries go by OpenMP's variable. So they follow a value that was given for that.
const LIKE_OPENMP: [&str; 4] =
    ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS"];
const OTHERS: [&str; 5] =
    [OPENMP, "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "JULIA_NUM_THREADS"];

type Env = BTreeMap<OsString, OsString>;

/// The variables that the site leaves to us.
pub struct Threads(Vec<&'static str>);

impl Threads {
    /// `inherited` has what the site sets and passes on.
    pub fn new(inherited: &Env) -> Self {
        let is_free = |name: &&str| !inherited.contains_key(OsStr::new(name));
        let followers = LIKE_OPENMP.into_iter().filter(|_| is_free(&OPENMP));
        Self(OTHERS.into_iter().chain(followers).filter(is_free).collect())
    }

    /// Most jobs have one core. With that in the environment that all start from, their launches stay small.
    pub fn for_one_core(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.0.iter().map(|name| (name.into(), "1".into()))
    }

    /// Adds those that the job does not set itself.
    pub fn add_to(&self, env: &mut Env, threads: u64) {
        // OpenMP takes a list, whose first number is for the outermost level.
        let given = env
            .get(OsStr::new(OPENMP))
            .and_then(|list| list.to_str()?.split(',').next()?.trim().parse().ok());
        for name in &self.0 {
            let count = given.filter(|_| LIKE_OPENMP.contains(name)).unwrap_or(threads);
            if count != 1 {
                env.entry(name.into()).or_insert_with(|| count.to_string().into());
            }
        }
    }
}
