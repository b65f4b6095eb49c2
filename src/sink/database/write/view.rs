//! The step that brings a view's replica to one version of each of its tables.
//!
//! A primary key cannot be NULL, and a view's derived key may. Such a replica gets one more column,
//! a hash of the key, as its primary key.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::datatypes::Field;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{NestedField, PrimitiveType};
use itertools::Itertools;

use crate::feed::{Cursor, FeedEvent, FeedStep, ViewStep, head_of};
use crate::model::{Bound, Error, Remedy, Result};
use crate::sink::database::replica::row_hashes;
use crate::view::{Point, State, StateEntry, View};

/// No column of a view has this id. It is stored data.
const KEY_HASH_ID: i32 = 1 << 30;
const KEY_HASH: &str = "_key_hash";

#[derive(Clone)]
pub(crate) struct ViewReading {
    pub view: View,
    /// For each table, a commit of the branch `to` at which to end, short of its head.
    pub earlier_heads: Vec<Option<i64>>,
    pub may_adopt: bool,
}

/// A step for a replica, and what it changes in the view's stored state.
pub(crate) struct ViewEvents {
    pub events: BoxStream<'static, Result<FeedEvent>>,
    pub state: BoxStream<'static, Result<Vec<StateEntry>>>,
}

impl ViewReading {
    /// From `cursor`, or else as a reload. `None` if the replica is at `to` already.
    pub async fn step(&self, cursor: Option<&Cursor>, to: &Bound) -> Result<Option<ViewStep>> {
        let mut view = self.view.clone();
        let heads = head_of(&view, to, false).await?.into_iter().zip(&self.earlier_heads);
        let to: Point = heads.map(|(head, earlier)| earlier.or(head)).collect();
        let Some(cursor) = cursor else {
            return ViewStep::new(&view, None, to, true).await.map(Some);
        };
        let has_moved = self.has_moved(cursor)?;
        let from = cursor.point_in(&mut view).await?;
        if from.as_ref() == Some(&to) && !has_moved {
            return Ok(None);
        }
        ViewStep::new(&view, from, to, false).await.map(Some)
    }

    /// Whether a table has another name or place than at `cursor`, which takes adopting.
    fn has_moved(&self, cursor: &Cursor) -> Result<bool> {
        let stored = cursor.check_view(&self.view)?.tables.iter().flatten();
        for (stored, table) in stored.zip(&self.view.tables) {
            let name = table.source.full_name()?;
            let Some(old) = stored.source.as_ref().filter(|old| **old != name) else { continue };
            if self.may_adopt {
                return Ok(true);
            }
            let problem = format!(
                "the replica was made from {old}, not from {name}; sync into another name, \
                 or adopt the replica if the table has moved"
            );
            return Err(Error::invalid(problem).with_remedy(Remedy::Adopt));
        }
        Ok(false)
    }
}

pub(crate) async fn events_of(
    view: &View,
    step: &ViewStep,
    state: State<'_>,
) -> Result<ViewEvents> {
    let (found, mut described) = (step.run(0, false, state).await?, step.described.clone());
    let mut rows = found.rows;
    if view.key_may_be_null {
        let key = with_key_hash(&mut described);
        rows = rows.and_then(move |events| std::future::ready(hashed(&events, &key))).boxed();
    }
    let events =
        stream::iter([Ok(FeedEvent::Begin(described))]).chain(rows.map_ok(FeedEvent::Rows));
    Ok(ViewEvents { events: events.boxed(), state: found.state })
}

/// Makes the hash the key of `step`, and returns the places of the columns that were.
fn with_key_hash(step: &mut FeedStep) -> Vec<usize> {
    let key =
        step.columns.iter().positions(|column| step.key_field_ids.contains(&column.id)).collect();
    step.columns
        .push(NestedField::optional(KEY_HASH_ID, KEY_HASH, PrimitiveType::Binary.into()).into());
    step.key_field_ids = vec![KEY_HASH_ID];
    key
}

fn hashed(events: &RecordBatch, key: &[usize]) -> Result<RecordBatch> {
    let with_hash = |name: &'static str| {
        let rows = events.column(events.schema_ref().index_of(name)?).as_struct();
        let (fields, columns) = (rows.fields(), rows.columns());
        let key = key.iter().map(|at| (fields[*at].clone(), columns[*at].clone())).collect_vec();
        let hashes = row_hashes(&StructArray::from(key))?;
        let field = Arc::new(Field::new(KEY_HASH, hashes.data_type().clone(), true));
        let fields = fields.iter().cloned().chain([field]).collect();
        let rows =
            StructArray::try_new(fields, [columns, &[hashes]].concat(), rows.nulls().cloned())?;
        Ok::<_, Error>((name, Arc::new(rows) as ArrayRef))
    };
    Ok(RecordBatch::try_from_iter([with_hash("before")?, with_hash("after")?])?)
}
