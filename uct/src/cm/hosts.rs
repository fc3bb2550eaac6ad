//! Calls by host name. A thread looks the name up, since the C library's resolver blocks, and then
//! each address is called in turn until one is reached.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{Arc, mpsc},
    thread,
};

use ucs::{Error, Result, Status};

use super::{Cm, Notice};

pub(super) struct Host {
    shown: String,
    hello: Vec<u8>,
    lookup: mpsc::Receiver<io::Result<Vec<SocketAddr>>>,
    untried: VecDeque<SocketAddr>,
}

impl Cm {
    /// Like [`dial`](Self::dial), to the first address from `look_up` that can be reached. That runs
    /// on a thread of its own, for which nobody waits. Errors call the server `shown`.
    pub fn dial_host(
        &mut self,
        name: u64,
        shown: String,
        look_up: impl FnOnce() -> io::Result<Vec<SocketAddr>> + Send + 'static,
        hello: Vec<u8>,
    ) -> Result<()> {
        self.privacy.trust()?;
        let ((found, lookup), alarm) = (mpsc::channel(), Arc::downgrade(&self.alarm));
        let work = move || {
            let _the_call_may_be_over = found.send(look_up());
            alarm.upgrade().inspect(|alarm| alarm.ring());
        };
        let thread = thread::Builder::new().name("rucx-lookup".into()).spawn(work);
        thread.map_err(|error| Error::os(format_args!("start the lookup of {shown}"), error))?;
        self.hosts.insert(name, Host { shown, hello, lookup, untried: VecDeque::new() });
        Ok(())
    }

    pub(super) fn take_lookups(&mut self) {
        let ended =
            self.hosts.iter().filter_map(|(&name, it)| Some((name, it.lookup.try_recv().ok()?)));
        for (name, found) in ended.collect::<Vec<_>>() {
            let cause =
                found.as_ref().err().map_or("it has no address".into(), ToString::to_string);
            let error =
                Error::new(Status::Unreachable, format!("cannot look up its name: {cause}"))
                    .with_remedy("check the spelling, or give an IP address");
            self.hosts.entry(name).and_modify(|it| it.untried = found.unwrap_or_default().into());
            let last = self.call_next(name, error);
            self.notices.extend(last);
        }
    }

    /// One address has given its verdict. Returns that of the whole call, unless it goes on.
    pub(super) fn judge_address(
        &mut self,
        name: u64,
        address: &str,
        verdict: Result<Vec<u8>>,
    ) -> Option<Notice> {
        match verdict {
            Ok(_) => {
                Some(Notice::Verdict { name, server: self.hosts.remove(&name)?.shown, verdict })
            }
            Err(error) => self.call_next(name, error.context(address)),
        }
    }

    /// Calls the next address. If there is none, it returns the verdict: the last `error`.
    fn call_next(&mut self, name: u64, mut error: Error) -> Option<Notice> {
        let mut host = self.hosts.remove(&name)?;
        while let Some(address) = host.untried.pop_front() {
            if let Err(failure) = self.dial(name, address, None, host.hello.clone()) {
                error = failure.context(address);
                continue;
            }
            self.hosts.insert(name, host);
            return None;
        }
        Some(Notice::Verdict { name, server: host.shown, verdict: Err(error) })
    }
}
