//! Lists and stops takers, asks which folders they see, and creates tokens for their pilots.

use crate::transport::Call;
use crate::{Client, Result};
use space_model::spec::SharedFolders;
use space_model::wire::{
    FolderCheck, FolderSightings, Incident, IncidentList, NewPilotToken, RemedyRequest, Stop, TakerInfo,
    TakerList, TokenInfo,
};

impl Client {
    /// The takers that are connected.
    pub async fn takers(&self) -> Result<Vec<TakerInfo>> {
        self.ask(Call::get(&["takers"])).await.map(|list: TakerList| list.takers)
    }

    /// Asks the takers of this name to stop, and tells how many there are.
    pub async fn stop_taker(&self, name: &str, stop: Stop) -> Result<u64> {
        let verb = if stop == Stop::Drain { "drain" } else { "stop" };
        self.change(Call::post(&["takers", name, verb])).await
    }

    /// Asks the takers of this name to run a remedy of their site file, and tells how many there are.
    pub async fn request_remedy(&self, name: &str, remedy: &str) -> Result<u64> {
        let (call, name) = (Call::post(&["takers", name, "remedies"]), remedy.into());
        self.change(call.json(&message!(RemedyRequest { name }))?).await
    }

    /// What has gone wrong in the last days and what was done about it, the oldest first.
    pub async fn incidents(&self) -> Result<Vec<Incident>> {
        self.ask(Call::get(&["incidents"])).await.map(|list: IncidentList| list.incidents)
    }

    /// Asks the connected takers whether they see these folders. Call it again while answers are pending.
    pub async fn check_folders(&self, folders: SharedFolders) -> Result<FolderSightings> {
        self.ask(Call::post(&["folder-checks"]).json(&message!(FolderCheck { folders }))?).await
    }

    /// For takers: a token with which a pilot can run jobs, and do nothing else.
    pub async fn pilot_token(&self, token: &NewPilotToken) -> Result<TokenInfo> {
        self.ask(Call::post(&["pilot-tokens"]).json(token)?).await
    }
}
