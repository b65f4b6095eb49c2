//! Finds the pages that a rewrite kept byte for byte, whose values need no decoding to be equal.
//!
//! Two pages count as equal if they hold the same positions of columns with the same type and
//! codec, and they and their dictionaries have the same bytes.

use std::ops::Range;

use itertools::Itertools;
use parquet::arrow::parquet_to_arrow_schema;
use roaring::RoaringBitmap;

use super::footer::ParquetFile;
use crate::format::convert::Source;
use crate::format::matching::Matcher;
use crate::format::scan::Scan;
use crate::format::stored::StoredField;
use crate::model::{Result, Side, Sides};

const COMPARED_AT_ONCE: u64 = 512 << 10;

/// Values that are the same in two files.
pub(crate) struct SharedValues {
    pub rows: RoaringBitmap,
    /// For each selected column, whether it is the same in all of `rows`.
    pub columns: Vec<bool>,
}

/// What two files share, if that is at least half of the bytes of the rows that it covers.
pub(in crate::format) async fn shared_values(scans: Sides<Scan>) -> Result<Option<SharedValues>> {
    let (old, old_fields) = open(&scans.deletes).await?;
    let (new, new_fields) = open(&scans.inserts).await?;
    let files = Sides { deletes: old, inserts: new };
    let columns = old_fields.iter().zip(&new_fields).map(|(old, new)| {
        let (old, new) = (old.as_ref()?, new.as_ref()?);
        Some((files.deletes.column_bytes(&old.leaves), is_alike(&files, old, new).then_some(old)))
    });
    let columns = columns.map(Option::unwrap_or_default).collect_vec();
    let all_bytes: u64 = columns.iter().map(|(bytes, _)| bytes).sum();

    // The largest column decides the rows, and the others are shared if they are in all of those.
    let mut shared: Option<SharedValues> = None;
    let mut differing_bytes = 0;
    for (at, (bytes, field)) in columns.iter().enumerate().sorted_by_key(|(_, c)| c.0).rev() {
        let Some(field) = field else {
            differing_bytes += bytes;
            continue;
        };
        if differing_bytes > all_bytes / 2 {
            break;
        }
        let rows = equal_rows(&files, field.leaves.clone()).await?;
        if rows.is_empty() || shared.as_ref().is_some_and(|shared| !rows.is_superset(&shared.rows))
        {
            differing_bytes += bytes;
        } else {
            let none = || SharedValues { rows, columns: vec![false; columns.len()] };
            shared.get_or_insert_with(none).columns[at] = true;
        }
    }
    Ok(shared.filter(|_| differing_bytes <= all_bytes / 2))
}

/// With the stored field that alone gives each selected column, if one does.
async fn open(scan: &Scan) -> Result<(ParquetFile, Vec<Option<StoredField>>)> {
    let mut file = ParquetFile::open(scan.files.clone(), &scan.file).await?;
    file.load_page_index().await?;
    let schema = file.metadata.file_metadata().schema_descr();
    let binding = scan.bind(file.decode(|| parquet_to_arrow_schema(schema, None))?.fields())?;
    let matcher = Matcher::new(&scan.file, &scan.layouts);
    let fields = scan.selection.fields.iter().zip(&binding.sources).map(|(field, source)| {
        let at = matcher.find(&binding.stored, field.id)?;
        matches!(source, Source::Column(..)).then(|| binding.stored[at].clone())
    });
    Ok((file, fields.collect()))
}

/// Whether equal bytes of the two fields mean equal values.
fn is_alike(files: &Sides<ParquetFile>, old: &StoredField, new: &StoredField) -> bool {
    let schemas = Sides::from_fn(|side| files[side].metadata.file_metadata().schema_descr());
    old == new
        && old.leaves.clone().all(|leaf| {
            schemas.deletes.get_column_root(leaf) == schemas.inserts.get_column_root(leaf)
        })
        && !old.leaves.is_empty()
}

/// The positions that lie in equal pages of each of `leaves`.
async fn equal_rows(files: &Sides<ParquetFile>, leaves: Range<usize>) -> Result<RoaringBitmap> {
    let groups = Sides::from_fn(|side| files[side].row_groups());
    let mut in_all: Option<RoaringBitmap> = None;
    for leaf in leaves {
        let mut rows = RoaringBitmap::new();
        for (group, (old, new)) in groups.deletes.iter().zip(&groups.inserts).enumerate() {
            let codec =
                |side: Side| files[side].metadata.row_group(group).column(leaf).compression();
            if old.start != new.start || codec(Side::Delete) != codec(Side::Insert) {
                continue;
            }
            let old = files.deletes.chunk_parts(group, leaf, old)?;
            let new = files.inserts.chunk_parts(group, leaf, new)?;
            if !are_equal(files, &old.dictionary, &new.dictionary).await? {
                continue;
            }
            for (old, new) in old.pages.iter().zip(&new.pages) {
                if old.rows == new.rows && are_equal(files, &old.bytes, &new.bytes).await? {
                    rows.insert_range(old.rows.clone());
                }
            }
        }
        in_all = Some(in_all.map_or_else(|| rows.clone(), |in_all| in_all & &rows));
    }
    Ok(in_all.unwrap_or_default())
}

async fn are_equal(files: &Sides<ParquetFile>, old: &Range<u64>, new: &Range<u64>) -> Result<bool> {
    let length = old.end - old.start;
    if length != new.end - new.start || old.end > files.deletes.size || new.end > files.inserts.size
    {
        return Ok(false);
    }
    for from in (0..length).step_by(COMPARED_AT_ONCE as usize) {
        let part = |start: u64| start + from..start + length.min(from + COMPARED_AT_ONCE);
        if files.deletes.bytes(part(old.start)).await?
            != files.inserts.bytes(part(new.start)).await?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

impl ParquetFile {
    fn column_bytes(&self, leaves: &Range<usize>) -> u64 {
        let chunks = self.metadata.row_groups().iter().flat_map(|g| &g.columns()[leaves.clone()]);
        chunks.fold(0u64, |sum, chunk| sum.saturating_add(chunk.byte_range().1)).min(self.size)
    }
}
