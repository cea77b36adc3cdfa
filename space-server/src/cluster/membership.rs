//! Sends this server's heartbeat, and loads or unloads spaces to match the ownership table.

use super::assignment::{Moves, moves};
use super::{Cluster, ClusterView};
use crate::installation::AdminToken;
use crate::registry::{Registry, version_key};
use space_core::error::{Error, Kind, Result};
use space_store::{HeartbeatConnection, Member, Membership, Postgres, decode};
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const HEARTBEATS_PER_TERM: u32 = 10;
/// The longest time between heartbeats, whatever the term. Changes to tokens and spaces wait for the next heartbeat.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How long a damaged space waits until it is loaded again.
const RELOAD_DELAY: Duration = Duration::from_secs(30);

type Pin = Box<dyn Fn() -> Option<String> + Send>;

enum MembershipCommand {
    /// Run a round now, because a space has been loaded or unloaded, or a member was removed.
    Look,
    Leave,
    End,
}

pub struct MembershipTask {
    pub cluster: Arc<Cluster>,
    commands: mpsc::Sender<MembershipCommand>,
    thread: JoinHandle<()>,
}

struct HeartbeatLoop {
    cluster: Arc<Cluster>,
    registry: Arc<Registry>,
    admin: Arc<AdminToken>,
    database: Postgres,
    heartbeat: HeartbeatConnection,
    me: Member,
    pin: Pin,
    /// Each other server's latest heartbeat number, and when this server first saw it.
    seen: HashMap<String, (i64, Instant)>,
    /// The threads that are loading or unloading a space, which can take longer than a term.
    changing: HashMap<u32, JoinHandle<()>>,
    commands: mpsc::Sender<MembershipCommand>,
}

impl MembershipTask {
    /// Joins the cluster, blocking for the first heartbeat. `pin` returns the pin of this server's current TLS key.
    pub fn start(
        registry: Arc<Registry>,
        admin: Arc<AdminToken>,
        database: Postgres,
        (url, term): (String, Duration),
        pin: Pin,
    ) -> Result<Self> {
        database.set_statement_timeout((5 * term).max(Duration::from_secs(10)));
        let view =
            watch::Sender::new(ClusterView { membership: Membership::default(), good_until: Instant::now() });
        let (cluster, (commands, inbox)) =
            (Arc::new(Cluster { id: database.id.clone(), term, view }), mpsc::channel());
        let mut rounds = HeartbeatLoop {
            cluster: cluster.clone(),
            me: Member { id: database.id.to_string(), url, term, ..Member::default() },
            heartbeat: HeartbeatConnection::new(database.clone()),
            registry,
            admin,
            database,
            pin,
            seen: HashMap::new(),
            changing: HashMap::new(),
            commands: commands.clone(),
        };
        rounds.round()?;
        let thread = std::thread::Builder::new().name("keeper".into()).spawn(move || rounds.keep(&inbox));
        let thread =
            thread.map_err(|error| Kind::Busy.because(format!("a thread cannot be started: {error}")))?;
        Ok(Self { cluster, commands, thread })
    }

    /// Hands all spaces to the other servers.
    pub fn leave(&self) {
        self.commands.send(MembershipCommand::Leave).ok();
    }

    /// Blocks until the spaces have stopped and this server is removed from the members.
    pub fn end(self) {
        self.commands.send(MembershipCommand::End).ok();
        self.thread.join().ok();
    }
}

impl HeartbeatLoop {
    fn keep(mut self, inbox: &mpsc::Receiver<MembershipCommand>) {
        let (pause, mut last_error) = (LONGEST_PAUSE.min(self.me.term / HEARTBEATS_PER_TERM), None);
        // This task and its threads hold senders too, so the channel never closes. The reference count shows the server's end.
        while Arc::strong_count(&self.cluster) > 1 {
            let is_behind = self.me.knows != self.registry.system.version() && last_error.is_none();
            match inbox.recv_timeout(if is_behind { Duration::ZERO } else { pause }) {
                Ok(MembershipCommand::End) => return self.end(),
                Ok(MembershipCommand::Leave) => self.me.leaving = true,
                Ok(MembershipCommand::Look) | Err(_) => {}
            }
            let error = self
                .round()
                .inspect_err(|error| self.handle_heartbeat_error(error))
                .err()
                .map(|error| error.detail);
            match &error {
                Some(text) if error != last_error => tracing::warn!("{text}; trying again"),
                None if last_error.is_some() => tracing::info!("the database answers again"),
                _ => {}
            }
            last_error = error;
        }
    }

    fn end(mut self) {
        self.changing.drain().for_each(|(_, thread)| drop(thread.join()));
        self.registry.stop_all();
        self.heartbeat.remove_member(&self.me, &self.me).ok();
    }

    fn handle_heartbeat_error(&mut self, error: &Error) {
        if error.kind == Kind::Damaged {
            self.registry.signals.report(error);
        }
        // The outage may have blocked the other servers' heartbeats too, so their timeouts start again.
        self.seen.clear();
        if self.cluster.check_heartbeat().is_err() {
            self.database.close_connections();
            self.cluster.view.send_modify(|view| view.membership = Membership::default());
            self.follow(&Membership::default());
        }
    }

    fn round(&mut self) -> Result<()> {
        // Forget finished threads before reading the membership, since one that was read earlier may not show their change.
        self.changing.retain(|_, thread| !thread.is_finished());
        let (began, system) = (Instant::now(), self.registry.system.clone());
        (self.me.beat, self.me.knows, self.me.pin) = (self.me.beat + 1, system.version(), (self.pin)());
        self.me.token_hash = Some(self.admin.hash());
        let (membership, version) = self.heartbeat.beat(&self.me, &version_key())?;
        if membership.token_hash != self.me.token_hash {
            self.admin.refresh()?;
        }
        if version.map(|bytes| decode(&bytes)).transpose()? != Some(system.version()) {
            system.refresh()?;
            self.registry.all().iter().for_each(|space| space.engine.wake());
        }
        self.remove_dead_members(&membership, began)?;
        self.follow(&membership);
        self.cluster.view.send_replace(ClusterView { membership, good_until: began + self.me.term });
        Ok(())
    }

    /// Removes the servers that have sent no heartbeat for their term. `membership` must have been read after `began`.
    fn remove_dead_members(&mut self, membership: &Membership, began: Instant) -> Result<()> {
        self.seen.retain(|id, (beat, _)| membership.member(id).is_some_and(|member| member.beat == *beat));
        for other in membership.members.iter().filter(|member| member.id != self.me.id) {
            let (_, since) = *self.seen.entry(other.id.clone()).or_insert((other.beat, Instant::now()));
            let is_predecessor = self.me.beat == 1 && other.url == self.me.url;
            if is_predecessor || began > since + other.term {
                self.heartbeat.remove_member(&self.me, other)?;
                tracing::warn!(server = other.url, "a server has fallen silent, and its spaces move");
                self.commands.send(MembershipCommand::Look).ok();
            }
        }
        Ok(())
    }

    /// Starts loading and unloading spaces so that this server matches the ownership table.
    fn follow(&mut self, membership: &Membership) {
        let spaces = self.registry.system.spaces();
        // A deleted space has an owner until it is erased.
        let known = spaces.records.iter().map(|(number, record)| (*number, record.name.is_some()));
        let known: Vec<_> =
            known.filter(|(number, is_named)| *is_named || membership.owners.contains_key(number)).collect();
        drop(spaces);
        let Moves { take, give } = moves(&self.me.id, membership, known.iter().map(|(number, _)| *number));
        let unknown = self.registry.all().into_iter().map(|space| (space.number, false));
        let unknown: Vec<_> =
            unknown.filter(|(number, _)| known.iter().all(|(other, _)| other != number)).collect();
        for (number, is_named) in known.into_iter().chain(unknown) {
            let is_mine = membership.owner(number).is_some_and(|owner| owner.id == self.me.id);
            let running = self.registry.running(number);
            let (runs, alarm) = (running.is_some(), running.and_then(|space| space.engine.alarm()));
            let rests = is_mine
                && is_named
                && self.registry.damage(number).is_some_and(|(_, since)| since.elapsed() < RELOAD_DELAY);
            if is_mine && (self.me.leaving || give == Some(number)) {
                self.change(number, "handed on", move |registry, database| {
                    registry.unload(number);
                    database.give_up(number).map(|()| true)
                });
            } else if runs && !(is_mine && is_named) {
                self.change(number, "let go", move |registry, _| {
                    registry.unload(number);
                    Ok(true)
                });
            } else if let Some(error) = alarm {
                self.change(number, "kept", move |registry, _| {
                    registry.stop(number, error.clone());
                    Err(error)
                });
            } else if !runs && !rests && (is_mine || take.contains(&number)) {
                let seen = membership.owners.get(&number).cloned().flatten();
                self.change(number, "taken over", move |registry, database| {
                    Ok(database.take(number, seen.as_deref())?
                        && registry.load_or_erase(number).map(|()| true)?)
                });
            }
        }
    }

    /// Runs `work` on a new thread, unless one is already busy with this space. `work` returns whether it made the change.
    fn change(
        &mut self,
        number: u32,
        what: &'static str,
        work: impl FnOnce(&Registry, &Postgres) -> Result<bool> + Send + 'static,
    ) {
        if self.changing.contains_key(&number) {
            return;
        }
        let (registry, database, commands) =
            (self.registry.clone(), self.database.clone(), self.commands.clone());
        let thread = std::thread::Builder::new().name("moving".into()).spawn(move || {
            let (began, space) = (Instant::now(), registry.name(number));
            match work(&registry, &database) {
                Ok(false) => {}
                Ok(true) => {
                    space.inspect(|space| {
                        tracing::info!(space, seconds = began.elapsed().as_secs_f32(), "a space is {what}")
                    });
                    commands.send(MembershipCommand::Look).ok();
                }
                Err(error) => {
                    tracing::warn!(space, "a space cannot be {what}: {error}");
                    registry.note_damage(number, Some(error).filter(Error::is_damage));
                }
            }
        });
        self.changing.extend(thread.ok().map(|thread| (number, thread)));
    }
}
