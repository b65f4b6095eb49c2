//! Where credentials come from, their renewal during a read, and faults in getting them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};

use super::catalogs::{keys, local_feed, rest_home, sorted};
use super::command::Home;
use super::mock::{Fault, Request, Response, Server};

const TABLE: &str = "s3://corpus/appends/table";

pub fn key_id(request: &Request) -> String {
    request.header("authorization").split(['=', '/']).nth(1).unwrap_or_default().to_owned()
}

/// A catalog that vends `key-0`, `key-1` and so on, with `more` settings.
fn vending_catalog(more: Value) -> Server {
    let loads = AtomicUsize::new(0);
    Server::start(move |request| {
        let load = loads.fetch_add(request.target.ends_with("/orders").into(), Ordering::SeqCst);
        let mut config = keys(&format!("key-{load}"));
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        Response::catalog(request, json!({ "config": config }))
    })
}

/// A store whose first answer takes longer than the least time that credentials are kept.
fn slow_store() -> Server {
    Server::start(|request| {
        std::thread::sleep(Duration::from_millis(if request.index == 0 { 1100 } else { 0 }));
        Response::fixture_object(request)
    })
}

/// A home whose S3 is `store`. So is its proxy, so that no request can leave this machine.
pub fn aws_home(store: &Server, config: &str) -> Home {
    let home = Home::new()
        .with_variable("AWS_ENDPOINT_URL_S3", &store.url())
        .with_variable("https_proxy", &store.url());
    std::fs::create_dir_all(home.path(".aws/sso/cache")).unwrap();
    home.write(".aws/config", config);
    home
}

#[test]
fn vended_credentials_that_the_store_refuses_are_renewed_within_the_read() {
    for status in [400, 403] {
        let store = Server::start(move |request| {
            if request.target.contains("/data/") && key_id(request) == "key-0" {
                return Response::new(status, "<Error><Code>ExpiredToken</Code></Error>");
            }
            Response::fixture_object(request)
        });
        let catalog = vending_catalog(json!({}));
        let query = "SELECT id FROM changes('prod.shop.orders', NULL)";
        let done = rest_home(&catalog, &store, "").run(&["read", "prod.shop.orders"]);
        assert_eq!((sorted(done.json()), done.stderr.as_str()), (local_feed("appends"), ""));
        let ids = store.requests().iter().map(key_id).unique().collect_vec();
        assert_eq!(ids, ["key-0", "key-1"]);

        let catalog = vending_catalog(json!({}));
        let done = rest_home(&catalog, &store, "").run(&["sql", query]);
        assert_eq!(done.json().len(), local_feed("appends").len());
    }
}

#[test]
fn vended_credentials_are_renewed_by_their_end_before_the_store_refuses_them() {
    let store = slow_store();
    let catalog = vending_catalog(json!({ "s3.session-token-expires-at-ms": "1000" }));
    let done = rest_home(&catalog, &store, "").run(&["read", "prod.shop.orders"]);
    assert_eq!(sorted(done.json()), local_feed("appends"));
    let requests = store.requests();
    assert_ne!(key_id(&requests[0]), key_id(requests.last().unwrap()));
}

#[test]
fn a_credential_process_runs_again_when_its_keys_end() {
    let store = slow_store();
    let home = aws_home(&store, "[default]\ncredential_process = sh keys.sh\n");
    let script = r#"echo '{"Version": 1, "AccessKeyId": "key-'$$'", "SecretAccessKey": "dummy",
        "SessionToken": "dummy", "Expiration": "2020-01-01T00:00:00Z"}'"#;
    home.write("keys.sh", script);
    assert_eq!(sorted(home.run(&["read", TABLE]).json()), local_feed("appends"));
    let requests = store.requests();
    assert_ne!(key_id(&requests[0]), key_id(requests.last().unwrap()));

    home.write("keys.sh", "echo the vault is locked >&2; exit 1");
    home.run(&["read", TABLE]).fails(1, "the vault is locked");
}

#[test]
fn an_sso_login_is_exchanged_for_keys_and_nothing_of_it_is_logged() {
    let store = Server::start(Response::fixture_object);
    let portal = Server::start(|request| {
        let keys = json!({
            "accessKeyId": "from-sso",
            "secretAccessKey": "hush-key",
            "sessionToken": "hush-token",
            "expiration": 4_000_000_000_000_u64,
        });
        let response = Response::new(200, json!({ "roleCredentials": keys }));
        response.with_fault((request.index == 0).then_some(Fault::Fail))
    });
    let config = "[profile work]\nsso_session = corp\nsso_account_id = 123456789012\n\
                  sso_role_name = Reader\n[sso-session corp]\nsso_region = eu-north-1\n\
                  sso_start_url = https://login.invalid/start\n";
    let home = aws_home(&store, config)
        .with_variable("AWS_ENDPOINT_URL_SSO", &portal.url())
        .with_variable("AWS_ENDPOINT_URL_SSO_OIDC", &portal.url())
        .with_variable("AWS_PROFILE", "work");
    home.run(&["read", TABLE]).fails(1, "log in again");

    // `aws sso login` names the file by the SHA-1 of the session's name.
    let token = json!({ "accessToken": "hush-login", "expiresAt": "2099-01-01T00:00:00Z" });
    home.write(".aws/sso/cache/ee0bfd2552fbd840c02cc48b6e823320543c450f.json", &token.to_string());
    let done = home.with_variable("RUST_LOG", "trace").run(&["read", TABLE]);
    assert_eq!(sorted(done.json()), local_feed("appends"));
    assert_eq!(done.stderr.lines().find(|line| line.contains("hush")), None);
    assert_eq!(portal.requests()[1].header("x-amz-sso_bearer_token"), "hush-login");
    assert_eq!(key_id(&store.requests()[0]), "from-sso");
}

#[test]
fn missing_or_unusable_keys_are_named_and_never_replaced_by_others() {
    let store = Server::start(Response::fixture_object);
    let home = aws_home(&store, "[profile regional]\nregion = eu-west-3\n");
    home.run(&["read", TABLE]).fails(1, "there are no AWS credentials");
    let home = home
        .with_variable("AWS_ACCESS_KEY_ID", "ambient")
        .with_variable("AWS_SECRET_ACCESS_KEY", "ambient");
    let read = |flag: &str| home.run(&["read", TABLE, &format!("--property={flag}")]);
    read("s3.profile-name=typo").fails(1, "profile `typo` is missing");
    read("s3.signer=S3V4RestSigner").fails(1, "remote signing is on");
    assert!(store.requests().is_empty());

    read("s3.profile-name=regional").text();
    assert!(store.requests()[0].header("authorization").contains("/eu-west-3/"));
    let home = home.with_variable("AWS_SESSION_TOKEN", "two\nlines");
    home.run(&["read", TABLE]).fails(1, "line break");
}

#[test]
fn a_buckets_region_is_looked_up_once() {
    let store = Server::start(|request| match request.target.as_str() {
        "/corpus" => Response::new(301, "").with_header("x-amz-bucket-region", "ap-south-1"),
        _ => Response::fixture_object(request),
    });
    let [endpoint, id, secret] = store.s3_flags();
    Home::new()
        .with_variable("AWS_REGION", "eu-north-1")
        .run(&["read", TABLE, &endpoint, &id, &secret, "--property=s3.resolve-region=true"])
        .text();
    let requests = store.requests();
    assert_eq!((requests[0].method.as_str(), requests[0].header("authorization")), ("HEAD", ""));
    assert!(requests[1..].iter().all(|read| read.header("authorization").contains("/ap-south-1/")));
}

#[test]
fn a_signer_is_retried_when_it_fails_and_obeyed_when_it_refuses() {
    for refuses in [true, false] {
        let store = Server::start(Response::fixture_object);
        let catalog = Server::start(move |request| {
            if !request.target.ends_with("/orders/sign") {
                let config = json!({ "s3.remote-signing-enabled": true });
                return Response::catalog(request, json!({ "config": config }));
            }
            if refuses {
                return Response::new(403, json!({ "error": { "message": "not your table" } }));
            }
            let sent: Value = serde_json::from_str(&request.body).unwrap();
            let signed = json!({ "uri": sent["uri"], "headers": { "Authorization": ["remote"] } });
            Response::new(200, signed).with_fault((request.index == 2).then_some(Fault::Fail))
        });
        let done = rest_home(&catalog, &store, "").run(&["read", "prod.shop.orders"]);
        if refuses {
            done.fails(1, "not your table");
        } else {
            assert_eq!(sorted(done.json()), local_feed("appends"));
        }
        assert!(store.requests().iter().all(|read| read.header("authorization") == "remote"));
    }
}

#[test]
fn a_catalogs_keys_for_s3_leave_its_own_signature_alone() {
    let store = Server::start(Response::fixture_object);
    let catalog = Server::start(|request| {
        if !request.target.starts_with("/v1/config") {
            return Response::catalog(request, json!({}));
        }
        let mut overrides = keys("of-store");
        overrides["prefix"] = "a/b".into();
        overrides["s3.region"] = "us-west-2".into();
        Response::new(200, json!({ "defaults": {}, "overrides": overrides }))
    });
    let mut command = vec!["read", "prod.shop.orders"];
    for property in [
        "rest.sigv4-enabled=true",
        "client.region=eu-north-1",
        "client.access-key-id=of-catalog",
        "client.secret-access-key=dummy",
    ] {
        command.extend(["--property", property]);
    }
    let done = rest_home(&catalog, &store, "").run(&command);
    assert_eq!(sorted(done.json()), local_feed("appends"));
    assert!(catalog.requests().iter().all(|request| key_id(request) == "of-catalog"));
    assert!(store.requests().iter().all(|request| key_id(request) == "of-store"));
}

#[test]
fn a_redirect_takes_no_login_to_another_server() {
    let store = Server::start(Response::fixture_object);
    let other = Server::start(|request| Response::catalog(request, json!({})));
    let target = other.url();
    let catalog = Server::start(move |request| {
        Response::new(307, "").with_header("location", &format!("{target}{}", request.target))
    });
    let command = ["log", "prod.shop.orders", "--property", "header.x-api-key=dummy"];
    let done = rest_home(&catalog, &store, "").run(&command);
    assert!(done.stderr.contains("redirects to another server"), "{}", done.stderr);
    assert!(other.requests().is_empty());
}
