//! The stream API.

use std::fs;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    CacheBudgets, Caches, ChangeFeed, ChangesOptions, Cursor, Error, FeedEvent, LakeStores, Result,
    TableSource,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{NestedField, PrimitiveType, StructType, Type};

use super::mock::{Request, Response, Server};
use super::replica::{changes, insert, three_commits, to_json};
use crate::harness::{config, session, session_with};
use crate::support::{Mode, TestTable, orders};

type Events = BoxStream<'static, Result<FeedEvent>>;

fn feed(location: &str) -> ChangeFeed {
    ChangeFeed::new(TableSource::path(location), ChangesOptions::new())
        .with_retries(2, Duration::from_millis(1))
}

/// The events up to the stream's end or its next idle poll, and the last cursor among them.
pub async fn drain(events: &mut Events) -> Result<(String, Option<Cursor>)> {
    let (mut seen, mut last) = (Vec::new(), None);
    while let Some(event) = events.try_next().await? {
        seen.push(match event {
            FeedEvent::Start { .. } => "start".to_owned(),
            FeedEvent::Begin(_) => "[".to_owned(),
            FeedEvent::Rows(batch) => changes(&to_json(&batch)).join(" "),
            FeedEvent::End(cursor) => {
                last = Some(cursor);
                "]".to_owned()
            }
            FeedEvent::Idle => break,
            other => panic!("unexpected {other:?}"),
        });
    }
    Ok((seen.join(" "), last))
}

/// A session whose `s3://bucket/table` is `table`, except where `fails`.
pub fn through_store(
    table: &TestTable,
    fails: impl Fn(&Request) -> bool + Send + Sync + 'static,
) -> (SessionContext, Server) {
    let bucket = Path::new(table.path()).parent().unwrap().to_owned();
    // The store's client does not retry a 400, so the feed has to.
    let store = Server::start(move |request| match fails(request) {
        true => Response::new(400, ""),
        false => Response::object(&bucket, request),
    });
    let stores = Arc::new(LakeStores::new(store.s3_properties()));
    (session_with(config(), RuntimeEnvBuilder::new().with_object_store_registry(stores)), store)
}

const THREE_STEPS: &str = "start [ INSERT 1 INSERT 2 ] [ DELETE 1 INSERT 1 ] [ DELETE 2 ]";

#[tokio::test]
async fn steps_come_in_apply_order_and_resume_from_a_stored_cursor() {
    let (mut table, [.., third]) = three_commits(2);
    let (seen, cursor) = drain(&mut feed(table.path()).stream(&session())).await.unwrap();
    assert_eq!(seen, THREE_STEPS);
    let cursor: Cursor = serde_json::from_str(&serde_json::to_string(&cursor).unwrap()).unwrap();
    assert_eq!((cursor.snapshot_id, cursor.sequence_number), (Some(third), 3));

    table.compact();
    insert(&mut table, 3);
    let mut resumed = feed(table.path()).with_cursor(cursor).stream(&session());
    assert_eq!(drain(&mut resumed).await.unwrap().0, "start [ ] [ INSERT 3 ]");
}

#[tokio::test]
async fn a_failure_at_any_request_is_retried_without_repeating_a_row() {
    let (table, _) = three_commits(2);
    for failing in 0.. {
        let (ctx, store) = through_store(&table, move |request| request.index == failing);
        let (seen, _) = drain(&mut feed("s3://bucket/table").stream(&ctx)).await.unwrap();
        assert_eq!(seen, THREE_STEPS, "request {failing}");
        if failing >= store.requests().len() {
            break;
        }
    }
}

#[tokio::test]
async fn retries_are_bounded() {
    let (ctx, store) = through_store(&three_commits(2).0, |_| true);
    let events: Vec<_> = feed("s3://bucket/table").stream(&ctx).collect().await;
    assert!(matches!(events[..], [Err(Error::Unavailable(_))]), "{events:?}");
    assert_eq!(store.requests().len(), 3);
}

#[tokio::test]
async fn a_large_step_is_repeated_only_for_a_caller_that_can_discard() {
    const ROWS: usize = 1601;
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 10;
    table.layout.compression = parquet::basic::Compression::SNAPPY;
    table.append(&table.generate(0..ROWS as i64, &["i", "repeat('x', 40000)"]));
    // Smaller files are read later, and one has a single row.
    let last_file =
        table.files().into_iter().min_by_key(|file| fs::metadata(file.path()).unwrap().len());
    let last_file = last_file.unwrap().path().rsplit('/').next().unwrap().to_owned();
    for may_discard in [false, true] {
        let (begun, mended) = (Arc::new(OnceLock::new()), Arc::new(OnceLock::new()));
        let (has_begun, is_mended, last) = (begun.clone(), mended.clone(), last_file.clone());
        // The last file fails, once the caller has been given rows.
        let (ctx, _store) = through_store(&table, move |request| {
            request.target.ends_with(&last) && is_mended.get().is_none() && *has_begun.wait()
        });
        let feed = feed("s3://bucket/table");
        let mut events = if may_discard { feed.with_discards() } else { feed }.stream(&ctx);
        let (mut rows, mut discards, mut last) = (0, 0, None);
        while let Some(event) = events.next().await {
            match &event {
                Ok(FeedEvent::Begin(_)) => _ = begun.set(true),
                Ok(FeedEvent::Rows(batch)) => rows += batch.num_rows(),
                Ok(FeedEvent::Discard) => {
                    (rows, discards) = (0, discards + 1);
                    mended.get_or_init(|| true);
                }
                _ => {}
            }
            last = Some(event);
        }
        match last.unwrap() {
            Ok(FeedEvent::End(_)) if may_discard => assert_eq!((rows, discards), (ROWS, 1)),
            Err(Error::Unavailable(_)) if !may_discard => assert!(0 < rows && rows < ROWS),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn an_idle_poll_reads_no_manifest() {
    let (mut table, _) = three_commits(2);
    let (ctx, store) = through_store(&table, |_| false);
    let mut events = feed("s3://bucket/table").with_follow(Duration::from_millis(1)).stream(&ctx);
    assert_eq!(drain(&mut events).await.unwrap().0, THREE_STEPS);
    let before = store.requests().len();
    assert_eq!(drain(&mut events).await.unwrap().0, "");
    let polled = store.requests().split_off(before);
    assert!(!polled.is_empty() && polled.iter().all(|request| !request.target.ends_with(".avro")));

    insert(&mut table, 3);
    assert_eq!(drain(&mut events).await.unwrap().0, "[ INSERT 3 ]");
}

#[tokio::test]
async fn a_nested_field_that_changes_identity_needs_a_reload() {
    let address = |city_id| {
        let city = NestedField::optional(city_id, "city", PrimitiveType::String.into());
        Arc::new(NestedField::optional(
            5,
            "address",
            Type::Struct(StructType::new(vec![city.into()])),
        ))
    };
    let (mut table, _) = three_commits(2);
    table.evolve(|fields| fields.push(address(6)));
    let (_, cursor) = drain(&mut feed(table.path()).stream(&session())).await.unwrap();
    table.evolve(|fields| fields[4] = address(7));
    let mut resumed = feed(table.path()).with_cursor(cursor.unwrap()).stream(&session());
    match drain(&mut resumed).await {
        Err(Error::NeedsFullReload(detail)) => assert!(detail.message().contains("`address.city`")),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn following_holds_nothing_but_its_caches() {
    const BUDGET: usize = 16 << 10;
    let caches = Arc::new(Caches::new(CacheBudgets {
        table_metadata: BUDGET,
        manifest_lists: BUDGET,
        manifests: BUDGET,
        footers: BUDGET,
    }));
    let ctx = session_with(config().with_extension(caches.clone()), RuntimeEnvBuilder::new());
    let mut table = TestTable::new(2, orders());
    insert(&mut table, 0);
    let mut events = feed(table.path()).with_follow(Duration::from_millis(1)).stream(&ctx);
    drain(&mut events).await.unwrap();
    for id in 1..100 {
        let row = table.generate(id..id + 1, &["i"]);
        table.commit(|commit| {
            commit.delete(Mode::CopyOnWrite, "true");
            commit.add(&row);
        });
        let (seen, _) = drain(&mut events).await.unwrap();
        assert_eq!(seen, format!("[ DELETE {} INSERT {id} ]", id - 1));
        table.expire(2);
    }
    let runtime = tokio::runtime::Handle::current().metrics();
    let ended = async {
        while runtime.num_alive_tasks() > 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(super::command::PATIENCE, ended).await.unwrap();
    assert_eq!(ctx.runtime_env().memory_pool.reserved(), 0);
    assert!(caches.bytes() <= 4 * BUDGET);
}
