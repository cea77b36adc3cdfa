//! Messages for calling services, and for submitting a batch again.

use super::message;
use crate::service::Arguments;
use crate::spec::JobSpec;
use std::collections::BTreeMap;

message! {
    /// Calls of one service: one for each row and each combination of the swept values.
    #[serde(deny_unknown_fields)]
    pub struct Calls {
        /// What all calls get, unless a row says otherwise.
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        pub arguments: Arguments,
        /// A list of values for each of some arguments. The last changes fastest.
        #[cfg_attr(feature = "openapi", schema(value_type = Object))]
        pub sweep: Arguments,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<Object>>))]
        pub rows: Option<Vec<Arguments>>,
        /// Rows as CSV, whose header names arguments.
        pub table: Option<String>,
        /// Files by the names that the table's cells give them.
        pub files: BTreeMap<String, String>,
        /// Values are texts as for `space call`. In a sweep, a number may also be a range such as `1-100`.
        pub text: bool,
        /// What else each job has, such as `retries`, `reuse` and `sites`.
        pub settings: JobSpec,
        /// The batch's name.
        pub name: Option<String>,
    }

    /// A batch's jobs as they were submitted.
    pub struct Descriptions {
        pub jobs: Vec<JobSpec>,
        /// If all are calls of one service, their arguments, as `rows` takes them with `text`.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<Object>>))]
        pub calls: Option<Vec<Arguments>>,
    }
}
