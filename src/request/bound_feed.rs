//! A feed's bounds and options, checked against a table and bound to one of its schemas.

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::logical_expr::Expr;
use iceberg::spec::{NestedFieldRef, Schema, SchemaRef as IcebergSchema};
use itertools::Itertools;

use super::deleted_row::judged_twice;
use super::expressions::{field_path, fields_read, parse_filter, prepare};
use super::filters::{Conjunct, Filters, Rule};
use super::query::Query;
use super::replaced::replaced_fields;
use super::window::{Bounds, Window};
use crate::catalog::TableSource;
use crate::model::{
    Bound, ChangesOptions, Error, Output, Pairing, Result, Shape, arrow_schema, promotes,
};
use crate::table::LoadedTable;

/// A request, bound to a schema of its table.
#[derive(Debug)]
pub(crate) struct BoundFeed {
    pub source: TableSource,
    pub bounds: Bounds,
    pub options: ChangesOptions,
    /// The stores and caches of the session that bound it.
    #[cfg(feature = "proto")]
    pub files: crate::storage::Files,
    table_schema: IcebergSchema,
    /// Whether the caller chose `table_schema`, rather than the window.
    is_schema_chosen: bool,
    uuid: Option<String>,
    pub output: Output,
    pub schema: SchemaRef,
    watch: Vec<Expr>,
    /// Equal for two feeds only if they have the same rows.
    pub name: String,
}

impl BoundFeed {
    /// Checks the bounds and options against `table`, which `source` gave. It reads no manifest.
    /// The output has the schema `schema_id`, or else the window's.
    pub async fn bind(
        session: &dyn Session,
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        schema_id: Option<i32>,
    ) -> Result<Self> {
        let binding = async {
            // Only its ends matter here, and finding its commits may take requests.
            let window = Window::resolve(table, &bounds, &options.clone().with_net(true)).await?;
            let table_schema = table.schema(schema_id.unwrap_or(window.schema_id))?;
            let columns = arrow_schema(table_schema.as_struct().fields());
            let watch = options
                .filter
                .as_ref()
                .map_or(Ok(vec![]), |text| parse_filter(session, text, &columns))?;
            let mut feed = Self::new(source, table, bounds, options, table_schema)?;
            (feed.watch, feed.is_schema_chosen) = (watch, schema_id.is_some());
            feed.output.check_names()?;
            feed.check(&window)?;
            Ok(feed)
        };
        binding.await.map_err(|error: Error| error.in_table(table.name()))
    }

    /// The rows of `table` at `to`, as the inserts of one step.
    pub fn whole_table(
        source: TableSource,
        table: &LoadedTable,
        to: Bound,
        schema_id: i32,
    ) -> Result<Self> {
        let bounds = Bounds { from: Bound::Open, to, may_rewind: false };
        let schema = table.schema(schema_id)?;
        Self::new(source, table, bounds, ChangesOptions::new().with_net(true), schema)
    }

    fn new(
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        table_schema: IcebergSchema,
    ) -> Result<Self> {
        let output = Output::bind(&options, &table_schema, table.metadata.format_version >= 3)?;
        let function = if options.shape == Shape::Events { "change_events" } else { "changes" };
        let arguments = [bounds.from.to_string(), bounds.to.to_string(), options.to_string()];
        let arguments = arguments.iter().filter(|argument| !argument.is_empty()).join(", ");
        Ok(Self {
            name: format!(
                "{function}({}, {arguments})",
                table.versioned_name(table_schema.schema_id())
            ),
            uuid: table.uuid().map(str::to_owned),
            schema: output.schema(),
            is_schema_chosen: false,
            watch: vec![],
            #[cfg(feature = "proto")]
            files: table.files.clone(),
            source,
            bounds,
            options,
            table_schema,
            output,
        })
    }

    /// The id of the Iceberg schema that the output has.
    pub fn schema_id(&self) -> i32 {
        self.table_schema.schema_id()
    }

    /// Its steps in `table`, which may be a later version than it was bound to.
    pub async fn window<'a>(&self, table: &'a LoadedTable) -> Result<Window<'a>> {
        let window = Window::resolve(table, &self.bounds, &self.options).await;
        let window = window.and_then(|window| self.check(&window).map(|()| window));
        window.map_err(|error| error.in_table(table.name()))
    }

    /// This feed with a query's columns, `WHERE` conjuncts and limit pushed into it.
    pub fn query(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conjuncts: &[Conjunct],
        limit: Option<usize>,
    ) -> Result<Query> {
        let table_columns = self.table_schema.as_struct().fields().to_vec();
        let table_schema = arrow_schema(&table_columns);
        let watch = self.watch.iter().map(|expr| prepare(session, expr, &table_schema));
        let conjuncts = conjuncts.iter().map(|Conjunct { expr, rule }| {
            let expr = prepare(session, expr, &self.schema)?;
            let expr = match rule {
                Rule::KeepDeletes => judged_twice(expr, &self.output)?,
                Rule::Plain => expr,
            };
            Ok::<_, Error>(Conjunct { expr, rule: *rule })
        });
        Ok(Query {
            output: self.output.clone(),
            table_columns,
            projection: projection
                .cloned()
                .unwrap_or_else(|| (0..self.schema.fields().len()).collect()),
            limit,
            filters: Filters { watch: watch.try_collect()?, conjuncts: conjuncts.try_collect()? },
            props: session.execution_props().clone(),
        })
    }

    /// Checks that a table with this `uuid` is the one that it was bound to.
    pub fn check_uuid(&self, uuid: Option<&str>) -> Result<()> {
        if uuid != self.uuid.as_deref() && self.uuid.is_some() {
            return Err(Error::needs_full_reload("the table was dropped and created again"));
        }
        Ok(())
    }

    /// Checks that `window`, which may be of a later version of the table, still fits this feed.
    fn check(&self, window: &Window) -> Result<()> {
        let table = window.table;
        self.check_uuid(table.uuid())?;
        let columns = self.table_schema.as_struct();
        let filtered = self
            .watch
            .iter()
            .flat_map(Expr::column_refs)
            .filter_map(|column| columns.field_by_name(&column.name));

        let read: Vec<NestedFieldRef> =
            self.output.columns.iter().chain(filtered).cloned().collect();
        if !self.is_schema_chosen {
            let latest = table.schema(window.schema_id)?;
            let fits = |field: &&NestedFieldRef| {
                latest
                    .field_by_id(field.id)
                    .is_some_and(|latest| promotes(&latest.field_type, &field.field_type))
            };
            if let Some(field) = read.iter().find(|field| !fits(field)) {
                return Err(Error::invalid(format!(
                    "the column `{}` was dropped or widened since the view or provider was made; make it again",
                    field.name
                )));
            }
        }
        window.check_schema(&self.table_schema, &read, &self.named_fields()?)
    }

    /// The first name in its output or options that stood for another field in the schema `then`.
    pub fn first_replaced_since(&self, then: &Schema) -> Result<Option<String>> {
        let named = self.named_fields()?;
        let is_output = |id: i32| self.output.columns.iter().any(|column| column.id == id);
        let mut replaced = replaced_fields(then, &self.table_schema).into_iter();
        let found = replaced.find(|field| is_output(field.column_id) || named.contains(&field.id));
        Ok(found.map(|field| field.name))
    }

    /// The ids of the fields that the options name.
    pub fn named_fields(&self) -> Result<Vec<i32>> {
        let mut named = Vec::new();
        for expr in &self.watch {
            for (column, keys) in fields_read(expr)?.iter().filter_map(field_path) {
                let mut name = column.name.clone();
                named.extend(self.table_schema.field_id_by_name(&name));
                for key in keys {
                    name = format!("{name}.{key}");
                    named.extend(self.table_schema.field_id_by_name(&name));
                }
            }
        }
        if self.options.columns.is_some() {
            named.extend(self.output.columns.iter().map(|field| field.id));
        }
        if let Pairing::Key(ids) = &self.output.pairing {
            named.extend(ids);
        }
        Ok(named)
    }
}
