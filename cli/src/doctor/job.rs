//! The last check: what a job would do, with the user's settings and the library's own choices.

use std::time::{Duration, Instant};

use ucp::{Config, Context, Endpoint, Request, Tag, Worker};
use ucs::{Error, Result, Settings, Status};

use super::{Finding, Level, Link, Report, gpu::Sample};
use crate::opened::name;

pub fn check(settings: Settings, gpu: Option<u32>, link: &Link, report: &mut Report) -> Result<()> {
    let mut config = Config::new(settings);
    config.settings.close_timeout = Duration::from_millis(200);
    let mut worker = Context::new(config).and_then(|context| Worker::new(&context));
    let address = worker.as_ref().ok().and_then(|worker| worker.address().ok());
    let theirs: Option<Vec<u8>> = link.swap(&address)?;
    let outcome = match (&mut worker, theirs) {
        (Err(error), _) => Err(error.clone()),
        (_, None) => {
            Err(Error::new(Status::NoDevice, format!("{} cannot make a worker", link.name)))
        }
        // A path that drops packets is given up only after some time.
        (Ok(worker), Some(address)) => exchange(worker, &address, link.limit() / 2),
    };
    // The peer may still need this worker, which its stand-in serves.
    let sample = gpu.filter(|_| outcome.is_ok()).map(Sample::new);
    let is_ready = matches!(sample, Some(Ok(_))).then_some(true);
    let both_are = link.swap::<Option<bool>>(&is_ready)?.and(is_ready).is_some();
    let on_gpu = match (sample, &mut worker, &outcome) {
        (Some(Ok(sample)), Ok(worker), Ok((endpoint, _))) if both_are => {
            let exchanged = sample.exchange(worker, endpoint, link.limit() / 2);
            link.swap::<()>(&())?;
            Some(exchanged)
        }
        (sample, ..) => sample.and_then(Result::err).map(Err),
    };
    report.add(match outcome {
        Ok((_, lanes)) => {
            Finding::new(Level::Ok, "job", format!("a job reaches {} over {lanes}", link.name))
        }
        Err(error) => Finding::of(Level::Failure, "job", &error.context("a job would fail")),
    });
    match on_gpu {
        Some(Ok(())) => {
            let cause = format!("a job moves GPU memory to and from {}", link.name);
            report.add(Finding::new(Level::Ok, "gpu", cause));
        }
        Some(Err(error)) => {
            let error = error.context("a job with GPU buffers would fail");
            report.add(Finding::of(Level::Warning, "gpu", &error));
        }
        None => {}
    }
    Ok(())
}

/// Swaps a large tagged message, and names the lanes.
fn exchange(worker: &mut Worker, address: &[u8], limit: Duration) -> Result<(Endpoint, String)> {
    let end = Instant::now() + limit;
    let message: Vec<u8> = (0..1 << 20).map(|at| (at % 251) as u8).collect();
    let receive = worker.tag_recv(Tag(0), vec![0; message.len()]);
    let endpoint = worker.connect_timeout(address, limit)?;
    worker.wait(endpoint.flush()).result?;
    let mut lanes: Vec<_> = (endpoint.info()?.lanes.into_iter())
        .map(|lane| (name(&lane.transport, &lane.device), lane.role))
        .collect();
    lanes.dedup_by(|next, first| next.0 == first.0);
    let message = finish(worker, endpoint.tag_send(Tag(0), message), end)?;
    if finish(worker, receive, end)? != message {
        return Err(Error::new(Status::Protocol, "a message arrived damaged"));
    }
    let lanes: Vec<_> = lanes.iter().map(|(lane, role)| format!("{lane} ({role})")).collect();
    Ok((endpoint, lanes.join(", ")))
}

pub fn finish<T, B>(worker: &mut Worker, mut request: Request<T, B>, end: Instant) -> Result<B> {
    let done = worker.wait_timeout(&mut request, end.saturating_duration_since(Instant::now()));
    let stalled = || {
        Error::new(Status::TimedOut, "a large message stalls")
            .with_remedy("leave the paths that fail out of UCX_NET_DEVICES")
    };
    done.ok_or_else(stalled)?.into_result().map(|(_, bytes)| bytes)
}
