//! The answers for a person to read.

use ucp::status::{Hex, Kind, Owner, Peer, PeerState, Request, Traffic, WaitsFor, Worker};

use super::{
    process::Process,
    summary,
    tags::{self, Layout},
    waits::Job,
};

/// The most rows of a list. `--json` has more.
const ROWS: usize = 16;

pub fn render(processes: &[Process]) -> String {
    let (job, mut lines) = (Job::new(processes), Vec::new());
    for process in processes {
        let Ok(answer) = &process.answer else { continue };
        let inner =
            (answer.pid != process.pid).then(|| format!(", pid {} in its container", answer.pid));
        let (name, program, inner) = (process.name(), &process.program, inner.unwrap_or_default());
        lines.push(format!("{name}: {program} on {}{inner}, rucx {}", answer.host, answer.rucx));
        lines
            .extend(answer.workers.iter().flat_map(|it| worker(&job, Layout::of(process, it), it)));
        if process.hides_local_traffic && answer.workers.iter().all(|it| it.requests.is_empty()) {
            let unseen = "rucx sees MPICH's messages within a host only with MPIR_CVAR_NOLOCAL=1";
            lines.push(format!("  note: {unseen}"));
        }
        lines.push(String::new());
    }
    if processes.is_empty() {
        lines.push("No process of yours on this host has a worker of rucx.".into());
    } else if !lines.is_empty() {
        lines.extend(summary::lines(&job));
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{:.1} s", (seconds * 10.0).floor() / 10.0),
        ..6000.0 => format!("{} min", (seconds / 60.0).floor()),
        _ => format!("{:.1} h", (seconds / 360.0).floor() / 10.0),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What a worker's owner does.
pub fn activity(worker: &Worker) -> String {
    let absence = time(worker.seconds_without_progress);
    match worker.owner {
        Owner::Progressing => "makes progress calls".into(),
        Owner::Asleep if worker.seconds_without_progress < 1.0 => "sleeps until an event".into(),
        Owner::Asleep => {
            format!("sleeps until an event, and has made no progress call for {absence}")
        }
        Owner::Away => format!(
            "has made no progress call for {absence}: it computes, is blocked or is in a callback"
        ),
        Owner::Inside => "has been inside one call of rucx for over 1 s, as when a datatype's \
            callback blocks: `gdb -p` shows where"
            .into(),
        Owner::Failed => format!("has failed: {}", worker.failure.as_deref().unwrap_or_default()),
    }
}

/// A heading, and rows in columns, of which there are `total` in all.
fn table(heading: String, rows: impl Iterator<Item = Vec<String>>, total: u64) -> Vec<String> {
    let rows = Vec::from_iter(rows.take(ROWS));
    let width = |column: usize| rows.iter().map(|it| it[column].chars().count()).max().unwrap_or(0);
    let mut lines = Vec::from_iter((total > 0).then(|| format!("    {heading}")));
    for row in &rows {
        let cells = row.iter().enumerate().map(|(at, it)| format!("{it:0$}", width(at).min(80)));
        lines.push(format!("      {}", Vec::from_iter(cells).join("  ").trim_end()));
    }
    let rest = total.saturating_sub(rows.len() as u64);
    lines.extend((rest > 0).then(|| format!("      and {rest} more")));
    lines
}

fn worker(job: &Job<'_>, layout: Layout, worker: &Worker) -> Vec<String> {
    let Worker { id, totals, counters, requests, .. } = worker;
    let name = worker.name.as_ref().filter(|it| **it != id.to_string());
    let name = name.map(|it| format!(" \"{it}\"")).unwrap_or_default();
    let mut lines = vec![format!("  worker {id}{name} {}", activity(worker))];
    if matches!(worker.owner, Owner::Inside | Owner::Failed) {
        return lines;
    }
    lines.push(format!("    on {}", worker.resources.join(", ")));
    lines.push(format!(
        "    {}; {} made, {} failed, {} lost, {} moved; {}",
        traffic(&counters.traffic),
        counted(counters.connections_made, "connection"),
        counters.connections_failed,
        counters.peers_lost,
        counters.lane_moves,
        counted(counters.retransmits, "retransmit"),
    ));
    if totals.events > 0 {
        lines.push(format!("    {} for its next progress call", counted(totals.events, "event")));
    }
    let peers = worker.peers.iter().map(|it| peer(job, it));
    lines.extend(table(format!("{}:", counted(totals.peers, "peer")), peers, totals.peers));

    let mut oldest = Vec::from_iter(requests);
    oldest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let rows = oldest.into_iter().map(|it| {
        let bytes = it.bytes.map(|it| format!("{it} B")).unwrap_or_default();
        let what = describe(layout, it, it.peer.as_ref().map(|it| job.name(&job.party(it))));
        vec![time(it.seconds), bytes, what, format!("waits for {}", obstacle(it.waits_for))]
    });
    let over = if totals.has_more_requests { "over " } else { "" };
    let heading = format!("{over}{}:", counted(totals.requests, "waiting request"));
    lines.extend(table(heading, rows, totals.requests));

    let near = |it| (it, tags::nearest(layout, it, requests));
    let mut unmatched = Vec::from_iter(worker.unmatched.iter().map(near));
    unmatched.sort_by_key(|it| it.1.is_none());
    let rows = unmatched.into_iter().map(|(it, near)| {
        let what = label(layout, (it.tag, None), it.am_id);
        let remark = match near {
            Some(near) => {
                let receive = describe(layout, &requests[near.request], None);
                format!("nearly matches the {receive}: it differs in {}", near.differs_in)
            }
            None if it.am_id.is_some() => "has no handler".into(),
            None => String::new(),
        };
        let from = job.name(&job.party(&it.peer));
        vec![format!("{} B", it.bytes), format!("from {from}{what}"), remark]
    });
    let heading = format!(
        "{}, in {} of the {} bytes of UCX_MAX_UNEXPECTED:",
        counted(totals.unmatched, "unmatched message"),
        totals.unmatched_bytes,
        totals.budget_bytes
    );
    lines.extend(table(heading, rows, totals.unmatched));

    let history = worker.history.iter();
    let rows = history.map(|it| vec![format!("{} ago", time(it.seconds_ago)), it.text.clone()]);
    lines.extend(table("history:".into(), rows, worker.history.len() as u64));
    lines
}

fn traffic(it: &Traffic) -> String {
    let (sent, received) = (counted(it.messages_sent, "message"), it.messages_received);
    format!("sent {sent} ({} B), received {received} ({} B)", it.bytes_sent, it.bytes_received)
}

fn peer(job: &Job<'_>, peer: &Peer) -> Vec<String> {
    let state = match peer.state {
        PeerState::Connecting => "connecting",
        PeerState::Ready => "ready",
        PeerState::Moving => "moving",
        PeerState::Reconnecting => "reconnecting",
        PeerState::Leaving => "leaving",
    };
    let lanes = peer.lanes.iter().map(|it| {
        let privacy = if it.encrypted { ", encrypted" } else { "" };
        format!("{} ({}{privacy})", it.resource, it.roles.join(" "))
    });
    vec![
        job.name(&job.party(&peer.name)),
        state.into(),
        Vec::from_iter(lanes).join(", "),
        format!("credit {} B out, {} B in", peer.credit.max(0), peer.peer_credit.max(0)),
        traffic(&peer.traffic),
    ]
}

/// A tag with its mask, or the id of an active message, after a comma.
fn label(layout: Layout, (tag, mask): (Option<Hex>, Option<Hex>), am_id: Option<u16>) -> String {
    match (layout.read(tag, mask), tag, mask.filter(|it| it.0 != u64::MAX)) {
        (Some(envelope), ..) => format!(", {envelope}"),
        (_, Some(_), Some(Hex(0))) => ", any tag".into(),
        (_, Some(tag), Some(mask)) => format!(", tag {tag} under mask {mask}"),
        (_, Some(tag), None) => format!(", tag {tag}"),
        _ => am_id.map(|id| format!(", id {id}")).unwrap_or_default(),
    }
}

/// A request in words, with the name of its `peer`.
pub fn describe(layout: Layout, request: &Request, peer: Option<String>) -> String {
    let (what, toward) = match request.kind {
        Kind::TagReceive => ("receive", "from"),
        Kind::TagProbe => ("probe", "from"),
        Kind::TagSend => ("send", "to"),
        Kind::TagSendSync => ("synchronous send", "to"),
        Kind::AmSend => ("active message", "to"),
        Kind::StreamSend => ("stream send", "to"),
        Kind::StreamReceive => ("stream receive", "from"),
        Kind::MatchedReceive => ("matched receive", "from"),
        Kind::Put => ("put", "to"),
        Kind::Get => ("get", "from"),
        Kind::Atomic => ("atomic", "at"),
        Kind::Flush => ("flush", "toward"),
        Kind::Fence => ("fence", "toward"),
        Kind::Close => ("close", "toward"),
        Kind::Goodbye => ("goodbye", "to"),
    };
    let envelope = request.mask.and(layout.read(request.tag, request.mask));
    let source = envelope.map(|it| it.source.map_or("any rank".into(), |it| format!("rank {it}")));
    let peer = peer.or(source).map(|it| format!(" {toward} {it}")).unwrap_or_default();
    let label = label(layout, (request.tag, request.mask), request.am_id);
    match request.followers {
        0 => format!("{what}{peer}{label}"),
        more => format!("{what}{peer}{label}, and {more} behind it"),
    }
}

pub fn obstacle(waits_for: WaitsFor) -> &'static str {
    match waits_for {
        WaitsFor::Message => "a message",
        WaitsFor::Receive => "the peer to receive it",
        WaitsFor::Credit => "credit: the peer has to receive earlier messages",
        WaitsFor::Connection => "the connection",
        WaitsFor::Turn => "earlier operations, or room in the transport",
        WaitsFor::Transfer => "its transfer, or the peer's answer",
    }
}
