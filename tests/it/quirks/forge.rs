//! Swaps the files of a test table for ones that other writers would make.

use std::collections::HashMap;
use std::fs;
use std::io::Write;

use apache_avro::types::Value as Avro;
use apache_avro::{Reader, Schema, to_avro_datum};
use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Field;
use bzip2::write::BzEncoder;
use iceberg::spec::PrimitiveType;
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY};
use parquet::file::properties::WriterProperties;
use serde_json::{Value as Json, json};

use crate::support::{TestTable, primitive_schema};

/// A v3 table with one data file, of the ids below `rows`.
pub fn table_of_ids(rows: i64) -> TestTable {
    let mut table = TestTable::new(3, primitive_schema([("id", PrimitiveType::Long)]));
    table.append(&table.generate(0..rows, &["i"]));
    table
}

pub fn column(id: i32, name: &str, kind: impl Into<Json>) -> Json {
    json!({"id": id, "name": name, "type": kind.into(), "required": false})
}

/// Puts `content` in the table's first file, and `columns` after `id` in its schema.
pub fn swap(table: &mut TestTable, columns: &[Json], content: &[u8]) {
    fs::write(table.files()[0].path(), content).unwrap();
    table.publish_edited(|metadata| {
        metadata["schemas"][0]["fields"].as_array_mut().unwrap().extend_from_slice(columns);
    });
}

/// A batch whose columns have the given field ids, or none.
pub fn batch<const N: usize>(columns: [(Option<i32>, &str, ArrayRef); N]) -> RecordBatch {
    let fields = columns.iter().map(|(id, name, array)| {
        let id = id.map(|id| (PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string()));
        Field::new(*name, array.data_type().clone(), true).with_metadata(HashMap::from_iter(id))
    });
    let schema = arrow::datatypes::Schema::new(fields.collect::<Vec<_>>());
    RecordBatch::try_new(schema.into(), columns.map(|(.., array)| array).into()).unwrap()
}

pub fn parquet(rows: &RecordBatch, properties: Option<WriterProperties>) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), properties).unwrap();
    writer.write(rows).unwrap();
    writer.into_inner().unwrap()
}

/// A manifest or a manifest list, to edit and write back.
pub struct AvroFile {
    path: String,
    pub schema: Json,
    pub records: Vec<Avro>,
    pub block_records: usize,
    /// `null`, `bzip2` or `xz`. Under any other name, blocks are stored as they are.
    pub codec: &'static str,
}

impl AvroFile {
    pub fn read(path: &str) -> Self {
        let bytes = fs::read(path).unwrap();
        let reader = Reader::new(&bytes[..]).unwrap();
        Self {
            path: path.to_owned(),
            schema: serde_json::to_value(reader.writer_schema()).unwrap(),
            records: reader.map(Result::unwrap).collect(),
            block_records: usize::MAX,
            codec: "null",
        }
    }

    /// Edits each manifest and list of `table`.
    pub fn edit_all(table: &TestTable, edit: impl Fn(&mut AvroFile)) {
        for path in table.stored_files().iter().filter(|path| path.ends_with(".avro")) {
            let mut file = Self::read(path);
            edit(&mut file);
            file.write();
        }
    }

    /// Sets each field called `name`, at any depth.
    pub fn set(&mut self, name: &str, value: &Avro) {
        fn set(record: &mut Avro, name: &str, value: &Avro) {
            if let Avro::Array(items) = record {
                return items.iter_mut().for_each(|item| set(item, name, value));
            }
            let Avro::Record(fields) = record else { return };
            for (other, field) in fields {
                match field {
                    Avro::Union(_, inner) if other == name && **inner != Avro::Null => {
                        **inner = value.clone()
                    }
                    Avro::Union(_, inner) => set(inner, name, value),
                    _ if other == name => *field = value.clone(),
                    _ => set(field, name, value),
                }
            }
        }
        self.records.iter_mut().for_each(|record| set(record, name, value));
    }

    /// Drops each attribute and each field called `name`.
    pub fn remove(&mut self, name: &str) {
        fn from_schema(schema: &mut Json, name: &str) {
            match schema {
                Json::Array(items) => {
                    items.retain(|item| item["name"] != name);
                    items.iter_mut().for_each(|item| from_schema(item, name));
                }
                Json::Object(parts) => {
                    parts.remove(name);
                    parts.values_mut().for_each(|part| from_schema(part, name));
                }
                _ => {}
            }
        }
        fn from_record(record: &mut Avro, name: &str) {
            if let Avro::Record(fields) = record {
                fields.retain(|(other, _)| other != name);
                fields.iter_mut().for_each(|(_, field)| from_record(field, name));
            }
        }
        from_schema(&mut self.schema, name);
        self.records.iter_mut().for_each(|record| from_record(record, name));
    }

    pub fn write(&self) {
        const SYNC: [u8; 16] = [7; 16];
        let long = |number: usize| to_avro_datum(&Schema::Long, number as i64).unwrap();
        let sized = |bytes: &[u8]| [long(bytes.len()), bytes.to_vec()].concat();
        let header = ["avro.schema", &self.schema.to_string(), "avro.codec", self.codec]
            .map(|text| sized(text.as_bytes()));
        let mut file = [&b"Obj\x01"[..], &long(2), &header.concat(), &long(0), &SYNC].concat();
        let schema = Schema::parse(&self.schema).unwrap();
        for records in self.records.chunks(self.block_records) {
            let encoded =
                records.iter().flat_map(|record| to_avro_datum(&schema, record.clone()).unwrap());
            let mut block: Vec<u8> = encoded.collect();
            if self.codec == "xz" {
                block = liblzma::encode_all(&block[..], 1).unwrap();
            } else if self.codec == "bzip2" {
                let mut encoder = BzEncoder::new(Vec::new(), bzip2::Compression::fast());
                encoder.write_all(&block).unwrap();
                block = encoder.finish().unwrap();
            }
            file.extend([long(records.len()), sized(&block), SYNC.to_vec()].concat());
        }
        fs::write(&self.path, file).unwrap();
    }
}
