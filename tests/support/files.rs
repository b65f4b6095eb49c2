//! Writes and reads back data files, delete files and deletion vectors.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, SchemaRef as ArrowSchemaRef};
use futures::executor::block_on;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::io::{FileIO, OutputFile};
use iceberg::puffin::{Blob, CompressionCodec, DELETION_VECTOR_V1, PuffinWriter};
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, DataFileFormat, Schema, SchemaRef, Struct,
};
use iceberg::writer::file_writer::{FileWriter, FileWriterBuilder, ParquetWriterBuilder};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use roaring::RoaringTreemap;

use super::rows::{assemble, conform};

/// How commits lay rows out. It may change between commits.
#[derive(Clone, Debug)]
pub struct Layout {
    pub file_rows: usize,
    pub row_group_rows: usize,
    pub page_rows: usize,
    pub compression: Compression,
    pub dictionaries: bool,
    pub bloom_filters: bool,
    /// A rewrite pools the rows of all its files, rather than copying file by file.
    pub merge_files: bool,
    /// A rewrite shuffles its rows with this seed.
    pub shuffle: Option<u64>,
    /// A commit that would list more manifests merges them.
    pub most_manifests: usize,
    /// Manifests record wrong bounds, counts and sizes, drawn from this seed.
    pub wrong_statistics: Option<u64>,
}

impl Default for Layout {
    fn default() -> Self {
        Layout {
            file_rows: usize::MAX,
            row_group_rows: 1 << 20,
            page_rows: 20_000,
            compression: Compression::UNCOMPRESSED,
            dictionaries: true,
            bloom_filters: false,
            merge_files: false,
            shuffle: None,
            most_manifests: 100,
            wrong_statistics: None,
        }
    }
}

/// A spec id and a value in that spec.
pub(super) type Partition = (i32, Struct);

/// Deleted positions, by data file path.
pub(super) type Positions = BTreeMap<String, RoaringTreemap>;

/// A data file, a delete file or one deletion vector.
#[derive(Clone)]
pub struct TableFile {
    /// What its manifest entry says.
    pub entry: DataFile,
    pub sequence_number: i64,
    pub(super) builder: DataFileBuilder,
    pub(super) snapshot_id: i64,
    pub(super) partition: Partition,
    pub(super) first_row_id: Option<i64>,
    pub(super) positions: Positions,
    /// For equality deletes: the key's column names, and the schema that holds them.
    pub(super) key: Option<(Vec<String>, SchemaRef)>,
}

impl TableFile {
    pub fn path(&self) -> &str {
        self.entry.file_path()
    }

    pub fn is_data(&self) -> bool {
        self.entry.content_type() == DataContentType::Data
    }

    /// Vectors share a path, so the offset is part of the identity.
    pub(super) fn identity(&self) -> (String, Option<i64>) {
        (self.path().to_owned(), self.entry.content_offset())
    }
}

pub(super) fn output(path: &str) -> OutputFile {
    FileIO::new_with_fs().new_output(path).unwrap()
}

pub(super) fn arrow_schema(schema: &Schema) -> ArrowSchemaRef {
    Arc::new(schema_to_arrow_schema(schema).unwrap())
}

/// Writes the columns of `schema`, and describes the file with its bounds and counts.
pub(super) fn write_parquet(
    path: &str,
    schema: &SchemaRef,
    rows: &RecordBatch,
    layout: &Layout,
) -> DataFileBuilder {
    let properties = WriterProperties::builder()
        .set_compression(layout.compression)
        .set_dictionary_enabled(layout.dictionaries)
        .set_bloom_filter_enabled(layout.bloom_filters)
        .set_max_row_group_row_count(Some(layout.row_group_rows))
        .set_data_page_row_count_limit(layout.page_rows)
        .set_write_batch_size(layout.page_rows.min(1000))
        .set_statistics_truncate_length(None)
        .build();
    block_on(async {
        let builder = ParquetWriterBuilder::new(properties, schema.clone());
        let mut writer = builder.build(output(path)).await.unwrap();
        writer.write(&conform(rows, &arrow_schema(schema))).await.unwrap();
        writer.close().await.unwrap().remove(0)
    })
}

/// The whole file in `schema`, matching top-level columns by field id.
pub(super) fn read_parquet(path: &str, schema: &Schema) -> RecordBatch {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
    let stored = reader.schema().clone();
    let batches: Vec<_> = reader.build().unwrap().map(Result::unwrap).collect();
    let rows = concat_batches(&stored, &batches).unwrap();
    let id = |field: &Field| field.metadata().get(PARQUET_FIELD_ID_META_KEY).cloned();
    assemble(&arrow_schema(schema), rows.num_rows(), |wanted| {
        let index = stored.fields().iter().position(|field| id(field) == id(wanted))?;
        Some(rows.column(index).clone())
    })
}

/// Writes one Puffin file, and describes each of its vectors.
pub(super) fn write_vectors(path: &str, vectors: &Positions) -> Vec<DataFileBuilder> {
    const PUFFIN_MAGIC_BYTES: i64 = 4;
    let mut writer = block_on(PuffinWriter::new(&output(path), HashMap::new(), false)).unwrap();
    let mut offset = PUFFIN_MAGIC_BYTES;
    let mut described = Vec::new();
    for (data_file, positions) in vectors {
        let data = encode_vector(positions);
        let size = data.len() as i64;
        let blob = Blob::builder()
            .r#type(DELETION_VECTOR_V1.to_owned())
            .fields(vec![])
            .snapshot_id(-1)
            .sequence_number(-1)
            .data(data)
            .properties(HashMap::from([
                ("referenced-data-file".to_owned(), data_file.clone()),
                ("cardinality".to_owned(), positions.len().to_string()),
            ]));
        block_on(writer.add(blob.build(), CompressionCodec::None)).unwrap();
        let mut builder = DataFileBuilder::default();
        builder
            .content(DataContentType::PositionDeletes)
            .file_path(path.to_owned())
            .file_format(DataFileFormat::Puffin)
            .record_count(positions.len())
            .referenced_data_file(Some(data_file.clone()))
            .content_offset(Some(offset))
            .content_size_in_bytes(Some(size));
        described.push(builder);
        offset += size;
    }
    let size = block_on(writer.close()).unwrap().size;
    for builder in &mut described {
        builder.file_size_in_bytes(size);
    }
    described
}

/// Puffin's `deletion-vector-v1`: length, magic, bitmap, checksum.
fn encode_vector(positions: &RoaringTreemap) -> Vec<u8> {
    let mut body = vec![0xD1, 0xD3, 0x39, 0x64];
    positions.serialize_into(&mut body).unwrap();
    [&(body.len() as u32).to_be_bytes(), &body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
}
