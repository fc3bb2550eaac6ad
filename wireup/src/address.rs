//! Worker addresses.
//!
//! ```text
//! prefix | worker u64 | secret [u8; 16] | context u64 | process u32 | crowded u8 | host str
//! kernel u64
//! then to the end, for each interface, in the order in which its worker prefers them:
//!   index u8 | transport str | device str | flags u8 | caps u32 | MiB/s u32 | address bytes...
//! flags, from the lowest bit: usage 2 | affinity 2 | paths less one 3 | checks keys 1
//! ```

use std::fmt;

use ucs::Result;
use uct::{Caps, Identity, Usage};

use crate::{Kind, Reader, Writer};

/// The most interfaces that a worker has. Interface indices lie below this.
pub const MAX_IFACES: usize = uct::MAX_RESOURCES;

const CHECKS_KEYS: u8 = 1 << 7;
/// The most bytes that have one count. A transport's address ends with the first shorter piece.
const PIECE: usize = u8::MAX as usize;

/// Everything that a peer needs to connect to a worker. Whoever holds it can.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Its id, which no later worker has again, and its secret.
    pub identity: Identity,
    /// Its context, to which keys belong.
    pub context: u64,
    /// Its process id, for messages only.
    pub process: u32,
    /// It expects more peers than it keeps paired lanes for.
    pub is_crowded: bool,
    /// Its host's name.
    pub host: String,
    /// Its [running kernel](uct::gpu::host_id), which the containers of one machine share.
    pub kernel: u64,
    /// Its interfaces.
    pub ifaces: Vec<IfaceEntry>,
}

/// How well a device suits its worker, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// It is near the worker's processor.
    Near,
    /// It is not.
    Far,
    /// The worker has it only for peers that its other devices do not reach.
    Reserve = 3,
}

/// One interface in an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IfaceEntry {
    /// Names it in wireup messages and keys.
    pub index: u8,
    /// Its transport.
    pub transport: String,
    /// Its device.
    pub device: String,
    /// What its worker's settings allow it for.
    pub usage: Usage,
    /// Whether its memory domain lets peers reach only what their keys cover.
    pub checks_keys: bool,
    /// How well it suits its worker.
    pub affinity: Affinity,
    /// How many lanes to one peer it takes to fill its link, from 1 to 8.
    pub paths: u8,
    /// What it can do.
    pub caps: Caps,
    /// Its nominal speed.
    pub bandwidth_mib_s: u32,
    /// The transport's own address.
    pub address: Vec<u8>,
}

impl Address {
    /// The interface with that index.
    pub fn iface(&self, index: u8) -> Option<&IfaceEntry> {
        self.ifaces.iter().find(|iface| iface.index == index)
    }

    /// The bytes that users pass around.
    pub fn pack(&self) -> Vec<u8> {
        let mut out = Writer::new(Kind::Address);
        out.u64(self.identity.id).raw(&self.identity.secret);
        out.u64(self.context).u32(self.process).u8(self.is_crowded.into()).str(&self.host);
        out.u64(self.kernel);
        for iface in &self.ifaces {
            out.u8(iface.index).str(&iface.transport).str(&iface.device);
            let suits = (iface.affinity as u8) << 2 | (iface.paths.clamp(1, 8) - 1) << 4;
            out.u8(iface.usage.bits() | suits | if iface.checks_keys { CHECKS_KEYS } else { 0 });
            out.u32(iface.caps.bits()).u32(iface.bandwidth_mib_s);
            let (full, last) = iface.address.as_chunks::<PIECE>();
            full.iter().fold(&mut out, |out, piece| out.bytes(piece)).bytes(last);
        }
        out.finish()
    }

    /// Reads untrusted bytes.
    pub fn unpack(packed: &[u8]) -> Result<Self> {
        let mut bytes = Reader::new(Kind::Address, packed)?;
        let mut address = Self {
            identity: Identity { id: bytes.u64()?, secret: bytes.array()? },
            context: bytes.u64()?,
            process: bytes.u32()?,
            is_crowded: bytes.u8()? != 0,
            host: bytes.str()?,
            kernel: bytes.u64()?,
            ifaces: Vec::new(),
        };
        if address.identity != Identity::of(address.identity.secret) {
            return Err(bytes.damaged());
        }
        while !bytes.is_empty() {
            let (index, transport, device, flags) =
                (bytes.u8()?, bytes.str()?, bytes.str()?, bytes.u8()?);
            if usize::from(index) >= MAX_IFACES || address.iface(index).is_some() {
                return Err(bytes.damaged());
            }
            address.ifaces.push(IfaceEntry {
                index,
                transport,
                device,
                usage: Usage::from_bits_truncate(flags),
                checks_keys: flags & CHECKS_KEYS != 0,
                affinity: match flags >> 2 & 3 {
                    0 => Affinity::Near,
                    1 => Affinity::Far,
                    _ => Affinity::Reserve,
                },
                paths: (flags >> 4 & 7) + 1,
                caps: Caps::from_bits_truncate(bytes.u32()?),
                bandwidth_mib_s: bytes.u32()?,
                address: pieces(&mut bytes)?,
            });
        }
        // A worker keeps one for every peer.
        address.ifaces.shrink_to_fit();
        Ok(address)
    }
}

fn pieces(bytes: &mut Reader<'_>) -> Result<Vec<u8>> {
    let mut whole = Vec::new();
    loop {
        let piece = bytes.bytes()?;
        whole.extend_from_slice(piece);
        if piece.len() < PIECE {
            return Ok(whole);
        }
    }
}

impl fmt::Display for Address {
    /// The worker's host and process.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.process)
    }
}

impl fmt::Display for IfaceEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}
