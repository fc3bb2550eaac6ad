//! Following a device to its new addresses.
//!
//! A listener on a former address stays open, and works again if that address comes back. Without
//! it, our host would tell callers that the worker is gone.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ucs::Result;

use super::{Binding, DeviceConfig, explain};
use crate::{
    socket::Connector,
    tcp::device::{Interface, Net},
};

/// Beyond this many listeners, one on a former address is closed for each new one.
const MAX_LISTENERS: usize = 4;

impl DeviceConfig {
    pub fn is_loopback(&self) -> bool {
        self.nets.iter().all(|net| net.ip.is_loopback())
    }

    /// The one interface that this device is.
    pub fn find<'a>(&self, all: &'a [Interface]) -> Option<&'a Interface> {
        all.iter().find(|it| it.name == self.device).filter(|_| !self.is_shared)
    }

    /// The device on a host that has `all`. Addresses that nothing has replaced are kept, since
    /// they may come back, and peers know no others.
    pub fn updated(self: &Arc<Self>, all: &[Interface]) -> Arc<Self> {
        let (mut index, mut nets) = (self.index, self.nets.clone());
        for (name, net) in self.members.iter().zip(&mut nets) {
            let member = all.iter().find(|it| it.name == *name && !it.nets.contains(net));
            *net = member.and_then(Interface::routable).unwrap_or(*net);
        }
        if let Some(interface) = self.find(all) {
            let is_replaced = |old: &Net| interface.nets.iter().any(|new| new.can_replace(*old));
            nets.retain(|net| !is_replaced(net));
            nets.splice(..0, interface.nets.iter().copied());
            nets.sort_by_key(|net| net.rank(self.families));
            index = interface.index();
        }
        if (index, &nets) == (self.index, &self.nets) {
            return Arc::clone(self);
        }
        Arc::new(Self { index, nets, ..Self::clone(self) })
    }
}

impl Binding {
    pub fn config(&self) -> &Arc<DeviceConfig> {
        &self.config
    }

    /// Listens on the addresses of `config` from now on. False if that is worth another try.
    pub fn follow(&mut self, config: Arc<DeviceConfig>, connector: &mut Connector) -> bool {
        self.config = Arc::clone(&config);
        let mut is_done = true;
        for Net { ip, .. } in config.nets.iter().filter(|net| !net.ip.is_loopback()) {
            let wanted = config.to_bind(*ip);
            let is_current = |at: &SocketAddr| {
                let is_at = |net: &Net| config.at(config.to_bind(net.ip), at.port()) == *at;
                config.nets.iter().any(is_at)
            };
            let old = self.listening.iter().position(|at| at.is_ipv4() == ip.is_ipv4());
            if old.is_some_and(|old| is_current(&self.listening[old])) {
                continue;
            }
            match (self.listener(wanted, connector), old) {
                (Ok(Some(at)), Some(old)) => self.listening[old] = at,
                (Ok(Some(at)), None) => self.listening.push(at),
                // The kernel will say when it is no longer tentative.
                (Ok(None), _) => {}
                (Err(error), _) => {
                    ucs::log!(Debug, "{} has a new address: {error}", config.device);
                    is_done = false;
                }
            }
        }
        is_done
    }

    /// Finds or opens a listener on `ip`. `None` if the address cannot be bound yet.
    fn listener(&mut self, ip: IpAddr, connector: &mut Connector) -> Result<Option<SocketAddr>> {
        let config = &self.config;
        if let Some(&known) = self.bound.iter().find(|it| config.at(ip, it.port()) == **it) {
            return Ok(Some(known));
        }
        let (listener, at) = match config.listen(ip) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return Ok(None),
            opened => opened.map_err(|error| explain(ip, &config.ports, error))?,
        };
        // The first addresses are those that most peers know, so later ones give way.
        let spare = self.bound.iter().rposition(|it| !self.listening.contains(it));
        let number = spare.filter(|_| self.bound.len() >= MAX_LISTENERS);
        connector.listen(number.unwrap_or(self.bound.len()), listener)?;
        match number {
            Some(number) => self.bound[number] = at,
            None => self.bound.push(at),
        }
        Ok(Some(at))
    }
}
