//! The values of the C enumerations, one module each.

/// `ibv_access_flags`.
pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
    pub const REMOTE_ATOMIC: u32 = 8;
    pub const HUGETLB: u32 = 1 << 7;
    pub const RELAXED_ORDERING: u32 = 1 << 20;
    pub const OPTIONAL: u32 = 0x3ff << 20;
}

/// `ibv_atomic_cap`.
pub mod atomic_cap {
    pub const NONE: u32 = 0;
    pub const HCA: u32 = 1;
    pub const GLOB: u32 = 2;
}

/// `ibv_port_state`.
pub mod port {
    pub const DOWN: u32 = 1;
    pub const INIT: u32 = 2;
    pub const ACTIVE: u32 = 4;
}

/// `ibv_gid_type`.
pub mod gid_type {
    pub const IB: u32 = 0;
    pub const ROCE_V1: u32 = 1;
    pub const ROCE_V2: u32 = 2;
}

/// `ibv_event_type`.
pub mod event {
    pub const CQ_ERR: u32 = 0;
    pub const QP_FATAL: u32 = 1;
    pub const QP_REQ_ERR: u32 = 2;
    pub const QP_ACCESS_ERR: u32 = 3;
    pub const COMM_EST: u32 = 4;
    pub const DEVICE_FATAL: u32 = 8;
    pub const PORT_ACTIVE: u32 = 9;
    pub const PORT_ERR: u32 = 10;
    pub const SRQ_LIMIT_REACHED: u32 = 15;
    pub const QP_LAST_WQE_REACHED: u32 = 16;
    pub const GID_CHANGE: u32 = 18;
}

/// `ibv_wc_status`.
pub mod status {
    pub const SUCCESS: u32 = 0;
    pub const LOC_LEN_ERR: u32 = 1;
    pub const LOC_QP_OP_ERR: u32 = 2;
    pub const LOC_PROT_ERR: u32 = 4;
    pub const WR_FLUSH_ERR: u32 = 5;
    pub const REM_INV_REQ_ERR: u32 = 9;
    pub const REM_ACCESS_ERR: u32 = 10;
    pub const REM_OP_ERR: u32 = 11;
    pub const RETRY_EXC_ERR: u32 = 12;
    pub const RNR_RETRY_EXC_ERR: u32 = 13;
    pub const REM_INV_RD_REQ_ERR: u32 = 15;
    pub const RESP_TIMEOUT_ERR: u32 = 20;
}

/// `ibv_wc_opcode`.
pub mod wc {
    pub const SEND: u32 = 0;
    pub const RDMA_WRITE: u32 = 1;
    pub const RDMA_READ: u32 = 2;
    pub const COMP_SWAP: u32 = 3;
    pub const FETCH_ADD: u32 = 4;
    pub const RECV: u32 = 128;
    pub const RECV_RDMA_WITH_IMM: u32 = 129;
}

/// `ibv_wc_flags`.
pub mod wc_flag {
    pub const GRH: u32 = 1;
    pub const WITH_IMM: u32 = 2;
}

/// `ibv_wr_opcode`. Each is also its bit number in `ibv_qp_create_send_ops_flags`.
pub mod wr {
    pub const RDMA_WRITE: u32 = 0;
    pub const RDMA_WRITE_WITH_IMM: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMM: u32 = 3;
    pub const RDMA_READ: u32 = 4;
    pub const CMP_AND_SWP: u32 = 5;
    pub const FETCH_AND_ADD: u32 = 6;
}

/// `ibv_send_flags`.
pub mod send_flag {
    pub const FENCE: u32 = 1;
    pub const SIGNALED: u32 = 2;
    pub const SOLICITED: u32 = 4;
    pub const INLINE: u32 = 8;
}

/// `ibv_qp_type`.
pub mod qp_type {
    pub const RC: u32 = 2;
    pub const UD: u32 = 4;
    pub const DRIVER: u32 = 0xff;
}

/// `ibv_qp_state`.
pub mod state {
    pub const RESET: u32 = 0;
    pub const INIT: u32 = 1;
    pub const RTR: u32 = 2;
    pub const RTS: u32 = 3;
    pub const ERR: u32 = 6;
}

/// `ibv_qp_init_attr_mask`.
pub mod init_mask {
    pub const PD: u32 = 1;
    pub const SEND_OPS_FLAGS: u32 = 1 << 6;
}

/// `ibv_qp_attr_mask`.
pub mod mask {
    pub const STATE: u32 = 1;
    pub const CUR_STATE: u32 = 1 << 1;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const DEST_QPN: u32 = 1 << 20;
}

/// `efadv_device_attr.device_caps`.
pub mod efa_cap {
    pub const RDMA_READ: u32 = 1;
    pub const RNR_RETRY: u32 = 2;
    pub const RDMA_WRITE: u32 = 8;
}
