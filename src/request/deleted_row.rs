//! A delete event has no `after`. Where that leaves a conjunct unknown, the deleted row stands in.
//!
//! `before.id = 42 OR after.id = 42` is unknown for the delete of 41, and then false.

use datafusion::common::Column;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ident, lit, when};

use super::expressions::{fields_read, rename_columns};
use crate::model::{ChangeType, Dialect, Label, Output};

/// `expr`, on the output, with `before` in the place of `after`. `None` if it does not read that.
pub(crate) fn with_stand_in(expr: &Expr, output: &Output) -> Result<Option<Expr>> {
    let Some((before, after)) = name_of(Label::Before, output).zip(name_of(Label::After, output))
    else {
        return Ok(None);
    };
    if !fields_read(expr)?.iter().flat_map(Expr::column_refs).any(|column| column.name == after) {
        return Ok(None);
    }
    let stand_in = |column: &Column| {
        (column.name == after).then(|| Column::new(column.relation.clone(), before))
    };
    rename_columns(expr.clone(), &stand_in).map(Some)
}

/// `conjunct`, judged a second time for each delete for which it is unknown.
pub(super) fn judged_twice(conjunct: Expr, output: &Output) -> Result<Expr> {
    let Some((again, op)) =
        with_stand_in(&conjunct, output)?.zip(name_of(Label::ChangeType, output))
    else {
        return Ok(conjunct);
    };
    let is_delete = ident(op).eq(lit(ChangeType::Delete.name(Dialect::Spark)));
    when(is_delete.and(conjunct.clone().is_null()), again).otherwise(conjunct)
}

pub(super) fn name_of(label: Label, output: &Output) -> Option<&'static str> {
    output.labels().into_iter().find(|(_, other)| *other == label).map(|(name, _)| name)
}
