//! The task on the async thread that serves one engine.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Poll},
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

use super::{Armed, Driven, TICK, Watched, lock::Lock, thread};
use crate::{Error, Poller, Result};

/// Ticks that pass with nothing to do before ticking stops. An owner that returns sooner is spared
/// the system call that restarts it, and a wakeup lost while arming is made up for.
const LINGER: u32 = 16;

type Set = AsyncFd<Arc<Poller>>;

/// Starts the task. The channel disconnects when it has ended.
pub(super) fn start<T: Driven>(lock: Arc<Lock<T>>, watched: Watched) -> Result<mpsc::Receiver<()>> {
    let runtime = thread::runtime()?;
    let control = {
        let _current = runtime.enter();
        register(watched.control).map_err(|error| Error::os("watch a descriptor", error))?
    };
    let (running, ended) = mpsc::channel();
    runtime.spawn(async move {
        serve(lock, control, watched.events).await;
        drop(running);
    });
    Ok(ended)
}

#[allow(unsafe_code)]
fn register(poller: Arc<Poller>) -> std::io::Result<Set> {
    // SAFETY: a poller keeps one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(poller, Interest::READABLE) }?)
}

/// Whether the set has become ready since the last time that this said so.
fn edge(set: &Set, cx: &mut Context<'_>) -> bool {
    let Poll::Ready(Ok(mut guard)) = set.poll_read_ready(cx) else { return false };
    guard.clear_ready();
    true
}

async fn serve<T: Driven>(lock: Arc<Lock<T>>, control: Set, events: Arc<Poller>) {
    // Registered only while standing in: a registered set wakes the thread even if not awaited.
    let mut standing_in: Option<Set> = None;
    let mut tick = pin!(sleep_until(Instant::now() + TICK));
    let (mut quiet_ticks, mut busy) = (0, false);
    loop {
        if busy {
            tokio::task::yield_now().await;
        }
        let mut owner = pin!(lock.wake.notified());
        let (asked, ticked) = poll_fn(|cx| {
            let asked = edge(&control, cx);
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
        if lock.is_closed() {
            return;
        }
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
