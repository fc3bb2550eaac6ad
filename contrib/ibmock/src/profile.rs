//! What each kind of device can do.

use crate::abi::codes::efa_cap;

/// Devices in every profile.
pub const DEVICES: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Efa,
    Ethernet,
    InfiniBand,
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub link: Link,
    pub vendor: u32,
    pub part: u32,
    /// An `ibv_mtu`.
    pub mtu: u32,
    pub max_message: u32,
    pub max_rdma: u32,
    pub max_inline: u32,
    pub max_qp: u32,
    pub max_ah: u32,
    pub max_cqe: u32,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_rd_atomic: u8,
    /// An `ibv_atomic_cap`.
    pub atomic_cap: u32,
    pub efa_caps: u32,
    pub ud: bool,
    pub srq: bool,
    pub cq_events: bool,
    /// Completions outlive their QP, as on Soft-RoCE. Hardware providers discard them.
    pub keeps_completions: bool,
    /// The kernel is too old to make `ibv_fork_init` unneeded.
    pub needs_fork_init: bool,
}

const EFA: Profile = Profile {
    name: "efa",
    link: Link::Efa,
    vendor: 0x1d0f,
    part: 0xefa2,
    mtu: 5,
    max_message: 8928,
    max_rdma: 1 << 30,
    max_inline: 32,
    max_qp: 256,
    max_ah: 1024,
    max_cqe: 1 << 20,
    max_send_wr: 4096,
    max_recv_wr: 32768,
    max_send_sge: 2,
    max_recv_sge: 3,
    max_rd_atomic: 0,
    atomic_cap: 0,
    efa_caps: efa_cap::RDMA_READ | efa_cap::RDMA_WRITE | efa_cap::RNR_RETRY,
    ud: true,
    srq: false,
    cq_events: true,
    keeps_completions: false,
    needs_fork_init: false,
};

const ROCE: Profile = Profile {
    name: "roce",
    link: Link::Ethernet,
    vendor: 0xff_ffff,
    part: 0,
    mtu: 3,
    max_message: 1 << 30,
    max_rdma: 1 << 30,
    max_inline: 512,
    max_qp: 1 << 16,
    max_ah: 32767,
    max_cqe: 32767,
    max_send_wr: 16384,
    max_recv_wr: 16384,
    max_send_sge: 32,
    max_recv_sge: 32,
    max_rd_atomic: 128,
    atomic_cap: 1,
    efa_caps: 0,
    ud: true,
    srq: true,
    cq_events: true,
    keeps_completions: true,
    needs_fork_init: false,
};

pub const PROFILES: [Profile; 5] = [
    EFA,
    Profile {
        name: "efa-gen1",
        part: 0xefa0,
        max_rdma: 0,
        efa_caps: 0,
        cq_events: false,
        needs_fork_init: true,
        ..EFA
    },
    ROCE,
    Profile {
        name: "ib",
        link: Link::InfiniBand,
        mtu: 5,
        max_inline: 220,
        max_ah: 1 << 20,
        max_cqe: (1 << 22) - 1,
        max_send_wr: 32768,
        max_recv_wr: 32768,
        max_send_sge: 30,
        max_recv_sge: 30,
        max_rd_atomic: 16,
        atomic_cap: 2,
        keeps_completions: false,
        ..ROCE
    },
    Profile {
        name: "rc-only",
        max_inline: 96,
        max_send_sge: 4,
        max_recv_sge: 4,
        max_rd_atomic: 4,
        ud: false,
        srq: false,
        keeps_completions: false,
        needs_fork_init: true,
        ..ROCE
    },
];

impl Profile {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        PROFILES.iter().find(|profile| profile.name == name).ok_or_else(|| {
            let names = PROFILES.map(|profile| profile.name).join(", ");
            format!("IBMOCK_PROFILE: no profile is called \"{name}\"; choose from {names}")
        })
    }

    pub fn is_efa(&self) -> bool {
        self.link == Link::Efa
    }

    pub fn has(&self, efa_cap: u32) -> bool {
        self.efa_caps & efa_cap != 0
    }

    pub fn device_name(&self, device: u8) -> String {
        format!("{}{device}", if self.is_efa() { "rdmap" } else { "mock" })
    }
}

/// The size that an `ibv_mtu` stands for.
pub fn mtu_bytes(mtu: u32) -> u32 {
    128 << mtu
}
