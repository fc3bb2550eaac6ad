//! Runs the contestants in turn, each in two fresh processes, and prints the table.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::{Args, Result};

/// Each with the length of its payloads, and the calls that are open at a time.
const LOADS: [(&str, usize, usize); 4] =
    [("64/64", 64, 64), ("64/1", 64, 1), ("1M/8", 1 << 20, 8), ("1M/1", 1 << 20, 1)];
/// Each with its `UCX_TLS`. The first is what the others are compared with.
const CONTESTANTS: [(&str, &str); 3] = [("tonic", "tcp"), ("rucx", "tcp"), ("rucx", "sm")];

pub fn compare(args: &Args) -> Result<()> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let (model, count) =
        (model.map_or("", |it| it.1.trim()), std::thread::available_parallelism()?);
    println!("{count} CPUs: {model}. Medians of {} rounds, and ratios' quartiles.\n", args.rounds);
    println!("| Row | tonic | rucx on TCP | Ratio | rucx on shared memory | Ratio |");
    println!("|---|---|---|---|---|---|");
    for scheduler in ["multi", "single"] {
        for (load, len, tasks) in LOADS {
            let name = format!("{scheduler}/{load}");
            if name.contains(&args.rows) {
                println!("| `{name}` | {} |", row(args, scheduler, len, tasks)?.join(" | "));
            }
        }
    }
    Ok(())
}

fn row(args: &Args, scheduler: &str, len: usize, tasks: usize) -> Result<Vec<String>> {
    let mut rounds = vec![[0.0; CONTESTANTS.len()]; args.rounds.into()];
    for (number, rates) in rounds.iter_mut().enumerate() {
        for turn in (number..).take(rates.len()).map(|turn| turn % CONTESTANTS.len()) {
            rates[turn] = run(args, CONTESTANTS[turn], scheduler, len, tasks)?;
        }
    }
    let mut cells = Vec::new();
    for which in 0..CONTESTANTS.len() {
        let [_, rate, _] = quartiles(rounds.iter().map(|rates| rates[which]));
        cells.push(match (len, tasks) {
            (1024.., _) => format!("{:.2} GB/s", 2.0 * len as f64 * rate / 1e9),
            (_, 1) => format!("{:.1} µs", 1e6 / rate),
            _ => format!("{:.0}k/s", rate / 1e3),
        });
        let [low, ratio, high] = quartiles(rounds.iter().map(|rates| rates[which] / rates[0]));
        cells.extend((which > 0).then(|| format!("{ratio:.1}x ({low:.1}–{high:.1})")));
    }
    Ok(cells)
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [last / 4, last / 2, last - last / 4].map(|place| values[place])
}

/// The calls a second.
fn run(
    args: &Args,
    (library, transports): (&str, &str),
    scheduler: &str,
    len: usize,
    tasks: usize,
) -> Result<f64> {
    let side = |name| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--millis", &args.millis.to_string(), name, library, scheduler]);
        command.envs([("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")]);
        command.stdout(Stdio::piped()).stderr(Stdio::inherit());
        std::io::Result::Ok(command)
    };
    let (mut server, mut address) = (side("serve")?.stdin(Stdio::piped()).spawn()?, String::new());
    BufReader::new(server.stdout.take().expect("it is piped")).read_line(&mut address)?;
    let client =
        side("call")?.args([address.trim(), &len.to_string(), &tasks.to_string()]).output();
    // This closes its input.
    let (served, client) = (server.wait()?, client?);
    if !(served.success() && client.status.success()) {
        return Err(format!("a run of {library} has failed").into());
    }
    Ok(String::from_utf8(client.stdout)?.trim().parse()?)
}
