//! Which changed rows a query's `WHERE` keeps.
//!
//! A row passes a conjunct that is true. Under [`Rule::KeepDeletes`], a delete also passes one that
//! is NULL, and a key-only delete one that reads a blank column. Such a delete is *unjudged*.

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::kernels::boolean::{is_null, or};
use arrow::compute::{concat_batches, filter, filter_record_batch, partition};
use itertools::Itertools;

use crate::model::{ChangeType, Error, Keep, Label, Output, Result, Side};
use crate::request::{Predicate, Query, Rule, deleted_fields, kept};

/// A query's conjuncts, ready to run on the feed's output.
pub(crate) struct Verdict {
    output: Output,
    /// Each with the fields that it reads from a deleted row.
    conjuncts: Vec<(Predicate, Rule, Vec<i32>)>,
}

/// The rows that passed.
pub(crate) struct Passed {
    pub rows: RecordBatch,
    /// How many of them are unjudged deletes.
    pub unjudged: usize,
}

impl Verdict {
    pub fn new(query: &Query) -> Result<Self> {
        let (output, schema) = (&query.output, query.output.schema());
        let conjuncts = query.filters.conjuncts.iter().map(|conjunct| {
            let predicate = Predicate::compile(&conjunct.expr, &schema, &query.props)?;
            Ok((predicate, conjunct.rule, deleted_fields(&conjunct.expr, output)))
        });
        Ok(Self { output: output.clone(), conjuncts: conjuncts.collect::<Result<_>>()? })
    }

    /// On `rows` of one `side`. With a `key`, they are key-only deletes that have only those fields.
    pub(super) fn on(
        &self,
        mut rows: RecordBatch,
        side: Side,
        key: Option<&[i32]>,
    ) -> Result<Passed> {
        if self.conjuncts.is_empty() {
            return Ok(Passed { rows, unjudged: 0 });
        }
        let mut unjudged = BooleanArray::from(vec![false; rows.num_rows()]);
        let mut reads_a_blank = false;
        for (predicate, rule, reads) in &self.conjuncts {
            let keep = rule.on(side);
            if keep == Keep::UnlessFalse
                && key.is_some_and(|key| reads.iter().any(|id| !key.contains(id)))
            {
                reads_a_blank = true;
                continue;
            }
            let verdicts = predicate.verdicts(&rows)?;
            let kept = kept(&verdicts, keep);
            unjudged = filter(&or(&unjudged, &is_null(&verdicts)?)?, &kept)?.as_boolean().clone();
            rows = filter_record_batch(&rows, &kept)?;
        }
        let unjudged = if reads_a_blank { rows.num_rows() } else { unjudged.true_count() };
        Ok(Passed { rows, unjudged })
    }

    /// On `rows` that have all of the feed's columns, whose labels say what each is.
    pub fn on_labelled(&self, rows: &RecordBatch) -> Result<Passed> {
        let label = |label| self.output.position(label).map(|at| rows.column(at));
        let changes = label(Label::ChangeType).ok_or_else(|| Error::bug("rows lack a label"))?;
        let keys = label(Label::DeleteKey);
        let kinds = [changes].into_iter().chain(keys).cloned().collect_vec();
        let mut passed = Vec::new();
        for run in partition(&kinds)?.ranges() {
            let side = match changes.as_string::<i32>().value(run.start) {
                "update" => Side::Insert,
                change if change.parse::<ChangeType>()?.is_removal() => Side::Delete,
                _ => Side::Insert,
            };
            let key = keys.filter(|keys| keys.is_valid(run.start)).map(|keys| {
                let names = keys.as_list::<i32>().value(run.start);
                let is_named = |name: &str| names.as_string::<i32>().iter().contains(&Some(name));
                let columns = self.output.columns.iter().filter(|column| is_named(&column.name));
                columns.map(|column| column.id).collect_vec()
            });
            passed.push(self.on(rows.slice(run.start, run.len()), side, key.as_deref())?);
        }
        Ok(Passed {
            rows: concat_batches(rows.schema_ref(), passed.iter().map(|part| &part.rows))?,
            unjudged: passed.iter().map(|part| part.unjudged).sum(),
        })
    }
}
