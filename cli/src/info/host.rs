//! `-v`, `-b` and `-s`: this program, and the host that runs it.

use std::{env, fs};

use serde_json::{Map, Value, json};

use super::Page;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of UCX that `ucp_get_version` reports.
const LIBRARY_VERSION: &str = "1.22.0";
/// The release of UCX whose header we have.
const API_VERSION: &str = "1.22.0";

pub fn version(page: &mut Page) {
    let path = env::current_exe().unwrap_or_default().display().to_string();
    page.line(format_args!("# Library version: {LIBRARY_VERSION}\n# Library path: {path}"));
    page.line(format_args!("# API headers version: {API_VERSION}\n# rucx version: {VERSION}"));
    // Build scripts look for these words to learn what a UCX can do.
    page.line("# Configured with: --enable-mt --enable-cma --with-verbs --with-efa --with-cuda");
    page.member(
        "version",
        json!({ "rucx": VERSION, "library": LIBRARY_VERSION, "api": API_VERSION, "path": path }),
    );
}

pub fn build(page: &mut Page) {
    let transports: Vec<_> = uct::components().iter().map(|it| it.name()).collect();
    let defines = [
        ("PACKAGE_NAME", json!("rucx")),
        ("PACKAGE_VERSION", json!(VERSION)),
        ("TARGET_ARCH", json!(env::consts::ARCH)),
        ("ENABLE_ASSERT", json!(u8::from(cfg!(debug_assertions)))),
        ("ENABLE_MT", json!(1)),
        ("HAVE_IB", json!(1)),
        ("HAVE_TL_RC", json!(1)),
        ("HAVE_TL_UD", json!(1)),
        ("HAVE_EFA", json!(1)),
        ("HAVE_CUDA", json!(1)),
        ("TRANSPORTS", json!(transports.join(","))),
    ];
    for (name, value) in &defines {
        page.line(format_args!("#define {name:<25} {value}"));
    }
    page.member("build", Map::from_iter(defines.map(|(name, value)| (name.to_lowercase(), value))));
}

/// Each fact has its label, and its value if that is known.
pub fn system_facts() -> [(&'static str, Option<String>); 6] {
    let read = |path| fs::read_to_string(path).ok();
    let processor = read("/proc/cpuinfo").unwrap_or_default();
    let of_processor = |wanted: [&str; 2]| {
        let mut fields = processor.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| wanted.contains(&name.trim())).map(|(_, value)| value.to_owned())
    };
    let vendor = of_processor(["vendor_id", "CPU implementer"]);
    let facts = [
        ("CPU vendor", vendor.map(|it| it.replace("Genuine", "").replace("Authentic", ""))),
        ("CPU model", of_processor(["model name", "CPU part"])),
        ("CPUs allowed", std::thread::available_parallelism().ok().map(|it| it.to_string())),
        ("Product name", read("/sys/devices/virtual/dmi/id/product_name")),
        ("Kernel", read("/proc/sys/kernel/osrelease")),
        ("Host name", Some(ucs::log::host_name())),
    ];
    facts.map(|(label, fact)| (label, fact.map(|it| it.trim().into())))
}

pub fn system(page: &mut Page) {
    let mut members = Map::new();
    for (label, fact) in system_facts() {
        let fact = fact.as_deref();
        page.line(format_args!("# {label}: {}", fact.unwrap_or("unknown")));
        members.insert(label.to_lowercase().replace(' ', "_"), Value::from(fact));
    }
    page.member("system", members);
}
