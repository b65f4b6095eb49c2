//! Tells whether a table holds just the given rows, by their fingerprints. It writes nothing.

use std::sync::Arc;

use arrow::array::{ArrayRef, LargeBinaryArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use futures::stream::BoxStream;
use futures::{TryStreamExt, try_join};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::session::{Session, failed};
use super::types::Cells;
use crate::exec::Sketch;
use crate::model::{MapOrder, Result, Side};
use crate::sink::database::replica::{Column, Rows, Target, name_list};

/// Rows are fingerprinted in blocks of about this size, which stay in the processor's cache.
const BLOCK_BYTES: usize = 256 << 10;

pub(super) async fn holds(
    session: &mut Session,
    target: &Target,
    columns: &[&Column],
    mut expected: BoxStream<'_, Result<Rows>>,
) -> Result<bool> {
    let sketch = Arc::new(Sketch::new(columns.len(), MapOrder::Ignored, 0));
    let select = format!("SELECT {} FROM {}", name_list(columns), target.sql());
    let [stored, mut given] = Side::BOTH.map(|side| Block::new(&sketch, side, columns.len()));
    let of_stored =
        async { session.call(move |database| Ok(scan(database, &select, stored))).await? };
    let of_given = async {
        while let Some(rows) = expected.try_next().await? {
            let cells = Cells::of_each_column(&rows)?;
            for row in 0..rows.count {
                given.push(|at| Ok(cells[at].get(row)))?;
            }
        }
        given.flush()
    };
    try_join!(of_stored, of_given)?;
    Ok(sketch.imbalance().suspect_share() == 0.0)
}

fn scan(database: &Connection, select: &str, mut block: Block) -> Result<()> {
    let mut statement = database.prepare(select).map_err(failed)?;
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next().map_err(failed)? {
        block.push(|at| row.get_ref(at))?;
    }
    block.flush()
}

/// Rows of one side on their way into the sketch. A cell is its storage class, then its value.
struct Block {
    sketch: Arc<Sketch>,
    side: Side,
    /// For each column, its cells and their offsets.
    columns: Vec<(Vec<u8>, Vec<i64>)>,
    bytes: usize,
}

impl Block {
    fn new(sketch: &Arc<Sketch>, side: Side, width: usize) -> Self {
        Self { sketch: sketch.clone(), side, columns: vec![(vec![], vec![0]); width], bytes: 0 }
    }

    fn push<'a>(&mut self, cell: impl Fn(usize) -> rusqlite::Result<ValueRef<'a>>) -> Result<()> {
        for (at, (bytes, offsets)) in self.columns.iter_mut().enumerate() {
            let start = bytes.len();
            let mut append = |class: u8, value: &[u8]| {
                bytes.push(class);
                bytes.extend_from_slice(value);
            };
            match cell(at).map_err(failed)? {
                ValueRef::Null => append(0, &[]),
                ValueRef::Integer(number) => append(1, &number.to_le_bytes()),
                ValueRef::Real(number) => append(2, &number.to_le_bytes()),
                ValueRef::Text(text) => append(3, text),
                ValueRef::Blob(blob) => append(4, blob),
            }
            offsets.push(bytes.len() as i64);
            self.bytes += bytes.len() - start + size_of::<i64>();
        }
        if self.bytes < BLOCK_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let mut columns = Vec::new();
        for (bytes, offsets) in &mut self.columns {
            let ends = OffsetBuffer::new(offsets.clone().into());
            let cells = LargeBinaryArray::try_new(ends, bytes.as_slice().into(), None)?;
            columns.push(("", Arc::new(cells) as ArrayRef));
            bytes.clear();
            offsets.truncate(1);
        }
        self.bytes = 0;
        let prints = self.sketch.fingerprints(&RecordBatch::try_from_iter(columns)?)?;
        self.sketch.add(self.side, &prints);
        Ok(())
    }
}
