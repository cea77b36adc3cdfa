//! Keeps stored files and folders under names. Each user has their own namespace.

use super::room::Growth;
use super::{Answer, Context, Reply, Request, StateMachine};
use crate::caller::Caller;
use crate::effect::{BackgroundTask, Effect};
use crate::error::{Result, refuse};
use crate::store::{Key, Table, Tx};
use space_model::limits;
use space_model::wire::{Data, DataList};
use std::collections::BTreeMap;

/// By owner, then by name.
#[derive(Default)]
pub struct NamedData(BTreeMap<String, BTreeMap<String, Data>>);

fn key(data: &Data) -> Key {
    Key::new(Table::Data).owned(&data.name, &data.owner)
}

impl NamedData {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut all = Self::default();
        tx.committed().each(&Key::new(Table::Data), |_, data: Data| {
            all.insert(data);
            Ok(())
        })?;
        Ok(all)
    }

    fn insert(&mut self, data: Data) {
        self.0.entry(data.owner.clone()).or_default().insert(data.name.clone(), data);
    }

    /// The namespaces that the caller sees, their own first.
    fn seen_by(&self, caller: &Caller) -> impl Iterator<Item = &BTreeMap<String, Data>> {
        let others = self.0.iter().filter(|(owner, _)| caller.sees_all && **owner != *caller.user);
        self.0.get(&*caller.user).into_iter().chain(others.map(|(_, names)| names))
    }

    pub fn list(&self, caller: &Caller) -> impl Iterator<Item = &Data> {
        self.seen_by(caller).flat_map(BTreeMap::values)
    }

    fn get(&self, caller: &Caller, name: &str) -> Result<&Data> {
        match self.seen_by(caller).find_map(|names| names.get(name)) {
            Some(data) => Ok(data),
            None => refuse!(NotFound, "no data is named \"{name}\"; `space data list` shows the names"),
        }
    }

    fn put(&mut self, tx: &mut Tx<'_>, caller: &Caller, data: Data) -> Result<()> {
        let is_full =
            |names: &BTreeMap<_, _>| names.len() >= limits::DATA_NAMES && !names.contains_key(&data.name);
        if self.0.get(&*caller.user).is_some_and(is_full) {
            refuse!(
                TooLarge,
                "a user keeps at most {} names in a space; remove some, or keep a folder under one",
                limits::DATA_NAMES
            );
        }
        let data = Data { owner: caller.user.to_string(), ..data };
        tx.put(key(&data), &data)?;
        self.insert(data);
        Ok(())
    }

    fn remove(&mut self, tx: &mut Tx<'_>, caller: &Caller, name: &str) -> Result<()> {
        let data = self.get(caller, name)?.clone();
        self.0.get_mut(&data.owner).map(|names| names.remove(name));
        tx.delete(key(&data));
        Ok(())
    }
}

impl Reply for Data {}
impl Reply for DataList {}

pub struct ListData;

impl Request for ListData {
    type Reply = DataList;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(DataList { data: machine.data.list(&context.caller).cloned().collect() }))
    }
}

pub struct GetData(pub String);

impl Request for GetData {
    type Reply = Data;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.data.get(&context.caller, &self.0).cloned().map(Some)
    }
}

pub struct PutData(pub Data);

impl Request for PutData {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.admit_growth(tx, Growth::Data(0))?;
        machine.jobs.effects.push(Effect::Run(BackgroundTask::FileCollection));
        machine.data.put(tx, &context.caller, self.0).map(Some)
    }
}

pub struct RemoveData(pub String);

impl Request for RemoveData {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.jobs.effects.push(Effect::Run(BackgroundTask::FileCollection));
        machine.data.remove(tx, &context.caller, &self.0).map(Some)
    }
}
