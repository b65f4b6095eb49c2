//! Commits whose files are ORC or Avro, as the libraries for those formats write them.

use std::collections::HashMap;
use std::fs::{self, File};

use apache_avro::types::Value as Avro;
use apache_avro::{Codec, Schema, Writer};
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type};
use iceberg::spec::DataFileFormat;
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use super::commit::Commit;
use super::table::TestTable;

pub type Change<'a> = &'a dyn Fn(&mut Commit);

/// Makes the last commits of a table, each with files in its own format, and no deletion vectors.
/// Columns may be ints, longs, doubles and strings. Recorded sizes are wrong, and ORC has no field ids.
pub fn commit_in_formats(table: &mut TestTable, commits: &[(DataFileFormat, Change)]) {
    let mut formats = HashMap::new();
    for (format, change) in commits {
        table.commit(|commit| {
            change(commit);
            commit.edit_entries(|entry| _ = entry.file_format(*format));
        });
        let files = table.files();
        formats.extend(files.iter().map(|file| (file.path().to_owned(), file.entry.file_format())));
    }
    for (path, format) in formats {
        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(&path).unwrap()).unwrap();
        let schema = reader.schema().clone();
        let batches = reader.build().unwrap().map(Result::unwrap).collect_vec();
        let rows = concat_batches(&schema, &batches).unwrap();
        match format {
            DataFileFormat::Avro => fs::write(path, avro_file(&rows)).unwrap(),
            #[cfg(feature = "orc")]
            DataFileFormat::Orc => fs::write(path, orc_file(&rows)).unwrap(),
            _ => {}
        }
    }
}

#[cfg(feature = "orc")]
fn orc_file(rows: &RecordBatch) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer =
        orc_rust::ArrowWriterBuilder::new(&mut file, rows.schema()).try_build().unwrap();
    writer.write(rows).unwrap();
    writer.close().unwrap();
    file
}

fn avro_file(rows: &RecordBatch) -> Vec<u8> {
    let fields = rows.schema_ref().fields();
    let declared = fields.iter().map(|field| {
        let kind = match field.data_type() {
            DataType::Int32 => "int",
            DataType::Int64 => "long",
            DataType::Float64 => "double",
            _ => "string",
        };
        let id: i32 = field.metadata()[PARQUET_FIELD_ID_META_KEY].parse().unwrap();
        json!({"name": field.name(), "type": ["null", kind], "field-id": id})
    });
    let schema = json!({"type": "record", "name": "row", "fields": declared.collect_vec()});
    let schema = Schema::parse(&schema).unwrap();
    let mut writer = Writer::with_codec(&schema, Vec::new(), Codec::Deflate(Default::default()));
    for row in 0..rows.num_rows() {
        let values = fields.iter().zip(rows.columns());
        let values = values.map(|(field, column)| (field.name().clone(), avro_value(column, row)));
        writer.append(Avro::Record(values.collect())).unwrap();
    }
    writer.into_inner().unwrap()
}

fn avro_value(column: &ArrayRef, row: usize) -> Avro {
    let value = match column.data_type() {
        _ if column.is_null(row) => return Avro::Union(0, Avro::Null.into()),
        DataType::Int32 => Avro::Int(column.as_primitive::<Int32Type>().value(row)),
        DataType::Int64 => Avro::Long(column.as_primitive::<Int64Type>().value(row)),
        DataType::Float64 => Avro::Double(column.as_primitive::<Float64Type>().value(row)),
        _ => Avro::String(column.as_string::<i32>().value(row).to_owned()),
    };
    Avro::Union(1, value.into())
}
