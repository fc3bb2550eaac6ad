//! Running the binary under a time limit.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::Value;

const LIMIT: Duration = Duration::from_secs(180);
pub const RUCX: &str = env!("CARGO_BIN_EXE_rucx");

/// A process group of our own, which does not outlive this value.
pub struct Running {
    child: Child,
    out: Receiver<String>,
    err: Receiver<String>,
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub out: Vec<String>,
    pub err: String,
}

/// `words` are the flags, after any `UCX_NAME=value`.
pub fn start_as(mut command: Command, words: &str) -> Running {
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("UCX_")) {
        command.env_remove(name);
    }
    command.env("UCX_NET_DEVICES", "lo").current_dir(env!("CARGO_TARGET_TMPDIR"));
    for word in words.split_whitespace() {
        match word.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (out, err) = (lines(child.stdout.take().unwrap()), lines(child.stderr.take().unwrap()));
    Running { child, out, err }
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let lines = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || lines.into_iter().try_for_each(|line| sender.send(line)));
    receiver
}

pub fn start(words: &str) -> Running {
    start_as(Command::new(RUCX), &format!("perftest {words}"))
}

/// A server, and its port.
pub fn serve(words: &str) -> (Running, u16) {
    let server = start(&format!("-p 0 {words}"));
    let port = server.line_with("Listening on port").rsplit(' ').next().unwrap().parse().unwrap();
    (server, port)
}

impl Running {
    pub fn line_with(&self, text: &str) -> String {
        let mut lines = std::iter::from_fn(|| self.out.recv_timeout(LIMIT).ok());
        let line = lines.find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("no `{text}`: {:?}", Vec::from_iter(self.err.try_iter())))
    }

    /// Signals the whole group, as a terminal does.
    pub fn signal(&self, signal: Signal) {
        killpg(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for the process, and for any other that holds its output open.
    pub fn wait(mut self) -> Ended {
        let end = Instant::now() + LIMIT;
        let all = |lines: &Receiver<String>| -> Vec<String> {
            let next = || lines.recv_timeout(end.saturating_duration_since(Instant::now())).ok();
            std::iter::from_fn(next).collect()
        };
        let (out, err) = (all(&self.out), all(&self.err).join("\n"));
        assert!(Instant::now() < end, "still running after {LIMIT:?}: {out:#?} {err}");
        Ended { status: self.child.wait().unwrap().code(), out, err }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(Signal::SIGKILL);
            self.child.wait().unwrap();
        }
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeds(self) -> Vec<String> {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn fails(&self, status: i32, text: &str) {
        assert!(self.status == Some(status) && self.err.contains(text), "no `{text}`: {self:#?}");
    }
}

/// The results of a run with `--json`, which must succeed in silence.
#[track_caller]
pub fn json(words: &str) -> Vec<Value> {
    let ended = start(&format!("--json {words}")).wait();
    assert!(ended.err.is_empty(), "{words}: {ended:#?}");
    ended.succeeds().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A path in the folder where the commands run, with nothing at it.
pub fn scratch(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _usually_absent = fs::remove_file(&path);
    path
}

/// Writes a batch file, and returns the flag for it.
pub fn batch(name: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let text: String = lines.into_iter().map(|line| line.as_ref().to_owned() + "\n").collect();
    fs::write(scratch(name), text).unwrap();
    format!("-b {name}")
}
