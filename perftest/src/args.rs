//! The command line. Its short flags are those of `ucx_perftest`.

use std::path::PathBuf;

use clap::{
    ValueEnum,
    builder::{PossibleValue, PossibleValuesParser},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{catalog::TESTS, numbers};

/// The command line of `rucx perftest`.
#[derive(Clone, Debug, clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  rucx perftest --local                       a short sweep on this host
  rucx perftest                               on the server, and then
  rucx perftest SERVER -t tag_bw -s 64K       on the client

UCX_TLS and UCX_NET_DEVICES choose the transports and devices."
)]
pub struct Args {
    /// The host on which `rucx perftest` waits. Without it, this is the server
    #[arg(group = "peer")]
    pub(crate) server: Option<String>,
    /// Start the server too, on this host. Without -t, run a short sweep
    #[arg(long, group = "peer")]
    pub(crate) local: bool,
    /// Let this process talk to itself
    #[arg(short = 'l', group = "peer")]
    pub(crate) loopback: bool,
    /// Be the server of --local, with the client on standard input
    #[arg(long, group = "peer", hide = true)]
    pub(crate) spawned: bool,
    /// The server's TCP port, for setting tests up. 0 lets the kernel choose
    #[arg(short, default_value_t = 13337)]
    pub(crate) port: u16,
    /// Set tests up over IPv6 only
    #[arg(short = '6')]
    pub(crate) ipv6: bool,
    /// Run on these CPUs. With --local, the server gets the second half of the list
    #[arg(short, value_name = "CPU,...", value_parser = numbers::cpus)]
    pub(crate) cpus: Option<numbers::List>,
    /// Run each line of a file: a name, then flags. Several files multiply
    #[arg(short, value_name = "FILE")]
    pub(crate) batch: Vec<PathBuf>,

    #[command(flatten)]
    pub(crate) flags: Flags,
    #[command(flatten)]
    pub(crate) output: Output,
}

impl Args {
    /// Whether `-q` asks that a failure shows only in the exit status.
    pub fn is_quiet(&self) -> bool {
        self.output.quiet
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print only final numbers
    #[arg(short = 'f')]
    pub only_final: bool,
    /// Print CSV
    #[arg(short = 'v', conflicts_with = "json")]
    pub csv: bool,
    /// Print one JSON object for each result
    #[arg(long)]
    pub json: bool,
    /// Separate thousands
    #[arg(short = 'N')]
    pub thousands: bool,
    /// Name the protocol after each result
    #[arg(short = 'X')]
    pub protocol: bool,
    /// Print no error messages
    #[arg(short)]
    pub quiet: bool,
    /// Draw latency and bandwidth against size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

/// What describes a test: on the command line, on a line of a batch file, or sent to the server.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Test")]
pub struct Flags {
    /// The test to run
    #[arg(short, ignore_case = true, value_parser = test_names())]
    pub test: Option<String>,
    /// Message size, or the sizes of its pieces: 64K, 16,48,8192 or 1024:16 [default: 8]
    #[arg(short, value_name = "SIZE,...", value_parser = numbers::pieces)]
    pub size: Option<numbers::List>,
    /// Repeat the test for each size: 8..1M doubles, and 0,100,4K lists
    #[arg(long, value_parser = numbers::sweep, conflicts_with = "size")]
    pub sizes: Option<numbers::List>,
    /// Iterations, or 0 to run until interrupted [default: 1000000]
    #[arg(short = 'n', value_parser = numbers::count)]
    pub iterations: Option<u64>,
    /// Run about this long instead of a set number of iterations [default with --sizes: 0.2]
    #[arg(long, value_parser = numbers::real, conflicts_with = "iterations")]
    pub seconds: Option<f64>,
    /// Warm-up iterations, cut short after 0.1 s [default: 10000]
    #[arg(short, value_name = "ITERATIONS", value_parser = numbers::count)]
    pub warmup: Option<u64>,
    /// Operations in flight [default: 32 for most bandwidth tests, otherwise 1]
    #[arg(short = 'O', value_name = "COUNT", value_parser = numbers::count)]
    pub window: Option<u64>,
    /// Check every byte. The timings then include that work
    #[arg(long)]
    pub verify: bool,
    /// The percentile to print [default: 50]
    #[arg(short = 'R', value_parser = numbers::real)]
    pub rank: Option<f64>,
    /// Data layout. UCT: short, bcopy or zcopy [default: the first that fits]. UCP: contig or
    /// iov, for the sender and then the receiver [default: contig]
    #[arg(short = 'D', value_name = "LAYOUT[,LAYOUT]")]
    pub layout: Option<String>,
    /// Active message header: part of the size for UCT zcopy [default: 8], extra for UCP
    /// [default: 0]
    #[arg(short = 'H', value_name = "SIZE", value_parser = numbers::size)]
    pub header: Option<usize>,
    /// How to wait [default: poll]
    #[arg(short = 'E', value_name = "MODE", ignore_case = true)]
    pub wait: Option<Wait>,
    /// The target of puts, gets and atomics makes no progress call
    #[arg(short)]
    pub one_sided: bool,
    /// Memory of the send and receive buffers of UCP tests: host, cuda or cuda-managed [default: host]
    #[arg(short, value_name = "SEND[,RECV]")]
    pub memory: Option<String>,

    /// Transport, or an alias as in UCX_TLS [default: the first in UCX_TLS that can run the test]
    #[arg(short = 'x', help_heading = "UCT tests")]
    pub transport: Option<String>,
    /// Device. A server that was given its own keeps that
    #[arg(short, help_heading = "UCT tests")]
    pub device: Option<String>,
    /// Active messages that am_bw sends ahead of acknowledgements [default: 127]
    #[arg(short = 'W', value_name = "COUNT", value_parser = numbers::count, help_heading = "UCT tests")]
    pub credits: Option<u64>,
    /// Asynchronous progress: always a thread
    #[arg(short = 'A', value_name = "MODE", help_heading = "UCT tests")]
    pub async_mode: Option<String>,

    /// Threads at each end, each with a worker of its own [default: 1]
    #[arg(short = 'T', value_name = "COUNT", help_heading = "UCP tests")]
    pub threads: Option<String>,
    /// Thread mode of the workers [default: single]
    #[arg(short = 'M', value_name = "MODE", ignore_case = true, help_heading = "UCP tests")]
    pub thread_mode: Option<ThreadMode>,
    /// Distance between the starts of pieces [default: end to end]
    #[arg(short = 'i', value_name = "SIZE", value_parser = numbers::size, help_heading = "UCP tests")]
    pub stride: Option<usize>,
    /// Receive with a wildcard tag
    #[arg(short = 'C', help_heading = "UCP tests")]
    pub wildcard: bool,
    /// Probe before each receive, so that every message is unexpected
    #[arg(short = 'U', help_heading = "UCP tests")]
    pub unexpected: bool,
    /// How stream tests receive [default: recv]
    #[arg(short = 'r', value_name = "MODE", ignore_case = true, help_heading = "UCP tests")]
    pub stream_mode: Option<StreamMode>,
    /// Copy each active message out in its handler
    #[arg(short = 'y', help_heading = "UCP tests")]
    pub am_copy: bool,
    /// Enable wakeup (always on)
    #[arg(short = 'I', help_heading = "UCP tests")]
    pub wakeup: bool,
    /// Handle the peer's failure (always on)
    #[arg(short = 'e', help_heading = "UCP tests")]
    pub error_handling: bool,
    /// Register the buffers beforehand (always on)
    #[arg(short = 'z', help_heading = "UCP tests")]
    pub registered: bool,
    /// Register the buffers on demand (ignored)
    #[arg(short = 'B', hide = true)]
    pub on_demand: bool,

    #[command(flatten)]
    pub foreign: Foreign,
}

/// Flags of `ucx_perftest` for what rucx lacks. They are parsed so as to be refused by name.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
pub struct Foreign {
    #[arg(short = 'a', hide = true)]
    accelerator: Option<String>,
    #[arg(short = 'L', hide = true)]
    level: Option<String>,
    #[arg(short = 'F', hide = true)]
    device_window: Option<String>,
    #[arg(short = 'Y', hide = true)]
    channel: Option<String>,
    #[arg(short = 'K', hide = true)]
    mad: Option<String>,
    #[arg(short = 'g', long, hide = true)]
    daemon_local: Option<String>,
    #[arg(short = 'G', long, hide = true)]
    daemon_remote: Option<String>,
}

impl Foreign {
    /// The first one given, and why it cannot apply.
    pub fn given(&self) -> Option<(&'static str, &'static str)> {
        let (gpu, daemon) = ("rucx runs nothing on a GPU", "rucx has no offload daemon");
        let all = [
            (self.accelerator.is_some(), "-a", gpu),
            (self.level.is_some(), "-L", gpu),
            (self.device_window.is_some(), "-F", gpu),
            (self.channel.is_some(), "-Y", gpu),
            (self.mad.is_some(), "-K", "rucx sets tests up over TCP, not by MAD"),
            (self.daemon_local.is_some(), "-g", daemon),
            (self.daemon_remote.is_some(), "-G", daemon),
        ];
        all.into_iter().find_map(|(given, flag, why)| given.then_some((flag, why)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Wait {
    Poll,
    Sleep,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum ThreadMode {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum StreamMode {
    Recv,
    RecvData,
}

fn test_names() -> PossibleValuesParser {
    let describe = |test: &crate::catalog::Test| format!("{}: {}", test.layer.about(), test.about);
    TESTS.iter().map(|test| PossibleValue::new(test.name).help(describe(test))).into()
}

impl Flags {
    /// These flags, with those that `later` gives in their place.
    pub fn overridden(&self, later: &Self) -> Self {
        fn merge(base: &mut Value, later: Value) {
            match later {
                Value::Null | Value::Bool(false) => {}
                Value::Object(fields) => {
                    fields.into_iter().for_each(|(name, value)| merge(&mut base[name], value));
                }
                given => *base = given,
            }
        }
        let mut base = self.clone();
        if later.size.is_some() || later.sizes.is_some() {
            (base.size, base.sizes) = (None, None);
        }
        if later.iterations.is_some() || later.seconds.is_some() {
            (base.iterations, base.seconds) = (None, None);
        }
        let mut merged = serde_json::json!(base);
        merge(&mut merged, serde_json::json!(later));
        serde_json::from_value(merged).expect("both have the shape of flags")
    }
}
