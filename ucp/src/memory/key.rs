//! Packed keys, and what they become at a peer.
//!
//! ```text
//! prefix | context u64 | region u64 | secret u64 | address u64 | length u64 | access u8
//! the domain that runs 64-bit atomics, or 255 for processors, or 254 if nothing runs any u8
//! the kind of memory u8 | a count u8, and for so many pieces of GPU memory: length u64 | export bytes
//! then to the end, for each transport's key: domain u8 | transport str | key bytes
//! ```

use std::sync::Arc;

use smallvec::SmallVec;
use ucs::{Error, Result, Status};
use uct::{
    Access, Rkey, Usage, Width, Window,
    gpu::{Gpus, MemoryKind},
};
use wireup::{Kind, Reader, Writer};

use super::{Context, Layout, PeerCopy};
use crate::wire::RegionId;

const NO_ADAPTER: u8 = u8::MAX;
const NO_ATOMICS: u8 = NO_ADAPTER - 1;
const KINDS: [MemoryKind; 3] = [MemoryKind::Host, MemoryKind::Cuda, MemoryKind::CudaManaged];
/// More would not fit a packed key.
pub(super) const MAX_EXPORTS: usize = 64;

pub(super) fn too_many_exports() -> Error {
    let cause = format!("a mapped region lies in more than {MAX_EXPORTS} allocations");
    Error::new(Status::ExceedsLimit, cause)
        .with_remedy("map it in parts, or allocate it in one piece")
}

/// For a local peer's GPU memory: each export, with the offset at which its piece ends.
type Exports = Box<[(u64, Box<[u8]>)]>;

/// A region's kind, whether processors reach it, and the length and the export of each of its pieces.
type OnGpu<'a> = (MemoryKind, bool, &'a [(usize, &'a [u8])]);

pub(super) fn pack(
    context: &Context,
    region: RegionId,
    (address, len, access): (u64, u64, Access),
    (adapter, (kind, admits_processors, exports)): (Option<usize>, OnGpu<'_>),
    keys: &[(usize, Vec<u8>)],
) -> Vec<u8> {
    let mut out = Writer::new(Kind::Key);
    out.u64(context.0.id)
        .u64(region.index)
        .u64(region.secret)
        .u64(address)
        .u64(len)
        .u8(access.bits())
        .u8(adapter
            .map_or(if admits_processors { NO_ADAPTER } else { NO_ATOMICS }, |domain| domain as u8))
        .u8(KINDS.iter().take_while(|it| **it != kind).count() as u8)
        .u8(exports.len() as u8);
    for (len, export) in exports {
        out.u64(*len as u64).bytes(export);
    }
    for (domain, key) in keys {
        out.u8(*domain as u8).str(&context.0.domains[*domain].resource.transport).bytes(key);
    }
    out.finish()
}

/// The key to a peer's memory. Clones are cheap, and operations keep one for as long as they need.
#[derive(Clone, Debug)]
pub struct RemoteKey(pub(crate) Arc<Unpacked>);

#[derive(Debug)]
pub(crate) struct Unpacked {
    pub context: u64,
    pub region: RegionId,
    address: u64,
    len: u64,
    access: Access,
    /// The peer's domain that runs 64-bit atomics, or [`NO_ATOMICS`].
    adapter: Option<u8>,
    pub window: Option<Window>,
    kind: MemoryKind,
    exports: Exports,
    /// The context that unpacked it also made it.
    is_own: bool,
    /// By the peer's domain.
    native: SmallVec<[(u8, Rkey); 2]>,
}

fn exports(bytes: &mut Reader<'_>) -> Result<Exports> {
    let (count, mut end) = (bytes.u8()?, 0_u64);
    let read = |_| {
        end = end.saturating_add(bytes.u64()?);
        Ok((end, bytes.bytes()?.into()))
    };
    (0..count).map(read).collect()
}

impl RemoteKey {
    pub(crate) fn unpack(context: &Context, packed: &[u8]) -> Result<Self> {
        let mut bytes = Reader::new(Kind::Key, packed)?;
        let maker = bytes.u64()?;
        let mut key = Unpacked {
            context: maker,
            is_own: maker == context.0.id,
            region: RegionId { index: bytes.u64()?, secret: bytes.u64()? },
            address: bytes.u64()?,
            len: bytes.u64()?,
            access: Access::from_bits_truncate(bytes.u8()?),
            adapter: Some(bytes.u8()?).filter(|&domain| domain != NO_ADAPTER),
            kind: *KINDS.get(usize::from(bytes.u8()?)).ok_or_else(|| bytes.damaged())?,
            exports: exports(&mut bytes)?,
            window: None,
            native: SmallVec::new(),
        };
        while !bytes.is_empty() {
            let (index, transport, packed) = (bytes.u8()?, bytes.str()?, bytes.bytes()?);
            let domain = context.0.domains.iter().map(|(_, domain)| domain).find(|domain| {
                domain.resource.transport == transport && domain.usage.contains(Usage::DATA)
            });
            // A key that this host cannot use is no fault: access through messages always works.
            match domain.map(|domain| domain.md.unpack(packed)) {
                Some(Ok(Rkey { window: Some(window), .. })) => key.window = Some(window),
                Some(Ok(native)) => key.native.push((index, native)),
                Some(Err(error)) => ucs::log!(Debug, "a {transport} key is not used: {error}"),
                None => {}
            }
        }
        Ok(Self(Arc::new(key)))
    }

    /// The peer's address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.0.len
    }

    /// Where the bytes lie.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.0.kind
    }

    #[inline]
    pub(crate) fn has_exports(&self) -> bool {
        !self.0.exports.is_empty()
    }

    /// The copies between all of our buffer and the peer's bytes from `address` on, which the key
    /// [allows](Self::allows).
    pub(crate) fn copies(
        &self,
        gpus: &Gpus,
        (layout, is_put): (&Layout, bool),
        address: u64,
    ) -> Result<Vec<PeerCopy>> {
        let (start, mut done, mut copies) = (address.wrapping_sub(self.0.address), 0, Vec::new());
        while done < layout.len() {
            let next = start + done as u64;
            let found = self.0.exports.get(self.0.exports.partition_point(|it| it.0 <= next));
            let (end, export) = found.filter(|it| it.0 > next).ok_or_else(|| {
                Error::new(Status::InvalidParam, "a key's exports do not cover its bytes")
            })?;
            let range = done..layout.len().min((end - start) as usize);
            let theirs = (address.wrapping_add(done as u64), &export[..]);
            done = range.end;
            layout.copies_with_peer(gpus, (range, is_put), theirs, &mut copies)?;
        }
        Ok(copies)
    }

    /// The memory itself, if it is mapped into this process.
    #[inline]
    pub fn window(&self) -> Option<&Window> {
        self.0.window.as_ref()
    }

    /// Where the peer's `address` lies in this process, if it does.
    pub fn locate(&self, address: u64) -> Option<*mut u8> {
        if self.0.is_own
            && self.0.kind == MemoryKind::Host
            && self.allows(address, 0, Access::empty())
        {
            return Some(std::ptr::with_exposed_provenance_mut(address as usize));
        }
        self.window()?.locate(address, 0, Access::empty())
    }

    /// What is equal in two keys exactly when they are to the same mapping.
    pub fn identity(&self) -> [u64; 3] {
        [self.0.context, self.0.region.index, self.0.region.secret]
    }

    pub(crate) fn native(&self, remote_domain: u8) -> Option<&Rkey> {
        self.0.native.iter().find(|(domain, _)| *domain == remote_domain).map(|(_, key)| key)
    }

    /// Whether anything at the peer can run atomics of this width.
    pub(crate) fn has_atomics(&self, width: Width) -> bool {
        match self.0.adapter {
            Some(NO_ATOMICS) => false,
            Some(_) => width == Width::U64 || self.0.kind == MemoryKind::Host,
            None => true,
        }
    }

    /// The peer's domain through which every atomic of this width has to go, if there is one.
    #[inline]
    pub(crate) fn adapter_for(&self, width: Width) -> Option<u8> {
        self.0.adapter.filter(|_| width == Width::U64)
    }

    #[inline]
    pub(crate) fn allows(&self, address: u64, len: usize, access: Access) -> bool {
        let room = self.0.len.checked_sub(address.wrapping_sub(self.0.address));
        room.is_some_and(|room| len as u64 <= room) && self.0.access.contains(access)
    }

    /// Fails unless the key gives `access` to `len` bytes at `address`.
    pub fn check(&self, address: u64, len: usize, access: Access) -> Result<()> {
        match self.allows(address, len, access) {
            true => Ok(()),
            false => Err(self.refusal(address, len, access)),
        }
    }

    /// Why [`allows`](Self::allows) said no.
    #[cold]
    pub(crate) fn refusal(&self, address: u64, len: usize, access: Access) -> Error {
        let Unpacked { address: start, len: size, access: rights, .. } = *self.0;
        let cause = if rights.contains(access) {
            format!("{len} bytes at {address:#x} lie outside the key's {size} bytes at {start:#x}")
        } else {
            format!("the key allows {rights:?}, but not {access:?}")
        };
        Error::new(Status::RemoteAccess, cause)
    }
}
