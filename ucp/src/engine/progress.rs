//! Driving the interfaces: for the owner, for a sleeper, and as the stand-in.

use std::{sync::Arc, time::Duration};

use ucs::{
    Error, Interest, Ready, Result, Timer,
    engine::{Armed, Driven},
    settings::AsyncProgress,
};

use super::{State, deadline};
use crate::raw::{Events, Signal, Ticket};

/// Progress calls between two surveys, which poll every interface and choose those that the calls
/// in between poll. A tick of the async thread, or a wakeup, brings the next one forward.
const SURVEY_EVERY: u32 = 1024;
/// The first and the longest sleep where a device raises no events.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];

pub struct Pace {
    signal: Arc<Signal>,
    /// The interfaces that have lanes, by bit.
    hot: u64,
    /// Counts progress calls.
    pub turn: u32,
    until_survey: u32,
    surveys: u32,
    /// The interface that is delivering.
    pub delivering: u8,
    /// Every message is wanted now, whether or not a receive is posted.
    pub draining: bool,
    /// There is a chore, or a connection got something to send, since the last follow-up.
    pub has_work: bool,
    /// The owner may be asleep on its descriptor.
    pub armed: bool,
    /// The async thread has moved data since the owner's last progress call, so a probe that the
    /// owner has made since may be out of date.
    moved: bool,
    nap: Option<(Timer, Duration)>,
}

impl Pace {
    pub fn new(signal: Arc<Signal>) -> Self {
        Self {
            signal,
            hot: 0,
            turn: 1,
            until_survey: 0,
            surveys: 0,
            delivering: 0,
            draining: false,
            has_work: false,
            armed: false,
            moved: false,
            nap: None,
        }
    }

    #[inline]
    pub fn survey_soon(&mut self) {
        self.until_survey = 0;
    }

    /// Data has moved outside a progress call, so a probe that the owner has made is out of date.
    pub fn note_moved(&mut self) {
        self.survey_soon();
        self.moved = true;
    }

    /// Wakes the owner if it sleeps: something has changed that its arming did not cover.
    #[inline]
    pub fn rouse(&mut self) {
        if self.armed {
            self.armed = false;
            self.signal.signal();
        }
    }
}

impl State {
    #[inline(always)]
    pub fn progress(
        &mut self,
        ticked: bool,
        events: &mut Events,
    ) -> (usize, Option<(Ticket, u64, usize)>) {
        let mut count = 0;
        self.pace.turn = self.pace.turn.wrapping_add(1);
        if !self.active.is_empty() {
            count += self.pump_all(true);
        }
        if ticked || self.pace.until_survey == 0 {
            count += self.survey(ticked, events.is_empty());
        } else {
            self.pace.until_survey -= 1;
            count += self.poll_hot();
            if self.pace.has_work {
                count += self.follow_up();
            }
        }
        if !self.events.has_any() {
            return (count, None);
        }
        if events.is_clean()
            && let Some(lone) = self.events.take_lone()
        {
            return (count + 1, Some(lone));
        }
        self.hand_over(events);
        (count + 1, None)
    }

    #[inline(never)]
    fn hand_over(&mut self, events: &mut Events) {
        if events.is_empty() {
            self.events.hand_over(events);
            self.events_taken();
            if self.flow.is_due() {
                self.follow_up();
            }
        }
    }

    /// Ends a call of the owner, other than progress, that may have left something to do.
    #[inline(always)]
    pub(super) fn follow_up_for_owner(&mut self) {
        if self.pace.has_work {
            self.follow_up();
            self.pace.rouse();
        }
    }

    /// Does what deliveries have left to do.
    #[inline(never)]
    pub(super) fn follow_up(&mut self) -> usize {
        let mut count = 0;
        loop {
            self.grant_credit();
            self.pace.has_work = false;
            if self.links.has_chores() {
                count += self.do_chores();
            }
            count += self.pump_all(false);
            if !self.pace.has_work {
                return count;
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, port: u8) -> usize {
        let Some(mut iface) = self.ports.slot(port).iface.take() else { return 0 };
        self.pace.delivering = port;
        let count = iface.progress(self);
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(self.ports.slot(port).iface.replace(iface));
        count
    }

    #[inline(always)]
    fn poll_hot(&mut self) -> usize {
        let (mut hot, mut count) = (self.pace.hot, 0);
        while hot != 0 {
            count += self.poll(hot.trailing_zeros() as u8);
            hot &= hot - 1;
        }
        count
    }

    pub(super) fn poll_every_port(&mut self) -> usize {
        (0..self.ports.0.len() as u8).map(|port| self.poll(port)).sum()
    }

    pub(super) fn drain_every_port(&mut self) -> usize {
        let mut count = 0;
        for port in 0..self.ports.0.len() as u8 {
            if let Some(mut iface) = self.ports.slot(port).iface.take() {
                self.pace.delivering = port;
                count += iface.drain(self);
                self.ports.slot(port).iface = Some(iface);
            }
        }
        count
    }

    pub(super) fn control_port(&mut self, port: u8) {
        if let Some(mut iface) = self.ports.slot(port).iface.take() {
            self.pace.delivering = port;
            iface.control(self);
            self.ports.slot(port).iface = Some(iface);
        }
    }

    #[inline(never)]
    fn survey(&mut self, ticked: bool, takes_events: bool) -> usize {
        if ticked {
            self.show_receives();
        }
        let woke = std::mem::take(&mut self.pace.armed);
        self.pace.moved = false;
        self.pace.surveys = self.pace.surveys.wrapping_add(1);
        let (busy, simulated) = (self.links.is_busy(), self.context.clock().is_simulated());
        // With every core spinning, the async thread may have to wait for one.
        if busy || simulated || (!woke && self.pace.surveys.is_multiple_of(8)) {
            self.serve_control();
        }
        let count = self.poll_every_port();
        if count > 0
            && let Some((_, nap)) = &mut self.pace.nap
        {
            *nap = NAPS[0];
        }
        let in_use = self.ports.0.iter().enumerate().filter(|(_, port)| port.lanes > 0);
        self.pace.hot = in_use.map(|(index, _)| 1 << index).sum();
        self.pace.until_survey = match (simulated, busy) {
            (true, _) => 0,
            (_, true) => 16,
            _ => SURVEY_EVERY,
        };
        self.attend(takes_events);
        count + self.follow_up()
    }

    /// Tells flow control that the owner is here.
    fn attend(&mut self, takes_events: bool) {
        if takes_events {
            // Parts of a long active message make no event, and so no hand-over.
            self.events_taken();
        }
        self.flow.attend();
        self.watch_for_stall(true);
    }

    fn serve_control(&mut self) {
        if self.context.clock().is_simulated() {
            (0..self.ports.0.len() as u8).for_each(|port| self.control_port(port));
            return self.meet_deadlines();
        }
        let (set, mut room) = (Arc::clone(&self.watched.control), [Ready::empty(); 64]);
        loop {
            let ready = set.ready(&mut room);
            for token in ready.iter().map(Ready::data) {
                match token {
                    deadline::TOKEN => self.meet_deadlines(),
                    uct::cm::Cm::FIRST_TOKEN.. => self.serve_lobby(token),
                    port => self.control_port(port as u8),
                }
            }
            if ready.len() < 64 {
                return;
            }
        }
    }

    /// Whether the owner has reason to stay awake, without a look at the transports.
    fn has_news(&mut self) -> bool {
        (self.pace.signal.take() | std::mem::take(&mut self.pace.moved))
            || self.pump_all(true) + self.follow_up() > 0
            || !self.events.is_empty()
            || self.flow.wants_owner()
    }

    /// The same with such a look. What it finds waits for the next progress call.
    pub fn finds_work(&mut self, ticked: bool) -> bool {
        if ticked {
            self.pace.survey_soon();
        }
        self.poll_hot() + self.follow_up() > 0 || self.has_news()
    }

    pub fn arm(&mut self) -> Result<bool> {
        self.pace.survey_soon();
        if self.has_news() {
            return Ok(false);
        }
        self.show_receives();
        self.watch_for_stall(true);
        let armed = self.ports.arm(true, |_| true);
        if let Some((timer, _)) = &mut self.pace.nap {
            timer.take();
        }
        if armed == Armed::Poll {
            if self.pace.nap.is_none() {
                let timer = Timer::new()?;
                self.watched.events.add(&timer, Interest::EPOLLIN, 0)?;
                self.pace.nap = Some((timer, NAPS[0]));
            }
            if let Some((timer, nap)) = &mut self.pace.nap {
                timer.fire_by(self.context.clock().now() + *nap);
                *nap = (*nap * 2).min(NAPS[1]);
            }
        }
        self.pace.armed = armed != Armed::Busy;
        Ok(self.pace.armed)
    }

    /// Arms for a sleep with a limit, whatever events wait for the owner.
    pub fn arm_quietly(&mut self) -> bool {
        self.pace.signal.take();
        self.pace.nap = None;
        self.ports.arm(false, |_| true) != Armed::Busy
    }

    /// Ends a visit of the async thread. A first event always rings: one thread may still sleep
    /// although another's progress has cleared `armed`, and the transport's event is taken.
    fn rouse_owner(&mut self, had_events: bool) {
        self.pace.armed |= !had_events && !self.events.is_empty();
        self.pace.rouse();
    }

    /// Moves data with nobody to take the events.
    pub(super) fn work(&mut self) -> usize {
        self.pace.draining = true;
        let count = self.pump_all(true) + self.poll_every_port();
        self.pace.draining = false;
        count + self.follow_up()
    }

    /// The same for an owner that is leaving, and so stands in its peers' way no more than before.
    pub(super) fn work_while_leaving(&mut self) {
        self.attend(true);
        self.work();
    }
}

impl Driven for State {
    fn control(&mut self) {
        let had_events = !self.events.is_empty();
        self.serve_control();
        self.follow_up();
        self.pace.note_moved();
        self.rouse_owner(had_events);
    }

    fn stand_in(&mut self) -> Armed {
        // Another thread may have posted a request since the owner went to sleep.
        self.show_receives();
        self.watch_for_stall(self.pace.armed);
        let had_events = !self.events.is_empty();
        if self.context.settings().async_progress == AsyncProgress::Wireup && !self.links.is_busy()
        {
            // Held sends must still leave, and a caller may knock at any unused interface.
            let (unused, used): (Vec<_>, Vec<_>) =
                (0..self.ports.0.len()).partition(|&port| self.ports.0[port].lanes == 0);
            // The others are not armed, yet a thread that slept through progress needs their events.
            used.into_iter().for_each(|port| self.control_port(port as u8));
            let polled: usize = unused.iter().map(|&port| self.poll(port as u8)).sum();
            if self.pump_all(true) + polled + self.follow_up() == 0 {
                return self.ports.arm(self.pace.armed, |port| port.lanes == 0);
            }
        } else if self.work() == 0 {
            return self.ports.arm(self.pace.armed, |_| true);
        }
        self.pace.moved = true;
        self.rouse_owner(had_events);
        Armed::Busy
    }

    fn fail(&mut self, cause: &Error) -> bool {
        self.fail_worker(cause);
        true
    }
}
