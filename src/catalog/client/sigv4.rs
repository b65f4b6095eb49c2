//! Signs a catalog's requests with AWS Signature Version 4.

use object_store::aws::AwsAuthorizer;
use object_store::client::HttpRequest;
use reqwest::Request;
use reqwest::header::{AUTHORIZATION, HOST};

use super::http::{Answer, Http};
use super::settings::Settings;
use crate::model::{Error, Result};
use crate::storage::{AwsIdentity, Login, check_aws_name};

pub(super) struct Sigv4 {
    login: Login<AwsIdentity>,
    pub region: String,
    service: String,
}

impl Sigv4 {
    pub async fn new(settings: &Settings, identity: AwsIdentity, service: &str) -> Result<Self> {
        let region = identity.region().await.ok_or_else(|| {
            let key = identity.region_key();
            settings.refused(format!("it has no AWS region, in `{key}` or AWS_REGION"))
        })?;
        check_aws_name(&region).and(check_aws_name(service))?;
        Ok(Sigv4 { login: Login::new(identity), region, service: service.to_owned() })
    }

    /// Sends `request` signed, and once more if it is refused and the keys have been rotated.
    pub async fn send(&self, http: &Http, request: &Request) -> Result<Answer> {
        let send = || async {
            let mut request =
                request.try_clone().ok_or_else(|| Error::bug("a request's body is a stream"))?;
            self.sign(&http.settings, &mut request).await?;
            http.send(request).await
        };
        let is_refused = |sent: &Result<Answer>| sent.as_ref().is_ok_and(Answer::refuses_aws_keys);
        self.login.request(send, is_refused).await?
    }

    async fn sign(&self, settings: &Settings, request: &mut Request) -> Result<()> {
        let credential = self.login.credential().await?;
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
