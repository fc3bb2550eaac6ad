//! The counters in Prometheus's text format.

use ucp::status::{Owner, Peer, Worker};

use super::process::Process;

/// Its name, its help and its value. It is a counter if the name ends in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const OF_WORKERS: &[Metric<Worker>] = &[
    ("sent_messages_total", "Tagged and active messages sent.", |it| it.counters.traffic.messages_sent as f64),
    ("sent_bytes_total", "Bytes sent in messages and streams.", |it| it.counters.traffic.bytes_sent as f64),
    ("received_messages_total", "Tagged and active messages received.", |it| it.counters.traffic.messages_received as f64),
    ("received_bytes_total", "Bytes received in messages and streams.", |it| it.counters.traffic.bytes_received as f64),
    ("connections_made_total", "Connections that have come about.", |it| it.counters.connections_made as f64),
    ("connections_failed_total", "Connections that could not be made.", |it| it.counters.connections_failed as f64),
    ("peers_lost_total", "Connections that ended without the peer's goodbye.", |it| it.counters.peers_lost as f64),
    ("lane_moves_total", "Times that a connection took new lanes.", |it| it.counters.lane_moves as f64),
    ("retransmits_total", "Packets sent again.", |it| it.counters.retransmits as f64),
    ("peers", "Connections that are up or being made.", |it| it.totals.peers as f64),
    ("waiting_requests", "Unfinished requests.", |it| it.totals.requests as f64),
    ("oldest_request_seconds", "The greatest age among the listed requests.", |it| it.requests.iter().map(|it| it.seconds).fold(0.0, f64::max)),
    ("unmatched_messages", "Messages that nobody has asked for.", |it| it.totals.unmatched as f64),
    ("unmatched_bytes", "Bytes that count against the budget.", |it| it.totals.unmatched_bytes as f64),
    ("budget_bytes", "UCX_MAX_UNEXPECTED.", |it| it.totals.budget_bytes as f64),
    ("waiting_events", "Events that wait for a progress call.", |it| it.totals.events as f64),
    ("without_progress_seconds", "Time since the last progress call.", |it| it.seconds_without_progress),
];

#[rustfmt::skip]
const OF_PEERS: &[Metric<Peer>] = &[
    ("peer_sent_messages_total", "Messages sent to one peer.", |it| it.traffic.messages_sent as f64),
    ("peer_sent_bytes_total", "Bytes sent to one peer.", |it| it.traffic.bytes_sent as f64),
    ("peer_received_messages_total", "Messages received from one peer.", |it| it.traffic.messages_received as f64),
    ("peer_received_bytes_total", "Bytes received from one peer.", |it| it.traffic.bytes_received as f64),
    ("peer_credit_bytes", "Bytes that may still be sent to one peer.", |it| it.credit.max(0) as f64),
    ("peer_operations", "Unfinished operations with one peer.", |it| it.operations as f64),
];

fn is_seen(worker: &Worker) -> bool {
    !matches!(worker.owner, Owner::Inside | Owner::Failed)
}

const UP: &[Metric<Process>] =
    &[("up", "Whether every worker of the process has answered.", |it| {
        u8::from(it.answer.is_ok() && it.workers().iter().all(is_seen)).into()
    })];

fn label(name: &str, value: impl ToString) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

fn family<T>(metrics: &[Metric<T>], series: &[(String, &T)]) -> String {
    let mut text = String::new();
    for (name, help, value) in metrics.iter().filter(|_| !series.is_empty()) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP rucx_{name} {help}\n# TYPE rucx_{name} {kind}\n");
        text.extend(
            series.iter().map(|(labels, it)| format!("rucx_{name}{{{labels}}} {}\n", value(it))),
        );
    }
    text
}

pub fn render(all: &[Process]) -> String {
    let (mut processes, mut workers, mut peers) = (Vec::new(), Vec::new(), Vec::new());
    for process in all {
        let rank = process.rank.as_ref().map(|it| format!(",{}", label("rank", it.number)));
        let (pid, program) = (label("pid", process.pid), label("program", &process.program));
        let labels = format!("{pid},{program}{}", rank.unwrap_or_default());
        // Zeros for one that was not seen would pass for a restart.
        for worker in process.workers().iter().filter(|it| is_seen(it)) {
            let labels = format!("{labels},{}", label("worker", worker.id));
            for peer in &worker.peers {
                let name = label("peer", format!("{}:{}", peer.name.host, peer.name.pid));
                let id = label("peer_worker", peer.name.worker);
                peers.push((format!("{labels},{name},{id}"), peer));
            }
            workers.push((labels, worker));
        }
        processes.push((labels, process));
    }
    family(UP, &processes) + &family(OF_WORKERS, &workers) + &family(OF_PEERS, &peers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_leaves_its_label() {
        let mut process = Process::invented(7, None, vec![]);
        process.program = "a\\\"} 1\nrucx_up{".into();
        let last = render(&[process]).lines().last().map(String::from);
        assert_eq!(last.unwrap(), r#"rucx_up{pid="7",program="a\\\"} 1\nrucx_up{"} 1"#);
    }

    #[test]
    fn a_worker_that_was_not_seen_has_no_counters() {
        let text = render(&[Process::invented(7, Some((1, 3)), vec![Worker::default()])]);
        let samples = Vec::from_iter(text.lines().filter(|it| !it.starts_with('#')));
        assert_eq!(samples, [r#"rucx_up{pid="7",program="app",rank="3"} 0"#]);
    }
}
