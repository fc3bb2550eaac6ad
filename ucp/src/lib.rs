//! Tags, active messages, RMA, atomics and streams over shared memory, TCP and RDMA.
