//! Asking processes, all at once, and saying why one gives no answer.

use std::{
    collections::HashSet,
    fs, io,
    time::{Duration, Instant},
};

use nix::unistd::{Uid, User, geteuid};
use serde_json::Value;
use ucp::status::{Answer, VERSION};
use ucs::{
    Error, Result, Status,
    log::one_line,
    mailbox::{Mailbox, Question},
};

use super::process::{self, Process};

/// Each question takes a descriptor until it is answered.
const AT_ONCE: usize = 256;

/// Asks the processes that have a mailbox which we may open.
pub fn everybody(limit: Duration) -> Result<Vec<Process>> {
    let entries = fs::read_dir("/proc").map_err(|error| Error::os("list /proc", error))?;
    let pids = entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let pids = Vec::from_iter(pids.filter(|it| Mailbox::find(*it).is_ok_and(|it| !it.is_empty())));
    let mut processes = these(&pids, limit);
    processes.retain(|it| it.answer.is_ok() || !it.has_ended());
    processes.sort_by_key(|it| it.rank.as_ref().map(|rank| (rank.job.clone(), rank.number)));
    Ok(processes)
}

pub fn these(pids: &[u32], limit: Duration) -> Vec<Process> {
    // The id of a thread stands for its process.
    let whole =
        |&pid: &u32| process::field(pid, "Tgid").and_then(|it| it.parse().ok()).unwrap_or(pid);
    let mut seen = HashSet::new();
    let pids = pids.iter().map(whole).filter(|pid| seen.insert(*pid));
    let mut processes = Vec::from_iter(pids.map(Process::new));
    for some in processes.chunks_mut(AT_ONCE) {
        let questions = Vec::from_iter(some.iter().map(|it| ring(it.pid)));
        let start = Instant::now();
        for (process, questions) in some.iter_mut().zip(questions) {
            process.answer = questions.and_then(|it| hear(process, &it, (start, limit)));
        }
    }
    processes
}

fn ring(pid: u32) -> Result<Vec<Question>> {
    let mailboxes = Mailbox::find(pid).map_err(|error| explain(pid, error))?;
    if let Some(other) = mailboxes.iter().map(Mailbox::version).find(|it| *it != VERSION) {
        let cause = format!(
            "process {pid} runs another rucx: its answers have version {other}, and this command \
             reads version {VERSION}"
        );
        let remedy = "ask with the `rucx` that was installed with its library";
        return Err(Error::new(Status::Unsupported, cause).with_remedy(remedy));
    } else if mailboxes.is_empty() {
        return Err(without_mailbox(pid));
    }
    mailboxes.iter().map(|it| it.ask().map_err(|error| explain(pid, error))).collect()
}

/// Joins the answers of each copy of rucx in a process.
fn hear(process: &Process, questions: &[Question], wait: (Instant, Duration)) -> Result<Answer> {
    let (pid, mut whole) = (process.pid, Answer::default());
    for question in questions {
        let mut answer = parse(&await_answer(pid, question, wait)?).map_err(|error| {
            explain(pid, io::Error::new(io::ErrorKind::InvalidData, one_line(error)))
        })?;
        if answer.pid != process.inner_pid {
            let cause = format!("process {pid} holds the mailbox of process {}", answer.pid);
            let remedy = "ask that one, or use `rucx status --all`";
            return Err(Error::new(Status::Protocol, cause).with_remedy(remedy));
        }
        whole.workers.append(&mut answer.workers);
        whole = Answer { workers: whole.workers, ..answer };
    }
    Ok(whole)
}

fn await_answer(pid: u32, question: &Question, wait: (Instant, Duration)) -> Result<Vec<u8>> {
    let (start, limit) = wait;
    loop {
        let (state, is_late) = (process::state(pid), start.elapsed() >= limit);
        if let Some(answer) = question.answer().map_err(|error| explain(pid, error))? {
            return Ok(answer);
        }
        let (cause, remedy) = match state {
            None | Some('Z' | 'X') => return Err(explain(pid, io::ErrorKind::NotFound.into())),
            Some('T') => ("is stopped".into(), format!("continue it with `kill -CONT {pid}`")),
            // A tracer may stop it only for a moment.
            Some('t') if is_late => ("is stopped by a debugger".into(), "let it run on".into()),
            _ if is_late => (
                format!("has not answered within {limit:?}"),
                "if it is neither frozen nor ending, raise --timeout, and see its log".into(),
            ),
            _ => {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
        };
        let cause = format!("process {pid} {cause}");
        return Err(Error::new(Status::TimedOut, cause).with_remedy(remedy));
    }
}

/// Reads an answer, in none of whose text a control character is left.
fn parse(bytes: &[u8]) -> serde_json::Result<Answer> {
    fn tame(value: &mut Value) {
        match value {
            Value::String(text) => *text = one_line(&text),
            Value::Array(items) => items.iter_mut().for_each(tame),
            Value::Object(fields) => fields.values_mut().for_each(tame),
            _ => {}
        }
    }
    let mut value = serde_json::from_slice(bytes)?;
    tame(&mut value);
    serde_json::from_value(value)
}

fn without_mailbox(pid: u32) -> Error {
    let (cause, remedy) = if matches!(process::state(pid), None | Some('Z' | 'X')) {
        return explain(pid, io::ErrorKind::NotFound.into());
    } else if process::has_mapped(pid, &["/libucp"]) {
        (
            "has loaded a libucp, but has no worker of rucx that answers",
            "it may have made none yet, or run on UCX or on an older rucx: start it with `rucx run`, \
             and with UCX_LOG_LEVEL=info, which tells if it could not open its mailbox",
        )
    } else {
        (
            "has no worker of rucx",
            "if it is a launcher or a script, ask its children, which `rucx status --all` finds",
        )
    };
    Error::new(Status::Unreachable, format!("process {pid} {cause}")).with_remedy(remedy)
}

fn explain(pid: u32, error: io::Error) -> Error {
    let user = process::field(pid, "Uid").and_then(|it| it.split_whitespace().nth(1)?.parse().ok());
    let (cause, remedy): (_, String) = match (error.kind(), user.map(Uid::from_raw)) {
        (io::ErrorKind::InvalidData, _) => (
            format!("process {pid} gives no answer of rucx's: {error}"),
            "check that it is the process that you mean".into(),
        ),
        (_, None) => (
            format!("there is no process {pid}"),
            "`rucx status --all` lists those of this host, by the ids that they have outside their \
             containers"
                .into(),
        ),
        _ if matches!(process::state(pid), Some('Z' | 'X')) => {
            (format!("process {pid} has ended"), "see its output".into())
        }
        (io::ErrorKind::PermissionDenied, Some(user)) if user != geteuid() => {
            let known = User::from_uid(user).ok().flatten();
            let name = known.map_or(user.to_string(), |it| one_line(it.name));
            (format!("process {pid} belongs to user {name}"), "ask as that user".into())
        }
        (io::ErrorKind::PermissionDenied, _) => (
            format!("the kernel lets nobody with your rights look into process {pid}"),
            "ask from outside any container and with its group (`sg`), or as root if it has gained \
             or dropped privileges"
                .into(),
        ),
        _ => return Error::os(format_args!("ask process {pid}"), error),
    };
    Error::new(Status::Unreachable, cause).with_remedy(remedy)
}

#[cfg(test)]
mod tests {
    use ucp::status::{Incident, Worker};

    use super::*;

    #[test]
    fn no_control_character_survives_at_any_depth() {
        let history =
            vec![Incident { text: "a\x1b[2J\n\u{9b}\u{202e}".into(), ..Incident::default() }];
        let workers = vec![Worker { history, ..Worker::default() }];
        let sent = serde_json::to_vec(&Answer { workers, ..Answer::default() }).unwrap();
        let text = &parse(&sent).unwrap().workers[0].history[0].text;
        assert_eq!(text, r"a\u{1b}[2J\n\u{9b}\u{202e}");
        assert!(parse(b"{\"pid\": 1}").is_err() && parse(&[b'['; 100_000]).is_err());
    }
}
