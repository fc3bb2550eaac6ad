//! What rucx takes from the process that it lives in, and gives back.

use std::{fs, os::unix::fs::MetadataExt};

use nix::sys::resource::{Resource, setrlimit};
use ucp::{Region, Rights};

use super::site::{context, pair};
use crate::harness::{config, descriptors, scaled, skip};

cases![thousands_of_regions_fit_in_the_usual_descriptors, a_freed_region_gives_its_memory_back];

fn allow_the_usual_descriptors() {
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap_or_else(|errno| skip(errno));
}

fn thousands_of_regions_fit_in_the_usual_descriptors() {
    allow_the_usual_descriptors();
    let (mut site, ab, ba) = pair(&[]);
    let expose = |number: usize| ba.handle().expose(8 + number % 3 * 4096).unwrap();
    let regions: Vec<_> = (0..scaled(3000)).map(expose).collect();
    for (number, region) in regions.iter().enumerate() {
        site.ok(ab.import(region.key()).unwrap().put(0, number.to_le_bytes().to_vec()));
    }
    site.ok(ab.flush());
    for (number, region) in regions.iter().enumerate() {
        let mut word = [0; 8];
        region.read(0, &mut word).unwrap();
        assert_eq!(word, number.to_le_bytes());
    }
}

/// The bytes that each segment of shared memory takes.
fn segments() -> Vec<u64> {
    let segments = descriptors().into_iter().filter(|(_, what)| what.contains("memfd:"));
    segments
        .map(|(fd, _)| fs::metadata(format!("/proc/self/fd/{fd}")).unwrap().blocks() * 512)
        .collect()
}

fn a_freed_region_gives_its_memory_back() {
    const LEN: usize = 16 << 20;
    if config().transport != "posix" {
        skip("it shares no memory");
    }
    let context = context(&[]);
    let allocate = |len, rights| Region::allocate(&context, len, rights).unwrap();
    let (kept, freed) = (allocate(8, Rights::all()), allocate(LEN, Rights::all()));
    freed.write(0, &vec![1; LEN]).unwrap();
    assert!(matches!(segments()[..], [bytes] if bytes >= LEN as u64), "{:?}", segments());
    drop(freed);
    assert!(segments()[0] < LEN as u64 / 2);
    let with_other_rights = allocate(8, Rights::READ);
    assert_eq!(segments().len(), 2);
    drop((kept, with_other_rights));
    assert_eq!(segments(), []);
}
