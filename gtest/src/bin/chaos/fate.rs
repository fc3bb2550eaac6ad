//! What befalls a victim. It sets the timer itself, so that the moment is right to a microsecond
//! however late the conductor runs.

use std::{os::unix::net::UnixStream, thread, time::Duration};

use nix::{
    sys::{
        signal::{SigEvent, SigevNotify, Signal},
        timer::{Expiration, Timer, TimerSetTimeFlags},
    },
    time::ClockId,
};
use serde::{Deserialize, Serialize};

use super::{
    Random, network,
    note::{Line, Phase, Report},
    now, spread,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub blow: Blow,
    pub phase: Phase,
    /// From the start of the phase.
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Blow {
    /// It leaves in good order.
    None,
    Kill,
    Stop,
    /// Its veth link goes down.
    LinkDown,
    /// Its mock devices drop every packet.
    BlackHole,
}

impl Fate {
    pub fn draw(random: &mut Random, blow: Blow, phase: Phase) -> Self {
        let micros = match phase {
            // A timer that is set to 0 never fires.
            Phase::Traffic(_) => 1 + random.below(15_000),
            _ => spread(random, 20, 2_000),
        };
        Self { blow, phase, delay: Duration::from_micros(micros as u64) }
    }

    /// Starts the countdown, and tells the conductor behind `socket`.
    pub fn arm(self, socket: &UnixStream) {
        let line = Line::new(socket.try_clone().unwrap());
        let signal = match self.blow {
            Blow::None => return,
            Blow::Kill => Signal::SIGKILL,
            Blow::Stop => Signal::SIGSTOP,
            Blow::LinkDown | Blow::BlackHole => {
                thread::spawn(move || self.cut(&line));
                return;
            }
        };
        let event = SigEvent::new(SigevNotify::SigevSignal { signal, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).unwrap();
        line.send(&Report::Doomed(now() + self.delay));
        timer.set(Expiration::OneShot(self.delay.into()), TimerSetTimeFlags::empty()).unwrap();
        std::mem::forget(timer);
    }

    fn cut(self, line: &Line) {
        thread::sleep(self.delay);
        let at = now();
        match self.blow {
            Blow::LinkDown => network::unplug(),
            _ => network::black_hole(),
        }
        line.send(&Report::Doomed(at));
    }
}
