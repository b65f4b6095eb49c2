//! Widens a conjunct that cannot move into its feed, with columns that are brought up from there.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, LogicalPlan, LogicalPlanBuilder, Operator, Projection, binary_expr, ident,
};
use itertools::Itertools;

use super::descend::{Carry, Goal, column_named, descend};
use super::feed_rows::Cargo;
use crate::model::Error;
use crate::request::{fields_read, is_self_contained, rename_columns};

/// Starts the name of a column that is brought up from a feed.
const CARRIED: &str = "__iceberg_changes_unjudged";
/// Each such column makes the plan deeper.
const MOST_COLUMNS_FOR_A_CONJUNCT: usize = 100;

/// Widens the conjuncts of one plan.
#[derive(Default)]
pub(super) struct Widener {
    columns_carried: usize,
}

impl Widener {
    /// `input` filtered by `conjunct`, but for the deletes that it cannot judge. `None` if it
    /// judges no feed's rows.
    pub fn filter(&mut self, input: &LogicalPlan, conjunct: &Expr) -> Result<Option<LogicalPlan>> {
        let mut carrier = input.clone();
        let Some(widened) = self.widened(&mut carrier, conjunct)? else { return Ok(None) };
        let filtered = LogicalPlanBuilder::from(carrier).filter(widened)?.build()?;
        let columns = input.schema().columns().into_iter().map(Expr::Column).collect();
        Ok(Some(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(filtered))?)))
    }

    /// A predicate that reads both sides of a join is widened in those of its terms that read only
    /// a feed. The others are join conditions.
    fn widened(&mut self, input: &mut LogicalPlan, predicate: &Expr) -> Result<Option<Expr>> {
        // A parameter is a constant once it is bound, so such a predicate itself can be asked.
        let is_kept = if is_self_contained(predicate) {
            self.carry(input, predicate.clone(), Cargo::Unjudged)?.map(ident)
        } else {
            self.kept_for_a_null(input, predicate)?
        };
        if let Some(is_kept) = is_kept {
            return Ok(Some(predicate.clone().or(is_kept)));
        }
        let Some((left, op, right)) = terms_of(predicate) else { return Ok(None) };
        Ok(match (self.widened(input, &left)?, self.widened(input, &right)?) {
            (None, None) => None,
            (one, other) => Some(binary_expr(one.unwrap_or(left), op, other.unwrap_or(right))),
        })
    }

    /// Whether a row of `input` is a delete from which `conjunct` reads a NULL, unless the deleted
    /// row, standing in for `after`, has no such NULL and fails it.
    fn kept_for_a_null(
        &mut self,
        input: &mut LogicalPlan,
        conjunct: &Expr,
    ) -> Result<Option<Expr>> {
        let mut reads = fields_read(conjunct)?;
        reads.retain(|field| field.column_refs().iter().all(|c| input.schema().has_column(c)));
        let Some(any_null) = disjunction(reads.iter().cloned().map(Expr::is_null)) else {
            return Ok(None);
        };
        let Some(reads_null) = self.carry(input, any_null.clone(), Cargo::ReadsNull)? else {
            return Ok(None);
        };
        let mut names = Vec::new();
        for column in reads.iter().flat_map(Expr::column_refs).sorted().dedup() {
            let name = self.carry(input, Expr::Column(column.clone()), Cargo::StandIn)?;
            names.extend(name.map(|name| (column, name)));
        }
        if names.is_empty() {
            return Ok(Some(ident(reads_null)));
        }
        let Some(still_null) = self.carry(input, any_null, Cargo::StandInReadsNull)? else {
            return Ok(Some(ident(reads_null)));
        };
        let mut stand_ins = HashMap::new();
        for (column, name) in names {
            stand_ins.insert(column, column_named(input.schema(), &name)?);
        }
        let again = rename_columns(conjunct.clone(), &|column| stand_ins.get(column).cloned())?;
        Ok(Some(ident(reads_null).and(ident(still_null).or(again))))
    }

    /// Adds a column to `input` that its feed works out from `expr`, and gives its name.
    fn carry(
        &mut self,
        input: &mut LogicalPlan,
        expr: Expr,
        cargo: Cargo,
    ) -> Result<Option<String>> {
        let name = loop {
            self.columns_carried += 1;
            let name = format!("{CARRIED}_{}", self.columns_carried);
            // A plan that was optimized before has such columns already.
            if !input.exists(|plan| Ok(plan.schema().has_column_with_unqualified_name(&name)))? {
                break name;
            }
        };
        let goal = Goal::Carry(Carry { name: &name, cargo, inherited_for: None });
        let Some(carrier) = descend(input, expr, goal)? else { return Ok(None) };
        let carried = carrier.schema().fields().iter().filter(|f| f.name().starts_with(CARRIED));
        if carried.count() > MOST_COLUMNS_FOR_A_CONJUNCT {
            return Err(Error::invalid(format!(
                "a condition across a join has over {MOST_COLUMNS_FOR_A_CONJUNCT} terms on a feed; \
                 join a table of those values, or pass `plain_sql => true`"
            ))
            .into());
        }
        *input = carrier;
        Ok(Some(name))
    }
}

/// The two sides of an `AND` or `OR`, with any `NOT` moved inside.
fn terms_of(predicate: &Expr) -> Option<(Expr, Operator, Expr)> {
    match predicate {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_logic_operator() => {
            Some((Expr::clone(left), *op, Expr::clone(right)))
        }
        Expr::Not(inner) if let Expr::Not(twice) = &**inner => terms_of(twice),
        Expr::Not(inner) => {
            let (left, op, right) = terms_of(inner)?;
            let op = if op == Operator::And { Operator::Or } else { Operator::And };
            Some((Expr::Not(Box::new(left)), op, Expr::Not(Box::new(right))))
        }
        _ => None,
    }
}
