//! `rucx info`, with the flags of `ucx_info` and the lines that scripts pick from its output.

mod config;
mod devices;
mod gpus;
mod host;
mod objects;
mod offers;

use std::{fmt::Display, path::Path};

use clap::{ArgGroup, ValueEnum};
pub use host::system_facts;
use serde_json::{Map, Value};
use ucs::{Result, Settings};

/// The arguments of `rucx info`.
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    group = ArgGroup::new("what").required(true).multiple(true),
    after_help = "Examples:\n  rucx info -d\n  rucx info -c -F RNDV\n  rucx info -e -P inter"
)]
pub struct Args {
    /// Show the version
    #[arg(short, group = "what")]
    version: bool,
    /// Show how it was built
    #[arg(short, group = "what")]
    build: bool,
    /// Show the processor and the kernel
    #[arg(short, group = "what")]
    system: bool,
    /// Show every transport, device and GPU, whatever UCX_TLS and UCX_NET_DEVICES say
    #[arg(short, group = "what")]
    devices: bool,
    /// Show each setting, with its value and where that came from
    #[arg(short, group = "what")]
    config: bool,
    /// Show the settings with their help, as a ucx.conf
    #[arg(short, group = "what")]
    full: bool,
    /// Show the resources that a context opens
    #[arg(short = 'p', group = "what")]
    context: bool,
    /// Show a worker
    #[arg(short, group = "what")]
    worker: bool,
    /// Show an endpoint: its lanes, the protocol for each size, and why other candidates lost
    #[arg(short, group = "what")]
    endpoint: bool,
    /// Show the offers that meet these needs, direct ones first: msg, read, write, rma, tag, order,
    /// atomic, large, gpu
    #[arg(long, value_name = "LIST", group = "what")]
    need: Option<uct::direct::Need>,

    /// With -d, show only this transport
    #[arg(short, value_name = "NAME", requires = "devices")]
    transport: Option<String>,
    /// With -c or -f, comment out the settings that have their default
    #[arg(short = 'C')]
    comment_defaults: bool,
    /// With -c or -f, show only the settings whose names contain this
    #[arg(short = 'F', value_name = "TEXT")]
    filter: Option<String>,
    /// With -e, show only the lanes for these: t tags, m active messages, s streams, r RMA, a
    /// atomics. Wakeup (w) and error handling (e) are always on
    #[arg(short = 'u', value_name = "LETTERS", default_value = "tmsra", value_parser = features)]
    features: String,
    /// With -e, where the peer is. For inter, this host's own network devices stand in for it
    #[arg(short = 'P', value_enum, ignore_case = true, default_value = "self")]
    peer: Place,
    /// With -p, -w or -e, the devices to use
    #[arg(short = 'D', value_enum, ignore_case = true, default_value = "all")]
    kind: DeviceKind,
    /// Print one JSON object, with a member for each part
    #[arg(long)]
    json: bool,

    /// With -e, the number of peers that the worker expects
    #[arg(short = 'n', value_name = "PEERS")]
    endpoints: Option<usize>,

    // No setting is hidden, and no choice depends on the ranks of a host.
    #[arg(short = 'a', hide = true)]
    _hidden_too: bool,
    #[arg(short = 'N', hide = true)]
    _endpoints_per_host: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Place {
    #[value(name = "self")]
    Itself,
    Intra,
    Inter,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceKind {
    All,
    Shm,
    Net,
    #[value(name = "self")]
    Itself,
}

fn features(text: &str) -> Result<String, String> {
    let letters = text.to_lowercase().replace([',', ' '], "");
    let valid = !letters.is_empty() && letters.chars().all(|it| "tmsrawe".contains(it));
    valid.then_some(letters).ok_or_else(|| "use letters from t, m, s, r, a, w and e".into())
}

/// The output so far, in both its forms.
#[derive(Default)]
struct Page {
    text: String,
    json: Map<String, Value>,
}

impl Page {
    fn line(&mut self, line: impl Display) {
        self.text += &format!("{line}\n");
    }

    fn heading(&mut self, title: impl Display) {
        self.line(format_args!("#\n# {title}\n#"));
    }

    /// A line whose colon stands under those of the others.
    fn field(&mut self, label: impl Display, value: impl Display) {
        self.line(format_args!("# {:>20}: {value}", label.to_string()));
    }

    fn member(&mut self, name: &str, value: impl Into<Value>) {
        self.json.insert(name.into(), value.into());
    }
}

/// Prints the parts that `args` asks for.
pub fn run(args: &Args) -> Result<()> {
    let mut page = Page::default();
    let outcome = fill(&mut page, args);
    match args.json {
        true => outcome.and_then(|()| crate::print(&format!("{:#}\n", Value::from(page.json)))),
        false => crate::print(&page.text).and(outcome),
    }
}

fn fill(page: &mut Page, args: &Args) -> Result<()> {
    if args.version {
        host::version(page);
    }
    if args.system {
        host::system(page);
    }
    if args.build {
        host::build(page);
    }
    let objects = args.context || args.worker || args.endpoint;
    if !(args.devices || args.config || args.full || objects || args.need.is_some()) {
        return Ok(());
    }
    let mut settings = Settings::from_env()?;
    ucs::log::configure(&settings);
    if args.devices {
        devices::describe(page, &settings, args.transport.as_deref())?;
    }
    if let Some(need) = args.need {
        offers::describe(page, &settings, need)?;
    }
    if args.config || args.full {
        let program = std::env::args_os().next().unwrap_or_default();
        config::describe(page, &settings, args, Path::new(&program).ends_with("ucx_info"));
    }
    settings.num_eps = settings.num_eps.or(args.endpoints);
    if objects { objects::describe(page, settings, args) } else { Ok(()) }
}
