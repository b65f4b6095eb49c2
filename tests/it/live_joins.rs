//! A table beside a live feed is read as it stands at each step.

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{TableSource, register_table};
use itertools::Itertools;

use crate::harness::{feed_error, run};
use crate::queries::{FOLLOW, add, next, start, with_table};
use crate::support::{Mode, TestTable, orders};

/// The feed's table `t`, and `customers`. Each has the row 1 from Sweden.
async fn shop() -> (SessionContext, TestTable, TestTable) {
    let (mut table, mut customers) = (TestTable::new(2, orders()), TestTable::new(2, orders()));
    add(&mut table, 1, Some("SE"));
    add(&mut customers, 1, Some("SE"));
    let ctx = with_table(&table).await;
    register_table(&ctx, "customers", TableSource::path(customers.path())).await.unwrap();
    (ctx, table, customers)
}

fn live(query: &str) -> String {
    query.replace("LIVE", &format!("changes(t, NULL, {FOLLOW})"))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_order_of_a_new_customer_finds_its_match() {
    for query in [
        "SELECT c.id FROM LIVE o JOIN customers c ON c.id = o.id",
        "SELECT c.id FROM customers c JOIN LIVE o USING (id) ORDER BY _change_ordinal",
        "SELECT c.id FROM LIVE o LEFT JOIN customers c ON c.id = o.id",
        "SELECT c.id FROM customers c RIGHT JOIN LIVE o ON c.id BETWEEN o.id AND o.id + 0.5",
        "SELECT d.id FROM LIVE o JOIN customers c ON c.id = o.id JOIN customers d ON d.id = c.id",
        "SELECT c.id FROM LIVE o, (SELECT max(id) AS id FROM customers) c",
        "SELECT c.id FROM (SELECT * FROM LIVE LIMIT 3) o JOIN customers c ON c.id = o.id",
        "SELECT id FROM LIVE WHERE id IN (SELECT id FROM customers)",
        "SELECT id FROM LIVE o WHERE EXISTS (SELECT 1 FROM customers c WHERE c.id = o.id)",
        "SELECT id FROM LIVE WHERE id NOT IN (SELECT max(id) + 1 FROM customers)",
        "SELECT id FROM LIVE WHERE id = (SELECT max(id) FROM customers)",
        "SELECT (SELECT max(id) FROM customers) FROM LIVE",
        "SELECT (SELECT max(c.id) FROM customers c WHERE c.id = o.id) FROM LIVE o",
    ] {
        let (ctx, mut table, mut customers) = shop().await;
        let mut stream = start(&ctx, &live(query)).await;
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["1"], "{query}");
        for id in [2, 3] {
            add(&mut customers, id, None);
            add(&mut table, id, None);
            assert_eq!(next(&mut stream, 1).await.unwrap(), [id.to_string()], "{query}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_prepared_join_reads_a_hosts_table_anew_and_keeps_deletes() {
    let (ctx, mut table, _) = shop().await;
    run(&ctx, "CREATE TABLE known (id BIGINT) AS VALUES (1)").await;
    let query = "SELECT _change_type, id FROM LIVE JOIN known USING (id) WHERE country = $1";
    run(&ctx, &live(&format!("PREPARE p(VARCHAR) AS {query}"))).await;
    let mut stream = start(&ctx, "EXECUTE p('SE')").await;
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["INSERT 1"]);
    run(&ctx, "INSERT INTO known VALUES (2)").await;
    add(&mut table, 2, None);
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 2"));
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["DELETE 2"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn table_at_pins_a_table() {
    let (ctx, mut table, mut customers) = shop().await;
    let query = "SELECT o.id, c.id FROM LIVE o LEFT JOIN table_at(customers, 'main') c USING (id)";
    let mut stream = start(&ctx, &live(query)).await;
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["1 1"]);
    add(&mut customers, 2, None);
    add(&mut table, 2, None);
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["2 NULL"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn joined_rows_keep_apply_order() {
    let (ctx, mut table, mut customers) = shop().await;
    customers.append(&customers.generate(2..50, &["i"]));
    table.append(&table.generate(2..50, &["i", "'old'"]));
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id > 1", &[("name", "'new'")]));
    let query = "SELECT _change_ordinal, _change_type FROM LIVE o JOIN customers c USING (id)";
    let rows = next(&mut start(&ctx, &live(query)).await, 1 + 3 * 48).await.unwrap();
    let runs = rows.iter().map(String::as_str).dedup_with_count().collect_vec();
    assert_eq!(runs, [(1, "0 INSERT"), (48, "1 INSERT"), (48, "2 DELETE"), (48, "2 INSERT")]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_waits_for_the_end_or_reads_a_table_once_is_refused() {
    let (ctx, _table, _customers) = shop().await;
    let mut cases = vec![
        (
            "SELECT * FROM customers WHERE id > (SELECT max(id) FROM LIVE)".to_owned(),
            "never finish",
        ),
        ("SELECT * FROM LIVE a LEFT JOIN LIVE b USING (id)".to_owned(), "never finish"),
        (
            "SELECT * FROM customers FULL JOIN (SELECT * FROM LIVE LIMIT 2) USING (id)".to_owned(),
            "table_at",
        ),
    ];
    for condition in ["c.id = o.id", "c.id < o.id", "c.id = o.id OR c.name = o.name", "c.id > 0"] {
        for join in [
            "customers c LEFT JOIN LIVE o",
            "LIVE o RIGHT JOIN customers c",
            "LIVE o FULL JOIN customers c",
            "customers c LEFT ANTI JOIN LIVE o",
        ] {
            cases.push((format!("SELECT c.id FROM {join} ON {condition} LIMIT 1"), "never finish"));
        }
    }
    for (query, reason) in cases {
        let refusal = feed_error(&ctx, &live(&query)).await.to_string();
        assert!(refusal.contains(reason), "{query}\n{refusal}");
    }
}
