//! Keeping the two cores where they are, and telling when they have moved.
//!
//! A host places a virtual core anew each time that it wakes from a halt, and a cache line then
//! takes up to ten times as long as before. So threads that run only when nothing else would keep
//! the cores from halting between the turns of a round.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{Result, limits::line_time, stage::pin};

/// How long to wait for the cores to get as far apart as was asked.
const PATIENCE: Duration = Duration::from_secs(120);

/// While it lives, the cores do not halt.
pub struct Vigil {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Vigil {
    pub fn keep(cpus: [usize; 2]) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let watch = |cpu| {
            let is_over = Arc::clone(&is_over);
            thread::spawn(move || {
                if pin(&[cpu]).is_ok() && take_idle_priority() {
                    // Even this priority gets a turn now and then, which must not last.
                    while !is_over.load(Relaxed) {
                        thread::yield_now();
                    }
                }
            })
        };
        Self { threads: cpus.map(watch).into(), is_over }
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

#[allow(unsafe_code)]
fn take_idle_priority() -> bool {
    // SAFETY: all zeroes are a valid `sched_param`, which the call only reads.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) == 0 }
}

/// Lets the cores halt until a line takes `wanted` seconds between them. Returns that time too.
pub fn settle(cpus: [usize; 2], wanted: &RangeInclusive<f64>) -> Result<(Vigil, f64)> {
    let start = Instant::now();
    loop {
        let (vigil, time) = (Vigil::keep(cpus), line_time(cpus)?);
        if wanted.contains(&time) {
            return Ok((vigil, time));
        } else if start.elapsed() > PATIENCE {
            let nanos = time * 1e9;
            return Err(format!("a cache line still takes {nanos:.0} ns: widen --line").into());
        }
        drop(vigil);
        thread::sleep(Duration::from_millis(10));
    }
}

/// Whether two times of a line are those of different places.
pub fn have_moved(before: f64, after: f64) -> bool {
    before.max(after) > 1.6 * before.min(after)
}
