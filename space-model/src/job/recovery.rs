//! Applies a job's rules to its result, and its restart files to its next attempt.

use super::{Cause, Content, JobResult};
use crate::spec::{Action, Input, JobSpec, Rule};
use std::collections::BTreeMap;

impl JobSpec {
    /// Applies the first matching rule to a result. `in_output` tells whether a rule's patterns were found in the output.
    #[doc(hidden)]
    pub fn judge(&self, result: &mut JobResult, mut in_output: impl FnMut(&Rule) -> bool) {
        result.judge();
        if result.exception.is_some() || result.cause.is_some_and(|cause| !cause.is_own()) {
            return;
        }
        let by_limit = !matches!(result.cause, None | Some(Cause::Exit | Cause::Signal));
        let matches = |rule: &&Rule| {
            // A job that we killed at a limit has not done its work, so no rule may turn that into a success.
            !(by_limit && rule.action == Action::Succeed)
                && (rule.exit_codes.is_empty()
                    || result.status().is_some_and(|code| rule.exit_codes.contains(&code)))
                && (!rule.reads_output() || in_output(rule))
        };
        let Some(rule) = self.recovery.rules.iter().find(matches) else { return };
        result.exception = Some(rule.name.clone());
        if rule.action == Action::Succeed {
            (result.cause, result.reason) = (None, None);
        } else {
            let streams = [("stdout", &rule.stdout), ("stderr", &rule.stderr)].into_iter();
            let matched = streams
                .filter_map(|(stream, pattern)| Some(format!("its {stream} matches {}", pattern.as_ref()?)));
            result.fail(Cause::Exception, matched.collect::<Vec<_>>().join(" and "));
            result.reason = result.reason.take().map(|reason| format!("{}: {reason}", rule.name));
        }
    }

    /// Adds a checkpoint's files as inputs, to be staged in after the job's own.
    #[doc(hidden)]
    pub fn resume_from(&mut self, files: BTreeMap<String, Content>) {
        let inputs = files.into_iter().map(|(name, content)| Input::new(name, content.source().to_string()));
        self.files.inputs.extend(inputs);
        self.drop_replaced_inputs();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_judges() {
        let mut spec = JobSpec::program("x");
        spec.recovery.rules = vec![
            Rule { exit_codes: vec![1, 143], ..Rule::new("none", Action::Succeed) },
            Rule { stderr: Some("NaN".into()), ..Rule::new("diverged", Action::Fail) },
        ];
        let judged = |code, cause, found| {
            let mut result = JobResult { exit_code: Some(code), cause, ..JobResult::default() };
            spec.judge(&mut result, |_| found);
            // The server applies the rules again after the taker has.
            spec.judge(&mut result, |_| false);
            (result.cause, result.exception.unwrap_or_default())
        };
        assert_eq!(judged(1, None, true), (None, "none".into()));
        assert_eq!(judged(0, None, true), (Some(Cause::Exception), "diverged".into()));
        assert_eq!(judged(2, None, false), (Some(Cause::Exit), String::new()));
        assert_eq!(judged(143, Some(Cause::Time), false), (Some(Cause::Time), String::new()));
    }
}
