//! The tests that `-t` names.

use ucs::Result;

use crate::{drive::Job, meter::Measured};

/// The interface that a test measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Uct,
    Ucp,
    Direct,
}

impl Layer {
    pub fn about(self) -> &'static str {
        match self {
            Self::Uct => "transport layer",
            Self::Ucp => "protocol layer",
            Self::Direct => "direct path",
        }
    }

    /// Connects one thread of this end, and takes it through the test. The inner error is why both
    /// ends have agreed that it cannot run; they are then ready for the next.
    pub fn run(self, job: &Job<'_>) -> Result<Result<Measured>> {
        match self {
            Self::Uct => crate::uct::run(job),
            Self::Direct => crate::direct::run(job).map(Ok),
            Self::Ucp => crate::ucp::run(job),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Am,
    Tag,
    TagSync,
    Stream,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Op {
    /// Whether the target receives each operation, rather than having its memory accessed.
    pub fn is_message(self) -> bool {
        matches!(self, Self::Am | Self::Tag | Self::TagSync | Self::Stream)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::Add | Self::FetchAdd | Self::Swap | Self::CompareSwap)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The two ends take turns.
    PingPong,
    /// Each operation is a round trip of its own.
    Fetch,
    /// The client posts as fast as its window allows.
    Flood,
}

#[derive(Debug)]
pub struct Test {
    pub name: &'static str,
    pub layer: Layer,
    pub op: Op,
    pub shape: Shape,
    /// Operations in flight, unless `-O` is given.
    pub window: usize,
    pub about: &'static str,
}

macro_rules! tests {
    ($($name:ident $layer:ident $op:ident $shape:ident $window:literal $about:literal;)*) => {
        &[$(Test {
            name: stringify!($name),
            layer: Layer::$layer,
            op: Op::$op,
            shape: Shape::$shape,
            window: $window,
            about: $about,
        }),*]
    };
}

/// Names, windows and titles are those of `ucx_perftest`, which lacks the direct path.
pub const TESTS: &[Test] = tests! {
    am_lat       Uct Am          PingPong 1  "active message latency";
    put_lat      Uct Put         PingPong 1  "put latency";
    add_lat      Uct Add         PingPong 1  "atomic add latency";
    get          Uct Get         Fetch    1  "get latency / bandwidth / message rate";
    fadd         Uct FetchAdd    Fetch    1  "atomic fetch-and-add latency / rate";
    swap         Uct Swap        Fetch    1  "atomic swap latency / rate";
    cswap        Uct CompareSwap Fetch    1  "atomic compare-and-swap latency / rate";
    am_bw        Uct Am          Flood    1  "active message bandwidth / message rate";
    put_bw       Uct Put         Flood    32 "put bandwidth / message rate";
    get_bw       Uct Get         Flood    32 "get bandwidth / message rate";
    add_mr       Uct Add         Flood    1  "atomic add message rate";
    tag_lat      Ucp Tag         PingPong 1  "tag match latency";
    tag_bw       Ucp Tag         Flood    32 "tag match bandwidth";
    tag_sync_lat Ucp TagSync     PingPong 1  "tag sync match latency";
    tag_sync_bw  Ucp TagSync     Flood    32 "tag sync match bandwidth";
    ucp_put_lat  Ucp Put         PingPong 1  "put latency";
    ucp_put_bw   Ucp Put         Flood    32 "put bandwidth";
    ucp_get      Ucp Get         Fetch    1  "get latency / bandwidth / message rate";
    ucp_add      Ucp Add         Flood    1  "atomic add bandwidth / message rate";
    ucp_fadd     Ucp FetchAdd    Fetch    1  "atomic fetch-and-add latency / bandwidth / rate";
    ucp_swap     Ucp Swap        Fetch    1  "atomic swap latency / bandwidth / rate";
    ucp_cswap    Ucp CompareSwap Fetch    1  "atomic compare-and-swap latency / bandwidth / rate";
    stream_bw    Ucp Stream      Flood    1  "stream bandwidth";
    stream_lat   Ucp Stream      PingPong 1  "stream latency";
    ucp_am_lat   Ucp Am          PingPong 1  "am latency";
    ucp_am_bw    Ucp Am          Flood    32 "am bandwidth / message rate";
    direct_lat    Direct Am      PingPong 1  "direct send latency";
    direct_bw     Direct Am      Flood   128 "direct send bandwidth / message rate";
    direct_put_bw Direct Put     Flood   128 "direct write bandwidth / message rate";
};

pub fn find(name: &str) -> Option<&'static Test> {
    TESTS.iter().find(|test| test.name.eq_ignore_ascii_case(name))
}
