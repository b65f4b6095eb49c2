//! A damaged or unsupported table gives one typed error that names the table and the file.

use std::fs;
use std::path::Path;

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{Error, TableSource, register_table};
use iceberg::spec::{DataFileBuilder, DataFileFormat};
use serde_json::{Value, json};

use crate::harness::{NO_CACHES, feed_error, rows, session_caching, try_run};
use crate::support::{Mode, Scope, TestTable, orders};

pub const FEED: &str = "SELECT * FROM changes('shop_orders', NULL)";

/// A table whose whole feed needs every one of its files, of every kind.
pub fn table_with_deletes(version: u8) -> TestTable {
    let mut table = TestTable::new(version, orders());
    table.append(&table.generate(0..20, &["i", "'name ' || i", "'SE'", "i * 10"]));
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id IN (1, 2, 3)"));
    let key = table.generate(7..9, &["i"]);
    table.commit(|commit| commit.delete_keys(Scope::Global, &["id"], &key));
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id = 12", &[("amount", "0")]));
    table.remove_orphans();
    table
}

/// A session without caches, which knows `table` as `shop_orders`.
pub async fn session_of(table: &TestTable) -> SessionContext {
    let ctx = session_caching(NO_CACHES);
    register_table(&ctx, "shop_orders", TableSource::path(table.path())).await.unwrap();
    ctx
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().unwrap().to_str().unwrap()
}

/// What is amiss with the feed's outcome, if it is not the error for a damaged `path`.
async fn unless_reported(ctx: &SessionContext, path: &str) -> Option<String> {
    let error = match try_run(ctx, FEED).await {
        Ok(outcome) => return Some(format!("gave {} rows", outcome.row_count())),
        Err(error) => error,
    };
    let is_clear = |text: String| text.contains("shop_orders") && text.contains(file_name(path));
    match Error::find(&error) {
        Some(Error::Damaged(detail)) if is_clear(detail.to_string()) => None,
        _ => Some(format!("{error:?}")),
    }
}

#[tokio::test]
async fn any_missing_cut_or_overwritten_file_is_reported() {
    let mut problems = Vec::new();
    for version in [2, 3] {
        let table = table_with_deletes(version);
        let ctx = session_of(&table).await;
        for path in table.stored_files().iter().filter(|path| !path.ends_with("hint.text")) {
            let whole = fs::read(path).unwrap();
            let damages = [
                ("missing", None),
                ("empty", Some(Vec::new())),
                ("halved", Some(whole[..whole.len() / 2].to_vec())),
                ("overwritten", Some(vec![b'x'; whole.len()])),
            ];
            for (damage, mut content) in damages {
                match (damage, file_name(path).rsplit('.').next()) {
                    // A folder without any metadata file is no table, rather than a damaged one.
                    ("missing", Some("json")) => continue,
                    // Only the vectors of a Puffin file are read, and they lie at its start.
                    ("halved", Some("puffin")) => content = Some(whole[..20].to_vec()),
                    _ => {}
                }
                content
                    .map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes))
                    .unwrap();
                let problem = unless_reported(&ctx, path).await;
                problems.extend(problem.map(|it| format!("v{version}, {damage} {path}: {it}")));
                fs::write(path, &whole).unwrap();
            }
        }
        assert_eq!(rows(&ctx, FEED).await.len(), 27);
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

/// Such a file is still valid Avro, with fewer records.
#[tokio::test]
async fn a_manifest_or_list_cut_after_its_header_is_reported() {
    const SYNC_MARKER_BYTES: usize = 16;
    let table = table_with_deletes(2);
    let ctx = session_of(&table).await;
    let list = table.manifest_list_path(table.head().unwrap()).to_owned();
    for path in [&table.manifest_paths()[0], &list] {
        let whole = fs::read(path).unwrap();
        let marker = &whole[whole.len() - SYNC_MARKER_BYTES..];
        let header = whole.windows(SYNC_MARKER_BYTES).position(|bytes| bytes == marker).unwrap();
        fs::write(path, &whole[..header + SYNC_MARKER_BYTES]).unwrap();
        assert_eq!(unless_reported(&ctx, path).await, None, "{path}");
        fs::write(path, whole).unwrap();
    }
}

#[tokio::test]
async fn an_equality_delete_file_without_its_key_is_reported() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..3, &["i"]));
    let key = table.generate(0..1, &["i"]);
    table.commit(|commit| {
        commit.delete_keys(Scope::Global, &["id"], &key);
        commit.edit_entries(|entry| _ = entry.equality_ids(Some(vec![4])));
    });
    let error = feed_error(&session_of(&table).await, FEED).await.to_string();
    for part in ["shop_orders", file_name(table.files()[1].path()), "amount"] {
        assert!(error.contains(part), "no `{part}` in: {error}");
    }
}

/// A table of ids 0 to 2, whose manifest entry `edit` has changed.
fn misdescribed(edit: impl Fn(&mut DataFileBuilder) -> &mut DataFileBuilder) -> TestTable {
    let mut table = TestTable::new(2, orders());
    let rows = table.generate(0..3, &["i"]);
    table.commit(|commit| {
        commit.add(&rows);
        commit.edit_entries(|entry| _ = edit(entry));
    });
    table
}

#[tokio::test]
async fn a_wrong_recorded_file_size_is_no_obstacle() {
    for size in [0, 100, 1 << 30] {
        let table = misdescribed(|entry| entry.file_size_in_bytes(size));
        let ids =
            rows(&session_of(&table).await, "SELECT id FROM changes('shop_orders', NULL)").await;
        assert_eq!(ids, ["0", "1", "2"], "recorded as {size} bytes");
    }
}

#[tokio::test]
async fn encrypted_files_and_other_formats_are_unsupported() {
    for (table, cause) in [
        (misdescribed(|entry| entry.file_format(DataFileFormat::Puffin)), "puffin"),
        (misdescribed(|entry| entry.key_metadata(Some(vec![1, 2, 3]))), "encrypted"),
    ] {
        let error = feed_error(&session_of(&table).await, FEED).await;
        assert!(matches!(error, Error::Unsupported(_)), "{error:?}");
        let message = error.to_string().to_lowercase();
        for part in ["shop_orders", file_name(table.files()[0].path()), cause] {
            assert!(message.contains(part), "no `{part}` in: {message}");
        }
    }
}

/// The error of a table whose latest metadata `edit` has changed.
async fn error_after(edit: impl FnOnce(&mut Value)) -> Error {
    let mut table = TestTable::new(3, orders());
    table.append(&table.generate(0..3, &["i"]));
    table.append(&table.generate(3..6, &["i"]));
    let ctx = session_of(&table).await;
    table.publish_edited(edit);
    let error = feed_error(&ctx, FEED).await;
    assert!(error.to_string().contains("shop_orders"), "{error}");
    error
}

#[tokio::test]
async fn unsupported_metadata_is_named() {
    for (pointer, value, cause) in [
        ("/format-version", json!(9), "9"),
        ("/schemas/0/fields/1/type", json!("interval"), "interval"),
        ("/schemas/0/fields/1/type", json!("geography(srid:4326, rhumb)"), "rhumb"),
        ("/schemas/0/fields/1/type", json!("fixed[0]"), "fixed[0]"),
    ] {
        let error = error_after(|metadata| *metadata.pointer_mut(pointer).unwrap() = value).await;
        assert!(matches!(error, Error::Unsupported(_)), "{error:?}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    let error = error_after(|metadata| metadata["snapshots"][1]["key-id"] = json!("k")).await;
    assert!(matches!(error, Error::Unsupported(_)), "{error:?}");
    assert!(error.to_string().contains("encrypted"), "{error}");
}

#[tokio::test]
async fn metadata_that_names_what_it_lacks_is_damage() {
    let edits: [fn(&mut Value); 3] = [
        |metadata| metadata["current-schema-id"] = json!(9),
        |metadata| metadata["partition-specs"] = json!([]),
        |metadata| _ = metadata["snapshots"].as_array_mut().unwrap().pop(),
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        let error = error_after(edit).await;
        assert!(matches!(error, Error::Damaged(_)), "edit {index}: {error:?}");
    }
}

#[tokio::test]
async fn a_cycle_of_parents_is_damage() {
    let error = error_after(|metadata| {
        metadata["snapshots"][0]["parent-snapshot-id"] = metadata["current-snapshot-id"].clone();
    });
    let error = error.await;
    assert!(matches!(error, Error::Damaged(_)), "{error:?}");
}

#[tokio::test]
async fn a_column_stored_as_another_type_is_not_cast() {
    let error = error_after(|metadata| metadata["schemas"][0]["fields"][1]["type"] = json!("int"));
    let error = error.await;
    assert!(error.to_string().contains("data.parquet"), "{error}");
}
