//! Letting the peer reach the buffer of one transfer directly, and reaching the peer's.

use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Span;
use uct::{LocalKey, Memory, Remote, Rkey};
use wireup::Link;

use super::{Plan, Stripe, rails_for};
use crate::{
    conn::{Rail, Scheme},
    memory::{self, Buffer, Context},
    wire,
};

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

/// The registration of a whole buffer. A get can do without, since it can go by ranges.
fn register(context: &Context, domain: u8, scheme: Scheme, buffer: Buffer) -> Option<Arc<Memory>> {
    let lasting = memory::lasting(context, domain, buffer);
    lasting.or_else(|| {
        (scheme == Scheme::Put).then(|| memory::register_once(context, domain, buffer))?
    })
}

/// Packs the keys of a buffer, for each rail that `scheme` can use.
pub fn pack(
    context: &Context,
    rails: &[Rail],
    scheme: Scheme,
    buffer: Buffer,
    pins: &mut Pins,
) -> Vec<u8> {
    pack_with(rails, scheme, buffer, pins, |domain| register(context, domain, scheme, buffer))
}

/// The same with another way to register it in a domain.
#[inline]
pub fn pack_with(
    rails: &[Rail],
    scheme: Scheme,
    buffer: Buffer,
    pins: &mut Pins,
    register: impl Fn(u8) -> Option<Arc<Memory>>,
) -> Vec<u8> {
    let mut keys = Vec::with_capacity(64);
    let rails = rails.iter().enumerate().filter(|(_, rail)| rail.direct.contains(scheme.caps()));
    for (place, rail) in rails.take(rails_for(buffer.1)) {
        let memory = register(rail.lane.local);
        pins.extend(memory.filter(|memory| append(&mut keys, buffer, (place, rail), memory)));
    }
    keys
}

/// Adds the key of a buffer for the rail at `place`, if there is room for it.
pub fn append(
    keys: &mut Vec<u8>,
    (address, ..): Buffer,
    (place, rail): (usize, &Rail),
    memory: &Memory,
) -> bool {
    if keys.len() + memory.key().len() + 11 > wire::MAX_KEYS {
        return false;
    } else if keys.is_empty() {
        keys.extend((address.addr() as u64).to_le_bytes());
    }
    keys.extend([place as u8, rail.lane.local, memory.key().len() as u8]);
    keys.extend(memory.key());
    true
}

/// For each rail that `scheme` can use and that has a key: its place, its link, the key, and the
/// peer's address of the buffer.
pub fn unpack(
    context: &Context,
    rails: &[Rail],
    (scheme, keys): (Scheme, Span<'_>),
) -> impl Iterator<Item = (usize, Link, Rkey, u64)> {
    let (base, mut rest) = keys.read::<u64>().unwrap_or((0, Span::EMPTY));
    let keys = std::iter::from_fn(move || {
        let ([place, maker, key_len], key) = rest.read::<[u8; 3]>()?;
        rest = key.skip(key_len.into());
        Some((usize::from(place), maker, key.take(key_len.into())))
    });
    keys.filter_map(move |(place, maker, key)| {
        // The keys of an RTS may be older than the lanes.
        let rail = rails.get(place).filter(|rail| rail.lane.remote == maker);
        let rail = rail.filter(|rail| rail.direct.contains(scheme.caps()))?;
        let (link, domain) = (rail.link?, &context.0.domains[usize::from(rail.lane.local)]);
        Some((place, link, domain.md.unpack(&key.to_vec()).ok()?, base))
    })
}

/// Deals a transfer to the rails for which the peer has sent keys, and that reach all of our buffer.
///
/// Transfers that follow each other have a `turn`. They fill the paths of one device by turns,
/// which takes fewer requests than splitting each.
pub fn plan(
    context: &Context,
    rails: &[Rail],
    (scheme, keys): (Scheme, Span<'_>),
    (buffer, turn): (Buffer, Option<usize>),
    pins: &mut Pins,
) -> Plan<Way> {
    let keyed = unpack(context, rails, (scheme, keys));
    let places: SmallVec<[usize; 8]> = match turn {
        Some(_) if rails.len() > 1 => {
            unpack(context, rails, (scheme, keys)).map(|it| it.0).collect()
        }
        _ => SmallVec::new(),
    };
    let ways = keyed.filter_map(|(place, link, remote, base)| {
        let (rail, mut local) = (&rails[place], LocalKey::default());
        let mut paths = places.iter().filter(|&&it| rails[it].lane == rail.lane);
        let count = paths.clone().count().max(1);
        if paths.nth(turn.unwrap_or(0) % count).is_some_and(|&it| it != place) {
            return None;
        } else if context.0.domains[usize::from(link.iface)].attr.pins {
            let memory = register(context, link.iface, scheme, buffer)?;
            local = memory.local_key();
            pins.push(memory);
        }
        let speed = rail.bandwidth.saturating_mul(count as u32);
        Some((speed, Way { link, direct: Some(Direct { local, remote, base }) }))
    });
    Plan::new(buffer.1, ways)
}
