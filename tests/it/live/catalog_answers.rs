//! Catalogs that throttle, restrict a table, or change how its files are reached.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use datafusion_iceberg_changes::{
    CatalogRef, Error, ExternalTable, LakeCatalog, Result, TableLocation, TableSource,
};
use iceberg::TableIdent;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::catalogs::{local_feed, rest_home, sorted};
use super::command::Running;
use super::mock::{Fault, Response, Server};
use crate::harness::{fixture, session};

const ORDERS: &str = "prod.shop.orders";
const QUERY: &str = "SELECT * FROM changes('prod.shop.orders', NULL)";

fn orders() -> TableIdent {
    TableIdent::from_strs(["shop", "orders"]).unwrap()
}

fn catalog_at(server: &Server) -> CatalogRef {
    Arc::new(LakeCatalog::new("prod", [("uri", server.url())])).into()
}

#[test]
fn a_table_is_refused_if_the_server_must_plan_or_restricts_its_rows() {
    let mode = |mode: &str| json!({ "scan-planning-mode": mode });
    let restricted = |rules: Value| json!({ "read-restrictions": rules });
    let filter = json!({ "required-row-filter": { "type": "is-null", "term": "id" } });
    let masks = json!({ "required-column-projections": [{ "field-id": 1 }] });
    let store = Server::start(Response::fixture_object);
    for (own, of_catalog, of_table, refusal) in [
        ("", json!({}), json!({ "config": mode("SERVER") }), Some("may plan")),
        ("client", json!({}), json!({ "config": mode("server") }), Some("may plan")),
        ("client", json!({ "overrides": mode("server") }), json!({}), Some("may plan")),
        ("", json!({ "defaults": mode("server") }), json!({}), Some("may plan")),
        ("client", json!({ "defaults": mode("server") }), json!({}), None),
        ("", json!({ "overrides": mode("server") }), json!({ "config": mode("client") }), None),
        ("server", json!({}), json!({}), None),
        ("", json!({}), restricted(filter), Some("row filter")),
        ("", json!({}), restricted(masks), Some("column masks")),
        ("", json!({}), restricted(json!({ "required-column-projections": [] })), None),
    ] {
        let catalog = Server::start(move |request| match request.target.as_str() {
            "/v1/config" => Response::new(200, &of_catalog),
            _ => Response::catalog(request, of_table.clone()),
        });
        let own = if own.is_empty() { String::new() } else { format!("scan-planning-mode: {own}") };
        let before = store.requests().len();
        let done =
            rest_home(&catalog, &store, &format!("prefix: a/b, {own}")).run(&["read", ORDERS]);
        match refusal {
            Some(words) => {
                done.fails(1, words);
                assert_eq!(store.requests().len(), before);
            }
            None => assert_eq!(sorted(done.json()), local_feed("appends")),
        }
    }
}

/// Fails once, and then gives the `appends` fixture with this planning mode.
struct Flaky(&'static str, AtomicUsize);

#[async_trait]
impl ExternalTable for Flaky {
    async fn locate(&self) -> Result<TableLocation> {
        if self.1.fetch_add(1, Ordering::SeqCst) == 0 {
            return Err(Error::Unavailable("throttled".to_owned().into()));
        }
        let file = format!("{}/metadata/v4.metadata.json", fixture("appends"));
        Ok(TableLocation::new(file, [("scan-planning-mode".to_owned(), self.0.to_owned())]))
    }
}

#[tokio::test]
async fn another_clients_catalog_is_retried_and_obeyed_alike() {
    let load = async |mode| {
        let source = TableSource::external("prod", orders(), Flaky(mode, AtomicUsize::new(0)));
        source.load(&session().state()).await
    };
    assert_eq!(load("client").await.unwrap().snapshots().len(), 3);
    assert!(matches!(load("server").await, Err(Error::Unsupported(_))));
}

#[test]
fn a_query_outlasts_a_failure_of_each_call() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| match (request.index, request.target.as_str()) {
        (0, _) => Response::new(429, ""),
        (2, _) => Response::new(200, "{}").with_fault(Some(Fault::CutShort)),
        (4, _) => Response::new(503, ""),
        (_, "/v1/oauth/tokens") => Response::new(200, json!({ "access_token": "issued" })),
        _ => Response::catalog(request, json!({})),
    });
    let done = rest_home(&catalog, &store, "credential: 'me:dummy'").run(&["sql", QUERY]);
    assert_eq!((done.json().len(), done.stderr.as_str()), (local_feed("appends").len(), ""));
}

#[test]
fn retry_after_is_waited_for_by_catalogs_and_stores() {
    // Refuses every request for a second, which is longer than the first waits are.
    fn busy(first: &Mutex<Option<Instant>>) -> Option<Response> {
        let is_early = first.lock().get_or_insert_with(Instant::now).elapsed().as_secs() < 1;
        is_early.then(|| Response::new(429, "").with_header("Retry-After", "1"))
    }
    let (of_store, of_catalog) = (Mutex::default(), Mutex::default());
    let store = Server::start(move |request| {
        busy(&of_store).unwrap_or_else(|| Response::fixture_object(request))
    });
    let catalog = Server::start(move |request| {
        busy(&of_catalog).unwrap_or_else(|| Response::catalog(request, json!({})))
    });
    let query = "SELECT * FROM changes('prod.shop.orders', NULL, 'seq:1')";
    assert!(!rest_home(&catalog, &store, "").run(&["sql", query]).json().is_empty());
    assert_eq!(catalog.requests()[2].target, "/v1/a/b/namespaces/shop/tables/orders");
    let requests = store.requests();
    assert_eq!(requests.iter().filter(|request| request.target == requests[0].target).count(), 2);
}

#[tokio::test]
async fn a_long_retry_after_ends_a_query_and_is_a_feeds_delay() {
    let later = |_: &_| Response::new(503, "").with_header("Retry-After", "600");
    let busy = Server::start(later);
    let error = catalog_at(&busy).tables("shop").await.unwrap_err();
    assert_eq!((error.retry_after(), busy.requests().len()), (Some(Duration::from_secs(600)), 1));

    let catalog = Server::start(|request| Response::catalog(request, json!({})));
    for home in [rest_home(&busy, &busy, ""), rest_home(&catalog, &busy, "")] {
        Running::start(&mut home.command(&["read", ORDERS])).until_it_says("retrying in 600.0s");
    }
}

#[tokio::test]
async fn a_list_that_never_ends_is_an_error() {
    let server = Server::start(|_| Response::new(200, json!({ "next-page-token": "same" })));
    let error = catalog_at(&server).tables("shop").await.unwrap_err();
    assert!(error.to_string().contains("the same page"), "{error}");
}

#[test]
fn a_configured_content_type_goes_to_the_catalog_and_not_with_the_token_form() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| match request.target.as_str() {
        "/v1/oauth/tokens" => Response::new(200, json!({ "access_token": "issued" })),
        _ => Response::catalog(request, json!({})),
    });
    let settings = "credential: 'me:dummy', header.Content-Type: application/vnd.api+json";
    rest_home(&catalog, &store, settings).run(&["log", ORDERS]).text();
    let requests = catalog.requests();
    assert_eq!(requests[0].header("content-type"), "application/x-www-form-urlencoded");
    assert_eq!(requests[1].header("content-type"), "application/vnd.api+json");
}

#[test]
fn a_signer_whose_address_has_ended_is_asked_for_again() {
    let store = Server::start(Response::fixture_object);
    let loads = AtomicUsize::new(0);
    let catalog = Server::start(move |request| {
        if request.method == "POST" {
            let sent: Value = serde_json::from_str(&request.body).unwrap();
            let has_ended = request.target == "/sign/0" && request.body.contains("/data/");
            let signed = json!({ "uri": sent["uri"], "headers": {} });
            return Response::new(if has_ended { 403 } else { 200 }, signed);
        }
        let load = loads.fetch_add(request.target.ends_with("/orders").into(), Ordering::SeqCst);
        let config =
            json!({ "s3.remote-signing-enabled": true, "signer.endpoint": format!("sign/{load}") });
        Response::catalog(request, json!({ "config": config }))
    });
    let done = rest_home(&catalog, &store, "").run(&["read", ORDERS, "--retries=0"]);
    assert_eq!(sorted(done.json()), local_feed("appends"));
    assert_eq!(catalog.requests().last().unwrap().target, "/sign/1");
}

#[test]
fn files_are_in_the_catalogs_region_unless_another_is_named() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| Response::catalog(request, json!({})));
    let signing = "rest.sigv4-enabled: true, rest.signing-region: eu-north-1";
    for (more, region) in [("", "/eu-north-1/"), ("client.region: eu-west-3", "/eu-west-3/")] {
        rest_home(&catalog, &store, &format!("{signing}, {more}")).run(&["read", ORDERS]).text();
        assert!(store.requests().last().unwrap().header("authorization").contains(region));
    }
    assert!(catalog.requests().iter().all(|call| call.header("authorization").contains("north")));
}
