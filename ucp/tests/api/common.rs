//! Contexts on loopback, under a time limit. The examples' tests use it too.

use std::{sync::mpsc, thread, time::Duration};

use ucp::{Config, Context, Settings};

/// Runs `test` with each choice of transports that needs no device.
pub fn on_each_transport(test: impl Fn(&Context)) {
    for transports in ["posix", "posix,cma", "tcp"] {
        on(transports, &test);
    }
}

pub fn on(transports: &str, test: impl FnOnce(&Context)) {
    with(transports, &[], test);
}

pub fn with(transports: &str, others: &[(&str, &str)], test: impl FnOnce(&Context)) {
    println!("UCX_TLS={transports}");
    let mut settings = Settings::default();
    settings.set("TLS", transports).unwrap();
    settings.set("NET_DEVICES", "lo").unwrap();
    others.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    let name = format!("{} on {transports}", thread::current().name().unwrap_or("a test"));
    let (running, ended) = mpsc::channel::<()>();
    let watchdog = thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(120)) == Err(mpsc::RecvTimeoutError::Timeout) {
            // `eprintln` would be captured, and lost with the process.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{name} hangs\n").as_bytes(),
            );
            std::process::abort();
        }
    });
    test(&Context::new(Config::new(settings)).unwrap());
    drop(running);
    watchdog.join().unwrap();
}
