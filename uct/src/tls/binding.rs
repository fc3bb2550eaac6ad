//! The channel binding of RFC 9266: 32 bytes that only the two ends of one TLS session share.
//!
//! The unbuffered connections of `rustls`, which alone can hand their keys over, have no
//! `export_keying_material`. They do show the exporter's secret to a [`KeyLog`]. So a [`Tap`] takes
//! the two steps of RFC 8446, section 7.5, from there, and a test compares it with `rustls`'s own.

use std::{fmt, sync::OnceLock};

use ring::{digest, hkdf};
use rustls::KeyLog;

pub(super) type Binding = [u8; 32];

pub(super) const LABEL: &[u8] = b"EXPORTER-Channel-Binding";
const EXPORTER_SECRET: &str = "EXPORTER_SECRET";

/// Learns the binding of one session. It keeps no secret of `rustls`, and logs nothing.
#[derive(Default)]
pub(super) struct Tap(OnceLock<Binding>);

impl Tap {
    pub fn binding(&self) -> Option<Binding> {
        self.0.get().copied()
    }
}

impl fmt::Debug for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tap")
    }
}

impl KeyLog for Tap {
    fn will_log(&self, label: &str) -> bool {
        label == EXPORTER_SECRET
    }

    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        if self.will_log(label) {
            self.0.get_or_init(|| expand_label(&expand_label(secret, LABEL), b"exporter"));
        }
    }
}

/// HKDF-Expand-Label with the hash of an empty context.
fn expand_label(secret: &[u8], label: &[u8]) -> [u8; 32] {
    let (context, mut output) = (digest::digest(&digest::SHA256, &[]), [0; 32]);
    let info = [&[0, 32, 6 + label.len() as u8][..], b"tls13 ", label, &[32], context.as_ref()];
    let key = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, secret);
    key.expand(&info, hkdf::HKDF_SHA256).and_then(|it| it.fill(&mut output)).expect("one block");
    output
}
