//! Exports and imports, between real processes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ucs::{Result, Status};
use uct::gpu::{Gpus, Import, MAX_EXPORT, Owner};

use super::{MIB, address, allocation, assert_says, filled, gpu_threads, read, until};
use crate::harness::{
    Link, Process, assert_same,
    cuda::{self, Context, Memory, Pool},
    cumock::{count, counted, set_faults},
    descriptors, pattern,
};

cases![
    each_origin_is_mapped_once_and_anew_after_a_free,
    fabric_handles_need_no_descriptor,
    what_cannot_be_shared_says_why_and_is_remembered,
    an_export_of_our_own_is_used_in_place,
    a_damaged_export_is_refused_or_maps_its_own_bytes,
    a_gpu_without_peer_access_is_named,
    many_exports_take_no_descriptors_and_one_pool,
    a_stopped_exporter_costs_one_wait,
    idle_imports_are_closed_and_the_threads_end,
    a_stale_import_lasts_while_it_is_held,
    only_allocations_that_come_again_stay_mapped_in_bulk,
];

const ORDINARY: u8 = 0;
const POOLED: u8 = 1;
const VIRTUAL: u8 = 2;
/// Ordinary, and so long that only one stays mapped beside the newest.
const LONG: u8 = 3;
/// Where an export has its host and its length.
const HOST_AT: usize = 0;
const LEN_AT: usize = 40;

/// Makes the allocations that it is asked for, each in a slot, and sends their exports.
fn exporter(link: &mut Link) {
    let (gpus, context, mut pool) = (Gpus::shared(), Context::primary(0), None);
    let mut slots: Vec<Option<Memory>> = (0..256).map(|_| None).collect();
    loop {
        let [origin, slot, seed] = link.recv()[..] else {
            link.send(&descriptors().len().to_le_bytes());
            continue;
        };
        slots[usize::from(slot)] = None;
        let memory = match origin {
            ORDINARY => Memory::device(context, 2 * MIB),
            LONG => Memory::device(context, 34 * MIB),
            POOLED => {
                let pool = pool.get_or_insert_with(|| Pool::shareable(context));
                Memory::pooled(context, Some(pool), 4096)
            }
            _ => Memory::mapped(context, 1, true),
        };
        let memory = filled(memory, seed.into());
        link.send(gpus.export(&allocation(&memory)).unwrap().bytes());
        link.send(&address(&memory).to_le_bytes());
        slots[usize::from(slot)] = Some(memory);
    }
}

/// What the exporter has made.
struct Made {
    export: Vec<u8>,
    address: u64,
    seed: u8,
}

struct Importer {
    peer: Process,
    gpus: Arc<Gpus>,
    owner: Owner,
    _own: Memory,
}

impl Importer {
    fn new(device: u32) -> Self {
        let context = Context::primary(device);
        // These skip the case where the exporter could not do its part.
        drop((Pool::shareable(context), Memory::mapped(context, 1, true)));
        let own = Memory::device(context, 1);
        let (peer, owner) = (Process::spawn(exporter), allocation(&own).owner);
        Self { peer, gpus: Gpus::shared(), owner, _own: own }
    }

    fn number(&mut self) -> u64 {
        u64::from_le_bytes(self.peer.link.recv().try_into().unwrap())
    }

    fn make(&mut self, origin: u8, slot: u8, seed: u8) -> Made {
        self.peer.link.send(&[origin, slot, seed]);
        Made { export: self.peer.link.recv(), address: self.number(), seed }
    }

    fn import(&self, export: &[u8]) -> Result<Arc<Import>> {
        self.gpus.import(self.owner, export)
    }

    #[track_caller]
    fn check(&self, import: &Import, made: &Made) {
        let from = import.locate(made.address + 96, 4000).unwrap();
        let bytes = read(&self.gpus, self.owner, from, 4000);
        assert_same(&bytes, &pattern(made.seed.into(), 4096)[96..], "the peer's memory");
    }

    #[track_caller]
    fn expect(&self, made: &Made) {
        self.check(&self.import(&made.export).unwrap(), made);
    }
}

fn each_origin_is_mapped_once_and_anew_after_a_free() {
    let mut ours = Importer::new(0);
    for origin in [ORDINARY, POOLED, VIRTUAL] {
        for seed in 1..4 {
            let made = ours.make(origin, origin, seed);
            assert!(made.export.len() <= MAX_EXPORT);
            let [first, second] = [(); 2].map(|()| ours.import(&made.export).unwrap());
            assert!(Arc::ptr_eq(&first, &second));
            ours.check(&first, &made);
            for (address, len) in [(made.address - 1, 1), (made.address + 1, usize::MAX)] {
                assert_eq!(first.locate(address, len), None);
            }
        }
    }
}

fn fabric_handles_need_no_descriptor() {
    fn exporter(link: &mut Link) {
        set_faults("fabric=yes");
        let (gpus, memory) = (Gpus::shared(), filled(Memory::on_fabric(Context::primary(0)), 1));
        let export = gpus.export(&allocation(&memory)).unwrap();
        assert_eq!(gpu_threads().iter().find(|name| name.contains("ipc")), None);
        link.send(export.bytes());
        link.send(&address(&memory).to_le_bytes());
        link.recv();
    }
    set_faults("fabric=yes");
    let mut ours = Importer { peer: Process::spawn(exporter), ..Importer::new(0) };
    let made = Made { export: ours.peer.link.recv(), address: ours.number(), seed: 1 };
    ours.expect(&made);
}

fn what_cannot_be_shared_says_why_and_is_remembered() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let all = [
        (Memory::managed(context, 64), "managed"),
        (Memory::pooled(context, None, 64), "cudaMemHandleTypePosixFileDescriptor"),
        (Memory::mapped(context, 1, false), "requestedHandleTypes"),
    ];
    for (memory, word) in &all {
        assert_says(&gpus.export(&allocation(memory)).err().unwrap(), &[word]);
    }
    let freed = allocation(&Memory::device(context, 64));
    assert_says(&gpus.export(&freed).err().unwrap(), &["freed"]);
    let again = allocation(&all[1].0);
    assert_eq!(counted(["cuCtxGetCurrent"], || assert!(gpus.export(&again).is_err())), [0]);
}

fn an_export_of_our_own_is_used_in_place() {
    let (gpus, memory) = (Gpus::shared(), Memory::device(Context::primary(0), 64));
    let found = allocation(&memory);
    let export = gpus.export(&found).unwrap();
    let import = gpus.import(found.owner, export.bytes()).unwrap();
    assert_eq!(import.locate(found.start as u64 + 8, 56), Some(found.start + 8));
    let mut longer = export.bytes().to_vec();
    longer[LEN_AT + 2] += 1;
    let refusal = |export: &[u8]| gpus.import(found.owner, export).err().unwrap().to_string();
    assert!(refusal(&longer).contains("no such export"));
    drop(memory);
    assert!(refusal(export.bytes()).contains("freed"));
}

fn a_damaged_export_is_refused_or_maps_its_own_bytes() {
    let mut ours = Importer::new(0);
    for origin in [ORDINARY, POOLED, VIRTUAL] {
        let made = ours.make(origin, origin, 1);
        let changed = |at: usize| {
            let mut export = made.export.clone();
            export[at] ^= 0x40;
            export
        };
        let refusal = |export: &[u8]| ours.import(export).err().expect("it is mapped").status();
        assert_eq!(refusal(&made.export[1..]), Status::InvalidParam);
        let calls = counted(["cuCtxGetCurrent"], || {
            assert_eq!(refusal(&changed(HOST_AT)), Status::Unreachable);
        });
        assert_eq!(calls, [0]);
        refusal(&changed(LEN_AT + 3));
        ours.expect(&made);
    }
}

fn a_gpu_without_peer_access_is_named() {
    cuda::needs_two_devices();
    set_faults("peer=none");
    let mut ours = Importer::new(1);
    let made = ours.make(ORDINARY, 0, 1);
    assert_says(&ours.import(&made.export).err().unwrap(), &["GPU 1 has no peer access to GPU 0"]);
    assert!(!cuda::is_started(0));
    set_faults("");
    for origin in [ORDINARY, POOLED, VIRTUAL] {
        let made = ours.make(origin, 1, 2);
        ours.expect(&made);
    }
}

fn many_exports_take_no_descriptors_and_one_pool() {
    let mut ours = Importer::new(0);
    let mut open_after = |slots: std::ops::Range<u8>| {
        for slot in slots {
            let made = ours.make(if slot % 8 == 0 { VIRTUAL } else { POOLED }, slot, slot);
            ours.expect(&made);
        }
        ours.peer.link.send(&[]);
        [ours.number(), descriptors().len() as u64]
    };
    let (few, many) = (open_after(0..2), open_after(2..100));
    // The exporter may be closing the last one that it has handed out.
    assert!(many[0] <= few[0] + 1 && many[1] <= few[1], "{few:?} and then {many:?}");
    assert_eq!(count("cuMemPoolImportFromShareableHandle"), 1);
}

fn a_stopped_exporter_costs_one_wait() {
    let mut ours = Importer::new(0);
    let made = [0, 1, 2].map(|slot| ours.make(VIRTUAL, slot, slot));
    ours.peer.pause();
    let refusal = |made: &Made| ours.import(&made.export).err().unwrap().status();
    assert_eq!(refusal(&made[0]), Status::TimedOut);
    ours.peer.resume();
    assert_eq!(refusal(&made[1]), Status::TimedOut);
    let since = Instant::now();
    until("the failure to be forgotten", || ours.import(&made[2].export).is_ok());
    assert!(since.elapsed() > Duration::from_secs(1));
    ours.expect(&made[2]);
}

fn idle_imports_are_closed_and_the_threads_end() {
    let mut ours = Importer::new(0);
    let made = [ORDINARY, POOLED, VIRTUAL].map(|origin| ours.make(origin, origin, origin));
    let imports = made.each_ref().map(|it| ours.import(&it.export).unwrap());
    let weak = imports.each_ref().map(Arc::downgrade);
    let [held, ..] = { imports };
    let own = Memory::mapped(Context::primary(0), 1, true);
    ours.gpus.export(&allocation(&own)).unwrap();
    until("both threads to start", || gpu_threads().len() == 2);
    drop(own);
    until("idle imports to go", || weak[1..].iter().all(|it| it.strong_count() == 0));
    until("the broker to end", || gpu_threads().len() == 1);
    ours.check(&held, &made[0]);
    drop((held, ours));
    assert_eq!((gpu_threads(), weak[0].strong_count()), (vec![], 0));
    assert_eq!(["ipc_mappings", "streams", "pinned_bytes"].map(count), [0; 3]);
}

fn a_stale_import_lasts_while_it_is_held() {
    let mut ours = Importer::new(0);
    let old = ours.make(VIRTUAL, 0, 1);
    let held = ours.import(&old.export).unwrap();
    let new = ours.make(VIRTUAL, 0, 2);
    ours.expect(&new);
    ours.check(&held, &old);
    let unmapped = count("cuMemUnmap");
    assert_eq!(new.address, old.address);
    drop(held);
    until("the sweeper to close it", || count("cuMemUnmap") > unmapped);
    ours.expect(&new);
}

fn only_allocations_that_come_again_stay_mapped_in_bulk() {
    let mut ours = Importer::new(0);
    let made = [0, 1, 2, 3].map(|slot| ours.make(LONG, slot, slot));
    let round = || counted(["cuIpcOpenMemHandle"], || made.iter().for_each(|it| ours.expect(it)));
    assert_eq!(round(), [4]);
    let since = Instant::now();
    until("all but two to be closed", || count("ipc_mappings") <= 2);
    assert!(since.elapsed() < Duration::from_secs(3), "they have been closed as idle");
    round();
    round();
    assert_eq!(round(), [0]);
}
