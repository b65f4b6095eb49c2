//! The rows that a view's summaries and limits keep, as entries that a destination can keep.
//!
//! An entry's key is a group's columns in Arrow's row format, and its value is the group's whole row in
//! that format, and a CRC-32. The view's `state_layout` names all that those bytes depend on.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use async_stream::try_stream;
use async_trait::async_trait;
use foldhash::HashSet;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;

use super::stages::{Held, Stages, conformed};
use crate::exec::comparable;
use crate::model::{Error, Result};

const ROWS_PER_BATCH: usize = 8192;

/// What a step does about stored state.
#[cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code))]
pub(crate) enum State<'a> {
    Unkept,
    /// Gives all of it, as of the step's end.
    Rebuilt,
    /// Reads it as of the step's start, and gives its changes.
    Kept(&'a mut dyn StateReader),
}

#[async_trait]
pub(crate) trait StateReader: Send {
    /// The values of those of `keys` that `part` has, or without `keys` all of its values.
    async fn read(&mut self, part: usize, keys: Option<&[Vec<u8>]>) -> Result<Vec<Vec<u8>>>;
}

#[cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(dead_code))]
pub(crate) struct StateEntry {
    pub part: usize,
    pub key: Vec<u8>,
    /// `None` removes it.
    pub value: Option<Vec<u8>>,
}

/// New rows of one operator.
pub(super) struct StateChange {
    pub part: usize,
    /// How many of its columns, from the first, are its key.
    pub key_width: usize,
    pub rows: Held,
    /// Of these, the ones that `rows` lack are removed.
    pub touched: Vec<Vec<u8>>,
}

pub(crate) fn damaged() -> Error {
    Error::needs_full_reload("the view's stored state is damaged")
}

/// The distinct keys of `rows`.
pub(super) async fn keys_in<const N: usize>(
    rows: [&Held; N],
    key_width: usize,
) -> Result<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    for held in rows {
        let mut batches = held.rows.read().await;
        while let Some(batch) = batches.try_next().await? {
            keys.extend(keys_of(&batch, key_width)?);
        }
    }
    Ok(keys.into_iter().sorted_unstable().dedup().collect())
}

fn keys_of(batch: &RecordBatch, key_width: usize) -> Result<Vec<Vec<u8>>> {
    if key_width == 0 {
        return Ok(vec![vec![]; batch.num_rows()]);
    }
    Ok(comparable(&batch.columns()[..key_width])?.iter().map(|row| row.data().to_vec()).collect())
}

fn converter(schema: &SchemaRef) -> Result<RowConverter> {
    let fields = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
    Ok(RowConverter::new(fields.collect())?)
}

/// The rows that stored `values` stand for.
pub(super) async fn decode(
    values: &[Vec<u8>],
    schema: &SchemaRef,
    stages: &Stages,
) -> Result<Held> {
    let (converter, rows) = (converter(schema)?, stages.differ.buffer());
    let parser = converter.parser();
    for values in values.chunks(ROWS_PER_BATCH) {
        let parsed = values.iter().map(|value| match value.split_last_chunk() {
            Some((row, sum)) if crc32fast::hash(row).to_le_bytes() == *sum && !row.is_empty() => {
                Ok(parser.parse(row))
            }
            _ => Err(damaged()),
        });
        let columns = converter.convert_rows(parsed.collect::<Result<Vec<_>>>()?)?;
        let batch = RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?;
        rows.push(conformed(&batch, schema)?).await?;
    }
    Held::new(rows, schema).await
}

pub(super) fn entries(changes: Vec<StateChange>) -> BoxStream<'static, Result<Vec<StateEntry>>> {
    Box::pin(try_stream! {
        for StateChange { part, key_width, rows, touched } in changes {
            let (converter, mut gone) = (Arc::new(converter(&rows.schema)?), HashSet::<Vec<u8>>::from_iter(touched));
            let mut batches = rows.rows.read().await;
            while let Some(batch) = batches.try_next().await? {
                let (keys, values) = (keys_of(&batch, key_width)?, converter.convert_columns(batch.columns())?);
                let entries = keys.into_iter().zip(&values).map(|(key, row)| {
                    gone.remove(&key);
                    let value = [row.data(), &crc32fast::hash(row.data()).to_le_bytes()].concat();
                    StateEntry { part, key, value: Some(value) }
                });
                yield entries.collect();
            }
            if !gone.is_empty() {
                yield gone.into_iter().map(|key| StateEntry { part, key, value: None }).collect();
            }
        }
    })
}
