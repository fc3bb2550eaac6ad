//! The interfaces of one worker, under [`Worker`](crate::Worker) and under the protocol layer.

use ucs::{
    Interest, Result,
    engine::{Seat, Watched},
};

use crate::{Armed, Identity, Iface, Md};

/// Interfaces by index, which share a worker's two descriptor sets. Both report an interface under
/// its index. It serves rucx's own crates.
pub struct Ifaces {
    slots: Vec<Option<Box<dyn Iface>>>,
    watched: Watched,
}

impl Ifaces {
    /// None yet.
    pub fn new(watched: Watched) -> Self {
        Self { slots: Vec::new(), watched }
    }

    /// The sets.
    pub fn watched(&self) -> &Watched {
        &self.watched
    }

    /// One more than the highest index that was opened.
    pub fn end(&self) -> usize {
        self.slots.len()
    }

    /// Opens an interface on `md` at a free `index`. After a failure that stays free.
    pub fn open(&mut self, index: usize, md: &dyn Md, identity: &Identity) -> Result<&dyn Iface> {
        let iface = match u8::try_from(index) {
            Ok(number) => md.open_seated(identity, Seat::new(&self.watched, number))?,
            Err(_) => md.open_iface(identity)?,
        };
        let (Watched { control, events, .. }, token) = (&self.watched, index as u64);
        iface.control_fd().map_or(Ok(()), |fd| control.add(fd, Interest::EPOLLIN, token))?;
        iface.event_fd().map_or(Ok(()), |fd| events.add(fd, Interest::EPOLLIN, token))?;
        self.slots.resize_with(self.end().max(index + 1), || None);
        Ok(&**self.slots[index].insert(iface))
    }

    /// The interface at `index`, if one is open.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&dyn Iface> {
        self.slots.get(index)?.as_deref()
    }

    /// The same, to post on it or poll it.
    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut (dyn Iface + 'static)> {
        self.slots.get_mut(index)?.as_deref_mut()
    }

    /// Each interface with its index.
    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut (dyn Iface + 'static))> {
        let slots = self.slots.iter_mut().enumerate();
        slots.filter_map(|(index, slot)| Some((index, slot.as_deref_mut()?)))
    }

    /// [Arms](Iface::arm) those whose index `pick` accepts, and gives the worst answer.
    pub fn arm(&mut self, exact: bool, pick: impl Fn(usize) -> bool) -> Armed {
        let picked = self.iter_mut().filter(|(index, _)| pick(*index));
        picked.map(|(_, iface)| iface.arm(exact)).max().unwrap_or(Armed::Yes)
    }

    /// Drops them all, which tells their peers and stops all access to buffers.
    pub fn close(&mut self) {
        self.slots.clear();
    }
}
