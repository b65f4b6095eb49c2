//! The `filter` option and `WHERE` conjuncts.

use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Expr;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::deleted_row::name_of;
use super::expressions::field_path;
use super::key_set::KeySet;
use crate::model::{Keep, Label, Output, Shape, Side};

/// How a conjunct treats a delete for which it is NULL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    /// Drops it, as SQL does: for what the optimizer derives from join conditions.
    Plain,
    /// Keeps it.
    KeepDeletes,
}

impl Rule {
    pub(crate) fn on(self, side: Side) -> Keep {
        match (self, side) {
            (Rule::KeepDeletes, Side::Delete) => Keep::UnlessFalse,
            _ => Keep::IfTrue,
        }
    }
}

/// One conjunct of a `WHERE` on the feed's output.
#[derive(Clone, Debug)]
pub(crate) struct Conjunct {
    pub expr: Expr,
    pub rule: Rule,
}

/// Every expression has unqualified columns, is coerced, and is not volatile.
#[derive(Clone, Debug, Default)]
pub(crate) struct Filters {
    /// The conjuncts of the `filter` option, on the table's columns.
    pub filter_option: Vec<Expr>,
    pub conjuncts: Vec<Conjunct>,
}

impl Filters {
    /// Those of `filter_option` that judge each row. The others only let files and pages be skipped.
    pub fn row_filters(&self) -> impl Iterator<Item = &Expr> {
        let is_hint = |expr: &Expr| KeySet::of_test(expr).is_some_and(|(keys, _)| keys.is_hint);
        self.filter_option.iter().filter(move |expr| !is_hint(expr))
    }
}

/// The names of the columns that `expr` reads.
pub(crate) fn column_names(expr: &Expr) -> Vec<&str> {
    expr.column_refs().into_iter().map(|column| column.name.as_str()).sorted().collect()
}

/// The ids of the table columns that `expr`, on the output, reads from a deleted row.
pub(crate) fn deleted_fields(expr: &Expr, output: &Output) -> Vec<i32> {
    let before = name_of(Label::Before, output);
    let is_before = |column: &Column| Some(column.name.as_str()) == before;
    let mut ids = Vec::new();
    let walk = expr.apply(|expr| {
        // Whether there is a deleted row depends on none of its columns.
        if let Expr::IsNull(row) | Expr::IsNotNull(row) = expr
            && row.try_as_col().is_some_and(is_before)
        {
            return Ok(TreeNodeRecursion::Jump);
        }
        let Some((column, keys)) = field_path(expr) else { return Ok(TreeNodeRecursion::Continue) };
        let is_read = |field: &&NestedFieldRef| match output.shape {
            Shape::Rows => field.name == column.name,
            Shape::Events => {
                let key = keys.first().and_then(|key| key.try_as_str()?);
                is_before(column) && key.is_none_or(|key| field.name == key)
            }
        };
        ids.extend(output.columns.iter().filter(is_read).map(|field| field.id));
        Ok(TreeNodeRecursion::Jump)
    });
    // The walk cannot fail. If it did, reading every column would keep every key-only delete.
    walk.map_or_else(|_| output.columns.iter().map(|field| field.id).collect(), |_| ids)
}
