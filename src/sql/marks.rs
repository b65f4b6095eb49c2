//! Knows our providers behind an engine's wrappers, by the schema that a wrapper forwards.
//!
//! A schema's clones and projections share its fields, and even a copy of a field shares its time
//! zone. So each provider gives out fields of its own, and their addresses identify it. Metadata
//! would do that too, but it would end up in results and files, and DataFusion fails a query whose
//! logical and physical metadata differ.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, TableScan};
use parking_lot::RwLock;

static BY_ADDRESS: LazyLock<RwLock<HashMap<usize, Weak<Mark>>>> = LazyLock::new(RwLock::default);

/// The schema of one of our providers, and what rules need to know of it.
#[derive(Debug)]
pub(crate) struct Mark {
    pub schema: SchemaRef,
    /// Whether it is a feed whose filters must keep deletes.
    pub keeps_deletes: bool,
    /// Whether it is a feed that follows its table.
    pub follows: bool,
    /// Whether it has the rows at a bound, as `table_at` gives them.
    pub is_pinned: bool,
    was_found_wrapped: AtomicBool,
    /// The mark that it had before its query's filters were marked, whose fields the plan still has.
    unsettled: Option<Arc<Mark>>,
}

impl Mark {
    /// For a provider that ends, and whose filters are plain SQL.
    pub fn of_table(schema: &Schema) -> Arc<Self> {
        Self::new(schema, false, false, false, None)
    }

    pub fn of_pinned_table(schema: &Schema) -> Arc<Self> {
        Self::new(schema, false, false, true, None)
    }

    pub fn of_feed(schema: &Schema, keeps_deletes: bool, follows: bool) -> Arc<Self> {
        Self::new(schema, keeps_deletes, follows, false, None)
    }

    /// For a copy of this feed whose query's filters are marked, whatever wraps it later.
    pub fn settled(self: &Arc<Self>) -> Arc<Self> {
        Self::new(&self.schema, self.keeps_deletes, self.follows, false, Some(self.clone()))
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_some()
    }

    fn new(
        schema: &Schema,
        keeps_deletes: bool,
        follows: bool,
        is_pinned: bool,
        unsettled: Option<Arc<Self>>,
    ) -> Arc<Self> {
        let own = |field: &FieldRef| match field.data_type() {
            DataType::Timestamp(unit, Some(zone)) => Field::clone(field)
                .with_data_type(DataType::Timestamp(*unit, Some((**zone).into()))),
            _ => Field::clone(field),
        };
        let schema = Arc::new(Schema::new(schema.fields().iter().map(own).collect::<Fields>()));
        let mark = Arc::new(Self {
            schema,
            keeps_deletes,
            follows,
            is_pinned,
            was_found_wrapped: false.into(),
            unsettled,
        });
        let entries = addresses(&mark.schema).map(|address| (address, Arc::downgrade(&mark)));
        BY_ADDRESS.write().extend(entries);
        mark
    }

    /// Those of the providers that `schema` has columns of.
    pub fn all_in(schema: &Schema) -> Vec<Arc<Self>> {
        let known = BY_ADDRESS.read();
        let mut marks: Vec<_> =
            addresses(schema).filter_map(|at| known.get(&at).cloned()).collect();
        // Dropping the last reference to a mark takes the lock.
        drop(known);
        marks.dedup_by(|one, other| one.ptr_eq(other));
        marks.iter().filter_map(Weak::upgrade).collect()
    }

    /// Those of the providers that `scan` reads, wrapped or not.
    pub fn all_under(scan: &TableScan) -> Vec<Arc<Self>> {
        // These hold rows, and may have been given the schema of the query that made them.
        let is_copy = source_as_provider(&scan.source).is_ok_and(|provider| {
            provider.is::<MemTable>()
                || provider.is::<ListingTable>()
                || provider.is::<CteWorkTable>()
        });
        if is_copy { vec![] } else { Self::all_in(&scan.source.schema()) }
    }

    /// Notes that the keep-deletes rule knows the wrapper that this feed is behind.
    pub fn note_found_wrapped(&self) {
        self.was_found_wrapped.store(true, Ordering::Release);
    }

    pub fn was_found_wrapped(&self) -> bool {
        self.was_found_wrapped.load(Ordering::Acquire)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let mut known = BY_ADDRESS.write();
        for address in addresses(&self.schema) {
            known.remove(&address);
        }
    }
}

fn addresses(schema: &Schema) -> impl Iterator<Item = usize> {
    schema.fields().iter().flat_map(|field| {
        let zone = match field.data_type() {
            DataType::Timestamp(_, Some(zone)) => Some(Arc::as_ptr(zone).addr()),
            _ => None,
        };
        [Arc::as_ptr(field).addr()].into_iter().chain(zone)
    })
}

/// Whether `plan` or a subquery of it has a scan that `is_wanted`.
pub(crate) fn has_scan(plan: &LogicalPlan, is_wanted: impl Fn(&TableScan) -> bool) -> bool {
    let search = plan.apply_with_subqueries(|node| {
        Ok(match node {
            LogicalPlan::TableScan(scan) if is_wanted(scan) => TreeNodeRecursion::Stop,
            _ => TreeNodeRecursion::Continue,
        })
    });
    !matches!(search, Ok(TreeNodeRecursion::Continue))
}

/// Whether `plan` reads a feed, an Iceberg table, its history or a listing, wrapped or not.
pub(crate) fn reads_our_table(plan: &LogicalPlan) -> bool {
    has_scan(plan, |scan| !Mark::all_under(scan).is_empty())
}

/// Whether `scan` reads a feed that follows its table, wrapped or not.
pub(crate) fn follows_table(scan: &TableScan) -> bool {
    Mark::all_under(scan).iter().any(|mark| mark.follows)
}

/// Whether `scan` reads a table at a bound, wrapped or not.
pub(crate) fn is_pinned(scan: &TableScan) -> bool {
    Mark::all_under(scan).iter().any(|mark| mark.is_pinned)
}
