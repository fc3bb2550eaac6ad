//! Letting the peer reach the buffer of one transfer directly, and reaching the peer's.

use std::sync::Arc;

use ucs::Span;
use uct::{Access, LocalKey, Memory, Remote, Rkey};
use wireup::Link;

use super::{Plan, Stripe, rails_for};
use crate::{
    conn::{Rail, Scheme},
    memory::{self, Context},
    wire,
};

/// A buffer's address and length, and the access that a transfer needs.
pub type Buffer = (*const u8, usize, Access);

/// Registrations that a transfer needs until it ends.
pub type Pins = Vec<Arc<Memory>>;

/// How a stripe travels.
pub struct Way {
    pub link: Link,
    /// Without it, the bytes are copied through frames.
    pub direct: Option<Direct>,
}

pub struct Direct {
    pub local: LocalKey,
    remote: Rkey,
    /// The peer's address of the whole buffer.
    base: u64,
}

impl Stripe<Way> {
    /// The key of our buffer, and the peer's place for the next byte.
    pub(super) fn direct(&self) -> Option<(LocalKey, Remote<'_>)> {
        let Direct { local, remote, base } = self.way.direct.as_ref()?;
        Some((*local, Remote { address: base.wrapping_add(self.next as u64), key: remote }))
    }
}

/// Packs the keys of a buffer, for each rail that `scheme` can use.
pub fn pack(
    context: &Context,
    rails: &[Rail],
    scheme: Scheme,
    buffer: Buffer,
    pins: &mut Pins,
) -> Vec<u8> {
    let ((address, len, access), mut keys) = (buffer, Vec::with_capacity(64));
    let rails = rails.iter().enumerate().filter(|(_, rail)| rail.direct.contains(scheme.caps()));
    for (number, rail) in rails.take(rails_for(len)) {
        if let Some(memory) = memory::register(context, rail.lane.local, address, len, access)
            && keys.len() + memory.key().len() + 10 <= wire::MAX_KEYS
        {
            if keys.is_empty() {
                keys.extend((address.addr() as u64).to_le_bytes());
            }
            keys.extend([number as u8, memory.key().len() as u8]);
            keys.extend(memory.key());
            pins.push(memory);
        }
    }
    keys
}

/// Deals a transfer to the rails for which the peer has sent keys.
pub fn plan(
    context: &Context,
    rails: &[Rail],
    (scheme, keys): (Scheme, Span<'_>),
    (address, len, access): Buffer,
    pins: &mut Pins,
) -> Plan<Way> {
    let Some((base, mut rest)) = keys.read::<u64>() else { return Plan::default() };
    let keys = std::iter::from_fn(|| {
        let ([number, key_len], key) = rest.read::<[u8; 2]>()?;
        rest = key.skip(key_len.into());
        Some((rails.get(usize::from(number)), key.take(key_len.into())))
    });
    let ways = keys.filter_map(|(rail, key)| {
        let rail = rail.filter(|rail| rail.direct.contains(scheme.caps()))?;
        let (link, domain) = (rail.link?, &context.0.domains[usize::from(rail.lane.local)]);
        let (remote, mut local) = (domain.md.unpack(&key.to_vec()).ok()?, LocalKey::default());
        if domain.attr.pins {
            let memory = memory::register(context, link.iface, address, len, access)?;
            local = memory.local_key();
            pins.push(memory);
        }
        Some((rail.bandwidth, Way { link, direct: Some(Direct { local, remote, base }) }))
    });
    Plan::new(len, ways)
}
