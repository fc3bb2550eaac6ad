//! The answers for a program to read, with all that the text says of them.

use serde_json::{Value, json};
use ucp::status::Worker;

use super::{
    process::Process,
    tags::{self, Layout},
    waits::{self, Job, Party},
};

pub fn render(processes: &[Process], on_one_line: bool) -> String {
    let job = Job::new(processes);
    let (waits, pid) = (job.waits(), |place: usize| processes[place].pid);
    let edges = waits.iter().map(|it| {
        let to = if let Party::Asked(place) = it.to { Some(pid(place)) } else { None };
        json!({
            "from": pid(it.from),
            "to": to,
            "to_name": job.name(&it.to),
            "proviso": it.proviso,
            "request": it.request,
        })
    });
    let cycles = waits::cycles(processes.len(), &waits).into_iter();
    let cycles = cycles.map(|cycle| Value::from_iter(cycle.iter().map(|it| pid(waits[*it].from))));
    let whole = json!({
        "processes": Value::from_iter(processes.iter().map(process)),
        "waits": Value::from_iter(edges),
        "cycles": Value::from_iter(cycles),
    });
    if on_one_line { format!("{whole}\n") } else { format!("{whole:#}\n") }
}

fn process(process: &Process) -> Value {
    let (answer, error) = (process.answer.as_ref().ok(), process.answer.as_ref().err());
    let workers = process.workers().iter().map(|it| worker(Layout::of(process, it), it));
    json!({
        "pid": process.pid,
        "inner_pid": process.inner_pid,
        "program": process.program,
        "rank": process.rank.as_ref().map(|it| it.number),
        "has_moved": process.has_moved,
        "host": answer.map(|it| &it.host),
        "rucx": answer.map(|it| &it.rucx),
        "workers": Value::from_iter(workers),
        "error": error.map(|it| json!({ "cause": it.cause(), "remedy": it.remedy() })),
    })
}

fn worker(layout: Layout, worker: &Worker) -> Value {
    let mut value = json!(worker);
    for (place, it) in worker.requests.iter().enumerate() {
        value["requests"][place]["mpi"] = json!(layout.read(it.tag, it.mask));
    }
    for (place, it) in worker.unmatched.iter().enumerate() {
        let message = &mut value["unmatched"][place];
        message["mpi"] = json!(layout.read(it.tag, None));
        message["nearly_matches"] = json!(tags::nearest(layout, it, &worker.requests));
    }
    value
}
