//! TLS for the listener, with a self-signed certificate or the operator's, which is reloaded when its files change.

use crate::accepted::Accepted;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

const CERTIFICATE: &str = "tls-certificate.pem";
/// The first byte of every TLS connection.
const HANDSHAKE: u8 = 0x16;

type Result<T, E = String> = std::result::Result<T, E>;

fn unusable(path: &Path, error: impl std::fmt::Display) -> String {
    format!("cannot use {}: {error}", path.display())
}

/// Replaces a file atomically. Only its owner can read it.
fn store(path: &Path, text: &str) -> Result<()> {
    let store = || {
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(path.with_file_name("."))?.sync_all()
    };
    store().map_err(|error: io::Error| unusable(path, error))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let bytes = fs::read(path).map_err(|error| unusable(path, error))?;
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(&bytes).collect::<Result<_, _>>().ok();
    all.filter(|all| !all.is_empty()).ok_or_else(|| unusable(path, "it holds no certificates in PEM form"))
}

/// Returns the certificates in a file as PEM, without any private key that the file also holds.
pub fn read_authorities(path: &Path) -> Result<String> {
    let blocks = read_certificates(path)?
        .into_iter()
        .map(|certificate| pem::Pem::new("CERTIFICATE", certificate.to_vec()));
    Ok(pem::encode_many_config(
        &blocks.collect::<Vec<_>>(),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    ))
}

/// A file's inode, size and ctime, which change when the file is replaced or written to.
type Version = Option<(u64, u64, i64, i64)>;

#[derive(Debug)]
struct ReloadingCertificate {
    /// The certificate file and the key file.
    paths: [PathBuf; 2],
    provider: Arc<CryptoProvider>,
    loaded: Mutex<([Version; 2], Arc<CertifiedKey>)>,
}

fn versions(paths: &[PathBuf; 2]) -> [Version; 2] {
    paths.each_ref().map(|path| {
        fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
    })
}

fn load([certificate, key]: &[PathBuf; 2], provider: &CryptoProvider) -> Result<Arc<CertifiedKey>> {
    let (chain, bytes) =
        (read_certificates(certificate)?, fs::read(key).map_err(|error| unusable(key, error))?);
    let secret = PrivateKeyDer::from_pem_slice(&bytes)
        .map_err(|_| unusable(key, "it holds no unencrypted key in PEM form"))?;
    CertifiedKey::from_der(chain, secret, provider).map(Arc::new).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => unusable(
            key,
            format_args!("it is not the key of the first certificate in {}", certificate.display()),
        ),
        error => unusable(certificate, error),
    })
}

impl ResolvesServerCert for ReloadingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl ReloadingCertificate {
    fn current(&self) -> Arc<CertifiedKey> {
        let (now, mut loaded) =
            (versions(&self.paths), self.loaded.lock().unwrap_or_else(PoisonError::into_inner));
        if std::mem::replace(&mut loaded.0, now) != now {
            match load(&self.paths, &self.provider) {
                Ok(certified) => {
                    tracing::info!("the certificate was read anew");
                    loaded.1 = certified;
                }
                Err(error) => tracing::warn!("{error}; the earlier certificate stays in use"),
            }
        }
        loaded.1.clone()
    }
}

pub struct Tls {
    acceptor: tokio_rustls::TlsAcceptor,
    certificate: Arc<ReloadingCertificate>,
}

impl Tls {
    /// The file name of a generated key.
    pub const KEY_FILE: &str = "tls-key.pem";

    /// Generates a private key, as PEM.
    pub fn new_key() -> Result<String> {
        let key = rcgen::KeyPair::generate().map_err(|error| format!("no TLS key can be made: {error}"))?;
        Ok(key.serialize_pem())
    }

    /// Generates a self-signed certificate for these names, unless the folder has one. Returns the paths of
    /// the certificate and the key, and the key's pin.
    pub fn generate(folder: &Path, names: Vec<String>) -> Result<([PathBuf; 2], String)> {
        Self::generate_with_key_choice(folder, names, Ok)
    }

    /// Like [`Self::generate`], but `agree` receives the key as PEM and returns the key to use, which may be another.
    pub fn generate_with_key_choice(
        folder: &Path,
        names: Vec<String>,
        agree: impl FnOnce(String) -> Result<String>,
    ) -> Result<([PathBuf; 2], String)> {
        let paths = [CERTIFICATE, Self::KEY_FILE].map(|name| folder.join(name));
        let kept = match fs::read_to_string(&paths[1]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => Some(read.map_err(|error| unusable(&paths[1], error))?),
        };
        let unusable = |error| unusable(&paths[1], error);
        let text = agree(kept.clone().map_or_else(Self::new_key, Ok)?)?;
        let key = rcgen::KeyPair::from_pem(&text).map_err(unusable)?;
        if kept.as_ref() != Some(&text) || !paths[0].exists() {
            let mut parameters = rcgen::CertificateParams::new(
                names.into_iter().filter(|name| name.is_ascii()).collect::<Vec<_>>(),
            )
            .map_err(unusable)?;
            parameters.distinguished_name.push(rcgen::DnType::CommonName, "Jobspace server");
            store(&paths[0], &parameters.self_signed(&key).map_err(unusable)?.pem())?;
            store(&paths[1], &text)?;
        }
        Ok((paths, space_model::wire::pin(&Sha256::digest(key.public_key_der()))))
    }

    /// `clients` is a file with the certificate authorities that client certificates are verified against.
    pub fn new(paths: [PathBuf; 2], clients: Option<&Path>) -> Result<Self> {
        #[allow(deprecated, reason = "the other provider is a large C library, and reqwest uses this one")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let loaded = Mutex::new((versions(&paths), load(&paths, &provider)?));
        let verifier = match clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ca) => {
                let mut roots = rustls::RootCertStore::empty();
                roots.add_parsable_certificates(read_certificates(ca)?);
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                verifier.allow_unauthenticated().build().map_err(|error| unusable(ca, error))?
            }
        };
        let builder = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let certificate = Arc::new(ReloadingCertificate { paths, provider, loaded });
        let mut config = builder.with_client_cert_verifier(verifier).with_cert_resolver(certificate.clone());
        config.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
        Ok(Self { acceptor: Arc::new(config).into(), certificate })
    }

    /// Returns a function that gives the pin of the key in use at the time of the call.
    pub fn pin(&self) -> impl Fn() -> Option<String> + Send + use<> {
        let certificate = self.certificate.clone();
        move || Some(space_model::wire::pin(&Sha256::digest(certificate.current().key.public_key()?)))
    }

    pub(crate) async fn accept(&self, mut stream: TcpStream) -> io::Result<Accepted> {
        let mut first = [HANDSHAKE];
        stream.peek(&mut first).await?;
        if first != [HANDSHAKE] {
            let body = serde_json::to_string(&space_model::wire::Problem {
                kind: space_model::wire::Problem::type_named("invalid"),
                title: "Bad Request".into(),
                status: 400,
                detail: "this server speaks only TLS; write its URL with https://, or use an access file that it made".into(),
                retry_after_seconds: None,
            })?;
            let head =
                "HTTP/1.1 400 Bad Request\r\ncontent-type: application/problem+json\r\nconnection: close";
            stream
                .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
                .await?;
            stream.shutdown().await?;
            // Closing with the request unread would reset the connection before the reply is read.
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
            return Err(io::Error::other("the caller spoke plain HTTP"));
        }
        let stream = self.acceptor.accept(stream).await?;
        let (_, session) = stream.get_ref();
        let certificate = session.peer_certificates().and_then(<[_]>::first).map(|first| first[..].into());
        Ok(Accepted { is_http2: session.alpn_protocol() == Some(b"h2"), io: Box::new(stream), certificate })
    }
}
