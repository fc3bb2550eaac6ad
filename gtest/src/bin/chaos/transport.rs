//! The settings of nodes, and the times that the manual promises with them.

use std::{env, time::Duration};

use super::fate::Blow;

/// Short timeouts keep the rows short, and make it easier to mistake a busy peer for a dead one.
pub const SETTINGS: [(&str, &str); 3] = [
    ("UCX_KEEPALIVE_INTERVAL", "1s"),
    ("UCX_RC_TIMEOUT", "250ms"),
    // A restarted peer gets the port of a dead one.
    ("UCX_TCP_PORT_RANGE", "20000-20199"),
];

/// `UCX_UD_TIMEOUT` in seconds. On a machine that may be starved, a live peer is silent for longer.
pub fn ud_timeout() -> f64 {
    if env::var_os("SOAK_SLACK").is_some() { 6.0 } else { 3.0 }
}

#[derive(Debug)]
pub struct Transport {
    pub name: &'static str,
    /// The transport of the main lane.
    pub lane: &'static str,
    pub tls: &'static str,
    pub settings: &'static [(&'static str, &'static str)],
}

const fn plain(name: &'static str) -> Transport {
    Transport { name, lane: name, tls: name, settings: &[] }
}

const ALL: &[Transport] = &[
    plain("posix"),
    Transport {
        name: "cma",
        tls: "posix,cma",
        settings: &[("UCX_RNDV_SCHEME", "get_zcopy")],
        ..plain("posix")
    },
    Transport { name: "posix_dir", settings: &[("UCX_POSIX_DIR", ".")], ..plain("posix") },
    Transport { name: "posix_ipc", tls: "posix,cuda", ..plain("posix") },
    plain("tcp"),
    Transport { tls: "rc_verbs,tcp:aux", ..plain("rc_verbs") },
    plain("ud_verbs"),
    plain("srd"),
];

impl Transport {
    pub fn named(name: &str) -> &'static Self {
        let found = ALL.iter().find(|it| it.name == name);
        found.unwrap_or_else(|| panic!("there is no transport {name}"))
    }

    /// How its link is cut, if it has one.
    pub fn cut(&self) -> Option<Blow> {
        match self.lane {
            "posix" => None,
            "tcp" => Some(Blow::LinkDown),
            _ => Some(Blow::BlackHole),
        }
    }

    /// The time within which every request must have ended, with [`SETTINGS`]. It is the timeout
    /// that applies, if any, and one second.
    pub fn limit(&self, blow: Blow, has_met: bool) -> Duration {
        // The timeout, and one interval between probes.
        let silence = ud_timeout() + (ud_timeout() / 4.0).min(1.0);
        let timeout = match (self.lane, blow) {
            ("ud_verbs" | "srd", _) if has_met => silence,
            ("ud_verbs" | "srd", _) => silence + ud_timeout(),
            ("rc_verbs", Blow::BlackHole) if has_met => 7.0 * 0.27,
            // Both sides live, and each in turn may probe the four pairs of devices.
            ("rc_verbs", Blow::BlackHole) => 9.0 * 7.0 * 0.27,
            // The timeout, and two keepalive intervals.
            (_, Blow::LinkDown) if has_met => 2.0 + 2.0,
            // A listener's client starts afresh for up to 24 s, and then waits as any call does.
            (_, Blow::LinkDown) => 24.0 + 20.0,
            _ => 0.0,
        };
        Duration::from_secs_f64(timeout + 1.0)
    }
}
