//! A transport that passes everything on to a real one, and counts the bytes that each device takes.
//!
//! It has only the job's devices, and each of them reaches only the peer's at the same place in the
//! job. So on one host nothing crosses from one adapter to another, which would take a cable.
#![allow(unsafe_code)]
// A method that fell back to its default would change what is tested.
#![warn(clippy::missing_trait_methods)]

use std::{
    ops::RangeInclusive,
    os::fd::BorrowedFd,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use ucs::{Error, Result, Settings, Span, SpanMut, Status, engine::Seat};
use uct::{
    Access, Armed, Atomic, Attachment, Component, Device, EpId, Identity, Iface, IfaceAttr,
    LocalKey, Md, MdAttr, Medium, Memory, Peer, Placement, Posted, Refused, Remote, Rkey, Sink,
    Token,
};

/// How a device carries bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Send,
    Write,
    Read,
    Atomic,
}

/// The bytes that one device has taken, by [`Way`].
pub type Reading = [usize; 4];

#[derive(Default)]
struct Counters {
    bytes: [AtomicUsize; 4],
    /// The first registration that the limit on locked memory has refused.
    refusal: OnceLock<String>,
}

pub struct Metered {
    real: Arc<dyn Component>,
    devices: Vec<(String, Arc<Counters>)>,
}

impl Metered {
    pub fn new(transport: &str, devices: &[String]) -> Result<Arc<Self>> {
        let devices = devices.iter().map(|name| (name.clone(), Arc::default())).collect();
        Ok(Arc::new(Self { real: super::facts::component(transport)?, devices }))
    }

    /// The first registration that the limit on locked memory has refused a device.
    pub fn refusal(&self) -> Option<String> {
        self.devices.iter().find_map(|(_, it)| it.refusal.get().cloned())
    }

    /// What each device has taken since the last call.
    pub fn take(&self) -> Vec<Reading> {
        self.devices
            .iter()
            .map(|(_, it)| it.bytes.each_ref().map(|it| it.swap(0, Relaxed)))
            .collect()
    }
}

// SAFETY: it passes every call on to a transport that keeps the rules.
unsafe impl Component for Metered {
    fn name(&self) -> &'static str {
        self.real.name()
    }

    fn medium(&self) -> Medium {
        self.real.medium()
    }

    /// It asks nothing of the others, one of which may hang.
    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(self.devices.iter().map(|(name, _)| Device::new(name, None)).collect())
    }

    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        let place = self.devices.iter().position(|(name, _)| name == device).expect("it is listed");
        let (real, counters) = (self.real.open(device, settings)?, self.devices[place].1.clone());
        Ok(Arc::new(Meter { real, place: place as u8, counters }))
    }
}

/// A domain or an interface.
struct Meter<T> {
    real: T,
    /// The device's place in the job. It is the first byte of the address.
    place: u8,
    counters: Arc<Counters>,
}

impl<T> Meter<T> {
    fn around(&self, real: Box<dyn Iface>) -> Box<dyn Iface> {
        Box::new(Meter { real, place: self.place, counters: self.counters.clone() })
    }

    fn count<R>(&self, way: Way, len: usize, posted: Result<R, Refused>) -> Result<R, Refused> {
        posted.inspect(|_| _ = self.counters.bytes[way as usize].fetch_add(len, Relaxed))
    }

    fn partner<'a>(&self, peer: Peer<'a>) -> Result<Peer<'a>> {
        let address = peer.address.strip_prefix(&[self.place]);
        let other = || Error::new(Status::Unreachable, "the self-test pairs it with another");
        Ok(Peer { address: address.ok_or_else(other)?, ..peer })
    }
}

/// Methods that only call the real one's.
macro_rules! pass_on {
    ($(fn $name:ident(&self $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self $(, $arg: $type)*) $(-> $result)? { self.real.$name($($arg),*) }
    )*};
    ($(fn $name:ident(&mut self $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $arg: $type)*) $(-> $result)? { self.real.$name($($arg),*) }
    )*};
}

/// Methods that also count so many bytes, if the real one accepts them.
macro_rules! count {
    ($($way:ident, $len:expr, fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($arg: $type),*) -> Result<$result, Refused> {
            let (len, posted) = ($len, self.real.$name($($arg),*));
            self.count(Way::$way, len, posted)
        }
    )*};
}

impl Md for Meter<Arc<dyn Md>> {
    pass_on! {
        fn attr(&self) -> MdAttr;
        fn paths(&self) -> u8;
        fn allocate(&self, len: usize, at: Option<Placement>, access: Access) -> Result<Memory>;
        fn unpack(&self, key: &[u8]) -> Result<Rkey>;
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        self.real.open_iface(identity).map(|real| self.around(real))
    }

    fn open_seated(&self, identity: &Identity, seat: Seat) -> Result<Box<dyn Iface>> {
        self.real.open_seated(identity, seat).map(|real| self.around(real))
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        // SAFETY: the caller's duties are the same.
        let memory = unsafe { self.real.register(address, len, access) };
        let refusal = memory.as_ref().err().filter(|it| super::facts::is_over_memlock(it));
        refusal.inspect(|it| _ = self.counters.refusal.set(it.to_string()));
        memory
    }

    unsafe fn register_gpu(
        &self,
        address: usize,
        len: usize,
        dmabuf: Option<uct::gpu::DmaBuf<'_>>,
        access: Access,
    ) -> Result<Memory> {
        // SAFETY: as above.
        unsafe { self.real.register_gpu(address, len, dmabuf, access) }
    }

    unsafe fn guard(&self, address: *mut u8, len: usize) -> Option<Memory> {
        // SAFETY: as above.
        unsafe { self.real.guard(address, len) }
    }
}

impl Iface for Meter<Box<dyn Iface>> {
    pass_on! {
        fn attr(&self) -> &IfaceAttr;
        fn attachment(&self) -> Option<Attachment>;
        fn control_fd(&self) -> Option<BorrowedFd<'_>>;
        fn event_fd(&self) -> Option<BorrowedFd<'_>>;
        fn retransmits(&self) -> u64;
        fn is_encrypted(&self, ep: EpId) -> bool;
        fn writes_in_doubt(&self, ep: EpId) -> usize;
    }

    pass_on! {
        fn create_ep(&mut self) -> Result<(EpId, Vec<u8>)>;
        fn create_rail(&mut self) -> Result<(EpId, Vec<u8>)>;
        fn close(&mut self, ep: EpId);
        fn sever(&mut self, ep: EpId, token: Token) -> Posted;
        fn set_patience(&mut self, ep: EpId, patience: std::time::Duration);
        fn put_guarded(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> bool;
        fn get_guarded(&mut self, ep: EpId, into: SpanMut<'_>, from: Remote<'_>) -> bool;
        fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused>;
        fn fence(&mut self, ep: EpId) -> Result<(), Refused>;
        fn prepare_exit(&mut self, is_urgent: bool) -> bool;
        fn cork(&mut self, ep: EpId);
        fn uncork(&mut self, ep: EpId);
        fn progress(&mut self, sink: &mut dyn Sink) -> usize;
        fn drain(&mut self, sink: &mut dyn Sink) -> usize;
        fn control(&mut self, sink: &mut dyn Sink);
        fn arm(&mut self, exact: bool) -> Armed;
    }

    count! {
        Send, 8 + data.len(), fn am_short(ep: EpId, id: u8, header: u64, data: Span<'_>) -> ();
        Send, header.len() + data.len(), fn am_zcopy(
            ep: EpId, id: u8, header: &[u8], data: Span<'static>, key: LocalKey, token: Token
        ) -> Posted;
        Write, data.len(), fn put_short(ep: EpId, data: Span<'_>, to: Remote<'_>) -> ();
        Write, data.len(), fn put_bcopy(ep: EpId, data: Span<'_>, to: Remote<'_>) -> ();
        Write, data.len(), fn put_zcopy(
            ep: EpId, data: Span<'static>, key: LocalKey, to: Remote<'_>, token: Token
        ) -> Posted;
        Read, into.len(), fn get_bcopy(
            ep: EpId, into: SpanMut<'static>, from: Remote<'_>, token: Token
        ) -> Posted;
        Read, into.len(), fn get_zcopy(
            ep: EpId, into: SpanMut<'static>, key: LocalKey, from: Remote<'_>, token: Token
        ) -> Posted;
        Atomic, atomic.width.bytes(), fn atomic(
            ep: EpId, atomic: Atomic, at: Remote<'_>, token: Option<Token>
        ) -> Posted;
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let sent = self.real.am_bcopy(ep, id, len, pack)?;
        self.count(Way::Send, sent, Ok(sent))
    }

    fn address(&self) -> Vec<u8> {
        [vec![self.place], self.real.address()].concat()
    }

    /// Pairs count as equally near, so that all of them become rails.
    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.real.reach(self.partner(peer)?).map(|_| 0)
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        self.real.connect(self.partner(peer)?)
    }

    fn connect_ep(&mut self, ep: EpId, peer: Peer<'_>, address: &[u8]) -> Result<()> {
        self.real.connect_ep(ep, self.partner(peer)?, address)
    }
}
