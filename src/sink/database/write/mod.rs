//! One transaction: reads the changes of some tables, and applies them with their new positions.
//!
//! Changes are first staged in temporary tables, so that no lock keeps readers waiting for the
//! store, and each key is written once. Only a first load and a plain append go straight in.

mod guard;
mod merge;
mod reading;
mod reload;
mod staged;
mod statements;
mod transaction;
mod unique;
mod view;
mod view_journal;
mod view_state;

pub(super) use reading::{Reading, Source, TableReading};
pub(super) use transaction::{Setback, Stop, Task, Written, transact};
pub(super) use view::{ViewReading, events_of};
