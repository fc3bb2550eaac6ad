//! The tasks on the async thread: one for each engine, and those that serve a whole process.

use std::{
    future::poll_fn,
    os::fd::AsRawFd,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep, sleep_until},
};

use super::{
    Armed, Control, Driven, Seat, TICK, Watched,
    lock::Lock,
    thread::{Failures, Task, until_failure},
};
use crate::{Error, Poller, Result};

/// Ticks that pass with nothing to do before ticking stops. An owner that returns sooner is spared
/// the system call that restarts it, and a wakeup lost while arming is made up for.
const LINGER: u32 = 16;

/// The longest wait for an alarm, which may be set for a time that no clock can tell.
const LONGEST_WAIT: Duration = Duration::from_secs(1 << 20);

/// Starts the task of an engine. If it or any other task fails, so does the engine.
pub(super) fn start<T: Driven>(lock: Arc<Lock<T>>, watched: Watched) -> Result<Task> {
    Task::start(|failures| {
        let mut news = failures.subscribe();
        async move {
            let cause = {
                let mut own = pin!(announce(&failures, serve(&lock, watched)));
                let mut another = pin!(news.changed());
                poll_fn(|cx| match another.as_mut().poll(cx) {
                    Poll::Ready(_) => Poll::Ready(()),
                    Poll::Pending => own.as_mut().poll(cx),
                })
                .await;
                failures.borrow().clone()
            };
            // An owner that is inside may go to sleep next.
            while cause.as_ref().is_some_and(|cause| !lock.fail(cause)) {
                sleep(TICK).await;
            }
        }
    })
}

/// Has the async thread call `serve` whenever `seat`, which is [alone](Seat::alone), becomes ready.
/// `serve` must go on until nothing is, and must not block.
pub fn watch(seat: &Seat, mut serve: impl FnMut() + Send + 'static) -> Result<Task> {
    let control = seat.control();
    let work = async move {
        let set = match register(control) {
            Ok(set) => set,
            Err(error) => return error,
        };
        loop {
            poll_fn(|cx| if edge(&set, cx) { Poll::Ready(()) } else { Poll::Pending }).await;
            serve();
        }
    };
    Task::start(|failures| async move { announce(&failures, work).await })
}

/// Runs `work` until it fails, and tells every engine why.
async fn announce(failures: &Failures, work: impl Future<Output = Error>) {
    let cause = until_failure(work).await;
    crate::log!(Error, "every worker of this process fails: {cause}");
    failures.send_replace(Some(cause));
}

#[allow(unsafe_code)]
pub(crate) fn register<S: AsRawFd>(set: Arc<S>) -> Result<AsyncFd<Arc<S>>> {
    // SAFETY: a set keeps one descriptor open for as long as it lives.
    let registered = unsafe { AsyncFd::register_with_interest(set, Interest::READABLE) };
    registered.map_err(|error| Error::os("watch a descriptor", std::io::Error::from(error)))
}

/// Whether the set has become ready since the last time that this said so.
fn edge<S: AsRawFd>(set: &AsyncFd<S>, cx: &mut Context<'_>) -> bool {
    let Poll::Ready(Ok(mut guard)) = set.poll_read_ready(cx) else { return false };
    guard.clear_ready();
    true
}

/// Waits until an alarm of the set comes due.
async fn alarm(control: &Control) {
    while let (false, wait) = control.review_alarms() {
        let wait = wait.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        let _either_calls_for_a_review =
            tokio::time::timeout(wait, control.changed.notified()).await;
    }
}

async fn serve<T: Driven>(lock: &Lock<T>, Watched { control, events, .. }: Watched) -> Error {
    let set = match register(Arc::clone(&control)) {
        Ok(set) => set,
        Err(error) => return error,
    };
    let mut next_alarm = pin!(alarm(&control));
    // Registered only while standing in: a registered set wakes the thread even if not awaited.
    let mut standing_in: Option<AsyncFd<Arc<Poller>>> = None;
    let mut tick = pin!(sleep_until(Instant::now() + TICK));
    let (mut quiet_ticks, mut busy) = (0, false);
    loop {
        if busy {
            tokio::task::yield_now().await;
        }
        let mut owner = pin!(lock.wake.notified());
        let (asked, ticked) = poll_fn(|cx| {
            let mut asked = edge(&set, cx);
            while next_alarm.as_mut().poll(cx).is_ready() {
                next_alarm.set(alarm(&control));
                asked = true;
            }
            let ticked = quiet_ticks < LINGER && tick.as_mut().poll(cx).is_ready();
            let data = standing_in.as_ref().is_some_and(|set| edge(set, cx));
            let returned = owner.as_mut().poll(cx).is_ready();
            if asked || ticked || data || returned || busy {
                Poll::Ready((asked, ticked))
            } else {
                Poll::Pending
            }
        })
        .await;
        let was_parked = quiet_ticks >= LINGER;
        if ticked || was_parked {
            tick.as_mut().reset(Instant::now() + TICK);
        }
        let was_quiet = std::mem::take(&mut quiet_ticks);
        // An owner that has just woken the task gets a whole tick to make its own progress.
        let away = lock.owner_is_away(ticked) && (ticked || asked || standing_in.is_some());
        busy = false;
        if !away {
            standing_in = None;
        }
        if !(away || asked || lock.is_asked()) {
            continue;
        }
        let Some(mut borrowed) = lock.borrow(asked) else { continue };
        borrowed.notes.parked = false;
        let entered = std::mem::take(&mut borrowed.notes.entered);
        if !away || (entered && !ticked && !asked) {
            standing_in = None;
            continue;
        }
        let armed = borrowed.state.stand_in();
        if ticked {
            borrowed.state.tick();
        }
        busy = armed == Armed::Busy;
        if standing_in.is_none() {
            standing_in = register(Arc::clone(&events)).ok();
        }
        if ticked && armed == Armed::Yes && !entered && standing_in.is_some() {
            quiet_ticks = was_quiet + 1;
            borrowed.notes.parked = quiet_ticks >= LINGER;
        }
    }
}
