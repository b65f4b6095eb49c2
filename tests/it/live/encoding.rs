//! `BatchWriter`: its short cuts and threads change no byte of the output.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Float32Array, Float64Array, Int32Array, Int64Array, RecordBatch,
    StringArray, StructArray, TimestampMicrosecondArray,
};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, TimeUnit};
use arrow::util::display::array_value_to_string;
use bytes::Bytes;
use datafusion_iceberg_changes::{BatchWriter, Error, OutputFormat, OutputStyle};
use itertools::Itertools;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::Compression;
use parquet::file::metadata::PageIndexPolicy;
use rand::prelude::*;
use serde_json::Value;

use super::formats::from_parquet;
use super::replica::to_json;
use crate::harness::seeds;

fn encode(format: OutputFormat, batches: &[RecordBatch]) -> Vec<u8> {
    let (mut bytes, schema) = (Vec::new(), batches[0].schema());
    let mut writer = BatchWriter::new(&mut bytes, format, OutputStyle::default(), schema).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
    bytes
}

fn lines(format: OutputFormat, batches: &[RecordBatch]) -> Vec<String> {
    String::from_utf8(encode(format, batches)).unwrap().lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_cells(column: ArrayRef, expected: impl IntoIterator<Item = String>) {
    let cells = lines(OutputFormat::Csv, &[RecordBatch::try_from_iter([("a", column)]).unwrap()]);
    for (cell, expected) in cells[1..].iter().zip_eq(expected) {
        assert_eq!(*cell, expected);
    }
}

#[test]
fn floats_read_as_rust_prints_them() {
    for seed in seeds(0..2) {
        let mut random = StdRng::seed_from_u64(seed);
        let mut doubles = vec![0.0, -0.0, 1e-4, 1e-5, 1e12, 1e16, 2_097_152.25, 0.0];
        doubles.extend((-40..60).map(|power| 2_f64.powi(power)));
        for _ in 0..20_000 {
            // Few significant bits make ties between two shortest texts.
            let short = (random.random::<i64>() >> random.random_range(10..60)) as f64;
            doubles.push(short / 2_f64.powi(random.random_range(0..40)));
            doubles.push(random.random::<f64>() * 10_f64.powi(random.random_range(-6..18)));
            doubles.push(f64::from(random.random::<i32>()) / 100.0);
        }
        let floats = doubles.iter().map(|double| *double as f32).collect_vec();
        let texts = doubles.iter().map(|value| format!("{value:?}"));
        assert_cells(Arc::new(Float64Array::from(doubles.clone())), texts);
        let texts = floats.iter().map(|value| format!("{value:?}"));
        assert_cells(Arc::new(Float32Array::from(floats.clone())), texts);
    }
    let zeros = Float64Array::from(vec![0.0, -0.0, 0.0]);
    assert_cells(Arc::new(zeros), ["0.0", "-0.0", "0.0"].map(str::to_owned));
}

#[test]
fn times_read_as_arrow_prints_them() {
    use TimeUnit::*;
    let mut random = StdRng::seed_from_u64(0);
    let stored = (0..4000).map(|_| {
        let (value, round) = (random.random::<i64>(), 1000_i64.pow(random.random_range(0..4)));
        (value >> random.random_range(0..64)) / round * round
    });
    let stored = Int64Array::from_iter_values(stored);
    let days = Date32Array::from_iter_values(stored.values().iter().map(|day| *day as i32));
    let mut columns =
        vec![(Arc::new(days.clone()) as ArrayRef, cast(&days, &DataType::Int64).unwrap())];
    let zones = [None, Some("UTC"), Some("+00:00")];
    for (unit, zone) in
        [Second, Millisecond, Microsecond, Nanosecond].into_iter().cartesian_product(zones)
    {
        let naive = cast(&stored, &DataType::Timestamp(unit, None)).unwrap().to_data();
        let zoned = naive.into_builder().data_type(DataType::Timestamp(unit, zone.map(Into::into)));
        columns.push((arrow::array::make_array(zoned.build().unwrap()), Arc::new(stored.clone())));
    }
    for (column, stored) in columns {
        let text = |row| match array_value_to_string(&column, row) {
            Ok(text) if !text.starts_with("ERROR") => text,
            _ => array_value_to_string(&stored, row).unwrap(),
        };
        assert_cells(column.clone(), (0..column.len()).map(text));
    }
}

/// Batches of many sizes, in which each column is constant, plain or awkward by chance.
fn mixed_batches(random: &mut StdRng) -> Vec<RecordBatch> {
    const TEXTS: [Option<&str>; 7] =
        [Some("a"), Some("åb"), Some(""), None, Some("x,y"), Some("\"q\""), Some("\\\t")];
    let mut next_id = 0;
    let batch = |_| {
        let rows = *[1, 2, 100, 1500, 3000].choose(random).unwrap();
        let mut texts = || -> ArrayRef {
            let choices = &TEXTS[random.random_range(0..TEXTS.len())..];
            let choices = &choices[..random.random_range(1..=choices.len())];
            let texts: StringArray = (0..=rows).map(|_| *choices.choose(random).unwrap()).collect();
            Arc::new(texts.slice(1, rows))
        };
        let inner =
            RecordBatch::try_from_iter_with_nullable([("p", texts(), true), ("q", texts(), true)]);
        let ids = Int64Array::from_iter_values((next_id..).take(rows));
        next_id += rows as i64;
        let columns: [(_, ArrayRef, _); 3] = [
            ("id", Arc::new(ids), false),
            ("nested", Arc::new(StructArray::from(inner.unwrap())), true),
            ("te\"xt", texts(), true),
        ];
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    };
    (0..30).map(batch).collect()
}

#[test]
fn batches_of_any_size_come_out_whole_and_in_order() {
    for seed in seeds(0..3) {
        let batches = mixed_batches(&mut StdRng::seed_from_u64(seed));
        let whole = concat_batches(&batches[0].schema(), &batches).unwrap();
        let rows = to_json(&whole);

        let json = lines(OutputFormat::Jsonl, &batches);
        let parsed = json.iter().map(|line| serde_json::from_str::<Value>(line).unwrap());
        itertools::assert_equal(parsed, rows.clone());

        let field = |text: &str| {
            let is_plain = !text.is_empty() && !text.contains([',', '"']);
            if is_plain { text.to_owned() } else { format!("\"{}\"", text.replace('"', "\"\"")) }
        };
        let csv = rows.iter().map(|row| {
            let text = row["te\"xt"].as_str().map(field).unwrap_or_default();
            format!("{},{},{text}", row["id"], field(&row["nested"].to_string()))
        });
        itertools::assert_equal(lines(OutputFormat::Csv, &batches).into_iter().skip(1), csv);

        let parquet = from_parquet(&encode(OutputFormat::Parquet, &batches)).unwrap();
        assert_eq!(concat_batches(&whole.schema(), &parquet).unwrap(), whole);
    }
}

#[test]
fn parquet_goes_on_in_a_second_row_group() {
    let batch = |start: i64| {
        let ids: ArrayRef =
            Arc::new(Int64Array::from_iter_values((start..start + 100_000).map(|id| id / 1000)));
        RecordBatch::try_from_iter([("id", ids)]).unwrap()
    };
    let batches = (0..12).map(|at| batch(at * 100_000)).collect_vec();
    let read = from_parquet(&encode(OutputFormat::Parquet, &batches)).unwrap();
    let whole = |batches: &[RecordBatch]| concat_batches(&read[0].schema(), batches).unwrap();
    assert!(whole(&read) == whole(&batches));
}

#[test]
fn parquet_keeps_constant_and_incompressible_columns_whole() {
    let mut random = StdRng::seed_from_u64(0);
    let batch = |(rows, late): (usize, i64)| {
        let hashes = (0..rows).map(|_| format!("{:032x}", random.random::<u128>()));
        let columns: [(_, ArrayRef); 6] = [
            ("hash", Arc::new(StringArray::from_iter_values(hashes))),
            ("text", Arc::new(StringArray::from(vec!["INSERT"; rows]))),
            ("int", Arc::new(Int32Array::from_value(-3, rows))),
            ("long", Arc::new(Int64Array::from_value(i64::MAX, rows))),
            ("time", Arc::new(TimestampMicrosecondArray::from_value(5, rows).with_timezone("UTC"))),
            ("late", Arc::new(Int64Array::from_value(late, rows))),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    };
    let batches = [(5000, 1), (1, 1), (9000, 1), (2, 2)].map(batch);
    let whole = concat_batches(&batches[0].schema(), &batches).unwrap();
    let file = Bytes::from(encode(OutputFormat::Parquet, &batches));
    let indexed = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Required);
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(file, indexed).unwrap();
    let chunks = reader.metadata().row_group(0).columns();
    assert_eq!(chunks[0].compression(), Compression::UNCOMPRESSED);
    assert_eq!(chunks[5].compression(), Compression::SNAPPY);
    assert_eq!(chunks[1].statistics().unwrap().max_bytes_opt(), Some(&b"INSERT"[..]));

    let read: Vec<_> = reader.with_offset(70).build().unwrap().try_collect().unwrap();
    let read = concat_batches(&whole.schema(), &read).unwrap();
    assert!(read == whole.slice(70, whole.num_rows() - 70));
}

#[test]
fn one_wide_cell_does_not_widen_every_row_of_a_table() {
    let wide = "x".repeat(60_000);
    let cells = (0..5000).map(|row| if row == 2500 { wide.as_str() } else { "y" });
    let column: ArrayRef = Arc::new(StringArray::from_iter_values(cells));
    let table = lines(OutputFormat::Table, &[RecordBatch::try_from_iter([("a", column)]).unwrap()]);
    assert_eq!(table.iter().filter(|line| line.starts_with("| y")).count(), 4999);
    assert!(table.iter().any(|line| line.contains(&wide)));
    assert!(table.iter().map(String::len).sum::<usize>() < 5 << 20);
}

#[test]
fn a_full_destination_is_an_error_with_its_cause() {
    let batch = &mixed_batches(&mut StdRng::seed_from_u64(0))[0];
    for format in OutputFormat::ALL
        .iter()
        .filter(|format| **format != OutputFormat::Diff && !format.is_debezium())
    {
        let mut room = [0; 8];
        let write = |out| {
            let mut writer =
                BatchWriter::new(out, *format, OutputStyle::default(), batch.schema())?;
            writer.write(batch)?;
            writer.finish()
        };
        let error = write(&mut room[..]).unwrap_err();
        assert!(matches!(error, Error::Destination(_)), "{format}: {error:?}");
        assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>(), "{format}");
    }
}
