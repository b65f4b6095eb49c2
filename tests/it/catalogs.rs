//! The requests that loading and polling a table send to a store or a catalog.

#![cfg(all(feature = "cli", unix))]

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Caches, Error, LakeCatalog, LakeStores, TableSource, register_catalog,
};
use iceberg::TableIdent;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::{NO_CACHES, config, feed_error, rows, session, session_with};
use crate::live::mock::{Request, Response, Server};
use crate::sources::name_as_a_catalog_does;
use crate::support::{TestTable, orders};

/// A table of one commit, at `v2.metadata.json`.
fn table() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..1, &["i"]));
    table
}

/// A session without caches, in which `s3://bucket/table` is a local table.
struct Lake {
    ctx: SessionContext,
    store: Server,
}

impl Lake {
    fn of(table: &TestTable) -> Self {
        Lake::with(table, |_| None)
    }

    fn with(table: &TestTable, instead: fn(&Request) -> Option<Response>) -> Self {
        let bucket = Path::new(table.path()).parent().unwrap().to_owned();
        let store = Server::start(move |request| {
            instead(request).unwrap_or_else(|| Response::object(&bucket, request))
        });
        let stores = Arc::new(LakeStores::new(store.s3_properties()));
        let config = config().with_extension(Arc::new(Caches::new(NO_CACHES)));
        Lake {
            ctx: session_with(config, RuntimeEnvBuilder::new().with_object_store_registry(stores)),
            store,
        }
    }

    /// The table's head, and the requests that it took to load.
    async fn load(&self, source: &TableSource) -> (Option<i64>, String) {
        let before = self.store.requests().len();
        let table = source.load(&self.ctx.state()).await.unwrap();
        let describe = |request: &Request| match request.parameter("prefix") {
            Some(_) if request.parameter("start-after").is_some() => "LIST on".to_owned(),
            Some(_) => "LIST all".to_owned(),
            None => format!("{} {}", request.method, request.target.rsplit('/').next().unwrap()),
        };
        let requests = self.store.requests()[before..].iter().map(describe).sorted().join(", ");
        (
            table.current_snapshot().map(|head| head.snapshot_id),
            requests.replace(".metadata.json", ""),
        )
    }
}

fn hint(table: &TestTable) -> String {
    format!("{}/metadata/version-hint.text", table.path())
}

#[tokio::test]
async fn a_metadata_file_costs_one_request_once() {
    let (table, other) = (table(), table());
    let (lake, source) =
        (Lake::of(&table), TableSource::path("s3://bucket/table/metadata/v2.metadata.json"));
    assert_eq!(lake.load(&source).await, (table.head(), "GET v2".into()));
    assert_eq!(lake.load(&source.clone().with_name("t")).await, (table.head(), "".into()));
    assert_eq!(Lake::of(&other).load(&source).await, (other.head(), "GET v2".into()));
}

#[tokio::test]
async fn an_idle_poll_of_a_hinted_folder_is_two_small_requests() {
    let mut table = table();
    let (lake, source) = (Lake::of(&table), TableSource::path("s3://bucket/table"));
    let first = "GET v2, GET version-hint.text, HEAD v3.gz, HEAD v3, HEAD v3.gz";
    assert_eq!(lake.load(&source).await, (table.head(), first.into()));
    assert_eq!(lake.load(&source).await, (table.head(), "GET version-hint.text, HEAD v3".into()));

    // A writer dies before it moves the hint, and then another commits.
    let old_hint = format!("{}.old", hint(&table));
    fs::hard_link(hint(&table), &old_hint).unwrap();
    table.append(&table.generate(1..2, &["i"]));
    fs::rename(old_hint, hint(&table)).unwrap();
    assert_eq!(lake.load(&source).await.0, table.head());
    assert_eq!(lake.load(&source).await.1, "GET version-hint.text, HEAD v4");
    table.append(&table.generate(2..3, &["i"]));
    assert_eq!(lake.load(&source).await.0, table.head());
}

#[tokio::test]
async fn a_hintless_folder_is_listed_once() {
    let mut table = table();
    fs::remove_file(hint(&table)).unwrap();
    let (lake, source) = (Lake::of(&table), TableSource::path("s3://bucket/table"));
    assert_eq!(lake.load(&source).await.1, "GET v2, GET version-hint.text, LIST all");
    assert_eq!(lake.load(&source).await.1, "HEAD v2, HEAD v3");

    (1..4).for_each(|id| _ = table.append(&table.generate(id..id + 1, &["i"])));
    fs::remove_file(hint(&table)).unwrap();
    let (head, requests) = lake.load(&source).await;
    assert!(head == table.head() && !requests.contains("LIST"), "{requests}");
}

#[tokio::test]
async fn a_guessed_folder_is_listed_from_its_last_version_on() {
    let mut table = table();
    name_as_a_catalog_does(&table);
    let (lake, source) =
        (Lake::of(&table), TableSource::path("s3://bucket/table").with_guess_version(true));
    assert_eq!(lake.load(&source).await.0, table.head());
    assert_eq!(lake.load(&source).await.1, "GET version-hint.text, LIST on");

    table.append(&table.generate(1..2, &["i"]));
    name_as_a_catalog_does(&table);
    assert_eq!(lake.load(&source).await.0, table.head());
}

#[tokio::test]
async fn a_poll_sees_a_table_that_was_created_again_at_the_same_version() {
    for has_hint in [true, false] {
        let first = table();
        let (lake, source) = (Lake::of(&first), TableSource::path("s3://bucket/table"));
        for _ in 0..2 {
            fs::remove_dir_all(first.path()).unwrap();
            let mut table = TestTable::create_in(first.path(), 2, orders());
            table.append(&table.generate(0..1, &["i"]));
            if !has_hint {
                fs::remove_file(hint(&table)).unwrap();
            }
            let stored: Value =
                serde_json::from_slice(&fs::read(table.metadata_path()).unwrap()).unwrap();
            let loaded = source.load(&lake.ctx.state()).await.unwrap();
            assert_eq!(loaded.uuid(), stored["table-uuid"].as_str());
        }
    }
}

#[tokio::test]
async fn double_slashes_in_a_key_reach_the_store() {
    let table = table();
    // The mock's file system would collapse them.
    let lake = Lake::with(&table, |request| {
        (!request.target.contains("//")).then(|| Response::new(404, ""))
    });
    let query = "SELECT id FROM changes('s3://bucket/.//table', NULL)";
    assert!(matches!(feed_error(&lake.ctx, query).await, Error::InvalidRequest(_)));

    let root = Path::new(table.path()).parent().unwrap();
    std::os::unix::fs::symlink(root, root.join("lake")).unwrap();
    assert_eq!(
        rows(&lake.ctx, "SELECT id FROM changes('s3://bucket/lake//table', NULL)").await,
        ["0"]
    );
    // To the mock, a key that begins with a slash is an absolute path.
    let query = format!("SELECT id FROM changes('s3://bucket/{}', NULL)", table.path());
    assert_eq!(rows(&lake.ctx, &query).await, ["0"]);
}

#[tokio::test]
async fn the_kind_of_an_error_does_not_depend_on_the_path() {
    let lake = Lake::with(&table(), |request| {
        let status = request.target.split('/').nth(2).unwrap().parse().unwrap();
        Some(Response::new(status, ""))
    });
    let load = async |status: u16| {
        let url = format!("s3://bucket/{status}/NotFound/No such file/v1.metadata.json");
        TableSource::path(url).load(&lake.ctx.state()).await.unwrap_err()
    };
    assert!(load(400).await.is_retryable());
    assert!(load(403).await.to_string().contains("denied"));
    assert!(load(404).await.to_string().contains("no Iceberg table"));
}

fn rest_catalog(server: &Server, more: &[(&str, &str)]) -> Arc<LakeCatalog> {
    let uri = server.url();
    Arc::new(LakeCatalog::new("prod", [&[("uri", uri.as_str())], more].concat()))
}

fn orders_in(catalog: Arc<LakeCatalog>) -> TableSource {
    TableSource::catalog(catalog, TableIdent::from_strs(["shop", "orders"]).unwrap())
}

#[tokio::test]
async fn a_rest_catalog_is_polled_by_etag_until_its_credentials_near_their_end() {
    let soon = chrono::Utc::now().timestamp_millis() + 60_000;
    for (expiry, sent) in [(soon + 3_600_000, "\"7\""), (soon, "")] {
        let server = Server::start(move |request| match request.header("if-none-match") {
            "" => {
                let config = json!({ "s3.session-token-expires-at-ms": expiry });
                Response::catalog(request, json!({ "config": config })).with_header("ETag", "\"7\"")
            }
            _ => Response::new(304, ""),
        });
        let (source, state) = (orders_in(rest_catalog(&server, &[])), session().state());
        for _ in 0..3 {
            assert_eq!(source.load(&state).await.unwrap().snapshots().len(), 3);
        }
        let tags = server
            .requests()
            .iter()
            .map(|request| request.header("if-none-match").to_owned())
            .collect_vec();
        assert_eq!(tags, ["", "", sent, sent]);
    }
}

#[tokio::test]
async fn a_token_is_kept_until_it_is_about_to_end() {
    for (expires_in, logins) in [(json!("3599"), 1), (Value::Null, 1), (json!(0), 3)] {
        let issued = Arc::new(AtomicUsize::new(0));
        let count = issued.clone();
        let server = Server::start(move |request| {
            if request.method != "POST" {
                return Response::catalog(request, json!({ "config": null }));
            }
            assert_eq!(
                request.body,
                "grant_type=client_credentials&client_id=me&client_secret=a%3Ab&scope=catalog"
            );
            count.fetch_add(1, Ordering::SeqCst);
            Response::new(200, json!({ "access_token": "issued", "expires_in": expires_in }))
        });
        let (source, state) =
            (orders_in(rest_catalog(&server, &[("credential", "me:a:b")])), session().state());
        source.load(&state).await.unwrap();
        source.load(&state).await.unwrap();
        assert_eq!(issued.load(Ordering::SeqCst), logins);
    }
}

#[tokio::test]
async fn a_rest_catalog_opens_what_a_path_opens_under_any_name() {
    let mut table = table();
    // `iceberg`'s own parser refuses both.
    table.publish_edited(|metadata| {
        let place = json!({ "id": 99, "name": "place", "type": "geometry", "required": false });
        let schema = json!({ "type": "struct", "schema-id": 99, "fields": [place] });
        metadata["schemas"].as_array_mut().unwrap().push(schema);
        let field =
            json!({ "field-id": 1000, "name": "z", "source-ids": [1, 2], "transform": "zorder" });
        metadata["partition-specs"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "spec-id": 9, "fields": [field] }));
    });
    let metadata = fs::read_to_string(table.metadata_path()).unwrap();
    let server = Server::start(move |request| match request.target.as_str() {
        "/v1/config" => {
            Response::new(200, json!({ "overrides": { "namespace-separator": "%2E" } }))
        }
        "/v1/namespaces/a.b/tables/c%2Bd%20%3F" => {
            Response::new(200, format!("{{\"metadata\": {metadata}}}"))
        }
        _ => Response::new(404, ""),
    });
    let ctx = session();
    register_catalog(&ctx, "prod", rest_catalog(&server, &[]));
    assert_eq!(rows(&ctx, "SELECT id FROM prod.\"a.b\".\"c+d ?\"").await, ["0"]);
}
