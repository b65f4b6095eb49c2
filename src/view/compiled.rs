//! A view, checked against one version of each of its tables and ready to derive steps from.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, TableScan, ident};
use iceberg::spec::SchemaRef as IcebergSchema;
use itertools::Itertools;

use super::definition::{Definition, ScannedTable, definition_of};
use super::key::{is_never_null, keys_of};
use super::lower::Builder;
use super::node::{Name, Node, Op, Scan};
use super::session::{for_stages, optimized, scans_in};
use super::table_types::table_schema;
use crate::catalog::TableSource;
use crate::exec::LookupCache;
use crate::model::{
    ChangesOptions, Deletes, Error, Output, Pairing, Result, Shape, arrow_field, promotes,
};
use crate::request::{BoundFeed, Bounds, column_names, parse_filter, prepare, substitute};
use crate::table::LoadedTable;

/// It grows whenever the rows of a summary or their bytes come to mean something else.
const STATE_VERSION: u32 = 2;

/// The types of a view's output.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Types {
    OfQuery,
    /// The nearest that a table can have.
    OfTable,
}

#[derive(Clone)]
pub(crate) struct View {
    pub source: TableSource,
    pub options: ChangesOptions,
    /// In the order of their names.
    pub tables: Vec<ViewTable>,
    pub output: Output,
    /// Whether its key was derived, and may have a NULL.
    #[cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code))]
    pub key_may_be_null: bool,
    /// Its columns are those of `columns`, under names of its own.
    pub(super) root: Arc<Node>,
    pub(super) columns: Fields,
    table_schema: IcebergSchema,
    /// For each scan, by its place: what DataFusion planned, all rows of its table, and that table.
    scans: Vec<TableScan>,
    pub(super) feeds: Vec<Arc<BoundFeed>>,
    table_places: Vec<usize>,
    pub(super) state: SessionState,
    /// Whether the plans of its session run on several machines.
    pub is_distributed: bool,
    /// What its follower keeps of its tables' files.
    pub(super) cache: Option<Arc<LookupCache>>,
    types: Types,
}

#[derive(Clone)]
pub(crate) struct ViewTable {
    /// The parts of its name, from the catalog on.
    pub name: Vec<String>,
    pub source: TableSource,
    pub loaded: LoadedTable,
}

impl View {
    /// Plans the view `source` and loads its tables. It reads no manifest.
    pub async fn open(
        source: &TableSource,
        options: &ChangesOptions,
        types: Types,
        state: &SessionState,
    ) -> Result<Self> {
        let opening = Box::pin(Self::compile(source, options, types, state));
        opening.await.map_err(|error| error.in_table(source.name()))
    }

    /// This view of its tables' latest versions. It is planned again only if their columns changed.
    pub async fn reopen(&self, state: &SessionState) -> Result<Self> {
        let mut now = self.state.clone();
        // Tables are loaded once for each start.
        now.mark_start_execution();
        let is_same = |(at, opened): (usize, &ScannedTable)| {
            let (before, loaded) = (&self.tables[self.table_places[at]].loaded, &opened.loaded);
            (before.uuid(), before.current_schema_id())
                == (loaded.uuid(), loaded.current_schema_id())
                && opened.feed.options.policy == self.feeds[at].options.policy
        };
        let opened = definition_of(&self.source)?
            .open(&self.scans, &now)
            .await?
            .into_iter()
            .flatten()
            .collect_vec();
        if !opened.iter().enumerate().all(is_same) {
            let mut state = state.clone();
            state.mark_start_execution();
            return Self::open(&self.source, &self.options, self.types, &state).await;
        }
        let mut view = self.clone();
        for (opened, place) in opened.into_iter().zip(&self.table_places) {
            view.tables[*place].loaded = opened.loaded;
        }
        Ok(view)
    }

    async fn compile(
        source: &TableSource,
        options: &ChangesOptions,
        types: Types,
        state: &SessionState,
    ) -> Result<Self> {
        if options.deletes == Deletes::Keys {
            return Err(Error::invalid("a view's deletes are whole rows; drop `deletes`"));
        }
        let definition: &dyn Definition = &**definition_of(source)?;
        let (plan, state) = definition.plan(state).await?;
        let names = distinct_names(&plan);
        let plan = optimized(plan, &state)?;
        let all = scans_in(&plan)?;
        let opened = all.iter().cloned().zip(definition.open(&all, &state).await?);
        let (scans, opened): (Vec<_>, Vec<_>) =
            opened.filter_map(|(scan, table)| Some((scan, table?))).unzip();
        let (tables, table_places) = tables_of(&opened);

        let place_of = |scan: &TableScan| {
            scans.iter().position(|own| own == scan && Arc::ptr_eq(&own.source, &scan.source))
        };
        let mut builder = Builder::new(&place_of);
        let lowered = builder.lower(&plan)?;
        let mut root = lowered.node;
        root.scans().try_for_each(|scan| check_columns(scan, &opened[scan.at]))?;
        let field = |(name, own): (&String, &Name)| {
            Ok::<_, Error>(root.schema.field_with_name(own)?.clone().with_name(name))
        };
        let fields: Fields =
            names.iter().zip(&lowered.columns).map(field).collect::<Result<Vec<Field>>>()?.into();
        let table_schema = Arc::new(table_schema(&fields)?);

        let identifiers = |scan: &Scan| identifiers_of(scan, &opened[scan.at]);
        let named = |own: &Name| {
            lowered.columns.iter().position(|column| column == own).map(|at| names[at].clone())
        };
        let keys = keys_of(&root, &identifiers)
            .into_iter()
            .filter_map(|key| key.iter().unique().map(named).collect());
        let mut output = output_of(options, &table_schema, keys)?;

        let is_required = |scan: &Scan, name: &str| {
            let columns = &opened[scan.at].feed.output.columns;
            columns.iter().any(|column| column.name == name && column.required)
        };
        let may_be_null =
            |id: &i32| !is_never_null(&root, &lowered.columns[*id as usize - 1], &is_required);
        let key_may_be_null = matches!(&output.pairing, Pairing::Key(ids) if options.key.is_none() && ids.iter().any(may_be_null));

        if let Some(text) = &options.filter {
            let schema = Arc::new(Schema::new(fields.clone()));
            for conjunct in parse_filter(&state, text, &schema)? {
                let own = |column: &datafusion::common::Column| {
                    Ok(ident(&lowered.columns[schema.index_of(&column.name)?]))
                };
                let conjunct = substitute(prepare(&state, &conjunct, &schema)?, own)?;
                root = builder.node(Op::Filter(conjunct.into()), [root])?;
            }
        }
        let places = output.columns.iter().map(|column| column.id as usize - 1).collect_vec();
        let chosen = places.iter().map(|at| (format!("column {at}"), ident(&lowered.columns[*at])));
        let root = builder.project(root, chosen.collect())?;
        let columns: Fields = match types {
            Types::OfQuery => places.iter().map(|at| fields[*at].clone()).collect(),
            Types::OfTable => output.columns.iter().map(|column| arrow_field(column)).collect(),
        };
        output.view_columns = Some(columns.clone());
        output.check_names()?;
        let state = for_stages(state, &root);
        Ok(Self {
            source: source.clone(),
            options: options.clone(),
            feeds: opened.into_iter().map(|opened| opened.feed).collect(),
            is_distributed: false,
            cache: None,
            tables,
            output,
            key_may_be_null,
            root,
            columns,
            table_schema,
            scans,
            table_places,
            state,
            types,
        })
    }

    pub fn with_cache(self, cache: Option<Arc<LookupCache>>) -> Self {
        Self { cache, ..self }
    }

    /// Its feed between `bounds`.
    pub fn feed(&self, bounds: Bounds) -> Result<BoundFeed> {
        let version =
            checksum(&[self.query_fingerprint()?, self.columns_fingerprint(), self.table_ids()]);
        let (options, columns) =
            (self.options.clone(), (self.table_schema.clone(), self.output.clone()));
        Ok(BoundFeed::of_view(
            &self.state,
            (self.source.clone(), &version),
            bounds,
            options,
            columns,
        ))
    }

    /// The session that it runs in.
    pub fn session(&self) -> &SessionState {
        &self.state
    }

    /// Whether an access hook hides a part of one of its tables.
    pub fn is_restricted(&self) -> bool {
        self.feeds.iter().any(|feed| feed.options.policy.is_some())
    }

    /// A checksum of its text. It is stored data.
    pub fn query_fingerprint(&self) -> Result<String> {
        Ok(checksum(&[definition_of(&self.source)?.text()]))
    }

    /// A checksum of the ids and types of the columns that it reads. It is stored data.
    pub fn columns_fingerprint(&self) -> String {
        let fields = self.root.scans().flat_map(|scan| {
            let (table, feed) = (self.table_of(scan).name.join("."), &self.feeds[scan.at]);
            let read = feed.output.columns.iter().filter(|field| reads(scan, &field.name));
            read.map(move |field| format!("{table} {} {}", field.name, shape(field))).collect_vec()
        });
        checksum(&fields.sorted().dedup().collect_vec())
    }

    fn table_ids(&self) -> String {
        self.tables.iter().map(|table| table.loaded.versioned_name(0)).join(" ")
    }

    /// What its stored state is the state of, unless it has none.
    #[cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code))]
    pub fn state_layout(&self) -> Option<String> {
        let derived = self.root.derived();
        let keepers = derived
            .into_iter()
            .filter(|node| node.summary().is_some() || node.rows_to_keep().is_some());
        let plans = keepers
            .flat_map(Node::all)
            .map(|node| format!("{} {:?} {:?}", node.id, node.op.describe(), node.types()));
        let plans = plans.collect_vec();
        (!plans.is_empty())
            .then(|| format!("{STATE_VERSION}-{}-{}", arrow::ARROW_VERSION, checksum(&plans)))
    }

    pub(super) fn table_at(&self, scan: &Scan) -> usize {
        self.table_places[scan.at]
    }

    pub(super) fn table_of(&self, scan: &Scan) -> &ViewTable {
        &self.tables[self.table_at(scan)]
    }
}

fn checksum(parts: &[String]) -> String {
    format!("{:08x}", crc32fast::hash(parts.join("\n").as_bytes()))
}

/// The ids and types within `field`.
fn shape(field: &iceberg::spec::NestedField) -> String {
    let inner = crate::model::child_fields(&field.field_type);
    let inner = inner.iter().map(|inner| format!("{} {}", inner.name, shape(inner))).join(",");
    let kind = field.field_type.as_primitive_type().map(ToString::to_string).unwrap_or_default();
    format!("{} {kind}({inner})", field.id)
}

/// The plan's names. A repeated one gets a number, as it does in a subquery.
fn distinct_names(plan: &LogicalPlan) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for field in plan.schema().fields() {
        let numbered = (1..).map(|number| format!("{}:{number}", field.name()));
        let free =
            [field.name().clone()].into_iter().chain(numbered).find(|name| !names.contains(name));
        names.extend(free);
    }
    names
}

/// The distinct tables, and which of them each scan reads.
fn tables_of(scans: &[ScannedTable]) -> (Vec<ViewTable>, Vec<usize>) {
    let identity = |scan: &ScannedTable| (scan.name.clone(), scan.loaded.uuid().map(str::to_owned));
    let distinct = scans
        .iter()
        .unique_by(|scan| identity(scan))
        .sorted_by_key(|scan| &scan.name)
        .collect_vec();
    let place = |scan| distinct.iter().position(|table| identity(table) == identity(scan));
    let table = |scan: &&ScannedTable| ViewTable {
        name: scan.name.clone(),
        source: scan.feed.source.clone(),
        loaded: scan.loaded.clone(),
    };
    (distinct.iter().map(table).collect(), scans.iter().filter_map(place).collect())
}

fn reads(scan: &Scan, column: &str) -> bool {
    scan.columns.iter().any(|(_, field)| field.name() == column)
        || scan.filters.iter().any(|filter| column_names(filter).contains(&column))
}

/// Checks that the table still has the columns that `scan` was planned with, and may show them.
fn check_columns(scan: &Scan, table: &ScannedTable) -> Result<()> {
    let latest = table.loaded.schema(table.loaded.current_schema_id())?;
    let planned = scan.columns.iter().map(|(_, field)| field.name().as_str());
    for name in planned.chain(scan.filters.iter().flat_map(column_names)) {
        let field = table.feed.output.columns.iter().find(|field| field.name == name);
        let fits = field.is_some_and(|field| {
            latest
                .field_by_id(field.id)
                .is_some_and(|latest| promotes(&latest.field_type, &field.field_type))
        });
        if !fits {
            let problem = format!(
                "the column `{name}` was dropped or widened since the view was made, or may not be read; make the view again"
            );
            return Err(Error::invalid(problem).in_table(table.loaded.name()));
        }
    }
    Ok(())
}

/// The scan's columns for its table's identifier fields, if it has all of them.
fn identifiers_of(scan: &Scan, table: &ScannedTable) -> Option<Vec<Name>> {
    let schema = table.loaded.schema(table.feed.schema_id()).ok()?;
    let own = |id| {
        let name = &schema.as_struct().field_by_id(id)?.name;
        scan.columns.iter().find(|(_, field)| field.name() == name).map(|(own, _)| own.clone())
    };
    schema
        .identifier_field_ids()
        .sorted()
        .map(own)
        .collect::<Option<Vec<_>>>()
        .filter(|key| !key.is_empty())
}

/// The first of `keys` that lies in the output stands in for a table's identifier fields.
fn output_of(
    options: &ChangesOptions,
    schema: &IcebergSchema,
    mut keys: impl Iterator<Item = Vec<String>>,
) -> Result<Output> {
    let is_wanted = options.updates.unwrap_or(options.shape == Shape::Events);
    if options.key.is_some() || !is_wanted {
        return Output::bind(options, schema, false);
    }
    let unpaired = Output::bind(&options.clone().with_updates(false), schema, false)?;
    let is_plain = |name: &String| {
        unpaired.columns.iter().any(|field| field.name == *name && field.field_type.is_primitive())
    };
    match keys.find(|key| !key.is_empty() && key.iter().all(is_plain)) {
        Some(key) => Output::bind(&options.clone().with_key(key), schema, false),
        None if options.updates.is_none() => Ok(unpaired),
        None => Err(Error::invalid(
            "`updates => true` needs a key, and the view's query shows none; pass `key => 'column, ...'`",
        )),
    }
}
