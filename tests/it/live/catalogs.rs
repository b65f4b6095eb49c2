//! Configuration, catalogs and cloud stores, against SQLite and a mock server.

use itertools::Itertools;
use serde_json::{Value, json};

use super::command::Home;
use super::mock::{Fault, Response, Server};
use super::replica::{THREE_COMMITS, changes, three_commits};
use crate::harness::fixture;
use crate::support::TestTable;

fn in_sqlite(home: &Home, statements: &str) {
    let connection = rusqlite::Connection::open(home.path("catalog.db")).unwrap();
    connection.execute_batch(statements).unwrap();
}

/// Makes `catalog.db`, with `table` as `prod.shop.orders` and `prod.shop.eu.orders`.
pub fn sqlite_catalog(home: &Home, table: &TestTable) {
    let file = table.metadata_path();
    let statements = format!(
        "CREATE TABLE iceberg_tables (catalog_name VARCHAR(255), table_namespace VARCHAR(255),
             table_name VARCHAR(255), metadata_location VARCHAR(1000));
         INSERT INTO iceberg_tables
             VALUES ('prod', 'shop', 'orders', '{file}'), ('prod', 'shop.eu', 'orders', '{file}')"
    );
    in_sqlite(home, &statements);
}

/// A feed's rows in a fixed order.
pub fn sorted(rows: Vec<Value>) -> Vec<String> {
    rows.iter().map(Value::to_string).sorted().collect()
}

pub fn local_feed(case: &str) -> Vec<String> {
    sorted(Home::new().run(&["read", &fixture(case)]).json())
}

#[test]
fn a_sql_catalog_is_found_by_file_variable_or_flag() {
    let ((table, _), home) = (three_commits(2), Home::new());
    sqlite_catalog(&home, &table);
    let read = |home: &Home, args: &[&str]| changes(&home.run(&[&["read"], args].concat()).json());
    let absolute = format!("uri=sqlite:///{}", home.path("catalog.db").display());
    assert_eq!(
        read(&home, &["shop.orders", "--catalog=prod", "--property", &absolute]),
        THREE_COMMITS
    );

    home.write(
        ".pyiceberg.yaml",
        "catalog:\n  Prod:\n    URI: sqlite:///catalog.db\n  old:\n    type: dynamodb\n",
    );
    assert_eq!(read(&home, &["prod.shop.orders"]), THREE_COMMITS);
    assert_eq!(read(&home, &["prod.shop.eu.orders"]), THREE_COMMITS);
    home.run(&["read", "prod.shop.order"]).fails(1, "did you mean `orders`");
    home.run(&["read", "prd.shop.orders"]).fails(1, "did you mean `prod`");
    home.run(&["read", "shop.orders"])
        .fails(1, "old, prod\nFor that, run again with --catalog NAME");
    home.run(&["read", "old.shop.orders"]).fails(1, "type 'dynamodb' is not supported");
    home.run(&["read", "prod.shop.orders", "--property=uri=sqlite:///no.db"])
        .fails(1, "unable to open");

    home.write(
        ".pyiceberg.yaml",
        "default-catalog: prod\ncatalog:\n  prod:\n    uri: sqlite:///no.db\n",
    );
    let home = home.with_variable("PYICEBERG_CATALOG__PROD__URI", "sqlite:///catalog.db");
    assert_eq!(read(&home, &["shop.orders"]), THREE_COMMITS);
}

#[test]
fn a_query_mixes_catalog_tables_and_paths() {
    let ((table, _), home) = (three_commits(2), Home::new());
    sqlite_catalog(&home, &table);
    home.write(".pyiceberg.yaml", "catalog:\n  prod:\n    uri: sqlite:///catalog.db\n");
    let local = format!("t={}", table.path());
    let count = |query: &str, flags: &[&str]| {
        let query = format!("SELECT count(*) AS n FROM {query}");
        home.run(&[&["sql", &query, "--table", &local], flags].concat()).json()[0]["n"].clone()
    };
    assert_eq!(count("changes('prod.shop.orders', NULL)", &[]), 5);
    assert_eq!(count("prod.shop.orders JOIN t USING (id)", &[]), 1);
    assert_eq!(count("changes('shop.orders', NULL) JOIN t USING (id)", &["--catalog=prod"]), 3);
    home.run(&["sql", "SELECT 1", "--catalog=prd"]).fails(1, "did you mean `prod`");
}

#[test]
fn a_broken_configuration_matters_only_to_catalog_tables() {
    let home = Home::new();
    home.write(".pyiceberg.yaml", "catalog:\n  prod:\n   token: [oops\n");
    home.run(&["read", "prod.shop.orders"]).fails(1, ".pyiceberg.yaml: invalid YAML at line");
    assert_eq!(home.run(&["log", &fixture("appends")]).json().len(), 3);
}

#[test]
fn s3_and_gcs_are_read_with_their_own_properties() {
    let store = Server::start(Response::fixture_object);
    let (url, expected) = (store.url(), local_feed("awkward_names"));
    let s3 = store.s3_properties().map(|(key, value)| format!("{key}={value}"));
    let gcs = [format!("gcs.service.host={url}"), "gcs.oauth2.token=dummy-token".to_owned()];
    for (root, properties, sign) in [
        ("s3a://corpus", &s3[..], "Credential=dummy-id/"),
        ("gs://corpus", &gcs, "Bearer dummy-token"),
    ] {
        let (table, before) = (format!("{root}/awkward_names/table"), store.requests().len());
        let flags = properties.iter().flat_map(|property| ["--property", property]);
        let done = Home::new().run(&["read", &table].into_iter().chain(flags).collect_vec());
        assert_eq!(sorted(done.json()), expected, "{root}");
        for request in &store.requests()[before..] {
            assert!(
                format!("{} {}", request.target, request.header("authorization")).contains(sign)
            );
        }
    }
}

#[test]
fn properties_outrank_the_cloud_variables_as_a_whole() {
    let store = Server::start(Response::fixture_object);
    let home = Home::new()
        .with_variable("AWS_ENDPOINT_URL", &store.url())
        .with_variable("AWS_REGION", "eu-north-1")
        .with_variable("AWS_ACCESS_KEY_ID", "variable-id")
        .with_variable("AWS_SECRET_ACCESS_KEY", "variable-secret")
        .with_variable("AWS_SESSION_TOKEN", "variable-token");
    let last_request = |flags: &[&str]| {
        home.run(&[&["log", "s3://corpus/appends/table"], flags].concat()).text();
        store.requests().pop().unwrap()
    };
    let request = last_request(&[]);
    assert!(request.header("authorization").contains("variable-id/"));
    assert!(request.header("authorization").contains("/eu-north-1/"));
    assert_eq!(request.header("x-amz-security-token"), "variable-token");

    let request = last_request(&[
        "--property=client.access-key-id=own",
        "--property=client.secret-access-key=x",
    ]);
    assert!(request.header("authorization").contains("=own/"));
    assert_eq!(request.header("x-amz-security-token"), "");
    home.run(&["log", "s3://corpus/t", "--property=s3.access-key-id=own"]).fails(1, "set together");
    home.run(&["log", "ftp://corpus/t"]).fails(1, "the schemes are");
}

/// A home whose catalog `prod` is `catalog`, with more `settings`, and whose S3 is `store`.
pub fn rest_home(catalog: &Server, store: &Server, settings: &str) -> Home {
    let (uri, endpoint) = (catalog.url(), store.url());
    let home = Home::new()
        .with_variable("AWS_ACCESS_KEY_ID", "variable-id")
        .with_variable("AWS_SECRET_ACCESS_KEY", "variable-secret");
    let prod = format!("{{uri: '{uri}/', s3: {{endpoint: '{endpoint}'}}, {settings}}}");
    home.write(".pyiceberg.yaml", &format!("catalog:\n  prod: {prod}\n"));
    home
}

pub fn keys(id: &str) -> Value {
    json!({ "s3.access-key-id": id, "s3.secret-access-key": format!("{id}-secret") })
}

#[test]
fn each_file_is_read_with_the_credentials_vended_for_its_longest_prefix() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| {
        let credentials = json!([
            { "prefix": "s3://corpus/appends/table/data", "config": keys("for-data") },
            { "prefix": "s3://corpus/appends/table/d", "config": keys("shorter") },
            { "prefix": "s3://other", "config": keys("other") },
        ]);
        Response::catalog(
            request,
            json!({ "config": keys("for-table"), "storage-credentials": credentials }),
        )
    });
    let home = rest_home(&catalog, &store, "token: 0123, warehouse: 1.10, header.X-Team: sales");
    assert_eq!(sorted(home.run(&["read", "prod.shop.orders"]).json()), local_feed("appends"));

    for request in store.requests() {
        let key = if request.target.contains("/data/") { "=for-data/" } else { "=for-table/" };
        assert!(request.header("authorization").contains(key), "{request:?}");
    }
    let requests = catalog.requests();
    assert_eq!(requests[0].target, "/v1/config?warehouse=1.10");
    let load = requests.last().unwrap();
    assert_eq!(load.header("authorization"), "Bearer 0123");
    assert_eq!(load.header("x-team"), "sales");
    assert_eq!(load.header("x-iceberg-access-delegation"), "vended-credentials");
    home.run(&["log", "prod.shop.order"]).fails(1, "did you mean `orders`");
}

#[test]
fn vended_credentials_that_come_expired_are_a_fault_that_may_pass() {
    let store = Server::start(|_| Response::new(403, ""));
    let catalog = Server::start(|request| {
        let mut config = keys("old");
        config["s3.session-token-expires-at-ms"] = "1000".into();
        Response::catalog(request, json!({ "config": config }))
    });
    let done = rest_home(&catalog, &store, "").run(&["read", "prod.shop.orders", "--retries=1"]);
    done.fails(1, "have expired");
    assert!(done.stderr.contains("retrying"), "{}", done.stderr);
}

#[test]
fn a_follower_outlasts_catalog_faults_and_expiring_tokens() {
    let store = Server::start(Response::fixture_object);
    // A token names the request that got it, and lasts for five more.
    let catalog = Server::start(|request| {
        let token = request.header("authorization").trim_start_matches("Bearer ").parse::<usize>();
        let response = if request.target == "/v1/oauth/tokens" {
            assert!(request.body.contains("client_secret=dummy-secret"));
            Response::new(
                200,
                json!({ "access_token": request.index.to_string(), "token_type": "bearer" }),
            )
        } else if token.is_ok_and(|issued| request.index <= issued + 5) {
            Response::catalog(request, json!({}))
        } else {
            Response::new(401, "")
        };
        response.with_fault(match request.index {
            0 | 12 => Some(Fault::Fail),
            2 | 20 => Some(Fault::CutShort),
            _ => None,
        })
    });
    let home = rest_home(&catalog, &store, "credential: 'me:dummy-secret'");
    let mut follower = home.follow("prod.shop.orders", &[]);
    follower.until(|| catalog.requests().len() > 40);
    assert_eq!(sorted(follower.stop().json()), local_feed("appends"));
}

#[test]
fn pyicebergs_auth_section_is_understood_or_refused() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| match request.target.as_str() {
        "/login" => Response::new(200, json!({ "access_token": "issued", "token_type": "bearer" })),
        _ => Response::catalog(request, json!({})),
    });
    let log = |auth: &str| rest_home(&catalog, &store, auth).run(&["log", "prod.shop.orders"]);
    let sent = || catalog.requests().pop().unwrap().header("authorization").to_owned();

    log("auth: {type: basic, basic: {username: me, password: pass}}").text();
    assert_eq!(sent(), "Basic bWU6cGFzcw==");
    let oauth =
        format!("{{client_id: me, client_secret: pass, token_url: '{}/login'}}", catalog.url());
    log(&format!("auth: {{type: oauth2, oauth2: {oauth}}}")).text();
    assert_eq!(sent(), "Bearer issued");
    let login = catalog.requests().into_iter().find(|request| request.target == "/login").unwrap();
    assert_eq!(login.header("authorization"), "Basic bWU6cGFzcw==");
    assert_eq!(login.body, "grant_type=client_credentials");
    log("rest.sigv4-enabled: true").fails(1, "no AWS region");
    log("auth: {type: google}").fails(1, "google authentication is not supported");
}

#[test]
fn a_catalogs_name_matches_in_any_letter_case() {
    let ((table, _), home) = (three_commits(2), Home::new());
    sqlite_catalog(&home, &table);
    in_sqlite(&home, "UPDATE iceberg_tables SET catalog_name = 'Prod'");
    let home = home.with_variable("PYICEBERG_CATALOG__PROD__URI", "sqlite:///catalog.db?timeout=9");
    for name in ["Prod", "prod", "PROD"] {
        assert_eq!(
            changes(&home.run(&["read", &format!("{name}.shop.orders")]).json()),
            THREE_COMMITS
        );
        let query = format!(
            "SELECT id FROM changes('{name}.shop.orders', NULL)
             UNION ALL SELECT id FROM {name}.shop.orders UNION ALL SELECT id FROM \"{name}\".shop.orders"
        );
        assert_eq!(home.run(&["sql", &query]).json().len(), 7, "{name}");
    }

    in_sqlite(&home, "INSERT INTO iceberg_tables VALUES ('PROD', 'shop', 'orders', 'other')");
    home.run(&["log", "prod.shop.orders"]).fails(1, "the catalogs PROD and Prod");
    assert_eq!(home.run(&["log", "shop.orders", "--catalog=Prod"]).json().len(), 3);
}

#[test]
fn a_sql_catalog_is_never_written_and_its_views_are_no_tables() {
    let ((table, _), home) = (three_commits(2), Home::new());
    let log = |name: &str| {
        home.run(&["log", name, "--catalog=prod", "--property=uri=jdbc:sqlite:catalog.db"])
    };
    in_sqlite(&home, "CREATE TABLE other (id INT)");
    let before = std::fs::read(home.path("catalog.db")).unwrap();
    log("shop.orders").fails(1, "no such table: iceberg_tables");
    assert_eq!(std::fs::read(home.path("catalog.db")).unwrap(), before);

    sqlite_catalog(&home, &table);
    in_sqlite(
        &home,
        "ALTER TABLE iceberg_tables ADD COLUMN iceberg_type VARCHAR(5);
         INSERT INTO iceberg_tables VALUES ('prod', 'shop', 'sales', 'view.json', 'VIEW')",
    );
    assert_eq!(log("shop.orders").json().len(), 3);
    log("shop.sales").fails(1, "no table `shop.sales`; valid: orders");
}

#[test]
fn a_slip_in_a_property_or_a_catalogs_name_gets_a_suggestion() {
    let ((table, _), home) = (three_commits(2), Home::new());
    sqlite_catalog(&home, &table);
    for (typed, meant) in
        [("url", "uri"), ("s3.endpont", "s3.endpoint"), ("s3.access_key_id", "s3.access-key-id")]
    {
        let flag = format!("--property={typed}=x");
        home.run(&["log", table.path(), &flag]).fails(1, &format!("did you mean `{meant}`"));
    }
    home.run(&["log", table.path(), "--property=py-io-impl=x", "--property=s3.signer=x"]).text();

    for default in ["", "default-catalog: prod\n"] {
        home.write(
            ".pyiceberg.yaml",
            &format!("{default}catalog:\n  prod:\n    uri: sqlite:///catalog.db\n"),
        );
        home.run(&["log", "prd.shop.orders"]).fails(1, "did you mean `prod`");
        for from in ["prd.shop.orders", "changes('prd.shop.orders', NULL)"] {
            home.run(&["sql", &format!("SELECT * FROM {from}")]).fails(1, "did you mean `prod`");
        }
    }
    in_sqlite(&home, "UPDATE iceberg_tables SET table_namespace = 'prd.' || table_namespace");
    assert_eq!(
        home.run(&["sql", "SELECT * FROM changes('prd.shop.orders', NULL)"]).json().len(),
        5
    );
}

#[test]
fn guess_version_applies_to_every_way_of_naming_a_folder() {
    let (home, folder) = (Home::new(), fixture("pyiceberg_writer"));
    let (named, query) =
        (format!("--table=t={folder}"), format!("SELECT * FROM snapshots('{folder}')"));
    for args in [
        &["log", &folder][..],
        &["log", "t", &named],
        &["sql", "SELECT * FROM t", &named],
        &["sql", &query],
    ] {
        home.run(args).fails(1, "--guess-version");
        assert!(!home.run(&[args, &["--guess-version"]].concat()).json().is_empty());
    }
}

#[test]
fn vended_settings_replace_the_users_as_a_set() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| {
        let mut config = keys("vended");
        config["client.region"] = "eu-west-1".into();
        config["s3.path-style-access"] = true.into();
        Response::catalog(request, json!({ "config": config, "storage-credentials": null }))
    });
    let own = "s3.region: us-west-2, s3.access-key-id: own, s3.secret-access-key: x, s3.session-token: own";
    rest_home(&catalog, &store, own).run(&["read", "prod.shop.orders"]).text();
    let request = store.requests().pop().unwrap();
    let signature = request.header("authorization");
    assert!(signature.contains("=vended/") && signature.contains("/eu-west-1/"), "{signature}");
    assert_eq!(request.header("x-amz-security-token"), "");
}

#[test]
fn the_command_has_a_memory_limit_by_default() {
    let log = Home::new()
        .with_variable("RUST_LOG", "datafusion_iceberg_changes=debug")
        .run(&["sql", "SELECT 1"]);
    let limit = log.stderr.split_once("memory_limit=").unwrap().1.split_whitespace().next();
    assert!(limit.unwrap().parse::<u64>().unwrap() > 16 << 20);
}
