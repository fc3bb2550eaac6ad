//! A transport that passes everything on to a real one, and keeps account of registrations.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use ucp::{Config, Context, Error, Result, Settings, Status};
use uct::{
    Access, Component, Device, Identity, Iface, Md, MdAttr, Medium, Memory, Rkey, gpu::DmaBuf,
};

use super::site::Extra;
use crate::harness::config;

#[derive(Clone, Default)]
pub struct Account {
    /// The device of each registration so far.
    pub made: Vec<String>,
    /// How many of them were of GPU memory.
    pub on_gpus: usize,
    /// The bytes that are registered now.
    pub bytes: usize,
    /// The most that were at once, and all that have ever been.
    pub peak: usize,
    pub total: usize,
    /// The registrations, by their number from 0, that are refused.
    refused: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Spy(Arc<Mutex<Account>>);

impl Spy {
    /// A context whose transport under test reports here.
    pub fn context(&self, extra: Extra<'_>) -> Context {
        let mut made = Config::new(config().settings(extra));
        made.transports.retain(|transport| transport.name() != config().transport);
        made.transports.push(Arc::new(Spied(config().component(), self.clone())));
        Context::new(made).unwrap()
    }

    /// Refuses these of the registrations to come, counted from 0.
    pub fn refuse(&self, numbers: impl IntoIterator<Item = usize>) {
        let mut account = self.0.lock().unwrap();
        account.refused = numbers.into_iter().map(|it| account.made.len() + it).collect();
    }

    pub fn account(&self) -> Account {
        self.0.lock().unwrap().clone()
    }
}

struct Spied<T>(T, Spy);

// SAFETY: it passes every call on to a transport that keeps the rules.
unsafe impl Component for Spied<Arc<dyn Component>> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn medium(&self) -> Medium {
        self.0.medium()
    }

    fn devices(&self, settings: &Settings) -> Result<Vec<Device>> {
        self.0.devices(settings)
    }

    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        Ok(Arc::new(Spied((self.0.open(device, settings)?, device.to_owned()), self.1.clone())))
    }
}

impl Md for Spied<(Arc<dyn Md>, String)> {
    fn attr(&self) -> MdAttr {
        self.0.0.attr()
    }

    fn paths(&self) -> u8 {
        self.0.0.paths()
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        self.0.0.open_iface(identity)
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        // SAFETY: the caller's duties are the same.
        self.enter(unsafe { self.0.0.register(address, len, access) }?)
    }

    unsafe fn register_gpu(
        &self,
        address: usize,
        len: usize,
        dmabuf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> Result<Memory> {
        // SAFETY: as above.
        let memory = unsafe { self.0.0.register_gpu(address, len, dmabuf, access) }?;
        self.1.0.lock().unwrap().on_gpus += 1;
        self.enter(memory)
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        self.0.0.unpack(key)
    }
}

impl Spied<(Arc<dyn Md>, String)> {
    fn enter(&self, memory: Memory) -> Result<Memory> {
        let (address, len) = (memory.address(), memory.size());
        let mut account = self.1.0.lock().unwrap();
        account.made.push(self.0.1.clone());
        if account.refused.contains(&(account.made.len() - 1)) {
            return Err(Error::new(Status::NoMemory, "the test refuses this registration"));
        }
        (account.bytes, account.total) = (account.bytes + len, account.total + len);
        account.peak = account.peak.max(account.bytes);
        let (local, key) = (memory.local_key(), memory.key().to_vec());
        Ok(Memory::new(address, len, local, &key, Entry(memory, self.1.clone())))
    }
}

struct Entry(Memory, Spy);

impl Drop for Entry {
    fn drop(&mut self) {
        self.1.0.lock().unwrap().bytes -= self.0.size();
    }
}
