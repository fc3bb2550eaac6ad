//! Worker addresses, and the transports' addresses inside them.

use rucx_sim::{Random, script};
use uct::{Peer, internals::Parsers};
use wireup::Address;

use crate::{assert_one_line, peer::Subject};

pub fn of_worker(random: Random) {
    script::address(random, |packed| match Address::unpack(packed) {
        Ok(address) => {
            assert_one_line(&address);
            address.ifaces.iter().for_each(assert_one_line);
            // Mending bad text can make it longer than a field holds.
            if !format!("{address:?}").contains(char::REPLACEMENT_CHARACTER) {
                assert_eq!(Address::unpack(&address.pack()).unwrap(), address);
            }
        }
        Err(error) => assert_one_line(error),
    });
}

/// Only judges the distance. From loopback, that takes no system call.
pub fn of_transports(mut random: Random) {
    let Subject { identity, iface, .. } =
        Subject::new(random.pick(&["self", "posix", "cma", "tcp"]));
    let reach = |address: &[u8]| iface.reach(Peer { identity: &identity, address, name: "x" });
    let valid = iface.address();
    assert_eq!(reach(&valid).unwrap(), 0);
    while random.has_tape() {
        let mut address = valid.clone();
        random.damage(&mut address);
        reach(&address).err().into_iter().for_each(assert_one_line);
    }
}

pub fn of_verbs(mut random: Random) {
    // A RoCE v2 port at 10.0.0.1, queue pair 9 with a window of 2, and a UD queue on that port.
    let port = [&[0; 10][..], &[0xff, 0xff, 10, 0, 0, 1], &[0, 0, 0xff, 0xff, 2, 3, 1]].concat();
    let endpoint = vec![9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1];
    let queue = [&[0], &port[..], &[9, 0, 0, 0, 7, 0, 0, 0, 0, 4]].concat();
    assert_eq!(Parsers::port_distance(&port, 128, &port).unwrap(), (0, 1024));
    assert_eq!(Parsers::rc_window(&endpoint).unwrap(), 2);
    assert_eq!(Parsers::queue_name(&queue).unwrap(), "GID 10.0.0.1, QP 0x9");

    let mut damaged = [port.clone(), endpoint, queue];
    damaged.iter_mut().for_each(|bytes| random.damage(bytes));
    match Parsers::port_distance(&port, random.below(129) as u32, &damaged[0]) {
        Ok((distance, mtu)) => assert!(distance < 2 && (256..=4096).contains(&mtu)),
        Err(error) => assert_one_line(error),
    }
    assert!(Parsers::rc_window(&damaged[1]).ok().is_none_or(|window| window >= 2));
    assert_one_line(Parsers::queue_name(&damaged[2]).unwrap_or_else(|error| error.to_string()));
}
