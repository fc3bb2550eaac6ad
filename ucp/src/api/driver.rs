//! Driving a worker from an async executor.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    task::{Context, Poll, Waker, ready},
    thread::{self, JoinHandle},
    time::Instant,
};

use ucs::{Error, Result};

use super::{Mode, Signal, Worker};
use crate::raw::Linger;

impl<M: Mode> Worker<M> {
    /// Drives the worker on any executor, so that other tasks can await its requests. The future
    /// borrows nothing, so it can be spawned, and it keeps the worker alive as a clone would. It
    /// ends only if the worker fails or is [closed](Self::close).
    ///
    /// While messages come in quick succession, it polls for up to 60 µs between other tasks before
    /// it sleeps. Then a thread watches the worker's descriptor. [`run_with`](Self::run_with) saves
    /// that thread and its hop.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// let worker = Worker::shared(&Context::from_env()?)?;
    /// tokio::spawn(worker.run());
    ///
    /// let peer = worker.connect(&worker.address()?)?;
    /// peer.tag_send(Tag(1), "hello").result().await?;
    /// assert_eq!(worker.tag_recv(Tag(1), vec![0; 5]).await.buf, b"hello");
    /// worker.close().await?;
    /// # Ok(()) }
    /// ```
    pub fn run(&self) -> impl Future<Output = Result<Infallible>> + use<M> {
        let mut worker = self.another();
        async move {
            let watcher = Watcher::start(worker.signal())?;
            worker.run_with(move |cx| watcher.poll_readable(cx)).await
        }
    }

    /// Like [`run`](Self::run), but tokio's reactor watches the descriptor, so it wakes sooner.
    ///
    /// # Panics
    /// If it is polled outside a tokio runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    #[allow(unsafe_code)]
    pub fn run_on_tokio(&self) -> impl Future<Output = Result<Infallible>> + use<M> {
        use tokio::io::{Interest, unix::AsyncFd};
        let mut worker = self.another();
        async move {
            // SAFETY: a `Signal` owns its descriptor, which never changes.
            let fd =
                unsafe { AsyncFd::register_with_interest(worker.signal(), Interest::READABLE) };
            let fd = fd.map_err(|error| Error::os("watch the worker", io::Error::from(error)))?;
            worker.run_with(|cx| fd.poll_read_ready(cx).map_ok(|mut fd| fd.clear_ready())).await
        }
    }

    /// Like [`run`](Self::run), with the executor's own reactor. `readable` polls the worker's
    /// [descriptor](crate::Handle::signal), and forgets each readiness that it reports.
    pub async fn run_with(
        &mut self,
        mut readable: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Result<Infallible> {
        let linger = Linger::default();
        loop {
            // One turn at a time, so that the tasks which it has woken get to run.
            yield_now().await;
            if self.progress() > 0 {
                continue;
            } else if let Some(end) = linger.begin(None) {
                let has_paid = self.poll_until(end).await;
                if linger.end(has_paid) {
                    continue;
                }
            }
            while !poll_fn(|cx| self.poll_asleep(cx, &mut readable)).await? {
                yield_now().await;
            }
        }
    }

    /// False if `end` came before any work.
    async fn poll_until(&mut self, end: Instant) -> bool {
        while Instant::now() < end {
            yield_now().await;
            if self.progress() > 0 {
                return true;
            }
        }
        false
    }

    /// Pending while the worker is idle. Otherwise it tells whether it has made progress.
    fn poll_asleep(
        &mut self,
        cx: &mut Context<'_>,
        readable: &mut impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Poll<Result<bool>> {
        if self.progress() > 0 {
            return Poll::Ready(Ok(true));
        } else if self.arm_for(cx.waker().clone())? {
            ready!(readable(cx)).map_err(|error| Error::os("watch the worker", error))?;
        }
        Poll::Ready(Ok(false))
    }
}

/// Lets other tasks run. A task that wakes itself would have tokio wake another thread each time.
async fn yield_now() {
    #[cfg(feature = "tokio")]
    tokio::task::yield_now().await;
    #[cfg(not(feature = "tokio"))]
    {
        let mut has_yielded = false;
        let once = |cx: &mut Context<'_>| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        };
        poll_fn(once).await;
    }
}

/// A thread that takes a waker, waits for the descriptor and wakes it.
struct Watcher {
    signal: Signal,
    /// Set from the time that the thread is asked until the descriptor is readable.
    asked: Arc<AtomicBool>,
    waker: Arc<std::sync::Mutex<Waker>>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Watcher {
    fn start(signal: Signal) -> Result<Self> {
        let waker = Arc::new(std::sync::Mutex::new(Waker::noop().clone()));
        let mut watcher = Self { signal, asked: Arc::default(), waker, thread: None };
        let (signal, asked, waker) =
            (watcher.signal.clone(), watcher.asked.clone(), watcher.waker.clone());
        let (ask, asks) = mpsc::channel();
        let thread = thread::Builder::new().name("rucx-run".into()).spawn(move || {
            for () in asks {
                signal.0.wait(None);
                asked.store(false, SeqCst);
                if let Ok(waker) = waker.lock().map(|waker| waker.clone()) {
                    waker.wake();
                }
            }
        });
        watcher.thread = Some((ask, thread.map_err(|error| Error::os("start a thread", error))?));
        Ok(watcher)
    }

    /// Readiness shows as a wakeup alone, since the driver makes progress whenever it is polled.
    fn poll_readable(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if let Ok(mut waker) = self.waker.lock() {
            waker.clone_from(cx.waker());
        }
        match &self.thread {
            Some((ask, _)) if !self.asked.swap(true, SeqCst) && ask.send(()).is_err() => {
                Poll::Ready(Err(io::Error::other("its thread has ended")))
            }
            _ => Poll::Pending,
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let Some((ask, thread)) = self.thread.take() else { return };
        drop(ask);
        // Another driver of the worker may take a signal before the thread sees it.
        while self.asked.load(SeqCst) && !thread.is_finished() {
            self.signal.wake();
            thread::yield_now();
        }
    }
}
