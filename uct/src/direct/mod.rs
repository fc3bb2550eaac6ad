//! The direct path: the thinnest safe layer over an EFA device.
//!
//! An [`Endpoint`] sends single packets and reads and writes registered memory, reliably but in
//! any order. It has no tags, no atomics, no connections and no thread, and copies nothing.
//! [`query`] tells whether that is enough for an application on this host.
//!
//! ```no_run
//! use uct::{Access, direct::{self, Endpoint, Need, Path}};
//!
//! let settings = ucs::Settings::from_env()?;
//! let offers = direct::query(Need::MSG, &settings)?;
//! let offer = offers.iter().find(|offer| offer.path == Path::Direct).ok_or("no EFA here")?;
//! let mut endpoint = Endpoint::open(&offer.device, &settings)?;
//! let peer = endpoint.add_peer(&endpoint.address(), "this process")?;
//! let inbox = endpoint.register(vec![0; 64], Access::LOCAL_WRITE)?;
//!
//! endpoint.receive(inbox, 0..64, 1).map_err(|why| format!("{why:?}"))?;
//! endpoint.send_inline(peer, b"hello", 2).map_err(|why| format!("{why:?}"))?;
//! let len = loop {
//!     match endpoint.poll() {
//!         Some(done) if done.context == 1 => break done.result?,
//!         Some(done) => _ = done.result?,
//!         None => {}
//!     }
//! };
//! assert_eq!(endpoint.bytes(inbox).take(len).to_vec(), b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod endpoint;
mod offer;
pub(crate) mod queue;

pub use endpoint::{Completion, Endpoint, Limits, PeerId, RegionId, RemoteRegion};
pub use offer::{Need, Offer, Path, query};
