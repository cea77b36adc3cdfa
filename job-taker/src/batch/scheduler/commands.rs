//! Supports a batch system whose commands are defined in the site file's `[commands]` table.

use super::text::{clock, megabytes};
use super::{End, Entry, LOG, Request, SCRIPT, Scheduler, State};
use crate::Error;
use crate::site::{Batch, Commands};
use regex::Regex;
use space_model::spec::{Bindings, Resources, shell_quote};
use std::time::Duration;

/// Used for a request without a time limit, since a command template cannot omit its time option.
const DEFAULT_TIME: Duration = Duration::from_secs(24 * 3600);

pub struct Defined {
    commands: Commands,
    queue: String,
    id: Regex,
}

impl Defined {
    pub fn new(commands: Commands, batch: Batch) -> Result<Self, Error> {
        let id = Regex::new(commands.id_pattern.as_deref().unwrap_or("[0-9]+"));
        Ok(Self {
            id: id.map_err(|error| Error::Site(format!("id_pattern in [commands]: {error}")))?,
            queue: batch.queue.unwrap_or_default(),
            commands,
        })
    }

    fn fill(&self, words: &[String], request: &Request) -> Vec<String> {
        let (Request { nodes, share, .. }, time) = (request, request.time.unwrap_or(DEFAULT_TIME));
        let seconds = time.as_secs_f64().ceil() as u64;
        let counts = [
            ("nodes", *nodes),
            ("cpus", share.cpus),
            ("total_cpus", nodes * share.cpus),
            ("memory_mb", megabytes(share.memory)),
            ("gpus", share.gpus),
            ("seconds", seconds),
            ("minutes", seconds.div_ceil(60)),
        ];
        let texts = [
            ("name", &*request.name),
            ("script", &format!("./{SCRIPT}")),
            ("log", LOG),
            ("time", &clock(time)),
            ("queue", &self.queue),
        ];
        let values = counts
            .map(|(name, count)| (name.into(), count.to_string()))
            .into_iter()
            .chain(texts.map(|(name, text)| (name.into(), text.into())));
        let values = Bindings::new(0, values.collect());
        words
            .iter()
            .flat_map(
                |word| if word == "{options}" { request.options.clone() } else { vec![values.fill(word)] },
            )
            .collect()
    }
}

impl Scheduler for Defined {
    fn submit(&self, request: &Request) -> Vec<String> {
        self.fill(&self.commands.submit, request)
    }

    fn read_id(&self, printed: &str) -> Option<String> {
        Some(self.id.captures(printed)?.iter().flatten().last()?.as_str().into())
    }

    fn list(&self, accounts: &str) -> Vec<String> {
        self.commands.list.iter().map(|word| word.replace("{users}", accounts)).collect()
    }

    fn read_list(&self, printed: &str) -> Option<Vec<Entry>> {
        let entry = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let [id, name, state, ..] = words[..] else { return None };
            let state = match [&self.commands.waiting, &self.commands.ended]
                .map(|states| states.iter().any(|known| known == state))
            {
                [true, _] => State::Waiting,
                [_, true] => State::Ended(End::Exited),
                _ => State::Running,
            };
            Some(Entry { id: id.into(), name: name.into(), state, reason: Some(words[2..].join(" ")) })
        };
        Some(printed.lines().filter_map(entry).collect())
    }

    fn cancel(&self) -> Vec<String> {
        self.commands.cancel.clone()
    }

    fn query_end(&self, _: &str, _: bool) -> Vec<Vec<String>> {
        Vec::new()
    }

    fn parse_end(&self, _: &str) -> Option<End> {
        None
    }

    fn survey(&self) -> Vec<Vec<String>> {
        Vec::new()
    }

    fn read_survey(&self, _: &str) -> Vec<Resources> {
        Vec::new()
    }

    fn variables(&self) -> (&str, &[&str]) {
        (&self.commands.id_variable, &[])
    }

    fn each_node(&self, command: &str, request: &Request) -> Option<String> {
        let words: Vec<_> = self
            .fill(&self.commands.each_node, request)
            .iter()
            .map(|word| shell_quote(word).into_owned())
            .collect();
        (!words.is_empty()).then(|| format!("exec {} {command}", words.join(" ")))
    }
}
