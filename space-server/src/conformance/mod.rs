//! Tests the space's behaviour with one suite, which runs against the state machine in memory, on sled and on PostgreSQL, against
//! a server over HTTP, and against a server that forwards to another.

mod direct;
mod jobs;
mod model;
mod over_http;
mod promises;

use space_model::wire::{Event, Explanation, Hints, SpaceInfo, Tuple};
use std::time::Duration;

/// A request in the words of the REST interface.
#[derive(Clone, Default)]
pub struct Ask {
    verb: &'static str,
    lease: Option<String>,
    parameters: Vec<(&'static str, String)>,
    key: Option<String>,
    body: String,
}

pub fn ask(verb: &'static str, body: &str) -> Ask {
    Ask { verb, body: body.into(), ..Ask::default() }
}

pub fn on_lease(verb: &'static str, tuple: &Tuple, body: &str) -> Ask {
    Ask { lease: Some(tuple.lease.clone().expect("a lease")), ..ask(verb, body) }
}

impl Ask {
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.parameters.push((name, value.to_string()));
        self
    }

    pub fn keyed(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(given, _)| *given == name).map(|(_, value)| value.as_str())
    }
}

#[derive(Debug, Default)]
pub struct Answer {
    /// The status of a refusal.
    pub refused: Option<u16>,
    pub tuples: Vec<Tuple>,
    pub ids: Vec<String>,
    pub count: u64,
    pub explanation: Explanation,
}

impl Answer {
    pub fn texts(&self) -> Vec<&str> {
        self.tuples.iter().map(|tuple| tuple.xml.as_str()).collect()
    }
}

/// Names a request under way, or a watcher.
pub type Handle = usize;

pub trait Subject {
    /// How many waiting requests this subject can hold cheaply.
    fn crowd(&self) -> usize;
    fn start(&mut self, ask: Ask) -> Handle;
    fn finish(&mut self, request: Handle) -> Answer;
    fn hang_up(&mut self, request: Handle);
    fn info(&mut self) -> SpaceInfo;
    fn set_hints(&mut self, hints: Hints);
    fn watch(&mut self, template: &str, after: Option<u64>) -> Handle;
    /// The watcher's next event, or the status that ended it.
    fn event(&mut self, watcher: Handle) -> Result<Event, u16>;
    /// Lets at least this much time pass.
    fn pass(&mut self, time: Duration);
    /// Restarts the space, which loses all that is not stored.
    fn restart(&mut self);
}

impl dyn Subject + '_ {
    pub fn call(&mut self, ask: Ask) -> Answer {
        let request = self.start(ask);
        self.finish(request)
    }

    /// Makes a request that must not be refused.
    pub fn ok(&mut self, ask: Ask) -> Answer {
        let (verb, body) = (ask.verb, ask.body.clone());
        let answer = self.call(ask);
        assert_eq!(answer.refused, None, "{verb} {body}");
        answer
    }

    pub fn write(&mut self, document: &str) -> String {
        self.ok(ask("write", document)).ids.remove(0)
    }

    pub fn write_all(&mut self, documents: impl IntoIterator<Item = String>) -> Vec<String> {
        self.ok(ask("write", &envelope(documents))).ids
    }

    pub fn count(&mut self, template: &str) -> u64 {
        self.ok(ask("count", template)).count
    }

    pub fn read_all(&mut self, template: &str) -> Vec<String> {
        self.ok(ask("read", template).with("max", 1000)).tuples.into_iter().map(|tuple| tuple.xml).collect()
    }

    pub fn lease(&mut self, template: &str, term: &str) -> Tuple {
        self.ok(ask("take", template).with("lease", term)).tuples.remove(0)
    }

    pub fn until(&mut self, holds: impl Fn(&SpaceInfo) -> bool) {
        for _ in 0..30_000 {
            if holds(&self.info()) {
                return;
            }
            self.pass(Duration::from_millis(1));
        }
        panic!("the space stays at {:?}", self.info());
    }

    /// Starts a request and returns once it waits.
    pub fn park(&mut self, ask: Ask) -> Handle {
        let before = self.info().waiters;
        let request = self.start(ask.with("wait", "5m"));
        self.until(|info| info.waiters > before);
        request
    }

    /// Sets indexes and returns once they are built.
    pub fn index(&mut self, paths: &[&str]) {
        self.set_hints(Hints {
            partitions: Vec::new(),
            indexes: paths.iter().map(|path| (*path).into()).collect(),
        });
        self.until(|info| info.indexes.iter().all(|index| index.ready));
    }
}

pub fn envelope(documents: impl IntoIterator<Item = String>) -> String {
    format!("<e:Tuples xmlns:e='urn:jobspace:1'>{}</e:Tuples>", documents.into_iter().collect::<String>())
}

/// Makes each of the named functions a test against each subject.
macro_rules! against_all {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::conformance::{direct::Direct, over_http::OverHttp};

            #[test]
            fn core() {
                super::$test(&mut Direct::in_memory());
            }

            #[test]
            fn store() {
                let mut subject = Direct::on_sled();
                super::$test(&mut subject);
                subject.assert_that_sled_was_used();
            }

            #[test]
            #[ignore = "needs PostgreSQL"]
            fn postgres() {
                super::$test(&mut Direct::on_postgres());
            }

            #[test]
            #[ignore = "needs PostgreSQL"]
            fn forwarded() {
                super::$test(&mut OverHttp::forwarded());
            }

            #[test]
            fn http() {
                let mut subject = OverHttp::new();
                super::$test(&mut subject);
                subject.thresholds.assert_reached();
            }
        }
    )*};
}
use against_all;
