//! The AWS Glue Data Catalog, by three calls of its JSON protocol.

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use reqwest::Certificate;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::http::{Answer, Http, PageTokens};
use super::metastore::{Parameters, is_iceberg, metadata_location};
use super::settings::Settings;
use super::sigv4::Sigv4;
use crate::catalog::locator::{Entry, Locator, catalog_backend};
use crate::model::Result;
use crate::storage::{AwsIdentity, Backend, public_endpoint};

pub(super) struct GlueCatalog {
    http: Http,
    sigv4: Sigv4,
    endpoint: String,
    backend: Backend,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TableResponse {
    table: Named,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(alias = "TableList", alias = "DatabaseList")]
    items: Option<Vec<Named>>,
    next_token: Option<String>,
}

/// A table or a database.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Named {
    name: String,
    parameters: Option<Parameters>,
}

impl GlueCatalog {
    pub async fn connect(settings: Settings) -> Result<Self> {
        let identity = AwsIdentity::new(&settings.properties, "glue");
        let authorities = identity.authorities(Certificate::from_pem_bundle).await?;
        let endpoint = match settings.properties.get("glue.endpoint") {
            Some(endpoint) => Some(endpoint.to_owned()),
            None => identity.configured_endpoint("Glue").await,
        };
        let sigv4 = Sigv4::new(&settings, identity, "glue").await?;
        let endpoint = match endpoint {
            Some(endpoint) => endpoint,
            None => public_endpoint("glue", &sigv4.region).await?,
        };
        let backend = catalog_backend(&settings.properties);
        Ok(GlueCatalog { http: Http::new(settings, authorities)?, sigv4, endpoint, backend })
    }

    /// `None` if what the input names does not exist.
    async fn call(&self, action: &str, mut input: Json) -> Result<Option<Answer>> {
        let settings = &self.http.settings;
        if let Some(id) = settings.properties.get("glue.id") {
            input["CatalogId"] = id.into();
        }
        let request = (self.http.client.post(&self.endpoint))
            .header(CONTENT_TYPE, "application/x-amz-json-1.1")
            .header("x-amz-target", format!("AWSGlue.{action}"))
            .body(input.to_string());
        let answer = self.sigv4.send(&self.http, &self.http.build(request)?).await?;
        let is_missing = answer.aws_error().is_some_and(|code| code == "EntityNotFoundException");
        Ok((!is_missing).then_some(answer))
    }

    async fn list(&self, action: &str, mut input: Json) -> Result<Vec<Named>> {
        let (mut items, mut tokens) = (Vec::new(), PageTokens::default());
        while let Some(answer) = self.call(action, input.clone()).await? {
            let page: Page = self.http.parse(&answer, "a list")?;
            items.extend(page.items.into_iter().flatten());
            let Some(token) = tokens.next(&self.http.settings, page.next_token)? else { break };
            input["NextToken"] = token.into();
        }
        Ok(items)
    }
}

#[async_trait]
impl Locator for GlueCatalog {
    async fn locate(&self, table: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        let input = json!({ "DatabaseName": table.namespace().join("."), "Name": table.name() });
        let Some(answer) = self.call("GetTable", input).await? else { return Ok(None) };
        let found: TableResponse = self.http.parse(&answer, "a table")?;
        let location = metadata_location(table, &found.table.parameters.unwrap_or_default())?;
        Ok(Some(Entry::of_file(location, &self.backend)))
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let mut all =
            self.list("GetTables", json!({ "DatabaseName": namespace.join(".") })).await?;
        all.retain(|table| table.parameters.as_ref().is_some_and(is_iceberg));
        Ok(all.into_iter().map(|table| table.name).collect())
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        if parent.is_some() {
            return Ok(Vec::new());
        }
        let databases = self.list("GetDatabases", json!({})).await?;
        Ok(databases.into_iter().map(|database| NamespaceIdent::new(database.name)).collect())
    }
}
