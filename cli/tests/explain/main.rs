//! Settings, `rucx info`, `rucx doctor`, `rucx selftest` and `rucx status`, as a user meets them.
//! Each fault is a real one, made with the mock fabric, a namespace or a limit.

mod doctor;
mod fabric;
mod gpu;
mod info;
mod pair;
mod selftest;
mod shell;
mod status;

use libtest_mimic::{Arguments, Trial};

fn main() -> std::process::ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(2);
    let groups = [
        ("info", info::CASES),
        ("doctor", doctor::CASES),
        ("pair", pair::CASES),
        ("fabric", fabric::CASES),
        ("gpu", gpu::CASES),
        ("selftest", selftest::CASES),
        ("status", status::CASES),
    ];
    let trials = groups.into_iter().flat_map(|(group, cases)| {
        cases.iter().map(move |case| {
            Trial::ignorable_test(format!("{group}::{}", case.name), move || case.run(group))
        })
    });
    let page = Trial::test("the_settings_page_is_current", info::the_settings_page_is_current);
    libtest_mimic::run(&arguments, trials.chain([page]).collect()).exit_code()
}
