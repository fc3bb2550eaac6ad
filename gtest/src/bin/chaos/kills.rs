//! Peers that are killed or cut off at random moments, and replaced at once.

use std::{collections::VecDeque, time::Duration};

use ucp::MemoryKind;

use super::{
    argument, fate::Blow, memory, note::Phase, round::Load, tally::check_growth, team::Team,
    transport::Transport,
};

/// Victims whose timeouts run at the same time.
const AT_ONCE: usize = 50;
/// The survivors are counted after this many victims.
const STAGE: usize = 100;

pub const PHASES: [Phase; 6] = [
    Phase::Traffic(Load::Eager),
    Phase::Traffic(Load::Rendezvous),
    Phase::Traffic(Load::Rma),
    Phase::Close,
    Phase::Wireup,
    Phase::Traffic(Load::Flood),
];

/// `chaos kills TRANSPORT COUNT`
pub fn kills(arguments: &[String]) {
    run(arguments, |_| Blow::Kill, &PHASES[..5]);
}

/// `chaos cuts TRANSPORT COUNT`
pub fn cuts(arguments: &[String]) {
    run(arguments, |transport| transport.cut().expect("it has no link"), &PHASES);
}

fn run(arguments: &[String], blow: fn(&Transport) -> Blow, phases: &[Phase]) {
    let transport = Transport::named(&argument::<String>(arguments, 0, "a transport"));
    let (blow, total): (_, usize) = (blow(transport), argument(arguments, 1, "a count"));
    let mut team = Team::new(&[transport], blow == Blow::LinkDown, Duration::from_millis(40));
    let mut counts = vec![team.count(None)];
    let mut struck = 0;
    while struck < total {
        team.during_traffic(|team| {
            let (mut waiting, goal) = (VecDeque::new(), total.min(struck + STAGE));
            while struck < goal {
                let victim = team.strike(0, blow, phases[struck % phases.len()]);
                struck += usize::from(victim.struck_in != Phase::Left);
                waiting.push_back(victim);
                if waiting.len() == AT_ONCE {
                    team.settle(waiting.pop_front().unwrap());
                }
            }
            waiting.into_iter().for_each(|victim| team.settle(victim));
        });
        counts.push(team.count(Some(&counts[0])));
    }
    let tally = team.disband();
    // The mock GPU's memory counts as the process's own.
    check_growth(&counts, total < 4 * STAGE || memory() != MemoryKind::Host);
    tally.conclude();
}
