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
};

use ucs::{Error, Result};

use super::{Mode, Signal, Worker};

impl<M: Mode> Worker<M> {
    /// Drives the worker on any executor, so that other tasks can await its requests. It ends
    /// only if it fails or is dropped. While the worker is idle, a thread watches its descriptor;
    /// [`run_with`](Self::run_with) saves that thread and its hop.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    /// let mut worker = Worker::shared(&Context::from_env()?)?;
    /// let handle = worker.handle();
    /// runtime.spawn(async move { worker.run().await });
    /// runtime.block_on(async {
    ///     let peer = handle.connect(&handle.address()?)?;
    ///     peer.tag_send(Tag(1), "hello").await.result?;
    ///     assert_eq!(handle.tag_recv(Tag(1), vec![0; 5]).await.buf, b"hello");
    ///     Ok::<(), ucp::Error>(())
    /// })?;
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub async fn run(&mut self) -> Result<Infallible> {
        let watcher = Watcher::start(self.signal())?;
        self.run_with(move |cx| watcher.poll_readable(cx)).await
    }

    /// Like [`run`](Self::run), with the executor's own reactor. `readable` polls the worker's
    /// [descriptor](crate::Handle::signal), and forgets each readiness that it reports.
    ///
    /// ```
    /// # use ucp::{Shared, Worker};
    /// use tokio::io::{Interest, unix::AsyncFd};
    ///
    /// async fn drive(mut worker: Worker<Shared>) -> std::io::Result<()> {
    ///     // SAFETY: a `Signal` owns its descriptor, which never changes.
    ///     let fd = unsafe { AsyncFd::register_with_interest(worker.signal(), Interest::READABLE) }?;
    ///     let Err(error) =
    ///         worker.run_with(|cx| fd.poll_read_ready(cx).map_ok(|mut fd| fd.clear_ready())).await;
    ///     Err(std::io::Error::other(error))
    /// }
    /// ```
    pub async fn run_with(
        &mut self,
        mut readable: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Result<Infallible> {
        poll_fn(|cx| {
            if self.progress() == 0 && self.arm_for(cx.waker().clone())? {
                ready!(readable(cx)).map_err(|error| Error::os("watch the worker", error))?;
            }
            // One turn at a time, so that the tasks which it has woken get to run.
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await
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
