//! A call to a server, from its first socket to the verdict.

use std::{collections::VecDeque, net::SocketAddr, sync::Weak, time::Duration};

use socket2::TcpKeepalive;
use ucs::{Error, Result, Settings, Status, engine::Control};

use super::{Framing, Notice, explain, open};
use crate::socket::{Dial, Dialed, Fault, Route, STRANGER_TIME, addresses, limit_silence};

/// What ends a call to a host that has fallen silent.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    keepalive: Duration,
    outage_limit: Duration,
}

impl Timeouts {
    pub fn new(settings: &Settings) -> Self {
        let keepalive =
            settings.keepalive_interval.clamp(Duration::from_secs(1), Duration::from_secs(32767));
        Self { keepalive, outage_limit: settings.tcp_outage_limit() }
    }

    pub fn route(self, server: SocketAddr, local: Option<SocketAddr>) -> Route {
        let open = move || {
            let socket = open(server)?;
            if let Some(local) = local {
                socket.set_reuse_address(true)?;
                socket.bind(&local.into())?;
            }
            let interval = (self.keepalive / 4).max(Duration::from_secs(1));
            let probes = TcpKeepalive::new().with_time(self.keepalive).with_interval(interval);
            let _best_effort = socket.set_tcp_keepalive(&probes);
            limit_silence(&socket, self.outage_limit);
            Ok(socket)
        };
        Route { to: server.into(), name: server.to_string(), open: Box::new(open), trust: None }
    }
}

pub(super) struct Client {
    pub name: u64,
    pub server: SocketAddr,
    local: Option<SocketAddr>,
    dial: Dial<Weak<Control>>,
    is_reached: bool,
    /// It calls once more if the server hangs up at this time or later. The server has then taken
    /// it for a stranger, because one of the two was stopped.
    again_from: Option<Duration>,
}

impl Client {
    pub fn new(
        name: u64,
        server: SocketAddr,
        local: Option<SocketAddr>,
        dial: Dial<Weak<Control>>,
        now: Duration,
    ) -> Self {
        Self { name, server, local, dial, is_reached: false, again_from: Some(now + STRANGER_TIME) }
    }

    pub fn due(&self) -> Option<Duration> {
        self.dial.due()
    }

    /// Goes as far as it can, and tells whether the call goes on. Fails if it can get no socket.
    pub fn advance(
        &mut self,
        now: Duration,
        framing: &Framing,
        notices: &mut VecDeque<Notice>,
    ) -> Result<bool> {
        let Self { name, server, .. } = *self;
        let dialed = self.dial.advance(now, &|heard| framing.wanted(heard));
        let socket = match &dialed {
            Ok(Dialed::Answered(answer)) => Some(&*answer.wire.socket),
            _ => self.dial.connected(),
        };
        if let Some(sockets) = socket.filter(|_| !self.is_reached).and_then(addresses) {
            self.is_reached = true;
            notices.push_back(Notice::Reached { name, sockets });
        }
        let verdict = match dialed {
            Ok(Dialed::Waiting | Dialed::Silent) => return Ok(true),
            Ok(Dialed::Answered(answer)) => framing.check(answer.heard),
            Err(Fault::Open(error)) => {
                return Err(match self.local {
                    Some(local) => Error::os(format_args!("call {server} from {local}"), error),
                    None => Error::os("open a socket", error),
                });
            }
            Err(fault) => Err(explain(fault)),
        };
        let verdict = match verdict {
            Err(error)
                if error.status() == Status::ConnectionReset
                    && self.again_from.take().is_some_and(|from| from <= now) =>
            {
                self.is_reached = false;
                self.dial.restart(now);
                return self.advance(now, framing, notices);
            }
            Err(error) if error.status() == Status::Unreachable => Err(error.with_remedy(
                "check that the server listens there, and that no firewall is in the way",
            )),
            other => other,
        };
        notices.push_back(Notice::Verdict { name, server: server.to_string(), verdict });
        Ok(false)
    }
}
