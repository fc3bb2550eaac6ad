//! The life of lines, and of the trunks that carry them.
//!
//! A trunk is dialled for the first line to a process, and closed with the last. If two hubs dial
//! each other at once, the call of the lower id stands. A line that is still calling when its trunk
//! ends calls again, since the peer may only have had no use for the trunk.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use ucs::{Error, Fd, Interest, Result, Status, engine::Alarm};

use super::{
    member::{Member, Notice, Opened},
    trunk::{ANSWER, CALL, HANG_UP, Heard, Message, Trunk, Unsent, WAKE},
};
use crate::{
    EpId, Identity,
    posix::{
        arena::{Arena, Extent},
        home::Home,
        link::Segments,
        place::Place,
    },
    socket::{self, Call, Connector, Greeting, Kind, Step},
};

/// A peer that is shown a home can reach the others of its segment, and keeps them from closing.
const HOMES_IN_A_SEGMENT: usize = 16;
/// How many trunks may end under one call.
const MAX_REDIALS: u32 = 32;
/// The pause while the kernel lets no descriptors pass.
const CROWDED: Duration = Duration::from_millis(10);
const PAUSES_BEFORE_WARNING: u32 = 1000;

struct Line {
    worker: u64,
    ep: EpId,
    far: Far,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Far {
    /// The other end is the line of this name, in this process.
    Here(u64),
    /// It has the same name, at the hub of this id.
    Hub(u64),
}

enum Stage {
    Calling {
        called: Identity,
        name: String,
        redials: u32,
    },
    /// The welcome has yet to be sent.
    Called {
        peer: Home,
        words: [u64; 2],
    },
    Open,
    /// This end has hung up, and waits for the other to.
    Closing,
    /// The other end has hung up, and waits for this one to.
    Deserted,
}

pub(in crate::posix) struct Exchange {
    id: u64,
    place: Place,
    board: Connector,
    /// By the id of their worker.
    members: HashMap<u64, Member>,
    homes: Arena,
    lines: HashMap<u64, Line>,
    /// Names count up from the hub's random id, so they differ from those of other hubs.
    last_name: u64,
    /// By the id of the other hub, and those ids by the connector's.
    trunks: HashMap<u64, Trunk>,
    hubs: HashMap<EpId, u64>,
    /// Hubs to which something is to be sent at the next reminder.
    crowded: HashSet<u64>,
    /// How many reminders in a row have not sufficed.
    pauses: u32,
}

fn no_such_worker() -> Error {
    Error::os("connect", io::Error::from_raw_os_error(libc::ECONNREFUSED))
}

fn no_segments() -> Error {
    Error::new(Status::Protocol, "the peer's greeting came without its shared memory")
}

/// What the interfaces ask for.
impl Exchange {
    pub(super) fn new(id: u64, place: Place, board: Connector) -> Self {
        let (members, lines, trunks, hubs, crowded, pauses) = Default::default();
        let homes = Arena::new(HOMES_IN_A_SEGMENT);
        Self {
            id,
            place,
            board,
            members,
            homes,
            lines,
            last_name: id,
            trunks,
            hubs,
            crowded,
            pauses,
        }
    }

    /// Returns how many members there are now.
    pub(super) fn admit(&mut self, worker: &Identity, alarm: Arc<Alarm>) -> usize {
        self.members.insert(worker.id, Member::new(*worker, alarm));
        self.members.len()
    }

    pub(super) fn leave(&mut self, worker: u64) -> Option<Arc<Extent>> {
        self.members.get(&worker)?.lines().into_iter().for_each(|line| self.end(line));
        self.members.remove(&worker)?.into_extent()
    }

    /// Starts a line from `worker` to `called`, a member of `hub`. A [`Notice`] tells the outcome.
    pub fn call(&mut self, worker: u64, hub: u64, called: Identity, name: String) -> Result<EpId> {
        self.home(worker)?;
        let (line, stage) = (self.new_name(), Stage::Calling { called, name, redials: 0 });
        let ep = self.add_line(line, worker, Far::Hub(hub), stage);
        if hub != self.id {
            self.queue_call(hub, line);
        } else if let Err(error) = self.join_here(line, &called) {
            self.fail(line, error);
        }
        Ok(ep)
    }

    /// Tells the peer that an open endpoint reads and writes no more. Its id stays taken, and a
    /// [`Notice::HungUp`] follows unless there has been one.
    pub fn hang_up(&mut self, worker: u64, ep: EpId) {
        let Some(name) = self.members.get(&worker).and_then(|it| it.line(ep)) else { return };
        match self.lines.get_mut(&name) {
            Some(Line { stage: stage @ Stage::Open, far, .. }) => {
                *stage = Stage::Closing;
                let far = *far;
                self.signal(far, HANG_UP, name);
            }
            Some(Line { stage: Stage::Deserted, .. }) => self.end(name),
            _ => {}
        }
    }

    /// Frees an id, and ends its line.
    pub fn release(&mut self, worker: u64, ep: EpId) {
        if let Some(name) = self.members.get_mut(&worker).and_then(|it| it.remove_endpoint(ep)) {
            self.end(name);
        }
    }

    /// Wakes the peer of an endpoint, by way of its process's async thread.
    pub fn wake_peer(&mut self, worker: u64, ep: EpId) {
        let Some(name) = self.members.get(&worker).and_then(|it| it.line(ep)) else { return };
        if let Some(line) = self.lines.get(&name) {
            self.signal(line.far, WAKE, name);
        }
    }

    pub fn take_notices(&mut self, worker: u64) -> VecDeque<Notice> {
        self.members.get_mut(&worker).map(Member::take_notices).unwrap_or_default()
    }

    /// Serves the listener and the trunks until none is ready.
    pub fn serve(&mut self) {
        while let Some(step) = self.board.step() {
            match step {
                Step::Called(caller) => self.take_trunk(caller),
                Step::Answered(opened) => self.open_trunk(self.hubs[&opened.ep], opened.wire),
                Step::Failed(id, error) => self.lose_trunk(self.hubs[&id], Some(error)),
                Step::HungUp(id) => self.listen(self.hubs[&id]),
                Step::Reminder => self.send_postponed(),
            }
        }
    }
}

/// Lines.
impl Exchange {
    fn new_name(&mut self) -> u64 {
        self.last_name = self.last_name.wrapping_add(1);
        self.last_name
    }

    fn member(&mut self, worker: u64) -> &mut Member {
        self.members.get_mut(&worker).expect("a worker's lines end before it leaves")
    }

    fn home(&mut self, worker: u64) -> Result<(Home, Arc<Extent>)> {
        self.members.get_mut(&worker).ok_or_else(no_such_worker)?.home(&mut self.homes)
    }

    fn add_line(&mut self, name: u64, worker: u64, far: Far, stage: Stage) -> EpId {
        let ep = self.member(worker).add_endpoint(name);
        self.lines.insert(name, Line { worker, ep, far, stage });
        ep
    }

    /// Hands a line to its interface.
    fn open(&mut self, name: u64, home: Home, segments: Segments, words: [u64; 2]) {
        let Some(line) = self.lines.get_mut(&name) else { return };
        let called = match std::mem::replace(&mut line.stage, Stage::Open) {
            Stage::Calling { name, .. } => Some(name),
            _ => None,
        };
        let (worker, opened) = (line.worker, Opened { ep: line.ep, home, segments, words, called });
        self.member(worker).tell(Notice::Opened(Box::new(opened)));
    }

    /// Joins two workers of this process, which takes no descriptor.
    fn join_here(&mut self, near: u64, called: &Identity) -> Result<()> {
        let Line { worker, ep, .. } = self.lines[&near];
        let found = self.members.get(&called.id).ok_or_else(no_such_worker)?;
        Greeting::new(Kind::Call, called, [0; 2]).check(Kind::Call, &found.identity)?;
        let (ours, theirs) = (self.home(worker)?.0, self.home(called.id)?.0);
        let [to_ours, to_theirs] = Segments::within_process([ours.clone(), theirs.clone()])?;
        let far = self.new_name();
        let far_ep = self.add_line(far, called.id, Far::Here(near), Stage::Open);
        self.lines.entry(near).and_modify(|line| line.far = Far::Here(far));
        self.open(far, theirs, to_ours, [ep.0.into(), worker]);
        self.open(near, ours, to_theirs, [far_ep.0.into(), called.id]);
        Ok(())
    }

    /// Forgets a line, and its trunk if that has no other.
    fn remove(&mut self, name: u64) -> Option<Line> {
        let line = self.lines.remove(&name)?;
        if let Far::Hub(hub) = line.far
            && let Some(trunk) = self.trunks.get_mut(&hub)
            && trunk.lines.remove(&name)
            && trunk.lines.is_empty()
        {
            self.close_trunk(hub);
        }
        Some(line)
    }

    /// Forgets a line, and tells the other end if that has yet to hear.
    fn end(&mut self, name: u64) {
        if let Some(line) = self.remove(name).filter(|it| !matches!(it.stage, Stage::Closing)) {
            self.signal(line.far, HANG_UP, name);
        }
    }

    /// Forgets a line that has not opened, of which the other end knows nothing more.
    fn fail(&mut self, name: u64, error: Error) {
        let Some(Line { worker, ep, stage, .. }) = self.remove(name) else { return };
        match stage {
            Stage::Calling { name, .. } => {
                self.member(worker).tell(Notice::Failed(ep, error.context(name)));
            }
            _ => _ = self.member(worker).remove_endpoint(ep),
        }
    }

    /// Passes `HANG_UP` or `WAKE` to the other end of a line.
    fn signal(&mut self, far: Far, verb: u64, name: u64) {
        match far {
            Far::Here(other) => self.on_signal(verb, other),
            Far::Hub(hub) => self.note(hub, Message::new(verb, name)),
        }
    }

    fn on_signal(&mut self, verb: u64, name: u64) {
        let Some(line) = self.lines.get_mut(&name) else { return };
        let (worker, ep) = (line.worker, line.ep);
        match line.stage {
            _ if verb == WAKE => return self.member(worker).wake(),
            Stage::Calling { .. } | Stage::Called { .. } => {
                return self.fail(name, no_such_worker());
            }
            Stage::Deserted => return,
            Stage::Open => line.stage = Stage::Deserted,
            Stage::Closing => _ = self.remove(name),
        }
        self.member(worker).tell(Notice::HungUp(ep));
    }

    fn on_call(&mut self, hub: u64, call: &Message, files: Result<Vec<Fd>>) {
        let member =
            self.members.get(&call.worker).filter(|_| !self.lines.contains_key(&call.line));
        let Some(called) = member.map(|member| member.identity) else {
            return self.note(hub, Message::new(HANG_UP, call.line));
        };
        let Ok(words) = call.greeting.check(Kind::Call, &called) else {
            return self.refuse(hub, call.line, Greeting::new(Kind::Refusal, &called, [0; 2]));
        };
        let Some(trunk) = self.trunks.get_mut(&hub) else { return };
        let peer = files.and_then(|files| match &files[..] {
            [file] => trunk.home(words[1], file, call.home),
            _ => Err(no_segments()),
        });
        match peer {
            Ok(peer) => {
                trunk.lines.insert(call.line);
                trunk.greetings.push_back(call.line);
                self.add_line(call.line, called.id, Far::Hub(hub), Stage::Called { peer, words });
            }
            Err(error) => self.refuse(hub, call.line, Greeting::refusal(&called, &error)),
        }
    }

    fn refuse(&mut self, hub: u64, line: u64, greeting: Greeting) {
        self.note(hub, Message { greeting, ..Message::new(ANSWER, line) });
    }

    fn on_answer(&mut self, hub: u64, answer: &Message, files: Result<Vec<Fd>>) -> Result<()> {
        let Line { worker, stage: Stage::Calling { called, .. }, .. } = self.lines[&answer.line]
        else {
            return Ok(());
        };
        let words = answer.greeting.check(Kind::Welcome, &called)?;
        let ([file, pair], Some(trunk)) = (&files?[..], self.trunks.get_mut(&hub)) else {
            return Err(no_segments());
        };
        let segments = Segments::join(trunk.home(words[1], file, answer.home)?, pair)?;
        let (home, _) = self.home(worker)?;
        self.open(answer.line, home, segments, words);
        Ok(())
    }

    /// Sends the call or the welcome that a line is waiting to send, if it still is.
    fn greet(&mut self, hub: u64, name: u64) -> Result<Result<(), Unsent>> {
        let Some(&Line { worker, ep, .. }) = self.lines.get(&name) else { return Ok(Ok(())) };
        let ((home, extent), own) = (self.home(worker)?, [ep.0.into(), worker]);
        let Some(trunk) = self.trunks.get_mut(&hub) else { return Ok(Ok(())) };
        let message = |verb, kind, called: &Identity| Message {
            verb,
            line: name,
            worker: called.id,
            home: extent.offset as u64,
            greeting: Greeting::new(kind, called, own),
        };
        Ok(match &self.lines[&name].stage {
            Stage::Calling { called, .. } => {
                trunk.send(&message(CALL, Kind::Call, called), &[extent.file.as_fd()])
            }
            &Stage::Called { ref peer, words } => {
                let (segments, pair) = Segments::create(peer.clone())?;
                let welcome = message(ANSWER, Kind::Welcome, &self.members[&worker].identity);
                // Only then may the interface send, or its messages could die with this process.
                let sent = trunk.send(&welcome, &[extent.file.as_fd(), pair.as_fd()]);
                sent.map(|()| self.open(name, home, segments, words))
            }
            _ => Ok(()),
        })
    }
}

/// Trunks.
impl Exchange {
    fn queue_call(&mut self, hub: u64, line: u64) {
        if !self.trunks.contains_key(&hub) {
            let route = match self.place.route(hub) {
                Ok(route) => route,
                Err(error) => return self.fail(line, error),
            };
            let (identity, name) = (super::identity(hub), "its process".into());
            let call = Call { identity, name, routes: [route].into(), words: [self.id, 0] };
            let id = self.board.dial(call);
            self.hubs.insert(id, hub);
            self.trunks.insert(hub, Trunk::new(id));
        }
        self.trunks.entry(hub).and_modify(|trunk| {
            trunk.lines.insert(line);
            trunk.greetings.push_back(line);
        });
        self.send(hub);
    }

    fn take_trunk(&mut self, mut caller: socket::Opened) {
        let (id, [hub, _]) = (caller.ep, caller.words);
        let is_taken = |trunk: &Trunk| trunk.wire.is_some() || self.id < hub;
        let welcomed = match hub == self.id || self.trunks.get(&hub).is_some_and(is_taken) {
            true => Err(Error::new(Status::Busy, "there is a socket between the two already")),
            false => self.board.welcome(&mut caller, [0; 2]),
        };
        if let Err(error) = welcomed {
            return self.board.refuse(caller, &error);
        }
        let trunk = self.trunks.entry(hub).or_insert_with(|| Trunk::new(id));
        let dialled = std::mem::replace(&mut trunk.id, id);
        if self.hubs.remove(&dialled).is_some() {
            self.board.release(dialled);
        }
        self.hubs.insert(id, hub);
        self.open_trunk(hub, caller.wire);
    }

    fn open_trunk(&mut self, hub: u64, wire: socket::Wire) {
        wire.attend(Interest::EPOLLIN);
        self.trunks.entry(hub).and_modify(|trunk| trunk.wire = Some(wire));
        self.send(hub);
    }

    fn close_trunk(&mut self, hub: u64) -> HashSet<u64> {
        let Some(trunk) = self.trunks.remove(&hub) else { return HashSet::new() };
        self.hubs.remove(&trunk.id);
        self.board.release(trunk.id);
        trunk.lines
    }

    /// With `refused` it never opened.
    fn lose_trunk(&mut self, hub: u64, refused: Option<Error>) {
        let lines = self.close_trunk(hub);
        self.place.remove_if_dead(hub);
        for name in lines {
            match (self.lines.get_mut(&name).map(|line| &mut line.stage), &refused) {
                (Some(Stage::Calling { .. }), Some(error)) => self.fail(name, error.clone()),
                (Some(Stage::Calling { redials: redials @ ..MAX_REDIALS, .. }), None) => {
                    *redials += 1;
                    self.queue_call(hub, name);
                }
                _ => {
                    self.on_signal(HANG_UP, name);
                    self.lines.remove(&name);
                }
            }
        }
    }

    fn listen(&mut self, hub: u64) {
        self.trunks.get_mut(&hub).into_iter().for_each(Trunk::retry);
        while let Some(trunk) = self.trunks.get(&hub) {
            let (message, files) = match trunk.receive() {
                Heard::Message(message, files) => (message, files),
                Heard::Nothing => return self.send(hub),
                Heard::End => return self.lose_trunk(hub, None),
            };
            match message.verb {
                CALL => self.on_call(hub, &message, files),
                // This end has hung up meanwhile.
                ANSWER | HANG_UP | WAKE if !trunk.lines.contains(&message.line) => {}
                ANSWER => {
                    if let Err(error) = self.on_answer(hub, &message, files) {
                        self.note(hub, Message::new(HANG_UP, message.line));
                        self.fail(message.line, error);
                    }
                }
                HANG_UP | WAKE => self.on_signal(message.verb, message.line),
                _ => return self.lose_trunk(hub, None),
            }
        }
    }

    fn note(&mut self, hub: u64, note: Message) {
        let Some(trunk) = self.trunks.get_mut(&hub) else { return };
        trunk.queue(note);
        if let Err(unsent) = trunk.send_notes() {
            self.postpone(hub, unsent);
        }
    }

    fn postpone(&mut self, hub: u64, why: Unsent) {
        if let Unsent::Crowded = why {
            self.crowded.insert(hub);
            self.board.remind(CROWDED);
        }
    }

    fn send_postponed(&mut self) {
        std::mem::take(&mut self.crowded).into_iter().for_each(|hub| self.send(hub));
        self.pauses = if self.crowded.is_empty() { 0 } else { self.pauses.saturating_add(1) };
        if self.pauses == PAUSES_BEFORE_WARNING {
            ucs::log!(
                Warn,
                "connections wait, since too many descriptors are on their way between this \
                 user's processes; raise `ulimit -n`, which limits those too"
            );
        }
    }

    /// Sends what waits for a trunk.
    fn send(&mut self, hub: u64) {
        while let Some(trunk) = self.trunks.get_mut(&hub).filter(|trunk| trunk.can_send()) {
            if let Err(unsent) = trunk.send_notes() {
                return self.postpone(hub, unsent);
            }
            let Some(name) = trunk.greetings.pop_front() else { return };
            match self.greet(hub, name) {
                Ok(Ok(())) => {}
                Ok(Err(unsent)) => {
                    self.trunks.entry(hub).and_modify(|trunk| trunk.greetings.push_front(name));
                    return self.postpone(hub, unsent);
                }
                Err(error) => {
                    let called = self.members[&self.lines[&name].worker].identity;
                    self.refuse(hub, name, Greeting::refusal(&called, &error));
                    self.fail(name, error);
                }
            }
        }
    }
}
