//! Implements `space tuple`, which writes, reads, takes, counts and watches tuples.

use super::Context;
use crate::failure::{ErrorContext, Exit, Result};
use crate::terminal::{PROCESS, note};
use clap::{Args, Subcommand};
use futures_util::TryStreamExt;
use serde_json::json;
use space_client::submission::{input_name, priority};
use space_client::{Query, WriteOptions};
use space_model::limits;
use space_model::template::Template;
use space_model::units::parse_duration;
use space_model::xml::read_tuples;
use space_model::{Invalid, invalid};
use std::time::Duration;

#[derive(Subcommand)]
pub enum Tuple {
    /// Write documents, all or nothing, and print their ids
    Write {
        /// XML, a file of it, or - for standard input; a Tuples envelope holds many
        #[arg(value_name = "XML|FILE", default_value = "-")]
        documents: Vec<String>,
        /// The tuples vanish after this long
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// From -1000 to 1000; higher matches first
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, value_parser = priority())]
        priority: i16,
    },
    /// Print the best matches and leave them; exit status 4 if there is none
    Read {
        #[command(flatten)]
        search: Search,
        /// Continue behind the tuple with this id
        #[arg(long, value_name = "TUPLE")]
        after: Option<String>,
    },
    /// Print the best matches and remove them; exit status 4 if there is none
    Take {
        #[command(flatten)]
        search: Search,
        /// Only hide them, for this long or until `complete` or `release`; --json gives the leases
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        lease: Option<Duration>,
    },
    /// Print the number of matches
    Count {
        #[command(flatten)]
        template: Example,
        /// Say which indexes served and how many tuples were looked at
        #[arg(long)]
        explain: bool,
    },
    /// Print matching changes as they happen
    Watch {
        #[command(flatten)]
        template: Example,
        /// Start after the event with this id
        #[arg(long, value_name = "EVENT")]
        after: Option<u64>,
    },
    /// Remove a leased tuple, and write documents in the same step
    Complete {
        /// The lease that `take --lease` gave
        lease: String,
        /// XML, a file of it, or - for standard input
        #[arg(value_name = "XML|FILE")]
        documents: Vec<String>,
    },
    /// Put a leased tuple back
    Release {
        /// The lease that `take --lease` gave
        lease: String,
    },
    /// Extend a lease
    Renew {
        /// The lease that `take --lease` gave
        lease: String,
    },
}

#[derive(Args)]
pub struct Example {
    /// XML, a file of it, or - for standard input [default: matches everything]
    template: Option<String>,
}

#[derive(Args)]
pub struct Search {
    #[command(flatten)]
    template: Example,
    /// Wait this long for a match, up to a day
    #[arg(long, value_name = "DURATION", value_parser = parse_wait)]
    wait: Option<Duration>,
    /// The most tuples to print, up to 1000
    #[arg(long, value_name = "N", default_value_t = 1)]
    max: usize,
}

fn parse_wait(text: &str) -> Result<Duration, Invalid> {
    let wait = parse_duration(text)?;
    if wait > limits::WAIT {
        invalid!(
            "the limit for one wait is a day; to wait longer, repeat the command while its exit status is 4"
        );
    }
    Ok(wait)
}

/// Reads an argument that is either XML or a file name. Returns the bytes, and a name for error messages.
fn xml(argument: &str, limit: usize, what: &str, fix: &str) -> Result<(Vec<u8>, String)> {
    if argument.trim_start().starts_with('<') || argument.is_empty() {
        return Ok((argument.into(), "the argument".into()));
    }
    Ok((PROCESS.read_up_to(argument.as_ref(), limit, what, fix)?, input_name(argument.as_ref()).into()))
}

fn documents(arguments: &[String]) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for argument in arguments {
        let (bytes, name) = xml(
            argument,
            limits::BODY_BYTES,
            "one write",
            "send the tuples in several, and large data as a file",
        )?;
        texts.extend(read_tuples(&bytes).within(name)?.iter().map(|document| document.text().to_owned()));
    }
    Ok(texts)
}

impl Example {
    fn query(&self) -> Result<Query> {
        let argument = self.template.as_deref().unwrap_or_default();
        let (bytes, name) = xml(argument, limits::TEMPLATE_BYTES, "a template", "match on less")?;
        Ok(Query::new(Template::read(&bytes).within(name)?.text()))
    }
}

impl Search {
    fn query(&self) -> Result<Query> {
        Ok(self.template.query()?.wait(self.wait.unwrap_or_default()).max(self.max))
    }
}

fn print_ids(ids: Vec<String>, context: &mut Context) -> Result {
    ids.iter().try_for_each(|id| {
        if context.json { context.out.json(&json!({ "id": id })) } else { context.out.line(id) }
    })
}

fn print_tuples(tuples: Vec<space_client::Tuple>, context: &mut Context) -> Result {
    if tuples.is_empty() {
        return Err(Exit::Timeout.because("no tuple matches"));
    }
    tuples.into_iter().try_for_each(|tuple| {
        let lease = tuple.lease.map(|(token, _)| token);
        if context.json {
            return context.out.json(&json!({ "id": tuple.id, "lease": lease, "xml": tuple.xml }));
        }
        lease.into_iter().for_each(|lease| note(format_args!("lease {lease}")));
        context.out.line(tuple.xml)
    })
}

impl Tuple {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        match self {
            Self::Write { documents: arguments, ttl, priority } => {
                let options =
                    ttl.into_iter().fold(WriteOptions::default().priority(priority), WriteOptions::ttl);
                print_ids(client.write_all(documents(&arguments)?, options).await?, context)
            }
            Self::Read { search, after } => print_tuples(
                client.read(&after.into_iter().fold(search.query()?, Query::after)).await?,
                context,
            ),
            Self::Take { search, lease } => print_tuples(
                client.take(&lease.into_iter().fold(search.query()?, Query::lease)).await?,
                context,
            ),
            Self::Count { template, explain } => {
                let (count, cost) = client.explain(&template.query()?).await?;
                if explain && !context.json {
                    note(format_args!(
                        "indexes: {}; examined: {}",
                        if cost.indexes.is_empty() { "none".into() } else { cost.indexes.join(", ") },
                        cost.examined
                    ));
                }
                if context.json {
                    context
                        .out
                        .json(&json!({ "count": count, "indexes": cost.indexes, "examined": cost.examined }))
                } else {
                    context.out.line(count)
                }
            }
            Self::Watch { template, after } => {
                let mut events = client.watch(&template.query()?, after).await?;
                note("watching");
                while let Some(event) = events.try_next().await? {
                    if context.json {
                        context.out.json(&event)
                    } else {
                        context.out.line(format_args!("{} {} {}", event.id, event.kind, event.xml))
                    }?;
                    context.out.flush()?;
                }
                Ok(())
            }
            Self::Complete { lease, documents: arguments } => {
                print_ids(client.complete(&lease, documents(&arguments)?).await?, context)
            }
            Self::Release { lease } => Ok(client.release(&lease).await?),
            Self::Renew { lease } => Ok(client.renew(&lease).await?),
        }
    }
}
