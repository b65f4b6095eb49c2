//! Counts events by kind, and updates by the columns that they touch.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use arrow::compute::kernels::cmp::eq;
use console::{Alignment, measure_text_width, pad_str};
use datafusion::common::DFSchema;
use datafusion::execution::FunctionRegistry;
use datafusion::prelude::{SessionContext, col};
use datafusion_iceberg_changes::escape_controls;
use itertools::Itertools;

use crate::cli::failure::{Failure, Result};
use crate::cli::stdout::{self, print};

/// The length of the longest bar, if it stands for at least so many changes.
const BAR: u64 = 40;

/// The events whose `op` is `kind`.
pub fn of_kind(events: &RecordBatch, kind: &str) -> Result<RecordBatch> {
    Ok(filter_record_batch(events, &eq(ops(events)?, &StringArray::new_scalar(kind))?)?)
}

fn ops(events: &RecordBatch) -> Result<&StringArray> {
    let ops = events.column_by_name("op").and_then(|ops| ops.as_string_opt());
    ops.ok_or_else(|| Failure::Error("events lack their `op`".to_owned()))
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
}

impl Counts {
    pub fn add_events(&mut self, events: &RecordBatch) -> Result<()> {
        for op in ops(events)? {
            match op {
                Some("insert") => self.inserts += 1,
                Some("update") => self.updates += 1,
                Some("delete") => self.deletes += 1,
                _ => return Err(Failure::Error(format!("an event has the unknown `op` {op:?}"))),
            }
        }
        Ok(())
    }

    pub fn total(&self) -> u64 {
        self.inserts + self.updates + self.deletes
    }

    /// A kind of change that occurs at all has at least one mark.
    pub fn bar(&self, most: u64, is_coloured: bool) -> String {
        let parts = [(self.inserts, "+", 32), (self.updates, "~", 33), (self.deletes, "-", 31)];
        let part = |(count, mark, colour): (u64, &str, u8)| {
            let marks = mark.repeat(count.saturating_mul(BAR).div_ceil(most.max(BAR)) as usize);
            if is_coloured && count > 0 { format!("\x1b[{colour}m{marks}\x1b[0m") } else { marks }
        };
        parts.map(part).concat()
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { inserts, updates, deletes } = self;
        write!(f, "{inserts} inserted (+), {updates} updated (~), {deletes} deleted (-)")
    }
}

/// What one step did.
#[derive(Default)]
pub struct Summary {
    pub counts: Counts,
    updates_by_column: HashMap<String, u64>,
}

impl Summary {
    pub fn add(&mut self, events: &RecordBatch, ctx: &SessionContext) -> Result<()> {
        self.counts.add_events(events)?;
        let updates = of_kind(events, "update")?;
        if updates.num_rows() == 0 {
            return Ok(());
        }
        let changed = ctx.udf("changed_columns")?.call(vec![col("before"), col("after")]);
        let changed = ctx.create_physical_expr(changed, &DFSchema::try_from(events.schema())?)?;
        let lists = changed.evaluate(&updates)?.into_array(updates.num_rows())?;
        let names = lists.as_list::<i32>().values().as_string::<i32>();
        for (name, count) in names.iter().flatten().counts() {
            *self.updates_by_column.entry(name.to_owned()).or_default() += count as u64;
        }
        Ok(())
    }

    /// The counts, and a bar for each column that was updated.
    pub fn print(&self) -> Result<()> {
        print(&self.counts.to_string())?;
        let columns = self.updates_by_column.iter();
        let columns = columns.map(|(name, count)| (Reverse(*count), escape_controls(name, &[])));
        let columns = columns.sorted().collect_vec();
        let Some((Reverse(most), _)) = columns.first() else { return Ok(()) };
        let width = columns.iter().map(|(_, name)| measure_text_width(name)).max().unwrap_or(0);
        let (digits, is_coloured) = (most.to_string().len(), stdout::style().coloured);
        for (Reverse(updates), name) in &columns {
            let bar = Counts { updates: *updates, ..Counts::default() }.bar(*most, is_coloured);
            let name = pad_str(name, width, Alignment::Left, None);
            print(&format!("  {name} | {updates:>digits$} {bar}"))?;
        }
        Ok(())
    }

    /// Says so if updates may have been counted as deletes and inserts.
    pub fn note_lack_of_key(&self, has_key: bool) {
        let Counts { inserts, updates, deletes } = self.counts;
        if !has_key && updates == 0 && inserts > 0 && deletes > 0 {
            tracing::warn!("no key pairs the deletes and inserts; to see updates, pass --key");
        }
    }
}
