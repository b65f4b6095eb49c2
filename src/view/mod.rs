//! The changes of a query: the multiset difference of its results at two points.
//!
//! `lower` turns the query's plan into a tree of repeatable `node`s, and `run` derives from it the
//! plans of one step, which DataFusion runs. Nothing need be kept from one step to the next, since
//! the tables hold every old state.

mod compiled;
mod deep;
mod definition;
mod explain;
mod function;
mod key;
mod lower;
mod node;
mod operator;
mod point;
mod run;
mod session;
mod table_types;

pub(crate) use compiled::{Types, View};
pub(crate) use definition::{Definition, ScannedTable, definition_of, source_of};
pub(crate) use explain::Method;
pub(crate) use lower::refused;
pub(crate) use operator::ViewChangesExec;
pub(crate) use point::Point;
pub(crate) use run::{PlannedStep, State, StepRows};
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use run::{StateEntry, StateReader, damaged};
pub(crate) use session::Stage;
