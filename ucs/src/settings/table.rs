//! Every setting, declared once: its name, field, default and kind.

use std::{ops::RangeInclusive, time::Duration};

use super::{
    AsyncProgress, AtomicMode, ByPlace, Bytes, IpFamilies, NameList, Origin, RndvScheme, Setting,
    kind::*,
};
use crate::log::Level;

macro_rules! settings {
    ($($(#[doc = $help:literal])+
       $name:literal $field:ident: $type:ty = $default:literal, $kind:expr;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)*
            pub(super) origin: Origin,
        }

        impl Settings {
            /// The name, default and help text of every setting.
            pub const TABLE: &[Setting] = &[$(Setting {
                name: $name,
                default: $default,
                help: concat!($($help),+).trim_ascii(),
                set: |settings, text| {
                    let text = if $kind.is_default(text) { $default } else { text };
                    $kind.read(text).map(|value| settings.$field = value)
                },
                amend: |text| $kind.amend(text),
                show: |settings| $kind.show(&settings.$field),
                syntax: || $kind.syntax(),
            }),*];
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: $kind.parse($default).expect("defaults are valid"),)*
                    origin: Origin::default(),
                }
            }
        }
    };
}

settings! {
    /// Transports to use, or after `^` to avoid. `name:aux` allows one for wireup only, and
    /// `\name` turns alias expansion off.
    "TLS" tls: NameList = "all", Names::Transports;
    /// Network devices to use, or after `^` to avoid, such as `eth0`, `mlx5_0:1` or `mlx5_[0-3]`.
    "NET_DEVICES" net_devices: NameList = "all", Names::Devices;
    /// Shared-memory devices to use, or after `^` to avoid. The only one is `memory`.
    "SHM_DEVICES" shm_devices: NameList = "all", Names::Devices;

    /// Messages of this size and more use rendezvous. `intra` is for peers on this host, and
    /// `inter` for all others.
    "RNDV_THRESH" rndv_thresh: ByPlace<Option<Bytes>> = "auto", PerPlace(Auto(Size));
    /// How a rendezvous moves data: `get_zcopy`, `put_zcopy` or `am` (pipelined copies).
    "RNDV_SCHEME" rndv_scheme: RndvScheme = "auto", SCHEME;
    /// Transfers of this size and more go straight from and to the user's buffer, where a lane can.
    "ZCOPY_THRESH" zcopy_thresh: Option<Bytes> = "auto", Auto(Size);
    /// The most devices over which one large transfer is striped.
    "MAX_RNDV_RAILS" max_rndv_rails: u8 = "2", RAILS;
    /// How many peers a worker will have. It overrides the program's `estimated_num_eps`.
    "NUM_EPS" num_eps: Option<usize> = "auto", Auto(Many);
    /// Memory that one worker keeps for messages that nobody has asked for yet. Past it, senders
    /// wait, unless the program itself waits for something behind those messages.
    "MAX_UNEXPECTED" max_unexpected: Bytes = "256M", Size;
    /// The most memory that the registration cache keeps pinned with each device. A longer buffer
    /// is registered in ranges, anew for each transfer.
    "RCACHE_MAX_SIZE" rcache_max_size: Bytes = "inf", Size;
    /// What runs 64-bit atomics on this process's memory. With `cpu` they are atomic against its
    /// processors. With `device`, and with `guess` if there is an adapter with atomics, one adapter
    /// runs them all, and they are atomic only against each other.
    "ATOMIC_MODE" atomic_mode: AtomicMode = "cpu", ATOMICS;
    /// What the async thread does while the application computes: `all`, or only `wireup`.
    "ASYNC_PROGRESS" async_progress: AsyncProgress = "all", PROGRESS;
    /// How long a flushing close, or destroying a worker, waits for a peer. A close waits without
    /// limit for a receiver that has no room for its messages yet.
    "CLOSE_TIMEOUT" close_timeout: Duration = "10s", ANY_TIME;
    /// Idle time after which a peer's host is asked for a sign of life.
    "KEEPALIVE_INTERVAL" keepalive_interval: Duration = "20s", Time(Duration::from_millis(1));
    /// Whether the process ends, with status 69, when a connected peer dies or is cut off. It is for
    /// MPI jobs, whose ranks would otherwise wait for ever.
    "EXIT_ON_PEER_LOSS" exit_on_peer_loss: bool = "n", SWITCH;

    /// A directory for the sockets that introduce local peers, for containers that share no
    /// network namespace. Empty means the abstract namespace.
    "POSIX_DIR" posix_dir: String = "", Text;

    /// The ports on which TCP listens, as `first-last`. 0 lets the kernel choose.
    "TCP_PORT_RANGE" tcp_port_range: RangeInclusive<u16> = "0", Ports;
    /// The versions of IP that TCP uses, the preferred one first.
    "TCP_AF_PRIO" tcp_af_prio: IpFamilies = "inet,inet6", FAMILIES;
    /// The kernel's send buffer for each TCP socket. By default the kernel tunes it.
    "TCP_SNDBUF" tcp_sndbuf: Option<Bytes> = "auto", Auto(Size);
    /// The kernel's receive buffer for each TCP socket. By default the kernel tunes it.
    "TCP_RCVBUF" tcp_rcvbuf: Option<Bytes> = "auto", Auto(Size);
    /// How long a peer's host may be silent before its TCP connections fail. `auto` is 15 minutes,
    /// or twice `UCX_KEEPALIVE_INTERVAL` if that has been lowered.
    "TCP_USER_TIMEOUT" tcp_user_timeout: Option<Duration> = "auto", Auto(ANY_TIME);
    /// Whether TCP is encrypted with TLS 1.3. `auto` encrypts between hosts, and `y` within one
    /// too. `n` must be set on both sides.
    "TCP_ENCRYPT" tcp_encrypt: Option<bool> = "auto", Auto(SWITCH);
    /// A file with a secret of at least 32 characters. A listener then admits only clients that
    /// have the same, and a client talks only to such a listener.
    "LISTENER_KEY_FILE" listener_key_file: String = "", Text;

    /// The index in the port's GID table. By default it is chosen by content.
    "IB_GID_INDEX" ib_gid_index: Option<u16> = "auto", Auto(UpTo(255));
    /// The InfiniBand service level.
    "IB_SL" ib_sl: Option<u8> = "auto", Auto(UpTo(15));
    /// The traffic class in the global route header.
    "IB_TRAFFIC_CLASS" ib_traffic_class: Option<u8> = "auto", Auto(UpTo(255));
    /// The partition key. By default the first one with full membership.
    "IB_PKEY" ib_pkey: Option<u16> = "auto", Auto(PartitionKey);
    /// The longest packet, where the fabric carries less than the port. Datagrams take at least 1024.
    "IB_PATH_MTU" ib_path_mtu: Option<u16> = "default", MTU;
    /// The RC queue pairs to one peer on each port. By default one for each member of a bond, and
    /// two from 400 Gb/s.
    "IB_NUM_PATHS" ib_num_paths: Option<u8> = "auto", Auto(PATHS);
    /// Whether packets have a global route header even within an InfiniBand subnet.
    "IB_IS_GLOBAL" ib_is_global: bool = "n", SWITCH;
    /// Whether PCIe may reorder transfers of memory that no peer can write. By default on ConnectX
    /// with AMD's Zen.
    "IB_PCI_RELAXED_ORDERING" ib_pci_relaxed_ordering: Option<bool> = "auto", SWITCH_OR_AUTO;
    /// Whether adapters may read and write GPU memory by themselves. Otherwise it is staged.
    "IB_GPU_DIRECT_RDMA" ib_gpu_direct_rdma: bool = "y", SWITCH_OR_TRY;

    /// How long RC waits for an acknowledgement before it resends.
    "RC_TIMEOUT" rc_timeout: Duration = "1s", ANY_TIME;
    /// How often RC resends before the peer counts as dead.
    "RC_RETRY_COUNT" rc_retry_count: u8 = "6", RETRIES;
    /// How long a sender waits when the receiver has no buffer posted.
    "RC_RNR_TIMEOUT" rc_rnr_timeout: Duration = "1ms", ANY_TIME;
    /// How often it tries again then. 7 means without limit.
    "RC_RNR_RETRY_COUNT" rc_rnr_retry_count: u8 = "7", ENDLESS_RETRIES;
    /// The peers that a worker connects to with RC. Where there is UD, further ones get that, and
    /// RC only while they are busy, up to as many again.
    "RC_MAX_NUM_EPS" rc_max_num_eps: usize = "256", Many;
    /// Whether RC endpoints share one receive queue, where the device has them.
    "RC_SRQ" rc_srq: bool = "y", SWITCH;

    /// Silence after which a peer on `ud_verbs` or `srd` counts as dead.
    "UD_TIMEOUT" ud_timeout: Duration = "300s", Time(Duration::from_millis(10));

    /// How much is logged: `fatal`, `error`, `warn`, `info` or `debug`.
    "LOG_LEVEL" log_level: Level = "warn", LEVEL;
    /// Where the log goes: `stderr`, `stdout` or a file. `%p` is the process id, `%h` the host, `%u`
    /// the user, `%i` the user's id, `%e` the program, `%c` its first CPU and `%t` the time. Empty
    /// means `stderr`, but `stdout` for the lines that a C program logs through `libucs`.
    "LOG_FILE" log_file: String = "", Text;
    /// Whether to print the lanes and the protocol for each size when a connection is made.
    "PROTO_INFO" proto_info: bool = "n", SWITCH_OR_PATTERN;
    /// Whether to warn of variables whose names look like settings and are none.
    "WARN_UNUSED_ENV_VARS" warn_unused_env_vars: bool = "y", SWITCH;
    /// Whether to warn of transports and devices that are listed and cannot be used.
    "WARN_INVALID_CONFIG" warn_invalid_config: bool = "y", SWITCH;
}

impl Settings {
    /// How long a peer's host may be silent on TCP: `UCX_TCP_USER_TIMEOUT`, with `auto` resolved.
    pub fn tcp_outage_limit(&self) -> Duration {
        /// About as long as the kernel resends by default.
        const PLAIN_TCP: Duration = Duration::from_secs(15 * 60);
        const USUAL_INTERVAL: Duration = Duration::from_secs(20);
        let probed = self.keepalive_interval.max(Duration::from_secs(1)).saturating_mul(2);
        match self.tcp_user_timeout {
            // To the kernel, 0 stands for the default.
            Some(limit) if !limit.is_zero() => limit,
            _ if self.keepalive_interval < USUAL_INTERVAL => probed,
            _ => probed.max(PLAIN_TCP),
        }
    }
}
