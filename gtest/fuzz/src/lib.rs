//! The six fuzz targets. `libfuzzer/` hands them to cargo-fuzz, and `main.rs` plays seeded inputs.
//!
//! An input is a tape of choices (see [`Random`]). A target starts from valid bytes that live code
//! has just made, damages them as the tape says, and gives them to the code that reads them in use.
//! So no corpus is needed to get past magic numbers and secrets.
//!
//! Nothing that is damaged is ever dialled or opened for real: workers have simulated transports,
//! and real sockets lead only to listeners of the same process.

mod addresses;
mod handshakes;
mod heap;
mod keys;
mod peer;
mod rings;
mod settings;
mod tcp;
mod tls;

use rucx_sim::{Random, script};

/// Worker addresses, with lane selection and wireup, and each transport's own address.
pub fn addresses(input: &[u8]) {
    one_of(input, &[addresses::of_worker, addresses::of_transports, addresses::of_verbs]);
}

/// Packed keys, with the accesses that use them, and each transport's own key.
pub fn keys(input: &[u8]) {
    one_of(input, &[script::key, keys::of_transports]);
}

/// Wireup messages, the greetings on sockets, TLS, and what a listener and its client exchange.
pub fn handshakes(input: &[u8]) {
    one_of(
        input,
        &[
            script::wireup,
            script::wireup,
            handshakes::greeting,
            handshakes::listener,
            tls::path,
            tls::inside,
        ],
    );
}

/// Protocol frames into live workers, TCP's framing, and datagram packets.
pub fn frames(input: &[u8]) {
    one_of(input, &[script::frames, script::frames, tcp::frames, script::datagrams]);
}

/// Everything that a local peer can do to shared memory.
pub fn rings(input: &[u8]) {
    one_of(input, &[rings::scribble]);
}

/// Names and values of settings, and `ucx.conf`.
pub fn settings(input: &[u8]) {
    one_of(input, &[settings::value, settings::file]);
}

fn one_of(input: &[u8], parts: &[fn(Random)]) {
    let mut random = Random::following(input);
    random.pick(parts)(random);
}

/// Settings that log nothing.
fn quiet() -> ucs::Settings {
    let mut settings = ucs::Settings::default();
    settings.set("LOG_LEVEL", "fatal").unwrap();
    ucs::log::configure(&settings);
    settings
}

/// Text that came of bad bytes must not be able to forge a log line.
fn assert_one_line(text: impl std::fmt::Display) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
}
