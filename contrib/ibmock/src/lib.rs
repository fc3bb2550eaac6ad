//! A mock RDMA fabric that stands in for libibverbs and libefa.
