//! Turns chosen columns of rows into bytes that are equal exactly when the values are.
//!
//! NULL equals NULL, NaN equals NaN, 0.0 differs from -0.0, and a map's order matters only if asked.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, UInt32Array, make_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field};
use arrow::row::{RowConverter, Rows, SortField};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use crate::model::{Error, MapOrder, Output, Pairing, Result, path_to_field};

/// The columns of rows that are compared: the output's, then their id if they pair by it.
#[derive(Clone)]
pub(crate) struct ComparedColumns {
    /// How many columns hold values.
    pub width: usize,
    pub has_row_id: bool,
    /// What rows pair by, if they do.
    pub key: Option<Key>,
    pub map_order: MapOrder,
}

impl ComparedColumns {
    pub fn of(output: &Output) -> Result<Self> {
        let width = output.columns.len();
        let key = match &output.pairing {
            Pairing::None => None,
            Pairing::Key(ids) => Some(Key::fields(&output.columns, ids)?),
            Pairing::RowId => Some(Key::columns([width])),
        };
        Ok(Self {
            width,
            has_row_id: output.pairing == Pairing::RowId,
            key,
            map_order: output.map_order,
        })
    }

    /// The fields on which rows must agree to cancel.
    pub fn values(&self) -> Key {
        Key { map_order: self.map_order, ..Key::columns(0..self.width) }
    }

    pub fn column_count(&self) -> usize {
        self.width + usize::from(self.has_row_id)
    }
}

/// Some fields of a batch.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    /// Each field's column, and then its place in each struct.
    paths: Vec<Vec<usize>>,
    map_order: MapOrder,
}

impl Key {
    pub fn columns(indexes: impl IntoIterator<Item = usize>) -> Self {
        Self::of_paths(indexes.into_iter().map(|at| vec![at]).collect())
    }

    fn of_paths(paths: Vec<Vec<usize>>) -> Self {
        Self { paths, map_order: MapOrder::Ignored }
    }

    /// The fields `ids` of batches that have the columns `columns`.
    pub fn fields(columns: &[NestedFieldRef], ids: &[i32]) -> Result<Self> {
        let paths = ids.iter().map(|id| path_to_field(columns, *id)).collect::<Option<_>>();
        paths
            .map(Self::of_paths)
            .ok_or_else(|| Error::bug("a key field is not among the columns read"))
    }

    /// The key's values. A field inside a NULL struct is NULL.
    pub fn arrays(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let descend = |parent: ArrayRef, at: &usize| {
            let child = parent.as_struct().column(*at);
            let nulls = NullBuffer::union(parent.nulls(), child.nulls());
            // The type `Null` takes no mask.
            let nulls = nulls.filter(|_| !child.data_type().is_null());
            Ok(make_array(child.to_data().into_builder().nulls(nulls).build()?))
        };
        self.paths
            .iter()
            .map(|path| path[1..].iter().try_fold(batch.column(path[0]).clone(), descend))
            .collect()
    }

    pub fn encode(&self, batch: &RecordBatch) -> Result<Rows> {
        encode_with(&self.arrays(batch)?, self.map_order)
    }

    /// For each row, which of `count` buckets its key falls in.
    pub(super) fn buckets(&self, batch: &RecordBatch, seed: u64, count: usize) -> Result<Vec<u32>> {
        let hasher = foldhash::quality::FixedState::with_seed(seed);
        let keys = self.encode(batch)?;
        Ok(keys.iter().map(|key| (hasher.hash_one(key.data()) % count as u64) as u32).collect())
    }
}

/// For each row, bytes that are equal only if nothing tells the rows apart, not even a map's order.
pub(crate) fn encode(arrays: &[ArrayRef]) -> Result<Rows> {
    encode_with(arrays, MapOrder::Counts)
}

pub(super) fn encode_with(arrays: &[ArrayRef], order: MapOrder) -> Result<Rows> {
    let arrays: Vec<_> = arrays.iter().map(|array| without_maps(array, order)).try_collect()?;
    let converter = RowConverter::new(
        arrays.iter().map(|array| SortField::new(array.data_type().clone())).collect(),
    )?;
    Ok(converter.convert_columns(&arrays)?)
}

fn has_map(data_type: &DataType) -> bool {
    match data_type {
        DataType::Map(..) => true,
        DataType::List(element) => has_map(element.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_map(field.data_type())),
        _ => false,
    }
}

/// Replaces each map by the list of its entries, which is sorted if their order is ignored.
fn without_maps(array: &ArrayRef, order: MapOrder) -> Result<ArrayRef> {
    let inner = |array: &ArrayRef| without_maps(array, order);
    let field = |array: &ArrayRef| Arc::new(Field::new("", array.data_type().clone(), true));
    let list = |offsets: &_, values: ArrayRef| {
        Ok(Arc::new(ListArray::try_new(
            field(&values),
            Clone::clone(offsets),
            values,
            array.nulls().cloned(),
        )?) as _)
    };
    match array.data_type() {
        data_type if !has_map(data_type) => Ok(array.clone()),
        DataType::List(_) => {
            list(array.as_list::<i32>().offsets(), inner(array.as_list::<i32>().values())?)
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let (first, last) = (map.offsets()[0], map.offsets()[map.len()]);
            let entries = map.entries().slice(first as usize, (last - first) as usize);
            let entries = inner(&(Arc::new(entries) as ArrayRef))?;
            let offsets = arrow::buffer::OffsetBuffer::from_lengths(map.offsets().lengths());
            if order == MapOrder::Counts {
                return list(&offsets, entries);
            }
            let encoded = encode(std::slice::from_ref(&entries))?;
            let mut order = (0..entries.len() as u32).collect_vec();
            for (start, end) in
                map.offsets().iter().map(|offset| (offset - first) as usize).tuple_windows()
            {
                order[start..end].sort_unstable_by_key(|entry| encoded.row(*entry as usize));
            }
            list(&offsets, take(&entries, &UInt32Array::from(order), None)?)
        }
        _ => {
            let children: Vec<_> = array.as_struct().columns().iter().map(inner).try_collect()?;
            Ok(Arc::new(StructArray::try_new(
                children.iter().map(field).collect(),
                children,
                array.nulls().cloned(),
            )?))
        }
    }
}
