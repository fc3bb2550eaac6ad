//! Hosts that are network namespaces, and a switch between them that a case can break.

use std::{fs::File, os::fd::AsRawFd, process::Command};

use nix::sched::{CloneFlags, setns};

use super::{
    Patience,
    netns::{self, ip},
    skip,
};

/// One network namespace.
pub struct Network(File);

impl Network {
    /// Moves the calling thread to a new one, as [`netns::enter`] does.
    pub fn enter() -> Self {
        netns::enter().unwrap_or_else(|why| skip(why));
        // Addresses serve at once.
        let _ipv6_may_be_off = std::fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
        Self::of("thread-self")
    }

    pub fn of(process: impl std::fmt::Display) -> Self {
        Self(File::open(format!("/proc/{process}/ns/net")).unwrap())
    }

    /// Runs `act` with the calling thread in here. Programs that it starts stay here.
    pub fn inside<R>(&self, act: impl FnOnce() -> R) -> R {
        let home = Self::of("thread-self");
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        let result = act();
        setns(&home.0, CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    pub fn ip(&self, commands: &str) {
        self.inside(|| ip(commands));
    }

    /// Resets the connected TCP sockets that `ss` finds with `filter`, and says how many.
    pub fn reset(&self, filter: &str) -> usize {
        let mut ss = Command::new("ss");
        ss.args(["-HKtn", "state", "established"]).args(filter.split_whitespace());
        let output = self.inside(|| ss.output());
        let output = output.unwrap_or_else(|error| skip(format!("cannot run ss: {error}")));
        if !output.stderr.is_empty() {
            skip(format!("ss -K: {}", String::from_utf8_lossy(&output.stderr).trim()));
        }
        output.stdout.iter().filter(|&&byte| byte == b'\n').count()
    }

    /// Waits for a link's carrier.
    pub fn await_carrier(&self, name: &str) {
        self.inside(|| netns::await_carrier(name));
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Each rail is a bridge with a port for each of two hosts. So neither host's carrier tells of the
/// other's.
pub struct Switch(pub Network);

impl Switch {
    /// Gives both hosts a link of this name. Host N, from 1, has the address 10.SUBNET.0.N on it.
    pub fn add_rail(&self, name: &str, subnet: u8, hosts: [&Network; 2]) {
        self.0.ip(&format!("link add {name}-bridge up type bridge mcast_snooping 0"));
        for (number, host) in (1..).zip(hosts) {
            self.0.ip(&format!(
                "link add {name}-{number} up master {name}-bridge type veth peer name {name} netns {}",
                host.path()
            ));
            host.ip(&format!(
                "address add 10.{subnet}.0.{number}/24 dev {name}; link set {name} up"
            ));
        }
        hosts.iter().for_each(|host| host.await_carrier(name));
        self.await_forwarding(name);
    }

    /// A bridge forwards only once it has heard of its ports' carriers.
    pub fn await_forwarding(&self, name: &str) {
        let mut patience = Patience::new("a bridge to forward");
        let mut show = Command::new("ip");
        show.args(["-d", "link", "show", "master", &format!("{name}-bridge")]);
        let mut shown = || String::from_utf8(show.output().unwrap().stdout).unwrap();
        while self.0.inside(&mut shown).matches("state forwarding").count() < 2 {
            patience.note(false);
        }
    }

    /// From now on the rail loses every packet, and both hosts keep their carrier.
    pub fn silence(&self, name: &str) {
        self.0.ip(&format!("link set {name}-2 nomaster"));
    }

    pub fn restore(&self, name: &str) {
        self.0.ip(&format!("link set {name}-2 master {name}-bridge"));
    }

    /// Pulls the cable of the host with this number, or plugs it in.
    pub fn set_cable(&self, name: &str, host: u8, is_plugged: bool) {
        self.0.ip(&format!("link set {name}-{host} {}", if is_plugged { "up" } else { "down" }));
    }
}
