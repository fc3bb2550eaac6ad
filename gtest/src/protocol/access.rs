//! What a peer cannot do by changing the keys and the names that pass between workers.

use nix::sched::{CloneFlags, unshare};
use ucp::{Atomic, Part, Region, Rights};

use super::{
    log::Log,
    site::{blank, needs_peers, pair, peers_map_regions},
};
use crate::harness::{assert_same, config, skip, source, target};

cases![a_changed_key_reaches_no_further, a_peers_name_cannot_forge_a_log_line];

/// Places in a packed key.
const SECRET: usize = 21;
const LENGTH: usize = 37;
const RIGHTS: usize = 45;
const EXPORTS: usize = 48;
const TRANSPORTS: usize = 49;

/// The holder's own checks go by what the key says, so here only the owner's can refuse.
fn a_changed_key_reaches_no_further() {
    // Without the transports' parts of the key, the owner's process serves each access.
    for whole in [false, true] {
        if whole && config().transport == "cma" {
            continue;
        }
        for (rights, place, change, offset) in [
            (Rights::all(), SECRET, 0x01, 0),
            (Rights::all(), LENGTH, 0x80, 64),
            (Rights::READ, RIGHTS, 0xff, 0),
        ] {
            if whole && place == SECRET {
                continue;
            }
            let (mut site, ab, ba) = pair(&[]);
            if whole && peers_map_regions() {
                continue;
            }
            let inside = Part::new(target(vec![2; 4096]), 0..64);
            let region = Region::map(ba.handle().context(), inside, rights).unwrap();
            let mut key = region.key().to_vec();
            key[place] = if place == RIGHTS { change } else { key[place] ^ change };
            if !whole {
                key.truncate(TRANSPORTS);
                key[EXPORTS] = 0;
                key[3..5].copy_from_slice(&(TRANSPORTS as u16).to_le_bytes());
            }
            let remote = ab.import(&key).unwrap();
            let put = site.wait(remote.put(offset, source(vec![1; 8]))).result;
            assert!(put.and(site.wait(ab.flush()).result).is_err(), "a put with byte {place}");
            assert!(site.wait(remote.fetch(offset, Atomic::Add(1_u64))).result.is_err());
            assert!(place == RIGHTS || site.wait(remote.get(offset, blank(8))).result.is_err());
            assert_same(&region.unmap().buf, &[2; 4096], "the region and the bytes after it");
        }
    }
}

fn a_peers_name_cannot_forge_a_log_line() {
    needs_peers();
    unshare(CloneFlags::CLONE_NEWUTS).unwrap_or_else(|errno| skip(format!("no own name: {errno}")));
    nix::unistd::sethostname("a\nforged\r\x1b[2J\u{2028}").unwrap();
    let log = Log::new();
    let (mut site, ab, ba) = pair(&log.at("debug"));
    site.passes(&ab, &ba);
    drop(site.take(ba.handle()));
    let (error, text) = (site.failure(&ab).to_string(), log.text());
    assert!(error.contains("forged") && !error.contains(char::is_control), "{error:?}");
    assert!(text.contains("connected to a?forged"), "{text}");
    for line in text.lines() {
        let is_plain = !line.contains(|it: char| it.is_control() || it == '\u{2028}');
        assert!(line.starts_with('[') && line.contains("] rucx ") && is_plain, "{line:?}");
    }
}
