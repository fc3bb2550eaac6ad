//! Settings, from a program and from a file.

use std::{io::Write, os::fd::AsRawFd, path::Path, sync::Once};

use nix::sys::memfd::{MFdFlags, memfd_create};
use rucx_sim::Random;
use ucs::Settings;

use crate::assert_one_line;

/// What values and files are made of, with `|` between.
const PIECES: &str = "0|1|9|255|65536|4294967296|18446744073709551615|0x|e9|e-9|.|-|,|^|:|=| |\t|\"|'|#|;|\
    inf|auto|all|y|off|K|MiB|T|ns|µs|ms|s|m|h|intra:|inter:|ring|nic|socket|rc|sm|:aux|*|\\|%p|\
    [0-1]|get_zcopy|debug|export |[|]|CPU vendor|Product name|\r|\n|\u{feff}|İ|ß";

fn text(random: &mut Random) -> String {
    let pieces: Vec<_> = PIECES.split('|').collect();
    let count = random.pick(&[1, 1, 2, 2, 3, 4, 6, 12]);
    let piece = |_| match random.below(8) {
        0 => String::from_utf8_lossy(&random.bytes(12)).into_owned(),
        1 => random.pick(Settings::TABLE).default.into(),
        _ => random.pick(&pieces).into(),
    };
    (0..count).map(piece).collect()
}

fn name(random: &mut Random) -> String {
    let prefix = random.pick(&["UCX_", "UCX_", "", "ucx_", "UCX_RC_VERBS_", "UCX_TCP_"]);
    let mut name = [prefix, random.pick(Settings::TABLE).name].concat().into_bytes();
    if random.below(8) == 7 {
        random.damage(&mut name);
    }
    String::from_utf8_lossy(&name).into()
}

/// Whatever was accepted must read back the same, and be fit to choose transports with.
fn check(settings: &Settings) {
    let mut again = Settings::default();
    for setting in Settings::TABLE {
        let value = setting.value(settings);
        again.set(setting.name, &value).unwrap();
        assert_eq!(setting.value(&again), value, "{}", setting.name);
    }
    settings.warnings().iter().chain(settings.unheeded()).for_each(assert_one_line);
    drop(settings.of_transport("rc_verbs"));
    static HUSH: Once = Once::new();
    HUSH.call_once(|| drop(crate::quiet()));
    if let Ok(found) = uct::survey(&rucx_sim::transports(), settings) {
        uct::misgivings(&found, settings);
    }
}

pub fn value(mut random: Random) {
    let mut settings = Settings::default();
    for _ in 0..=random.below(4) {
        let (name, value) = (name(&mut random), text(&mut random));
        let ways = [Settings::set, Settings::offer];
        let set = random.pick(&ways);
        set(&mut settings, &name, &value).err().into_iter().for_each(assert_one_line);
    }
    check(&settings);
}

pub fn file(mut random: Random) {
    let mut lines = String::new();
    for _ in 0..=random.below(4) {
        let start = if random.below(4) < 3 { name(&mut random) + "=" } else { String::new() };
        lines += &format!("{start}{}\n", text(&mut random));
    }
    let marked = format!("\u{feff}{lines}");
    let mut bytes = match random.below(6) {
        0 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => lines.into_bytes(),
    };
    if random.one_in(4) {
        random.damage(&mut bytes);
    }
    let mut file = std::fs::File::from(memfd_create(c"ucx.conf", MFdFlags::empty()).unwrap());
    file.write_all(&bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    match Settings::read_with(None, Some(Path::new(&path))) {
        Ok(settings) => check(&settings),
        Err(error) => assert_one_line(error),
    }
}
