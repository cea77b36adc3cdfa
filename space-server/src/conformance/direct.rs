//! Drives the state machine itself, on a virtual clock.

use super::{Answer, Ask, Handle, Subject};
use space_core::caller::Caller;
use space_core::error::Result;
use space_core::jobs::Timeouts;
use space_core::state_machine::{
    AnyReply, Call, Complete, Count, Counted, EventPage, GetInfo, Input, Matches, Read, ReadEvents, Release,
    Renew, Request, Round, SetHints, Settings, StateMachine, Take, Write, Written,
};
use space_core::tuples::{Keyed, Token, TupleId};
use space_model::template::Template;
use space_model::units::parse_duration;
use space_model::wire::{Event, Hints, SpaceInfo, Tuple};
use space_model::xml::read_tuples;
use space_store::memory::MemoryStore;
use space_store::{Database, Local, Now, Postgres, Store, Thresholds, Tx};
use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

const URL: &str = "http://server/v1/spaces/main";
pub const RETAIN: Duration = Duration::from_secs(30 * 86_400);

pub struct Direct {
    store: Box<dyn Store>,
    /// The folder and the thresholds of a store on sled.
    folder: Option<(tempfile::TempDir, Arc<Thresholds>)>,
    database_server: Option<Arc<test_support::postgres::Postgres>>,
    epoch: u64,
    machine: StateMachine,
    now: Now,
    tickets: usize,
    replies: HashMap<Handle, Result<AnyReply>>,
    watchers: Vec<(Arc<Template>, u64, VecDeque<Event>)>,
}

fn load(store: &dyn Store, now: Now) -> (u64, StateMachine) {
    let epoch = store.claim().unwrap();
    let settings = Settings {
        url: URL.into(),
        terms: Timeouts { retain: Some(RETAIN), ..Timeouts::default() },
        ..Settings::default()
    };
    (epoch, StateMachine::load(&Tx::new(store, now), &settings, [epoch as u8; 32]).unwrap())
}

impl Direct {
    fn new(store: Box<dyn Store>, folder: Option<(tempfile::TempDir, Arc<Thresholds>)>) -> Self {
        let (epoch, machine) = load(&*store, Now::default());
        Self {
            store,
            folder,
            database_server: None,
            epoch,
            machine,
            now: Now::default(),
            tickets: 0,
            replies: HashMap::new(),
            watchers: Vec::new(),
        }
    }

    pub fn in_memory() -> Self {
        Self::new(Box::new(MemoryStore::default()), None)
    }

    pub fn on_sled() -> Self {
        let (folder, thresholds) = (Local::temporary(), Arc::new(Thresholds::new(1, 1)));
        let store = Local::open(folder.path(), thresholds.clone()).unwrap().space(1);
        Self::new(Box::new(store), Some((folder, thresholds)))
    }

    pub fn on_postgres() -> Self {
        let server = test_support::postgres::Postgres::shared();
        let postgres = Postgres::open(&server.new_database()).unwrap();
        assert!(postgres.take(1, None).unwrap());
        let mut direct = Self::new(Database::Postgres(postgres).owned_space(1), None);
        direct.database_server = Some(server);
        direct
    }

    /// Drops the store first, which waits for a merge that is under way.
    pub fn assert_that_sled_was_used(mut self) {
        self.store = Box::new(MemoryStore::default());
        self.folder.unwrap().1.assert_reached();
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    fn round(&mut self, input: Option<Input>) {
        let Round { changes, replies, .. } =
            self.machine.round(Tx::new(&*self.store, self.now), input).unwrap();
        if !changes.is_empty() {
            self.folder.iter().for_each(|(_, thresholds)| thresholds.adapt());
            self.store.commit(self.epoch, changes).unwrap();
        }
        self.replies.extend(replies.into_iter().map(|(ticket, reply)| (ticket as Handle, reply)));
    }

    /// Moves the clock to the next thing that is due, if that is no later than `limit`.
    fn step(&mut self, limit: Duration) -> bool {
        let due = self.machine.next_round().filter(|due| *due <= limit);
        let later = due.unwrap_or(limit).saturating_sub(self.now.monotonic);
        self.now = Now { monotonic: self.now.monotonic + later, wall: self.now.wall + later };
        self.round(None);
        due.is_some()
    }

    pub fn send(&mut self, keyed: Option<Keyed>, wait: Duration, request: impl Request) -> Handle {
        self.tickets += 1;
        let call = Call::new(self.tickets as u64, Caller::admin(), keyed, wait, request);
        self.round(Some(Input::Call(Box::new(call))));
        self.tickets
    }

    pub fn is_answered(&self, request: Handle) -> bool {
        self.replies.contains_key(&request)
    }

    pub fn reply(&mut self, request: Handle) -> Result<AnyReply> {
        while !self.is_answered(request) {
            assert!(
                self.step(self.now.monotonic + Duration::from_secs(3600)),
                "the request is never answered"
            );
        }
        self.replies.remove(&request).unwrap()
    }

    pub fn request<R: Request>(&mut self, request: R) -> Result<R::Reply> {
        let request = self.send(None, Duration::ZERO, request);
        self.reply(request)?.into_typed()
    }

    fn send_ask(&mut self, ask: &Ask) -> Result<Handle> {
        let duration = |name| ask.get(name).map(|text| parse_duration(text).unwrap());
        let token = || Token::parse(ask.lease.as_deref().unwrap()).unwrap();
        let write = |completes| {
            let documents = if ask.body.is_empty() { Vec::new() } else { read_tuples(ask.body.as_bytes())? };
            let priority = ask.get("priority").map_or(0, |text| text.parse().unwrap());
            Ok::<_, crate::Error>(Write {
                priority,
                ttl: duration("ttl"),
                ..Write::prepare(documents, "admin", completes, |_| {})?
            })
        };
        let key = if ask.verb == "complete" { ask.lease.as_ref() } else { ask.key.as_ref() };
        let keyed =
            key.map(|key| Keyed::new("admin", key.as_bytes(), &[ask.verb.as_bytes(), ask.body.as_bytes()]));
        let (wait, template) =
            (duration("wait").unwrap_or_default(), || Template::read(ask.body.as_bytes()).map(Arc::new));
        let after = ask.get("after").map(|id| id.parse::<TupleId>().unwrap().0);
        let max = ask.get("max").map_or(1, |max| max.parse().unwrap());
        Ok(match ask.verb {
            "write" => self.send(keyed, wait, write(false)?),
            "read" => self.send(keyed, wait, Read { template: template()?, after, max }),
            "count" => self.send(keyed, wait, Count(template()?)),
            "take" => self.send(
                keyed,
                wait,
                Take { template: template()?, max, lease: duration("lease"), taker: None },
            ),
            "renew" => self.send(keyed, wait, Renew(token(), duration("for"))),
            "release" => self.send(keyed, wait, Release(token())),
            _ => self.send(keyed, wait, Complete(token(), write(true)?)),
        })
    }
}

impl Subject for Direct {
    fn crowd(&self) -> usize {
        10_000
    }

    fn start(&mut self, ask: Ask) -> Handle {
        self.send_ask(&ask).unwrap_or_else(|refusal| {
            self.tickets += 1;
            self.replies.insert(self.tickets, Err(refusal));
            self.tickets
        })
    }

    fn finish(&mut self, request: Handle) -> Answer {
        let (id, mut answer) = (|rank| TupleId(rank).to_string(), Answer::default());
        let reply: Box<dyn Any> = match self.reply(request) {
            Ok(reply) => reply,
            Err(refusal) => {
                return Answer { refused: Some(crate::http::render::problem(&refusal).status), ..answer };
            }
        };
        if let Some(Written(ranks)) = reply.downcast_ref() {
            answer.ids = ranks.iter().copied().map(id).collect();
        } else if let Some(Counted { count, explanation }) = reply.downcast_ref() {
            (answer.count, answer.explanation) = (*count, explanation.clone());
        } else if let Some(Matches { found, explanation }) = reply.downcast_ref() {
            let tuples = found.iter().map(|found| Tuple {
                id: id(found.rank),
                lease: found.lease.clone().map(|(token, _)| token),
                xml: found.body.xml(URL).unwrap(),
                ..Tuple::default()
            });
            (answer.tuples, answer.explanation) = (tuples.collect(), explanation.clone());
        }
        answer
    }

    fn hang_up(&mut self, request: Handle) {
        self.round(Some(Input::HangUp(request as u64)));
    }

    fn info(&mut self) -> SpaceInfo {
        self.request(GetInfo).unwrap()
    }

    fn set_hints(&mut self, hints: Hints) {
        self.request(SetHints(hints)).unwrap();
    }

    fn watch(&mut self, template: &str, after: Option<u64>) -> Handle {
        let template = Arc::new(Template::read(template.as_bytes()).unwrap());
        let latest = self.request(ReadEvents { template: template.clone(), after: None }).unwrap().after;
        self.watchers.push((template, after.unwrap_or(latest), VecDeque::new()));
        self.watchers.len() - 1
    }

    fn event(&mut self, watcher: Handle) -> Result<Event, u16> {
        while self.watchers[watcher].2.is_empty() {
            let (template, before) = (self.watchers[watcher].0.clone(), self.watchers[watcher].1);
            let request =
                self.send(None, Duration::from_secs(60), ReadEvents { template, after: Some(before) });
            let reply =
                self.reply(request).map_err(|refusal| crate::http::render::problem(&refusal).status)?;
            let EventPage { events, after } = reply.into_typed().unwrap();
            assert!(after > before, "no event comes");
            self.watchers[watcher].1 = after;
            self.watchers[watcher].2.extend(events.into_iter().map(|event| event.event(URL).unwrap()));
        }
        Ok(self.watchers[watcher].2.pop_front().unwrap())
    }

    fn pass(&mut self, time: Duration) {
        let limit = self.now.monotonic + time;
        while self.step(limit) {}
    }

    fn restart(&mut self) {
        if let Some((folder, thresholds)) = &self.folder {
            self.store = Box::new(MemoryStore::default());
            self.store = Box::new(Local::open(folder.path(), thresholds.clone()).unwrap().space(1));
        }
        self.now.monotonic = Duration::ZERO;
        (self.epoch, self.machine) = load(&*self.store, self.now);
    }
}
