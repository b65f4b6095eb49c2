//! No query gets a hidden value out of `examples/engine.rs`.
//!
//! Two servers have tables that agree on all that a tenant may see, and on nothing else. So any
//! difference between their answers, be it in rows, plans, counts or errors, is a leak.

#[allow(dead_code)]
#[path = "../../../examples/engine.rs"]
mod engine;

use std::net::SocketAddr;

use datafusion_iceberg_changes::TableSource;
use iceberg::spec::Transform;
use itertools::Itertools;
use rand::prelude::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::seeds;
use crate::support::{Mode, Scope, TestTable, orders};

struct Tenant {
    token: &'static str,
    country: &'static str,
    visible: &'static str,
    hidden: &'static str,
}

const TENANTS: [Tenant; 2] = [
    Tenant { token: "sweden-token", country: "SE", visible: "name", hidden: "amount" },
    Tenant { token: "norway-token", country: "NO", visible: "amount", hidden: "name" },
];
const COMMITS: usize = 7;

/// `shared` decides what `tenant` sees, and `own` all the rest. Its rows have ids under 100.
fn history(tenant: &Tenant, mut shared: StdRng, mut own: StdRng) -> TestTable {
    let mut table = TestTable::new(2, orders());
    if own.random() {
        table.partition_by(&[("country", Transform::Identity)]);
    }
    let row = |id: usize, country: Value, seen: u8, unseen: u8| match tenant.visible {
        "name" => json!([id, format!("n{seen}"), country, unseen]),
        _ => json!([id, format!("n{unseen}"), country, seen]),
    };
    for step in 0..COMMITS {
        let mut rows = (0..3)
            .map(|n| row(3 * step + n, json!(tenant.country), shared.random(), own.random()))
            .collect_vec();
        for n in 0..own.random_range(0..40) {
            let country = [json!("DK"), json!("FI"), Value::Null].choose(&mut own).unwrap().clone();
            rows.push(row(100 + 40 * step + n, country, own.random(), own.random()));
        }
        let (gone, leaving) = (shared.random_range(0..20), shared.random_range(0..20));
        let keys = table.batch(json!([
            [gone, null, null, null],
            [own.random_range(100..300), null, null, null]
        ]));
        let rows = table.batch(json!(rows));
        let mode = *[Mode::CopyOnWrite, Mode::MergeOnRead].choose(&mut own).unwrap();
        let (way, some) = (own.random_range(0..2), own.random_range(2..9));
        let blank = if tenant.hidden == "name" { "'edited'" } else { "77" };
        table.commit(|commit| {
            match way {
                0 => commit.delete_keys(Scope::Global, &["id"], &keys),
                _ => {
                    commit.delete(mode, &format!("id = {gone} OR (id >= 100 AND id % {some} = 0)"))
                }
            }
            commit.add(&rows);
        });
        table.commit(|commit| {
            let stays = format!("CASE WHEN id = {leaving} THEN NULL ELSE country END");
            let edited = format!("id = {leaving} OR id % {some} = 1");
            commit.update(mode, &edited, &[("country", &stays), (tenant.hidden, blank)]);
        });
    }
    table
}

fn random_query(tenant: &Tenant, rng: &mut StdRng) -> String {
    let Tenant { visible, hidden, .. } = tenant;
    let mut pick = |choices: &[&str]| (*choices.choose(rng).unwrap()).to_owned();
    let from = pick(&["NULL", "'seq:1'", "'seq:4'", "'main~1'", "'main~4'"]);
    let column = pick(&["id", "id", visible, visible, hidden, "country"]);
    let predicate = pick(&[
        "$ IS NULL",
        "$ > '5'",
        "$ <> '77'",
        "CAST($ AS TINYINT) > 0",
        "1 / (id - 101) = 0",
        "$ NOT IN ('DK', '3')",
    ]);
    let predicate = predicate.replace('$', &column);
    let (filter, columns) = (
        format!(", filter => '{}'", predicate.replace('\'', "''")),
        format!(", columns => '{column}'"),
    );
    let key = format!(", key => '{column}'");
    let options = pick(&[
        "",
        "",
        ", net => true",
        ", deletes => 'keys'",
        ", updates => true",
        &filter,
        &columns,
        &key,
    ]);
    let source = pick(&[
        "orders",
        "changes(orders, $)",
        "changes(orders, $)",
        "changes(orders, $)",
        "(SELECT before.id AS old, after.id AS id, before, after, op FROM change_events(orders, $))",
        "history(orders, $)",
        "change_plan(orders, $)",
        "(SELECT sequence_number AS id, operation, summary FROM snapshots(orders))",
        "table_at(orders, 'seq:5')",
        "orders CHANGES FROM VERSION 3",
        "orders VERSION AS OF 'main'",
    ]);
    let source = source.replace('$', &format!("{from}{options}"));
    let within = format!("WHERE {column} IN (SELECT {column} FROM orders) OR id = 101");
    let condition = pick(&["", "", &format!("WHERE {predicate}"), &within]);
    let shown = pick(&["*", "*", "count(*)", "min(id), max(id)", &column]);
    let explain = pick(&[
        "",
        "",
        "",
        "EXPLAIN ",
        "EXPLAIN VERBOSE ",
        "EXPLAIN FORMAT tree ",
        "EXPLAIN ANALYZE ",
    ]);
    format!("{explain}SELECT {shown} FROM {source} {condition}")
}

async fn serve(table: &TestTable) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(engine::Engine::new(TableSource::path(table.path())).unwrap().serve(listener));
    address
}

/// The lines of the answer, sorted, less what differs between any two tables or runs.
async fn answer(server: SocketAddr, token: &str, query: &str) -> Vec<String> {
    let mut connection = TcpStream::connect(server).await.unwrap();
    connection.write_all(format!("{token}\n{query}\n").as_bytes()).await.unwrap();
    let (mut lines, mut answer) = (BufReader::new(connection).lines(), Vec::new());
    while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.is_empty()) {
        // Other operators' metrics follow the timing and the batches of visible rows.
        if query.starts_with("EXPLAIN ANALYZE")
            && !line.contains("ChangesExec")
            && !line.starts_with("error")
        {
            continue;
        }
        let words = line.split(|c: char| !c.is_alphanumeric() && !"@#:.-_".contains(c));
        let varies = |word: &&str| {
            let digits = word.chars().filter(char::is_ascii_digit).count();
            digits >= 12 || word.contains("orders@") || word.starts_with(['#', '-'])
        };
        answer.push(words.filter(|word| !word.is_empty() && !varies(word)).join(" "));
    }
    answer.sort();
    answer
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_tenants_answers_do_not_depend_on_what_is_hidden() {
    let (mut with_rows, mut refused) = (0, 0);
    for seed in seeds(0..4) {
        let (tenant, rng) = (&TENANTS[seed as usize % 2], StdRng::seed_from_u64);
        let tables = [1, 2].map(|world| history(tenant, rng(seed), rng(1000 * world + seed)));
        let (one, other) = (serve(&tables[0]).await, serve(&tables[1]).await);
        let (mut rng, file) = (rng(seed), tables[0].files()[0].path().to_owned());
        for query in (0..60).map(|_| random_query(tenant, &mut rng)) {
            let first = answer(one, tenant.token, &query).await;
            assert_eq!(first, answer(other, tenant.token, &query).await, "{query}");
            let mut words = first.iter().flat_map(|line| line.split([' ', '.', ':', '@']));
            assert!(
                !words.any(|word| word == tenant.hidden) || query.contains(tenant.hidden),
                "{query}"
            );
            with_rows += usize::from(first.len() > 5);
            refused += usize::from(first.iter().any(|line| line.starts_with("error")));
        }
        for query in [
            format!("SELECT * FROM '{file}'"),
            format!("SELECT * FROM changes('{}', NULL)", tables[0].path()),
            format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{file}'"),
        ] {
            assert!(answer(one, tenant.token, &query).await[0].starts_with("error"), "{query}");
        }
        assert_eq!(answer(one, "guess", "SELECT * FROM orders").await, ["error: unknown token"]);
    }
    assert!(
        with_rows > 40 && refused > 20,
        "{with_rows} answers had rows, and {refused} were errors"
    );
}
