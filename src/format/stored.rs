//! A file's own columns, in any format.

use std::ops::Range;

use arrow::datatypes::{DataType, FieldRef, Fields};
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

/// A field of the file.
#[derive(Clone, PartialEq)]
pub(super) struct StoredField {
    pub id: Option<i32>,
    /// Whether its id comes from the table's name mapping.
    pub is_mapped: bool,
    /// `element`, `key` or `value` for the parts of a list or map, whatever the file calls them.
    pub name: String,
    pub field: FieldRef,
    /// The primitive columns within it, counted from the file's first.
    pub leaves: Range<usize>,
    /// A struct's fields, a list's element, or a map's key and value.
    pub children: Vec<StoredField>,
}

impl StoredField {
    /// Indexes a file's top-level `fields`, which carry any ids under Arrow's usual metadata key.
    pub fn index(fields: &Fields) -> Vec<Self> {
        let mut next_leaf = 0;
        fields.iter().map(|field| Self::new(field, field.name(), &mut next_leaf)).collect()
    }

    /// Whether one of the sorted `leaves` lies within it.
    pub fn holds_any(&self, leaves: &[usize]) -> bool {
        let first = leaves.partition_point(|leaf| *leaf < self.leaves.start);
        leaves.get(first).is_some_and(|leaf| *leaf < self.leaves.end)
    }

    fn new(field: &FieldRef, name: &str, next_leaf: &mut usize) -> Self {
        let named_children = match field.data_type() {
            DataType::Struct(fields) => {
                fields.iter().map(|field| (field, field.name().as_str())).collect()
            }
            DataType::List(element) => vec![(element, "element")],
            DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
                pair.iter().zip(["key", "value"]).collect()
            }
            _ => vec![],
        };
        let first_leaf = *next_leaf;
        let children = named_children
            .into_iter()
            .map(|(child, name)| Self::new(child, name, next_leaf))
            .collect_vec();
        if children.is_empty() {
            *next_leaf += 1;
        }
        Self {
            id: field.metadata().get(PARQUET_FIELD_ID_META_KEY).and_then(|id| id.parse().ok()),
            is_mapped: false,
            name: name.to_owned(),
            field: field.clone(),
            leaves: first_leaf..*next_leaf,
            children,
        }
    }
}
