//! Parquet files of every layout give the same rows, in batches and windows of a bounded size.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int64Array, ListArray, ListBuilder, RecordBatch, StringArray, StringBuilder,
};
use arrow::datatypes::Int64Type;
use bytes::Bytes;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::Error;
use itertools::Itertools;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::Int64Type as StoredInt64;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader, ParquetMetaDataWriter};
use parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value as Json, json};

use super::forge::{batch, column, parquet, swap, table_of_ids};
use crate::harness::{
    assert_pool_empties, config, feed_error, rows, run, seeds, session, session_with,
};
use crate::support::{Mode, lines};

const ROWS: i64 = 2_000;

fn ids(rows: i64) -> (Option<i32>, &'static str, ArrayRef) {
    (Some(1), "id", Arc::new(Int64Array::from_iter_values(0..rows)))
}

fn list_of(element: &str) -> Json {
    json!({"type": "list", "element-id": 9, "element-required": false, "element": element})
}

fn limited(bytes: usize, batch_size: usize) -> SessionContext {
    session_with(
        config().with_batch_size(batch_size),
        RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0),
    )
}

fn without_page_index(properties: WriterPropertiesBuilder) -> WriterPropertiesBuilder {
    properties.set_statistics_enabled(EnabledStatistics::Chunk).set_offset_index_disabled(true)
}

/// Deletes a random pattern of rows from the file `content`, and reads those and the others.
async fn check_chosen_rows(
    rng: &mut StdRng,
    columns: &[Json],
    content: &[u8],
    expected: &RecordBatch,
) {
    let period = *[2, 7, 300, 1_500].choose(rng).unwrap();
    let (shift, deleted) =
        (rng.random_range(0..period), *[1, period / 2, period - 1].choose(rng).unwrap());
    let mut table = table_of_ids(ROWS);
    table.commit(|commit| {
        commit.delete(Mode::MergeOnRead, &format!("(id + {shift}) % {period} < {deleted}"))
    });
    swap(&mut table, columns, content);

    let ctx =
        limited(*[1 << 20, 1 << 30].choose(rng).unwrap(), *[5, 64, 8192].choose(rng).unwrap());
    let names = expected.schema().fields().iter().map(|field| field.name()).join(", ");
    let all = lines(std::slice::from_ref(expected));
    for (window, is_deleted) in [("'main~1'", true), ("NULL, net => true", false)] {
        let chosen =
            all.iter().zip(shift..).filter(|(_, at)| (at % period < deleted) == is_deleted);
        let found =
            rows(&ctx, &format!("SELECT {names} FROM changes('{}', {window})", table.path())).await;
        assert!(found.iter().eq(chosen.map(|(line, _)| line).sorted()), "{window}");
    }
    assert_pool_empties(&ctx).await;
}

#[tokio::test]
async fn chosen_rows_come_out_of_any_layout() {
    for seed in seeds(0..24) {
        let mut rng = StdRng::seed_from_u64(seed);
        let wide = rng.random_range(0..ROWS);
        let mut text = |row: i64| {
            let length =
                if (wide..wide + 60).contains(&row) { 5_000 } else { rng.random_range(0..9) };
            rng.random_bool(0.9).then(|| format!("{}{}", "x".repeat(length), row % 50))
        };
        let texts: StringArray = (0..ROWS).map(&mut text).collect();
        let mut lists = ListBuilder::new(StringBuilder::new());
        lists.extend(
            (0..ROWS)
                .map(|row| (row % 11 > 0).then(|| (0..row % 4).map(|_| text(row)).collect_vec())),
        );
        let stored = batch([
            ids(ROWS),
            (Some(2), "a", Arc::new(texts)),
            (Some(3), "b", Arc::new(lists.finish())),
        ]);

        let mut layout = WriterProperties::builder()
            .set_writer_version(
                *[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0].choose(&mut rng).unwrap(),
            )
            .set_compression(
                *[
                    Compression::UNCOMPRESSED,
                    Compression::SNAPPY,
                    Compression::ZSTD(Default::default()),
                ]
                .choose(&mut rng)
                .unwrap(),
            )
            .set_dictionary_enabled(rng.random())
            .set_dictionary_page_size_limit(*[2_000, 1 << 20].choose(&mut rng).unwrap())
            .set_write_batch_size(10)
            .set_data_page_row_count_limit(rng.random_range(10..300))
            .set_max_row_group_row_count(Some(rng.random_range(200..3_000)));
        if rng.random() {
            layout = without_page_index(layout);
        }
        let columns = [column(2, "a", "string"), column(3, "b", list_of("string"))];
        check_chosen_rows(&mut rng, &columns, &parquet(&stored, Some(layout.build())), &stored)
            .await;
    }
}

/// A file of ids and `lists`, whose pages end after `page_values` values, even within a row.
fn with_split_rows(lists: &[Vec<i64>], page_values: usize) -> Vec<u8> {
    let schema = "message m { required int64 id = 1; repeated int64 a = 2; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let layout = Arc::new(without_page_index(WriterProperties::builder()).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, layout).unwrap();
    let descriptor = writer.schema_descr().column(1);
    let mut group = writer.next_row_group().unwrap();
    let mut ids = group.next_column().unwrap().unwrap();
    ids.typed::<StoredInt64>()
        .write_batch(&(0..lists.len() as i64).collect_vec(), None, None)
        .unwrap();
    ids.close().unwrap();

    let values = lists.iter().flat_map(|list| list.iter().enumerate()).collect_vec();
    let mut chunk = TrackedWrite::new(Vec::new());
    let mut pages = SerializedPageWriter::new(&mut chunk);
    for values in values.chunks(page_values) {
        const RUN_OF_ONE: u8 = 2;
        let length = (2 * values.len() as u32).to_le_bytes();
        let repetitions = values.iter().flat_map(|(at, _)| [RUN_OF_ONE, u8::from(*at > 0)]);
        let definitions = values.iter().flat_map(|_| [RUN_OF_ONE, 1]);
        let levels = length.into_iter().chain(repetitions).chain(length).chain(definitions);
        let buf: Bytes =
            levels.chain(values.iter().flat_map(|(_, value)| value.to_le_bytes())).collect();
        let size = buf.len();
        let page = Page::DataPage {
            buf,
            num_values: values.len() as u32,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        pages.write_page(CompressedPage::new(page, size)).unwrap();
    }
    let chunk = Bytes::from(chunk.into_inner().unwrap());
    let metadata = ColumnChunkMetaData::builder(descriptor)
        .set_num_values(values.len() as i64)
        .set_total_compressed_size(chunk.len() as i64);
    let closed = ColumnCloseResult {
        bytes_written: chunk.len() as u64,
        rows_written: lists.len() as u64,
        metadata: metadata.build().unwrap(),
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    };
    group.append_column(&chunk, closed).unwrap();
    group.close().unwrap();
    writer.into_inner().unwrap()
}

#[tokio::test]
async fn a_row_may_span_pages() {
    for seed in seeds(0..12) {
        let mut rng = StdRng::seed_from_u64(seed);
        let lists =
            (0..ROWS).map(|row| (row..row + rng.random_range(1..12)).collect_vec()).collect_vec();
        let content = with_split_rows(&lists, *[3, 50, 1_000].choose(&mut rng).unwrap());
        let lists = ListArray::from_iter_primitive::<Int64Type, _, _>(
            lists.into_iter().map(|list| Some(list.into_iter().map(Some))),
        );
        let expected = batch([ids(ROWS), (Some(2), "a", Arc::new(lists))]);
        check_chosen_rows(&mut rng, &[column(2, "a", list_of("long"))], &content, &expected).await;
    }
}

#[tokio::test]
async fn batches_are_sized_by_their_decoded_bytes() {
    const POOL_BYTES: usize = 4 << 20;
    let long = "y".repeat(20_000);
    let texts = (0..5_000)
        .map(|row| if (4_000..4_500).contains(&row) { long.clone() } else { row.to_string() });
    let stored =
        batch([ids(5_000), (Some(2), "a", Arc::new(StringArray::from_iter_values(texts)))]);
    let plain = || WriterProperties::builder().set_dictionary_enabled(false);
    for layout in [
        WriterProperties::builder(),
        plain().set_write_batch_size(10).set_data_page_size_limit(100_000),
        plain().set_writer_version(WriterVersion::PARQUET_2_0),
    ] {
        let mut table = table_of_ids(5_000);
        swap(&mut table, &[column(2, "a", "string")], &parquet(&stored, Some(layout.build())));
        let query = format!("SELECT a FROM changes('{}', NULL)", table.path());
        let outcome = run(&limited(POOL_BYTES, 8192), &query).await;
        assert_eq!(outcome.row_count(), 5_000);
        let sizes = outcome
            .batches
            .iter()
            .map(|batch| batch["a"].to_data().get_slice_memory_size().unwrap());
        assert!(sizes.max().unwrap() < POOL_BYTES / 4);
    }
}

#[tokio::test]
async fn a_column_larger_than_the_pool_streams_without_a_page_index() {
    let texts = StringArray::from_iter_values((0..8_000).map(|row| format!("{row:1000}")));
    let layout = without_page_index(WriterProperties::builder())
        .set_dictionary_enabled(false)
        .set_write_batch_size(50)
        .set_data_page_size_limit(50_000);
    let stored = batch([ids(8_000), (Some(2), "a", Arc::new(texts))]);
    let mut table = table_of_ids(8_000);
    swap(&mut table, &[column(2, "a", "string")], &parquet(&stored, Some(layout.build())));
    let query = format!("SELECT sum(CAST(trim(a) AS int)) FROM changes('{}', NULL)", table.path());
    assert_eq!(rows(&limited(2 << 20, 8192), &query).await, ["31996000"]);
}

/// `file` with `footer` in place of its own.
fn with_footer(file: &[u8], footer: &[u8]) -> Vec<u8> {
    let end = file.len() - 8;
    let length = u32::from_le_bytes(file[end..end + 4].try_into().unwrap());
    [&file[..end - length as usize], footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

#[tokio::test]
async fn old_dremio_footers_are_read() {
    let layout = WriterProperties::builder().set_dictionary_enabled(false);
    let file = Bytes::from(parquet(&batch([ids(3)]), Some(without_page_index(layout).build())));
    let mut metadata = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap().into_builder();
    let mut groups = metadata.take_row_groups();
    let chunk = &mut groups[0].columns_mut()[0];
    let marked = chunk.clone().into_builder().set_dictionary_page_offset(Some(0));
    *chunk =
        marked.set_bloom_filter_offset(Some(0)).set_bloom_filter_length(Some(63)).build().unwrap();
    let mut footer = Vec::new();
    ParquetMetaDataWriter::new(&mut footer, &metadata.set_row_groups(groups).build())
        .finish()
        .unwrap();
    footer.truncate(footer.len() - 8);

    // Field 15 turns from the integer 63 into a list of one struct.
    let at = footer.windows(3).position(|bytes| bytes == [0, 0x15, 126]).unwrap();
    footer.splice(at + 1..at + 3, [0x19, 0x1c, 0x16, 8, 0x15, 6, 0]);
    let mut table = table_of_ids(3);
    swap(&mut table, &[], &with_footer(&file, &footer));
    let query = format!("SELECT id FROM changes('{}', NULL)", table.path());
    assert_eq!(rows(&session(), &query).await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_footer_nested_without_end_is_refused() {
    // A list of 2^14 schema elements, each named `a` and with one child.
    let footer =
        [&[0x29, 0xfc, 0x80, 0x80, 0x01][..], &[0x48, 1, b'a', 0x15, 2, 0].repeat(1 << 14)]
            .concat();
    let mut table = table_of_ids(3);
    swap(&mut table, &[], &with_footer(&parquet(&batch([ids(3)]), None), &footer));
    let error =
        feed_error(&session(), &format!("SELECT id FROM changes('{}', NULL)", table.path())).await;
    assert!(
        matches!(error, Error::Unsupported(_)) && error.to_string().contains("limit"),
        "{error}"
    );
}
