//! What contexts, workers, endpoints and memory print about themselves.
#![allow(unsafe_code)]

use ucp::{
    EndpointState,
    raw::{Access, Mapping},
};
use ucs::{Result, settings::Bytes};

use crate::{
    abi::*,
    convert::{print, shown, string},
    status::invalid,
};

/// # Safety
/// `stream` is open for writing.
unsafe fn section(stream: *mut FILE, title: &str, lines: Result<Vec<String>>) {
    let lines = lines.unwrap_or_else(|error| vec![error.to_string()]);
    let body: String = lines.iter().map(|line| format!("#      {line}\n")).collect();
    let version = env!("CARGO_PKG_VERSION");
    // SAFETY: passed on from the caller.
    unsafe { print(stream, &format!("#\n# UCP {title} (rucx {version})\n#\n{body}#\n")) }
}

/// Prints a context's transports and devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE) {
    // Open MPI scans for lines of this shape when it decides whether to use us.
    let lines = (context.inner.resources().enumerate()).map(|(n, resource)| {
        format!("resource {n:<2} :  md {n:<2} dev {n:<2} flags -- {resource}")
    });
    let lines = [format!("name: {}", shown(&context.name))].into_iter().chain(lines);
    // SAFETY: by the contract.
    unsafe { section(stream, "context", Ok(lines.collect())) }
}

/// Prints a worker's interfaces and counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE) {
    let _lock = worker.lock();
    let lines = worker.raw.info().map(|info| {
        let mut lines = vec![
            format!("name: {}", shown(&worker.name)),
            format!("id: {:#x}", info.id),
            format!("connections: {}", info.connections),
            format!(
                "unexpected: {} messages, {} bytes",
                info.unexpected_messages, info.unexpected_bytes
            ),
        ];
        lines.extend(info.resources.iter().map(|resource| format!("interface: {resource}")));
        lines
    });
    // SAFETY: by the contract.
    unsafe { section(stream, "worker", lines) }
}

/// Prints an endpoint's state, lanes and protocols, and why it has no other lanes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    let _lock = ep.worker.lock();
    let lines = ep.worker.raw.endpoint_info(ep.id).map(|info| {
        let state = match &info.state {
            EndpointState::Failed(error) => format!("failed: {error}"),
            state => format!("{state:?}").to_lowercase(),
        };
        let mut lines = vec![
            format!("name: {}", shown(&ep.name())),
            format!("peer: {}", info.peer),
            format!("state: {state}"),
            format!("traffic: {}", info.counters),
        ];
        lines.extend(
            info.lanes.iter().map(|it| format!("{}: {}/{}", it.role, it.transport, it.device)),
        );
        lines.extend(
            info.protocols.iter().map(|it| format!("from {} bytes: {}", it.from, it.protocol)),
        );
        lines.extend(info.rejected.iter().map(|reason| format!("not used: {reason}")));
        lines
    });
    // SAFETY: by the contract.
    unsafe { section(stream, "endpoint", lines) }
}

/// Allocates and maps memory of a size such as `64K` or `64K,cuda`, prints the outcome, and frees it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_size: *const c_char,
    context: ucp_context_h,
    stream: *mut FILE,
) {
    let describe = |asked: String| {
        let (size, name) = asked.split_once(',').unwrap_or((&asked, "host"));
        let kind = context.inner.memory_kinds().into_iter().find(|it| it.to_string() == name);
        let kind = kind.ok_or_else(|| invalid(format!("this context has no {name} memory")))?;
        let Bytes(size) = size.parse().map_err(invalid)?;
        let mapping = Mapping::allocate_on(&context.inner, kind, None, size, Access::all())?;
        Ok(vec![
            format!("size: {} bytes", mapping.size()),
            format!("type: {}", mapping.kind()),
            format!("key: {} bytes", mapping.key().len()),
        ])
    };
    // SAFETY: by the contract.
    unsafe { section(stream, "memory", describe(string(mem_size).unwrap_or_default())) }
}
