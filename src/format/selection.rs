//! Which columns a scan reads, and which rows it may leave out.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use iceberg::spec::NestedFieldRef;

use crate::model::{PruningPredicate, arrow_schema, ordered_type};

/// The columns to read, and a test whose failing rows may be left out.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub fields: Vec<NestedFieldRef>,
    pub schema: SchemaRef,
    pub(super) test: PruningPredicate,
    /// Those of `fields` that `test` reads.
    pub(super) tested: Vec<NestedFieldRef>,
    /// The ids of the text fields that may come packed.
    pub(super) packed: Vec<i32>,
}

impl Selection {
    pub fn new(fields: Vec<NestedFieldRef>) -> Self {
        Self {
            schema: arrow_schema(&fields),
            fields,
            test: PruningPredicate::ALWAYS,
            tested: vec![],
            packed: vec![],
        }
    }

    /// Gives the string columns that `is_chosen` picks as views into their pages, which saves a copy.
    pub fn with_views(mut self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let fields =
            self.schema.fields().iter().map(|field| viewed_if(field, is_chosen(field.name())));
        self.schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        self
    }

    /// Lets the string columns that `is_chosen` picks come in a dictionary, from a file that has a small one.
    pub fn with_packed_text(mut self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let fields = self.fields.iter().zip(self.schema.fields());
        let chosen = fields.filter(|(field, arrow)| {
            *arrow.data_type() == DataType::Utf8 && is_chosen(&field.name)
        });
        self.packed = chosen.map(|(field, _)| field.id).collect();
        self
    }

    /// Its columns at `indexes`, of every row.
    pub fn of_columns(&self, indexes: &[usize]) -> Self {
        let fields = indexes.iter().map(|at| self.fields[*at].clone()).collect();
        let columns = indexes.iter().map(|at| self.schema.fields()[*at].clone());
        Self { schema: Arc::new(Schema::new(columns.collect::<Fields>())), ..Self::new(fields) }
    }

    /// Other `fields`, under the same test.
    pub fn with_test_on(&self, fields: Vec<NestedFieldRef>) -> Self {
        Self::new(fields).with_test(self.test.clone())
    }

    pub fn may_skip_rows(&self) -> bool {
        !self.tested.is_empty()
    }

    /// The ids of the fields that it wants as views.
    pub(super) fn viewed_ids(&self) -> HashSet<i32> {
        let fields = self.fields.iter().zip(self.schema.fields());
        let viewed = fields.filter(|(_, arrow)| *arrow.data_type() == DataType::Utf8View);
        viewed.map(|(field, _)| field.id).collect()
    }

    pub fn with_test(mut self, test: PruningPredicate) -> Self {
        let ids = test.field_ids();
        let tested = self
            .fields
            .iter()
            .filter(|field| ids.contains(&field.id) && ordered_type(field).is_some());
        self.tested = tested.cloned().collect();
        Self { test, ..self }
    }
}

pub(crate) fn viewed_if(field: &FieldRef, is_viewed: bool) -> FieldRef {
    if is_viewed && *field.data_type() == DataType::Utf8 {
        return Arc::new(Field::clone(field).with_data_type(DataType::Utf8View));
    }
    field.clone()
}
