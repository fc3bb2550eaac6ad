//! Time limits that need no runtime. The engine keeps only the earliest, and reminds the dispatcher.

use std::{
    collections::BTreeMap,
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{Handle, Mode, handle::State};
use crate::conn::Deadline;

#[derive(Default)]
pub(super) struct Timers {
    /// By time, and a number.
    pub waiting: BTreeMap<(Duration, u64), Waker>,
    count: u64,
    /// When the engine will next remind us. That outlasts its timer, so that a stream of calls
    /// with the same limit seldom disturbs the async thread.
    reminder: Option<(Duration, Deadline)>,
}

pub(super) struct Timer<M: Mode> {
    handle: Handle<M>,
    due: Duration,
    /// It gets one when it first has to wait.
    number: Option<u64>,
}

impl State {
    fn remind_of_first_timer(&mut self, now: Duration) {
        let Self { timers: Timers { waiting, reminder, .. }, raw: Some(raw), .. } = self else {
            return;
        };
        if let Some((&(due, _), _)) = waiting.first_key_value()
            && reminder.is_none_or(|(at, _)| due < at)
        {
            let deadline = raw.remind(due.saturating_sub(now), reminder.map(|it| it.1));
            *reminder = deadline.map(|it| (due, it));
        }
    }
}

impl<M: Mode> Handle<M> {
    pub(super) fn timer(&self, limit: Duration) -> Timer<M> {
        Timer { handle: self.clone(), due: self.now().saturating_add(limit), number: None }
    }

    pub(super) fn wake_timers(&self) {
        let (now, mut state) = (self.now(), self.state());
        let due: Vec<_> =
            state.timers.waiting.extract_if(..=(now, u64::MAX), |_, _| true).collect();
        state.timers.reminder.take_if(|(at, _)| *at <= now);
        state.remind_of_first_timer(now);
        drop(state);
        due.into_iter().for_each(|(_, waker)| waker.wake());
    }

    fn now(&self) -> Duration {
        self.context().clock().now()
    }
}

impl<M: Mode> Timer<M> {
    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<()> {
        let now = self.handle.now();
        if now >= self.due {
            return Poll::Ready(());
        }
        let (waker, mut state) = (cx.waker().clone(), self.handle.state());
        state.timers.count += 1;
        let number = *self.number.get_or_insert(state.timers.count);
        let _dropped_outside = state.timers.waiting.insert((self.due, number), waker);
        state.remind_of_first_timer(now);
        drop(state);
        Poll::Pending
    }
}

impl<M: Mode> Drop for Timer<M> {
    fn drop(&mut self) {
        let remove = |number| self.handle.state().timers.waiting.remove(&(self.due, number));
        let _dropped_outside = self.number.map(remove);
    }
}
