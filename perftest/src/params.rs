//! One test at one size: its flags, checked against each other and filled in with defaults.

use std::{mem::take, time::Duration};

use ucp::MemoryKind;
use ucs::{Error, Result, Status};

use crate::{
    args::{Flags, Wait},
    catalog::{self, Layer, Op, Shape, Test},
    memory,
    numbers::MAX_LIST,
};

const MAX_SIZE: usize = 1 << 40;
const MAX_WINDOW: u64 = 1 << 20;
pub const MAX_UCT_HEADER: usize = 64;
const MAX_THREADS: usize = 256;
/// With `--verify` each operation in flight has its own bytes, up to about this many in all.
const VERIFY_BYTES: usize = 32 << 20;

/// How a UCT operation hands over its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Short,
    Bcopy,
    Zcopy,
}

impl Layout {
    pub const ALL: [Self; 3] = [Self::Short, Self::Bcopy, Self::Zcopy];

    pub fn name(self) -> &'static str {
        ["short", "bcopy", "zcopy"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Iterations(u64),
    Time(Duration),
}

#[derive(Clone, Debug)]
pub struct Params {
    pub flags: Flags,
    pub test: &'static Test,
    /// The bytes of one message, over all its pieces.
    pub size: usize,
    pub length: Length,
    pub warmup: u64,
    pub window: usize,
    /// Messages for which each buffer has room. Unless they are verified, all share one place.
    pub slots: usize,
    pub threads: usize,
    pub rank: f64,
    pub sleep: bool,
    /// `None` leaves the choice to the transport's limits.
    pub layout: Option<Layout>,
    /// Whether the sender's and the receiver's buffers are lists of pieces.
    pub iov: [bool; 2],
    /// What memory they lie in.
    pub memory: [MemoryKind; 2],
    /// Whether each is one piece of host memory.
    pub simple: [bool; 2],
}

/// An error that exits with the status for wrong usage.
pub fn usage(cause: impl Into<String>) -> Error {
    Error::new(Status::InvalidParam, cause)
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(usage(cause())) }
}

impl Params {
    /// The server calls this too, with the client's flags as untrusted input.
    pub fn new(mut flags: Flags) -> Result<Self> {
        drop_misplaced(&mut flags);
        refuse_missing_features(&flags)?;
        let name = (flags.test.as_deref())
            .ok_or_else(|| usage("no test is named").with_remedy("add one, such as -t tag_lat"))?;
        let test = catalog::find(name).ok_or_else(|| usage(format!("-t {name} is not a test")))?;
        require(
            test.layer == Layer::Ucp || flags.threads.as_ref().is_none_or(|it| it == "1"),
            || format!("-T cannot apply to {name}: it is for UCP tests"),
        )?;
        let memory = memory::parse(flags.memory.as_deref())?;
        if test.layer != Layer::Ucp && memory != [MemoryKind::Host; 2] {
            let given = flags.memory.unwrap_or_default();
            let cause =
                format!("-m {given} cannot apply to {name}: only UCP tests move GPU memory");
            return Err(usage(cause).with_remedy("use one such as tag_bw or ucp_put_bw"));
        }
        let (layout, iov) = layouts(&flags, test)?;
        let size = size(&flags, test, iov)?;

        let length = match (flags.seconds, flags.iterations) {
            (Some(seconds), _) => Length::Time(
                (Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero()))
                    .ok_or_else(|| usage(format!("--seconds {seconds} is no length of time")))?,
            ),
            (None, Some(0)) => Length::Iterations(u64::MAX / 2),
            (None, count) => Length::Iterations(count.unwrap_or(1_000_000).min(u64::MAX / 2)),
        };
        let window = flags.window.filter(|&count| count > 0).unwrap_or(test.window as u64);
        require(window <= MAX_WINDOW, || format!("-O {window} is more than {MAX_WINDOW}"))?;
        require(flags.credits != Some(0), || "-W must be at least 1".into())?;
        let header = flags.header.unwrap_or(0);
        let most = if test.layer == Layer::Ucp { ucp::Am::MAX_HEADER } else { MAX_UCT_HEADER };
        require(header <= most, || format!("-H {header} is more than {most}"))?;
        let rank = flags.rank.unwrap_or(50.0);
        require((0.0..=100.0).contains(&rank), || format!("-R {rank} is not from 0 to 100"))?;
        let threads = flags.threads.as_deref().unwrap_or("1");
        let threads = (threads.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)))
            .ok_or_else(|| usage(format!("-T {threads} is not from 1 to {MAX_THREADS}")))?;
        let slots = match test.shape {
            Shape::Fetch | Shape::Flood if flags.verify => {
                (VERIFY_BYTES / size.max(1)).clamp(2, window.max(32) as usize)
            }
            _ => 1,
        };
        Ok(Self {
            test,
            size,
            length,
            warmup: flags.warmup.unwrap_or(10_000),
            window: window as usize,
            slots,
            threads,
            rank,
            sleep: flags.wait == Some(Wait::Sleep),
            layout,
            iov,
            memory,
            simple: [0, 1].map(|end| !iov[end] && memory[end] == MemoryKind::Host),
            flags,
        })
    }

    /// The offset and length of each piece of a message: at the sender (0) or the receiver (1).
    pub fn pieces(&self, end: usize) -> Vec<(usize, usize)> {
        let Some(sizes) = self.flags.size.as_ref().filter(|_| self.iov[end]) else {
            return vec![(0, self.size)];
        };
        let stride = self.flags.stride.unwrap_or(0);
        let place = |next: &mut usize, &len: &usize| {
            Some((std::mem::replace(next, *next + len.max(stride)), len))
        };
        sizes.iter().scan(0, place).collect()
    }
}

pub fn refuse_missing_features(flags: &Flags) -> Result<()> {
    let refuse = |flag: &str, why: &str| Err(usage(format!("{flag} cannot apply: {why}")));
    if let Some((flag, why)) = flags.foreign.given() {
        return refuse(flag, why);
    }
    memory::parse(flags.memory.as_deref())?;
    if let Some(mode) = &flags.async_mode
        && !["thread", "thread_spinlock", "thread_mutex", "signal"].contains(&&*mode.to_lowercase())
    {
        return refuse(&format!("-A {mode}"), "rucx makes asynchronous progress only on a thread");
    }
    match &flags.threads {
        Some(count) if count.contains(':') => refuse(&format!("-T {count}"), "blocks are for GPUs"),
        _ => Ok(()),
    }
}

/// Takes out the flags that mean nothing to the test, as UCX ignores them, and says which they were.
pub fn drop_misplaced(flags: &mut Flags) -> Vec<String> {
    fn drop<T: Default + PartialEq>(flag: &mut T, applies: bool) -> bool {
        !applies && take(flag) != T::default()
    }
    let Some(test) = flags.test.as_deref().and_then(catalog::find) else { return vec![] };
    let (ucp, uct) = (test.layer == Layer::Ucp, test.layer == Layer::Uct);
    let tag = matches!(test.op, Op::Tag | Op::TagSync);
    let am = test.op == Op::Am && (ucp || uct);
    let is = |flag: &Option<String>, starts: &[&str]| {
        flag.as_ref()
            .is_some_and(|it| starts.iter().any(|start| it.to_lowercase().starts_with(start)))
    };
    let (theirs, others) = match ucp {
        true => (&["short", "bcopy", "zcopy"][..], "that layout is for UCT tests"),
        false => (&["contig", "iov"][..], "that layout is for UCP tests"),
    };
    let (is_theirs, signals) = (is(&flags.layout, theirs), is(&flags.async_mode, &["signal"]));
    let rules = [
        ("-x", drop(&mut flags.transport, !ucp), "it is for UCT tests; set UCX_TLS instead"),
        ("-d", drop(&mut flags.device, !ucp), "it is for UCT tests; set UCX_NET_DEVICES instead"),
        ("-W", drop(&mut flags.credits, uct), "it is for UCT tests; -O sets the window"),
        ("-M", drop(&mut flags.thread_mode, ucp), "it is for UCP tests"),
        ("-H", drop(&mut flags.header, am), "it is for active message tests"),
        ("-C", drop(&mut flags.wildcard, tag), "it is for tag tests"),
        ("-U", drop(&mut flags.unexpected, tag), "it is for tag tests"),
        ("-r", drop(&mut flags.stream_mode, test.op == Op::Stream), "it is for stream tests"),
        ("-y", drop(&mut flags.am_copy, ucp && am), "it is for ucp_am_lat and ucp_am_bw"),
        (
            "-o",
            drop(&mut flags.one_sided, !test.op.is_message()),
            "it is for puts, gets and atomics",
        ),
        ("-D", drop(&mut flags.layout, !is_theirs), others),
        ("-A", drop(&mut flags.async_mode, !signals), "asynchronous progress is made on a thread"),
        ("-B", drop(&mut flags.on_demand, false), "memory is always registered beforehand"),
    ];
    let dropped = rules.into_iter().filter(|(_, dropped, _)| *dropped);
    dropped.map(|(flag, _, why)| format!("{flag} is ignored for {}: {why}", test.name)).collect()
}

fn layouts(flags: &Flags, test: &Test) -> Result<(Option<Layout>, [bool; 2])> {
    let Some(given) = &flags.layout else { return Ok((None, [false; 2])) };
    let text = given.to_lowercase();
    let choices: &[&str] = match (test.layer, test.op) {
        (Layer::Ucp, op) if op.is_atomic() => &["contig"],
        (Layer::Ucp, _) => &["contig", "iov"],
        (_, op) if op.is_atomic() => &["short"],
        (_, Op::Get) => &["bcopy", "zcopy"],
        _ => &["short", "bcopy", "zcopy"],
    };
    let (send, recv) = match text.split_once(',') {
        Some((send, recv)) if test.layer == Layer::Ucp => (send.trim(), Some(recv.trim())),
        _ => (text.trim(), None),
    };
    require(choices.contains(&send) && recv.is_none_or(|it| choices.contains(&it)), || {
        format!("-D {given} cannot apply to {}: use {}", test.name, choices.join(" or "))
    })?;
    // The target of a put or a get is one range of addresses.
    let iov = [send == "iov", recv == Some("iov") && test.op.is_message()];
    Ok((Layout::ALL.into_iter().find(|layout| layout.name() == send), iov))
}

fn size(flags: &Flags, test: &Test, iov: [bool; 2]) -> Result<usize> {
    let (name, pieces) = (test.name, flags.size.as_deref().unwrap_or(&[8]));
    let size = pieces.iter().fold(0_usize, |sum, &piece| sum.saturating_add(piece));
    let stride = flags.stride.unwrap_or(0);
    require((1..=MAX_LIST).contains(&pieces.len()), || "-s lists no usable size".into())?;
    require(size.max(stride.saturating_mul(pieces.len())) <= MAX_SIZE, || {
        "-s and -i must keep a message within 1024G".into()
    })?;
    require(!iov.contains(&true) || stride == 0 || pieces.iter().all(|&it| it <= stride), || {
        format!("-i {stride} is less than a piece of -s, so pieces would overlap")
    })?;
    require(test.layer == Layer::Ucp || pieces.len() == 1, || {
        format!("a list in -s cannot apply to {name}: UCT operations take one buffer")
    })?;
    require(!test.op.is_atomic() || size == 4 || size == 8, || {
        format!("-s {size} cannot apply to {name}: an atomic has 4 or 8 bytes")
    })?;
    let may_be_empty = test.layer == Layer::Ucp && test.op.is_message() && test.op != Op::Stream;
    require(size > 0 || may_be_empty, || format!("-s 0 cannot apply to {name}: use 1 or more"))?;
    Ok(size)
}
