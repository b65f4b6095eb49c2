//! A table's partition specs, name mapping and schemas, as plain data.

use std::collections::BTreeMap;

use iceberg::spec::{SchemaRef, Transform};
use serde::{Deserialize, Serialize};

use super::{ContentFile, PartitionField, TableMetadata};
use crate::model::Value;

/// What a table's metadata says about the columns that its files lack or do not identify.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Layouts {
    pub specs: BTreeMap<i32, Vec<PartitionField>>,
    pub name_mapping: Option<String>,
    /// By id. They name the columns of files without field ids, if there is no name mapping.
    pub schemas: BTreeMap<i32, SchemaRef>,
}

impl Layouts {
    pub fn of(table: &TableMetadata) -> Self {
        let schemas = table.schemas.iter().filter(|_| table.name_mapping.is_none());
        let schemas = schemas.filter_map(|(id, schema)| Some((*id, schema.as_ref().ok()?.clone())));
        Self {
            specs: table.specs.clone(),
            name_mapping: table.name_mapping.clone(),
            schemas: schemas.collect(),
        }
    }

    /// Each partition field of `file` whose value is known, with that value.
    pub fn partition<'a>(
        &'a self,
        file: &'a ContentFile,
    ) -> impl Iterator<Item = (&'a PartitionField, Option<&'a Value>)> {
        let spec = self.specs.get(&file.partition.spec_id).into_iter().flatten();
        let fields = spec.zip(file.partition.values.iter().map(Option::as_ref)).enumerate();
        fields.filter(|(at, _)| !file.partition.unknown.contains(at)).map(|(_, field)| field)
    }

    /// Whether `file` holds equality deletes for every partition.
    pub fn is_global(&self, file: &ContentFile) -> bool {
        file.partition.is_known()
            && self.partition(file).all(|(field, _)| field.transform == Transform::Void)
    }
}
