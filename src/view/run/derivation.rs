//! What the parts of one step's derivation share.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::lookup::Lookup;
use super::scans::PlannedScan;
use super::stages::{Held, Stages, no_rows};
use super::state::{StateChange, StateReader};
use crate::model::{Result, Sides};
use crate::view::compiled::View;
use crate::view::node::Node;
use crate::view::point::Point;

/// The old rows are on the side of the deletes, and the new ones on that of the inserts.
pub(super) struct Derivation<'a> {
    pub view: &'a View,
    pub points: Sides<&'a Point>,
    /// The change of each scan whose table has moved, by its place.
    pub scans: &'a HashMap<usize, PlannedScan>,
    pub stages: &'a Stages,
    /// The summaries as of the old point.
    pub stored: Option<tokio::sync::Mutex<&'a mut dyn StateReader>>,
    /// By node, since two operators may share a scan.
    pub scan_changes: Mutex<HashMap<usize, Arc<OnceCell<Change>>>>,
    pub summaries: Mutex<HashMap<usize, Summary>>,
    pub state_changes: Mutex<Vec<StateChange>>,
}

/// What is known of one summary.
#[derive(Clone, Default)]
pub(super) struct Summary {
    pub whole: Sides<Option<Held>>,
    /// The new groups that pass these lookups.
    pub part: Option<(Vec<Lookup>, Held)>,
    pub change: Option<Sides<Held>>,
}

/// Rows that an operator had and rows that it has. Taking out the one and adding the other leads
/// from its old rows to its new. No row is one that never was, so none can make an expression fail.
#[derive(Clone)]
pub(super) enum Change {
    /// No row is on both sides.
    Settled(Sides<Held>),
    Planned(Sides<LogicalPlan>),
}

impl Change {
    pub fn none(node: &Node) -> Result<Self> {
        Ok(Self::Planned(Sides::try_from_fn(|_| no_rows(&node.schema))?))
    }

    pub fn plans(self) -> Sides<LogicalPlan> {
        match self {
            Change::Settled(rows) => rows.map(|held| held.plan),
            Change::Planned(plans) => plans,
        }
    }

    pub async fn settled(self, node: &Node, stages: &Stages) -> Result<Sides<Held>> {
        match self {
            Change::Settled(rows) => Ok(rows),
            Change::Planned(plans) => stages.cancel(plans, &node.schema).await,
        }
    }
}

pub(super) fn count(change: &Sides<Held>) -> usize {
    change.deletes.count() + change.inserts.count()
}

pub(super) fn both(change: &Sides<Held>) -> [&Held; 2] {
    [&change.deletes, &change.inserts]
}
