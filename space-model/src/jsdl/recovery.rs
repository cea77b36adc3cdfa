//! Reads and writes the JSDL extensions for retries, replicas, checkpoints and rules.

use super::{Reader, flag, number, standard_name, text};
use crate::spec::{JobSpec, Rule, parse_exit_codes};
use crate::units::parse_duration;
use crate::xml::Element;
use crate::{Invalid, NAMESPACE, invalid};

pub const NAMES: &str = "Retries, RetryOn, RetryDelay, RetryBackoff, RetryGrowth, SiteRetries, LostRetries, AtMostOnce, Replicas, DuplicateStragglers, Checkpoint, CheckpointEvery, Undo and Rule";

/// Applies the element to `spec`. Returns false if it is not one of these extensions.
pub fn read(element: &Element, spec: &mut JobSpec, warnings: &mut Vec<String>) -> Result<bool, Invalid> {
    let within = |error: Invalid| error.within(format_args!("<{}>", element.local()));
    let count = || number(element).map(|count| Some(count as u32));
    let seconds = || parse_duration(element.text()).map(|time| Some(time.as_secs_f64())).map_err(within);
    match element.local() {
        "Retries" => spec.recovery.retries = count()?,
        "RetryOn" => spec.recovery.retry_on.extend(parse_exit_codes(element.text()).map_err(within)?),
        "RetryDelay" => spec.recovery.retry_delay_seconds = seconds()?,
        "RetryBackoff" => spec.recovery.retry_backoff = Some(number(element)?),
        "RetryGrowth" => spec.recovery.retry_growth = Some(number(element)?),
        "SiteRetries" => spec.recovery.site_retries = count()?,
        "LostRetries" => spec.recovery.lost_retries = count()?,
        "AtMostOnce" => spec.recovery.at_most_once = flag(element)?,
        "Replicas" => spec.recovery.replicas = count()?,
        "DuplicateStragglers" => spec.recovery.duplicate_stragglers = flag(element)?,
        "Checkpoint" => spec.recovery.checkpoint.extend(text(element)),
        "CheckpointEvery" => spec.recovery.checkpoint_seconds = seconds()?,
        "Undo" => spec.recovery.undo = text(element),
        "Rule" => spec.recovery.rules.push(rule(element, warnings).map_err(within)?),
        _ => return Ok(false),
    }
    Ok(true)
}

fn rule(element: &Element, warnings: &mut Vec<String>) -> Result<Rule, Invalid> {
    let known = ["name", "action", "exit", "stdout", "stderr"];
    let all_known = element.attributes.iter().all(|attribute| known.contains(&&*attribute.name.local));
    let (Some(name), Some(action), true) =
        (element.attribute("name"), element.attribute("action"), all_known)
    else {
        invalid!("it needs the attributes name and action, and takes only exit, stdout and stderr besides");
    };
    let mut rule = Rule::new(name.trim(), action.parse()?);
    rule.exit_codes = element.attribute("exit").map(parse_exit_codes).transpose()?.unwrap_or_default();
    [rule.stdout, rule.stderr] =
        ["stdout", "stderr"].map(|stream| element.attribute(stream).map(String::from));
    rule.alternative = match &element.children[..] {
        [] => None,
        [definition]
            if standard_name(definition) == "JobDefinition" && definition.child("Sweep").is_none() =>
        {
            Some(Box::new(Reader::parts(definition, warnings)?))
        }
        _ => invalid!("it holds at most one JobDefinition, without a Sweep, which is its alternative"),
    };
    Ok(rule)
}

fn codes(codes: &[i32]) -> Option<String> {
    (!codes.is_empty()).then(|| codes.iter().map(i32::to_string).collect::<Vec<_>>().join(","))
}

pub fn write(spec: &JobSpec) -> impl Iterator<Item = Element> {
    let count = |count: Option<u32>| count.map(|count| count.to_string());
    let seconds = |seconds: Option<f64>| seconds.map(|seconds| format!("{seconds}s"));
    let fields = [
        ("Retries", count(spec.recovery.retries)),
        ("RetryOn", codes(&spec.recovery.retry_on)),
        ("Undo", spec.recovery.undo.clone()),
        ("RetryDelay", seconds(spec.recovery.retry_delay_seconds)),
        ("RetryBackoff", spec.recovery.retry_backoff.map(|factor| factor.to_string())),
        ("RetryGrowth", spec.recovery.retry_growth.map(|factor| factor.to_string())),
        ("SiteRetries", count(spec.recovery.site_retries)),
        ("LostRetries", count(spec.recovery.lost_retries)),
        ("AtMostOnce", spec.recovery.at_most_once.then(|| "true".into())),
        ("Replicas", count(spec.recovery.replicas)),
        ("DuplicateStragglers", spec.recovery.duplicate_stragglers.then(|| "true".into())),
        ("CheckpointEvery", seconds(spec.recovery.checkpoint_seconds)),
    ];
    let patterns = spec.recovery.checkpoint.iter().map(|pattern| ("Checkpoint", Some(pattern.clone())));

    let fields = fields.into_iter().chain(patterns);
    fields.filter_map(|(local, text)| Some(Element::new(NAMESPACE, local).with_text(text?)))
}

/// Writes a rule without its alternative.
pub fn write_rule(rule: &Rule) -> Element {
    let attributes = [
        ("name", Some(rule.name.clone())),
        ("exit", codes(&rule.exit_codes)),
        ("stdout", rule.stdout.clone()),
        ("stderr", rule.stderr.clone()),
        ("action", Some(rule.action.as_str().into())),
    ];
    let given = attributes.into_iter().filter_map(|(name, value)| Some((name, value?)));
    given.fold(Element::new(NAMESPACE, "Rule"), |element, (name, value)| element.with_attribute(name, value))
}
