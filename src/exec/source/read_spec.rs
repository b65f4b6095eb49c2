//! A way of reading rows: which columns are kept, and which filters apply on the way.

use std::sync::Arc;

use arrow::array::RecordBatch;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::narrow::{Narrowing, with_judged_text_packed};
use crate::format::{Selection, position_field, unpacked};
use crate::model::{Keep, Result, Side, arrow_schema};
use crate::request::{Predicate, Query, cannot_fail, column_names};

/// What rows are read for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// They are changes of this side as they stand.
    Streamed(Side),
    Compared,
}

pub(super) struct ReadSpec {
    pub selection: Arc<Selection>,
    /// A way to rule out rows before most of their columns are decoded.
    pub narrowing: Option<Arc<Narrowing>>,
    predicates: Vec<(Predicate, Keep)>,
    /// The leading columns of `selection`; the rest serve the predicates only.
    kept: Vec<usize>,
}

impl ReadSpec {
    pub fn new(query: &Query, purpose: Purpose) -> Result<Self> {
        Self::with_last(query, purpose, None)
    }

    /// With each row's position as a last column.
    pub fn with_positions(query: &Query, purpose: Purpose) -> Result<Self> {
        Self::with_last(query, purpose, Some(position_field()))
    }

    fn with_last(query: &Query, purpose: Purpose, last: Option<NestedFieldRef>) -> Result<Self> {
        let (mut fields, test) = match purpose {
            Purpose::Streamed(side) => (query.streamed_columns(), query.one_side_test(side)),
            Purpose::Compared => (query.compared_columns(), query.both_sides_test()),
        };
        fields.extend(last);
        let kept = (0..fields.len()).collect();
        let watched = query.filters.row_filters().flat_map(column_names).collect_vec();
        let is_missing =
            |column: &&NestedFieldRef| watched.contains(&&*column.name) && !fields.contains(column);
        fields.extend(query.table_columns.iter().filter(is_missing).cloned().collect_vec());

        let schema = arrow_schema(&fields);
        let compile = |expr, keep| Ok((Predicate::compile(expr, &schema, &query.props)?, keep));
        let filter_option = query.filters.row_filters();
        let mut predicates: Vec<_> =
            filter_option.map(|expr| compile(expr, Keep::IfTrue)).collect::<Result<_>>()?;
        let selection = Selection::new(fields).with_test(test);
        let narrowing = match purpose {
            Purpose::Streamed(side) => {
                let conjuncts = query.on_table().map(|(c, _)| compile(&c.expr, c.rule.on(side)));
                let filters = predicates.iter().cloned().map(Ok).chain(conjuncts);
                Narrowing::new(&selection, filters.collect::<Result<_>>()?)
            }
            Purpose::Compared => {
                let early =
                    query.before_comparing().filter(|c| cannot_fail(&c.expr, &query.table_columns));
                for conjunct in early {
                    predicates.push(compile(&conjunct.expr, conjunct.rule.on(Side::Delete))?);
                }
                None
            }
        };
        Ok(Self {
            selection: Arc::new(selection),
            narrowing: narrowing.map(Arc::new),
            predicates,
            kept,
        })
    }

    /// Reads those strings as views that `is_chosen` picks and no predicate needs. Views keep their
    /// pages alive, so they suit rows that are soon dropped.
    pub fn with_views(self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let is_free = |name: &str| {
            is_chosen(name) && self.predicates.iter().all(|(predicate, _)| !predicate.reads(name))
        };
        let selection = Arc::unwrap_or_clone(self.selection).with_views(is_free);
        Self { selection: Arc::new(selection), ..self }
    }

    /// Its selection, for a reader whose batches go straight to [`Self::apply`].
    pub fn packed_selection(&self) -> Arc<Selection> {
        if self.predicates.is_empty() {
            return self.selection.clone();
        }
        with_judged_text_packed(Selection::clone(&self.selection), &self.predicates)
    }

    pub fn apply(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for (predicate, keep) in &self.predicates {
            batch = predicate.filter(&batch, *keep)?;
        }
        unpacked(if self.kept.len() < batch.num_columns() {
            batch.project(&self.kept)?
        } else {
            batch
        })
    }
}
