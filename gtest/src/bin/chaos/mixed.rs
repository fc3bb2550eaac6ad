//! One worker with every operation on several transports at once, while peers come, leave, stall,
//! die and are cut off.

use std::{collections::VecDeque, thread::sleep, time::Duration};

use super::{
    argument,
    fate::Blow,
    note::Phase,
    now,
    round::Load,
    tally::check_growth,
    team::{Team, Victim},
    transport::Transport,
};

/// The survivors are counted after each such time.
const STAGE: Duration = Duration::from_secs(180);

/// `chaos mixed SECONDS TRANSPORT...`
pub fn mixed(arguments: &[String]) {
    let time = Duration::from_secs(argument(arguments, 0, "a number of seconds"));
    let transports: Vec<_> = arguments[1..].iter().map(|name| Transport::named(name)).collect();
    let mut team = Team::new(&transports, false, Duration::from_millis(200));
    let mut counts = vec![team.count(None)];
    let stages = time.as_secs().div_ceil(STAGE.as_secs()) as u32;
    for _ in 0..stages {
        team.during_traffic(|team| stage(team, &transports, now() + time / stages));
        counts.push(team.count(Some(&counts[0])));
    }
    let tally = team.disband();
    check_growth(&counts, stages < 4);
    tally.conclude();
}

fn stage(team: &mut Team, transports: &[&Transport], end: Duration) {
    let mut waiting = VecDeque::<(Duration, Victim)>::new();
    while now() < end {
        let place = team.random.below(transports.len());
        let phases = [Phase::Wireup, Phase::Traffic(Load::Mixed), Phase::Close];
        let phase = team.random.pick(&phases);
        let cut = transports[place].cut().filter(|blow| *blow == Blow::BlackHole);
        match team.random.pick(&[Blow::None, Blow::Kill, Blow::Stop, cut.unwrap_or(Blow::Kill)]) {
            blow @ (Blow::None | Blow::Stop) => {
                let phase = if blow == Blow::None { Phase::Close } else { phase };
                let victim = team.strike(place, blow, phase);
                // Where silence is death, a stop must be well within the timeout.
                sleep(Duration::from_millis(team.random.below(400) as u64));
                team.settle(victim);
            }
            blow => waiting.push_back((now(), team.strike(place, blow, phase))),
        }
        let is_due = |(at, _): &mut (Duration, _)| now() > *at + Duration::from_secs(5);
        while let Some((_, victim)) = waiting.pop_front_if(is_due) {
            team.settle(victim);
        }
        sleep(Duration::from_millis(team.random.below(200) as u64));
    }
    waiting.into_iter().for_each(|(_, victim)| team.settle(victim));
}
