//! Sets and lists the counts that hold for the whole space, such as licences.

use crate::transport::Call;
use crate::{Amount, Client, ResourceUse, Result};
use reqwest::Method;
use space_model::spec::check_resource_name;
use space_model::wire::{LimitList, NewLimit};

fn call(method: Method, name: &str) -> Result<Call> {
    let name = name.to_ascii_lowercase();
    check_resource_name(&name)?;
    Ok(Call::new(method, &["limits", &name]).keyed())
}

impl Client {
    /// The limits, and how much of each is in use.
    pub async fn limits(&self) -> Result<Vec<ResourceUse>> {
        self.ask(Call::get(&["limits"])).await.map(|list: LimitList| list.limits)
    }

    /// Jobs draw on it with [`JobSpec::resource`](crate::JobSpec::resource). This needs the role admin.
    pub async fn set_limit(&self, name: &str, amount: Amount) -> Result<()> {
        let amount = Some(amount);
        self.send(call(Method::PUT, name)?.json(&message!(NewLimit { amount }))?).await.map(drop)
    }

    /// The jobs that ask for it then wait.
    pub async fn remove_limit(&self, name: &str) -> Result<()> {
        self.send(call(Method::DELETE, name)?).await.map(drop)
    }
}
