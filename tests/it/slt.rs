//! Runs `sqllogictest/*.slt`, each in a new session that has every fixture under its name.
//!
//! `SLT=key` runs only the files whose name holds `key`. `SLT_REWRITE=1` writes the output into them.

use std::path::Path;
use std::{env, fs};

use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use async_trait::async_trait;
use datafusion::error::DataFusionError;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{Error, TableSource, register_table};
use itertools::Itertools;
use sqllogictest::{
    AsyncDB, DBOutput, DefaultColumnType, Record, Runner, default_normalizer, default_validator,
    strict_column_validator,
};

use crate::embedding::{Wrapping, wrapping_session};
use crate::harness::{fixture, fixtures, session, try_run};

struct Session(SessionContext);

impl Session {
    async fn open(wrapping: Option<Wrapping>) -> Result<Self, Failure> {
        let ctx = wrapping.map_or_else(session, wrapping_session);
        for case in fs::read_dir(fixtures()).unwrap() {
            let case = case.unwrap().file_name().into_string().unwrap();
            let source = TableSource::path(fixture(&case)).with_guess_version(true);
            register_table(&ctx, &case, source).await?;
        }
        Ok(Session(ctx))
    }
}

/// A feed error after its kind, or DataFusion's own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Failure(String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind: String = format!("{error:?}").chars().take_while(|c| *c != '(').collect();
        Failure(masked(&format!("{kind}: {error}")))
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        let untyped = || Failure(masked(&error.strip_backtrace()));
        Error::find(&error).cloned().map_or_else(untyped, Failure::from)
    }
}

/// Hides what differs between checkouts and between builds of the fixtures.
fn masked(text: &str) -> String {
    const SNAPSHOT_ID_DIGITS: usize = 15;
    let text = text.replace(&format!("{}/", env!("CARGO_MANIFEST_DIR")), "");
    let runs = text.chars().chunk_by(char::is_ascii_digit);
    let runs = runs.into_iter().map(|(is_number, run)| match run.collect::<String>() {
        number if is_number && number.len() >= SNAPSHOT_ID_DIGITS => "<id>".to_owned(),
        other => other,
    });
    runs.collect()
}

#[async_trait]
impl AsyncDB for Session {
    type Error = Failure;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Failure> {
        let outcome = try_run(&self.0, sql).await?;
        let schema = outcome.plan.schema();
        if schema.fields().is_empty() {
            return Ok(DBOutput::StatementComplete(0));
        }
        let types = schema.fields().iter().map(|field| column_type(field.data_type())).collect();
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = Vec::new();
        for batch in &outcome.batches {
            let columns = batch.columns().iter();
            let columns =
                columns.map(|c| ArrayFormatter::try_new(c, &options).unwrap()).collect_vec();
            let cell = |text: String| if text.is_empty() { "(empty)".to_owned() } else { text };
            let row = |i| columns.iter().map(|c| cell(c.value(i).to_string())).collect_vec();
            rows.extend((0..batch.num_rows()).map(row));
        }
        if sql.starts_with("EXPLAIN") {
            let lines = rows.iter().flatten().flat_map(|cell| cell.lines());
            rows = lines.map(|line| vec![masked(line)]).collect();
        }
        Ok(DBOutput::Rows { types, rows })
    }

    async fn shutdown(&mut self) {}
}

fn column_type(data_type: &DataType) -> DefaultColumnType {
    match data_type {
        kind if kind.is_integer() => DefaultColumnType::Integer,
        kind if kind.is_numeric() => DefaultColumnType::FloatingPoint,
        _ => DefaultColumnType::Text,
    }
}

#[tokio::test]
async fn sqllogictest_files_hold() {
    let wanted = env::var("SLT").unwrap_or_default();
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("sqllogictest")).unwrap();
    let files = files.map(|file| file.unwrap().path()).sorted();
    let files = files
        .filter(|file| file.extension().is_some_and(|extension| extension == "slt"))
        .filter(|file| file.file_stem().unwrap().to_str().unwrap().contains(&wanted))
        .collect_vec();
    assert!(!files.is_empty(), "no file is named like `{wanted}`");

    let mut failures = Vec::new();
    for file in files {
        let mut runner = Runner::new(|| Session::open(None));
        runner.with_column_validator(strict_column_validator);
        if env::var_os("SLT_REWRITE").is_some() {
            let (rows, types) = (default_validator, strict_column_validator);
            runner.update_test_file(&file, " ", rows, default_normalizer, types).await.unwrap();
        } else if let Err(failure) = runner.run_file_async(&file).await {
            failures.push(failure.display(false).to_string());
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Every call's provider is behind a wrapper, so plans differ and only rows are compared.
#[tokio::test]
async fn the_files_on_where_hold_behind_a_wrapper() {
    let names = [
        "07_where",
        "08_subqueries",
        "09_composing",
        "16_option_deletes",
        "18_change_events",
        "25_plain_sql",
        "26_joins_and_recursion",
        "35_diff_where",
    ];
    let mut failures = Vec::new();
    for (name, wrapping) in names.into_iter().cartesian_product(Wrapping::ALL) {
        let file = format!("{}/sqllogictest/{name}.slt", env!("CARGO_MANIFEST_DIR"));
        let mut runner = Runner::new(|| Session::open(Some(wrapping)));
        for record in sqllogictest::parse_file(file).unwrap() {
            if matches!(&record, Record::Query { sql, .. } if sql.starts_with("EXPLAIN")) {
                continue;
            }
            if let Err(failure) = runner.run_async(record).await {
                failures.push(format!("{wrapping:?}: {}", failure.display(false)));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
