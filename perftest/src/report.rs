//! What the client prints: the table or CSV of `ucx_perftest`, or JSON, and a progress bar on a
//! terminal.

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use ucs::{Error, Result};

use crate::{
    args::Output,
    catalog::{Layer, Shape},
    meter::{Measured, Route},
    numbers::brief,
    params::Params,
    plan::Step,
};

const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
const TOP: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";

/// Prints a line, and unlike `println!` survives a closed pipe.
pub fn say(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|error| Error::os("write the output", error))
}

pub fn mib_per_s(size: usize, rate: f64) -> f64 {
    size as f64 * rate / 1_048_576.0
}

/// The server's account of a test.
pub fn describe(params: &Params) -> Result<()> {
    let layout = params.layout.map_or("(automatic)", |layout| layout.name());
    let rule = format!("+{}+", "-".repeat(RULE.len() - 2));
    let rows: [(_, &dyn Display); _] = [
        ("API:", &params.test.layer.about()),
        ("Test:", &params.test.about),
        ("Data layout:", &layout),
        ("Send memory:", &params.memory[0]),
        ("Recv memory:", &params.memory[1]),
        ("Message size:", &params.size),
        ("Window size:", &params.window),
    ];
    let rows = rows.map(|(name, value)| format!("| {name:13} {value:<90} |\n")).concat();
    say(format_args!("{rule}\n{rows}{rule}"))
}

#[derive(Default)]
struct Shown {
    /// The step's names, and its size in a sweep.
    labels: Vec<String>,
    swept: bool,
    /// Whether the step has had its heading.
    headed: bool,
    lanes: String,
    header: String,
    bar: Option<ProgressBar>,
}

pub struct Report {
    output: Output,
    batch: Vec<PathBuf>,
    /// Whether any step is swept, which gives CSV a column for the test and one for the size.
    sweeps: bool,
    shown: Mutex<Shown>,
}

impl Report {
    pub fn new(output: Output, batch: Vec<PathBuf>, steps: &[Step]) -> Self {
        Self { output, batch, sweeps: steps.iter().any(|it| it.swept), shown: Mutex::default() }
    }

    fn shown(&self) -> MutexGuard<'_, Shown> {
        self.shown.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts step `index` of `count`.
    pub fn begin(&self, step: &Step, index: usize, count: usize) {
        let (Params { test, size, .. }, mut shown) = (&step.params, self.shown());
        (shown.labels, shown.swept, shown.headed) = (step.names.clone(), step.swept, false);
        if self.output.csv && self.sweeps {
            shown.labels.extend([test.name.into(), size.to_string()]);
        } else if step.swept {
            shown.labels.push(brief(*size));
        }
        let style = ProgressStyle::with_template("{msg} [{bar:40}] {percent:>3}%");
        let bar = ProgressBar::new(100)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_message(format!("{}/{count} {} -s {}", index + 1, test.name, brief(*size)));
        bar.tick();
        shown.bar = Some(bar);
    }

    pub fn advance(&self, thread: usize, part: f64) {
        if let (0, Some(bar)) = (thread, &self.shown().bar) {
            bar.set_position((part * 100.0) as u64);
        }
    }

    pub fn clear(&self) {
        if let Some(bar) = self.shown().bar.take() {
            bar.finish_and_clear();
        }
    }

    /// Prints the lanes and the header, where they differ from those of the step before.
    pub fn connected(&self, params: &Params, route: &Route) -> Result<()> {
        let mut shown = self.shown();
        if self.output.json || std::mem::replace(&mut shown.headed, true) {
            return Ok(());
        }
        let lanes =
            route.lanes.iter().map(|it| format!("{} {}/{}", it.role, it.transport, it.device));
        let lanes = format!("Lanes: {}", lanes.collect::<Vec<_>>().join(", "));
        if lanes != shown.lanes {
            match self.output.csv {
                true => drop(shown.above(|| writeln!(io::stderr(), "{lanes}"))),
                false => shown.say(&lanes)?,
            }
            shown.lanes = lanes;
        }
        let header = self.header(params, shown.swept);
        if header != shown.header && (shown.header.is_empty() || shown.swept && !self.output.csv) {
            shown.say(&header)?;
            shown.header = header;
        }
        if !(shown.labels.is_empty() || shown.swept || self.output.csv || self.output.only_final) {
            let name = shown.labels.join("/");
            shown.say(format_args!("+{name}{}", RULE.get(name.len() + 1..).unwrap_or("")))?;
        }
        Ok(())
    }

    fn header(&self, Params { test, rank, .. }: &Params, swept: bool) -> String {
        if self.output.csv {
            let files = self.batch.iter().filter_map(|path| path.file_name());
            let files: String = files.map(|name| cell(&name.to_string_lossy())).collect();
            let size = if self.sweeps { "test,size," } else { "" };
            return format!(
                "{files}{size}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,\
                 avg_bw,overall_bw,avg_mr,overall_mr"
            );
        }
        let lone = swept || self.batch.is_empty();
        let time = if test.shape != Shape::Flood && lone { "latency" } else { "overhead" };
        let stage = if self.output.only_final { "Test" } else { "Stage" };
        let (title, stage) = if swept { (test.name, "Size") } else { ("", stage) };
        format!(
            "{TOP}\n\
             |{title:^14}|              |       {time:>8} (usec)        |   bandwidth (MB/s)  \
             |  message rate (msg/s) |\n{RULE}\n\
             |    {stage:>5}     | # iterations | {rank:4.1}%ile | average | overall |  average \
             |  overall |  average  |  overall  |\n{RULE}"
        )
    }

    /// The row of each second of a long test.
    pub fn interim(&self, thread: usize, params: &Params, measured: &Measured) -> Result<()> {
        let shown = self.shown();
        if self.output.only_final || self.output.json || shown.swept {
            return Ok(());
        }
        shown.say(self.row(&shown, &format!("[thread {thread}]"), params, measured, false))
    }

    pub fn result(&self, step: &Step, measured: &Measured) -> Result<()> {
        self.clear();
        let (params, shown) = (&step.params, self.shown());
        if self.output.json {
            let mut object = json!({
                "test": params.test.name,
                "size": params.size,
                "memory": params.memory.map(|kind| kind.to_string()),
                "iterations": measured.iterations,
                "latency_us": { "p50": measured.p50, "mean": measured.mean, "p99": measured.p99 },
                "bandwidth_mib_s": mib_per_s(params.size, measured.rate),
                "messages_per_s": measured.rate,
                "lanes": measured.route.lanes,
            });
            if !step.names.is_empty() {
                object["name"] = step.names.join("/").into();
            }
            return say(object);
        }
        let label = match self.output.only_final || shown.swept {
            true => shown.labels.join("/"),
            false => "Final:".into(),
        };
        let row = self.row(&shown, &label, params, measured, params.threads > 1);
        match (self.output.protocol && !self.output.csv, params.test.layer) {
            (true, Layer::Ucp) => say(format_args!("{row}  {}", measured.route.protocol)),
            (true, _) => say(format_args!("{row}  -D {}", measured.route.protocol)),
            (false, _) => say(row),
        }
    }

    /// The `total` of several threads has only the overall columns.
    fn row(
        &self,
        shown: &Shown,
        label: &str,
        params: &Params,
        it: &Measured,
        total: bool,
    ) -> String {
        let (count, rate, recent) = (it.iterations as f64, it.rate, 1e6 / it.recent);
        let bandwidth = |rate| mib_per_s(params.size, rate);
        // Each has its value, its decimals and its width.
        let columns: &[(f64, usize, usize)] = match total {
            true => &[(count, 0, 17), (it.mean, 3, 29), (bandwidth(rate), 2, 22), (rate, 0, 23)],
            false => &[
                (count, 0, 17),
                (it.ranked, 3, 10),
                (it.recent, 3, 9),
                (it.mean, 3, 9),
                (bandwidth(recent), 2, 11),
                (bandwidth(rate), 2, 10),
                (recent, 0, 11),
                (rate, 0, 11),
            ],
        };
        let texts = columns.iter().map(|&(value, decimals, width)| match decimals {
            _ if self.output.csv => format!("{value:.decimals$}"),
            0 if self.output.thousands => format!("{:>width$}", thousands(value)),
            _ => format!("{value:width$.decimals$}"),
        });
        let texts: Vec<_> = texts.collect();
        match self.output.csv {
            true => shown.labels.iter().map(|it| cell(it)).collect::<String>() + &texts.join(","),
            false => format!("{label:10} {}", texts.join(" ")),
        }
    }
}

impl Shown {
    /// Prints without disturbing the progress bar.
    fn above<R>(&self, print: impl FnOnce() -> R) -> R {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    fn say(&self, line: impl Display) -> Result<()> {
        self.above(|| say(line))
    }
}

/// A CSV field and its comma.
fn cell(text: &str) -> String {
    match text.contains([',', '"']) {
        true => format!("\"{}\",", text.replace('"', "\"\"")),
        false => format!("{text},"),
    }
}

fn thousands(value: f64) -> String {
    let digits = format!("{value:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}
