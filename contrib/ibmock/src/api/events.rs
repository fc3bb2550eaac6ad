//! Fetching and acknowledging completion events and asynchronous events.

use super::{Out, call, minus_one};
use crate::abi::codes::event;
use crate::abi::{AsyncEvent, Handle};
use crate::adapter::{Adapter, lookup};
use crate::counts::{Event, note};
use crate::process::with_nic;
use crate::report::{misuse, refuse};
use nix::errno::Errno;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

/// How long another thread gets to acknowledge an event before the wait counts as a hang.
const PATIENCE: Duration = Duration::from_secs(3);

/// Repeats `fetch` until it gives `Ok`, waiting on the descriptor that it gives otherwise, unless that is non-blocking.
fn wait_for(
    mut fetch: impl FnMut(&mut Adapter) -> Result<Result<(), RawFd>, Errno>,
) -> Result<(), Errno> {
    loop {
        let fetched = with_nic(|nic| {
            nic.run();
            fetch(&mut nic.adapter)
        });
        let Err(fd) = fetched? else { return Ok(()) };
        // SAFETY: reading a descriptor's flags touches no memory.
        if Errno::result(unsafe { libc::fcntl(fd, libc::F_GETFL) })? & libc::O_NONBLOCK != 0 {
            return Err(Errno::EAGAIN);
        }
        // SAFETY: the array has the one entry stated.
        unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) };
    }
}

fn acknowledge(object: Handle, count: u32) {
    call(|nic| {
        let owed = nic.adapter.unacknowledged.remove(&object).unwrap_or(0);
        if owed > count {
            nic.adapter.unacknowledged.insert(object, owed - count);
        }
        if count > owed {
            Err(refuse!(EINVAL, "{count} events were acknowledged where {owed} had been fetched"))
        } else {
            Ok(())
        }
    });
}

/// The real library waits for ever.
/// The check and the destruction share one lock, since another thread may fetch at any moment.
pub fn destroy_acknowledged(
    name: &str,
    object: Handle,
    mut destroy: impl FnMut(&mut crate::nic::Nic) -> Result<(), Errno>,
) -> i32 {
    let start = Instant::now();
    loop {
        let mut waits = false;
        let status = call(|nic| {
            if let Some(count) = nic.adapter.unacknowledged.get(&object) {
                waits = start.elapsed() <= PATIENCE;
                if waits {
                    return Ok(());
                }
                misuse!("{name} would hang: {count} fetched events are not acknowledged");
            }
            destroy(nic)
        });
        if !waits {
            return status;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_cq_event(
    channel: Handle,
    cq_out: Out<Handle>,
    context_out: Out<usize>,
) -> i32 {
    note(Event::GetCqEvent, channel);
    minus_one(wait_for(|adapter| {
        let events = &mut lookup(&mut adapter.channels, "channel", channel)?.events;
        let Some(cq) = events.pop() else {
            return Ok(Err(events.fd()));
        };
        cq_out.write(cq);
        context_out.write(lookup(&mut adapter.cqs, "CQ", cq)?.public.with(|cq| cq.cq_context));
        *adapter.unacknowledged.entry(cq).or_default() += 1;
        Ok(Ok(()))
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(cq: Handle, count: u32) {
    note(Event::AckCqEvents, cq);
    acknowledge(cq, count);
}

fn is_about_object(event: &AsyncEvent) -> bool {
    ![event::DEVICE_FATAL, event::PORT_ACTIVE, event::PORT_ERR, event::GID_CHANGE]
        .contains(&event.event_type)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_async_event(context: Handle, out: Out<AsyncEvent>) -> i32 {
    minus_one(wait_for(|adapter| {
        let events = &mut lookup(&mut adapter.contexts, "context", context)?.events;
        let Some(event) = events.pop() else {
            return Ok(Err(events.fd()));
        };
        if is_about_object(out.write(event)) {
            *adapter.unacknowledged.entry(event.element).or_default() += 1;
        }
        Ok(Ok(()))
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_async_event(event: &AsyncEvent) {
    if is_about_object(event) {
        acknowledge(event.element, 1);
    }
}
