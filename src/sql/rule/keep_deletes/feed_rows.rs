//! A node of a plan whose rows are a feed's, and what its labels say of a conjunct.

use arrow::datatypes::Schema;
use datafusion::common::DFSchemaRef;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, lit};
use itertools::Itertools;

use crate::model::{ChangeType, Deletes, Dialect, Label, Output, Pairing, Shape};
use crate::request::{fields_read, is_self_contained, with_stand_in};
use crate::sql::marks::Mark;
use crate::sql::provider::{ChangesTableProvider, Filtering};

/// What a column that is brought up from a feed says of an expression.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cargo {
    /// Whether the row is a delete that the expression, a conjunct, cannot rule out.
    Unjudged,
    /// Whether the row is a delete for which it is true, or from which it reads a NULL.
    ReadsNull,
    /// The same, with `before` standing in for `after`.
    StandInReadsNull,
    /// Its value with that stand-in. There is no such column unless it reads `after`.
    StandIn,
}

pub(super) struct FeedRows {
    /// `None` if the feed is behind an engine's provider or node, which may have changed its values.
    pub provider: Option<ChangesTableProvider>,
    /// Only its labels are of use.
    output: Output,
}

impl FeedRows {
    pub fn of_scan(scan: &TableScan) -> Option<Self> {
        let provider = source_as_provider(&scan.source).ok()?;
        match provider.downcast_ref::<ChangesTableProvider>() {
            Some(feed) if feed.filtering == Filtering::Plain => None,
            Some(feed) => {
                Some(Self { output: feed.output().clone(), provider: Some(feed.clone()) })
            }
            None => Self::wrapped(&Mark::all_under(scan), &provider.schema()),
        }
    }

    pub fn of_extension(node: &LogicalPlan) -> Option<Self> {
        Self::wrapped(&Mark::all_in(node.schema().as_arrow()), node.schema().as_arrow())
    }

    /// Without the change type, nothing tells a delete from an insert.
    fn wrapped(marks: &[std::sync::Arc<Mark>], forwarded: &Schema) -> Option<Self> {
        let layouts = [
            (Shape::Rows, Dialect::Iceberg),
            (Shape::Rows, Dialect::Spark),
            (Shape::Events, Dialect::Iceberg),
        ];
        let outputs = layouts.into_iter().cartesian_product([Deletes::Keys, Deletes::Rows]);
        let mut outputs = outputs.map(|((shape, dialect), deletes)| Output {
            columns: vec![],
            view_columns: None,
            map_order: Default::default(),
            pairing: Pairing::None,
            deletes,
            dialect,
            shape,
        });
        let feed = marks.iter().find(|mark| mark.keeps_deletes)?;
        let names = feed.schema.fields().iter().map(|field| field.name().as_str()).collect_vec();
        let labels =
            |output: &Output| output.labels().into_iter().map(|(name, _)| name).collect_vec();
        let output = outputs.find(|output| names.ends_with(&labels(output)))?;
        forwarded.index_of(label_name(&output, Label::ChangeType)?).ok()?;
        Some(Self { provider: None, output })
    }

    /// `cargo` for `expr`, on a node with `columns`.
    pub fn cargo(&self, columns: &DFSchemaRef, expr: Expr, cargo: Cargo) -> Result<Option<Expr>> {
        let label = |label| {
            let field =
                columns.qualified_field_with_unqualified_name(label_name(&self.output, label)?);
            Some(Expr::from(field.ok()?))
        };
        let reads_null = |expr: &Expr| -> Result<Expr> {
            Ok(disjunction(fields_read(expr)?.into_iter().map(Expr::is_null)).unwrap_or(lit(false)))
        };
        let stand_in =
            with_stand_in(&expr, &self.output)?.filter(|_| label(Label::Before).is_some());
        let can_evaluate = is_self_contained(&expr);
        let is_kept = match (cargo, stand_in) {
            (Cargo::StandIn, stand_in) => return Ok(stand_in),
            (Cargo::Unjudged, stand_in) if can_evaluate => {
                let is_key_only = match self.output.deletes {
                    Deletes::Keys => {
                        Some(label(Label::DeleteKey).map_or(lit(true), Expr::is_not_null))
                    }
                    Deletes::Rows => None,
                };
                let reads_null = reads_null(stand_in.as_ref().unwrap_or(&expr))?;
                let reads_blank =
                    is_key_only.map_or(lit(false), |is_key_only| reads_null.and(is_key_only));
                let may_hold = stand_in.map_or(lit(true), Expr::is_not_false);
                reads_blank.or(expr.is_null().and(may_hold))
            }
            (Cargo::StandInReadsNull, Some(stand_in)) if can_evaluate => {
                reads_null(&stand_in)?.or(stand_in)
            }
            _ if can_evaluate => reads_null(&expr)?.or(expr),
            _ => reads_null(&expr)?,
        };
        let removals = [ChangeType::Delete, ChangeType::UpdateBefore]
            .into_iter()
            .cartesian_product([Dialect::Iceberg, Dialect::Spark])
            .map(|(change, dialect)| lit(change.name(dialect)));
        let is_removal =
            label(Label::ChangeType).map(|label| label.in_list(removals.collect(), false));
        Ok(is_removal.map(|is_removal| is_removal.and(is_kept)))
    }

    /// `conjunct`, which is self-contained, as plain SQL that keeps the deletes it cannot judge.
    pub fn widened(&self, columns: &DFSchemaRef, conjunct: Expr) -> Result<Option<Expr>> {
        let Some(is_kept) = self.cargo(columns, conjunct.clone(), Cargo::Unjudged)? else {
            return Ok(None);
        };
        let widened = conjunct.clone().or(is_kept);
        // This follows from it, and lets the feed skip files if the wrapper hands it on.
        let may_prune = self.output.deletes == Deletes::Rows && self.output.shape == Shape::Rows;
        Ok(Some(if may_prune { conjunct.is_not_false().and(widened) } else { widened }))
    }
}

fn label_name(output: &Output, wanted: Label) -> Option<&'static str> {
    output.labels().into_iter().find(|(_, label)| *label == wanted).map(|(name, _)| name)
}
