//! The bytes of an export. Numbers are little-endian.
//!
//! ```text
//! host:8 process:8 device:16 start:8 len:8 id:8 origin:1 by_descriptor:1
//! handle:64 pool:4 place:64 tag:8
//! ```
//!
//! `handle` is the driver's, or with `by_descriptor` starts with the name of the exporter's broker.
//! `pool` and `place` are zero unless the memory is pooled. `tag` is a hash of all before it, under
//! a key that only the exporter has.

use ucs::{Error, PerProcess, Result, Status};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::{
    Origin,
    driver::{Opaque, Uuid},
};

const ORIGINS: [Origin; 3] = [Origin::Ordinary, Origin::Pooled, Origin::Virtual];

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Record {
    pub(super) host: U64,
    /// A random number, since process ids repeat and differ between namespaces.
    pub(super) process: U64,
    pub(super) device: Uuid,
    pub(crate) start: U64,
    pub(crate) len: U64,
    pub(super) id: U64,
    origin: u8,
    by_descriptor: u8,
    pub(super) handle: Opaque,
    /// Equal for allocations from one pool.
    pub(super) pool: U32,
    pub(super) place: Opaque,
    pub(super) tag: U64,
}

/// What makes an export ours.
#[derive(Clone, Copy)]
pub(super) struct Signer {
    pub host: u64,
    pub process: u64,
    key: [u8; 16],
}

impl Signer {
    pub fn current() -> Result<Self> {
        static OURS: PerProcess<Option<Signer>> = PerProcess::new();
        let mut ours = OURS.lock();
        Ok(match *ours {
            Some(signer) => signer,
            None => {
                let (process, key) = (ucs::random()?, ucs::random()?);
                *ours.insert(Self { host: super::host_id(), process, key })
            }
        })
    }

    fn tag(&self, record: &Record) -> u64 {
        crate::host::digest(self.key, &[&record.as_bytes()[..std::mem::offset_of!(Record, tag)]])
    }

    pub fn sign(&self, record: &mut Record) {
        (record.host, record.process) = (self.host.into(), self.process.into());
        record.tag = self.tag(record).into();
    }

    pub fn has_signed(&self, record: &Record) -> bool {
        record.tag == self.tag(record)
    }
}

impl Record {
    /// Reads a peer's bytes. The range of the result is not empty, and does not wrap.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let record = Self::read_from_bytes(bytes).ok().filter(|it| {
            usize::from(it.origin) < ORIGINS.len()
                && it.by_descriptor <= u8::from(it.origin() != Origin::Ordinary)
                && it.len != 0
                && it.start.get().checked_add(it.len.get()).is_some_and(|end| end < 1 << 63)
        });
        record.ok_or_else(|| {
            let cause = format!("these {} bytes are no export of GPU memory", bytes.len());
            Error::new(Status::InvalidParam, cause)
        })
    }

    pub(super) fn origin(&self) -> Origin {
        ORIGINS[usize::from(self.origin)]
    }

    /// Managed memory has no export.
    pub(super) fn set_origin(&mut self, origin: Origin) {
        self.origin = ORIGINS.iter().take_while(|&&it| it != origin).count() as u8;
    }

    /// The name of the broker that has a descriptor for it, if it needs one.
    pub(super) fn broker(&self) -> Option<u64> {
        let name = self.handle.first_chunk().filter(|_| self.by_descriptor != 0);
        name.copied().map(u64::from_le_bytes)
    }

    pub(super) fn set_broker(&mut self, name: u64) {
        self.by_descriptor = 1;
        self.handle[..8].copy_from_slice(&name.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn signed() -> Record {
        let mut record = Record { start: 4096.into(), len: 1.into(), ..Record::new_zeroed() };
        record.set_origin(Origin::Virtual);
        record.set_broker(7);
        Signer::current().unwrap().sign(&mut record);
        record
    }

    #[test]
    fn no_changed_byte_passes_for_ours() {
        let (signer, record) = (Signer::current().unwrap(), signed());
        let read = Record::parse(record.as_bytes()).unwrap();
        assert!(signer.has_signed(&read));
        assert_eq!((read.origin(), read.broker()), (Origin::Virtual, Some(7)));
        for index in 0..size_of::<Record>() {
            let mut bytes = record.as_bytes().to_vec();
            bytes[index] ^= 1;
            assert!(!Record::parse(&bytes).is_ok_and(|it| signer.has_signed(&it)), "{index}");
        }
    }

    #[test]
    fn a_malformed_export_is_refused() {
        let good = signed();
        for bad in [
            Record { len: 0.into(), ..good },
            Record { len: u64::MAX.into(), ..good },
            Record { origin: 3, ..good },
            Record { origin: 0, ..good },
            Record { by_descriptor: 2, ..good },
        ] {
            assert!(Record::parse(bad.as_bytes()).is_err(), "{bad:?}");
        }
        assert!(Record::parse(&good.as_bytes()[1..]).is_err());
        assert!(Record::parse(&[good.as_bytes(), &[0]].concat()).is_err());
    }
}
