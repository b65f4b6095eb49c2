//! Signing in to AWS and Google, and keys that another program rotates.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::catalogs::{local_feed, sorted};
use super::command::Home;
use super::credentials::{aws_home, key_id};
use super::mock::{Fault, Request, Response, Server};

const TABLE: &str = "corpus/appends/table";

fn profile(key: &str) -> String {
    format!("[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n")
}

/// Answers as `answer` does, but rotates the key `old` in `file` and refuses it.
fn rotating(
    file: PathBuf,
    is_due: fn(&Request) -> bool,
    refusal: impl Fn() -> Response + Send + Sync + 'static,
    answer: fn(&Request) -> Response,
) -> Server {
    Server::start(move |request| {
        if key_id(request) != "old" || !is_due(request) {
            return answer(request);
        }
        let written = file.with_extension(request.index.to_string());
        fs::write(&written, profile("new")).and_then(|()| fs::rename(written, &file)).unwrap();
        refusal()
    })
}

#[test]
fn a_store_that_refuses_the_keys_gets_the_rotated_ones_within_a_query() {
    for (status, code) in [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")] {
        let home = Home::new();
        home.write("keys", &profile("old"));
        let store = rotating(
            home.path("keys"),
            |request| request.target.contains("/data/"),
            move || Response::new(status, format!("<Error><Code>{code}</Code></Error>")),
            Response::fixture_object,
        );
        let home = home
            .with_variable("AWS_ENDPOINT_URL", &store.url())
            .with_variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
        let done = home.run(&["sql", &format!("SELECT * FROM changes('s3://{TABLE}', NULL)")]);
        assert_eq!(done.json().len(), local_feed("appends").len());
    }
}

#[test]
fn a_catalog_that_refuses_the_keys_gets_the_rotated_ones() {
    fn answer(request: &Request) -> Response {
        let location = format!("{}/metadata/v4.metadata.json", crate::harness::fixture("appends"));
        let parameters = json!({ "table_type": "ICEBERG", "metadata_location": location });
        let table = json!({ "Table": { "Name": "orders", "Parameters": parameters } });
        match request.method.as_str() {
            "POST" => Response::new(200, table),
            _ => Response::catalog(request, json!({})),
        }
    }
    for (kind, status, code) in [
        ("glue", 400, "ExpiredTokenException"),
        ("glue", 400, "UnrecognizedClientException"),
        ("rest", 403, "InvalidSignatureException"),
    ] {
        let home = Home::new();
        home.write("keys", &profile("old"));
        let refusal = move || Response::new(status, json!({ "__type": code }));
        let catalog = rotating(home.path("keys"), |_| true, refusal, answer);
        let store = Server::start(Response::fixture_object);
        let settings = format!(
            "{{type: {kind}, uri: '{0}', glue.endpoint: '{0}', rest.sigv4-enabled: true}}",
            catalog.url()
        );
        home.write(".pyiceberg.yaml", &format!("catalog:\n  prod: {settings}\n"));
        let home = home
            .with_variable("AWS_ENDPOINT_URL", &store.url())
            .with_variable("AWS_REGION", "eu-north-1")
            .with_variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
        assert_eq!(home.run(&["log", "prod.shop.orders"]).json().len(), 3);
        assert_eq!(key_id(&catalog.requests()[1]), "new");
    }
}

#[test]
fn a_profile_of_aws_login_gives_its_cached_keys() {
    let store = Server::start(Response::fixture_object);
    let config =
        "[default]\nlogin_session = arn:aws:iam::123456789012:user/me\nregion = eu-north-1";
    let home = aws_home(&store, config).with_variable("AWS_ENDPOINT_URL", &store.url());
    let read = || home.run(&["read", &format!("s3://{TABLE}")]);
    read().fails(1, "log in again");

    let keys = json!({
        "accessKeyId": "from-login",
        "secretAccessKey": "dummy",
        "sessionToken": "dummy",
        "accountId": "123456789012",
        "expiresAt": "2099-01-01T00:00:00Z",
    });
    let cached = json!({
        "accessToken": keys,
        "tokenType": "aws_sigv4",
        "refreshToken": "dummy",
        "clientId": "dummy",
        "dpopKey": "dummy",
    });
    // `aws login` names the file by the SHA-256 of the session.
    let name = "286187707741fc2ccb93cf9e56dbd0ee0a16208feed5fbc8ae1baa86d44c283f";
    fs::create_dir_all(home.path(".aws/login/cache")).unwrap();
    home.write(&format!(".aws/login/cache/{name}.json"), &cached.to_string());
    assert_eq!(sorted(read().json()), local_feed("appends"));
    assert_eq!(key_id(&store.requests()[0]), "from-login");
}

#[test]
fn a_ca_bundle_that_is_unusable_is_named() {
    let store = Server::start(Response::fixture_object);
    let home = aws_home(&store, &format!("{}ca_bundle = empty.pem", profile("dummy")));
    let table = format!("s3://{TABLE}");
    home.write("empty.pem", "");
    home.run(&["log", &table]).fails(1, "holds no certificate");
    home.with_variable("AWS_CA_BUNDLE", "none.pem").run(&["log", &table]).fails(1, "none.pem");
}

/// Runs `command` on a table in `store`, with `credentials` as Google's default ones.
fn as_google(store: &Server, credentials: &Value, command: &str) -> super::command::Done {
    let home = Home::new()
        .with_variable("GOOGLE_APPLICATION_CREDENTIALS", "google.json")
        .with_variable("GCE_METADATA_HOST", store.url().trim_start_matches("http://"))
        .with_variable("RUST_LOG", "trace");
    home.write("google.json", &credentials.to_string());
    home.write("subject", "hush-subject");
    let host = format!("--property=gcs.service.host={}", store.url());
    let done = home.run(&[command, &format!("gs://{TABLE}"), &host]);
    assert_eq!(done.stderr.lines().find(|line| line.contains("hush")), None);
    done
}

fn federated(tokens: &Server) -> Value {
    json!({
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": format!("{}/token", tokens.url()),
        "credential_source": { "file": "subject" },
    })
}

/// Issues `hush-N` for its request number N, after one failure.
fn token_service() -> Server {
    Server::start(|request| {
        let token = format!("hush-{}", request.index);
        let issued = json!({
            "access_token": token,
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "token_type": "Bearer",
            "expires_in": 3600,
            "accessToken": token,
            "expireTime": "2099-01-01T00:00:00Z",
        });
        Response::new(200, issued).with_fault((request.index == 0).then_some(Fault::Fail))
    })
}

#[test]
fn googles_federated_impersonated_and_user_credentials_give_a_token() {
    let impersonating = |tokens: &Server| {
        let url = format!("{}/v1/projects/-/serviceAccounts/a:generateAccessToken", tokens.url());
        let mut credentials = federated(tokens);
        credentials["service_account_impersonation_url"] = url.into();
        credentials
    };
    let user = |tokens: &Server| {
        json!({
            "type": "authorized_user",
            "client_id": "dummy",
            "client_secret": "hush-secret",
            "refresh_token": "hush-refresh",
            "token_uri": format!("{}/token", tokens.url()),
        })
    };
    type Credentials = fn(&Server) -> Value;
    let kinds: [(Credentials, _); 3] =
        [(federated, "hush-1"), (impersonating, "hush-2"), (user, "hush-1")];
    for (credentials, token) in kinds {
        let (store, tokens) = (Server::start(Response::fixture_object), token_service());
        let done = as_google(&store, &credentials(&tokens), "read");
        assert_eq!(sorted(done.json()), local_feed("appends"));
        assert!(tokens.requests()[1].body.contains("hush-"));
        assert!(store.requests().iter().all(|read| read.header("authorization").ends_with(token)));
    }
}

#[test]
fn a_google_token_that_the_store_refuses_is_replaced() {
    let store = Server::start(|request| match request.header("authorization") {
        "Bearer hush-1" => Response::new(401, ""),
        _ => Response::fixture_object(request),
    });
    let tokens = token_service();
    assert_eq!(as_google(&store, &federated(&tokens), "log").json().len(), 3);
}

#[test]
fn a_failed_google_sign_in_shows_its_reason_and_no_more() {
    let store = Server::start(Response::fixture_object);
    let tokens = Server::start(|request| {
        let error =
            json!({ "error": "invalid_grant", "error_description": "why", "echo": request.body });
        Response::new(400, error)
    });
    as_google(&store, &federated(&tokens), "log").fails(1, "(invalid_grant: why)");
    as_google(&store, &json!({ "type": "other" }), "log")
        .fails(1, "GOOGLE_APPLICATION_CREDENTIALS");
    assert!(store.requests().is_empty());
}
