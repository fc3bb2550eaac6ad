//! A worker's control set, and the shares in it with which its parts need no descriptor of their own.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Waker,
    time::Duration,
};

use tokio::sync::Notify;

use super::Watched;
use crate::{Clock, Interest, Poller, Ready, Result, Timer, fork::Process};

/// The tokens of a [`Seat`]'s descriptors have this bit and no higher one, then the seat's number,
/// and then the seat's own token.
const SEATED: u64 = 1 << 31;
const OWN_BITS: u32 = 23;

fn seat_of(token: u64) -> Option<u64> {
    (token & !(SEATED - 1) == SEATED).then_some((token % SEATED) >> OWN_BITS)
}

/// Descriptors and alarms that call for [`Driven::control`](super::Driven::control).
#[derive(Debug)]
pub struct Control {
    set: Poller,
    /// By token: when it is due, and whether the async thread has seen that time pass.
    alarms: Mutex<BTreeMap<u64, (Duration, bool)>>,
    /// Tells the async thread that an alarm has been set.
    pub(super) changed: Notify,
}

impl Control {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { set: Poller::new()?, alarms: Mutex::default(), changed: Notify::new() }))
    }

    fn alarms(&self) -> MutexGuard<'_, BTreeMap<u64, (Duration, bool)>> {
        self.alarms.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds `fd`, to be reported under `token`. Those from 2³¹ up to 2³² belong to seats.
    /// It must be level-triggered: each seat looks at the whole set, and would swallow an edge.
    pub fn add(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        assert!(!interest.intersects(Interest::EPOLLET | Interest::EPOLLONESHOT));
        self.set.add(fd, interest, token)
    }

    /// Changes what is reported for `fd`.
    pub fn modify(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        self.set.modify(fd, interest, token)
    }

    /// Removes `fd`, if it is a member.
    pub fn remove(&self, fd: impl AsFd) {
        self.set.remove(fd);
    }

    /// An alarm that is reported under `token` from its time until it is taken.
    pub fn alarm(self: &Arc<Self>, token: u64) -> Alarm {
        Alarm(Keeper::Set(Arc::clone(self), token, Process::current()))
    }

    /// What is ready now, as many as `room` holds. All of a seat is reported under its number.
    pub fn ready<'a>(&self, room: &'a mut [Ready]) -> &'a [Ready] {
        let mut count = self.set.ready(room).len();
        for ready in &mut room[..count] {
            *ready = Ready::new(ready.events(), seat_of(ready.data()).unwrap_or(ready.data()));
        }
        let alarms = self.alarms();
        let due = alarms.iter().filter(|(_, (due, _))| *due <= Clock::default().now());
        for (place, (&token, _)) in room[count..].iter_mut().zip(due) {
            *place = Ready::new(Interest::EPOLLIN, token);
            count += 1;
        }
        &room[..count]
    }

    /// Whether an alarm has come due since the last call, and how long it is until the next does.
    pub(super) fn review_alarms(&self) -> (bool, Option<Duration>) {
        let (now, mut alarms) = (Clock::default().now(), self.alarms());
        let mut is_due = false;
        for (_, seen) in alarms.values_mut().filter(|(due, _)| *due <= now) {
            is_due |= !std::mem::replace(seen, true);
        }
        (is_due, alarms.values().filter(|(_, seen)| !seen).map(|(due, _)| *due - now).min())
    }
}

impl AsRawFd for Control {
    fn as_raw_fd(&self) -> RawFd {
        self.set.as_raw_fd()
    }
}

/// Calls for control work at the earliest of the times that it was given, from any thread.
#[derive(Debug)]
pub struct Alarm(Keeper);

#[derive(Debug)]
enum Keeper {
    /// The async thread keeps the time.
    Set(Arc<Control>, u64, Process),
    /// The kernel does, for a set that is watched by somebody else.
    Timer(Mutex<Timer>),
}

impl Alarm {
    /// Fires no later than `time` on the system's [`Clock`].
    pub fn fire_by(&self, time: Duration) {
        match &self.0 {
            Keeper::Set(control, token, _) => {
                let mut alarms = control.alarms();
                if alarms.get(token).is_none_or(|&(due, _)| time < due) {
                    alarms.insert(*token, (time, false));
                    drop(alarms);
                    control.changed.notify_one();
                }
            }
            Keeper::Timer(timer) => {
                timer.lock().unwrap_or_else(PoisonError::into_inner).fire_by(time)
            }
        }
    }

    /// Fires now.
    pub fn ring(&self) {
        self.fire_by(Duration::ZERO);
    }

    /// Whether it has fired. If so it stops, and later times must be given again.
    pub fn take(&self) -> bool {
        match &self.0 {
            Keeper::Set(control, token, _) => {
                let mut alarms = control.alarms();
                alarms.get(token).is_some_and(|&(due, _)| due <= Clock::default().now())
                    && alarms.remove(token).is_some()
            }
            Keeper::Timer(timer) => timer.lock().unwrap_or_else(PoisonError::into_inner).take(),
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Keeper::Set(control, token, process) = &self.0
            && process.is_current()
        {
            control.alarms().remove(token);
        }
    }
}

/// An interface's share of its worker's descriptor sets, or for one without a worker a control set
/// of its own. Clones are the same share.
#[derive(Clone, Debug)]
pub struct Seat {
    control: Arc<Control>,
    number: u64,
    alarm: Arc<Alarm>,
    worker: Option<Watched>,
}

impl Seat {
    /// The holder's tokens are lower than this.
    pub const TOKENS: u64 = (1 << OWN_BITS) - 1;

    /// A share that the worker's control set reports under `number`.
    pub fn new(worker: &Watched, number: u8) -> Self {
        let (control, number) = (Arc::clone(&worker.control), number.into());
        let alarm = Arc::new(control.alarm(number));
        Self { control, number, alarm, worker: Some(worker.clone()) }
    }

    /// A set of its own, which takes two descriptors.
    pub fn alone() -> Result<Self> {
        let (control, timer) = (Control::new()?, Timer::new()?);
        control.add(&timer, Interest::EPOLLIN, 0)?;
        let alarm = Arc::new(Alarm(Keeper::Timer(Mutex::new(timer))));
        Ok(Self { control, number: 0, alarm, worker: None })
    }

    fn token(&self, own: u64) -> u64 {
        SEATED | self.number << OWN_BITS | own.min(Self::TOKENS)
    }

    /// Adds `fd` to the control set, to be reported under `token`.
    pub fn add(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        self.control.add(fd, interest, self.token(token))
    }

    /// Changes what is reported for `fd`.
    pub fn modify(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        self.control.modify(fd, interest, self.token(token))
    }

    /// Removes `fd`, if it is a member.
    pub fn remove(&self, fd: impl AsFd) {
        self.control.remove(fd);
    }

    /// The tokens of its descriptors that are ready now.
    pub fn ready(&self) -> Vec<u64> {
        let mut room = vec![Ready::empty(); 16];
        loop {
            let count = self.control.set.ready(&mut room).len();
            if count < room.len() {
                let tokens = room[..count].iter().map(Ready::data);
                let own = tokens.filter(|&token| seat_of(token) == Some(self.number));
                return own.map(|token| token & Self::TOKENS).collect();
            }
            room.resize(4 * count, Ready::empty());
        }
    }

    /// Whether both are shares of one control set, which takes a descriptor only once.
    pub fn shares_set(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.control, &other.control)
    }

    /// Its one alarm.
    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    /// The control set, unless a worker watches it.
    pub fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.worker.is_none().then(|| self.control.set.as_fd())
    }

    /// Has the worker, if there is one, wake from its sleep when `fd` is readable.
    pub fn wake_on(&self, fd: impl AsFd) -> Result<()> {
        let Some(worker) = &self.worker else { return Ok(()) };
        worker.events.add(fd, Interest::EPOLLIN, self.number)
    }

    /// Wakes the worker from its sleep. Without this, an interface needs an event descriptor.
    pub fn waker(&self) -> Option<&Waker> {
        self.worker.as_ref()?.waker.as_ref()
    }

    pub(super) fn control(&self) -> Arc<Control> {
        Arc::clone(&self.control)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Doorbell;

    #[test]
    fn each_seat_finds_its_own_among_any_number_of_others() {
        let watched = Watched::new().unwrap();
        let [crowded, quiet] = [3, 255].map(|number| Seat::new(&watched, number));
        let bells: Vec<_> = (0..100).map(|_| Doorbell::new().unwrap()).collect();
        for (token, bell) in (0..).zip(&bells) {
            let seat = if token == 99 { &quiet } else { &crowded };
            seat.add(bell, Interest::EPOLLIN, token).unwrap();
            bell.ring();
        }
        assert_eq!((quiet.ready(), crowded.ready().len()), (vec![99], 99));

        let reported = || -> Vec<u64> {
            watched.control.ready(&mut [Ready::empty(); 8]).iter().map(Ready::data).collect()
        };
        bells[1..].iter().for_each(|bell| _ = bell.take());
        quiet.alarm().fire_by(Duration::MAX);
        assert_eq!((reported(), quiet.alarm().take()), (vec![3], false));
        quiet.alarm().ring();
        assert_eq!((reported(), quiet.alarm().take()), (vec![3, 255], true));
        assert_eq!(reported(), [3]);
    }
}
