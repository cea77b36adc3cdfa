//! Runs the site's remedies, one at a time, when their conditions hold or the server asks for one by name.

use super::{Shared, sensors};
use crate::os::tool;
use crate::site::{Remedy, Then};
use space_model::expression::Expression;
use space_model::limits;
use space_model::spec::describe_readings;
use space_model::text::counted;
use space_model::wire::RemedyRun;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

const HOUR: Duration = Duration::from_secs(3600);

struct Rule<'a> {
    shared: &'a Shared,
    name: String,
    remedy: &'a Remedy,
    when: Option<Expression>,
}

/// What a remedy has done lately.
#[derive(Default)]
struct Past {
    runs: Vec<Instant>,
    /// It has said that it can do no more, since its condition began to hold.
    has_given_up: bool,
}

impl Rule<'_> {
    fn sensors(&self) -> impl Iterator<Item = &str> {
        self.when.iter().flat_map(Expression::names)
    }

    fn reading(&self, name: &str) -> Option<f64> {
        *self.shared.condition.borrow().readings.get(name)?
    }

    /// None if a reading is unknown.
    fn holds(&self) -> Option<bool> {
        Some(self.when.as_ref()?.value(|name| self.reading(name))? != 0.0)
    }

    fn describe(&self) -> Option<String> {
        let reported = self.sensors().filter(|name| self.shared.site.reports(name));
        let (when, readings) =
            (self.remedy.when.clone()?, describe_readings(reported.map(|name| (name, self.reading(name)))));
        Some(if readings.is_empty() { when } else { format!("{when} ({readings})") })
    }

    /// It is not repeated before all its sensors have been read again in their own time.
    fn pause(&self) -> Duration {
        let every = |name| self.shared.site.sensors.get(name).map_or(sensors::PERIOD, |sensor| sensor.every);
        self.sensors().map(every).max().unwrap_or(sensors::PERIOD)
    }

    /// Waits until its sensors have been read for this round.
    async fn await_readings(&self, round: u64) {
        let exists = |name: &&str| self.shared.condition.borrow().readings.contains_key(*name);
        let names: Vec<_> = self.sensors().filter(exists).collect();
        let mut read_for = self.shared.read_for.subscribe();
        read_for.wait_for(|read_for| names.iter().all(|name| read_for.get(*name) >= Some(&round))).await.ok();
    }

    fn report(&self, condition: Option<String>, error: Option<String>, mut action: String) {
        match self.remedy.then {
            Then::SetAside if self.holds() != Some(false) => {
                action += "; the taker is set aside while the condition holds"
            }
            Then::Drain => action += "; the taker drains",
            _ => {}
        }
        tracing::warn!(remedy = self.name, condition, error, "{action}");
        self.shared.condition.send_modify(|state| {
            let number = state.runs.last().map_or(1, |run| run.number + 1);
            state.runs.drain(..state.runs.len().saturating_sub(limits::REMEDIES - 1));
            state.runs.push(RemedyRun { number, name: self.name.clone(), condition, error, action });
            state.must_drain |= self.remedy.then == Then::Drain;
        });
    }

    async fn apply(&self, past: &mut Past, is_requested: bool) {
        let (remedy, condition) = (self.remedy, self.describe().filter(|_| !is_requested));
        past.runs.retain(|run| run.elapsed() < HOUR);
        if remedy.run.is_empty() || past.runs.len() >= remedy.repeats.get() as usize {
            if !std::mem::replace(&mut past.has_given_up, true) || is_requested {
                let times = counted(past.runs.len() as u64, "time");
                let action = if remedy.run.is_empty() {
                    "it has no command".into()
                } else {
                    format!("it was not run, having run {times} within an hour")
                };
                self.report(condition, None, action);
            }
            return;
        } else if !is_requested && past.runs.last().is_some_and(|run| run.elapsed() < self.pause()) {
            return;
        }
        let ran = tool::run_unattended(self.shared.command(&remedy.run), remedy.time).await;
        (past.has_given_up, _) = (remedy.then == Then::Drain, past.runs.push(Instant::now()));
        self.shared.round.send_modify(|round| *round += 1);
        let round = *self.shared.round.borrow();
        self.await_readings(round).await;
        let action = match (&ran, self.holds().filter(|_| !is_requested)) {
            (Err(_), _) => "its command failed",
            (_, Some(true)) => "it ran, and the condition still holds",
            (_, Some(false)) => "it ran, and the condition is gone",
            (_, None) => "it ran",
        };
        self.report(condition, ran.err().map(|error| error.to_string()), action.into());
    }
}

/// Closes the taker while a condition says so, also while a remedy runs. An unknown reading changes nothing.
async fn keep_closing(shared: &Shared, rules: &[Rule<'_>], begin: watch::Sender<bool>) {
    let (mut changes, mut closing) = (shared.read_for.subscribe(), vec![false; rules.len()]);
    for rule in rules.iter().filter(|rule| rule.remedy.then != Then::Continue) {
        rule.await_readings(0).await;
    }
    loop {
        for (rule, closes) in
            rules.iter().zip(&mut closing).filter(|(rule, _)| rule.remedy.then != Then::Continue)
        {
            *closes = rule.holds().unwrap_or(*closes);
        }
        let first = rules.iter().zip(&closing).find(|(_, closes)| **closes);
        let closed = first.and_then(|(rule, _)| {
            Some(format!("its remedy {} has found {}", rule.name, rule.remedy.when.as_ref()?))
        });
        shared
            .condition
            .send_if_modified(|state| std::mem::replace(&mut state.closed, closed.clone()) != closed);
        begin.send_replace(true);
        changes.changed().await.ok();
    }
}

async fn keep_running(shared: &Shared, rules: &[Rule<'_>], mut requested: mpsc::Receiver<String>) {
    let (mut changes, mut pasts) =
        (shared.read_for.subscribe(), Vec::from_iter(rules.iter().map(|_| Past::default())));
    loop {
        for (rule, past) in rules.iter().zip(&mut pasts) {
            match rule.holds() {
                Some(true) if shared.condition.borrow().must_drain => {}
                Some(true) => rule.apply(past, false).await,
                Some(false) => past.has_given_up = false,
                None => {}
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(name) = requested.recv() => {
                if let Some((rule, past)) = rules.iter().zip(&mut pasts).find(|(rule, _)| rule.name == name) {
                    rule.apply(past, true).await;
                }
            }
        }
    }
}

pub async fn apply(shared: Arc<Shared>, begin: watch::Sender<bool>, requested: mpsc::Receiver<String>) {
    let rules = shared.site.named_remedies().map(|(name, remedy)| {
        let when = remedy.when.as_deref().and_then(|text| Expression::parse(text).ok());
        Rule { shared: &shared, name, remedy, when }
    });
    let rules: Vec<_> = rules.collect();
    tokio::join!(keep_closing(&shared, &rules, begin), keep_running(&shared, &rules, requested));
}
