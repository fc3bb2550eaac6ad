//! What is particular to GPU memory. Each configuration has one [way](Way) for long transfers
//! between device buffers, and the mock's counts of copied bytes show which was taken.

pub mod allocations;
pub mod contexts;
pub mod deaths;
pub mod faults;
pub mod kinds;
pub mod order;
mod partner;
pub mod pending;
pub mod resources;
pub mod settings;
pub mod ways;

use std::ops::Add;

use serde::{Deserialize, Serialize};
use ucp::{Endpoint, MemoryKind, Tag};

use super::site::{Site, payload};
use crate::harness::{Buffer, assert_same, config, cumock, skip};

/// Long enough for every way, and for several chunks. No piece of it is round.
const LONG: usize = (3 << 20) + 12_345;
const KINDS: [MemoryKind; 3] = [MemoryKind::Host, MemoryKind::Cuda, MemoryKind::CudaManaged];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Staged,
    Ipc,
    /// Straight from the adapter.
    Direct,
}

/// The way that the configuration asks for.
fn way() -> Way {
    if config().has_ipc() { Way::Ipc } else { lane_way() }
}

/// The way that is left without IPC.
fn lane_way() -> Way {
    let has_rdma =
        ["rc_verbs", "srd"].contains(&config().transport) && config().profile != Some("efa-gen1");
    if has_rdma && config().gpu_faults.is_empty() { Way::Direct } else { Way::Staged }
}

fn needs(wanted: Way) {
    if way() != wanted {
        skip(format_args!("its way is {:?}, not {wanted:?}", way()));
    }
}

/// The bytes that the driver has copied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Copied {
    to_host: u64,
    from_host: u64,
    on_devices: u64,
}

impl Copied {
    /// What this process copies while `work` runs. A real driver does not tell.
    fn during<R>(work: impl FnOnce() -> R) -> (R, Self) {
        let count = |name| if config().has_mock_gpu() { cumock::count(name) } else { 0 };
        let counts = || ["bytes_d2h", "bytes_h2d", "bytes_d2d"].map(count);
        let (before, value, after) = (counts(), work(), counts());
        let [to_host, from_host, on_devices] = [0, 1, 2].map(|it| after[it] - before[it]);
        (value, Self { to_host, from_host, on_devices })
    }

    /// Checks, on the mock, that this is what both ends copy to move `len` bytes in that way.
    #[track_caller]
    fn assert_is(self, way: Way, len: usize, what: &str) {
        let (len, none) = (len as u64, Self::default());
        let want = match way {
            Way::Staged => Self { to_host: len, from_host: len, ..none },
            Way::Ipc => Self { on_devices: len, ..none },
            Way::Direct => none,
        };
        assert!(!config().has_mock_gpu() || self == want, "{what} of {len}, {way:?}: {self:?}");
    }
}

impl Add for Copied {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            to_host: self.to_host + other.to_host,
            from_host: self.from_host + other.from_host,
            on_devices: self.on_devices + other.on_devices,
        }
    }
}

/// Adds to the configuration's faults. The case is skipped on a real driver.
fn inject(faults: &str) {
    cumock::set_faults(&config().all_gpu_faults(faults));
}

/// On the mock, makes each copy take long enough that whatever does not wait for it overtakes it.
fn slow_copies() {
    if config().has_mock_gpu() {
        inject("delay=20");
    }
}

/// Sends a [`payload`] from one buffer into another, and checks it.
#[track_caller]
fn carry(site: &mut Site, [ab, ba]: [&Endpoint; 2], from: Buffer, to: Buffer) -> Copied {
    let (to, copied) = Copied::during(|| {
        let received = ba.handle().tag_recv(Tag(1), to);
        site.ok(ab.tag_send(Tag(1), from));
        site.ok(received).1
    });
    assert_same(&to, &payload(to.len()), "the message");
    copied
}
