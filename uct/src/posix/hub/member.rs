//! The hub's record of one interface.

use std::{collections::VecDeque, sync::Arc};

use slab::Slab;
use ucs::{Error, Result, engine::Alarm};

use crate::{
    EpId, Identity,
    posix::{
        arena::{Arena, Extent},
        home::Home,
        link::Segments,
    },
};

/// What an interface must act on.
pub(in crate::posix) enum Notice {
    Opened(Box<Opened>),
    /// Its call has failed.
    Failed(EpId, Error),
    /// The peer reads and writes no more.
    HungUp(EpId),
}

/// A line that is ready for messages.
pub(in crate::posix) struct Opened {
    pub ep: EpId,
    /// The interface's own.
    pub home: Home,
    pub segments: Segments,
    /// The peer's id for the endpoint, and its worker's id.
    pub words: [u64; 2],
    /// The peer in words, if we called it.
    pub called: Option<String>,
}

pub(super) struct Member {
    pub identity: Identity,
    /// Made with the first connection.
    home: Option<(Home, Arc<Extent>)>,
    /// The name of each endpoint's line, which may have ended.
    endpoints: Slab<u64>,
    inbox: VecDeque<Notice>,
    alarm: Arc<Alarm>,
}

impl Member {
    pub fn new(identity: Identity, alarm: Arc<Alarm>) -> Self {
        Self { identity, home: None, endpoints: Slab::new(), inbox: VecDeque::new(), alarm }
    }

    /// Its home, and where that lies.
    pub fn home(&mut self, homes: &mut Arena) -> Result<(Home, Arc<Extent>)> {
        if let Some(home) = &self.home {
            return Ok(home.clone());
        }
        let (home, extent) = Home::create(homes)?;
        Ok(self.home.insert((home, Arc::new(extent))).clone())
    }

    pub fn into_extent(self) -> Option<Arc<Extent>> {
        self.home.map(|(_, extent)| extent)
    }

    pub fn add_endpoint(&mut self, line: u64) -> EpId {
        EpId(self.endpoints.insert(line) as u32)
    }

    pub fn line(&self, ep: EpId) -> Option<u64> {
        self.endpoints.get(ep.0 as usize).copied()
    }

    pub fn lines(&self) -> Vec<u64> {
        self.endpoints.iter().map(|(_, &line)| line).collect()
    }

    /// Frees an id, of which the interface hears no more.
    pub fn remove_endpoint(&mut self, ep: EpId) -> Option<u64> {
        self.inbox.retain(|notice| match notice {
            Notice::Opened(opened) => opened.ep != ep,
            Notice::Failed(other, _) | Notice::HungUp(other) => *other != ep,
        });
        self.endpoints.try_remove(ep.0 as usize)
    }

    pub fn tell(&mut self, notice: Notice) {
        self.inbox.push_back(notice);
        self.wake();
    }

    pub fn wake(&self) {
        self.alarm.ring();
    }

    pub fn take_notices(&mut self) -> VecDeque<Notice> {
        self.alarm.take();
        std::mem::take(&mut self.inbox)
    }
}
