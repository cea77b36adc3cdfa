//! Decides which taker gets which job, and predicts when.

mod forecast;
mod goals;
mod locality;
mod next;
mod orders;
mod placement;
mod reservation;
mod selection;

pub use goals::{GoalState, Target};
pub use locality::{Cached, LargeInput};
pub use orders::Walk;
pub use reservation::Reservation;
pub use selection::Selector;
