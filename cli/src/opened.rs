//! Devices opened on their own, below the protocol layer, to be described or tried.

use std::sync::Arc;

use ucs::{Result, Settings};
use uct::{Found, Identity, Iface, Md, Usage};

pub struct Opened {
    pub transport: &'static str,
    pub device: String,
    pub usage: Usage,
    pub iface: Box<dyn Iface>,
    pub md: Arc<dyn Md>,
}

impl Opened {
    /// Opens what a survey found, or says why that cannot be.
    pub fn new(found: &Found, settings: &Settings, identity: &Identity) -> Result<Self> {
        let usage = found.usage.clone()?;
        let md = found.open(settings)?;
        let (transport, device) = (found.component.name(), found.device.clone());
        Ok(Self { transport, device, usage, iface: md.open_iface(identity)?, md })
    }
}

/// `transport/device`, or the transport alone where it has no device.
pub fn name(transport: &str, device: &str) -> String {
    if device.is_empty() { transport.into() } else { format!("{transport}/{device}") }
}
