//! The tests of the direct path.
#![allow(unsafe_code)]

use std::{any::Any, os::fd::AsFd, sync::Arc};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ucs::{Doorbell, Error, Result, Status};
use uct::{
    Access, Armed, Refused,
    direct::{self, Endpoint, Need, Offer, Path, PeerId, RegionId, RemoteRegion},
};

use crate::{
    buffer::Buffers,
    catalog::Op,
    cpu::Pace,
    drive::{Job, Side},
    meter::{Lane, Measured, Route},
    params::{Layout, usage},
};

/// The contexts of operations.
const SENT: u32 = 0;
const RECEIVED: u32 = 1;
const ALIGN: usize = 64;

/// A buffer of the test: its region, and where in that it starts.
#[derive(Clone, Copy)]
struct Place(RegionId, usize);

struct Direct<'a> {
    endpoint: Endpoint,
    peer: PeerId,
    local: Place,
    exposed: Place,
    /// The other end's exposed buffer, and where in its region that starts.
    remote: (RemoteRegion, u64),
    inline: bool,
    window: usize,
    in_flight: usize,
    receives_posted: usize,
    delivered: u64,
    expected: u64,
    /// Empty messages that have not been awaited yet.
    acks: u64,
    /// Rings when the link has news.
    bell: Arc<Doorbell>,
    pace: Pace<'a>,
    buffers: &'a Buffers,
    offer: Offer,
    job: &'a Job<'a>,
}

pub fn run(job: &Job<'_>) -> Result<Measured> {
    let (params, offer) = (job.params, choose(job)?);
    let mut endpoint = Endpoint::open(&offer.device, job.settings)?;
    let (limits, puts) = (endpoint.limits(), params.test.op == Op::Put);
    let inline =
        !puts && params.layout.map_or(params.size <= limits.inline, |it| it == Layout::Short);
    let (kind, limit) = match (puts, inline) {
        (true, _) => ("write", limits.write),
        (false, true) => ("inline send", limits.inline),
        (false, false) => ("send", limits.message),
    };
    if params.layout.is_some_and(|layout| layout != Layout::Zcopy && !inline) {
        return Err(usage("the direct path copies only short sends").with_remedy("use -D zcopy"));
    }
    if params.size > limit {
        return Err(usage(format!(
            "a direct {kind} on {} takes at most {limit} bytes",
            offer.device
        )));
    }

    let mut places = Vec::new();
    let access = if puts { Access::REMOTE_WRITE } else { Access::LOCAL_WRITE };
    let allocate = |len| -> Result<(*mut u8, Box<dyn Any>)> {
        let region = endpoint.register(vec![0; len + ALIGN], access)?;
        let start = endpoint.bytes_mut(region).as_ptr();
        let padding = start.addr().wrapping_neg() % ALIGN;
        places.push(Place(region, padding));
        Ok((start.wrapping_add(padding), Box::new(())))
    };
    // SAFETY: the endpoint keeps the bytes in place, and is dropped only after the test.
    let buffers = unsafe { Buffers::new(params, allocate)? };
    let (local, exposed) = (places[0], places[1]);

    let name = format!("{}:{}", ucs::log::host_name(), std::process::id());
    let card = (name, endpoint.address(), endpoint.key(exposed.0)?, exposed.1 as u64);
    let (name, address, key, padding) = job.link.swap(job.thread, card)?;
    let bell = Arc::new(Doorbell::new()?);
    let rope = Arc::clone(&bell);
    job.link.add_waker(move || rope.ring());
    let mut side = Direct {
        peer: endpoint.add_peer(&address, &name)?,
        endpoint,
        local,
        exposed,
        remote: (RemoteRegion::parse(&key)?, padding),
        inline,
        // Messages are verified by their order, which holds only if one is in flight at a time.
        window: if params.flags.verify && !puts { 1 } else { params.window.min(limits.sends) },
        in_flight: 0,
        receives_posted: 0,
        delivered: 0,
        expected: 0,
        acks: 0,
        bell,
        pace: Pace::new(job.link),
        buffers: &buffers,
        offer,
        job,
    };
    (0..if puts { 0 } else { limits.receives }).try_for_each(|_| side.post_receive())?;
    // A write needs both ends to have added each other.
    job.link.swap(job.thread, ())?;
    job.drive(&mut side, &buffers)
}

fn choose(job: &Job<'_>) -> Result<Offer> {
    let (test, flags) = (job.params.test, &job.params.flags);
    let need = if test.op == Op::Put { Need::WRITE } else { Need::MSG };
    let mut settings = job.settings.clone();
    if let Some(transport) = &flags.transport {
        settings.set("TLS", transport)?;
    }
    if let Some(device) = &flags.device {
        let port = if device.contains(':') { "" } else { ":1" };
        settings.set("NET_DEVICES", &format!("{device}{port}"))?;
    }
    let found = direct::query(need, &settings)?.into_iter().find(|it| it.path == Path::Direct);
    found.ok_or_else(|| {
        let (name, need) = (test.name, if test.op == Op::Put { "write" } else { "msg" });
        let cause =
            format!("no device that -x, -d, UCX_TLS and UCX_NET_DEVICES allow can run {name}");
        Error::new(Status::Unsupported, cause).with_remedy(format!(
            "it needs a direct offer in `rucx info --need {need}`, which only an EFA makes"
        ))
    })
}

#[cold]
fn refused(why: Refused) -> Error {
    Error::new(Status::Io, format!("the direct path refused an operation: {why:?}"))
}

impl Direct<'_> {
    /// Receives take the slots in turn, as the messages of `--verify` do.
    #[inline(always)]
    fn post_receive(&mut self) -> Result<()> {
        let (Place(region, padding), params) = (self.exposed, self.job.params);
        let slot = if params.slots == 1 { 0 } else { self.receives_posted % params.slots };
        let start = padding + self.buffers.exposed.offset(slot);
        self.receives_posted += 1;
        self.endpoint.receive(region, start..start + params.size, RECEIVED).map_err(refused)
    }

    #[inline(always)]
    fn until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        while !done(self) {
            self.turn()?;
        }
        Ok(())
    }

    fn sleep(&mut self) -> Result<()> {
        self.job.link.check()?;
        let limit = match self.endpoint.arm() {
            Armed::Yes => PollTimeout::NONE,
            Armed::Poll => PollTimeout::from(1_u8),
            Armed::Busy => return Ok(()),
        };
        let fds = [Some(self.bell.as_fd()), self.endpoint.event_fd()].into_iter().flatten();
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        if poll(&mut fds, limit).is_ok() && fds[0].any() == Some(true) {
            self.bell.take();
        }
        Ok(())
    }
}

impl Side for Direct<'_> {
    #[inline(always)]
    fn send(&mut self, slot: usize, _: u64) -> Result<()> {
        self.until(|side| side.in_flight < side.window)?;
        let (Place(region, padding), params) = (self.local, self.job.params);
        let offset = self.buffers.local.offset(slot);
        let range = padding + offset..padding + offset + params.size;
        self.in_flight += 1;
        if params.test.op == Op::Put {
            let remote = (&self.remote.0, self.remote.1.wrapping_add(offset as u64));
            self.endpoint.write(self.peer, (region, range), remote, SENT)
        } else if self.inline {
            let data = self.buffers.local.span(slot);
            // SAFETY: only this thread writes the local buffer of a test that sends messages.
            let data = unsafe { std::slice::from_raw_parts(data.as_ptr(), data.len()) };
            self.endpoint.send_inline(self.peer, data, SENT)
        } else {
            self.endpoint.send(self.peer, region, range, SENT)
        }
        .map_err(refused)
    }

    #[inline(always)]
    fn recv(&mut self, _: usize) -> Result<()> {
        self.expected += 1;
        Ok(())
    }

    fn await_sends(&mut self) -> Result<()> {
        self.until(|side| side.in_flight == 0)
    }

    #[inline(always)]
    fn await_recvs(&mut self) -> Result<()> {
        self.until(|side| side.delivered >= side.expected)
    }

    fn flush(&mut self) -> Result<()> {
        self.await_sends()
    }

    fn ack(&mut self) -> Result<()> {
        self.in_flight += 1;
        self.endpoint.send_inline(self.peer, &[], SENT).map_err(refused)
    }

    fn await_ack(&mut self) -> Result<()> {
        self.until(|side| side.acks > 0)?;
        self.acks -= 1;
        Ok(())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<bool> {
        let Some(completion) = self.endpoint.poll() else { return Ok(false) };
        let len = completion.result?;
        if completion.context == SENT {
            self.in_flight -= 1;
        } else {
            *(if len == 0 { &mut self.acks } else { &mut self.delivered }) += 1;
            self.post_receive()?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn turn(&mut self) -> Result<()> {
        let found = self.progress()?;
        if !found && self.job.params.sleep {
            return self.sleep();
        }
        self.pace.polled(found)
    }

    fn route(&mut self) -> Result<Route> {
        let role = if self.job.params.test.op == Op::Put { "rma" } else { "am" }.into();
        let Offer { transport, device, .. } = self.offer.clone();
        let layout = if self.inline { Layout::Short } else { Layout::Zcopy };
        let lanes = vec![Lane { role, transport: transport.into(), device }];
        Ok(Route { lanes, protocol: layout.name().into() })
    }
}
