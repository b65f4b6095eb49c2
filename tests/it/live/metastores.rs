//! Listings, and what the real Glue and Hive of `tests/lakes` cannot be made to do.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use datafusion_iceberg_changes::{CatalogRef, Error, LakeCatalog};
use serde_json::{Value, json};

use super::command::Home;
use super::mock::{Response, Server};
use super::replica::{THREE_COMMITS, changes, three_commits};
use super::store_answers::without_blocking_threads;

fn catalog(properties: &[(&str, &str)]) -> CatalogRef {
    Arc::new(LakeCatalog::new("lake", properties.iter().copied())).into()
}

fn glue(server: &Server) -> CatalogRef {
    catalog(&[
        ("type", "glue"),
        ("glue.endpoint", &server.url()),
        ("glue.id", "0123"),
        ("glue.region", "eu-north-1"),
        ("glue.access-key-id", "dummy-id"),
        ("glue.secret-access-key", "dummy-secret"),
        ("glue.session-token", "hush-token"),
    ])
}

#[tokio::test]
async fn a_rest_catalog_lists_every_page_and_level() {
    let server = Server::start(|request| {
        let (parent, page) = (request.parameter("parent"), request.parameter("pageToken"));
        let body = match (parent.as_deref(), page.as_deref()) {
            _ if request.target == "/v1/config" => json!({}),
            _ if request.target == "/v1/namespaces/shop%1Feu/tables" => {
                json!({ "identifiers": [{ "name": "orders" }, { "name": "items" }] })
            }
            (Some("shop"), _) => json!({ "namespaces": [["shop", "eu"]] }),
            (Some("hr"), _) => return Response::new(400, ""),
            // Also the answer to a parent that it ignores.
            (_, None) => json!({ "namespaces": [["shop"]], "next-page-token": "a&b" }),
            (_, Some("a&b")) => json!({ "namespaces": [["hr"]], "next-page-token": null }),
            _ => return Response::new(500, ""),
        };
        Response::new(200, body)
    });
    let catalog = catalog(&[("uri", &server.url())]);
    assert_eq!(catalog.namespaces().await.unwrap(), ["hr", "shop", "shop.eu"]);
    assert_eq!(catalog.tables("shop.eu").await.unwrap(), ["items", "orders"]);
}

#[tokio::test]
async fn glue_lists_the_iceberg_tables_of_every_page() {
    let server = Server::start(|request| {
        let input: Value = serde_json::from_str(&request.body).unwrap();
        let table = |name, kind| json!({ "Name": name, "Parameters": { "table_type": kind } });
        let page = match input["NextToken"].as_str() {
            None => {
                json!({ "TableList": [table("b", "ICEBERG"), { "Name": "csv" }], "NextToken": "2" })
            }
            Some(_) => json!({ "TableList": [table("a", "iceberg"), table("v", "iceberg-view")] }),
        };
        Response::new(if input["CatalogId"] == "0123" { 200 } else { 400 }, page)
    });
    assert_eq!(glue(&server).tables("shop").await.unwrap(), ["a", "b"]);
}

#[tokio::test]
async fn glues_errors_are_sorted_by_their_code_and_show_no_token() {
    for (code, is_retryable) in [("ThrottlingException", true), ("AccessDeniedException", false)] {
        let server = Server::start(move |request| {
            let message = format!("bad {}\n{request:?}", request.header("x-amz-security-token"));
            Response::new(400, json!({ "__type": format!("glue#{code}"), "Message": message }))
        });
        let error = glue(&server).namespaces().await.unwrap_err();
        assert_eq!(error.is_retryable(), is_retryable);
        assert!(error.to_string().contains(&format!("({code}: bad ***)")), "{error}");
    }
}

/// A server that gives each connection these replies, one to a call, and hangs up.
fn thrift_server(replies: Vec<Vec<u8>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("thrift://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            for reply in &replies {
                socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(reply)).ok();
            }
        }
    });
    uri
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

/// A message in Thrift's binary protocol: 2 is a reply, and 3 an exception.
fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0x80, 1, 0, kind], &text("method")[..], &[0; 4], body].concat()
}

#[test]
fn a_metastore_before_2_3_is_asked_by_its_own_method() {
    let (table, _) = three_commits(2);
    let unknown_method = message(3, &[8, 0, 2, 0, 0, 0, 1, 0]);
    // Field 0 is the table, and its field 9 a map of two strings to strings.
    let head = vec![12, 0, 0, 13, 0, 9, 11, 11, 0, 0, 0, 2];
    let parameters =
        ["table_type", "ICEBERG", "metadata_location", &table.metadata_path()].map(text);
    let found = message(2, &[head, parameters.concat(), vec![0, 0]].concat());
    let uri = format!("--property=uri={}", thrift_server(vec![unknown_method, found]));
    let done = Home::new().run(&["read", "shop.orders", "--catalog=old", &uri]);
    assert_eq!(changes(&done.json()), THREE_COMMITS);
}

#[tokio::test]
async fn what_is_not_plain_thrift_is_an_error_that_names_kerberos() {
    let endless = message(2, &[12, 0, 0].repeat(1000));
    for reply in [Vec::new(), b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), endless] {
        let is_hang_up = reply.is_empty();
        let catalog = catalog(&[("uri", &thrift_server(vec![reply]))]);
        let error = catalog.namespaces().await.unwrap_err();
        assert!(error.to_string().contains("Kerberos"), "{error}");
        assert_eq!(matches!(error, Error::Unavailable(_)), is_hang_up);
    }
}

#[test]
fn hive_is_told_of_insert_only_tables_and_needs_no_blocking_thread() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("thrift://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let names = [&[15, 0, 0, 11, 0, 0, 0, 1][..], &text("orders"), &[0]].concat();
        // The result's field 1 is a list of one table, with its name and one parameter.
        let tables = [
            &[12, 0, 0, 15, 0, 1, 12, 0, 0, 0, 1, 11, 0, 1][..],
            &text("orders"),
            &[13, 0, 9, 11, 11, 0, 0, 0, 1],
            &text("table_type"),
            &text("ICEBERG"),
            &[0, 0, 0],
        ];
        let (mut socket, _) = listener.accept().unwrap();
        [names, tables.concat()].map(|reply| {
            let mut call = [0; 4096];
            let length = socket.read(&mut call).unwrap();
            socket.write_all(&message(2, &reply)).unwrap();
            call[..length].to_vec()
        })
    });
    let tables = without_blocking_threads(catalog(&[("uri", &uri)]).tables("shop"));
    assert_eq!(tables.unwrap(), ["orders"]);
    // Field 3 of the request is a struct whose field 1 lists the capability 2.
    let capabilities = [12, 0, 3, 15, 0, 1, 8, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0];
    assert!(server.join().unwrap()[1].ends_with(&capabilities));
}
