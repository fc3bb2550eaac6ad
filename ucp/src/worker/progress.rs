//! Driving the interfaces: for the owner, for a sleeper, and as the stand-in.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Wake,
    time::Duration,
};

use ucs::{
    Doorbell, Error, Interest, Poller, Ready, Result, Status, Timer,
    engine::{Armed, Driven, Watched},
    settings::AsyncProgress,
};
use uct::cm::Cm;

use super::{ALARM, Parts, Worker};
use crate::{
    conn::{Deadline, Due},
    event::{AmMessage, Event, Events},
};

/// Progress calls between two surveys, which poll every interface and choose those that the calls
/// in between poll. A tick of the async thread, or a wakeup, brings the next one forward.
const SURVEY_EVERY: u32 = 1024;
/// The first and the longest sleep where a device raises no events.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];

/// Stands for the copies between GPUs in a set of ports.
const COPIES: u8 = 63;
const _: () = assert!(uct::MAX_RESOURCES <= COPIES as usize);

/// Wakes and waits for a worker from any thread, without entering it.
#[derive(Debug)]
pub struct Signal {
    events: Arc<Poller>,
    bell: Doorbell,
    /// Spares arming a system call. It is set after the bell rings, so a ring is never left behind.
    is_rung: AtomicBool,
}

impl Signal {
    pub(crate) fn new(watched: &Watched) -> Result<Self> {
        let (events, bell) = (Arc::clone(&watched.events), Doorbell::new()?);
        events.add(&bell, Interest::EPOLLIN, 0)?;
        Ok(Self { events, bell, is_rung: AtomicBool::new(false) })
    }

    /// Makes the descriptor readable, and the next arming fail.
    pub fn signal(&self) {
        self.bell.ring();
        self.is_rung.store(true, SeqCst);
    }

    /// After the worker is armed, sleeps until there may be work. False if `limit` passed.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        self.events.wait(limit)
    }

    fn take(&self) -> bool {
        self.is_rung.load(SeqCst) && self.is_rung.swap(false, SeqCst) && self.bell.take()
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.signal();
    }
}

#[repr(C)]
pub struct Pace {
    /// The ports that have lanes, by bit.
    hot: u64,
    /// The events that the owner's last progress call has yet to take.
    batch: usize,
    until_survey: u32,
    /// The port that is delivering.
    delivering: u8,
    /// Every message is wanted now, whether or not a receive is posted.
    is_draining: bool,
    /// The owner may be asleep on its descriptor.
    is_armed: bool,
    /// Data has moved since the owner's last progress call, so a probe that the owner has made
    /// since may be out of date.
    has_moved: bool,
    surveys: u32,
    nap: Option<(Timer, Duration)>,
    signal: Arc<Signal>,
    watched: Watched,
}

impl Pace {
    pub fn new(signal: Arc<Signal>, watched: Watched) -> Self {
        let (hot, batch, until_survey, delivering, is_draining, is_armed, has_moved, surveys, nap) =
            Default::default();
        Self {
            hot,
            batch,
            until_survey,
            delivering,
            is_draining,
            is_armed,
            has_moved,
            surveys,
            nap,
            signal,
            watched,
        }
    }

    #[inline]
    pub fn delivering(&self) -> u8 {
        self.delivering
    }

    pub fn set_delivering(&mut self, port: u8) {
        self.delivering = port;
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// Whether the stand-in works for an owner that no message would wake.
    pub fn is_unattended(&self) -> bool {
        self.is_draining && !self.is_armed
    }

    pub fn survey_soon(&mut self) {
        self.until_survey = 0;
    }

    /// Has every progress call until the next survey poll for copies between GPUs.
    pub fn poll_copies(&mut self) {
        self.hot |= 1 << COPIES;
    }

    /// Wakes the owner if it sleeps: something has changed that its arming did not cover.
    #[inline]
    pub fn rouse(&mut self) {
        if self.is_armed {
            self.wake();
        }
    }

    #[cold]
    pub fn wake(&mut self) {
        self.is_armed = false;
        self.signal.signal();
    }
}

impl Parts {
    /// Lets the transfers go on that have waited for the owner to pack or to unpack.
    #[inline]
    fn resume(&mut self) {
        self.sends.resume(&mut self.net);
        self.receives.resume(&mut self.net);
    }
}

impl Worker {
    /// Returns how much has happened, and whether there are events to [take](Self::next_event).
    #[inline(always)]
    pub fn progress(&mut self, has_ticked: bool) -> (usize, bool) {
        let parts = &mut self.parts;
        parts.net.conns.next_turn();
        let mut count = match parts.pace.until_survey.checked_sub(1) {
            Some(until_survey) if !has_ticked && parts.net.conns.active().is_empty() => {
                parts.pace.until_survey = until_survey;
                self.poll(self.parts.pace.hot)
            }
            _ => self.pump_and_poll(has_ticked),
        };
        if self.parts.net.has_work() {
            count += self.follow_up();
        }
        let events = &mut self.parts.net.events;
        self.parts.pace.batch = events.len();
        (count + events.len() + events.take_unseen(), events.len() > 0)
    }

    #[inline(never)]
    fn pump_and_poll(&mut self, has_ticked: bool) -> usize {
        let sent = self.pump_all(true);
        let Some(until_survey) =
            self.parts.pace.until_survey.checked_sub(1).filter(|_| !has_ticked)
        else {
            return sent + self.survey(has_ticked);
        };
        self.parts.pace.until_survey = until_survey;
        sent + self.poll(self.parts.pace.hot)
    }

    /// The next of the events that were here at the end of the last progress call.
    #[inline(always)]
    pub fn next_event(&mut self, handled: Option<Box<AmMessage>>) -> Option<Event> {
        if let Some(message) = handled {
            self.parts.ams.recycle(message);
        }
        loop {
            self.parts.pace.batch = self.parts.pace.batch.checked_sub(1)?;
            let event = self.parts.net.events.pop();
            if self.parts.pace.batch == 0 {
                self.events_are_taken();
            }
            if event.is_some() {
                return event;
            }
        }
    }

    #[inline]
    fn events_are_taken(&mut self) {
        let net = &mut self.parts.net;
        net.flow.taken();
        net.events.shrink();
        self.parts.resume();
        if self.parts.net.flow.is_due() || self.parts.net.has_work() {
            self.follow_up();
        }
    }

    pub fn has_events(&self) -> bool {
        self.parts.net.events.len() > 0
    }

    pub fn remind(&mut self, after: Duration, in_place_of: Option<Deadline>) -> Deadline {
        self.parts.net.agenda.cancel(in_place_of);
        self.parts.net.agenda.after(after, Due::Reminder)
    }

    /// Runs `change` on the events, and wakes an owner that sleeps.
    pub fn with_events<R>(&mut self, change: impl FnOnce(&mut Events) -> R) -> R {
        self.parts.pace.rouse();
        change(&mut self.parts.net.events)
    }

    /// Does what deliveries have left to do.
    #[inline(never)]
    pub(super) fn follow_up(&mut self) -> usize {
        let mut count = 0;
        loop {
            let net = &mut self.parts.net;
            if net.flow.is_due() {
                net.grant_credit();
            }
            net.set_has_work(false);
            if net.flow.wants_owner() {
                self.parts.pace.survey_soon();
                self.parts.pace.rouse();
            }
            if !net.agenda.is_empty() || self.wiring.has_unsent() {
                count += self.do_tasks();
            }
            count += self.pump_all(false);
            if !self.parts.net.has_work() {
                return count;
            }
        }
    }

    /// Polls the ports whose bit is set.
    #[inline(always)]
    fn poll(&mut self, mut ports: u64) -> usize {
        let mut count = 0;
        while ports != 0 {
            self.parts.pace.delivering = ports.trailing_zeros() as u8;
            count += match self.ports.iface(self.parts.pace.delivering) {
                Ok(iface) => iface.progress(&mut self.parts),
                Err(_) => self.poll_no_port(),
            };
            ports &= ports - 1;
        }
        count
    }

    #[cold]
    #[inline(never)]
    fn poll_no_port(&mut self) -> usize {
        if self.parts.pace.delivering == COPIES { self.parts.poll_copies() } else { 0 }
    }

    fn poll_every_port(&mut self) -> usize {
        self.poll(((1 << self.ports.indices().end) - 1) | self.copying())
    }

    /// The bit of the copies between GPUs, if there are any.
    fn copying(&self) -> u64 {
        u64::from(!self.parts.net.copies.is_idle()) << COPIES
    }

    /// Asks the ports whose bit is set for events. The end of a copy raises none.
    fn arm_ports(&mut self, exact: bool, ports: u64) -> Armed {
        let least = if self.parts.net.copies.is_idle() { Armed::Yes } else { Armed::Poll };
        self.ports.arm(exact, ports).max(least)
    }

    /// Delivers all that has reached this host, or some of it. It returns 0 only for the former.
    pub(super) fn drain(&mut self) -> usize {
        self.parts.pace.is_draining = true;
        let ports = self.ports.indices();
        let drain = |port| {
            self.parts.pace.delivering = port;
            self.ports.iface(port).map_or(0, |it| it.drain(&mut self.parts))
        };
        let count = ports.map(drain).sum();
        self.parts.pace.is_draining = false;
        count
    }

    pub(super) fn control_port(&mut self, port: u8) {
        self.parts.pace.delivering = port;
        if let Ok(iface) = self.ports.iface(port) {
            iface.control(&mut self.parts);
        }
    }

    /// Reads the lanes for a sender that has run out of credit, and may be making no progress call.
    #[cold]
    pub(super) fn look_for_credit(&mut self) {
        if self.poll_every_port() + self.follow_up() > 0 {
            (self.parts.pace.until_survey, self.parts.pace.has_moved) = (0, true);
        }
    }

    #[inline(never)]
    fn survey(&mut self, has_ticked: bool) -> usize {
        if has_ticked {
            self.parts.show_receives();
            self.parts.tick();
        }
        self.mind_logs();
        let (is_busy, pace) = (self.is_wiring(), &mut self.parts.pace);
        let (has_woken, is_simulated) =
            (pace.is_armed, self.parts.net.context.clock().is_simulated());
        (pace.is_armed, pace.has_moved, pace.surveys) =
            (false, false, pace.surveys.wrapping_add(1));
        // With every core spinning, the async thread may have to wait for one.
        if is_busy || is_simulated || (!has_woken && pace.surveys.is_multiple_of(8)) {
            self.serve_control();
        }
        let (count, copying, parts) = (self.poll_every_port(), self.copying(), &mut self.parts);
        if let Some((_, nap)) = parts.pace.nap.as_mut().filter(|_| count > 0) {
            *nap = NAPS[0];
        }
        parts.pace.hot = self.ports.in_use() | copying;
        parts.pace.until_survey = match (is_simulated, is_busy) {
            (true, _) => 0,
            (_, true) => 16,
            _ => SURVEY_EVERY,
        };
        parts.resume();
        // Parts of a long active message make no event.
        self.attend(self.parts.net.events.len() == 0);
        count + self.follow_up()
    }

    /// Tells flow control that the owner is here.
    fn attend(&mut self, has_taken_events: bool) {
        if has_taken_events {
            self.parts.net.flow.taken();
        }
        self.parts.net.flow.attend();
        self.parts.watch_for_stall(true);
    }

    fn serve_control(&mut self) {
        if self.parts.net.context.clock().is_simulated() {
            self.ports.indices().for_each(|port| self.control_port(port));
            return self.meet_deadlines();
        }
        let (set, mut room) = (Arc::clone(&self.parts.pace.watched.control), [Ready::empty(); 64]);
        loop {
            let ready = set.ready(&mut room);
            for token in ready.iter().map(Ready::data) {
                match token {
                    ALARM => self.meet_deadlines(),
                    Cm::FIRST_TOKEN.. => self.serve_sockets(token),
                    port => self.control_port(port as u8),
                }
            }
            if ready.len() < 64 {
                return;
            }
        }
    }

    fn meet_deadlines(&mut self) {
        let now = self.parts.net.agenda.wake();
        while let Some((due, limit)) = self.parts.net.agenda.next_due(now) {
            let (parts, late) = (&mut self.parts, |what| {
                Error::new(Status::TimedOut, format!("{what} within {limit:?}"))
            });
            match due {
                Due::Connect(endpoint) => {
                    self.give_up_connecting(endpoint, late("no connection came about"))
                }
                Due::Call(conn) => self.call_again(conn),
                Due::Close(endpoint) => {
                    self.close_is_late(endpoint, late("the close did not finish"))
                }
                Due::Linger(endpoint) => parts.linger_is_over(endpoint),
                Due::Absence(conn) => parts.server.end_pause(&mut parts.net, conn),
                Due::Goodbye(conn) => parts.goodbye_is_over(conn),
                Due::Flush(op) => {
                    parts.rma.give_up_flush(&mut parts.net, op, late("the flush did not finish"))
                }
                Due::Return(conn) => self.try_return(conn),
                Due::Sweep => self.sweep_logs(),
                Due::Room => self.room_is_due(),
                Due::Patrol => parts.patrol(),
                Due::Reminder => parts.net.events.push(Event::Reminder),
                Due::Stall => parts.stall_is_due(),
                Due::Wakeup => {
                    parts.pace.rouse();
                    parts.net.agenda.after(limit, Due::Wakeup);
                }
            }
        }
    }

    /// Whether the owner has reason to stay awake, without a look at the transports.
    fn has_news(&mut self) -> bool {
        self.parts.resume();
        (self.parts.pace.signal.take() | std::mem::take(&mut self.parts.pace.has_moved))
            || self.pump_all(true) + self.poll(self.copying()) + self.follow_up() > 0
            || !self.parts.net.events.is_quiet()
            || self.parts.net.flow.wants_owner()
    }

    /// The same with such a look. What it finds waits for the next progress call.
    pub fn finds_work(&mut self, has_ticked: bool) -> bool {
        if has_ticked {
            self.parts.pace.survey_soon();
            self.parts.tick();
        }
        self.poll(self.parts.pace.hot) + self.follow_up() > 0 || self.has_news()
    }

    pub fn arm(&mut self) -> Result<bool> {
        self.parts.pace.survey_soon();
        if self.has_news() {
            return Ok(false);
        }
        self.parts.show_receives();
        self.parts.watch_for_stall(true);
        let (armed, pace) = (self.arm_ports(true, u64::MAX), &mut self.parts.pace);
        if let Some((timer, _)) = pace.nap.as_mut() {
            timer.take();
        }
        if armed == Armed::Poll && pace.nap.is_none() {
            let timer = Timer::new()?;
            pace.watched.events.add(&timer, Interest::EPOLLIN, 0)?;
            pace.nap = Some((timer, NAPS[0]));
        }
        if let Some((timer, nap)) = pace.nap.as_mut().filter(|_| armed == Armed::Poll) {
            timer.fire_by(self.parts.net.context.clock().now() + *nap);
            *nap = (*nap * 2).min(NAPS[1]);
        }
        pace.is_armed = armed != Armed::Busy;
        Ok(pace.is_armed)
    }

    pub fn wake_every(&mut self, period: Duration) {
        self.parts.net.agenda.after(period, Due::Wakeup);
    }

    /// Arms for a sleep with a limit, whatever events wait for the owner.
    pub fn arm_quietly(&mut self) -> bool {
        self.parts.pace.signal.take();
        self.parts.pace.nap = None;
        self.ports.arm(false, u64::MAX) != Armed::Busy
    }

    /// Runs `work` where none of the owner's code may run. The owner is woken if `work` says so, or
    /// if it is wanted. That and a first event always ring: one thread may still sleep although another's
    /// progress has cleared `is_armed`, and the transport's event is taken.
    fn without_owner(&mut self, work: impl FnOnce(&mut Self) -> bool) -> bool {
        let events = &mut self.parts.net.events;
        let (was_quiet, was_here) = (events.is_quiet(), events.owner_is_here());
        events.set_owner_away(true);
        let (has_moved, events) = (work(self), &mut self.parts.net.events);
        let is_wanted = events.set_owner_away(!was_here);
        if is_wanted || has_moved {
            let pace = &mut self.parts.pace;
            (pace.until_survey, pace.has_moved) = (0, true);
            pace.is_armed |= is_wanted || (was_quiet && !events.is_quiet());
            pace.rouse();
        }
        has_moved
    }

    /// Moves data with nobody to take the events.
    fn work(&mut self) -> usize {
        self.parts.pace.is_draining = true;
        let count = self.pump_all(true) + self.poll_every_port();
        self.parts.pace.is_draining = false;
        count + self.follow_up()
    }

    /// One round for an owner that is leaving. With `attends`, it stands in its peers' way no more
    /// than before.
    pub(super) fn work_while_leaving(&mut self, attends: bool) {
        self.control();
        if attends {
            self.attend(true);
        }
        self.without_owner(|worker| worker.work() > 0);
    }
}

impl Driven for Worker {
    fn control(&mut self) {
        self.without_owner(|worker| {
            worker.serve_control();
            worker.follow_up();
            true
        });
    }

    fn stand_in(&mut self) -> Armed {
        // Another thread may have posted a request since the owner went to sleep.
        self.parts.show_receives();
        self.mind_logs();
        self.parts.watch_for_stall(self.parts.pace.is_armed);
        let is_limited = self.parts.net.context.settings().async_progress == AsyncProgress::Wireup
            && !self.is_wiring()
            && !self.parts.failover.has_outages();
        // If so, held sends must still leave, and a caller may knock at any unused interface.
        let left_alone = if is_limited { self.ports.in_use() } else { 0 };
        let has_moved = self.without_owner(|worker| {
            if !is_limited {
                return worker.work() > 0;
            }
            // Those are not armed, yet a thread that slept through progress needs their events.
            let ports = worker.ports.indices();
            ports
                .clone()
                .filter(|port| left_alone >> port & 1 != 0)
                .for_each(|it| worker.control_port(it));
            worker.poll((!left_alone & ((1 << ports.end) - 1)) | worker.copying())
                + worker.pump_all(true)
                + worker.follow_up()
                > 0
        });
        if has_moved { Armed::Busy } else { self.arm_ports(self.parts.pace.is_armed, !left_alone) }
    }

    fn tick(&mut self) {
        self.parts.tick();
    }

    fn report(&mut self) {
        self.fill_order();
    }

    fn fail(&mut self, cause: &Error) -> bool {
        // First what needs no consistent state, which a panic may not have left.
        self.parts.pace.wake();
        self.parts.net.events.set_owner_away(false);
        self.fail_worker(cause);
        true
    }
}
