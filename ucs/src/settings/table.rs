//! Every setting, declared once.

use std::{ops::RangeInclusive, time::Duration};

use super::{AsyncProgress, Bytes, NameList, RndvScheme, Setting, value::Value};
use crate::log::Level;

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $name:literal $field:ident: $type:ty = $default:literal;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)*
        }

        impl Settings {
            /// The name, default and help text of every setting.
            pub const TABLE: &[Setting] = &[$(Setting {
                name: $name,
                default: $default,
                help: concat!($($help),+),
                set: |settings, text| Value::parse(text).map(|value| settings.$field = value),
            }),*];
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: Value::parse($default).expect("defaults are valid"),)* }
            }
        }
    };
}

settings! {
    /// Transports to use, or after `^` to avoid. `name:aux` allows one for wireup only, and
    /// `\name` turns alias expansion off.
    "TLS" tls: NameList = "all";
    /// Network devices to use, or after `^` to avoid, such as `eth0` or `mlx5_0:1`.
    "NET_DEVICES" net_devices: NameList = "all";
    /// Shared-memory devices to use, or after `^` to avoid. The only one is `memory`.
    "SHM_DEVICES" shm_devices: NameList = "all";

    /// Messages of this size and more use rendezvous.
    "RNDV_THRESH" rndv_thresh: Option<Bytes> = "auto";
    /// How a rendezvous moves data: `get_zcopy`, `put_zcopy` or `am` (pipelined copies).
    "RNDV_SCHEME" rndv_scheme: RndvScheme = "auto";
    /// Transfers of this size and more go straight from and to the user's buffer, where a lane can.
    "ZCOPY_THRESH" zcopy_thresh: Option<Bytes> = "auto";
    /// The most devices over which one large transfer is striped.
    "MAX_RNDV_RAILS" max_rndv_rails: u8 = "2";
    /// Memory that one worker keeps for messages that nobody has asked for yet. Past it, senders
    /// hold their data until it is asked for.
    "MAX_UNEXPECTED" max_unexpected: Bytes = "256M";
    /// The most memory that the registration cache keeps pinned.
    "RCACHE_MAX_SIZE" rcache_max_size: Bytes = "1G";
    /// What the async thread does while the application computes: `all`, or only `wireup`.
    "ASYNC_PROGRESS" async_progress: AsyncProgress = "all";
    /// How long a flushing close, or destroying a worker, waits for a peer.
    "CLOSE_TIMEOUT" close_timeout: Duration = "10s";
    /// Idle time after which a peer's host is asked for a sign of life.
    "KEEPALIVE_INTERVAL" keepalive_interval: Duration = "20s";

    /// A directory for the sockets that introduce local peers, for containers that share no
    /// network namespace. Empty means the abstract namespace.
    "POSIX_DIR" posix_dir: String = "";

    /// The ports on which TCP listens, as `first-last`. 0 lets the kernel choose.
    "TCP_PORT_RANGE" tcp_port_range: RangeInclusive<u16> = "0";

    /// The index in the port's GID table. By default it is chosen by content.
    "IB_GID_INDEX" ib_gid_index: Option<u16> = "auto";
    /// The InfiniBand service level.
    "IB_SL" ib_sl: Option<u8> = "auto";
    /// The traffic class in the global route header.
    "IB_TRAFFIC_CLASS" ib_traffic_class: Option<u8> = "auto";
    /// The partition key. By default the first one with full membership.
    "IB_PKEY" ib_pkey: Option<u16> = "auto";

    /// How long RC waits for an acknowledgement before it resends.
    "RC_TIMEOUT" rc_timeout: Duration = "1s";
    /// How often RC resends before the peer counts as dead.
    "RC_RETRY_COUNT" rc_retry_count: u8 = "6";
    /// How long a sender waits when the receiver has no buffer posted.
    "RC_RNR_TIMEOUT" rc_rnr_timeout: Duration = "1ms";
    /// How often it tries again then. 7 means without limit.
    "RC_RNR_RETRY_COUNT" rc_rnr_retry_count: u8 = "7";
    /// Whether RC endpoints share one receive queue, where the device has them.
    "RC_SRQ" rc_srq: bool = "y";

    /// Silence after which a peer on `ud_verbs` or `srd` counts as dead.
    "UD_TIMEOUT" ud_timeout: Duration = "30s";

    /// How much is logged: `fatal`, `error`, `warn`, `info` or `debug`.
    "LOG_LEVEL" log_level: Level = "warn";
    /// Where the log goes: `stderr`, `stdout` or a file. `%p` is the process id and `%h` the host.
    "LOG_FILE" log_file: String = "stderr";
    /// Whether to print the lanes and the protocol for each size when a connection is made.
    "PROTO_INFO" proto_info: bool = "n";
}
