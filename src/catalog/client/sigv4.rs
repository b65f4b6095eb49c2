//! Signs a catalog's requests with AWS Signature Version 4.

use object_store::aws::AwsAuthorizer;
use object_store::client::HttpRequest;
use reqwest::Request;
use reqwest::header::{AUTHORIZATION, HOST};

use super::settings::Settings;
use crate::model::Result;
use crate::storage::{AwsIdentity, check_aws_name};

pub(super) struct Sigv4 {
    pub identity: AwsIdentity,
    pub region: String,
    service: String,
}

impl Sigv4 {
    /// `region_key` is the property that outranks every other source of the region.
    pub async fn new(
        settings: &Settings,
        family: &'static str,
        service: &str,
        region_key: &str,
    ) -> Result<Self> {
        let identity = AwsIdentity::new(&settings.properties, family);
        let region = match settings.properties.get(region_key) {
            Some(region) => Some(region.to_owned()),
            None => identity.region().await,
        };
        let region = region.ok_or_else(|| {
            settings.refused(format!("it has no AWS region, in `{region_key}` or AWS_REGION"))
        })?;
        check_aws_name(&region).and(check_aws_name(service))?;
        Ok(Sigv4 { identity, region, service: service.to_owned() })
    }

    pub async fn sign(&self, settings: &Settings, request: &mut Request) -> Result<()> {
        let credential = self.identity.credential().await?;
        // Services disagree on whether a `+` is a space.
        let query = request.url().query().map(|query| query.replace('+', "%20"));
        request.url_mut().set_query(query.as_deref());
        // That is where Iceberg's other clients put a token that the signature displaces.
        if let Some(login) = request.headers_mut().remove(AUTHORIZATION) {
            request.headers_mut().insert("original-authorization", login);
        }

        let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
        let mut signed = HttpRequest::new(body.to_vec().into());
        let uri = request.url().as_str().parse();
        *signed.uri_mut() = uri.map_err(|_| settings.refused("its URL cannot be signed"))?;
        *signed.method_mut() = request.method().clone();
        *signed.headers_mut() = std::mem::take(request.headers_mut());
        AwsAuthorizer::new(&credential, &self.service, &self.region).authorize(&mut signed, None);

        let mut headers = signed.into_parts().0.headers;
        // The client adds it, in the way that its version of HTTP asks for.
        headers.remove(HOST);
        headers.values_mut().for_each(|value| value.set_sensitive(true));
        *request.headers_mut() = headers;
        Ok(())
    }
}
