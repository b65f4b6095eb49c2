//! No token or key appears in logs, errors, `EXPLAIN`, `Debug` or the cursor.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_iceberg_changes::{
    ChangeFeed, ChangesOptions, ChangesTableProvider, LakeCatalog, LakeStores, TableSource,
    register_catalog, sql,
};
use futures::StreamExt;
use iceberg::TableIdent;
use serde_json::json;

use super::catalogs::rest_home;
use super::command::{Done, Home};
use super::mock::{Request, Response, Server};
use crate::harness::{config, session_with};

/// Every secret in these tests holds this.
const MARK: &str = "hush";

#[track_caller]
fn assert_discreet(text: &str) {
    let leak = text.lines().find(|line| line.to_lowercase().contains(MARK));
    assert_eq!(leak, None);
}

#[track_caller]
fn assert_output_discreet(done: &Done) {
    assert_discreet(&String::from_utf8_lossy(&done.stdout));
    assert_discreet(&done.stderr);
}

fn catalog_with_secrets(request: &Request) -> Response {
    if request.target == "/v1/oauth/tokens" {
        return Response::new(
            200,
            json!({ "access_token": "hush-issued", "token_type": "bearer" }),
        );
    }
    let vended = json!({
        "s3.access-key-id": "hush-vended-id",
        "s3.secret-access-key": "hush-vended-key",
        "s3.session-token": "hush-vended-token",
    });
    let credentials = json!([{ "prefix": "s3://corpus", "config": vended }]);
    Response::catalog(request, json!({ "config": vended, "storage-credentials": credentials }))
}

/// An error that echoes the whole request, as S3 does in part.
fn echo(status: u16, request: &Request) -> Response {
    let token = request.header("x-amz-security-token");
    let message = format!("<Message>bad token {token}</Message>");
    Response::new(
        status,
        format!("<Error><Code>Nope</Code>{message}<Echo>{request:?}</Echo></Error>"),
    )
}

const LOGIN: &str = "credential: 'me:hush-client', header.X-Api-Key: hush-header";

#[test]
fn a_successful_read_shows_none() {
    let (catalog, store) =
        (Server::start(catalog_with_secrets), Server::start(Response::fixture_object));
    let home = rest_home(&catalog, &store, LOGIN).with_variable("RUST_LOG", "trace");
    let read = home.resume("prod.shop.orders", &[]);
    assert!(!read.json().is_empty() && read.stderr.contains("TRACE"));
    assert_output_discreet(&read);
    assert_discreet(&home.read("cursor.json"));
    for explain in ["EXPLAIN VERBOSE", "EXPLAIN ANALYZE VERBOSE", "EXPLAIN FORMAT TREE"] {
        let done = home
            .run(&["sql", &format!("{explain} SELECT * FROM changes('prod.shop.orders', NULL)")]);
        assert!(done.text().contains("ChangesExec"));
        assert_output_discreet(&done);
    }
    assert_eq!(store.requests()[0].header("x-amz-security-token"), "hush-vended-token");
}

#[test]
fn a_failing_store_shows_none() {
    for status in [400, 403] {
        let store = Server::start(move |request| echo(status, request));
        let (catalog, url) = (Server::start(catalog_with_secrets), store.url());
        let home = rest_home(&catalog, &store, LOGIN).with_variable("RUST_LOG", "trace");
        let gcs = format!("--property=gcs.service.host={url}");
        let azure = format!("--property=adls.connection-string=BlobEndpoint={url};AccountName=a");
        for args in [
            &["prod.shop.orders"][..],
            &["gs://b/t", &gcs, "--property=gcs.oauth2.token=hush-gcs"],
            &["abfss://b/t", &azure, "--property=adls.sas-token=sig=hush-sas"],
        ] {
            let before = store.requests().len();
            let done = home.run(&[&["read", "--retries=1"], args].concat());
            assert_eq!(done.code, Some(1));
            assert!(format!("{:?}", store.requests()[before]).contains(MARK));
            assert_output_discreet(&done);
        }
    }
}

#[test]
fn a_token_from_the_environment_or_a_login_in_a_uri_is_not_echoed() {
    let store = Server::start(|request| echo(400, request));
    let home = Home::new()
        .with_variable("AWS_ENDPOINT", &store.url())
        .with_variable("AWS_ACCESS_KEY_ID", "id")
        .with_variable("AWS_SECRET_ACCESS_KEY", "hush-key")
        .with_variable("AWS_SESSION_TOKEN", "hush-token");
    home.run(&["log", "s3://b/t"]).fails(1, "bad token ***");

    let catalog = Server::start(|request| {
        let message =
            format!("no {} {}", request.header("authorization"), request.header("x-auth"));
        Response::new(403, json!({ "error": { "message": message, "type": "Error", "code": 403 } }))
    });
    let uri = format!("--property=uri={}", catalog.url().replace("//", "//me:hush-login@"));
    let args =
        ["log", "shop.orders", "--catalog=prod", &uri, "--property=header.X-Auth=hush-header"];
    home.run(&args).fails(1, "no *** ***");
}

#[test]
fn a_failing_catalog_shows_none() {
    let store = Server::start(Response::fixture_object);
    for path in ["/tokens", "/config", "/orders"] {
        for status in [200, 401, 403, 500] {
            let catalog = Server::start(move |request| {
                let message =
                    format!("refused {} {}", request.header("authorization"), request.body);
                let error = json!({ "message": message, "type": "Error", "code": status });
                match request.target.ends_with(path) {
                    true => Response::new(status, json!({ "error": error, "token": "hush-body" })),
                    false => catalog_with_secrets(request),
                }
            });
            let home = rest_home(&catalog, &store, LOGIN).with_variable("RUST_LOG", "trace");
            let done = home.run(&["log", "prod.shop.orders"]);
            assert_eq!(done.code, Some(1));
            assert!(done.stderr.contains("catalog `prod`"), "{}", done.stderr);
            assert_output_discreet(&done);
        }
    }
}

#[test]
fn an_answer_of_the_wrong_shape_shows_none() {
    let store = Server::start(Response::fixture_object);
    for extra in [json!({ "config": "hush" }), json!({ "storage-credentials": ["hush"] })] {
        let catalog = Server::start(move |request| Response::catalog(request, extra.clone()));
        let done = rest_home(&catalog, &store, "").run(&["log", "prod.shop.orders"]);
        done.fails(1, "its answer is not a table");
        assert_output_discreet(&done);
    }
}

#[test]
fn a_mistyped_setting_shows_none() {
    let (home, server) = (Home::new(), Server::start(|_| Response::new(400, "")));
    let address = server.url().replace("http://", "me:hush-password@");
    let keys = server.s3_flags();
    for args in [
        &["log", "a.b", "--property", "token:hush-token"][..],
        &["log", "a.b", &format!("--property=uri=mysql://{address}/db")],
        &["log", "a.b", &format!("--property=uri=postgresql://{address}/db?sslmode=what")],
        &["log", "a.b", &format!("--property=uri=http://{address}")],
        &["log", "s3://me:hush-password@bucket/table", &keys[0], &keys[1], &keys[2]],
        &[
            "log",
            "s3://b/t",
            &keys[1],
            &keys[2],
            &format!("--property=s3.endpoint=http://{address}"),
        ],
    ] {
        let done = home.run(args);
        assert!(matches!(done.code, Some(1 | 2)), "{args:?}");
        assert_output_discreet(&done);
    }
    home.write(".pyiceberg.yaml", "catalog:\n  prod:\n    token: !!int hush-token\n");
    assert_output_discreet(&home.run(&["log", "prod.a.b"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn debug_output_shows_none() {
    let (server, store) =
        (Server::start(catalog_with_secrets), Server::start(Response::fixture_object));
    let properties = [
        ("uri", server.url()),
        ("credential", "me:hush-client".to_owned()),
        ("s3.endpoint", store.url()),
        ("gcs.service.host", store.url()),
        ("gcs.oauth2.token", "hush-gcs".to_owned()),
    ];
    let stores = Arc::new(LakeStores::new(properties.clone()));
    let ctx =
        session_with(config(), RuntimeEnvBuilder::new().with_object_store_registry(stores.clone()));
    let catalog = Arc::new(LakeCatalog::new("prod", properties));
    register_catalog(&ctx, "prod", catalog.clone());
    let ident = TableIdent::from_strs(["shop", "orders"]).unwrap();

    let in_catalog = TableSource::catalog(catalog.clone(), ident);
    for source in [in_catalog, TableSource::path("gs://corpus/appends/table")] {
        let (state, options) = (ctx.state(), ChangesOptions::new());
        let loaded = source.load(&state).await.unwrap();
        let provider = ChangesTableProvider::try_new(
            &state,
            source.clone(),
            None::<i64>,
            None::<i64>,
            options.clone(),
        );
        let provider = provider.await.unwrap();
        let plan = provider.plan(&state).await.unwrap();
        let feed = ChangeFeed::new(source.clone(), options);
        let events: Vec<_> = feed.clone().stream(&ctx).map(Result::unwrap).collect().await;
        assert_discreet(&format!("{:#?}", (source, loaded, &provider, plan, feed, events)));
        let physical = ctx.read_table(Arc::new(provider)).unwrap().create_physical_plan().await;
        assert_discreet(&format!("{:#?}", physical.unwrap()));
    }
    let frame = sql(&ctx, "SELECT * FROM changes('prod.shop.orders', NULL)").await.unwrap();
    assert_discreet(&format!("{:#?}", (frame, catalog, stores, ctx.state())));
}
