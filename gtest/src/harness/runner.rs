//! Starts each case in a process group of its own, and judges how it ended.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use nix::{
    sys::{
        signal::{Signal, killpg},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::{Pid, mkdtemp},
};

use super::{Config, SKIPPED, full_scale, patience, process};

pub(super) fn run(cases: impl Iterator<Item = (String, &'static Config)>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(2);
    let show = arguments.nocapture || arguments.show_output;
    let trial = |(name, config): (String, _)| {
        Trial::ignorable_test(name.clone(), move || {
            let scratch = mkdtemp(&env::temp_dir().join("gtest.XXXXXX"))?;
            let verdict = judge(&name, config, &scratch, show);
            fs::remove_dir_all(scratch)?;
            verdict
        })
    };
    let result = libtest_mimic::run(&arguments, cases.map(trial).collect());
    if arguments.list {
        return ExitCode::SUCCESS;
    }
    let (passed, failed, skipped) = (result.num_passed, result.num_failed, result.num_ignored);
    if passed + failed + skipped == 0 {
        eprintln!("no case has that name; `--list` shows them all");
        return ExitCode::from(2);
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    ExitCode::from(u8::from(failed > 0))
}

fn judge(name: &str, config: &Config, scratch: &Path, show: bool) -> Result<Completion, Failed> {
    let log = scratch.join("output");
    let output = File::options().create(true).append(true).open(&log)?;
    let mut command = process::again();
    // Of the user's settings, only those for the log reach a case.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|it| it.starts_with("UCX_") && !it.starts_with("UCX_LOG_")) {
            command.env_remove(name);
        }
    }
    command.env("GTEST_CASE", name).env("UCX_NET_DEVICES", "lo");
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
    if config.is_mock() {
        use_mock(&mut command, config, scratch)?;
    }
    if config.has_mock_gpu() {
        use_mock_gpu(&mut command, config, scratch)?;
    }
    let (start, limit) = (Instant::now(), patience() * if full_scale() { 60 } else { 6 });
    let status = finish(&mut command, limit)?;
    let output = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    if show {
        println!("---- {name}: {:.2} s\n{output}", start.elapsed().as_secs_f64());
    }
    let fault = match status.map(|status| (status, status.code())) {
        _ if output.contains("ibmock: misuse:") => "misused the verbs library".into(),
        _ if output.contains("cumock: ") => "misused the GPU's driver".into(),
        // A peer that is about to be killed has no other way to fail.
        _ if output.contains(" panicked at ") => "panicked".into(),
        Some((_, Some(0))) => return Ok(Completion::Completed),
        Some((_, Some(code))) if code == i32::from(SKIPPED) => {
            return Ok(Completion::ignored_with(output.lines().last().unwrap_or_default()));
        }
        Some((status, _)) => format!("ended with {status}"),
        None => format!("still ran after {limit:?}"),
    };
    Err(format!("{output}the case {fault}").into())
}

fn use_mock(command: &mut Command, config: &Config, scratch: &Path) -> Result<(), Failed> {
    let (library, fabric) = (built("libibmock.so")?, scratch.join("fabric"));
    fs::create_dir(&fabric)?;
    symlink(&library, scratch.join("libibverbs.so.1"))?;
    symlink(&library, scratch.join("libefa.so.1"))?;
    command.env("LD_LIBRARY_PATH", scratch).env("IBMOCK_DIR", fabric);
    command.env("IBMOCK_PROFILE", config.profile.unwrap_or_default());
    command.env("IBMOCK_FAULTS", config.faults).env("IBMOCK_MISUSE", "abort");
    Ok(())
}

fn use_mock_gpu(command: &mut Command, config: &Config, scratch: &Path) -> Result<(), Failed> {
    symlink(built("libcumock.so")?, scratch.join("libcuda.so.1"))?;
    command.env("LD_LIBRARY_PATH", scratch).env("CUMOCK_MISUSE", "abort");
    command.env("CUMOCK_FAULTS", config.all_gpu_faults(""));
    Ok(())
}

/// A library that lies beside this program.
fn built(name: &str) -> Result<PathBuf, Failed> {
    let missing = |_| format!("{name} is missing; run `cargo build --workspace`").into();
    fs::canonicalize(env::current_exe()?.with_file_name(name)).map_err(missing)
}

/// Runs the command for at most `limit`, and then ends whatever is left of its process group.
fn finish(command: &mut Command, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let mut child = command.spawn()?;
    let (group, start) = (Pid::from_raw(child.id() as i32), Instant::now());
    // The leader is reaped last, so that the group's id cannot pass to a stranger.
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let running = || waitid(Id::Pid(group), peek) == Ok(WaitStatus::StillAlive);
    while running() && start.elapsed() < limit {
        std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
    }
    let in_time = !running();
    let _nobody_left = killpg(group, Signal::SIGKILL);
    let status = child.wait()?;
    Ok(in_time.then_some(status))
}
