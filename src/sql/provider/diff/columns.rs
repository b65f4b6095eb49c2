//! The columns in which both sides of a diff are read: matched by name, in the wider of their types.

use std::sync::Arc;

use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, StructType, Type,
};
use itertools::Itertools;

use crate::model::{Error, Result, Side, Sides, is_unknown, promotes};

/// They have the order and the ids of the second side. `names` are those of the sides.
pub(super) fn common_columns(
    names: Sides<&str>,
    columns: Sides<&[NestedFieldRef]>,
) -> Result<Vec<NestedFieldRef>> {
    Matcher { names }.fields("", columns)
}

struct Matcher<'a> {
    names: Sides<&'a str>,
}

impl Matcher<'_> {
    /// `prefix` is the path to the struct that holds them.
    fn fields(
        &self,
        prefix: &str,
        fields: Sides<&[NestedFieldRef]>,
    ) -> Result<Vec<NestedFieldRef>> {
        let find = |side: Side, name: &str| fields[side].iter().find(|field| field.name == name);
        let problems = Side::BOTH.into_iter().filter_map(|side| {
            let own = fields[side].iter().filter(|field| find(side.other(), &field.name).is_none());
            let own = own.map(|field| format!("`{prefix}{}`", field.name)).join(", ");
            (!own.is_empty()).then(|| format!("only {} has {own}", self.names[side]))
        });
        let problems = problems.format(", and ").to_string();
        if !problems.is_empty() {
            return Err(Error::invalid(format!(
                "{problems}; choose the columns to compare with `columns`, or compare a view"
            )));
        }
        let pairs =
            fields.inserts.iter().filter_map(|new| Some((find(Side::Delete, &new.name)?, new)));
        pairs.map(|(old, new)| self.field(prefix, old, new)).collect()
    }

    fn field(&self, prefix: &str, old: &NestedField, new: &NestedField) -> Result<NestedFieldRef> {
        let path = format!("{prefix}{}", new.name);
        let inside = format!("{path}.");
        let kind = match (&*old.field_type, &*new.field_type) {
            (Type::Struct(old), Type::Struct(new)) => {
                let fields = Sides { deletes: old.fields(), inserts: new.fields() };
                Type::Struct(StructType::new(self.fields(&inside, fields)?))
            }
            (Type::List(old), Type::List(new)) => Type::List(ListType::new(self.field(
                &inside,
                &old.element_field,
                &new.element_field,
            )?)),
            (Type::Map(old), Type::Map(new)) => Type::Map(MapType::new(
                self.field(&inside, &old.key_field, &new.key_field)?,
                self.field(&inside, &old.value_field, &new.value_field)?,
            )),
            (old, new) => wider(old, new).ok_or_else(|| {
                let Sides { deletes: a, inserts: b } = self.names;
                Error::invalid(format!(
                    "the column `{path}` is {old} in {a} and {new} in {b}; \
                     cast it in a view, or leave it out with `columns`"
                ))
            })?,
        };
        Ok(Arc::new(NestedField {
            field_type: Box::new(kind),
            required: old.required && new.required,
            initial_default: None,
            write_default: None,
            ..new.clone()
        }))
    }
}

/// A type that holds the values of both, and keeps them apart.
fn wider(old: &Type, new: &Type) -> Option<Type> {
    use PrimitiveType as T;
    if promotes(old, new) {
        return Some(new.clone());
    }
    let old_primitive = old.as_primitive_type()?;
    if is_unknown(new) || promotes(new, old) {
        return Some(old.clone());
    }
    let digits = |kind: &T| match *kind {
        T::Int => Some((10, 0)),
        T::Long => Some((19, 0)),
        T::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
        _ => None,
    };
    let kind = match (old_primitive, new.as_primitive_type()?) {
        (T::Timestamp, T::TimestampNs) | (T::TimestampNs, T::Timestamp) => T::TimestampNs,
        (T::Timestamptz, T::TimestamptzNs) | (T::TimestamptzNs, T::Timestamptz) => T::TimestamptzNs,
        (old, new) => {
            let (old, new) = (digits(old)?, digits(new)?);
            let scale = old.1.max(new.1);
            // A value that does not fit then fails its cast.
            T::Decimal { precision: (old.0.max(new.0) + scale).min(38), scale }
        }
    };
    Some(kind.into())
}
