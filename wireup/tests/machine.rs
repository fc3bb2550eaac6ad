//! Two state machines on a model network in virtual time, with crossed connects, and with lanes
//! that break, links that are lost and peers that die at any step.

mod common;

use std::{collections::VecDeque, sync::Arc};

use proptest::prelude::*;
use ucs::{Error, Result, Status};
use uct::EpId;
use wireup::{Address, Fabric, Failure, Lane, Link, NewLanes, PeerKey, Plan, Wireup};

enum Item {
    Connected,
    Message(Vec<u8>),
    Failed,
}

/// One end of a link. Its place in `Net::ends` is its id.
struct End {
    side: usize,
    iface: u8,
    other: Option<usize>,
    open: bool,
    inbox: VecDeque<Item>,
}

#[derive(Default)]
struct Net {
    addresses: Vec<Arc<Address>>,
    ends: Vec<End>,
    /// Interfaces over which nothing arrives, by bit.
    broken: u8,
    dead: [bool; 2],
    ready: [Option<(Plan, Vec<Option<Link>>)>; 2],
    /// Whether each side waits for `ready` or `unreachable`.
    waiting: [bool; 2],
    gave_up: bool,
    /// Whether a connection outlives its lanes, and whether each side's has none now.
    resumes: bool,
    suspended: [bool; 2],
    new_lanes: [Option<NewLanes>; 2],
    lacked_room: [bool; 2],
    /// The side that is acting.
    side: usize,
}

impl Net {
    fn end(&mut self, side: usize, iface: u8, other: Option<usize>) -> Link {
        self.ends.push(End { side, iface, other, open: true, inbox: VecDeque::new() });
        Link { iface, ep: EpId(self.ends.len() as u32 - 1) }
    }

    fn fail(&mut self, end: usize) {
        self.ends[end].other = None;
        self.ends[end].inbox.push_back(Item::Failed);
    }

    /// Closing an endpoint-to-endpoint link tells the peer nothing.
    fn hang_up(&mut self, end: usize) {
        let End { side, iface, other, .. } = self.ends[end];
        self.ends[end].open = false;
        if let Some(other) =
            other.filter(|_| self.addresses[side].iface(iface).unwrap().transport != "rc")
        {
            self.fail(other);
        }
    }
}

impl Fabric for Net {
    fn plan(&mut self, peer: &Address, failures: &[Failure], is_crowded: bool) -> Result<Plan> {
        common::select_with(&self.addresses[self.side], peer, failures, &[], is_crowded).plan
    }

    fn plan_again(&mut self, peer: &Address, failures: &[Failure], _: bool) -> Result<Plan> {
        self.plan(peer, failures, false)
    }

    fn vet(&mut self, _: PeerKey, _: &Plan, _: bool) -> Result<(), (usize, Error)> {
        Ok(())
    }

    fn connect(&mut self, lane: Lane, _: &Address) -> Result<Link> {
        let (link, ours) = (self.end(self.side, lane.local, None), self.ends.len() - 1);
        if self.dead[1 - self.side] || self.broken & 1 << lane.local != 0 {
            self.fail(ours);
        } else {
            self.end(1 - self.side, lane.remote, Some(ours));
            self.ends[ours].other = Some(ours + 1);
            self.ends[ours].inbox.push_back(Item::Connected);
        }
        Ok(link)
    }

    fn create(&mut self, lane: Lane, _: bool) -> Result<(Link, Vec<u8>)> {
        let link = self.end(self.side, lane.local, None);
        Ok((link, link.ep.0.to_le_bytes().into()))
    }

    fn join(&mut self, link: Link, _: Lane, _: &Address, endpoint: &[u8]) -> Result<()> {
        self.ends[link.ep.0 as usize].other =
            Some(u32::from_le_bytes(endpoint.try_into().unwrap()) as usize);
        Ok(())
    }

    fn send(&mut self, link: Link, message: Vec<u8>) {
        let ours = link.ep.0 as usize;
        assert!(self.ends[ours].open, "a send on a closed link");
        match self.ends[ours]
            .other
            .filter(|&other| self.ends[other].open && self.broken & 1 << link.iface == 0)
        {
            Some(other) => self.ends[other].inbox.push_back(Item::Message(message)),
            None => self.fail(ours),
        }
    }

    fn close(&mut self, link: Link) {
        assert!(self.ends[link.ep.0 as usize].open, "a link was closed twice");
        self.hang_up(link.ep.0 as usize);
    }

    fn ready(
        &mut self,
        _: PeerKey,
        _: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
        _: &[Failure],
    ) {
        assert!(
            self.ready[self.side].replace((plan.clone(), links.into())).is_none(),
            "two connections"
        );
        assert!(
            links.iter().flatten().all(|link| self.broken & 1 << link.iface == 0),
            "an unprobed lane"
        );
        self.waiting[self.side] = false;
    }

    fn deserted(&mut self, _: PeerKey) {
        let (_, links) = self.ready[self.side].as_ref().expect("only lanes can be left");
        self.ends[links[0].unwrap().ep.0 as usize].inbox.push_back(Item::Failed);
    }

    fn resumed(&mut self, key: PeerKey, peer: &Arc<Address>, plan: &Plan, links: &[Option<Link>]) {
        assert!(std::mem::take(&mut self.suspended[self.side]));
        self.ready(key, peer, plan, links, &[]);
    }

    fn gone(&mut self, _: PeerKey, _: Error) {
        unreachable!("no call is refused, and either side would start afresh")
    }

    fn may_start_afresh(&mut self, _: PeerKey) -> bool {
        std::mem::take(&mut self.suspended[self.side])
    }

    fn ready_to_move(&mut self, _: PeerKey, lanes: NewLanes) {
        assert!(self.new_lanes[self.side].replace(lanes).is_none(), "two moves");
    }

    fn move_failed(&mut self, _: PeerKey) {
        self.new_lanes[self.side] = None;
    }

    fn lacks_room(&mut self, _: PeerKey) {
        self.lacked_room[self.side] = true;
    }

    fn unreachable(&mut self, _: PeerKey, _: Error, _: &[Failure]) {
        assert!(std::mem::take(&mut self.waiting[self.side]));
        self.gave_up = true;
    }
}

/// Delivers the next item of one of the ends that have any. False if none has.
fn deliver(net: &mut Net, machines: &mut [Wireup; 2], choice: usize) -> bool {
    let due: Vec<_> = (0..net.ends.len())
        .filter(|&it| net.ends[it].open && !net.ends[it].inbox.is_empty())
        .collect();
    let Some(&end) = due.get(choice % due.len().max(1)) else { return false };
    let (side, link) =
        (net.ends[end].side, Link { iface: net.ends[end].iface, ep: EpId(end as u32) });
    let in_use = net.ready[side].as_ref().is_some_and(|(_, links)| links.contains(&Some(link)));
    net.side = side;
    match net.ends[end].inbox.pop_front().unwrap() {
        Item::Failed if in_use && net.resumes => {
            let key = PeerKey::of(&net.addresses[1 - side]);
            (net.ready[side], net.suspended[side], net.waiting[side]) = (None, true, true);
            machines[side].suspend(key).into_iter().for_each(|link| net.close(link));
            machines[side].resume(net, key, true);
        }
        Item::Failed if in_use => {
            net.ready[side] = None;
            machines[side].end(net, PeerKey::of(&net.addresses[1 - side]));
        }
        _ if in_use => {}
        Item::Failed => {
            let status = if end % 3 == 2 { Status::Io } else { Status::TimedOut };
            machines[side].failed(net, link, Error::new(status, "lost"));
        }
        Item::Connected => machines[side].connected(net, link),
        Item::Message(message) => machines[side].message(net, link, &message),
    }
    true
}

#[derive(Clone, Debug)]
enum Move {
    Want(usize),
    Deliver(usize),
    Lose(usize),
    Die(usize),
}

fn moves(faults: u32) -> impl Strategy<Value = Vec<Move>> {
    let one = prop_oneof![
        8 => (0..2_usize).prop_map(Move::Want),
        40 => (0..64_usize).prop_map(Move::Deliver),
        2 * faults => (0..64_usize).prop_map(Move::Lose),
        faults => (0..2_usize).prop_map(Move::Die),
    ];
    prop::collection::vec(one, 1..60)
}

/// Plays `moves`, lets the network settle, and checks what must hold whatever happened.
fn play(ifaces: &str, broken: u8, most_paired: [usize; 2], moves: Vec<Move>) -> (Net, [Wireup; 2]) {
    let mut quiet = ucs::Settings::default();
    quiet.log_level = ucs::log::Level::Error;
    ucs::log::configure(&quiet);
    let addresses = [1, 2].map(|id| Arc::new(common::address(id, ifaces)));
    let mut machines =
        [0, 1].map(|side| Wireup::new(Arc::clone(&addresses[side]), most_paired[side]));
    let mut net = Net { addresses: addresses.to_vec(), broken, ..Net::default() };
    for step in [Move::Want(0)].into_iter().chain(moves) {
        match step {
            Move::Want(side) if !net.dead[side] && net.ready[side].is_none() => {
                (net.side, net.waiting[side]) = (side, true);
                machines[side].want(&mut net, &addresses[1 - side]);
            }
            Move::Want(_) => {}
            Move::Deliver(choice) => drop(deliver(&mut net, &mut machines, choice)),
            Move::Lose(choice) => {
                let end = choice % net.ends.len();
                net.ends[end].other.into_iter().chain([end]).for_each(|end| net.fail(end));
            }
            Move::Die(side) => {
                (net.dead[side], net.waiting[side], net.ready[side]) = (true, false, None);
                for end in 0..net.ends.len() {
                    if net.ends[end].side == side && net.ends[end].open {
                        net.hang_up(end);
                    }
                }
            }
        }
    }
    assert!((0..5000).any(|turn| !deliver(&mut net, &mut machines, turn * 7)), "it never settles");
    assert_eq!(net.waiting, [false; 2], "a side hangs");
    for side in (0..2).filter(|side| !net.dead[*side]) {
        let open = net.ends.iter().filter(|end| end.side == side && end.open).count();
        let used = net.ready[side].as_ref().map_or(0, |(_, links)| links.iter().flatten().count());
        assert_eq!(open, used, "links are left over");
        assert!(!machines[side].is_busy());
    }
    match &net.ready {
        [Some((_, ours)), Some((_, theirs))] => {
            let other =
                |link: &Option<Link>| link.and_then(|link| net.ends[link.ep.0 as usize].other);
            let end = |link: &Option<Link>| link.map(|link| link.ep.0 as usize);
            assert!(ours.iter().map(other).eq(theirs.iter().map(end)), "the lanes disagree");
        }
        ready => assert!(ready.iter().all(Option::is_none), "half a connection"),
    }
    (net, machines)
}

#[test]
fn a_dead_peer_takes_two_timeouts_however_many_devices_there_are() {
    let addresses = [1, 2].map(|id| Arc::new(common::address(id, "ud/a ud/ba ud/ca rc/a")));
    let mut machine = Wireup::new(Arc::clone(&addresses[0]), 1);
    let (dead, waiting) = ([false, true], [true, false]);
    let mut net = Net { addresses: addresses.to_vec(), dead, waiting, ..Net::default() };
    machine.want(&mut net, &addresses[1]);
    let mut calls = Vec::new();
    while net.waiting[0] {
        // The calls that are under way time out together.
        let open: Vec<_> = (0..net.ends.len()).filter(|&end| net.ends[end].open).collect();
        calls.push(open.len());
        for end in open {
            let link = Link { iface: net.ends[end].iface, ep: EpId(end as u32) };
            machine.failed(&mut net, link, Error::new(Status::TimedOut, "silence"));
        }
    }
    assert_eq!(calls, [1, 8]);
    assert!(net.gave_up && !machine.is_busy());
}

const SITES: [&str; 4] =
    ["tcp/a", "tcp/a tcp/b", "tcp/a shm/m copy/m", "tcp/a rc/x rc/y ud/x tcp/b"];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn crossed_connects_end_as_one_connection_on_lanes_that_work(site in 0..4_usize, broken: u8, most in [0..2_usize, 0..2], moves in moves(0)) {
        let (net, _) = play(SITES[site], broken & !1, most, moves);
        prop_assert!(net.ready[0].is_some() && !net.gave_up);
    }

    #[test]
    fn loss_and_death_at_any_step_leave_nothing_behind(site in 0..4_usize, broken: u8, most in [0..2_usize, 0..2], moves in moves(1)) {
        play(SITES[site], broken & broken >> 3, most, moves);
    }

    #[test]
    fn both_sides_call_again_and_agree_on_new_lanes_whenever_a_link_is_lost(site in 0..4_usize, moves in moves(2)) {
        let (mut net, mut machines) = play(SITES[site], 0, [1, 1], vec![]);
        net.resumes = true;
        for step in moves {
            match step {
                Move::Deliver(choice) => drop(deliver(&mut net, &mut machines, choice)),
                Move::Lose(choice) => {
                    let end = net.ends.len() - 1 - choice % net.ends.len().min(8);
                    net.ends[end].other.into_iter().chain([end]).for_each(|end| net.fail(end));
                }
                Move::Want(_) | Move::Die(_) => {}
            }
        }
        for turn in 0..5000 {
            if deliver(&mut net, &mut machines, turn * 7) {
                continue;
            }
            let Some(side) = net.ready.iter().position(Option::is_none) else { break };
            (net.side, net.waiting[side]) = (side, true);
            let peer = Arc::clone(&net.addresses[1 - side]);
            machines[side].want(&mut net, &peer);
        }
        let [Some((_, ours)), Some((_, theirs))] = &net.ready else { panic!("a side hangs") };
        let other = |link: &Option<Link>| link.and_then(|link| net.ends[link.ep.0 as usize].other);
        prop_assert!(ours.iter().map(other).eq(theirs.iter().map(|link| link.map(|it| it.ep.0 as usize))));
    }

    #[test]
    fn either_side_can_be_too_crowded_for_paired_lanes(most in [0..2_usize, 0..2], has_ud: bool, moves in moves(0)) {
        let (net, machines) = play(if has_ud { SITES[3] } else { "tcp/a rc/x" }, 0, most, moves);
        for (side, machine) in machines.iter().enumerate() {
            let is_paired = machine.is_paired(PeerKey::of(&net.addresses[1 - side]));
            prop_assert_eq!(is_paired, most == [1, 1] || !has_ud);
        }
    }

    #[test]
    fn crossed_moves_end_as_one_beside_the_old_lanes(choices in prop::collection::vec(0..64_usize, 0..40)) {
        let (mut net, mut machines) = play(SITES[3], 0, [1, 1], vec![]);
        let keys = [1, 0].map(|peer| PeerKey::of(&net.addresses[peer]));
        for is_paired in [false, true] {
            for &choice in [0].iter().chain(&choices) {
                if choice < 6 {
                    net.side = choice % 2;
                    machines[choice % 2].want_move(&mut net, keys[choice % 2]);
                }
                deliver(&mut net, &mut machines, choice);
            }
            while deliver(&mut net, &mut machines, 0) {}
            let lanes = std::mem::take(&mut net.new_lanes).map(Option::unwrap);
            prop_assert!(lanes[0].number == lanes[1].number && lanes[0].is_callee != lanes[1].is_callee);
            for (side, NewLanes { plan, links, .. }) in lanes.into_iter().enumerate() {
                net.side = side;
                let (old, (_, used)) = (machines[side].suspend(keys[side]), net.ready[side].replace((plan, links)).unwrap());
                machines[side].commit_move(&mut net, keys[side]);
                prop_assert!(old.iter().eq(used.iter().flatten()));
                old.into_iter().for_each(|link| net.close(link));
                prop_assert_eq!(machines[side].is_paired(keys[side]), is_paired);
            }
            while deliver(&mut net, &mut machines, 0) {}
            prop_assert!(machines.iter().all(|it| !it.is_busy()) && net.lacked_room == [false; 2]);
        }
    }
}
