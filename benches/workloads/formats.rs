//! An append in Avro and in ORC files, beside each format's library decoding the same files.

use std::fs::File;
use std::io::BufReader;
use std::time::Instant;

use iceberg::spec::DataFileFormat;
use iceberg::spec::PrimitiveType::{Double, Int, Long, String as Text};

use crate::measure::Query;
use crate::support::{TestTable, commit_in_formats, primitive_schema};
use crate::tables::Workload;

const FILES: usize = 8;
const RUNS: usize = 3;

pub async fn run(rows: usize) {
    compare(DataFileFormat::Avro, rows, "apache-avro", |file| {
        apache_avro::Reader::new(BufReader::new(file)).unwrap().map(Result::unwrap).count()
    })
    .await;
    #[cfg(feature = "orc")]
    compare(DataFileFormat::Orc, rows, "orc-rust", |file| {
        let batches = orc_rust::ArrowReaderBuilder::try_new(file).unwrap().build();
        batches.map(|batch| batch.unwrap().num_rows()).sum()
    })
    .await;
}

/// `decode` counts the rows of a file. It gets as many threads as the feed.
async fn compare(format: DataFileFormat, rows: usize, library: &str, decode: fn(File) -> usize) {
    let workload = append(format, rows);
    let feed = Query::of(&workload).report(&format!("append, {format}")).await;
    let files = workload.table.files();
    let threads = std::thread::available_parallelism().unwrap().get();
    let time = |_| {
        let started = Instant::now();
        let decoded: usize = std::thread::scope(|scope| {
            let shares = files.chunks(files.len().div_ceil(threads)).map(|share| {
                scope.spawn(move || {
                    share.iter().map(|file| decode(File::open(file.path()).unwrap())).sum::<usize>()
                })
            });
            shares.collect::<Vec<_>>().into_iter().map(|share| share.join().unwrap()).sum()
        });
        assert_eq!(decoded, rows);
        started.elapsed().as_secs_f64()
    };
    let seconds = (0..RUNS).map(time).fold(f64::INFINITY, f64::min);
    println!("  takes {:.2} times the {seconds:.3} seconds of {library}", feed.seconds / seconds);
}

fn append(format: DataFileFormat, rows: usize) -> Workload {
    let columns =
        [("id", Long), ("country", Text), ("amount", Int), ("price", Double), ("name", Text)];
    let mut table = TestTable::new(2, primitive_schema(columns));
    table.layout.file_rows = rows.div_ceil(FILES);
    let from = table.commit(|_| {});
    let values = [
        "i",
        "CASE i % 3 WHEN 0 THEN 'SE' WHEN 1 THEN 'NO' END",
        "i * 7919 % 1000",
        "i * 104729 % 1000000 / 100.0",
        "'customer-' || (i * 15485863 % 100000)",
    ];
    let appended = table.generate(0..rows as i64, &values);
    commit_in_formats(&mut table, &[(format, &|commit| commit.add(&appended))]);
    Workload { table, from, changes: rows, files: Vec::new() }
}
