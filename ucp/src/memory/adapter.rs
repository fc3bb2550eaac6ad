//! The adapter that runs a context's 64-bit atomics, where `UCX_ATOMIC_MODE` asks for one.
//!
//! Most adapters' atomics are atomic only against each other. So whatever reaches a word in any
//! other way is run here through a connection of that adapter to itself, and the operations that
//! it lacks are made of compare-and-swap.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use ucs::{
    Error, Result, Span, Status,
    log::{Level, once},
    settings::AtomicMode,
};
use uct::{
    Atomic, AtomicOp, Caps, EpId, Event, Flow, Identity, Iface, Md, Medium, Memory, Peer, Posted,
    Refused, Remote, Sink, Token, Usage, Width,
};

use super::{Context, domains::Domain};

/// An operation takes microseconds. A device that has not answered in this time never will.
const LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Adapter {
    pub domain: usize,
    name: String,
    md: Arc<dyn Md>,
    /// `None` from a failure until the next atomic, which connects again.
    loopback: Mutex<Option<Loopback>>,
}

struct Loopback {
    iface: Box<dyn Iface>,
    ep: EpId,
}

/// The end of the one operation in flight.
#[derive(Default)]
struct Outcome(Option<Result<u64>>);

impl Sink for Outcome {
    fn am(&mut self, _: EpId, _: u8, _: Span<'_>) -> Flow {
        Flow::More
    }

    fn event(&mut self, event: Event) {
        if let Event::Completed(_, result) = event {
            self.0 = Some(result);
        }
    }
}

impl Adapter {
    /// The best of the open adapters that have atomics, or `None` if the processors are to run
    /// them. That is so too if the best one's are atomic against those. For GPU memory there is no
    /// such choice.
    pub fn choose(context: &Context, is_for_gpu: bool) -> Option<Arc<Self>> {
        let (domains, mode) = (&context.0.domains, context.settings().atomic_mode);
        if mode == AtomicMode::Cpu && !is_for_gpu {
            return None;
        }
        let is_adapter = |&(index, domain): &(usize, &Domain)| {
            domains.medium(index) == Medium::Rdma && domain.usage.contains(Usage::DATA)
        };
        for (index, domain) in domains.best_first().filter(is_adapter) {
            match Loopback::open(&*domain.md, is_for_gpu) {
                Ok(loopback) => {
                    let (name, md) = (domain.resource.to_string(), Arc::clone(&domain.md));
                    let loopback = Mutex::new(Some(loopback?));
                    return Some(Arc::new(Self { domain: index, name, md, loopback }));
                }
                Err(error) if error.status() == Status::Unsupported => {}
                Err(error) => ucs::log!(Warn, "{} cannot run atomics: {error}", domain.resource),
            }
        }
        if mode == AtomicMode::Device && !is_for_gpu {
            let why = "no adapter in use has atomics, so the processors run them";
            once(Level::Warn, format_args!("UCX_ATOMIC_MODE=device: {why}"));
        }
        None
    }

    /// Runs a 64-bit atomic on an aligned word of `memory`, and gives the earlier value.
    pub fn run(&self, memory: &Memory, address: u64, atomic: Atomic) -> Option<u64> {
        let key = self.md.unpack(memory.key()).ok()?;
        let mut loopback = self.loopback.lock().unwrap_or_else(PoisonError::into_inner);
        if loopback.is_none() {
            *loopback = Loopback::open(&*self.md, true).ok()?;
        }
        let found = loopback.as_mut()?.apply(atomic, Remote { address, key: &key });
        if let Err(error) = &found {
            *loopback = None;
            let (name, outcome) = (&self.name, "which may or may not have run");
            ucs::log!(
                Error,
                "{name} has failed an atomic, {outcome}, and others are refused until it works again: {error}"
            );
        }
        found.ok()
    }
}

impl Loopback {
    /// `None` if the device's atomics need none.
    fn open(md: &dyn Md, is_for_gpu: bool) -> Result<Option<Self>> {
        let identity = Identity::random()?;
        let mut iface = md.open_iface(&identity)?;
        if !iface.attr().caps.contains(Caps::ATOMIC_BASIC | Caps::CONNECT_TO_EP) {
            return Err(Error::new(Status::Unsupported, "it has no atomics"));
        } else if iface.attr().caps.contains(Caps::ATOMIC_CPU) && !is_for_gpu {
            return Ok(None);
        }
        let (address, (ep, near), (other, far)) =
            (iface.address(), iface.create_ep()?, iface.create_ep()?);
        let itself = Peer { identity: &identity, address: &address, name: "this process" };
        iface.connect_ep(ep, itself, &far)?;
        iface.connect_ep(other, itself, &near)?;
        Ok(Some(Self { iface, ep }))
    }

    fn apply(&mut self, atomic: Atomic, at: Remote<'_>) -> Result<u64> {
        // A wrong guess changes nothing, and tells the value.
        let mut guess = 0;
        loop {
            let new = match atomic.op {
                AtomicOp::Add | AtomicOp::CompareSwap => return self.post(atomic, at),
                AtomicOp::And => guess & atomic.value,
                AtomicOp::Or => guess | atomic.value,
                AtomicOp::Xor => guess ^ atomic.value,
                AtomicOp::Swap => atomic.value,
            };
            let found = self.post(Atomic::compare_swap(Width::U64, guess, new), at)?;
            if std::mem::replace(&mut guess, found) == found {
                return Ok(found);
            }
        }
    }

    /// Posts an operation that the device has, and waits for it.
    fn post(&mut self, atomic: Atomic, at: Remote<'_>) -> Result<u64> {
        let (start, mut outcome, mut is_posted) = (Instant::now(), Outcome::default(), false);
        while start.elapsed() < LIMIT {
            if !is_posted {
                match self.iface.atomic(self.ep, atomic, at, Some(Token(0))) {
                    Ok(Posted::Done(found)) => return Ok(found),
                    Ok(Posted::Pending) => is_posted = true,
                    Err(Refused::Full) => {}
                    Err(_) => {
                        return Err(Error::new(Status::Io, "its connection to itself has ended"));
                    }
                }
            }
            self.iface.progress(&mut outcome);
            if let Some(result) = outcome.0.take() {
                return result;
            }
            // A device in software needs the processor to answer.
            std::thread::yield_now();
        }
        Err(Error::new(Status::TimedOut, format!("it has not answered itself within {LIMIT:?}")))
    }
}
