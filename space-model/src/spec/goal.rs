//! A batch's deadline and budget.

use super::JobSpec;
use crate::{Invalid, invalid, text::excerpt, units};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The largest budget or price.
pub const MAX_MONEY: f64 = 1e12;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Goal {
    /// A duration from now, such as `2h`, or a time with its zone, such as `2027-01-31T18:00:00Z`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<String>,
    /// The required probability that all jobs succeed by the deadline; 0.9 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probability: Option<f64>,
    /// The most that the batch may cost, in the unit of the sites' prices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<f64>,
}

impl Goal {
    #[doc(hidden)]
    pub fn deadline_from(&self, now: Timestamp) -> Result<Option<Timestamp>, Invalid> {
        let Some(text) = &self.deadline else { return Ok(None) };
        let from_now = || now.checked_add(units::parse_duration(text).ok()?).ok();
        match text.trim().parse().ok().or_else(from_now) {
            Some(deadline) => Ok(Some(deadline)),
            None => invalid!(
                "\"{}\" is not a deadline; give a duration such as 2h, or a time such as 2027-01-31T18:00:00Z",
                excerpt(text)
            ),
        }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Invalid> {
        self.deadline_from(Timestamp::UNIX_EPOCH)?;
        if self.probability.is_some_and(|probability| !(probability > 0.0 && probability < 1.0)) {
            invalid!("a probability lies above 0 and below 1, as in 0.95");
        } else if self.budget.is_some_and(|budget| !(0.0..=MAX_MONEY).contains(&budget)) {
            invalid!("a budget lies between 0 and {MAX_MONEY}");
        }
        Ok(())
    }

    /// Merges the goals of two jobs of one batch. It is an error if both are set and they differ.
    #[doc(hidden)]
    pub fn agree(one: Option<Self>, other: Option<&Self>) -> Result<Option<Self>, Invalid> {
        if one.as_ref().zip(other).is_some_and(|(one, other)| one != other) {
            invalid!(
                "a batch has one deadline and one budget, but these jobs state several; submit them apart"
            );
        }
        Ok(one.or_else(|| other.cloned()))
    }
}

impl JobSpec {
    /// The deadline and budget that the job sets for its whole batch.
    #[doc(hidden)]
    pub fn goal(&self) -> Option<Goal> {
        (self.goal != Goal::default()).then(|| self.goal.clone())
    }

    pub(super) fn check_goal(&self) -> Result<(), Invalid> {
        if self.goal.probability.is_some() && self.goal.deadline.is_none() {
            invalid!("a probability is that of meeting a deadline; give one too");
        }
        self.goal().map_or(Ok(()), |goal| goal.check())
    }

    /// The key that groups jobs with similar run times: the application, or else the program's file name.
    #[doc(hidden)]
    pub fn task_type(&self) -> &str {
        let code = self.command.arguments.get(1).filter(|_| self.command.quote);
        let command = code.and_then(|code| code.split_whitespace().find(|word| !word.contains('=')));
        let program = command.or(self.command.executable.as_deref()).or(self
            .command
            .executables
            .values()
            .next()
            .map(|path| &**path));
        let name = self.command.application.as_deref().or(program.and_then(|path| path.rsplit('/').next()));
        name.map_or("", |name| &name[..name.floor_char_boundary(crate::limits::NAME_BYTES)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_a_duration_or_a_time_with_its_zone() {
        let at = |text: &str| {
            let goal = Goal { deadline: Some(text.into()), ..Goal::default() };
            goal.deadline_from(Timestamp::UNIX_EPOCH).ok().flatten().map(Timestamp::as_second)
        };
        assert_eq!(
            ["1h", "1970-01-01T03:00:00+02:00", "1970-01-01 03:00", "60"].map(at),
            [Some(3600), Some(3600), None, None]
        );
    }

    #[test]
    fn the_task_type_is_the_programs_name() {
        let specs = [
            JobSpec::program("/opt/vina").arg("x"),
            JobSpec::shell("A=1 ./vina {}"),
            JobSpec::application("vina"),
        ];
        assert!(specs.iter().all(|spec| spec.task_type() == "vina"));
    }
}
