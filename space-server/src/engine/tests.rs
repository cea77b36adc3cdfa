//! Tests a round that is applied while the one before it is being written.

use super::fair_queue::{FairQueue, Lane};
use super::instance::{Instance, MAX_ROUND_INTAKE, Message};
use bytes::Bytes;
use space_core::caller::Caller;
use space_core::error::{Kind, Result};
use space_core::state_machine::{Answer, Call, Context, Request, Settings, StateMachine};
use space_core::store::{Changes, Key, Limit, PendingCommit, Store, Table, Tx};
use space_store::{Local, Thresholds};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use tokio::sync::oneshot;

/// A store whose first commit in two steps waits to be told whether the disk works.
struct Gated(Box<dyn Store>, Mutex<Option<mpsc::Receiver<bool>>>);

impl Store for Gated {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        self.0.get(key)
    }

    fn scan_up_to(&self, keys: &std::ops::Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>> {
        self.0.scan_up_to(keys, limit)
    }

    fn claim(&self) -> Result<u64> {
        self.0.claim()
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        self.0.commit(epoch, changes)
    }

    fn begin_commit(&self, epoch: u64, changes: Changes) -> Result<Option<PendingCommit>> {
        let commit = self.0.begin_commit(epoch, changes)?.unwrap();
        let gate = self.1.lock().unwrap().take().unwrap();
        Ok(Some(Box::new(move || match gate.recv().unwrap() {
            true => commit(),
            false => Err(Kind::Storage.because("the disk has failed")),
        })))
    }
}

fn key() -> Key {
    Key::new(Table::Setting).name("test")
}

/// Takes all of its round's time.
struct Put;

impl Request for Put {
    type Reply = ();

    fn apply(self, _: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        std::thread::sleep(MAX_ROUND_INTAKE);
        tx.put(key(), &true).map(Some)
    }
}

/// Tells whether a read and a scan find what was put.
struct Look(mpsc::Sender<(bool, usize)>);

impl Request for Look {
    type Reply = ();

    fn apply(self, _: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        self.0.send((tx.require(&key())?, tx.committed().scan(&key().all(), 9)?.len())).unwrap();
        Ok(Some(()))
    }
}

#[test]
fn a_round_sees_the_commit_under_way_and_nothing_is_revealed_until_that_is_durable() {
    for disk_works in [true, false] {
        let (folder, settings) = (Local::temporary(), Settings::default());
        let local = Local::open(folder.path(), Thresholds::new(1 << 20, 1 << 20).into()).unwrap();
        let ((open_gate, gate), (seen, looked)) = (mpsc::channel(), mpsc::channel());
        let store = Gated(Box::new(local.space(1)), Some(gate).into());
        let (epoch, machine) = Instance::load(&store, &settings).unwrap();
        let mut instance = Instance::new(Box::new(store), epoch, machine);

        let ((sender, inbox), [(put, mut put_reply), (look, mut look_reply)]) =
            (mpsc::channel(), [(); 2].map(|()| oneshot::channel()));
        let put = Message::Call(Call::new(1, Caller::admin(), None, Duration::ZERO, Put).into(), put);
        let look =
            Message::Call(Call::new(2, Caller::admin(), None, Duration::ZERO, Look(seen)).into(), look);
        sender.send((Lane::Barrier, look)).unwrap();
        let mut inbox = FairQueue::new(inbox);
        instance.round(Some(put), Some(&mut inbox), &settings.meters).unwrap();

        let second = std::thread::scope(|scope| {
            let second = scope.spawn(|| instance.round(inbox.try_next(), None, &settings.meters));
            assert_eq!(looked.recv().unwrap(), (true, 1));
            let is_revealed = put_reply.try_recv().is_ok() || look_reply.try_recv().is_ok();
            let is_in_backups = local.space(1).get(&key()).unwrap().is_some();
            open_gate.send(disk_works).unwrap();
            assert!(!is_revealed && !is_in_backups);
            second.join().unwrap()
        });
        let answered = [put_reply, look_reply].map(|mut reply| reply.try_recv().is_ok());
        assert_eq!((second.is_ok(), answered), (disk_works, [disk_works; 2]));
        assert_eq!(
            instance.committer.refused.len() + instance.repliers.len(),
            if disk_works { 0 } else { 2 }
        );
        let stored = Local::open_read_only(folder.path()).unwrap().space(1).get(&key()).unwrap();
        assert_eq!(stored.is_some(), disk_works);
    }
}
