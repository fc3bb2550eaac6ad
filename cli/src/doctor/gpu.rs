//! GPUs, and whether each way to move their memory works.
//!
//! The protocol layer stages what it cannot move directly. So IPC and registration are tried
//! below it, where nothing can fall back.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use ucp::{Config, Context, Endpoint, GpuBuf, MemoryKind, Tag, Worker};
use ucs::{Error, Result, Settings, Status};
use uct::{
    Access, Caps, Found, Identity, Usage,
    gpu::{self, Allocation, Allowed, GpuInfo, Gpus, Pieces, Transfer},
};

use super::{Finding, Level, Link, Report, job::finish};
use crate::{
    gpus::Nearest,
    opened::{Opened, name},
};

const LEN: usize = 1 << 20;

fn pattern() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8).collect()
}

/// Two buffers on one GPU: the pattern, and room for it.
pub struct Sample {
    from: GpuBuf,
    to: GpuBuf,
}

impl Sample {
    pub fn new(device: u32) -> Result<Self> {
        let from = GpuBuf::from_slice(MemoryKind::Cuda, device, &pattern())?;
        Ok(Self { from, to: GpuBuf::allocate(MemoryKind::Cuda, device, LEN)? })
    }

    /// Swaps the pattern with the peer, which does the same, or is this worker.
    pub fn exchange(self, worker: &mut Worker, peer: &Endpoint, limit: Duration) -> Result<()> {
        let (end, receive) = (Instant::now() + limit, worker.tag_recv(Tag(1), self.to));
        finish(worker, peer.tag_send(Tag(1), self.from), end)?;
        verify(&finish(worker, receive, end)?)
    }
}

fn verify(buf: &GpuBuf) -> Result<()> {
    if buf.to_vec()? == pattern() {
        return Ok(());
    }
    Err(Error::new(Status::Protocol, "data arrived damaged"))
}

fn allocation_of(buf: &GpuBuf) -> Result<Allocation> {
    let mut pieces = Pieces::new();
    gpu::locate(buf.as_ptr().addr(), buf.len(), &mut pieces)?;
    let lost = || Error::new(Status::NoDevice, "the driver has lost an allocation");
    pieces.first().and_then(|piece| piece.allocation).ok_or_else(lost)
}

/// The GPUs that a job could use. A host without a driver gets no finding.
pub fn find(settings: &Settings, report: &mut Report) -> Vec<GpuInfo> {
    if !gpu::is_installed() {
        return Vec::new();
    } else if !Allowed::new(settings).copy {
        let note = Finding::new(Level::Note, "gpu", "UCX_TLS forbids GPU buffers");
        report.add(note.fix("to use them, take cuda and cuda_copy out of the list after `^`"));
        return Vec::new();
    }
    gpu::devices().unwrap_or_else(|error| {
        // A login node often has the driver of its cluster's compute nodes.
        let level = if error.status() == Status::NoDevice { Level::Note } else { Level::Warning };
        report.add(Finding::of(level, "gpu", &error.context("no GPU can be used")));
        Vec::new()
    })
}

/// Tries each GPU and its nearest adapter, and leaves out those that do not work.
pub fn check_each(
    gpus: &mut Vec<GpuInfo>,
    settings: &Settings,
    limit: Duration,
    report: &mut Report,
) -> Result<()> {
    if gpus.is_empty() {
        return Ok(());
    }
    let all = uct::survey(&uct::components(), settings)?;
    gpus.retain(|gpu| {
        let title = format!("GPU {} ({}, {})", gpu.number, gpu.name, gpu.pci_address);
        let sample = match Sample::new(gpu.number).and_then(|it| verify(&it.from).map(|()| it)) {
            Ok(sample) => sample,
            Err(error) => {
                report.add(Finding::of(Level::Warning, "gpu", &error.context(title)));
                return false;
            }
        };
        let nearest = Nearest::to(gpu, &all);
        let place = nearest.distance.map(|_| format!("; nearest to it: {nearest}"));
        let cause = format!("{title}: copied 1 MiB each way{}", place.unwrap_or_default());
        report.add(Finding::new(Level::Ok, "gpu", cause));
        if let Some(finding) = check_adapter(gpu, sample, &nearest.found, settings, limit) {
            report.add(finding);
        }
        true
    });
    Ok(())
}

/// Tries the first of these adapters that could move GPU memory.
fn check_adapter(
    gpu: &GpuInfo,
    sample: Sample,
    adapters: &[&Found],
    settings: &Settings,
    limit: Duration,
) -> Option<Finding> {
    let identity = Identity::random().ok()?;
    let is_fit = |it: &Opened| {
        it.usage.contains(Usage::DATA)
            && it.md.attr().reaches_gpus
            && it.iface.attr().caps.contains(Caps::GET_ZCOPY)
    };
    let opened = adapters.iter().filter_map(|it| Opened::new(it, settings, &identity).ok());
    let Opened { transport, device, md, .. } = { opened }.find(is_fit)?;
    let (path, number) = (name(transport, &device), gpu.number);
    let registered = allocation_of(&sample.from).and_then(|allocation| {
        let range = (sample.from.as_ptr().addr(), LEN);
        // SAFETY: the registration is dropped at once, before the memory.
        unsafe { Gpus::shared().register(&*md, range, &allocation, Access::REMOTE_READ) }.map(drop)
    });
    if let Err(error) = registered {
        let error = error.context(format!("{path} will stage the memory of GPU {number}"));
        return Some(Finding::of(Level::Warning, "gpudirect", &error));
    }
    Some(match loop_back(sample, transport, &device, settings, limit) {
        Ok(()) => {
            let cause = format!("{path} registered memory of GPU {number}, and moved 1 MiB of it");
            Finding::new(Level::Ok, "gpudirect", cause)
        }
        Err(error) => {
            let cause = format!(
                "{path} registers memory of GPU {number}, but cannot move it: {}",
                error.cause()
            );
            Finding::new(Level::Warning, "gpudirect", cause).fix(
                "if the path works for host memory, turn off ACS on the PCIe switches between the \
                 two (`lspci -vvv` shows ACSCtl), or boot with iommu=pt",
            )
        }
    })
}

/// Sends the sample to this process through one adapter, with IPC off.
fn loop_back(
    sample: Sample,
    transport: &str,
    device: &str,
    settings: &Settings,
    limit: Duration,
) -> Result<()> {
    let mut config = Config::new(settings.clone());
    config.settings.close_timeout = Duration::from_millis(200);
    let transports = format!("{transport},posix:aux");
    [
        ("TLS", &*transports),
        ("NET_DEVICES", device),
        ("SHM_DEVICES", "all"),
        ("RNDV_THRESH", "auto"),
    ]
    .into_iter()
    .try_for_each(|(name, value)| config.settings.set(name, value))?;
    let mut worker = Worker::new(&Context::new(config)?)?;
    let peer = worker.connect_timeout(&worker.address()?, limit)?;
    sample.exchange(&mut worker, &peer, limit)
}

/// The GPU of this end. Two processes of one host take two, as two ranks would.
pub fn own(gpus: &[GpuInfo], link: &Link) -> Option<u32> {
    let second = gpus.get(1).filter(|_| !link.remote && !link.caller);
    second.or(gpus.first()).map(|gpu| gpu.number)
}

/// An export with the address of its bytes, or the cause and remedy of its failure.
type Offer = Result<(Vec<u8>, u64), (String, Option<String>)>;

/// Has each of two local processes copy from the other's GPU memory.
pub fn check_ipc(
    device: Option<u32>,
    settings: &Settings,
    link: &Link,
    report: &mut Report,
) -> Result<()> {
    let (Some(ours), Some(theirs)) = (device, link.swap::<Option<u32>>(&device)?) else {
        return Ok(());
    };
    if !Allowed::new(settings).ipc {
        let cause = "UCX_TLS leaves out cuda_ipc, so GPU memory passes through the host between local processes";
        report.add(Finding::new(Level::Note, "cuda_ipc", cause).fix("allow cuda in UCX_TLS"));
        return Ok(());
    }
    let (gpus, sample) = (Gpus::shared(), Sample::new(ours));
    let sample = sample.as_ref().map_err(Error::clone);
    let export = sample.clone().and_then(|it| Ok((gpus.export(&allocation_of(&it.from)?)?, it)));
    let offer: Offer = match &export {
        Ok((export, it)) => Ok((export.bytes().into(), it.from.as_ptr().addr() as u64)),
        Err(error) => Err((error.cause().into(), error.remedy().map(String::from))),
    };
    let outcome = link.swap::<Offer>(&offer)?.and_then(|(export, address)| {
        let copied = sample.and_then(|it| fetch(&gpus, &export, address, &it.to));
        copied.map_err(|error| (error.cause().into(), error.remedy().map(String::from)))
    });
    // The other end may still be copying.
    link.swap::<()>(&())?;
    let between = format!("from GPU {theirs} of {} to GPU {ours}", link.name);
    report.add(match outcome {
        Ok(()) => Finding::new(Level::Ok, "cuda_ipc", format!("cuda_ipc: copied 1 MiB {between}")),
        Err((cause, remedy)) => {
            let cause =
                format!("cuda_ipc cannot copy {between}, so messages will be staged: {cause}");
            Finding { remedy, ..Finding::new(Level::Warning, "cuda_ipc", cause) }
        }
    });
    Ok(())
}

fn fetch(gpus: &Gpus, export: &[u8], address: u64, to: &GpuBuf) -> Result<()> {
    let owner = allocation_of(to)?.owner;
    let import = gpus.import(owner, export)?;
    let outside = || Error::new(Status::Protocol, "the address lies outside the exported memory");
    let from = import.locate(address, to.len()).ok_or_else(outside)?;
    // SAFETY: both ranges are GPU memory of that length, which is held until the copy has ended.
    unsafe { gpus.copy(owner, &[Transfer { to: to.as_ptr().addr(), from, len: to.len() }]) }?;
    verify(to)
}
