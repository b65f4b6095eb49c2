//! The groups of a summary that can be had without reading its input: those that the step has
//! computed, and those of the stored state.

use datafusion::logical_expr::LogicalPlan;

use super::derivation::Derivation;
use super::lookup::Lookup;
use super::rows::applied;
use super::stages::{Held, union};
use super::state::decode;
use crate::model::{Result, Side, Sides};
use crate::view::node::Node;

impl Derivation<'_> {
    /// At least the groups on `side` that pass `lookups`, which are of the summary's keys.
    pub async fn known_groups(
        &self,
        node: &Node,
        side: Side,
        lookups: &[Lookup],
    ) -> Result<Option<LogicalPlan>> {
        if let Some(whole) = self.whole_summary(node, side, lookups.is_empty()).await? {
            return Ok(Some(whole.plan));
        }
        let known = self.summaries.lock().get(&node.id).cloned().unwrap_or_default();
        let Some(change) = &known.change else { return Ok(None) };
        let (groups, of) = match (&self.stored, known.part, lookups) {
            (Some(stored), _, [lookup, ..]) if node.group_columns().len() == 1 => {
                let Some(keys) = lookup.keys()? else { return Ok(None) };
                let values = stored.lock().await.read(node.id, Some(&keys)).await?;
                (decode(&values, &node.schema, self.stages).await?, Side::Delete)
            }
            (_, Some((passed, groups)), _) => {
                let is_implied = |wider| lookups.iter().any(|lookup| lookup.implies(wider));
                if !passed.iter().all(is_implied) {
                    return Ok(None);
                }
                (groups, Side::Insert)
            }
            _ => return Ok(None),
        };
        Ok(Some(if of == side {
            groups.plan
        } else {
            self.moved(&groups, change, side).await?.plan
        }))
    }

    /// The `groups` of the other side, as they are on `side`.
    async fn moved(&self, groups: &Held, change: &Sides<Held>, side: Side) -> Result<Held> {
        let all = union([groups.plan.clone(), change[side].plan.clone()])?;
        self.stages.subtract(all, &change[side.other()]).await
    }

    /// Computes all of the summary's new groups, and keeps them for whatever reads it.
    pub async fn hold_whole(&self, node: &Node) -> Result<Held> {
        let groups = applied(node, vec![self.rows(&node.inputs[0], Side::Insert, &[]).await?])?;
        let whole = self.stages.hold(groups, &node.schema).await?;
        self.summaries.lock().entry(node.id).or_default().whole.inserts = Some(whole.clone());
        Ok(whole)
    }

    /// All of the summary's groups on `side`, if they can be had without reading its input.
    pub async fn whole_summary(
        &self,
        node: &Node,
        side: Side,
        may_read_state: bool,
    ) -> Result<Option<Held>> {
        let mut known = self.summaries.lock().get(&node.id).cloned().unwrap_or_default();
        let Some(change) = known.change.as_ref().filter(|_| known.whole[side].is_none()) else {
            return Ok(known.whole.take(side));
        };
        if let Some(stored) =
            self.stored.as_ref().filter(|_| may_read_state && known.whole.deletes.is_none())
        {
            let values = stored.lock().await.read(node.id, None).await?;
            known.whole.deletes = Some(decode(&values, &node.schema, self.stages).await?);
        }
        if let (None, Some(other)) = (&known.whole[side], &known.whole[side.other()]) {
            known.whole[side] = Some(self.moved(other, change, side).await?);
        }
        self.summaries.lock().insert(node.id, known.clone());
        Ok(known.whole.take(side))
    }
}
