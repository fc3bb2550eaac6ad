//! The kinds of memory that `-m` names, and the GPU that an end takes.

use ucp::MemoryKind;
use ucs::{Error, Result, Status};

use crate::{
    drive::{End, Job},
    params::usage,
};

const KINDS: [MemoryKind; 3] = [MemoryKind::Host, MemoryKind::Cuda, MemoryKind::CudaManaged];

/// The sender's and the receiver's kind. One name stands for both.
pub fn parse(given: Option<&str>) -> Result<[MemoryKind; 2]> {
    let given = given.unwrap_or("host");
    let kind = |name: &str| {
        let found = KINDS.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| {
            usage(format!("-m {given} cannot apply: `{name}` is not a memory type of rucx"))
                .with_remedy("give SEND or SEND,RECV, each host, cuda or cuda-managed")
        })
    };
    let (send, recv) = given.split_once(',').unwrap_or((given, given));
    Ok([kind(send)?, kind(recv)?])
}

/// As in `ucx_perftest`, the server takes the first GPU, and the client the second if it has one.
/// Both ends get the inner error.
pub fn agree(job: &Job<'_>) -> Result<Result<u32>> {
    match job.params.memory {
        [MemoryKind::Host, MemoryKind::Host] => Ok(Ok(0)),
        _ => job.at_both_ends(device(job)),
    }
}

fn device(job: &Job<'_>) -> Result<u32> {
    let flag = format!("-m {}", job.params.flags.memory.as_deref().unwrap_or_default());
    match uct::gpu::devices().map_err(|error| error.context(&flag))?.len() {
        0 => Err(Error::new(Status::NoDevice, format!("{flag}: this process sees no GPU"))
            .with_remedy("check CUDA_VISIBLE_DEVICES, or use -m host")),
        count => Ok(u32::from(job.end == End::Client && count > 1)),
    }
}
