//! The faults of `IBMOCK_FAULTS`, and the dice that trigger them.

use crate::abi::codes::port;
use crate::profile::{MAX_DEVICES, Profile, Speed, mtu_bytes};
use crate::wire::Transport;

/// The subnet or the fabric that a device is on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Numbered(u8),
    /// Device N of every host is on network N.
    ByDevice,
}

impl Network {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let number = text.parse().ok().filter(|&number| number < MAX_DEVICES).map(Self::Numbered);
        number.or((text == "device").then_some(Self::ByDevice)).ok_or("0 to 31, or device")
    }

    pub fn of(self, device: u8) -> u8 {
        match self {
            Self::Numbered(number) => number,
            Self::ByDevice => device,
        }
    }
}

/// One group of faults.
#[derive(Clone, Debug, PartialEq)]
pub struct Faults {
    pub seed: Option<u64>,
    pub loss: f64,
    pub dup: f64,
    pub reorder: f64,
    pub rnr: f64,
    pub qp_error: f64,
    /// The next send stops its QP.
    pub one_qp_error: bool,
    /// Requests take effect, and their answers vanish.
    pub acks_lost: bool,
    pub fatal: bool,
    /// How many neighbour lookups time out before each one that succeeds.
    pub arp_loss: u64,
    /// How many milliseconds each of those takes.
    pub arp_wait: u64,
    /// Other processes have left so many queue pairs of the device.
    pub max_qp: u64,
    pub port: u32,
    pub memlock: u64,
    pub sparse_gids: bool,
    pub no_gids: bool,
    pub open_denied: bool,
    pub no_sysfs: bool,
    pub gbps: Option<u32>,
    /// An `ibv_mtu`.
    pub mtu: Option<u32>,
    pub subnet: Network,
    pub fabric: Network,
    /// What the site has set for RoCE: the traffic class of all packets, and the lossless priority.
    pub tclass: Option<u8>,
    pub lossless: Option<u8>,
    /// EFA refuses a second address handle for one GID in a protection domain.
    pub unique_ah: bool,
    pub new_provider: bool,
    /// The ways to register GPU memory.
    pub dmabuf: bool,
    pub peermem: bool,
    /// One bit for each `Transport` whose packets vanish.
    blackhole: u8,
    /// The only device affected.
    pub device: Option<u8>,
    /// Sends that the process posts before the faults begin.
    pub after: u64,
}

impl Faults {
    pub const NONE: Self = Self {
        seed: None,
        loss: 0.0,
        dup: 0.0,
        reorder: 0.0,
        rnr: 0.0,
        qp_error: 0.0,
        one_qp_error: false,
        acks_lost: false,
        fatal: false,
        arp_loss: 0,
        arp_wait: 0,
        max_qp: u64::MAX,
        port: port::ACTIVE,
        memlock: u64::MAX,
        sparse_gids: false,
        no_gids: false,
        open_denied: false,
        no_sysfs: false,
        gbps: None,
        mtu: None,
        subnet: Network::Numbered(0),
        fabric: Network::Numbered(0),
        tclass: None,
        lossless: Some(3),
        unique_ah: false,
        new_provider: false,
        dmabuf: true,
        peermem: false,
        blackhole: 0,
        device: None,
        after: 0,
    };

    /// Semicolons part the groups.
    pub fn parse(text: &str, profile: &Profile) -> Result<Vec<Self>, String> {
        text.split(';').map(|group| Self::parse_group(group, profile)).collect()
    }

    fn parse_group(text: &str, profile: &Profile) -> Result<Self, String> {
        let mut faults = Self::NONE;
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            faults
                .set(name, value)
                .map_err(|wanted| format!("IBMOCK_FAULTS: \"{item}\": expected {wanted}"))?;
            if faults.device.is_some_and(|device| device >= profile.devices) {
                let last = profile.devices - 1;
                return Err(format!("IBMOCK_FAULTS: \"{item}\": expected 0 to {last}"));
            }
        }
        Ok(faults)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let chance = || {
            value
                .parse()
                .ok()
                .filter(|p| (0.0..=1.0).contains(p))
                .ok_or("a probability from 0 to 1")
        };
        let count = || value.parse::<u64>().map_err(|_| "a whole number");
        match (name, value) {
            ("seed", _) => self.seed = Some(count()?),
            ("after", _) => self.after = count()?,
            ("loss", _) => self.loss = chance()?,
            ("dup", _) => self.dup = chance()?,
            ("reorder", _) => self.reorder = chance()?,
            ("rnr", _) => self.rnr = chance()?,
            ("qp_error", "once") => self.one_qp_error = true,
            ("qp_error", _) => {
                self.qp_error = chance().or(Err("a probability from 0 to 1, or once"))?
            }
            ("acks", "lost") => self.acks_lost = true,
            ("acks", _) => return Err("lost"),
            ("adapter", "dead") => self.fatal = true,
            ("adapter", _) => return Err("dead"),
            ("arp_loss", _) => self.arp_loss = count()?,
            ("arp_wait", _) => self.arp_wait = count()?,
            ("max_qp", _) => self.max_qp = count()?,
            ("memlock", _) => {
                self.memlock = size(value).ok_or("a size such as 65536, 64k or 8m")?
            }
            ("device", _) => self.device = Some(count()?.min(u8::MAX.into()) as u8),
            ("speed", _) => {
                let speed = value.parse().ok().and_then(Speed::of);
                self.gbps = Some(speed.ok_or("10, 25, 40, 50, 100, 200, 400 or 800")?.gbps)
            }
            ("mtu", _) => {
                let code = (1..=5).find(|&code| value.parse() == Ok(mtu_bytes(code)));
                self.mtu = Some(code.ok_or("256, 512, 1024, 2048 or 4096")?)
            }
            ("subnet", _) => self.subnet = Network::parse(value)?,
            ("fabric", _) => self.fabric = Network::parse(value)?,
            ("tclass", _) => self.tclass = Some(value.parse().map_err(|_| "0 to 255")?),
            ("lossless", "none") => self.lossless = None,
            ("lossless", _) => {
                let priority = value.parse().ok().filter(|&priority| priority < 8);
                self.lossless = Some(priority.ok_or("0 to 7, or none")?)
            }
            ("sysfs", "none") => self.no_sysfs = true,
            ("sysfs", _) => return Err("none"),
            ("ah", "unique") => self.unique_ah = true,
            ("ah", _) => return Err("unique"),
            ("provider", "new" | "old") => self.new_provider = value == "new",
            ("provider", _) => return Err("new or old"),
            ("dmabuf", "none") => self.dmabuf = false,
            ("dmabuf", _) => return Err("none"),
            ("peermem", "loaded") => self.peermem = true,
            ("peermem", _) => return Err("loaded"),
            ("port", "active") => self.port = port::ACTIVE,
            ("port", "init") => self.port = port::INIT,
            ("port", "down") => self.port = port::DOWN,
            ("port", _) => return Err("active, init or down"),
            ("gids", "sparse" | "dense") => self.sparse_gids = value == "sparse",
            ("gids", "none") => self.no_gids = true,
            ("gids", _) => return Err("sparse, dense or none"),
            ("open", "denied") => self.open_denied = true,
            ("open", _) => return Err("denied"),
            ("blackhole", "rc") => self.blackhole |= 1 << Transport::Rc as u8,
            ("blackhole", "ud") => self.blackhole |= 1 << Transport::Ud as u8,
            ("blackhole", "srd") => self.blackhole |= 1 << Transport::Srd as u8,
            ("blackhole", "all") => self.blackhole = u8::MAX,
            ("blackhole", _) => return Err("rc, ud, srd or all"),
            _ => {
                return Err(
                    "one of loss, dup, reorder, rnr, qp_error, acks, adapter, arp_loss, arp_wait, max_qp, port, blackhole, memlock, gids, open, sysfs, speed, mtu, subnet, fabric, tclass, lossless, ah, provider, dmabuf, peermem, device, after, seed",
                );
            }
        }
        Ok(())
    }

    /// Whether a request can enter or leave the device.
    pub fn passes(&self, transport: Transport) -> bool {
        self.port == port::ACTIVE && !self.fatal && self.blackhole & (1 << transport as u8) == 0
    }
}

fn size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let power = ["", "k", "m", "g"]
        .iter()
        .position(|unit| unit.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// SplitMix64. Each queue has its own, so that one's luck does not depend on how threads interleave.
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Self(seed).roll() ^ Self(!stream).roll())
    }

    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && ((self.roll() >> 11) as f64) < probability * (1u64 << 53) as f64
    }
}
