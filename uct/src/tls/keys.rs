//! The key pair that a called side shows, and the settings of `rustls` on both sides.
//!
//! There is one suite, one group and one kind of signature, so nothing can be negotiated down.
//! Sessions are not resumed, and the process's default provider is neither read nor set.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ring::{digest, rand::SystemRandom, signature::Ed25519KeyPair};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring as provider, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
    version::TLS13,
};
use ucs::{Error, Result, Status};

use super::binding::Tap;

/// The first half of the SHA-256 of a public key. An impostor would need a second preimage.
pub(crate) type Fingerprint = [u8; 16];

fn fingerprint(public_key: &[u8]) -> Fingerprint {
    *digest::digest(&digest::SHA256, public_key).as_ref().first_chunk().expect("32 bytes")
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated)] // It has no post-quantum group. `docs/security.md` says why it is chosen.
    let all = provider::default_provider();
    Arc::new(CryptoProvider {
        cipher_suites: vec![provider::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![provider::kx_group::X25519],
        ..all
    })
}

/// An Ed25519 key pair that never leaves the process.
#[derive(Clone)]
pub(crate) struct KeyPair {
    key: Arc<CertifiedKey>,
    pub fingerprint: Fingerprint,
}

impl KeyPair {
    pub fn generate() -> Result<Self> {
        let make = || {
            let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).ok()?;
            let key = provider::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(pair.as_ref()));
            let key = key.ok()?;
            let public = key.public_key()?.to_vec();
            let fingerprint = fingerprint(&public);
            Some(Self { key: Arc::new(CertifiedKey::new(vec![public.into()], key)), fingerprint })
        };
        make().ok_or_else(|| {
            Error::new(Status::Io, "cannot make a key pair: the kernel gives no random bytes")
        })
    }
}

/// Shows the key pair to one caller, and notes whether that has named the worker.
pub(super) struct Presenter {
    key: Arc<CertifiedKey>,
    name: Option<String>,
    is_named: AtomicBool,
}

impl Presenter {
    pub fn new(keys: &KeyPair, worker: Option<u64>) -> Arc<Self> {
        let (key, name) = (Arc::clone(&keys.key), worker.map(server_name));
        Arc::new(Self { key, name, is_named: AtomicBool::new(false) })
    }

    /// Whether a hello has come, with the worker's name if there is one.
    pub fn is_named(&self) -> bool {
        self.is_named.load(Relaxed)
    }
}

impl fmt::Debug for Presenter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Presenter")
    }
}

impl ResolvesServerCert for Presenter {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // Another name is no error: the name is not authenticated yet, and may have been altered.
        self.is_named.store(hello.server_name() == self.name.as_deref(), Relaxed);
        Some(Arc::clone(&self.key))
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }
}

/// What a caller names a worker in its hello.
pub(super) fn server_name(worker: u64) -> String {
    format!("w{worker:016x}")
}

/// The error of a handshake in which another key was shown than the one expected.
pub(super) const WRONG_KEY: rustls::Error =
    rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure);

/// Accepts the key with a fingerprint, or with none any key whose owner has signed the handshake.
#[derive(Debug)]
struct Verifier {
    expected: Option<Fingerprint>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        public_key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let is_wrong = self.expected.is_some_and(|it| it != fingerprint(public_key));
        if is_wrong { Err(WRONG_KEY) } else { Ok(ServerCertVerified::assertion()) }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        public_key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &public_key[..].into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// The settings for one call.
pub(super) fn client_config(expected: Option<Fingerprint>, tap: &Arc<Tap>) -> ClientConfig {
    let provider = provider();
    let mut config = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&[&TLS13])
        .expect("the suite is of TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { expected, provider }))
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    config.enable_secret_extraction = true;
    config.key_log = tap.clone();
    config
}

/// The settings for one answer.
pub(super) fn server_config(presenter: &Arc<Presenter>, tap: &Arc<Tap>) -> ServerConfig {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .expect("the suite is of TLS 1.3")
        .with_no_client_auth()
        .with_cert_resolver(presenter.clone());
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.enable_secret_extraction = true;
    config.key_log = tap.clone();
    config
}
