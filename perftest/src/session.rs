//! The life of a client or a server: meeting, one test after another, and leaving.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
    sync::{Arc, atomic::AtomicUsize},
    thread,
};

use nix::{
    sys::signal::{SigSet, Signal, raise},
    unistd::{AccessFlags, access},
};
use ucs::{Error, Result, Settings, Status};

use crate::{
    args::{Args, Flags},
    catalog::{Layer, Shape},
    cpu,
    drive::{End, Job},
    link::{Link, Message},
    meet::{self, Peer},
    meter::Measured,
    params::{Params, usage},
    plan::{self, Plan, Step},
    plot::{self, Panel},
    report::{self, Report},
};

struct Session {
    settings: Settings,
    link: Arc<Link>,
    end: End,
    near: bool,
}

pub fn client(args: &Args, settings: Settings) -> Result<()> {
    let Plan { steps, skipped, ignored } = plan::plan(args)?;
    args.output.plot.as_deref().map_or(Ok(()), check_plot)?;
    let remark = |text: &dyn Display| {
        if !args.is_quiet() {
            let _nowhere_else = writeln!(io::stderr(), "{text}");
        }
    };
    ignored.iter().for_each(|flag| remark(flag));
    skipped
        .iter()
        .for_each(|reason| remark(&format_args!("Skipped {}", ucs::log::one_line(reason))));
    let threads = steps.iter().map(|step| step.params.threads).max().unwrap_or(1);
    let (mut peer, mut spawned) = (None, None);
    if args.local {
        let [ours, theirs] = cpu::split(args.cpus.as_deref(), threads);
        cpu::pin(&theirs)?;
        (peer, spawned) = Some(meet::spawn()?).unzip();
        cpu::pin(&ours)?;
    } else {
        cpu::pin(args.cpus.as_deref().unwrap_or_default())?;
    }
    if let Some(host) = &args.server {
        peer = Some(meet::connect(host, args.port, args.ipv6)?);
    }
    let session = Session::new(settings, peer, End::Client, true)?;
    let report = Report::new(args.output.clone(), args.batch.clone(), &steps);
    let mut panels = [Panel::new("Latency", "microseconds"), Panel::new("Bandwidth", "MiB/s")];
    let mut has_run = false;
    let result = steps.iter().enumerate().try_for_each(|(index, step)| {
        report.begin(step, index, steps.len());
        session.link.send(0, &Message::Test(Box::new(step.params.flags.clone())))?;
        let measured = match session.run(&step.params, Some(&report))? {
            Ok(measured) => measured,
            Err(reason) if step.names.is_empty() => return Err(reason),
            Err(reason) if !has_run && index + 1 == steps.len() => {
                return Err(reason.context(step.names.join("/")).context("no line can run"));
            }
            Err(reason) => {
                report.clear();
                remark(&format_args!("Skipped {}: {reason}", step.names.join("/")));
                return Ok(());
            }
        };
        has_run = true;
        add_point(&mut panels, step, &measured);
        report.result(step, &measured)
    });
    report.clear();
    let result = result.and_then(|()| session.link.send(0, &Message::End));
    let result = result.map_err(|error| session.link.fail(error));
    // What was measured before a failure or an interruption is still drawn.
    let drawn = args.output.plot.as_deref().map_or(Ok(()), |path| plot::write(path, &panels));
    result.and(drawn)?;
    spawned.map_or(Ok(()), meet::Spawned::wait)
}

/// Finds out before the tests, rather than after, that their plot has nowhere to go.
fn check_plot(path: &Path) -> Result<()> {
    let refuse = |why: &str| usage(format!("--plot {}: {why}", path.display()));
    if !path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg")) || path.is_dir() {
        return Err(refuse("name a file that ends in .svg"));
    }
    let folder = path.parent().filter(|it| *it != "").unwrap_or(Path::new("."));
    access(if path.exists() { path } else { folder }, AccessFlags::W_OK)
        .map_err(|errno| refuse(errno.desc()))
}

fn add_point([latency, bandwidth]: &mut [Panel; 2], step: &Step, measured: &Measured) {
    let Params { test, size, .. } = step.params;
    let name = match &step.names[..] {
        // Without a sweep it is the last batch file that varies the size.
        [outer @ .., _] if !step.swept && !outer.is_empty() => outer.join("/"),
        names @ [_, ..] if step.swept => names.join("/"),
        _ => test.name.into(),
    };
    if test.shape != Shape::Flood {
        latency.add(&name, size, measured.mean);
    }
    if test.shape != Shape::PingPong {
        bandwidth.add(&name, size, report::mib_per_s(size, measured.rate));
    }
}

pub fn server(args: &Args, settings: Settings) -> Result<()> {
    // The client's flags decide the tests, but a mistake in ours is still worth saying.
    if args.flags.test.is_some() || !args.batch.is_empty() {
        plan::plan(args)?;
    }
    crate::params::refuse_missing_features(&args.flags)?;
    cpu::pin(args.cpus.as_deref().unwrap_or_default())?;
    let peer = if args.spawned { meet::parent()? } else { meet::accept(args.port, args.ipv6)? };
    let session = Session::new(settings, Some(peer), End::Server, !args.spawned)?;
    let serve = || loop {
        let mut flags: Flags = match session.link.recv(0)? {
            Message::Test(flags) => *flags,
            Message::End => return Ok(()),
            _ => return Err(session.link.confused()),
        };
        if Params::new(flags.clone())?.test.layer != Layer::Ucp {
            flags.device = args.flags.device.clone().or(flags.device);
        }
        let params = Params::new(flags)?;
        if !args.spawned {
            report::describe(&params)?;
        }
        let _the_client_reports_it = session.run(&params, None)?;
    };
    serve().map_err(|error| session.link.fail(error))
}

impl Session {
    /// The server of `--local` leaves Ctrl-C to its client, and is not `interruptible`.
    fn new(settings: Settings, peer: Option<Peer>, end: End, interruptible: bool) -> Result<Self> {
        // Threads inherit the mask, so this comes before any is started.
        let mut signals = SigSet::from(Signal::SIGINT);
        if interruptible {
            signals.add(Signal::SIGTERM);
        }
        signals.thread_block().map_err(|errno| Error::os("block signals", errno))?;
        let (link, end, near) = match peer {
            Some(peer) => (Link::new(peer.socket, peer.name)?, end, peer.on_this_host),
            None => (Arc::default(), End::Both, true),
        };
        if interruptible {
            let link = Arc::clone(&link);
            let watch = move || -> nix::Result<()> {
                signals.wait()?;
                link.fail(Error::new(Status::Canceled, "interrupted"));
                // A second signal has its usual effect.
                let again = signals.wait()?;
                signals.thread_unblock().and_then(|()| raise(again))
            };
            thread::Builder::new().spawn(watch).map_err(|it| Error::os("start a thread", it))?;
        }
        Ok(Self { settings, link, end, near })
    }

    fn run(&self, params: &Params, report: Option<&Report>) -> Result<Result<Measured>> {
        let (settings, link, end, near) = (&self.settings, &*self.link, self.end, self.near);
        let warming = &AtomicUsize::new(params.threads);
        let run = move |thread| {
            let job = Job { params, settings, link, end, near, thread, warming, report };
            params.test.layer.run(&job).map_err(|error| link.fail(error))
        };
        let results = thread::scope(|scope| {
            let start = |index| {
                let started = thread::Builder::new().spawn_scoped(scope, move || run(index));
                started.map_err(|error| link.fail(Error::os("start a thread", error)))
            };
            let others = (1..params.threads).map(start).collect::<Result<Vec<_>>>()?;
            let first = run(0);
            let others = others.into_iter().map(|other| other.join().expect("a thread panicked"));
            [first].into_iter().chain(others).collect::<Result<Vec<_>>>()
        });
        link.clear_wakers();
        Ok(results?.into_iter().collect::<Result<Vec<_>>>().map(|all| Measured::combine(&all)))
    }
}
