//! The tests of the transport layer: choosing an interface, and connecting it.
#![allow(unsafe_code)]

mod choose;
mod side;

use std::{any::Any, rc::Rc};

use serde::{Deserialize, Serialize};
use ucs::Result;
use uct::{Access, Caps, Identity, LocalKey, Md, Peer, Rkey};

use crate::{
    buffer::{Buffers, Pages},
    drive::{End, Job, Side},
    meter::Measured,
    params::Params,
};
use choose::Choice;
use side::Uct;

/// What the other end needs to reach this one.
#[derive(Serialize, Deserialize)]
struct Card {
    name: String,
    id: u64,
    secret: [u8; 16],
    iface: Vec<u8>,
    endpoint: Vec<u8>,
    base: u64,
    key: Vec<u8>,
}

pub fn run(job: &Job<'_>) -> Result<Result<Measured>> {
    let choice = match choose::agree(job)? {
        Ok(choice) => choice,
        Err(reason) => return Ok(Err(reason)),
    };
    let (buffers, local_key, key) = allocate(job.params, &*choice.md)?;
    let buffers = Rc::new(buffers);
    let Choice { md, attr, .. } = &choice;
    let mut side = Uct::new(job, &choice, &buffers, local_key)?;

    let by_endpoint = !attr.caps.contains(Caps::CONNECT_TO_IFACE);
    let created = by_endpoint.then(|| side.with(|iface| iface.create_ep())?).transpose()?;
    let (endpoint, address) = created.unzip();
    let Identity { id, secret } = *side.identity();
    let ours = Card {
        name: format!("{}:{}", ucs::log::host_name(), std::process::id()),
        id,
        secret,
        iface: side.with(|iface| iface.address())?,
        endpoint: address.unwrap_or_default(),
        base: buffers.exposed.start().addr() as u64,
        key,
    };
    let theirs = job.link.swap(job.thread, ours)?;
    let identity = &Identity { id: theirs.id, secret: theirs.secret };
    let peer = Peer { identity, address: &theirs.iface, name: &theirs.name };
    if let Err(reason) = job.at_both_ends(side.with(|iface| iface.reach(peer))?)? {
        return Ok(Err(reason));
    }
    let endpoint = match endpoint {
        Some(endpoint) => {
            side.with(|iface| iface.connect_ep(endpoint, peer, &theirs.endpoint))??;
            endpoint
        }
        // An endpoint that carries messages has two ends.
        None if job.end == End::Server && attr.caps.contains(Caps::AM_BCOPY) => side.accept()?,
        None => side.connect(peer)?,
    };
    let is_message = job.params.test.op.is_message();
    let key = if is_message { Rkey::default() } else { md.unpack(&theirs.key)? };
    side.aim(endpoint, theirs.base, key);
    // Neither end may send before the other has connected.
    job.link.swap(job.thread, ())?;
    side.flush()?;
    job.drive(&mut side, &buffers).map(Ok)
}

/// Buffers that peers can map if the domain makes such, with the local key of the first and the
/// remote key of the second.
fn allocate(params: &Params, md: &dyn Md) -> Result<(Buffers, LocalKey, Vec<u8>)> {
    let (attr, mut keys) = (md.attr(), Vec::new());
    let mut access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
    access.set(Access::REMOTE_ATOMIC, params.test.op.is_atomic());
    let allocate = |len| -> Result<(*mut u8, Box<dyn Any>)> {
        let pages = (!attr.allocates).then(|| Pages::new(len)).transpose()?;
        let memory = match &pages {
            None => md.allocate(len, None, access)?,
            // SAFETY: the pages outlive the registration, and no reference to them is ever made.
            Some(pages) if attr.registers => unsafe { md.register(pages.start(), len, access)? },
            Some(unregistered) => {
                keys.push(Default::default());
                return Ok((unregistered.start(), Box::new(pages)));
            }
        };
        keys.push((memory.local_key(), memory.key().to_vec()));
        Ok((memory.address(), Box::new((memory, pages))))
    };
    // SAFETY: both kinds of memory are whole pages, and `run` drops the worker first.
    let buffers = unsafe { Buffers::new(params, allocate)? };
    Ok((buffers, keys[0].0, std::mem::take(&mut keys[1].1)))
}
