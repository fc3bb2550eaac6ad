//! The transports' keys, and exports of GPU memory.
#![allow(unsafe_code)]

use rucx_sim::Random;
use uct::{Access, Atomic, AtomicOp, Width, Window, direct::RemoteRegion, internals::Parsers};

use crate::{assert_one_line, peer::domain};

const SIZE: usize = 4096;
/// Where a `posix` key names a process and a descriptor. They stay as they are, so that nothing
/// but the target's own allocation is ever opened.
const OWNER: std::ops::Range<usize> = 44..52;

pub fn of_transports(mut random: Random) {
    let (transport, mut bytes) =
        (random.pick(&["posix", "posix", "self", "cma", "tcp"]), [0; SIZE]);
    let md = domain(transport);
    let memory = match transport {
        "posix" => md.allocate(SIZE, None, Access::all()),
        // SAFETY: the registration is dropped first, and nothing else uses the bytes.
        _ => unsafe { md.register(bytes.as_mut_ptr(), SIZE, Access::all()) },
    }
    .unwrap();
    let mut key = memory.key().to_vec();
    md.unpack(&key).unwrap();
    random.damage(&mut key);
    if let Some(owner) = key.get_mut(OWNER).filter(|_| transport == "posix") {
        owner.copy_from_slice(&memory.key()[OWNER]);
        assert_eq!(owner[..4], std::process::id().to_ne_bytes(), "the key's layout has changed");
    }
    RemoteRegion::parse(&key).err().into_iter().for_each(assert_one_line);
    match md.unpack(&key).map(|key| key.window) {
        Ok(Some(window)) => touch(&mut random, &window, memory.address().addr() as u64),
        Ok(None) => {}
        Err(error) => assert_one_line(error),
    }
    export(&mut random);
}

/// An export of GPU memory that is accepted names some bytes, and their end does not wrap.
fn export(random: &mut Random) {
    let mut export = vec![0; 198];
    export[40] = 1;
    Parsers::export_range(&export).expect("the export's layout has changed");
    export[32..40].copy_from_slice(&random.word(&[1 << 63]).to_le_bytes());
    export[40..48].copy_from_slice(&random.word(&[1 << 63]).to_le_bytes());
    random.damage(&mut export);
    match Parsers::export_range(&export) {
        Ok((start, len)) => assert!(len > 0 && start.checked_add(len).is_some()),
        Err(error) => assert_one_line(error),
    }
}

/// Whatever a window admits must be there to be read and written.
fn touch(random: &mut Random, window: &Window, base: u64) {
    while random.has_tape() {
        let address = random.word(&[base, base + SIZE as u64]);
        let len = random.word(&[SIZE as u64]) as usize;
        assert!(window.source(address, len).is_none_or(|it| it.to_vec().len() <= SIZE));
        if let Some(mut room) = window.target(address, len) {
            assert_eq!(room.copy_from([7; SIZE][..].into()), len);
        }
        let width = random.pick(&[Width::U32, Width::U64]);
        window.atomic(address, Atomic::new(random.pick(&AtomicOp::ALL), width, 1));
    }
}
