//! A table's partition specs and name mapping, as plain data.

use std::collections::BTreeMap;

use iceberg::spec::Transform;
use serde::{Deserialize, Serialize};

use super::{ContentFile, PartitionField, TableMetadata};
use crate::model::Value;

/// What a table's metadata says about the columns that its files lack or do not identify.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Layouts {
    pub specs: BTreeMap<i32, Vec<PartitionField>>,
    pub name_mapping: Option<String>,
}

impl Layouts {
    pub fn of(table: &TableMetadata) -> Self {
        Self { specs: table.specs.clone(), name_mapping: table.name_mapping.clone() }
    }

    /// Each partition field of `file`, with its value.
    pub fn partition<'a>(
        &'a self,
        file: &'a ContentFile,
    ) -> impl Iterator<Item = (&'a PartitionField, Option<&'a Value>)> {
        let spec = self.specs.get(&file.partition.spec_id).into_iter().flatten();
        spec.zip(file.partition.values.iter().map(Option::as_ref))
    }

    /// Whether `file` holds equality deletes for every partition.
    pub fn is_global(&self, file: &ContentFile) -> bool {
        self.partition(file).all(|(field, _)| field.transform == Transform::Void)
    }
}
