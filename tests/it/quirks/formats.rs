//! ORC and Avro files give the rows that Parquet files would, or a typed error.

use std::fs;
use std::path::Path;

use apache_avro::types::Value as Avro;
use apache_avro::{Schema, Writer};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_iceberg_changes::Error;
use iceberg::spec::DataFileFormat::{self, Avro as AvroFiles, Orc, Parquet};
use iceberg::spec::PrimitiveType;
use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;

use super::forge::column;
use crate::bad_input::{FEED, session_of};
use crate::fixtures::format_fixture;
use crate::fuzz::mutate;
use crate::harness::{
    NO_CACHES, assert_pool_empties, config, feed_error, rows, run, seeds, session, session_caching,
    session_with, try_run,
};
use crate::support::{Change, Mode, Scope, TestTable, commit_in_formats, orders, primitive_schema};

const FORMATS: &[DataFileFormat] =
    if cfg!(feature = "orc") { &[AvroFiles, Orc] } else { &[AvroFiles] };

/// Five commits with every kind of file, which take turns in the `formats`.
fn history(formats: &[DataFileFormat]) -> TestTable {
    let mut table = TestTable::new(2, orders());
    let all =
        table.generate(0..3000, &["i", "'name ' || i", "CASE WHEN i % 7 > 0 THEN 'SE' END", "i"]);
    let keys = table.generate(7..9, &["i"]);
    let changes: [Change; 5] = [
        &|commit| commit.add(&all),
        &|commit| commit.update(Mode::CopyOnWrite, "id = 12", &[("amount", "0")]),
        &|commit| commit.delete(Mode::MergeOnRead, "id IN (1, 2, 1500, 2999)"),
        &|commit| commit.delete_keys(Scope::Global, &["id"], &keys),
        &|commit| commit.rewrite_files(|_| true),
    ];
    commit_in_formats(&mut table, &formats.iter().copied().cycle().zip(changes).collect_vec());
    table
}

#[tokio::test]
async fn a_history_is_the_same_in_any_mix_of_formats() {
    let feed = async |formats: &[DataFileFormat]| {
        let query = "SELECT _change_ordinal, _change_type, id, name, country, amount \
                     FROM changes('shop_orders', 'main~4')";
        rows(&session_of(&history(formats)).await, query).await
    };
    let expected = feed(&[Parquet]).await;
    assert_eq!(expected.len(), 8);
    for format in FORMATS {
        for formats in [&[*format][..], &[*format, Parquet], &[AvroFiles, Parquet, *format]] {
            assert_eq!(feed(formats).await, expected, "{formats:?}");
        }
    }
}

#[tokio::test]
async fn inherited_and_stored_row_ids_pair_updates() {
    for format in FORMATS {
        let mut table = TestTable::new(3, orders());
        let all = table.generate(0..2000, &["i", "'a longer name, number ' || i"]);
        let renumber = [("id", "-id")];
        let update: Change =
            &|commit| commit.update(Mode::CopyOnWrite, "id IN (3, 1999)", &renumber);
        commit_in_formats(
            &mut table,
            &[(*format, &|commit| commit.add(&all)), (AvroFiles, update)],
        );
        let query = "SELECT before.id, after.id FROM change_events('shop_orders', 'main~1')";
        assert_eq!(
            rows(&session_of(&table).await, query).await,
            ["1999 -1999", "3 -3"],
            "{format}"
        );
    }
}

/// A table of one file, with `rows` rows whose `name` has this SQL value.
fn one_file(format: DataFileFormat, rows: i64, name: &str) -> TestTable {
    let mut table = TestTable::new(2, orders());
    let rows = table.generate(0..rows, &["i", name]);
    commit_in_formats(&mut table, &[(format, &|commit| commit.add(&rows))]);
    table
}

#[tokio::test]
async fn a_file_that_is_cut_anywhere_is_damaged() {
    for format in FORMATS {
        let table = one_file(*format, 3000, "'a longer name, number ' || i");
        let (ctx, file) = (session_of(&table).await, table.files()[0].clone());
        let whole = fs::read(file.path()).unwrap();
        let ending = &whole[whole.len() - 16..];
        // Avro's blocks and header all end alike, and a file may end after any of them.
        let boundaries =
            (16..whole.len()).filter(|end| whole[..*end].ends_with(ending)).collect_vec();
        assert!(*format != AvroFiles || boundaries.len() > 2);
        for end in boundaries.into_iter().chain([0, 3, 50, whole.len() / 2, whole.len() - 1]) {
            fs::write(file.path(), &whole[..end]).unwrap();
            for query in [FEED, "SELECT count(*) FROM changes('shop_orders', NULL)"] {
                let error = feed_error(&ctx, query).await;
                assert!(matches!(error, Error::Damaged(_)), "{format} cut at {end}: {error:?}");
            }
        }
    }
}

#[tokio::test]
async fn wide_rows_come_in_small_batches_within_a_small_pool() {
    const POOL_BYTES: usize = 4 << 20;
    for format in FORMATS {
        let table = one_file(*format, 120, &format!("'{}' || i", "x".repeat(50_000)));
        let ctx =
            session_with(config(), RuntimeEnvBuilder::new().with_memory_limit(POOL_BYTES, 1.0));
        let found = run(&ctx, &format!("SELECT name FROM changes('{}', NULL)", table.path())).await;
        assert_eq!(found.row_count(), 120);
        let most_rows = found.batches.iter().map(|batch| batch.num_rows()).max().unwrap();
        assert!(most_rows * 50_000 < POOL_BYTES / 2, "{format}: {most_rows} rows");
        assert_pool_empties(&ctx).await;
    }
}

#[tokio::test]
async fn avro_from_other_writers_is_read_by_the_name_mapping() {
    let mut table = TestTable::new(2, primitive_schema([("id", PrimitiveType::Long)]));
    let one_row = table.generate(0..1, &["i"]);
    commit_in_formats(&mut table, &[(AvroFiles, &|commit| commit.add(&one_row))]);
    let pair = [json!({"name": "key", "type": "int"}), json!({"name": "value", "type": "long"})];
    let pairs = Avro::Record(vec![("key".into(), 1.into()), ("value".into(), 2i64.into())]);
    let uuid = uuid::Uuid::from_u128(0xff);
    let fields = [
        ("id", json!("int"), Avro::Int(7)),
        ("ignored", json!(["int", "string"]), Avro::Union(1, Box::new("x".into()))),
        (
            "kind",
            json!({"type": "enum", "name": "k", "symbols": ["a", "b"]}),
            Avro::Enum(1, "b".into()),
        ),
        ("uid", json!({"type": "string", "logicalType": "uuid"}), Avro::Uuid(uuid)),
        (
            "at",
            json!({"type": "long", "logicalType": "timestamp-millis"}),
            Avro::TimestampMillis(-1),
        ),
        ("last", json!(["string", "null"]), Avro::Union(1, Avro::Null.into())),
        (
            "counts",
            json!({"type": "array", "logicalType": "map", "items": {"type": "record", "name": "p", "fields": pair}}),
            Avro::Array(vec![pairs]),
        ),
    ];
    let declared = fields.iter().map(|(name, kind, _)| json!({"name": name, "type": kind}));
    let schema = json!({"type": "record", "name": "row", "fields": declared.collect_vec()});
    let schema = Schema::parse(&schema).unwrap();
    let mut writer = Writer::new(&schema, Vec::new());
    writer
        .append(Avro::Record(fields.map(|(name, _, value)| (name.into(), value)).into()))
        .unwrap();

    let counts = json!({"type": "map", "key-id": 7, "key": "int", "value-id": 8, "value": "long", "value-required": false});
    let columns = [
        column(2, "kind", "string"),
        column(3, "uid", "uuid"),
        column(4, "renamed", "timestamptz"),
        column(5, "last", "string"),
        column(6, "counts", counts),
    ];
    let names = ["id", "kind", "uid", "at", "last", "counts"].into_iter().zip(1..);
    let mapping =
        json!(names.map(|(name, id)| json!({"field-id": id, "names": [name]})).collect_vec());
    fs::write(table.files()[0].path(), writer.into_inner().unwrap()).unwrap();
    table.publish_edited(|metadata| {
        metadata["schemas"][0]["fields"].as_array_mut().unwrap().extend(columns);
        metadata["properties"]["schema.name-mapping.default"] = mapping.to_string().into();
    });
    let query = "SELECT id, kind, uid, renamed, last, counts FROM changes('shop_orders', NULL)";
    assert_eq!(
        rows(&session_of(&table).await, query).await,
        [format!("7 b {} 1969-12-31T23:59:59.999Z NULL {{1: 2}}", uuid.simple())]
    );
}

#[cfg(feature = "orc")]
#[tokio::test]
async fn orc_reads_only_the_stripes_and_columns_that_it_needs() {
    let table = format_fixture("orc_stripes");
    let query = |select: &str, filter: &str| {
        format!("SELECT {select} FROM changes('{table}', NULL, 'seq:1') WHERE {filter}")
    };
    let whole = run(&session(), &query("*", "true")).await;
    let narrow = run(&session(), &query("id", "true")).await;
    assert!(narrow.metric("bytes_read") < whole.metric("bytes_read") / 2);
    assert!(whole.metric("row_groups_read") > 2);
    for (filter, count) in [("id = 23000", 1), ("country = 'NO'", 1979)] {
        let found = run(&session(), &query("id", filter)).await;
        assert_eq!((found.row_count(), found.metric("row_groups_read")), (count, 1), "{filter}");
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if source.is_dir() {
            copy_folder(&source, &target)
        } else {
            _ = fs::copy(source, target).unwrap()
        }
    }
}

#[tokio::test]
async fn mutated_files_give_rows_or_a_typed_error() {
    for format in FORMATS {
        let (folder, ctx) = (tempfile::tempdir().unwrap(), session_caching(NO_CACHES));
        copy_folder(format_fixture(&format!("{format}_all_types")).as_ref(), folder.path());
        let files = fs::read_dir(folder.path().join("data")).unwrap();
        let files = files.map(|file| file.unwrap().path()).sorted().collect_vec();
        let query = format!("SELECT * FROM changes('{}', NULL, 'seq:1')", folder.path().display());
        let wholes = files.iter().map(|path| fs::read(path).unwrap()).collect_vec();
        let mut errors = 0;
        for seed in seeds(0..100) {
            let mut rng = StdRng::seed_from_u64(seed);
            for (path, whole) in files.iter().zip(&wholes) {
                fs::write(path, mutate(&mut rng, whole.clone(), 0..whole.len()).0).unwrap();
            }
            if let Err(error) = try_run(&ctx, &query).await {
                let typed = Error::find(&error);
                assert!(
                    matches!(typed, Some(Error::Damaged(_) | Error::Unsupported(_))),
                    "{error:?}"
                );
                errors += 1;
            }
        }
        assert!(errors > 0, "no mutation was noticed");
    }
}
