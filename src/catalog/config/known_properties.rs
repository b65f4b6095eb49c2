//! Catches a mistyped property, which would silently leave its default in force.
//!
//! Other unknown keys pass, since one configuration serves several programs.

use crate::model::{Error, Result, one_of};

/// The keys that this crate reads.
const READ: &str = "
    type uri warehouse prefix namespace-separator token credential oauth2-server-uri scope
    audience resource ssl.cabundle ssl.client.cert ssl.client.key jdbc.user jdbc.password
    auth.type auth.basic.username auth.basic.password auth.oauth2.client_id
    auth.oauth2.client_secret auth.oauth2.token_url auth.oauth2.scope rest.sigv4-enabled
    s3.endpoint s3.region s3.access-key-id s3.secret-access-key s3.session-token s3.anonymous
    s3.force-virtual-addressing s3.proxy-uri s3.connect-timeout s3.request-timeout
    client.region client.access-key-id client.secret-access-key client.session-token
    s3.profile-name s3.role-arn s3.role-session-name s3.resolve-region
    s3.cross-region-access-enabled client.profile-name client.role-arn client.role-session-name
    s3.remote-signing-enabled s3.signer s3.signer.uri s3.signer.endpoint signer.uri signer.endpoint
    rest.signing-name rest.signing-region rest.access-key-id rest.secret-access-key
    rest.session-token glue.id glue.endpoint glue.region glue.profile-name glue.access-key-id
    glue.secret-access-key glue.session-token ugi hive.kerberos-authentication hdfs.host hdfs.port
    gcs.oauth2.token gcs.service.host gcs.no-auth
    adls.connection-string adls.account-name adls.account-key adls.sas-token adls.token
    adls.tenant-id adls.client-id adls.client-secret adls.anon adls.account-host
    adls.blob-storage-authority adls.blob-storage-scheme";

/// Keys that are near those, and right: other spellings, and other stores' settings.
const ALSO_RIGHT: [&str; 7] = [
    "auth.oauth2.client-id",
    "auth.oauth2.client-secret",
    "auth.oauth2.token-url",
    "adls.sas-token.",
    "oss.",
    "hf.",
    "header.",
];

/// Refuses `key` if it is a slip of the pen away from one that this crate reads.
pub(super) fn check_property(key: &str) -> Result<()> {
    let known = || READ.split_whitespace();
    if known().any(|known| known == key) || ALSO_RIGHT.iter().any(|start| key.starts_with(start)) {
        return Ok(());
    }
    let Some(meant) = known().find(|known| is_slip_for(key, known)) else { return Ok(()) };
    let family = |key: &'static str| key.split_once('.').map(|(family, _)| family);
    let valid = one_of(&key.to_lowercase(), known().filter(|known| family(known) == family(meant)));
    Err(Error::invalid(format!("there is no property `{key}`; {valid}")))
}

/// Whether `given` is `name` but for letter case, punctuation and a letter or two.
pub(super) fn is_slip_for(given: &str, name: &str) -> bool {
    let plain = |text: &str| text.to_lowercase().replace(['_', '.'], "-");
    let slips = if name.len() < 6 { 1 } else { 2 };
    strsim::damerau_levenshtein(&plain(given), &plain(name)) <= slips
}
