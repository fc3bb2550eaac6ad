//! Peers that are stopped for many keepalive intervals, and then continued.

use std::{thread::sleep, time::Duration};

use super::{argument, fate::Blow, kills::PHASES, note::Phase, team::Team, transport::Transport};

/// `chaos stop TRANSPORT SECONDS COUNT`, with that many victims for each phase.
pub fn stop(arguments: &[String]) {
    let transport = Transport::named(&argument::<String>(arguments, 0, "a transport"));
    let time = Duration::from_secs(argument(arguments, 1, "a number of seconds"));
    let count: usize = argument(arguments, 2, "a count");
    let mut team = Team::new(&[transport], false, Duration::from_millis(200));
    let before = team.count(None);
    team.during_traffic(|team| {
        // A close has a time limit, which a stopped peer rightly runs into.
        let phases = PHASES.repeat(count).into_iter().filter(|phase| *phase != Phase::Close);
        let victims: Vec<_> = phases.map(|phase| team.strike(0, Blow::Stop, phase)).collect();
        sleep(time);
        victims.into_iter().for_each(|victim| team.settle(victim));
    });
    team.count(Some(&before));
    team.disband().conclude();
}
