//! A feed's bounds and options, checked against a table and bound to one of its schemas.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::logical_expr::Expr;
use iceberg::spec::{NestedFieldRef, Schema, SchemaRef as IcebergSchema};
use itertools::Itertools;

use super::deleted_row::judged_twice;
use super::expressions::{field_path, fields_read, parse_filter, prepare};
use super::filters::{Conjunct, Filters, Rule, column_names};
use super::query::Query;
use super::replaced::replaced_fields;
use super::window::{Bounds, Window};
use crate::catalog::TableSource;
use crate::model::{
    Bound, ChangesOptions, Compactions, Deletes, Error, Output, Pairing, Policy, Result, Shape,
    Steps, arrow_schema, promotes,
};
use crate::table::LoadedTable;

/// A request, bound to a schema of its table.
#[derive(Clone, Debug)]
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
    filter_option: Vec<Expr>,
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
            let feed =
                Self::bind_with_any_names(session, source, table, bounds, options, schema_id);
            let (feed, window) = feed.await?;
            feed.output.check_names()?;
            feed.check(&window)?;
            Ok(feed)
        };
        binding.await.map_err(|error: Error| error.in_table(table.name()))
    }

    async fn bind_with_any_names<'a>(
        session: &dyn Session,
        source: TableSource,
        table: &'a LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        schema_id: Option<i32>,
    ) -> Result<(Self, Window<'a>)> {
        // Only its ends matter here, and finding its commits may take requests.
        let window = Window::resolve(table, &bounds, &options.clone().with_net(true)).await?;
        let mut feed = Self::new(source, table, bounds, options, schema_id, window.schema_id)?;
        if let Some(text) = &feed.options.filter {
            let visible = visible(&feed.options, &feed.table_schema)?;
            feed.filter_option =
                parse_filter(session, text, &arrow_schema(visible.as_struct().fields()))?;
        }
        Ok((feed, window))
    }

    /// This feed with another table, other bounds or another policy, and as far as they allow the
    /// same columns.
    pub async fn bound_again(
        &self,
        session: &dyn Session,
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        policy: Option<Arc<Policy>>,
    ) -> Result<Self> {
        let binding = async {
            let mut options = ChangesOptions { policy, ..self.options.clone() };
            if self.options.policy.as_ref().is_some_and(|policy| policy.hides_columns()) {
                let now = visible(&options, &table.schema(table.current_schema_id())?)?;
                let names = self.output.columns.iter().map(|column| column.name.clone());
                let names = names.filter(|name| now.as_struct().field_by_name(name).is_some());
                options.columns.get_or_insert(names.collect());
            }
            let is_same = table.uuid() == self.uuid.as_deref() && options.policy.is_none();
            let schema_id = is_same.then(|| self.schema_id());
            let feed =
                Self::bind_with_any_names(session, source, table, bounds, options, schema_id);
            let (feed, _) = feed.await?;
            if self.output.check_names().is_ok() {
                feed.output.check_names()?;
            }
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
        policy: Option<Arc<Policy>>,
    ) -> Result<Self> {
        let bounds = Bounds { from: Bound::Open, to, may_rewind: false };
        let options = ChangesOptions { policy, ..ChangesOptions::new().with_net(true) };
        Self::new(source, table, bounds, options, None, schema_id)
    }

    fn new(
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        chosen_schema: Option<i32>,
        window_schema: i32,
    ) -> Result<Self> {
        let is_restricted = options.policy.is_some();
        // A key-only row lacks the columns that say who may see it.
        if is_restricted && options.deletes == Deletes::Keys {
            return Err(Error::invalid(
                "access to the table is restricted, so deletes are whole rows; drop `deletes`",
            ));
        }
        // A policy names the current columns, and an older schema may show what has been dropped.
        let chosen_schema = chosen_schema.or(is_restricted.then(|| table.current_schema_id()));
        let table_schema = table.schema(chosen_schema.unwrap_or(window_schema));
        let table_schema = table_schema.map_err(|error| error.concealed_if(is_restricted))?;
        let output = Output::bind(
            &options,
            &*visible(&options, &table_schema)?,
            table.metadata.format_version >= 3,
        )?;
        Ok(Self {
            name: call_text(&table.versioned_name(table_schema.schema_id()), &bounds, &options),
            uuid: table.uuid().map(str::to_owned),
            schema: output.schema(),
            is_schema_chosen: chosen_schema.is_some(),
            filter_option: vec![],
            #[cfg(feature = "proto")]
            files: table.files.clone(),
            source,
            bounds,
            options,
            table_schema,
            output,
        })
    }

    /// The net change of the columns `names`, which it has, between `bounds`.
    pub fn net_of(&self, bounds: Bounds, names: &[&str], compactions: Compactions) -> Result<Self> {
        let options = self.options.clone().with_net(true).with_compactions(compactions);
        let options = options.with_columns(names.iter().copied());
        let output = Output::bind(&options, &*visible(&options, &self.table_schema)?, false)?;
        let schema = output.schema();
        Ok(Self { bounds, options, output, schema, is_schema_chosen: true, ..self.clone() })
    }

    /// The feed of a view, whose rows have `output`. It has no window.
    #[cfg_attr(not(feature = "proto"), allow(unused_variables))]
    pub fn of_view(
        session: &dyn Session,
        (source, version): (TableSource, &str),
        bounds: Bounds,
        options: ChangesOptions,
        (table_schema, output): (IcebergSchema, Output),
    ) -> Self {
        Self {
            name: call_text(&format!("{}@{version}", source.name()), &bounds, &options),
            uuid: None,
            schema: output.schema(),
            is_schema_chosen: true,
            filter_option: vec![],
            #[cfg(feature = "proto")]
            files: crate::storage::Files::new(
                crate::storage::Backend::Stores(
                    session.runtime_env().object_store_registry.clone(),
                ),
                crate::storage::Caches::of(session.config()),
            ),
            source,
            bounds,
            options,
            table_schema,
            output,
        }
    }

    /// The id of the Iceberg schema that the output has.
    pub fn schema_id(&self) -> i32 {
        self.table_schema.schema_id()
    }

    /// Its steps in `table`, which may be a later version than it was bound to.
    pub async fn window<'a>(&self, table: &'a LoadedTable) -> Result<Window<'a>> {
        let resolving = async {
            let mut window = Window::resolve(table, &self.bounds, &self.options).await?;
            self.check(&window)?;
            // Only a `from` that someone typed is worth a request, and no cursor at every poll.
            if self.options.steps == Steps::Commits && !self.bounds.may_rewind {
                window.look_for_transaction().await?;
            }
            Ok(window)
        };
        resolving.await.map_err(|error: Error| error.in_table(table.name()))
    }

    /// This feed with a query's columns, `WHERE` conjuncts and limit pushed into it.
    pub fn query(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conjuncts: &[Conjunct],
        limit: Option<usize>,
    ) -> Result<Query> {
        // A plan may be run by a reader who sees fewer columns than it was made with.
        let mut read = conjuncts.iter().flat_map(|conjunct| column_names(&conjunct.expr));
        if let Some(name) = read.find(|name| self.schema.index_of(name).is_err()) {
            return Err(Error::invalid(format!("the column `{name}` may not be read")));
        }
        let table_columns = self.table_schema.as_struct().fields().to_vec();
        let table_schema = arrow_schema(&table_columns);
        // The policy comes first, so that no expression of the reader's meets a hidden row.
        let policy = self.options.policy.iter().flat_map(|policy| &policy.rows);
        let filter_option =
            policy.chain(&self.filter_option).map(|expr| prepare(session, expr, &table_schema));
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
            viewed: Vec::new(),
            is_restricted: self.options.policy.is_some(),
            doubts_bounds: false,
            filters: Filters {
                filter_option: filter_option.try_collect()?,
                conjuncts: conjuncts.try_collect()?,
            },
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
            .filter_option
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
        window.check_schema(&self.table_schema, &read, &self.named_fields()?)?;
        let Some(policy) = &self.options.policy else { return Ok(()) };
        let ids = policy.fields_read();
        let read = columns.fields().iter().filter(|field| ids.contains(&field.id)).cloned();
        window.check_schema(&self.table_schema, &read.collect_vec(), &ids).map_err(Error::concealed)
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
        for expr in &self.filter_option {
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

/// The part of `schema` that a reader with `options` may name.
fn visible(options: &ChangesOptions, schema: &IcebergSchema) -> Result<IcebergSchema> {
    match &options.policy {
        Some(policy) => policy.visible_in(schema).map(Arc::new),
        None => Ok(schema.clone()),
    }
}

fn call_text(table: &str, bounds: &Bounds, options: &ChangesOptions) -> String {
    let function = if options.shape == Shape::Events { "change_events" } else { "changes" };
    let arguments = [bounds.from.to_string(), bounds.to.to_string(), options.to_string()];
    let arguments = arguments.iter().filter(|argument| !argument.is_empty()).join(", ");
    format!("{function}({table}, {arguments})")
}
