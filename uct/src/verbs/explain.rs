//! Failures of devices, ports and work requests in words, with their remedies.

use std::{
    fmt::Display,
    io,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use ucs::{Error, Status};

use super::{Buffers, Hca, Link, Port, sys};

/// The memory that this process may pin, if that is limited.
fn memlock_limit() -> Option<usize> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let is_exempt = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
        Some(u64::from_str_radix(mask.trim(), 16).ok()? & CAP_IPC_LOCK != 0)
    };
    (limit != RLIM_INFINITY && is_exempt() != Some(true)).then_some(limit as usize)
}

/// What one pool may pin. Queues, other pools and the user's registrations share the limit.
pub(crate) fn memlock_share() -> usize {
    memlock_limit().map_or(usize::MAX, |limit| limit / 8)
}

pub(crate) fn memlock_remedy() -> String {
    let limit = match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if limit != RLIM_INFINITY => format!("{} KiB", limit >> 10),
        _ => "unlimited".into(),
    };
    format!(
        "the limit on locked memory (memlock) is {limit}: raise it with `ulimit -l unlimited`, \
         or `--ulimit memlock=-1` for a container"
    )
}

/// The device refused to create something.
#[cold]
pub(crate) fn refused(action: impl Display, error: io::Error) -> Error {
    match error.raw_os_error() {
        // A limit of 0 gives EPERM.
        Some(libc::ENOMEM | libc::EPERM) => {
            Error::new(Status::NoMemory, format!("cannot {action}: {error}"))
                .with_remedy(memlock_remedy())
        }
        Some(libc::EFAULT) => Error::new(Status::InvalidParam, format!("cannot {action}: {error}"))
            .with_remedy("the memory must be mapped, and writable if the device is to write it"),
        _ => Error::os(action, error),
    }
}

/// Whether a driver, or the kernel's rdma controller, says that one of the device's tables is full.
pub(super) fn means_full(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EAGAIN | libc::EMFILE | libc::ENOSPC | libc::EOVERFLOW)
    )
}

/// A queue that a device has only so many of, with its number of entries.
#[derive(Clone, Copy)]
pub(crate) enum Scarce {
    QueuePair(usize),
    CompletionQueue(usize),
    ReceiveQueue(usize),
}

/// The device refused a queue of a shape that it can make.
///
/// Some drivers report a full table as `EINVAL`, and some as `ENOMEM`. That also stands for the
/// limit on locked memory, so pinning as much tells the two apart.
#[cold]
pub(crate) fn exhausted(hca: &Arc<Hca>, what: Scarce, error: io::Error) -> Error {
    // The bytes are the most that any provider pins for such a queue.
    let (kind, limit, bytes) = match what {
        Scarce::QueuePair(slots) => ("queue pair", hca.attr.max_qp, 1024 * slots),
        Scarce::CompletionQueue(entries) => ("completion queue", hca.attr.max_cq, 128 * entries),
        Scarce::ReceiveQueue(slots) => ("shared receive queue", hca.attr.max_srq, 256 * slots),
    };
    let is_full = match error.raw_os_error() {
        // EFA's queues do not count as locked memory.
        Some(libc::ENOMEM) if hca.efa.is_some() => true,
        Some(libc::ENOMEM) => Buffers::new(hca, bytes + (48 << 10), 1, 1).is_ok(),
        errno => errno == Some(libc::EINVAL) || means_full(&error),
    };
    let name = &hca.name;
    if !is_full {
        return refused(format_args!("create a {kind} on {name}"), error);
    }
    let cause =
        format!("{name} has no {kind} left, of the {limit} that all processes share: {error}");
    Error::new(Status::ExceedsLimit, cause).with_remedy(
        "`rdma resource` shows who holds them; spread the processes over more devices with \
         UCX_NET_DEVICES, or raise the container's rdma limit",
    )
}

/// The device refused to register `len` bytes.
#[cold]
pub(super) fn not_registered(hca: &Hca, len: usize, error: io::Error) -> Error {
    let (name, sys::DeviceAttr { max_mr, max_mr_size, .. }) = (&hca.name, hca.attr);
    let over = |limit: String, remedy| {
        let cause = format!("cannot register {len} bytes with {name}, which {limit}: {error}");
        Error::new(Status::ExceedsLimit, cause).with_remedy(remedy)
    };
    let is_full = match error.raw_os_error() {
        Some(libc::ENOMEM) => hca.registrations.load(Relaxed) >= max_mr.max(1) as usize,
        _ => means_full(&error),
    };
    if len as u64 > max_mr_size {
        over(format!("takes at most {max_mr_size} at once"), "map the memory in smaller pieces")
    } else if is_full {
        over(format!("has none left of its {max_mr} registrations"), "map fewer, larger regions")
    } else {
        refused(format_args!("register {len} bytes with {name}"), error)
    }
}

/// The device has reported `what`, after which nothing on it works.
pub(crate) fn fatal(hca: &Hca, what: &str) -> Error {
    Error::new(Status::NoDevice, format!("{} reports {what}", hca.name)).with_remedy(DRIVER_LOG)
}

pub(super) fn inherited(hca: &Hca) -> Error {
    Error::new(Status::InvalidParam, format!("{} was opened before fork", hca.name))
        .with_remedy("a child process must create its own context")
}

fn no_device_file(name: &str, file: &Path) -> Error {
    Error::new(Status::NoDevice, format!("{name} has no device file {}", file.display()))
        .with_remedy("pass it into the container (`--device /dev/infiniband`), or start udev")
}

pub(super) fn cannot_open(name: &str, file: &Path, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => no_device_file(name, file),
        Some(libc::EACCES | libc::EPERM) => Error::new(
            Status::NoDevice,
            format!("cannot open {} for {name}: {error}", file.display()),
        )
        .with_remedy("let this user read and write it; a container needs `--device`"),
        _ => refused(format_args!("open {name}"), error),
    }
}

/// Why libibverbs omits a device, whose device file should be `file`.
pub(super) fn not_listed(name: &str, file: Option<&Path>) -> Error {
    match file {
        None => Error::new(Status::NoDevice, format!("the kernel keeps {name} from user programs"))
            .with_remedy("run `modprobe ib_uverbs`"),
        Some(file) if !file.exists() => no_device_file(name, file),
        Some(_) => Error::new(Status::NoDevice, format!("libibverbs has no provider for {name}"))
            .with_remedy("install ibverbs-providers, or the vendor's rdma-core"),
    }
}

/// Why a port in this state carries no traffic.
pub(super) fn port_state(name: &str, attr: &sys::PortAttr, is_efa: bool) -> Option<Error> {
    let infiniband = !is_efa && u32::from(attr.link_layer) != sys::LINK_LAYER_ETHERNET;
    let (state, remedy) = match attr.state {
        sys::PORT_ACTIVE => return None,
        sys::PORT_INIT | sys::PORT_ARMED if infiniband => (
            match attr.state {
                sys::PORT_INIT => {
                    "in state INIT: it has a link, but no subnet manager has set it up"
                }
                _ => "in state ARMED: the subnet manager has not finished setting it up",
            },
            "start a subnet manager (opensm) on a host or switch of this fabric",
        ),
        sys::PORT_INIT => ("in state INIT", "wait for its link to come up (`rdma link`)"),
        _ if infiniband => {
            ("DOWN: it has no link", "check the cable and the switch port (`ibstat`)")
        }
        _ => (
            "DOWN: it has no link",
            "bring its network interface up (`rdma link` names it), and check the cable",
        ),
    };
    Some(Error::new(Status::NoDevice, format!("port {name} is {state}")).with_remedy(remedy))
}

/// A status, what happened, and what to check.
type Meaning = (Status, &'static str, &'static str);

pub(crate) const DRIVER_LOG: &str = "look for the driver's messages in `dmesg`";
const PEER_LOG: &str = "look at the peer's output";
const BAD_KEY: Meaning = (
    Status::RemoteAccess,
    "remote access error: the key is wrong or stale, or does not allow this range or access",
    "the target must keep its memory registered until the operation has completed",
);

fn status_meaning(status: u32) -> Meaning {
    use Status::*;
    match status {
        sys::WC_RETRY_EXC_ERR | sys::WC_RESP_TIMEOUT_ERR => (
            TimedOut,
            "transport retries exceeded: the peer process has probably gone, or the path is broken",
            "if the peer is alive, check the links, the MTU and, for RoCE, that UDP port 4791 is \
             open; UCX_RC_TIMEOUT and UCX_RC_RETRY_COUNT set the patience",
        ),
        sys::WC_RNR_RETRY_EXC_ERR => (
            TimedOut,
            "receiver not ready: the peer had no receive buffer for too long",
            "UCX_RC_RNR_RETRY_COUNT=7 waits without limit",
        ),
        sys::WC_REM_ACCESS_ERR => BAD_KEY,
        sys::WC_REM_INV_REQ_ERR => (
            RemoteAccess,
            "remote invalid request: the peer's device does not allow this operation or length",
            PEER_LOG,
        ),
        sys::WC_REM_OP_ERR => (Io, "remote operation error: the peer's device failed", PEER_LOG),
        sys::WC_REM_ABORT_ERR => (ConnectionReset, "the peer aborted the operation", PEER_LOG),
        sys::WC_LOC_PROT_ERR | sys::WC_LOC_ACCESS_ERR => (
            InvalidParam,
            "local protection error: the buffer's registration does not cover this access",
            "keep the buffer registered with this device until the operation has completed",
        ),
        sys::WC_LOC_LEN_ERR => (Protocol, "local length error: the message does not fit", PEER_LOG),
        sys::WC_WR_FLUSH_ERR => {
            (ConnectionReset, "flushed: the queue pair has stopped", DRIVER_LOG)
        }
        sys::WC_LOC_QP_OP_ERR => (Io, "local queue pair error", DRIVER_LOG),
        sys::WC_BAD_RESP_ERR => {
            (Protocol, "the peer's device gave an unexpected reply", DRIVER_LOG)
        }
        _ => (Io, "the device reports an error", DRIVER_LOG),
    }
}

/// EFA's vendor codes, where they say more than the status.
fn efa_meaning(code: u32) -> Option<Meaning> {
    use Status::*;
    Some(match code {
        3 => (Unsupported, "the device does not support this operation", DRIVER_LOG),
        4 => (Io, "bad address handle", DRIVER_LOG),
        7 => BAD_KEY,
        9 => (
            Unreachable,
            "bad destination queue pair number: the peer process has probably gone",
            PEER_LOG,
        ),
        10 => (TimedOut, "receiver not ready: the peer had no receive buffer posted", PEER_LOG),
        11 => (Protocol, "the peer's receive buffer is too small", PEER_LOG),
        13 => (
            TimedOut,
            "the peer's device has stopped answering",
            "check that its instance is still running",
        ),
        14 => (Io, "the target has no address handle for us", "it must add this peer before RDMA"),
        15 => (
            TimedOut,
            "the peer's device has never answered",
            "both instances need one subnet, and a security group that allows all traffic to and \
             from itself",
        ),
        18 => (Unsupported, "the peer's device lacks this feature", "use instances of one type"),
        _ => return None,
    })
}

/// A failed completion of `operation`, such as "RDMA write". `peer` is its host, process and
/// address. If the local port is down, that is given as the cause.
#[cold]
pub(crate) fn failed_completion(
    port: &Port,
    wc: &sys::Wc,
    operation: &str,
    peer: impl Display,
) -> Error {
    let vendor = (port.link == Link::Efa).then(|| efa_meaning(wc.vendor_err)).flatten();
    let (status, what, remedy) = vendor.unwrap_or_else(|| status_meaning(wc.status));
    let place = format!(
        "{operation} between {} on {} ({}, QP {:#x}) and {peer} failed with status {}, vendor code {}",
        port.name,
        ucs::log::host_name(),
        port.address,
        wc.qp_num,
        wc.status,
        wc.vendor_err,
    );
    match port
        .fault()
        .filter(|_| matches!(status, Status::ConnectionReset | Status::TimedOut | Status::Io))
    {
        Some(fault) => fault.context(place),
        None => Error::new(status, format!("{place}: {what}")).with_remedy(remedy),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_without_traffic_says_why() {
        let why = |state, link_layer| {
            let attr = sys::PortAttr { state, link_layer, ..Default::default() };
            port_state("mlx5_0:1", &attr, false).map(|fault| fault.to_string())
        };
        assert_eq!(why(sys::PORT_ACTIVE, 1), None);
        assert!(why(sys::PORT_INIT, 1).unwrap().contains("opensm"));
        assert!(why(sys::PORT_DOWN, 1).unwrap().contains("cable"));
        assert!(why(sys::PORT_DOWN, 2).unwrap().contains("network interface up"));
    }
}
