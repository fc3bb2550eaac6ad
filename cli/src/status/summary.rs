//! The end of the text, which says in a few lines why a job stands still.

use ucp::status::{Owner, Request, Worker};

use super::{
    process::Process,
    tags::{self, Layout},
    text::{activity, counted, describe, obstacle, time},
    waits::{self, Job, LASTING, Party, Wait},
};

pub fn lines(job: &Job<'_>) -> Vec<String> {
    let (waits, processes) = (job.waits(), job.processes);
    let mut lines = Vec::from_iter(waits.iter().map(|it| wait(job, it)));
    let vague = Vec::from_iter(processes.iter().filter_map(|it| wait_for_anybody(job, it)));
    let is_unclear = !vague.is_empty() || waits.iter().any(|it| it.proviso.is_some());
    lines.extend(vague);
    if lines.is_empty() {
        return vec!["No request waits for any peer in particular.".into()];
    }
    for (place, process) in processes.iter().enumerate() {
        let is_awaited = waits.iter().any(|it| it.to == Party::Asked(place));
        // A chain of waits ends at it, or may.
        if waits.iter().all(|it| it.from != place)
            && (is_awaited || (is_unclear && is_absent(process)))
        {
            lines.push(end_of_chain(process));
        }
        lines.extend(near_match(job, process).into_iter().chain(loss(process)));
    }
    if waits.iter().any(|it| matches!(it.to, Party::Other(_))) {
        lines.push("Not all who are waited for have answered: use --all, on each host".into());
    }
    let cycles = waits::cycles(processes.len(), &waits).into_iter().map(|cycle| {
        let members = || cycle.iter().map(|it| &waits[*it]);
        let title = match () {
            () if members().all(|it| processes[it.from].has_moved) => {
                "These wait for each other, but still pass messages"
            }
            () if members().all(|it| it.proviso.is_none()) => "Cycle",
            () => "Possible cycle",
        };
        let names = members().chain(members().take(1)).map(|it| processes[it.from].name());
        format!("{title}: {}", Vec::from_iter(names).join(" -> "))
    });
    let indented = lines.into_iter().map(|line| format!("  {line}"));
    ["Who waits for whom:".to_owned()].into_iter().chain(indented).chain(cycles).collect()
}

fn wait(job: &Job<'_>, wait: &Wait<'_>) -> String {
    let (from, to) = (job.processes[wait.from].name(), job.name(&wait.to));
    let (age, what) = (time(wait.request.seconds), describe(wait.layout, wait.request, None));
    let proviso = wait.proviso.map(|it| format!(" ({it})")).unwrap_or_default();
    let others =
        (wait.others > 0).then(|| format!("; and {}", counted(wait.others, "other request")));
    format!("{from} waits for {to}{proviso}, for {age}: {what}{}", others.unwrap_or_default())
}

/// The oldest lasting request that names no peer.
fn wait_for_anybody(job: &Job<'_>, process: &Process) -> Option<String> {
    let all = process.workers().iter().flat_map(|it| it.requests.iter().map(move |one| (it, one)));
    let is_vague = |(worker, request): &(&Worker, &Request)| {
        request.seconds >= LASTING && job.awaited(process, worker, request).is_none()
    };
    let (worker, request) =
        all.filter(is_vague).max_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds))?;
    let what = describe(Layout::of(process, worker), request, None);
    let (name, age) = (process.name(), time(request.seconds));
    Some(format!("{name} waits for {}, for {age}: {what}", obstacle(request.waits_for)))
}

fn is_absent(process: &Process) -> bool {
    let is_away = |it: &Worker| it.owner != Owner::Asleep && it.seconds_without_progress >= LASTING;
    process.workers().iter().all(is_away)
}

fn end_of_chain(process: &Process) -> String {
    let latest = |a: &&Worker, b: &&Worker| {
        a.seconds_without_progress.total_cmp(&b.seconds_without_progress)
    };
    match (&process.answer, process.workers().iter().min_by(latest)) {
        (Err(error), _) => format!("{} gives no answer: {}", process.name(), error.cause()),
        (_, worker) => {
            let activity = worker.map_or("has no worker".into(), activity);
            format!("{} shows no wait for a peer, and {activity}", process.name())
        }
    }
}

/// The first message that nearly matches a lasting receive.
fn near_match(job: &Job<'_>, process: &Process) -> Option<String> {
    process.workers().iter().find_map(|worker| {
        let layout = Layout::of(process, worker);
        worker.unmatched.iter().find_map(|message| {
            let near = tags::nearest(layout, message, &worker.requests)?;
            let request =
                Some(&worker.requests[near.request]).filter(|it| it.seconds >= LASTING)?;
            Some(format!(
                "{} holds a message from {} that differs only in {} from a {}",
                process.name(),
                job.name(&job.party(&message.peer)),
                near.differs_in,
                describe(layout, request, None)
            ))
        })
    })
}

fn loss(process: &Process) -> Option<String> {
    let worker = process.workers().iter().find(|it| it.counters.peers_lost > 0)?;
    let (name, lost) = (process.name(), counted(worker.counters.peers_lost, "peer"));
    let last = worker.history.iter().rfind(|it| it.is_loss);
    let last = last.map(|it| format!("; {} ago: {}", time(it.seconds_ago), it.text));
    Some(format!("{name} has lost {lost}, and may wait for the dead{}", last.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use ucp::status::{Counters, Hex, Incident, Unmatched};

    use super::*;

    const OPEN_MPI: Option<Hex> = Some(Hex(0x8000_00ff_ffff_ffff));

    fn receive(tag: u64, source: u64, communicator: u64) -> Request {
        let (tag, mask) = (Some(Hex(tag << 40 | source << 20 | communicator)), Some(Hex(!0)));
        Request { tag, mask, seconds: 5.0, ..Request::default() }
    }

    fn rank(number: u32, requests: Vec<Request>, more: Worker) -> Process {
        let worker = Worker { id: Hex(number.into()), tag_sender_mask: OPEN_MPI, requests, ..more };
        Process::invented(100 + number, Some((1, number)), vec![worker])
    }

    fn summary(processes: &[Process]) -> String {
        lines(&Job::new(processes)).join("\n")
    }

    #[test]
    fn it_names_a_lost_peer_a_wrong_tag_and_further_requests() {
        let more = Worker {
            counters: Counters { peers_lost: 1, ..Counters::default() },
            history: vec![
                Incident { seconds_ago: 2.0, text: "lost peer vm:9".into(), is_loss: true },
                Incident { seconds_ago: 1.0, text: "moved to tcp/eth1".into(), is_loss: false },
            ],
            unmatched: vec![Unmatched { tag: receive(8, 1, 0).tag, ..Unmatched::default() }],
            ..Worker::default()
        };
        let text = summary(&[rank(0, vec![receive(7, 1, 0), receive(0x70, 1, 0)], more)]);
        for part in ["and 1 other request", "differs only in its tag", "lost peer vm:9", "--all"] {
            assert!(text.contains(part), "{text}");
        }
    }

    #[test]
    fn a_rank_does_not_wait_for_itself_in_another_communicator() {
        let away = Worker { owner: Owner::Away, seconds_without_progress: 3.0, ..<_>::default() };
        let text =
            summary(&[rank(0, vec![receive(7, 0, 3)], <_>::default()), rank(1, vec![], away)]);
        assert!(text.contains("rank 0 (pid 100) waits for a message") && !text.contains("ycle"));
        assert!(
            text.contains("rank 1 (pid 101) shows no wait for a peer, and has made no"),
            "{text}"
        );
    }

    #[test]
    fn processes_that_still_pass_messages_are_in_no_deadlock() {
        let mut pair =
            [0, 1].map(|it| rank(it, vec![receive(7, (1 - it).into(), 0)], <_>::default()));
        pair[0].has_moved = true;
        assert!(summary(&pair).contains("\nCycle: "));
        pair[1].has_moved = true;
        assert!(
            summary(&pair).contains("still pass messages") && !summary(&pair).contains("Cycle")
        );
    }
}
