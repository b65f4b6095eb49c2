//! Stores that are slow or refuse, and the task in which they are asked.

use std::sync::Arc;

use datafusion::error::Result as DataFusionResult;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{Error, LakeStores, TableSource};
use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use url::Url;

use super::command::Home;
use super::mock::{Fault, Response, Server};
use crate::harness::{config, session, session_with};

const FOLDER: &str = "corpus/appends/table";
const FILE: &str = "corpus/appends/table/metadata/v4.metadata.json";

/// `store` as S3, GCS and Azure, with dummy credentials.
fn stores(store: &Server) -> LakeStores {
    let others = [
        ("gcs.service.host", store.url()),
        ("gcs.oauth2.token", "dummy".to_owned()),
        ("adls.connection-string", format!("BlobEndpoint={};AccountName=a", store.url())),
        ("adls.sas-token", "sig=dummy".to_owned()),
    ];
    LakeStores::new(store.s3_properties().into_iter().chain(others))
}

fn session_on(stores: impl ObjectStoreRegistry) -> SessionContext {
    session_with(config(), RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(stores)))
}

async fn load_error(ctx: &SessionContext, url: &str) -> Error {
    TableSource::path(url).load(&ctx.state()).await.unwrap_err()
}

fn refusal(status: u16, code: &str) -> Response {
    let body = format!("<Error><Code>{code}</Code><Message>why</Message><Echo>hush</Echo></Error>");
    Response::new(status, format!("<?xml version=\"1.0\"?>\n{body}"))
}

#[tokio::test]
async fn an_error_has_the_stores_own_reason_and_its_remedy() {
    for (scheme, status, code, remedy) in [
        ("s3", 403, "InvalidObjectState", "archived"),
        ("s3", 403, "RequestTimeTooSkewed", "clock"),
        ("s3", 403, "InvalidAccessKeyId", "credentials"),
        ("s3", 404, "NoSuchBucket", "name of the bucket"),
        ("gs", 401, "AuthenticationRequired", "credentials"),
        ("gs", 404, "NoSuchBucket", "name of the bucket"),
        ("abfss", 403, "AuthorizationPermissionMismatch", "permissions"),
        ("abfss", 404, "ContainerNotFound", "container"),
        ("abfss", 409, "BlobArchived", "archived"),
    ] {
        let store = Server::start(move |_| refusal(status, code));
        for table in [FILE, FOLDER] {
            let error =
                load_error(&session_on(stores(&store)), &format!("{scheme}://{table}")).await;
            let Error::InvalidRequest(detail) = &error else { panic!("{error:?}") };
            let text = detail.message();
            assert!(text.contains(&format!("({code}: why)")) && text.contains(remedy), "{text}");
        }
    }
}

#[tokio::test]
async fn an_engines_own_store_gives_its_reason_and_no_more() {
    let server = Server::start(|_| refusal(403, "InvalidObjectState"));
    let store = AmazonS3Builder::new().with_endpoint(server.url()).with_allow_http(true);
    let store = store.with_bucket_name("corpus").with_access_key_id("dummy");
    let store = store.with_secret_access_key("dummy").build().unwrap();
    let ctx = session();
    ctx.register_object_store(&"s3://corpus".parse().unwrap(), Arc::new(store));
    let text = load_error(&ctx, &format!("s3://{FILE}")).await.to_string();
    assert!(text.contains("(InvalidObjectState: why)") && !text.contains("hush"), "{text}");
}

#[tokio::test]
async fn a_folder_that_cannot_be_listed_names_the_permission() {
    for (scheme, right) in [("s3", "s3:ListBucket"), ("gs", "storage.objects.list")] {
        // The probe for the next version is a HEAD, whose answer has no body.
        let store = Server::start(|request| match request.target.contains("v5") {
            true => refusal(403, "AccessDenied"),
            false => Response::fixture_object(request),
        });
        let text = load_error(&session_on(stores(&store)), &format!("{scheme}://{FOLDER}")).await;
        let text = text.to_string();
        assert!(text.contains("(AccessDenied: why)") && text.contains(right), "{text}");
    }

    let store = Server::start(|request| match request.parameter("prefix") {
        Some(_) => refusal(403, "AccessDenied"),
        None => refusal(404, "NoSuchKey"),
    });
    let error = load_error(&session_on(stores(&store)), &format!("s3://{FOLDER}")).await;
    assert!(!error.is_retryable() && error.to_string().contains("s3:ListBucket"), "{error}");
}

#[test]
fn the_timeout_is_for_a_stall_and_not_for_a_slow_download() {
    for (fault, requests) in [(Fault::Trickle, 1), (Fault::StallHalfway, 2)] {
        let store = Server::start(move |request| {
            Response::fixture_object(request).with_fault((request.index == 0).then_some(fault))
        });
        let [endpoint, id, secret] = store.s3_flags();
        let (file, timeout) = (format!("s3://{FILE}"), "--property=s3.request-timeout=2");
        let done = Home::new().run(&["log", &file, &endpoint, &id, &secret, timeout]);
        assert!(!done.json().is_empty());
        let of_file = store.requests().into_iter().filter(|read| read.target.ends_with(FILE));
        assert_eq!(of_file.filter(|read| read.method == "GET").count(), requests, "{fault:?}");
    }
}

tokio::task_local! {
    static TENANT: Arc<LakeStores>;
}

/// An engine's registry, which has each tenant's stores in a task-local.
#[derive(Debug)]
struct OfTenant;

impl ObjectStoreRegistry for OfTenant {
    fn register_store(&self, _: &Url, _: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        None
    }

    fn get_store(&self, url: &Url) -> DataFusionResult<Arc<dyn ObjectStore>> {
        TENANT.get().get_store(url)
    }
}

#[test]
fn a_remote_look_up_runs_in_its_callers_task_and_needs_no_blocking_thread() {
    let store = Server::start(Response::fixture_object);
    let state = session_on(OfTenant).state();
    let source = TableSource::path(format!("s3://{FOLDER}"));
    let load = TENANT.scope(Arc::new(stores(&store)), source.load(&state));
    assert_eq!(without_blocking_threads(load).unwrap().snapshots().len(), 3);
}

/// Runs `work` on a runtime whose one blocking thread is taken.
pub fn without_blocking_threads<T>(work: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).enable_all().build().unwrap();
    let (_hold, held) = std::sync::mpsc::channel::<()>();
    runtime.spawn_blocking(move || held.recv());
    runtime.block_on(async { tokio::time::timeout(super::command::PATIENCE, work).await }).unwrap()
}
