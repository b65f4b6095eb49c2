//! Azure Blob Storage and Data Lake Storage, both through the Blob service.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzure, MicrosoftAzureBuilder};
use url::Url;

use super::http::{StoreConnector, is_plain_http, retries};
use super::properties::{BuildError, Properties};

/// `url` is `abfss://container@account.dfs.core.windows.net` or `abfss://container`.
pub(super) fn build(url: &Url, properties: &Properties) -> Result<MicrosoftAzure, BuildError> {
    let host = url.host_str().ok_or("the URL names no container")?;
    let (container, host) = match url.username() {
        "" => (host, None),
        container => (container, Some(host)),
    };
    let from_connection_string = |name: &str| {
        let mut parts = properties.get("adls.connection-string")?.split(';');
        parts.find_map(|part| part.trim().strip_prefix(name)?.strip_prefix('='))
    };
    let account = (host.and_then(|host| host.split('.').next()))
        .or(properties.get("adls.account-name"))
        .or(from_connection_string("AccountName"));
    // A catalog vends a token for one account, named by its host or alone.
    let vended = |suffix: Option<&str>| properties.get(&format!("adls.sas-token.{}", suffix?));
    let sas_token = vended(host).or(vended(account)).or(properties.get("adls.sas-token"));
    let account_key =
        properties.first_of(&["adls.account-key", "adls.auth.shared-key.account.key"]);
    let credentials = [
        (Key::SasKey, sas_token),
        (Key::Token, properties.get("adls.token")),
        (Key::AccessKey, account_key),
        (Key::SasKey, from_connection_string("SharedAccessSignature")),
        (Key::AccessKey, from_connection_string("AccountKey")),
        (Key::ClientSecret, properties.get("adls.client-secret")),
        (Key::SkipSignature, properties.flag("adls.anon").filter(|anon| *anon).map(|_| "true")),
    ];

    // The environment's credentials would outrank some of those in the properties.
    let environment = MicrosoftAzureBuilder::from_env();
    let account = account.map(str::to_owned).or(environment.get_config_value(&Key::AccountName));
    let authority = properties.get("adls.blob-storage-authority").map(|authority| {
        let scheme = properties.get("adls.blob-storage-scheme").unwrap_or("https");
        let account = account.as_deref().unwrap_or_default();
        match authority.starts_with('.') {
            true => format!("{scheme}://{account}{authority}"),
            false => format!("{scheme}://{authority}/{account}"),
        }
    });
    let endpoint = authority
        .or(from_connection_string("BlobEndpoint").map(str::to_owned))
        .or(properties.get("adls.account-host").map(|host| format!("https://{host}")))
        .or(environment.get_config_value(&Key::Endpoint))
        .or(host.map(|host| format!("https://{}", host.replacen(".dfs.", ".blob.", 1))));
    let mut builder = match credentials.into_iter().find_map(|(key, value)| Some((key, value?))) {
        Some((key, value)) => MicrosoftAzureBuilder::new().with_config(key, value),
        None => environment,
    };
    for (key, value) in [
        (Key::AccountName, account.as_deref()),
        (Key::ClientId, properties.get("adls.client-id")),
        (Key::AuthorityId, properties.get("adls.tenant-id")),
    ] {
        if let Some(value) = value {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(endpoint) = endpoint {
        builder = builder.with_allow_http(is_plain_http(&endpoint)).with_endpoint(endpoint);
    }
    let builder = builder.with_container_name(container).with_retry(retries());
    Ok(builder.with_http_connector(StoreConnector::new(properties)).build()?)
}
