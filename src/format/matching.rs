//! Matches a file's columns to the wanted ones by field id, at every depth.
//!
//! A field that the file lacks takes its identity partition value, else its initial default,
//! else NULL. If it is required, that NULL is an error.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashMap;
use iceberg::metadata_columns::{RESERVED_FIELD_ID_POS, RESERVED_FIELD_ID_ROW_ID};
use iceberg::spec::{NestedField, NestedFieldRef, Transform, Type};
use itertools::Itertools;

use super::constants::{default_value, single};
use super::convert::{Conversion, Source, is_readable};
use super::stored::StoredField;
use crate::model::{Value, arrow_type, is_unknown};
use crate::table::{Content, ContentFile, Layouts};

/// Matches one file's fields, and gathers the leaf columns to decode.
pub(super) struct Matcher<'a> {
    /// Identity partition values by source field id.
    constants: Vec<(i32, Option<&'a Value>)>,
    /// The source field ids of those that the manifest left out.
    unknown_constants: Vec<i32>,
    file: &'a ContentFile,
    pub leaves: Vec<usize>,
}

impl<'a> Matcher<'a> {
    pub fn new(file: &'a ContentFile, layouts: &'a Layouts) -> Self {
        let identities = layouts.partition(file).filter(|(field, _)| {
            file.content == Content::Data && field.transform == Transform::Identity
        });
        let constants = identities.filter_map(|(field, value)| Some((field.source_id?, value)));
        let spec = layouts.specs.get(&file.partition.spec_id);
        let unknown = file.partition.unknown.iter().filter_map(|at| spec?.get(*at));
        let unknown = unknown.filter(|field| field.transform == Transform::Identity);
        let unknown_constants = unknown.filter_map(|field| field.source_id).collect();
        Self { constants: constants.collect(), unknown_constants, file, leaves: Vec::new() }
    }

    /// The stored field that holds the field `id`. A partition value goes before the name mapping.
    pub fn find(&self, stored: &[StoredField], id: i32) -> Option<usize> {
        stored.iter().position(|field| self.id_of(field) == Some(id))
    }

    fn id_of(&self, field: &StoredField) -> Option<i32> {
        let is_constant = |id: &i32| self.constants.iter().any(|(other, _)| other == id);
        field.id.filter(|id| !(field.is_mapped && is_constant(id)))
    }

    pub fn sources(
        &mut self,
        wanted: &[NestedFieldRef],
        stored: &[StoredField],
    ) -> Result<Vec<Source>, ArrowError> {
        // Of fields with one id, the first counts.
        let places = stored.iter().enumerate().rev();
        let places: HashMap<i32, usize> =
            places.filter_map(|(at, field)| Some((self.id_of(field)?, at))).collect();
        let found = wanted.iter().map(|field| places.get(&field.id).copied()).collect_vec();
        // The decoder gives the chosen columns in the file's order.
        let decoded = found.iter().flatten().sorted().dedup().collect_vec();
        let index = |at: usize| decoded.partition_point(|other| **other < at);
        let source = |(field, found): (&NestedFieldRef, &Option<usize>)| match (field.id, *found) {
            (RESERVED_FIELD_ID_POS, None) => Ok(Source::Position),
            (RESERVED_FIELD_ID_ROW_ID, found) => {
                self.leaves.extend(found.into_iter().flat_map(|at| stored[at].leaves.clone()));
                Ok(Source::RowId { stored: found.map(index), first: self.file.first_row_id })
            }
            (_, Some(at)) => Ok(Source::Column(index(at), self.conversion(field, &stored[at])?)),
            (_, None) => self.missing(field).map(Source::Constant),
        };
        wanted.iter().zip(&found).map(source).collect()
    }

    fn conversion(
        &mut self,
        wanted: &NestedField,
        stored: &StoredField,
    ) -> Result<Conversion, ArrowError> {
        let conversion = match (&*wanted.field_type, stored.field.data_type(), &stored.children[..])
        {
            (Type::Struct(record), DataType::Struct(_), children) => {
                let before = self.leaves.len();
                let sources = self.sources(record.fields(), children)?;
                if self.leaves.len() == before {
                    // Only a stored field tells which structs are NULL.
                    self.leaves.extend(children.first().unwrap_or(stored).leaves.clone());
                }
                Conversion::Struct(sources)
            }
            (Type::List(list), DataType::List(_), [element]) => {
                Conversion::List(self.conversion(&list.element_field, element)?.into())
            }
            (Type::Map(map), DataType::Map(..), [key, value]) => Conversion::Map {
                key: self.conversion(&map.key_field, key)?.into(),
                value: self.conversion(&map.value_field, value)?.into(),
            },
            (Type::Variant(_), DataType::Struct(parts), _) if parts.find("metadata").is_some() => {
                self.leaves.extend(stored.leaves.clone());
                Conversion::Variant
            }
            (kind, ..) if is_unknown(kind) => {
                self.leaves.extend(stored.leaves.clone());
                Conversion::Null
            }
            (kind @ Type::Primitive(_), from, []) if is_readable(from, &arrow_type(kind)) => {
                self.leaves.extend(stored.leaves.clone());
                Conversion::Primitive
            }
            (kind, from, _) => {
                return Err(ArrowError::SchemaError(format!(
                    "`{}` is stored as {from}, which is not a {kind}",
                    wanted.name
                )));
            }
        };
        Ok(conversion)
    }

    /// The value of a field that the file lacks.
    pub fn missing(&self, field: &NestedField) -> Result<ArrayRef, ArrowError> {
        let constant = self.constants.iter().find(|(id, _)| *id == field.id);
        let has_value = constant.is_some() || field.initial_default.is_some();
        if self.file.content != Content::Data || (field.required && !has_value) {
            return Err(ArrowError::SchemaError(format!(
                "it lacks the required column `{}`",
                field.name
            )));
        }
        if self.unknown_constants.contains(&field.id) {
            let problem =
                format!("neither it nor its manifest holds the partition column `{}`", field.name);
            return Err(ArrowError::SchemaError(problem));
        }
        match constant {
            Some((_, value)) => single(field, *value),
            None => default_value(field, field.initial_default.as_ref()),
        }
    }
}
