//! The tables and windows that are timed.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use iceberg::spec::PrimitiveType::{Double, Int, Long, String as Text, Timestamptz};
use parquet::basic::Compression;
use rand::rngs::StdRng;
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};

use crate::support::{Mode, Scope, TestTable, orders, primitive_schema};

/// A window that ends at its table's current snapshot.
pub struct Workload {
    pub table: TestTable,
    pub from: i64,
    /// The rows of its feed.
    pub changes: usize,
    /// The data files that it adds or removes.
    pub files: Vec<String>,
}

impl Workload {
    /// The window of the commits that `change` makes.
    fn of(mut table: TestTable, changes: usize, change: impl FnOnce(&mut TestTable)) -> Self {
        let data_files = |table: &TestTable| -> HashSet<String> {
            let files = table.files().into_iter().filter(|file| file.is_data());
            files.map(|file| file.path().to_owned()).collect()
        };
        let (from, before) = (table.head().unwrap(), data_files(&table));
        table.publish_once(change);
        let files = before.symmetric_difference(&data_files(&table)).cloned().collect();
        Workload { table, from, changes, files }
    }
}

/// Orders of eight columns, with values drawn from `seed`.
pub fn wide_rows(ids: impl IntoIterator<Item = usize>, seed: usize) -> RecordBatch {
    const COUNTRIES: [Option<&str>; 6] =
        [Some("SE"), Some("NO"), Some("DK"), Some("FI"), Some("IS"), None];
    let rng = &mut StdRng::seed_from_u64(seed as u64);
    let ids = Int64Array::from_iter_values(ids.into_iter().map(|id| id as i64));
    let mut below =
        |end: i64| Int64Array::from_iter_values((0..ids.len()).map(|_| rng.random_range(0..end)));
    let (customers, countries, amounts, cents) =
        (below(100_000), below(6), below(1000), below(1_000_000));
    let countries =
        StringArray::from_iter(countries.values().iter().map(|n| COUNTRIES[*n as usize]));
    let prices: Float64Array = cents.unary(|cents| cents as f64 / 100.0);
    let names = customers.values().iter().map(|customer| format!("customer-{customer}"));
    let names = StringArray::from_iter_values(names);
    let payload = |_| format!("{:032x}{:032x}", rng.random::<u128>(), rng.random::<u128>());
    let payloads = StringArray::from_iter_values((0..ids.len()).map(payload));
    let times: TimestampMicrosecondArray = ids.unary(|id| (1_700_000_000 + id) * 1_000_000);
    let columns: [(&str, ArrayRef); 8] = [
        ("id", Arc::new(ids)),
        ("customer", Arc::new(customers)),
        ("country", Arc::new(countries)),
        ("amount", Arc::new(amounts)),
        ("price", Arc::new(prices)),
        ("name", Arc::new(names)),
        ("payload", Arc::new(payloads)),
        ("ts", Arc::new(times)),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

/// Commits the ids from `first` as `files` files.
fn append_wide(table: &mut TestTable, first: usize, rows: usize, files: usize) {
    let start_of = |file: usize| first + rows * file / files;
    table.commit(|commit| {
        for file in 0..files {
            commit.add(&wide_rows(start_of(file)..start_of(file + 1), start_of(file)));
        }
    });
}

pub fn wide_table(version: u8, rows: usize, files: usize) -> TestTable {
    let schema = primitive_schema([
        ("id", Long),
        ("customer", Long),
        ("country", Text),
        ("amount", Int),
        ("price", Double),
        ("name", Text),
        ("payload", Text),
        ("ts", Timestamptz),
    ]);
    let mut table = TestTable::new(version, schema);
    table.layout.compression = Compression::ZSTD(Default::default());
    append_wide(&mut table, 0, rows, files);
    table
}

/// Four columns, so that a rewrite can hold them all.
fn narrow_table(rows: usize) -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.layout.compression = Compression::ZSTD(Default::default());
    table.layout.file_rows = 500_000;
    table.append(&table.generate(0..rows as i64, &["i", "'customer-' || i", "'SE'", "i % 1000"]));
    table
}

const RAISE: &[(&str, &str)] = &[("amount", "amount + 1")];
const EVERY_THOUSANDTH: &str = "id % 1000 = 7";

fn thousandths(rows: usize) -> usize {
    (7..rows).step_by(1000).count()
}

/// Four appends of two files each.
pub fn append(rows: usize) -> Workload {
    Workload::of(wide_table(2, 1000, 1), rows / 4 * 4, |table| {
        (0..4).for_each(|quarter| append_wide(table, rows + quarter * (rows / 4), rows / 4, 2));
    })
}

/// One update of every thousandth row, so every file is touched.
pub fn scattered(version: u8, mode: Mode, rows: usize, files: usize) -> Workload {
    Workload::of(wide_table(version, rows, files), 2 * thousandths(rows), |table| {
        table.commit(|commit| commit.update(mode, EVERY_THOUSANDTH, RAISE));
    })
}

/// One update, or one delete, of a single row in each of eight files.
pub fn point(rows: usize, is_update: bool) -> Workload {
    let one_in_each = format!("id % {} = {}", rows / 8, rows / 32);
    Workload::of(wide_table(2, rows, 8), if is_update { 16 } else { 8 }, |table| {
        table.commit(|commit| match is_update {
            true => commit.update(Mode::CopyOnWrite, &one_in_each, RAISE),
            false => commit.delete(Mode::CopyOnWrite, &one_in_each),
        });
    })
}

/// A rewrite of every row in another order: a `MERGE` of every thousandth, or a compaction.
pub fn reordered(rows: usize, is_merge: bool) -> Workload {
    let changes = if is_merge { 2 * thousandths(rows) } else { 0 };
    Workload::of(wide_table(2, rows, 8), changes, |table| {
        table.layout.merge_files = true;
        table.layout.shuffle = Some(1);
        table.layout.file_rows = rows / 4;
        match is_merge {
            true => table.commit(|c| c.update(Mode::CopyOnWrite, EVERY_THOUSANDTH, RAISE)),
            false => table.compact(),
        };
    })
}

/// Commits that each upsert the same hundred keys.
pub fn hot_keys(commits: usize) -> Workload {
    Workload::of(wide_table(2, 1000, 1), 200 * commits, |table| {
        for number in 0..commits {
            table.commit(|commit| commit.upsert(&["id"], &wide_rows(0..100, 1000 + number)));
        }
    })
}

/// Commits that each delete one row by its position.
pub fn position_catch_up(commits: usize) -> Workload {
    Workload::of(narrow_table(10_000), commits, |table| {
        for id in 0..commits {
            table.commit(|commit| commit.delete(Mode::MergeOnRead, &format!("id = {id}")));
        }
    })
}

/// Five inserts, one update and two deletes, by deletion vectors.
pub fn eight_events(rows: usize) -> Workload {
    Workload::of(wide_table(3, rows, 8), 9, |table| {
        append_wide(table, rows, 5, 1);
        table.commit(|c| c.update(Mode::MergeOnRead, &format!("id = {}", rows / 3), RAISE));
        table.commit(|c| c.delete(Mode::MergeOnRead, &format!("id IN (123, {})", rows - 123)));
    })
}

/// Commits that each upsert one in 4,000 rows, on random keys, by equality deletes.
pub fn upserts(rows: usize, commits: usize) -> Workload {
    let (mut rng, size) = (StdRng::seed_from_u64(1), rows.div_ceil(4000));
    Workload::of(wide_table(2, rows, 8), 2 * commits * size, |table| {
        for number in 0..commits {
            let upserted = wide_rows(sample(&mut rng, rows, size), rows + number);
            table.commit(|commit| commit.upsert(&["id"], &upserted));
        }
    })
}

/// Commits of ten rows.
pub fn small_commits(commits: usize) -> Workload {
    Workload::of(wide_table(2, 1000, 1), 10 * commits, |table| {
        (0..commits).for_each(|number| append_wide(table, 1000 + 10 * number, 10, 1));
    })
}

/// One copy-on-write update of every row.
pub fn update_all(rows: usize) -> Workload {
    Workload::of(wide_table(2, rows, rows.div_ceil(500_000)), 2 * rows, |table| {
        table.commit(|commit| commit.update(Mode::CopyOnWrite, "true", RAISE));
    })
}

/// One update of every thousandth row, which shuffles all rows across all files.
pub fn shuffle(rows: usize) -> Workload {
    Workload::of(narrow_table(rows), 2 * thousandths(rows), |table| {
        table.layout.merge_files = true;
        table.layout.shuffle = Some(1);
        table.commit(|commit| commit.update(Mode::CopyOnWrite, EVERY_THOUSANDTH, RAISE));
    })
}

/// One commit of twice as many equality keys as there are rows. They delete every other row.
pub fn many_keys(rows: usize) -> Workload {
    Workload::of(narrow_table(rows), rows.div_ceil(2), |table| {
        // Strided, so that bounds rule no delete file out.
        let keys = |file| table.generate(0..rows as i64 / 10, &[&format!("(i * 20 + {file}) * 2")]);
        let files: Vec<_> = (0..20).map(keys).collect();
        table.commit(|c| files.iter().for_each(|keys| c.delete_keys(Scope::Global, &["id"], keys)));
    })
}

/// One commit that adds a file and removes another, on a table of one-row files, 1,000 to a manifest.
pub fn one_commit_among(files: usize) -> Workload {
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 1;
    table.layout.most_manifests = usize::MAX;
    let row = ["i", "'customer-' || i", "'SE'", "1"];
    for first in (0..files as i64).step_by(1000) {
        table.append(&table.generate(first..(first + 1000).min(files as i64), &row));
    }
    Workload::of(table, 2, |table| {
        let (oldest, added) = (table.files()[0].clone(), table.generate(-1..0, &row));
        table.commit(|commit| {
            commit.remove_files(|file| file.path() == oldest.path());
            commit.add(&added);
        });
    })
}
