//! A feed's options bound to a table's schema, and the output schema that follows.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema as ArrowSchema, SchemaRef, TimeUnit};
use iceberg::spec::{NestedFieldRef, Schema, Type};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::field_ids::{field_with_ids, struct_with_ids};
use super::{ChangesOptions, Deletes, Dialect, Error, Result, Shape, arrow_field, one_of};

/// What makes a delete and an insert one update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Pairing {
    None,
    /// Equal values of these fields, which may lie inside structs.
    Key(Vec<i32>),
    RowId,
}

/// Whether maps with the same entries in another order differ. A query can tell them apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum MapOrder {
    #[default]
    Ignored,
    Counts,
}

/// A column that the feed adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    ChangeType,
    Ordinal,
    SnapshotId,
    Version,
    Timestamp,
    DeleteKey,
    Before,
    After,
}

/// Which columns a feed watches, and how it lays out and labels its rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub columns: Vec<NestedFieldRef>,
    pub pairing: Pairing,
    pub deletes: Deletes,
    pub dialect: Dialect,
    pub shape: Shape,
    pub map_order: MapOrder,
    /// A view's `columns` in their own types, which Iceberg may lack.
    #[serde(skip)]
    pub view_columns: Option<Fields>,
}

impl Output {
    pub fn bind(options: &ChangesOptions, schema: &Schema, has_row_ids: bool) -> Result<Self> {
        let all = schema.as_struct().fields();
        let columns = match &options.columns {
            None => all.to_vec(),
            Some(names) => {
                let choices =
                    all.iter().map(|field| (field.name.clone(), field.clone())).collect_vec();
                find_all("columns", names, &choices)?
            }
        };
        Ok(Output {
            pairing: pairing(options, schema, &columns, has_row_ids)?,
            columns,
            deletes: options.deletes,
            dialect: options.dialect,
            shape: options.shape,
            map_order: MapOrder::Ignored,
            view_columns: None,
        })
    }

    /// The first table column that has the name of a change column.
    pub fn taken_label(&self) -> Option<&str> {
        let labels = self.labels();
        let mut names = self.table_columns().iter().map(|field| field.name.as_str());
        names.find(|name| labels.iter().any(|(label, _)| label == name))
    }

    /// Checks that no table column has the name of a change column.
    pub fn check_names(&self) -> Result<()> {
        match self.taken_label() {
            Some(name) => Err(Error::invalid(format!(
                "the table's column `{name}` has the name of a change column; \
                 leave it out with `columns`, or use change_events()"
            ))),
            None => Ok(()),
        }
    }

    /// The table's columns that open the output schema. Events hold theirs in structs.
    pub fn table_columns(&self) -> &[NestedFieldRef] {
        match self.shape {
            Shape::Rows => &self.columns,
            Shape::Events => &[],
        }
    }

    /// The columns that follow [`Self::table_columns`].
    pub fn labels(&self) -> Vec<(&'static str, Label)> {
        let mut labels = match (self.shape, self.dialect) {
            (Shape::Rows, Dialect::Iceberg) => vec![
                ("_change_type", Label::ChangeType),
                ("_change_ordinal", Label::Ordinal),
                ("_commit_snapshot_id", Label::SnapshotId),
                ("_commit_timestamp", Label::Timestamp),
            ],
            (Shape::Rows, Dialect::Spark) => vec![
                ("_change_type", Label::ChangeType),
                ("_commit_version", Label::Version),
                ("_commit_timestamp", Label::Timestamp),
            ],
            (Shape::Events, _) => vec![
                ("op", Label::ChangeType),
                ("before", Label::Before),
                ("after", Label::After),
                ("snapshot", Label::SnapshotId),
                ("ts", Label::Timestamp),
                ("ordinal", Label::Ordinal),
            ],
        };
        if self.deletes == Deletes::Keys {
            labels.push(("_delete_key", Label::DeleteKey));
        }
        labels
    }

    /// The dotted name of a key field.
    pub fn name_of(&self, field_id: i32) -> String {
        let found = key_candidates(&self.columns).into_iter().find(|(_, id)| *id == field_id);
        found.map(|(name, _)| name).unwrap_or_default()
    }

    /// The position of `label` in the output schema.
    pub fn position(&self, label: Label) -> Option<usize> {
        let at = self.labels().iter().position(|(_, other)| *other == label)?;
        Some(self.table_columns().len() + at)
    }

    pub fn schema(&self) -> SchemaRef {
        let of_table = || self.columns.iter().map(|field| arrow_field(field)).collect();
        let row: Fields = self.view_columns.clone().unwrap_or_else(of_table);
        let labels = self.labels().into_iter().map(|(name, label)| match label {
            Label::ChangeType => Field::new(name, DataType::Utf8, false),
            Label::Ordinal => Field::new(name, DataType::Int32, false),
            Label::SnapshotId | Label::Version => Field::new(name, DataType::Int64, false),
            Label::Timestamp => Field::new(
                name,
                DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                false,
            ),
            Label::DeleteKey => Field::new(name, DataType::new_list(DataType::Utf8, true), true),
            Label::Before | Label::After => Field::new_struct(name, row.clone(), true),
        });
        let table = row.iter().take(self.table_columns().len()).map(|field| Field::clone(field));
        Arc::new(ArrowSchema::new(table.chain(labels).collect::<Fields>()))
    }

    /// [`Self::schema`] with the ids of the table's fields, which SQL's types are better without.
    pub fn schema_with_field_ids(&self) -> SchemaRef {
        let rows = [self.position(Label::Before), self.position(Label::After)];
        let schema = self.schema();
        let fields = schema.fields().iter().enumerate().map(|(at, field)| {
            if let Some(column) = self.table_columns().get(at) {
                field_with_ids(field, column)
            } else if rows.contains(&Some(at)) {
                field.as_ref().clone().with_data_type(struct_with_ids(field, &self.columns))
            } else {
                field.as_ref().clone()
            }
        });
        Arc::new(ArrowSchema::new(fields.collect::<Fields>()))
    }
}

fn pairing(
    options: &ChangesOptions,
    schema: &Schema,
    columns: &[NestedFieldRef],
    has_row_ids: bool,
) -> Result<Pairing> {
    let asked = options.key.is_some() || options.updates == Some(true);
    if asked && options.deletes == Deletes::Keys {
        return Err(Error::invalid(
            "`deletes => 'keys'` cannot pair updates; drop it, or drop `key` and `updates`",
        ));
    }
    if asked && options.updates == Some(false) {
        return Err(Error::invalid(
            "`key` pairs updates, which `updates => false` forbids; drop one",
        ));
    }
    let implied = options.shape == Shape::Events && options.deletes == Deletes::Rows;
    if !(asked || (implied && options.updates.is_none())) {
        return Ok(Pairing::None);
    }
    let candidates = key_candidates(schema.as_struct().fields());
    let key = match &options.key {
        Some(names) => find_all("key", names, &candidates)?,
        None => schema.identifier_field_ids().sorted().collect(),
    };
    let watched = key_candidates(columns);
    if let Some(id) = key.iter().find(|id| !watched.iter().any(|(_, other)| other == *id)) {
        let name = schema.name_by_field_id(*id).unwrap_or_default();
        return Err(Error::invalid(format!(
            "the key column `{name}` is outside `columns`; add it there, or pair by another `key`"
        )));
    }
    match (key.is_empty(), has_row_ids, asked) {
        (false, ..) => Ok(Pairing::Key(key)),
        (true, true, _) => Ok(Pairing::RowId),
        (true, false, false) => Ok(Pairing::None),
        (true, false, true) => Err(Error::invalid(
            "`updates => true` needs a key, and the table has neither identifier fields \
             nor v3 row ids; pass `key => 'column, ...'`",
        )),
    }
}

/// The dotted name and id of each field that is not inside a list or map.
fn key_candidates(fields: &[NestedFieldRef]) -> Vec<(String, i32)> {
    let mut found = fields.iter().map(|field| (field.name.clone(), field.id)).collect_vec();
    for field in fields {
        if let Type::Struct(record) = &*field.field_type {
            let inner = key_candidates(record.fields()).into_iter();
            found.extend(inner.map(|(name, id)| (format!("{}.{name}", field.name), id)));
        }
    }
    found
}

/// The choices that `names` name: exactly, or else in another letter case.
fn find_all<T: Clone>(option: &str, names: &[String], choices: &[(String, T)]) -> Result<Vec<T>> {
    let find = |name: &String| {
        if let Some(exact) = choices.iter().position(|(choice, _)| choice == name) {
            return Ok(exact);
        }
        let alike =
            choices.iter().positions(|(choice, _)| choice.to_lowercase() == name.to_lowercase());
        alike.exactly_one().map_err(|_| {
            let valid = one_of(name, choices.iter().map(|(choice, _)| choice));
            Error::invalid(format!("`{option}` names an unknown column `{name}`; {valid}"))
        })
    };
    let found: Vec<usize> = names.iter().map(find).try_collect()?;
    if found.is_empty() {
        return Err(Error::invalid(format!("`{option}` is empty; name at least one column")));
    }
    if let Some(twice) = found.iter().duplicates().next() {
        return Err(Error::invalid(format!("`{option}` names `{}` twice", choices[*twice].0)));
    }
    Ok(found.into_iter().map(|at| choices[at].1.clone()).collect())
}
