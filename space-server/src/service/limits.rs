//! Sets and lists the counts that hold for the whole space.

use super::admission::{Authorized, Idempotency};
use super::permission::can;
use space_core::error::Result;
use space_core::state_machine::{ListLimits, SetLimit};
use space_model::spec::{Amount, check_resource_name};
use space_model::wire::LimitList;

impl Authorized<can::View> {
    pub async fn limits(&self) -> Result<LimitList> {
        self.ask(ListLimits).await
    }
}

impl Authorized<can::ManageSpace> {
    /// Without an amount, the limit is removed.
    pub async fn set_limit(&self, name: &str, amount: Option<Amount>, once: Idempotency<'_>) -> Result<()> {
        let name = name.to_ascii_lowercase();
        check_resource_name(&name)?;
        self.send(self.keyed(&once)?, SetLimit(name, amount)).await
    }
}
