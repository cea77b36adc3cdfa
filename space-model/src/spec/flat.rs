//! Declares a job's description in groups of fields, while its JSON and its stored form have all fields side by side.
//!
//! `#[serde(flatten)]` would not do: it cannot refuse unknown keys, loses the path in error messages, and buffers each value.
//! The fields are written in the order of their declaration. That must stay, since a batch that is submitted again under its key
//! is compared with the stored one by a hash of the bytes.

macro_rules! job_spec {
    ($(
        $(#[$group_doc:meta])*
        $group:ident: $Group:ident { $($(#[$doc:meta])* $field:ident: $type:ty $(=> $read:literal)?,)* }
    )*) => {
        /// A job's description. With a `sweep` it describes many jobs, and its texts hold placeholders.
        #[derive(Debug, Clone, Default, PartialEq, serde::Deserialize)]
        #[serde(from = "fields::JobSpec")]
        #[non_exhaustive]
        pub struct JobSpec {
            $($(#[$group_doc])* pub $group: $Group,)*
            /// The deadline and budget of the job's whole batch.
            pub goal: Goal,
            /// There is one job for each combination of the axes' values. The last axis changes fastest.
            pub sweep: Vec<Axis>,
        }

        $(
            $(#[$group_doc])*
            #[derive(Debug, Clone, Default, PartialEq)]
            #[non_exhaustive]
            pub struct $Group {
                $($(#[$doc])* pub $field: $type,)*
            }
        )*

        mod fields {
            use super::*;

            /// A job's description. With a `sweep` it describes many jobs, and its texts hold placeholders.
            #[derive(Default, serde::Deserialize)]
            #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
            #[serde(default, deny_unknown_fields)]
            pub struct JobSpec {
                $($($(#[$doc])* $(#[serde(deserialize_with = $read)])? $field: $type,)*)*
                /// The deadline of the whole batch: a duration from the submission, or a time with its zone.
                deadline: Option<String>,
                /// The required probability that the batch succeeds by the deadline; 0.9 by default.
                probability: Option<f64>,
                /// The most that its whole batch may cost, in the unit of the sites' prices.
                budget: Option<f64>,
                /// There is one job for each combination of the axes' values. The last axis changes fastest.
                sweep: Vec<Axis>,
            }

            impl From<JobSpec> for super::JobSpec {
                fn from(flat: JobSpec) -> Self {
                    let goal = Goal { deadline: flat.deadline, probability: flat.probability, budget: flat.budget };
                    Self { $($group: $Group { $($field: flat.$field,)* },)* goal, sweep: flat.sweep }
                }
            }
        }

        impl serde::Serialize for JobSpec {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $(let $Group { $($field,)* } = &self.$group;)*
                let (Goal { deadline, probability, budget }, sweep) = (&self.goal, &self.sweep);
                flat::write_set_fields!(serializer, $($($field)*)* deadline probability budget sweep)
            }
        }

        #[cfg(feature = "openapi")]
        impl utoipa::PartialSchema for JobSpec {
            fn schema() -> flat::Schema {
                fields::JobSpec::schema()
            }
        }

        #[cfg(feature = "openapi")]
        impl utoipa::ToSchema for JobSpec {
            fn schemas(schemas: &mut Vec<(String, flat::Schema)>) {
                fields::JobSpec::schemas(schemas);
            }
        }
    };
}

/// Writes those of the variables that differ from their default, each under its own name.
macro_rules! write_set_fields {
    ($serializer:ident, $($field:ident)*) => {{
        use serde::ser::SerializeStruct;
        let count = [$(is_default($field)),*].into_iter().filter(|is_default| !is_default).count();
        let mut fields = $serializer.serialize_struct("JobSpec", count)?;
        $(if !is_default($field) {
            fields.serialize_field(stringify!($field), $field)?;
        })*
        fields.end()
    }};
}

pub(super) use {job_spec, write_set_fields};

#[cfg(feature = "openapi")]
pub(super) type Schema = utoipa::openapi::RefOr<utoipa::openapi::Schema>;

#[cfg(test)]
mod tests {
    use crate::spec::JobSpec;

    #[test]
    fn the_json_is_flat_and_keeps_its_order() {
        let text = r#"{"name":"n","executable":"x","cwd":"c","cpus":2,"limits":{"stack":1},"file_systems":{"HOME":{}},"retries":1,"deadline":"1h","budget":2.0}"#;
        let spec: JobSpec = serde_json::from_str(text).unwrap();
        assert_eq!(
            (spec.requires.cpus, spec.recovery.retries, spec.goal.budget),
            (Some(2.into()), Some(1), Some(2.0))
        );
        assert_eq!(serde_json::to_string(&spec).unwrap(), text);
        let error = serde_json::from_str::<JobSpec>(r#"{"requires":{"cpus":2}}"#).unwrap_err();
        assert!(
            error.to_string().starts_with("unknown field `requires`, expected one of `name`,"),
            "{error}"
        );
    }
}
