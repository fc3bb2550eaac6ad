//! Transports of rucx: shared memory, TCP and RDMA verbs behind one set of traits.
