//! Tiny batches for this folder's tests: `"1a 2b"` is the rows (1, 'a') and (2, 'b').

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use futures::TryStreamExt;
use itertools::Itertools;

use super::keys::{ComparedColumns, Key};
use crate::exec::runtime::{Resources, SpillBuffer, SpillBuffers};
use crate::model::Sides;

pub fn batch(rows: &str) -> RecordBatch {
    let rows = rows.split_whitespace().map(|row| row.split_at(1));
    let ids: Int64Array = rows.clone().map(|(id, _)| id.parse::<i64>().ok()).collect();
    let names = StringArray::from_iter_values(rows.map(|(_, name)| name).collect_vec());
    let columns = [("id", Arc::new(ids) as ArrayRef, true), ("name", Arc::new(names), true)];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

pub fn text(batches: &[RecordBatch]) -> String {
    let rows = batches.iter().flat_map(|batch| {
        let ids = batch.column(0).as_primitive::<Int64Type>().iter();
        let ids = ids.map(|id| id.map_or("_".to_owned(), |id| id.to_string()));
        ids.zip(batch.column(1).as_string::<i32>()).map(|(id, name)| id + name.unwrap())
    });
    rows.sorted().join(" ")
}

pub async fn buffers(resources: &Resources, lost: &str, gained: &str) -> Sides<SpillBuffer> {
    let sides = SpillBuffers::sides(resources);
    sides.deletes.push(batch(lost)).await.unwrap();
    sides.inserts.push(batch(gained)).await.unwrap();
    sides
}

pub async fn contents(buffer: &SpillBuffer) -> String {
    text(&buffer.read().await.try_collect::<Vec<_>>().await.unwrap())
}

pub fn keyed_by_id() -> ComparedColumns {
    ComparedColumns {
        width: 2,
        key: Some(Key::columns([0])),
        has_row_id: false,
        map_order: Default::default(),
    }
}
