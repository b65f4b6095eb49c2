//! What each `sslmode` checks of a server, as in libpq.
//!
//! The commands in PostgreSQL's manual make certificates that the web's rules refuse: of version
//! 1, signed by themselves, or with the host's name only as their subject. Those are checked here.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SignatureVerificationAlgorithm, UnixTime,
};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, Version};

use super::files::own_file;
use super::settings::Settings;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub(super) struct Tls {
    mode: Mode,
    /// Without it, the modes that verify go by the system's authorities.
    roots: Option<PathBuf>,
    revocations: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl Tls {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let modes = [
            ("disable", Mode::Disable),
            ("allow", Mode::Allow),
            ("prefer", Mode::Prefer),
            ("require", Mode::Require),
            ("verify-ca", Mode::VerifyCa),
            ("verify-full", Mode::VerifyFull),
        ];
        let is_system = settings.get("sslrootcert") == Some("system");
        let default = if is_system { Mode::VerifyFull } else { Mode::Prefer };
        let mode = settings.choice("sslmode", &modes)?.unwrap_or(default);
        if is_system && mode != Mode::VerifyFull {
            return Err("with `sslrootcert=system`, `sslmode` must be verify-full".to_owned());
        }
        let file = |key: &str, name: &str| {
            let own = || own_file(&format!(".postgresql/{name}"), name).filter(|it| it.exists());
            settings.get(key).map(PathBuf::from).or_else(own)
        };
        Ok(Tls {
            mode,
            roots: file("sslrootcert", "root.crt").filter(|_| !is_system),
            revocations: file("sslcrl", "root.crl"),
            certificate: file("sslcert", "postgresql.crt").filter(|file| file.exists()),
            key: file("sslkey", "postgresql.key"),
        })
    }

    /// How to connect first, and how if the server refuses that.
    pub fn attempts(&self) -> (SslMode, Option<SslMode>) {
        match self.mode {
            Mode::Disable => (SslMode::Disable, None),
            Mode::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Mode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        }
    }

    /// Reads the files if it `is_used`, each time, since certificates are renewed.
    pub fn connector(&self, is_used: bool) -> Result<MakeRustlsConnect, String> {
        let provider = provider();
        let trust = if is_used { self.trust(&provider)? } else { None };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                provider: provider.clone(),
                trust,
            }));
        let mut config = match self.certificate.as_ref().filter(|_| is_used) {
            Some(file) => {
                let key_file = self.key.as_ref().unwrap_or(file);
                let key = PrivateKeyDer::from_pem_file(key_file);
                let key = key.map_err(|error| unusable(key_file, error))?;
                // The library's check that the two match reads no certificate of version 1.
                let key = provider.key_provider.load_private_key(key);
                let key = key.map_err(|error| unusable(key_file, error))?;
                let identity = SingleCertAndKey::from(CertifiedKey::new(read_all(file)?, key));
                builder.with_client_cert_resolver(Arc::new(identity))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }

    fn trust(&self, provider: &Arc<CryptoProvider>) -> Result<Option<Trust>, String> {
        let own_roots = self.roots.as_deref().filter(|_| self.mode >= Mode::Require);
        let roots = match own_roots {
            Some(file) => read_all(file)?,
            None if self.mode >= Mode::VerifyCa => rustls_native_certs::load_native_certs().certs,
            None => return Ok(None),
        };
        let revocations = self.revocations.as_deref().map(read_all).transpose()?;
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let has_only_own_roots = own_roots.is_some() && revocations.is_none();
        let chains = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(revocations.unwrap_or_default())
            .build()
            .map_err(|error| {
                format!("no certificate can be checked ({error}); set `sslrootcert`")
            })?;
        let own_roots = roots.iter().filter(|_| has_only_own_roots);
        Ok(Some(Trust {
            chains,
            own_roots: own_roots.filter_map(|root| Certificate::from_der(root).ok()).collect(),
            // Anyone can get a certificate for some name from the system's authorities.
            checks_name: self.mode == Mode::VerifyFull || self.roots.is_none(),
        }))
    }
}

/// The one that the stores' clients use.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn read_all<T: PemObject>(file: &Path) -> Result<Vec<T>, String> {
    T::pem_file_iter(file).and_then(Iterator::collect).map_err(|error| unusable(file, error))
}

fn unusable(file: &Path, problem: impl Display) -> String {
    format!("cannot use {} for TLS: {problem}", file.display())
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    /// Without it, any certificate will do.
    trust: Option<Trust>,
}

#[derive(Debug)]
struct Trust {
    chains: Arc<WebPkiServerVerifier>,
    /// Those that may vouch for a certificate which the web's rules refuse.
    own_roots: Vec<Certificate>,
    checks_name: bool,
}

impl Verifier {
    /// Whether `certificate` is one of `roots`, or is of version 1 and signed by one.
    fn is_vouched_for(
        &self,
        certificate: &Certificate,
        roots: &[Certificate],
        now: UnixTime,
    ) -> bool {
        let is_valid = |certificate: &Certificate| {
            let valid = certificate.tbs_certificate.validity;
            let [from, to] =
                [valid.not_before, valid.not_after].map(|t| t.to_unix_duration().as_secs());
            (from..=to).contains(&now.as_secs())
        };
        let (signed, all) =
            (&certificate.tbs_certificate, self.provider.signature_verification_algorithms.all);
        let has_signed = |root: &Certificate| {
            signed.version == Version::V1
                && signed.issuer == root.tbs_certificate.subject
                && signed.to_der().is_ok_and(|message| {
                    is_signed_by(root, &message, certificate.signature.raw_bytes(), all)
                })
        };
        is_valid(certificate)
            && roots.iter().any(|root| root == certificate || (is_valid(root) && has_signed(root)))
    }

    /// The library's own check reads no certificate of version 1.
    fn check_handshake(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let mut schemes = self.provider.signature_verification_algorithms.mapping.iter();
        let algorithms =
            schemes.find(|(scheme, _)| *scheme == signed.scheme).map_or(&[][..], |it| it.1);
        if !is_signed_by(&parse(certificate)?, message, signed.signature(), algorithms) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        encoded: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let error = match trust.chains.verify_server_cert(encoded, intermediates, name, ocsp, now) {
            Ok(verified) => return Ok(verified),
            Err(error) => error,
        };
        // The name is checked only once the chain has passed.
        let has_good_chain = matches!(
            error,
            Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. }
            )
        );
        let certificate = parse(encoded)?;
        if !has_good_chain && !self.is_vouched_for(&certificate, &trust.own_roots, now) {
            return Err(error);
        }
        if trust.checks_name && !is_for(&certificate, name) {
            return Err(if has_good_chain {
                error
            } else {
                CertificateError::NotValidForName.into()
            });
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_handshake(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        let algorithms = &self.provider.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn parse(encoded: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(encoded).map_err(|_| CertificateError::BadEncoding.into())
}

fn is_signed_by(
    signer: &Certificate,
    message: &[u8],
    signature: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
) -> bool {
    let key = signer.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes();
    algorithms.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

/// Whether it names `host`. Its subject counts unless it has other names of the host's kind.
fn is_for(certificate: &Certificate, host: &ServerName<'_>) -> bool {
    let Ok(others) = certificate.tbs_certificate.get::<SubjectAltName>() else { return false };
    let (text, is_address) = (host.to_str(), matches!(host, ServerName::IpAddress(_)));
    let matches = |name: &[u8]| match name.strip_prefix(b"*.").zip(text.split_once('.')) {
        Some((domain, (_, rest))) => !is_address && domain.eq_ignore_ascii_case(rest.as_bytes()),
        None => name.eq_ignore_ascii_case(text.as_bytes()),
    };
    let mut has_one_of_its_kind = false;
    for name in others.iter().flat_map(|(_, names)| &names.0) {
        let is_match = match (name, host) {
            (GeneralName::DnsName(name), _) => {
                has_one_of_its_kind |= !is_address;
                matches(name.as_bytes())
            }
            (GeneralName::IpAddress(octets), ServerName::IpAddress(address)) => {
                has_one_of_its_kind = true;
                match std::net::IpAddr::from(*address) {
                    std::net::IpAddr::V4(address) => octets.as_bytes() == address.octets(),
                    std::net::IpAddr::V6(address) => octets.as_bytes() == address.octets(),
                }
            }
            _ => false,
        };
        if is_match {
            return true;
        }
    }
    let mut subject = certificate.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
    let common_name = subject.find(|attribute| attribute.oid == COMMON_NAME);
    !has_one_of_its_kind && common_name.is_some_and(|name| matches(name.value.value()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Whether the server's certificate passes, `days` after it was made.
    fn passes(mode: &str, root: &str, server: &str, host: &str, days: u32) -> bool {
        let file =
            |name| format!("{}/tests/fixtures/certificates/{name}.pem", env!("CARGO_MANIFEST_DIR"));
        let settings = [("sslmode".into(), mode.into()), ("sslrootcert".into(), file(root))];
        let trust = Tls::new(&Settings(settings.into())).unwrap().trust(&provider()).unwrap();
        let server = CertificateDer::from_pem_file(file(server)).unwrap();
        let made = parse(&server).unwrap().tbs_certificate.validity.not_before.to_unix_duration();
        let now = UnixTime::since_unix_epoch(made + days * Duration::from_secs(86_400));
        let verifier = Verifier { provider: provider(), trust };
        verifier.verify_server_cert(&server, &[], &host.try_into().unwrap(), &[], now).is_ok()
    }

    #[test]
    fn each_mode_checks_what_it_does_in_libpq() {
        for (root, server, host) in [
            ("authority", "version-1", "db.example"),
            ("authority", "subject-only", "DB.example"),
            ("authority", "other-names", "a.pool.example"),
            ("authority", "other-names", "127.0.0.1"),
            ("self-signed", "self-signed", "db.example"),
        ] {
            assert!(passes("verify-full", root, server, host, 1), "{server}");
            assert!(!passes("verify-full", root, server, "else.example", 1), "{server}");
            for mode in ["require", "verify-ca"] {
                assert!(passes(mode, root, server, "else.example", 1), "{server}");
                assert!(!passes(mode, "impostor", server, host, 1), "{server}");
                assert!(!passes(mode, root, server, host, 4000), "{server}");
            }
        }
        for host in ["db.example", "a.b.pool.example", "127.0.0.2"] {
            assert!(!passes("verify-full", "authority", "other-names", host, 1), "{host}");
        }
    }
}
