//! Has each request signed by a catalog on its way to S3.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use reqwest::header::{CACHE_CONTROL, HOST, HeaderName, HeaderValue};

use crate::model::{Error, Result, retrying};
use crate::storage::cloud::http::StoreConnector;
use crate::storage::cloud::signer::{RemoteSigner, SignedRequest, UnsignedRequest};

#[derive(Debug)]
pub(super) struct RemotelySigning {
    pub connector: StoreConnector,
    pub signer: Arc<dyn RemoteSigner>,
    pub region: String,
}

impl HttpConnector for RemotelySigning {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let (signer, region) = (self.signer.clone(), self.region.clone());
        Ok(HttpClient::new(SigningClient {
            inner: self.connector.connect(options)?,
            signer,
            region,
        }))
    }
}

#[derive(Debug)]
struct SigningClient {
    inner: HttpClient,
    signer: Arc<dyn RemoteSigner>,
    region: String,
}

impl SigningClient {
    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        // S3 needs no others signed. Without `Range`, one signature serves all reads of a file.
        let headers = request.headers().iter().filter_map(|(name, value)| {
            let value = value.to_str().ok().filter(|_| name.as_str().starts_with("x-amz-"))?;
            Some((name.to_string(), vec![value.to_owned()]))
        });
        let unsigned = UnsignedRequest {
            region: self.region.clone(),
            method: request.method().to_string(),
            uri: request.uri().to_string(),
            headers: headers.collect(),
        };
        apply(retrying(|| self.signer.sign(unsigned.clone())).await?, request).ok_or_else(|| {
            Error::unsupported("the catalog's signer gave a URI or a header that is not valid")
        })
    }
}

fn apply(signed: SignedRequest, request: &mut HttpRequest) -> Option<()> {
    *request.uri_mut() = url::Url::parse(&signed.uri).ok()?.as_str().parse().ok()?;
    for (name, values) in signed.headers {
        let name: HeaderName = name.parse().ok()?;
        let mut value: HeaderValue = values.join(",").parse().ok()?;
        value.set_sensitive(true);
        // The URI gives the host, and `Cache-Control` is about the signature.
        if name != HOST && name != CACHE_CONTROL {
            request.headers_mut().insert(name, value);
        }
    }
    Some(())
}

#[async_trait]
impl HttpService for SigningClient {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // `object_store` does not retry this kind, and the signer has had its retries.
        self.sign(&mut request)
            .await
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        self.inner.execute(request).await
    }
}
