//! Which devices of this host meet an application's needs, and by which path.

use std::str::FromStr;

use ucs::{Error, Result, Settings, Status};

use super::queue::{Service, Sizes};
use crate::{
    Caps, Found, Identity, Medium, Usage, datagram,
    gpu::{self, GpuInfo},
    verbs::Port,
};

bitflags::bitflags! {
    /// What an application needs. As text it is a comma-separated list of these names, in any case.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Need: u32 {
        /// Messages of at most one packet.
        const MSG = 1 << 0;
        /// Reading a peer's memory.
        const READ = 1 << 1;
        /// Writing a peer's memory.
        const WRITE = 1 << 2;
        /// Both.
        const RMA = Self::READ.bits() | Self::WRITE.bits();
        /// Matching by tag.
        const TAG = 1 << 3;
        /// Messages that arrive in the order sent.
        const ORDER = 1 << 4;
        /// Remote atomics.
        const ATOMIC = 1 << 5;
        /// Messages of any size.
        const LARGE = 1 << 6;
        /// Buffers in a GPU's own memory. Finding that out loads and initialises the GPU's driver,
        /// so an offer shows it only to those who ask for it.
        const GPU = 1 << 7;
    }
}

impl FromStr for Need {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let one = |name: &str| {
            Self::from_name(&name.trim().to_uppercase()).ok_or_else(|| {
                Error::new(Status::InvalidParam, format!("{name:?} is not a capability"))
                    .with_remedy("use msg, read, write, rma, tag, order, atomic, large or gpu")
            })
        };
        text.split(',').map(one).collect()
    }
}

/// The layer through which an [`Offer`] is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Path {
    /// [`Endpoint`](super::Endpoint).
    Direct,
    /// The protocol layer, which meets every need on any transport.
    Full,
}

/// One way to meet the needs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Through which layer.
    pub path: Path,
    /// The transport's name in `UCX_TLS`.
    pub transport: &'static str,
    /// The device's name in `UCX_NET_DEVICES`.
    pub device: String,
    /// All that it provides.
    pub provides: Need,
    /// The largest message, or `usize::MAX`.
    pub max_message: usize,
    /// The largest read or write, or `usize::MAX`; 0 with neither.
    pub max_rma: usize,
}

/// The offers that meet `need`: direct ones first, then the full path on each device that can
/// carry messages to another worker, preferred media first. They keep to `UCX_TLS` and the device
/// lists, and the error is a mistake in those.
pub fn query(need: Need, settings: &Settings) -> Result<Vec<Offer>> {
    let mut found = crate::survey(&crate::components(), settings)?;
    found.retain(|it| it.usage.as_ref().is_ok_and(|usage| usage.contains(Usage::DATA)));
    found.retain(|it| it.component.medium() != Medium::Loopback);
    found.sort_by_key(|it| it.component.medium());
    let wants_gpus = need.contains(Need::GPU) && gpu::Allowed::new(settings).copy;
    let gpus = if wants_gpus { gpu::devices().unwrap_or_default() } else { Vec::new() };
    let (identity, mut offers) = (Identity::random()?, Vec::new());
    for Found { component, device, .. } in found {
        let transport = component.name();
        if transport == datagram::SRD.name {
            offers.extend(direct(device.clone(), settings, &gpus));
        }
        let iface = component.open(&device, settings).and_then(|md| md.open_iface(&identity));
        if iface.is_ok_and(|iface| iface.attr().caps.contains(Caps::AM_BCOPY)) {
            let (mut provides, max_message, max_rma) = (Need::all(), usize::MAX, usize::MAX);
            provides.set(Need::GPU, !gpus.is_empty());
            offers.push(Offer {
                path: Path::Full,
                transport,
                device,
                provides,
                max_message,
                max_rma,
            });
        }
    }
    offers.retain(|offer| offer.provides.contains(need));
    offers.sort_by_key(|offer| offer.path);
    Ok(offers)
}

fn direct(device: String, settings: &Settings, gpus: &[GpuInfo]) -> Result<Offer> {
    let port = Port::open(&device, settings)?;
    let sizes = Sizes::of(&port, Service::Direct)?;
    let mut provides = Need::MSG;
    provides.set(Need::READ, sizes.read > 0);
    provides.set(Need::WRITE, sizes.write > 0);
    let is_reached = |gpu| settings.ib_gpu_direct_rdma && port.hca.reaches(gpu);
    provides.set(Need::GPU, !gpus.is_empty() && gpus.iter().all(is_reached));
    let (max_message, max_rma) = (sizes.message, sizes.read.max(sizes.write));
    let transport = datagram::SRD.name;
    Ok(Offer { path: Path::Direct, transport, device, provides, max_message, max_rma })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needs_are_read_from_a_list() {
        assert_eq!("msg, RMA".parse::<Need>().unwrap(), Need::MSG | Need::READ | Need::WRITE);
        for text in ["", "msg,", "tags"] {
            assert!(text.parse::<Need>().unwrap_err().to_string().contains("use msg,"));
        }
    }
}
