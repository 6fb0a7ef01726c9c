//! Whom a client trusts, and how it proves who it is.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::text;

/// How a server's certificate is checked.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Trust {
    #[default]
    Host,
    /// A PEM file, or a folder that `openssl rehash` has prepared.
    File(PathBuf),
    Anyone,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub trust: Trust,
    /// The client's certificate and its key, which may be one file.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// [`Settings`] with their files read and checked.
#[derive(Default)]
pub struct Tls {
    /// The host's roots are not kept here: many agents never need them.
    roots: Option<RootCerts>,
    insecure: bool,
    identity: Option<ClientCert>,
}

impl Tls {
    pub fn load(settings: &Settings) -> Result<Self, String> {
        let roots = match &settings.trust {
            Trust::File(path) if path.is_dir() => Some(convert(&certificates_in(path)?).into()),
            Trust::File(path) => Some(convert(&certificates(path)?).into()),
            Trust::Host | Trust::Anyone => None,
        };
        let identity = settings.identity.as_ref().map(|(cert, key)| identity(cert, key));
        Ok(Self {
            roots,
            insecure: settings.trust == Trust::Anyone,
            identity: identity.transpose()?,
        })
    }

    /// Reads the host's roots, if they are the ones to trust.
    pub fn config(&self) -> Result<TlsConfig, String> {
        let roots = match &self.roots {
            Some(roots) => roots.clone(),
            None if self.insecure => convert(&[]).into(),
            None => host_roots()?,
        };
        Ok(TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(default_provider()))
            .root_certs(roots)
            .disable_verification(self.insecure)
            .client_cert(self.identity.clone())
            .build())
    }
}

/// One unreadable file among the host's roots is logged. It is an error only if no root is left.
fn host_roots() -> Result<RootCerts, String> {
    let found = rustls_native_certs::load_native_certs();
    for error in &found.errors {
        let problem = format!("cannot read the host's CA certificates: {error}");
        if found.certs.is_empty() {
            return Err(format!("{problem}; name a CA in cacert (cafile in ironic.conf)"));
        }
        log::warn!("{problem}");
    }
    Ok(convert(&found.certs).into())
}

/// What a server needs to prove who it is.
pub fn server(cert: &Path, key: &Path) -> Result<Arc<rustls::ServerConfig>, String> {
    // Called only to check the pair: its errors name the file that is wrong.
    identity(cert, key)?;
    let key =
        PrivateKeyDer::from_pem_slice(read(key)?.as_bytes()).map_err(|error| error.to_string())?;
    let chain = certificates(cert)?;
    let builder = rustls::ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions();
    let config =
        builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    config.map(Arc::new).map_err(|error| error.to_string())
}

fn read(path: &Path) -> Result<String, String> {
    text::read(path)
        .map_err(|error| format!("cannot read the PEM file {}: {error}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_slice_iter(read(path)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("{} holds no certificate in PEM form", path.display()))
}

/// As in OpenSSL, only the files that are named after a hash count, such as `5ed36f99.0`.
fn certificates_in(folder: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let unreadable = |error| format!("cannot read the folder {}: {error}", folder.display());
    let mut found = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name();
        let Some((hash, number)) = name.to_str().and_then(|name| name.split_once('.')) else {
            continue;
        };
        let is_hash = hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_hash && number.parse::<u32>().is_ok() {
            match certificates(&entry.path()) {
                Ok(certificates) => found.extend(certificates),
                Err(problem) => log::warn!("{problem}"),
            }
        }
    }
    if found.is_empty() {
        return Err(format!(
            "{} holds no hashed certificate; run `openssl rehash` on it",
            folder.display()
        ));
    }
    Ok(found)
}

fn convert(certificates: &[CertificateDer<'_>]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}

/// Checks the pair now, because ureq panics on a bad one at the first request.
fn identity(cert: &Path, key: &Path) -> Result<ClientCert, String> {
    let (chain, pem) = (certificates(cert)?, read(key)?);
    let (cert, key) = (cert.display(), key.display());
    let (Ok(der), Ok(private)) =
        (PrivateKeyDer::from_pem_slice(pem.as_bytes()), PrivateKey::from_pem(pem.as_bytes()))
    else {
        return Err(format!("{key} holds no unencrypted private key in PEM form"));
    };
    let identity = ClientCert::new_with_certs(&convert(&chain), private);
    match CertifiedKey::from_der(chain, der, &default_provider()) {
        Ok(_) => Ok(identity),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err(format!("the key in {key} does not belong to the certificate in {cert}"))
        }
        Err(error) => Err(format!("cannot use the certificate {cert} with the key {key}: {error}")),
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.trust {
            Trust::Host => f.write_str("checked against the host's roots")?,
            Trust::File(path) => write!(f, "checked against {}", path.display())?,
            Trust::Anyone => f.write_str("not checked")?,
        }
        match &self.identity {
            Some((cert, _)) => write!(f, "; client certificate {}", cert.display()),
            None => Ok(()),
        }
    }
}
