//! A scheduler and executors as processes of their own, on loopback.

#![cfg(all(feature = "ballista", unix))]

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ballista::prelude::{SessionConfigExt, SessionContextExt};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{ChangesExtension, ChangesLogicalCodec};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::harness::{fixture, rows, session};
use crate::live::command::{Done, Home, PATIENCE, Running};
use crate::live::mock::{Request, Response, Server};
use crate::support::{Mode, TestTable, orders};

/// No executor is taken for lost, however busy the machine is.
const NEVER: &str = "600";

struct Cluster {
    home: Home,
    address: String,
    scheduler: Running,
}

impl Cluster {
    fn start(executor_timeout: &str) -> Self {
        // Even the smallest rewrites are shuffled.
        let home = Home::new().with_variable("DATAFUSION_OPTIMIZER_REPARTITION_FILE_MIN_SIZE", "0");
        let flags = ["scheduler", "--bind", "127.0.0.1:0", "--executor-timeout", executor_timeout];
        let scheduler = Running::start(&mut home.command(&flags));
        let address =
            scheduler.until_it_says("listening on").rsplit(' ').next().unwrap().to_owned();
        Cluster { home, address, scheduler }
    }

    fn executor(&self, flags: &[String]) -> Running {
        let own = ["executor", "--scheduler", &self.address, "--tasks", "1", "--work-dir", "work"];
        let executor = Running::start(self.home.command(&own).args(flags));
        self.scheduler.until_it_says("joined");
        executor
    }

    fn submit(&self, query: &str, flags: &[String]) -> Running {
        let own =
            ["sql", query, "--format", "csv", "--ballista", &self.address, "--partitions", "4"];
        Running::start(self.home.command(&own).args(flags))
    }

    fn sql(&self, query: &str) -> Done {
        self.submit(query, &[]).wait()
    }

    fn local(&self, query: &str, flags: &[String]) -> Done {
        self.home.command(&["sql", query, "--format", "csv"]).args(flags).output().unwrap().into()
    }

    /// The files that executors keep for jobs.
    fn job_folders(&self) -> Vec<PathBuf> {
        let list = |folder: &Path| std::fs::read_dir(folder).unwrap().map(|e| e.unwrap().path());
        list(&self.home.path("work")).flat_map(|executor| list(&executor)).collect()
    }
}

#[track_caller]
fn sorted(done: &Done) -> Vec<&str> {
    done.text().lines().sorted().collect()
}

/// Four files, rewritten twice with their rows in another order. Some countries are NULL.
fn rewritten() -> TestTable {
    let mut table = TestTable::new(3, orders());
    table.layout.file_rows = 100;
    let country = "CASE i % 3 WHEN 0 THEN 'SE' WHEN 1 THEN 'NO' END";
    table.append(&table.generate(0..400, &["i", "'n' || i", country, "i % 50"]));
    (table.layout.merge_files, table.layout.shuffle) = (true, Some(1));
    table.commit(|c| c.update(Mode::CopyOnWrite, "id % 7 = 0", &[("amount", "amount + 1")]));
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id % 11 = 0"));
    table
}

#[test]
fn a_cluster_answers_as_one_process_does() {
    let (cluster, table) = (Cluster::start(NEVER), rewritten());
    let mut executors = [cluster.executor(&[]), cluster.executor(&[])];
    let fill = |query: &str| {
        query
            .replace("FEED", "changes(TABLE, NULL)")
            .replace("TABLE", &format!("'{}'", table.path()))
    };
    let unordered = [
        "SELECT * FROM FEED",
        "SELECT * FROM FEED WHERE country = 'SE'",
        "SELECT * FROM FEED WHERE country IN (SELECT 'SE')",
        "SELECT * FROM FEED WHERE country NOT IN (SELECT country FROM FEED WHERE id = 0)",
        "SELECT * FROM FEED WHERE amount > (SELECT avg(amount) FROM FEED)",
        "SELECT * FROM FEED WHERE array_has(make_array(country, 'DK'), 'SE')",
        "SELECT id FROM FEED a WHERE NOT EXISTS (SELECT 1 FROM FEED b WHERE b.amount > a.id)",
        "SELECT id FROM FEED a WHERE country IN (SELECT country FROM FEED b WHERE b.id = a.amount)",
        "SELECT a.id, b.id FROM FEED a LEFT JOIN changes(TABLE, 'main~1') b ON a.id = b.amount",
        "SELECT n, id FROM (VALUES (7), (-1)) v(n) LEFT JOIN FEED ON n = id",
        "SELECT count(*) FROM FEED a JOIN FEED b USING (id)",
        "SELECT count(*) FROM (SELECT a.id FROM FEED a JOIN FEED b USING (id) LIMIT 9)",
        "SELECT country, _change_type, count(*), sum(amount) FROM FEED GROUP BY 1, 2",
        "SELECT id, count(*) OVER (PARTITION BY id ORDER BY _change_ordinal, _change_type) FROM FEED",
        "SELECT id, op, before.amount, after.amount FROM (SELECT *, after.id id FROM change_events(TABLE, 'main~2'))",
        "SELECT * FROM changes(TABLE, 'main~2', key => 'id', net => true, filter => 'amount < 20')",
        "SELECT * FROM changes(TABLE, 'main', 'main')",
        "SELECT * FROM FEED WHERE false",
        "SELECT id, count(*) FILTER (WHERE _change_type = 'DELETE') OVER (PARTITION BY id) FROM FEED",
        "SELECT count(*) FROM FEED GROUP BY GROUPING SETS (())",
        "SELECT id, count(*) FILTER (WHERE _change_type = 'DELETE'), count(DISTINCT amount) FROM FEED GROUP BY 1",
        "SELECT * FROM snapshots(TABLE)",
        "SELECT id FROM FEED WHERE _change_type = 'INSERT' EXCEPT ALL SELECT amount FROM FEED",
        "SELECT id, array_agg(amount ORDER BY amount), array_agg(amount ORDER BY amount DESC) AS down FROM FEED GROUP BY 1",
        "SELECT country, _change_ordinal, count(*) FROM FEED GROUP BY ROLLUP (_change_ordinal, country)",
        "SELECT DISTINCT map(make_array(name), make_array(country)) AS m FROM FEED",
    ];
    for query in unordered.map(fill) {
        assert_eq!(sorted(&cluster.sql(&query)), sorted(&cluster.local(&query, &[])), "{query}");
    }
    let ordered = [
        "SELECT _change_ordinal, _change_type FROM FEED ORDER BY 1, 2",
        "SELECT id, _change_ordinal, _change_type FROM FEED ORDER BY 1 DESC, 2, 3 LIMIT 30 OFFSET 5",
    ];
    for query in ordered.map(fill) {
        assert_eq!(cluster.sql(&query).text(), cluster.local(&query, &[]).text(), "{query}");
    }

    let analyzed = cluster.sql(&fill("EXPLAIN ANALYZE SELECT * FROM changes(TABLE, 'main~1')"));
    let remote = analyzed.text().lines().find(|line| line.contains("ClusterExec")).unwrap();
    assert!(analyzed.text().contains("DifferenceExec"), "{}", analyzed.text());
    // Of 400 rows, 37 are deleted and the others cancel with their copies.
    assert!(remote.contains("rows_cancelled=726"), "{remote}");
    cluster.sql(&fill("SELECT * FROM changes(TABLE, 42)")).fails(3, "needs full reload");
    executors[0].until(|| cluster.job_folders().is_empty());
}

#[test]
fn a_views_scans_and_lookups_run_on_the_cluster() {
    let (cluster, table) = (Cluster::start(NEVER), rewritten());
    let _executors = [cluster.executor(&[]), cluster.executor(&[])];
    let flags = [format!("--table=t={}", table.path())];
    let views = [
        "SELECT a.country, avg(a.id) AS mean, stddev(b.id) AS spread FROM t a JOIN t b ON a.amount = b.id GROUP BY 1",
        "SELECT amount, count(*) AS n, max(name) AS last FROM t GROUP BY 1",
    ];
    for (view, from) in views.into_iter().cartesian_product(["NULL", "'main~2'"]) {
        let query = format!("CREATE VIEW v AS {view}; SELECT * FROM changes('v', {from})");
        assert_eq!(
            sorted(&cluster.submit(&query, &flags).wait()),
            sorted(&cluster.local(&query, &flags)),
            "{query}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ballistas_own_client_can_send_a_feed() {
    let (cluster, table) = (Cluster::start(NEVER), rewritten());
    let _executor = cluster.executor(&[]);
    let config = SessionConfig::new_with_ballista()
        .with_repartition_file_min_size(0)
        .with_ballista_logical_extension_codec(Arc::new(ChangesLogicalCodec::default()));
    let state = SessionContext::new_with_config(config.with_target_partitions(3)).state();
    let url = format!("df://{}", cluster.address);
    let remote = SessionContext::remote_with_state(&url, state).await.unwrap();
    ChangesExtension::new().with_paths(true).register(&remote).unwrap();
    for query in [
        "SELECT * FROM FEED WHERE country = 'SE'",
        "SELECT * FROM FEED WHERE country IN (SELECT 'SE')",
        "SELECT * FROM FEED WHERE (country NOT IN (SELECT 'SE')) IS TRUE",
        "SELECT id FROM FEED WHERE _change_type = 'INSERT' EXCEPT ALL SELECT amount FROM FEED",
        "SELECT array_agg(_change_ordinal ORDER BY _change_ordinal DESC) FROM FEED",
        "SELECT country, _change_ordinal, count(*) FROM FEED GROUP BY CUBE (_change_ordinal, country)",
    ] {
        let query = query.replace("FEED", &format!("changes('{}', NULL)", table.path()));
        assert_eq!(rows(&remote, &query).await, rows(&session(), &query).await, "{query}");
    }
}

/// A bucket that holds `table`, and answers a request only once `may_answer` says so.
fn bucket(
    table: &TestTable,
    may_answer: impl Fn(&Request) -> bool + Send + Sync + 'static,
) -> Server {
    let root = PathBuf::from(table.path()).parent().unwrap().to_owned();
    Server::start(move |request| {
        let start = Instant::now();
        while !may_answer(request) && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(5));
        }
        Response::object(&root, request)
    })
}

fn url_in_bucket(table: &TestTable) -> String {
    let metadata = PathBuf::from(table.metadata_path());
    let root = Path::new(table.path()).parent().unwrap();
    format!("s3://bucket/{}", metadata.strip_prefix(root).unwrap().display())
}

/// Kills an executor as it opens its file number `fatal_file`, while the other has yet to finish.
fn lose_an_executor(bounds: &str, fatal_file: usize) {
    let (cluster, table) = (Cluster::start("15"), rewritten());
    let is_stuck = Arc::new(AtomicBool::new(false));
    let (opened, stuck) = (Mutex::new(Vec::new()), is_stuck.clone());
    let trap = bucket(&table, move |request| {
        let mut opened = opened.lock();
        if !opened.contains(&request.target) {
            opened.push(request.target.clone());
        }
        stuck.store(opened.len() >= fatal_file, Ordering::SeqCst);
        opened.len() < fatal_file
    });
    let stuck = is_stuck.clone();
    let (slow, open) =
        (bucket(&table, move |_| stuck.load(Ordering::SeqCst)), bucket(&table, |_| true));
    let (victim, _survivor) =
        (cluster.executor(&trap.s3_flags()), cluster.executor(&slow.s3_flags()));

    let query = format!("SELECT * FROM changes('{}', {bounds})", url_in_bucket(&table));
    let mut client = cluster.submit(&query, &open.s3_flags());
    client.until(|| is_stuck.load(Ordering::SeqCst));
    victim.kill();
    let done = client.wait();
    assert_eq!(sorted(&done), sorted(&cluster.local(&query, &open.s3_flags())));
    assert!(done.stderr.contains("an executor was lost"), "{}", done.stderr);
}

#[test]
fn losing_an_executor_that_holds_part_of_the_result_repeats_no_row() {
    lose_an_executor("NULL, 'main~2'", 2);
}

#[test]
fn losing_an_executor_in_a_shuffle_loses_no_row() {
    lose_an_executor("'main~2'", 1);
}

#[test]
fn an_executor_uses_its_own_credentials_and_says_when_they_fail() {
    let (cluster, table) = (Cluster::start(NEVER), rewritten());
    let (open, closed) = (bucket(&table, |_| true), Server::start(|_| Response::new(403, "")));
    let _executor = cluster.executor(&closed.s3_flags());
    let query = format!("SELECT * FROM changes('{}', NULL)", url_in_bucket(&table));
    let flags = [&open.s3_flags()[..], &["--property=s3.session-token=client-only".to_owned()]];

    let done = cluster.submit(&query, &flags.concat()).wait();
    done.fails(1, "an executor failed: s3://bucket/");
    done.fails(1, ".parquet was denied");
    assert!(closed.requests().iter().all(|asked| !format!("{asked:?}").contains("client-only")));
}

#[test]
fn errors_on_an_executor_are_plain() {
    let (cluster, table) = (Cluster::start(NEVER), rewritten());
    let _executor = cluster.executor(&[]);
    let feed = format!("changes('{}', NULL)", table.path());
    cluster.sql(&format!("SELECT name::int FROM {feed}")).fails(1, "failed: Cannot cast string 'n");
    std::fs::remove_file(table.files()[0].path()).unwrap();
    let done = cluster.sql(&format!("SELECT * FROM {feed}"));
    done.fails(1, &format!("{} is missing", table.files()[0].path()));
    assert!(!done.stderr.contains('\\'), "{}", done.stderr);
}

#[test]
fn a_cluster_without_executors_says_so() {
    let query = format!("SELECT * FROM changes('{}', NULL)", fixture("appends"));
    Cluster::start("3").sql(&query).fails(1, "the scheduler has no executor");
}

#[test]
fn what_is_not_a_scheduler_is_named() {
    let (home, web) = (Home::new(), Server::start(|_| Response::new(404, "")));
    // Nothing can take the port of a connection, and nothing listens on it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (closed, silent) = (connection.local_addr().unwrap(), listener.local_addr().unwrap());
    let unreachable = "cannot reach a Ballista scheduler at 127.0.0.1:";
    for address in [closed.to_string(), silent.to_string(), web.url()] {
        home.run(&["sql", "SELECT 1", "--ballista", &address]).fails(1, unreachable);
    }
    home.run(&["executor", "--scheduler", &closed.to_string()]).fails(1, unreachable);
    home.run(&["scheduler", "--bind", &silent.to_string()]).fails(1, "cannot listen on");
    home.run(&["sql", "SELECT 1", "--ballista", "50050"]).fails(2, "expected an address");
}
